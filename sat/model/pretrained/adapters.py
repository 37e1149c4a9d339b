"""Implements `save_mixin` and `load_mixin`, which keep one mixin, such as a LoRA, in a folder of its own.

The folder holds the mixin's recipe, its unsharded tensors and a description of its base. It also carries every base
tensor that differs from the base checkpoint, such as a new classifier.
"""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sat import copy_on_write
from sat.checkpoint import checksums, overwriting
from sat.checkpoint.folders import HF_CONFIG, MIXIN_CONFIG, PEFT_CONFIG, SAT_CONFIG
from sat.checkpoint.lazy_tensor import LazyTensor, TensorSource
from sat.checkpoint.manifest import is_recipe
from sat.checkpoint.reshard import shard_of
from sat.checkpoint.staging import finish_interrupted_commit, staged
from sat.checkpoint.tensor_files import write_safetensors
from sat.errors import CheckpointError, MixinError, did_you_mean, listing, refuse_newer, warn
from sat.files import read_json, user_path, write_json
from sat.model import mixin_stack, vocabulary
from sat.model.core import HookedModel
from sat.model.edits import Snapshot
from sat.model.mixin_stack import key_prefix
from sat.model.ownership import added_mixins, owned_tensors, plain_path
from sat.model.pretrained import adapter_tokens, base_weights, peft_export, peft_format, peft_import, saving
from sat.model.pretrained.base_diff import BaseDescription, BaseDiff, describe_unopened, diff_against_base
from sat.model.pretrained.lineage import CheckpointRef
from sat.model.pretrained.reader import ADAPTER_NAME, StoredCheckpoint
from sat.model.pretrained.recipes import (
    add_as_recorded,
    build_mixin,
    describe_unrecorded,
    mixin_recipe,
    note_unrecorded_attributes,
)
from sat.model.pretrained.weights import find_ties, unsharded_shape
from sat.model.recording import attributes
from sat.model.recording.arguments import Recipe, same_construction
from sat.model.recording.snapshots import differences
from sat.model.registry import mixin_registry
from sat.mpu.groups import global_rank, using_group
from sat.mpu.random import forked_rng
from sat.mpu.sharded import shard_specs
from sat.resources import locate
from sat.sharding import ShardSpec

#: Version 2 added the base's name and samples, and the tensors that differ from the base's.
_WEIGHTS, _VERSION = "mixin.safetensors", 2
#: The prefix of the keys under which those base tensors are stored.
_CARRIED = "base/"
#: The settings that a model must share with the base for a mixin's weights to make sense in it.
_BASE_SETTINGS = (
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "head_size",
    "mlp_size",
    "layernorm_order",
    "is_gated_mlp",
)
_FILES = (MIXIN_CONFIG, _WEIGHTS, checksums.MIXIN_FILE_NAME, PEFT_CONFIG, peft_format.EXTRAS, *peft_format.WEIGHTS)


@dataclass(frozen=True)
class _AdapterFiles:
    """Holds the content of an adapter's folder in either format, with lazy tensors."""

    recipe: Recipe
    tensors: TensorSource
    #: The base's tensors that it replaces. Tied ones are one object under several names.
    carried: TensorSource = field(default_factory=dict)
    #: The mixin's `wrappers_beneath()` when it was saved.
    beneath: Mapping[str, int] | None = None
    #: For each of `_own_modules`, the attributes that were changed by hand.
    attributes: Mapping[str, Any] = field(default_factory=dict)
    #: The recipe of a score head to add with it.
    score: Recipe | None = None
    #: The token rows of a PEFT adapter. In sat's format they are among the tensors.
    token_rows: adapter_tokens.RowsByTable = field(default_factory=dict)


def save_mixin(
    model: HookedModel,
    name: str,
    folder: str | os.PathLike[str],
    format: str,
    overwrite: bool,
    base: str | os.PathLike[str] | None = None,
) -> None:
    """Write the mixin `name` to `folder`, in sat's format or PEFT's. See `BaseModel.save_mixin`."""
    if format not in ("safetensors", "peft"):
        raise CheckpointError(f"Unknown format {format!r}.{did_you_mean(format, ['peft'])} Use safetensors or peft.")
    mixin, group = model.get_mixin(name), model.transformer.parallel_group
    if getattr(mixin, "is_merged", False):
        raise MixinError(f"{name!r} has been merged into the model, and has nothing left to save. Use save_pretrained.")
    if global_rank() >= group.size:
        return
    if format == "peft":
        weights_file = peft_format.WEIGHTS[0]
        configs, tensors, diff = _peft_content(model, name, base)
    else:
        weights_file = _WEIGHTS
        configs, tensors, diff = _native_content(model, name, base)
    if diff.base is None and diff.unopened and group.rank == 0:
        warn(f"{describe_unopened(diff.unopened)} Without it, only what is known to have trained is saved.")

    def write() -> None:
        if group.rank != 0:
            return
        destination = user_path(folder)
        with staged(destination, overwrite, _outdated) as stage:
            # A checkpoint in the same folder has its own tokenizer, which must stay.
            if not any((destination / config).is_file() for config in (SAT_CONFIG, HF_CONFIG)):
                saving.finalize(model, stage, "1", "hf")
                for path in list(stage.iterdir()):
                    if path.name.lower() == "readme.md":  # the base's model card, which must not replace the adapter's
                        path.unlink()
            elif getattr(mixin, "token_rows", None):
                raise CheckpointError(
                    f"{name!r} has new tokens, and would replace the tokenizer of the checkpoint in {destination}. "
                    "Save it to a folder of its own."
                )
            for file, content in configs.items():
                write_json(content, stage / file)
            write_safetensors({key: LazyTensor.of(tensor) for key, tensor in tensors.items()}, stage / weights_file)
            if format != "peft":
                checksums.seal_mixin(stage)

    group.together(write)


def _outdated(folder: Path, stage: Path) -> list[str]:
    """List the files of an earlier adapter in `folder`, which a new one replaces."""
    return [*_FILES, *overwriting.set_companions_aside(folder, stage)]


def load_mixin(
    model: HookedModel, name: str, source: str | os.PathLike[str], location: Mapping[str, Any], strict: bool = True
) -> None:
    """Load an adapter's files into the mixin `name`, adding it if it is absent. See `BaseModel.load_mixin`.

    If the files do not fit, any mixin that was added is deleted again.
    """
    folder = locate(source, **location)
    holder, _ = model.holder_of(name)
    description = _read_description(folder)
    if strict:
        description.check_settings(model, folder)
        description.check_mixins(model, name, folder)
    if (folder / MIXIN_CONFIG).is_file():
        saved = _read_native(holder, folder)
    else:
        peft = peft_import.from_peft(holder, folder)
        saved = _AdapterFiles(peft.recipe, peft.tensors, peft.carried, score=peft.score, token_rows=peft.token_rows)
    end_tokens, before = adapter_tokens.stored_end_tokens(folder), Snapshot(model)
    try:
        token_ids = adapter_tokens.token_ids_of(saved.recipe, folder)
        adapter_tokens.extend_vocabulary(holder, folder, token_ids, {**saved.tensors, **saved.carried})
        _add_and_load(model, name, saved, description, folder, strict)
    except BaseException:
        before.restore()
        raise
    if model.predicts_tokens:
        vocabulary.add_end_tokens(model, end_tokens)


def _add_and_load(
    model: HookedModel, name: str, saved: _AdapterFiles, description: BaseDescription, folder: Path, strict: bool
) -> None:
    """Add the adapter's mixin unless the model has it, check that the files fit it, and copy their tensors in."""
    holder, own = model.holder_of(name)
    is_new = own not in holder.mixins
    _add_or_match(holder, saved.recipe | {"name": own}, folder)
    added = [name] if is_new else []
    try:
        if model.get_mixin(name).wrappers_beneath() != (saved.beneath or {}):
            raise CheckpointError(
                f"The DoRA in {folder} was learnt over other adapters than this model has on those layers. "
                "Load them in their first order."
            )
        if saved.score is not None:
            _add_or_match(model, saved.score, folder)
            added.append(saved.score["name"])
        if saved.token_rows:
            rows = adapter_tokens.completed_rows(holder, own, saved.token_rows, saved.carried)
            saved = dataclasses.replace(saved, tensors={**saved.tensors, **rows})
        _check_fit(model, name, saved, folder)
        if strict:
            description.check_weights(model, name, folder)
        _load_tensors(model, name, saved, description.labels)
        _restore_attributes(model, name, saved, is_new, str(folder))
    except BaseException:
        for one in reversed(added):
            model.del_mixin(one)
        raise
    if saved.score is not None:
        model.get_mixin(name).brought_head = saved.score["name"]


def base_of(folder: Path) -> CheckpointRef | None:
    """Return the base checkpoint that the adapter in `folder` names, in either format, or None if it names none."""
    return _read_description(folder).checkpoint


def name_on_base(folder: Path, base: StoredCheckpoint) -> str:
    """Return the name that the mixin in `folder` gets when `from_pretrained` loads it together with its base.

    That is "lora". If the base has a mixin of that name, it is the name under which the mixin was saved.
    """
    if ADAPTER_NAME in CheckpointRef.of(base).mixins and (folder / MIXIN_CONFIG).is_file():
        return str(_read_config(folder / MIXIN_CONFIG)["recipe"]["name"])
    return ADAPTER_NAME


def base_settings(folder: Path, cls: type[HookedModel]) -> dict[str, Any]:
    """Return the `overwrite_args` with which the adapter's base, of class `cls`, must be loaded."""
    settings = _read_description(folder).settings
    if (folder / MIXIN_CONFIG).is_file() or (folder / peft_format.EXTRAS).is_file():
        return settings
    return peft_import.head_settings(folder, cls)


def _peft_content(
    model: HookedModel, name: str, base: str | os.PathLike[str] | None
) -> tuple[dict[str, Any], dict[str, torch.Tensor], BaseDiff]:
    """Collect an adapter in PEFT's format: its JSON files by name, its tensors, and the diff against its base."""
    adapter = peft_export.to_peft(model, name, base)
    # PEFT runs the LoRA without the model's other mixins, so its files do not ask for them.
    description = BaseDescription.of(model, name, dataclasses.replace(adapter.diff, held_mixins=()))
    named = description.checkpoint
    place = {"base_model_name_or_path": named and named.name, "revision": named and named.revision}
    extras = {
        "format": peft_format.EXTRAS_FORMAT,
        "version": peft_format.EXTRAS_VERSION,
        "base": description.to_dict(),
        "score": adapter.score,
    }
    return {PEFT_CONFIG: place | adapter.config, peft_format.EXTRAS: extras}, adapter.tensors, adapter.diff


def _native_content(
    model: HookedModel, name: str, base: str | os.PathLike[str] | None
) -> tuple[dict[str, Any], dict[str, torch.Tensor], BaseDiff]:
    """Collect a mixin in sat's format: its JSON file by name, its tensors, and the diff against its base."""
    holder, own = model.holder_of(name)
    recipe, specs, group = mixin_recipe(holder, own), _specs_by_id(holder), model.transformer.parallel_group
    changed = {}
    for label, (module, inside) in _own_modules(model, name).items():
        by_hand = attributes.changed(module, mixin_stack.steps_of(model), skip=inside)
        changed[label] = by_hand.values
        note_unrecorded_attributes(recipe, by_hand)
    if unrecorded := describe_unrecorded(recipe):
        warn(f"These arguments of {own!r} cannot be recorded: {unrecorded}. Add the mixin yourself before load_mixin.")
    tensors = {
        key: specs[id(tensor)].join(group.all_gather(tensor.detach())) if id(tensor) in specs else tensor
        for key, tensor in owned_tensors(holder, own).items()
    }
    diff = diff_against_base(model, name, base, prefers_hf=False, check=_refuse_quantized)
    _refuse_changed_base(model, diff)
    ties = find_ties({key: slot.tensor for key, slot in diff.tensors.items()})
    tensors |= {_CARRIED + key: slot.unsharded().read() for key, slot in diff.tensors.items() if key not in ties}
    config = {
        "format": "sat-mixin",
        "version": _VERSION,
        "recipe": recipe,
        "base": {key: getattr(holder.config, key) for key in _BASE_SETTINGS},
        "beneath": model.get_mixin(name).wrappers_beneath(),
        "ties": ties,
        "attributes": {label: values for label, values in changed.items() if values},
        "base_description": BaseDescription.of(model, name, diff).to_dict(),
    }
    return {MIXIN_CONFIG: config}, tensors, diff


def _own_modules(model: HookedModel, name: str) -> dict[str, tuple[nn.Module, set[nn.Module]]]:
    """Return the modules that belong to the mixin `name`: itself, under "mixin", and each of its wrappers, by path.

    Each comes with the set of base modules inside it, which do not belong to the mixin.
    """
    entry = model.mixin_stack.all_entries().get(name)
    edits = entry.journal.replacements if entry else []
    wrappers = {plain_path(edit.path): (edit.new, set(edit.old.modules())) for edit in edits}
    return {"mixin": (model.get_mixin(name), set()), **wrappers}


def _refuse_changed_base(model: HookedModel, diff: BaseDiff) -> None:
    """Refuse to save if an attribute of the base was changed by hand, unless the base checkpoint has that change."""
    added = added_mixins(model)
    in_added = {
        module
        for name in added
        for root, inside in _own_modules(model, name).values()
        for module in set(root.modules()) - inside
    }
    by_hand = attributes.changed(model, mixin_stack.steps_of(model), skip=in_added)
    own = {plain_path(key): value for key, value in (by_hand.values | by_hand.unrecorded).items()}
    manifest = diff.base.open().manifest if diff.base is not None else None
    stored = manifest.attributes | manifest.unrecorded if manifest else {}
    in_mixins = tuple(key_prefix(name) for name in added)
    in_base = {plain_path(key): value for key, value in stored.items() if not key.startswith(in_mixins)}
    names = [key for key in differences(in_base, own) if not key.endswith("dropout.p")]
    if names:
        raise CheckpointError(
            f"A mixin's files cannot hold these changes to its base: {listing(names, 6)}. Use save_pretrained, "
            "or name a checkpoint that has them with base=."
        )


def _restore_attributes(model: HookedModel, name: str, saved: _AdapterFiles, is_new: bool, place: str) -> None:
    """Give the mixin and its wrappers the plain attributes that they had when they were saved."""
    mixin, modules = model.get_mixin(name), _own_modules(model, name)
    # If arguments were not recorded, the caller built the mixin and its attributes stay.
    if not is_new and not describe_unrecorded(saved.recipe):
        for module, inside in modules.values():
            attributes.reset(module, mixin_stack.steps_of(model), skip=inside)
    attributes.restore_recipe(mixin, saved.recipe | ({"state": {}} if is_new else {}), place)
    for label, values in saved.attributes.items():
        if label in modules:
            attributes.restore(modules[label][0], values, place, model.first_weight().device)


def _refuse_quantized(diff: BaseDiff) -> None:
    """Refuse a diff that has quantised weights in it, since an adapter's files carry only floats."""
    if quantized := [key for key, slot in diff.tensors.items() if slot.is_quantized]:
        raise CheckpointError(
            f"A mixin's files cannot hold these weights, which differ from {diff.base or 'the base'} and were then "
            f"quantised: {listing(quantized, 6)}. Use save_pretrained, or name their own checkpoint with base=."
        )


def _specs_by_id(model: HookedModel) -> dict[int, ShardSpec]:
    """Map the id of each sharded tensor of the model to its shard spec."""
    state = model.state_dict(keep_vars=True)
    return {id(state[key]): spec for key, spec in shard_specs(model, model.transformer.parallel_group.size).items()}


def _read_description(folder: Path) -> BaseDescription:
    """Read what the adapter in `folder` says about its base, in either format."""
    finish_interrupted_commit(folder)
    if (folder / MIXIN_CONFIG).is_file():
        content = _read_config(folder / MIXIN_CONFIG)
        return BaseDescription.from_dict(content.get("base_description"), folder / MIXIN_CONFIG)
    if (folder / PEFT_CONFIG).is_file():
        return peft_import.read_description(folder)
    raise CheckpointError(
        f"{folder} holds no mixin: it has neither {MIXIN_CONFIG} nor {PEFT_CONFIG}. For a whole model, "
        "use from_pretrained."
    )


def _read_config(path: Path) -> dict[str, Any]:
    """Read and validate a `mixin.json` of any version."""
    content = read_json(path)
    refuse_newer(path, content.get("version"), _VERSION)
    if content.get("version") == 1:
        content |= {"ties": {}, "base_description": {}, "attributes": {}}
    if (
        content.get("format") != "sat-mixin"
        or not is_recipe(content.get("recipe"))
        or not all(isinstance(content.get(key), dict) for key in ("base", "ties", "attributes"))
        or not all(isinstance(values, dict) for values in content["attributes"].values())
    ):
        raise CheckpointError(
            f"{path} is damaged: it lacks its format, recipe, base, ties or attributes. Restore the file."
        )
    return content


def _read_native(model: HookedModel, folder: Path) -> _AdapterFiles:
    """Open an adapter in sat's format, after checking that it was made for a model of this one's sizes."""
    content = _read_config(folder / MIXIN_CONFIG)
    base = {key: value for key, value in content["base"].items() if key in _BASE_SETTINGS}
    actual = {key: getattr(model.config, key) for key in base}
    other = [f"{key} {value!r}, not {actual[key]!r}" for key, value in base.items() if actual[key] != value]
    if other:
        raise CheckpointError(f"The mixin in {folder} was made for a model with {listing(other)}. Load its own base.")
    if not (folder / _WEIGHTS).is_file():
        raise CheckpointError(f"{folder} lacks {_WEIGHTS}. Copy the whole folder.")
    stored = checksums.read_weights(folder / _WEIGHTS, folder / checksums.MIXIN_FILE_NAME, folder / MIXIN_CONFIG)
    own = {key: tensor for key, tensor in stored.items() if not key.startswith(_CARRIED)}
    changed = {key.removeprefix(_CARRIED): tensor for key, tensor in stored.items() if key not in own}
    for alias, main in content["ties"].items():
        if not isinstance(main, str) or main not in changed:
            raise CheckpointError(f"{folder / _WEIGHTS} lacks {main}, to which {alias} is tied. Copy the whole folder.")
        changed[alias] = changed[main]
    return _AdapterFiles(content["recipe"], own, changed, content.get("beneath"), content["attributes"])


def _add_or_match(model: HookedModel, recipe: Recipe, folder: Path) -> None:
    """Add the recipe's mixin to the model. If the model has one of that name, check that it was built alike."""
    name = recipe["name"]
    is_new = name not in model.mixins
    if not is_new and model.get_mixin(name).is_merged:
        raise MixinError(
            f"{name!r} has been merged into the model. To load another on top, call del_mixin({name!r}) first."
        )
    unrecorded = describe_unrecorded(recipe)
    if unrecorded and is_new:
        raise CheckpointError(
            f"{folder} could not record these arguments: {unrecorded}. Add the {recipe['class']} as {name!r} first."
        )
    with forked_rng(model.first_weight().device), using_group(model.transformer.parallel_group):
        mixin: Any = None if unrecorded else build_mixin(recipe, str(folder))
        if is_new:
            add_as_recorded(model, name, mixin, recipe)
        elif mixin is not None and not same_construction(model.mixins[name], mixin):
            raise MixinError(
                f"The model's {name!r} was built with other arguments than the one in {folder}. "
                f"Call del_mixin({name!r}) first."
            )
    own = model.get_mixin(name)
    if token_ids := adapter_tokens.token_ids_of(recipe, folder):
        if not own.token_rows:
            own.train_tokens(token_ids)
        elif own.trainable_token_indices != token_ids:
            raise MixinError(
                f"The model's {name!r} trains other tokens than the one in {folder}. Call del_mixin first."
            )


def _check_fit(model: HookedModel, name: str, saved: _AdapterFiles, folder: Path) -> None:
    """Raise if the adapter's tensors do not have the names and shapes that the mixin and the model need."""
    live, specs = owned_tensors(*model.holder_of(name)), _specs_by_id(model)
    problems = [f"{key} is missing" for key in live if key not in saved.tensors]
    problems += [f"{key} has no place" for key in saved.tensors if key not in live]
    for key, tensor in live.items():
        shape = unsharded_shape(tensor, specs.get(id(tensor)))
        if key in saved.tensors and saved.tensors[key].shape != shape:
            problems.append(f"{key} is {list(saved.tensors[key].shape)}, not {list(shape)}")
    problems += base_weights.carried_misfits(model, saved.carried)
    if problems:
        raise CheckpointError(f"The weights in {folder} do not fit {name!r} in this model: {listing(problems, 6)}.")


def _load_tensors(model: HookedModel, name: str, saved: _AdapterFiles, labels: Mapping[str, Any]) -> None:
    """Copy the adapter's tensors into the model. All are read first, so that a damaged file changes nothing."""
    live, specs, group = owned_tensors(*model.holder_of(name)), _specs_by_id(model), model.transformer.parallel_group

    def read() -> tuple[dict[str, torch.Tensor], dict[Any, torch.Tensor]]:
        own = {}
        for key, tensor in live.items():
            shard = shard_of(saved.tensors[key], specs.get(id(tensor)), group.rank, group.size)
            own[key] = shard.copy_to(torch.empty(shard.shape, dtype=shard.dtype))
        return own, base_weights.read_carried(model, saved.carried)

    own, replacements = group.together(read)
    base_weights.install_carried(model, name, replacements, labels)
    mixin = model.get_mixin(name)
    if isinstance(mixin, mixin_registry.get("LoraMixin", "sat")):
        for layer in mixin.layers().values():
            layer.widen()
        mixin.token_rows.to(torch.promote_types(model.first_weight().dtype, torch.float32))
    for key, tensor in live.items():
        copy_on_write.overwrite(tensor, own[key])
