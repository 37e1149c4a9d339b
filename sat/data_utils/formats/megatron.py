"""Megatron's and fairseq's indexed datasets: a `.bin` of token ids, and an `.idx` that says where each sequence lies.

Both the memory-mapped and the legacy index layouts are read. The functions at the end replace a pair of files as one
atomic change, although that takes two renames. The new files wait in a hidden staging folder, and renaming the staged
index to `commit` is the commit point. If the writer dies after it, the next reader finishes the moves.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from sat.data_utils.storage.arrays import MappedArray, block_ranges
from sat.data_utils.storage.cache import Cache, digest_of
from sat.data_utils.storage.token_store import CachedDocuments, Chunk, Documents, as_ids, write_chunks
from sat.errors import DataError

MAGIC, _LEGACY_MAGIC = b"MMIDIDX\0\0", b"TNTIDX\0\0"
#: The NumPy type for each code in an index's header. Codes 6 and 7 are floats, which cannot be token ids.
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_STAGE_PREFIX = ".sat-stage-"


def is_index(path: Path) -> bool:
    """Return whether `path` is a file that starts as a Megatron or fairseq index does."""
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)).startswith((MAGIC, _LEGACY_MAGIC))


def index_for(path: Path) -> Path | None:
    """Return the `.idx` that belongs to a `.bin` file, or None if `path` is not such a file."""
    if path.suffix == ".bin" and is_index(path.with_suffix(".idx")):
        return path.with_suffix(".idx")
    return None


def open_megatron(index: Path, cache: Cache) -> Documents:
    """Open the dataset of an index file. It is mapped in place, or copied to the cache if it is stored out of order."""
    documents = _MegatronDocuments(index)
    if documents.check():
        return documents
    key = [cache.digest(documents.path), ["megatron", cache.digest(index)]]
    entry = cache.entry("tokens", key, lambda folder: write_chunks(folder, documents.read_in_order()))
    return CachedDocuments(documents.path, entry, "document")


class _MegatronDocuments(Documents):
    """A memory-mapped `.bin` and `.idx` pair.

    The index lists sequences, and the boundaries that group them into documents. fairseq's indexes have no boundaries,
    so there each sequence is a document.
    """

    _boundaries: MappedArray | None
    _lengths: MappedArray | None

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
        """Parse the current layout: a header, then the sequences' lengths and byte offsets, and the boundaries."""
        version, code, count, edges = struct.unpack_from("<QBQQ", head, len(MAGIC))
        self._open_tokens(version, code)
        is_fairseq = size == 26 + 12 * count
        expected = 34 + 12 * count + 8 * edges
        # A multimodal index has one more byte per sequence.
        if not is_fairseq and size not in (expected, expected + count):
            raise self._damaged(f"it has {size:,} bytes, which does not fit the {count:,} sequences in its header")
        start = 26 if is_fairseq else 34
        self._count, self._offset_unit = count, self.tokens.dtype.itemsize
        self._lengths = MappedArray(self._index, "<i4", start, count)
        self._offsets = MappedArray(self._index, "<i8", start + 4 * count, count)
        self._boundaries = None if is_fairseq else MappedArray(self._index, "<i8", start + 12 * count, edges)

    def _read_legacy(self, head: bytes, size: int) -> None:
        """Parse the legacy layout: a header, dimension offsets, data offsets in tokens, sizes and boundaries."""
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
        self._offsets = MappedArray(self._index, "<i8", start + 8 * (count + 1), count + 1)
        self._boundaries = None if is_fairseq else MappedArray(self._index, "<i8", start + arrays, edges)

    def _open_tokens(self, version: int, code: int) -> None:
        if version != 1:
            raise self._damaged(f"its version is {version}, and only version 1 is known")
        if code in (6, 7):
            raise DataError(f"{self._index} has dtype code {code}, so the data is floats, not token ids.")
        if code not in DTYPES:
            raise self._damaged(f"its dtype code, {code}, is unknown")
        self.tokens = MappedArray(self.path, DTYPES[code])

    def _damaged(self, cause: str) -> DataError:
        return DataError(f"{self._index} is truncated or damaged: {cause}. Copy it again, or rebuild the pair.")

    def _spans(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the byte offsets, and the lengths in tokens, of sequences `start` to `stop - 1`."""
        if self._lengths is not None:
            return self._offsets.read(start, stop), self._lengths.read(start, stop).astype(np.int64)
        offsets = self._offsets.read(start, stop + 1)
        return offsets[:-1] * self.tokens.dtype.itemsize, np.diff(offsets)

    def check(self) -> bool:
        """Raise if the index does not fit the `.bin`. Return whether the sequences lie end to end, in order."""
        size, width = self.path.stat().st_size, self.tokens.dtype.itemsize
        end, in_order = 0, True
        for start, stop in block_ranges(0, self._count):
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
        if self._boundaries is not None:
            self._check_boundaries(self._boundaries)
        return bool(in_order)

    def _check_boundaries(self, boundaries: MappedArray) -> None:
        if not len(boundaries) or boundaries[0] != 0 or boundaries[-1] != self._count:
            raise self._damaged(f"its document boundaries do not run from 0 to {self._count}")
        for start, stop in block_ranges(0, len(self)):
            falls = np.diff(boundaries.read(start, stop + 1)) < 0
            if falls.any():
                raise self._damaged(f"document {start + falls.argmax()} ends before it begins")

    def __len__(self) -> int:
        return self._count if self._boundaries is None else len(self._boundaries) - 1

    def _sequences(self, start: int, stop: int) -> np.ndarray:
        """Return the number of the first sequence of each document from `start` to `stop`, inclusive."""
        return np.arange(start, stop + 1) if self._boundaries is None else self._boundaries[start : stop + 1]

    def edges(self, start: int, stop: int) -> np.ndarray:
        sequences = self._sequences(start, stop)
        edges, inside = np.full(len(sequences), self._end), sequences < self._count
        edges[inside] = self._offsets[sequences[inside]] // self._offset_unit
        return edges

    def digest(self, cache: Cache) -> str:
        return digest_of(cache.digest(self._index), cache.digest(self.path))

    def read_in_order(self) -> Iterator[Chunk]:
        """Yield the documents of a `.bin` whose sequences are out of order or have gaps between them."""
        for number in range(len(self)):
            for offset, length in zip(*self._spans(*self._sequences(number, number + 1)), strict=True):
                sequence = MappedArray(self.path, self.tokens.dtype, int(offset), int(length))
                for span in block_ranges(0, len(sequence)):
                    yield Chunk(as_ids(sequence.read(*span), self.place(number)) - self.shift, number, is_last=False)
            yield Chunk([], number)


def stage_for(tokens: Path) -> Path:
    """Return the hidden folder in which the new `bin` and `idx` files for the path `tokens` are written."""
    return tokens.with_name(_STAGE_PREFIX + tokens.name)


def commit(stage: Path) -> None:
    """Move the staged `bin` and `idx` into place. The caller must hold the lock file in `stage`."""
    (stage / "idx").replace(stage / "commit")
    _roll_forward(stage)


def finish_interrupted(folder: Path) -> None:
    """Complete any write in `folder` that was committed, but killed before both files were in place."""
    for stage in [marker.parent for marker in folder.glob(f"{_STAGE_PREFIX}*.bin/commit")]:
        try:
            with FileLock(stage / "lock"):
                _roll_forward(stage)
        except OSError as error:
            if (stage / "commit").exists():
                raise DataError(
                    f"`sat tokenize` was interrupted in {folder}, and cannot be finished ({error.strerror}). "
                    "Open the data once with write access."
                ) from error
        with suppress(OSError):
            (stage / "lock").unlink(missing_ok=True)
            stage.rmdir()


def _roll_forward(stage: Path) -> None:
    if stage.is_symlink():
        raise DataError(f"{stage} was not written by sat. Remove it.")
    tokens = stage.with_name(stage.name.removeprefix(_STAGE_PREFIX))
    if (stage / "commit").exists():
        # Delete the old index first, so that no tool pairs it with the new ids.
        tokens.with_suffix(".idx").unlink(missing_ok=True)
        if (stage / "bin").exists():
            (stage / "bin").replace(tokens)
        (stage / "commit").replace(tokens.with_suffix(".idx"))
