"""Says which layer a weight serves, also where an architecture keeps it in a mixin, as SAT's LLaMA does its gates."""

from collections.abc import Callable, Iterator

from torch import nn

from sat.hooks.marks import promises
from sat.model.base_model import BaseModel
from sat.model.mixins.targets import layer_number
from sat.mpu.layers import ParallelLinear


def projections_in_mixins(model: BaseModel) -> Iterator[nn.ModuleList]:
    """Yield the lists in which the architecture's mixins of one transformer keep a linear layer for each layer."""
    depth = len(model.transformer.layers)
    for mixin in model.mixins.values():
        for child in mixin.children():
            if not (promises(mixin, "is_backbone") and isinstance(child, nn.ModuleList)):
                continue
            unwrapped = [getattr(part, "original", part) for part in child]
            if len(child) == depth and all(isinstance(part, ParallelLinear) for part in unwrapped):
                yield child


def layer_finder(model: BaseModel) -> Callable[[str], int | None]:
    """Return a function from a tensor's name to the index of its layer, or to None if it lies outside the layers."""
    lists = {found for leaf in model.leaf_models() for found in projections_in_mixins(leaf)}
    prefixes = [f"{path}." for path, module in model.named_modules() if module in lists]

    def layer_of(name: str) -> int | None:
        for prefix in prefixes:
            if name.startswith(prefix) and name != prefix:
                return int(name.removeprefix(prefix).partition(".")[0])
        return layer_number(name)

    return layer_of
