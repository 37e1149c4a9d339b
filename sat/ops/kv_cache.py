"""The KV cache, and the link that puts it into the `attention_fn` chain."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sat.errors import CacheError
from sat.ops import masks
from sat.ops.attention import attention
from sat.ops.cache_slots import SPARE_POSITIONS, KeySlot, StateSlot
from sat.ops.cross_layer import exchange_keys

__all__ = ["KVCache"]

#: The keywords of `attention_fn` whose last dimension runs along the keys.
_ALONG_KEYS = ("attention_mask", "log_attention_weights", "key_positions")


@dataclass(eq=False)
class Snapshot:
    """A point that `KVCache.restore` can go back to. It shares the cache's key buffers, and copies its state."""

    length: int
    batch: int
    key_slots: dict[Hashable, KeySlot]
    state_slots: dict[Hashable, StateSlot]


class KVCache:
    """Caches the keys, values and `layer_state` of earlier positions. Pass it to the model as `kv_cache=`.

    Room for `capacity` positions is allocated at the first write, from the keys' own shape and type, so grouped
    heads and tensor parallelism need no settings. Past the capacity it doubles. A layer with a sliding window keeps
    little more than its window, unless `keep_all` is set. No gradient flows from one pass to an earlier one.
    """

    def __init__(self, capacity: int = 0, *, keep_all: bool = False) -> None:
        self.capacity, self.keep_all = capacity, keep_all
        #: The numbers of cached positions and of rows.
        self.length = self.batch = 0
        #: Whether to raise if a layer caches nothing. Generation turns this off while it verifies the results.
        self.checks_layers = True
        #: A slot for each attention call of a pass, by its number or its name: a layer may attend twice, or run twice.
        self.key_slots: dict[Hashable, KeySlot] = {}
        self.state_slots: dict[Hashable, StateSlot] = {}
        self._snapshots: list[weakref.ref[Snapshot]] = []
        # Of the current or last pass: its first position, its number of tokens, and the slots that it has written.
        self._start = self._new = self._written = 0
        self._is_running = self._is_layer_cached = False
        self._shared: dict[str, tuple[Tensor, Tensor]] = {}
        self._calls: dict[Hashable, int] = {}

    @classmethod
    def holding(cls, pairs: Sequence[tuple[Tensor, Tensor]]) -> "KVCache":
        """Return a cache with a copy of each layer's keys and values [batch, heads, length, head size]."""
        batch, _, length, _ = pairs[0][0].shape
        cache = cls(length + 1, keep_all=True)
        for number, (key, value) in enumerate(pairs):
            cache.key_slots[number] = KeySlot.for_keys(key, value, cache.capacity, None)
            cache.key_slots[number].write(key.detach(), value.detach(), 0)
        cache.length, cache.batch = length, batch
        return cache

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshots": []}

    @property
    def nbytes(self) -> int:
        """The memory that the keys, the values and the state take."""
        tensors = [x for slot in self.key_slots.values() for x in (slot.keys, slot.values)]

        def collect(x: Tensor) -> Tensor:
            tensors.append(x)
            return x

        for state in self.state_slots.values():
            state.mapped(collect)
        return sum(x.nbytes for x in tensors)

    # Rows

    def reorder(self, rows: Tensor | Sequence[int]) -> None:
        """Make row i a copy of row `rows[i]`. The batch may grow or shrink."""
        rows = torch.as_tensor(rows)
        self.state_slots = {name: slot.selected(rows, self.batch) for name, slot in self.state_slots.items()}
        for slot in self.key_slots.values():
            slot.select(rows, self.length)
        self.batch, self._snapshots = len(rows), []

    def expand(self, copies: int) -> None:
        """Repeat each row, so that one prefill serves many samples."""
        self.reorder(torch.arange(self.batch).repeat_interleave(copies))

    @staticmethod
    def join(caches: Sequence["KVCache"]) -> "KVCache":
        """Return a new cache with the rows of all `caches`. Shorter ones are left-padded, as later masks must say."""
        if not caches or any(cache.length == 0 for cache in caches):
            raise CacheError("Cannot join an empty cache. Run each prompt through the model first.")
        first, lengths, batches = caches[0], [cache.length for cache in caches], [cache.batch for cache in caches]
        for cache in caches:
            if cache.key_slots.keys() != first.key_slots.keys() or cache.state_slots.keys() != first.state_slots.keys():
                raise CacheError("Cannot join caches that different models or mixins have filled.")
        joined = KVCache(max(cache.capacity for cache in caches), keep_all=first.keep_all)
        joined.length, joined.batch = max(lengths), sum(batches)
        for name in first.key_slots:
            joined.key_slots[name] = KeySlot.join([cache.key_slots[name] for cache in caches], lengths, joined.capacity)
        for name in first.state_slots:
            joined.state_slots[name] = StateSlot.join([cache.state_slots[name] for cache in caches], batches)
        return joined

    def copy(self, length: int, capacity: int) -> "KVCache":
        """Return a new cache with a copy of the first `length` positions. That needs `can_truncate(length)`."""
        start = KVCache(capacity, keep_all=self.keep_all)
        start.length, start.batch = self.length, self.batch
        start.key_slots, start.state_slots = self.key_slots, self.state_slots
        start.truncate(length)
        return KVCache.join([start])

    # Going back

    def can_truncate(self, length: int) -> bool:
        """Whether `truncate(length)` would work. It cannot undo `layer_state` or recover a window's old keys."""
        return self._truncation_refusal(length) is None

    def truncate(self, length: int) -> None:
        """Forget all positions from `length` on."""
        if reason := self._truncation_refusal(length):
            raise CacheError(f"Cannot truncate a cache of {self.length} positions to {length}. {reason}")
        self._go_back(length)

    def snapshot(self) -> Snapshot:
        """Return a point that `restore` can go back to. Reordering rows, or going further back, invalidates it."""
        for slot in self.key_slots.values():
            slot.is_pinned = True
        snapshot = Snapshot(self.length, self.batch, *_copied(self.key_slots, self.state_slots))
        self._snapshots = [known for known in self._snapshots if known() is not None] + [weakref.ref(snapshot)]
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to a `snapshot` of this cache, including its `layer_state` and sliding windows."""
        if not any(known() is snapshot for known in self._snapshots):
            raise CacheError(
                "This snapshot is of another cache, or the cache has since been reordered or has gone back further. "
                "Take a new snapshot after each of those, or keep a copy.deepcopy of the cache."
            )
        self.key_slots, self.state_slots = _copied(snapshot.key_slots, snapshot.state_slots)
        self.batch, self._is_running = snapshot.batch, False
        self._go_back(snapshot.length)

    def _truncation_refusal(self, length: int) -> str | None:
        if not 0 <= length <= self.length:
            return f"Pass a length from 0 to {self.length}."
        if length in (0, self.length):
            return None
        for state in self.state_slots.values():
            if state.values:
                return (
                    f"The layer_state of {state.owner} cannot be wound back. "
                    "Take cache.snapshot() at that length, and go back with cache.restore(snapshot)."
                )
        for slot in self.key_slots.values():
            if slot.first_needed(length) < slot.start:
                return (
                    f"A sliding window of {slot.window} has dropped the keys before position {slot.start}. "
                    f"To go back more than {SPARE_POSITIONS} positions, use KVCache(keep_all=True) or cache.snapshot()."
                )
        return None

    def _go_back(self, length: int) -> None:
        self.length = self._start = length
        snapshots = [known() for known in self._snapshots]
        self._snapshots = [weakref.ref(kept) for kept in snapshots if kept is not None and kept.length <= length]
        if length == 0:
            self.key_slots, self.state_slots, self._is_running = {}, {}, False

    # What the transformer and its hooks call during a pass

    def begin_pass(self, new: int, batch: int) -> None:
        """Start a forward pass over `new` positions in each of `batch` rows."""
        if self._is_running and self.length == 0:  # the last pass failed
            self.key_slots, self.state_slots = {}, {}
        if self._is_running and self.state_slots:
            raise CacheError(
                "The last pass with this cache did not finish, so its layer_state is half updated. "
                "Restore a snapshot, or use a new KVCache. A model that a hook calls needs a cache of its own."
            )
        if self.state_slots and batch != self.batch and self.length:
            raise CacheError(
                f"The cache holds {self.batch} rows, but the input has {batch}. "
                "Use a new KVCache, or its expand or reorder."
            )
        self._start, self._new, self._written = self.length, new, 0
        self._is_running, self._is_layer_cached = True, False
        self._shared, self._calls = {}, {}
        if self.length == 0:
            self.batch = batch
        elif self.state_slots and torch.is_grad_enabled():
            self.state_slots = _copied({}, self.state_slots)[1]

    def end_layer(self, layer_id: int, is_declared: bool = False) -> None:
        """Raise if the layer cached nothing, unless its hooks are declared to need nothing of earlier positions."""
        if self.checks_layers and not (self._is_layer_cached or is_declared):
            raise CacheError(
                f"Layer {layer_id} did not write to the KV cache. A hook that replaces attention must call "
                "self.transformer.hooks['attention_fn'] and pass **kw_args on, or keep what it needs of earlier "
                "positions in layer_state. If it needs nothing of them, mark it @tokenwise."
            )
        self._is_layer_cached = False

    def end_pass(self) -> None:
        """Check that the pass wrote to every slot, and add its positions to the length."""
        if self.length != self._start:
            raise CacheError("A hook passed kv_cache on to another model, which needs a cache of its own.")
        if self._written + len(self._shared) != len(self.key_slots):
            raise CacheError("This pass attends less often than the pass that filled the cache.")
        if self.length == 0:
            for state in self.state_slots.values():
                state.check_rows(self.batch)
        self.length += self._new
        self._is_running, self._shared = False, {}

    def state(self, owner: object, layer_id: int | None, run: Hashable = ()) -> dict[Any, Any]:
        """Return the `layer_state` dict of `owner` in a layer. `run` tells apart the runs of a hook in one pass."""
        if layer_id is not None:
            self._is_layer_cached = True
        slot = self.state_slots.get((id(owner), layer_id, run))
        if slot is None:
            name = type(owner).__name__ if layer_id is None else f"{type(owner).__name__} in layer {layer_id}"
            if self._start:
                raise CacheError(
                    f"{name} uses layer_state now, but did not in the pass that filled the cache. "
                    "Call layer_state in every pass, and use a new KVCache for another model or after adding a mixin."
                )
            slot = self.state_slots[id(owner), layer_id, run] = StateSlot(name, {})
        return slot.values

    def count_call(self, name: Hashable) -> int:
        """Count one call under `name`, and return how many there were before it in this pass."""
        count = self._calls.get(name, 0)
        self._calls[name] = count + 1
        return count

    def attend(
        self,
        inner: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        args: tuple[Any, ...],
        kw_args: dict[str, Any],
    ) -> Tensor:
        """Store the new keys and values, and call `inner`, the rest of the chain, with all that the queries can see."""
        if key.size(2) != self._new:
            raise CacheError(f"A hook turned {self._new} new tokens into {key.size(2)} keys, which cannot be cached.")
        self._is_layer_cached, window = True, None
        # Drop keys outside the window only if no hook runs after the cache: one may need them all.
        if inner is attention and args and not self.keep_all:
            window = masks.window_of(args[0], kw_args)
        name = kw_args.get("cache_slot")
        if name is None:
            key, value = self._write(self._written, key, value, window)
            self._written += 1
        else:
            key, value = self._write_shared(name, key, value, window)
        if window is not None and key.size(2) < self.length + self._new:
            args, kw_args = along_keys(args, kw_args, lambda x: masks.last_keys(x, key.size(2)))
        return inner(query, key, value, *args, **kw_args)

    def new_slot(self, name: Hashable, key: Tensor, value: Tensor, window: int | None) -> KeySlot:
        """Return an empty slot for the attention call `name`, whose first keys and values are these."""
        return KeySlot.for_keys(key, value, self.capacity, window)

    def _write(self, name: Hashable, key: Tensor, value: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        slot = self.key_slots.get(name)
        if slot is None:
            if self.length:
                raise CacheError("This pass attends more often than the pass that filled the cache.")
            slot = self.key_slots[name] = self.new_slot(name, key, value, window)
        elif slot.window is not None:
            if _is_wider(window, slot.window):
                slot.window = window
            if slot.first_needed(self.length) < slot.start:
                raise _dropped_too_much(slot)
        return slot.write(key, value, self.length)

    def _write_shared(self, name: Any, key: Tensor, value: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        """Write a slot that layers share by `cache_slot=name`. Only the pass's first call stores its keys."""
        if not isinstance(name, str):
            raise CacheError(f"cache_slot is {name!r}. Name a shared slot with a string.")
        if name in self._shared and _is_wider(window, self.key_slots[name].window):
            if self.length:
                raise _dropped_too_much(self.key_slots[name])
            del self._shared[name], self.key_slots[name]
        if name not in self._shared:
            self._shared[name] = self._write(name, key, value, window)
        return self._shared[name]


def cache_link(
    query: Tensor, key: Tensor, value: Tensor, /, *args: Any, old_impl: Callable[..., Tensor], **kw_args: Any
) -> Tensor:
    """The wrapper in the `attention_fn` chain that adds the cached keys and values, if the call has a `kv_cache`.

    Layers that share keys, by the keyword `keys_of_layer`, exchange them here, so that they are the same with a cache
    and without.
    """
    if "keys_of_layer" in kw_args:
        key, value = exchange_keys(key, value, kw_args["keys_of_layer"], kw_args)
    cache = kw_args.get("kv_cache")
    if cache is None or kw_args.get("cross_attention"):
        return old_impl(query, key, value, *args, **kw_args)
    return cache.attend(old_impl, query, key, value, args, kw_args)


def along_keys(
    args: tuple[Any, ...], kw_args: dict[str, Any], change: Callable[[Tensor], Tensor]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Apply `change` to those arguments of `attention_fn` that have an entry for each key, such as the mask."""

    def changed(x: Any) -> Any:
        return change(x) if isinstance(x, Tensor) and x.dim() and x.size(-1) > 1 else x

    args = (*map(changed, args[:1]), *args[1:])
    return args, kw_args | {name: changed(kw_args[name]) for name in _ALONG_KEYS if name in kw_args}


def _copied(
    keys: dict[Hashable, KeySlot], states: dict[Hashable, StateSlot]
) -> tuple[dict[Hashable, KeySlot], dict[Hashable, StateSlot]]:
    """Copy the slots. The key buffers are shared, but the state is cloned, since hooks may edit it in place."""
    return (
        {name: dataclasses.replace(slot) for name, slot in keys.items()},
        {name: slot.mapped(lambda x: x.detach().clone()) for name, slot in states.items()},
    )


def _is_wider(window: int | None, other: int | None) -> bool:
    return other is not None and (window is None or window > other)


def _dropped_too_much(slot: KeySlot) -> CacheError:
    return CacheError(
        f"This pass needs keys from before position {slot.start}, which the cache has dropped for a sliding window. "
        "If the window or the hooks change between passes, use KVCache(keep_all=True)."
    )
