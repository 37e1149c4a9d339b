"""Converts a model to Hugging Face's config and tensor names, or refuses if transformers would compute anything else.

To find out, it builds a reference model, which is what the family's own class makes from the same config, and compares
the two: their hooks, their mixins' edits and their modules' attributes.
"""

import argparse
import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from sat.checkpoint.folders import HF_LEFTOVERS
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.checkpoint.writer import Checkpoint
from sat.errors import CheckpointError, listing
from sat.hooks.chain import Link
from sat.model import fast_paths, settings
from sat.model.core import HookedModel
from sat.model.edits import Journal
from sat.model.ownership import is_quantized, plain_path
from sat.model.pretrained.recipes import nested_changes, without_weights
from sat.model.recording.snapshots import HOOKS, Child, ModuleSnapshot, differences, is_lora_layer, kind_of, snapshot_of
from sat.model.settings import live_config
from sat.mpu.groups import using_group

#: Attributes that a mixin may set: they only slice a computation, or (the head) show in the exported weights.
_EXPORTABLE_SETTINGS = ("product", "runner", "lookup", "lm_head")
#: Endings of the attributes that the config follows, or that do not change what a trained model computes.
_HARMLESS = (
    *("vocab_size", "max_sequence_length", "num_layers", "untied_head", "layer_id", "_token_id", "loss_weights"),
    *("dropout", "dropout_prob", "drop_path", "init_method_std", "skip_init", "use_gpu_initialization"),
)


def to_hugging_face(model: HookedModel, checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    """Return the content of `config.json` and the tensors under their Hugging Face names.

    The values come from `checkpoint`. `model` gives only the structure, and may be on the meta device.
    """
    cls, family = type(model), model.hugging_face
    if family is None:
        raise CheckpointError(f"{cls.__name__} has no counterpart in transformers. Use the safetensors or pt format.")
    config = live_config(model)
    reference = reference_model(model)
    if reasons := code_differences(model, reference):
        raise CheckpointError(
            f"transformers cannot run this model: {'; '.join(reasons)}. "
            "Remove that with del_mixin (--without NAME) or merge_lora (--merge-lora), "
            "or use the safetensors format, which keeps it."
        )
    hf_config, names = family.write_config(config), family.names(config)
    ties = checkpoint.manifest.ties.items()
    copies = {alias: checkpoint.tensors[main] for alias, main in ties if names.ties.get(alias) != main}
    try:
        tensors, uncovered = names.to_hf({**checkpoint.tensors, **copies})
    except ValueError as error:
        raise CheckpointError(f"The weights do not fit transformers' {family.architecture}: {error}.") from None
    read_back = argparse.Namespace(**family.read_config(hf_config, "The exported config", tensors))
    family.refuse_losses(config, settings.make_config(cls, read_back, {}, 1))
    if reasons := module_differences(model, reference) or [f"{k} was replaced" for k in checkpoint.manifest.unrecorded]:
        raise CheckpointError(
            f"transformers would not run this model as it is: {listing(reasons, 6)}. "
            "Undo that, or use the safetensors format."
        )
    if uncovered:
        raise CheckpointError(
            f"transformers' {family.architecture} has no place for {listing(uncovered)}. Use another format."
        )
    largest = max(tensors.values(), key=lambda tensor: tensor.numel)
    hf_config["dtype"] = str(largest.dtype).removeprefix("torch.")
    if checkpoint.manifest.leftovers:
        hf_config[HF_LEFTOVERS] = checkpoint.manifest.leftovers
    return hf_config, tensors


def reference_model(model: HookedModel) -> HookedModel:
    """Build, without weights, the model that transformers would run: the family's own class on the same config."""
    family: Any = next(cls for cls in type(model).__mro__ if "hugging_face" in vars(cls))
    values = settings.as_dict(model.provenance.args) | vars(live_config(model)) | {"use_gpu_initialization": False}
    with using_group(model.transformer.parallel_group):
        return without_weights(lambda: family(argparse.Namespace(**values)))


def code_differences(model: HookedModel, reference: HookedModel, ignored: Collection[str] = ()) -> list[str]:
    """Describe the code that the model runs and its `reference_model` does not, or the reverse: mixins, hooks, layers.

    The mixins that are named in `ignored` are not reported.
    """
    found = []
    for name, was_merged in model.mixin_stack.all_removed().items():
        if not was_merged:
            found.append(f"the mixin {name!r} was deleted")
    reference_parts = reference.submodels()
    for prefix, part in model.submodels().items():
        built = reference_parts.get(prefix)
        links = part.mixin_stack.binding.plan.links
        expected = {_identity(link) for link in built.mixin_stack.binding.plan.links} if built else set()
        unexpected = {
            link.owner for link in links if _identity(link) not in expected and not _serves_composite(part, link)
        }
        for name, entry in part.mixin_stack.entries.items():
            has_effect = any(link.owner == name for link in links) or _edits_change_results(entry.journal)
            if prefix + name not in ignored and (name in unexpected or (has_effect and not entry.from_constructor)):
                found.append(f"it has the mixin {prefix + name!r}")
        has_own_spec = built is None or type(part).layer_spec is not type(built).layer_spec
        if has_own_spec and part.transformer.varied_layers:
            found.append(f"{type(part).__name__} has layers of its own")
        if "model" in unexpected:
            found.append(f"{type(part).__name__} has hooks of its own")
        if reason := fast_paths.own_forward(part, like=type(built) if built else HookedModel):
            found.append(reason)
    for part in model.leaf_models():
        tables = ["word_embeddings"] if part.config.vocab_size else []
        if part.config.use_position_table is not False:
            tables.append("position_embeddings")
        found += [f"it has no {name}" for name in tables if getattr(part.transformer, name, None) is None]
        found += [f"it was built with {key}=" for key in part.transformer.given_functions]
    return found + nested_changes(model)


def _edits_change_results(journal: Journal) -> bool:
    """Return whether a mixin's edits do more than slice computations or replace modules by copies."""
    for setting in journal.settings:
        if setting.attribute not in _EXPORTABLE_SETTINGS or is_quantized(setting.module):
            return True
    return any(type(edit.new) is not type(edit.old) for edit in journal.replacements)


def _identity(link: Link) -> tuple[str, str, Any]:
    """Return a key that is equal for the same hook in two models."""
    return link.owner, link.point, getattr(link.function, "__func__", link.function)


def _serves_composite(part: HookedModel, link: Link) -> bool:
    """Return whether a hook belongs to a mixin that a composite's own architecture adds to one of its parts."""
    entry = part.mixin_stack.entries.get(link.owner)
    return entry is not None and entry.from_composite and link.traits.is_backbone


def module_differences(model: HookedModel, reference: HookedModel, ignored: Collection[str] = ()) -> list[str]:
    """Describe how the model's modules differ from those of its `reference_model`, apart from weights and LoRA.

    The mixins that are named in `ignored` are not reported.
    """
    found, live = [], {}
    for path, module in model.named_modules(remove_duplicate=False):
        live[plain_path(path)] = module  # the layer inside a LoRA comes last
        if is_lora_layer(module) and snapshot_of(module)[HOOKS]:
            found.append(f"{path} has torch forward hooks")
    for path, built in reference.named_modules(remove_duplicate=False):
        # A replaced module is reported as a change of its parent.
        if path in live and (not path or kind_of(live[path]) == kind_of(built)):
            found += _module_changes(path, live[path], built)
    for prefix, member in model.submodels().items():
        own = reference.submodels()[prefix].mixins
        extra = {link.owner for link in member.mixin_stack.binding.plan.links} - {"model", *own}
        if member is model:  # when a part is exported alone, ignore the mixins that its composite added
            extra -= {name for name, entry in member.mixin_stack.entries.items() if entry.from_composite}
        found += [f"it has the mixin {prefix + name!r}" for name in sorted(extra) if prefix + name not in ignored]
    return found


def _module_changes(path: str, module: nn.Module, built: nn.Module) -> list[str]:
    """Describe the attributes in which one module differs from the same module of the reference model."""
    now, expected, found = snapshot_of(module), snapshot_of(built), []
    for name in differences(expected, now):
        if name == HOOKS:
            found.append(f"{path or 'the model'} has torch forward hooks")
        elif _matters(module, name, expected, now) and path.rpartition(".")[2] != "mixins":
            found.append(f"{path}.{name} was replaced".lstrip("."))
    return found


def _matters(module: nn.Module, name: str, expected: ModuleSnapshot, now: ModuleSnapshot) -> bool:
    """Return whether a difference in the attribute `name` could change what the model computes."""
    if name not in expected:  # nothing reads a new attribute, unless it hides a method or extends a sequence
        return hasattr(type(module), name) or isinstance(module, nn.Sequential)
    if isinstance(expected[name], Child):
        return True
    if kind_of(module) == "dropout" or name.endswith(_HARMLESS):
        return False
    return not _is_opaque(expected[name], now.get(name))


def _is_opaque(built: Any, now: Any) -> bool:
    """Return whether two attribute values are objects that each constructor call makes anew, and so count as equal."""
    if isinstance(built, torch.Tensor):  # on the meta device it has no values
        return True
    is_data = isinstance(built, int | float | str | list | tuple | dict | set | Child | None)
    if inspect.isfunction(built) and inspect.isfunction(now):
        return built.__code__ is now.__code__
    return type(built) is type(now) and not is_data and not inspect.isbuiltin(built)
