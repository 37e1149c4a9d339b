"""Reads the objects of a JSONL file, or of a file that holds one JSON array, one at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sat.data_utils.formats import text
from sat.errors import DataError
from sat.files import why_not_json

_NOT_SPACE = re.compile(r"[^ \t\n]")
#: A number, a keyword or an escape that is cut in two fails within this many characters of the cut.
_LONGEST_TOKEN = 16


def read_jsonl(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the number of each line that is not blank, counting from 1, and the JSON object on it."""
    fix = 'JSONL has one whole object, {"key": ...}, on each line'
    for number, line in text.read_lines(path):
        line = line.lstrip("\ufeff").strip()  # files joined with `cat` have a byte-order mark at each join
        if not line:
            continue
        place = f"{path}, line {number}"
        try:
            value = _DECODER.decode(line)
        except json.JSONDecodeError as error:
            raise DataError(f"{place}, column {error.colno}: {why_not_json(error)} {fix}.") from None
        except RecursionError:
            raise DataError(f"{place} is nested too deeply to be a record. {fix}.") from None
        except ValueError as error:
            raise DataError(f"{place}: {error}") from None
        if not isinstance(value, _JsonObject):
            raise DataError(f"{place} holds a {type(value).__name__}. {fix}.")
        value.check_repeated_keys(place)
        yield number, value


def read_array(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the objects of the JSON array in a file. Only about one of them is in memory at a time."""
    cursor = _Cursor(path)
    cursor.expect("[", "a JSON array starts with [")
    number = 0
    while cursor.peek() != "]":
        if number:
            cursor.expect(",", "an object should be followed by a comma, or by the ] that ends the array")
        if cursor.peek() != "{":
            raise cursor.error('each item of the array should be an object, {"key": ...}, with no comma after the last')
        yield cursor.read_object(f"{path}, item {number} (counting from 0)")
        number += 1
    cursor.expect("]", "the array should end")
    if cursor.peek():
        raise cursor.error("more follows the end of the array. Keep one array, or one object on each line")


class _Cursor:
    """A position in a text file, with a buffer of the text that follows it."""

    def __init__(self, path: Path) -> None:
        self._path, self._blocks = path, text.read_blocks(path)
        self._buffer, self._position = "", 0
        #: Where the buffer starts in the file.
        self._line, self._column = 1, 1

    def peek(self) -> str:
        """Move past white space, and return the next character, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def expect(self, character: str, problem: str) -> None:
        """Move past the next character, or raise an error that says `problem` if it is not `character`."""
        if self.peek() != character:
            raise self.error(problem)
        self._position += 1

    def read_object(self, place: str) -> dict[str, Any]:
        """Parse the object that starts here, and move past it. `place` names it in errors."""
        too_long = f"{place} is over the limit of {text.MAX_RECORD:,} characters. Split it."
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                if error.pos < len(self._buffer) - _LONGEST_TOKEN and not error.msg.startswith("Unterminated"):
                    raise DataError(f"{self._place(error.pos)}: {why_not_json(error)}") from None
                if len(self._buffer) - self._position > text.MAX_RECORD:
                    raise DataError(too_long) from None
                if not self._read_more():
                    raise DataError(f"{self._place(error.pos)}: {why_not_json(error)} Is the file cut short?") from None
            except RecursionError:
                raise DataError(f"{place} is nested too deeply to be a record. Check the file.") from None
            except ValueError as error:
                raise DataError(f"{place}: {error}") from None
        if end - self._position > text.MAX_RECORD:
            raise DataError(too_long)
        self._position = end
        value.check_repeated_keys(place)
        return value

    def error(self, problem: str) -> DataError:
        """Return an error about the text that starts here."""
        found = self._buffer[self._position : self._position + 24]
        if not found:
            return DataError(f"{self._place(self._position)}: the file ends inside its array. Copy it again.")
        return DataError(f"{self._place(self._position)}, at {found!r}: {problem}.")

    def _read_more(self) -> bool:
        """Drop the text that is parsed, and at least double the rest. At the end of the file, return False.

        An object is parsed again from its start after each call, so doubling keeps the time linear.
        """
        rest = self._buffer[self._position :]
        blocks, size = [], 0
        for block in self._blocks:
            blocks.append(block)
            size += len(block)
            if size >= len(rest) or size + len(rest) > text.MAX_RECORD:
                break
        if blocks:
            self._line, self._column = self._line_and_column(self._position)
            self._buffer, self._position = "".join([rest, *blocks]), 0
        return bool(blocks)

    def _line_and_column(self, position: int) -> tuple[int, int]:
        newlines = self._buffer.count("\n", 0, position)
        if newlines:
            return self._line + newlines, position - self._buffer.rfind("\n", 0, position)
        return self._line, self._column + position

    def _place(self, position: int) -> str:
        line, column = self._line_and_column(position)
        return f"{self._path}, line {line}, column {column}"


class _JsonObject(dict[str, Any]):
    """A JSON object that also keeps its key-value pairs, since a dict silently drops a key that is repeated."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs

    def check_repeated_keys(self, place: str) -> None:
        for key, value in self.pairs:
            if self[key] is not value and self[key] != value:
                raise DataError(f"{place} sets {key!r} twice, to different values. Keep one.")


_DECODER = json.JSONDecoder(object_pairs_hook=_JsonObject)
