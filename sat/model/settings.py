"""A model class's settings as flags and as a Namespace, and their way to and from `model_config.json`."""

import argparse
import copy
import inspect
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sat.config import Config, TransformerConfig, warn_of_misspellings
from sat.errors import warn
from sat.model.recipes import named_arguments
from sat.model.transformer import FIELD_ALIASES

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
    return {key: _copied(value) for key, value in values.items()}


def make_config(cls: "type[BaseModel]", args: object, overrides: Mapping[str, Any], size: int) -> TransformerConfig:
    """The config of a new model. `size` is the model-parallel size if nothing names one."""
    fields = cls.config_class.field_names()
    if not isinstance(args, Config):
        own = declared_defaults(cls)
        warn_of_misspellings([key for key in getattr(args, "__dict__", ()) if key not in own], fields)
    values = {name: getattr(args, name) for name in fields if hasattr(args, name)} | dict(overrides)
    values |= {name: value for name, value in cls.architecture_defaults.items() if values.get(name) is None}
    return cls.config_class.from_dict({"model_parallel_size": size} | values)


def kwargs_to_record(model: "BaseModel", args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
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
    return {key: value for key, value in named_arguments(type(model), args, kwargs)[1].items() if key not in told}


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
    return {"model_class": type(model).__name__} | model.config.to_dict() | extras


def with_full_paths(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A setting whose name ends in `_path` is relative to the checkpoint's folder."""
    return {
        key: os.path.join(folder, value) if key.endswith("_path") and isinstance(value, str) and value else value
        for key, value in config.items()
    }


def _copied(value: Any) -> Any:
    if isinstance(value, argparse.Namespace):
        return argparse.Namespace(**as_dict(value))
    if type(value) is dict:
        return as_dict(value)
    return (
        [_copied(item) for item in value] if type(value) is list else copy.copy(value) if type(value) is set else value
    )
