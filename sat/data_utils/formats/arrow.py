"""Reads the rows of Parquet and Arrow files, a few at a time.

Importing this module imports pyarrow, which is slow, so others import it only when they meet such a file.
"""

import json
import mmap
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sat.data_utils.formats import arrow_sizes, text
from sat.errors import DataError

#: Few, because a file does not say how large its largest rows are.
_ROWS_AT_A_TIME = 32
_ROWS_IN_A_PART = 1024  # of an Arrow file, whose rows take no memory of their own until they are read
_READ_BUFFER = 1 << 20  # bytes; without a buffer, pyarrow reads a row group's whole column at once
#: Data may expand to this many times its size on disk, or to `_ALWAYS_ALLOWED` bytes if that is more.
_MAX_EXPANSION, _ALWAYS_ALLOWED = 1000, 256 << 20
_FILE_SIGNATURE, _END_OF_STREAM = b"ARROW1", b"\xff\xff\xff\xff\0\0\0\0"


def read_rows(path: Path, is_parquet: bool, only: Collection[str] | None) -> Iterator[dict[str, Any]]:
    """Yield each row of a Parquet or Arrow file. `only` names the columns to read, in any letter case."""
    count, total, stored = 0, 0, path.stat().st_size
    with _explained(path, is_parquet) as progress:
        batches = _parquet_batches(path, only) if is_parquet else _arrow_batches(path, only)
        for row in rows_of(batches, only):
            size = _size_of(row)
            if size > text.MAX_RECORD:
                raise DataError(
                    f"{path}, row {count} (counting from 0) is over the limit of {text.MAX_RECORD:,} characters or "
                    "values. Split it."
                )
            count, total = count + 1, total + size
            _check_expansion(f"{path}, up to row {count - 1},", total, stored)
            progress.rows = count
            yield row


def rows_of(batches: Iterable[Any], only: Collection[str] | None) -> Iterator[dict[str, Any]]:
    """Yield the rows of Arrow tables or record batches, as the dicts that they were made from."""
    for batch in batches:
        names = _chosen_columns(batch.schema, only)
        batch = batch.select(names)
        nested = [(field.name, field.type) for field in batch.schema if _needs_restoring(field.type)]
        for start in range(0, batch.num_rows, _ROWS_AT_A_TIME):
            for row in batch.slice(start, _ROWS_AT_A_TIME).to_pylist():
                for name, kind in nested:
                    row[name] = _restored(row[name], kind)
                yield row


def read_schema(path: Path, is_parquet: bool) -> Any:
    """Return the `pyarrow.Schema` of a Parquet or Arrow file."""
    with _explained(path, is_parquet), pa.OSFile(str(path)) as file:
        if is_parquet:
            return pq.read_schema(file)
        is_stream = file.read_at(len(_FILE_SIGNATURE), 0) != _FILE_SIGNATURE
        file.seek(0)
        return pa.ipc.open_stream(file).schema if is_stream else pa.ipc.open_file(file).schema


def class_names(schema: Any) -> dict[str, list[str]]:
    """Map each column that the `datasets` library has marked as a `ClassLabel` to the names of its classes."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: [str(name) for name in feature["names"]]
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (TypeError, KeyError, ValueError, AttributeError):  # another program wrote the file
        return {}


class _Progress:
    """The number of rows that were read, for an error message."""

    rows = 0


@contextmanager
def _explained(path: Path, is_parquet: bool) -> Iterator[_Progress]:
    """Turn pyarrow's errors about a file into a `DataError` that names the file and the row."""
    name, progress = "Parquet" if is_parquet else "Arrow", _Progress()
    if text.is_gzip(path):
        raise DataError(f"{path} is gzipped, and {name} cannot be read that way. Unpack it with gunzip.")
    try:
        yield progress
    except DataError:
        raise
    except (pa.ArrowException, OSError, EOFError, ValueError, OverflowError, RecursionError, struct.error) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise DataError(
            f"{path} cannot be read as {name} from row {progress.rows} on (counting from 0): {cause:.200}. "
            "If it is cut short or damaged, copy it or write it again."
        ) from None


def _parquet_batches(path: Path, only: Collection[str] | None) -> Iterator[Any]:
    with pq.ParquetFile(path, buffer_size=_READ_BUFFER, pre_buffer=False, page_checksum_verification=True) as file:
        columns = _chosen_columns(file.schema_arrow, only)
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            if group.num_rows:
                _check_expansion(f"{path}, row group {number},", *arrow_sizes.of_row_group(path, file.metadata, number))
            count = 0
            for batch in file.iter_batches(_ROWS_AT_A_TIME, [number], columns, use_threads=False):
                count += batch.num_rows
                yield batch
            if count != group.num_rows:
                raise ValueError(f"row group {number} has {count} rows, and should have {group.num_rows}")


def _arrow_batches(path: Path, only: Collection[str] | None) -> Iterator[Any]:
    """Yield small batches from a file in Arrow's file format, which is also Feather's, or in its stream format."""
    with open(path, "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    content = pa.py_buffer(mapped)
    is_stream = mapped[: len(_FILE_SIGNATURE)] != _FILE_SIGNATURE
    source = pa.BufferReader(content)
    if is_stream:
        messages, batches = pa.ipc.MessageReader.open_stream(content), pa.ipc.open_stream(source)
    else:
        reader = pa.ipc.open_file(source)
        messages = arrow_sizes.messages_in_file(content)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    for message in messages:
        _check_expansion(f"{path} has a record batch that", *arrow_sizes.of_message(message))
        _release_pages(mapped)
    for batch in batches:
        for part in _validated_parts(batch.select(_chosen_columns(batch.schema, only))):
            yield part
            _release_pages(mapped)
    # pyarrow takes a stream that is cut between two batches for a whole one, and ignores what follows a stream.
    if is_stream and source.tell() != len(mapped):
        raise ValueError("more follows the end of its stream")
    if is_stream and mapped[-len(_END_OF_STREAM) :] != _END_OF_STREAM:
        raise ValueError("its stream has no end mark")


def _validated_parts(batch: Any) -> Iterator[Any]:
    """Yield a record batch in parts, each checked first: pyarrow trusts a file's offsets, and crashes on damaged ones.

    A batch may be the whole file, so it is not checked all at once unless a column's type needs that.
    """
    in_parts = all(map(_can_validate_in_parts, batch.schema.types))
    batch.validate(full=not in_parts)
    for start in range(0, batch.num_rows, _ROWS_IN_A_PART):
        part = batch.slice(start, _ROWS_IN_A_PART)
        if in_parts:
            for column in part.columns:
                _validate_part(column)
        yield part


def _can_validate_in_parts(kind: Any) -> bool:
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.StructType):
        return all(_can_validate_in_parts(kind.field(number).type) for number in range(kind.num_fields))
    return not kind.num_fields and not isinstance(kind, pa.DictionaryType)


def _validate_part(array: Any) -> None:
    """Check the values of a slice of an array. For a nested one, pyarrow would check those of the whole array."""
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        offsets = array.offsets.to_pylist() if len(array) else [0]
        if offsets != sorted(offsets) or offsets[0] < 0 or offsets[-1] > len(array.values):
            raise ValueError("the offsets of a list are out of order or out of bounds")
        _validate_part(array.values[offsets[0] : offsets[-1]])
    elif isinstance(array, pa.StructArray):
        for number in range(array.type.num_fields):
            _validate_part(array.field(number))
    else:
        array.validate(full=True)


def _release_pages(mapped: mmap.mmap) -> None:
    """Let go of the parts of a mapped file that were read, which would otherwise count as this process's memory."""
    if hasattr(mapped, "madvise"):  # Windows has none
        mapped.madvise(mmap.MADV_DONTNEED)


def _check_expansion(place: str, expanded: int, stored: int) -> None:
    if expanded > max(_ALWAYS_ALLOWED, _MAX_EXPANSION * stored):
        raise DataError(
            f"{place} expands from {stored:,} bytes to {expanded:,}. The limit is {_MAX_EXPANSION:,} times, or "
            f"{_ALWAYS_ALLOWED >> 20} MiB if that is more. If the data is real, write it as JSONL."
        )


def _chosen_columns(schema: Any, only: Collection[str] | None) -> list[str]:
    """Return the columns that `only` names. If it names none, return all, so that an error can list them."""
    names: list[str] = schema.names
    if len(set(names)) < len(names):
        raise ValueError(f"two columns are named {max(names, key=names.count)!r}")
    wanted = {name.strip().lower() for name in only or ()}
    return [name for name in names if name.strip().lower() in wanted] or names


def _needs_restoring(kind: Any) -> bool:
    if hasattr(kind, "value_type"):  # a list or a dictionary
        return _needs_restoring(kind.value_type)
    return isinstance(kind, pa.StructType | pa.MapType | pa.JsonType)


def _restored(value: Any, kind: Any) -> Any:
    """Return a value of the Arrow type `kind` as it was before it was stored.

    A struct has the fields of all the dicts in its column, with null for those that one dict lacked. They are removed,
    or a tool call would gain the arguments of every other tool. In a column of JSON, a null is meant, and stays.
    """
    if value is None or not _needs_restoring(kind):
        return value
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(kind, pa.StructType):
        return {field.name: _restored(value[field.name], field.type) for field in kind if value[field.name] is not None}
    if isinstance(kind, pa.MapType):
        return {key: _restored(item, kind.item_type) for key, item in value}
    if isinstance(kind, pa.DictionaryType):
        return _restored(value, kind.value_type)
    return [_restored(item, kind.value_type) for item in value]


def _size_of(value: Any) -> int:
    """Return the number of characters and other values in a row, or in a part of one."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size_of, value.values()))
    if isinstance(value, list):
        return len(value) if value and isinstance(value[0], int | float) else sum(map(_size_of, value))
    return 1
