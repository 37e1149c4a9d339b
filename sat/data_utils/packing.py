"""Packs whole samples into rows of a fixed length, so that little of a row is left for padding."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sat.data_utils.corpus import CorpusSamples
from sat.data_utils.samples import IGNORED, Omission, Samples, checked_index, counted, images_between
from sat.data_utils.storage.arrays import block_ranges
from sat.data_utils.storage.cache import Cache, digest_of

#: This many consecutive samples are packed together. It bounds the memory, and a larger block would gain little.
_BLOCK = 1 << 14


def best_fit_decreasing(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Group the indexes of `lengths` into rows whose lengths add up to at most `capacity`.

    The longest goes first, and each goes into the fullest row that still has room for it. The result is sorted, so that
    it stays as close as it can to the order of the data.
    """
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # each row's free space and its number, sorted
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        at = bisect.bisect_left(rooms, (lengths[index], 0))
        if at < len(rooms):
            room, row = rooms.pop(at)
        else:
            room, row = capacity, len(rows)
            rows.append([])
        rows[row].append(index)
        bisect.insort(rooms, (room - lengths[index], row))
    return sorted(sorted(row) for row in rows)


class PackedSamples(Samples):
    """A dataset whose items are rows of up to `length` tokens, each made of whole samples of `unpacked`.

    A row has `input_ids`, `labels` and `position_ids`, which start again at 0 with each sample. Nothing is put between
    the samples, and the first token of each has no label.
    """

    def __init__(self, unpacked: CorpusSamples, length: int, cache: Cache) -> None:
        self.unpacked, self._length = unpacked, length
        key = digest_of(unpacked.fingerprint, "best fit", length, _BLOCK)
        self.fingerprint = key[:16]
        entry = cache.entry("rows", key, self._write_rows)
        self._members, self._edges = entry.array("members"), entry.array("edges")
        #: The share of the rows' positions that hold a token.
        self.fill: float = entry.metadata["tokens"] / (len(self) * length)

    def _write_rows(self, folder: Path) -> dict[str, Any]:
        """Write the numbers of the samples in the order of the rows, and where each row starts among them."""
        tokens = 0
        with open(folder / "members", "wb") as members, open(folder / "edges", "wb") as edges:
            edges.write(bytes(8))
            for start, stop in block_ranges(0, len(self.unpacked), _BLOCK):
                lengths = self.unpacked.lengths(start, stop).tolist()
                rows = best_fit_decreasing(lengths, self._length)
                members.write((start + np.fromiter(itertools.chain.from_iterable(rows), "<i8")).tobytes())
                edges.write((start + np.cumsum([len(row) for row in rows], dtype="<i8")).tobytes())
                tokens += sum(lengths)
        return {"tokens": tokens}

    def _row(self, index: int) -> list[int]:
        """Return the numbers of the samples in a row."""
        index = checked_index(len(self), index)
        start, stop = self._edges[index : index + 2].tolist()
        return list(self._members[start:stop].tolist())

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, index: int) -> dict[str, Any]:
        return join_samples([self.unpacked[number] for number in self._row(index)])

    def places(self, index: int) -> list[str]:
        return [place for number in self._row(index) for place in self.unpacked.places(number)]

    def omissions(self) -> list[Omission]:
        return self.unpacked.omissions()

    def describe(self) -> str:
        return f"{self.unpacked.describe()}; packed whole into {counted(len(self), 'row')}, {self.fill:.1%} full"


def join_samples(samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Join samples that have `input_ids` and `labels` into one packed row, which also has `position_ids`."""
    row: dict[str, Any] = {
        name: np.concatenate([sample[name] for sample in samples]) for name in ("input_ids", "labels")
    }
    row["position_ids"] = np.concatenate([np.arange(len(sample["input_ids"])) for sample in samples])
    row["labels"][row["position_ids"] == 0] = IGNORED
    offset = 0
    for sample in samples:
        for image in sample.get("images", ()):
            row.setdefault("images", []).append(replace(image, start=offset + image.start, stop=offset + image.stop))
        offset += len(sample["input_ids"])
    return row


def split_row(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the samples that are packed into a row. A sample that is not packed is returned alone."""
    if "position_ids" not in row:
        return [row]
    starts = np.flatnonzero(np.asarray(row["position_ids"]) == 0)[1:]
    parts = zip(np.split(row["input_ids"], starts), np.split(row["labels"], starts), strict=True)
    samples: list[dict[str, Any]] = [{"input_ids": ids, "labels": labels} for ids, labels in parts]
    for start, sample in zip([0, *starts.tolist()], samples, strict=True):
        if images := images_between(row.get("images", ()), start, start + len(sample["input_ids"])):
            sample["images"] = images
    return samples
