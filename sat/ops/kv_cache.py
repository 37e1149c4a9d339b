"""The key/value cache, and the links that put it into the `attention_fn` chain."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sat.errors import CacheError

__all__ = ["KVCache"]

_ALONG_KEYS = ("attention_mask", "log_attention_weights", "key_positions")


class KVCache:
    """The keys and values of earlier positions. The caller owns it and passes it to the model as `kv_cache=`.

    Room for `capacity` positions is allocated at the first write, from the keys' own shape and type, so grouped
    heads and tensor parallelism need no settings. Past the capacity it doubles. It is written in place, so no
    gradient flows from one pass to an earlier one.
    """

    def __init__(self, capacity: int = 0) -> None:
        self.capacity = capacity
        #: The number of cached positions.
        self.length = 0
        #: What hooks have been seen to do: change the "mask" before the cache, or behind it change attention's
        #: inputs or output ("attention"), or edit the cached tensors "in place".
        self._seen: set[str] = set()
        # A slot for each attention call of a pass, in order: a layer may attend twice, or run twice.
        self._slots: list[list[torch.Tensor]] = []
        self._start = self._new = self._written = self._checked = 0
        self._handed_on: tuple[object, ...] = ()
        self._handed_back: Any = None

    def reorder(self, rows: torch.Tensor | Sequence[int]) -> None:
        """Make row i a copy of row `rows[i]`. The batch may grow or shrink."""
        for slot in self._slots:
            for i, buffer in enumerate(slot):
                kept = buffer[:, :, : self.length].index_select(0, torch.as_tensor(rows, device=buffer.device))
                if len(rows) != len(buffer):
                    slot[i] = buffer = buffer.new_empty(len(rows), *buffer.shape[1:])
                buffer[:, :, : self.length] = kept

    def expand(self, copies: int) -> None:
        """Repeat each row, so that one prefill serves many samples."""
        if self._slots:
            keys = self._slots[0][0]
            self.reorder(torch.arange(len(keys), device=keys.device).repeat_interleave(copies))

    def truncate(self, length: int) -> None:
        """Forget all positions from `length` on."""
        if not 0 <= length <= self.length:
            raise CacheError(f"Cannot truncate a cache of {self.length} positions to {length}.")
        self.length = length
        if length == 0:
            self._slots = []

    def _clear_rest(self) -> None:
        """A `FixedStep` reads the unused room too, and no mask hides a NaN there."""
        for slot in self._slots:
            for buffer in slot:
                buffer[:, :, self.length :] = 0

    def _begin(self, new: int) -> None:
        self._start, self._new, self._written, self._checked = self.length, new, 0, 0
        if self.length == 0:
            self._slots = []

    def _write(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if key.size(2) != self._new:
            raise CacheError(f"A hook turned {self._new} new tokens into {key.size(2)} keys, which cannot be cached.")
        end = self.length + self._new
        if self._written == len(self._slots):
            if self.length:
                raise CacheError("This pass attends more often than the pass that filled the cache.")
            self._slots.append([x.new_empty(*x.shape[:2], max(self.capacity, end), x.size(3)) for x in (key, value)])
        slot = self._slots[self._written]
        self._written += 1
        if slot[0].shape[:2] != key.shape[:2]:
            raise CacheError(
                f"The cache holds [batch, heads] {list(slot[0].shape[:2])}, but the new keys have "
                f"{list(key.shape[:2])}. Use a new KVCache, or its expand or reorder."
            )
        if end > slot[0].size(2):
            slot[:] = [torch.cat([x, x.new_empty(*x.shape[:2], end, x.size(3))], dim=2) for x in slot]
        if slot[0].requires_grad:  # the earlier pass's graph keeps the buffers that it saw
            slot[:] = [x.detach().clone() for x in slot]
        slot[0].narrow(2, self.length, self._new).copy_(key)
        slot[1].narrow(2, self.length, self._new).copy_(value)
        return slot[0].narrow(2, 0, end), slot[1].narrow(2, 0, end)

    def _end_layer(self, layer_id: int) -> None:
        if self._written == self._checked:
            raise CacheError(
                f"Layer {layer_id} did not write to the KV cache. A hook that replaces attention must call "
                "self.transformer.hooks['attention_fn'] and pass **kw_args on."
            )
        self._checked = self._written

    def _commit(self) -> None:
        if self._written != len(self._slots):
            raise CacheError("This pass attends less often than the pass that filled the cache.")
        if self.length != self._start:
            raise CacheError("A hook passed kv_cache on to another model, which needs a cache of its own.")
        self.length += self._new
        self._handed_on, self._handed_back = (), None


class FixedStep(KVCache):
    """One token's pass over a cache's whole capacity, so that no shape follows the length.

    The model sees the unused room as padding on the left, though it lies on the right. Attention does not mind the
    order of its keys, so only what goes along them is turned.
    """

    def __init__(self, slots: list[list[torch.Tensor]], place: torch.Tensor) -> None:
        """`place` [1] is where the new token goes."""
        super().__init__(slots[0][0].size(2))
        self._slots, self._place, self.length = slots, place, self.capacity - 1
        self._order = (torch.arange(self.capacity, device=place.device) - place - 1) % self.capacity

    def as_stored(self, along_keys: Any) -> Any:
        is_along = isinstance(along_keys, torch.Tensor) and along_keys.shape[-1:] == self._order.shape
        return along_keys[..., self._order] if is_along else along_keys

    def _write(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self._slots[self._written]
        self._written += 1
        keys[:, :, self._place], values[:, :, self._place] = key, value
        return keys, values


def cache_link(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    /,
    *args: Any,
    old_impl: Callable[..., torch.Tensor],
    **kw_args: Any,
) -> torch.Tensor:
    """Store the new keys and values, and hand on all of them."""
    cache = kw_args.get("kv_cache")
    if cache is None or kw_args.get("cross_attention"):
        return old_impl(query, key, value, *args, **kw_args)
    key, value = cache._write(key, value)
    if isinstance(cache, FixedStep):
        args = (*map(cache.as_stored, args[:1]), *args[1:])
        kw_args |= {name: cache.as_stored(kw_args[name]) for name in _ALONG_KEYS if name in kw_args}
    if args and not any(known.describes(args[0]) for known in kw_args.get("known_masks", ())):
        cache._seen.add("mask")
    if getattr(old_impl, "func", None) is None:  # no link lies between here and the kernel, so none is to be watched
        return old_impl(query, key, value, *args, **kw_args)
    inputs = (query, key, value, *args[:1])
    cache._handed_on, cache._handed_back, edits = (*inputs, kw_args.get("log_attention_weights")), None, _edits(inputs)
    output = old_impl(query, key, value, *args, **kw_args)
    if cache._handed_back is not None:  # `watch_link` is in the chain
        if _edits(inputs)[1:3] != edits[1:3]:
            cache._seen.add("in place")
        if _edits(inputs) != edits or cache._handed_back[0] is not output or cache._handed_back[1] != _edits([output]):
            cache._seen.add("attention")
    return output


def watch_link(*args: Any, old_impl: Callable[..., torch.Tensor], **kw_args: Any) -> torch.Tensor:
    """Stands before the kernel, to note whether the hooks between it and the cache changed anything."""
    cache, output = kw_args.get("kv_cache"), old_impl(*args, **kw_args)
    if cache is not None and not kw_args.get("cross_attention"):
        arrived = (*args[:4], kw_args.get("log_attention_weights"))
        if any(a is not b for a, b in zip(arrived, cache._handed_on, strict=False)):
            cache._seen.add("attention")
        cache._handed_back = (output, _edits([output]))
    return output


def _edits(tensors: Sequence[Any]) -> list[int]:
    """How often each has been changed in place, where torch counts that."""
    if torch.compiler.is_compiling():
        return []
    return [x._version if isinstance(x, torch.Tensor) and not x.is_inference() else 0 for x in tensors]
