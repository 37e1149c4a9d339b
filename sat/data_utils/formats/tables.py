"""The rows of TSV, CSV and JSONL, as spreadsheets and people save them."""

import csv
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from sat.data_utils.formats.fields import check_text
from sat.data_utils.formats.sources import detect
from sat.data_utils.samples import counted
from sat.data_utils.storage.reading import MAX_RECORD, json_lines, lines
from sat.errors import DataError, listing

_LABELS = ("label", "labels", "gold_label", "class", "category", "target", "sentiment")
_TEXTS = (
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    *((name,) for name in ("text", "sentence", "review", "content", "document", "comment", "tweet", "message")),
)
_SEPARATORS = "\t,;|"
# A title or notes may stand above the header, in at most this many lines.
_HEADER_WITHIN = 20
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_SHEET_ERROR = re.compile(r"#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!)")
_TOTALS = ("total", "totals", "grandtotal", "sum")


class Row(NamedTuple):
    line: int
    texts: tuple[str, ...]
    label: str


def read_rows(path: Path, texts: Sequence[str] | None, label: str | None) -> Iterator[Row]:
    """Columns that are None are found by their usual names. With `texts` empty, only labels are read."""
    if (form := detect(path)) not in ("jsonl", "text"):
        raise DataError(f"{path} holds token ids. Classification reads TSV, CSV or JSONL, with a text and a label.")
    for line, names, cells in (_json_cells if form == "jsonl" else _table_cells)(path, texts, label):
        place = f"{path}, line {line}"
        if not (value := _label_text(cells[-1], place)):
            raise DataError(f"{place}: the label, {names[-1]!r}, is empty. Fill it in, or remove the row.")
        found = tuple(check_text(cell, name, place).strip() for name, cell in zip(names, cells[:-1], strict=False))
        if found and not any(found):
            raise DataError(f"{place}: the text, {names[0]!r}, is empty. Fill it in, or remove the row.")
        yield Row(line, found, value)


def _label_text(cell: Any, place: str) -> str:
    if isinstance(cell, list | dict):
        raise DataError(f"{place}: the label is a list or an object. Give each row one class, by name or number.")
    text = (
        ""
        if cell is None
        else plain_label(check_text(cell, "label", place) if isinstance(cell, str) else json.dumps(cell))
    )
    if _SHEET_ERROR.fullmatch(text):
        raise DataError(f"{place}: the label is {text}, the error of a spreadsheet's formula. Correct the cell.")
    return "" if text in ("NaN", "#N/A") else text  # how pandas and spreadsheets write an empty cell


def plain_label(text: str) -> str:
    """A column of whole numbers comes back from pandas and spreadsheets as 1.0, 1,00 or 1.00E+00."""
    if re.fullmatch(r"[+-]?\d(\.\d{1,18})?[eE]\+0\d", text.strip()) and float(text).is_integer():
        return str(int(float(text)))
    whole = re.fullmatch(r"([+-]?\d{1,18})(?:[.,]00?)?", text.strip())
    return str(int(whole[1])) if whole else unicodedata.normalize("NFC", " ".join(text.split()))


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _choose(header: Sequence[str], texts: Sequence[str] | None, label: str | None, place: str) -> list[int]:
    """The positions of the text columns, and then of the label's."""
    keys = [_key(name) for name in header]

    def find(choices: Sequence[Sequence[str]], role: str) -> list[int]:
        names = next((names for names in choices if all(_key(name) in keys for name in names)), None)
        if names is None:
            wanted = listing((" with ".join(map(repr, names)) for names in choices), 8)
            raise DataError(
                f"{place} has no {role} column ({wanted}). Its columns are: {listing(f'{n!r:.40}' for n in header)}. "
                f"Name one with {role}_column. A table's first row should hold the names."
            )
        if repeated := [name for name in names if keys.count(_key(name)) > 1]:
            raise DataError(f"{place} has two columns named {repeated[0]!r}. Rename one.")
        return [keys.index(_key(name)) for name in names]

    labels = find([(name,) for name in (_LABELS if label is None else [label])], "label")
    return find(_TEXTS if texts is None else [texts], "text") + labels


_Cells = Iterator[tuple[int, list[str], list[Any]]]


def _json_cells(path: Path, texts: Sequence[str] | None, label: str | None) -> _Cells:
    names: list[str] = []
    for line, record in json_lines(path):
        header = list(record)
        names = names or [header[column] for column in _choose(header, texts, label, f"{path}, line {line}")]
        if missing := [name for name in names if name not in record]:
            raise DataError(f"{path}, line {line} has no {missing[0]!r}, as the first line does. Add it.")
        yield line, names, [record[name] for name in names]


def _table_cells(path: Path, texts: Sequence[str] | None, label: str | None) -> _Cells:
    start, separator, header = _find_header(path, label)
    columns = _choose(header, texts, label, f"{path}, line {start}")
    names = [header[column] for column in columns]
    width = max(column for column, name in enumerate(header) if name) + 1
    labels, totals = set[str](), None
    for line, cells in _records(path, start, separator, width):
        if not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells] == header:
            continue  # the header comes again where files were joined
        if len(cells) <= max(columns) or any(cell.strip() for cell in cells[len(header) :]):
            raise DataError(
                f"{path}, line {line} has {counted(len(cells), 'cell')}, and the header {len(header)}. "
                f"Give each row every column, and put a text that holds {separator!r} in double quotes."
            )
        value = cells[columns[-1]].strip()
        is_sum = bool(labels) and value not in labels and _key(cells[0]).rstrip(":") in _TOTALS
        totals = line if is_sum and plain_label(value).isdecimal() else None
        labels.add(value)
        yield line, names, [cells[column] for column in columns]
    if totals:
        raise DataError(f"{path}, line {totals}: this is a row of totals, and its sum would be a class. Remove it.")


def _find_header(path: Path, label: str | None) -> tuple[int, str, list[str]]:
    """The first line with a label column, or else the first of all: its number, its separator and its names."""
    wanted = {_key(name) for name in (_LABELS if label is None else [label])}
    with closing(lines(path)) as numbered:
        filled = ((number, line[: 1 << 16]) for number, line in numbered if line.strip(_SEPARATORS + ' "\n'))
        top = list(itertools.islice(filled, _HEADER_WITHIN))
    if not top:
        raise DataError(f"{path} has only blank lines. Remove it, or write it again.")
    for row, (number, line) in enumerate(top):
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            *above, names = (_split(text, separator) for _, text in top[: row + 1])
            keys = {_key(name) for name in names if name}
            # A data row may hold a word such as "class", but it is no wider than the rows above it.
            is_widest = all(sum(map(bool, cells)) < len(keys) for cells in above)
            if len(keys) > 1 and wanted & keys and (is_widest or any(keys >= {*map(_key, n)} for n in _TEXTS)):
                return number, separator, names
    separator = max(_SEPARATORS, key=top[0][1].count)
    return top[0][0], separator, _split(top[0][1], separator)


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _records(path: Path, start: int, separator: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """The rows below line `start`, each with the line where it begins."""
    if separator == "\t" and not _is_quoted(path, start, width):
        yield from ((number, line.rstrip("\n").split("\t")) for number, line in lines(path) if number > start)
    else:
        yield from _quoted_records(path, start, separator)


def _quoted_records(path: Path, start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    below = (line for number, line in lines(path) if number > start)
    reader, line = csv.reader(below, delimiter=separator, strict=True, skipinitialspace=True), start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: a quoted cell does not end where it should ({error}). "
            'Close the quotes, and write a quote inside a cell as two: "".'
        ) from None


def _is_quoted(path: Path, start: int, width: int) -> bool:
    """Spreadsheets quote the cells of a TSV, but in data sets such as GLUE a quote is only a character.

    Quotes are taken as text if every line is then a whole row, and some cell could not have been written by quoting.
    """
    is_literal = False
    for number, line in lines(path):
        if number > start and line.strip():
            cells = line.rstrip("\n").split("\t")
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                return not is_literal or '"' in line
            is_literal = is_literal or any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)
    return not is_literal
