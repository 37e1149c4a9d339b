"""One entry of the data cache: a folder of arrays with checksums, and how damage to it is noticed.

Each file has a checksum for every block. A small entry is checked whole when it is opened. A large one is checked a
block at a time as it is read, so that starting a run does not cost a pass over the corpus.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from sat.data_utils.storage.eviction import Lease
from sat.data_utils.storage.mapped import Mapped
from sat.errors import DataError
from sat.files import read_json_or_empty

MANIFEST = "entry.json"
_SUMS = ".sums"
_BLOCK = 1 << 12  # bytes for each checksum; one page, so that checking reads nothing more from the disk
_CHECKED_AT_OPENING = 32 << 20  # bytes


@dataclass(frozen=True)
class Entry:
    folder: Path
    facts: dict[str, Any]
    lease: Lease | None

    def array(self, name: str, dtype: str = "<i8") -> Mapped:
        return CheckedArray(self.folder / name, dtype, self.lease)


class CheckedArray(Mapped):
    """An array of an entry, indexed by a number or a slice. Every read is compared with the checksums."""

    def __init__(self, path: Path, dtype: str, lease: Lease | None) -> None:
        super().__init__(path, dtype)
        self._sums = Mapped(_sums_path(path), "<u8")
        self._per_block = _BLOCK // self.dtype.itemsize
        self._lease = lease  # the entry is not evicted while this array exists

    def __getitem__(self, where: Any) -> Any:
        if not isinstance(where, slice):
            position = range(len(self))[where]
            return self[position : position + 1][0]
        start, stop, _ = where.indices(len(self))
        first, beyond = self._whole_blocks(start, stop)
        items = self._items()
        self._check(items[first:beyond], first)
        return items[where]

    def count_up_to(self, value: int) -> int:
        count = super().count_up_to(value)
        # The two items around the answer prove it, whatever else the search has read.
        first, beyond = self._whole_blocks(max(count - 1, 0), count + 1)
        self._check(self._items()[first:beyond], first)
        return count

    def read(self, start: int, stop: int) -> np.ndarray:
        first, beyond = self._whole_blocks(start, stop)
        items = super().read(first, beyond)
        self._check(items, first)
        return items[start - first : stop - first]

    def _whole_blocks(self, start: int, stop: int) -> tuple[int, int]:
        """The range of items, widened to the edges of blocks."""
        return start - start % self._per_block, min(stop + -stop % self._per_block, len(self))

    def _check(self, items: np.ndarray, first: int) -> None:
        found, block = _checksums(items.data.cast("B")), first // self._per_block
        if found == self._sums[block : block + len(found)].tolist():
            return
        with suppress(OSError):
            (self.path.parent / MANIFEST).unlink()
        raise DataError(
            f"The data cache's file {self.path} is damaged. Start again: it will be built again from your data. "
            "If this repeats, check the disk."
        )


def seal(folder: Path, facts: dict[str, Any]) -> None:
    """Add the checksums and the manifest to a folder of finished arrays, and make them private."""
    for path in list(folder.iterdir()):
        with open(_sums_path(path), "wb") as output:
            output.writelines(_file_checksums(path))
    files = {path.name: _stamp(path) for path in folder.iterdir()}
    manifest = {"facts": facts, "files": files, "checksum": _manifest_checksum(facts, files)}
    (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
    for path in folder.iterdir():
        path.chmod(0o600)
        with open(path, "r+b") as file:
            os.fsync(file.fileno())


def intact_facts(folder: Path) -> dict[str, Any] | None:
    """The facts of the entry in `folder`, or None if it is absent or damaged."""
    manifest = read_json_or_empty(folder / MANIFEST)
    facts, files = manifest.get("facts", {}), manifest.get("files", {})
    if manifest.get("checksum") != _manifest_checksum(facts, files):
        return None
    try:
        stamps = {name: _stamp(folder / name) for name in files}
        is_large = sum(size for size, _ in stamps.values()) > _CHECKED_AT_OPENING
        if is_large and stamps == files:
            return dict(facts)
        if all(_matches_its_checksums(folder / name) for name in files if not name.endswith(_SUMS)):
            return dict(facts)
    except OSError:
        pass
    return None


def _matches_its_checksums(path: Path) -> bool:
    with open(_sums_path(path), "rb") as stored:
        return all(stored.read(len(part)) == part for part in _file_checksums(path)) and not stored.read(1)


def _file_checksums(path: Path) -> Iterator[bytes]:
    """The content of a file's `.sums`, in parts."""
    with open(path, "rb") as file:
        while data := file.read(64 * _BLOCK):
            yield np.array(_checksums(memoryview(data)), "<u8").tobytes()


def _checksums(data: memoryview) -> list[int]:
    return [xxhash.xxh3_64_intdigest(data[start : start + _BLOCK]) for start in range(0, len(data), _BLOCK)]


def _manifest_checksum(facts: Any, files: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([facts, files]).encode())


def _sums_path(path: Path) -> Path:
    return path.with_name(path.name + _SUMS)


def _stamp(path: Path) -> list[int]:
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns]
