"""Reads and writes single weights files, safetensors or `.pt`, as dicts of lazy tensors.

A file that sat writes carries an XXH3 checksum for each 4 MiB block of each tensor. A block is verified when it is
first read, so finding damage takes no second pass, and a tensor-parallel rank verifies only its own shard.
`.pt` files are opened with `weights_only=True`, so they cannot run code.
"""

import argparse
import json
import math
import mmap
import os
import pickle
import re
import struct
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from sat.checkpoint import mapping
from sat.checkpoint.lazy_tensor import PIECE_BYTES, Box, LazyTensor, StoredBytes, TensorSource, as_bytes
from sat.errors import CheckpointError, listing, refuse_newer

#: The key of the checksum table, in a safetensors file's metadata or a `.pt` file's dict.
CHECKSUMS_KEY = "sat_checksums"
CHECKSUMS_VERSION = 1
BLOCK_BYTES = 4 << 20
_DIGITS = 16  # the length of one checksum in hexadecimal


class _TensorHasher:
    """Computes the block checksums of one tensor from its bytes, which may arrive in pieces of any size."""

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


def stream_with_checksums(tensor: LazyTensor, consume: Callable[[memoryview], object] = lambda _: None) -> str:
    """Pass the tensor's bytes to `consume`, a few rows at a time, and return its block checksums as one string."""
    hasher = _TensorHasher(tensor)
    for box in tensor.blocks():
        data = as_bytes(tensor.fetch(box)).numpy().data
        hasher.update(data)
        consume(data)
    return hasher.checksums()


def _placeholder_checksums(tensor: LazyTensor) -> str:
    """Return zeros as long as the tensor's checksums, to reserve their space in a header that is written first."""
    return "0" * _DIGITS * _block_count(tensor.nbytes)


def _table_to_json(table: Mapping[str, str]) -> str:
    return json.dumps({"version": CHECKSUMS_VERSION, "tensors": table}, separators=(",", ":"))


def _with_checksums(tensors: TensorSource, table_text: object, path: Path, fix: str) -> dict[str, LazyTensor]:
    """Wrap the tensors of the file `path` so that reading a block that fails its checksum raises.

    `table_text` is the file's checksum table as JSON. `fix` is the advice that ends the error message.
    """
    try:
        content = json.loads(str(table_text))
        version, table = content["version"], dict(content["tensors"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise CheckpointError(f"{path} is damaged: its checksums cannot be read. {fix}") from None
    refuse_newer(path, version, CHECKSUMS_VERSION)
    if table.keys() != tensors.keys():
        raise CheckpointError(f"{path} is damaged: it has other tensors than it was written with. {fix}")
    return {
        name: _verify_on_read(tensor, str(table[name]), f"{path} is damaged: {name} fails its checksum. {fix}")
        for name, tensor in tensors.items()
    }


def _verify_on_read(tensor: LazyTensor, checksums: str, message: str) -> LazyTensor:
    """Wrap one tensor so that each block is verified on its first read. A mismatch raises with `message`."""
    unchecked = set(range(_block_count(tensor.nbytes)))
    seed = _seed(tensor)

    def fetch(box: Box) -> torch.Tensor:
        whole = tensor.read()  # a view of the mapped file, of which only the pages that are touched get read
        for block in _blocks_under(tensor, box):
            if block in unchecked:
                data = as_bytes(whole)[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES].numpy().data
                if xxhash.xxh3_64_hexdigest(data, seed) != checksums[block * _DIGITS : (block + 1) * _DIGITS]:
                    raise CheckpointError(message)
                unchecked.discard(block)
        return whole[box]

    stored = tensor.fetch
    if not isinstance(stored, StoredBytes):
        return replace(tensor, fetch=fetch)

    def read_into(buffer: memoryview) -> Iterator[memoryview]:
        hasher = _TensorHasher(tensor)
        for piece in stored.read_into(buffer):
            hasher.update(piece)
            yield piece
        if hasher.checksums() != checksums:
            raise CheckpointError(message)

    def mapped() -> torch.Tensor | None:
        values = stored.map()
        if values is not None:
            fetch(tensor.box)  # verifies every block, before the model can use any
        return values

    return replace(tensor, fetch=StoredBytes(fetch, read_into, mapped))


def _blocks_under(tensor: LazyTensor, box: Box) -> range:
    """Return the indices of the checksum blocks that overlap the rows selected by `box`."""
    if not box or not tensor.nbytes:
        return range(_block_count(tensor.nbytes))
    row_bytes = tensor.nbytes // tensor.shape[0]
    return range(box[0].start * row_bytes // BLOCK_BYTES, _block_count(box[0].stop * row_bytes))


def _block_count(size: int) -> int:
    return (size + BLOCK_BYTES - 1) // BLOCK_BYTES


def _seed(tensor: LazyTensor) -> int:
    """Derive the hash seed from the tensor's dtype and shape, so that the checksums cover those too."""
    return xxhash.xxh3_64_intdigest(f"{tensor.dtype} {list(tensor.shape)}".encode())


_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_COPY_AGAIN = "Copy or download it again."
#: The safetensors library refuses a longer header.
_MAX_HEADER_BYTES = 100_000_000


def read_safetensors(path: Path, fix: str | None = _COPY_AGAIN) -> dict[str, LazyTensor]:
    """Open a safetensors file as lazy tensors, without reading any values yet.

    If sat wrote the file, its checksums are verified as the tensors are read, and `fix` is the advice that ends the
    error message. `fix=None` turns the verification off.
    """
    tensors, stamp, can_map = {}, _size_and_mtime(path), mapping.is_safe_to_map(path)
    try:
        with safe_open(path, "pt") as file:
            table = (file.metadata() or {}).get(CHECKSUMS_KEY)
            offset = len(read_header(path))  # the library has checked that the tensors follow it with no gaps
            for name in file.offset_keys():
                entry = file.get_slice(name)
                if entry.get_dtype() not in _DTYPES:
                    raise CheckpointError(f"{path}: {name} has the type {entry.get_dtype()}, which sat cannot read.")
                shape, dtype = tuple(entry.get_shape()), _DTYPES[entry.get_dtype()]
                fetch = partial(_fetch, path, stamp, offset, shape, dtype)
                read_into = partial(_read_into, path, stamp, offset)
                mapped = partial(_map, path, stamp, offset, shape, dtype) if can_map else lambda: None
                tensors[name] = LazyTensor(shape, dtype, StoredBytes(fetch, read_into, mapped))
                offset += tensors[name].nbytes
    except SafetensorError as error:
        raise CheckpointError(f"{path} is not a whole safetensors file ({error}). {_damage_hint(path)}") from None
    if fix is None or table is None or _was_rewritten(path):
        return tensors
    return _with_checksums(tensors, table, path, fix)


def write_safetensors(tensors: TensorSource, path: Path) -> None:
    """Write the tensors and their checksums to a new safetensors file, a few rows at a time.

    The safetensors library's own writer would need every tensor in memory at once.
    """
    placeholders = {name: _placeholder_checksums(tensor) for name, tensor in tensors.items()}
    with open(path, "xb") as file:

        def write(data: memoryview) -> None:
            _start_writeback(file, file.write(data))

        file.write(header_for(tensors, placeholders))
        table = {name: stream_with_checksums(tensors[name], write) for name in _in_file_order(tensors)}
        file.seek(0)
        file.write(header_for(tensors, table))


def header_for(tensors: TensorSource, table: Mapping[str, str]) -> bytes:
    """Return the safetensors header for `tensors`, with its length prefix. `table` holds each one's checksums."""
    header: dict[str, object] = {}
    names, offset = _in_file_order(tensors), 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _CODES:
            raise CheckpointError(f"{name} has the type {tensor.dtype}, which a checkpoint cannot hold.")
        end = offset + tensor.nbytes
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    checksums = _table_to_json({name: table[name] for name in names})
    header["__metadata__"] = {"format": "pt", CHECKSUMS_KEY: checksums}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def read_header(path: Path) -> bytes:
    """Return the raw header of a safetensors file, with its 8-byte length prefix."""
    with open(path, "rb") as file:
        length = file.read(8)
        return length + file.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES))


def _in_file_order(tensors: TensorSource) -> list[str]:
    """Order the names by falling element size, so that every tensor in the file starts at an aligned offset."""
    return sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)


def _was_rewritten(path: Path) -> bool:
    """Return whether the safetensors library wrote this file. It puts the metadata first, and sat puts it last.

    A script that edits weights often copies the metadata too, and then the checksums in it are stale and are ignored.
    """
    with open(path, "rb") as file:
        return file.read(64)[8:].startswith(b'{"__metadata__"')


def _damage_hint(path: Path) -> str:
    """Return advice for a weights file that does not parse. A common cause is a clone made without Git LFS."""
    with open(path, "rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            return "It is a Git LFS pointer: run `git lfs pull` in that folder."
    return _COPY_AGAIN


def _start_writeback(file: BinaryIO, size: int) -> None:
    """Ask the kernel to start writing to disk now, so that the work does not all wait for the final fsync."""
    if size >= 1 << 20 and hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _size_and_mtime(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _refuse_if_changed(path: Path, stamp: tuple[int, int]) -> None:
    if _size_and_mtime(path) != stamp:
        raise CheckpointError(f"{path} changed while it was being read. Try again when nothing is writing to it.")


def _read_into(path: Path, stamp: tuple[int, int], offset: int, buffer: memoryview) -> Iterator[memoryview]:
    """Fill `buffer` with the file's bytes from `offset`, yielding each piece as soon as it has been read."""
    with open(path, "rb") as file:
        _refuse_if_changed(path, stamp)
        file.seek(offset)
        for start in range(0, len(buffer), PIECE_BYTES):
            piece = buffer[start : start + PIECE_BYTES]
            if file.readinto(piece) != len(piece):
                raise CheckpointError(f"{path} was cut short while it was being read. {_COPY_AGAIN}")
            yield piece


def _fetch(
    path: Path, stamp: tuple[int, int], offset: int, shape: tuple[int, ...], dtype: torch.dtype, box: Box
) -> torch.Tensor:
    """Return a part of the tensor that starts at the byte `offset`, as a view of the mapped file.

    The file is mapped anew for each read, so that its pages leave this process as soon as the result is dropped. The
    safetensors library would parse the whole header each time, which makes a load quadratic in the number of tensors.
    """
    _refuse_if_changed(path, stamp)
    end = offset + math.prod(shape) * dtype.itemsize
    data = torch.from_file(str(path), shared=False, size=end, dtype=torch.uint8, device="cpu")[offset:]
    if offset % dtype.itemsize:  # early versions of the library did not align their tensors
        part = data.view(*shape, dtype.itemsize)[box]
        return part.clone(memory_format=torch.contiguous_format).view(dtype).squeeze(-1)
    return data.view(dtype).view(shape)[box]


def _map(
    path: Path, stamp: tuple[int, int], offset: int, shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor | None:
    """Map the tensor that starts at the byte `offset` for a model to keep, or return None if it must be copied."""
    if not mapping.is_aligned(offset, dtype):
        return None
    _refuse_if_changed(path, stamp)
    data = mapping.map_bytes(path, offset, math.prod(shape) * dtype.itemsize)
    return None if data is None else data.view(dtype).view(shape).detach()


class _Unread:
    """Replaces the NumPy objects in a training checkpoint while it is unpickled. Loading weights does not need them."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


_NUMPY_NAMES = ["numpy.ndarray", "numpy.dtype"] + [
    f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")
]
_ALLOWED: list[Any] = [argparse.Namespace, *((_Unread, name) for name in _NUMPY_NAMES)]


def read_torch(path: Path, key: str | None = None, fix: str | None = None) -> dict[str, LazyTensor]:
    """Open the state dict in a `torch.save` file, or under its entry `key`, as lazy tensors.

    For a file from `write_torch`, pass `fix` to verify its checksums as the tensors are read. It is the advice that
    ends the error message.
    """
    content = _load(path)
    table = content.get(CHECKSUMS_KEY) if isinstance(content, dict) else None
    if key is not None:
        if not isinstance(content, dict) or key not in content:
            raise CheckpointError(f"{path} has no {key!r} entry. Save it as torch.save({{{key!r}: state_dict}}, ...).")
        content = content[key]
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} holds a {type(content).__name__} where a state dict should be.")
    odd = [name for name, value in content.items() if not (isinstance(value, torch.Tensor) and isinstance(name, str))]
    if odd:
        raise CheckpointError(f"{path} is not a plain state dict: {listing(odd)} should be tensors.")
    tensors = {name: LazyTensor.of(tensor) for name, tensor in content.items()}
    return tensors if fix is None else _with_checksums(tensors, table, path, fix)


def write_torch(tensors: TensorSource, path: Path, extra: Mapping[str, Any]) -> None:
    """Write `{"module": tensors, **extra}` and the checksums to a new file with `torch.save`.

    Names that map to the same lazy tensor share one storage in the file.
    """
    # torch.save wants all tensors at once. Spooling them to a mapped file keeps them out of private memory.
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        offsets: dict[int, int] = {}
        checksums: dict[int, str] = {}
        for tensor in tensors.values():
            if id(tensor) not in offsets:
                offsets[id(tensor)] = spool.tell()
                checksums[id(tensor)] = stream_with_checksums(tensor, spool.write)
                spool.write(bytes(64 - spool.tell() % 64))
        spool.write(b"\0")
        spool.flush()
        pages = mmap.mmap(spool.fileno(), 0)
        views = {id(tensor): _view(pages, offsets[id(tensor)], tensor) for tensor in tensors.values()}
        module = {name: views[id(tensor)] for name, tensor in tensors.items()}
        table = _table_to_json({name: checksums[id(tensor)] for name, tensor in tensors.items()})
        with open(path, "xb") as file:
            try:
                torch.save({"module": module, **extra, CHECKSUMS_KEY: table}, file)
            except RuntimeError as error:
                # After a failed write torch still tries to close the archive, and reports only that second failure.
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise


def _view(pages: mmap.mmap, offset: int, tensor: LazyTensor) -> torch.Tensor:
    if tensor.numel == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel, offset=offset).view(tensor.shape)


def _load(path: Path) -> Any:
    """Unpickle a `torch.save` file without running code from it, and reword any failure as a `CheckpointError`."""
    try:
        with torch.serialization.safe_globals(_ALLOWED):
            # Files from before torch 1.6 are not archives and cannot be mapped.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (PermissionError, FileNotFoundError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        found = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if found:
            raise CheckpointError(
                f"{path} holds a Python object, {found[1]}, and loading that could run code. If you trust the file, "
                "open it yourself with torch.load(weights_only=False) and save only its tensors."
            ) from None
        raise CheckpointError(
            f"{path} is not a whole torch file ({type(error).__name__}). {_damage_hint(path)}"
        ) from error
