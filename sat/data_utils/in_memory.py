"""Data that a Python program passes in place of a path: a list of dicts, or a `datasets.Dataset`."""

import datetime
import decimal
import hashlib
import json
import math
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from sat.data_utils.samples import counted
from sat.errors import DataError, listing

#: Matches what `InMemory` says of its data.
DESCRIPTION = re.compile(r"<(list|Dataset) of [\d,]+ rows?, hash \w+>")
_ROWS_AT_A_TIME = 256


class InMemory(str):
    """A list of dicts or a `datasets.Dataset`, as a data source.

    Every other source is a string, and so is this one: a description such as `<list of 300 rows, hash 5e0c1a7b93d2>`.
    That is what messages, logs and run.json show. The data is not copied.
    """

    data: Any
    _digest: str

    @classmethod
    def of(cls, data: Any) -> "InMemory":
        """Return `data` as a source, or raise an error that says how to turn it into a list or a `Dataset`."""
        if _is_from_datasets(data, "DatasetDict", "IterableDatasetDict"):
            raise DataError(
                f"A {type(data).__name__} holds splits ({listing(map(str, data))}). Pass one, as in dataset['train']."
            )
        if _is_from_datasets(data, "IterableDataset"):
            raise DataError(
                "An IterableDataset has no length and no fixed rows, which shuffling and resuming need. "
                "Load it without streaming, or pass a part of it, as in list(dataset.take(10_000))."
            )
        if not isinstance(data, list | tuple) and not _is_from_datasets(data, "Dataset"):
            raise DataError(
                f"A {type(data).__name__} is not a data source. Give a path, a list of dicts or a datasets.Dataset. "
                "For a pandas DataFrame, pass frame.to_dict('records')."
            )
        kind = "list" if isinstance(data, list | tuple) else "Dataset"
        digest = _content_hash(data)
        source = cls(f"<{kind} of {counted(len(data), 'row')}, hash {digest[:12]}>")
        source.data, source._digest = data, digest
        return source

    def digest(self) -> str:
        """Return a hash of the content. A list is hashed again, because its owner may have changed it since."""
        return _content_hash(self.data) if isinstance(self.data, list | tuple) else self._digest

    def rows(self, only: Collection[str] | None = None) -> Iterator[dict[str, Any]]:
        """Yield each row, with arrays and tensors as lists. Columns that `only` does not name may be left out."""
        return _rows(self.data, only)

    def class_names(self) -> dict[str, list[str]]:
        """Map each `ClassLabel` column to the names of its classes."""
        return _class_names(self.data)


def as_setting(value: Any) -> Any:
    """Return the value of a setting such as `train_data`, with each list of dicts or `Dataset` in it as a source.

    A value that is no data at all, such as a number, is left for the config to refuse.
    """
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        is_one_source = any(isinstance(item, Mapping) and not _is_from_datasets(item, "DatasetDict") for item in value)
        if is_one_source:
            return InMemory.of(value)
        return [_as_one_source(item) for item in value]
    return _as_one_source(value)


def _as_one_source(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return InMemory.of(value)


def _is_from_datasets(value: object, *class_names: str) -> bool:
    """Return whether `value` is of one of these classes of the `datasets` library, without importing that."""
    module = sys.modules.get("datasets")
    return any(isinstance(value, getattr(module, name, ())) for name in class_names)


def _rows(data: Any, only: Collection[str] | None) -> Iterator[dict[str, Any]]:
    is_list = isinstance(data, list | tuple)
    if not is_list and data.format["type"] != "custom":  # a transform's rows exist only in Python
        from sat.data_utils.formats import arrow

        shown = None if data.format["output_all_columns"] else data.format["columns"]
        yield from arrow.rows_of(data.with_format("arrow", shown).iter(_ROWS_AT_A_TIME), only)
        return
    for number, row in enumerate(data):
        place = f"Row {number} (counting from 0) of the {type(data).__name__} that was given as data"
        if not isinstance(row, Mapping) or not all(isinstance(key, str) for key in row):
            raise DataError(f"{place} is {row!r:.60}. Each should be a dict of named fields, such as {{'text': ...}}.")
        try:
            yield {key: _plain(value, keeps_nulls=is_list) for key, value in row.items()}
        except RecursionError:
            raise DataError(f"{place} is nested too deeply to be a record, or contains itself.") from None


def _plain(value: Any, keeps_nulls: bool) -> Any:
    """Copy a value with arrays, tensors and tuples as lists, and with None for NaN, which is pandas' empty cell."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, keeps_nulls) for key, item in value.items() if keeps_nulls or item is not None}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else _plain(item, keeps_nulls) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _class_names(data: Any) -> dict[str, list[str]]:
    features = getattr(data, "features", {})
    return {name: list(kind.names) for name, kind in features.items() if _is_from_datasets(kind, "ClassLabel")}


def _content_hash(data: Any) -> str:
    digest = hashlib.sha256(json.dumps(_class_names(data)).encode())
    encoder = json.JSONEncoder(default=_stand_in)
    for row in _rows(data, None):
        digest.update(encoder.encode(row).encode())
    return digest.hexdigest()


def _stand_in(value: object) -> list[str]:
    """Return what to hash for a value that JSON lacks. An arbitrary object's text may hold its address, so skip it."""
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return [type(value).__name__, str(value)]
    return [type(value).__name__]
