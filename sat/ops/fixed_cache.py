"""The KV cache of a compiled decoding step, whose tensors keep their shapes and addresses from one step to the next."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from sat.ops.attention import attention
from sat.ops.cache_slots import KeySlot, StateSlot
from sat.ops.kv_cache import KVCache, along_keys
from sat.ops.masks import KnownMask

#: A slot as a compiled graph takes it: the keys, the values, and which of the step's `places` is its own.
FixedSlot = tuple[Tensor, Tensor, int]


class FixedCache(KVCache):
    """A `KVCache` that can also serve compiled steps, in the buffers that an earlier cache has left in `kept`.

    A CUDA graph is recorded for certain addresses, so it can be used again only with the same buffers. This cache
    leaves its own in `kept` in turn. Smaller buffers are laid in the memory of kept ones, so that calls of several
    sizes come back to the same addresses. No two caches may use one `kept` at the same time.
    """

    def __init__(self, capacity: int, kept: dict[Hashable, FixedSlot]) -> None:
        super().__init__(capacity)
        self._kept, self._has_stepped = kept, False

    def begin_fixed_step(self) -> tuple[dict[Hashable, FixedSlot], list[Tensor]]:
        """Make room for one more position, and return the slots and the places for a `FixedStep`.

        A place [1] is the index at which the new token goes. The slots that have the same sliding window share one.
        """
        slots: dict[Hashable, FixedSlot] = {}
        places: list[Tensor] = []
        layouts: dict[tuple[int | None, int], int] = {}
        for name, slot in self.key_slots.items():
            slot.make_room(self.length, 1)
            if not self._has_stepped and name in self._kept:
                self._move_to_kept(slot, name, self.length)
                del self._kept[name]
            slot.clear_unused(self.length)
            index = layouts.setdefault((slot.window, slot.start), len(layouts))
            if index == len(places):
                places.append(slot.keys.new_full((1,), self.length - slot.start, dtype=torch.long))
            slots[name] = (slot.keys, slot.values, index)
        self._has_stepped = True
        self._kept.clear()
        self._kept.update(slots)
        return slots, places

    def end_fixed_step(self) -> None:
        """Count the position that a `FixedStep` wrote, and copy its state, which a CUDA graph would overwrite."""
        self.state_slots = {name: slot.mapped(torch.clone) for name, slot in self.state_slots.items()}
        self.length += 1

    def attend(self, inner: Callable[..., Tensor], *arguments: Any) -> Tensor:
        def with_copies(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kw_args: Any) -> Tensor:
            return inner(query, key.clone(), value.clone(), *args, **kw_args)

        # A hook may keep the keys that it is shown, and a later cache will overwrite these buffers.
        return super().attend(inner if inner is attention else with_copies, *arguments)

    def new_slot(self, name: Hashable, key: Tensor, value: Tensor, window: int | None) -> KeySlot:
        # Taking the kept buffers now, and not at the first compiled step, spares the memory for a second cache.
        # Those of a sliding window are small, and a long prompt would replace them.
        slot = super().new_slot(name, key, value, window)
        if window is None and name in self._kept and not self._move_to_kept(slot, name, 0):
            del self._kept[name]
        return slot

    def _move_to_kept(self, slot: KeySlot, name: Hashable, length: int) -> bool:
        """Move the slot into the memory of the kept buffers. Return False if that does not suit it."""
        kept_keys, kept_values, _ = self._kept[name]
        if slot.keys.untyped_storage() is kept_keys.untyped_storage():
            return True
        keys, values = _in_memory_of(kept_keys, slot.keys), _in_memory_of(kept_values, slot.values)
        if keys is None or values is None:
            return False
        slot.move_to(keys, values, length)
        return True


def _in_memory_of(kept: Tensor, like: Tensor) -> Tensor | None:
    """Return a buffer of the shape of `like` at the address of `kept`, or None if there is no room for one."""
    is_same_kind = (kept.dtype, kept.device, kept.is_inference()) == (like.dtype, like.device, like.is_inference())
    if not is_same_kind or kept.untyped_storage().nbytes() < like.nbytes:
        return None
    if kept.shape == like.shape:
        return kept
    return kept.as_strided(like.shape, like.stride(), 0).detach()


class FixedStep(KVCache):
    """Stands in for a `FixedCache` in a compiled step. It attends over whole buffers, so no shape follows the length.

    The model sees the unused room as padding on the left, though it lies on the right. The default attention does not
    depend on the order of its keys, so for it only the mask and the bias are rotated. A hook gets the keys in order.
    """

    def __init__(
        self, capacity: int, slots: dict[Hashable, FixedSlot], places: list[Tensor], states: dict[Hashable, StateSlot]
    ) -> None:
        super().__init__(capacity)
        self.length = self._start = capacity - 1
        self._fixed, self._places, self.state_slots = slots, places, states
        #: For each place, the masks that have been rotated for it, with the results. The layers share that work.
        self._rotated: list[list[tuple[Tensor, KnownMask]]] = [[] for _ in places]

    # The uncompiled pass that filled the cache has made these checks.

    def begin_pass(self, new: int, batch: int) -> None:
        pass

    def end_layer(self, layer_id: int, is_declared: bool = False) -> None:
        pass

    def end_pass(self) -> None:
        pass

    def attend(
        self,
        inner: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        args: tuple[Any, ...],
        kw_args: dict[str, Any],
    ) -> Tensor:
        name = kw_args.get("cache_slot")
        if name is None:
            name = self.count_call("attend")
        keys, values, index = self._fixed[name]
        place, room, rotated = self._places[index], keys.size(2), self._rotated[index]
        if self.count_call(("write", name)) == 0:
            keys[:, :, place], values[:, :, place] = key, value
        if inner is not attention:
            in_order = (torch.arange(room, device=place.device) + place + 1) % room
            return inner(query, keys[:, :, in_order], values[:, :, in_order], *args, **kw_args)

        def as_stored(x: Tensor) -> Tensor:
            for original, known in rotated:
                if x is original:
                    return known.tensor
            order = (torch.arange(room, device=place.device) - place - 1) % room + (self.capacity - room)
            rotated.append((x, KnownMask(x[..., order], None)))
            return rotated[-1][1].tensor

        args, kw_args = along_keys(args, kw_args | {"key_positions": None}, as_stored)  # only hooks read positions
        return inner(query, keys, values, *args, **kw_args | {"known_masks": [known for _, known in rotated]})
