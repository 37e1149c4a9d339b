"""Reads JSONL, CSV and TSV files alike, as records: dicts from a field's name to its value.

Training, evaluation and `sat tokenize` all read such files through `read_records`, so a new record format needs a
branch here and a suffix in `sources`, and nothing else.
"""

import json
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from sat.data_utils.formats import tables
from sat.data_utils.formats.tables import Columns
from sat.data_utils.formats.text import read_lines
from sat.data_utils.sources import DataFile
from sat.errors import DataError, did_you_mean, listing
from sat.files import why_not_json


class Record(NamedTuple):
    """One line of JSONL or one row of a table."""

    #: The values by field name. Names are trimmed and in lower case, unless that would make two of them equal.
    fields: Mapping[str, Any]
    line: int
    #: The file and the line, as the start of an error message.
    place: str

    def value(self, key: str) -> Any:
        """Return the field `key`, or raise an error that lists the fields that the record has."""
        for name in (key, key.strip().lower()):
            if name in self.fields:
                return self.fields[name]
        raise DataError(
            f"{self.place} has no {key!r}, only: {listing(self.fields) or 'nothing'}. "
            f"Give every line that field, or name another as the key.{did_you_mean(key, self.fields)}"
        )

    def text(self, key: str) -> str:
        """Return the field `key`, which must be a string."""
        return check_text(self.value(key), key, self.place)


def read_records(file: DataFile, columns: Columns) -> Iterator[Record]:
    """Yield the records of a JSONL, CSV or TSV file. `columns` names the fields by which a table's header is found."""
    if file.format == "jsonl":
        return read_jsonl(file.path)
    rows = tables.read_rows(file.path, _header(file, columns))
    return (Record(cells, line, f"{file.path}, line {line}") for line, cells in rows)


def peek_fields(file: DataFile, columns: Columns) -> Record:
    """Return a record that shows which fields a file has: JSONL's first line, or a table's header with empty values."""
    if file.format != "jsonl":
        header = _header(file, columns)
        fields = {name.lower(): "" for name in header.names if name}
        return Record(fields, header.line, f"{file.path}, line {header.line}")
    with closing(read_jsonl(file.path)) as records:
        for record in records:
            return record
    raise DataError(f"{file.path} has only blank lines. Remove it, or write it again.")


def read_jsonl(path: Path) -> Generator[Record, None, None]:
    """Yield the JSON object on each line of a file, skipping blank lines."""
    for number, line in read_lines(path):
        line = line.lstrip("\ufeff").strip()  # files joined with `cat` have a byte-order mark at each join
        if line:
            place = f"{path}, line {number}"
            yield Record(_parse_object(line, place), number, place)


def check_text(value: object, key: str, place: str) -> str:
    """Return the value of the field `key` if it is a string that a tokenizer can take, and raise otherwise."""
    if value is None:
        raise DataError(f"{place}: {key!r} is null or missing. It should be text.")
    if not isinstance(value, str):
        what = "an object" if isinstance(value, Mapping) else f"a {type(value).__name__}"
        raise DataError(f"{place}: {key!r} is {what}. It should be text, in double quotes.")
    try:
        value.encode()
    except UnicodeEncodeError as error:  # JSON can spell a lone surrogate, such as "\ud83d"
        half = ascii(value[error.start])
        raise DataError(f"{place}: {key!r} holds {half}, which is half of a character. Remove it.") from None
    return value


def _header(file: DataFile, columns: Columns) -> tables.Header:
    return tables.find_header(file.path, columns, is_tsv=file.format == "tsv")


def _parse_object(line: str, place: str) -> dict[str, Any]:
    fix = 'JSONL has one whole object, {"key": ...}, on each line'
    if line.startswith("["):
        raise DataError(f"{place}: this is a JSON list. {fix}. To convert a list of objects: jq -c '.[]' FILE")
    try:
        record = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise DataError(f"{place}, column {error.colno}: {why_not_json(error)} {fix}.") from None
    except RecursionError:
        raise DataError(f"{place} is nested too deeply to be a record. {fix}.") from None
    except ValueError as error:
        raise DataError(f"{place}: {error}") from None
    if not isinstance(record, _JsonObject):
        raise DataError(f"{place} holds a {type(record).__name__}. {fix}.")
    for key, value in record.pairs:
        if record[key] is not value and record[key] != value:
            raise DataError(f"{place} sets {key!r} twice, to different values. Keep one.")
    fields = {key.strip().lower(): value for key, value in record.items()}
    return fields if len(fields) == len(record) else record


class _JsonObject(dict[str, Any]):
    """A JSON object that also keeps its key-value pairs, since a dict silently drops a key that is repeated."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


_DECODER = json.JSONDecoder(object_pairs_hook=_JsonObject)
