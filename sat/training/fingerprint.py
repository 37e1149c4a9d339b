"""Fingerprints, which tell one model from another by its class, settings, mixins, tokenizer, frozen set and weights.

A fingerprint is the same in every parallel layout, and in every floating-point dtype that holds the same values.
Checkpoints store them, so the wording of a fact's name is part of the format.
"""

import inspect
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch import nn

from sat.checkpoint.manifest import Manifest
from sat.errors import CheckpointError, listing
from sat.model import ownership, settings
from sat.model.base_model import BaseModel
from sat.model.mixins import AdapterMixin, RecomputeMixin, SerializedEmbeddingMixin, SerializedLinearMixin
from sat.model.mixins.lora_layer import LoraLinear
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.pretrained.recipes import recorded_arguments
from sat.model.pretrained.weights import find_ties, live_tensors
from sat.model.recording.arguments import json_round_trip, named_arguments
from sat.model.registry import mixin_registry
from sat.mpu.groups import SINGLE_RANK, Group
from sat.mpu.sharded import shape_of, shard_specs
from sat.ops.layernorm import LayerNorm, RMSNorm
from sat.ops.quantized import QuantizedWeight
from sat.tokenization import Tokenizer
from sat.training import run_attributes
from sat.training.config import TrainConfig
from sat.training.run_attributes import comparable, is_settings_object, names_in_code, tensor_hash
from sat.training.run_folder import without_secrets
from sat.training.unrounded import exact_values

#: Settings that say how a model runs, not what it computes.
_LAYOUT_SETTINGS = (
    "model_parallel_size",
    "parallel_output",
    "checkpoint_activations",
    "checkpoint_num_layers",
    "checkpoint_skip_layers",
)
#: Mixins that only save memory, so that adding or removing one gives the same model.
_MEMORY_MIXINS = [cls.__name__ for cls in (RecomputeMixin, SerializedEmbeddingMixin, SerializedLinearMixin)]
#: Flags that describe a run or a process. They may differ from one start to the next.
_RUN_FLAGS = (
    *TrainConfig.field_names(),
    *settings.PROCESS_SETTINGS,
    *_LAYOUT_SETTINGS,
    *("iteration", "experiment_name", "master_ip", "master_port"),
)
#: The prefix that tells an attribute from a tensor in `Fingerprint.hashes`.
_ATTRIBUTE = "the attribute "
_NORMS = (LayerNorm, RMSNorm, nn.LayerNorm, nn.RMSNorm)


@dataclass(frozen=True)
class Fingerprint:
    """A summary of a model, in plain JSON values, that a checkpoint keeps and a resumed run compares."""

    #: Values that must be equal, each under the name that a message calls it by, such as "the setting num_layers".
    facts: dict[str, Any]
    #: The names of the parameters that train.
    trained: list[str] = field(default_factory=list)
    #: A hash of each tensor, and of each attribute that was set by hand. Training may move either.
    #: None for a run that began in format version 1, which recorded none.
    hashes: dict[str, str] | None = field(default_factory=dict)
    #: The tensors that still hold their random initial values. Another start of the same script may draw others.
    initial: list[str] = field(default_factory=list)

    def changed_facts(self, now: "Fingerprint") -> list[str]:
        """Return a phrase for each fact that differs in `now`. A fact that only one side has is not compared."""
        changes = []
        for name, before in self.facts.items():
            after = now.facts.get(name, before)
            if after == before:
                continue
            if name == "tokenizer":
                changes.append("it had another tokenizer")
            else:
                changes.append(f"{name} was {before!r}, not {after!r}")
        return changes

    def changed_frozen_set(self, now: "Fingerprint") -> list[str]:
        """Return a phrase that names parameters which train in only one of the two, or `[]` if there are none."""
        if frozen := sorted(set(now.trained) - set(self.trained)):
            return [f"{listing(frozen, 3)} did not train"]
        if trained := sorted(set(self.trained) - set(now.trained)):
            return [f"{listing(trained, 3)} trained, and would now be frozen"]
        return []

    def changed_weights(self, now: "Fingerprint") -> list[str]:
        """Return the names of the tensors that differ in `now`, apart from those that are random in both."""
        before, after = self.hashes or {}, now.hashes or {}
        redrawn = set(self.initial) & set(now.initial)
        names = [name for name in before | after if name not in redrawn and not name.startswith(_ATTRIBUTE)]
        return [name for name in names if before.get(name) != after.get(name)]

    @property
    def attributes(self) -> dict[str, str]:
        """The hashes of the attributes that were set by hand."""
        hashes = self.hashes or {}
        return {name.removeprefix(_ATTRIBUTE): hashes[name] for name in hashes if name.startswith(_ATTRIBUTE)}

    def changed_attributes(self, now: "Fingerprint") -> list[str]:
        """Return the keys of the attributes that were set by hand to another value in `now`, or in only one."""
        if self.hashes is None:
            return []
        before, after = self.attributes, now.attributes
        return [key for key in before | after if before.get(key) != after.get(key)]


def fingerprint_of(
    model: BaseModel, replicas: Group = SINGLE_RANK, trained_before: Collection[str] = ()
) -> Fingerprint:
    """Compute a model's fingerprint, reading each weight once.

    Every tensor-parallel rank must call this, and under `zero_init` all of the data-parallel `replicas` too.
    `trained_before` names parameters that an earlier run is known to have trained, which are no longer random.
    """
    group = model.transformer.parallel_group
    specs, tensors = shard_specs(model, group.size), unique_tensors(model)
    hashes, constant = {}, set()
    for name, tensor in tensors.items():
        values = exact_values(tensor, replicas)
        if name in specs and group.size > 1:
            values = specs[name].join(group.all_gather(values.to(group.device)))
        hashes[name] = tensor_hash(values)
        if _is_constant(values):
            constant.add(name)
    for key, digest in run_attributes.hashes_of(run_attributes.set_by_hand(model)).items():
        hashes[_ATTRIBUTE + key] = digest
    trained = [name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter) and tensor.requires_grad]
    initial = [name for name in _randomly_initialised(model, tensors, constant) if name not in trained_before]
    return Fingerprint(facts_of(model), trained, hashes, initial)


def fingerprint_of_version_1(
    step: StoredCheckpoint, trained: Collection[str], tokenizer: Tokenizer | None
) -> Fingerprint:
    """Reconstruct the fingerprint of a run in format version 1, which stored none, from one of its checkpoints."""
    manifest = step.manifest or Manifest()
    facts = _setting_facts(step.settings) | {"tokenizer": tokenizer_hash(tokenizer), "the tied weights": manifest.ties}
    added = [recipe for recipe in manifest.mixins if recipe["class"] not in _MEMORY_MIXINS]
    facts["the list of added mixins"] = [f"{recipe['name']}: {recipe['class']}" for recipe in added]
    for recipe in added:
        with suppress(CheckpointError):  # the class is not imported, so this model has no such mixin
            cls = mixin_registry.get(recipe["class"], recipe["module"])
            args, kwargs = recorded_arguments(recipe, step.place)
            arguments = _arguments(cls, args, kwargs)
            known = {name: arguments[name] for name in arguments if name not in recipe.get("unrecorded", ())}
            facts |= _argument_facts(f"the mixin {recipe['name']!r}", known, [cls])
    return Fingerprint(json_round_trip(facts), sorted(trained), hashes=None)


def unique_tensors(model: BaseModel) -> dict[str, torch.Tensor]:
    """Return the model's parameters and persistent buffers, with a tied tensor under its main name only."""
    live = live_tensors(model)
    ties = find_ties(live)
    return {name: tensor for name, tensor in live.items() if name not in ties}


def facts_of(model: BaseModel) -> dict[str, Any]:
    """Return a model's `Fingerprint.facts`: its settings, tokenizer, tied weights, arguments and mixins."""
    facts = _setting_facts(settings.saved_config(model))
    facts |= {"tokenizer": tokenizer_hash(model.tokenizer), "the tied weights": find_ties(live_tensors(model))}
    arguments = _arguments(type(model), model.provenance.constructor_args, model.provenance.constructor_kwargs)
    facts |= _argument_facts("the model", _without_initial_values(arguments, model), _classes_in(model))
    entries = model.mixin_stack.all_entries()
    added, own = [], []
    for name, mixin in model.named_mixins().items():
        if getattr(mixin, "is_merged", False) or type(mixin).__qualname__ in _MEMORY_MIXINS:
            continue
        label = f"{name}: {type(mixin).__qualname__}"
        if name in entries and entries[name].from_constructor:
            own.append(label)
        else:
            added.append(label)
        facts |= mixin_facts(name, mixin)
    return json_round_trip(facts | {"the list of added mixins": added, "the list of its own mixins": own})


def mixin_facts(name: str, mixin: Any) -> dict[str, Any]:
    """Return a fact for each argument that the mixin was built with, defaults included."""
    cls = type(mixin)
    call = named_arguments(cls, *mixin.constructor_call) if hasattr(mixin, "constructor_call") else ([], {})
    arguments = _without_initial_values(_arguments(cls, *call), mixin)
    return _argument_facts(f"the mixin {name!r}", arguments, _classes_in(mixin))


def tokenizer_hash(tokenizer: Any) -> str | None:
    """Hash the vocabulary, special tokens and chat template. A change in tokenizing shows in the data's fingerprint."""
    if not isinstance(tokenizer, Tokenizer):
        return None
    special = [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id]
    content = json.dumps([tokenizer.backend.get_vocab(), special, tokenizer.chat_template], sort_keys=True)
    return xxhash.xxh3_64_hexdigest(content.encode())


def _setting_facts(config: Mapping[str, Any]) -> dict[str, Any]:
    # A run on chats adds to `eos_token_id`. The one that ends a document is in the data's fingerprint.
    skipped = (*_LAYOUT_SETTINGS, *run_attributes.FROM_THE_DATA, "tokenizer_type", "eos_token_id")
    return {
        f"the setting {key}": value
        for key, value in without_secrets(config).items()
        if key not in skipped and not key.endswith("_path")
    }


def _arguments(cls: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call to the class's constructor by name, defaults included."""
    parameters = inspect.signature(cls.__init__).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not inspect.Parameter.empty}
    return defaults | {f"argument {number}": value for number, value in enumerate(args, 1)} | dict(kwargs)


def _without_initial_values(arguments: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
    """Drop each tensor argument that has the shape of a parameter that trains.

    It is taken for that parameter's initial value, which is compared with the weights instead.
    """
    shapes = [shape_of(parameter) for parameter in module.parameters() if parameter.requires_grad]
    return {
        name: value
        for name, value in arguments.items()
        if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.shape in shapes)
    }


def _classes_in(module: nn.Module) -> list[type]:
    """Return the classes of a module and its submodules, with its own first."""
    return list(dict.fromkeys(type(inner) for inner in module.modules()))


def _argument_facts(owner: str, arguments: Mapping[str, Any], classes: Sequence[type]) -> dict[str, Any]:
    """Turn a constructor's arguments into facts. `classes` are those that may read them, the owner's first.

    Of an `args` object, only the fields that the code of those classes mentions become facts.
    """
    skipped = {*run_attributes.FROM_THE_DATA, *getattr(classes[0], "transient", ())}
    facts: dict[str, Any] = {}
    for name, value in arguments.items():
        if name in skipped or isinstance(value, torch.device):
            continue
        if is_settings_object(value):
            read = names_in_code(classes) - skipped - set(_RUN_FLAGS)
            fields = {key: comparable(item) for key, item in vars(value).items() if key in read}
            facts |= {f"{name}.{key} of {owner}": item for key, item in without_secrets(fields).items()}
        else:
            facts[f"{name} of {owner}"] = without_secrets({name: comparable(value)})[name]
    return facts


def _is_constant(values: torch.Tensor) -> bool:
    """Return whether a tensor is one number repeated. A single element does not count, since it may be random."""
    return values.numel() > 1 and bool((values == values.flatten()[0]).all())


def _randomly_initialised(
    model: BaseModel, tensors: Mapping[str, torch.Tensor], constant: Collection[str]
) -> list[str]:
    """Return the names of the tensors that were drawn or computed when the model was built, and not set since.

    What `from_pretrained` loaded is known. Weights that came by other means, such as `load_state_dict`, are inferred
    from markers: a norm or a LoRA's B starts as one number throughout, and only training makes it vary. If a marker
    varies, then all weights of the backbone or the mixin that it belongs to count as set.
    """
    loaded = model.provenance.origin.loaded if model.provenance.origin else frozenset()
    candidates = {name: tensor for name, tensor in tensors.items() if ownership.plain_path(name) not in loaded}
    owners = {id(t): name for name in model.named_mixins() for t in ownership.owned_tensors(model, name).values()}
    owners |= dict.fromkeys(map(id, ownership.backbone_parameters(model)), "")

    markers: set[int] = set()
    computed = {id(buffer) for buffer in model.buffers() if buffer.is_floating_point()}
    for module in model.modules():
        if isinstance(module, _NORMS):
            markers.update(map(id, module.parameters()))
        elif isinstance(module, LoraLinear):
            markers.update(map(id, module.matrix_B.parameters()))
        elif isinstance(module, AdapterMixin):
            markers.update(map(id, [*module.ff2.parameters(), *module.ff4.parameters()]))
        elif isinstance(module, QuantizedWeight) and module.means is not None:
            computed.add(id(module.codes))  # these codes depend on sums, which each parallel layout rounds differently

    varying = [tensor for name, tensor in candidates.items() if id(tensor) in markers and name not in constant]
    trained_owners = {owners.get(id(tensor), "") for tensor in varying}
    return [
        name
        for name, tensor in candidates.items()
        if name not in constant and (id(tensor) in computed or owners.get(id(tensor), "") not in trained_owners)
    ]
