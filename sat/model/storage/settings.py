"""A model class's settings as flags and as a Namespace, and their way to and from `model_config.json`."""

import argparse
import inspect
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from sat.config import Config, TransformerConfig, warn_of_misspellings
from sat.errors import warn
from sat.model.assembly import parts
from sat.model.assembly.ownership import is_head_weight, plain_path
from sat.model.keywords import FIELD_ALIASES
from sat.model.storage.codec import copied
from sat.model.storage.recipes import named_arguments
from sat.mpu.layers import VocabParallelEmbedding
from sat.mpu.sharded import shape_of

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel


def parser_for(cls: "type[BaseModel]") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=cls.__name__, add_help=False, conflict_handler="resolve")
    cls.add_model_specific_args(TransformerConfig.add_flags(parser))
    return parser


def declared_defaults(cls: Any) -> dict[str, Any]:
    """The settings that `cls.add_model_specific_args` declares, with their defaults."""
    parser = argparse.ArgumentParser(add_help=False, conflict_handler="resolve")
    cls.add_model_specific_args(parser)
    for action in parser._actions:
        action.required = False
    return vars(parser.parse_args([]))


def as_dict(args: object) -> dict[str, Any]:
    """A copy of `args` that shares no list, dict or Namespace with it."""
    values = {} if args is None else dict(args) if isinstance(args, Mapping) else vars(args)
    return dict(copied(values))


def make_config(cls: "type[BaseModel]", args: object, overrides: Mapping[str, Any], size: int) -> TransformerConfig:
    """The config of a new model. `size` is the model-parallel size if nothing names one."""
    fields = cls.config_class.field_names()
    if not isinstance(args, Config):
        own = declared_defaults(cls)
        warn_of_misspellings([key for key in getattr(args, "__dict__", ()) if key not in own], fields)
    values = {name: getattr(args, name) for name in fields if hasattr(args, name)} | dict(overrides)
    values |= {name: value for name, value in cls.architecture_defaults.items() if values.get(name) is None}
    return cls.config_class.from_dict({"model_parallel_size": size} | values)


def arguments_to_record(
    model: "BaseModel", args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of a model's constructor that its config and weights do not already tell."""
    first = list(inspect.signature(type(model).__init__).parameters)[1:2]
    told = {
        *first,
        "args",
        "transformer",
        "params_dtype",
        "device",
        "init_method",
        *FIELD_ALIASES,
        *model.config.field_names(),
    }
    positional, named = named_arguments(type(model), args, kwargs)
    # A shared transformer's place is kept, and the loaded model builds its own.
    positional = [None if value is model.transformer else value for value in positional[1:]]
    return positional, {key: value for key, value in named.items() if key not in told}


def current_config(model: "BaseModel") -> TransformerConfig:
    """The config, brought up to date with tables that were resized, layers that were cut and a head that was tied."""
    config, transformer, changes = model._current_config(), model.transformer, dict[str, Any]()
    if model._parts:
        return config
    for name, attribute in (("vocab_size", "word_embeddings"), ("max_sequence_length", "position_embeddings")):
        table = getattr(transformer, attribute, None)
        if isinstance(table, nn.Embedding | VocabParallelEmbedding):
            is_split = isinstance(table, VocabParallelEmbedding) and table.group_of("weight").size > 1
            changes[name] = table.num_embeddings if is_split else shape_of(table.weight)[0]
    if len(transformer.layers) != config.num_layers and not isinstance(config.is_decoder, tuple):
        changes["num_layers"] = len(transformer.layers)
    weights = {plain_path(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    heads = [p for name, p in weights.items() if name.startswith("mixins.") and is_head_weight(name)]
    if heads and hasattr(config, "tie_word_embeddings"):
        changes["tie_word_embeddings"] = heads[0] is weights.get("transformer.word_embeddings.weight")
    if transformer.config.untied_head:  # a merge through another model on this transformer
        changes["untied_head"] = True
    return type(config).from_args(config, **changes)


def unrecorded_changes(model: "BaseModel") -> list[str]:
    """What was done to the mixins of a model inside a mixin, which no recipe would do again."""
    changes, members = [], list(parts.members(model).values())
    inner: Any
    for path, inner in model.named_modules():
        if hasattr(inner, "_entries") and inner not in members:
            changes += [
                f"the mixin {name!r} was added to {path}" for name, entry in inner._entries.items() if entry.is_late
            ]
            changes += [
                f"the mixin {name!r} of {path} was merged"
                for name, mixin in inner.mixins.items()
                if getattr(mixin, "_spent", False)
            ]
    return changes


def saved_config(model: "BaseModel") -> dict[str, Any]:
    """The config's fields, and each setting that the model or a part of it declares or was loaded with."""
    declarers = {type(module) for module in model.modules() if hasattr(module, "add_model_specific_args")}
    names = (
        {name for cls in declarers for name in declared_defaults(cls)} | set(model._kept_settings) | {"tokenizer_type"}
    )
    extras = {}
    for name in sorted(names - {"model_class", *model.config.field_names()}):
        if hasattr(model._args, name) and (name, getattr(model._args, name)) != ("tokenizer_type", "fake"):
            try:
                extras[name] = json.loads(json.dumps(getattr(model._args, name), default=os.fspath))
            except (TypeError, ValueError):
                warn(f"The setting {name!r} is not JSON and is not saved. Pass it in args when you load the model.")
    return {"model_class": type(model).__name__} | current_config(model).to_dict() | extras | companions(model)


def companions(model: "BaseModel") -> dict[str, str]:
    """The `*_path` settings that still name something inside the folder that the model came from."""
    full = with_full_paths(model._kept_settings, model._source or Path())
    inside = inner_paths(model._kept_settings)
    return {
        key: path
        for key, path in inside.items()
        if getattr(model._args, key, None) == full[key] and os.path.exists(full[key])
    }


def inner_paths(config: Mapping[str, Any]) -> dict[str, str]:
    paths = {key: value for key, value in config.items() if key.endswith("_path") and isinstance(value, str)}
    return {
        key: path
        for key, path in paths.items()
        if Path(path).parts and not Path(path).anchor and ".." not in Path(path).parts
    }


def with_full_paths(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A setting whose name ends in `_path` is relative to the checkpoint's folder."""
    return {
        key: os.path.join(folder, value) if key.endswith("_path") and isinstance(value, str) and value else value
        for key, value in config.items()
    }
