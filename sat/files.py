"""Paths as users type them, and the reading and writing of single files.

Every module reads text and JSON, and replaces a file, through the functions here. To replace the content of a whole
folder at once, see `sat.checkpoint.staging`.
"""

import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from sat.errors import CheckpointError

_MAX_BYTES = 64 << 20


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with a leading `~` or `~user` expanded.

    Unlike `Path.expanduser`, this does not raise for a file that is merely named like `~old`.
    """
    return Path(os.path.expanduser(path))


def split_existing(path: Path) -> tuple[Path, tuple[str, ...]]:
    """Split `path` into its longest prefix that exists on disk, and the parts that follow it.

    Callers treat only the remaining parts as a glob, so the brackets in `runs [v2]/*.txt` are taken literally.
    """
    root = next((place for place in (path, *path.parents) if os.path.exists(place)), Path())
    return root, path.parts[len(root.parts) :]


def absolute(path: Path) -> Path:
    """Return an absolute path that has no `..` in it, without following a final symlink.

    `os.path.abspath` would be wrong here: it turns `link/..` into `.`, and not into the parent of the link's target.
    """
    if path.name == "..":
        return path.resolve()
    if ".." in path.parts:
        return path.parent.resolve() / path.name
    return path.absolute()


def encoding_of(head: bytes) -> str:
    """Return the codec for text that starts with `head`: the one that its byte-order mark names, or else UTF-8."""
    codec = json.detect_encoding(head)
    # Without a mark, json infers UTF-16 or UTF-32 from zero bytes, which would make a binary file read as text.
    return "utf-8" if codec.endswith(("-le", "-be")) else codec


def decode_text(data: bytes, place: str) -> str:
    """Decode UTF-8, or UTF-16 or UTF-32 with a byte-order mark. `place` names the source in the error."""
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CheckpointError(f"{place}, line {line}: this is not UTF-8 text. Save it as UTF-8.") from None


def read_text(path: Path, limit: int = _MAX_BYTES) -> str:
    """Return the text of a file, refusing one of more than `limit` bytes. Line endings are left as they are."""
    if path.stat().st_size > limit:
        raise CheckpointError(f"{path} is larger than {limit >> 20} MiB, the limit for a file of this kind.")
    return decode_text(path.read_bytes(), str(path))


def read_json(path: Path, limit: int = _MAX_BYTES) -> dict[str, Any]:
    """Return the JSON object in a file, or raise a `CheckpointError` that says where and why it is not one.

    A key that appears twice with different values is an error, since `json` would silently keep the last.
    """

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values and values[key] != value:
                raise CheckpointError(f"{path} sets {key!r} twice, to {values[key]!r} and {value!r}. Keep one.")
            values[key] = value
        return values

    text = read_text(path, limit)
    if not text.strip():
        raise CheckpointError(f"{path} is empty. Copy it or write it again.")
    try:
        content = json.loads(text, object_pairs_hook=without_conflicts)
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{path}, line {error.lineno}, column {error.colno}: {why_not_json(error)}") from None
    except CheckpointError:
        raise
    except ValueError:  # Python refuses to convert an integer of more than 4,300 digits
        raise CheckpointError(f"{path} holds a number of thousands of digits. Check the file.") from None
    except RecursionError:
        raise CheckpointError(f"{path} is nested too deeply to be a config.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold one JSON object, {{...}}, but holds a {type(content).__name__}.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or `{}` if there is no such file. A damaged file is still an error."""
    return read_json(path) if path.is_file() else {}


def read_json_or_empty(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or `{}` if it is missing or damaged. Use it for records that can be rebuilt."""
    try:
        return read_json(path)
    except (OSError, CheckpointError):
        return {}


def why_not_json(error: json.JSONDecodeError) -> str:
    """Word a JSON syntax error, quoting the text where parsing stopped so that invisible characters show."""
    found = error.doc[error.pos : error.pos + 24]
    return (
        f"this is not valid JSON ({error.msg.removesuffix(' at')}, at {found!r}). "
        "JSON takes straight double quotes, and no comments or trailing commas."
    )


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` when the block ends without an error.

    A reader sees the old content or the new, never a part, even if the process is killed or the power fails. Of two
    writes that overlap, either may win. Missing parent folders are created.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name}.sat-"
    others = list(path.parent.glob(glob.escape(prefix) + "*"))  # from writers that were killed, or are still at work
    temporary = path.with_name(prefix + os.urandom(4).hex())
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            os.replace(temporary, path)
        except FileNotFoundError:
            if not path.exists():  # otherwise an overlapping write has won, and deleted this one's file
                raise
        for other in others:
            with suppress(OSError):
                other.unlink()
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace the file at `path` atomically with `text`, encoded as UTF-8."""
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(content: Any, path: Path) -> None:
    """Replace the file at `path` atomically with `content`, as indented JSON."""
    write_text(path, json.dumps(content, indent=2) + "\n")
