"""Concatenates the documents of several files into one sequence of tokens, and cuts that into training samples.

Nothing is copied: the corpus is an index of where each document starts, and a sample is read from the files on demand.
"""

import bisect
import itertools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sat.data_utils.samples import IGNORED, LISTED_PLACES, Omission, SampleImage, Samples, checked_index, counted
from sat.data_utils.storage.arrays import MappedArray, block_ranges
from sat.data_utils.storage.cache import Cache, digest_of
from sat.data_utils.storage.token_store import Documents
from sat.errors import DataError, printable

# A corpus with fewer documents is split by tokens, since whole documents would give shares far from those asked for.
_FEW_DOCUMENTS = 10


class Corpus:
    """The documents of several token files, seen as one long sequence. `len(corpus)` is the number of documents.

    If `separator` is given, that id follows every document that does not already end with it, except the last. Building
    a corpus checks every id against `vocab_size`.
    """

    def __init__(self, files: list[Documents], vocab_size: int, separator: int | None, cache: Cache) -> None:
        self._files, self.separator = files, separator
        self._first_documents = [0, *itertools.accumulate(map(len, files))]
        self.has_loss_mask = any(file.marks is not None for file in files)
        self.digest = digest_of([file.digest(cache) for file in files], separator)
        entry = cache.entry("corpus", [self.digest, vocab_size], lambda folder: self._write_starts(folder, vocab_size))
        #: The position in the corpus at which each document starts, and then the corpus's length.
        self.starts = entry.array("starts")

    def __len__(self) -> int:
        return self._first_documents[-1]

    def _write_starts(self, folder: Path, vocab_size: int) -> dict[str, Any]:
        """Check the files' ids, and write the position at which each document starts into a cache entry."""
        total = 0
        with open(folder / "starts", "wb") as output:
            output.write(bytes(8))
            for first, file in zip(self._first_documents, self._files, strict=False):
                _check_vocabulary(file, vocab_size)
                for start, stop in block_ranges(0, len(file), 1 << 12):
                    edges = file.edges(start, stop)
                    lengths = np.diff(edges)
                    if self.separator is not None:
                        numbers = first + np.arange(start, stop)
                        inner = (lengths > 0) & (numbers < len(self) - 1)
                        if inner.any():  # those that do not end with the separator grow by one token
                            last_ids = file.tokens.take(edges[1:][inner] - 1)
                            lengths[inner] += last_ids != self.separator + file.shift
                    ends = total + np.cumsum(lengths)
                    output.write(ends.astype("<i8").tobytes())
                    total = int(ends[-1])
        return {}

    def document_at(self, position: int) -> int:
        """Return the number of the document that holds the token at `position`."""
        return self.starts.count_up_to(position) - 1

    def place(self, document: int) -> str:
        """Return the file and the line or record that a document came from."""
        number = bisect.bisect_right(self._first_documents, document) - 1
        return self._files[number].place(document - self._first_documents[number])

    def images(self, document: int) -> list[SampleImage]:
        """Return the images of a document, with their positions in it."""
        number = bisect.bisect_right(self._first_documents, document) - 1
        return self._files[number].images(document - self._first_documents[number])

    def loss_mask(self, document: int) -> np.ndarray:
        """Return whether each token of a document is learnt. It maps no tokens into memory, so it suits a full pass."""
        number = bisect.bisect_right(self._first_documents, document) - 1
        file, index = self._files[number], document - self._first_documents[number]
        start, stop = file.edges(index, index + 1).tolist()
        if file.marks is None or start == stop:
            return np.ones(stop - start, bool)
        return file.marks.read(start, stop).astype(bool)

    def _record_of(self, document: int) -> range:
        """Return the documents that came from the same record as this one. A conversation may give several."""
        place, start, stop = self.place(document), document, document + 1
        while start > 0 and self.place(start - 1) == place:
            start -= 1
        while stop < len(self) and self.place(stop) == place:
            stop += 1
        return range(start, stop)

    def split_point(self, fraction: float) -> int:
        """Return the token position at which the corpus is split for `fraction`, on a document boundary if possible.

        It depends on the fraction alone, so the shares on its two sides neither overlap nor leave a gap.
        """
        count = len(self)
        nearest = round(fraction * count)
        if self.has_loss_mask or fraction in (0, 1):  # never separate a response from its prompt
            if 0 < fraction < 1 and count > 1:
                record = self._record_of(min(max(nearest, 1), count - 1))
                nearest = record.start or record.stop
            return int(self.starts[nearest])
        if count < _FEW_DOCUMENTS:
            return round(fraction * int(self.starts[-1]))
        if 0 < nearest < count:
            return int(self.starts[nearest])
        document = min(nearest, count - 1)  # one side gets less than half a document, so split inside it
        start, stop = map(int, self.starts[document : document + 2])
        return start + round((fraction * count - document) * (stop - start))

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids from position `start` to `stop`, and their labels, which are -100 where there is no loss."""
        ids = np.full(stop - start, self.separator or 0, np.int64)  # the gaps between documents keep the separator
        trained = np.ones(stop - start, bool)
        document, last = self.document_at(start), self.document_at(stop - 1)
        while document <= last:  # one iteration for each file that the range touches
            number = bisect.bisect_right(self._first_documents, document) - 1
            file, first = self._files[number], self._first_documents[number]
            end_document = min(last + 1, self._first_documents[number + 1])
            edges = file.edges(document - first, end_document - first).tolist()
            begins = self.starts[document:end_document].tolist()
            # Only the window is read, as a document may be a whole book.
            offset = edges[0] + max(start - begins[0], 0)
            window = slice(offset, min(offset + stop - start, edges[-1]))
            tokens = file.tokens[window]
            marks = None if file.marks is None else file.marks[window]
            for begin, (low, high) in zip(begins, itertools.pairwise(edges), strict=True):
                skipped = max(start - begin, 0)
                count = max(min(high - low, stop - begin) - skipped, 0)
                source = slice(low + skipped - offset, low + skipped - offset + count)
                target = slice(begin + skipped - start, begin + skipped - start + count)
                ids[target] = tokens[source] - file.shift
                if marks is not None:
                    trained[target] = marks[source]
            document = end_document
        return ids, np.where(trained, ids, IGNORED)


def _check_vocabulary(file: Documents, vocab_size: int) -> None:
    """Raise an error that names the document and the position of the first id outside the vocabulary."""

    def edge(index: int) -> int:
        return int(file.edges(index, index)[0])

    for start, stop in block_ranges(0, edge(len(file)), 1 << 18):
        ids = file.tokens.read(start, stop)
        if int(ids.min()) >= file.shift and int(ids.max()) < vocab_size + file.shift:
            continue
        values = [value - file.shift for value in ids.tolist()]
        at, value = next((at, value) for at, value in enumerate(values, start) if not 0 <= value < vocab_size)
        document = bisect.bisect_right(range(len(file)), at, key=edge) - 1
        raise DataError(
            f"{file.place(document)}: the id {value}, at position {at - edge(document)}, is outside the "
            f"model's vocabulary of {vocab_size}. Tokenise the data with the model's tokenizer, or raise vocab_size."
        )


@dataclass(frozen=True)
class Windowing:
    """How a span of tokens is cut into samples: windows of `length` that start `stride` apart.

    With `packing` the span is the whole corpus, and without it each document is one. The methods take integers, or
    NumPy arrays of them.
    """

    length: int
    stride: int
    packing: bool

    def count(self, size: Any) -> Any:
        """Return the number of windows in a span of `size` tokens. A span of under two tokens has none."""
        further_windows = (np.maximum(size - self.length, 0) + self.stride - 1) // self.stride
        return np.where(size >= 2, 1 + further_windows, 0)

    def window(self, begin: Any, end: Any, number: Any) -> tuple[Any, Any]:
        """Return the start and stop positions of window `number` in the span from `begin` to `end`."""
        # A last window of a single token starts one token earlier, so that there is something to predict it from.
        start = np.minimum(begin + number * self.stride, end - 2)
        return start, np.minimum(start + self.length, end)


class CorpusSamples(Samples):
    """The base class of the language-modelling datasets whose samples are spans of a share of a corpus.

    A sample has `input_ids` and `labels`.
    """

    _count: int

    def __init__(self, name: str, corpus: Corpus, windowing: Windowing, share: tuple[float, float]) -> None:
        self._name, self._corpus, self._windowing, self._share = name, corpus, windowing, share
        self._begin, self._end = map(corpus.split_point, share)
        cutting = (windowing.length, windowing.stride, windowing.packing)
        self._key = digest_of(corpus.digest, *cutting, self._begin, self._end)
        self.fingerprint = self._key[:16]

    @abstractmethod
    def _span(self, index: int) -> tuple[int, int]:
        """Return the positions in the corpus at which a sample starts and stops."""

    @abstractmethod
    def lengths(self, start: int, stop: int) -> np.ndarray:
        """Return the numbers of tokens in the samples from `start` to `stop - 1`, without reading them."""

    @abstractmethod
    def _manner(self) -> str:
        """Return what `describe` says about the samples after their number and length."""

    def _check_not_empty(self) -> None:
        if self._count:
            return
        part, fix = self._name, "Check the file"
        if self._share != (0, 1):
            part, fix = f"The share {self._share} of {self._name}", "Take a larger share"
        raise DataError(
            f"{part} has {counted(self._end - self._begin, 'token')} and gives no sample, which takes a "
            f"token to learn and one before it. {fix}, or add data."
        )

    def _documents(self) -> tuple[int, int]:
        """Return the number of the first document in this dataset's share, and one past that of the last."""
        if self._begin >= self._end:
            return 0, 0
        return self._corpus.document_at(self._begin), self._corpus.document_at(self._end - 1) + 1

    def _document_edges(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the share's documents a block at a time: the first one's number, and the positions that bound them."""
        for start, stop in block_ranges(*self._documents()):
            yield start, self._corpus.starts.read(start, stop + 1).clip(self._begin, self._end)

    def __len__(self) -> int:
        return self._count

    def places(self, index: int) -> list[str]:
        start, _ = self._span(checked_index(self._count, index))
        return [self._corpus.place(self._corpus.document_at(start))]

    def describe(self) -> str:
        windowing, (first, end) = self._windowing, self._documents()
        verb = "packed into" if windowing.packing else "as"
        text = (
            f"{self._name}: {counted(self._end - self._begin, 'token')} in {counted(end - first, 'document')}, "
            f"{verb} {counted(len(self), 'sample')} of up to {windowing.length}{self._manner()}"
        )
        for omission in self.omissions():
            text += f"; {omission.what} (first: {omission.places[0]})"
        return printable(text)


class WindowSamples(CorpusSamples):
    """A language-modelling dataset of plain text, whose samples are windows of a corpus.

    The windows of packed text follow from arithmetic. Otherwise they are listed once, in the cache.
    """

    def __init__(
        self, name: str, corpus: Corpus, windowing: Windowing, share: tuple[float, float], cache: Cache
    ) -> None:
        super().__init__(name, corpus, windowing, share)
        self._table: MappedArray | None = None
        self._short: dict[str, Any] = {"count": 0, "documents": []}
        if windowing.packing:
            self._count = int(windowing.count(self._end - self._begin))
        else:
            entry = cache.entry("spans", self._key, self._write_windows)
            self._table, self._short = entry.array("windows"), entry.metadata
            self._count = len(self._table) // 2
        self._check_not_empty()

    def _write_windows(self, folder: Path) -> dict[str, Any]:
        """Write the start and stop of every sample into a cache entry, and count the documents that give none."""
        short, examples = 0, list[int]()
        with open(folder / "windows", "wb") as output:
            for first_document, edges in self._document_edges():
                counts = self._windowing.count(np.diff(edges))
                firsts = np.cumsum(counts) - counts
                left_out = first_document + np.flatnonzero(counts == 0)
                short += len(left_out)
                examples += left_out[: LISTED_PLACES - len(examples)].tolist()
                for start, stop in block_ranges(0, int(counts.sum())):
                    numbers = np.arange(start, stop)
                    spans = np.searchsorted(firsts, numbers, "right") - 1
                    windows = self._windowing.window(edges[spans], edges[spans + 1], numbers - firsts[spans])
                    output.write(np.stack(windows, 1).astype("<i8").tobytes())
        return {"count": short, "documents": examples}

    def _span(self, index: int) -> tuple[int, int]:
        if self._table is None:
            start, stop = self._windowing.window(self._begin, self._end, index)
        else:
            start, stop = self._table[2 * index : 2 * index + 2]
        return int(start), int(stop)

    def lengths(self, start: int, stop: int) -> np.ndarray:
        assert self._table is not None  # windows that run across documents are never packed again
        windows = self._table.read(2 * start, 2 * stop).reshape(-1, 2)
        return windows[:, 1] - windows[:, 0]

    def __getitem__(self, index: int) -> dict[str, Any]:
        ids, labels = self._corpus.read(*self._span(checked_index(self._count, index)))
        return {"input_ids": ids, "labels": labels}

    def omissions(self) -> list[Omission]:
        count = self._short["count"]
        if not count:
            return []
        places = [self._corpus.place(document) for document in self._short["documents"]]
        return [Omission(f"left out {counted(count, 'document')} of under 2 tokens", count, places)]

    def _manner(self) -> str:
        windowing, (first, end), text = self._windowing, self._documents(), ""
        if windowing.stride != windowing.length:
            text += f", {windowing.stride} apart"
        if windowing.packing and self._corpus.separator is None and end - first > 1:
            text += ", with no end token added"
        return text
