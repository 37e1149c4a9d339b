"""Small text and JSON files, as editors and shells really save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from sat.errors import CheckpointError

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "chat_template.jinja",
)
#: What goes wherever a model's weights go: in a download, a save or a conversion.
COMPANION_FILES = ("generation_config.json", "preprocessor_config.json", *TOKENIZER_FILES)
_MAX_BYTES = 64 << 20


def read_text(path: Path, limit: int = _MAX_BYTES) -> str:
    if path.stat().st_size > limit:
        raise CheckpointError(f"{path} is larger than {limit >> 20} MiB, the limit for a file of this kind.")
    return decode_text(path.read_bytes(), str(path))


def decode_text(data: bytes, place: str) -> str:
    """UTF-8, or UTF-16 if it is marked so."""
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CheckpointError(f"{place}, line {line}: this is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in the file."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values and values[key] != value:
                raise CheckpointError(f"{path} sets {key!r} twice, to {values[key]!r} and {value!r}. Keep one.")
            values[key] = value
        return values

    text = read_text(path)
    try:
        content = json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise CheckpointError(
            f"{path}, line {error.lineno}, column {error.colno}: this is not valid JSON ({error.msg}). "
            "JSON takes straight double quotes, and no comments or trailing commas."
        ) from None
    except CheckpointError:
        raise
    except ValueError:
        raise CheckpointError(f"{path} holds a number of thousands of digits. Check the file.") from None
    except RecursionError:
        raise CheckpointError(f"{path} is nested too deeply to be a config.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold one JSON object, {{...}}, but holds a {type(content).__name__}.")
    return content


def write_json(content: Any, path: Path) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
