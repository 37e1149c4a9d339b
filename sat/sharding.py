"""How one tensor is divided among tensor-parallel ranks. Index arithmetic only: no process group."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch

from sat.errors import ShardingError

__all__ = ["ShardSpec"]

#: SwissArmyTransformer keeps a table with fewer rows whole on every rank.
MIN_SHARDED_VOCABULARY = 1000


class Piece(NamedTuple):
    """Indices `start:stop` of the whole tensor, found at `offset` in a shard."""

    start: int
    stop: int
    offset: int


@dataclass(frozen=True)
class ShardSpec:
    """Divides dimension `dim` of a tensor. A tensor with no spec is whole on every rank.

    `segments` are the sizes of its parts along `dim`, such as Q, K and V; each rank holds its share of each.
    A share is a multiple of `unit`, which keeps heads whole. With `pad`, zeros are appended until the size divides.
    `whole_in_pt` marks a tensor that SwissArmyTransformer's files hold undivided.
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
        """The true size of the whole tensor along `dim`."""
        return sum(self.segments)

    def divides(self, world: int) -> bool:
        return self.pad or all(size // self.unit % world == 0 for size in self.segments)

    def check(self, world: int, name: str = "the tensor") -> None:
        """Raise unless `world` ranks can share the tensor."""
        if not self.divides(world):
            count = next(size // self.unit for size in self.segments if size // self.unit % world)
            what = f"{count} heads" if self.unit > 1 else f"{count} {'columns' if self.dim else 'rows'}"
            works = ", ".join(str(n) for n in range(1, min(count, 64) + 1) if self.divides(n))
            raise ShardingError(
                f"Cannot split {name} {world} ways: its {what} are not divisible by {world}. "
                f"Model-parallel sizes that divide it: {works}."
            )

    def shares(self, world: int) -> list[int]:
        """The size of one rank's share of each segment, padding included."""
        self.check(world)
        return [-(-(size // self.unit) // world) * self.unit for size in self.segments]

    def ranges(self, rank: int, world: int) -> list[Piece]:
        """What `rank` holds, one piece a segment. Any rest of its shard is padding."""
        pieces, begin, offset = [], 0, 0
        for size, share in zip(self.segments, self.shares(world), strict=True):
            pieces.append(Piece(begin + min(rank * share, size), begin + min((rank + 1) * share, size), offset))
            begin, offset = begin + size, offset + share
        return pieces

    def whole_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.dim], self.size, *shape[self.dim + 1 :])

    def shard_shape(self, shape: Sequence[int], world: int) -> tuple[int, ...]:
        return (*shape[: self.dim], sum(self.shares(world)), *shape[self.dim + 1 :])

    def split(self, whole: torch.Tensor, rank: int, world: int) -> torch.Tensor:
        """A copy of `rank`'s shard of `whole`."""
        shard = whole.new_zeros(self.shard_shape(whole.shape, world))
        for start, stop, offset in self.ranges(rank, world):
            shard.narrow(self.dim, offset, stop - start).copy_(whole.narrow(self.dim, start, stop - start))
        return shard

    def join(self, shards: Sequence[torch.Tensor]) -> torch.Tensor:
        """The whole tensor, from every rank's shard in order."""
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
    """The spec of a table or head with a row for each token."""
    return ShardSpec(0, (rows,), pad=True, whole_in_pt=whole_in_pt) if rows >= MIN_SHARDED_VOCABULARY else None


def segments_by_stride(size: int, stride: int | Sequence[int]) -> tuple[int, ...]:
    """Cut `size` into `stride` equal parts, or into parts with the ratios that `stride` lists."""
    ratios = [1] * stride if isinstance(stride, int) else list(stride)
    if not ratios or min(ratios) < 1 or any(size * ratio % sum(ratios) for ratio in ratios):
        raise ShardingError(f"A size of {size} cannot be cut into parts with the ratios {ratios}.")
    return tuple(size * ratio // sum(ratios) for ratio in ratios)
