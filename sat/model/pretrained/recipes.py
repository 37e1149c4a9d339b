"""Writes the recipes of a model's mixins, and rebuilds a checkpoint's model and mixins from its settings and recipes.

A recipe is a class's name with its constructor's arguments. A mixin's recipe also says how it was added. Classes are
looked up in a registry, so a checkpoint can never cause an import.
"""

import argparse
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch

from sat.checkpoint.manifest import Manifest
from sat.config import misspellings
from sat.errors import CheckpointError, ConfigError, SatError, did_you_mean, listing, warn
from sat.hooks.marks import promises
from sat.model import settings
from sat.model.core import HookedModel
from sat.model.mixin import BaseMixin
from sat.model.pretrained import weights
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.recording import attributes
from sat.model.recording.arguments import Recipe, decode, named_arguments, names_in_function, recipe_for
from sat.model.registry import mixin_registry
from sat.mpu.groups import current_group
from sat.mpu.random import forked_rng
from sat.mpu.sharded import skipping_init

#: The settings from which the rotary frequencies are computed.
ROTARY_SETTINGS = ("rotary_base", "rotary_scaling")


def mixin_recipe(model: HookedModel, name: str) -> Recipe:
    """Return the recipe from which the model's mixin `name` can be built and added again."""
    holder, local_name = model.holder_of(name)
    mixin, entry = holder.mixins[local_name], holder.mixin_stack.entries.get(local_name)
    recipe = recipe_for(type(mixin), *named_arguments(type(mixin), *mixin.constructor_call))
    if state := (entry.state.values if entry else {}) | mixin.state_before_attach():
        recipe["state"] = state
    if entry is not None:
        note_unrecorded_attributes(recipe, entry.state)
    is_sharded = holder.transformer.parallel_group.size > 1  # each rank may then hold different plain tensors
    if not is_sharded and (tensors := attributes.initial_tensors(mixin)):
        recipe["tensors"] = tensors
    if entry is not None and (derived := attributes.derived_floats(mixin, entry.step, with_tensors=not is_sharded)):
        recipe["derived"] = derived
    reinit = entry is not None and entry.reinit
    return {"name": name, **recipe, "reinit": reinit, "replaces": _displaced_by(holder, local_name)}


def _displaced_by(model: HookedModel, name: str) -> list[str]:
    """List the owners whose hooks the mixin `name` displaces as the model stands now."""
    owners = set()
    for chain in model.mixin_stack.binding.plan.chains.values():
        if chain.provider:
            for old, new in pairwise([*chain.displaced, chain.provider]):
                if new.owner == name:
                    owners.add(old.owner)
    return sorted(owners)


def note_unrecorded_attributes(recipe: Recipe, changes: attributes.Changes) -> None:
    """List in a mixin's recipe the changed attributes that JSON cannot hold, beside its unrecorded arguments."""
    for key, reason in changes.unrecorded.items():
        recipe.setdefault("unrecorded", {})[f"its attribute {key}"] = reason


def _nested_models(model: HookedModel) -> dict[str, HookedModel]:
    """Return the models that lie inside the model's mixins, such as an image encoder, by path."""
    parts = list(model.submodels().values())
    modules = model.named_modules()
    return {path: module for path, module in modules if isinstance(module, HookedModel) and module not in parts}


def nested_changes(model: HookedModel) -> list[str]:
    """Describe the mixins that were added to or merged into a model inside a mixin. No recipe would repeat that."""
    changes = []
    for path, nested in _nested_models(model).items():
        for name, entry in nested.mixin_stack.entries.items():
            if entry.is_late:
                changes.append(f"the mixin {name!r} was added to {path}")
        for name, mixin in nested.mixins.items():
            if getattr(mixin, "is_merged", False):
                changes.append(f"the mixin {name!r} of {path} was merged")
    return changes


def late_nested_mixins(model: HookedModel) -> list[str]:
    """List the paths of the unmerged mixins that were added to a model which was already inside a mixin."""
    return [
        f"{path}.mixins.{name}"
        for path, nested in _nested_models(model).items()
        for name, entry in nested.mixin_stack.entries.items()
        if entry.is_late and not nested.mixins[name].is_merged
    ]


def describe_unrecorded(recipe: Recipe, given: Collection[str] = ()) -> str:
    """List for a message the arguments that a recipe could not record, apart from those `given`. "" means none."""
    return listing(f"{name} ({why})" for name, why in dict(recipe.get("unrecorded", {})).items() if name not in given)


def recorded_arguments(recipe: Recipe, place: str) -> tuple[list[Any], dict[str, Any]]:
    """Decode a recipe's constructor arguments, as (positional, keywords). `place` names the checkpoint in errors."""
    try:
        return decode(recipe.get("args", [])), {name: decode(value) for name, value in recipe.get("kwargs", {}).items()}
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise CheckpointError(f"{place}: the arguments of {recipe.get('class')} cannot be read: {error}.") from error


def build_mixin(recipe: Recipe, place: str) -> BaseMixin:
    """Rebuild a saved mixin from its recipe: the class, constructor arguments and attributes that were recorded."""
    name = recipe["name"]
    by_hand = f"pass it as mixins={{{name!r}: ...}}, and its weights will be loaded into it"
    if unrecorded := describe_unrecorded(recipe):
        raise CheckpointError(
            f"{place} could not record these arguments of the mixin {name!r}: {unrecorded}. Build the "
            f"{recipe['class']} yourself and {by_hand}."
        )
    try:
        cls = mixin_registry.get(recipe["class"], recipe["module"])
    except SatError as error:
        raise CheckpointError(f"{place} needs the mixin {name!r}. {error}") from None
    args, kwargs = recorded_arguments(recipe, place)
    try:
        named_arguments(cls, tuple(args), kwargs)
    except TypeError as error:
        raise CheckpointError(
            f"{place}: {cls.__name__} no longer takes the arguments saved for {name!r} ({error}). "
            f"Build it and {by_hand}."
        ) from None
    try:
        mixin = cls(*args, **kwargs)
    except ConfigError as error:
        raise ConfigError(f"{place}, mixin {name!r}: {error}") from None
    attributes.restore_initial(mixin, recipe.get("tensors", {}), place)
    attributes.restore(mixin, recipe.get("state", {}), place)
    return mixin


def add_as_recorded(model: HookedModel, name: str, mixin: BaseMixin, recipe: Recipe) -> None:
    """Add a mixin to the model with the `reinit` and `replaces` options that its recipe records."""
    replaces = [owner for owner in recipe.get("replaces", ()) if owner == "model" or owner in model.mixins]
    # A LoRA would take on the model's new tokens, but must have just the rows that were saved with it.
    new_tokens, model.provenance.new_tokens = model.provenance.new_tokens, []
    try:
        model.add_mixin(name, mixin, reinit=bool(recipe.get("reinit")), replaces=replaces)
    finally:
        model.provenance.new_tokens = new_tokens


def differing_arguments(mixin: BaseMixin, recipe: Recipe) -> list[str]:
    """List the recipe's numeric arguments, such as "lora_alpha=16", that the mixin was built with other values of.

    Dropout rates are left out, since they do not change what the weights mean.
    """
    if type(mixin).__qualname__ != recipe["class"]:
        return []
    actual = named_arguments(type(mixin), *mixin.constructor_call, defaults=True)[1]
    parameters = inspect.signature(type(mixin).__init__).parameters.values()
    saved = {parameter.name: parameter.default for parameter in parameters} | recipe.get("kwargs", {})
    differing = []
    for key, value in saved.items():
        are_numbers = isinstance(value, int | float) and isinstance(actual.get(key), int | float)
        if are_numbers and value != actual[key] and "dropout" not in key:
            differing.append(f"{key}={value!r}")
    return differing


@dataclass
class ModelBuilder:
    """Builds a checkpoint's model and mixins, without loading the weights.

    Creating one merges the caller's settings with the stored ones into `values`, and checks them. `build` can then be
    called any number of times.
    """

    cls: Any
    stored: StoredCheckpoint
    #: The caller's `args`, constructor keywords and `overwrite_args`, as `from_pretrained` takes them.
    args: Any = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    overwrites: dict[str, Any] = field(default_factory=dict)
    #: Mixins to use in place of the recipes of these names; None leaves one out.
    mixins: dict[str, BaseMixin | None] = field(default_factory=dict)
    #: Build only the part of the saved model whose keys start with this.
    prefix: str = ""
    #: The reverse of `prefix`: what was saved is one part of the model, whose keys start with this.
    into: str = ""
    #: Give the model a new task head even if the stored one has the right size, because its classes are others.
    renews_head: bool = False

    def __post_init__(self) -> None:
        # The manifest's recipes describe the whole saved model, so they do not apply to a part, or to a larger model.
        self.manifest = Manifest() if self.is_partial or self.stored.manifest is None else self.stored.manifest
        self.values = self._merged_settings()
        if self.stored.hugging_face is not None:
            affects_names = (*self.stored.hugging_face.free, *ROTARY_SETTINGS, "num_layers")
            self.stored.layout = {key: value for key, value in self.asked.items() if key in affects_names}
        self._check_mixin_names()

    def _check_mixin_names(self) -> None:
        """Refuse a name in `mixins` for which the checkpoint has no recipe."""
        recorded = [recipe["name"] for recipe in self.manifest.mixins]
        for name, replacement in self.mixins.items():
            if name in recorded:
                continue
            if self.is_partial:
                raise ConfigError("With prefix=, no mixin of the checkpoint is built. Drop mixins=.")
            fix = "Use add_mixin for a new one."
            if replacement is None:
                fix = (
                    "A merged LoRA is part of the weights. For a mixin of the architecture, load it and call del_mixin."
                )
            raise CheckpointError(
                f"{self.stored.place} records no mixin {name!r}.{did_you_mean(str(name), recorded)} "
                f"It records: {listing(recorded) or 'none'}. {fix}"
            )

    @property
    def is_partial(self) -> bool:
        """Whether the model is one part of what was saved, or what was saved is one part of the model."""
        return bool(self.prefix or self.into)

    @property
    def stored_settings(self) -> dict[str, Any]:
        """The checkpoint's settings. A partial load drops those that only the stored class understands."""
        if not (self.is_partial and self.stored.class_is_known):
            return dict(self.stored.settings)
        unknown_here = set(self.stored.model_class().config_class.field_names()) - set(
            self.cls.config_class.field_names()
        )
        unknown_here -= set(settings.declared_defaults(self.cls))
        return {key: value for key, value in self.stored.settings.items() if key not in unknown_here}

    @property
    def asked(self) -> dict[str, Any]:
        """The settings that the caller passed in order to override the checkpoint's."""
        return self.kwargs | self.overwrites

    @property
    def fields(self) -> list[str]:
        """The settings that go to the model's config. Any others are for the user's own code."""
        return settings.config_fields(self.cls, settings.as_dict(self.args) | self.stored_settings | self.asked)

    @property
    def has_new_head(self) -> bool:
        """Whether the caller wants another task head than the checkpoint has."""
        stored = vars(self.cls.config_class()) | self.stored.settings
        head_settings = set(self.cls.head_settings) & set(self.fields)
        differs = any(self.asked.get(key, stored[key]) != stored[key] for key in head_settings)
        return differs or self.renews_head

    @property
    def build_device(self) -> torch.device:
        """The device on which the constructor draws its initial weights."""
        return settings.as_device("auto") if self.values.get("use_gpu_initialization") else torch.get_default_device()

    def _merged_settings(self) -> dict[str, Any]:
        """Merge the settings. Later ones win: defaults, `args`, the checkpoint, keywords, `overwrite_args`."""
        fields, fallbacks = self.fields, self.manifest.model.get("fallbacks", {})
        values = vars(self.cls.config_class()) | {key: value for key, value in fallbacks.items() if key not in fields}
        values |= settings.declared_defaults(self.cls)
        values |= {"model_parallel_size": current_group().size} | settings.as_dict(self.args)
        saved = settings.with_full_paths(self.stored_settings, self.stored.folder.root)
        saved.pop("model_parallel_size", None)  # how the files are sharded says nothing about how to run
        if self.has_new_head:
            saved |= {key: values[key] for key in ("label_names", "problem_type") if key in values}
        self._check_stored_keys(saved, values)
        values |= settings.as_dict(saved) | {key: value for key, value in self.kwargs.items() if key in fields}
        self._check_callers_keys(values)
        values |= settings.as_dict(self.overwrites)
        try:
            self.cls.config_class.from_dict({key: values[key] for key in fields})
        except ConfigError as error:
            self.stored.check_hugging_face_values(self.cls.config_class, values)
            source = " with the settings that you passed" if self.overwrites or self.kwargs or self.args else ""
            raise ConfigError(f"{self.stored.config_file}{source}: {error}") from None
        return values

    def _check_callers_keys(self, known: dict[str, Any]) -> None:
        """Refuse a setting that the caller has misspelt, or has given its Hugging Face name."""
        fields = self.cls.hugging_face.fields if self.cls.hugging_face else ()
        sat_names = {
            hf_name: name for entry in fields for hf_name, name in entry.renames.items() if hf_name not in known
        }
        suggestions = misspellings(self.overwrites, known)
        suggestions |= {key: sat_names[key] for key in self.overwrites if key in sat_names}
        if suggestions:
            key, match = next(iter(suggestions.items()))
            raise ConfigError(f"overwrite_args sets {key!r}, which is not a setting. Did you mean {match!r}?")
        for key in self.kwargs:
            if key in sat_names and not _constructor_accepts(self.cls, key):
                raise ConfigError(f"The model has no setting {key!r}. Did you mean {sat_names[key]!r}?")

    def _check_stored_keys(self, saved: dict[str, Any], known: dict[str, Any]) -> None:
        """Report misspelt or absent keys in the stored config, which would otherwise silently get their defaults."""
        file, declared = self.stored.config_file, self.manifest.model.get("settings", ())
        unknown = [key for key in saved if key not in known and key not in declared]
        for key, match in misspellings(unknown, self.cls.config_class.field_names()).items():
            message = f"{file} sets {key!r}, which is not a setting. Did you mean {match!r}?"
            if match not in saved or self.stored.manifest is not None:
                raise ConfigError(message)
            warn(message)
        given = {*saved, *settings.as_dict(self.args), *self.kwargs, *self.overwrites}
        if "num_attention_heads" not in given:  # a wrong head count would not show as a shape mismatch
            raise ConfigError(f"{file} does not set 'num_attention_heads'. Add it.")
        if "layernorm_order" not in given and self.stored.hugging_face is None:
            warn(f"{file} does not set 'layernorm_order'. Taking {known['layernorm_order']!r}; add it to be sure.")

    def _constructor_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Return the (positional, keyword) arguments for the model's constructor, besides `args`."""
        recipe = self.manifest.model
        positional: list[Any] = []
        kwargs: dict[str, Any] = {}
        if any(base.__name__ == str(recipe.get("class")).rpartition(".")[2] for base in self.cls.__mro__):
            if unrecorded := describe_unrecorded(recipe, self.kwargs):
                raise CheckpointError(
                    f"{self.stored.place} could not record these arguments of {recipe['class']}: {unrecorded}. "
                    "Pass them to from_pretrained as keywords."
                )
            positional, kwargs = recorded_arguments(recipe, self.stored.place)
        kwargs = {key: self.overwrites.get(key, value) for key, value in (kwargs | self.kwargs).items()}
        # Fields travel in args, so that a subclass which sets one itself does not get it twice. But a default in
        # the constructor's own signature must not hide the checkpoint's value.
        fields, named = self.fields, inspect.signature(self.cls.__init__).parameters
        explicit = {*self.stored.settings, *self.kwargs, *self.overwrites}
        own = {key: self.values[key] for key in fields if key in named and key in explicit}
        return positional, {key: value for key, value in kwargs.items() if key not in fields} | own

    def build(self, with_weights: bool = False) -> tuple[Any, argparse.Namespace]:
        """Construct the model, add its mixins in their first order, and return it with its settings.

        Pass `with_weights` if the weights will be loaded next. A mixin whose `attach` or `reinit` may read the model's
        weights then finds the stored ones there.
        """
        args = argparse.Namespace(**settings.as_dict(self.values))
        positional, keywords = self._constructor_arguments()
        given = {*settings.as_dict(self.args), *self.asked}
        if lost := [name for name in self.manifest.model.get("not_json", ()) if name not in given]:
            raise CheckpointError(
                f"{self.stored.place} could not record the settings {listing(lost)}, which are not JSON. "
                "Pass them in args or overwrite_args."
            )
        model = self.cls(args, *positional, **keywords)
        config = settings.config_values(model)
        asked = {key: value for key, value in self.asked.items() if key in config}
        wanted = vars(type(model.config).from_dict(config | asked)) if asked else config
        if ignored := [f"{key}={config[key]!r}" for key in asked if wanted[key] not in (config[key], None)]:
            warn(f"{self.cls.__name__} sets {listing(ignored)} itself, so the value that you passed has no effect.")
        vars(args).update(config)
        model.provenance.kept_settings, model.provenance.source = self.stored_settings, self.stored.folder.root
        model.provenance.new_tokens = self._new_tokens()
        for name in self.manifest.removed_mixins:
            if name in model.named_mixins():
                model.del_mixin(name)
        for recipe in self.manifest.mixins:
            try:
                self._add_mixin(model, recipe, with_weights)
            except (TypeError, ValueError, LookupError, AttributeError) as error:
                is_users = recipe["name"] in self.mixins or not recipe["module"].startswith("sat.")
                if is_users or isinstance(error, SatError):
                    raise
                raise CheckpointError(
                    f"{self.stored.place}: the manifest's arguments for {recipe['name']!r} are damaged ({error}). "
                    "Restore manifest.json."
                ) from error
        return model, args

    def _new_tokens(self) -> list[int]:
        """Return the ids that `add_tokens` had added to the saved model."""
        ids = self.manifest.model.get("new_tokens", [])
        if not isinstance(ids, list) or any(type(token) is not int or token < 0 for token in ids):
            raise CheckpointError(f"{self.stored.place}: the manifest's new_tokens are damaged. Restore manifest.json.")
        return list(ids)

    def _add_mixin(self, model: HookedModel, recipe: Recipe, with_weights: bool) -> None:
        """Add one recorded mixin: built from its recipe, or the object that the caller passed in its place."""
        name = recipe["name"]
        from_recipe = name not in self.mixins or (with_weights and name in self.deleted_after_loading)
        mixin = build_mixin(recipe, self.stored.place) if from_recipe else self.mixins[name]
        if mixin is None:
            return
        runs_setup = mixin.overrides("attach") or (recipe.get("reinit") and mixin.overrides("reinit"))
        if with_weights and runs_setup and not promises(mixin, "ignores_weights"):
            weights.preload(model, model.transformer.parallel_group, self.stored)
        holder, local_name = model.holder_of(name)
        is_new = local_name not in holder.mixins
        if not is_new:  # the constructor now adds what was once added by hand, and `restored` lets it be added again
            holder.mixin_stack.entries[local_name].restored = True
        add_as_recorded(holder, local_name, mixin, recipe)
        holder.mixin_stack.entries[local_name].restored = is_new and name not in self.mixins
        if from_recipe:
            attributes.restore(mixin, recipe.get("derived", {}), self.stored.place, keep_shapes=True)

    @property
    def deleted_after_loading(self) -> list[str]:
        """The mixins that the caller leaves out, but that must be there while loading because they rename weights."""
        unwanted = [name for name, mixin in self.mixins.items() if mixin is None]
        return [r["name"] for r in self.manifest.mixins if r["name"] in unwanted and _renames_weights(r)]


def _renames_weights(recipe: dict[str, Any]) -> bool:
    try:
        return bool(mixin_registry.get(recipe["class"], recipe["module"]).renames_weights)
    except CheckpointError:  # a class that is not imported can still be left out
        return False


def _constructor_accepts(cls: type, keyword: str) -> bool:
    """Return whether a constructor of the class has a parameter of this name, or may look it up in its `**kwargs`."""
    for base in cls.__mro__:
        constructor = vars(base).get("__init__")
        if inspect.isfunction(constructor):
            parameters = inspect.signature(constructor).parameters
            if keyword in parameters or keyword in names_in_function(constructor, attributes=False):
                return True
    return False


def without_weights(build: Callable[[], Any]) -> Any:
    """Call `build` to get a model's structure only, without using memory for weights or drawing random numbers."""
    with skipping_init(), forked_rng(torch.device("cpu")):
        try:
            with torch.device("meta"):
                return build()
        except RuntimeError:
            # The constructor reads tensor values, so build on a real device. Uninitialised weights take no memory.
            return build()


def check_size(builder: ModelBuilder) -> None:
    """Refuse sizes far beyond what the stored weights could fill, before building the model exhausts the memory."""
    shards = builder.stored.shards
    tensor_count = len(shards[0])
    value_count = sum(tensor.numel for tensor in shards[0].values()) * len(shards)
    limits = {"num_layers": 16 * tensor_count, "num_experts": max(16 * tensor_count, 1 << 12)}  # experts may be stacked
    limits["hidden_size"] = int(16 * value_count**0.5)
    limits |= dict.fromkeys(("vocab_size", "inner_hidden_size", "num_attention_heads"), max(value_count, 1 << 20))
    for prefix in ("", *getattr(builder.cls, "parts", {}).values()):
        for name, limit in limits.items():
            size = builder.values.get(prefix + name) or 0
            if size > limit:
                raise CheckpointError(
                    f"{prefix}{name} is {size}, but {builder.stored.place} holds only {tensor_count} tensors with "
                    f"{value_count:,} values. Check {builder.stored.config_file.name}."
                )
