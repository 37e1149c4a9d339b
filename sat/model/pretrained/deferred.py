"""Leaves a model's matrices in the checkpoint while it loads, so that they can be quantised without being held.

Until then each is a placeholder, with the right shape, dtype and device but no memory. Whatever else looks at the
values of one, such as an adapter that is being loaded, first has it read in full. So every step sees the same numbers
as it would after an ordinary load.

FSDP's `DeferredWeight`s stay in the checkpoint for longer, until the engine shards them. They are loaded here too.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sat.checkpoint.lazy_tensor import LazyTensor
from sat.kernels.memory import empty_weight, trim_heap
from sat.mpu.deferred_weights import DeferredWeight
from sat.mpu.stand_in import METADATA, function_name

#: Once for this many streamed weights, the holes that temporaries have left in the heap go back to the system.
_TRIM_EVERY = 1 << 22
_current: ContextVar["DeferredWeights | None"] = ContextVar("deferred_weights", default=None)


def leave_in_checkpoint(weight: Tensor, source: LazyTensor, dtype: torch.dtype, device: torch.device) -> None:
    """Make a parameter a `DeferredWeight`, which is read from `source` each time that it is needed."""
    DeferredWeight.defer(weight, lambda: source.copy_to(torch.empty(source.shape, dtype=dtype)), dtype, device)


def load_into(target: Tensor, source: LazyTensor) -> None:
    """Give a tensor the stored values. One that is deferred stays so."""
    if isinstance(target, DeferredWeight):
        leave_in_checkpoint(target, source, target.dtype, target.device)
    else:
        source.copy_to(target.detach())


def as_lazy_tensor(tensor: Tensor) -> LazyTensor:
    """Wrap a model's tensor without copying it. One that is deferred is not read until its values are fetched."""
    if isinstance(tensor, DeferredWeight):
        return LazyTensor(tuple(tensor.shape), tensor.dtype, lambda box: tensor.detach()[box])
    return LazyTensor.of(tensor)


class DeferredWeights(TorchFunctionMode):
    """Knows the stored tensor of each placeholder, and reads it as soon as a torch function needs its values."""

    def __init__(self) -> None:
        super().__init__()
        self._unread: dict[int, tuple[Tensor, LazyTensor]] = {}
        #: The ids of the placeholders that were read by rows, as the quantiser reads those that it replaces.
        self._streamed: set[int] = set()
        self._untrimmed = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch this thread's torch functions inside the block. Call `finish` before it ends."""
        token = _current.set(self)
        try:
            with self:
                yield
        finally:
            _current.reset(token)

    def add(self, pairs: Iterable[tuple[Tensor, LazyTensor]]) -> None:
        """Take charge of these parameters, which hold placeholders, each with its stored tensor."""
        self._unread |= {id(weight): (weight, source) for weight, source in pairs}

    def finish(self, model: nn.Module) -> None:
        """Read the remaining weights, apart from those that were streamed and have since left the model."""
        replaced = self._streamed - set(map(id, model.parameters()))
        for key in self._unread.keys() - replaced:
            self._read(key)
        self._unread.clear()
        trim_heap()

    def rows(self, weight: Tensor, rows: slice) -> Tensor:
        """Return these rows of `weight`, straight from the checkpoint if it is a placeholder.

        They are rounded as the weight would be. But they are left on the CPU, and are not widened to fp32.
        """
        if id(weight) not in self._unread:
            return weight.detach()[rows]
        self._streamed.add(id(weight))
        if self._untrimmed >= _TRIM_EVERY:
            trim_heap()
            self._untrimmed = 0
        source = self._unread[id(weight)][1]
        values = source.fetch((slice(*rows.indices(len(weight))[:2]), *source.box[1:]))
        self._untrimmed += values.numel()
        return values if weight.dtype == torch.float32 and values.itemsize <= 4 else values.to(weight.dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._unread and function_name(func) not in METADATA:
            self._read_any([*args, *kwargs.values()])
        return func(*args, **kwargs)

    def _read_any(self, values: Iterable[Any]) -> None:
        for value in values:
            if id(value) in self._unread:
                self._read(id(value))
            elif isinstance(value, list | tuple):
                self._read_any(value)

    def _read(self, key: int) -> None:
        weight, source = self._unread.pop(key)
        weight.data = source.copy_to(empty_weight(weight.shape, weight.dtype, weight.device))


def row_reader(weight: Tensor) -> Callable[[slice], Tensor]:
    """Return a function that gives rows of a matrix, and leaves the rest unread if it is in the checkpoint."""
    deferred = _current.get()
    if deferred is None:
        return weight.detach().__getitem__
    return lambda rows: deferred.rows(weight, rows)
