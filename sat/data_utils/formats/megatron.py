"""Reads Megatron's and fairseq's `.bin` and `.idx`, in the mapped layout and in the legacy one."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sat.data_utils.storage.cache import Cache, digest_of
from sat.data_utils.storage.documents import Documents
from sat.data_utils.storage.mapped import Mapped, ranges
from sat.data_utils.storage.store import Piece, as_ids, stored
from sat.errors import DataError

MAGIC, _LEGACY_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0"
#: Codes 6 and 7 are floats, of widths on which the forks disagree.
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


def is_index(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)).startswith((MAGIC, _LEGACY_MAGIC))


def index_for(path: Path) -> Path | None:
    """The index of a `.bin`, if it has one."""
    return path.with_suffix(".idx") if path.suffix == ".bin" and is_index(path.with_suffix(".idx")) else None


def open_megatron(index: Path, cache: Cache) -> Documents:
    documents = _Megatron(index)
    if documents.check():
        return documents
    return stored(documents.path, cache, "document", ["megatron", cache.digest(index)], documents.gather)


class _Megatron(Documents):
    """A document is a run of sequences. fairseq's files have no boundaries, so each sequence is one."""

    _boundaries: Mapped | None
    _lengths: Mapped | None

    def __init__(self, index: Path) -> None:
        self._index, self.path = index, index.with_suffix(".bin")
        if not self.path.is_file() or self.path == index:
            raise DataError(f"{index} is a Megatron index, but has no {self.path.name} of ids beside it. Copy both.")
        with open(index, "rb") as file:
            head = file.read(56).ljust(56, b"\0")
        if head.startswith(MAGIC):
            self._read_mapped(head, index.stat().st_size)
        else:
            self._read_legacy(head, index.stat().st_size)

    def _read_mapped(self, head: bytes, size: int) -> None:
        version, code, count, edges = struct.unpack_from("<QBQQ", head, len(MAGIC))
        self._open_tokens(version, code)
        is_fairseq = size == 26 + 12 * count
        expected = 34 + 12 * count + 8 * edges
        if not is_fairseq and size not in (expected, expected + count):  # multimodal files end with a mode for each
            raise self._damaged(f"it has {size:,} bytes, which does not fit the {count:,} sequences in its header")
        start = 26 if is_fairseq else 34
        self._count, self._offset_unit = count, self.tokens.dtype.itemsize
        self._lengths = Mapped(self._index, "<i4", start, count)
        self._offsets = Mapped(self._index, "<i8", start + 4 * count, count)
        self._boundaries = None if is_fairseq else Mapped(self._index, "<i8", start + 12 * count, edges)

    def _read_legacy(self, head: bytes, size: int) -> None:
        version, code, width, count, sizes, edges = struct.unpack_from("<6Q", head, len(_LEGACY_MAGIC))
        self._open_tokens(version, code)
        if width != self.tokens.dtype.itemsize:
            raise self._damaged(f"it gives {self.tokens.dtype} a width of {width} bytes")
        arrays = 16 * (count + 1) + 8 * sizes
        is_fairseq = size == 48 + arrays
        if not is_fairseq and size != 56 + arrays + 8 * edges:
            raise self._damaged(f"it has {size:,} bytes, which does not fit the {count:,} sequences in its header")
        start = 48 if is_fairseq else 56
        self._count, self._offset_unit, self.shift = count, 1, int(is_fairseq)
        self._lengths = None
        self._offsets = Mapped(self._index, "<i8", start + 8 * (count + 1), count + 1)
        self._boundaries = None if is_fairseq else Mapped(self._index, "<i8", start + arrays, edges)

    def _open_tokens(self, version: int, code: int) -> None:
        if version != 1:
            raise self._damaged(f"its version is {version}, and only version 1 is known")
        if code in (6, 7):
            raise DataError(f"{self._index} has dtype code {code}, so the data is floats, not token ids.")
        if code not in DTYPES:
            raise self._damaged(f"its dtype code, {code}, is unknown")
        self.tokens = Mapped(self.path, DTYPES[code])

    def _damaged(self, cause: str) -> DataError:
        return DataError(f"{self._index} is truncated or damaged: {cause}. Copy it again, or rebuild the pair.")

    def _spans(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The offsets in bytes, and the lengths in tokens, of some sequences."""
        if self._lengths is not None:
            return self._offsets.read(start, stop), self._lengths.read(start, stop).astype(np.int64)
        offsets = self._offsets.read(start, stop + 1)
        return offsets[:-1] * self.tokens.dtype.itemsize, np.diff(offsets)

    def check(self) -> bool:
        """Refuse an index that does not fit the data. Say whether the sequences lie end to end, as is usual."""
        size, width = self.path.stat().st_size, self.tokens.dtype.itemsize
        end, in_order = 0, True
        for start, stop in ranges(0, self._count):
            offsets, lengths = self._spans(start, stop)
            wrong = (offsets < 0) | (lengths < 0) | (offsets > size) | (lengths > (size - offsets) // width)
            if wrong.any():
                raise DataError(
                    f"{self._index} puts sequence {start + wrong.argmax()} outside the {size:,} bytes of {self.path}. "
                    "The .bin is truncated, or belongs to another index: copy both again."
                )
            ends = offsets + lengths * width
            in_order = in_order and offsets[0] == end and np.array_equal(offsets[1:], ends[:-1])
            end = int(ends[-1])
        self._end = end // width
        if (boundaries := self._boundaries) is not None:
            if not len(boundaries) or boundaries[0] != 0 or boundaries[-1] != self._count:
                raise self._damaged(f"its document boundaries do not run from 0 to {self._count}")
            for start, stop in ranges(0, len(self)):
                if (falls := np.diff(boundaries.read(start, stop + 1)) < 0).any():
                    raise self._damaged(f"document {start + falls.argmax()} ends before it begins")
        return bool(in_order)

    def __len__(self) -> int:
        return self._count if self._boundaries is None else len(self._boundaries) - 1

    def _sequences(self, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop + 1) if self._boundaries is None else self._boundaries[start : stop + 1]

    def edges(self, start: int, stop: int) -> np.ndarray:
        sequences = self._sequences(start, stop)
        edges, inside = np.full(len(sequences), self._end), sequences < self._count
        edges[inside] = self._offsets[sequences[inside]] // self._offset_unit
        return edges

    def digest(self, cache: Cache) -> str:
        return digest_of(cache.digest(self._index), cache.digest(self.path))

    def gather(self) -> Iterator[Piece]:
        """The documents of a file whose sequences have gaps between them, or another order."""
        for number in range(len(self)):
            for offset, length in zip(*self._spans(*self._sequences(number, number + 1)), strict=True):
                sequence = Mapped(self.path, self.tokens.dtype, int(offset), int(length))
                for span in ranges(0, len(sequence)):
                    yield Piece(as_ids(sequence.read(*span), self.place(number)) - self.shift, number, is_last=False)
            yield Piece([], number)
