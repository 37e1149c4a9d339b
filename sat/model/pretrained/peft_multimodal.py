"""Renames a PEFT adapter's modules between a whole multimodal model of transformers and the text model inside it."""

import re
from pathlib import Path
from typing import Any, TypeVar

from sat.checkpoint.lazy_tensor import LazyTensor
from sat.checkpoint.multimodal import Multimodal, module_holding
from sat.errors import listing, warn
from sat.model.pretrained.adapter_tokens import TOKEN_IDS
from sat.model.pretrained.peft_format import KEY_PREFIX, PATTERNS, option_for

_T = TypeVar("_T")


def for_text_model(
    outer: Multimodal, config: dict[str, Any], tensors: dict[str, LazyTensor], folder: Path
) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    """Return an adapter's config and tensors as they would be for the text model alone, and warn about what is lost.

    An adapter that was trained on the text model alone is returned as it is.
    """
    towers = {key: module_holding(key, outer.tower_modules) for key in tensors}
    kept = {outer.text_name(key): tensor for key, tensor in tensors.items() if towers[key] is None}
    if kept.keys() == tensors.keys():
        return config, tensors
    if left_out := sorted({tower for tower in towers.values() if tower}):
        warn(
            f"These parts of the adapter {folder} are left out: {listing(left_out)}. The model has only the text part."
        )

    config = dict(config)
    adapted = [key.removesuffix(".lora_A.weight") for key in tensors if key.endswith(".lora_A.weight")]
    parameters = {target.rpartition(".")[2] for target in config["target_parameters"]}
    adapted += [f"{module.removesuffix('.base_layer')}.{name}" for module in adapted for name in parameters]
    config["target_parameters"] = [outer.text_name(target) for target in config["target_parameters"]]
    for option, pattern in PATTERNS.items():  # a pattern is matched against the name in the whole model
        values = {module: option_for(config, option, module, folder) for module in adapted}
        config[pattern] = {
            re.escape(outer.text_name(module)): value for module, value in values.items() if value != config[option]
        }
    saved = [outer.text_name(module) for module in config["modules_to_save"]]
    config["modules_to_save"] = [module for module in saved if any(f"{module}." in key for key in kept)]
    if isinstance(config.get(TOKEN_IDS), dict):
        config[TOKEN_IDS] = {outer.text_name(module): ids for module, ids in config[TOKEN_IDS].items()}
    return config, kept


def for_whole_model(
    outer: Multimodal, config: dict[str, Any], tensors: dict[str, _T]
) -> tuple[dict[str, Any], dict[str, _T]]:
    """Return the config and tensors of an export, with the module names that transformers' whole model has."""
    config = dict(config)
    for option in ("target_modules", "target_parameters", "modules_to_save", TOKEN_IDS, *PATTERNS.values()):
        modules = config.get(option)
        if isinstance(modules, dict):
            config[option] = {outer.whole_name(module): value for module, value in modules.items()}
        elif modules and option != TOKEN_IDS:  # as a list, that option holds tokens
            config[option] = [outer.whole_name(module) for module in modules]
    return config, {KEY_PREFIX + outer.whole_name(key.removeprefix(KEY_PREFIX)): t for key, t in tensors.items()}
