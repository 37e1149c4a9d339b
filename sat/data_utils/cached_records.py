"""Keeps each record of a source in the cache as two documents, as preference pairs and prompts are kept."""

import bisect
import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from sat.data_utils.samples import (
    LISTED_PLACES,
    check_share,
    checked_index,
    share_range,
)
from sat.data_utils.sources import DataFile, Source, find_files, source_name
from sat.data_utils.storage.cache import Cache, digest_of
from sat.data_utils.storage.token_store import CachedDocuments, Chunk, place_in, write_chunks
from sat.data_utils.tokenizing import template_settings, tokenizer_digest
from sat.errors import DataError, printable
from sat.tokenization import Tokenizer


@dataclasses.dataclass
class Tally:
    """What a reader counted in one file, by kind, and the first lines of each kind."""

    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    lines: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    def add(self, kind: str, line: int) -> None:
        self.counts[kind] = self.counts.get(kind, 0) + 1
        if self.counts[kind] <= LISTED_PLACES:
            self.lines.setdefault(kind, []).append(line)

    def keep_largest(self, kind: str, value: int) -> None:
        self.counts[kind] = max(self.counts.get(kind, 0), value)


#: Yields two chunks for each record of a file, and may count things in the tally.
Reader = Callable[[DataFile, Tally], Iterator[Chunk]]


class CachedRecords:
    """The records of a source, tokenised once and kept in the cache as two documents each.

    `settings` is whatever else `read` depends on. `share` takes consecutive records, so that those with the same prompt
    seldom land on both sides of a split.
    """

    def __init__(
        self,
        source: Source,
        read: Reader,
        tokenizer: Tokenizer,
        settings: object,
        share: tuple[float, float],
        cache: Cache,
    ) -> None:
        def write(file: DataFile, folder: Path) -> dict[str, Any]:
            tally = Tally()
            return write_chunks(folder, read(file, tally)) | {"tally": vars(tally)}

        files, share = find_files(source), check_share(share)
        key = [settings, tokenizer_digest(tokenizer), template_settings(tokenizer)]
        self.name = printable(source_name(source, files))
        #: What `read` counted in each file.
        self.counts: list[Counter[str]] = []
        #: The first places of each kind that it counted.
        self.examples: dict[str, list[str]] = {}
        self._documents: list[CachedDocuments] = []
        for file in files:
            entry = cache.entry("records", [file.digest(cache), file.format, key], partial(write, file))
            self._documents.append(CachedDocuments(file.path, entry, file.unit))
            tally = Tally(**entry.metadata["tally"])
            self.counts.append(Counter(tally.counts))
            for kind, lines in tally.lines.items():
                self.examples.setdefault(kind, []).extend(place_in(file.path, file.unit, line) for line in lines)
        self._offsets = [0, *itertools.accumulate(len(documents) // 2 for documents in self._documents)]
        self.total = self._offsets[-1]
        self._chosen = share_range(share, self.total)
        if not self._chosen:
            fix = "Take a larger share" if self.total else "Add some"
            raise DataError(f"{self.name} has {self.total} records, and so none between {share}. {fix}.")
        self.fingerprint = digest_of([documents.digest(cache) for documents in self._documents], share)[:16]

    def __len__(self) -> int:
        return len(self._chosen)

    def locate(self, index: int) -> tuple[CachedDocuments, int]:
        """Return the documents of the file that holds record `index`, and the number of the first of its two."""
        record = self._chosen[checked_index(len(self), index)]
        file = bisect.bisect_right(self._offsets, record) - 1
        return self._documents[file], 2 * (record - self._offsets[file])

    def place(self, index: int) -> str:
        """Return the file and the line of record `index`."""
        documents, first = self.locate(index)
        return documents.place(first)
