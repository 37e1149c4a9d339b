"""Takes a snapshot of a module apart from its weights: its plain attributes, its children's classes, its hook count.

Comparing two snapshots of one module shows what was changed by hand, such as a norm's `eps`, which neither the config
nor the weights would show.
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

from sat.checkpoint.lazy_tensor import as_bytes
from sat.mpu.eval_mode import Dropout, ThreadModeModule
from sat.mpu.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding, VocabParallelHead
from sat.ops.layernorm import LayerNorm
from sat.torch_private import forward_hooks

#: Maps each attribute's name to a copy of its value.
ModuleSnapshot = dict[str, Any]
#: The entry of a snapshot that counts the module's torch forward hooks.
HOOKS = "<forward hooks>"

_TORCH_ATTRIBUTES = frozenset(vars(ThreadModeModule()))
_BOOKKEEPING = ("mixin_stack", "provenance", "journals", "is_shared", "given_functions")
#: Attributes that sat keeps up to date itself, or saves elsewhere, or that change speed and memory but no result.
_IGNORED = frozenset(
    {
        *("config", "tokenizer", "image_processor", "transformer", "part_options", "property", "lm_head"),
        *("shard_specs", "parallel_group", "model_parallel_size", "parallel_output", "product", "runner", "lookup"),
        *("checkpoint_activations", "checkpoint_num_layers", "checkpoint_skip_layers", "is_merged"),
        *("constructor_call", "holds_merged_adapter", "magnitudes_are_stale", *_BOOKKEEPING),
    }
)
#: Interchangeable classes. The shapes of their weights describe them fully, so their attributes are not compared.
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
    """Stands for a child module in its parent's snapshot. `kind` is its class, as `kind_of` names it."""

    kind: str


@dataclass(frozen=True)
class LargeTensor:
    """Stands in a snapshot for a tensor that is too large to copy."""

    checksum: int
    sketch: dict[str, Any]


def sketch_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Return a tensor's shape and a few evenly spaced values, as JSON.

    Unlike a checksum, a sketch can be compared with a tolerance, across machines that round differently.
    """
    flat = tensor.detach().flatten()
    values = flat[:: len(flat) // _SKETCHED_VALUES + 1].real.float().nan_to_num()
    return {"shape": list(tensor.shape), "values": values.tolist()}


def is_lora_layer(module: nn.Module) -> bool:
    """Return whether `module` is a LoRA wrapper. That class cannot be imported here, so look for its method."""
    return hasattr(module, "merged_weight")


def kind_of(module: nn.Module) -> str:
    """Return the name of the module's class. Equivalent classes, such as all linear layers, share one name."""
    if is_lora_layer(module):  # a LoRA wrapper counts as the layer inside it, which merging restores
        return kind_of(module.get_submodule("original"))
    if type(module) is VocabParallelEmbedding and module.scale != 1:  # no `nn.Embedding` can stand in for it
        return "scaled embedding"
    for kind, classes in _EQUIVALENT.items():
        if type(module) in classes:
            return kind
    return type(module).__name__


def snapshot_of(module: nn.Module) -> ModuleSnapshot:
    """Copy the attributes of `module` itself that can affect what it computes, leaving out parameters and buffers.

    Private attributes are left out too, except for a mixin's numbers and strings.
    """
    snapshot: ModuleSnapshot = {HOOKS: sum(map(len, forward_hooks(module)))}
    is_mixin, transient = hasattr(module, "constructor_call"), getattr(module, "transient", ())
    for name, value in vars(module).items():
        if name in _TORCH_ATTRIBUTES or name in transient or (name in _IGNORED and not _is_own(module, name, is_mixin)):
            continue
        if type(module) in (*_LINEAR, *_EMBEDDING) and name not in ("forward", "scale"):
            continue
        if isinstance(value, argparse.Namespace):  # a script's `args`, which the script owns and which may hold secrets
            continue
        if name == "forward" and _wraps_own_forward(module, value):
            continue
        if not name.startswith("_") or (is_mixin and isinstance(value, _SCALARS)):
            snapshot[name] = _copy_value(value)
    for name, child in module._modules.items():
        # Skip the transformer's `lm_head`: a LoRA may add it, and the config records that.
        if name != "lm_head" or is_mixin:
            snapshot[name] = None if child is None else Child(kind_of(child))
    return snapshot


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """List the keys whose values differ between two mappings, or that only one of them has."""
    unchanged = {name for name in before if name in now and same(before[name], now[name])}
    return [name for name in {**before, **now} if name not in unchanged]


def same(a: Any, b: Any) -> bool:
    """Return whether two values are equal, comparing plain data and tensors by value and other objects by identity."""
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


def _copy_value(value: Any) -> Any:
    """Copy an attribute's value, so that later edits in place do not reach the copy."""
    if type(value) is torch.Tensor and not value.is_meta and value.layout is torch.strided:
        if value.nbytes <= _MAX_COPIED_BYTES:
            return value.detach().to("cpu", copy=True)
        return LargeTensor(xxhash.xxh3_64_intdigest(as_bytes(value.detach()).numpy().data), sketch_of(value))
    if type(value) is dict:
        return {key: _copy_value(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_copy_value, value))
    return value


def _is_own(module: nn.Module, name: str, is_mixin: bool) -> bool:
    """Return whether a mixin keeps a value of its own under a name, such as `config`, that is ignored elsewhere."""
    return is_mixin and name in ("config", "tokenizer", "runner", "lookup", "product", *_BOOKKEEPING)


def _wraps_own_forward(module: nn.Module, forward: Any) -> bool:
    """Return whether `forward` is just the module's own method, wrapped by torch.compile or for mixed precision."""
    inner = inspect.unwrap(getattr(forward, "__func__", forward))
    return getattr(inner, "__func__", inner) is inspect.unwrap(type(module).forward)
