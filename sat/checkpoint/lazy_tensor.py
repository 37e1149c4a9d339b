"""Tensors whose values are read only on demand, and only in the part that is asked for.

File readers produce them, and renaming, casting and resharding wrap them. A checkpoint of any size can therefore be
converted while only one block of one tensor is in memory.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from sat.errors import CheckpointError
from sat.kernels.memory import copy_into

#: A rectangular part of a tensor: one slice, with an explicit start and stop, for each dimension.
Box = tuple[slice, ...]

_BLOCK_BYTES = 32 << 20
#: The size of one direct read from a file. It fits in a core's cache, where the checksum then finds it.
PIECE_BYTES = 512 << 10


@dataclass(frozen=True)
class StoredBytes:
    """A `LazyTensor.fetch` for a tensor that is stored contiguously in a file, and can be read straight into memory.

    `LazyTensor.copy_to` uses `read_into`, which is faster than mapping the file and copying from it. A tensor that
    wraps this one has a plain function as its `fetch`, so the shortcut never bypasses a transformation or a check.
    """

    fetch: Callable[[Box], torch.Tensor]
    #: Fills a buffer of the tensor's size from the start, and yields each piece while it is still in the CPU's cache.
    read_into: Callable[[memoryview], Iterator[memoryview]]
    #: Returns the whole tensor as a private mapping of the file that a model may keep, or None if that is not safe.
    map: Callable[[], torch.Tensor | None]

    def __call__(self, box: Box) -> torch.Tensor:
        return self.fetch(box)


@dataclass(frozen=True)
class LazyTensor:
    """A tensor's shape and dtype, with a function `fetch` that reads any slice of it.

    A fetched tensor may be a view of a memory-mapped file.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    fetch: Callable[[Box], torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "LazyTensor":
        """Wrap a tensor that is already in memory, without copying it."""
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach().__getitem__)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def box(self) -> Box:
        """The slices that select the whole tensor."""
        return tuple(slice(0, size) for size in self.shape)

    def read(self) -> torch.Tensor:
        """Fetch the whole tensor."""
        return self.fetch(self.box)

    def mapped(self) -> torch.Tensor | None:
        """Return the tensor without copying it, if it is large and lies as it is in a file that is safe to map."""
        return self.fetch.map() if isinstance(self.fetch, StoredBytes) and self.nbytes >= PIECE_BYTES else None

    def blocks(self) -> Iterator[Box]:
        """Yield slices of whole rows that cover the tensor in order, each of about 32 MiB at most."""
        if self.nbytes <= _BLOCK_BYTES or not self.shape:
            yield self.box
            return
        rows = self.shape[0]
        step = max(1, _BLOCK_BYTES // (self.nbytes // rows))
        for start in range(0, rows, step):
            yield (slice(start, min(start + step, rows)), *self.box[1:])

    def copy_to(self, target: torch.Tensor) -> torch.Tensor:
        """Copy the values into `target` block by block, and return `target`."""
        if isinstance(self.fetch, StoredBytes) and self._has_the_layout_of(target):
            torch.autograd.graph.increment_version(target)  # as `copy_` does; caches of derived weights rely on it
            for _ in self.fetch.read_into(as_bytes(target).numpy().data):
                pass
            return target
        for box in self.blocks():
            copy_into(target[box], self.fetch(box))
        return target

    def _has_the_layout_of(self, target: torch.Tensor) -> bool:
        """Return whether the stored bytes can go straight into `target`'s memory, and are enough to gain by it."""
        if type(target) is not torch.Tensor or not target.is_cpu or target.requires_grad or self.nbytes < PIECE_BYTES:
            return False
        return (tuple(target.shape), target.dtype) == (self.shape, self.dtype) and target.is_contiguous()

    def equals(self, other: "LazyTensor") -> bool:
        """Return whether the two tensors have the same shape, dtype and bits."""
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return False
        return self is other or all(
            torch.equal(as_bytes(self.fetch(box)), as_bytes(other.fetch(box))) for box in self.blocks()
        )

    def cast(self, dtype: torch.dtype) -> "LazyTensor":
        """Return this tensor converted to `dtype` as it is read. A value that overflows float16 is an error."""

        def fetch(box: Box) -> torch.Tensor:
            block = self.fetch(box)
            result = block.to(dtype)
            if dtype is torch.float16 and not torch.equal(result.isinf(), block.isinf()):
                raise CheckpointError(f"A weight of {float(block.abs().max()):g} does not fit float16. Use bfloat16.")
            return result

        return LazyTensor(self.shape, dtype, fetch)

    def transposed(self) -> "LazyTensor":
        """Return the transpose of a matrix. A tensor that is not 2-D, such as a bias, is returned unchanged."""
        if len(self.shape) != 2:
            return self
        return LazyTensor(self.shape[::-1], self.dtype, lambda box: self.fetch(box[::-1]).T)


#: A state dict of lazy tensors.
TensorSource = Mapping[str, LazyTensor]


@dataclass(frozen=True)
class Part:
    """One piece for `assemble`: `source[start : start + length]` goes to index `at` of the result."""

    source: LazyTensor
    start: int
    length: int
    at: int


def assemble(shape: tuple[int, ...], dim: int, parts: list[Part]) -> LazyTensor:
    """Return a lazy tensor of `shape` that is made of `parts` along `dim`, with zeros in any gaps.

    The parts must not overlap. A read looks only at those that it needs, since there may be one for each expert.
    """
    dtype = parts[0].source.dtype
    parts = sorted((part for part in parts if part.length), key=lambda part: part.at)
    starts, ends = [part.at for part in parts], [part.at + part.length for part in parts]

    def fetch(box: Box) -> torch.Tensor:
        low, high = box[dim].start, box[dim].stop
        reads = []
        for part in parts[bisect_right(ends, low) : bisect_left(starts, high)]:
            first, last = max(low, part.at), min(high, part.at + part.length)
            if first < last:
                inner = slice(part.start + first - part.at, part.start + last - part.at)
                reads.append((part.source, (*box[:dim], inner, *box[dim + 1 :]), first - low, last - first))
        if len(reads) == 1:
            source, inner_box, _, length = reads[0]
            if length == high - low:  # one part covers the whole read, so nothing needs copying
                return source.fetch(inner_box)
        has_gaps = sum(length for *_, length in reads) < high - low
        result = (torch.zeros if has_gaps else torch.empty)([edge.stop - edge.start for edge in box], dtype=dtype)
        for source, inner_box, at, length in reads:
            copy_into(result.narrow(dim, at, length), source.fetch(inner_box))
        return result

    return LazyTensor(shape, dtype, fetch)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's bytes in row-major order, as a flat uint8 tensor on the CPU."""
    flat = tensor.cpu().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
