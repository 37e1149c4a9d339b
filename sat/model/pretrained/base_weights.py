"""Gives access to the weights of an adapter's base model, under the names that they have without any wrapper.

Saving an adapter compares them with a checkpoint's, allowing for casts and quantisation. Loading one replaces those
that its files carry, such as a new head, in a way that `del_mixin` can undo.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sat.checkpoint.lazy_tensor import Box, LazyTensor
from sat.checkpoint.reshard import shard_of
from sat.errors import MixinError
from sat.model.core import HookedModel
from sat.model.edits import Journal, Setting
from sat.model.mixin_stack import key_prefix
from sat.model.ownership import added_mixins, owned_tensors, plain_path
from sat.model.registry import mixin_registry
from sat.mpu.groups import SINGLE_RANK, Group
from sat.ops.quantized import QuantizedWeight
from sat.sharding import ShardSpec

_HALF_TYPES = (torch.bfloat16, torch.float16)
#: The default head multiplies by the word embeddings, and has no weight of its own until a LoRA gives it this one.
DEFAULT_HEAD, WORDS = "transformer.lm_head.weight", "transformer.word_embeddings.weight"


@dataclass(frozen=True)
class Slot:
    """Points to the attribute of a module that holds a parameter, a buffer or a quantised weight.

    Unlike a reference to the tensor, it stays valid when the tensor is replaced.
    """

    module: nn.Module
    attribute: str

    @property
    def tensor(self) -> Any:
        return getattr(self.module, self.attribute)

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.tensor, QuantizedWeight)

    @property
    def spec(self) -> ShardSpec | None:
        return getattr(self.module, "shard_specs", {}).get(self.attribute)

    @property
    def group(self) -> Group:
        """The ranks among which the tensor is sharded. For a replicated tensor, that is this rank alone."""
        return SINGLE_RANK if self.spec is None else getattr(self.module, "parallel_group", SINGLE_RANK)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the full tensor, over all ranks."""
        if self.spec is None or self.group.size == 1:
            return tuple(self.tensor.shape)
        return self.spec.full_shape(self.tensor.shape)

    def unsharded(self) -> LazyTensor:
        """Return the full tensor, lazily. Reading it gathers the shards, so all ranks must read it together."""
        return LazyTensor(self.shape, self.tensor.dtype, lambda box: self._gathered()[box])

    def local_shard(self, full: LazyTensor) -> LazyTensor:
        """Return this rank's shard of a full tensor that is meant for this slot."""
        return shard_of(full, self.spec, self.group.rank, self.group.size)

    def _gathered(self) -> torch.Tensor:
        own = self.tensor.dense() if self.is_quantized else self.tensor.detach()
        if self.spec is None or self.group.size == 1:
            return own
        return self.spec.join(self.group.all_gather(own))


def all_slots(model: HookedModel) -> dict[str, Slot]:
    """Return a slot for every tensor in the model's state dict, by the name that it would have without wrappers.

    A tied tensor has a slot under each of its names.
    """
    slots = {plain_path(name): slot for name, slot in slots_of(model)}
    for name, entry in reversed(model.mixin_stack.all_entries().items()):
        if entry.from_constructor:
            continue
        part = name.removesuffix(model.holder_of(name)[1])
        for edit in entry.journal.replacements:
            outer = part + plain_path(edit.path)
            for path, module in edit.new.named_modules():
                if module is edit.old and plain_path(path):  # a user's wrapper, which does not call it `original`
                    inner = f"{outer}.{plain_path(path)}."
                    slots = {key.replace(inner, f"{outer}.", 1): slot for key, slot in slots.items()}
    return slots


def base_slots(model: HookedModel, name: str) -> dict[str, Slot]:
    """Return the slots of the base of the mixin `name`: all but its own, any LoRA's, and those of the added mixins."""
    added, lora = added_mixins(model), mixin_registry.get("LoraMixin", "sat")
    prefixes = []
    brought: set[int] = set()
    for other, mixin in model.named_mixins().items():
        if other == name or isinstance(mixin, lora) or other in added:
            prefixes.append(key_prefix(other))
            brought |= {id(t) for key, t in owned_tensors(model, other).items() if not key.startswith("mixin.")}
    return {
        key: slot
        for key, slot in all_slots(model).items()
        if not key.startswith(tuple(prefixes)) and id(slot.tensor) not in brought
    }


def slots_of(model: nn.Module) -> Iterator[tuple[str, Slot]]:
    """Yield a slot for each parameter, persistent buffer and quantised weight of the model, with its full name."""
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedWeight):
            continue
        names = [name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)]
        names += [name for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)]
        names += [name for name, child in module.named_children() if isinstance(child, QuantizedWeight)]
        for name in names:
            if name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}".lstrip("."), Slot(module, name)


def matching_dtype(slot: Slot, stored: LazyTensor) -> torch.dtype | None:
    """Find the dtype in which this rank's tensor equals `stored`, or return None if their values really differ.

    That is usually the tensor's own dtype. But a model that was loaded in half precision may since have been cast up to
    fp32, and then it equals the stored values only after they are rounded.
    """
    if slot.shape != stored.shape or slot.tensor.dtype.is_floating_point != stored.dtype.is_floating_point:
        return None
    own = slot.local_shard(stored)
    is_same = _rounds_to if slot.is_quantized else _is_equal
    types = [slot.tensor.dtype]
    if stored.dtype.is_floating_point:
        types += [half for half in _HALF_TYPES if half not in (slot.tensor.dtype, stored.dtype)]
    return next((dtype for dtype in types if is_same(slot.tensor, own, dtype)), None)


def differs(slot: Slot, stored: LazyTensor) -> bool:
    """Return whether the tensor differs from `stored` beyond a cast or quantisation. Every rank must call this."""
    return any(slot.group.gather_objects(matching_dtype(slot, stored) is None))


def without_token_rows(
    key: str, slot: Slot, stored: Mapping[str, LazyTensor], token_ids: Collection[int]
) -> dict[str, LazyTensor]:
    """Return a checkpoint's tensors for one table, with the model's own values in the rows that an adapter replaces.

    Comparing those with the model's then ignores these rows, even if the checkpoint's table is too short to have them.
    """
    table: Any = slot.module
    live = {key: slot.tensor}
    if slot.is_quantized:
        live |= {f"{key}.codes": slot.tensor.codes, f"{key}.scales": slot.tensor.scales}
    patched = {}
    for name in live.keys() & stored.keys():
        appended = set(range(stored[name].shape[0], table.vocab_size))
        if stored[name].shape[0] <= table.vocab_size and appended <= set(token_ids):
            ignored = appended if slot.attribute == "bias" else token_ids  # an adapter has no rows for the bias
            patched[name] = _with_live_rows(stored[name], live[name], table, ignored)
    return patched


def _with_live_rows(stored: LazyTensor, live: Any, table: Any, token_ids: Collection[int]) -> LazyTensor:
    """Extend `stored` to the table's length, and put into it the rows `token_ids` that this rank's `live` shard has."""
    start, stop = table.vocab_range
    dtype = torch.promote_types(stored.dtype, live.dtype)

    def fetch(box: Box) -> torch.Tensor:
        first, end = box[0].start, box[0].stop
        values = torch.zeros([part.stop - part.start for part in box], dtype=dtype)
        if first < stored.shape[0]:
            known = stored.fetch((slice(first, min(end, stored.shape[0])), *box[1:]))
            values[: len(known)] = known
        for token in token_ids:
            if max(first, start) <= token < min(end, stop):
                at = slice(token - start, token - start + 1)
                row = live.dense(at) if isinstance(live, QuantizedWeight) else live.detach()[at]
                values[token - first] = row[0][box[1:]]
        return values

    return LazyTensor((table.vocab_size, *stored.shape[1:]), dtype, fetch)


def _is_equal(live: torch.Tensor, stored: LazyTensor, dtype: torch.dtype) -> bool:
    return all(
        torch.equal(live.detach()[box].cpu(), stored.fetch(box).to(dtype).to(live.dtype).cpu())
        for box in stored.blocks()
    )


def _rounds_to(live: QuantizedWeight, stored: LazyTensor, dtype: torch.dtype) -> bool:
    """Return whether `live` could be the result of quantising `stored`: each weight is within half a step of it."""
    exact_in = [half for half in _HALF_TYPES if torch.equal(live.scales.to(half).to(live.dtype), live.scales)]
    epsilon = max(torch.finfo(kind).eps for kind in (torch.float32, *exact_in))
    for box in stored.blocks():
        values, scales = live.dense(box[0]).float(), live.scales[box[0]].float()
        steps = scales[:, None] if live.bits == 8 else scales.repeat_interleave(live.group_size, 1)
        if live.spreads is not None:
            steps = steps * live.spreads
        # The scales and the arithmetic are rounded too. In float16 a small scale has few digits left.
        allowed = steps / 2 + 2 * epsilon * (values.abs() + steps * 2**live.bits) + 1e-5
        if not ((values - stored.fetch(box).to(values.device, dtype).float()).abs() <= allowed).all():
            return False
    return True


class _ReplacedByAdapter(Setting):
    """A journal entry for a base tensor, or the config, that was replaced by one from an adapter's files."""

    @property
    def old(self) -> Any:
        """The value that `del_mixin` puts back. A tensor is first moved to the model's present device and dtype."""
        slot = Slot(self.module, self.attribute)
        if slot.is_quantized:
            raise MixinError("A weight that came with this mixin is now quantised. Delete the QuantizeMixin first.")
        if isinstance(self._old, torch.Tensor):
            self._old.data = self._old.data.to(slot.tensor.device, slot.tensor.dtype)
        return self._old

    @old.setter
    def old(self, value: Any) -> None:
        self._old = value


def replaced_names(model: HookedModel, slots: Mapping[str, Slot]) -> list[str]:
    """List the names among `slots` whose present tensors came from an adapter's files."""
    journals = [entry.journal for entry in model.mixin_stack.all_entries().values()]
    edits = [edit for journal in journals for edit in journal.settings if isinstance(edit, _ReplacedByAdapter)]
    replaced = {Slot(edit.module, edit.attribute) for edit in edits}
    return [name for name, slot in slots.items() if slot in replaced]


def carried_misfits(model: HookedModel, tensors: Mapping[str, LazyTensor]) -> list[str]:
    """Describe each base tensor from an adapter's files that does not fit this model."""
    slots, found = all_slots(model), []
    for name, tensor in tensors.items():
        if name not in slots:
            is_tied = sum(other is tensor for other in tensors.values()) > 1
            if not (is_tied and name.endswith(DEFAULT_HEAD)):  # another LoRA had given the default head a layer
                found.append(f"{name} has no place")
        elif tensor.shape != slots[name].shape:
            found.append(f"{name} is {list(tensor.shape)}, not {list(slots[name].shape)}")
        elif slots[name].is_quantized and differs(slots[name], tensor):
            found.append(f"{name} is quantised here (load the adapter first)")
    return found


def read_carried(model: HookedModel, tensors: Mapping[str, LazyTensor]) -> dict[Slot, torch.Tensor]:
    """Read the base tensors from an adapter's files, and return this rank's shard for each slot.

    The tensors are new, because the old ones may be shared with forks. Names that map to the very same `LazyTensor` get
    one tensor, and so are tied.
    """
    slots, new = all_slots(model), {}
    made: dict[int, torch.Tensor] = {}
    for name, stored in tensors.items():
        if name not in slots or slots[name].is_quantized:
            continue
        old = slots[name].tensor
        if id(stored) not in made:
            tensor = slots[name].local_shard(stored).copy_to(torch.empty_like(old))
            made[id(stored)] = nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor
        new[slots[name]] = made[id(stored)]
    return new


def install_carried(model: HookedModel, name: str, new: Mapping[Slot, torch.Tensor], labels: Mapping[str, Any]) -> None:
    """Put the tensors from `read_carried`, and the config's label settings, into the model until `del_mixin(name)`."""
    holder, own = model.holder_of(name)
    journal = holder.mixin_stack.entries[own].journal
    _undo_carried(holder, own)
    values: dict[Slot, Any] = dict(new)
    labels = {key: value for key, value in labels.items() if key in model.config.field_names()}
    if labels:
        values[Slot(model, "config")] = dataclasses.replace(model.config, **labels)
    for slot, value in values.items():
        journal.settings.append(_ReplacedByAdapter(slot.module, slot.attribute, slot.tensor))
        setattr(slot.module, slot.attribute, value)


def _undo_carried(model: HookedModel, name: str) -> None:
    """Restore the base tensors that an earlier `load_mixin` under the same name had replaced."""
    journal, names = model.mixin_stack.entries[name].journal, list(model.mixin_stack.entries)
    later = {other: model.mixin_stack.entries[other].journal for other in names[names.index(name) + 1 :]}
    Journal(settings=[s for s in journal.settings if isinstance(s, _ReplacedByAdapter)]).undo(model, name, later, [])
    journal.settings[:] = [s for s in journal.settings if not isinstance(s, _ReplacedByAdapter)]
