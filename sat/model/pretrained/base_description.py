"""What an adapter's files say about their base, so that loading can find that base and notice another."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from sat.errors import CheckpointError, listing
from sat.model.core import HookedModel
from sat.model.live_config import live_config
from sat.model.pretrained import carried
from sat.model.pretrained.base_changes import Changes, has_task_head
from sat.model.pretrained.base_tensors import Slot, base_slots
from sat.model.pretrained.bases import Base

_LABEL_SETTINGS = ("label_names", "problem_type")
_SAMPLED_TENSORS, _SAMPLED_VALUES = 64, 4
#: Two copies of a weight may each have been rounded to bfloat16 or float16.
_TOLERANCE = {"rel_tol": 2**-7, "abs_tol": 2**-23}


@dataclass(frozen=True)
class BaseDescription:
    checkpoint: Base | None = None
    #: The settings with which to load that checkpoint, where they are not its own.
    settings: dict[str, Any] = field(default_factory=dict)
    #: The class names and the kind of loss of a task head that the adapter carries.
    labels: dict[str, Any] = field(default_factory=dict)
    #: The first values of some of the base's weights. Unlike a hash, they survive a cast.
    samples: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: HookedModel, name: str, changes: Changes) -> "BaseDescription":
        """Describe the base of the mixin `name`. Call it on the first rank, whose shards begin as the tensors do."""
        slots = {key: slot for key, slot in _comparable(model, name).items() if key not in changes.tensors}
        chosen = list(slots)[:: len(slots) // _SAMPLED_TENSORS + 1]
        samples = {key: [float(f"{value:.6g}") for value in _first_values(slots[key])] for key in chosen}
        samples = {key: values for key, values in samples.items() if all(map(math.isfinite, values))}
        labels = {}
        if has_task_head(model):
            labels = {key: getattr(model.config, key) for key in _LABEL_SETTINGS if getattr(model.config, key, None)}
        checkpoint = changes.base
        if checkpoint is None and changes.unopened:
            checkpoint = changes.unopened[-1][0]
        if checkpoint is not None:  # an adapter is made to be shared, and this machine's cache is nobody else's
            checkpoint = Base(checkpoint.name, checkpoint.revision, checkpoint.iteration, format=checkpoint.format)
        return cls(checkpoint, _as_json(changes.settings), labels, samples)

    @classmethod
    def from_dict(cls, content: Any, path: Path) -> "BaseDescription":
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} is damaged: it does not describe its base. Restore the file.")
        tables = {key: content.get(key, {}) for key in ("settings", "labels", "samples")}
        for key, table in tables.items():
            if not isinstance(table, dict) or (key == "samples" and not all(map(_is_numbers, table.values()))):
                raise CheckpointError(f"{path} is damaged: {key!r} is malformed. Restore the file.")
        labels = {key: value for key, value in tables["labels"].items() if key in _LABEL_SETTINGS}
        checkpoint = None if content.get("checkpoint") is None else Base.from_dict(content["checkpoint"], path)
        return cls(checkpoint, tables["settings"], labels, tables["samples"])

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"checkpoint": self.checkpoint.to_dict() if self.checkpoint else None}

    def check_settings(self, model: HookedModel, folder: Path) -> None:
        config = live_config(model)
        if any(_as_json(getattr(config, key, None)) != value for key, value in self.settings.items()):
            raise CheckpointError(
                f"The adapter in {folder} was made for a model with other settings. "
                f"Load its base with overwrite_args={self.settings!r}."
            )

    def check_weights(self, model: HookedModel, name: str, folder: Path) -> None:
        """Raise if the model, which has the mixin `name` by now, is not a copy, cast or reshard of the base."""
        slots, other = _comparable(model, name), []
        # Adapters of one base can be merged one after another.
        slots = {key: slot for key, slot in slots.items() if not getattr(slot.module, "holds_merged_adapter", False)}
        for key, values in self.samples.items():
            pairs = zip(values, _first_values(slots[key]), strict=False) if key in slots else ()
            if not all(math.isclose(theirs, ours, **_TOLERANCE) for theirs, ours in pairs):
                other.append(key)
        other = model.transformer.parallel_group.gather_objects(other)[0]
        if other:
            raise CheckpointError(
                f"The adapter in {folder} was made for {self.checkpoint or 'another base'}, and this model has other "
                f"values in {listing(other, 3)}. Load that base, or pass strict=False to use it on this one."
            )


def _comparable(model: HookedModel, name: str) -> dict[str, Slot]:
    """The parameters that should still be the base's: not the head, nor what other adapters brought."""
    slots = base_slots(model, name)
    replaced = set(carried.replaced_names(model, slots))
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
    count = _SAMPLED_VALUES
    if slot.spec is not None and slot.spec.dim == slot.tensor.dim() - 1:
        count = min(count, slot.spec.shares(slot.group.size)[0])
    row = slot.tensor.detach()[(0,) * (slot.tensor.dim() - 1)]
    return list(row[:count].tolist())


def _is_numbers(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) in (int, float) for value in values)


def _as_json(value: Any) -> Any:
    """Tuples as lists, as a file gives them back."""
    return json.loads(json.dumps(value))
