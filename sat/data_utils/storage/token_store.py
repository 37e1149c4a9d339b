"""Documents of token ids on disk: the interface that every format offers, and the form that they take in the cache.

Megatron and `.npy` files are memory-mapped where they are. Every other format is converted once, by a reader that
yields `Chunk`s, and then read back as `CachedDocuments`.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sat.data_utils.samples import SampleImage, checked_index, counted
from sat.data_utils.storage.arrays import Entry, MappedArray
from sat.data_utils.storage.cache import Cache, digest_of, file_digest
from sat.errors import DataError

_ID_LIMIT = 1 << 31  # ids are stored as int32


class Documents(ABC):
    """The documents of one token file. `docs[i]` is a read-only 1-D array of ids, and `len(docs)` counts them."""

    #: The user's data file, for messages. `tokens` may lie in another file, in the cache.
    path: Path
    #: The ids of all the documents, end to end.
    tokens: MappedArray
    #: One byte per token, if the file has any: the loss mask for a language model, or the token type for a classifier.
    marks: MappedArray | None = None
    #: The amount by which the stored ids are too high. fairseq's legacy format counts from 1.
    shift = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def edges(self, start: int, stop: int) -> np.ndarray:
        """Return the offsets in `tokens` that bound documents `start` to `stop - 1`, shape [stop - start + 1]."""

    @abstractmethod
    def digest(self, cache: Cache) -> str:
        """Return a hash of the documents' content, for fingerprints and cache keys."""

    def place(self, index: int) -> str:
        """Return the file and the line or record of a document, as the start of an error message."""
        return f"{self.path}, document {index} (counting from 0)"

    def images(self, index: int) -> list[SampleImage]:
        """Return the images of a document, with their positions in it."""
        return []

    def __getitem__(self, index: int) -> np.ndarray:
        index = checked_index(len(self), index)
        start, stop = self.edges(index, index + 1)
        ids: np.ndarray = self.tokens[start:stop]
        return ids - self.shift if self.shift else ids

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'document')} in {self.path}>"


class Chunk(NamedTuple):
    """The token ids of one document, or of a part of a document that is too long to hold in memory at once."""

    ids: Sequence[int] | np.ndarray
    #: The number of the line or record that the document came from.
    number: int
    #: One value per id: see `Documents.marks`.
    marks: Sequence[int] | np.ndarray | None = None
    #: Whether the document ends with this chunk.
    is_last: bool = True


class CachedDocuments(Documents):
    """Documents that `write_chunks` stored in a cache entry.

    `unit` is what a document was in the original file at `path`, for messages, such as "line", "row" or "file".
    """

    def __init__(self, path: Path, entry: Entry, unit: str) -> None:
        self.path, self._unit, self._digest = path, unit, str(entry.metadata["digest"])
        self.tokens = entry.array("tokens", "<i4")
        self.marks = entry.array("marks", "u1") if entry.metadata["marked"] else None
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
        return place_in(self.path, self._unit, self._numbers[index])


def place_in(path: Path, unit: str, number: int) -> str:
    """Return a file and a line, row or other unit of it, as the start of an error message."""
    if unit == "line":
        return f"{path}, line {number}"
    return f"{path}, {unit} {number} (counting from 0)"


def write_chunks(folder: Path, chunks: Iterable[Chunk]) -> dict[str, Any]:
    """Write documents into a cache entry's folder, and return the metadata that `CachedDocuments` needs."""
    total, marked = 0, 0
    with ExitStack() as stack:
        names = ("tokens", "marks", "edges", "numbers")
        tokens, marks, edges, numbers = (stack.enter_context(open(folder / name, "wb")) for name in names)
        edges.write(struct.pack("<q", 0))
        for chunk in chunks:
            tokens.write(np.asarray(chunk.ids, "<i4").tobytes())
            # Most files have no marks, and store none. From the first chunk that has some, all others get ones.
            if chunk.marks is not None or marked:
                marks.write(b"\1" * (total - marked))
                if chunk.marks is None:
                    marks.write(b"\1" * len(chunk.ids))
                else:
                    marks.write(np.asarray(chunk.marks, "u1").tobytes())
                marked = total + len(chunk.ids)
            total += len(chunk.ids)
            if chunk.is_last:
                edges.write(struct.pack("<q", total))
                numbers.write(struct.pack("<q", chunk.number))
    return {"digest": digest_of([file_digest(folder / name) for name in names[:3]]), "marked": bool(marked)}


def as_ids(values: object, place: str) -> np.ndarray:
    """Convert a list or array from a data file to int32 ids, or raise an error that starts with `place`."""
    fix = "A document is one flat list of whole numbers."
    if isinstance(values, list | tuple):
        if set(map(type, values)) - {int}:
            found = next(type(value) for value in values if type(value) is not int)
            raise DataError(f"{place}: there is a {found.__name__} among the token ids. {fix}")
        lowest, highest = min(values, default=0), max(values, default=0)
    elif isinstance(values, np.ndarray):
        if values.ndim != 1 or values.dtype.kind not in "iu":
            raise DataError(f"{place}: this is a {values.ndim}-D array of {values.dtype}, not token ids. {fix}")
        lowest, highest = int(values.min(initial=0)), int(values.max(initial=0))
    else:
        raise DataError(f"{place}: this is a {type(values).__name__}, not token ids. {fix}")
    for value in (lowest, highest):
        if not -_ID_LIMIT <= value < _ID_LIMIT:
            shown = value if abs(value) < 1 << 64 else "a number"  # Python refuses to print a huge integer
            raise DataError(f"{place}: {shown} is too large for a token id, which has 32 bits. Check the file.")
    return np.asarray(values, np.int32)
