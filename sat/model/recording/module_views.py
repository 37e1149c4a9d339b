"""Describes a module apart from its weights: its plain attributes, the classes of its children, its forward hooks.

Two descriptions of one module tell what was changed by hand, which neither the config nor the weights would show.
"""

import argparse
import inspect
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import nn

from sat.checkpoint.lazy_tensor import raw
from sat.mpu.eval_mode import Dropout, ThreadModeModule
from sat.mpu.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding, VocabParallelHead
from sat.ops.layernorm import LayerNorm

#: From each attribute's name to a copy of its value.
View = dict[str, Any]
#: The entry of a view that counts the module's torch forward hooks.
HOOKS = "<forward hooks>"

_TORCH_ATTRIBUTES = frozenset(vars(ThreadModeModule()))
_BOOKKEEPING = ("mixin_stack", "provenance", "journals", "is_shared", "given_functions")
#: What sat keeps up to date by itself, or saves elsewhere, or what chooses how to compute and not what.
_MANAGED = frozenset(
    {
        *("config", "tokenizer", "image_processor", "transformer", "part_options", "property", "lm_head"),
        *("shard_specs", "parallel_group", "model_parallel_size", "parallel_output", "product", "runner", "lookup"),
        *("checkpoint_activations", "checkpoint_num_layers", "checkpoint_skip_layers", "is_merged"),
        *("constructor_call", "holds_merged_adapter", "lengths_are_stale", *_BOOKKEEPING),
    }
)
#: Classes that compute the same from the same weights, whose shapes tell all that there is to know of them.
_LINEAR = (nn.Linear, ColumnParallelLinear, RowParallelLinear, VocabParallelHead)
_EMBEDDING = (nn.Embedding, VocabParallelEmbedding)
_EQUIVALENT = {
    "linear layer": _LINEAR,
    "embedding": _EMBEDDING,
    "LayerNorm": (nn.LayerNorm, LayerNorm),
    "dropout": (nn.Dropout, Dropout, nn.Identity),
}
_SCALARS = (numbers.Real, str, type(None))
_MAX_COPIED_BYTES, _SKETCHED_VALUES = 1 << 20, 31


@dataclass(frozen=True)
class Child:
    """A module in a view of its parent."""

    kind: str


@dataclass(frozen=True)
class LargeTensor:
    """Stands for a tensor that is too large to copy."""

    checksum: int
    sketch: dict[str, Any]


def sketch_of(tensor: torch.Tensor) -> dict[str, Any]:
    """The shape and a few values, as JSON. Unlike a checksum, it can be compared across machines that round apart."""
    flat = tensor.detach().flatten()
    values = flat[:: len(flat) // _SKETCHED_VALUES + 1].real.float().nan_to_num()
    return {"shape": list(tensor.shape), "values": values.tolist()}


def is_lora_layer(module: nn.Module) -> bool:
    return hasattr(module, "merged_weight")


def kind_of(module: nn.Module) -> str:
    """The module's class, or one name for classes that compute the same."""
    if is_lora_layer(module):  # merging turns it back into what it wraps
        return kind_of(module.get_submodule("original"))
    for kind, classes in _EQUIVALENT.items():
        if type(module) in classes:
            return kind
    return type(module).__name__


def view_of(module: nn.Module) -> View:
    view: View = {HOOKS: len(module._forward_hooks) + len(module._forward_pre_hooks)}
    is_mixin, transient = hasattr(module, "constructor_call"), getattr(module, "transient", ())
    for name, value in vars(module).items():
        if name in _TORCH_ATTRIBUTES or name in transient or (name in _MANAGED and not _is_own(module, name, is_mixin)):
            continue
        if type(module) in (*_LINEAR, *_EMBEDDING) and name != "forward":
            continue
        if isinstance(value, argparse.Namespace):  # a script's `args`, which the script owns and which may hold secrets
            continue
        if name == "forward" and _wraps_own_forward(module, value):
            continue
        if not name.startswith("_") or (is_mixin and isinstance(value, _SCALARS)):
            view[name] = _snapshot(value)
    for name, child in module._modules.items():
        if name != "lm_head" or is_mixin:  # a LoRA gives the transformer one, and the config tells of it
            view[name] = None if child is None else Child(kind_of(child))
    return view


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The names whose values differ, or that only one view has."""
    unchanged = {name for name in before if name in now and same(before[name], now[name])}
    return [name for name in {**before, **now} if name not in unchanged]


def same(a: Any, b: Any) -> bool:
    """Plain data is compared by value, and any other object by identity."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, torch.Tensor):
        is_comparable = (a.shape, a.dtype) == (b.shape, b.dtype) and not (a.is_meta or b.is_meta)
        return is_comparable and torch.allclose(a.cpu(), b.cpu(), rtol=0, atol=0, equal_nan=True)
    if isinstance(a, dict):
        return not differences(a, b)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, (*_SCALARS, set, Child, LargeTensor)) or inspect.ismethod(a):
        return bool(a == b) or (a != a and b != b)  # NaN differs from itself
    return False


def _snapshot(value: Any) -> Any:
    """A copy that later changes in place do not reach."""
    if type(value) is torch.Tensor and not value.is_meta and value.layout is torch.strided:
        if value.nbytes <= _MAX_COPIED_BYTES:
            return value.detach().to("cpu", copy=True)
        return LargeTensor(xxhash.xxh3_64_intdigest(raw(value.detach()).numpy().data), sketch_of(value))
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_snapshot, value))
    return value


def _is_own(module: nn.Module, name: str, is_mixin: bool) -> bool:
    """Whether a mixin uses a name that sat manages only on other modules, such as `config`, for a value of its own."""
    return is_mixin and name in ("config", "tokenizer", "runner", "lookup", "product", *_BOOKKEEPING)


def _wraps_own_forward(module: nn.Module, forward: Any) -> bool:
    """Whether this is what torch.compile or a mixed-precision wrapper makes of the module's `forward`."""
    inner = inspect.unwrap(getattr(forward, "__func__", forward))
    return getattr(inner, "__func__", inner) is inspect.unwrap(type(module).forward)
