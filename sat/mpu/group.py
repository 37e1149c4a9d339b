"""A set of ranks that share one model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sat.errors import SatError

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Group:
    """This process's place among the ranks. Layers keep theirs, so whole and split models can share a process."""

    rank: int = 0
    size: int = 1
    handle: Any = None
    #: The global rank of the group's first member.
    first: int = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    @property
    def device(self) -> torch.device:
        """Where a tensor must be to travel in this group."""
        if self.handle is None or "gloo" in dist.get_backend(self.handle):
            return torch.device("cpu")
        return current_accelerator()

    def all_reduce(self, tensor: torch.Tensor, op: Any = None) -> torch.Tensor:
        """A new tensor: the sum over the ranks, unless `op` says otherwise."""
        if self.size == 1:
            return tensor
        result = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(result, op=dist.ReduceOp.SUM if op is None else op, group=self.handle)
        return result

    def all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        if self.size == 1:
            return [tensor]
        tensor = tensor.contiguous()
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor, group=self.handle)
        return parts

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """A new tensor with the first rank's values, on `tensor`'s device."""
        if self.size == 1:
            return tensor
        result = tensor.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
        dist.broadcast(result, self.first, group=self.handle)
        return result.to(tensor.device)

    def gather_objects(self, value: _T) -> list[_T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values

    def together(self, action: Callable[[], _T]) -> _T:
        """Run `action` on every rank and wait for all. If one fails all raise, so that none waits forever."""
        try:
            result = action()
        except Exception as error:
            self.gather_objects(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gather_objects("")):
            if failure:
                raise SatError(f"Rank {rank} failed. {failure}")
        return result


#: The group of a model that is not split.
WHOLE = Group()


def current_accelerator() -> torch.device:
    """This process's accelerator, or the CPU if there is none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())
