"""The classes of a labelled file, and the number of each."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from sat.data_utils.formats.tables import plain_label, read_rows
from sat.errors import ConfigError, DataError, did_you_mean, listing, warn

_MAX_CLASSES = 100_000
_INTEGER = re.compile(r"-?\d{1,18}")


def names_in(paths: Iterable[Path], column: str | None) -> tuple[str, ...]:
    """Letter case does not make another class."""
    found: dict[str, str] = {}
    places: dict[str, str] = {}
    for path in paths:
        for row in read_rows(path, (), column):
            key = row.label.casefold()
            found[key] = max(found.get(key, ""), row.label)  # the same spelling, whatever the order of the rows
            places.setdefault(key, f"{row.label!r:.60} ({path}, line {row.line})")
            if len(found) > _MAX_CLASSES:
                raise DataError(f"{path} has over {_MAX_CLASSES:,} different labels. Check label_column.")
    _warn_of_strays(places)
    return in_class_order(found)


def in_class_order(spellings: dict[str, str]) -> tuple[str, ...]:
    """The values, by their keys: in numeric order if all are integers, and sorted otherwise."""
    numeric = all(map(_INTEGER.fullmatch, spellings))
    return tuple(spellings[key] for key in sorted(spellings, key=int if numeric else str))


def _warn_of_strays(places: dict[str, str]) -> None:
    """A slip in one cell makes a class of its own, and moves the numbers of the others."""
    fix = "Each is taken as a class. Correct the file, or give label_names if that is meant."
    kinds = {bool(_INTEGER.fullmatch(key)): place for key, place in places.items()}
    if len(kinds) > 1:
        warn(f"Some labels are whole numbers, such as {kinds[True]}, but not {kinds[False]}. {fix}")
    for key, place in places.items():
        if (bare := unicodedata.normalize("NFKC", key).strip(".,;:!'\" ")) != key and bare in places:
            warn(f"The labels {place} and {places[bare]} are nearly the same. {fix}")


class Classes:
    def __init__(self, names: Sequence[object]) -> None:
        self.names = () if isinstance(names, str) else tuple(map(str, names))
        self._numbers = {plain_label(name).casefold(): number for number, name in enumerate(self.names)}
        if not self.names or len(self._numbers) < len(self.names):
            raise ConfigError(f"label_names is {names!r}. Give a list of names that differ by more than letter case.")
        # Among classes named 1 to 5, a 0 is a mistake, not the first of them.
        self._takes_numbers = not all(map(_INTEGER.fullmatch, self._numbers))

    def number(self, label: str, place: str) -> int:
        if (number := self._numbers.get(label.casefold())) is not None:
            return number
        if self._takes_numbers and _INTEGER.fullmatch(label) and 0 <= int(label) < len(self.names):
            return int(label)
        raise DataError(
            f"{place}: the label {label!r:.60} is none of the classes: {listing(self.names)}"
            + f" (or 0 to {len(self.names) - 1})" * self._takes_numbers
            + f". Correct it, or add it to label_names.{did_you_mean(label[:60], self.names)}"
        )
