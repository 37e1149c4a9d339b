"""A KV cache whose rows join and leave between steps, as continuous batching needs.

`KVCache.join` and `reorder` copy every row, which takes longer than a decoding step. Here the rows lie in buffers with
room to spare, so that a row that joins or leaves costs a copy of one row.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from sat.errors import CacheError
from sat.ops.cache_slots import KeySlot, StateSlot
from sat.ops.kv_cache import KVCache

#: New buffers have at least this many free positions after the last one, and half as many before the first.
_SPARE_POSITIONS = 128


class OpenCache(KVCache):
    """A `KVCache` that takes in further rows. All rows end at the same position, so shorter ones are left-padded.

    Call `make_room` before each step. The keys of a sliding window and `layer_state` are copied whole when the rows
    change, since their size does not grow with the text.
    """

    def __init__(self) -> None:
        super().__init__()
        #: For each slot without a window, its keys and values [row room, heads, position room, head size].
        self._buffers: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self._row_room = self._position_room = 0
        #: Where position 0 lies in the buffers.
        self._offset = 0

    @property
    def nbytes(self) -> int:
        spare = sum(x.nbytes for pair in self._buffers.values() for x in pair)
        spare -= sum(self.key_slots[name].keys.nbytes + self.key_slots[name].values.nbytes for name in self._buffers)
        return super().nbytes + spare

    def add(self, other: KVCache, copies: int = 1) -> None:
        """Append `copies` of the one row of `other`. If that raises a `CacheError`, nothing has changed."""
        if self.batch and _layout(other) != _layout(self):
            raise CacheError("Cannot join caches whose passes attend or use layer_state in different places.")
        caches = [other] * copies
        if self.batch:
            caches.insert(0, self)
        lengths, batches = [cache.length for cache in caches], [cache.batch for cache in caches]
        length, rows = max(lengths), sum(batches)
        states = {name: StateSlot.join([c.state_slots[name] for c in caches], batches) for name in other.state_slots}
        windows = {
            name: KeySlot.join([cache.key_slots[name] for cache in caches], lengths, length + _SPARE_POSITIONS)
            for name, slot in other.key_slots.items()
            if slot.window is not None
        }

        growth = length - self.length
        if rows > self._row_room or growth > self._offset:
            self._reallocate(other, rows, length)
        self._offset -= growth
        first, end = self._offset, self._offset + length
        for name, buffers in self._buffers.items():
            slot = other.key_slots[name]
            for buffer, new in zip(buffers, (slot.keys, slot.values), strict=True):
                # Padding is zeroed. A mask would not hide a NaN that another request has left there.
                if growth:
                    buffer[: self.batch, :, first : first + growth] = 0
                buffer[self.batch : rows, :, first : end - other.length] = 0
                buffer[self.batch : rows, :, end - other.length : end] = new[:, :, : other.length]
        self.state_slots, self.length, self.batch = states, length, rows
        self.key_slots |= windows
        self._show_buffers()

    def drop_rows(self, is_kept: Sequence[bool]) -> list[int]:
        """Keep these rows, at least one, and return their old numbers in their new order: the last fill the gaps."""
        count = sum(is_kept)
        fillers = [row for row in range(count, self.batch) if is_kept[row]]
        order = [row if is_kept[row] else fillers.pop() for row in range(count)]
        held = slice(self._offset, self._offset + self.length)
        for new, old in enumerate(order):
            if new != old:
                for keys, values in self._buffers.values():
                    keys[new, :, held], values[new, :, held] = keys[old, :, held], values[old, :, held]
        index = torch.tensor(order)
        for slot in self._window_slots():
            slot.select(index, self.length)
        self.state_slots = {name: slot.selected(index, self.batch) for name, slot in self.state_slots.items()}
        self.batch = count
        self._show_buffers()
        return order

    def drop_padding(self, count: int) -> None:
        """Forget the first `count` positions, which must be padding in every row."""
        self._offset += count
        self.length -= count
        for slot in self._window_slots():
            cut = max(0, count - slot.start)
            slot.keys, slot.values, slot.start = (
                slot.keys[:, :, cut:],
                slot.values[:, :, cut:],
                slot.start + cut - count,
            )
        self._show_buffers()

    def make_room(self) -> None:
        """Make one more position fit."""
        if self._offset + self.length >= self._position_room:
            self._reallocate(self, self.batch, self.length)
            self._show_buffers()

    def _window_slots(self) -> list[KeySlot]:
        return [slot for slot in self.key_slots.values() if slot.window is not None]

    def _reallocate(self, like: KVCache, rows: int, length: int) -> None:
        """Move the rows into new buffers, with room for more than `rows` of `length` positions and slots as in `like`.

        The room to spare is a share of the size, so these copies add up to a few for each position.
        """
        spare = max(_SPARE_POSITIONS, length // 4)
        self._row_room, self._position_room = rows + (rows + 1) // 2, spare // 2 + length + spare
        old, offset = self._offset, spare // 2 + length - self.length
        for name, slot in like.key_slots.items():
            if slot.window is None:
                sizes = [(self._row_room, x.size(1), self._position_room, x.size(3)) for x in (slot.keys, slot.values)]
                buffers = slot.keys.new_empty(sizes[0]), slot.values.new_empty(sizes[1])
                for new, held in zip(buffers, self._buffers.get(name, ()), strict=False):
                    new[: self.batch, :, offset : offset + self.length] = held[: self.batch, :, old : old + self.length]
                self._buffers[name] = buffers
                self.key_slots[name] = KeySlot(*buffers, None)  # frees the old buffers, one layer at a time
        self._offset = offset

    def _show_buffers(self) -> None:
        """Give each slot a view of the part of its buffers that the rows use and can grow into."""
        for name, (keys, values) in self._buffers.items():
            shown = (slice(self.batch), slice(None), slice(self._offset, None))
            self.key_slots[name] = KeySlot(keys[shown], values[shown], None)


def _layout(cache: KVCache) -> tuple[object, ...]:
    return {name: slot.window for name, slot in cache.key_slots.items()}, cache.state_slots.keys()
