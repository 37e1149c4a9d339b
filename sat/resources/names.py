"""Telling a path from a model's name, and wording the error when it is neither."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from sat.errors import ModelNotFoundError
from sat.files import absolute, user_path

_PART = r"\w(?:[\w.-]{0,94}\w)?"


def is_model_name(name: str) -> bool:
    """Whether this is 'name' or 'org/name' by the hub's rules, which also keep it inside SAT_HOME."""
    return bool(re.fullmatch(f"({_PART}/)?{_PART}", name)) and not re.search(r"--|\.\.|\.git$", name)


def existing_folder(name: str | os.PathLike[str]) -> Path | None:
    """The folder at this path, or None if nothing is there."""
    path = os.path.expanduser(name)
    if os.path.isfile(path):
        file = Path(path).absolute()
        folder = file.parent.parent if file.name.startswith("mp_rank_") else file.parent
        fix = "Unzip it and pass the folder." if file.suffix == ".zip" else f"Pass the folder instead: {folder}"
        raise ModelNotFoundError(f"{file} is a file, but a model is a folder. {fix}")
    return Path(path).absolute() if os.path.isdir(path) else None


def missing_path(name: str | os.PathLike[str], has_url: bool) -> ModelNotFoundError:
    """The error for something that cannot be a model's name and is no folder either."""
    text = os.fspath(name)
    if not text.strip():
        return ModelNotFoundError("The model's name is empty. Pass a folder, or a name such as 'gpt2'.")
    if "://" in text or re.match(r"https?:", text):  # not echoed, as it may hold credentials
        return ModelNotFoundError(
            "A URL is not a model's name. For a zip archive pass a name of your choice and url=; "
            "for a hub repository pass 'org/name'."
        )
    message = f"There is no folder {absolute(user_path(text))}.{suggestion(text)}"
    if has_url or not (os.path.isabs(text) or text.startswith((".", "~"))):
        message += (
            " It was taken as a path: a name to download is a str such as 'name' or 'org/name', "
            "of letters, digits, '_', '-' and '.'."
        )
    return ModelNotFoundError(message)


def suggestion(name: str, roots: Iterable[Path] = (), known: Iterable[str] = ()) -> str:
    """A "did you mean" from the folders beside `name`, here and under `roots`, and from the `known` names."""
    parent, leaf = os.path.split(name.rstrip("/" + os.sep))
    spellings = {other.rpartition("/")[2].lower(): other for other in known}
    for root in (*roots, Path()):
        with contextlib.suppress(OSError, ValueError), os.scandir(root / os.path.expanduser(parent)) as children:
            spellings |= {child.name.lower(): os.path.join(parent, child.name) for child in children if child.is_dir()}
    # Only last parts are compared, or a long shared parent would make every sibling look alike.
    candidates = [key for key, spelling in spellings.items() if spelling != name and not key.startswith(".")]
    matches = difflib.get_close_matches(leaf.lower(), candidates, n=1, cutoff=0.7)
    return f" Did you mean {spellings[matches[0]]!r}?" if matches else ""
