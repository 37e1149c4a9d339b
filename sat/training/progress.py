"""How far a run has got, and how that is read back from a checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sat.errors import CheckpointError, ConfigError, TrainingError
from sat.training import run_folder
from sat.training.config import TrainConfig
from sat.training.layout import Layout
from sat.training.logging import Console
from sat.training.optim import LossScale
from sat.training.run_folder import Resumption


@dataclass
class Progress:
    """How far a run has got. A checkpoint keeps it in trainer.json, under these field names."""

    step: int = 0
    #: The position in the training data. It does not depend on the number of ranks.
    samples: int = 0
    #: Updates that were skipped because their gradients were not finite.
    skipped: int = 0
    skipped_in_a_row: int = 0
    #: Samples that could not be read.
    skipped_samples: int = 0
    scale: LossScale = field(default_factory=LossScale)
    #: This rank's `MetricTotals.totals` since the last line of the log.
    window: dict[str, list[float]] = field(default_factory=dict)
    #: What the last step's line of the log needs, until it is written. So resuming can repeat a validation that failed.
    unreported: dict[str, Any] | None = None

    def remaining_positions(self, config: TrainConfig, epoch_size: int | None, global_batch: int) -> range:
        """Return the positions in the training data that the run has yet to read."""
        if config.train_iters is not None:
            return range(self.samples, self.samples + (config.train_iters - self.step) * global_batch)
        if epoch_size is None:
            raise ConfigError("This data has no length, so epochs mean nothing. Set train_iters.")
        return range(self.samples, math.ceil((config.epochs or 1) * epoch_size))

    def count_update(self, was_skipped: bool, config: TrainConfig, console: Console) -> None:
        """Update the loss scale after an update, and end the run if too many in a row were not finite."""
        scale = self.scale.value
        self.scale.update(config, was_skipped)
        if not was_skipped:
            self.skipped_in_a_row = 0
            return
        self.skipped += 1
        cause = f"it overflowed at a loss scale of {scale:g}" if config.fp16 else "its loss or gradients are not finite"
        message = f"Step {self.step} is skipped: {cause}."
        if self.scale.value < scale:  # this is normal: a dynamic loss scale finds its level by overflowing
            console.note(message)
        else:
            console.say(message)
            self.skipped_in_a_row += 1
        if self.skipped_in_a_row > config.max_skipped_steps:
            raise TrainingError(
                f"{self.skipped_in_a_row} steps in a row, up to step {self.step}, were not finite. "
                "None reached the weights or a checkpoint. Lower lr or loss_scale, try bf16, or check the data."
            )

    def for_the_log(self, config: TrainConfig, epoch_size: int | None, work: Mapping[str, float]) -> dict[str, float]:
        """Return the counts for a line of the log, and the speed of `work`: its seconds, tokens and samples."""
        line: dict[str, float] = {"samples": self.samples}
        if epoch_size:
            line["epoch"] = self.samples / epoch_size
        unit = "tokens" if work["tokens"] else "samples"
        line[f"{unit}_per_second"] = work[unit] / work["seconds"]
        if config.fp16:
            line["overflows"] = self.skipped
        elif self.skipped:
            line["skipped"] = self.skipped
        if self.skipped_samples:
            line["skipped_samples"] = self.skipped_samples
        return line


def stored_progress(resumption: Resumption, config: TrainConfig, layout: Layout) -> Progress:
    """Return the progress in a checkpoint, as this rank goes on from it under `config`."""
    state = resumption.state
    try:
        progress = Progress(**state["progress"])
        scale = LossScale(**state["progress"]["scale"]) if state["config"]["fp16"] else None
    except (TypeError, KeyError):
        path = resumption.folder / resumption.tag / run_folder.STATE_FILE
        raise CheckpointError(f"{path} is damaged. Restore it.") from None
    progress.scale = LossScale.start(config, scale)
    if not layout.is_first:  # the checkpoint has the totals of all ranks, which must count once
        progress.window = {}
    if run_folder.as_record(state["config"]) != run_folder.as_record(vars(config)):
        progress.skipped_in_a_row = 0  # the new settings may have fixed what made the steps non-finite
    return progress
