"""Puts a checkpoint in Hugging Face's terms, or refuses if transformers would compute anything else from it."""

from typing import TYPE_CHECKING, Any

from sat.checkpoint.source import LazyTensor
from sat.checkpoint.writer import Checkpoint
from sat.errors import CheckpointError, listing
from sat.model import routes, settings
from sat.model.stored import WORD_TABLE

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel

# Attributes whose change leaves the result alone (sliced work), or shows in the weights (the head).
_EXPORTABLE_SETTINGS = ("product", "runner", "lookup", "lm_head")


def to_hugging_face(model: "BaseModel", checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    """The content of `config.json`, and the tensors. `model` gives the structure, and may be on the meta device."""
    cls, family = type(model), model.hugging_face
    if family is None:
        raise CheckpointError(f"{cls.__name__} has no counterpart in transformers. Use the safetensors or pt format.")
    if differences := _differences(model):
        raise CheckpointError(
            f"transformers cannot run this model: {'; '.join(differences)}. "
            "Remove that with del_mixin (--without NAME) or merge_lora (--merge-lora), "
            "or use the safetensors format, which keeps it."
        )
    theirs = family.write_config(settings.current_config(model), settings.make_config(cls, None, {}, 1))
    ties = checkpoint.manifest.ties.items()
    copies = {
        alias: checkpoint.tensors[main]
        for alias, main in ties
        if not (theirs.get("tie_word_embeddings") and main == WORD_TABLE)
    }
    tensors, uncovered = family.names.to_theirs({**checkpoint.tensors, **copies})
    if uncovered:
        raise CheckpointError(
            f"transformers' {family.architecture} has no place for {listing(uncovered)}. Use another format."
        )
    largest = max(tensors.values(), key=lambda tensor: tensor.numel)
    return theirs | {"dtype": str(largest.dtype).removeprefix("torch.")}, tensors


def _differences(model: "BaseModel") -> list[str]:
    """How the model departs from its family's own code."""
    found = [f"the mixin {name!r} was deleted" for name, merged in model._removed.items() if not merged]
    owners = {link.owner for link in model._binding.plan.links if not link.builtin}
    for name, entry in model._entries.items():
        has_hooks = any(link.owner == name for link in model._binding.plan.links)
        sets = any(setting.attribute not in _EXPORTABLE_SETTINGS for setting in entry.journal.settings)
        if name in owners or (not entry.from_constructor and (has_hooks or sets or entry.journal.replacements)):
            found.append(f"it has the mixin {name!r}")
    if "model" in owners:
        found.append(f"{type(model).__name__} has hooks of its own")
    if reason := routes.own_forward(model):
        found.append(reason)
    found += settings.unrecorded_changes(model, replays_mixins=False)
    found += [
        f"it has no {name}"
        for name in ("word_embeddings", "position_embeddings")
        if getattr(model.transformer, name, None) is None
    ]
    return found + [f"it was built with {key}=" for key in model.transformer._functions]
