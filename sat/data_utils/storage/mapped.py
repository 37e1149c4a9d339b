"""Arrays that stay in their files."""

import functools
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sat.errors import DataError

#: How many items of an array a pass over it holds at a time.
CHUNK = 1 << 16


class Mapped:
    """A 1-D array in a file. It pickles as its place, so each worker maps the file for itself."""

    def __init__(self, path: Path, dtype: Any, offset: int = 0, count: int | None = None) -> None:
        status = path.stat()
        self.path, self.dtype, self._offset = path.absolute(), np.dtype(dtype), offset
        self._count = (status.st_size - offset) // self.dtype.itemsize if count is None else count
        self._identity = (status.st_ino, status.st_size)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, where: Any) -> Any:
        return self._items()[where]

    def _items(self) -> np.ndarray:
        buffer = _map(self.path, *self._identity) if self._count else b""
        return np.frombuffer(buffer, self.dtype, self._count, self._offset if self._count else 0)

    def count_up_to(self, value: int) -> int:
        """How many items of a sorted array are at most `value`."""
        return int(np.searchsorted(self._items(), value, "right"))

    def read(self, start: int, stop: int) -> np.ndarray:
        """A copy, for passes over the whole array: mapped pages would stay in the process's resident size."""
        return np.fromfile(self.path, self.dtype, stop - start, offset=self._offset + start * self.dtype.itemsize)

    def take(self, positions: np.ndarray) -> np.ndarray:
        """The items at `positions`, through a mapping that ends with the call, for the same reason."""
        return np.array(np.memmap(self.path, self.dtype, "r", self._offset, (self._count,))[positions])


def ranges(start: int, stop: int, size: int = CHUNK) -> Iterator[tuple[int, int]]:
    return ((first, min(first + size, stop)) for first in range(start, stop, size))


# A mapping holds a file descriptor, and a corpus may have more shards than a process may have descriptors.
@functools.lru_cache(maxsize=128)
def _map(path: Path, inode: int, size: int) -> mmap.mmap:
    try:
        with open(path, "rb") as file:
            if file.seek(0, 2) == size:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        pass
    raise DataError(f"{path} was changed or removed while in use. Start again.")
