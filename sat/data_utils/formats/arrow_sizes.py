"""Finds how large a compressed part of a Parquet or Arrow file will be, before it is decompressed.

pyarrow allocates whatever a file asks for, so a few kilobytes could fill the memory. It shows Parquet's sizes, but not
Arrow's. Those are read here from the FlatBuffers tables that the format's Message.fbs and File.fbs define.
"""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

# The numbers of the fields that are read, in each kind of table.
_MESSAGE_HEADER = 2
_DICTIONARY_DATA = 1
_BATCH_NODES, _BATCH_BUFFERS, _BATCH_COMPRESSION = 1, 2, 3
_FOOTER_DICTIONARIES, _FOOTER_BATCHES = 2, 3
_FILE_END = struct.Struct("<i6s")  # the footer's length, and the signature


def of_row_group(path: Path, metadata: Any, number: int) -> tuple[int, int]:
    """Return the bytes that a Parquet row group takes at least when it is decoded, and its bytes on disk."""
    # `group.column` aborts the process if the column's entry in the footer is damaged, but a reader raises an error.
    # So let a reader look at the entries first, and stop it when it comes to the data.
    with suppress(_ReachedDataError), _FileWithoutData(path) as file:
        reader = pq.ParquetFile(file, metadata=metadata, buffer_size=1, pre_buffer=False)
        next(reader.iter_batches(1, [number], use_threads=False), None)
    group = metadata.row_group(number)
    columns = [group.column(index) for index in range(group.num_columns)]
    # A run of equal values is stored once, even in the "uncompressed" size.
    expanded = sum(max(column.total_uncompressed_size, 4 * column.num_values) for column in columns)
    return expanded, sum(column.total_compressed_size for column in columns)


class _ReachedDataError(Exception):
    """Something has tried to read a `_FileWithoutData`."""


class _FileWithoutData(io.FileIO):
    """A file that shows its size, and refuses to be read."""

    def read(self, size: int | None = -1) -> bytes:
        raise _ReachedDataError


def of_message(message: Any) -> tuple[int, int]:
    """Return the bytes that an Arrow message takes at least when it is decoded, and its bytes on disk."""
    if message.type not in ("record batch", "dictionary"):
        return 0, 0
    batch = _Table.root(message.metadata.to_pybytes()).table(_MESSAGE_HEADER)
    if message.type == "dictionary":
        batch = batch.table(_DICTIONARY_DATA)
    body = message.body or b""
    num_values = sum(length for length, _ in batch.structs(_BATCH_NODES, "<qq"))
    decompressed = 0
    if batch.has(_BATCH_COMPRESSION):
        for offset, length in batch.structs(_BATCH_BUFFERS, "<qq"):
            if length:  # a compressed buffer starts with its full length
                decompressed += max(0, struct.unpack_from("<q", body, offset)[0])
    return max(num_values, decompressed), len(body)


def messages_in_file(content: Any) -> Iterator[Any]:
    """Yield the dictionaries and record batches that the footer of an Arrow file lists, still compressed."""
    end = len(content) - _FILE_END.size
    length, _ = _FILE_END.unpack_from(content, end)
    footer = _Table.root(content[end - length : end].to_pybytes())
    for field in (_FOOTER_DICTIONARIES, _FOOTER_BATCHES):
        for offset, _, _ in footer.structs(field, "<qi4xq"):
            yield pa.ipc.read_message(content[offset:])


class _Table:
    """A FlatBuffers table that starts at `start` in `data`. Its fields are found by their numbers."""

    def __init__(self, data: bytes, start: int) -> None:
        self._data, self._start = data, start

    @classmethod
    def root(cls, data: bytes) -> "_Table":
        return cls(data, struct.unpack_from("<I", data)[0])

    def has(self, field: int) -> bool:
        return self._offset(field) > 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._target(field))

    def structs(self, field: int, layout: str) -> Iterator[tuple[int, ...]]:
        """Yield the items of a field that is a vector of structs. `layout` is their format for `struct`."""
        if self.has(field):
            start = self._target(field)
            size = self._read("<I", start) * struct.calcsize(layout)
            yield from struct.iter_unpack(layout, self._data[start + 4 : start + 4 + size])

    def _offset(self, field: int) -> int:
        """Return where a field lies from the start of the table, or 0 if it is absent."""
        vtable = self._start - self._read("<i", self._start)
        entry = 4 + 2 * field
        return self._read("<H", vtable + entry) if entry < self._read("<H", vtable) else 0

    def _target(self, field: int) -> int:
        position = self._start + self._offset(field)
        return position + self._read("<I", position)

    def _read(self, layout: str, position: int) -> int:
        return int(struct.unpack_from(layout, self._data, position)[0])
