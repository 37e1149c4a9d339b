"""A stateless, endless shuffle of datasets, in which the sample at any position is computed directly.

Ranks and workers only have to read different positions, and a run resumes from a single number.
"""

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
    """An endless sequence of samples from one or more map-style datasets, read as `stream[position]`.

    `sources` is a list or tuple of datasets, or a single dataset. The order depends only on the seed, the datasets'
    sizes and the weights. Without weights, each epoch of `epoch_size` positions holds every sample once. With weights,
    the sources are interleaved evenly in those proportions, and each goes through its own epochs.
    """

    def __init__(
        self, sources: Any, weights: Sequence[float] | None = None, *, seed: int, shuffle: bool = True
    ) -> None:
        self.sources = list(sources) if isinstance(sources, list | tuple) else [sources]
        self._sizes = [len(source) for source in self.sources]
        if not self._sizes:
            raise DataError("There is no source. Give at least one.")
        if 0 in self._sizes:
            raise DataError(f"Source {self._sizes.index(0)} has no samples. Give only sources that are not empty.")
        self._offsets = [0, *itertools.accumulate(self._sizes)]
        self.epoch_size = self._offsets[-1]
        self._seed, self._shuffle = operator.index(seed), shuffle
        self._weight_sums: list[int] | None = None
        if weights is not None:
            self._weight_sums = [0, *itertools.accumulate(_integer_weights(weights, len(self._sizes)))]

    def locate(self, position: int) -> tuple[int, int, int]:
        """Return which sample is at `position`, as the source's number, the index in it, and that source's epoch."""
        position = operator.index(position)
        if position < 0:
            raise IndexError(f"A stream has no end to count back from, so it has no position {position}.")
        if self._weight_sums is None:
            epoch, index = self._draw(position, self.epoch_size, "all")
            source = bisect.bisect_right(self._offsets, index) - 1
            return source, index - self._offsets[source], epoch
        source, turn = _interleave(position, self._weight_sums)
        epoch, index = self._draw(turn, self._sizes[source], source)
        return source, index, epoch

    def __getitem__(self, position: int) -> Any:
        source, index, epoch = self.locate(position)
        sample = getattr(self.sources[source], "sample", None)
        if callable(sample):  # a dataset with augmentation, which needs the epoch
            return sample(index, epoch)
        return self.sources[source][index]

    def _draw(self, turn: int, size: int, name: object) -> tuple[int, int]:
        """Return the epoch and the index of draw number `turn` from `size` samples. `name` seeds the shuffle."""
        epoch, index = divmod(turn, size)
        if self._shuffle:
            index = _permute(index, size, f"{self._seed} {name} {epoch}")
        return epoch, index


def _integer_weights(weights: Sequence[float], count: int) -> list[int]:
    """Scale mixture weights to integers in the same ratios, so that interleaving is exact at any position."""
    if len(weights) != count:
        raise ConfigError(f"There are {len(weights)} weights for {count} sources. Give each source one.")
    if not all(isinstance(weight, Real) and 0 <= weight < math.inf for weight in weights) or not any(weights):
        raise ConfigError(f"The weights are {list(weights)}. Use numbers from 0 up, and not all 0.")
    # Go through the decimal form, so that 0.1 is exactly a tenth.
    exact = [Fraction(repr(float(weight))) for weight in weights]
    scale = math.lcm(*(weight.denominator for weight in exact))
    return [int(weight * scale) for weight in exact]


def _interleave(position: int, sums: list[int]) -> tuple[int, int]:
    """Return which source supplies `position` in a weighted mixture, and how many samples it supplied before.

    `sums` holds the running sums of the weights. The sources are split into two halves recursively: of the first n
    positions, the first half gets its weighted share of n, rounded.
    """
    low, high = 0, len(sums) - 1
    while high - low > 1:
        middle = (low + high) // 2
        part, whole = sums[middle] - sums[low], sums[high] - sums[low]
        before, after = ((2 * turns * part + whole) // (2 * whole) for turns in (position, position + 1))
        if after > before:  # the first half takes this position
            high, position = middle, before
        else:
            low, position = middle, position - before
    return low, position


def _permute(index: int, size: int, key: str) -> int:
    """Return where `index` goes in a pseudo-random permutation of `range(size)`, without building the permutation.

    It is a Feistel network over the next power of four, applied repeatedly until the result is below `size`.
    """
    half = max(((size - 1).bit_length() + 1) // 2, 2)
    mask = (1 << half) - 1
    keys = struct.unpack("<8Q", hashlib.blake2b(key.encode()).digest())
    while True:
        left, right = index >> half, index & mask
        for round_key in keys:
            left, right = right, (left + _mix(right + round_key)) & mask
        index = left << half | right
        if index < size:
            return index


def _mix(value: int) -> int:
    """Scramble the bits of a 64-bit integer with SplitMix64's finaliser."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31
