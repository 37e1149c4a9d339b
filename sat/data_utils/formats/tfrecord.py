"""TFRecord files: the framing, its checksums, and the optional index."""

import itertools
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

from sat.data_utils.formats.megatron import is_index
from sat.data_utils.storage.reading import MAX_RECORD, is_gzip, lines, open_bytes
from sat.errors import DataError, warn
from sat.files import encoding_of

INDEX_SUFFIXES = (".index", ".tfindex", ".idx")
_HEADER, _FOOTER = 12, 4
_CASTAGNOLI = 0x82F63B78


def _masked(crc: int) -> bytes:
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def is_header(data: bytes) -> bool:
    """Every data file is asked this, so its eight bytes are summed here: only TFRecords need google-crc32c."""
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
    names = {name + suffix for name in (path.stem, path.name) for suffix in INDEX_SUFFIXES}
    return [path.with_name(name) for name in sorted(names - {path.name})]


def find_indexes(path: Path) -> list[Path]:
    """The indexes beside a file. A gzipped file has none, since offsets mean nothing in it."""
    found = [] if is_gzip(path) else [name for name in index_names(path) if name.is_file()]
    return [name for name in found if _lists_offsets(name, path)]


def _lists_offsets(index: Path, path: Path) -> bool:
    """Megatron, TensorFlow's checkpoints and lists of shards use the same names for something else."""
    with open(index, "rb") as file:
        head = file.read(64)
    if re.match(r"\s*(\d+(\s|$)|$)", head.decode(encoding_of(head), "replace")):
        return True
    if not is_index(index):
        warn(f"{index} is not a list of offsets and sizes, so {path.name} is read without it. Rename or remove it.")
    return False


def records(path: Path, index_paths: list[Path]) -> Iterator[bytes]:
    """Each payload. Records are found by their framing; an index only has to agree, which shows a lost tail."""
    crc32c = _load_crc32c(path)
    indexes = {index: _entries(index) for index in index_paths}
    offset = 0
    with open_bytes(path) as file:
        for number in itertools.count():
            header = file.read(_HEADER)
            place = f"{path}, record {number} (counting from 0) at byte {offset}"
            size = _payload_size(header, place, crc32c) if header else 0
            payload, footer = file.read(size), file.read(_FOOTER)
            if header and len(footer) < _FOOTER:
                raise DataError(f"{place}: the file is truncated inside this record. Copy it again.")
            if header and footer != _masked(crc32c(payload)):
                raise DataError(f"{place}: the data fails its CRC, so the file is corrupt. Copy it again.")
            actual = (offset, _HEADER + size + _FOOTER) if header else None
            for index, entries in indexes.items():
                if (listed := next(entries, None)) != actual:
                    raise DataError(_disagreement(path, index, number, listed, actual))
            if not header:
                return
            offset += _HEADER + size + _FOOTER
            yield payload


def _payload_size(header: bytes, place: str, crc32c: Callable[[bytes], int]) -> int:
    if len(header) < _HEADER:
        raise DataError(f"{place}: the file is truncated inside this record. Copy it again.")
    if header[8:] != _masked(crc32c(header[:8])):
        raise DataError(f"{place}: the length fails its CRC, so the file is corrupt. Copy it again.")
    if (size := int.from_bytes(header[:8], "little")) > MAX_RECORD:
        raise DataError(f"{place} has {size:,} bytes, over the limit of {MAX_RECORD:,}. Write shorter records.")
    return size


def _entries(index: Path) -> Iterator[tuple[int, int]]:
    for number, line in lines(index):
        if not (fields := line.split()):
            continue
        if len(fields) != 2 or not all(field.isdecimal() and len(field) < 20 for field in fields):
            raise DataError(
                f"{index}, line {number}: a TFRecord index has an offset and a size on each line. "
                "Remove or rename it: sat needs no index."
            )
        yield int(fields[0]), int(fields[1])


def _disagreement(
    path: Path, index: Path, number: int, listed: tuple[int, int] | None, actual: tuple[int, int] | None
) -> str:
    if listed is None:
        cause = f"it ends after {number} records and the file goes on"
    elif actual is None:
        cause = f"the file ends after {number} records and the index goes on, so the file may be truncated"
    else:
        cause = f"it gives record {number} the offset and size {listed}, but they are {actual}"
    return f"{index} does not match {path}: {cause}. If the data is right, delete the index: sat needs none."
