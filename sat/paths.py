"""Paths as users type them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """With a leading `~` or `~user` expanded. Unlike in `Path.expanduser`, a name such as `~old` is only a name."""
    return Path(os.path.expanduser(path))


def split_existing(path: Path) -> tuple[Path, tuple[str, ...]]:
    """The longest start that exists, and the parts after it. Only those can be a glob: `runs [v2]/*.txt`."""
    root = next((place for place in (path, *path.parents) if os.path.exists(place)), Path())
    return root, path.parts[len(root.parts) :]


def absolute(path: Path) -> Path:
    """Without any `..`. After a link that leads where the system goes, which is not where `abspath` does."""
    if path.name == "..":
        return path.resolve()
    return path.parent.resolve() / path.name if ".." in path.parts else path.absolute()
