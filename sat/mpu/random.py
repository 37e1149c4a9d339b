"""Random numbers under tensor parallelism: the same on all ranks for replicated tensors, different for sharded ones.

Each stream is seeded by a draw from torch's own generator. So there is no extra state to save, and whatever restores
that generator, such as recomputation or resuming a run, replays these streams too.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.utils.checkpoint

from sat.mpu.groups import Group, current_accelerator, current_group


def shared_seed(group: Group) -> int:
    """Draw a seed from the first rank's generator, and return it on all ranks."""
    return int(group.broadcast(torch.randint(1 << 62, (), device="cpu")))


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    """Return a context that restores the random generators of the CPU and of `device` when it exits."""
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


def shared_rng(group: Group, device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which all ranks draw the same random numbers, however each was seeded."""
    return nullcontext() if group.size == 1 else _seeded(shared_seed(group), device)


def per_rank_rng(device: torch.device, group: Group | None = None) -> AbstractContextManager[None]:
    """Return a context in which each rank draws different random numbers, as dropout on sharded tensors needs."""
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
    """Return a Megatron-style tracker, inside whose `fork()` each rank draws its own numbers. It works on CPUs too."""
    return _Tracker()


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` with activation checkpointing: the backward pass recomputes its activations."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)
