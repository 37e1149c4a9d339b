"""Puts a checkpoint in Hugging Face's terms, or refuses if transformers would compute anything else from it."""

import argparse
from typing import TYPE_CHECKING, Any

from sat.checkpoint.folders import HF_LEFTOVERS
from sat.checkpoint.source import LazyTensor
from sat.checkpoint.writer import Checkpoint
from sat.errors import CheckpointError, listing
from sat.model.assembly import parts, routes
from sat.model.assembly.ownership import is_quantized
from sat.model.storage import settings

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
    config = settings.current_config(model)
    theirs, names = family.write_config(config), family.names(config)
    ties = checkpoint.manifest.ties.items()
    copies = {alias: checkpoint.tensors[main] for alias, main in ties if names.ties.get(alias) != main}
    try:
        tensors, uncovered = names.to_theirs({**checkpoint.tensors, **copies})
    except ValueError as error:
        raise CheckpointError(f"The weights do not fit transformers' {family.architecture}: {error}.") from None
    returned = argparse.Namespace(**family.read_config(theirs, "The exported config", tensors))
    family.refuse_losses(config, settings.make_config(cls, returned, {}, 1))
    if uncovered:
        raise CheckpointError(
            f"transformers' {family.architecture} has no place for {listing(uncovered)}. Use another format."
        )
    largest = max(tensors.values(), key=lambda tensor: tensor.numel)
    theirs["dtype"] = str(largest.dtype).removeprefix("torch.")
    if checkpoint.manifest.leftovers:
        theirs[HF_LEFTOVERS] = checkpoint.manifest.leftovers
    return theirs, tensors


def _differences(model: "BaseModel") -> list[str]:
    """How the model departs from its family's own code."""
    # Whoever declared the format vouches for the hooks and the forward of that class.
    family = next(cls for cls in type(model).__mro__ if "hugging_face" in vars(cls))
    vouched = (family.__module__,) if family is type(model) else ()
    found = [f"the mixin {name!r} was deleted" for name, merged in parts.removed(model).items() if not merged]
    for prefix, member in parts.members(model).items():
        links = member._binding.plan.links
        foreign = {link.owner for link in links if not link.builtin and not (vouched and _is_own(member, link.owner))}
        for name, entry in member._entries.items():
            has_hooks = any(link.owner == name for link in links)
            sets = any(
                setting.attribute not in _EXPORTABLE_SETTINGS or is_quantized(setting.module)
                for setting in entry.journal.settings
            )
            wraps = any(type(edit.new) is not type(edit.old) for edit in entry.journal.replacements)
            if name in foreign or (not entry.from_constructor and (has_hooks or sets or wraps)):
                found.append(f"it has the mixin {prefix + name!r}")
        if "model" in foreign:
            found.append(f"{type(member).__name__} has hooks of its own")
        if reason := routes.own_forward(member, trusted=("sat.", *vouched)):
            found.append(reason)
    for member in parts.runners(model):
        transformer, config = member.transformer, member.config
        tables = ["word_embeddings", *(["position_embeddings"] * (config.use_position_table is not False))]
        found += [f"it has no {name}" for name in tables if getattr(transformer, name, None) is None]
        found += [f"it was built with {key}=" for key in transformer._functions]
    return found + settings.unrecorded_changes(model, replays_mixins=False)


def _is_own(model: "BaseModel", owner: str) -> bool:
    return owner == "model" or (owner in model._entries and model._entries[owner].from_constructor)
