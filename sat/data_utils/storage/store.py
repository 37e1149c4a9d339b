"""Documents in the cache, where every format that cannot be mapped as it is goes once."""

import struct
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sat.data_utils.storage.cache import Cache, digest_of, file_digest
from sat.data_utils.storage.documents import Documents
from sat.data_utils.storage.entries import Entry
from sat.errors import DataError

_LIMIT = 1 << 31


class Piece(NamedTuple):
    """A document, or a part of one that is too long to hold at once."""

    ids: Any
    #: The line or record that it came from.
    number: int
    marks: Any = None
    is_last: bool = True


class Stored(Documents):
    def __init__(self, path: Path, entry: Entry, unit: str) -> None:
        self.path, self._unit, self._digest = path, unit, str(entry.facts["digest"])
        self.tokens = entry.array("tokens", "<i4")
        self.marks = entry.array("marks", "u1") if entry.facts["marked"] else None
        self._edges, self._numbers = entry.array("edges"), entry.array("numbers")

    def __len__(self) -> int:
        return len(self._numbers)

    def edges(self, start: int, stop: int) -> np.ndarray:
        return np.asarray(self._edges[start : stop + 1])

    def digest(self, cache: Cache) -> str:
        return self._digest

    def place(self, index: int) -> str:
        if self._unit == "file":
            return str(self.path)
        return f"{self.path}, {self._unit} {self._numbers[index]}" + " (counting from 0)" * (self._unit != "line")


def stored(path: Path, cache: Cache, unit: str, settings: Any, read: Callable[[], Iterable[Piece]]) -> Stored:
    """What `read` yields, which depends on nothing but the file's content and `settings`."""
    entry = cache.entry("tokens", [cache.digest(path), settings], lambda folder: write_pieces(folder, read()))
    return Stored(path, entry, unit)


def write_pieces(folder: Path, pieces: Iterable[Piece]) -> dict[str, Any]:
    total, marked = 0, 0
    with ExitStack() as stack:
        names = ("tokens", "marks", "edges", "numbers")
        tokens, marks, edges, numbers = (stack.enter_context(open(folder / name, "wb")) for name in names)
        edges.write(struct.pack("<q", 0))
        for piece in pieces:
            tokens.write(np.asarray(piece.ids, "<i4").tobytes())
            if piece.marks is not None or marked:  # most files have no marks, and store none
                marks.write(b"\1" * (total - marked))
                marks.write(b"\1" * len(piece.ids) if piece.marks is None else np.asarray(piece.marks, "u1").tobytes())
                marked = total + len(piece.ids)
            total += len(piece.ids)
            if piece.is_last:
                edges.write(struct.pack("<q", total))
                numbers.write(struct.pack("<q", piece.number))
    return {"digest": digest_of([file_digest(folder / name) for name in names[:3]]), "marked": bool(marked)}


def as_ids(values: Any, place: str) -> np.ndarray:
    """A list or array as one row of whole numbers that the store can hold."""
    fix = "A document is one flat list of whole numbers."
    if isinstance(values, list | tuple):
        if wrong := set(map(type, values)) - {int}:
            found = next(type(value) for value in values if type(value) in wrong)
            raise DataError(f"{place}: there is a {found.__name__} among the token ids. {fix}")
        extremes = (min(values, default=0), max(values, default=0))
    elif isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iu":
        extremes = (int(values.min(initial=0)), int(values.max(initial=0)))
    else:
        is_array = isinstance(values, np.ndarray)
        what = f"{values.ndim}-D array of {values.dtype}" if is_array else type(values).__name__
        raise DataError(f"{place}: this is a {what}, not token ids. {fix}")
    for value in extremes:
        if not -_LIMIT <= value < _LIMIT:
            shown = value if abs(value) < 1 << 64 else "a number"
            raise DataError(f"{place}: {shown} is too large for a token id, which has 32 bits. Check the file.")
    return np.asarray(values, np.int32)
