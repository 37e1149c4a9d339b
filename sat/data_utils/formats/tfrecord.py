"""TFRecord files of `tf.train.Example`s, read without TensorFlow or protobuf.

A record is an 8-byte length, the CRC of that length, the payload, and the payload's CRC. An optional text index beside
the file lists each record's offset and size.
"""

import itertools
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from sat.data_utils.formats import text
from sat.data_utils.formats.megatron import is_index
from sat.errors import DataError, did_you_mean, listing, warn
from sat.files import encoding_of

INDEX_SUFFIXES = (".index", ".tfindex", ".idx")
_HEADER, _FOOTER = 12, 4
_CASTAGNOLI = 0x82F63B78  # the polynomial of CRC-32C

# Protobuf's wire types, and the field numbers of a tf.train.Feature.
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_INT64_LIST = 3
_OTHER_LISTS = {1: "bytes", 2: "floats"}


def _masked(crc: int) -> bytes:
    """Return a CRC as TFRecord stores it: rotated, offset by a constant, and little-endian."""
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def is_header(data: bytes) -> bool:
    """Return whether `data` starts with a valid record header, which is a length followed by its CRC.

    The CRC is computed in Python here, so that files of other formats can be identified without google-crc32c.
    """
    crc = 0xFFFFFFFF
    for byte in data[:8]:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (_CASTAGNOLI * (crc & 1))
    return data[8:_HEADER] == _masked(crc ^ 0xFFFFFFFF)


def _load_crc32c(path: Path) -> Callable[[bytes], int]:
    try:
        import google_crc32c
    except ImportError:
        raise DataError(f"{path} is a TFRecord, whose checksums need a package: pip install google-crc32c") from None
    return google_crc32c.value


def index_names(path: Path) -> list[Path]:
    """Return the paths at which an index of the TFRecord file `path` could lie."""
    names = {name + suffix for name in (path.stem, path.name) for suffix in INDEX_SUFFIXES}
    return [path.with_name(name) for name in sorted(names - {path.name})]


def find_indexes(path: Path) -> list[Path]:
    """Return the index files beside a TFRecord file. A gzipped file has none, since offsets do not apply to it."""
    if text.is_gzip(path):
        return []
    return [index for index in index_names(path) if index.is_file() and _lists_offsets(index, path)]


def _lists_offsets(index: Path, path: Path) -> bool:
    """Return whether `index` starts like a TFRecord index. Other tools use the same suffixes for other files."""
    with open(index, "rb") as file:
        head = file.read(64)
    if re.match(r"\s*(\d+(\s|$)|$)", head.decode(encoding_of(head), "replace")):
        return True
    if not is_index(index):
        warn(f"{index} is not a list of offsets and sizes, so {path.name} is read without it. Rename or remove it.")
    return False


def read_payloads(path: Path, index_paths: list[Path]) -> Iterator[bytes]:
    """Yield the payload of each record in a TFRecord file, verifying every CRC.

    The indexes are not needed to find the records. They are compared with the file, which reveals one that was cut off
    exactly between two records.
    """
    crc32c = _load_crc32c(path)
    indexes = {index: _index_entries(index) for index in index_paths}

    def check_indexes(number: int, actual: tuple[int, int] | None) -> None:
        for index, entries in indexes.items():
            listed = next(entries, None)
            if listed != actual:
                raise DataError(_mismatch_message(path, index, number, listed, actual))

    offset = 0
    with text.open_bytes(path) as file:
        for number in itertools.count():
            header = file.read(_HEADER)
            if not header:
                check_indexes(number, None)
                return
            place = f"{path}, record {number} (counting from 0) at byte {offset}"
            size = _payload_size(header, place, crc32c)
            payload, footer = file.read(size), file.read(_FOOTER)
            if len(footer) < _FOOTER:
                raise DataError(f"{place}: the file is truncated inside this record. Copy it again.")
            if footer != _masked(crc32c(payload)):
                raise DataError(f"{place}: the data fails its CRC, so the file is corrupt. Copy it again.")
            check_indexes(number, (offset, _HEADER + size + _FOOTER))
            offset += _HEADER + size + _FOOTER
            yield payload


def _payload_size(header: bytes, place: str, crc32c: Callable[[bytes], int]) -> int:
    """Verify a record's header, and return the size of its payload in bytes."""
    if len(header) < _HEADER:
        raise DataError(f"{place}: the file is truncated inside this record. Copy it again.")
    if header[8:] != _masked(crc32c(header[:8])):
        raise DataError(f"{place}: the length fails its CRC, so the file is corrupt. Copy it again.")
    size = int.from_bytes(header[:8], "little")
    if size > text.MAX_RECORD:
        raise DataError(f"{place} has {size:,} bytes, over the limit of {text.MAX_RECORD:,}. Write shorter records.")
    return size


def _index_entries(index: Path) -> Iterator[tuple[int, int]]:
    """Yield the offset and size on each line of an index file."""
    for number, line in text.read_lines(index):
        fields = line.split()
        if not fields:
            continue
        if len(fields) != 2 or not all(field.isdecimal() and len(field) < 20 for field in fields):
            raise DataError(
                f"{index}, line {number}: a TFRecord index has an offset and a size on each line. "
                "Remove or rename it: sat needs no index."
            )
        yield int(fields[0]), int(fields[1])


def _mismatch_message(
    path: Path, index: Path, number: int, listed: tuple[int, int] | None, actual: tuple[int, int] | None
) -> str:
    if listed is None:
        cause = f"it ends after {number} records and the file goes on"
    elif actual is None:
        cause = f"the file ends after {number} records and the index goes on, so the file may be truncated"
    else:
        cause = f"it gives record {number} the offset and size {listed}, but they are {actual}"
    return f"{index} does not match {path}: {cause}. If the data is right, delete the index: sat needs none."


class Example:
    """The features of one serialised `tf.train.Example`. Only `int64_list` features can be decoded.

    `place` names the file and the record in error messages.
    """

    def __init__(self, payload: bytes, place: str) -> None:
        self._place = place
        self._features: dict[str, bytes] = {}
        for features in self._values(payload, 1):
            for entry in self._values(features, 1):
                parts = dict(self._fields(entry))
                self._features[parts.get(1, b"").decode(errors="replace")] = parts.get(2, b"")
        if not self._features:  # almost any bytes parse as a message of unknown fields
            raise self._malformed()

    def __contains__(self, name: str) -> bool:
        return name in self._features

    def integers(self, name: str) -> np.ndarray:
        """Return the feature `name` as a 1-D int64 array."""
        if name not in self._features:
            raise DataError(
                f"{self._place} has no feature {name!r}, only: {listing(sorted(self._features))}. "
                f"Name the one with the token ids as the key.{did_you_mean(name, self._features)}"
            )
        packed = []
        for kind, values in self._fields(self._features[name]):
            if kind in _OTHER_LISTS:
                raise DataError(
                    f"{self._place}: the feature {name!r} holds {_OTHER_LISTS[kind]}. Write ids as an int64_list."
                )
            if kind == _INT64_LIST:
                packed += self._values(values, 1)  # an unpacked list is the same varints, one to a field
        return self._unpack(b"".join(packed))

    def _unpack(self, data: bytes) -> np.ndarray:
        """Decode a run of protobuf varints, all at once with NumPy."""
        if not data:
            return np.zeros(0, np.int64)
        raw = np.frombuffer(data, np.uint8)
        ends = np.flatnonzero(raw < 0x80) + 1
        starts = np.concatenate(([0], ends[:-1]))
        widths = ends - starts
        if data[-1] >= 0x80 or widths.max() > 10:
            raise self._malformed()
        shifts = 7 * (np.arange(len(raw)) - np.repeat(starts, widths))
        return np.bitwise_or.reduceat((raw & 0x7F).astype(np.int64) << shifts, starts)

    def _values(self, message: bytes, wanted: int) -> list[bytes]:
        """Return every value of the field numbered `wanted` in a protobuf message."""
        return [value for number, value in self._fields(message) if number == wanted]

    def _fields(self, message: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield the number and the raw bytes of each field in a protobuf message."""
        at = 0
        while at < len(message):
            tag, start = self._varint(message, at)
            if tag & 7 == _DELIMITED:
                size, start = self._varint(message, start)
                at = start + size
            elif tag & 7 == _VARINT:
                at = self._varint(message, start)[1]
            elif tag & 7 in _FIXED_WIDTHS:
                at = start + _FIXED_WIDTHS[tag & 7]
            else:
                raise self._malformed()
            if at > len(message):
                raise self._malformed()
            yield tag >> 3, message[start:at]

    def _varint(self, message: bytes, at: int) -> tuple[int, int]:
        """Decode the varint at offset `at`, and return it with the offset that follows it."""
        value = 0
        for count, byte in enumerate(message[at : at + 10]):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value, at + count + 1
        raise self._malformed()

    def _malformed(self) -> DataError:
        return DataError(f"{self._place} is not a tf.train.Example. Write each record as one, with an int64_list.")
