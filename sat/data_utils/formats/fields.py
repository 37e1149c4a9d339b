"""Takes ids and text out of records."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sat.data_utils.formats.example import Example
from sat.data_utils.formats.tfrecord import records
from sat.data_utils.samples import IGNORED
from sat.data_utils.storage.reading import json_lines
from sat.data_utils.storage.store import Piece, as_ids
from sat.errors import DataError, did_you_mean, listing

_MASKS = ("attention_mask", "input_mask")


def field(record: Mapping[str, Any], key: str, place: str) -> Any:
    if (name := key if key in record else key.strip().lower()) not in record:
        raise DataError(
            f"{place} has no {key!r}, only: {listing(record) or 'nothing'}. "
            f"Give every line that field, or name another as the key.{did_you_mean(key, record)}"
        )
    return record[name]


def text_field(record: Mapping[str, Any], key: str, place: str) -> str:
    return check_text(field(record, key, place), key, place)


def check_text(value: Any, key: str, place: str) -> str:
    if not isinstance(value, str):
        what = "null" if value is None else "an object" if isinstance(value, Mapping) else f"a {type(value).__name__}"
        raise DataError(f"{place}: {key!r} is {what}. It should be text, in double quotes.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise DataError(f"{place}: {key!r} holds {half}, which is half of a character. Remove it.") from None
    return value


def tfrecord_ids(path: Path, indexes: list[Path], key: str, for_training: bool) -> Iterator[Piece]:
    for number, payload in enumerate(records(path, indexes)):
        place = f"{path}, record {number} (counting from 0)"
        example = Example(payload, place)
        masks = [name for name in _MASKS if for_training and name in example]
        ids = as_ids(example.integers(key), place)
        yield Piece(ids[_real(ids, example.integers(masks[0]), masks[0], place)] if masks else ids, number)


def jsonl_ids(path: Path, key: str, for_training: bool) -> Iterator[Piece]:
    for number, record in json_lines(path):
        place = f"{path}, line {number}"
        if isinstance(value := field(record, key, place), str):
            raise DataError(f"{place}: {key!r} is text, not a list of token ids. `sat tokenize` makes ids of text.")
        ids, marks = as_ids(value, place), None
        if for_training and isinstance(record.get("labels"), list):
            labels = as_ids(record["labels"], place)
            marks = labels != IGNORED
            if len(labels) != len(ids) or (labels != ids)[marks].any():
                raise DataError(f"{place}: each of 'labels' should be the id at its place, not shifted, or {IGNORED}.")
        if masks := [name for name in _MASKS if for_training and name in record]:
            real = _real(ids, as_ids(record[masks[0]], f"{place}, {masks[0]!r}"), masks[0], place)
            ids, marks = ids[real], None if marks is None else marks[real]
        yield Piece(ids, number, marks)


def _real(ids: np.ndarray, mask: np.ndarray, name: str, place: str) -> np.ndarray:
    if len(mask) != len(ids):
        raise DataError(f"{place} has {len(ids)} ids, but {len(mask)} values in {name!r}. Give each id a 1 or a 0.")
    return np.asarray(mask != 0)
