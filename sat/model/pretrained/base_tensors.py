"""A model's tensors under the names that they have without mixins, and how to compare them with stored ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sat.checkpoint.lazy_tensor import LazyTensor
from sat.checkpoint.reshard import shard_of
from sat.model.core import HookedModel
from sat.model.mixin_stack import key_prefix
from sat.model.ownership import owned_tensors, plain_path
from sat.model.registry import mixin_registry
from sat.mpu.groups import WHOLE, Group
from sat.ops.quantized import QuantizedWeight
from sat.sharding import ShardSpec

_HALF_TYPES = (torch.bfloat16, torch.float16)
#: The language head that LoRA makes for a model which otherwise multiplies by its word embeddings.
DEFAULT_HEAD, WORDS = "transformer.lm_head.weight", "transformer.word_embeddings.weight"


@dataclass(frozen=True)
class Slot:
    """The attribute of a module that holds a parameter, a buffer or a quantised weight."""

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
        """The ranks among which the tensor is sharded."""
        return WHOLE if self.spec is None else getattr(self.module, "parallel_group", WHOLE)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape over all ranks."""
        if self.spec is None or self.group.size == 1:
            return tuple(self.tensor.shape)
        return self.spec.whole_shape(self.tensor.shape)

    def whole(self) -> LazyTensor:
        """The unsharded tensor. Every rank must read it at the same time."""
        return LazyTensor(self.shape, self.tensor.dtype, lambda box: self._gathered()[box])

    def own_part(self, whole: LazyTensor) -> LazyTensor:
        return shard_of(whole, self.spec, self.group.rank, self.group.size)

    def _gathered(self) -> torch.Tensor:
        own = self.tensor.dense() if self.is_quantized else self.tensor.detach()
        if self.spec is None or self.group.size == 1:
            return own
        return self.spec.join(self.group.all_gather(own))


def all_slots(model: HookedModel) -> dict[str, Slot]:
    """Everything in the state dict. A wrapped layer has the name that it had before, and a tied tensor has several."""
    slots = {plain_path(name): slot for name, slot in _slots_of(model)}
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
    """The tensors that belong neither to the mixin `name`, nor to a LoRA, nor to a mixin that was added later."""
    entries, lora = model.mixin_stack.all_entries(), mixin_registry.get("LoraMixin", "sat")
    prefixes, brought = [], set[int]()
    for other, mixin in model.named_mixins().items():
        if other == name or isinstance(mixin, lora) or other not in entries or not entries[other].from_constructor:
            prefixes.append(key_prefix(other))
            brought |= {id(t) for key, t in owned_tensors(model, other).items() if not key.startswith("mixin.")}
    return {
        key: slot
        for key, slot in all_slots(model).items()
        if not key.startswith(tuple(prefixes)) and id(slot.tensor) not in brought
    }


def _slots_of(model: nn.Module) -> Iterator[tuple[str, Slot]]:
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedWeight):
            continue
        names = [name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)]
        names += [name for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)]
        names += [name for name, child in module.named_children() if isinstance(child, QuantizedWeight)]
        for name in names:
            if name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}".lstrip("."), Slot(module, name)


def matching_type(slot: Slot, stored: LazyTensor) -> torch.dtype | None:
    """The type to which `stored` was rounded on its way into this rank's tensor, or None if their values differ.

    That is usually the tensor's own type. But a model that was loaded in half precision may since have been widened.
    """
    if slot.shape != stored.shape or slot.tensor.dtype.is_floating_point != stored.dtype.is_floating_point:
        return None
    own, is_same = slot.own_part(stored), _rounds_to if slot.is_quantized else _is_equal
    types = [slot.tensor.dtype]
    if stored.dtype.is_floating_point:
        types += [half for half in _HALF_TYPES if half not in (slot.tensor.dtype, stored.dtype)]
    return next((dtype for dtype in types if is_same(slot.tensor, own, dtype)), None)


def differs(slot: Slot, stored: LazyTensor) -> bool:
    """Whether the tensor differs from `stored` on any rank by more than a cast or quantising. All ranks must ask."""
    return any(slot.group.gather_objects(matching_type(slot, stored) is None))


def _is_equal(live: torch.Tensor, stored: LazyTensor, dtype: torch.dtype) -> bool:
    return all(
        torch.equal(live.detach()[box].cpu(), stored.fetch(box).to(dtype).to(live.dtype).cpu())
        for box in stored.blocks()
    )


def _rounds_to(live: QuantizedWeight, stored: LazyTensor, dtype: torch.dtype) -> bool:
    """Whether each quantised weight is within half a step of the stored one, as rounding leaves it."""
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
