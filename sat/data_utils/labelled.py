"""Datasets for text classification, from records that each have a text and a label."""

import bisect
import itertools
import json
import os
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding

from sat.data_utils.formats.tables import Columns, column_key
from sat.data_utils.in_memory import as_setting
from sat.data_utils.labels import Classes, clean_label, find_classes, match_classes, warn_of_merges, warn_of_typos
from sat.data_utils.records import Record, check_text, class_names, peek_fields, read_records
from sat.data_utils.samples import (
    Samples,
    check_integer,
    check_share,
    check_tokenizer,
    checked_index,
    counted,
    share_range,
)
from sat.data_utils.sources import RECORD_FORMATS, DataFile, DataSource, as_source, find_files, source_name
from sat.data_utils.storage.arrays import Entry, block_ranges
from sat.data_utils.storage.cache import Cache, digest_of
from sat.data_utils.storage.token_store import CachedDocuments, Chunk, write_chunks
from sat.data_utils.tokenizing import tokenizer_digest
from sat.errors import ConfigError, DataError, InputError, listing, printable
from sat.tokenization import Tokenizer
from sat.tokenization.tokenizer import kept_positions

# The usual column names, in order of preference.
_LABEL_COLUMNS = ("label", "labels", "gold_label", "class", "category", "target", "sentiment")
_TEXT_COLUMNS = (
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    *((name,) for name in ("text", "sentence", "review", "content", "document", "comment", "tweet", "message")),
)
_EMPTY_LABELS = ("", "NaN", "#N/A")  # how pandas and spreadsheets write an empty cell
_FORMULA_ERROR = re.compile(r"#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!)")
_MAX_CLASSES = 100_000
_ROWS_PER_BATCH = 256  # rows passed to one call of the tokenizer


def read_label_names(sources: DataSource | Sequence[DataSource], label_column: str | None = None) -> tuple[str, ...]:
    """Return the classes found in labelled data: in numeric order if all are integers, and sorted otherwise.

    A `ClassLabel` column of the `datasets` library gives its own classes, in its own order.
    """
    given = as_setting(sources)
    names = [given] if isinstance(given, str) else given
    declared: dict[str, None] = {}
    first_places: dict[str, str] = {}
    for file in (file for source in names for file in find_files(source)):
        rows = _LabelledRows(file, (), label_column)
        if rows.class_names is not None:
            declared |= dict.fromkeys(rows.class_names)
            continue
        for row in rows.read():
            first_places.setdefault(row.label, row.place)
            if len(first_places) > _MAX_CLASSES:
                raise DataError(f"{file.path} has over {_MAX_CLASSES:,} different labels. Check label_column.")
    if not first_places and not declared:
        raise DataError(f"There is no labelled row in {listing(names) or 'an empty list of sources'}. Add some.")
    if declared:  # the labels of the other files must be these classes, by name or by number
        return tuple(declared)
    warn_of_typos(first_places)
    return find_classes(first_places)


def labelled_samples(
    source: DataSource,
    *,
    seq_length: int,
    tokenizer: Tokenizer,
    label_names: Sequence[str] | None = None,
    text_column: str | Sequence[str] | None = None,
    label_column: str | None = None,
    share: tuple[float, float] = (0.0, 1.0),
    cache_dir: str | os.PathLike[str] | None = None,
) -> "LabelledSamples":
    """Return a classification dataset whose samples have `input_ids`, and a class number as `labels`.

    `source` holds records. Columns that are not named are found by their usual names, and `text_column` may name
    two, for sentence pairs. `label_names` lists the classes in order, and defaults to those in the data. `share` takes
    the rows between two fractions of each class. Texts are truncated to `seq_length` tokens.
    """
    source = as_source(source)
    seq_length, share = check_integer("seq_length", seq_length, 1), check_share(share)
    check_tokenizer(tokenizer, source)
    text_columns = [text_column] if isinstance(text_column, str) else text_column
    if text_columns is not None and not 1 <= len(text_columns) <= 2:
        raise ConfigError(f"text_column is {text_column!r}. Name one column, or two for pairs.")
    cache, files = Cache(cache_dir), find_files(source)
    if label_names is None:
        label_names = read_label_names([source], label_column)
    classes = Classes(label_names)
    writer = _RowWriter(tokenizer, seq_length, classes, text_columns, label_column)
    key = [[(file.digest(cache), file.format) for file in files], writer.key]
    entry = cache.entry("labelled", key, lambda folder: writer.write(folder, files))
    name = source_name(source, files)
    warn_of_merges(name, entry.metadata["merges"])
    return LabelledSamples(name, files, entry, classes.names, seq_length, share, cache)


class _Row(NamedTuple):
    texts: tuple[str, ...]
    label: str
    line: int
    place: str


class _LabelledRows:
    """Finds the text and label columns of a file, and reads them. With `text_columns=()`, only the labels are read."""

    def __init__(self, file: DataFile, text_columns: Sequence[str] | None, label_column: str | None) -> None:
        self._file = file = file.as_records()
        if file.format not in RECORD_FORMATS:
            raise DataError(
                f"{file.path} holds token ids. Classification reads records with a text and a label, such as a CSV."
            )
        label_choices = _LABEL_COLUMNS if label_column is None else (label_column,)
        text_choices = _TEXT_COLUMNS if text_columns is None else (text_columns,)
        all_texts = [*itertools.chain.from_iterable(_TEXT_COLUMNS), *(text_columns or ())]
        self._columns = Columns(label_choices, all_texts, trims_cells=True)
        header = peek_fields(file, self._columns)
        [self._label_name] = _find_columns(header, [(name,) for name in label_choices], "label")
        self._text_names = _find_columns(header, text_choices, "text")
        #: The classes that the file's labels are the numbers of, if it names them.
        self.class_names = class_names(file, self._label_name)

    def read(self, classes: Sequence[str] = ()) -> Iterator[_Row]:
        """Yield the texts and the label of each record.

        Where the file names its classes, a label is given by name, so that their order in `classes` does not matter.
        If `classes` has none of those names, as when it is ("LABEL_0", "LABEL_1"), it is given by number.
        """
        label_name, text_names = self._label_name, self._text_names
        names = self.class_names
        is_by_name = names is not None and any(number is not None for number in match_classes(names, classes))
        for fields, line, place, nulls in read_records(self._file, self._columns, only=[*text_names, label_name]):
            for name in (*text_names, label_name):
                if name not in fields and name not in nulls:
                    raise DataError(f"{place} has no {name!r}, as the first {self._file.unit} does. Add it.")
            value = fields.get(label_name)
            if names is not None and isinstance(value, int):
                if not 0 <= value < len(names):
                    raise DataError(f"{place} has no class: its label is {value}. Leave out the unlabelled rows.")
                if is_by_name:
                    value = names[value]
            label = _parse_label(value, label_name, place)
            texts = tuple(check_text(fields.get(name), name, place).strip() for name in text_names)
            if texts and not any(texts):
                raise DataError(f"{place}: the text, {text_names[0]!r}, is empty. Fill it in, or remove the row.")
            yield _Row(texts, label, line, place)


def _find_columns(header: Record, choices: Sequence[Sequence[str]], role: str) -> list[str]:
    """Return the file's own names for the first group of columns in `choices` that it has in full."""
    names = [*header.fields, *header.nulls]
    keys = [column_key(name) for name in names]
    for choice in choices:
        if all(column_key(name) in keys for name in choice):
            for name in choice:
                if keys.count(column_key(name)) > 1:
                    raise DataError(f"{header.place} has two columns named {name!r}. Rename one.")
            return [names[keys.index(column_key(name))] for name in choice]
    wanted = listing((" with ".join(map(repr, choice)) for choice in choices), 8)
    found = listing(f"{name!r:.40}" for name in names)
    raise DataError(
        f"{header.place} has no {role} column ({wanted}). Its columns are: {found}. "
        f"Name one with {role}_column. A table's first row should hold the names."
    )


def _parse_label(value: object, column: str, place: str) -> str:
    """Return a cell or a JSON value as the text of a label, refusing one that is empty or cannot be a class."""
    if isinstance(value, list | dict):
        raise DataError(f"{place}: the label is a list or an object. Give each row one class, by name or number.")
    if value is None:
        label = ""
    elif isinstance(value, str):
        label = clean_label(check_text(value, column, place))
    elif isinstance(value, int | float):
        label = json.dumps(value)
    else:
        raise DataError(f"{place}: the label is a {type(value).__name__}. Give each row one class, by name or number.")
    if label in _EMPTY_LABELS:
        raise DataError(f"{place}: the label, {column!r}, is empty. Fill it in, or remove the row.")
    if _FORMULA_ERROR.fullmatch(label):
        raise DataError(f"{place}: the label is {label}, the error of a spreadsheet's formula. Correct the cell.")
    return label


class _RowWriter:
    """Tokenises labelled rows into a cache entry: the ids, each row's class number, and whether it was truncated."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        seq_length: int,
        classes: Classes,
        text_columns: Sequence[str] | None,
        label_column: str | None,
    ) -> None:
        self._backend, self._seq_length, self._classes = tokenizer.backend, seq_length, classes
        self._text_columns, self._label_column = text_columns, label_column
        self._has_token_types = "token_type_ids" in tokenizer("a", "b")
        # GPT-2's tokenizer puts nothing between the texts of a pair, so its end token is used as the separator.
        self._separator: list[int] = []
        if tokenizer.eos_token_id is not None and not self._backend.num_special_tokens_to_add(True):
            self._separator = [tokenizer.eos_token_id]
        tokenizing = [tokenizer_digest(tokenizer), self._has_token_types, self._separator, seq_length]
        #: Everything besides the files that the entry depends on.
        self.key = [*tokenizing, classes.names, text_columns, label_column]

    def write(self, folder: Path, files: list[DataFile]) -> dict[str, Any]:
        """Write the rows of all the files into the entry's folder, and return its metadata."""
        counts = [0] * len(self._classes.names)
        class_of_label: dict[str, int] = {}
        ends: list[int] = []

        def chunks() -> Iterator[Chunk]:
            for row, encoding in self._encoded_rows(files, ends):
                if row.label not in class_of_label:
                    class_of_label[row.label] = self._classes.number(row.label, row.place)
                number, is_pair = class_of_label[row.label], len(row.texts) == 2
                ids, types, is_truncated = self._truncate(encoding, is_pair)
                if not ids:
                    raise DataError(f"{row.place}: the text gives no token. Remove the row.")
                counts[number] += 1
                labels.write(struct.pack("<i", number))
                truncated.write(bytes([is_truncated]))
                yield Chunk(ids, row.line, types if is_pair and self._has_token_types else None)

        with open(folder / "labels", "wb") as labels, open(folder / "truncated", "wb") as truncated:
            metadata = write_chunks(folder, chunks())
        return metadata | {"counts": counts, "ends": ends, "merges": self._classes.describe_merges(class_of_label)}

    def _encoded_rows(self, files: list[DataFile], ends: list[int]) -> Iterator[tuple[_Row, Encoding]]:
        """Yield each row with its tokens. After each file, append the number of rows so far to `ends`."""
        texts_per_row, total = set(), 0
        for file in files:
            rows = _LabelledRows(file, self._text_columns, self._label_column).read(self._classes.names)
            while batch := list(itertools.islice(rows, _ROWS_PER_BATCH)):
                texts_per_row.add(len(batch[0].texts))
                if len(texts_per_row) > 1:
                    raise DataError(f"Only one of {files[0].path} and {file.path} holds pairs. Give text_column.")
                inputs = [row.texts if len(row.texts) == 2 else row.texts[0] for row in batch]
                yield from zip(batch, self._backend.encode_batch_fast(inputs), strict=True)
                total += len(batch)
            ends.append(total)

    def _truncate(self, encoding: Encoding, is_pair: bool) -> tuple[list[int], list[int], bool]:
        """Return a row's ids and token types, at most `seq_length` of each, and whether any were dropped."""
        separator = self._separator if is_pair else []
        ids, types, room = encoding.ids, encoding.type_ids, self._seq_length - len(separator)
        kept: Sequence[int] = range(len(ids))
        is_truncated = len(ids) > room
        if is_truncated:
            try:
                kept = kept_positions(encoding, room, left=False)
            except InputError:
                raise ConfigError(
                    f"seq_length is {self._seq_length}, which leaves no room for text. Raise it."
                ) from None
            ids, types = [ids[i] for i in kept], [types[i] for i in kept]
        if separator:
            second_starts = bisect.bisect_left(kept, encoding.sequence_ids.count(0))
            ids[second_starts:second_starts] = separator
            types.insert(second_starts, 0)
        return ids, types, is_truncated


class LabelledSamples(Samples):
    """The dataset that `labelled_samples` returns. `label_names` holds its classes in order."""

    def __init__(
        self,
        name: str,
        files: list[DataFile],
        entry: Entry,
        names: tuple[str, ...],
        length: int,
        share: tuple[float, float],
        cache: Cache,
    ) -> None:
        self.label_names, self._name, self._length = names, name, length
        self._merges = entry.metadata["merges"]
        self._documents, self._labels = CachedDocuments(Path(name), entry, "line"), entry.array("labels", "<i4")
        # The rows of all files are in one entry. These name a row by its own file, and say where each file's rows end.
        self._files = [CachedDocuments(file.path, entry, file.unit) for file in files]
        self._ends = entry.metadata["ends"]
        chosen = cache.entry("rows", [entry.folder.name, share], lambda folder: self._choose_rows(folder, entry, share))
        self._rows, self._truncated = chosen.array("rows"), chosen.metadata["truncated"]
        if not len(self._rows):
            if share == (0, 1):
                raise DataError(f"{name} has no rows. Add some.")
            raise DataError(f"The share {share} of {name} has no rows. Take a larger share.")
        contents = cache.digest(self._labels.path), cache.digest(self._rows.path)
        self.fingerprint = digest_of(self._documents.digest(cache), contents, names)[:16]

    def _choose_rows(self, folder: Path, entry: Entry, share: tuple[float, float]) -> dict[str, Any]:
        """Write the numbers of the rows in `share`. The split is stratified, since files are often sorted by label."""
        wanted = [share_range(share, count) for count in entry.metadata["counts"]]
        seen = [itertools.count() for _ in wanted]
        is_truncated, truncated = entry.array("truncated", "u1"), 0
        with open(folder / "rows", "wb") as output:
            for start, stop in block_ranges(0, len(self._labels)):
                labels = self._labels.read(start, stop).tolist()
                rows = np.flatnonzero([next(seen[label]) in wanted[label] for label in labels])
                truncated += int(is_truncated.read(start, stop)[rows].sum())
                output.write((start + rows).astype("<i8").tobytes())
        return {"truncated": truncated}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = int(self._rows[checked_index(len(self), index)])
        sample = {"input_ids": self._documents[row].astype(np.int64), "labels": int(self._labels[row])}
        if self._documents.marks is not None:
            start, stop = self._documents.edges(row, row + 1)
            sample["token_type_ids"] = self._documents.marks[start:stop].astype(np.int64)
        return sample

    def places(self, index: int) -> list[str]:
        row = int(self._rows[checked_index(len(self), index)])
        return [self._files[bisect.bisect_right(self._ends, row)].place(row)]

    def describe(self) -> str:
        text = (
            f"{self._name}: {counted(len(self), 'sample')} with {counted(len(self.label_names), 'label')} "
            f"({listing(self.label_names, 5)}), {self._truncated:,} truncated to {self._length} tokens"
        )
        if self._merges:
            text += f"; {self._merges}"
        return printable(text)
