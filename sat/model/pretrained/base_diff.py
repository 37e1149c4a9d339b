"""Finds an adapter's base checkpoint, and what differs between that and the model apart from the adapter itself.

The base plus the adapter's files must give the model that was saved. So the files carry every difference (`BaseDiff`),
or the save is refused. They also describe the base (`BaseDescription`), so that loading can find it and can notice when
it is given another.
"""

import argparse
import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from sat.checkpoint.lazy_tensor import LazyTensor
from sat.config import TransformerConfig
from sat.errors import CheckpointError, SatError, listing
from sat.model import settings
from sat.model.core import HookedModel
from sat.model.mixin_stack import key_prefix
from sat.model.ownership import owned_tensors, plain_path
from sat.model.pretrained import base_weights, lineage, other_mixins
from sat.model.pretrained.base_weights import DEFAULT_HEAD, WORDS, Slot, all_slots, base_slots, matching_dtype
from sat.model.pretrained.deferred import row_reader
from sat.model.pretrained.lineage import CheckpointRef
from sat.model.pretrained.reader import StoredCheckpoint, open_checkpoint
from sat.model.pretrained.weights import tensors_by_plain_name
from sat.model.recording.arguments import json_round_trip
from sat.model.settings import live_config

_T = TypeVar("_T")

#: Endings of the settings that leave a trained model's output alone, or that the tensors and their ties already show.
_HARMLESS = (
    *("model_parallel_size", "init_method_std", "row_parallel_linear_final_bias", "logit_scale_init_value"),
    *("drop_path", "dropout", "dropout_prob", "bos_token_id", "eos_token_id", "decoder_start_token_id"),
    *("label_names", "problem_type", "add_balancing_loss", "balancing_loss_weight", "tie_word_embeddings"),
)


@dataclass(frozen=True)
class BaseDiff:
    """Holds the tensors and settings in which a model differs from a base checkpoint."""

    #: None if no base is known, or none opens. The diff then holds only what is known to have changed.
    base: CheckpointRef | None
    #: The tensors that differ from the base's or that it lacks, under each of their names.
    tensors: dict[str, Slot]
    #: The model's value of each setting that differs.
    settings: dict[str, Any]
    #: Whether the other tensors equal the base's only after rounding to a narrower type than the model has.
    is_rounded: bool = False
    #: The bases that could not be opened, each with the cause.
    unopened: tuple[tuple[CheckpointRef, str], ...] = ()
    #: The model's other mixins that the base holds too, with the same weights.
    held_mixins: tuple[str, ...] = ()

    @property
    def cost(self) -> tuple[int, int, bool]:
        """A sort key that is lower for a base which leaves less for the adapter's files to carry."""
        return len(self.settings), sum(slot.unsharded().numel for slot in self.tensors.values()), self.is_rounded


def diff_against_base(
    model: HookedModel,
    name: str,
    named_base: str | os.PathLike[str] | None,
    *,
    prefers_hf: bool,
    check: Callable[[BaseDiff], object],
) -> BaseDiff:
    """Compare the model with each checkpoint that could be the base of the mixin `name`, and return the smallest diff.

    A base that holds more of the model's other mixins comes first, since the files cannot carry those. Of equal bases
    the oldest is chosen, since other people are likeliest to have it. Every rank of a sharded model must call this.

    Args:
        named_base: compare with this checkpoint only.
        prefers_hf: try the checkpoints that transformers can open first. Those hold no mixins.
        check: raises a `CheckpointError` for a diff that the adapter's format cannot hold.
    """
    slots, group = base_slots(model, name), model.transformer.parallel_group
    if named_base is not None:
        stored = group.together(lambda: open_checkpoint(named_base))
        diff = _merged_over_ranks(model, slots, group.together(lambda: _compare(model, name, slots, stored)))
        check(diff)
        return diff

    search = _BaseSearch(model, name, slots)
    others = set() if prefers_hf else set(other_mixins.beside(model, name))

    def rank(diff: BaseDiff) -> tuple[int, ...]:
        return len(others.difference(diff.held_mixins)), *diff.cost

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
            if not any(rank(found)):
                break
        if accepted:
            return min(accepted, key=rank)
    if refusal is not None:
        raise CheckpointError(f"{refusal} {describe_unopened(search.unopened)}".strip())
    diff = search.without_base()
    check(diff)
    return diff


def describe_unopened(unopened: Sequence[tuple[CheckpointRef, str]]) -> str:
    """Return a sentence on why the last of the bases could not be opened, or "" if all could."""
    if not unopened:
        return ""
    base, cause = unopened[-1]
    return f"The base {base} cannot be opened ({cause}). If it has moved, pass its place as base= (--base)."


def has_task_head(model: HookedModel) -> bool:
    """Return whether the model ends in a task-specific classifier, which a pretrained base is unlikely to have."""
    head = getattr(model.config, "task_head", "none")
    return bool(model.head_prefix) and head != "none" and not head.endswith("_lm")


class _BaseSearch:
    """Compares a model with the checkpoints in its lineage, and keeps track of those that cannot be its base."""

    def __init__(self, model: HookedModel, name: str, slots: dict[str, Slot]) -> None:
        self.model, self.name, self.slots = model, name, slots
        self.group = model.transformer.parallel_group
        self.unopened: list[tuple[CheckpointRef, str]] = []
        #: The checkpoints that already hold the mixin.
        self.with_mixin = [base for base in lineage.known(model) if name in base.mixins]

    def groups(self, prefers_hf: bool) -> list[list[CheckpointRef]]:
        """Group the candidate bases in order of preference, each group oldest first.

        Those that need a download come after those on disk. A group is tried only if no earlier one has a usable base.
        """
        groups: dict[tuple[bool, bool], list[CheckpointRef]] = {}
        unmerged = {name for name, mixin in self.model.named_mixins().items() if not getattr(mixin, "is_merged", False)}
        for base in lineage.known(self.model):
            # Skip a base that has a mixin which the model no longer has: loading it would bring that back.
            if base not in self.with_mixin and set(base.mixins) <= unmerged:
                needs_download = any(self.group.gather_objects(base.needs_download()))
                groups.setdefault((prefers_hf and base.format != "hf", needs_download), []).append(base)
        return [groups[key] for key in sorted(groups)]

    def compare(self, base: CheckpointRef) -> BaseDiff | None:
        """Return the diff against `base`, or None if it cannot be opened or turns out to hold the mixin already."""
        stored = self._attempt(base, base.open)
        if stored is None:
            return None
        stored.wanted_class = type(self.model)
        if self._attempt(base, lambda: self._holds_mixin(stored)):
            self.with_mixin.append(base)
            return None
        diff = self._attempt(base, lambda: _compare(self.model, self.name, self.slots, stored))
        return diff and _merged_over_ranks(self.model, self.slots, diff)

    def without_base(self) -> BaseDiff:
        """Make a diff with no base: the trainable weights, a task head, and what changed since the last save."""
        model, unopened = self.model, tuple(self.unopened)
        names = set(base_weights.replaced_names(model, self.slots))
        trainable = {key for key, slot in self.slots.items() if getattr(slot.tensor, "requires_grad", False)}
        if has_frozen_weights(self.slots):  # `requires_grad` shows what trained only if something is frozen
            names |= trainable
        changed: dict[str, Any] = {}
        if has_task_head(model):
            names |= {key for key in self.slots if key.startswith(model.head_prefix)}
            changed = {key: getattr(model.config, key) for key in model.head_settings}
        since = None
        if self.with_mixin:
            last = self.with_mixin[-1]
            since = self._attempt(last, lambda: _compare(model, self.name, self.slots, last.open()))
        if since is not None:
            names |= _merged_over_ranks(model, self.slots, since).tensors.keys()
            changed |= since.settings
        return BaseDiff(None, {key: slot for key, slot in self.slots.items() if key in names}, changed, False, unopened)

    def _holds_mixin(self, stored: StoredCheckpoint) -> bool:
        """Return whether the checkpoint already contains the mixin that is being saved."""
        if self.name in CheckpointRef.of(stored).mixins:
            return True
        entry = self.model.mixin_stack.all_entries().get(self.name)
        if stored.manifest is not None and not (entry and entry.from_constructor):
            return False
        # No recipe tells of a constructor's mixin, or of any in SwissArmyTransformer's files. Its tensors do.
        owned = {id(tensor) for tensor in owned_tensors(self.model, self.name).values()}
        names = {key for key, slot in all_slots(self.model).items() if id(slot.tensor) in owned}
        names = {key for key in names if key.startswith(key_prefix(self.name)) or ".matrix_" in key}
        return any(plain_path(key) in names for key in stored.shards[0])

    def _attempt(self, base: CheckpointRef, read: Callable[[], _T]) -> _T | None:
        """Return the result of `read`. If it fails on any rank, record `base` as unopened and return None on all."""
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
    """Return whether any weight inside the layers is frozen or quantised, which shows that the user chose what trains.

    Only the layers count, since some architectures freeze their position tables anyway.
    """
    weights = [slot for key, slot in slots.items() if key.endswith(".weight") and ".layers." in key]
    return any(slot.is_quantized or not slot.tensor.requires_grad for slot in weights)


def _compare(model: HookedModel, name: str, slots: dict[str, Slot], stored: StoredCheckpoint) -> BaseDiff:
    """Compare this rank's shards and the model's settings with a checkpoint, which is read a block at a time."""
    if stored.hugging_face is not None:
        free = [key for key in stored.hugging_face.free if key in model.config.field_names()]
        stored.layout = {key: getattr(model.config, key) for key in free}
    specs = {key: slot.spec for key, slot in slots.items() if slot.spec is not None}
    base_tensors = tensors_by_plain_name(stored, specs)
    for prefix in model.submodels():
        if prefix + WORDS in base_tensors:
            base_tensors.setdefault(prefix + DEFAULT_HEAD, base_tensors[prefix + WORDS])
    own_rows = set(model.get_mixin(name).modules())
    for key, slot in slots.items():
        for rows in own_rows.intersection(getattr(slot.module, "token_rows", ())):
            base_tensors |= base_weights.without_token_rows(key, slot, base_tensors, rows.token_ids)

    changed = _changed_settings(model, stored)
    has_new_head = any(key in changed for key in model.head_settings)
    if has_new_head:
        changed |= {key: getattr(model.config, key) for key in model.head_settings}
    tensors, is_rounded = {}, False
    for key, slot in slots.items():
        if has_new_head and has_task_head(model) and key.startswith(model.head_prefix):
            tensors[key] = slot
        elif slot.is_quantized and f"{key}.codes" in base_tensors:
            if not _is_same_quantized(slot, key, base_tensors):
                tensors[key] = slot
        elif key not in base_tensors or (dtype := matching_dtype(slot, base_tensors[key])) is None:
            tensors[key] = slot
        elif dtype != slot.tensor.dtype:
            is_rounded = True
    held = other_mixins.held_by(model, name, stored, base_tensors)
    return BaseDiff(CheckpointRef.of(stored), tensors, changed, is_rounded, held_mixins=held)


def _is_same_quantized(slot: Slot, key: str, base_tensors: dict[str, LazyTensor]) -> bool:
    """Return whether a quantised weight has the same codes and scales as in a checkpoint that is quantised too."""
    return all(
        f"{key}.{name}" in base_tensors
        and matching_dtype(Slot(slot.tensor, name), base_tensors[f"{key}.{name}"]) is not None
        for name, _ in slot.tensor.named_buffers()
    )


def _merged_over_ranks(model: HookedModel, slots: dict[str, Slot], own: BaseDiff) -> BaseDiff:
    """Combine the ranks' diffs: a tensor has changed if its shard has changed on any rank."""
    found = model.transformer.parallel_group.gather_objects((list(own.tensors), own.is_rounded, own.held_mixins))
    names = {name for names, _, _ in found for name in names}
    tensors = {key: slot for key, slot in slots.items() if key in names}
    is_rounded = any(is_rounded for _, is_rounded, _ in found)
    held = tuple(name for name in own.held_mixins if all(name in held for _, _, held in found))
    return dataclasses.replace(own, tensors=tensors, is_rounded=is_rounded, held_mixins=held)


def _changed_settings(model: HookedModel, stored: StoredCheckpoint) -> dict[str, Any]:
    """Return the model's value of each setting that differs from the checkpoint's and can affect the output."""
    config = live_config(model)
    base_config = settings.make_config(type(model), argparse.Namespace(**stored.settings), {}, 1)
    ignored = set(model.hugging_face.free if model.hugging_face else ())
    # Without RoPE scaling the length only sizes the position table, which is compared anyway.
    if not getattr(config, "rotary_scaling", None):
        ignored.add("max_sequence_length")
    # RoBERTa's positions start after the pad id. In other families it changes nothing.
    if model.hugging_face is None or not model.hugging_face.model_type.endswith("roberta"):
        ignored.add("pad_token_id")
    changed, in_base = {}, _resolved_settings(base_config)
    for key, (value, resolved) in _resolved_settings(config).items():
        if key not in ignored and not key.endswith(_HARMLESS):
            base_value, base_resolved = in_base[key]
            if key.endswith("vocab_size") and (resolved or 0) > (base_resolved or base_config.vocab_size):
                continue  # loading the adapter adds the tokens again
            if value != base_value and resolved != base_resolved:
                changed[key] = value
    return changed


def _resolved_settings(config: TransformerConfig) -> dict[str, tuple[Any, Any]]:
    """Map each saved setting to its value as given, and to its value after defaults such as None are resolved."""
    resolved = config.spelt_out()
    saved = [field.name for field in dataclasses.fields(config) if field.metadata.get("saved", "always") == "always"]
    saved += [name for name in config.field_names() if name in resolved]  # a decoder's head is saved only if set
    return {key: (getattr(config, key), resolved.get(key, getattr(config, key))) for key in saved}


_LABEL_SETTINGS = ("label_names", "problem_type")
_SAMPLED_TENSORS, _SAMPLED_VALUES = 64, 4
#: Two copies of a weight may each have been rounded to bfloat16 or float16.
_TOLERANCE = {"rel_tol": 2**-7, "abs_tol": 2**-23}


@dataclass(frozen=True)
class BaseDescription:
    """Holds what an adapter's files say about their base: where it is, how to load it, and how to recognise it."""

    checkpoint: CheckpointRef | None = None
    #: The settings with which to load that checkpoint, where they are not its own.
    settings: dict[str, Any] = field(default_factory=dict)
    #: The class names and the kind of loss of a task head that the adapter carries.
    labels: dict[str, Any] = field(default_factory=dict)
    #: The first values of some of the base's weights. Unlike a hash, they survive a cast.
    samples: dict[str, list[float]] = field(default_factory=dict)
    #: The class of each mixin in that checkpoint on top of which the adapter was saved.
    mixins: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, model: HookedModel, name: str, diff: BaseDiff) -> "BaseDescription":
        """Describe the base of the mixin `name`.

        Only the first rank's result is valid, since only its shards begin where the full tensors do.
        """
        slots = {key: slot for key, slot in _comparable(model, name).items() if key not in diff.tensors}
        chosen = list(slots)[:: len(slots) // _SAMPLED_TENSORS + 1]
        samples = {key: [float(f"{value:.6g}") for value in _first_values(slots[key])] for key in chosen}
        samples = {key: values for key, values in samples.items() if all(map(math.isfinite, values))}
        labels = {}
        if has_task_head(model):
            labels = {key: getattr(model.config, key) for key in _LABEL_SETTINGS if getattr(model.config, key, None)}
        checkpoint = diff.base
        if checkpoint is None and diff.unopened:
            checkpoint = diff.unopened[-1][0]
        # Leave out the local cache's path, because an adapter is meant for other machines too.
        if checkpoint is not None:
            checkpoint = CheckpointRef(
                checkpoint.name, checkpoint.revision, checkpoint.iteration, format=checkpoint.format
            )
        mixins = [type(model.get_mixin(other)).__name__ for other in diff.held_mixins]
        return cls(checkpoint, json_round_trip(diff.settings), labels, samples, mixins)

    @classmethod
    def from_dict(cls, content: Any, path: Path) -> "BaseDescription":
        """Parse what `to_dict` gave. `path` names the file in errors."""
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} is damaged: it does not describe its base. Restore the file.")
        tables = {key: content.get(key, {}) for key in ("settings", "labels", "samples")}
        for key, table in tables.items():
            if not isinstance(table, dict) or (key == "samples" and not all(map(_is_numbers, table.values()))):
                raise CheckpointError(f"{path} is damaged: {key!r} is malformed. Restore the file.")
        labels = {key: value for key, value in tables["labels"].items() if key in _LABEL_SETTINGS}
        checkpoint = None if content.get("checkpoint") is None else CheckpointRef.from_dict(content["checkpoint"], path)
        mixins = content.get("mixins", [])
        if not isinstance(mixins, list) or not all(isinstance(class_name, str) for class_name in mixins):
            raise CheckpointError(f"{path} is damaged: 'mixins' is malformed. Restore the file.")
        return cls(checkpoint, tables["settings"], labels, tables["samples"], mixins)

    def to_dict(self) -> dict[str, Any]:
        content = vars(self) | {"checkpoint": self.checkpoint.to_dict() if self.checkpoint else None}
        if not self.mixins:
            del content["mixins"]
        return content

    def check_mixins(self, model: HookedModel, name: str, folder: Path) -> None:
        """Raise if the model lacks a mixin of the base, on top of which the mixin `name` was saved."""
        if missing := other_mixins.missing_classes(model, name, self.mixins):
            raise CheckpointError(
                f"The adapter in {folder} was made for {self.checkpoint}, and this model lacks its {listing(missing)}. "
                "Load that base, or pass strict=False to use it on this one."
            )

    def check_settings(self, model: HookedModel, folder: Path) -> None:
        """Raise if the model lacks the changed settings, such as a task head, with which the adapter was saved."""
        config = live_config(model)
        if any(json_round_trip(getattr(config, key, None)) != value for key, value in self.settings.items()):
            raise CheckpointError(
                f"The adapter in {folder} was made for a model with other settings. "
                f"Load its base with overwrite_args={self.settings!r}."
            )

    def check_weights(self, model: HookedModel, name: str, folder: Path) -> None:
        """Raise if the model's weights are not the base's, going by the sampled values. Casts and resharding pass.

        The mixin `name` must already be in the model.
        """
        slots, other = _comparable(model, name), []
        # Adapters of one base can be merged one after another.
        slots = {key: slot for key, slot in slots.items() if not getattr(slot.module, "holds_merged_adapter", False)}
        for key, values in self.samples.items():
            pairs = zip(values, _first_values(slots[key]), strict=False) if key in slots else ()
            if not all(math.isclose(saved, live, **_TOLERANCE) for saved, live in pairs):
                other.append(key)
        other = model.transformer.parallel_group.gather_objects(other)[0]
        if other:
            raise CheckpointError(
                f"The adapter in {folder} was made for {self.checkpoint or 'another base'}, and this model has other "
                f"values in {listing(other, 3)}. Load that base, or pass strict=False to use it on this one."
            )


def _comparable(model: HookedModel, name: str) -> dict[str, Slot]:
    """Return the parameters that should still equal the base's: all but the head and those that adapters replaced."""
    slots = base_slots(model, name)
    replaced = set(base_weights.replaced_names(model, slots))
    return {
        key: slot
        for key, slot in slots.items()
        if isinstance(slot.tensor, nn.Parameter)
        and slot.tensor.dim() > 0
        and slot.tensor.numel() > 0
        and key not in replaced
        and not (model.head_prefix and key.startswith(model.head_prefix))
    }


def _first_values(slot: Slot) -> list[float]:
    """Return the first few values of a tensor's first row, without crossing the end of the first rank's shard."""
    count = _SAMPLED_VALUES
    if slot.spec is not None and slot.spec.dim == slot.tensor.dim() - 1:
        count = min(count, slot.spec.shares(slot.group.size)[0])
    # A matrix that is about to be quantised is still in the checkpoint, and only this row of it should be read.
    start = row_reader(slot.tensor)(slice(0, 1)) if slot.tensor.dim() == 2 else slot.tensor.detach()
    row = start[(0,) * (start.dim() - 1)]
    return list(row[:count].tolist())


def _is_numbers(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) in (int, float) for value in values)
