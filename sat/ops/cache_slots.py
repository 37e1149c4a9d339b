"""The entries of a `KVCache`: buffers for one attention call's keys and values, and a mixin's `layer_state`."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from sat.errors import CacheError
from sat.kernels import native

#: A window keeps this many positions more than it needs, so that a short truncation is always possible.
SPARE_POSITIONS = 8

_IMMUTABLE = (numbers.Number, str, bytes, type(None), torch.Size, torch.dtype, torch.device)


@dataclass
class KeySlot:
    """Buffers [batch, heads, room, head size] for the cached keys and values of one attention call.

    Without a sliding `window` they double when they are full. With one they stop growing a little past it, and then
    the positions that are still needed move to the front. That bounds them like a ring buffer, but keeps their order.
    """

    keys: Tensor
    values: Tensor
    window: int | None
    #: The position of the first entry. Earlier ones have been dropped.
    start: int = 0
    #: Whether a snapshot refers to these buffers, so that their entries must not be moved.
    is_pinned: bool = False
    #: Whether the unused room is known to hold finite numbers.
    is_cleared: bool = False

    @classmethod
    def for_keys(cls, key: Tensor, value: Tensor, capacity: int, window: int | None) -> Self:
        """Return an empty slot for keys and values like these, with room for `capacity` positions or the window."""
        room = max(capacity, key.size(2))
        if window is not None:
            room = min(room, _max_room(window))
        return cls(_buffer_like(key, room), _buffer_like(value, room), window)

    @property
    def room(self) -> int:
        """The number of positions that the buffers can hold."""
        return self.keys.size(2)

    def first_needed(self, length: int) -> int:
        """Return the first position that a query at position `length` can see."""
        return 0 if self.window is None else max(0, length - self.window + 1)

    def write(self, key: Tensor, value: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Store new keys and values from position `length` on, and return all those that their queries can see."""
        if self.keys.shape[:2] != key.shape[:2]:
            raise CacheError(
                f"The cache holds [batch, heads] {list(self.keys.shape[:2])}, but the new keys have "
                f"{list(key.shape[:2])}. Use a new KVCache, or its expand or reorder."
            )
        if self.keys.requires_grad or self.values.requires_grad:  # the earlier pass's graph keeps its buffers
            self.keys, self.values = self.keys.detach().clone(), self.values.detach().clone()
        new = key.size(2)
        if length - self.start + new > self.room:
            if self.window is not None and length + new - self._first_kept(length) > _max_room(self.window):
                return self._write_past_room(key, value, length, _max_room(self.window))
            self.make_room(length, new)
        at, first = length - self.start, self.first_needed(length) - self.start
        if not native.store_position(self.keys, self.values, key, value, at):
            self.keys.narrow(2, at, new).copy_(key)
            self.values.narrow(2, at, new).copy_(value)
        return self.keys.narrow(2, first, at + new - first), self.values.narrow(2, first, at + new - first)

    def make_room(self, length: int, new: int) -> None:
        """Make `new` more positions fit, by growing or by dropping what has left the window."""
        needed = length - self.start + new
        if needed <= self.room:
            return
        room, first = self.room + needed, self.start
        if self.window is not None:
            room = min(room, _max_room(self.window))
        if needed > room:
            first = self._first_kept(length)
        kept = [x[:, :, first - self.start : length - self.start] for x in (self.keys, self.values)]
        if room == self.room and not self.is_pinned:
            kept = [x.clone() for x in kept]  # the source and the destination may overlap
        else:
            self.keys, self.values = _buffer_like(self.keys, room), _buffer_like(self.values, room)
            self.is_pinned = self.is_cleared = False
        self.keys[:, :, : length - first], self.values[:, :, : length - first] = kept
        self.start = first

    def move_to(self, keys: Tensor, values: Tensor, length: int) -> None:
        """Copy the positions before `length` into these buffers and go on in them, if they are like the slot's own."""
        if keys is self.keys or not (_are_alike(keys, self.keys) and _are_alike(values, self.values)):
            return
        held = length - self.start
        keys[:, :, :held], values[:, :, :held] = self.keys[:, :, :held], self.values[:, :, :held]
        self.keys, self.values = keys, values
        self.is_pinned = self.is_cleared = False

    def clear_unused(self, length: int) -> None:
        """Zero the room past `length`. A compiled step reads it too, and a mask would not hide a NaN there."""
        if not self.is_cleared:
            self.keys[:, :, length - self.start :] = 0
            self.values[:, :, length - self.start :] = 0
            self.is_cleared = True

    def select(self, rows: Tensor, length: int) -> None:
        """Make row i a copy of row `rows[i]`, in place if the batch keeps its size."""
        held, buffers = length - self.start, []
        for buffer in (self.keys, self.values):
            kept = buffer[:, :, :held].index_select(0, rows.to(buffer.device))
            if len(rows) != len(buffer):
                buffer = buffer.new_empty(len(rows), *buffer.shape[1:])
                self.is_cleared = False
            buffer[:, :, :held] = kept
            buffers.append(buffer)
        self.keys, self.values = buffers

    @classmethod
    def join(cls, slots: Sequence["KeySlot"], lengths: Sequence[int], capacity: int) -> Self:
        """Return a slot with the rows of all `slots`, aligned at their ends. Shorter ones get zeros in front."""
        first, length = slots[0], max(lengths)
        if len({(slot.window, slot.keys.size(1), slot.keys.size(3), slot.keys.dtype) for slot in slots}) > 1:
            raise CacheError("Cannot join caches whose keys differ in heads, size, type or window.")
        start = 0
        for slot, own in zip(slots, lengths, strict=True):
            if slot.start:  # it has dropped positions, so the joined slot cannot begin before it does
                start = max(start, length - own + slot.start)
        room = max(capacity, length)
        if first.window is not None:
            room = min(room, _max_room(first.window))
            start = max(start, length - room)
        rows = sum(len(slot.keys) for slot in slots)
        keys, values = (x.new_zeros(rows, x.size(1), room, x.size(3)) for x in (first.keys, first.values))
        row, end = 0, length - start
        for slot, own in zip(slots, lengths, strict=True):
            held = own - slot.start
            count = min(held, end)
            keys[row : row + len(slot.keys), :, end - count : end] = slot.keys[:, :, held - count : held]
            values[row : row + len(slot.keys), :, end - count : end] = slot.values[:, :, held - count : held]
            row += len(slot.keys)
        return cls(keys, values, first.window, start)

    def _first_kept(self, length: int) -> int:
        return max(self.start, self.first_needed(length) - SPARE_POSITIONS)

    def _write_past_room(self, key: Tensor, value: Tensor, length: int, room: int) -> tuple[Tensor, Tensor]:
        """Do `write` for a pass too long for the window's buffers, such as a prefill. Only the last keys are kept."""
        held = length - self.start
        if held:
            key, value = torch.cat([self.keys[:, :, :held], key], 2), torch.cat([self.values[:, :, :held], value], 2)
        first = self.first_needed(length) - self.start
        self.keys, self.values = (
            x[:, :, -room:].detach().clone(memory_format=torch.contiguous_format) for x in (key, value)
        )
        self.start, self.is_pinned = self.start + key.size(2) - room, False
        return key[:, :, first:], value[:, :, first:]


@dataclass
class StateSlot:
    """The dict that `layer_state` gives one mixin in one layer. `owner` names that mixin and layer in messages."""

    owner: str
    values: dict[Any, Any]

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "StateSlot":
        """Return a copy of the state with `function` applied to each tensor in it."""
        return StateSlot(self.owner, _combine(self.owner, [self.values], "", lambda tensors, _: function(tensors[0])))

    def check_rows(self, batch: int) -> None:
        """Raise unless each tensor has `batch` rows, or is a scalar or a single row that all rows share."""

        def checked(tensors: Sequence[Tensor], path: str) -> Tensor:
            if tensors[0].dim() and len(tensors[0]) not in (1, batch):
                raise CacheError(
                    f"layer_state{path} of {self.owner} has shape {list(tensors[0].shape)}, but the batch has {batch} "
                    "rows. Put the batch first, so that the state can follow its rows."
                )
            return tensors[0]

        _combine(self.owner, [self.values], "", checked)

    def selected(self, rows: Tensor, batch: int) -> "StateSlot":
        """Return a copy of the state, which has `batch` rows, whose row i is row `rows[i]`."""
        self.check_rows(batch)
        return self.mapped(lambda x: x.index_select(0, rows.to(x.device)) if x.dim() and len(x) == batch else x)

    @classmethod
    def join(cls, slots: Sequence["StateSlot"], batches: Sequence[int]) -> "StateSlot":
        """Return a state with the rows of all `slots`, whose numbers of rows are `batches`."""

        def joined(tensors: Sequence[Tensor], path: str) -> Tensor:
            if all(x.dim() == 0 and bool(x == tensors[0]) for x in tensors):
                return tensors[0].clone()
            if any(x.dim() == 0 or x.shape[1:] != tensors[0].shape[1:] for x in tensors):
                raise _differs(slots[0].owner, path)
            return torch.cat([x.expand(rows, *x.shape[1:]) for x, rows in zip(tensors, batches, strict=True)])

        for slot, batch in zip(slots, batches, strict=True):
            slot.check_rows(batch)
        return cls(slots[0].owner, _combine(slots[0].owner, [slot.values for slot in slots], "", joined))


def _combine(owner: str, values: Sequence[Any], path: str, function: Callable[[Sequence[Tensor], str], Tensor]) -> Any:
    """Merge nested dicts, lists and tuples of the same structure into one, and raise if their structures differ.

    Where they hold tensors, the result holds `function(tensors, path)`. `path` says where that is, for messages.
    """
    first = values[0]
    if all(isinstance(value, Tensor) for value in values):
        return function(values, path)
    if any(type(value) is not type(first) for value in values):
        raise _differs(owner, path)
    if isinstance(first, _IMMUTABLE):
        if any(value is not first and value != first for value in values):
            raise _differs(owner, path)
        return first
    if isinstance(first, dict):
        if any(value.keys() != first.keys() for value in values):
            raise _differs(owner, path)
        result = first.copy()
        for key in first:
            result[key] = _combine(owner, [value[key] for value in values], f"{path}[{key!r}]", function)
        return result
    if isinstance(first, list | tuple):
        if any(len(value) != len(first) for value in values):
            raise _differs(owner, path)
        items = [_combine(owner, same, f"{path}[{i}]", function) for i, same in enumerate(zip(*values, strict=True))]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    raise CacheError(
        f"layer_state{path} of {owner} is a {type(first).__name__}, which cannot follow the rows. "
        "Keep tensors, numbers and strings there, alone or in dicts, lists and tuples."
    )


def _differs(owner: str, path: str) -> CacheError:
    return CacheError(
        f"Cannot join the caches, because layer_state{path} of {owner} differs between them. "
        "Keep what differs between rows in tensors that have the batch first and are otherwise of a fixed shape."
    )


def _max_room(window: int) -> int:
    """Return the buffer size for a window. With an eighth to spare, moving the keys costs about 8 copies a token."""
    return window - 1 + SPARE_POSITIONS + max(8, window // 8)


def _are_alike(x: Tensor, y: Tensor) -> bool:
    return (x.shape, x.dtype, x.device, x.is_inference()) == (y.shape, y.dtype, y.device, y.is_inference())


def _buffer_like(x: Tensor, room: int) -> Tensor:
    return x.new_empty(*x.shape[:2], room, x.size(3))
