"""Reads files a part at a time: gzipped or not, and text in the ways that editors save it."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, cast

from tqdm import tqdm

from sat.errors import DataError
from sat.files import encoding_of, why_not_json

#: The longest line, in characters, or record, in bytes.
MAX_RECORD = 64 << 20
_BLOCK = 1 << 14
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def is_gzip(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(3) == b"\x1f\x8b\x08"


class _Watched(io.FileIO):
    """Moves a progress bar as it is read."""

    bar: Any

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        self.bar.update(count or 0)
        return count


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The content, unzipped. A read that takes a while shows its progress on a terminal."""
    options: dict[str, Any] = {"unit": "B", "unit_scale": True, "disable": None, "leave": False, "delay": 0.5}
    with _Watched(path) as raw, tqdm(desc=path.name, total=path.stat().st_size, **options) as raw.bar:
        file = io.BufferedReader(raw, 1 << 16)
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file) if is_gzip(path) else file)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{path}: the gzip stream is cut short or damaged ({error}). Copy it again.") from None


@contextmanager
def _open_text(path: Path) -> Iterator[IO[str]]:
    with open_bytes(path) as file:
        encoding = encoding_of(file.read(4))
        file.seek(0)
        try:
            # Bad bytes come through as surrogates, so that the message can name their line.
            yield io.TextIOWrapper(file, encoding, "surrogateescape")
        except UnicodeDecodeError:
            raise DataError(f"{path} is marked as {encoding.upper()} but is not. Save it as UTF-8.") from None


def _check_text(text: str, path: Path, line: int) -> None:
    if found := _NOT_TEXT.search(text):
        line += text.count("\n", 0, found.start())
        cause = "there is a NUL byte, as in UTF-16 or a binary file" if found[0] == "\0" else "this is not UTF-8 text"
        raise DataError(f"{path}, line {line}: {cause}. Save the file as UTF-8.")


def text_blocks(path: Path) -> Iterator[str]:
    """The text, in blocks that end anywhere. Every kind of line end becomes a line feed."""
    line = 1
    with _open_text(path) as file:
        while block := file.read(_BLOCK):
            _check_text(block, path, line)
            line += block.count("\n")
            yield block


def lines(path: Path) -> Generator[tuple[int, str], None, None]:
    """Each line's number, from 1, and its text with its line feed."""
    with _open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise DataError(f"{path}, line {number} is over the limit of {MAX_RECORD:,} characters. Split it.")
            _check_text(line, path, number)
            yield number, line


def json_lines(path: Path) -> Generator[tuple[int, dict[str, Any]], None, None]:
    """The object on each line that is not blank, with the line's number.

    Keys are trimmed and put in lower case, unless that would make two of them the same.
    """
    for number, line in lines(path):
        # Files that were joined with `cat` have a byte-order mark at each seam.
        if line := line.lstrip("\ufeff").strip():
            yield number, _parse(line, f"{path}, line {number}")


def first_record(path: Path) -> tuple[int, dict[str, Any]]:
    with closing(json_lines(path)) as records:
        for record in records:
            return record
    raise DataError(f"{path} has only blank lines. Remove it, or write it again.")


def _parse(line: str, place: str) -> dict[str, Any]:
    fix = 'JSONL has one whole object, {"key": ...}, on each line'
    if line.startswith("["):
        raise DataError(f"{place}: this is a JSON list. {fix}. To convert a list of objects: jq -c '.[]' FILE")
    try:
        record = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise DataError(f"{place}, column {error.colno}: {why_not_json(error)} {fix}.") from None
    except RecursionError:
        raise DataError(f"{place} is nested too deeply to be a record. {fix}.") from None
    except ValueError as error:
        raise DataError(f"{place}: {error}") from None
    if not isinstance(record, _Object):
        raise DataError(f"{place} holds a {type(record).__name__}. {fix}.")
    for key, value in record.pairs:
        if record[key] is not value and record[key] != value:
            raise DataError(f"{place} sets {key!r} twice, to different values. Keep one.")
    fields = {key.strip().lower(): value for key, value in record.items()}
    return fields if len(fields) == len(record) else record


class _Object(dict[str, Any]):
    """A JSON object that remembers repeated keys."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


_DECODER = json.JSONDecoder(object_pairs_hook=_Object)
