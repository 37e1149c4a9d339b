"""Small disk chores."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from sat.errors import DownloadError


def read_json(path: Path) -> dict[str, Any] | None:
    """The JSON object in a file, or None if the file is absent or holds something else."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def write_atomically(path: Path, text: str) -> None:
    """Write a small file so that a reader sees the old text or the new, never a part."""
    with replacing(path) as file:
        file.write(text.encode())


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def require_space(folder: Path, size: int, purpose: str) -> None:
    """Refuse at the start a write that would fill the disk at the end."""
    free = shutil.disk_usage(folder).free
    if size > free:
        raise DownloadError(
            f"{purpose} needs {size / 1e6:,.0f} MB, but {folder} has {free / 1e6:,.0f} MB free. "
            "Free some space, or point SAT_HOME at a larger disk."
        )
