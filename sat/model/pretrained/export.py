"""Puts a checkpoint in Hugging Face's terms, or refuses if transformers would compute anything else from it."""

import argparse
import inspect
from typing import Any

import torch
from torch import nn

from sat.checkpoint.folders import HF_LEFTOVERS
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.checkpoint.writer import Checkpoint
from sat.errors import CheckpointError, listing
from sat.hooks.chain import Link
from sat.model import fast_paths
from sat.model.core import HookedModel
from sat.model.live_config import live_config
from sat.model.ownership import is_quantized, plain_path
from sat.model.pretrained import settings
from sat.model.pretrained.blueprint import without_weights
from sat.model.recording.module_views import HOOKS, Child, View, differences, is_lora_layer, kind_of, view_of
from sat.mpu.groups import using_group

# Attributes whose change leaves the result alone (sliced work), or shows in the weights (the head).
_EXPORTABLE_SETTINGS = ("product", "runner", "lookup", "lm_head")
#: Endings of the attributes that the config follows, or that do not change what a trained model computes.
_HARMLESS = (
    *("vocab_size", "max_sequence_length", "num_layers", "untied_head", "layer_id", "_token_id", "loss_weights"),
    *("dropout", "dropout_prob", "drop_path", "init_method_std", "skip_init", "use_gpu_initialization"),
)


def to_hugging_face(model: HookedModel, checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    """The content of `config.json`, and the tensors. `model` gives the structure, and may be on the meta device."""
    cls, family = type(model), model.hugging_face
    if family is None:
        raise CheckpointError(f"{cls.__name__} has no counterpart in transformers. Use the safetensors or pt format.")
    config = live_config(model)
    plain = plain_build(model)
    if reasons := other_code(model, plain):
        raise CheckpointError(
            f"transformers cannot run this model: {'; '.join(reasons)}. "
            "Remove that with del_mixin (--without NAME) or merge_lora (--merge-lora), "
            "or use the safetensors format, which keeps it."
        )
    theirs, names = family.write_config(config), family.names(config)
    ties = checkpoint.manifest.ties.items()
    copies = {alias: checkpoint.tensors[main] for alias, main in ties if names.ties.get(alias) != main}
    try:
        tensors, uncovered = names.to_theirs({**checkpoint.tensors, **copies})
    except ValueError as error:
        raise CheckpointError(f"The weights do not fit transformers' {family.architecture}: {error}.") from None
    returned = argparse.Namespace(**family.read_config(theirs, "The exported config", tensors))
    family.refuse_losses(config, settings.make_config(cls, returned, {}, 1))
    if reasons := changed_modules(model, plain) or [f"{k} was replaced" for k in checkpoint.manifest.unrecorded]:
        raise CheckpointError(
            f"transformers would not run this model as it is: {listing(reasons, 6)}. "
            "Undo that, or use the safetensors format."
        )
    if uncovered:
        raise CheckpointError(
            f"transformers' {family.architecture} has no place for {listing(uncovered)}. Use another format."
        )
    largest = max(tensors.values(), key=lambda tensor: tensor.numel)
    theirs["dtype"] = str(largest.dtype).removeprefix("torch.")
    if checkpoint.manifest.leftovers:
        theirs[HF_LEFTOVERS] = checkpoint.manifest.leftovers
    return theirs, tensors


def other_code(model: HookedModel, plain: HookedModel) -> list[str]:
    """How the model departs from its family's own code. `plain` is its `plain_build`."""
    plain_parts = plain.submodels()  # whoever declared the format vouches for what that class builds
    found = [
        f"the mixin {name!r} was deleted" for name, merged in model.mixin_stack.all_removed().items() if not merged
    ]
    for prefix, member in model.submodels().items():
        links = member.mixin_stack.binding.plan.links
        built = plain_parts.get(prefix)
        vouched = {_identity(link) for link in built.mixin_stack.binding.plan.links} if built else set()
        foreign = {
            link.owner for link in links if _identity(link) not in vouched and not _serves_composite(member, link)
        }
        for name, entry in member.mixin_stack.entries.items():
            has_hooks = any(link.owner == name for link in links)
            sets = any(
                setting.attribute not in _EXPORTABLE_SETTINGS or is_quantized(setting.module)
                for setting in entry.journal.settings
            )
            wraps = any(type(edit.new) is not type(edit.old) for edit in entry.journal.replacements)
            if name in foreign or (not entry.from_constructor and (has_hooks or sets or wraps)):
                found.append(f"it has the mixin {prefix + name!r}")
        has_own_spec = built is None or type(member).layer_spec is not type(built).layer_spec
        if has_own_spec and member.transformer.varied_layers:
            found.append(f"{type(member).__name__} has layers of its own")
        if "model" in foreign:
            found.append(f"{type(member).__name__} has hooks of its own")
        if reason := fast_paths.own_forward(member, like=type(built) if built else HookedModel):
            found.append(reason)
    for member in model.leaf_models():
        transformer, config = member.transformer, member.config
        tables = ["word_embeddings", *(["position_embeddings"] * (config.use_position_table is not False))]
        found += [f"it has no {name}" for name in tables if getattr(transformer, name, None) is None]
        found += [f"it was built with {key}=" for key in transformer.given_functions]
    return found + settings.unrecorded_changes(model)


def _family(model: HookedModel) -> Any:
    """The class that declares the model's Hugging Face format."""
    return next(cls for cls in type(model).__mro__ if "hugging_face" in vars(cls))


def changed_modules(model: HookedModel, plain: HookedModel) -> list[str]:
    """How the model's modules differ from those that its family builds from its config, apart from weights and LoRA."""
    found, live = [], {}
    for path, module in model.named_modules(remove_duplicate=False):
        live[plain_path(path)] = module  # the layer inside a LoRA comes last
        if is_lora_layer(module) and view_of(module)[HOOKS]:
            found.append(f"{path} has torch forward hooks")
    for path, built in plain.named_modules(remove_duplicate=False):
        if path in live and (not path or kind_of(live[path]) == kind_of(built)):  # otherwise its parent tells
            found += _module_changes(path, live[path], built)
    for prefix, member in model.submodels().items():
        own = plain.submodels()[prefix].mixins
        extra = {link.owner for link in member.mixin_stack.binding.plan.links} - {"model", *own}
        if member is model:  # a part that is exported alone: what its composite added serves only that
            extra -= {name for name, entry in member.mixin_stack.entries.items() if entry.from_composite}
        found += [f"it has the mixin {prefix + name!r}" for name in sorted(extra)]
    return found


def _module_changes(path: str, module: nn.Module, built: nn.Module) -> list[str]:
    now, expected, found = view_of(module), view_of(built), []
    for name in differences(expected, now):
        if name == HOOKS:
            found.append(f"{path or 'the model'} has torch forward hooks")
        elif _matters(module, name, expected, now) and path.rpartition(".")[2] != "mixins":
            found.append(f"{path}.{name} was replaced".lstrip("."))
    return found


def _matters(module: nn.Module, name: str, expected: View, now: View) -> bool:
    """Whether a difference in this attribute could change what the model computes."""
    if name not in expected:  # nothing reads a new attribute, unless it hides a method or extends a sequence
        return hasattr(type(module), name) or isinstance(module, nn.Sequential)
    if isinstance(expected[name], Child):
        return True
    if kind_of(module) == "dropout" or name.endswith(_HARMLESS):
        return False
    return not _is_opaque(expected[name], now.get(name))


def _is_opaque(built: Any, now: Any) -> bool:
    """Whether each constructor makes such an object anew, so that two of them cannot be compared."""
    if isinstance(built, torch.Tensor):  # on the meta device it has no values
        return True
    is_data = isinstance(built, int | float | str | list | tuple | dict | set | Child | None)
    if inspect.isfunction(built) and inspect.isfunction(now):
        return built.__code__ is now.__code__
    return type(built) is type(now) and not is_data and not inspect.isbuiltin(built)


def plain_build(model: HookedModel) -> HookedModel:
    """What the model's family builds from its config, without weights."""
    values = settings.as_dict(model.provenance.args) | vars(live_config(model))
    with using_group(model.transformer.parallel_group):
        return without_weights(lambda: _family(model)(argparse.Namespace(**values | {"use_gpu_initialization": False})))


def _identity(link: Link) -> tuple[str, str, Any]:
    return link.owner, link.point, getattr(link.function, "__func__", link.function)


def _serves_composite(part: HookedModel, link: Link) -> bool:
    """Whether this is one of the blocks that a composite's architecture adds to its part."""
    entry = part.mixin_stack.entries.get(link.owner)
    return entry is not None and entry.from_composite and link.traits.is_backbone
