"""A model class's settings as flags and as a Namespace, and their way to and from `model_config.json`."""

import argparse
import inspect
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from sat.config import Config, TransformerConfig, warn_of_misspellings
from sat.model.core import HookedModel
from sat.model.live_config import live_config
from sat.model.recording.calls import named_arguments
from sat.model.recording.codec import copied
from sat.model.transformer import FIELD_ALIASES

#: Attributes of `args` that say how this process runs a model, and not what the model is.
OF_THE_PROCESS = (
    *("mode", "device", "fp16", "bf16", "rank", "local_rank", "world_size", "force_inference", "force_train"),
    *("save", "load", "token", "tokenizer_type"),
)


def parser_for(cls: type[HookedModel]) -> argparse.ArgumentParser:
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


def make_config(cls: type[HookedModel], args: object, overrides: Mapping[str, Any], size: int) -> TransformerConfig:
    """The config of a new model. `size` is the model-parallel size if nothing names one."""
    fields = cls.config_class.field_names()
    if not isinstance(args, Config):
        own = declared_defaults(cls)
        warn_of_misspellings([key for key in getattr(args, "__dict__", ()) if key not in own], fields)
    values = {name: getattr(args, name) for name in fields if hasattr(args, name)} | dict(overrides)
    values |= {name: value for name, value in cls.architecture_defaults.items() if values.get(name) is None}
    return cls.config_class.from_dict({"model_parallel_size": size} | values)


def arguments_to_record(
    model: HookedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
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


def unrecorded_changes(model: HookedModel) -> list[str]:
    """What was done to the mixins of a model inside a mixin, which no recipe would do again."""
    changes, members = [], list(model.submodels().values())
    inner: Any
    for path, inner in model.named_modules():
        if isinstance(inner, HookedModel) and inner not in members:
            changes += [
                f"the mixin {name!r} was added to {path}"
                for name, entry in inner.mixin_stack.entries.items()
                if entry.is_late
            ]
            changes += [
                f"the mixin {name!r} of {path} was merged"
                for name, mixin in inner.mixins.items()
                if getattr(mixin, "is_merged", False)
            ]
    return changes


def late_mixins(model: HookedModel) -> list[str]:
    """The paths of the mixins that were added to a model which was already inside a mixin."""
    members, inner = list(model.submodels().values()), dict[str, Any](model.named_modules())
    nested = {
        path: module for path, module in inner.items() if isinstance(module, HookedModel) and module not in members
    }
    return [
        f"{path}.mixins.{name}"
        for path, module in nested.items()
        for name, entry in module.mixin_stack.entries.items()
        if entry.is_late and not module.mixins[name].is_merged
    ]


def saved_config(model: HookedModel) -> dict[str, Any]:
    """The config's fields, and each setting that the model or a part of it declares or was loaded with."""
    extras = _as_json(_extra_settings(model))
    return {"model_class": type(model).__name__} | live_config(model).to_dict() | extras | companions(model)


def digest(model: HookedModel) -> str:
    """A checksum of the settings that the model is built from, whatever the number of ranks."""
    values = saved_config(model) | {"model_parallel_size": 1}
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())


def unsaved_settings(model: HookedModel) -> list[str]:
    """The declared settings that are not JSON, and that loading would not get from their defaults."""
    extras, defaults = _extra_settings(model), declared_defaults(type(model))
    return [name for name in extras.keys() - _as_json(extras).keys() if extras[name] is not defaults.get(name)]


def undeclared_settings(model: HookedModel) -> dict[str, Any]:
    """The attributes of `args` that a user's constructors name although no class declares them.

    Loading falls back on them where the caller has no value. The rest of `args` stays out of the checkpoint, since it
    describes a run and may hold secrets.
    """
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    own = [cls for cls in classes if cls.__module__.partition(".")[0] not in ("sat", "torch", "builtins")]
    codes = [getattr(inspect.unwrap(cls.__init__), "__code__", None) for cls in own]  # type: ignore[misc]
    named = {name for code in codes if code for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
    named -= {*model.config.field_names(), *_extra_settings(model), *OF_THE_PROCESS}
    return _as_json({name: value for name, value in as_dict(model.provenance.args).items() if name in named})


def _extra_settings(model: HookedModel) -> dict[str, Any]:
    declarers = {type(module) for module in model.modules() if hasattr(module, "add_model_specific_args")}
    names = {name for cls in declarers for name in declared_defaults(cls)} | {
        *model.provenance.kept_settings,
        "tokenizer_type",
    }
    names -= {"model_class", *model.config.field_names()}
    extras = {
        name: getattr(model.provenance.args, name) for name in sorted(names) if hasattr(model.provenance.args, name)
    }
    if extras.get("tokenizer_type") == "fake":
        del extras["tokenizer_type"]
    return extras


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the values that JSON can hold, as a file would give them back."""
    kept = {}
    for name, value in values.items():
        with suppress(TypeError, ValueError):
            kept[name] = json.loads(json.dumps(value, default=os.fspath))
    return kept


def companions(model: HookedModel) -> dict[str, str]:
    """The `*_path` settings that still name something inside the folder that the model came from."""
    full = with_full_paths(model.provenance.kept_settings, model.provenance.source or Path())
    inside = inner_paths(model.provenance.kept_settings)
    return {
        key: path
        for key, path in inside.items()
        if getattr(model.provenance.args, key, None) == full[key] and os.path.exists(full[key])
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
