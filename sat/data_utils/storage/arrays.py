"""Memory-mapped arrays, and the checksummed folders of arrays that make up the data cache.

Each file of a cache entry has a checksum for every 4 KiB block. A small entry is verified in full when it is opened.
A large one is verified block by block as it is read, so that starting a run does not cost a pass over the corpus.
"""

import functools
import json
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash

from sat.errors import DataError
from sat.files import read_json_or_empty

MANIFEST = "entry.json"
_SUMS = ".sums"
_BLOCK = 1 << 12  # bytes per checksum: one page, so that verifying reads nothing extra from the disk
_CHECKED_AT_OPENING = 32 << 20  # bytes; entries up to this size are verified in full when opened


class MappedArray:
    """A read-only 1-D array that stays in its file and is memory-mapped on access.

    It pickles as a path and an offset, so each data loader worker maps the file for itself.
    """

    def __init__(self, path: Path, dtype: npt.DTypeLike, offset: int = 0, count: int | None = None) -> None:
        status = path.stat()
        self.path, self.dtype, self._offset = path.absolute(), np.dtype(dtype), offset
        if count is None:
            count = (status.st_size - offset) // self.dtype.itemsize
        self._count = count
        self._identity = (status.st_ino, status.st_size)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, where: int | slice | np.ndarray) -> Any:
        return self._items()[where]

    def _items(self) -> np.ndarray:
        if not self._count:  # an empty file cannot be mapped
            return np.frombuffer(b"", self.dtype)
        return np.frombuffer(_map(self.path, *self._identity), self.dtype, self._count, self._offset)

    def count_up_to(self, value: int) -> int:
        """Return how many items are less than or equal to `value`. The array must be sorted."""
        return int(np.searchsorted(self._items(), value, "right"))

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a copy of the items from `start` to `stop`, read without the memory map.

        Use it for a pass over the whole array: mapped pages would stay in the process's resident memory.
        """
        return np.fromfile(self.path, self.dtype, stop - start, offset=self._offset + start * self.dtype.itemsize)

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Return a copy of the items at `positions`, through a temporary mapping that leaves no pages resident."""
        return np.array(np.memmap(self.path, self.dtype, "r", self._offset, (self._count,))[positions])


def block_ranges(start: int, stop: int, size: int = 1 << 16) -> Iterator[tuple[int, int]]:
    """Split the range from `start` to `stop` into consecutive (start, stop) pairs of at most `size` items."""
    return ((first, min(first + size, stop)) for first in range(start, stop, size))


# The cache is bounded because each mapping holds a file descriptor, and a corpus may have thousands of shards.
@functools.lru_cache(maxsize=128)
def _map(path: Path, inode: int, size: int) -> mmap.mmap:
    """Memory-map a file. `inode` and `size` are part of the key, so that a replaced file gets a new mapping."""
    try:
        with open(path, "rb") as file:
            if file.seek(0, 2) == size:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        pass
    raise DataError(f"{path} was changed or removed while in use. Start again.")


@dataclass(frozen=True)
class Entry:
    """One entry of the data cache: a folder of array files, and the JSON metadata that its builder returned."""

    folder: Path
    metadata: dict[str, Any]
    #: The cache's `Lease`. As long as something refers to it, the entry is not evicted.
    lease: object

    def array(self, name: str, dtype: str = "<i8") -> MappedArray:
        """Open one of the entry's files as an array whose reads are verified against its checksums."""
        return CheckedArray(self.folder / name, dtype, self.lease)


class CheckedArray(MappedArray):
    """An array in a cache entry that verifies the checksums of all that is read. Index it by a number or a slice."""

    def __init__(self, path: Path, dtype: str, lease: object) -> None:
        super().__init__(path, dtype)
        self._sums = MappedArray(_sums_path(path), "<u8")
        self._per_block = _BLOCK // self.dtype.itemsize
        self._lease = lease  # the entry is not evicted while this array exists

    def __getitem__(self, where: int | slice | np.ndarray) -> Any:
        if not isinstance(where, slice):
            position = range(len(self))[int(where)]
            return self[position : position + 1][0]
        start, stop, _ = where.indices(len(self))
        first, end = self._whole_blocks(start, stop)
        items = self._items()
        self._check(items[first:end], first)
        return items[where]

    def count_up_to(self, value: int) -> int:
        count = super().count_up_to(value)
        # The binary search read unverified blocks, but its result is right if the two items around it are intact.
        first, end = self._whole_blocks(max(count - 1, 0), count + 1)
        self._check(self._items()[first:end], first)
        return count

    def read(self, start: int, stop: int) -> np.ndarray:
        first, end = self._whole_blocks(start, stop)
        items = super().read(first, end)
        self._check(items, first)
        return items[start - first : stop - first]

    def _whole_blocks(self, start: int, stop: int) -> tuple[int, int]:
        """Widen a range of items so that it starts and ends on the boundaries of checksum blocks."""
        return start - start % self._per_block, min(stop + -stop % self._per_block, len(self))

    def _check(self, items: np.ndarray, first: int) -> None:
        """Raise if `items`, which are whole blocks starting at item `first`, do not match their checksums."""
        found, block = _checksums(items.data.cast("B")), first // self._per_block
        if found == self._sums[block : block + len(found)].tolist():
            return
        with suppress(OSError):  # without its manifest, the entry is rebuilt by the next run
            (self.path.parent / MANIFEST).unlink()
        raise DataError(
            f"The data cache's file {self.path} is damaged. Start again: it will be built again from your data. "
            "If this repeats, check the disk."
        )


def seal_entry(folder: Path, metadata: dict[str, Any]) -> None:
    """Finish a cache entry: write the checksums and the manifest, make the files private, and flush them to disk."""
    for path in list(folder.iterdir()):
        with open(_sums_path(path), "wb") as output:
            output.writelines(_file_checksums(path))
    files = {path.name: _size_and_mtime(path) for path in folder.iterdir()}
    manifest = {"facts": metadata, "files": files, "checksum": _manifest_checksum(metadata, files)}
    (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
    for path in folder.iterdir():
        path.chmod(0o600)
        with open(path, "r+b") as file:
            os.fsync(file.fileno())


def read_metadata(folder: Path) -> dict[str, Any] | None:
    """Return the metadata of the cache entry in `folder`, or None if the entry is missing or damaged."""
    manifest = read_json_or_empty(folder / MANIFEST)
    metadata, files = manifest.get("facts", {}), manifest.get("files", {})
    if manifest.get("checksum") != _manifest_checksum(metadata, files):
        return None
    try:
        stamps = {name: _size_and_mtime(folder / name) for name in files}
        is_large = sum(size for size, _ in stamps.values()) > _CHECKED_AT_OPENING
        if is_large and stamps == files:  # a large, unmodified entry is verified later, as it is read
            return dict(metadata)
        if all(_matches_its_checksums(folder / name) for name in files if not name.endswith(_SUMS)):
            return dict(metadata)
    except OSError:
        pass
    return None


def _matches_its_checksums(path: Path) -> bool:
    with open(_sums_path(path), "rb") as stored:
        return all(stored.read(len(part)) == part for part in _file_checksums(path)) and not stored.read(1)


def _file_checksums(path: Path) -> Iterator[bytes]:
    """Yield the checksums of a file's blocks, as the bytes that its `.sums` file should hold."""
    with open(path, "rb") as file:
        while data := file.read(64 * _BLOCK):
            yield np.array(_checksums(memoryview(data)), "<u8").tobytes()


def _checksums(data: memoryview) -> list[int]:
    return [xxhash.xxh3_64_intdigest(data[start : start + _BLOCK]) for start in range(0, len(data), _BLOCK)]


def _manifest_checksum(metadata: Any, files: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([metadata, files]).encode())


def _sums_path(path: Path) -> Path:
    return path.with_name(path.name + _SUMS)


def _size_and_mtime(path: Path) -> list[int]:
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns]
