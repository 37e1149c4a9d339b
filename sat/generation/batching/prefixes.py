"""Keeps the caches of recent prompts, so that a prompt that begins like one of them is read only from there on."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sat.ops.kv_cache import KVCache

#: Every prompt is compared with every entry, so their number is bounded too, however small they are.
_MAX_ENTRIES = 256


@dataclass(eq=False)
class Prefix:
    """The first `cache.length` of these tokens, as the model `owner` has read them."""

    owner: object
    tokens: np.ndarray
    cache: KVCache

    def usable_length(self, tokens: np.ndarray) -> int:
        """Return how many of `tokens` need not be read again.

        `layer_state` and a sliding window cannot be wound back, so with those it is the whole cache or nothing.
        """
        length = common_length(self.tokens[: self.cache.length], tokens)
        return length if self.cache.can_truncate(length) else 0


class PrefixCache:
    """The prefixes of all models, up to `max_bytes`. The one that has gone unused the longest is dropped first."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.nbytes = max_bytes, 0
        #: The size of each prefix, from the least recently used on.
        self._sizes: dict[Prefix, int] = {}

    def of(self, owner: object) -> list[Prefix]:
        """Return a model's prefixes, the most recently used first."""
        return [prefix for prefix in reversed(self._sizes) if prefix.owner is owner]

    def touch(self, prefix: Prefix) -> None:
        """Note that a prefix has been used."""
        if prefix in self._sizes:
            self._sizes[prefix] = self._sizes.pop(prefix)

    def add(self, new: Prefix) -> None:
        """Keep a prefix, in place of those that it makes needless. Nobody may write to its cache any more."""
        size = new.cache.nbytes
        if size > self.max_bytes:
            return
        for old in self.of(new.owner):
            if new.usable_length(old.tokens[: old.cache.length]) == old.cache.length:
                self._remove(old)
        self._sizes[new] = size
        self.nbytes += size
        while self.nbytes > self.max_bytes or len(self._sizes) > _MAX_ENTRIES:
            self._remove(next(iter(self._sizes)))

    def _remove(self, prefix: Prefix) -> None:
        self.nbytes -= self._sizes.pop(prefix)


def best_prefix(prefixes: Iterable[Prefix], tokens: np.ndarray) -> tuple[Prefix | None, int]:
    """Return the first of the prefixes that spare the most of `tokens`, and how many that is."""
    best, most = None, 0
    for prefix in prefixes:
        length = prefix.usable_length(tokens)
        if length > most:
            best, most = prefix, length
    return best, most


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return the number of tokens with which both begin."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
