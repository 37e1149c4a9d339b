"""Converts a `LoraMixin` to PEFT's format, together with whatever else differs from its base.

PEFT must compute the same as the model did, so anything that its format cannot hold is refused.
"""

import itertools
import math
import os
from dataclasses import dataclass
from typing import Any

import torch

from sat.checkpoint.hf_names import Counterparts, Either, NameMap, Transpose
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.errors import CheckpointError, listing, warn
from sat.model.core import HookedModel
from sat.model.image_tokens import image_mixin_of
from sat.model.mixin_stack import key_prefix
from sat.model.ownership import plain_path
from sat.model.pretrained import adapter_tokens, hf_export, peft_experts, peft_multimodal
from sat.model.pretrained.base_diff import (
    BaseDiff,
    describe_unopened,
    diff_against_base,
    has_frozen_weights,
    has_task_head,
)
from sat.model.pretrained.base_weights import DEFAULT_HEAD, WORDS, Slot, all_slots, base_slots
from sat.model.pretrained.other_mixins import changes_logits
from sat.model.pretrained.peft_format import (
    HF_SCORE,
    KEY_PREFIX,
    SCORE_MIXIN,
    LoraUpdate,
    alpha_for,
    is_inside,
    module_of,
    name_in_memory,
    name_map,
    rearranged,
    shared_tables,
    stacked,
)
from sat.model.pretrained.recipes import mixin_recipe
from sat.model.recording.arguments import Recipe
from sat.model.registry import mixin_registry
from sat.model.settings import live_config

_PEFT_KEYS = ("lora_A.weight", "lora_B.weight", "lora_magnitude_vector")
#: Maps sat's `task_head` to PEFT's `task_type`. For other heads, PEFT's config names the class in transformers.
_TASK_TYPES = {
    "sequence_classification": "SEQ_CLS",
    "token_classification": "TOKEN_CLS",
    "question_answering": "QUESTION_ANS",
}
#: For those tasks PEFT saves these modules whole, asked or not.
_HEAD_MODULES = ("classifier", "pre_classifier", "score", "classification_head", "qa_outputs")
_OTHER_FORMAT = "Use the default format, or merge the LoRA and export the whole model (--merge-lora)."


@dataclass(frozen=True)
class PeftAdapter:
    """Holds an adapter in PEFT's names and layouts, ready to be written."""

    #: The content of `adapter_config.json`, but for the base's name.
    config: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    diff: BaseDiff
    #: The recipe of a decoder's score head, if the adapter carries one.
    score: Recipe | None


@dataclass(frozen=True)
class _SavedModules:
    """Holds what PEFT is to load besides the LoRA matrices: `modules_to_save`, `bias`, and their tensors."""

    modules_to_save: list[str]
    bias: str
    tensors: dict[str, LazyTensor]


def to_peft(model: HookedModel, name: str, base: str | os.PathLike[str] | None) -> PeftAdapter:
    """Convert the LoRA `name` to PEFT's format. `base` names the checkpoint to compare with, if the caller chose one.

    PEFT has one pair of matrices for each layer of transformers. Where that fuses Q, K and V, sat's three pairs become
    one of three times the rank.
    """
    mixin, names = model.get_mixin(name), name_map(model)
    if not isinstance(mixin, mixin_registry.get("LoraMixin", "sat")):
        raise CheckpointError(
            f"PEFT's format holds LoRA, but {name!r} is a {type(mixin).__name__}. Use the default format."
        )
    if mixin.wrappers_beneath():
        raise CheckpointError(
            f"{name!r} is a DoRA over another adapter, and means something else without it. Merge that one first."
        )
    _refuse_other_code(model)
    score = _score_mixin(model)
    part = name.removesuffix(model.holder_of(name)[1])
    layers = {f"{part}{plain_path(path)}.weight": layer for path, layer in mixin.layers().items()}
    # PEFT saves a task head whole, so a LoRA on one of its layers is merged into that.
    heads = []
    if score is not None:
        heads.append(key_prefix(score))
    elif has_task_head(model):
        heads.append(model.head_prefix)
    merged = {key: layers.pop(key).merged_weight().detach() for key in list(layers) if key.startswith(tuple(heads))}
    if not layers:
        raise CheckpointError(f"{name!r} adapts only the head, which leaves PEFT nothing to adapt. {_OTHER_FORMAT}")
    on_experts, expert_tensors = peft_experts.to_peft(model, layers)
    if on_experts and mixin.use_dora:
        raise CheckpointError(f"{name!r} is a DoRA on experts, for which PEFT has only plain LoRA. {_OTHER_FORMAT}")
    updates = _hf_updates(layers, names, name)
    if score is not None and "lm_head" in updates:
        raise CheckpointError(
            f"{name!r} adapts lm_head, which transformers' model with the head {score!r} lacks. "
            f"Leave that head out with del_mixin (--without {score}), or use the default format."
        )

    converter = _DiffConverter(model, name, [*updates, *map(module_of, on_experts)], merged, score)
    diff = diff_against_base(model, name, base, prefers_hf=True, check=converter.convert)
    saved = converter.convert(diff)
    tensors = {KEY_PREFIX + key: tensor.read() for key, tensor in saved.tensors.items()}
    tensors |= {KEY_PREFIX + key: tensor for key, tensor in expert_tensors.items()}
    for module, update in updates.items():
        for key, tensor in zip(_PEFT_KEYS, (update.lora_a, update.lora_b, update.magnitude), strict=True):
            if tensor is not None:
                tensors[f"{KEY_PREFIX}{module}.{key}"] = tensor
    token_option = adapter_tokens.to_peft(model, name, tensors, updates, saved.modules_to_save, score is None)

    config = {
        "peft_type": "LORA",
        **_task(model, score),
        "target_modules": list(updates),
        "modules_to_save": saved.modules_to_save or None,
        **_lora_options(mixin, updates | on_experts),
        "fan_in_fan_out": any(isinstance(_counterparts(names, weight, name).layout, Transpose) for weight in layers),
        "bias": saved.bias,
        **token_option,
    }
    outer = diff.base.open().multimodal if diff.base else None
    if outer is not None and (outer.causal_lm_has_towers or heads):  # PEFT will load the base whole
        config, tensors = peft_multimodal.for_whole_model(outer, config, tensors)
    if on_experts:
        config |= {"target_parameters": list(on_experts), "lora_dropout": 0.0}
        if mixin.lora_dropout:
            warn(f"PEFT allows no dropout beside LoRA on experts, so its files of {name!r} have lora_dropout=0.")
    return PeftAdapter(config, tensors, diff, None if score is None else mixin_recipe(model, score))


def _lora_options(mixin: Any, updates: dict[str, LoraUpdate]) -> dict[str, Any]:
    """Return PEFT's options for a `LoraMixin`, with a pattern for each module whose rank or alpha is another."""
    ranks, alphas = {}, {}
    for module, update in updates.items():
        alpha = alpha_for(update.scaling, update.rank, mixin.use_rslora)
        if update.rank != mixin.r:
            ranks[module] = update.rank
        if not math.isclose(alpha, mixin.lora_alpha):
            alphas[module] = alpha
    return {
        "r": mixin.r,
        "lora_alpha": mixin.lora_alpha,
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        "lora_dropout": mixin.lora_dropout,
        "use_rslora": mixin.use_rslora,
        "use_dora": mixin.use_dora,
    }


def _task(model: HookedModel, score: str | None) -> dict[str, Any]:
    """Return the options from which PEFT's Auto classes choose the model's class in transformers."""
    assert model.hugging_face is not None
    head = getattr(model.config, "task_head", None)
    if score is not None:
        return {"task_type": "SEQ_CLS"}
    if model.predicts_tokens and image_mixin_of(model) is None:  # no task type of PEFT loads a model for images
        return {"task_type": "SEQ_2_SEQ_LM" if model.part_names else "CAUSAL_LM"}
    if head in _TASK_TYPES:
        return {"task_type": _TASK_TYPES[head]}
    architecture = model.hugging_face.write_config(live_config(model))["architectures"][0]
    return {"task_type": None, "auto_mapping": {"base_model_class": architecture, "parent_library": "transformers"}}


def _refuse_other_code(model: HookedModel) -> None:
    """Refuse mixins, hooks and edits that change the logits, since PEFT would run without them."""
    ignored = [name for name in model.named_mixins() if _can_be_left_out(model, name)]
    reference = hf_export.reference_model(model)
    differences = hf_export.code_differences(model, reference, ignored)
    differences = differences or hf_export.module_differences(model, reference, ignored)
    if differences:
        raise CheckpointError(
            f"PEFT cannot run this model: {'; '.join(differences)}. Remove a mixin with del_mixin (--without NAME), "
            "undo the change, or use the default format."
        )


def _can_be_left_out(model: HookedModel, name: str) -> bool:
    """Return whether a PEFT export may omit a mixin: it changes the logits by rounding at most, or is a LoRA.

    Each LoRA is exported to a folder of its own.
    """
    holder, own = model.holder_of(name)
    if isinstance(holder.mixins[own], mixin_registry.get("LoraMixin", "sat")):
        return not any(link.owner == own for link in holder.mixin_stack.binding.plan.links)
    return not changes_logits(model, name)


def _score_mixin(model: HookedModel) -> str | None:
    """Return the name of the model's score head, or None if it has none. Raise if transformers could not run it."""
    kind = mixin_registry.get("ScoreHeadMixin", "sat")
    heads = [name for name, mixin in model.named_mixins().items() if isinstance(mixin, kind)]
    if not heads:
        return None
    name = SCORE_MIXIN if SCORE_MIXIN in heads else heads[0]
    head = model.get_mixin(name)
    linear = (kind.head_forward, mixin_registry.get("RewardHeadMixin", "sat").head_forward)
    if len(heads) > 1:
        cause = f"PEFT holds one score head, but the model has {listing(map(repr, heads))}"
    elif model.part_names or not type(model).predicts_tokens or has_task_head(model):
        cause = f"transformers has no head like {name!r} for {type(model).__name__}"
    elif head.pooling != "last":
        cause = f"The head {name!r} reads the first token, and transformers' reads the last"
    elif getattr(head.head_forward, "__func__", None) not in linear:
        cause = f"The head {name!r} has code of its own, which transformers would not run"
    else:
        for key, tensor in head.state_dict().items():
            if key.endswith(("bias", "offset")) and tensor.any():
                raise CheckpointError(
                    f"PEFT cannot hold {key_prefix(name)}{plain_path(key)}: transformers' score head adds no "
                    f"constant. Set it to zero if the scores may shift, leave the head out (--without {name}), or "
                    "save each mixin in the default format."
                )
        return name
    raise CheckpointError(f"{cause}. Leave it out with del_mixin (--without NAME), and save it in the default format.")


class _DiffConverter:
    """Expresses a diff against the base in the two ways that PEFT has: whole modules in `modules_to_save`, and biases.

    `adapted` are the Hugging Face modules that have a LoRA, `merged` the head's weights with their LoRA folded in, and
    `score` the name of the score head, if any.
    """

    def __init__(
        self, model: HookedModel, name: str, adapted: list[str], merged: dict[str, torch.Tensor], score: str | None
    ) -> None:
        self.model, self.name, self.adapted, self.score = model, name, adapted, score
        self.names, self.slots = name_map(model), all_slots(model)
        part, own = name.removesuffix(model.holder_of(name)[1]), []
        for path, layer in model.get_mixin(name).copies().items():  # another LoRA's copy may stand in its place
            for attribute, _ in layer.named_parameters():
                own.append(f"{part}{plain_path(path)}.{attribute}")
                self.slots[own[-1]] = Slot(layer, attribute)
        if has_task_head(model):
            head = [key for key in self.slots if key.startswith(model.head_prefix)]
            own += [key for key in head if key.endswith((".weight", ".bias"))]
        self.values = {key: slot.unsharded() for key, slot in self.slots.items()}
        self.values |= {key: LazyTensor.of(weight) for key, weight in merged.items()}
        #: The tensors to write whatever the base holds.
        self.always = [key for key in own if score is None or not key.startswith(key_prefix(score))]
        #: Each tensor of transformers, by its name there, with the sat keys that it is made from.
        self.hf_tensors: dict[str, tuple[LazyTensor, tuple[str, ...]]] = {}
        for key in (*base_slots(model, name), *self.always):
            self.hf_tensors |= self._translated(key)
        if self.names.stacks:
            self._stack_experts()

    def convert(self, diff: BaseDiff) -> _SavedModules:
        """Choose the modules and biases that cover every changed tensor, or raise if PEFT cannot hold one of them."""
        self._refuse_unknown(diff)
        changed = dict.fromkeys([*diff.tensors, *self.always])
        needed = {}  # the Hugging Face tensors to write, each with its sat keys
        for key, (_, sat_keys) in self.hf_tensors.items():
            if any(sat_key in changed for sat_key in sat_keys):
                needed[key] = sat_keys
        covered = {sat_key for sat_keys in needed.values() for sat_key in sat_keys}
        if lost := [key for key in changed if key not in covered]:
            raise self._refusal(diff, lost, "for which it has no place")
        if self.score is not None:
            needed.pop("lm_head.weight", None)

        modules = self._modules_to_save(needed, diff)
        in_modules = {key for key in self.hf_tensors if any(is_inside(key, module) for module in modules)}
        biases = [key for key in needed if key not in in_modules]
        bias = "none"
        if biases:
            bias = "lora_only" if all(module_of(key) in self.adapted for key in biases) else "all"

        tensors = {}
        for key, (tensor, _) in self.hf_tensors.items():
            if key in in_modules:
                tensors[key] = tensor
            elif key.endswith(".bias") and module_of(key) in self.adapted and bias != "none":
                tensors[f"{module_of(key)}.base_layer.bias"] = tensor
            elif key.endswith(".bias") and bias == "all":
                tensors[key] = tensor
        if self.score is not None:
            modules.append(module_of(HF_SCORE))
            tensors[HF_SCORE] = self._score_weight(key_prefix(self.score))
        return _SavedModules(modules, bias, tensors)

    def _modules_to_save(self, needed: dict[str, tuple[str, ...]], diff: BaseDiff) -> list[str]:
        """List the outermost modules that PEFT must save in full. It cannot do that for one that contains a LoRA."""
        modules = [module_of(key) for key in needed if not key.endswith(".bias")]
        modules += [module_of(key) for key, sat_keys in needed.items() if sat_keys[0] in self.always]
        if getattr(self.model.config, "task_head", None) in _TASK_TYPES:
            modules += [head for head in _HEAD_MODULES if any(is_inside(key, head) for key in needed)]
        modules = list(dict.fromkeys(modules))
        blocked = [path for path in modules if not path or any(is_inside(layer, path) for layer in self.adapted)]
        if blocked:
            lost = [needed[key][0] for key in needed if module_of(key) in blocked and not key.endswith(".bias")]
            raise self._refusal(diff, lost, "under a LoRA or outside any layer")
        return [path for path in modules if not any(is_inside(path, outer) for outer in modules if outer != path)]

    def _refuse_unknown(self, diff: BaseDiff) -> None:
        """Refuse changed settings, changed weights that are quantised, and a diff that no base can confirm."""
        model = self.model
        head = (*model.head_settings, "use_pooler") if model.head_settings else ()
        if changed := [f"{key}={value!r}" for key, value in diff.settings.items() if key not in head]:
            raise CheckpointError(
                f"PEFT would take its settings from {diff.base or 'the base'}, but this model has "
                f"{listing(changed)}. {_OTHER_FORMAT}"
            )
        if diff.base is None and diff.unopened and not has_frozen_weights(base_slots(model, self.name)):
            raise CheckpointError(
                f"{describe_unopened(diff.unopened)} Nothing is frozen, so only the base can show what trained."
            )
        if quantized := [key for key, slot in diff.tensors.items() if slot.is_quantized]:
            raise self._refusal(diff, quantized, "and were then quantised")

    def _refusal(self, diff: BaseDiff, keys: list[str], cause: str) -> CheckpointError:
        state = "train" if diff.base is None else f"differ from {diff.base}"
        return CheckpointError(
            f"PEFT cannot hold these weights, which {state}, {cause}: {listing(dict.fromkeys(keys), 6)}. "
            f"{_OTHER_FORMAT} Or export the model without {self.name!r} (--without), and pass that as base= (--base)."
        )

    def _translated(self, key: str) -> dict[str, tuple[LazyTensor, tuple[str, ...]]]:
        """Return the tensors of transformers that hold sat's tensor `key`, if any, in the form of `hf_tensors`."""
        tables: dict[str, tuple[LazyTensor, tuple[str, ...]]] = {}
        for hf_name, sat_name in shared_tables(self.names).items():
            if sat_name not in self.slots:  # the default head has no layer
                sat_name = sat_name.replace(DEFAULT_HEAD, WORDS)
            if sat_name == key:
                tables[hf_name] = self.values[key], (key,)
        found = self.names.match_sat_name(key)
        if tables or found is None or any(other not in self.values for other in found.sat_names):
            return tables
        try:
            tensors = found.layout.to_hf([self.values[other] for other in found.sat_names])
        except ValueError:
            return {}
        hf_names = found.hf_names[:1] if isinstance(found.layout, Either) else found.hf_names
        return {
            name_in_memory(self.names, hf_name): (tensor, found.sat_names)
            for hf_name, tensor in zip(hf_names, tensors, strict=False)
        }

    def _stack_experts(self) -> None:
        """Fuse each layer's experts into tensors [experts, rows, width], as transformers does when it loads them."""
        config: Any = self.model.config
        for (stack, patterns), i in itertools.product(self.names.stacks.items(), range(config.num_layers)):
            keys = [pattern.format(i=i, e=e) for e in range(config.num_experts) for pattern in patterns]
            if any(key not in self.hf_tensors for key in keys):
                continue
            pieces = [self.hf_tensors.pop(key) for key in keys]
            sat_keys = tuple(name for _, names in pieces for name in names)
            self.hf_tensors[stack.format(i=i)] = (
                _stacked_rows([tensor for tensor, _ in pieces], config.num_experts),
                sat_keys,
            )

    def _score_weight(self, prefix: str) -> LazyTensor:
        """Return the score head's weight [labels, hidden], with a reward head's gain folded in."""
        weight = self.values[f"{prefix}linear.weight"].read()
        if f"{prefix}gain" in self.values:
            weight = weight.float() * self.values[f"{prefix}gain"].read()
        return LazyTensor.of(weight)


def _stacked_rows(pieces: list[LazyTensor], count: int) -> LazyTensor:
    shape = (count, sum(piece.shape[0] for piece in pieces) // count, pieces[0].shape[1])
    return LazyTensor(shape, pieces[0].dtype, lambda box: torch.cat([p.read() for p in pieces]).view(shape)[box])


def _hf_updates(layers: dict[str, Any], names: NameMap, name: str) -> dict[str, LoraUpdate]:
    """Convert the `LoraLinear` layers of the mixin `name`, keyed by weight, to updates by Hugging Face module."""
    updates = {weight: LoraUpdate.of(layer) for weight, layer in layers.items()}
    converted: dict[str, LoraUpdate] = {}
    for weight, layer in layers.items():
        found = _counterparts(names, weight, name)
        modules = [names.live_name(other).removesuffix(".weight") for other in found.hf_names]
        if len(found.sat_names) > 1:  # transformers fuses several of sat's layers
            if updates[weight].magnitude is not None and any(other not in updates for other in found.sat_names):
                raise CheckpointError(f"PEFT's DoRA covers all of {modules[0]}, but {name!r} adapts only half.")
            converted[modules[0]] = stacked([updates.get(other) for other in found.sat_names])
            continue
        pieces = rearranged(updates[weight], found.layout, to_sat=False)
        if len(pieces) > 1 and len(layer.part_specs) > 1:  # each part keeps only its own pair of matrices
            for index, part in enumerate(layer.parts):
                converted[modules[part]] = pieces[part].rank_slice(index * layer.r, layer.r)
        else:
            converted |= zip(modules, pieces, strict=True)
    return converted


def _counterparts(names: NameMap, weight: str, name: str) -> Counterparts:
    """Look up the Hugging Face tensors for a weight that the LoRA `name` adapts, or raise if there are none."""
    found = names.match_sat_name(weight)
    if found is None:
        path = weight.removesuffix(".weight")
        raise CheckpointError(
            f"transformers has no counterpart of {path}, which {name!r} adapts. Use the default format."
        )
    return found
