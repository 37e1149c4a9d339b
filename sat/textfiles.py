"""Small text and JSON files, as editors and shells really save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from sat.errors import CheckpointError

_MAX_BYTES = 64 << 20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
#: What copying leaves in a file, and what an editor hardly shows.
_STRAYS = {
    "```": "Remove the code fence, ```, that was copied with it.",
    "\u00a0": "There is a no-break space, as in text copied from a web page. Type a plain space in its place.",
    "version https://git-lfs": "It is a Git LFS pointer. Fetch the file with `git lfs pull`.",
}


def read_text(path: Path, limit: int = _MAX_BYTES) -> str:
    if path.stat().st_size > limit:
        raise CheckpointError(f"{path} is larger than {limit >> 20} MiB, the limit for a file of this kind.")
    return decode_text(path.read_bytes(), str(path))


def encoding_of(head: bytes) -> str:
    """UTF-8, or UTF-16 or UTF-32 if it is marked so."""
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8-sig")


def decode_text(data: bytes, place: str) -> str:
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CheckpointError(f"{place}, line {line}: this is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path, limit: int = _MAX_BYTES) -> dict[str, Any]:
    """The JSON object in the file."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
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
        content = json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{path}, line {error.lineno}, column {error.colno}: {why_not_json(error)}") from None
    except CheckpointError:
        raise
    except ValueError:
        raise CheckpointError(f"{path} holds a number of thousands of digits. Check the file.") from None
    except RecursionError:
        raise CheckpointError(f"{path} is nested too deeply to be a config.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold one JSON object, {{...}}, but holds a {type(content).__name__}.")
    return content


def why_not_json(error: json.JSONDecodeError) -> str:
    usual = "JSON takes straight double quotes, and no comments or trailing commas."
    if "escape" in error.msg:
        usual = "Write each backslash twice, or use / in a path."
    advice = next((advice for stray, advice in _STRAYS.items() if error.doc.startswith(stray, error.pos)), usual)
    return f"this is not valid JSON ({error.msg}). {advice}"


def stray_in(text: str) -> str | None:
    """What to do about something that was copied into text that does not parse, if there is any."""
    return next((advice for stray, advice in _STRAYS.items() if stray in text), None)


def write_json(content: Any, path: Path) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
