"""The on-disk cache of what is computed from data files: token ids, indexes and file hashes.

The cache has a size bound, and evicts its least recently used entries. To protect the entries that it reads, a job
lists them in a lease file on which it holds a lock. The operating system frees that lock however the job ends.
Adding to a lease and evicting both take the cache's own lock, so the two cannot race.
"""

import hashlib
import json
import math
import os
import re
import shutil
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from sat.data_utils.storage.arrays import MANIFEST, Entry, read_metadata, seal_entry
from sat.errors import ConfigError, DataError, named_if_full
from sat.files import user_path
from sat.resources.lookup import home_folder

# The layout of the cache's folders and manifests. Each version has a root folder of its own.
_VERSION = 3
# Part of every entry's key. Raise it whenever a reader would give other results for the same file and settings, so
# that no stale entry is served. The old entries are then evicted like any others.
_READER_VERSION = 5
# A smaller file is hashed on every use. That is cheap, and catches an edit that left its modification time unchanged.
_REMEMBER_FROM = 32 << 20
_DEFAULT_GB = 50
_ENTRY = re.compile(r"[a-z]+-[0-9a-f]{32}")
_FILE_OVERHEAD = 4096  # bytes; even an empty file takes room, and so the number of entries is bounded too
# Evicting a little extra avoids a scan of the cache after every file of a large corpus.
_EVICT_DOWN_TO = 0.9


def digest_of(*parts: object) -> str:
    """Return a hash of JSON-serialisable values, as 32 hex digits. It is the same on every machine and release."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Cache:
    """The current user's data cache, under `folder` or by default under `$SAT_HOME/.data-cache`.

    Only its owner can read it, because token ids give away the text. Users who share `folder` get a subfolder each.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        base = home_folder(None) / ".data-cache" if folder is None else user_path(folder).absolute()
        user = 0 if os.name == "nt" else os.geteuid()
        self._root = base / f"v{_VERSION}-user{user}"
        self._bound = _size_bound()
        self._lease: Lease | None = None
        self._bytes_left = 0.0  # bytes that may be written before the cache's size is measured again

    def entry(self, kind: str, key: object, build: Callable[[Path], dict[str, Any]]) -> Entry:
        """Return the entry for `key`, building it first if it is missing or damaged.

        `build` writes array files into the folder that it is given, and returns JSON metadata. Only one process calls
        it, while the others wait. `key` must cover everything that the result depends on.
        """
        folder = self._root / f"{kind}-{digest_of(_READER_VERSION, key)}"
        try:
            self._lease = self._lease or self._open()
            self._lease.add(folder.name)
        except OSError as error:
            metadata = read_metadata(folder)
            if metadata is not None:  # a read-only cache still serves the entries that it has
                return Entry(folder, metadata, None)
            raise DataError(
                f"The data cache {self._root} cannot be written ({error.strerror}). "
                "Set SAT_HOME, or pass cache_dir, to a folder that can."
            ) from error
        metadata = read_metadata(folder)
        if metadata is None:
            with _private_lock(folder.with_suffix(".lock")):
                metadata = read_metadata(folder)
                if metadata is None:
                    metadata = self._build(folder, build)
        os.utime(folder)  # marks the entry as recently used
        return Entry(folder, metadata, self._lease)

    def _open(self) -> "Lease":
        """Create the cache's private root folder, and take out a lease in it."""
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._root.stat().st_mode & 0o077:
            self._root.chmod(0o700)
        # Earlier versions left their caches readable by everyone.
        for earlier in (self._root.with_name(f"v{version}") for version in range(1, _VERSION)):
            with suppress(OSError):  # it may be another user's
                if any(earlier.glob(f"*-*/{MANIFEST}")):
                    earlier.chmod(0o700)
        return Lease(self._root)

    def _build(self, folder: Path, build: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
        """Build an entry in a staging folder, move it into place, and evict others if the cache is too large."""
        stage = folder.with_suffix(".new")
        shutil.rmtree(stage, ignore_errors=True)
        try:
            stage.mkdir(mode=0o700)
            metadata = build(stage)
            seal_entry(stage, metadata)
            # Files are replaced one by one, with the manifest last, because another job may be reading the old entry.
            folder.mkdir(mode=0o700, exist_ok=True)
            for path in sorted(stage.iterdir(), key=lambda path: path.name == MANIFEST):
                path.replace(folder / path.name)
        except OSError as error:
            raise named_if_full(error, folder)  # noqa: B904
        finally:
            shutil.rmtree(stage, ignore_errors=True)
        self._bytes_left -= _size_on_disk(folder)
        if self._bytes_left < 0:
            self._bytes_left = _evict(self._root, self._bound)
        return metadata

    def digest(self, path: Path) -> str:
        """Return the hash of a file's content. A large file is hashed again only when its size or dates change."""
        status = path.stat()
        if status.st_size < _REMEMBER_FROM:
            return file_digest(path)
        stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return str(self.entry("digest", stamp, lambda _: {"digest": file_digest(path)}).metadata["digest"])


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file, in hex."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _private_lock(path: Path) -> BaseFileLock:
    return FileLock(path, mode=0o600, thread_local=False)


class Lease:
    """A list of the cache entries that this process uses. They are not evicted while this object exists."""

    def __init__(self, root: Path) -> None:
        self._root, self._names = root, set[str]()
        (root / "leases").mkdir(mode=0o700, exist_ok=True)
        self._path = root / "leases" / f"{uuid.uuid4().hex}.txt"
        lock = _private_lock(self._path.with_suffix(".lock"))
        with _private_lock(root / "lock"):
            _leased_entries(root)  # so that the leases of ended jobs do not pile up
            lock.acquire()
            self._path.touch(mode=0o600)
        weakref.finalize(self, _release, lock, os.getpid())

    def add(self, name: str) -> None:
        """Protect the entry called `name` from eviction."""
        if name in self._names:
            return
        with _private_lock(self._root / "lock").acquire(poll_interval=0.002), open(self._path, "a") as file:
            file.write(name + "\n")
        self._names.add(name)

    def __deepcopy__(self, memo: object) -> "Lease":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as None: a data loader's worker is covered by the lease of the process that started it."""
        return type(None), ()


def _release(lock: BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker shares its parent's lock
        lock.release()


def _size_bound() -> float:
    """Return the cache's size limit in bytes, from `SAT_DATA_CACHE_GB`."""
    text = os.environ.get("SAT_DATA_CACHE_GB") or str(_DEFAULT_GB)
    try:
        if float(text) >= 0:
            return float(text) * 1e9
    except ValueError:
        pass
    raise ConfigError(f"SAT_DATA_CACHE_GB must be a number of gigabytes, not {text!r}. Unset it to get {_DEFAULT_GB}.")


def _evict(root: Path, bound: float) -> float:
    """Delete unused entries, the least recently used first, if the cache is over `bound`.

    Returns how many more bytes may be written before another call could have something to do.
    """
    with _private_lock(root / "lock"):
        in_use = _leased_entries(root)
        parts: dict[str, list[Path]] = defaultdict(list)  # an entry's folder, its lock and any unfinished build
        for path in root.iterdir():
            if _ENTRY.fullmatch(path.stem):
                parts[path.stem].append(path)
        sizes = {name: sum(map(_size_on_disk, paths)) for name, paths in parts.items()}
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


def _size_on_disk(path: Path) -> int:
    """Return the bytes that a file, or a folder of files, takes up."""
    try:
        files = list(path.iterdir()) if path.is_dir() else [path]
        return sum(max(file.stat().st_size, _FILE_OVERHEAD) for file in files)
    except FileNotFoundError:  # another process has just finished building it
        return 0


def _leased_entries(root: Path) -> set[str]:
    """Return the names of the entries that running jobs use, and delete the leases of jobs that have ended."""
    names: set[str] = set()
    for path in (root / "leases").glob("*.txt"):
        try:
            with _private_lock(path.with_suffix(".lock")).acquire(timeout=0):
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
