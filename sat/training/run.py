"""What a task may ask of the trainer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sat.errors import TrainingError
from sat.training.layout import Layout


class RewardError(TrainingError):
    """Raised on every rank at once, between steps. The run saves first, even if it has yet to take a step."""


@dataclass(frozen=True)
class Run:
    layout: Layout
    folder: Path | None
    #: The number of the last step.
    steps: int
    #: Prints a line, and logs it.
    say: Callable[[str], None]
    #: `infer(function, data)` is `function(model, data)`, on the device, in eval mode and without gradients. It goes
    #: through the engine, which may have divided the model, so every rank must call it.
    infer: Callable[[Callable[[Any, Any], Any], Any], Any]
    #: Adds means, with their weight, to the next line of the metrics. What each rank records is pooled.
    record: Callable[[Mapping[str, float], float], None]
