"""Constructor arguments as JSON. The set of types is closed, so decoding runs nothing that a file chooses."""

import argparse
import base64
import math
import numbers
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import nn

from sat.checkpoint.lazy_tensor import raw
from sat.config import Config
from sat.mpu.groups import current_group
from sat.ops.activations import ACTIVATIONS
from sat.ops.layernorm import NORMS, LayerNorm, RMSNorm, get_norm

_MAX_TENSOR_BYTES = 1 << 20
#: A constructor may make a list of a range.
_MAX_RANGE = 1 << 24
_NORMS = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}


class UnencodableError(TypeError):
    """The message names the value's type."""


def copied(value: Any) -> Any:
    """`value`, sharing no list, dict, set or Namespace with the original."""
    if type(value) is argparse.Namespace:
        return argparse.Namespace(**copied(vars(value)))
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return type(value)(map(copied, value)) if type(value) in (list, tuple, set) else value


def encode(value: Any) -> Any:
    """JSON for `value`. What JSON lacks becomes an object whose one key starts with `$`."""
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
    data = base64.b64encode(raw(tensor.detach()).numpy().data).decode()
    return {"$tensor": [encode(tensor.dtype), list(tensor.shape), data]}


def _tensor(dtype: torch.dtype, shape: list[int], data: str) -> torch.Tensor:
    content = bytearray(base64.b64decode(data))
    return (torch.frombuffer(content, dtype=dtype).clone() if content else torch.empty(0, dtype=dtype)).view(shape)


def _range(parts: list[int]) -> range:
    if (numbers := range(*parts))[_MAX_RANGE:]:
        raise ValueError(f"{numbers} has more than {_MAX_RANGE:,} numbers, which is the limit")
    return numbers


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype


def _at_current_size(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings recorded at one model-parallel size are used at whichever is being loaded."""
    return settings | {"model_parallel_size": current_group().size} if "model_parallel_size" in settings else settings


def _config(name: str, settings: dict[str, Any]) -> Config:
    found = [cls for cls in _subclasses(Config) if cls.__name__ == name]
    if not found:
        raise ValueError(f"the config class {name} is not imported")
    return found[-1].from_dict(_at_current_size(settings))


def _subclasses(cls: type[Config]) -> Iterator[type[Config]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _activation(name: str) -> Any:
    if name not in ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not registered; call sat.ops.register_activation first")
    return ACTIVATIONS[name]


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$float": float,
    "$dict": dict,
    "$tuple": tuple,
    "$set": set,
    "$range": _range,
    "$slice": lambda parts: slice(*parts),
    "$dtype": _dtype,
    # The machine that loads may lack the device, and the model moves its mixins in any case.
    "$device": lambda name: torch.device("cpu"),
    "$path": Path,
    "$namespace": lambda settings: argparse.Namespace(**_at_current_size(settings)),
    "$config": lambda parts: _config(*parts),
    "$tensor": lambda parts: _tensor(*parts),
    "$activation": _activation,
    "$norm": lambda name: _NORMS.get(name) or get_norm(name),
}
