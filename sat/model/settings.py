"""Turns a caller's `args` into a model's config, dtype and device, and a live model back into saved settings.

A model has two kinds of settings: the fields of its config class, and the extra flags that its classes declare in
`add_model_specific_args`. Both kinds go into a checkpoint's `model_config.json`.
"""

import argparse
import dataclasses
import inspect
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from sat.config import Config, TransformerConfig, warn_of_misspellings
from sat.errors import ConfigError
from sat.model.core import HookedModel
from sat.model.ownership import is_head_weight, plain_path
from sat.model.recording.arguments import copied, json_round_trip, named_arguments, names_in_function
from sat.model.transformer import FIELD_ALIASES
from sat.mpu.groups import current_accelerator
from sat.mpu.layers import VocabParallelEmbedding
from sat.mpu.sharded import shape_of

#: Attributes of `args` that describe how this process runs the model. A checkpoint never takes them for the model's.
PROCESS_SETTINGS = (
    *("mode", "device", "fp16", "bf16", "rank", "local_rank", "world_size", "force_inference", "force_train"),
    *("save", "load", "token", "tokenizer_type"),
)
_DTYPES = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
    "float64": torch.float64,
    "fp64": torch.float64,
}


def parser_for(cls: type[HookedModel]) -> argparse.ArgumentParser:
    """Return an argument parser with the transformer's flags and those that the model class adds."""
    parser = argparse.ArgumentParser(prog=cls.__name__, add_help=False, conflict_handler="resolve")
    TransformerConfig.add_flags(parser)
    usual, own = TransformerConfig(), cls.config_class.flag_defaults()
    for field in dataclasses.fields(cls.config_class):  # such as the order of an architecture's norms
        if field.name in TransformerConfig.flag_names() and field.default != getattr(usual, field.name):
            parser.set_defaults(**{field.name: own[field.name]})
    cls.add_model_specific_args(parser)
    return parser


def declared_defaults(cls: Any) -> dict[str, Any]:
    """Return the settings that `cls.add_model_specific_args` declares, with their default values."""
    parser = argparse.ArgumentParser(add_help=False, conflict_handler="resolve")
    cls.add_model_specific_args(parser)
    for action in parser._actions:
        action.required = False
    return vars(parser.parse_args([]))


def as_dict(args: object) -> dict[str, Any]:
    """Copy a Namespace, config or mapping into a dict that shares no list, dict or Namespace with it."""
    if args is None:
        return {}
    values = dict(args) if isinstance(args, Mapping) else vars(args)
    return dict(copied(values))


def config_fields(cls: Any, args: Mapping[str, Any], decided: Mapping[str, Any] | None = None) -> list[str]:
    """Return the config's fields, but for those that a model of class `cls` leaves to its user's code.

    `args` holds settings that may be either's. `decided` holds values that are certainly the config's.
    """
    declared = set(declared_defaults(cls))
    for base in cls.__mro__:
        if inspect.isfunction(vars(base).get("__init__")):
            declared.update(inspect.signature(base.__init__).parameters)
    values = dict(cls.architecture_defaults)
    values |= {name: value for name, value in args.items() if name not in declared and value is not None}
    unused = cls.config_class.unused_fields(values | dict(decided or {}), declared)
    return [name for name in cls.config_class.field_names() if name not in unused]


def for_config(cls: Any, args: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the settings `args` that go to the config of a model of class `cls`."""
    return {name: args[name] for name in config_fields(cls, args) if name in args}


def fields_in_use(model: HookedModel) -> list[str]:
    """Return the `config_fields` of a model that is built."""
    return config_fields(type(model), {}, vars(model.config))


def config_values(model: HookedModel) -> dict[str, Any]:
    """Return the model's value of each of its `fields_in_use`."""
    return {name: getattr(model.config, name) for name in fields_in_use(model)}


def make_config(cls: type[HookedModel], args: object, overrides: Mapping[str, Any], size: int) -> TransformerConfig:
    """Build the config of a new model of class `cls` from `args`, with `overrides` taking precedence.

    Fields that are None take the architecture's defaults. `size` is the model-parallel size to use if neither `args`
    nor `overrides` sets one.
    """
    fields = cls.config_class.field_names()
    if not isinstance(args, Config):
        own = declared_defaults(cls)
        warn_of_misspellings([key for key in getattr(args, "__dict__", ()) if key not in own], fields)
    given = {name: getattr(args, name) for name in fields if hasattr(args, name)}
    used = fields if isinstance(args, Config) else config_fields(cls, given, overrides)
    values = {name: value for name, value in given.items() if name in used} | dict(overrides)
    values |= {name: value for name, value in cls.architecture_defaults.items() if values.get(name) is None}
    return cls.config_class.from_dict({"model_parallel_size": size} | values)


def as_dtype(dtype: torch.dtype | str) -> torch.dtype:
    """Parse a floating-point dtype, given as a `torch.dtype` or as a name such as "bf16"."""
    found = _DTYPES.get(str(dtype).lower().removeprefix("torch."))
    if found is None:
        raise ConfigError(f"dtype is {dtype!r}. Use float32, bfloat16, float16 or float64.")
    return found


def as_device(device: torch.device | str | int) -> torch.device:
    """Parse a device, and check that this machine has it.

    "auto" is this process's accelerator. A number is the accelerator with that index, as a launcher's local rank is. On
    a machine with no accelerator, both mean the CPU.
    """
    present = current_accelerator()
    if isinstance(device, int):
        return present if present.type == "cpu" or device < 0 else torch.device(present.type, device)
    try:
        wanted = present if device == "auto" else torch.device(device)
    except RuntimeError:
        raise ConfigError(f"device is {device!r}. Use 'cpu', 'auto', or an accelerator such as 'cuda:0'.") from None
    if wanted.type not in ("cpu", "meta", present.type):
        if wanted.type == "mps" and torch.backends.mps.is_available():
            raise ConfigError(f"device is {device!r}, whose tensors ranks cannot exchange. Use 'cpu', or one process.")
        raise ConfigError(f"device is {device!r}, but torch finds no {wanted.type} device here. Use {present.type!r}.")
    return wanted


def dtype_from_args(args: object) -> torch.dtype | None:
    """Return the dtype that the flag `args.fp16` or `args.bf16` asks for, or None if neither is set."""
    fp16, bf16 = getattr(args, "fp16", False), getattr(args, "bf16", False)
    if fp16 and bf16:
        raise ConfigError("Both fp16 and bf16 are set. Choose one.")
    if fp16:
        return torch.float16
    return torch.bfloat16 if bf16 else None


def device_from_args(args: object) -> torch.device | None:
    """Return the device that `args.device` asks for, or None if it is not set."""
    device = getattr(args, "device", None)
    return None if device is None else as_device(device)


def arguments_to_record(
    model: HookedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Pick the arguments of a model's constructor call that a checkpoint must record, as (positional, keywords).

    Those that the config or the weights already determine are left out.
    """
    first_parameter = list(inspect.signature(type(model).__init__).parameters)[1:2]
    implied = {"args", "transformer", "params_dtype", "device", "init_method", *first_parameter}
    implied |= {*FIELD_ALIASES, *fields_in_use(model)}
    positional, named = named_arguments(type(model), args, kwargs)
    # None holds the position of a shared transformer, so that the loaded model builds its own.
    positional = [None if value is model.transformer else value for value in positional[1:]]
    return positional, {key: value for key, value in named.items() if key not in implied}


def live_config(model: HookedModel) -> TransformerConfig:
    """Return a config that describes the model as it is now, which may differ from the one that it was built with.

    It accounts for embedding tables that were resized, layers that were removed, and a head that was tied or untied.
    """
    config, transformer = model.current_config(), model.transformer
    if model.part_names:
        return config
    changes: dict[str, Any] = {}
    for name, attribute in (("vocab_size", "word_embeddings"), ("max_sequence_length", "position_embeddings")):
        table = getattr(transformer, attribute, None)
        if isinstance(table, nn.Embedding | VocabParallelEmbedding):
            is_sharded = isinstance(table, VocabParallelEmbedding) and table.group_of("weight").size > 1
            changes[name] = table.num_embeddings if is_sharded else shape_of(table.weight)[0]
    if len(transformer.layers) != config.num_layers and not isinstance(config.is_decoder, tuple):
        changes["num_layers"] = len(transformer.layers)
    weights = {plain_path(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    heads = [p for name, p in weights.items() if name.startswith("mixins.") and is_head_weight(name)]
    if heads and hasattr(config, "tie_word_embeddings"):
        changes["tie_word_embeddings"] = heads[0] is weights.get("transformer.word_embeddings.weight")
    if transformer.config.untied_head:  # another model that shares this transformer has merged a LoRA into the head
        changes["untied_head"] = True
    return type(config).from_args(config, **changes)


def saved_config(model: HookedModel) -> dict[str, Any]:
    """Return the content of the model's `model_config.json`: its class name, config fields and extra settings."""
    extras = _json_values(_extra_settings(model))
    return {"model_class": type(model).__name__} | live_config(model).to_dict() | extras | bundled_paths(model)


def digest(model: HookedModel) -> str:
    """Hash the settings that the model is built from. The hash is the same at every model-parallel size."""
    values = saved_config(model) | {"model_parallel_size": 1}
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())


def unsaved_settings(model: HookedModel) -> list[str]:
    """List the extra settings that a checkpoint would lose: they are not JSON, and differ from their defaults."""
    extras, defaults = _extra_settings(model), declared_defaults(type(model))
    not_json = extras.keys() - _json_values(extras).keys()
    return [name for name in not_json if extras[name] is not defaults.get(name)]


def undeclared_settings(model: HookedModel) -> dict[str, Any]:
    """Return the attributes of `args` that user-defined constructors mention, although no class declares them.

    Loading falls back on these where the caller passes no value. The rest of `args` stays out of the checkpoint,
    since it describes a run and may hold secrets.
    """
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    mentioned: set[str] = set()
    for cls in classes:
        if cls.__module__.partition(".")[0] not in ("sat", "torch", "builtins"):
            mentioned |= names_in_function(cls.__init__)  # type: ignore[misc]
    mentioned -= {*fields_in_use(model), *_extra_settings(model), *PROCESS_SETTINGS}
    return _json_values({name: value for name, value in as_dict(model.provenance.args).items() if name in mentioned})


def _extra_settings(model: HookedModel) -> dict[str, Any]:
    """Return the settings outside the config that a module of the model declares, or that it was loaded with."""
    args = model.provenance.args
    names = {*model.provenance.kept_settings, "tokenizer_type"} - set(model.config.field_names())
    for cls in {type(module) for module in model.modules() if hasattr(module, "add_model_specific_args")}:
        names.update(declared_defaults(cls))
    names -= {"model_class", *fields_in_use(model)}
    extras = {name: getattr(args, name) for name in sorted(names) if hasattr(args, name)}
    if extras.get("tokenizer_type") == "fake":  # SwissArmyTransformer's default, which means no tokenizer
        del extras["tokenizer_type"]
    return extras


def _json_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the values that JSON can hold, in the form in which a file would give them back."""
    kept = {}
    for name, value in values.items():
        with suppress(TypeError, ValueError):
            kept[name] = json_round_trip(value)
    return kept


def bundled_paths(model: HookedModel) -> dict[str, str]:
    """Return the `*_path` settings that still point into the folder that the model was loaded from.

    The paths are relative to that folder. Saving copies what they name into the new checkpoint.
    """
    loaded_with, args = model.provenance.kept_settings, model.provenance.args
    full = with_full_paths(loaded_with, model.provenance.source or Path())
    return {
        key: path
        for key, path in inner_paths(loaded_with).items()
        if getattr(args, key, None) == full[key] and os.path.exists(full[key])
    }


def inner_paths(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the `*_path` settings of a saved config that are relative, and stay inside the checkpoint's folder."""
    found = {}
    for key, value in config.items():
        if key.endswith("_path") and isinstance(value, str):
            path = Path(value)
            if path.parts and not path.anchor and ".." not in path.parts:
                found[key] = value
    return found


def with_full_paths(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return a copy of a saved config in which each relative `*_path` setting is resolved against `folder`."""
    return {
        key: os.path.join(folder, value) if key.endswith("_path") and isinstance(value, str) and value else value
        for key, value in config.items()
    }
