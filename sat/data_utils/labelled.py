"""Samples for classification."""

import bisect
import itertools
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sat.data_utils.formats.encoding import tokenizer_digest
from sat.data_utils.formats.sources import Source, find_files, name_of
from sat.data_utils.formats.tables import read_rows
from sat.data_utils.labels import Classes, names_in
from sat.data_utils.samples import Samples, check_share, check_tokenizer, check_whole, counted, position_in, span_of
from sat.data_utils.storage.cache import Cache, digest_of
from sat.data_utils.storage.entries import Entry
from sat.data_utils.storage.mapped import ranges
from sat.data_utils.storage.store import Piece, Stored, write_pieces
from sat.errors import ConfigError, DataError, InputError, listing
from sat.tokenization.tokenizer import kept_positions

if TYPE_CHECKING:
    from sat.tokenization import Tokenizer


_BATCH = 256


def read_label_names(sources: Sequence[Source], label_column: str | None = None) -> tuple[str, ...]:
    """The labels in all of the sources: in numeric order if all are integers, and sorted otherwise."""
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not (names := names_in([path for source in sources for path in find_files(source)], label_column)):
        raise DataError(f"There is no labelled row in {listing(sources) or 'an empty list of sources'}. Add some.")
    return names


def labelled_samples(
    source: Source,
    *,
    seq_length: int,
    tokenizer: "Tokenizer",
    label_names: Sequence[str] | None = None,
    text_column: str | Sequence[str] | None = None,
    label_column: str | None = None,
    share: tuple[float, float] = (0.0, 1.0),
    cache_dir: str | os.PathLike[str] | None = None,
) -> "LabelledSamples":
    """Samples of `input_ids` and a class number, `labels`, from TSV, CSV or JSONL.

    `text_column` may name two columns, for pairs. `share` takes the rows between two fractions of each class.
    """
    seq_length, share = check_whole("seq_length", seq_length, 1), check_share(share)
    check_tokenizer(tokenizer, source)
    columns = [text_column] if isinstance(text_column, str) else text_column
    if columns is not None and not 1 <= len(columns) <= 2:
        raise ConfigError(f"text_column is {text_column!r}. Name one column, or two for pairs.")
    cache, paths = Cache(cache_dir), find_files(source)
    classes = Classes(read_label_names([source], label_column) if label_names is None else label_names)
    writer = _Writer(tokenizer, seq_length, classes, columns, label_column)
    entry = cache.entry("labelled", [*map(cache.digest, paths), writer.key], lambda folder: writer.write(folder, paths))
    return LabelledSamples(name_of(source, paths), entry, classes.names, seq_length, share, cache)


class _Writer:
    def __init__(
        self, tokenizer: "Tokenizer", length: int, classes: Classes, texts: Sequence[str] | None, label: str | None
    ) -> None:
        self._backend, self._length, self._classes = tokenizer.backend, length, classes
        self._texts, self._label = texts, label
        self._has_segments = "token_type_ids" in tokenizer("a", "b")
        # GPT-2's tokenizer puts nothing between two texts, so a model could not tell where the first one ends.
        end = tokenizer.eos_token_id
        self._parting = [] if end is None or self._backend.num_special_tokens_to_add(True) else [end]
        self.key = [tokenizer_digest(tokenizer), self._has_segments, self._parting, length, classes.names, texts, label]

    def write(self, folder: Path, paths: list[Path]) -> dict[str, Any]:
        counts, widths = [0] * len(self._classes.names), set()

        def pieces() -> Iterator[Piece]:
            for path in paths:
                rows = read_rows(path, self._texts, self._label)
                while batch := list(itertools.islice(rows, _BATCH)):
                    widths.add(width := len(batch[0].texts))
                    if len(widths) > 1:
                        raise DataError(f"Only one of {paths[0]} and {path} holds pairs of texts. Give text_column.")
                    encodings = self._backend.encode_batch_fast([r.texts if width == 2 else r.texts[0] for r in batch])
                    for row, encoding in zip(batch, encodings, strict=True):
                        number = self._classes.number(row.label, f"{path}, line {row.line}")
                        ids, types, is_cut = self._fit(encoding, width == 2)
                        if not ids:
                            raise DataError(f"{path}, line {row.line}: the text gives no token. Remove the row.")
                        counts[number] += 1
                        labels.write(struct.pack("<i", number))
                        truncated.write(bytes([is_cut]))
                        yield Piece(ids, row.line, types if width == 2 and self._has_segments else None)

        with open(folder / "labels", "wb") as labels, open(folder / "truncated", "wb") as truncated:
            return write_pieces(folder, pieces()) | {"counts": counts}

    def _fit(self, encoding: Any, is_pair: bool) -> tuple[list[int], list[int], bool]:
        parting = self._parting if is_pair else []
        ids, types, room = encoding.ids, encoding.type_ids, self._length - len(parting)
        kept: Sequence[int] = range(len(ids))
        if is_cut := len(ids) > room:
            try:
                kept = kept_positions(encoding, room, left=False)
            except InputError:
                raise ConfigError(f"seq_length is {self._length}, which leaves no room for text. Raise it.") from None
            ids, types = [ids[i] for i in kept], [types[i] for i in kept]
        at = bisect.bisect_left(kept, encoding.sequence_ids.count(0)) if parting else 0
        return ids[:at] + parting + ids[at:], types[:at] + [0] * len(parting) + types[at:], is_cut


class LabelledSamples(Samples):
    def __init__(
        self, name: str, entry: Entry, names: tuple[str, ...], length: int, share: tuple[float, float], cache: Cache
    ) -> None:
        self.label_names, self._name, self._length = names, name, length
        self._documents, self._labels = Stored(Path(name), entry, "line"), entry.array("labels", "<i4")
        chosen = cache.entry("rows", [entry.folder.name, share], lambda folder: self._choose(folder, entry, share))
        self._rows, self._truncated = chosen.array("rows"), chosen.facts["truncated"]
        if not len(self._rows):
            part, fix = ("", "Add some") if share == (0, 1) else (f"The share {share} of ", "Take a larger share")
            raise DataError(f"{part}{name} has no rows. {fix}.")
        contents = cache.digest(self._labels.path), cache.digest(self._rows.path)
        self.fingerprint = digest_of(self._documents.digest(cache), contents, names)[:16]

    def _choose(self, folder: Path, entry: Entry, share: tuple[float, float]) -> dict[str, Any]:
        """Each class is shared out by itself, so that a file sorted by label gives no share of one class."""
        wanted = [span_of(share, count) for count in entry.facts["counts"]]
        seen, truncated, is_cut = [itertools.count() for _ in wanted], 0, entry.array("truncated", "u1")
        with open(folder / "rows", "wb") as output:
            for start, stop in ranges(0, len(self._labels)):
                labels = self._labels.read(start, stop).tolist()
                rows = np.flatnonzero([next(seen[label]) in wanted[label] for label in labels])
                truncated += int(is_cut.read(start, stop)[rows].sum())
                output.write((start + rows).astype("<i8").tobytes())
        return {"truncated": truncated}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = int(self._rows[position_in(len(self), index)])
        sample = {"input_ids": self._documents[row].astype(np.int64), "labels": int(self._labels[row])}
        if self._documents.marks is not None:
            sample["token_type_ids"] = self._documents.marks[slice(*self._documents.edges(row, row + 1))].astype(
                np.int64
            )
        return sample

    def describe(self) -> str:
        return (
            f"{self._name}: {counted(len(self), 'sample')} with {counted(len(self.label_names), 'label')} "
            f"({listing(self.label_names, 5)}), {self._truncated:,} truncated to {self._length} tokens"
        )
