"""CSV and TSV tables with a header row, as spreadsheets and data sets save them."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from sat.data_utils.formats import text
from sat.data_utils.samples import counted
from sat.errors import DataError

SEPARATORS = "\t,;|"
#: For a CSV of one column. Its commas are text: a spreadsheet that separates by semicolons does not quote them.
_NO_SEPARATOR = "\x1f"
#: A title or notes may stand above the header, which must be among this many lines that are not empty.
_HEADER_WITHIN = 20
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')


@dataclass(frozen=True)
class Columns:
    """The column names that a task reads, by which a table's header is told from a title above it."""

    #: The header is expected to have at least one of these.
    main: Collection[str]
    #: Further names that the task may read.
    others: Collection[str] = ()
    #: Whether spaces at the start of a cell are meaningless. They matter in a response, but not in a label.
    trims_cells: bool = False


@dataclass(frozen=True)
class Header:
    """A table's header row: the line that it is on, the separator, and the column names."""

    line: int
    separator: str
    names: list[str]
    #: Whether spaces after a separator are skipped, as for a table that was typed as `a, b`.
    skips_spaces: bool


def column_key(name: str) -> str:
    """Return a column's name without letter case, spaces, `_` and `-`, so that `Gold Label` matches `gold_label`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def find_header(path: Path, columns: Columns, is_tsv: bool) -> Header:
    """Find a table's header row and its separator.

    The header is the first line with several cells of which one is in `columns.main`. Failing that, it is a line that
    is such a name alone, or else the first line. `is_tsv` matters only for a table of one column.
    """
    with closing(text.read_lines(path)) as lines:
        filled = ((number, line[: 1 << 16]) for number, line in lines if line.strip(SEPARATORS + ' "\n'))
        top = list(itertools.islice(filled, _HEADER_WITHIN))
    if not top:
        raise DataError(f"{path} has only blank lines. Remove it, or write it again.")
    main, others = set(map(column_key, columns.main)), set(map(column_key, columns.others))

    def header(number: int, line: str, separator: str) -> Header:
        names = _split(line, separator)
        keys = [column_key(name) for name in names]
        for name, key in zip(names, keys, strict=True):
            if key in main | others and keys.count(key) > 1:
                raise DataError(f"{path}, line {number} has two columns named {name!r}. Rename one.")
        return Header(number, separator, names, columns.trims_cells or f"{separator} " in line)

    for row, (number, line) in enumerate(top):
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            keys = {column_key(name) for name in _split(line, separator) if name}
            if len(keys) < 2 or not keys & main:
                continue
            # A data row may hold a word such as "class" too, but it is no wider than the rows above it.
            widths_above = [sum(map(bool, _split(above, separator))) for _, above in top[:row]]
            if len(keys) > max(widths_above, default=0) or len(keys & (main | others)) > 1:
                return header(number, line, separator)

    alone = [(number, line) for number, line in top if column_key(line.strip(SEPARATORS + ' "\n')) in main]
    number, line = (alone or top)[0]
    if any(separator in line for separator in SEPARATORS):
        return header(number, line, max(SEPARATORS, key=line.count))
    return header(number, line, "\t" if is_tsv else _NO_SEPARATOR)


def read_rows(path: Path, header: Header) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Yield the line number of each row below the header, and its cells by column name in lower case.

    Empty rows are skipped, and so is a repeat of the header, which files that were concatenated have. A cell that is
    missing at the end of a row is None.
    """
    names = [name.lower() for name in header.names]
    width = max((position + 1 for position, name in enumerate(names) if name), default=0)
    if header.separator == "\t" and not _uses_quoting(path, header.line, width):
        rows = _split_at_tabs(path, header.line)
    else:
        rows = _parse_csv(path, header)
    for line, cells in rows:
        trimmed = [cell.lstrip("\ufeff").strip() for cell in cells]
        if not any(trimmed) or (width > 1 and trimmed == header.names):
            continue
        if len(cells) == 1 < width or any(trimmed[len(names) :]):
            raise DataError(
                f"{path}, line {line} has {counted(len(cells), 'cell')}, and the header {len(names)}. "
                f"Give each row every column, and put a text that holds {header.separator!r} in double quotes."
            )
        yield line, {name: cell for name, cell in itertools.zip_longest(names, cells) if name}


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _parse_csv(path: Path, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows below the header, each with the line on which it starts. A quoted cell may span lines."""
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_RECORD))
    lines = (line for number, line in text.read_lines(path) if number > header.line)
    reader = csv.reader(lines, delimiter=header.separator, strict=True, skipinitialspace=header.skips_spaces)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: a quoted cell does not end where it should ({error}). "
            'Close the quotes, and write a quote inside a cell as two: "".'
        ) from None


def _split_at_tabs(path: Path, header_line: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each line below the header with its cells, treating quotes as ordinary characters."""
    for number, line in text.read_lines(path):
        if number > header_line:
            yield number, line.rstrip("\n").split("\t")


def _uses_quoting(path: Path, header_line: int, width: int) -> bool:
    """Return whether a TSV file quotes its cells as spreadsheets do. In data sets such as GLUE, a quote is just text.

    Quotes count as text if every line is then a complete row of `width` cells, and some cell has a quote that no CSV
    writer would have produced.
    """
    has_stray_quote = False
    for _, cells in _split_at_tabs(path, header_line):
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            return not has_stray_quote or any('"' in cell for cell in cells)
        if any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells):
            has_stray_quote = True
    return not has_stray_quote
