"""The on-disk cache of what is derived from data files: token ids, indexes and digests."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sat.data_utils.storage.entries import MANIFEST, Entry, intact_facts, seal
from sat.data_utils.storage.eviction import Lease, evict, private_lock, size_bound, size_on_disk
from sat.errors import DataError, named_if_full
from sat.files import user_path
from sat.resources.lookup import home_folder

# Raise it when the same input would give other files.
_VERSION = 3
# Below this size, hashing again costs little, and catches an edit within one tick of the file system's clock.
_REMEMBER_FROM = 32 << 20


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Cache:
    """Only its owner can read it, since tokens give away the text. Users who share a folder each have their own."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        base = home_folder(None) / ".data-cache" if folder is None else user_path(folder).absolute()
        user = 0 if os.name == "nt" else os.geteuid()
        self._root = base / f"v{_VERSION}-user{user}"
        self._bound = size_bound()
        self._lease: Lease | None = None
        self._room = 0.0  # bytes that may be written before the cache's size is measured again

    def entry(self, kind: str, key: Any, build: Callable[[Path], dict[str, Any]]) -> Entry:
        """The entry for `key`. If it is absent or damaged, one process calls `build` on a folder while others wait."""
        folder = self._root / f"{kind}-{digest_of(key)}"
        try:
            self._lease = self._lease or self._open()
            self._lease.add(folder.name)
        except OSError as error:
            if (facts := intact_facts(folder)) is not None:  # a full cache may be read-only
                return Entry(folder, facts, None)
            raise DataError(
                f"The data cache {self._root} cannot be written ({error.strerror}). "
                "Set SAT_HOME, or pass cache_dir, to a folder that can."
            ) from error
        facts = intact_facts(folder)
        if facts is None:
            with private_lock(folder.with_suffix(".lock")):
                facts = intact_facts(folder)
                if facts is None:
                    facts = self._build(folder, build)
        os.utime(folder)  # eviction goes by this date
        return Entry(folder, facts, self._lease)

    def _open(self) -> Lease:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._root.stat().st_mode & 0o077:
            self._root.chmod(0o700)
        for earlier in (self._root.with_name(f"v{version}") for version in range(1, _VERSION)):
            with suppress(OSError):  # it may be another user's
                if any(earlier.glob(f"*-*/{MANIFEST}")):
                    earlier.chmod(0o700)
        return Lease(self._root)

    def _build(self, folder: Path, build: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
        stage = folder.with_suffix(".new")
        shutil.rmtree(stage, ignore_errors=True)
        try:
            stage.mkdir(mode=0o700)
            facts = build(stage)
            seal(stage, facts)
            # File by file and the manifest last, so that a job which reads a damaged entry never finds a file gone.
            folder.mkdir(mode=0o700, exist_ok=True)
            for path in sorted(stage.iterdir(), key=lambda path: path.name == MANIFEST):
                path.replace(folder / path.name)
        except OSError as error:
            raise named_if_full(error, folder)  # noqa: B904
        finally:
            shutil.rmtree(stage, ignore_errors=True)
        self._room -= size_on_disk(folder)
        if self._room < 0:
            self._room = evict(self._root, self._bound)
        return facts

    def digest(self, path: Path) -> str:
        """Of the file's content. A large file is read again only when its size or dates change."""
        status = path.stat()
        if status.st_size < _REMEMBER_FROM:
            return file_digest(path)
        stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return str(self.entry("digest", stamp, lambda _: {"digest": file_digest(path)}).facts["digest"])


def file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
