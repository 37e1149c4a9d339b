"""What tells one model from another: its class, settings, mixins, tokenizer, frozen set and weights.

A fingerprint is the same in every parallel layout, and in every floating-point type that holds the same values.
"""

import inspect
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch import nn

from sat.checkpoint.manifest import Manifest
from sat.checkpoint.source import LazyTensor, raw
from sat.errors import CheckpointError, listing
from sat.model.assembly import ownership, parts
from sat.model.base_model import BaseModel
from sat.model.mixins import AdapterMixin, RecomputeMixin, SerializedEmbeddingMixin, SerializedLinearMixin
from sat.model.mixins.lora_layer import LoraLinear
from sat.model.registry import mixin_registry
from sat.model.storage import attributes, saving, settings
from sat.model.storage.codec import UnencodableError, encode
from sat.model.storage.recipes import Recipe, named_arguments, recipe_for
from sat.model.storage.stored import Stored
from sat.model.storage.weights import find_ties, live_tensors
from sat.mpu.group import WHOLE, Group
from sat.mpu.sharded import shape_of, shard_specs
from sat.ops.layernorm import LayerNorm, RMSNorm
from sat.ops.quantized import QuantizedWeight
from sat.tokenization import Tokenizer
from sat.training.engines.unrounded import exact_values
from sat.training.records.secrets import without_secrets

#: Settings that say how a model runs, not what it computes.
_LAYOUT_SETTINGS = (
    "model_parallel_size",
    "parallel_output",
    "checkpoint_activations",
    "checkpoint_num_layers",
    "checkpoint_skip_layers",
)
#: Mixins that only save memory.
_MEMORY_MIXINS = [cls.__name__ for cls in (RecomputeMixin, SerializedEmbeddingMixin, SerializedLinearMixin)]
#: A task writes these into the model. The fingerprint of the data has them.
_FROM_THE_DATA = ("label_names", "response_prefix")
#: Arguments that may hold a whole script's flags, or a device, which differ from one start to the next.
_UNSTABLE_KINDS = ("$namespace", "$config", "$device")
_NORMS = (LayerNorm, RMSNorm, nn.LayerNorm, nn.RMSNorm)


@dataclass(frozen=True)
class Fingerprint:
    """All of it is JSON, so that a checkpoint can keep it."""

    #: Facts by the name that a message gives them, such as "the setting num_layers".
    facts: dict[str, Any]
    #: The names of the parameters that train.
    trained: list[str] = field(default_factory=list)
    #: A hash of each tensor, and of each attribute that was set by hand. Training may move either.
    #: None for a run that began in version 1, which recorded none.
    hashes: dict[str, str] | None = field(default_factory=dict)
    #: The tensors that only hold initial values. Another start of the same script may draw others.
    initial: list[str] = field(default_factory=list)

    def other_facts(self, now: "Fingerprint") -> list[str]:
        """A phrase for each fact that has changed. One that only either side knows cannot be compared."""
        changes = []
        for name, before in self.facts.items():
            after = now.facts.get(name, before)
            if after != before:
                changes.append(
                    "it had another tokenizer" if name == "tokenizer" else f"{name} was {before!r}, not {after!r}"
                )
        return changes

    def other_frozen_set(self, now: "Fingerprint") -> list[str]:
        if frozen := sorted(set(now.trained) - set(self.trained)):
            return [f"{listing(frozen, 3)} did not train"]
        if trained := sorted(set(self.trained) - set(now.trained)):
            return [f"{listing(trained, 3)} trained, and would now be frozen"]
        return []

    def other_weights(self, now: "Fingerprint") -> list[str]:
        """The names of the tensors that differ by more than another draw of their initial values."""
        before, after = self.hashes or {}, now.hashes or {}
        redrawn = set(self.initial) & set(now.initial)
        return [name for name in before | after if name not in redrawn and before.get(name) != after.get(name)]


def fingerprint_of(model: BaseModel, replicas: Group = WHOLE, trained_before: Collection[str] = ()) -> Fingerprint:
    """Reads each weight once. Every rank of a split model must call this, and under `zero_init` all `replicas`.

    `trained_before` names the parameters that an earlier run is known to have trained.
    """
    group = model.transformer.parallel_group
    specs, tensors = shard_specs(model, group.size), unique_tensors(model)
    hashes, constant = {}, set()
    for name, tensor in tensors.items():
        values = exact_values(tensor, replicas)
        if name in specs and group.size > 1:
            values = specs[name].join(group.all_gather(values.to(group.device)))
        hashes[name] = _hash(values)
        if _is_zeros_or_ones(values):
            constant.add(name)
    for key, value in changed_attributes(model).items():
        hashes[f"the attribute {key}"] = xxhash.xxh3_64_hexdigest(repr(value).encode())
    trained = [name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter) and tensor.requires_grad]
    initial = [name for name in _initial(model, tensors, constant) if name not in trained_before]
    return Fingerprint(facts_of(model), trained, hashes, initial)


def fingerprint_of_version_1(step: Stored, trained: Collection[str], tokenizer: Tokenizer | None) -> Fingerprint:
    """What a checkpoint itself tells of the model that its run started with."""
    manifest = step.manifest or Manifest()
    facts = _setting_facts(step.settings) | {"tokenizer": tokenizer_hash(tokenizer), "the tied weights": manifest.ties}
    added = [recipe for recipe in manifest.mixins if recipe["class"] not in _MEMORY_MIXINS]
    facts["the list of added mixins"] = [f"{recipe['name']}: {recipe['class']}" for recipe in added]
    for recipe in added:
        with suppress(CheckpointError):  # the class is not imported, so this model has no such mixin
            cls = mixin_registry.get(recipe["class"], recipe["module"])
            facts |= _argument_facts(f"the mixin {recipe['name']!r}", cls, recipe)
    return Fingerprint(_as_stored(facts), sorted(trained), hashes=None)


def unique_tensors(model: BaseModel) -> dict[str, torch.Tensor]:
    """The model's state, with a tied tensor under its main name only."""
    live = live_tensors(model)
    ties = find_ties(live)
    return {name: tensor for name, tensor in live.items() if name not in ties}


def facts_of(model: BaseModel) -> dict[str, Any]:
    facts = _setting_facts(settings.saved_config(model))
    facts |= {"tokenizer": tokenizer_hash(model.tokenizer), "the tied weights": find_ties(live_tensors(model))}
    call = recipe_for(type(model), model._constructor_args, model._constructor_kwargs)
    facts |= _argument_facts("the model", type(model), call)
    added, own, entries = list[str](), list[str](), parts.entries(model)
    for name, mixin in parts.mixins(model).items():
        if getattr(mixin, "_spent", False) or type(mixin).__qualname__ in _MEMORY_MIXINS:
            continue
        is_own = name in entries and entries[name].from_constructor
        (own if is_own else added).append(f"{name}: {type(mixin).__qualname__}")
        facts |= mixin_facts(name, mixin)
        state = scalar_attributes(entries[name].state.values) if name in entries else {}
        facts[f"what was set on the mixin {name!r} before it was added"] = without_secrets(state)
    return _as_stored(facts | {"the list of added mixins": added, "the list of its own mixins": own})


def changed_attributes(model: BaseModel) -> dict[str, Any]:
    """The numbers, flags and words that differ from what the constructors set. What a pass adds does not count."""
    found = {}
    for key, value in scalar_attributes(saving.hand_changes(model).values).items():
        path, _, name = key.rpartition(".")
        module = model.get_submodule(path)
        if name in vars(module).get(attributes._AS_BUILT, ()) or hasattr(type(module), name):
            found[key] = value
    return found


def scalar_attributes(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in values.items()
        if isinstance(value, bool | int | float | str) and key.rpartition(".")[2] not in _FROM_THE_DATA
    }


def mixin_facts(name: str, mixin: Any) -> dict[str, Any]:
    """The arguments that it was built with, defaults included."""
    cls = type(mixin)
    call = named_arguments(cls, *mixin._constructor_call) if hasattr(mixin, "_constructor_call") else ([], {})
    return _argument_facts(f"the mixin {name!r}", cls, recipe_for(cls, *call))


def tokenizer_hash(tokenizer: Any) -> str | None:
    """Of the vocabulary, the special tokens and the chat template. How it cuts text shows in the data's fingerprint."""
    if not isinstance(tokenizer, Tokenizer):
        return None
    special = [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id]
    content = json.dumps([tokenizer.backend.get_vocab(), special, tokenizer.chat_template], sort_keys=True)
    return xxhash.xxh3_64_hexdigest(content.encode())


def _setting_facts(config: Mapping[str, Any]) -> dict[str, Any]:
    skipped = (*_LAYOUT_SETTINGS, *_FROM_THE_DATA, "tokenizer_type")
    return {
        f"the setting {key}": value
        for key, value in without_secrets(config).items()
        if key not in skipped and not key.endswith("_path")
    }


def _argument_facts(owner: str, cls: Any, recipe: Recipe) -> dict[str, Any]:
    arguments = {}
    for name, parameter in inspect.signature(cls.__init__).parameters.items():
        with suppress(UnencodableError):  # also for a parameter that has no default
            arguments[name] = encode(parameter.default)
    arguments |= {f"argument {number}": value for number, value in enumerate(recipe.get("args", ()), 1)}
    arguments |= without_secrets(recipe.get("kwargs", {}))
    facts = {}
    for name, value in arguments.items():
        kind = next(iter(value), None) if isinstance(value, dict) else None
        if name in _FROM_THE_DATA or name in recipe.get("unrecorded", ()) or kind in _UNSTABLE_KINDS:
            continue
        if kind == "$tensor":
            value = f"the tensor {xxhash.xxh3_64_hexdigest(json.dumps(value).encode())}"
        facts[f"{name} of {owner}"] = value[kind] if kind == "$tuple" else value  # a YAML file has only lists
    return facts


def _as_stored(facts: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(facts)))


def _hash(values: torch.Tensor) -> str:
    state, lazy = xxhash.xxh3_64(repr(tuple(values.shape)).encode()), LazyTensor.of(values)
    for box in lazy.blocks():
        block = lazy.fetch(box).cpu()
        state.update(raw(block.float() if block.is_floating_point() else block).numpy().data)
    return state.hexdigest()


def _is_zeros_or_ones(values: torch.Tensor) -> bool:
    first = values.flatten()[:1]
    return bool(((first == 0) | (first == 1)).all() and (values == first).all())


def _initial(model: BaseModel, tensors: Mapping[str, torch.Tensor], constant: Collection[str]) -> list[str]:
    """The tensors that were drawn or computed when the model was built, and that nothing has set since.

    What a checkpoint gave is not among them. Of other weights only their neighbours can tell: the backbone, or a
    mixin, is as new for as long as all that starts at zero or one in it is still so.
    """
    loaded = model._origin.loaded if model._origin else frozenset()
    candidates = {name: tensor for name, tensor in tensors.items() if ownership.plain_path(name) not in loaded}
    backbone = ownership._backbone(model)
    owners = {id(t): name for name in parts.mixins(model) for t in ownership.owned_tensors(model, name).values()}
    owners |= dict.fromkeys(map(id, backbone), "")

    markers = {id(parameter) for parameter in backbone if len(shape_of(parameter)) == 1}
    computed = {id(buffer) for buffer in model.buffers() if buffer.is_floating_point()}
    for module in model.modules():
        if isinstance(module, _NORMS):
            markers.update(map(id, module.parameters()))
        elif isinstance(module, LoraLinear):
            markers.update(map(id, module.matrix_B.parameters()))
        elif isinstance(module, AdapterMixin):
            markers.update(map(id, [*module.ff2.parameters(), *module.ff4.parameters()]))
        elif isinstance(module, nn.Conv2d):  # torch draws its bias at random
            markers.discard(id(module.bias))
        elif isinstance(module, QuantizedWeight) and module.means is not None:
            computed.add(id(module.codes))  # they follow from sums, which each layout rounds in its own way

    moved = [tensor for name, tensor in candidates.items() if id(tensor) in markers and name not in constant]
    changed = {owners.get(id(tensor), "") for tensor in moved}
    return [
        name
        for name, tensor in candidates.items()
        if name not in constant and (id(tensor) in computed or owners.get(id(tensor), "") not in changed)
    ]
