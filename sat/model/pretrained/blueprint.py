"""Builds a checkpoint's model, from its settings and the caller's."""

import argparse
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from sat.checkpoint.manifest import Manifest
from sat.config import misspellings
from sat.errors import CheckpointError, ConfigError, SatError, did_you_mean, listing, warn
from sat.hooks.marks import promises
from sat.model.core import HookedModel
from sat.model.mixin import BaseMixin
from sat.model.pretrained import placement, settings, weights
from sat.model.pretrained.recipes import build_mixin, describe_unrecorded, recorded_arguments
from sat.model.pretrained.stored import Stored
from sat.model.recording import attributes
from sat.model.registry import mixin_registry
from sat.mpu.groups import current_group
from sat.mpu.random import forked_rng
from sat.mpu.sharded import skipping_init

ROTARY_SETTINGS = ("rotary_base", "rotary_scaling")


@dataclass
class Blueprint:
    """Everything needed to build a checkpoint's model, short of its weights."""

    cls: Any
    stored: Stored
    args: Any = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    overwrites: dict[str, Any] = field(default_factory=dict)
    #: Mixins to use in place of the recipes of these names; None leaves one out.
    mixins: "dict[str, BaseMixin | None]" = field(default_factory=dict)
    prefix: str = ""
    #: The reverse of `prefix`: what was saved is one part of the model, whose keys start with this.
    into: str = ""
    #: The stored head is for other classes, even if it has as many.
    renews_head: bool = False

    def __post_init__(self) -> None:
        # The manifest's recipes describe neither one part of what was saved, nor a model around it.
        self.manifest = Manifest() if self.is_partial or self.stored.manifest is None else self.stored.manifest
        self.values = self._merged_settings()
        if self.stored.hugging_face is not None:
            placing = (*self.stored.hugging_face.free, *ROTARY_SETTINGS, "num_layers")
            self.stored.layout = {key: value for key, value in self.asked.items() if key in placing}
        self._check_mixin_names()

    def _check_mixin_names(self) -> None:
        recorded = [recipe["name"] for recipe in self.manifest.mixins]
        for name in (name for name in self.mixins if name not in recorded):
            if self.is_partial:
                raise ConfigError("With prefix=, no mixin of the checkpoint is built. Drop mixins=.")
            fix = (
                "A merged LoRA is part of the weights. For a mixin of the architecture, load it and call del_mixin."
                if self.mixins[name] is None
                else "Use add_mixin for a new one."
            )
            raise CheckpointError(
                f"{self.stored.place} records no mixin {name!r}.{did_you_mean(str(name), recorded)} "
                f"It records: {listing(recorded) or 'none'}. {fix}"
            )

    @property
    def is_partial(self) -> bool:
        return bool(self.prefix or self.into)

    @property
    def stored_settings(self) -> dict[str, Any]:
        """Without those of the stored class that have no meaning for another one."""
        if not (self.is_partial and self.stored.class_is_known):
            return dict(self.stored.settings)
        foreign = set(self.stored.model_class().config_class.field_names()) - set(self.cls.config_class.field_names())
        foreign -= set(settings.declared_defaults(self.cls))
        return {key: value for key, value in self.stored.settings.items() if key not in foreign}

    @property
    def asked(self) -> dict[str, Any]:
        return self.kwargs | self.overwrites

    @property
    def has_new_head(self) -> bool:
        """Whether the caller wants another task head than the checkpoint has."""
        stored = vars(self.cls.config_class()) | self.stored.settings
        differs = any(self.asked.get(key, stored[key]) != stored[key] for key in self.cls.head_settings)
        return differs or self.renews_head

    @property
    def build_device(self) -> torch.device:
        return placement.as_device("auto") if self.values.get("use_gpu_initialization") else torch.get_default_device()

    def _merged_settings(self) -> dict[str, Any]:
        """Lowest first: defaults, the caller's args, the checkpoint, constructor keywords, `overwrite_args`."""
        fields = self.cls.config_class.field_names()
        values = vars(self.cls.config_class()) | settings.declared_defaults(self.cls)
        values = self.manifest.model.get("fallbacks", {}) | values
        values |= {"model_parallel_size": current_group().size} | settings.as_dict(self.args)
        saved = settings.with_full_paths(self.stored_settings, self.stored.folder.root)
        saved.pop("model_parallel_size", None)  # how the files are divided says nothing of how to run
        if self.has_new_head:
            saved |= {key: values[key] for key in ("label_names", "problem_type") if key in values}
        self._check_keys(saved, values)
        values |= settings.as_dict(saved) | {key: value for key, value in self.kwargs.items() if key in fields}
        table = self.cls.hugging_face.fields if self.cls.hugging_face else ()
        theirs = {key: ours for entry in table for key, ours in entry.renames.items()}
        slips = misspellings(self.overwrites, values) | {
            key: theirs[key] for key in self.overwrites if key in theirs and key not in values
        }
        for key, match in slips.items():
            raise ConfigError(f"overwrite_args sets {key!r}, which is not a setting. Did you mean {match!r}?")
        for key in self.kwargs:
            if key in theirs and key not in values and not _constructor_names(self.cls, key):
                raise ConfigError(f"The model has no setting {key!r}. Did you mean {theirs[key]!r}?")
        values |= settings.as_dict(self.overwrites)
        try:
            self.cls.config_class.from_dict({key: values[key] for key in fields})
        except ConfigError as error:
            source = " with the settings that you passed" if self.overwrites or self.kwargs or self.args else ""
            raise ConfigError(f"{self.stored.config_file}{source}: {error}") from None
        return values

    def _check_keys(self, saved: dict[str, Any], known: dict[str, Any]) -> None:
        """A slip in a hand-edited config must not turn into a default."""
        file, declared = self.stored.config_file, self.manifest.model.get("settings", ())
        unknown = [key for key in saved if key not in known and key not in declared]
        for key, match in misspellings(unknown, self.cls.config_class.field_names()).items():
            message = f"{file} sets {key!r}, which is not a setting. Did you mean {match!r}?"
            if match not in saved or self.stored.manifest is not None:
                raise ConfigError(message)
            warn(message)
        given = {*saved, *settings.as_dict(self.args), *self.kwargs, *self.overwrites}
        if "num_attention_heads" not in given:  # no tensor's shape would tell
            raise ConfigError(f"{file} does not set 'num_attention_heads'. Add it.")
        if "layernorm_order" not in given and self.stored.hugging_face is None:
            warn(f"{file} does not set 'layernorm_order'. Taking {known['layernorm_order']!r}; add it to be sure.")

    def _constructor_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        recipe, positional, kwargs = self.manifest.model, list[Any](), dict[str, Any]()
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
        fields, named = self.cls.config_class.field_names(), inspect.signature(self.cls.__init__).parameters
        told = {*self.stored.settings, *self.kwargs, *self.overwrites}
        own = {key: self.values[key] for key in fields if key in named and key in told}
        return positional, {key: value for key, value in kwargs.items() if key not in fields} | own

    def build(self, with_weights: bool = False) -> tuple[Any, argparse.Namespace]:
        args = argparse.Namespace(**settings.as_dict(self.values))
        positional, keywords = self._constructor_arguments()
        given = {*settings.as_dict(self.args), *self.asked}
        if lost := [name for name in self.manifest.model.get("not_json", ()) if name not in given]:
            raise CheckpointError(
                f"{self.stored.place} could not record the settings {listing(lost)}, which are not JSON. "
                "Pass them in args or overwrite_args."
            )
        model = self.cls(args, *positional, **keywords)
        config = vars(model.config)
        asked = {key: value for key, value in self.asked.items() if key in config}
        wanted = vars(type(model.config).from_dict(config | asked)) if asked else config
        if ignored := [f"{key}={config[key]!r}" for key in asked if wanted[key] not in (config[key], None)]:
            warn(f"{self.cls.__name__} sets {listing(ignored)} itself, so the value that you passed has no effect.")
        vars(args).update(config)
        model.provenance.kept_settings, model.provenance.source = self.stored_settings, self.stored.folder.root
        for name in self.manifest.removed_mixins:
            if name in model.named_mixins():
                model.del_mixin(name)
        for recipe in self.manifest.mixins:
            try:
                self._replay(model, recipe, with_weights)
            except (TypeError, ValueError, LookupError, AttributeError) as error:
                is_users = recipe["name"] in self.mixins or not recipe["module"].startswith("sat.")
                if is_users or isinstance(error, SatError):
                    raise
                raise CheckpointError(
                    f"{self.stored.place}: the manifest's arguments for {recipe['name']!r} are damaged ({error}). "
                    "Restore manifest.json."
                ) from error
        return model, args

    def _replay(self, model: HookedModel, recipe: dict[str, Any], with_weights: bool) -> None:
        name = recipe["name"]
        is_built = name not in self.mixins or (with_weights and name in self.leaving)
        mixin = build_mixin(recipe, self.stored.place) if is_built else self.mixins[name]
        if mixin is None:
            return
        sets_up = mixin.overrides("attach") or (recipe.get("reinit") and mixin.overrides("reinit"))
        if with_weights and sets_up and not promises(mixin, "ignores_weights"):
            weights.preload(model, model.transformer.parallel_group, self.stored)
        holder, own = model.holder_of(name)
        is_new = own not in holder.mixins
        if not is_new:  # this class's constructor adds what was once added by hand
            holder.mixin_stack.entries[own].restored = True
        replaces = [owner for owner in recipe.get("replaces", ()) if owner == "model" or owner in holder.mixins]
        holder.add_mixin(own, mixin, reinit=bool(recipe.get("reinit")), replaces=replaces)
        holder.mixin_stack.entries[own].restored = is_new and name not in self.mixins
        if is_built:
            attributes.restore(mixin, recipe.get("derived", {}), self.stored.place, keep_shapes=True)

    @property
    def leaving(self) -> list[str]:
        """The mixins to delete only after loading, since they have renamed weights."""
        unwanted = [name for name, mixin in self.mixins.items() if mixin is None]
        return [r["name"] for r in self.manifest.mixins if r["name"] in unwanted and _renames_weights(r)]


def _renames_weights(recipe: dict[str, Any]) -> bool:
    try:
        return bool(mixin_registry.get(recipe["class"], recipe["module"]).renames_weights)
    except CheckpointError:  # a class that is not imported can still be left out
        return False


def _constructor_names(cls: type, keyword: str) -> bool:
    """Whether a constructor of the class has a parameter of this name, or may look it up in its `**kwargs`."""
    constructors = [inspect.unwrap(vars(base)["__init__"]) for base in cls.__mro__ if "__init__" in vars(base)]
    codes = [each.__code__ for each in constructors if inspect.isfunction(each)]
    return any(keyword in (*code.co_varnames, *code.co_consts) for code in codes)


def without_weights(build: Callable[[], Any]) -> Any:
    """The model that `build` makes, as a structure only, at no cost in memory or random numbers."""
    with skipping_init(), forked_rng(torch.device("cpu")):
        try:
            with torch.device("meta"):
                return build()
        except RuntimeError:  # a constructor that reads values; unset weights take no memory either
            return build()


def check_size(blueprint: Blueprint) -> None:
    """Refuse an absurd config before anything of its size is built."""
    tensors, values = blueprint.stored.shards[0], blueprint.values
    weights_count = sum(tensor.numel for tensor in tensors.values()) * len(blueprint.stored.shards)
    sizes = {
        "num_layers": 16 * len(tensors),
        "num_experts": 16 * len(tensors),
        "hidden_size": int(16 * weights_count**0.5),
    }
    sizes |= dict.fromkeys(("vocab_size", "inner_hidden_size", "num_attention_heads"), max(weights_count, 1 << 20))
    prefixes = ["", *getattr(blueprint.cls, "parts", {}).values()]
    for key, limit in ((prefix + name, limit) for prefix in prefixes for name, limit in sizes.items()):
        if (values.get(key) or 0) > limit:
            raise CheckpointError(
                f"{key} is {values[key]}, but {blueprint.stored.place} holds only {len(tensors)} tensors with "
                f"{weights_count:,} values. Check {blueprint.stored.config_file.name}."
            )
