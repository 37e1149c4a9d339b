"""What every dataset offers, and the checks of the settings that they share."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from sat.errors import ConfigError, DataError

#: The label that a loss skips.
IGNORED = -100


class Samples(ABC):
    """A map-style dataset that can be pickled."""

    #: Changes with the data and with how it is cut, but not with a file's name or date.
    fingerprint: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> dict[str, Any]: ...

    @abstractmethod
    def describe(self) -> str:
        """A summary in one line."""

    def __repr__(self) -> str:
        return f"<{self.describe()}>"


def position_in(size: int, index: int) -> int:
    """An index as a list would take it."""
    index = operator.index(index)
    if not -size <= index < size:
        raise IndexError(f"There is no item {index} among {size}.")
    return index % size


def check_whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{name} is {value!r}. Use a whole number, {least} or more.")
    return int(value)


def check_share(share: Sequence[float]) -> tuple[float, float]:
    is_pair = isinstance(share, Sequence) and len(share) == 2 and all(isinstance(end, Real) for end in share)
    if not is_pair or not 0 <= share[0] < share[1] <= 1 + 1e-9:  # a sum of fractions may overshoot
        raise ConfigError(f"share is {share!r}. Give two rising fractions from 0 to 1, such as (0.0, 0.9).")
    return round(float(share[0]), 9), round(float(share[1]), 9)


def span_of(share: tuple[float, float], count: int) -> range:
    """The items in a share. Two or more have some on both sides of a cut. A single one goes with the larger side."""

    def cut(fraction: float) -> int:
        nearest = int(fraction * count + 0.5)
        return min(max(nearest, 1), count - 1) if 0 < fraction < 1 and count > 1 else nearest

    return range(*map(cut, share))


def check_tokenizer(tokenizer: object, source: object) -> None:
    if tokenizer is None:
        raise DataError(f"{source} holds text, and there is no tokenizer. Give one.")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
