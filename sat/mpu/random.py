"""Random numbers under tensor parallelism: alike on all ranks for whole tensors, different for sharded ones.

Each stream is seeded by a draw from torch's own generator. So there is no further state to save, and whatever
restores that generator (recompute, resuming) replays these streams too.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.utils.checkpoint

from sat.mpu.group import Group, current_accelerator
from sat.mpu.initialize import current_group


def shared_seed(group: Group) -> int:
    """A seed from the first rank's generator, the same on all."""
    return int(group.broadcast(torch.randint(1 << 62, (), device="cpu")))


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    """Put the CPU's and `device`'s generators back afterwards."""
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


def shared_rng(group: Group, device: torch.device) -> AbstractContextManager[None]:
    """Within this, all ranks draw the same numbers, however each was seeded."""
    return nullcontext() if group.size == 1 else _seeded(shared_seed(group), device)


def per_rank_rng(device: torch.device, group: Group | None = None) -> AbstractContextManager[None]:
    """Within this, each rank draws its own numbers, as dropout on sharded heads needs."""
    group = group or current_group()
    return nullcontext() if group.size == 1 else _seeded(int(torch.randint(1 << 62, ())) + group.rank, device)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    with forked_rng(device):
        torch.default_generator.manual_seed(seed)
        if device.type not in ("cpu", "meta"):
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


class _Tracker:
    def fork(self, name: str = "") -> AbstractContextManager[None]:
        return per_rank_rng(current_accelerator())


def get_cuda_rng_tracker() -> _Tracker:
    """`get_cuda_rng_tracker().fork()` is `per_rank_rng` on this process's device, a CPU included."""
    return _Tracker()


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` now, and again in the backward pass instead of keeping its activations."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)
