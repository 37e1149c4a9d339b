"""Reads a LoRA adapter in PEFT's format, as the arguments and tensors of an equivalent `LoraMixin`.

Module names are translated with the family's name map. Any PEFT option that sat does not implement is refused.
"""

import math
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from sat.checkpoint.folders import PEFT_CONFIG
from sat.checkpoint.hf_names import Counterparts, Either, NameMap
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.checkpoint.manifest import is_recipe
from sat.checkpoint.tensor_files import read_safetensors, read_torch
from sat.errors import CheckpointError, listing, refuse_newer
from sat.files import read_json
from sat.model.core import HookedModel
from sat.model.layers import PART_NAMES
from sat.model.pretrained import adapter_tokens, peft_experts, peft_multimodal
from sat.model.pretrained.base_diff import BaseDescription
from sat.model.pretrained.base_weights import DEFAULT_HEAD, WORDS, Slot, all_slots, differs
from sat.model.pretrained.lineage import CheckpointRef
from sat.model.pretrained.peft_format import (
    EXTRAS,
    EXTRAS_FORMAT,
    EXTRAS_VERSION,
    HF_SCORE,
    KEY_PREFIX,
    SAT_SCORE,
    SCORE_MIXIN,
    WEIGHTS,
    LoraUpdate,
    alpha_for,
    module_of,
    name_map,
    option_for,
    rearranged,
    shared_tables,
)
from sat.model.recording.arguments import Recipe, recipe_for
from sat.model.registry import mixin_registry

_MATRIX = re.compile(r"(.+)\.(?:(lora_[AB])\.weight|(lora_magnitude_vector)(?:\.weight)?)")
#: Maps PEFT's `task_type` for a new head on a text model to sat's `task_head`.
_TASK_HEADS = {
    "SEQ_CLS": "sequence_classification",
    "TOKEN_CLS": "token_classification",
    "QUESTION_ANS": "question_answering",
}
_TABLES = ("embed_tokens", "word_embeddings", "wte", "shared", "lm_head")
_CLASSIFIERS = (
    *("classifier.weight", "classifier.out_proj.weight"),
    *("classification_head.out_proj.weight", "qa_outputs.weight"),
)
#: PEFT options that sat reads, or that the tensors imply, or that are only metadata. Any other that is set is refused.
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
        "target_parameters",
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
        "ensure_weight_tying",
        "trainable_token_indices",
    ]
)
#: The initialisations that leave the base weights alone. The others, such as PiSSA, rewrite them.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class ImportedAdapter:
    """Holds a PEFT adapter after its translation to sat's names and layouts."""

    #: The recipe of an equal LoraMixin, and its tensors.
    recipe: Recipe
    tensors: dict[str, LazyTensor]
    #: The base's tensors that the adapter replaces, besides the layers in the recipe's `modules_to_save`.
    carried: dict[str, LazyTensor]
    #: The recipe of a score head that the model lacks. Its weight is among the carried tensors.
    score: Recipe | None
    token_rows: adapter_tokens.RowsByTable


def from_peft(model: HookedModel, folder: Path) -> ImportedAdapter:
    """Read the PEFT adapter in `folder`, and translate it for `model`, which is not changed."""
    config, names, slots = _read_config(folder / PEFT_CONFIG), name_map(model), all_slots(model)
    matrices: dict[str, dict[str, torch.Tensor]] = {}  # by module, and then "lora_A" and so on
    on_experts: dict[str, dict[str, torch.Tensor]] = {}
    others: dict[str, LazyTensor] = {}
    stored = _read_weights(folder)
    for outer in model.hugging_face.inside if model.hugging_face else ():
        config, stored = peft_multimodal.for_text_model(outer, config, stored, folder)
    token_rows, stored = adapter_tokens.from_peft(model, config.get(adapter_tokens.TOKEN_IDS), stored, folder)
    for key, tensor in stored.items():
        match = _MATRIX.fullmatch(key)
        if match and names.match_hf_name(f"{match[1]}.weight"):
            matrices.setdefault(match[1], {})[match[2] or match[3]] = tensor.read()
        elif match and peft_experts.EXPERT_MODULE.fullmatch(match[1]):
            on_experts.setdefault(match[1], {})[match[2] or match[3]] = tensor.read()
        elif "lora_" in key:
            raise CheckpointError(
                f"{folder} holds {key}, which is not LoRA on a linear layer of {type(model).__name__}."
            )
        else:
            others[key] = tensor
    updates, is_split = _sat_updates(matrices, names, config, folder)
    sizes = partial(_rank_and_scaling, config, folder)
    for path, update in peft_experts.from_peft(model, on_experts, config["target_parameters"], sizes, folder).items():
        updates[path] = {0: update}
    arguments, tensors = _lora_arguments(updates, is_split, config)

    # PEFT gives each module in modules_to_save a copy. It loads the rest in place, and so into tied layers too.
    endings = tuple(config["modules_to_save"])
    copies = {key: t for key, t in others.items() if any(m.endswith(endings) for m in _modules_above(key))}
    if endings and not copies:
        raise CheckpointError(f"{folder / PEFT_CONFIG} sets modules_to_save, but the weights hold no such layer.")
    in_place = {key.replace(".base_layer.", "."): t for key, t in others.items() if key not in copies}
    # A language model takes a score head as a side head. In a classifier it is the model's own.
    score, score_weight = None, None if names.match_hf_name(HF_SCORE) else copies.pop(HF_SCORE, None)
    if names.copies:  # T5 and BART never look a word up in this copy
        copies.pop(names.prefix + "shared.weight", None)
    carried = _with_tied_names(_to_sat_names(model, slots, in_place, folder), slots)
    saved = _to_sat_names(model, slots, copies, folder)
    if score_weight is not None:
        carried[SAT_SCORE] = score_weight
        score = _new_score_head(model, score_weight, folder)

    adapted = {target.partition(":")[0] for target in arguments["targets"]}
    layers = _copyable_layers(saved, slots, adapted)
    for key, tensor in saved.items():
        if module_of(key) in layers:
            tensors[key] = tensor
            carried.pop(key, None)
        else:
            carried[key] = tensor
    arguments["modules_to_save"] = [f"^{layer}" for layer in layers]
    if _stay_tied(saved, slots):
        arguments["ensure_weight_tying"] = True
        tensors = {key: tensor for key, tensor in tensors.items() if key in slots or key not in saved}
        arguments["modules_to_save"] = [f"^{layer}" for layer in layers if f"{layer}.weight" in slots]
    recipe = recipe_for(mixin_registry.get("LoraMixin", "sat"), [], arguments)
    if token_rows:
        recipe["state"] = {adapter_tokens.TOKEN_IDS: sorted({token for rows in token_rows.values() for token in rows})}
    return ImportedAdapter(recipe, tensors, carried, score, token_rows)


def read_description(folder: Path) -> BaseDescription:
    """Describe the base that `adapter_config.json` names, with the details from `sat_adapter.json` if sat wrote one."""
    config, extras = read_json(folder / PEFT_CONFIG), _read_extras(folder)
    description = BaseDescription.from_dict(extras.get("base", {}), folder / EXTRAS)
    name, checkpoint = config.get("base_model_name_or_path"), description.checkpoint
    if not name:
        checkpoint = None
    elif checkpoint is None or (checkpoint.name, checkpoint.revision) != (name, config.get("revision")):
        checkpoint = CheckpointRef.from_dict({"name": name, "revision": config.get("revision")}, folder / PEFT_CONFIG)
    return BaseDescription(checkpoint, description.settings, description.labels, description.samples)


def head_settings(folder: Path, cls: type[HookedModel]) -> dict[str, Any]:
    """Return the settings that give a model of class `cls` the classifier that the adapter holds, if any."""
    tensors, task = _read_weights(folder), read_json(folder / PEFT_CONFIG).get("task_type")
    keys = (*_CLASSIFIERS, HF_SCORE) if task == "TOKEN_CLS" else _CLASSIFIERS
    classes = next((tensors[key].shape[0] for key in keys if key in tensors and tensors[key].shape), None)
    if classes is not None and "num_classes" in cls.head_settings:
        return {"task_head": "classification", "num_classes": classes}
    if classes is not None and "num_labels" in cls.head_settings and str(task) in _TASK_HEADS:
        return {"task_head": _TASK_HEADS[str(task)], "num_labels": classes}
    return {}


def _read_extras(folder: Path) -> dict[str, Any]:
    """Read `sat_adapter.json`, or return {} for a folder that PEFT itself wrote."""
    path = folder / EXTRAS
    if not path.is_file():
        return {}
    content = read_json(path)
    refuse_newer(path, content.get("version"), EXTRAS_VERSION)
    if content.get("format") != EXTRAS_FORMAT or not (content.get("score") is None or is_recipe(content["score"])):
        raise CheckpointError(f"{path} is damaged. Restore the file, or delete it and lose the class names.")
    return content


def _modules_above(key: str) -> list[str]:
    steps = key.split(".")
    return [".".join(steps[:end]) for end in range(1, len(steps))]


def _to_sat_names(
    model: HookedModel, slots: dict[str, Slot], hf_tensors: dict[str, LazyTensor], folder: Path
) -> dict[str, LazyTensor]:
    """Translate some of a model's tensors from Hugging Face's names and layouts to sat's.

    If only some parts of a fused tensor are given, such as Q without K and V, the model supplies the rest.
    """
    names = name_map(model)
    tables = shared_tables(names)
    translated: dict[str, LazyTensor] = {}
    groups: dict[tuple[str, ...], tuple[Counterparts, dict[int, LazyTensor]]] = {}
    unknown = {}
    for key, tensor in hf_tensors.items():
        if key in tables:
            translated[tables[key]] = tensor
        elif place := names.match_hf_name(key):
            found, index = place
            _, given = groups.setdefault(found.sat_names, (found, {}))
            given[index] = tensor
        else:
            unknown[key] = tensor
    # What is left are fused experts, tensors that the model has no use for, and mistakes.
    translated |= {key: tensor for key, tensor in names.to_sat(unknown).items() if key not in names.implied}
    for found, given in groups.values():
        pieces = [given[index] for index in sorted(given)]
        if len(given) < len(found.hf_names) and not isinstance(found.layout, Either):
            if any(key not in slots for key in found.sat_names):
                raise CheckpointError(f"{folder} holds {found.hf_names[min(given)]}, for which the model has no place.")
            current = found.layout.to_hf(
                [LazyTensor.of(slots[key].unsharded().read().cpu()) for key in found.sat_names]
            )
            pieces = [given.get(index, piece).cast(torch.float32) for index, piece in enumerate(current)]
        try:
            translated |= zip(found.sat_names, found.layout.to_sat(pieces), strict=True)
        except ValueError as error:
            raise CheckpointError(f"The weights in {folder} do not fit {listing(found.hf_names)}: {error}.") from None
    if lost := [key for key in translated if key not in slots and not key.endswith(DEFAULT_HEAD)]:
        head = head_settings(folder, type(model))
        fix = f"Load its base with overwrite_args={head!r}." if head else "Load the base that it was trained on."
        raise CheckpointError(f"{folder} holds {listing(lost, 4)}, for which this model has no place. {fix}")
    return translated


def _tied_names(key: str, slots: dict[str, Slot]) -> list[str]:
    """List every name of the tensor `key`. The default head counts as tied to the word embeddings."""
    if key not in slots:
        key = key.replace(DEFAULT_HEAD, WORDS)
    return [other for other, slot in slots.items() if slot.tensor is slots[key].tensor]


def _with_tied_names(tensors: dict[str, LazyTensor], slots: dict[str, Slot]) -> dict[str, LazyTensor]:
    """Keep the tensors that differ from the model's, and list each under all of its tied names."""
    changed: dict[str, LazyTensor] = {}
    for key, tensor in tensors.items():
        tied = _tied_names(key, slots)
        if differs(slots[tied[0]], tensor):
            changed |= dict.fromkeys([*tied, *_default_heads(tied, slots)], tensor)
    return changed


def _default_heads(keys: list[str], slots: dict[str, Slot]) -> list[str]:
    """For each word embedding among `keys`, return the name that its default head gets once a LoRA gives it a layer."""
    heads = [key.replace(WORDS, DEFAULT_HEAD) for key in keys if key.endswith(WORDS)]
    return [head for head in heads if head not in slots]


def _stay_tied(saved: dict[str, LazyTensor], slots: dict[str, Slot]) -> bool:
    """Return whether the saved copies of tied layers are still tied: all of them were saved, and with equal values."""
    groups = {key: _tied_names(key, slots) for key in saved}
    groups = {key: tied for key, tied in groups.items() if len(tied) > 1 or key not in slots}
    if any(head.startswith("decoder.") and head not in saved for head in _default_heads(list(groups), slots)):
        return False
    return bool(groups) and all(
        other in saved and saved[other].equals(saved[key]) for key, tied in groups.items() for other in tied
    )


def _copyable_layers(saved: dict[str, LazyTensor], slots: dict[str, Slot], adapted: set[str]) -> list[str]:
    """List the saved layers that can go into `modules_to_save`: leaf modules without LoRA that were saved in full."""
    layers = []
    for layer in dict.fromkeys(map(module_of, saved)):
        own = {key: slot for key, slot in slots.items() if key.startswith(f"{layer}.")}
        is_leaf = all(module_of(key) == layer for key in own)
        is_saved = all(key in saved and isinstance(slot.tensor, torch.nn.Parameter) for key, slot in own.items())
        if layer and layer not in adapted and is_leaf and is_saved:
            layers.append(layer)
    return layers


def _new_score_head(model: HookedModel, weight: LazyTensor, folder: Path) -> Recipe | None:
    """Return the recipe of a head to hold PEFT's `score` weight, or None if the model already has an equivalent one."""
    if model.part_names or not type(model).predicts_tokens or len(weight.shape) != 2:
        raise CheckpointError(f"{folder} holds {HF_SCORE}, a decoder's head, which does not fit this model.")
    kind = mixin_registry.get("ScoreHeadMixin", "sat")
    if SCORE_MIXIN not in model.mixins:
        own = recipe_for(kind, [model.config.hidden_size, weight.shape[0]], {"bias": False})
        recipe = _read_extras(folder).get("score") or own
        return recipe | {"name": SCORE_MIXIN}
    head = model.get_mixin(SCORE_MIXIN)
    neutral = {"linear.bias": 0, "offset": 0, "gain": 1}
    is_plain = all((tensor == neutral[key]).all() for key, tensor in head.state_dict().items() if key in neutral)
    if not (isinstance(head, kind) and head.pooling == "last" and is_plain):
        raise CheckpointError(
            f"{folder} holds a score head, and the model's {SCORE_MIXIN!r} is of another kind. "
            f"Call del_mixin({SCORE_MIXIN!r}) first."
        )
    return None


def _lora_arguments(
    updates: dict[str, dict[int, LoraUpdate]], is_split: bool, config: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    """Return the arguments of a `LoraMixin` that fits `_sat_updates`, and the matrices under the mixin's keys."""
    tensors: dict[str, LazyTensor] = {}
    targets, ranks, alphas = [], {}, {}
    for path, by_part in updates.items():
        ranks[path] = max(update.rank for update in by_part.values())
        scaling = by_part[min(by_part)].scaling
        alphas[path] = alpha_for(scaling, ranks[path], config["use_rslora"])
        letters = PART_NAMES.get(path.rpartition(".")[2], "") if is_split else ""
        targets.append(f"{path}:{''.join(letters[part] for part in sorted(by_part))}" if letters else path)
        for part, update in by_part.items():
            update = update.padded_to(ranks[path], scaling)
            values = {"matrix_A": update.lora_a, "matrix_B": update.lora_b, "magnitude": update.magnitude}
            tensors |= {
                f"{path}.{key}.{part}": LazyTensor.of(value) for key, value in values.items() if value is not None
            }
    arguments = {
        **{key: config[key] for key in ("r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora")},
        "targets": sorted(targets),
        "split_fused": is_split,
        "rank_pattern": {path: rank for path, rank in ranks.items() if rank != config["r"]},
        "alpha_pattern": {path: a for path, a in alphas.items() if not math.isclose(a, config["lora_alpha"])},
    }
    return arguments, tensors


def _rank_and_scaling(config: dict[str, Any], folder: Path, name: str) -> tuple[int, float]:
    """Return the rank and the scaling that PEFT's config gives to the module or the parameter `name`."""
    rank, alpha = (option_for(config, option, name, folder) for option in ("r", "lora_alpha"))
    if rank < 1:
        return rank, 0.0  # no matrix has such a rank, which the caller reports
    return rank, alpha / (rank**0.5 if config["use_rslora"] else rank)


def _sat_updates(
    matrices: dict[str, dict[str, torch.Tensor]], names: NameMap, config: dict[str, Any], folder: Path
) -> tuple[dict[str, dict[int, LoraUpdate]], bool]:
    """Convert PEFT's matrices to an update for each part of each of sat's layers, by path and then by part.

    Also return whether transformers has separate layers for the parts of one that sat fuses, such as Q, K and V.
    """
    updates: dict[str, dict[int, LoraUpdate]] = {}
    is_split = False
    for module, stored in matrices.items():
        is_parameter = peft_experts.is_targeted(f"{module}.weight", config["target_parameters"])  # a router's is
        rank, scaling = _rank_and_scaling(config, folder, f"{module}.weight" if is_parameter else module)
        lora_a, lora_b = stored.get("lora_A"), stored.get("lora_B")
        if lora_a is None or lora_b is None or (lora_a.shape[:-1], lora_b.shape[1:]) != ((rank,), (rank,)) or not rank:
            shapes = listing(f"{kind} {list(tensor.shape)}" for kind, tensor in stored.items())
            raise CheckpointError(
                f"The weights in {folder} do not fit {PEFT_CONFIG}: {module} needs lora_A and lora_B of rank {rank}, "
                f"but has {shapes}."
            )
        found, part = cast(tuple[Counterparts, int], names.match_hf_name(f"{module}.weight"))
        is_split |= len(found.hf_names) > 1
        update = LoraUpdate(lora_a, lora_b, stored.get("lora_magnitude_vector"), scaling)
        try:
            pieces = rearranged(update, found.layout, to_sat=True)
        except ValueError as error:
            raise CheckpointError(f"The weights in {folder} do not fit {module}: {error}.") from None
        for weight, piece in zip(found.sat_names, pieces, strict=True):
            updates.setdefault(weight.removesuffix(".weight"), {})[part] = piece
    return updates, is_split


def _read_config(path: Path) -> dict[str, Any]:
    """Read `adapter_config.json`, fill in PEFT's defaults, and refuse the options that sat does not implement."""
    defaults = {
        "r": 8,
        "lora_alpha": 8,
        "lora_dropout": 0.0,
        "use_rslora": False,
        "use_dora": False,
        "rank_pattern": {},
        "alpha_pattern": {},
        "modules_to_save": [],
        "target_parameters": [],
    }
    config: dict[str, Any] = defaults | {key: value for key, value in read_json(path).items() if value is not None}
    refused = [key for key, value in config.items() if value and key not in _UNDERSTOOD]
    allowed = {"peft_type": ("LORA",), "bias": ("none", "all", "lora_only"), "init_lora_weights": _PLAIN_INITS}
    refused = [key for key, values in allowed.items() if config.get(key, values[0]) not in values] + refused
    for key, default in defaults.items():
        if not isinstance(config[key], int | float if type(default) in (int, float) else type(default)):
            raise CheckpointError(f"{path}: {key} is {config[key]!r}, but should be like {default!r}.")
    for key in ("lora_alpha", "rank_pattern", "alpha_pattern"):
        values = config[key].values() if isinstance(config[key], dict) else [config[key]]
        if not all(type(value) in (int, float) and abs(value) < math.inf for value in values):
            raise CheckpointError(f"{path}: {key} is {config[key]!r}, but should hold only finite numbers.")
    if not all(isinstance(name, str) for name in config["modules_to_save"]):
        raise CheckpointError(f"{path}: modules_to_save is {config['modules_to_save']!r}, but should list names.")
    if refused:
        raise CheckpointError(
            f"{path} sets {listing((f'{key}={config[key]!r}' for key in refused), 4)}, which sat does not implement."
        )
    return config


def _read_weights(folder: Path) -> dict[str, LazyTensor]:
    """Open the adapter's tensors under their names in transformers, without the prefixes of PEFT and torch.compile."""
    name = next((name for name in WEIGHTS if (folder / name).is_file()), None)
    if name is None:
        raise CheckpointError(f"{folder} has {PEFT_CONFIG} but no {WEIGHTS[0]}. Copy the whole folder.")
    stored = read_safetensors(folder / name) if name == WEIGHTS[0] else read_torch(folder / name)
    tensors = {}
    for key, tensor in stored.items():
        steps = [step for step in key.split(".") if step != "_orig_mod"]
        if not ".".join(steps).startswith(KEY_PREFIX):
            raise CheckpointError(f"{folder / name} holds {key}, but PEFT's keys start with {KEY_PREFIX!r}.")
        if "modules_to_save" not in steps and "original_module" not in steps:
            tensors[".".join(steps).removeprefix(KEY_PREFIX)] = tensor
        # PEFT repeats under such keys a saved module's biases, with bias="all", and a saved table that was resized.
        elif steps[-1] != "bias" and steps[-3] not in _TABLES:
            raise CheckpointError(
                f"{folder / name} holds {key}: one of its modules_to_save lies inside another, which PEFT cannot "
                "load either. Save it again with only the outer one."
            )
    return tensors
