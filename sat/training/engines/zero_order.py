"""Keeps the ranks of ZeRO-2 and ZeRO-3 in step when their batches use different parameters.

DeepSpeed reduces gradients in the order in which they arrive, and at stage 3 gathers weights in the order in which
modules are called. If that order differs by rank, it adds up different tensors: silently, where their sizes are equal.

So a parameter is tied to a scalar, the anchor, before it can be used, and the anchor is added to the loss. Every rank
then has a gradient for it, and has it at the same point of the backward pass. `SameOrder` refuses what is left.
"""

import zlib
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sat.errors import ShardingError
from sat.model.inputs import Keywords
from sat.model.transformer import BaseTransformer
from sat.mpu.groups import Group
from sat.training.engines.layer_places import LayerPatch, Place


class GradientAnchor:
    """Ties the `parameters` of each place to the loss of a `TaskModule`, just before that place runs.

    Create it after DeepSpeed has added its hooks, so that it acts within them.
    """

    def __init__(self, module: nn.Module, parameters: Mapping[Place, list[nn.Parameter]], device: torch.device) -> None:
        self._parameters, self._device = parameters, device
        #: The anchor of the training pass that is running, which is always 0.
        self._value: Tensor | None = None
        transformers = dict.fromkeys(place[0] for place in parameters if place is not None)
        self._patches: list[Any] = [_AnchoredLayers(transformer, self) for transformer in transformers]
        self._patches.append(module.register_forward_pre_hook(self._begin_pass))
        self._patches.append(module.register_forward_hook(self._end_pass, prepend=True))

    def remove(self) -> None:
        for patch in self._patches:
            patch.remove()

    @property
    def is_active(self) -> bool:
        return self._value is not None and torch.is_grad_enabled()

    def tie(self, place: Place) -> None:
        # One node for each, since autograd has no fixed order for the gradients that become ready together.
        for parameter in self._parameters.get(place, ()):
            self._value = _ZeroGradient.apply(self._value, parameter)

    def _begin_pass(self, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        if _is_training_pass(arguments):
            self._value = torch.zeros((), device=self._device)
            self.tie(None)

    def _end_pass(self, _: nn.Module, arguments: tuple[Any, ...], output: Any) -> Any:
        if not _is_training_pass(arguments):
            return output
        (loss, metrics), anchor, self._value = output, self._value, None
        return loss + anchor, metrics


def _is_training_pass(arguments: tuple[Any, ...]) -> bool:
    """Return whether a `TaskModule` is called with a factor for the loss, beside the batch."""
    return len(arguments) == 2


class _ZeroGradient(torch.autograd.Function):
    """Returns the anchor as it is, and gives the parameter a gradient of zeros."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, parameter: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = parameter.shape, parameter.dtype
        return anchor.view(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_zeros((), dtype=ctx.dtype).expand(ctx.shape)


class _AnchoredLayers(LayerPatch):
    """Ties each layer's parameters as late as it can, so that their gradients are reduced as soon as it has them."""

    def __init__(self, transformer: BaseTransformer, anchor: GradientAnchor) -> None:
        super().__init__(transformer)
        self._anchor = anchor

    def run_layers(
        self, layers: range, hidden: Tensor, mask: Tensor, shared: Keywords, carried: Keywords, keep_hidden: bool
    ) -> tuple[Tensor, Keywords, list[Keywords]]:
        transformer, run = self.transformer, type(self.transformer).run_layers
        if not self._anchor.is_active:
            return run(transformer, layers, hidden, mask, shared, carried, keep_hidden)
        outputs: list[Keywords] = []
        for block, is_recomputed in transformer.blocks(layers):
            for span in [block] if is_recomputed else [range(number, number + 1) for number in block]:
                for layer_id in span:
                    self._anchor.tie((transformer, layer_id))
                hidden, carried, more = run(transformer, span, hidden, mask, shared, carried, keep_hidden)
                outputs += more
        return hidden, carried, outputs


class SameOrder:
    """Notes names in the order in which they come up on this rank, to be compared with the other ranks' of `group`.

    `complaint` starts the error's message, and `advice` ends it.
    """

    def __init__(self, group: Group, complaint: str, advice: str) -> None:
        self._group, self._complaint, self._advice = group, complaint, advice
        self.names: list[str] = []

    def note(self, name: str, *_: object) -> None:
        """With `name` bound, this serves as a torch hook."""
        self.names.append(name)

    def check(self) -> None:
        """Raise unless all ranks have noted the same names, and forget them. Every rank must call this."""
        names, self.names = self.names, []
        digest = zlib.crc32(" ".join(names).encode())
        highest, minus_lowest = self._group.all_reduce(torch.tensor([digest, -digest]), dist.ReduceOp.MAX).tolist()
        if highest != -minus_lowest:
            one, other = _first_difference(self._group.gather_objects(names))
            raise ShardingError(f"{self._complaint}: one rank has {one} where another has {other}. {self._advice}")


def _first_difference(lists: Iterable[list[str]]) -> list[str]:
    """Return two of the names at the first index where the lists differ."""
    return next(sorted(set(names))[:2] for names in zip_longest(*lists, fillvalue="no more") if len(set(names)) > 1)
