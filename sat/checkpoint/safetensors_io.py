"""Safetensors files as tensor sources."""

import json
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import SafetensorError, safe_open

from sat.checkpoint import block_checksums
from sat.checkpoint.source import PIECE_BYTES, Box, LazyTensor, StoredBytes, TensorSource
from sat.errors import CheckpointError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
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
#: The library refuses a longer header.
_MAX_HEADER_BYTES = 100_000_000


def read_safetensors(path: Path, fix: str | None = _COPY_AGAIN) -> dict[str, LazyTensor]:
    """The file's tensors. If sat wrote it they are checked as they are read, and `fix` is the advice for damage.

    With `fix=None` they are not checked.
    """
    tensors, stamp = {}, _stamp(path)
    try:
        with safe_open(path, "pt") as file:
            table = (file.metadata() or {}).get(block_checksums.KEY)
            offset = len(read_header(path))  # the library has checked that the tensors follow it with no gaps
            for name in file.offset_keys():
                entry = file.get_slice(name)
                if entry.get_dtype() not in _DTYPES:
                    raise CheckpointError(f"{path}: {name} has the type {entry.get_dtype()}, which sat cannot read.")
                fetch = StoredBytes(partial(_fetch, path, stamp, name), partial(_read_into, path, stamp, offset))
                tensors[name] = LazyTensor(tuple(entry.get_shape()), _DTYPES[entry.get_dtype()], fetch)
                offset += tensors[name].nbytes
    except SafetensorError as error:
        raise CheckpointError(f"{path} is not a whole safetensors file ({error}). {damage_hint(path)}") from None
    if fix is None or table is None or _was_rewritten(path):
        return tensors
    return block_checksums.checked(tensors, table, path, fix)


def write_safetensors(tensors: TensorSource, path: Path) -> None:
    """Write a few rows at a time, with their checksums. The library's writer wants every tensor in memory."""
    placeholders = {name: block_checksums.placeholder(tensor) for name, tensor in tensors.items()}
    with open(path, "xb") as file:

        def write(data: memoryview) -> None:
            _start_writeback(file, file.write(data))

        file.write(header_for(tensors, placeholders))
        table = {name: block_checksums.stream(tensors[name], write) for name in _in_file_order(tensors)}
        file.seek(0)
        file.write(header_for(tensors, table))


def header_for(tensors: TensorSource, table: Mapping[str, str]) -> bytes:
    """What comes before the values in the file of `tensors`, whose checksums are `table`."""
    header: dict[str, object] = {}
    names, offset = _in_file_order(tensors), 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _CODES:
            raise CheckpointError(f"{name} has the type {tensor.dtype}, which a checkpoint cannot hold.")
        span = [offset, offset + tensor.nbytes]
        header[name], offset = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}, span[1]
    checksums = block_checksums.to_text({name: table[name] for name in names})
    header["__metadata__"] = {"format": "pt", block_checksums.KEY: checksums}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def read_header(path: Path) -> bytes:
    with open(path, "rb") as file:
        length = file.read(8)
        return length + file.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES))


def _in_file_order(tensors: TensorSource) -> list[str]:
    """Widest types first, so that each tensor starts at a multiple of its element size."""
    return sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)


def _was_rewritten(path: Path) -> bool:
    """Whether the safetensors library wrote the file: it puts the metadata first, and we put it last.

    A script that edits weights often passes the metadata on, and our checksums in it no longer describe the file.
    """
    with open(path, "rb") as file:
        return file.read(64)[8:].startswith(b'{"__metadata__"')


def damage_hint(path: Path) -> str:
    with open(path, "rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            return "It is a Git LFS pointer: run `git lfs pull` in that folder."
    return _COPY_AGAIN


def _start_writeback(file: BinaryIO, size: int) -> None:
    """Let the disk work on the last bytes while the next are read. Otherwise it all waits for the final sync."""
    if size >= 1 << 20 and hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _refuse_if_changed(path: Path, stamp: tuple[int, int]) -> None:
    if _stamp(path) != stamp:
        raise CheckpointError(f"{path} changed while it was being read. Try again when nothing is writing to it.")


def _read_into(path: Path, stamp: tuple[int, int], offset: int, buffer: memoryview) -> Iterator[memoryview]:
    with open(path, "rb") as file:
        _refuse_if_changed(path, stamp)
        file.seek(offset)
        for start in range(0, len(buffer), PIECE_BYTES):
            piece = buffer[start : start + PIECE_BYTES]
            if file.readinto(piece) != len(piece):
                raise CheckpointError(f"{path} was cut short while it was being read. {_COPY_AGAIN}")
            yield piece


def _fetch(path: Path, stamp: tuple[int, int], name: str, box: Box) -> torch.Tensor:
    _refuse_if_changed(path, stamp)
    # A mapping for each read: the pages it touches leave this process as soon as the result is dropped.
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)[box]
