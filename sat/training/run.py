"""What a task may ask of the trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sat.training.layout import Layout


@dataclass(frozen=True)
class Run:
    layout: Layout
    folder: Path | None
    #: Prints a line, and logs it.
    say: Callable[[str], None]
    #: `infer(function, data)` is `function(model, data)`, on the device, in eval mode and without gradients. It goes
    #: through the engine, which may have divided the model, so every rank must call it.
    infer: Callable[[Callable[[Any, Any], Any], Any], Any]
