"""A set of ranks that share one model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from sat.mpu.failures import RankError, cause_of, waiting_after

_T = TypeVar("_T")
#: The attribute of an error that counts the ranks which raise for it.
_KNOWN_TO = "_sat_ranks"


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
        """Run `action` on the first rank. All get its result, or all raise."""
        return cast(_T, self.gather_objects(self.together(lambda: None if self.rank else action()))[0])

    def agrees_on(self, error: BaseException | None) -> bool:
        """Whether every rank is raising for this failure, at one place, so that they can still act together."""
        return self.size == 1 or getattr(error, _KNOWN_TO, 1) == self.size

    def _causes(self, own: str) -> list[str]:
        failed = self.all_reduce(torch.tensor([int(bool(own))], device=self.device))
        return [cause for cause in self.gather_objects(own) if cause] if failed else []


#: The group of a model that is not split.
WHOLE = Group()


def current_accelerator() -> torch.device:
    """This process's accelerator, or the CPU if there is none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())
