"""A checksum for each block of each tensor, which a weights file carries in itself.

A reader checks a block as it first reads it. So damage is found with no second pass over the file, and a
tensor-parallel rank checks only the part that it reads.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
import xxhash

from sat.checkpoint.source import Box, LazyTensor, StoredBytes, TensorSource, raw
from sat.errors import CheckpointError, refuse_newer

#: The entry that holds the table, in a safetensors file's metadata or a `.pt` file's dict.
KEY, VERSION = "sat_checksums", 1
BLOCK_BYTES = 4 << 20
_DIGITS = 16  # of one checksum, in hexadecimal


class TensorHasher:
    """Takes a tensor's bytes in order, in pieces of any size, and gives the checksums of its blocks."""

    def __init__(self, tensor: LazyTensor) -> None:
        self._hash = xxhash.xxh3_64(seed=_seed(tensor))
        self._filled = 0
        self._finished: list[str] = []

    def update(self, data: memoryview) -> None:
        while data:
            piece, data = data[: BLOCK_BYTES - self._filled], data[BLOCK_BYTES - self._filled :]
            self._hash.update(piece)
            self._filled += len(piece)
            if self._filled == BLOCK_BYTES:
                self._finished.append(self._hash.hexdigest())
                self._hash.reset()
                self._filled = 0

    def checksums(self) -> str:
        return "".join(self._finished) + (self._hash.hexdigest() if self._filled else "")


def stream(tensor: LazyTensor, consume: Callable[[memoryview], object] = lambda _: None) -> str:
    """Hand the tensor's bytes to `consume`, a few rows at a time, and return their checksums."""
    hasher = TensorHasher(tensor)
    for box in tensor.blocks():
        data = raw(tensor.fetch(box)).numpy().data
        hasher.update(data)
        consume(data)
    return hasher.checksums()


def placeholder(tensor: LazyTensor) -> str:
    """Text as long as the tensor's checksums will be."""
    return "0" * _DIGITS * _block_count(tensor.nbytes)


def to_text(table: Mapping[str, str]) -> str:
    return json.dumps({"version": VERSION, "tensors": table}, separators=(",", ":"))


def checked(tensors: TensorSource, table_text: object, path: Path, fix: str) -> dict[str, LazyTensor]:
    """The tensors of the file `path`, raising when a block that is read differs from what was written."""
    try:
        content = json.loads(str(table_text))
        version, table = content["version"], dict(content["tensors"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise CheckpointError(f"{path} is damaged: its checksums cannot be read. {fix}") from None
    refuse_newer(path, version, VERSION)
    if table.keys() != tensors.keys():
        raise CheckpointError(f"{path} is damaged: it has other tensors than it was written with. {fix}")
    return {
        name: _checking(tensor, str(table[name]), f"{path} is damaged: {name} fails its checksum. {fix}")
        for name, tensor in tensors.items()
    }


def _checking(tensor: LazyTensor, checksums: str, message: str) -> LazyTensor:
    unchecked, seed = set(range(_block_count(tensor.nbytes))), _seed(tensor)

    def fetch(box: Box) -> torch.Tensor:
        whole = tensor.read()  # a view of the mapped file, of which only the pages that are touched get read
        for block in _blocks_under(tensor, box):
            if block in unchecked:
                data = raw(whole)[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES].numpy().data
                if xxhash.xxh3_64_hexdigest(data, seed) != checksums[block * _DIGITS : (block + 1) * _DIGITS]:
                    raise CheckpointError(message)
                unchecked.discard(block)
        return whole[box]

    stored = tensor.fetch
    if not isinstance(stored, StoredBytes):
        return replace(tensor, fetch=fetch)

    def read_into(buffer: memoryview) -> Iterator[memoryview]:
        hasher = TensorHasher(tensor)
        for piece in stored.read_into(buffer):
            hasher.update(piece)
            yield piece
        if hasher.checksums() != checksums:
            raise CheckpointError(message)

    return replace(tensor, fetch=StoredBytes(fetch, read_into))


def _blocks_under(tensor: LazyTensor, box: Box) -> range:
    """The blocks that hold the rows of `box`."""
    if not box or not tensor.nbytes:
        return range(_block_count(tensor.nbytes))
    row_bytes = tensor.nbytes // tensor.shape[0]
    return range(box[0].start * row_bytes // BLOCK_BYTES, _block_count(box[0].stop * row_bytes))


def _block_count(size: int) -> int:
    return (size + BLOCK_BYTES - 1) // BLOCK_BYTES


def _seed(tensor: LazyTensor) -> int:
    """The checksums also cover the type and the shape, since those give the bytes their meaning."""
    return xxhash.xxh3_64_intdigest(f"{tensor.dtype} {list(tensor.shape)}".encode())
