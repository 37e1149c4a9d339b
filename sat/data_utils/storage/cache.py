"""The on-disk cache of what is derived from data files: token ids, indexes and digests."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from sat.checkpoint.staging import staged
from sat.data_utils.storage.mapped import Mapped
from sat.errors import DataError
from sat.paths import user_path
from sat.resources.disk import read_json
from sat.resources.home import home_folder

# Raise it when the same input would give other files.
_VERSION = 2
_MANIFEST = "entry.json"
# Below this size, hashing again costs little, and catches an edit within one tick of the file system's clock.
_REMEMBER_FROM = 32 << 20


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Entry:
    folder: Path
    facts: dict[str, Any]

    def array(self, name: str, dtype: str = "<i8") -> Mapped:
        return Mapped(self.folder / name, dtype)


class Cache:
    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        base = home_folder(None) / ".data-cache" if folder is None else user_path(folder).absolute()
        self._root = base / f"v{_VERSION}"

    def entry(self, kind: str, key: Any, build: Callable[[Path], dict[str, Any]]) -> Entry:
        """The entry for `key`. If there is none, one process calls `build` to fill a folder, and the others wait."""
        folder = self._root / f"{kind}-{digest_of(key)}"
        if found := _intact(folder):
            return found
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except OSError as error:
            raise DataError(
                f"The data cache {self._root} cannot be written ({error.strerror}). "
                "Set SAT_HOME, or pass cache_dir, to a folder that can."
            ) from error
        try:
            if found := _intact(folder):
                return found
            shutil.rmtree(folder, ignore_errors=True)
            with staged(folder) as stage:
                facts = build(stage)
                manifest = {"facts": facts, "sizes": {path.name: path.stat().st_size for path in stage.iterdir()}}
                (stage / _MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
            return Entry(folder, facts)
        finally:
            lock.release()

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


def _intact(folder: Path) -> Entry | None:
    try:
        manifest = read_json(folder / _MANIFEST)
        if manifest and all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items()):
            return Entry(folder, manifest["facts"])
    except (OSError, KeyError):
        pass
    return None
