"""This process's model-parallel and data-parallel groups. Adjacent global ranks share a model."""

import atexit
import datetime
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from sat.errors import ShardingError
from sat.mpu.group import WHOLE, Group, current_accelerator

__all__ = [
    "destroy_model_parallel",
    "get_data_parallel_group",
    "get_data_parallel_rank",
    "get_data_parallel_world_size",
    "get_model_parallel_group",
    "get_model_parallel_rank",
    "get_model_parallel_src_rank",
    "get_model_parallel_world_size",
    "get_node_rank",
    "initialize_model_parallel",
    "model_parallel_is_initialized",
]


class _State:
    def __init__(self) -> None:
        self.model: Group | None = None
        self.data: Group | None = None
        self.timeout: datetime.timedelta | None = None


class _Override(threading.local):
    def __init__(self) -> None:
        #: The group of the model that this thread is building or running, where it is not the process's own.
        self.group: Group | None = None


_state, _override = _State(), _Override()


def initialize_model_parallel(model_parallel_size: int) -> None:
    """Divide the ranks into groups of this size, starting torch.distributed from a launcher's variables if needed."""
    if model_parallel_size < 1:
        raise ShardingError(f"model_parallel_size must be 1 or more, but it is {model_parallel_size}.")
    if model_parallel_size == 1 and not _is_launched():
        _state.model = _state.data = WHOLE
    elif _state.model is None or _state.model.handle is None or _state.model.size != model_parallel_size:
        _state.model, _state.data = _new_groups(model_parallel_size)


def destroy_model_parallel() -> None:
    """Forget the groups. Models that were built on them keep working."""
    _state.model = _state.data = None


def model_parallel_is_initialized() -> bool:
    return _state.model is not None


def current_group() -> Group:
    return _override.group or _state.model or WHOLE


def group_of_size(size: int) -> Group:
    """The group for a model that is split `size` ways. This never starts torch.distributed."""
    if size == current_group().size:
        return current_group()
    if size == 1:
        return WHOLE
    if not _is_running():
        raise ShardingError(
            f"model_parallel_size is {size}, but torch.distributed is not running. Start the program with "
            f"`torchrun --nproc-per-node {size}` and call sat.mpu.initialize_model_parallel({size}) first."
        )
    initialize_model_parallel(size)
    assert _state.model is not None
    return _state.model


def set_override(group: Group | None) -> Group | None:
    """Make `group` current in place of the process's own. Returns what it replaces, to be put back."""
    previous, _override.group = _override.group, group
    return previous


@contextmanager
def using_group(group: Group) -> Iterator[None]:
    previous = set_override(group)
    try:
        yield
    finally:
        set_override(previous)


def get_model_parallel_group() -> Any:
    """The process group of the ranks that share this model; None when there is none."""
    return current_group().handle


def get_model_parallel_rank() -> int:
    return current_group().rank


def get_model_parallel_world_size() -> int:
    return current_group().size


def get_model_parallel_src_rank() -> int:
    """The global rank of this group's first member."""
    return global_rank() - current_group().rank


def get_data_parallel_group() -> Any:
    """The process group of the ranks that hold the same shard; None when there is none."""
    return data_group().handle


def get_data_parallel_rank() -> int:
    return data_group().rank


def get_data_parallel_world_size() -> int:
    return data_group().size


def get_node_rank() -> int:
    """This process's rank within its node."""
    return int(os.environ.get("LOCAL_RANK", global_rank() if _is_running() else os.environ.get("RANK", 0)))


def global_rank() -> int:
    return dist.get_rank() if _is_running() else 0


def world_group() -> Group:
    return Group(dist.get_rank(), dist.get_world_size(), dist.group.WORLD) if _is_running() else WHOLE


def data_group() -> Group:
    return _state.data or world_group()


def _is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def _is_launched() -> bool:
    return _is_running() or "WORLD_SIZE" in os.environ


def _new_groups(size: int) -> tuple[Group, Group]:
    world = dist.get_world_size() if _is_running() else int(os.environ.get("WORLD_SIZE", 1))
    if world % size:
        raise ShardingError(
            f"model_parallel_size {size} does not divide the number of processes, {world}. Start the program with "
            f"`torchrun --nproc-per-node {size}`, or leave the size out: any checkpoint opens whole in one process."
        )
    if not _is_running():
        start_distributed()
    model_ranks = [list(range(first, first + size)) for first in range(0, world, size)]
    data_ranks = [list(range(first, world, size)) for first in range(size)]
    return own_group(model_ranks), own_group(data_ranks)


def own_group(groups: list[list[int]]) -> Group:
    """Every rank must call this. One that is in none of the groups stands alone."""
    handle, _ = dist.new_subgroups_by_enumeration(groups, timeout=_state.timeout)
    ranks = next((ranks for ranks in groups if dist.get_rank() in ranks), None)
    return Group(ranks.index(dist.get_rank()), len(ranks), handle, ranks[0]) if ranks else WHOLE


def own_device_index(current: int, count: int) -> int:
    """A process starts on device 0, so any other is the program's own choice. A launcher may show a rank only one."""
    return current or get_node_rank() % count


def start_distributed(timeout: datetime.timedelta | None = None) -> None:
    """From a launcher's variables, or as a world of one."""
    accelerator, backend = current_accelerator().type, "gloo"
    count = 0 if accelerator == "cpu" else torch.accelerator.device_count()
    if count:
        torch.accelerator.set_device_index(own_device_index(torch.accelerator.current_device_index(), count))
    # NCCL and its kin refuse two ranks on one device; gloo serves those, and models that stay on the CPU.
    if count >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        backend = f"cpu:gloo,{accelerator}:{dist.get_default_backend_for_device(accelerator)}"
    _state.timeout, options = timeout, dict[str, Any]()
    if "WORLD_SIZE" not in os.environ:
        options = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun's store outlives a failed attempt, whose addresses the new ranks would otherwise dial.
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
        store.set_timeout(timeout or dist.constants.default_pg_timeout)
        attempt = dist.PrefixStore(f"sat/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        options = {"store": attempt, "rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group(backend, timeout=timeout, **options)
    if backend == "gloo":  # NCCL's would wait for the other ranks, so one that failed would never exit
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
