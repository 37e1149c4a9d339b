"""Process groups: the `Group` class, and this process's model-parallel and data-parallel groups.

Adjacent global ranks share a model. Ranks that hold the same shard of different replicas form a data-parallel group.
"""

import atexit
import datetime
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from sat.errors import ShardingError
from sat.mpu.failures import RankError, cause_of, waiting_after

_T = TypeVar("_T")
#: The attribute of an exception that says how many ranks are raising it together.
_KNOWN_TO = "_sat_ranks"


@dataclass(frozen=True, eq=False)
class Group:
    """A set of ranks with this process's place among them, and the collectives that they run together.

    A group of one rank needs no torch.distributed. Each layer keeps its group, so sharded and unsharded models can live
    in one process.
    """

    rank: int = 0
    size: int = 1
    handle: Any = None
    #: The global rank of the group's first member.
    first: int = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    @property
    def device(self) -> torch.device:
        """The device that a tensor must be on for this group's backend to send it."""
        if self.handle is None or "gloo" in dist.get_backend(self.handle):
            return torch.device("cpu")
        return current_accelerator()

    @cached_property
    def _device_types(self) -> set[str]:
        return {pair.partition(":")[0] for pair in dist.get_backend_config(self.handle).split(",")}

    def _sendable(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return `tensor`, or a copy on `device` if the backend lacks its own, as NCCL does the CPU and Gloo MPS."""
        if torch.compiler.is_compiling() or self.handle is None or tensor.is_meta:
            return tensor
        return tensor if tensor.device.type in self._device_types else tensor.to(self.device)

    def all_reduce(self, tensor: torch.Tensor, op: Any = None) -> torch.Tensor:
        """Return the sum of `tensor` over the ranks, or its reduction by `op`. The input is left unchanged."""
        if self.size == 1:
            return tensor
        result = self._sendable(tensor).clone(memory_format=torch.contiguous_format)
        dist.all_reduce(result, op=dist.ReduceOp.SUM if op is None else op, group=self.handle)
        return result.to(tensor.device)

    def all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Return every rank's `tensor`, in rank order. They must all have the same shape."""
        if self.size == 1:
            return [tensor]
        own = self._sendable(tensor).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own, group=self.handle)
        return [part.to(tensor.device) for part in parts]

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the first rank's `tensor`, on the device of this rank's. The input is left unchanged."""
        if self.size == 1:
            return tensor
        result = tensor.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
        dist.broadcast(result, self.first, group=self.handle)
        return result.to(tensor.device)

    def send_to_all(
        self, tensor: torch.Tensor | None, source: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """Return the `tensor` of this group's rank `source`. The others pass None.

        Unlike `broadcast`, it makes no copy and stays on `device`, which suits weights.
        """
        tensor = torch.empty(shape, dtype=dtype, device=device) if tensor is None else tensor.contiguous()
        if self.size > 1:
            dist.broadcast(tensor, group=self.handle, group_src=source)
        return tensor

    def gather_objects(self, value: _T) -> list[_T]:
        """Return every rank's `value`, in rank order. The values must be picklable."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

    def together(self, action: Callable[[], _T]) -> _T:
        """Run `action` on every rank, and wait for all of them. If it fails on one, all raise, so that none hangs."""
        if self.size == 1:
            return action()
        try:
            result = action()
        except Exception as error:
            with waiting_after(error):
                self._causes(cause_of(error, dist.get_rank()))
            vars(error)[_KNOWN_TO] = self.size
            raise
        if causes := self._causes(""):
            failure = RankError(causes[0])
            vars(failure)[_KNOWN_TO] = self.size
            raise failure
        return result

    def on_first(self, action: Callable[[], _T]) -> _T:
        """Run `action` on the first rank only. Every rank gets its result, or raises if it failed."""
        return cast(_T, self.gather_objects(self.together(lambda: None if self.rank else action()))[0])

    def agrees_on(self, error: BaseException | None) -> bool:
        """Return whether all ranks are raising this error from the same call, and so can still run collectives."""
        return self.size == 1 or getattr(error, _KNOWN_TO, 1) == self.size

    def _causes(self, own: str) -> list[str]:
        failed = self.all_reduce(torch.tensor([int(bool(own))], device=self.device))
        return [cause for cause in self.gather_objects(own) if cause] if failed else []


#: The group of one rank, which an unsharded model has.
SINGLE_RANK = Group()


def current_accelerator() -> torch.device:
    """Return the accelerator device that this process uses, or the CPU if there is none.

    In a launch of several ranks Apple's GPU does not count, since no backend of torch.distributed can send its tensors.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or (accelerator.type == "mps" and launch_size() > 1):
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


class _State:
    """This process's model-parallel and data-parallel groups, once they are set up."""

    def __init__(self) -> None:
        self.model: Group | None = None
        self.data: Group | None = None
        self.timeout: datetime.timedelta | None = None
        #: For the world of torch.distributed, which may be started anew, this rank's handle in each division of it.
        self.handles: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class _Override(threading.local):
    def __init__(self) -> None:
        #: The group of the model that this thread is building or running. It takes precedence over the process's.
        self.group: Group | None = None


_state, _override = _State(), _Override()


def initialize_model_parallel(model_parallel_size: int) -> None:
    """Divide the processes into groups of `model_parallel_size` adjacent ranks, each of which shares one model.

    This starts torch.distributed from the launcher's environment variables if it is not running yet.
    """
    if model_parallel_size < 1:
        raise ShardingError(f"model_parallel_size must be 1 or more, but it is {model_parallel_size}.")
    if model_parallel_size == 1 and not _is_launched():
        _state.model = _state.data = SINGLE_RANK
    elif _state.model is None or _state.model.handle is None or _state.model.size != model_parallel_size:
        _state.model, _state.data = _new_groups(model_parallel_size)


def destroy_model_parallel() -> None:
    """Forget the model-parallel and data-parallel groups. Models that were built on them keep working."""
    _state.model = _state.data = None


def model_parallel_is_initialized() -> bool:
    """Return whether `initialize_model_parallel` has set up the groups."""
    return _state.model is not None


def current_group() -> Group:
    """Return the model-parallel group of the model that this thread is building or running, or else the process's."""
    return _override.group or _state.model or SINGLE_RANK


def group_of_size(size: int) -> Group:
    """Return the model-parallel group for a model sharded `size` ways. This never starts torch.distributed."""
    if size == current_group().size:
        return current_group()
    if size == 1:
        return SINGLE_RANK
    if not _is_running():
        raise ShardingError(
            f"model_parallel_size is {size}, but torch.distributed is not running. Start the program with "
            f"`torchrun --nproc-per-node {size}` and call sat.mpu.initialize_model_parallel({size}) first."
        )
    initialize_model_parallel(size)
    assert _state.model is not None
    return _state.model


def set_override(group: Group | None) -> Group | None:
    """Make `group` this thread's current model-parallel group, and return the previous override for restoring."""
    previous, _override.group = _override.group, group
    return previous


@contextmanager
def using_group(group: Group) -> Iterator[None]:
    """Make `group` this thread's current model-parallel group for the length of a `with` block."""
    previous = set_override(group)
    try:
        yield
    finally:
        set_override(previous)


def get_node_rank() -> int:
    """Return this process's rank within its machine, which torchrun calls the local rank."""
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    return global_rank() if _is_running() else int(os.environ.get("RANK", 0))


def global_rank() -> int:
    """Return this process's rank among all processes, or 0 if torch.distributed is not running."""
    return dist.get_rank() if _is_running() else 0


def world_group() -> Group:
    """Return the group of all processes."""
    return Group(dist.get_rank(), dist.get_world_size(), dist.group.WORLD) if _is_running() else SINGLE_RANK


def data_group() -> Group:
    """Return the group of the ranks that hold the same shard as this one, each in another replica of the model."""
    return _state.data or world_group()


def _is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def _is_launched() -> bool:
    return _is_running() or "WORLD_SIZE" in os.environ


def launch_size() -> int:
    """Return the number of ranks in the launch, even before torch.distributed has started."""
    return dist.get_world_size() if _is_running() else int(os.environ.get("WORLD_SIZE", 1))


def _new_groups(size: int) -> tuple[Group, Group]:
    world = launch_size()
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


def own_group(groups: list[list[int]], purpose: str = "") -> Group:
    """Create a process group for each list of global ranks, and return the one that this process is in.

    Every rank must call this with the same lists. A rank that is in none of them gets a group of its own.
    The same lists get the same process groups again, since each holds threads and buffers until the process ends.
    Another `purpose` gets others, for collectives whose order among the rest may differ by rank.
    """
    handles, key = _state.handles.setdefault(dist.group.WORLD, {}), (purpose, *map(tuple, groups))
    if key not in handles:
        handles[key], _ = dist.new_subgroups_by_enumeration(groups, timeout=_state.timeout)
    handle = handles[key]
    ranks = next((ranks for ranks in groups if dist.get_rank() in ranks), None)
    return Group(ranks.index(dist.get_rank()), len(ranks), handle, ranks[0]) if ranks else SINGLE_RANK


def own_device_index(current: int, count: int) -> int:
    """Choose this process's accelerator among `count` visible ones: its local rank, unless the program chose one.

    A process starts on device 0, so any other `current` index is the program's choice.
    """
    return current or get_node_rank() % count


def start_distributed(timeout: datetime.timedelta | None = None) -> None:
    """Start torch.distributed from the launcher's environment variables, or as a single process if there are none."""
    accelerator, backend = current_accelerator().type, "gloo"
    count = 0 if accelerator in ("cpu", "mps") else torch.accelerator.device_count()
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
    if backend == "gloo":  # not for NCCL, whose teardown waits for the other ranks, so a failed rank would never exit
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
