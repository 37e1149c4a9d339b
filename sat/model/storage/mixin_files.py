"""One mixin as a folder of its own: its recipe, its whole tensors, and what the base must be like."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from sat.checkpoint import checksums
from sat.checkpoint.folders import MIXIN_CONFIG, PEFT_CONFIG
from sat.checkpoint.manifest import is_recipe
from sat.checkpoint.reshard import shard_of
from sat.checkpoint.safetensors_io import read_safetensors, write_safetensors
from sat.checkpoint.source import LazyTensor, TensorSource
from sat.checkpoint.staging import finish_interrupted_commit, staged
from sat.errors import CheckpointError, MixinError, did_you_mean, listing, refuse_newer, warn
from sat.model.assembly import parts
from sat.model.assembly.ownership import owned_tensors
from sat.model.storage import peft_files
from sat.model.storage.recipes import build_mixin, describe_unrecorded, same_construction, stack_recipe
from sat.mpu.initialize import global_rank, using_group
from sat.mpu.random import forked_rng
from sat.mpu.sharded import shard_specs
from sat.paths import user_path
from sat.resources import locate
from sat.sharding import ShardSpec
from sat.textfiles import read_json, write_json

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel

_WEIGHTS, _VERSION = "mixin.safetensors", 1
#: The settings on which the meaning of a mixin's weights depends.
_BASE = ("num_layers", "hidden_size", "num_attention_heads", "head_size", "mlp_size", "layernorm_order", "is_gated_mlp")
_FILES = (MIXIN_CONFIG, _WEIGHTS, checksums.MIXIN_FILE_NAME, PEFT_CONFIG, *peft_files.WEIGHTS)


@dataclass(frozen=True)
class _Saved:
    recipe: dict[str, Any]
    tensors: TensorSource
    beneath: Any = None


def save_mixin(model: "BaseModel", name: str, folder: str | os.PathLike[str], format: str, overwrite: bool) -> None:
    if format not in ("safetensors", "peft"):
        raise CheckpointError(f"Unknown format {format!r}.{did_you_mean(format, ['peft'])} Use safetensors or peft.")
    mixin, group = model.get_mixin(name), model.transformer.parallel_group
    if getattr(mixin, "_spent", False):
        raise MixinError(f"{name!r} has been merged into the model, and has nothing left to save. Use save_pretrained.")
    if global_rank() >= group.size:
        return
    if format == "peft":
        files, (description, tensors) = (PEFT_CONFIG, peft_files.WEIGHTS[0]), peft_files.to_peft(model, name)
    else:
        files, (description, tensors) = (MIXIN_CONFIG, _WEIGHTS), _describe(*parts.holder(model, name))

    def write() -> None:
        if group.rank == 0:
            with staged(user_path(folder), overwrite, lambda *_: _FILES) as stage:
                write_json(description, stage / files[0])
                write_safetensors({key: LazyTensor.of(tensor) for key, tensor in tensors.items()}, stage / files[1])
                if format != "peft":
                    checksums.seal_mixin(stage)

    group.together(write)


def load_mixin(model: "BaseModel", name: str, source: str | os.PathLike[str], location: Mapping[str, Any]) -> None:
    folder, (model, name) = locate(source, **location), parts.holder(model, name)
    finish_interrupted_commit(folder)
    if (folder / MIXIN_CONFIG).is_file():
        saved = _read(model, folder)
    elif (folder / PEFT_CONFIG).is_file():
        saved = _Saved(*peft_files.from_peft(model, folder))
    else:
        raise CheckpointError(
            f"{folder} holds no mixin: it has neither {MIXIN_CONFIG} nor {PEFT_CONFIG}. For a whole model, "
            "use from_pretrained."
        )
    recipe, is_new = saved.recipe | {"name": name}, name not in model.mixins
    if not is_new and model.get_mixin(name)._spent:
        raise MixinError(
            f"{name!r} has been merged into the model. To load another on top, call del_mixin({name!r}) first."
        )
    unrecorded = describe_unrecorded(recipe)
    if unrecorded and is_new:
        raise CheckpointError(
            f"{folder} could not record these arguments: {unrecorded}. Add the {recipe['class']} as {name!r} first."
        )
    with forked_rng(model._first_weight().device), using_group(model.transformer.parallel_group):
        mixin: Any = None if unrecorded else build_mixin(recipe, str(folder))
        if is_new:
            replaces = [owner for owner in recipe.get("replaces", ()) if owner == "model" or owner in model.mixins]
            model.add_mixin(name, mixin, bool(recipe.get("reinit")), replaces=replaces)
        elif mixin is not None and not same_construction(model.mixins[name], mixin):
            raise MixinError(
                f"The model's {name!r} was built with other arguments than the one in {folder}. "
                f"Call del_mixin({name!r}) first."
            )
    try:
        if model.get_mixin(name)._beneath() != (saved.beneath or {}):
            raise CheckpointError(
                f"The DoRA in {folder} was learnt over other adapters than this model has on those layers. "
                "Load them in their first order."
            )
        _fill(model, name, saved.tensors, folder)
    except BaseException:
        if is_new:
            model.del_mixin(name)
        raise


def _specs(model: "BaseModel") -> dict[int, ShardSpec]:
    state = model.state_dict(keep_vars=True)
    return {id(state[key]): spec for key, spec in shard_specs(model, model.transformer.parallel_group.size).items()}


def _describe(model: "BaseModel", name: str) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    recipe, specs, group = stack_recipe(model, name), _specs(model), model.transformer.parallel_group
    if unrecorded := describe_unrecorded(recipe):
        warn(f"These arguments of {name!r} cannot be recorded: {unrecorded}. Add the mixin yourself before load_mixin.")
    tensors = {
        key: specs[id(tensor)].join(group.all_gather(tensor.detach())) if id(tensor) in specs else tensor
        for key, tensor in owned_tensors(model, name).items()
    }
    base = {key: getattr(model.config, key) for key in _BASE}
    return {
        "format": "sat-mixin",
        "version": _VERSION,
        "recipe": recipe,
        "base": base,
        "beneath": model.get_mixin(name)._beneath(),
    }, tensors


def _read(model: "BaseModel", folder: Path) -> _Saved:
    path = folder / MIXIN_CONFIG
    content = read_json(path)
    refuse_newer(path, content.get("version"), _VERSION)
    if (
        content.get("format") != "sat-mixin"
        or not is_recipe(content.get("recipe"))
        or not isinstance(content.get("base"), dict)
    ):
        raise CheckpointError(f"{path} is damaged: it lacks its format, recipe or base. Restore the file.")
    base = {key: value for key, value in content["base"].items() if key in _BASE}
    if other := [
        f"{key} {value!r}, not {getattr(model.config, key)!r}"
        for key, value in base.items()
        if getattr(model.config, key) != value
    ]:
        raise CheckpointError(f"The mixin in {folder} was made for a model with {listing(other)}. Load its own base.")
    if not (folder / _WEIGHTS).is_file():
        raise CheckpointError(f"{folder} lacks {_WEIGHTS}. Copy the whole folder.")
    return _Saved(content["recipe"], read_safetensors(folder / _WEIGHTS), content.get("beneath"))


def _fill(model: "BaseModel", name: str, tensors: TensorSource, folder: Path) -> None:
    """Everything is checked before anything is copied."""
    live, specs, group = owned_tensors(model, name), _specs(model), model.transformer.parallel_group
    problems = [f"{key} is missing" for key in live if key not in tensors]
    problems += [f"{key} has no place" for key in tensors if key not in live]
    for key, tensor in live.items():
        shape = specs[id(tensor)].whole_shape(tensor.shape) if id(tensor) in specs else tuple(tensor.shape)
        if key in tensors and tensors[key].shape != shape:
            problems.append(f"{key} is {list(tensors[key].shape)}, not {list(shape)}")
    if problems:
        raise CheckpointError(f"The weights in {folder} do not fit {name!r} in this model: {listing(problems, 6)}.")
    for key, tensor in live.items():
        shard_of(tensors[key], specs.get(id(tensor)), group.rank, group.size).copy_to(tensor.detach())
