"""Describes how a tensor is sharded across tensor-parallel ranks.

This is index arithmetic and needs no process group, so the layers and the checkpoint tools can both use it.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch

from sat.errors import ShardingError

__all__ = ["ShardSpec"]

#: SwissArmyTransformer replicates an embedding table with fewer rows than this, and so do we.
MIN_SHARDED_VOCABULARY = 1000


class Piece(NamedTuple):
    """A run of indices `start:stop` in the full tensor, which a shard holds from its index `offset` on."""

    start: int
    stop: int
    offset: int


@dataclass(frozen=True)
class ShardSpec:
    """Says how one tensor is split across tensor-parallel ranks. A tensor with no spec is replicated.

    - `dim` is the dimension that is split.
    - `segments` are the sizes of the tensor's parts along it, such as Q, K and V. Each rank gets a share of each part.
    - `unit` is the number of neighbouring indices that stay together, such as the size of a head.
    - `pad` appends zeros until the size divides evenly.
    - `whole_in_pt` marks a tensor that SwissArmyTransformer's `.pt` files store unsharded.
    """

    dim: int
    segments: tuple[int, ...]
    unit: int = 1
    pad: bool = False
    whole_in_pt: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "segments", tuple(self.segments))
        sizes = (self.dim + 1, self.unit, *self.segments) if type(self.dim) is int else (0,)
        if not self.segments or any(type(size) is not int or size < 1 for size in sizes):
            raise ShardingError(f"{self} needs a dim of 0 or more, and positive whole segments and unit.")
        if any(size % self.unit for size in self.segments):
            raise ShardingError(f"The segments of {self} are not multiples of its unit.")
        if self.pad and len(self.segments) > 1:
            raise ShardingError(f"{self} has several segments, so it cannot be padded.")

    @property
    def size(self) -> int:
        """The size of the full tensor along `dim`, without padding."""
        return sum(self.segments)

    def divides(self, world: int) -> bool:
        """Return whether the tensor can be split across `world` ranks."""
        return self.pad or all(size // self.unit % world == 0 for size in self.segments)

    def check(self, world: int, name: str = "the tensor") -> None:
        """Raise a `ShardingError`, which lists the sizes that would work, unless the tensor splits `world` ways."""
        if not self.divides(world):
            count = next(size // self.unit for size in self.segments if size // self.unit % world)
            what = "columns" if self.dim else "rows"
            if self.unit > 1:
                what = "heads"
            works = ", ".join(str(n) for n in range(1, min(count, 64) + 1) if self.divides(n))
            raise ShardingError(
                f"Cannot split {name} {world} ways: its {count} {what} are not divisible by {world}. "
                f"Model-parallel sizes that divide it: {works}."
            )

    def shares(self, world: int) -> list[int]:
        """Return the size of one rank's share of each segment, padding included, when there are `world` ranks."""
        self.check(world)
        return [-(-(size // self.unit) // world) * self.unit for size in self.segments]

    def ranges(self, rank: int, world: int) -> list[Piece]:
        """Return the indices of the full tensor that `rank` holds, as one `Piece` for each segment.

        Any part of the shard that the pieces do not cover is padding.
        """
        pieces, begin, offset = [], 0, 0
        for size, share in zip(self.segments, self.shares(world), strict=True):
            pieces.append(Piece(begin + min(rank * share, size), begin + min((rank + 1) * share, size), offset))
            begin, offset = begin + size, offset + share
        return pieces

    def full_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of the full tensor, given the shape of one of its shards."""
        return (*shape[: self.dim], self.size, *shape[self.dim + 1 :])

    def shard_shape(self, shape: Sequence[int], world: int) -> tuple[int, ...]:
        """Return the shape of each of the `world` shards, given the shape of the full tensor."""
        return (*shape[: self.dim], sum(self.shares(world)), *shape[self.dim + 1 :])

    def split(self, whole: torch.Tensor, rank: int, world: int) -> torch.Tensor:
        """Return a copy of the shard that `rank` holds of the full tensor `whole`."""
        shard = whole.new_zeros(self.shard_shape(whole.shape, world))
        for start, stop, offset in self.ranges(rank, world):
            shard.narrow(self.dim, offset, stop - start).copy_(whole.narrow(self.dim, start, stop - start))
        return shard

    def join(self, shards: Sequence[torch.Tensor]) -> torch.Tensor:
        """Rebuild the full tensor from the shards of all ranks, given in rank order. Padding is dropped."""
        ranges = [self.ranges(rank, len(shards)) for rank in range(len(shards))]
        parts = [
            shard.narrow(self.dim, offset, stop - start)
            for pieces in zip(*ranges, strict=True)
            for shard, (start, stop, offset) in zip(shards, pieces, strict=True)
        ]
        return torch.cat(parts, self.dim)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def vocabulary_spec(rows: int, *, whole_in_pt: bool = False) -> ShardSpec | None:
    """Return the spec of an embedding table or output matrix: sharded by row, or None (replicated) if it is small."""
    return ShardSpec(0, (rows,), pad=True, whole_in_pt=whole_in_pt) if rows >= MIN_SHARDED_VOCABULARY else None


def segments_by_stride(size: int, stride: int | Sequence[int]) -> tuple[int, ...]:
    """Return the sizes of `stride` equal parts of `size`, or of parts in the ratios that `stride` lists."""
    ratios = [1] * stride if isinstance(stride, int) else list(stride)
    if not ratios or min(ratios) < 1 or any(size * ratio % sum(ratios) for ratio in ratios):
        raise ShardingError(f"A size of {size} cannot be cut into parts with the ratios {ratios}.")
    return tuple(size * ratio // sum(ratios) for ratio in ratios)
