"""LoRA adapters in PEFT's format, in both directions. Module names come from the family's name map."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from sat.checkpoint.folders import PEFT_CONFIG
from sat.checkpoint.layouts import Rename, Transpose
from sat.checkpoint.name_map import Counterparts, NameMap
from sat.checkpoint.safetensors_io import read_safetensors
from sat.checkpoint.source import LazyTensor
from sat.checkpoint.torch_io import read_torch
from sat.errors import CheckpointError, listing
from sat.model.assembly import parts
from sat.model.assembly.ownership import plain_path
from sat.model.layers import PART_NAMES
from sat.model.registry import mixin_registry
from sat.model.storage.peft_layouts import Update, rearranged, stacked
from sat.model.storage.recipes import Recipe, recipe_for
from sat.textfiles import read_json

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel

WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
_KEY = re.compile(
    r"base_model\.model\.(.+?)\.((?:lora_[AB]|base_layer)\.weight|lora_magnitude_vector(?:\.weight)?|weight|bias)"
)
_THEIR_KEYS = ("lora_A.weight", "lora_B.weight", "lora_magnitude_vector")
#: Options that we read, that the tensors already show, or that only describe. Any other that is set is refused.
_UNDERSTOOD = frozenset(
    [
        "peft_type",
        "r",
        "lora_alpha",
        "lora_dropout",
        "use_rslora",
        "use_dora",
        "rank_pattern",
        "alpha_pattern",
        "bias",
        "init_lora_weights",
        "target_modules",
        "modules_to_save",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "fan_in_fan_out",
        "task_type",
        "inference_mode",
        "base_model_name_or_path",
        "revision",
        "auto_mapping",
        "peft_version",
        "megatron_core",
        "qalora_group_size",
        "eva_config",
    ]
)
#: The other initialisations, such as PiSSA, rewrite the base weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


def to_peft(model: "BaseModel", name: str) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """PEFT has one pair of matrices for each layer of transformers, so our three on a layer they fuse become one."""
    mixin, names = model.get_mixin(name), _names(model)
    if not isinstance(mixin, mixin_registry.get("LoraMixin", "sat")):
        raise CheckpointError(
            f"PEFT's format holds LoRA, but {name!r} is a {type(mixin).__name__}. Use the default format."
        )
    if mixin._beneath():
        raise CheckpointError(
            f"{name!r} is a DoRA over another adapter, and means something else without it. Merge that one first."
        )
    part = name.removesuffix(parts.holder(model, name)[1])
    layers = {f"{part}{plain_path(path)}.weight": layer for path, layer in mixin.layers().items()}
    updates = _their_updates(layers, names, name)
    tensors = {
        f"{_PREFIX}{module}.{key}": tensor
        for module, update in updates.items()
        for key, tensor in zip(_THEIR_KEYS, (update.first, update.second, update.lengths), strict=True)
        if tensor is not None
    }
    copied = {}
    for path, layer in mixin.copies().items():
        found = _counterparts(names, f"{part}{plain_path(path)}.weight", name)
        if not isinstance(found.layout, Rename) or getattr(layer, "shard_specs", None):
            raise CheckpointError(f"Only a task head can be written to PEFT's modules_to_save, not {path}.")
        copied[module := found.theirs[0].removesuffix(".weight")] = layer
        tensors |= {f"{_PREFIX}{module}.{key}": tensor for key, tensor in layer.state_dict().items()}
    alphas = {m: u.scaling * (u.rank**0.5 if mixin.use_rslora else u.rank) for m, u in updates.items()}
    config = {
        "peft_type": "LORA",
        "task_type": ("SEQ_2_SEQ_LM" if model._parts else "CAUSAL_LM") if model._predicts_tokens else None,
        "target_modules": list(updates),
        "modules_to_save": list(copied) or None,
        "r": mixin.r,
        "lora_alpha": mixin.lora_alpha,
        "rank_pattern": {module: update.rank for module, update in updates.items() if update.rank != mixin.r},
        "alpha_pattern": {
            module: alpha for module, alpha in alphas.items() if not math.isclose(alpha, mixin.lora_alpha)
        },
        "lora_dropout": mixin.lora_dropout,
        "use_rslora": mixin.use_rslora,
        "use_dora": mixin.use_dora,
        "fan_in_fan_out": any(isinstance(_counterparts(names, weight, name).layout, Transpose) for weight in layers),
        "bias": "none",
    }
    return config, tensors


def _their_updates(layers: dict[str, Any], names: NameMap, name: str) -> dict[str, Update]:
    """From our adapted layers, by weight, to the update of each of their modules."""
    ours = {weight: Update.of(layer) for weight, layer in layers.items()}
    theirs: dict[str, Update] = {}
    for weight, layer in layers.items():
        found = _counterparts(names, weight, name)
        modules = [names.live_name(other).removesuffix(".weight") for other in found.theirs]
        if len(found.ours) > 1:
            if ours[weight].lengths is not None and any(other not in ours for other in found.ours):
                raise CheckpointError(f"PEFT's DoRA covers all of {modules[0]}, but {name!r} adapts only half.")
            theirs[modules[0]] = stacked([ours.get(other) for other in found.ours])
            continue
        pieces = rearranged(ours[weight], found.layout, to_ours=False)
        if len(pieces) > 1 and len(layer._part_specs) > 1:
            theirs |= {modules[at]: pieces[at].narrowed(i * layer.r, layer.r) for i, at in enumerate(layer.parts)}
        else:
            theirs |= zip(modules, pieces, strict=True)
    return theirs


def _counterparts(names: NameMap, weight: str, name: str) -> Counterparts:
    found = names.of_ours(weight)
    if found is None:
        path = weight.removesuffix(".weight")
        raise CheckpointError(
            f"transformers has no counterpart of {path}, which {name!r} adapts. Use the default format."
        )
    return found


def from_peft(model: "BaseModel", folder: Path) -> tuple[Recipe, dict[str, LazyTensor]]:
    """The recipe of an equal LoraMixin, and its tensors."""
    config, names = _read_config(folder / PEFT_CONFIG), _names(model)
    matrices, ours = dict[str, dict[str, torch.Tensor]](), dict[str, LazyTensor]()
    for key, tensor in _read_weights(folder).items():
        match = _KEY.fullmatch(key)
        found = match and names.of_theirs(f"{match[1]}.weight")
        if not (match and found) or (match[2] in ("weight", "bias") and not config.get("modules_to_save")):
            raise CheckpointError(
                f"{folder} holds {key}, which is not LoRA on a linear layer of {type(model).__name__}."
            )
        weight, kind = found[0].ours[0], match[2].partition(".")[0]
        if kind == "base_layer":  # PEFT adds the head's own weight when it adapts the head
            _check_unchanged(model, weight, tensor, f"{folder}: {key}")
        elif kind in ("weight", "bias"):
            ours[weight.removesuffix("weight") + kind] = tensor
        else:
            matrices.setdefault(match[1], {})[kind] = tensor.read()
    copied = sorted({key.rpartition(".")[0] for key in ours})
    if config.get("modules_to_save") and not copied:
        raise CheckpointError(
            f"{folder / PEFT_CONFIG} sets modules_to_save, but the weights hold no such linear layer."
        )
    updates, is_split = _our_updates(matrices, names, config, folder)
    targets, ranks, alphas = [], {}, {}
    for path, by_part in updates.items():
        ranks[path], scaling = max(update.rank for update in by_part.values()), by_part[min(by_part)].scaling
        alphas[path] = scaling * (ranks[path] ** 0.5 if config["use_rslora"] else ranks[path])
        letters = PART_NAMES.get(path.rpartition(".")[2], "") if is_split else ""
        targets.append(f"{path}:{''.join(letters[at] for at in sorted(by_part))}" if letters else path)
        for at, update in by_part.items():
            update = update.restated(ranks[path], scaling)
            values = {"matrix_A": update.first, "matrix_B": update.second, "magnitude": update.lengths}
            ours |= {f"{path}.{key}.{at}": LazyTensor.of(value) for key, value in values.items() if value is not None}
    arguments = {
        **{key: config[key] for key in ("r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora")},
        "targets": sorted(targets),
        "split_fused": is_split,
        "rank_pattern": {path: rank for path, rank in ranks.items() if rank != config["r"]},
        "alpha_pattern": {path: a for path, a in alphas.items() if not math.isclose(a, config["lora_alpha"])},
        "modules_to_save": copied,
    }
    return recipe_for(mixin_registry.get("LoraMixin", "sat"), [], arguments), ours


def _our_updates(
    matrices: dict[str, dict[str, torch.Tensor]], names: NameMap, config: dict[str, Any], folder: Path
) -> tuple[dict[str, dict[int, Update]], bool]:
    """The update of each part of each of our layers, and whether transformers keeps a fused layer's parts apart."""
    updates, is_split = dict[str, dict[int, Update]](), False
    for module, stored in matrices.items():
        rank, alpha = (_setting(config, option, module, folder) for option in ("r", "lora_alpha"))
        first, second = stored.get("lora_A"), stored.get("lora_B")
        if first is None or second is None or (first.shape[:-1], second.shape[1:]) != ((rank,), (rank,)) or not rank:
            shapes = listing(f"{kind} {list(tensor.shape)}" for kind, tensor in stored.items())
            raise CheckpointError(
                f"The weights in {folder} do not fit {PEFT_CONFIG}: {module} needs lora_A and lora_B of rank {rank}, "
                f"but has {shapes}."
            )
        scaling = alpha / (rank**0.5 if config["use_rslora"] else rank)
        found, at = cast(tuple[Counterparts, int], names.of_theirs(f"{module}.weight"))
        is_split |= len(found.theirs) > 1
        update = Update(first, second, stored.get("lora_magnitude_vector"), scaling)
        try:
            pieces = rearranged(update, found.layout, to_ours=True)
        except ValueError as error:
            raise CheckpointError(f"The weights in {folder} do not fit {module}: {error}.") from None
        for weight, piece in zip(found.ours, pieces, strict=True):
            updates.setdefault(weight.removesuffix(".weight"), {})[at] = piece
    return updates, is_split


def _names(model: "BaseModel") -> NameMap:
    if model.hugging_face is None:
        raise CheckpointError(f"{type(model).__name__} has no counterpart in transformers, so it has no PEFT format.")
    return model.hugging_face.names(model.config)


def _read_config(path: Path) -> dict[str, Any]:
    defaults = {
        "r": 8,
        "lora_alpha": 8,
        "lora_dropout": 0.0,
        "use_rslora": False,
        "use_dora": False,
        "rank_pattern": {},
        "alpha_pattern": {},
    }
    config: dict[str, Any] = defaults | {key: value for key, value in read_json(path).items() if value is not None}
    refused = [key for key, value in config.items() if value and key not in _UNDERSTOOD]
    allowed = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_INITS}
    refused = [key for key, values in allowed.items() if config.get(key, values[0]) not in values] + refused
    for key, default in defaults.items():
        if not isinstance(config[key], int | float if type(default) in (int, float) else type(default)):
            raise CheckpointError(f"{path}: {key} is {config[key]!r}, but should be like {default!r}.")
    for key in ("lora_alpha", "rank_pattern", "alpha_pattern"):
        values = config[key].values() if isinstance(config[key], dict) else [config[key]]
        if not all(type(value) in (int, float) and abs(value) < math.inf for value in values):
            raise CheckpointError(f"{path}: {key} is {config[key]!r}, but should hold only finite numbers.")
    if refused:
        raise CheckpointError(
            f"{path} sets {listing((f'{key}={config[key]!r}' for key in refused), 4)}, which sat does not implement."
        )
    return config


def _read_weights(folder: Path) -> dict[str, LazyTensor]:
    for name, read in zip(WEIGHTS, (read_safetensors, read_torch), strict=True):
        if (folder / name).is_file():
            return read(folder / name)
    raise CheckpointError(f"{folder} has {PEFT_CONFIG} but no {WEIGHTS[0]}. Copy the whole folder.")


def _setting(config: dict[str, Any], option: str, module: str, folder: Path) -> Any:
    """PEFT's patterns are regular expressions for the end of a module's name."""
    patterns = config["rank_pattern" if option == "r" else "alpha_pattern"]
    try:
        return next(
            (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), config[option]
        )
    except re.error as error:
        raise CheckpointError(
            f"{folder / PEFT_CONFIG}: a pattern for {option} is no regular expression ({error})."
        ) from None


def _check_unchanged(model: "BaseModel", weight: str, stored: LazyTensor, place: str) -> None:
    group = model.transformer.parallel_group
    found = [(key, t) for key, t in model.state_dict().items() if plain_path(key) == weight]
    if not found:
        raise CheckpointError(f"{place} cannot be checked against a quantised model. Load the adapter first.")
    path, live = found[0]
    spec = getattr(model.get_submodule(path.rpartition(".")[0]), "shard_specs", {}).get("weight")
    whole = spec.join(group.all_gather(live)) if spec else live
    coarser = min(whole.dtype, stored.dtype, key=lambda dtype: dtype.itemsize)
    if not torch.equal(whole.to("cpu", coarser), stored.read().to(coarser)):
        raise CheckpointError(
            f"{place} differs from the model's own weight. Load the base that this adapter was trained on."
        )
