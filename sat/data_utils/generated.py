"""Synthetic tokens, for trying a set-up without a file."""

import re
from typing import Any

import numpy as np

from sat.data_utils.samples import Samples, counted, position_in
from sat.data_utils.storage.cache import digest_of
from sat.errors import ConfigError

_DEFAULT_COUNT = 10_000
_CYCLE, _JUMP_ONE_IN = 64, 10


def is_generated(source: object) -> bool:
    return isinstance(source, str) and source.partition(":")[0] == "generated"


class Generated(Samples):
    """Walks round a fixed cycle of ids, with a jump now and then. A small model learns it in a few dozen steps."""

    def __init__(self, source: str, seq_length: int, vocab_size: int, share: tuple[float, float]) -> None:
        if not (match := re.fullmatch(r"generated(?::\s*([1-9]\d{0,17}))?", source)):
            raise ConfigError(f"{source!r} should be 'generated', or 'generated:N' for N samples, as in generated:500.")
        total = int(match[1] or _DEFAULT_COUNT)
        self._numbers = range(*(round(fraction * total) for fraction in share))
        if not self._numbers:
            raise ConfigError(f"The share {share} of {source} has no sample. Take a larger share, or generate more.")
        self._length = seq_length
        # Spread over the vocabulary, so that each shard of a split embedding has work to do.
        ids = np.linspace(0, vocab_size - 1, min(vocab_size, _CYCLE)).round().astype(np.int64)
        self._cycle = ids[np.argsort(np.random.PCG64(0).random_raw(len(ids)))]
        self.fingerprint = digest_of("generated", seq_length, vocab_size, self._numbers.start, len(self))[:16]

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> dict[str, Any]:
        # Raw bits, because NumPy keeps only those the same from one release to the next.
        bits = np.random.PCG64([1, self._numbers[position_in(len(self), index)]]).random_raw((2, self._length))
        chance, distance = (bits >> np.uint64(32)).astype(np.int64)
        steps = np.where(chance % _JUMP_ONE_IN == 0, distance, 1)
        steps[0] = distance[0]
        ids = self._cycle[np.cumsum(steps) % len(self._cycle)]
        return {"input_ids": ids, "labels": ids.copy()}

    def describe(self) -> str:
        return f"generated: {counted(len(self), 'sample')} of {self._length} synthetic tokens"
