"""An endless order over datasets, in which any position can be looked up without those before it."""

import bisect
import hashlib
import itertools
import math
import operator
import struct
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real
from typing import Any

from sat.errors import ConfigError, DataError

_MASK = (1 << 64) - 1


class Stream:
    """`stream[position]` is a sample. The order depends on the seed, the sizes and the weights alone.

    Without weights, each run of `epoch_size` positions from 0 holds every sample once. With them, the sources come in
    those proportions, evenly spread, and each goes through its own epochs.
    """

    def __init__(
        self, sources: Any, weights: Sequence[float] | None = None, *, seed: int, shuffle: bool = True
    ) -> None:
        """`sources` is a list or tuple of map-style datasets, or one dataset of any other type."""
        self.sources = list(sources) if isinstance(sources, list | tuple) else [sources]
        self._sizes = [len(source) for source in self.sources]
        if not self._sizes or 0 in self._sizes:
            which = f"Source {self._sizes.index(0)} has no samples" if self._sizes else "There is no source"
            raise DataError(f"{which}. Give at least one source, and none that is empty.")
        self._firsts = [0, *itertools.accumulate(self._sizes)]
        self.epoch_size = self._firsts[-1]
        self._seed, self._shuffle = operator.index(seed), shuffle
        self._sums = None if weights is None else [0, *itertools.accumulate(_whole_weights(weights, len(self._sizes)))]

    def locate(self, position: int) -> tuple[int, int, int]:
        """The source's number, the index in it, and the epoch that the source is in."""
        if (position := operator.index(position)) < 0:
            raise IndexError(f"A stream has no end to count back from, so it has no position {position}.")
        if self._sums is None:
            epoch, index = self._draw(position, self.epoch_size, "all")
            source = bisect.bisect_right(self._firsts, index) - 1
            return source, index - self._firsts[source], epoch
        source, turn = _deal(position, self._sums)
        epoch, index = self._draw(turn, self._sizes[source], source)
        return source, index, epoch

    def __getitem__(self, position: int) -> Any:
        source, index, epoch = self.locate(position)
        sample = getattr(self.sources[source], "sample", None)
        return sample(index, epoch) if callable(sample) else self.sources[source][index]

    def _draw(self, turn: int, size: int, name: object) -> tuple[int, int]:
        epoch, index = divmod(turn, size)
        return epoch, _permute(index, size, f"{self._seed} {name} {epoch}") if self._shuffle else index


def _whole_weights(weights: Sequence[float], count: int) -> list[int]:
    if len(weights) != count:
        raise ConfigError(f"There are {len(weights)} weights for {count} sources. Give each source one.")
    if not all(isinstance(weight, Real) and 0 <= weight < math.inf for weight in weights) or not any(weights):
        raise ConfigError(f"The weights are {list(weights)}. Use numbers from 0 up, and not all 0.")
    exact = [Fraction(repr(float(weight))) for weight in weights]  # as written, so that 0.1 is a tenth
    scale = math.lcm(*(weight.denominator for weight in exact))
    return [int(weight * scale) for weight in exact]


def _deal(position: int, sums: list[int]) -> tuple[int, int]:
    """Whose turn a position is, and how many turns that source had before.

    The sources are halved again and again. Of the first n turns, one half gets its share of n, rounded.
    """
    low, high = 0, len(sums) - 1
    while high - low > 1:
        middle = (low + high) // 2
        part, whole = sums[middle] - sums[low], sums[high] - sums[low]
        before, after = ((2 * turns * part + whole) // (2 * whole) for turns in (position, position + 1))
        low, high, position = (low, middle, before) if after > before else (middle, high, position - before)
    return low, position


def _permute(index: int, size: int, key: str) -> int:
    """A Feistel network over a power of four, applied again until the result is below `size`."""
    half = max(((size - 1).bit_length() + 1) // 2, 2)
    mask = (1 << half) - 1
    keys = struct.unpack("<8Q", hashlib.blake2b(key.encode()).digest())
    while True:
        left, right = index >> half, index & mask
        for round_key in keys:
            left, right = right, (left + _mix(right + round_key)) & mask
        if (index := left << half | right) < size:
            return index


def _mix(value: int) -> int:
    """The last step of SplitMix64."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31
