"""Finds the other mixins that an adapter was trained on top of, such as the LoRA of an earlier run.

An adapter's files hold one mixin. So they give the saved model only on a base that has the others.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from sat.checkpoint.lazy_tensor import LazyTensor
from sat.model.core import HookedModel
from sat.model.mixin_stack import key_prefix
from sat.model.ownership import added_mixins, owned_tensors
from sat.model.pretrained.base_weights import matching_dtype, slots_of
from sat.model.pretrained.lineage import CheckpointRef
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.registry import mixin_registry

#: The built-in mixins that change the logits by rounding at most.
_EXACT = (
    "CachedAutoregressiveMixin",
    "QuantizeMixin",
    "RecomputeMixin",
    "SerializedEmbeddingMixin",
    "SerializedLinearMixin",
)


def changes_logits(model: HookedModel, name: str) -> bool:
    """Return whether the mixin `name` may change the logits by more than rounding. A side head does not."""
    holder, own = model.holder_of(name)
    mixin, entry = holder.mixins[own], holder.mixin_stack.entries.get(own)
    if type(mixin) in [mixin_registry.get(cls, "sat") for cls in _EXACT]:
        return False
    if type(mixin) is mixin_registry.get("ActivationMixin", "sat"):
        return mixin.patch is not None
    points = {link.point for link in holder.mixin_stack.binding.plan.links if link.owner == own}
    has_edits = entry is not None and bool(entry.journal.replacements or entry.journal.settings)
    return has_edits or points != {"head_forward"}


def beside(model: HookedModel, name: str) -> list[str]:
    """List the added mixins, other than `name`, that have a part in the model's logits."""
    others = [other for other in added_mixins(model) if other != name and not model.get_mixin(other).is_merged]
    return [other for other in others if changes_logits(model, other)]


def held_by(
    model: HookedModel, name: str, stored: StoredCheckpoint, stored_tensors: Mapping[str, LazyTensor]
) -> tuple[str, ...]:
    """Return those of the mixins beside `name` that the checkpoint holds with the same weights as this rank has.

    `stored_tensors` are the checkpoint's, under the names that they would have without wrappers.
    """
    slots = {id(slot.tensor): slot for _, slot in slots_of(model)}

    def has_same_weights(other: str) -> bool:
        for key, tensor in owned_tensors(model, other).items():
            stored_key = key_prefix(other) + key.removeprefix("mixin.") if key.startswith("mixin.") else key
            if id(tensor) not in slots or stored_key not in stored_tensors:
                return False
            if matching_dtype(slots[id(tensor)], stored_tensors[stored_key]) is None:
                return False
        return True

    stored_names = CheckpointRef.of(stored).mixins
    return tuple(other for other in beside(model, name) if other in stored_names and has_same_weights(other))


def missing_classes(model: HookedModel, name: str, class_names: Sequence[str]) -> list[str]:
    """Return those of `class_names` for which the model has no mixin other than `name`.

    They go by class, since a caller may load a mixin under any name. A LoRA that was merged and deleted still counts.
    """
    present = Counter(type(mixin).__name__ for other, mixin in model.named_mixins().items() if other != name)
    missing = list((Counter(class_names) - present).elements())
    if any(getattr(module, "holds_merged_adapter", False) for module in model.modules()):
        return [class_name for class_name in missing if class_name != "LoraMixin"]
    return missing
