"""Stores a constructor call as JSON, called a recipe, and reads the arguments back.

Only a fixed set of types can be stored, so reading a recipe never runs code that a file chooses.
"""

import argparse
import base64
import inspect
import json
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from types import CodeType
from typing import Any

import torch
from torch import nn

from sat.checkpoint.lazy_tensor import as_bytes
from sat.config import Config
from sat.mpu.groups import current_group
from sat.ops.activations import ACTIVATIONS
from sat.ops.layernorm import NORMS, LayerNorm, RMSNorm, get_norm

_MAX_TENSOR_BYTES = 1 << 20
#: Limits a stored range, since a constructor may turn it into a list.
_MAX_RANGE = 1 << 24
_NORMS = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}
#: A class's "class" name and "module", with the "args" and "kwargs" of a call to it, as JSON.
Recipe = dict[str, Any]


class UnencodableError(TypeError):
    """Raised for a value that cannot be stored as JSON. The message names its type, as in "a function"."""


def copied(value: Any) -> Any:
    """Copy the lists, tuples, dicts, sets and Namespaces in `value`, at any depth. All other objects are shared."""
    if type(value) is argparse.Namespace:
        return argparse.Namespace(**copied(vars(value)))
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(copied, value))
    return value


def json_round_trip(value: Any) -> Any:
    """Return `value` as a plain JSON file would give it back: tuples become lists, and paths become strings."""
    return json.loads(json.dumps(value, default=os.fspath))


def encode(value: Any) -> Any:
    """Convert `value` to JSON data, or raise `UnencodableError`.

    A type that JSON lacks becomes an object with one key that starts with `$`, as in `{"$tuple": [1, 2]}`.
    """
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else {"$float": str(float(value))}
    if type(value) is list:
        return [encode(item) for item in value]
    if type(value) is dict:
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"$dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if type(value) in (tuple, torch.Size):
        return {"$tuple": encode(list(value))}
    if type(value) in (set, frozenset):
        return {"$set": sorted(encode(list(value)), key=repr)}
    if isinstance(value, range | slice):
        return {f"${type(value).__name__}": encode([value.start, value.stop, value.step])}
    if isinstance(value, torch.dtype | torch.device):
        return {f"${type(value).__name__}": str(value).removeprefix("torch.")}
    if isinstance(value, PurePath):
        return {"$path": str(value)}
    if isinstance(value, argparse.Namespace):
        return {"$namespace": encode(vars(value))}
    if isinstance(value, Config):
        return {"$config": [type(value).__name__, encode(vars(value))]}
    if isinstance(value, torch.Tensor):
        return _encode_tensor(value)
    for tag, table in (("$activation", ACTIVATIONS), ("$norm", _NORMS | NORMS)):
        for name, known in table.items():
            if known is value:
                return {tag: name}
    raise UnencodableError(f"a {type(value).__name__}")


def decode(content: Any) -> Any:
    """Rebuild the value that `encode` turned into `content`."""
    if isinstance(content, list):
        return [decode(item) for item in content]
    if not isinstance(content, dict):
        return content
    tag = next(iter(content), "")
    if not tag.startswith("$"):
        return {key: decode(item) for key, item in content.items()}
    if tag not in _DECODERS:
        raise ValueError(f"{tag} is no known kind of value")
    return _DECODERS[tag](decode(content[tag]))


def _encode_tensor(tensor: torch.Tensor) -> Any:
    if type(tensor) is not torch.Tensor or tensor.is_meta or tensor.layout is not torch.strided:
        raise UnencodableError(f"a {type(tensor).__name__}" if isinstance(tensor, nn.Parameter) else "a special tensor")
    if tensor.nbytes > _MAX_TENSOR_BYTES:
        raise UnencodableError(f"a tensor of more than {_MAX_TENSOR_BYTES >> 20} MiB")
    data = base64.b64encode(as_bytes(tensor.detach()).numpy().data).decode()
    return {"$tensor": [encode(tensor.dtype), list(tensor.shape), data]}


def _decode_tensor(dtype: torch.dtype, shape: list[int], data: str) -> torch.Tensor:
    content = bytearray(base64.b64decode(data))
    return (torch.frombuffer(content, dtype=dtype).clone() if content else torch.empty(0, dtype=dtype)).view(shape)


def _decode_range(parts: list[int]) -> range:
    decoded = range(*parts)
    if decoded[_MAX_RANGE:]:  # len() would overflow on a huge one
        raise ValueError(f"{decoded} has more than {_MAX_RANGE:,} numbers, which is the limit")
    return decoded


def _decode_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype


def _at_current_size(settings: dict[str, Any]) -> dict[str, Any]:
    """Replace a recorded `model_parallel_size` by the current one, since a checkpoint loads at any size."""
    return settings | {"model_parallel_size": current_group().size} if "model_parallel_size" in settings else settings


def _decode_config(name: str, settings: dict[str, Any]) -> Config:
    found = [cls for cls in _subclasses(Config) if cls.__name__ == name]
    if not found:
        raise ValueError(f"the config class {name} is not imported")
    return found[-1].from_dict(_at_current_size(settings))


def _subclasses(cls: type[Config]) -> Iterator[type[Config]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _decode_activation(name: str) -> Any:
    if name not in ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not registered; call sat.ops.register_activation first")
    return ACTIVATIONS[name]


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$float": float,
    "$dict": dict,
    "$tuple": tuple,
    "$set": set,
    "$range": _decode_range,
    "$slice": lambda parts: slice(*parts),
    "$dtype": _decode_dtype,
    # The machine that loads may lack the device, and the model moves its mixins in any case.
    "$device": lambda name: torch.device("cpu"),
    "$path": Path,
    "$namespace": lambda settings: argparse.Namespace(**_at_current_size(settings)),
    "$config": lambda parts: _decode_config(*parts),
    "$tensor": lambda parts: _decode_tensor(*parts),
    "$activation": _decode_activation,
    "$norm": lambda name: _NORMS.get(name) or get_norm(name),
}


def named_arguments(
    cls: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], defaults: bool = False
) -> tuple[list[Any], dict[str, Any]]:
    """Rewrite a call of `cls(*args, **kwargs)` with keywords wherever possible, and return (positional, keywords).

    Two equal calls then look alike, however they were spelt. With `defaults`, omitted arguments are filled in.
    """
    signature = inspect.signature(cls.__init__)
    bound = signature.bind(None, *args, **kwargs)
    if defaults:
        bound.apply_defaults()
    kinds = {name: signature.parameters[name].kind for name in list(bound.arguments)[1:]}
    if any(kind in (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL) for kind in kinds.values()):
        return list(bound.args[1:]), dict(bound.kwargs)
    named = {name: bound.arguments[name] for name, kind in kinds.items() if kind is not inspect.Parameter.VAR_KEYWORD}
    return [], named | dict(bound.kwargs)


def recipe_for(cls: type, args: list[Any], kwargs: Mapping[str, Any]) -> Recipe:
    """Return the recipe of the call `cls(*args, **kwargs)`.

    Arguments that cannot be stored as JSON are listed under the key "unrecorded", each with the reason.
    """
    recipe: Recipe = {"class": cls.__qualname__, "module": cls.__module__, "args": [], "kwargs": {}}
    for name, value in [*enumerate(args), *kwargs.items()]:
        try:
            content = encode(value)
        except (UnencodableError, RecursionError) as error:
            recipe.setdefault("unrecorded", {})[str(name)] = str(error)
            continue
        if isinstance(name, int):
            recipe["args"].append(content)
        else:
            recipe["kwargs"][name] = content
    return recipe


def same_construction(a: Any, b: Any) -> bool:
    """Return whether two mixins were built by equal calls. Arguments that cannot be recorded count as equal."""
    if type(a).__qualname__ != type(b).__qualname__:
        return False
    calls = [named_arguments(type(x), x.constructor_call[0], x.constructor_call[1], defaults=True) for x in (a, b)]
    recipes = [recipe_for(type(a), *call) for call in calls]
    return all(recipes[0][key] == recipes[1][key] for key in ("args", "kwargs"))


def names_in_function(function: Callable[..., Any], *, attributes: bool = True) -> set[str]:
    """Return the names that a function's code mentions, as string constants or as attributes and globals.

    This shows which settings it may read, through `args.name` or `kwargs["name"]`, without running it.
    `attributes=False` gives only the strings. A function that is not written in Python gives nothing.
    """
    code = getattr(inspect.unwrap(function), "__code__", None)
    pending: list[CodeType] = [] if code is None else [code]
    names: set[str] = set()
    while pending:
        code = pending.pop()
        if attributes:
            names.update(code.co_names)
        for constant in code.co_consts:
            if isinstance(constant, str):
                names.add(constant)
            elif isinstance(constant, CodeType):  # a comprehension or a nested function
                pending.append(constant)
    return names
