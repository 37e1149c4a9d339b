"""Named tensors that are read lazily, a part at a time. Readers, name maps and resharding all stack on this."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from sat.errors import CheckpointError

#: A range, with a start and a stop, in each dimension.
Box = tuple[slice, ...]

_BLOCK_BYTES = 32 << 20
#: What is read in place at a time. It fits a core's cache.
PIECE_BYTES = 512 << 10


@dataclass(frozen=True)
class StoredBytes:
    """The `fetch` of a tensor whose bytes lie in a file just as they will in memory, so that they can be read in place.

    That is faster than mapping the file and copying from it. A tensor that wraps this one has a plain function as
    its `fetch`, so no transformation or check is ever bypassed.
    """

    fetch: Callable[[Box], torch.Tensor]
    #: Fills a buffer of the tensor's size from the start, and yields each piece while it is still in the CPU's cache.
    read_into: Callable[[memoryview], Iterator[memoryview]]

    def __call__(self, box: Box) -> torch.Tensor:
        return self.fetch(box)


@dataclass(frozen=True)
class LazyTensor:
    """A tensor's shape and type, and a way to fetch any box of it. What is fetched may be a view of a file."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    fetch: Callable[[Box], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "LazyTensor":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach().__getitem__)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def box(self) -> Box:
        return tuple(slice(0, size) for size in self.shape)

    def read(self) -> torch.Tensor:
        return self.fetch(self.box)

    def blocks(self) -> Iterator[Box]:
        """Boxes of whole rows that cover the tensor in order, each small enough to hold in memory."""
        if self.nbytes <= _BLOCK_BYTES or not self.shape:
            yield self.box
            return
        rows = self.shape[0]
        step = max(1, _BLOCK_BYTES // (self.nbytes // rows))
        for start in range(0, rows, step):
            yield (slice(start, min(start + step, rows)), *self.box[1:])

    def copy_to(self, target: torch.Tensor) -> torch.Tensor:
        if isinstance(self.fetch, StoredBytes) and self._has_the_layout_of(target):
            torch.autograd.graph.increment_version(target)  # as `copy_` does; caches of derived weights rely on it
            for _ in self.fetch.read_into(raw(target).numpy().data):
                pass
            return target
        for box in self.blocks():
            target[box].copy_(self.fetch(box))
        return target

    def _has_the_layout_of(self, target: torch.Tensor) -> bool:
        if type(target) is not torch.Tensor or not target.is_cpu or target.requires_grad or self.nbytes < PIECE_BYTES:
            return False
        return (tuple(target.shape), target.dtype) == (self.shape, self.dtype) and target.is_contiguous()

    def equals(self, other: "LazyTensor") -> bool:
        """Whether the two hold the same bits."""
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return False
        return self is other or all(torch.equal(raw(self.fetch(box)), raw(other.fetch(box))) for box in self.blocks())

    def cast(self, dtype: torch.dtype) -> "LazyTensor":
        def fetch(box: Box) -> torch.Tensor:
            block = self.fetch(box)
            result = block.to(dtype)
            if dtype is torch.float16 and not torch.equal(result.isinf(), block.isinf()):
                raise CheckpointError(f"A weight of {float(block.abs().max()):g} does not fit float16. Use bfloat16.")
            return result

        return LazyTensor(self.shape, dtype, fetch)

    def transposed(self) -> "LazyTensor":
        """With two dimensions, those swapped; otherwise the same."""
        if len(self.shape) != 2:
            return self
        return LazyTensor(self.shape[::-1], self.dtype, lambda box: self.fetch(box[::-1]).T)


TensorSource = Mapping[str, LazyTensor]


@dataclass(frozen=True)
class Part:
    """`length` indices of `source` from `start`, placed at `at`."""

    source: LazyTensor
    start: int
    length: int
    at: int


def assemble(shape: tuple[int, ...], dim: int, parts: list[Part]) -> LazyTensor:
    """A tensor made of `parts` along `dim`, with zeros where there is none. A read touches only the parts it needs."""
    dtype = parts[0].source.dtype

    def fetch(box: Box) -> torch.Tensor:
        low, high = box[dim].start, box[dim].stop
        reads = []
        for part in parts:
            first, last = max(low, part.at), min(high, part.at + part.length)
            if first < last:
                inner = slice(part.start + first - part.at, part.start + last - part.at)
                reads.append((part.source, (*box[:dim], inner, *box[dim + 1 :]), first - low, last - first))
        if len(reads) == 1 and reads[0][3] == high - low:
            return reads[0][0].fetch(reads[0][1])
        result = torch.zeros([edge.stop - edge.start for edge in box], dtype=dtype)
        for source, inner_box, at, length in reads:
            result.narrow(dim, at, length).copy_(source.fetch(inner_box))
        return result

    return LazyTensor(shape, dtype, fetch)


def raw(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's bytes in row-major order, on the CPU."""
    flat = tensor.cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
