"""Cuts a corpus into samples."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sat.data_utils.corpus import Corpus
from sat.data_utils.samples import IGNORED, Samples, counted, position_in
from sat.data_utils.storage.cache import Cache, digest_of
from sat.data_utils.storage.mapped import Mapped, ranges
from sat.errors import DataError


@dataclass(frozen=True)
class Cutting:
    """How a span of tokens is cut. The methods take numbers, or arrays of them."""

    length: int
    stride: int
    packing: bool

    def count(self, size: Any) -> Any:
        return (size >= 2) * (1 - np.maximum(size - self.length, 0) // -self.stride)

    def window(self, begin: Any, end: Any, number: Any) -> tuple[Any, Any]:
        # A token that is left over alone takes the one before it, from which it is predicted.
        start = np.minimum(begin + number * self.stride, end - 2)
        return start, np.minimum(start + self.length, end)


class Windows(Samples):
    def __init__(self, name: str, corpus: Corpus, cutting: Cutting, share: tuple[float, float], cache: Cache) -> None:
        self._name, self._corpus, self._cutting = name, corpus, cutting
        self._begin, self._end = map(corpus.cut, share)
        key = digest_of(corpus.digest, cutting.length, cutting.stride, cutting.packing, self._begin, self._end)
        self.fingerprint = key[:16]
        self._table: Mapped | None = None
        self._left_out = {"short": 0, "unlabelled": 0}
        if cutting.packing and not corpus.has_marks:
            self._count = int(cutting.count(self._end - self._begin))
        else:
            entry = cache.entry("windows", key, self._list)
            self._table, self._left_out = entry.array("windows"), entry.facts
            self._count = len(self._table) // 2
        if not self._count:
            part, fix = ("", "Check the file") if share == (0, 1) else (f"The share {share} of ", "Take a larger share")
            raise DataError(
                f"{part}{name} has {counted(self._end - self._begin, 'token')} and gives no sample, which takes a "
                f"token to learn and one before it. {fix}, or add data."
            )

    def _documents(self) -> tuple[int, int]:
        if self._begin >= self._end:
            return 0, 0
        return self._corpus.document_at(self._begin), self._corpus.document_at(self._end - 1) + 1

    def _spans(self) -> Iterator[np.ndarray]:
        """The edges of the spans that no sample crosses."""
        if self._cutting.packing:
            yield np.array([self._begin, self._end])
        else:
            for start, stop in ranges(*self._documents()):
                yield self._corpus.starts.read(start, stop + 1).clip(self._begin, self._end)

    def _list(self, folder: Path) -> dict[str, Any]:
        short = unlabelled = 0
        with open(folder / "windows", "wb") as output:
            for edges in self._spans():
                counts = self._cutting.count(np.diff(edges))
                firsts = np.cumsum(counts) - counts
                short += int((counts == 0).sum())
                for start, stop in ranges(0, int(counts.sum())):
                    numbers = np.arange(start, stop)
                    spans = np.searchsorted(firsts, numbers, "right") - 1
                    windows = np.stack(self._cutting.window(edges[spans], edges[spans + 1], numbers - firsts[spans]), 1)
                    if self._corpus.has_marks:  # a window of nothing but prompt has no loss to take a mean of
                        windows = windows[[(self._corpus.read(*w)[1][1:] != IGNORED).any() for w in windows.tolist()]]
                        unlabelled += len(numbers) - len(windows)
                    output.write(windows.astype("<i8").tobytes())
        return {"short": short, "unlabelled": unlabelled}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = position_in(self._count, index)
        if self._table is None:
            start, stop = self._cutting.window(self._begin, self._end, index)
        else:
            start, stop = self._table[2 * index : 2 * index + 2]
        ids, labels = self._corpus.read(int(start), int(stop))
        return {"input_ids": ids, "labels": labels}

    def describe(self) -> str:
        cutting, (first, beyond) = self._cutting, self._documents()
        short, unlabelled = self._left_out["short"], self._left_out["unlabelled"]
        is_unparted = cutting.packing and self._corpus.joiner is None and beyond - first > 1
        return (
            f"{self._name}: {counted(self._end - self._begin, 'token')} in {counted(beyond - first, 'document')}, "
            f"{'packed into' if cutting.packing else 'as'} {counted(len(self), 'sample')} of up to {cutting.length}"
            + f", {cutting.stride} apart" * (cutting.stride != cutting.length)
            + ", with no end token added" * is_unparted
            + ", trained on the responses" * self._corpus.has_marks
            + f"; left out {counted(short, 'document')} of under 2 tokens" * bool(short)
            + f"; left out {counted(unlabelled, 'window')} with no response" * bool(unlabelled)
        )
