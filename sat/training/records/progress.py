"""Where a run stands: all that a checkpoint needs besides the tensors."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sat.mpu.groups import Group
from sat.training.schedule import LossScale


@dataclass
class Progress:
    step: int = 0
    #: The place in the data, whatever the number of ranks.
    samples: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    #: Samples that could not be read.
    skipped_samples: int = 0
    scale: LossScale = field(default_factory=LossScale)
    #: For each metric since the last line of the log: its weighted sum, and the weight. Each rank has its own part.
    window: dict[str, list[float]] = field(default_factory=dict)
    #: What the step's line of the log needs, until that is written. A resumed run repeats a validation that failed.
    unreported: dict[str, Any] | None = None

    def add(self, metrics: Mapping[str, Any], weight: float) -> None:
        """Each is a mean of that weight, or a sum paired with a weight of its own."""
        for key, value in metrics.items():
            amount, share = map(float, value) if isinstance(value, tuple) else (float(value) * weight, weight)
            if share and math.isfinite(amount):
                total, count = self.window.get(key, (0.0, 0.0))
                self.window[key] = [total + amount, count + share]

    def pool(self, world: Group) -> None:
        """Move every rank's part of the window to the first."""
        windows = world.gather_objects(self.window)
        self.window = _summed(windows) if world.rank == 0 else {}


def _summed(windows: Iterable[Mapping[str, list[float]]]) -> dict[str, list[float]]:
    total: dict[str, list[float]] = {}
    for window in windows:
        for key, pair in window.items():
            total[key] = [a + b for a, b in zip(total.get(key, (0.0, 0.0)), pair, strict=True)]
    return total
