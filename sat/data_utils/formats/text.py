"""Reads a file as a stream of bytes, lines or blocks of text, whether or not it is gzipped."""

import gzip
import io
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from tqdm import tqdm

from sat.errors import DataError, printable
from sat.files import encoding_of

#: The longest line, in characters, and the longest binary record, in bytes.
MAX_RECORD = 64 << 20
_BLOCK = 1 << 14  # characters
#: A NUL, or one of the surrogates that stand for bytes that could not be decoded.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def is_gzip(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(3) == b"\x1f\x8b\x08"


class _FileWithProgress(io.FileIO):
    """A raw file that advances a progress bar as it is read."""

    bar: tqdm

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        self.bar.update(count or 0)
        return count


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading bytes, and decompress it if it is gzipped. On a terminal, a slow read shows a bar."""
    name, size = printable(path.name), path.stat().st_size
    with (
        _FileWithProgress(path) as raw,
        tqdm(desc=name, total=size, unit="B", unit_scale=True, disable=None, leave=False, delay=0.5) as bar,
    ):
        raw.bar = bar
        file = io.BufferedReader(raw, 1 << 16)
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file) if is_gzip(path) else file)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{path}: the gzip stream is cut short or damaged ({error}). Copy it again.") from None


def read_blocks(path: Path) -> Iterator[str]:
    r"""Yield a file's text in blocks of a fixed size, with every line ending converted to `\n`."""
    line = 1
    with _open_text(path) as file:
        while block := file.read(_BLOCK):
            _check_decoded(block, path, line)
            line += block.count("\n")
            yield block


def read_lines(path: Path) -> Generator[tuple[int, str], None, None]:
    r"""Yield the number of each line of a text file, counting from 1, and the line with its `\n`."""
    with _open_text(path) as file:
        number = 0
        while line := file.readline(MAX_RECORD + 1):
            number += 1
            if len(line) > MAX_RECORD:
                raise DataError(f"{path}, line {number} is over the limit of {MAX_RECORD:,} characters. Split it.")
            _check_decoded(line, path, number)
            yield number, line


@contextmanager
def _open_text(path: Path) -> Iterator[IO[str]]:
    with open_bytes(path) as file:
        encoding = encoding_of(file.read(4))
        file.seek(0)
        try:
            # Invalid UTF-8 comes through as surrogates, so that `_check_decoded` can name the line.
            yield io.TextIOWrapper(file, encoding, "surrogateescape")
        except UnicodeDecodeError:
            raise DataError(f"{path} is marked as {encoding.upper()} but is not. Save it as UTF-8.") from None


def _check_decoded(text: str, path: Path, first_line: int) -> None:
    """Raise if `text`, which starts on line `first_line` of the file, holds a NUL or bytes that are not UTF-8."""
    found = _NOT_TEXT.search(text)
    if found:
        line = first_line + text.count("\n", 0, found.start())
        cause = "there is a NUL byte, as in UTF-16 or a binary file" if found[0] == "\0" else "this is not UTF-8 text"
        raise DataError(f"{path}, line {line}: {cause}. Save the file as UTF-8.")
