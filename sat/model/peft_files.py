"""LoRA adapters in PEFT's format, in both directions. Module names come from the family's name map."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from sat.checkpoint.name_map import NameMap, Transpose
from sat.checkpoint.safetensors_io import read_safetensors
from sat.checkpoint.source import LazyTensor
from sat.checkpoint.torch_io import read_torch
from sat.errors import CheckpointError, listing
from sat.model.ownership import plain_path
from sat.model.recipes import Recipe, recipe_for
from sat.model.registry import mixin_registry
from sat.textfiles import read_json

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel

CONFIG, WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
_KEY = re.compile(
    r"base_model\.model\.(.+)\.(lora_A\.weight|lora_B\.weight|lora_magnitude_vector(?:\.weight)?|base_layer\.weight)"
)
_OUR_KEYS = {"lora_A": "matrix_A.0", "lora_B": "matrix_B.0", "lora_magnitude_vector": "magnitude.0"}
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
    """PEFT has one pair of matrices for a fused layer, so three of rank r become one of rank 3r."""
    mixin, names = model.get_mixin(name), _names(model)
    if not isinstance(mixin, mixin_registry.get("LoraMixin", "sat")):
        raise CheckpointError(
            f"PEFT's format holds LoRA, but {name!r} is a {type(mixin).__name__}. Use the default format."
        )
    if mixin._beneath():
        raise CheckpointError(
            f"{name!r} is a DoRA over another adapter, and means something else without it. Merge that one first."
        )
    tensors: dict[str, torch.Tensor] = {}
    ranks, alphas, transposed = {}, {}, False
    for path, layer in mixin.layers().items():
        rule = names.rule_for(f"{plain_path(path)}.weight")
        if rule is None:
            raise CheckpointError(
                f"transformers has no counterpart of {path}, which {name!r} adapts. Use the default format."
            )
        theirs, transposed = rule[1].removesuffix(".weight"), transposed or isinstance(rule[0], Transpose)
        whole = layer.whole_matrices()
        tensors |= {
            f"{_PREFIX}{theirs}.{key}": t
            for key, t in zip(("lora_A.weight", "lora_B.weight", "lora_magnitude_vector"), whole, strict=False)
        }
        ranks[theirs] = len(whole[0])
        alphas[theirs] = layer.scaling * (ranks[theirs] ** 0.5 if mixin.use_rslora else ranks[theirs])
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if model.config.is_causal else None,
        "target_modules": list(ranks),
        "r": mixin.r,
        "lora_alpha": mixin.lora_alpha,
        "rank_pattern": {module: rank for module, rank in ranks.items() if rank != mixin.r},
        "alpha_pattern": {module: alpha for module, alpha in alphas.items() if alpha != mixin.lora_alpha},
        "lora_dropout": mixin.lora_dropout,
        "use_rslora": mixin.use_rslora,
        "use_dora": mixin.use_dora,
        "fan_in_fan_out": transposed,
        "bias": "none",
    }
    return config, tensors


def from_peft(model: "BaseModel", folder: Path) -> tuple[Recipe, dict[str, LazyTensor]]:
    """The recipe of an equal LoraMixin, and its tensors."""
    config, names = _read_config(folder / CONFIG), _names(model)
    ours: dict[str, LazyTensor] = {}
    ranks, alphas = {}, {}
    for key, tensor in _read_weights(folder).items():
        match = _KEY.fullmatch(key)
        weight = next(iter(names.to_ours({f"{match[1]}.weight": tensor})), "") if match else ""
        if match is None or names.rule_for(weight) is None:
            raise CheckpointError(
                f"{folder} holds {key}, which is not LoRA on a linear layer of {type(model).__name__}."
            )
        path, kind = weight.removesuffix(".weight"), match[2].partition(".")[0]
        if kind == "base_layer":  # PEFT adds the head's own weight when it adapts the head
            _check_unchanged(model, weight, tensor, f"{folder}: {key}")
            continue
        ours[f"{path}.{_OUR_KEYS[kind]}"] = tensor
        ranks[path], alphas[path] = (_setting(config, option, match[1], folder) for option in ("r", "lora_alpha"))
    arguments = {
        **{key: config[key] for key in ("r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora")},
        "targets": sorted(ranks),
        "split_fused": False,
        "rank_pattern": {path: rank for path, rank in ranks.items() if rank != config["r"]},
        "alpha_pattern": {path: alpha for path, alpha in alphas.items() if alpha != config["lora_alpha"]},
    }
    return recipe_for(mixin_registry.get("LoraMixin", "sat"), [], arguments), ours


def _names(model: "BaseModel") -> NameMap:
    if model.hugging_face is None:
        raise CheckpointError(f"{type(model).__name__} has no counterpart in transformers, so it has no PEFT format.")
    return model.hugging_face.names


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
    config = defaults | {key: value for key, value in read_json(path).items() if value is not None}
    refused = [key for key, value in config.items() if value and key not in _UNDERSTOOD]
    allowed = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_INITS}
    refused = [key for key, values in allowed.items() if config.get(key, values[0]) not in values] + refused
    for key, default in defaults.items():
        if not isinstance(config[key], int | float if type(default) in (int, float) else type(default)):
            raise CheckpointError(f"{path}: {key} is {config[key]!r}, but should be like {default!r}.")
    if refused:
        raise CheckpointError(
            f"{path} sets {listing((f'{key}={config[key]!r}' for key in refused), 4)}, which sat does not implement."
        )
    return config


def _read_weights(folder: Path) -> dict[str, LazyTensor]:
    for name, read in zip(WEIGHTS, (read_safetensors, read_torch), strict=True):
        if (folder / name).is_file():
            return read(folder / name)
    raise CheckpointError(f"{folder} has {CONFIG} but no {WEIGHTS[0]}. Copy the whole folder.")


def _setting(config: dict[str, Any], option: str, module: str, folder: Path) -> Any:
    """PEFT's patterns are regular expressions for the end of a module's name."""
    patterns = config["rank_pattern" if option == "r" else "alpha_pattern"]
    try:
        return next(
            (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), config[option]
        )
    except re.error as error:
        raise CheckpointError(
            f"{folder / CONFIG}: a pattern for {option} is no regular expression ({error})."
        ) from None


def _check_unchanged(model: "BaseModel", weight: str, stored: LazyTensor, place: str) -> None:
    group = model.transformer.parallel_group
    path, live = next((key, t) for key, t in model.state_dict().items() if plain_path(key) == weight)
    spec = getattr(model.get_submodule(path.rpartition(".")[0]), "shard_specs", {}).get("weight")
    whole = spec.join(group.all_gather(live)) if spec else live
    coarser = min(whole.dtype, stored.dtype, key=lambda dtype: dtype.itemsize)
    if not torch.equal(whole.to("cpu", coarser), stored.read().to(coarser)):
        raise CheckpointError(
            f"{place} differs from the model's own weight. Load the base that this adapter was trained on."
        )
