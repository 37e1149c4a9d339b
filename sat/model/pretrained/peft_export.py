"""Writes a LoRA in PEFT's terms, with whatever else differs from its base, or refuses what PEFT cannot hold."""

import itertools
import math
import os
from dataclasses import dataclass
from typing import Any

import torch

from sat.checkpoint.hf_names import Counterparts, Either, NameMap, Transpose
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.errors import CheckpointError, listing
from sat.model.core import HookedModel
from sat.model.live_config import live_config
from sat.model.mixin_stack import key_prefix
from sat.model.ownership import plain_path
from sat.model.pretrained import export
from sat.model.pretrained.base_changes import (
    Changes,
    describe_unopened,
    find_changes,
    has_frozen_weights,
    has_task_head,
)
from sat.model.pretrained.base_tensors import DEFAULT_HEAD, WORDS, Slot, all_slots, base_slots
from sat.model.pretrained.peft_layouts import Update, rearranged, stacked
from sat.model.pretrained.peft_names import (
    KEY_PREFIX,
    SCORE_MIXIN,
    THEIR_SCORE,
    is_inside,
    module_of,
    name_in_memory,
    name_map,
    shared_tables,
)
from sat.model.pretrained.recipes import stack_recipe
from sat.model.recording.calls import Recipe
from sat.model.registry import mixin_registry

_THEIR_KEYS = ("lora_A.weight", "lora_B.weight", "lora_magnitude_vector")
#: PEFT's task for each of our `task_head`s. For the others, its config names the class in transformers.
_TASK_TYPES = {"sequence_classification": "SEQ_CLS", "token_classification": "TOKEN_CLS"}
#: For those two tasks PEFT saves these modules whole, asked or not.
_HEAD_MODULES = ("classifier", "pre_classifier", "score")
_OTHER_FORMAT = "Use the default format, or merge the LoRA and export the whole model (--merge-lora)."


@dataclass(frozen=True)
class PeftAdapter:
    #: The content of `adapter_config.json`, but for the base's name.
    config: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    changes: Changes
    #: The recipe of a decoder's score head, if the adapter carries one.
    score: Recipe | None


@dataclass(frozen=True)
class _Layers:
    """What PEFT is to load besides the LoRA matrices."""

    modules_to_save: list[str]
    bias: str
    tensors: dict[str, LazyTensor]


def to_peft(model: HookedModel, name: str, base: str | os.PathLike[str] | None) -> PeftAdapter:
    """PEFT has one pair of matrices for each layer of transformers, so our three on a layer they fuse become one."""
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
    heads = [key_prefix(score)] if score else [model.head_prefix] if has_task_head(model) else []
    merged = {key: layers.pop(key).merged_weight().detach() for key in list(layers) if key.startswith(tuple(heads))}
    if not layers:
        raise CheckpointError(f"{name!r} adapts only the head, which leaves PEFT nothing to adapt. {_OTHER_FORMAT}")
    updates = _their_updates(layers, names, name)
    if experts := [module for module in updates if ".experts." in module]:
        raise CheckpointError(
            f"{name!r} adapts {listing(experts, 2)}, but transformers fuses a layer's experts. {_OTHER_FORMAT}"
        )
    if score is not None and "lm_head" in updates:
        raise CheckpointError(
            f"{name!r} adapts lm_head, which transformers' model with the head {score!r} lacks. "
            f"Leave that head out with del_mixin (--without {score}), or use the default format."
        )

    writer = _LayerWriter(model, name, list(updates), merged, score)
    changes = find_changes(model, name, base, prefers_hf=True, check=writer.layers)
    saved = writer.layers(changes)
    tensors = {KEY_PREFIX + key: tensor.read() for key, tensor in saved.tensors.items()}
    for module, update in updates.items():
        for key, tensor in zip(_THEIR_KEYS, (update.first, update.second, update.lengths), strict=True):
            if tensor is not None:
                tensors[f"{KEY_PREFIX}{module}.{key}"] = tensor
    alphas = {m: u.scaling * (u.rank**0.5 if mixin.use_rslora else u.rank) for m, u in updates.items()}
    config = {
        "peft_type": "LORA",
        **_task(model, score),
        "target_modules": list(updates),
        "modules_to_save": saved.modules_to_save or None,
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
        "bias": saved.bias,
    }
    return PeftAdapter(config, tensors, changes, None if score is None else stack_recipe(model, score))


def _task(model: HookedModel, score: str | None) -> dict[str, Any]:
    """The options from which PEFT's Auto classes choose a class of transformers."""
    assert model.hugging_face is not None
    head = getattr(model.config, "task_head", None)
    if score is not None:
        return {"task_type": "SEQ_CLS"}
    if model.predicts_tokens:
        return {"task_type": "SEQ_2_SEQ_LM" if model.part_names else "CAUSAL_LM"}
    if head in _TASK_TYPES:
        return {"task_type": _TASK_TYPES[head]}
    architecture = model.hugging_face.write_config(live_config(model))["architectures"][0]
    return {"task_type": None, "auto_mapping": {"base_model_class": architecture, "parent_library": "transformers"}}


def _refuse_other_code(model: HookedModel) -> None:
    """Refuse mixins and hooks that change the logits, since PEFT would run without them."""
    harmless = [repr(name) for name in model.named_mixins() if _can_stay_behind(model, name)]
    plain = export.plain_build(model)
    differences = [text for text in export.other_code(model, plain) if not text.endswith(tuple(harmless))]
    differences = differences or [
        text for text in export.changed_modules(model, plain) if not text.endswith(tuple(harmless))
    ]
    if differences:
        raise CheckpointError(
            f"PEFT cannot run this model: {'; '.join(differences)}. Remove a mixin with del_mixin (--without NAME), "
            "undo the change, or use the default format."
        )


def _can_stay_behind(model: HookedModel, name: str) -> bool:
    """Whether the mixin is a LoRA, each of which has files of its own, or changes the logits by rounding at most."""
    holder, own = model.holder_of(name)
    mixin, entry = holder.mixins[own], holder.mixin_stack.entries.get(own)
    points = {link.point for link in holder.mixin_stack.binding.plan.links if link.owner == own}
    if type(mixin) in [mixin_registry.get(cls, "sat") for cls in ("QuantizeMixin", "CachedAutoregressiveMixin")]:
        return True
    if type(mixin) is mixin_registry.get("ActivationMixin", "sat"):
        return mixin.patch is None
    if isinstance(mixin, mixin_registry.get("LoraMixin", "sat")):
        return not points
    has_edits = entry is not None and bool(entry.journal.replacements or entry.journal.settings)
    return points == {"head_forward"} and not has_edits


def _score_mixin(model: HookedModel) -> str | None:
    """The name of the head that makes the model a sequence classifier, if it has one that transformers could run."""
    kind = mixin_registry.get("ScoreHeadMixin", "sat")
    heads = [name for name, mixin in model.named_mixins().items() if isinstance(mixin, kind)]
    if not heads:
        return None
    name = SCORE_MIXIN if SCORE_MIXIN in heads else heads[0]
    head = model.get_mixin(name)
    linear = (kind.head_forward, mixin_registry.get("RewardHeadMixin", "sat").head_forward)
    if len(heads) > 1:
        cause = f"PEFT holds one score head, but the model has {listing(map(repr, heads))}"
    elif model.part_names or not model.predicts_tokens:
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


class _LayerWriter:
    """Turns changes to the base into whole modules and biases."""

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
        self.values = {key: slot.whole() for key, slot in self.slots.items()}
        self.values |= {key: LazyTensor.of(weight) for key, weight in merged.items()}
        #: The tensors to write whatever the base holds.
        self.always = [key for key in own if score is None or not key.startswith(key_prefix(score))]
        #: Each tensor of transformers, by its name there, with the names of ours that it is made from.
        self.theirs: dict[str, tuple[LazyTensor, tuple[str, ...]]] = {}
        for key in (*base_slots(model, name), *self.always):
            self.theirs |= self._translated(key)
        if self.names.stacks:
            self._stack_experts()

    def layers(self, changes: Changes) -> _Layers:
        self._refuse_unknown(changes)
        changed = dict.fromkeys([*changes.tensors, *self.always])
        wanted = {key: ours for key, (_, ours) in self.theirs.items() if any(one in changed for one in ours)}
        placed = {one for ours in wanted.values() for one in ours}
        if lost := [key for key in changed if key not in placed]:
            raise self._refusal(changes, lost, "for which it has no place")
        if self.score is not None:
            wanted.pop("lm_head.weight", None)

        modules = [module_of(key) for key in wanted if not key.endswith(".bias")]
        modules += [module_of(key) for key, ours in wanted.items() if ours[0] in self.always]
        if getattr(self.model.config, "task_head", None) in _TASK_TYPES:
            modules += [head for head in _HEAD_MODULES if any(is_inside(key, head) for key in wanted)]
        modules = list(dict.fromkeys(modules))
        blocked = [m for m in modules if not m or any(is_inside(layer, m) for layer in self.adapted)]
        if blocked:
            lost = [ours[0] for key, ours in wanted.items() if module_of(key) in blocked and not key.endswith(".bias")]
            raise self._refusal(changes, lost, "under a LoRA or outside any layer")
        modules = [m for m in modules if not any(is_inside(m, outer) for outer in modules if outer != m)]

        whole = {key for key in self.theirs if any(is_inside(key, module) for module in modules)}
        biases = [key for key in wanted if key not in whole]
        bias = "none"
        if biases:
            bias = "lora_only" if all(module_of(key) in self.adapted for key in biases) else "all"
        tensors = {}
        for key, (tensor, _) in self.theirs.items():
            if key in whole:
                tensors[key] = tensor
            elif key.endswith(".bias") and module_of(key) in self.adapted and bias != "none":
                tensors[f"{module_of(key)}.base_layer.bias"] = tensor
            elif key.endswith(".bias") and bias == "all":
                tensors[key] = tensor
        if self.score is not None:
            modules.append(module_of(THEIR_SCORE))
            tensors[THEIR_SCORE] = self._score_weight(key_prefix(self.score))
        return _Layers(modules, bias, tensors)

    def _refuse_unknown(self, changes: Changes) -> None:
        model = self.model
        head = (*model.head_settings, "use_pooler") if model.head_settings else ()
        if changed := [f"{key}={value!r}" for key, value in changes.settings.items() if key not in head]:
            raise CheckpointError(
                f"PEFT would take its settings from {changes.base or 'the base'}, but this model has "
                f"{listing(changed)}. {_OTHER_FORMAT}"
            )
        if changes.base is None and changes.unopened and not has_frozen_weights(base_slots(model, self.name)):
            raise CheckpointError(
                f"{describe_unopened(changes.unopened)} Nothing is frozen, so only the base can show what trained."
            )
        if quantized := [key for key, slot in changes.tensors.items() if slot.is_quantized]:
            raise self._refusal(changes, quantized, "and were then quantised")

    def _refusal(self, changes: Changes, keys: list[str], cause: str) -> CheckpointError:
        state = "train" if changes.base is None else f"differ from {changes.base}"
        return CheckpointError(
            f"PEFT cannot hold these weights, which {state}, {cause}: {listing(dict.fromkeys(keys), 6)}. "
            f"{_OTHER_FORMAT} Or export the model without {self.name!r} (--without), and pass that as base= (--base)."
        )

    def _translated(self, key: str) -> dict[str, tuple[LazyTensor, tuple[str, ...]]]:
        """The tensors of transformers that hold our tensor `key`; none if there are none."""
        tables: dict[str, tuple[LazyTensor, tuple[str, ...]]] = {}
        for theirs, ours in shared_tables(self.names).items():
            if ours not in self.slots:  # the default head has no layer
                ours = ours.replace(DEFAULT_HEAD, WORDS)
            if ours == key:
                tables[theirs] = self.values[key], (key,)
        found = self.names.of_ours(key)
        if tables or found is None or any(other not in self.values for other in found.ours):
            return tables
        try:
            tensors = found.layout.to_theirs([self.values[other] for other in found.ours])
        except ValueError:
            return {}
        theirs_names = found.theirs[:1] if isinstance(found.layout, Either) else found.theirs
        return {
            name_in_memory(self.names, theirs): (tensor, found.ours)
            for theirs, tensor in zip(theirs_names, tensors, strict=False)
        }

    def _stack_experts(self) -> None:
        """Fuse each layer's experts into tensors [experts, rows, width], as transformers does when it loads them."""
        config: Any = self.model.config
        for (stack, patterns), i in itertools.product(self.names.stacks.items(), range(config.num_layers)):
            keys = [pattern.format(i=i, e=e) for e in range(config.num_experts) for pattern in patterns]
            if any(key not in self.theirs for key in keys):
                continue
            pieces = [self.theirs.pop(key) for key in keys]
            ours = tuple(name for _, names in pieces for name in names)
            self.theirs[stack.format(i=i)] = _stacked_rows([tensor for tensor, _ in pieces], config.num_experts), ours

    def _score_weight(self, prefix: str) -> LazyTensor:
        weight = self.values[f"{prefix}linear.weight"].read()
        if f"{prefix}gain" in self.values:
            weight = weight.float() * self.values[f"{prefix}gain"].read()
        return LazyTensor.of(weight)


def _stacked_rows(pieces: list[LazyTensor], count: int) -> LazyTensor:
    shape = (count, sum(piece.shape[0] for piece in pieces) // count, pieces[0].shape[1])
    return LazyTensor(shape, pieces[0].dtype, lambda box: torch.cat([p.read() for p in pieces]).view(shape)[box])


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
        if len(pieces) > 1 and len(layer.part_specs) > 1:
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
