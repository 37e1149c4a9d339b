"""How a model differs from its base, apart from its mixins. An adapter's files must carry that, or be refused."""

import argparse
import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from sat.checkpoint.lazy_tensor import LazyTensor
from sat.config import TransformerConfig
from sat.errors import CheckpointError, SatError
from sat.model.core import HookedModel
from sat.model.live_config import live_config
from sat.model.mixin_stack import key_prefix
from sat.model.ownership import owned_tensors, plain_path
from sat.model.pretrained import bases, carried, settings
from sat.model.pretrained.base_tensors import DEFAULT_HEAD, WORDS, Slot, all_slots, base_slots, matching_type
from sat.model.pretrained.bases import Base
from sat.model.pretrained.stored import Stored

_T = TypeVar("_T")

#: Endings of the settings that leave a trained model's output alone, or that the tensors and their ties already show.
_HARMLESS = (
    *("model_parallel_size", "init_method_std", "row_parallel_linear_final_bias", "logit_scale_init_value"),
    *("drop_path", "dropout", "dropout_prob", "bos_token_id", "eos_token_id", "decoder_start_token_id"),
    *("label_names", "problem_type", "add_balancing_loss", "balancing_loss_weight", "tie_word_embeddings"),
)


@dataclass(frozen=True)
class Changes:
    #: None if no base is known, or none opens. The changes are then only those that the model itself shows.
    base: Base | None
    #: The tensors that differ from the base's or that it lacks, under each of their names.
    tensors: dict[str, Slot]
    #: The model's value of each setting that differs.
    settings: dict[str, Any]
    #: Whether the other tensors equal the base's only after rounding to a narrower type than the model has.
    is_rounded: bool = False
    #: The bases that could not be opened, each with the cause.
    unopened: tuple[tuple[Base, str], ...] = ()

    @property
    def cost(self) -> tuple[int, int, bool]:
        """Lower for a base that leaves less to carry."""
        return len(self.settings), sum(slot.whole().numel for slot in self.tensors.values()), self.is_rounded


def find_changes(
    model: HookedModel,
    name: str,
    named_base: str | os.PathLike[str] | None,
    *,
    prefers_hf: bool,
    check: Callable[[Changes], object],
) -> Changes:
    """Compare the model with each base that the mixin `name` could have, and return the smallest difference.

    `check` raises a CheckpointError for changes that the format cannot hold. Of equal bases the oldest is chosen, since
    others are likeliest to have it. Every rank of a split model must call this.
    """
    slots, group = base_slots(model, name), model.transformer.parallel_group
    if named_base is not None:
        stored = group.together(lambda: bases.open_named(named_base))
        changes = _on_all_ranks(model, slots, group.together(lambda: _compare(model, slots, stored)))
        check(changes)
        return changes

    search = _Search(model, name, slots)
    refusal = None
    for candidates in search.groups(prefers_hf):
        accepted = []
        for candidate in candidates:
            found = search.compare(candidate)
            if found is None:
                continue
            try:
                check(found)
            except CheckpointError as error:
                refusal = error
                continue
            accepted.append(found)
            if not any(found.cost):
                break
        if accepted:
            return min(accepted, key=lambda changes: changes.cost)
    if refusal is not None:
        raise CheckpointError(f"{refusal} {describe_unopened(search.unopened)}".strip())
    changes = search.without_base()
    check(changes)
    return changes


def describe_unopened(unopened: Sequence[tuple[Base, str]]) -> str:
    if not unopened:
        return ""
    base, cause = unopened[-1]
    return f"The base {base} cannot be opened ({cause}). If it has moved, pass its place as base= (--base)."


def has_task_head(model: HookedModel) -> bool:
    """Whether the model ends in a classifier of its own, which a base would have only by chance."""
    return bool(model.head_prefix) and getattr(model.config, "task_head", "none") not in ("none", "masked_lm")


class _Search:
    """Opens a model's recorded checkpoints in turn."""

    def __init__(self, model: HookedModel, name: str, slots: dict[str, Slot]) -> None:
        self.model, self.name, self.slots = model, name, slots
        self.group = model.transformer.parallel_group
        self.unopened: list[tuple[Base, str]] = []
        #: The checkpoints that already hold the mixin.
        self.holders = [base for base in bases.known(model) if name in base.mixins]

    def groups(self, prefers_hf: bool) -> list[list[Base]]:
        """The checkpoints to try, oldest first. A later group is only for when no earlier one has a base."""
        groups: dict[tuple[bool, bool], list[Base]] = {}
        unmerged = {name for name, mixin in self.model.named_mixins().items() if not getattr(mixin, "is_merged", False)}
        for base in bases.known(self.model):
            # One with a mixin that the model no longer has would bring that back.
            if base not in self.holders and set(base.mixins) <= unmerged:
                needs_download = any(self.group.gather_objects(base.needs_download()))
                groups.setdefault((prefers_hf and base.format != "hf", needs_download), []).append(base)
        return [groups[key] for key in sorted(groups)]

    def compare(self, base: Base) -> Changes | None:
        """None if the checkpoint cannot be opened, or turns out to hold the mixin."""
        stored = self._attempt(base, base.open)
        if stored is None:
            return None
        if self._attempt(base, lambda: self._holds_mixin(stored)):
            self.holders.append(base)
            return None
        changes = self._attempt(base, lambda: _compare(self.model, self.slots, stored))
        return changes and _on_all_ranks(self.model, self.slots, changes)

    def without_base(self) -> Changes:
        """What is known to have changed: what trains, a task head, and whatever was done since the last save."""
        model, unopened = self.model, tuple(self.unopened)
        names = set(carried.replaced_names(model, self.slots))
        trainable = {key for key, slot in self.slots.items() if getattr(slot.tensor, "requires_grad", False)}
        if has_frozen_weights(self.slots):  # a model in which nobody froze anything tells nothing of what trained
            names |= trainable
        changed: dict[str, Any] = {}
        if has_task_head(model):
            names |= {key for key in self.slots if key.startswith(model.head_prefix)}
            changed = {key: getattr(model.config, key) for key in model.head_settings}
        since = None
        if self.holders:
            last = self.holders[-1]
            since = self._attempt(last, lambda: _compare(model, self.slots, last.open()))
        if since is not None:
            names |= _on_all_ranks(model, self.slots, since).tensors.keys()
            changed |= since.settings
        return Changes(None, {key: slot for key, slot in self.slots.items() if key in names}, changed, False, unopened)

    def _holds_mixin(self, stored: Stored) -> bool:
        if self.name in Base.of(stored).mixins:
            return True
        entry = self.model.mixin_stack.all_entries().get(self.name)
        if stored.manifest is not None and not (entry and entry.from_constructor):
            return False
        # No recipe tells of a constructor's mixin, or of any in SwissArmyTransformer's files. Its tensors do.
        owned = {id(tensor) for tensor in owned_tensors(self.model, self.name).values()}
        names = {key for key, slot in all_slots(self.model).items() if id(slot.tensor) in owned}
        names = {key for key in names if key.startswith(key_prefix(self.name)) or ".matrix_" in key}
        return any(plain_path(key) in names for key in stored.shards[0])

    def _attempt(self, base: Base, read: Callable[[], _T]) -> _T | None:
        """The result of `read`, or None on every rank if it fails on any."""
        result, cause = None, ""
        try:
            result = read()
        except (SatError, OSError) as error:
            cause = str(error).partition("\n")[0].removesuffix(" Tried:").rstrip(".") or type(error).__name__
        causes = [cause for cause in self.group.gather_objects(cause) if cause]
        if causes:
            self.unopened.append((base, causes[0]))
            return None
        return result


def has_frozen_weights(slots: dict[str, Slot]) -> bool:
    """Whether a layer's weight is frozen or quantised. Position tables are frozen in some architectures anyway."""
    weights = [slot for key, slot in slots.items() if key.endswith(".weight") and ".layers." in key]
    return any(slot.is_quantized or not slot.tensor.requires_grad for slot in weights)


def _compare(model: HookedModel, slots: dict[str, Slot], stored: Stored) -> Changes:
    """The changes that this rank sees in its own shards. The base is read a block at a time."""
    if stored.hugging_face is not None:
        free = [key for key in stored.hugging_face.free if key in model.config.field_names()]
        stored.layout = {key: getattr(model.config, key) for key in free}
    specs = {key: slot.spec for key, slot in slots.items() if slot.spec is not None}
    whole = stored.whole_tensors(specs, set())
    whole |= {alias: whole[main] for alias, main in stored.ties.items() if main in whole}
    whole = {plain_path(key): tensor for key, tensor in whole.items()}
    for prefix in model.submodels():
        if prefix + WORDS in whole:
            whole.setdefault(prefix + DEFAULT_HEAD, whole[prefix + WORDS])

    changed = _changed_settings(model, stored)
    has_new_head = any(key in changed for key in model.head_settings)
    if has_new_head:
        changed |= {key: getattr(model.config, key) for key in model.head_settings}
    tensors, is_rounded = {}, False
    for key, slot in slots.items():
        if has_new_head and has_task_head(model) and key.startswith(model.head_prefix):
            tensors[key] = slot
        elif slot.is_quantized and f"{key}.codes" in whole:
            if not _is_same_quantized(slot, key, whole):
                tensors[key] = slot
        elif key not in whole or (dtype := matching_type(slot, whole[key])) is None:
            tensors[key] = slot
        elif dtype != slot.tensor.dtype:
            is_rounded = True
    return Changes(Base.of(stored), tensors, changed, is_rounded)


def _is_same_quantized(slot: Slot, key: str, whole: dict[str, LazyTensor]) -> bool:
    return all(
        f"{key}.{name}" in whole and matching_type(Slot(slot.tensor, name), whole[f"{key}.{name}"]) is not None
        for name, _ in slot.tensor.named_buffers()
    )


def _on_all_ranks(model: HookedModel, slots: dict[str, Slot], own: Changes) -> Changes:
    """A tensor has changed if its shard has on any rank."""
    found = model.transformer.parallel_group.gather_objects((list(own.tensors), own.is_rounded))
    names = {name for names, _ in found for name in names}
    tensors = {key: slot for key, slot in slots.items() if key in names}
    return dataclasses.replace(own, tensors=tensors, is_rounded=any(is_rounded for _, is_rounded in found))


def _changed_settings(model: HookedModel, stored: Stored) -> dict[str, Any]:
    config = live_config(model)
    ours = _spelt_out(config)
    theirs = _spelt_out(settings.make_config(type(model), argparse.Namespace(**stored.settings), {}, 1))
    ignored = set(model.hugging_face.free if model.hugging_face else ())
    if not getattr(config, "rotary_scaling", None):  # a table of positions shows its length itself
        ignored.add("max_sequence_length")
    if model.hugging_face is None or model.hugging_face.model_type != "roberta":  # its positions count from that id
        ignored.add("pad_token_id")
    return {
        key: getattr(config, key)
        for key, (value, meaning) in ours.items()
        if key not in ignored and not key.endswith(_HARMLESS) and value != theirs[key][0] and meaning != theirs[key][1]
    }


def _spelt_out(config: TransformerConfig) -> dict[str, tuple[Any, Any]]:
    """Each saved setting's value, and what that stands for if it is a default such as None."""
    meanings = config.spelt_out()
    saved = [field.name for field in dataclasses.fields(config) if field.metadata.get("saved", "always") == "always"]
    return {key: (getattr(config, key), meanings.get(key, getattr(config, key))) for key in saved}
