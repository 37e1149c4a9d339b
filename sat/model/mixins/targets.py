"""Finds the layers that a mixin's `targets` argument names, looking through wrappers such as LoRA."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from sat.errors import MixinError, did_you_mean, listing
from sat.model.ownership import is_quantized, plain_path
from sat.mpu.layers import ParallelLinear, VocabParallelHead
from sat.mpu.sharded import ShardedList

_LINEAR = (ParallelLinear, VocabParallelHead, nn.Linear)
_IN_LAYER = re.compile(r"(?:(?!mixins\.)\w+\.)?transformer\.layers\.(\d+)\.")


def innermost(module: nn.Module) -> Any:
    """Return the layer inside any number of wrappers, each of which keeps what it wraps as `original`."""
    while isinstance(inner := getattr(module, "original", None), nn.Module):
        module = inner
    return module


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the model's linear layers by path. For a wrapped layer, this gives the outermost wrapper."""
    layers: dict[int, tuple[str, nn.Module]] = {}
    for path, module in model.named_modules():
        if isinstance(innermost(module), _LINEAR):
            layers.setdefault(id(innermost(module)), (path, module))
    return dict(layers.values())


def other_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the model's leaf modules that have weights but are not linear, such as embeddings and norms, by path."""
    return {
        path: module
        for path, module in model.named_modules()
        if not isinstance(innermost(module), (*_LINEAR, ShardedList))
        and (is_quantized(module) or (list(module.parameters()) and not list(module.children())))
    }


def layer_number(path: str) -> int | None:
    """Return the index of the transformer layer that a module's path lies in, or None if it lies outside the layers."""
    match = _IN_LAYER.match(path)
    return int(match[1]) if match else None


def is_named(path: str, target: str) -> bool:
    """Return whether the glob `target` matches the end of `path`, or the end of a module above it, such as `mlp`.

    A target that starts with `^` must match from the model's root.
    """
    pattern = f"^.{target[1:]}.*" if target.startswith("^") else f"*.{target}.*"
    return fnmatchcase(f"^.{plain_path(path)}.", pattern)


def find(target: str, paths: Collection[str]) -> list[str]:
    """Return the `paths` that `target` names, or raise an error that lists the names which exist."""
    found = [path for path in paths if is_named(path, target)]
    if not found:
        names = sorted({path.rpartition(".")[2] for path in paths})
        raise MixinError(
            f"The target {target!r} matches no linear layer.{did_you_mean(target, names)} They are called: "
            f"{listing(names)}."
        )
    return found


def checked_layers(layers: Iterable[int], count: int, argument: str) -> frozenset[int]:
    """Validate layer indices for a model of `count` layers, and resolve the negative ones. Errors name `argument`."""
    numbers = [int(layer) for layer in layers]
    if wrong := [number for number in numbers if not -count <= number < count]:
        raise MixinError(f"{argument} has {listing(wrong)}, but the model's layers are 0 to {count - 1}.")
    return frozenset(number % count for number in numbers)
