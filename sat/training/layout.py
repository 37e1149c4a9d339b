"""Where this process stands among the ranks."""

import datetime
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from sat.errors import ShardingError
from sat.model import settings
from sat.mpu import groups
from sat.mpu.groups import WHOLE, Group
from sat.training.config import TrainConfig


@dataclass(frozen=True)
class Layout:
    """Adjacent ranks share a layer. Then come the replicas of a stage, and then the stages."""

    device: torch.device
    world: Group = WHOLE
    tensor: Group = WHOLE
    data: Group = WHOLE
    pipe: Group = WHOLE
    #: The first and last stages, for a rank that is on one of them.
    ends: Group = WHOLE
    #: The ranks that together hold one copy of the model.
    replica: Group = WHOLE

    @property
    def is_first(self) -> bool:
        return self.world.rank == 0

    def describe(self) -> str:
        sizes = {"data": self.data.size, "tensor": self.tensor.size, "pipeline": self.pipe.size}
        return " x ".join(f"{size} {name}" for name, size in sizes.items() if size > 1) or "one process"


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def start(config: TrainConfig, tensor_size: int) -> Layout:
    """Start torch.distributed if the run needs it, and divide the ranks."""
    size, stages = world_size(), config.stages
    if size % (tensor_size * stages):
        raise ShardingError(
            f"model_parallel_size {tensor_size} and {stages} pipeline stage{'s' * (stages > 1)} need a multiple of "
            f"{tensor_size * stages} processes, but there {'is 1' if size == 1 else f'are {size}'}. Start the run with "
            f"`torchrun --nproc-per-node {tensor_size * stages} -m sat train ...`."
        )
    if settings.as_device(config.device).type != "cpu" and ":" in config.device and size > 1:
        raise ShardingError(
            f"device is {config.device}, which every rank would use. Leave it out, and each takes its own."
        )
    if not dist.is_initialized() and (size > 1 or config.zero_stage):
        groups.start_distributed(datetime.timedelta(seconds=config.distributed_timeout))
    device = settings.as_device(config.device)  # only now is this rank's accelerator chosen
    if device.type != "cpu" and size > 1 and (stages > 1 or config.zero_stage) and dist.get_backend() == "gloo":
        raise ShardingError("A pipeline or ZeRO needs a GPU for each rank. Start fewer ranks, or set device: cpu.")
    groups.initialize_model_parallel(tensor_size)
    if not dist.is_initialized():
        return Layout(device)
    world, tensor = groups.world_group(), groups.current_group()
    if stages == 1:
        return Layout(device, world, tensor, groups.data_group(), replica=tensor)
    grid = torch.arange(size).view(stages, -1, tensor_size)
    data, pipe, ends, replica = (
        groups.own_group(ranks.tolist())
        for ranks in (
            grid.mT.flatten(0, 1),
            grid.flatten(1).T,
            grid[[0, -1]].flatten(1).T,
            grid.transpose(0, 1).flatten(1),
        )
    )
    return Layout(device, world, tensor, data, pipe, ends, replica)
