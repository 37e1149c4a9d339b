"""The documents of several files as one run of tokens."""

import bisect
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from sat.data_utils.samples import IGNORED
from sat.data_utils.storage.cache import Cache, digest_of
from sat.data_utils.storage.documents import Documents
from sat.data_utils.storage.mapped import ranges
from sat.errors import DataError

# With fewer documents than this, a share of them would be far from the fraction that was asked for.
_FEW_DOCUMENTS = 10


class Corpus:
    """`joiner`, if given, follows each document that does not end with it, except the last."""

    def __init__(self, files: list[Documents], vocab_size: int, joiner: int | None, cache: Cache) -> None:
        self._files, self.joiner = files, joiner
        self._firsts = [0, *itertools.accumulate(map(len, files))]
        self.has_marks = any(file.marks is not None for file in files)
        self.digest = digest_of([file.digest(cache) for file in files], joiner)
        entry = cache.entry("corpus", [self.digest, vocab_size], lambda folder: self._index(folder, vocab_size))
        #: Where each document starts in the run, and then where the run ends.
        self.starts = entry.array("starts")

    def __len__(self) -> int:
        return self._firsts[-1]

    def _index(self, folder: Path, vocab_size: int) -> dict[str, Any]:
        total = 0
        with open(folder / "starts", "wb") as output:
            output.write(bytes(8))
            for first, file in zip(self._firsts, self._files, strict=False):
                _check_ids(file, vocab_size)
                for start, stop in ranges(0, len(file), 1 << 12):
                    edges = file.edges(start, stop)
                    lengths = np.diff(edges)
                    if self.joiner is not None:
                        numbers = first + np.arange(start, stop)
                        if (inner := (lengths > 0) & (numbers < len(self) - 1)).any():
                            lengths[inner] += file.tokens.take(edges[1:][inner] - 1) != self.joiner + file.shift
                    ends = total + np.cumsum(lengths)
                    output.write(ends.astype("<i8").tobytes())
                    total = int(ends[-1])
        return {}

    def document_at(self, position: int) -> int:
        return self.starts.count_up_to(position) - 1

    def cut(self, fraction: float) -> int:
        """Where shares meet. It depends on the fraction alone, so shares that meet neither overlap nor leave a gap."""
        count = len(self)
        nearest = round(fraction * count)
        if self.has_marks or fraction in (0, 1):  # a response is never parted from its prompt
            inner = min(max(nearest, 1), count - 1) if 0 < fraction < 1 and count > 1 else nearest
            return int(self.starts[inner])
        if count < _FEW_DOCUMENTS:
            return round(fraction * int(self.starts[-1]))
        if 0 < nearest < count:
            return int(self.starts[nearest])
        document = min(nearest, count - 1)  # less than half a document lies beyond the cut
        start, stop = map(int, self.starts[document : document + 2])
        return start + round((fraction * count - document) * (stop - start))

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and labels from `start` to `stop`."""
        ids = np.full(stop - start, self.joiner or 0, np.int64)
        trained = np.ones(stop - start, bool)
        document, last = self.document_at(start), self.document_at(stop - 1)
        while document <= last:
            number = bisect.bisect_right(self._firsts, document) - 1
            file, first, beyond = self._files[number], self._firsts[number], min(last + 1, self._firsts[number + 1])
            edges = file.edges(document - first, beyond - first).tolist()
            begins = self.starts[document:beyond].tolist()
            # Only the window is read, as a document may be a whole book.
            offset = edges[0] + max(start - begins[0], 0)
            window = slice(offset, min(offset + stop - start, edges[-1]))
            tokens, marks = file.tokens[window], None if file.marks is None else file.marks[window]
            for begin, (low, high) in zip(begins, itertools.pairwise(edges), strict=True):
                skipped = max(start - begin, 0)
                count = max(min(high - low, stop - begin) - skipped, 0)
                source = slice(low + skipped - offset, low + skipped - offset + count)
                target = slice(begin + skipped - start, begin + skipped - start + count)
                ids[target] = tokens[source] - file.shift
                if marks is not None:
                    trained[target] = marks[source]
            document = beyond
        return ids, np.where(trained, ids, IGNORED)


def _check_ids(file: Documents, vocab_size: int) -> None:
    def edge(index: int) -> int:
        return int(file.edges(index, index)[0])

    for start, stop in ranges(0, edge(len(file)), 1 << 18):
        ids = file.tokens.read(start, stop)
        if int(ids.min()) >= file.shift and int(ids.max()) < vocab_size + file.shift:
            continue
        at, value = next((at, v) for at, v in enumerate(ids.tolist(), start) if not 0 <= v - file.shift < vocab_size)
        document = bisect.bisect_right(range(len(file)), at, key=edge) - 1
        raise DataError(
            f"{file.place(document)}: the id {value - file.shift}, at position {at - edge(document)}, is outside the "
            f"model's vocabulary of {vocab_size}. Tokenise the data with the model's tokenizer, or raise vocab_size."
        )
