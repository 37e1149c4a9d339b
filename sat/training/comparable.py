"""A constructor's argument or a module's attribute, as JSON that another start of the same script would give too."""

import argparse
import functools
import inspect
from collections.abc import Iterable
from types import CodeType
from typing import Any

import torch
import xxhash
from torch import nn

from sat.checkpoint.lazy_tensor import LazyTensor, raw
from sat.config import Config
from sat.model.recording.arguments import UnencodableError, encode

_MAX_DEPTH = 16


def comparable(value: Any, depth: int = 0) -> Any:
    """Data counts by its value, a function or a class by its qualified name, and any other object by its class."""
    if depth > _MAX_DEPTH:  # it may hold itself
        return "..."
    if isinstance(value, list | tuple):  # a YAML file has only lists
        return [comparable(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {str(comparable(key, depth + 1)): comparable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, functools.partial):
        return comparable([value.func, value.args, value.keywords], depth + 1)
    if type(value) is torch.Tensor and not value.is_meta and value.layout is torch.strided:
        return f"the tensor {tensor_hash(value.detach())}"
    if has_fields(value) or isinstance(value, torch.device | nn.Parameter):
        return f"a {type(value).__name__}"
    try:
        return encode(value)
    except UnencodableError:
        if inspect.isroutine(value) or inspect.isclass(value):
            return getattr(value, "__qualname__", "a function")
        return f"a {type(value).__name__}"


def has_fields(value: Any) -> bool:
    """Whether it may hold a whole script's flags, of which only some say what a model computes."""
    return isinstance(value, argparse.Namespace | Config)


def tensor_hash(values: torch.Tensor) -> str:
    """The same in every floating-point type that holds these values."""
    state, lazy = xxhash.xxh3_64(repr(tuple(values.shape)).encode()), LazyTensor.of(values)
    for box in lazy.blocks():
        block = lazy.fetch(box).cpu()
        state.update(raw(block.float() if block.is_floating_point() else block).numpy().data)
    return state.hexdigest()


def names_in_code(classes: Iterable[type]) -> set[str]:
    """Every attribute and text that the methods of a user's classes mention."""
    names = set()
    for cls in {base for given in classes for base in given.__mro__}:
        if cls.__module__.partition(".")[0] in ("sat", "torch", "builtins"):
            continue
        for member in vars(cls).values():
            function = member.fget if isinstance(member, property) else member
            if callable(function) and hasattr(inspect.unwrap(function), "__code__"):
                names |= _names_in(inspect.unwrap(function).__code__)
    return names


def _names_in(code: CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, str):
            names.add(constant)
        elif isinstance(constant, CodeType):  # a comprehension, or a function inside
            names |= _names_in(constant)
    return names
