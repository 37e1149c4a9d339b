"""Reads JSON, tables, Parquet, Arrow and data in memory alike, as records: dicts from a field's name to its value.

Training, evaluation and `sat tokenize` all read such data through `read_records`, so a new record format needs a
branch here and a suffix in `sources`, and nothing else.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from sat.data_utils.formats import json_records, tables
from sat.data_utils.formats.tables import Columns
from sat.data_utils.sources import DataFile
from sat.errors import DataError, did_you_mean, listing


class Record(NamedTuple):
    """One line of JSONL, one item of a JSON array, or one row."""

    #: The values by field name. Names are trimmed and in lower case, unless that would make two of them equal.
    fields: Mapping[str, Any]
    #: The number of the line, item or row, as `DataFile.place` takes it.
    line: int
    #: The file and that number, as the start of an error message.
    place: str
    #: The fields that were null. They count as absent, since a file with columns has no other way to leave one out.
    nulls: tuple[str, ...] = ()

    def value(self, key: str) -> Any:
        """Return the field `key`, or raise an error that lists the fields that the record has."""
        for name in (key, key.strip().lower()):
            if name in self.fields:
                return self.fields[name]
        if key in self.nulls or key.strip().lower() in self.nulls:
            raise DataError(f"{self.place}: {key!r} is null or missing. Fill it in, or remove the record.")
        raise DataError(
            f"{self.place} has no {key!r}, only: {listing(self.fields) or 'nothing'}. "
            f"Give every record that field, or name another as the key.{did_you_mean(key, self.fields)}"
        )

    def text(self, key: str) -> str:
        """Return the field `key`, which must be a string."""
        return check_text(self.value(key), key, self.place)


def read_records(file: DataFile, columns: Columns, only: Collection[str] | None = None) -> Iterator[Record]:
    """Yield the records of a file in one of the `RECORD_FORMATS`.

    `columns` names the fields by which a table's header is found. If `only` names the fields that are needed, Parquet
    and Arrow do not decode the others.
    """
    for number, values in _numbered_rows(file, columns, only):
        if file.is_table:
            yield Record(values, number, file.place(number))
            continue
        fields = {key.strip().lower(): value for key, value in values.items()}
        if len(fields) < len(values):
            fields = values
        present = {key: value for key, value in fields.items() if value is not None}
        yield Record(present, number, file.place(number), tuple(key for key in fields if key not in present))


def peek_fields(file: DataFile, columns: Columns) -> Record:
    """Return a record that shows which fields a file has: its first, or a table's header with empty values."""
    if file.is_table:
        header = _header(file, columns)
        return Record({name.lower(): "" for name in header.names if name}, header.line, file.place(header.line))
    for record in read_records(file, columns):
        return record
    if file.format == "jsonl":
        raise DataError(f"{file.path} has only blank lines. Remove it, or write it again.")
    raise DataError(f"{file.path} has no {file.unit}s. Leave it out, or add some.")


def class_names(file: DataFile, column: str) -> list[str] | None:
    """Return the names of the classes if `column` is a `ClassLabel` of the `datasets` library, and otherwise None."""
    found = {}
    if file.in_memory is not None:
        found = file.in_memory.class_names()
    elif file.format in ("parquet", "arrow"):
        from sat.data_utils.formats import arrow

        found = arrow.class_names(arrow.read_schema(file.path, file.format == "parquet"))
    return next((names for name, names in found.items() if column in (name, name.strip().lower())), None)


def _numbered_rows(
    file: DataFile, columns: Columns, only: Collection[str] | None
) -> Iterator[tuple[int, dict[str, Any]]]:
    if file.in_memory is not None:
        return enumerate(file.in_memory.rows(only))
    if file.is_table:
        return tables.read_rows(file.path, _header(file, columns))
    if file.format == "jsonl":
        return json_records.read_jsonl(file.path)
    if file.format == "json":
        return enumerate(json_records.read_array(file.path))
    from sat.data_utils.formats import arrow

    return enumerate(arrow.read_rows(file.path, file.format == "parquet", only))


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
