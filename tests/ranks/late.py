"""The first rank is slow to leave a run that went well."""

import time

import torch.distributed as dist

from sat.mpu import failures

failures._GRACE_SECONDS = 0.5
dist.init_process_group("gloo")
with failures.watching():
    dist.barrier()
    time.sleep(3 * (dist.get_rank() == 0))
dist.destroy_process_group()
