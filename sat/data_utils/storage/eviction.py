"""Keeps the data cache within its size bound, without deleting what a running job reads.

A job lists the entries that it uses in a lease, on which it holds a lock. The system frees that lock when the job
ends, however it ends. Adding to a lease and evicting both take the cache's own lock, so neither overtakes the other.
"""

import math
import os
import re
import shutil
import uuid
import weakref
from collections import defaultdict
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from sat.errors import ConfigError

_DEFAULT_GB = 50
_ENTRY = re.compile(r"[a-z]+-[0-9a-f]{32}")
_FILE_OVERHEAD = 4096  # bytes; even an empty file takes room, and so the number of entries is bounded too
# Evicting a little more than is needed saves a scan of the cache after each of a corpus's many files.
_EVICT_DOWN_TO = 0.9


def private_lock(path: Path) -> BaseFileLock:
    return FileLock(path, mode=0o600, thread_local=False)


class Lease:
    """Protects entries from eviction for as long as this object exists."""

    def __init__(self, root: Path) -> None:
        self._root, self._names = root, set[str]()
        (root / "leases").mkdir(mode=0o700, exist_ok=True)
        self._path = root / "leases" / f"{uuid.uuid4().hex}.txt"
        lock = private_lock(self._path.with_suffix(".lock"))
        with private_lock(root / "lock"):
            _leased_entries(root)  # so that the leases of ended jobs do not pile up
            lock.acquire()
            self._path.touch(mode=0o600)
        weakref.finalize(self, _release, lock, os.getpid())

    def add(self, name: str) -> None:
        if name in self._names:
            return
        with private_lock(self._root / "lock").acquire(poll_interval=0.002), open(self._path, "a") as file:
            file.write(name + "\n")
        self._names.add(name)

    def __deepcopy__(self, memo: Any) -> "Lease":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickles as None: a loader's worker is covered by the lease of the process that started it."""
        return type(None), ()


def _release(lock: BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker shares its parent's lock
        lock.release()


def size_bound() -> float:
    """In bytes."""
    text = os.environ.get("SAT_DATA_CACHE_GB") or str(_DEFAULT_GB)
    try:
        if float(text) >= 0:
            return float(text) * 1e9
    except ValueError:
        pass
    raise ConfigError(f"SAT_DATA_CACHE_GB must be a number of gigabytes, not {text!r}. Unset it to get {_DEFAULT_GB}.")


def evict(root: Path, bound: float) -> float:
    """Delete unused entries, the least recently used first, if the cache is over `bound`.

    Returns how many more bytes may be written before another call could have something to do.
    """
    with private_lock(root / "lock"):
        in_use = _leased_entries(root)
        parts: dict[str, list[Path]] = defaultdict(list)  # an entry's folder, its lock and any unfinished build
        for path in root.iterdir():
            if _ENTRY.fullmatch(path.stem):
                parts[path.stem].append(path)
        sizes = {name: sum(map(size_on_disk, paths)) for name, paths in parts.items()}
        total = sum(sizes.values())
        if total <= bound:
            return bound - total
        for name in sorted(parts.keys() - in_use, key=lambda name: _last_use(root / name)):
            for path in parts[name]:
                _remove(path)
            total -= sizes[name]
            if total <= _EVICT_DOWN_TO * bound:
                return bound - total
        return math.inf  # all that is left is in use


def size_on_disk(path: Path) -> int:
    """Of a file, or of a folder of files."""
    try:
        files = list(path.iterdir()) if path.is_dir() else [path]
        return sum(max(file.stat().st_size, _FILE_OVERHEAD) for file in files)
    except FileNotFoundError:  # another process has just finished building it
        return 0


def _leased_entries(root: Path) -> set[str]:
    """The names in the leases of running jobs. Other leases are deleted."""
    names: set[str] = set()
    for path in (root / "leases").glob("*.txt"):
        try:
            with private_lock(path.with_suffix(".lock")).acquire(timeout=0):
                path.unlink()
            path.with_suffix(".lock").unlink(missing_ok=True)
        except Timeout:
            names.update(path.read_text().split())
    return names


def _last_use(folder: Path) -> int:
    return folder.stat().st_mtime_ns if folder.exists() else 0


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
