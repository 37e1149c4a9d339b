"""How Hugging Face lays out the values of one of our tensors. Each way runs in both directions, and lazily."""

import copy
import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Self

import torch

from sat.checkpoint.source import Box, LazyTensor, Part, assemble

Tensors = list[LazyTensor]


class Layout:
    """`names` are their tensors. `to_ours` raises ValueError for tensors that do not fit."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def to_ours(self, theirs: Tensors) -> Tensors:
        return theirs

    def to_theirs(self, ours: Tensors) -> Tensors:
        return ours

    def is_complete(self, stored: int) -> bool:
        return stored == len(self.names)

    def renamed(self, rename: Callable[[str], str]) -> Self:
        twin = copy.copy(self)
        twin.names = tuple(map(rename, self.names))
        return twin


class Rename(Layout):
    """The same tensor."""


class Transpose(Layout):
    """A weight stored as [in, out]. A bias under the same rule stays as it is."""

    def to_ours(self, theirs: Tensors) -> Tensors:
        return [theirs[0].transposed()]

    def to_theirs(self, ours: Tensors) -> Tensors:
        return [ours[0].transposed()]


class Either(Layout):
    """One tensor that goes by several names. The first that a file has is read, and all are written."""

    def is_complete(self, stored: int) -> bool:
        return stored > 0

    def to_ours(self, theirs: Tensors) -> Tensors:
        return theirs[:1]

    def to_theirs(self, ours: Tensors) -> Tensors:
        return ours * len(self.names)


class Concat(Layout):
    """Several of theirs, such as Q, K and V, are the rows of one of ours. `ratios` are their sizes, if unequal."""

    def __init__(self, *names: str, ratios: Sequence[int] | None = None) -> None:
        super().__init__(*names)
        self.ratios = ratios or [1] * len(names)

    def to_ours(self, theirs: Tensors) -> Tensors:
        whole = _joined(theirs)
        if [part.shape for part in _cut(whole, self.ratios)] != [part.shape for part in theirs]:
            raise ValueError(f"by the config, their rows should be in the ratio {':'.join(map(str, self.ratios))}")
        return [whole]

    def to_theirs(self, ours: Tensors) -> Tensors:
        return _cut(ours[0], self.ratios)


class Split(Layout):
    """Two of ours, such as a gate and its input, are the halves of one of theirs."""

    def to_ours(self, theirs: Tensors) -> Tensors:
        return _cut(theirs[0], [1, 1])

    def to_theirs(self, ours: Tensors) -> Tensors:
        return [_joined(ours)]


class ByHead(Layout):
    """A fused projection whose rows run head by head, each with its Q, K and V. Ours has all of Q first."""

    def __init__(self, name: str, *, heads: int) -> None:
        super().__init__(name)
        self.heads = heads

    def to_ours(self, theirs: Tensors) -> Tensors:
        return [_regrouped(theirs[0], self.heads, 3)]

    def to_theirs(self, ours: Tensors) -> Tensors:
        return [_regrouped(ours[0], 3, self.heads)]


class Rows(Layout):
    """The rows of one of our tables, which they store with `dims` dimensions: [1, rows, width], or one row alone."""

    def __init__(self, *names: str, dims: int = 3) -> None:
        super().__init__(*names)
        self.dims = dims

    def to_ours(self, theirs: Tensors) -> Tensors:
        if any(len(part.shape) != self.dims or math.prod(part.shape[:-2]) != 1 for part in theirs):
            raise ValueError(f"the shape should be {'[width]' if self.dims == 1 else '[1, rows, width]'}")
        return [_joined([_with_dims(part, 2) for part in theirs])]

    def to_theirs(self, ours: Tensors) -> Tensors:
        return [_with_dims(part, self.dims) for part in _cut(ours[0], [1] * len(self.names))]


def unstacked(tensor: LazyTensor, parts: int) -> list[Tensors]:
    """[count, rows, width] as `count` lists, each with its rows in `parts` equal runs."""
    if len(tensor.shape) != 3:
        raise ValueError("the shape should be [experts, rows, width]")
    slabs = _cut(tensor, [1] * max(1, tensor.shape[0]))
    return [_cut(_with_dims(slab, 2), [1] * parts) for slab in slabs]


def _joined(tensors: Tensors) -> LazyTensor:
    if any(
        not part.shape or (part.shape[1:], part.dtype) != (tensors[0].shape[1:], tensors[0].dtype) for part in tensors
    ):
        raise ValueError("they should have one width and one type")
    ends = list(accumulate(part.shape[0] for part in tensors))
    parts = [Part(part, 0, part.shape[0], end - part.shape[0]) for part, end in zip(tensors, ends, strict=True)]
    return assemble((ends[-1], *tensors[0].shape[1:]), 0, parts)


def _cut(tensor: LazyTensor, ratios: Sequence[int]) -> Tensors:
    unit = _unit(tensor, sum(ratios))
    return [
        assemble((unit * ratio, *tensor.shape[1:]), 0, [Part(tensor, unit * (end - ratio), unit * ratio, 0)])
        for ratio, end in zip(ratios, accumulate(ratios), strict=True)
    ]


def _regrouped(tensor: LazyTensor, outer: int, inner: int) -> LazyTensor:
    """Blocks of rows in the order [outer, inner], as [inner, outer]."""
    unit = _unit(tensor, outer * inner)
    parts = [
        Part(tensor, (a * inner + b) * unit, unit, (b * outer + a) * unit) for a in range(outer) for b in range(inner)
    ]
    return assemble(tensor.shape, 0, parts)


def _unit(tensor: LazyTensor, blocks: int) -> int:
    if not tensor.shape or not tensor.shape[0] or tensor.shape[0] % blocks:
        raise ValueError(f"by the config, the rows should make {blocks} equal blocks")
    return tensor.shape[0] // blocks


def _with_dims(tensor: LazyTensor, dims: int) -> LazyTensor:
    """With leading dimensions of size 1 added or dropped."""

    def fetch(box: Box) -> torch.Tensor:
        inner = ((slice(0, 1),) * len(tensor.shape) + box)[-len(tensor.shape) :]
        return tensor.fetch(inner).reshape([edge.stop - edge.start for edge in box])

    return LazyTensor(((1,) * dims + tensor.shape)[-dims:], tensor.dtype, fetch)
