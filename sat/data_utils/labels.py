"""Class labels: finding the classes among a data set's labels, and mapping each label to its class number.

Labels that differ only in letter case, or in how a spreadsheet wrote a whole number (`1`, `1.0`), are one class unless
the class names tell them apart. Leading zeros matter, so `007` and `7` are two classes. Tables and image folders follow
the same rules.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from sat.errors import ConfigError, DataError, did_you_mean, listing, warn

_INTEGER = re.compile(r"-?\d{1,18}")
# How pandas and spreadsheets write a column of whole numbers: 1.0, 1,00 or 1.00E+00.
_DECIMAL = re.compile(r"([+-]?\d{1,18})(?:[.,]00?)?")
_SCIENTIFIC = re.compile(r"[+-]?\d(\.\d{1,18})?[eE]\+0\d")


def clean_label(text: str) -> str:
    """Remove the differences between labels that nobody can see: surplus white space and decomposed accents."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def find_classes(labels: Iterable[str]) -> tuple[str, ...]:
    """Return the class names for a set of labels: in numeric order if all are integers, and sorted otherwise."""
    names: dict[str, str] = {}
    for label in labels:
        name = _class_name(label)
        key = name.casefold()
        names[key] = max(names.get(key, ""), name)  # `max` picks the same spelling whatever the order of the rows
    keys = sorted(names)
    if all(map(_INTEGER.fullmatch, keys)):
        keys.sort(key=int)
    return tuple(names[key] for key in keys)


def warn_of_typos(places: Mapping[str, str]) -> None:
    """Warn about labels that look like slips, each of which would become a class and renumber the others.

    `places` maps each label to the file and line where it first appears.
    """
    fix = "Each is taken as a class. Correct the file, or give label_names if that is meant."
    examples: dict[str, str] = {}
    for label, place in places.items():
        examples.setdefault(_class_key(label), f"{label!r:.60} ({place})")
    numbers = [example for key, example in examples.items() if _INTEGER.fullmatch(key)]
    words = [example for key, example in examples.items() if not _INTEGER.fullmatch(key)]
    if numbers and words:
        warn(f"Some labels are whole numbers, such as {numbers[-1]}, but not {words[-1]}. {fix}")
    for key, example in examples.items():
        bare = unicodedata.normalize("NFKC", key).strip(".,;:!'\" ")
        if bare != key and bare in examples:
            warn(f"The labels {example} and {examples[bare]} are nearly the same. {fix}")


def distinct_names(names: Sequence[str]) -> list[str]:
    """Make a model's class names unique, by adding the class number to those that repeat. ImageNet has two cranes."""
    if len(set(names)) == len(names):
        return list(names)
    counts = Counter(name.casefold() for name in names)
    return [name if counts[name.casefold()] == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def match_classes(labels: Iterable[str], names: Sequence[str]) -> list[int | None]:
    """Return the index in `names` of the class that each label means, or None where there is none or more than one."""
    index = _NameIndex(names)
    return [index.find(clean_label(label)) for label in labels]


class Classes:
    """The class names of a classifier in order, and the mapping from a label in the data to a class number."""

    def __init__(self, names: Sequence[object]) -> None:
        self.names = () if isinstance(names, str) else tuple(map(str, names))
        cleaned = [clean_label(name) for name in self.names]
        if not cleaned or len(set(cleaned)) < len(cleaned):
            raise ConfigError(f"label_names is {names!r}. Give a list of names, each only once.")
        self._index = _NameIndex(self.names)
        # Among classes named 1 to 5, a 0 is a mistake, and not the number of the first class.
        self._accepts_numbers = any(_whole_number(name) is None for name in cleaned)

    def number(self, label: str, place: str) -> int:
        """Return the class number for a label, which is a class's name or its number. `place` is for the error."""
        number = self._index.find(label)
        if number is not None:
            return number
        number = _whole_number(label)
        if self._accepts_numbers and number is not None and 0 <= number < len(self.names):
            return number
        choices = listing(self.names)
        if self._accepts_numbers:
            choices += f" (or 0 to {len(self.names) - 1})"
        raise DataError(
            f"{place}: the label {label!r:.60} is none of the classes: {choices}. "
            f"Correct it, or add it to label_names.{did_you_mean(label[:60], self.names)}"
        )

    def describe_merges(self, labels: Iterable[str]) -> str:
        """Say which of a data set's different labels are read as one class, or return "" if none are.

        A label that only matches a class once its leading zeros are ignored is reported too.
        """
        spellings = defaultdict(list)
        for label in sorted(set(labels)):
            number = self._index.find(label)
            if number is not None:
                spellings[self.names[number]].append(label)
        notes = []
        for name, found in spellings.items():
            if len(found) > 1 or _class_key(found[0]) != _class_key(clean_label(name)):
                notes.append(f"{' and '.join(map(repr, found))} as the class {name!r}")
        return f"read {listing(notes, 5)}" if notes else ""


def warn_of_merges(source: str, merges: str) -> None:
    """Warn that labels which are spelled differently share a class. `merges` comes from `Classes.describe_merges`."""
    if merges:
        warn(f"{source}: {merges}. To keep such labels apart, list each spelling in label_names.")


class _NameIndex:
    """Looks a label up among class names: exactly, then ignoring case and number format, then by numeric value.

    The last step serves classifiers whose names have lost their leading zeros, as those of earlier releases did.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._numbers: dict[tuple[str, object], list[int]] = defaultdict(list)
        for number, name in enumerate(names):
            for key in self._keys(clean_label(name)):
                self._numbers[key].append(number)

    def find(self, label: str) -> int | None:
        for key in self._keys(label):
            if key in self._numbers:
                numbers = self._numbers[key]
                return numbers[0] if len(numbers) == 1 else None
        return None

    @staticmethod
    def _keys(label: str) -> Iterable[tuple[str, object]]:
        yield "exact", label
        yield "loose", _class_key(label)
        value = _whole_number(label)
        if value is not None:
            yield "value", value


def _whole_number(label: str) -> int | None:
    """Return the integer that a label spells, in any of the ways that spreadsheets write one, or None."""
    if _SCIENTIFIC.fullmatch(label) and float(label).is_integer():
        return int(float(label))
    match = _DECIMAL.fullmatch(label)
    return int(match[1]) if match else None


def _class_name(label: str) -> str:
    """Return the name of the class that a label makes: `1.0` becomes `1`, and all else, even `007`, stays as it is."""
    number = _whole_number(label)
    if number is None or re.match(r"[+-]?0\d", label):
        return label
    return str(number)


def _class_key(label: str) -> str:
    return _class_name(label).casefold()
