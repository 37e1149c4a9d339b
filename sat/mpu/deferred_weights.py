"""Lets a process build or load a model that does not fit into its memory, for an engine to shard afterwards.

Inside `deferring_weights`, a matrix keeps only the means to get its values again: its place in a checkpoint, or the
state of the random generator that drew it. Code that uses such a weight gets the values, which are dropped again when
the next one is used. A weight that the code has changed stays in memory. No other rank takes part in any of this.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
import xxhash
from torch import Tensor, nn

from sat import torch_private
from sat.errors import ShardingError
from sat.mpu.random import forked_rng
from sat.mpu.stand_in import StandIn, function_name

_is_deferring = ContextVar("deferring_weights", default=False)


@contextmanager
def deferring_weights() -> Iterator[None]:
    """Inside this context, the matrices that are created or loaded become `DeferredWeight`s."""
    token = _is_deferring.set(True)
    try:
        yield
    finally:
        _is_deferring.reset(token)


def is_deferring() -> bool:
    """Return whether this code runs inside `deferring_weights`."""
    return _is_deferring.get()


class _Source:
    """Gives a weight's values, and holds them for as long as they are in use or differ from what `read` returns."""

    #: The sources that hold values which may yet be dropped.
    _open: ClassVar["weakref.WeakSet[_Source]"] = weakref.WeakSet()

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self.read = read
        self.held: Tensor | None = None
        self._digest = b""

    def __call__(self) -> Tensor:
        if self.held is None:
            for other in list(self._open):
                other.drop_if_unchanged()
            self.held = self.read()
            self._digest = _digest(self.held)
            self._open.add(self)
        return self.held.detach()  # a tensor of its own, so that the storage shows whether the caller still has it

    def is_unchanged(self) -> bool:
        return self.held is None or _digest(self.held) == self._digest

    def drop_if_unchanged(self) -> None:
        if self.held is not None and torch_private.is_only_user_of_storage(self.held):
            self._open.discard(self)
            if self.is_unchanged():
                self.held = None


class DeferredWeight(StandIn):
    """A parameter whose values are read or drawn again whenever they are needed. Casts and copies stay deferred."""

    _values: _Source

    @classmethod
    def defer(cls, weight: Tensor, read: Callable[[], Tensor], dtype: torch.dtype, device: torch.device) -> None:
        """Have `weight` stand for `read()` in this dtype and on this device. Each call must give a new tensor."""
        cls.take_over(weight, _Source(lambda: read().to(device, dtype)), dtype, device)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        source = self._values
        if not source.is_unchanged():
            twin = nn.Parameter(source().clone(), self.requires_grad)
        else:
            twin = nn.Parameter(self.new_empty(()).expand(self.shape), self.requires_grad)
            self.take_over(twin, _Source(source.read), self.dtype, self.device)
        return memo.setdefault(id(self), twin)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, weight = function_name(func), args[0] if args else None
        if isinstance(weight, cls):
            if name == "data" and len(args) == 2:
                return weight.assign(args[1])
            if name in ("to", "float", "cpu") and not (kwargs or {}).get("copy"):
                sample = weight.new_empty(0)
                if func(sample, *args[1:], **(kwargs or {})) is sample:
                    return weight
        return super().__torch_function__(func, types, args, kwargs)

    def assign(self, values: Tensor) -> None:
        """Do `self.data = values`. If that only casts or moves the weight, it stays deferred."""
        source = self._values
        if values is self:
            return
        if isinstance(values, StandIn):
            values = values.current_values()
        is_cast = values.shape == self.shape and (values.dtype, values.device) != (self.dtype, self.device)
        if is_cast and not values.is_meta and source.is_unchanged() and torch.equal(source().to(values), values):
            self.defer(self, source.read, values.dtype, values.device)
        else:
            self.become_ordinary(values)


def defer_drawing(weight: nn.Parameter, draw: Callable[[], Tensor], name: str) -> None:
    """Give `weight` the random values `draw()`, and defer it. The random generators advance as by one call of `draw`.

    A weight that is drawn without torch's generators cannot be drawn again, and so stays in memory.
    """
    device = weight.device
    before = _generator_states(device)
    weight.data = draw()
    if all(map(torch.equal, before, _generator_states(device))):
        return
    digest = _digest(weight.data)

    def draw_again() -> Tensor:
        with forked_rng(device):
            torch.set_rng_state(before[0])
            if device.type != "cpu":
                torch.get_device_module(device).set_rng_state(before[1], device)
            values = draw()
        if _digest(values) != digest:
            raise ShardingError(
                f"FSDP draws the weight of a {name} again instead of keeping it, but its init_method gave other "
                "values the second time. Let that depend only on its arguments and on torch's random generator, "
                "or build the model yourself and pass it to sat.train."
            )
        return values

    DeferredWeight.defer(weight, draw_again, weight.dtype, device)


def _generator_states(device: torch.device) -> list[Tensor]:
    if device.type in ("cpu", "meta"):
        return [torch.get_rng_state()]
    return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]


def _digest(values: Tensor) -> bytes:
    return xxhash.xxh3_128_digest(values.cpu().flatten().view(torch.uint8).numpy().data)
