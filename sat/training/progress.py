"""How far a run has got, and how that is read back from a checkpoint."""

from dataclasses import dataclass, field
from typing import Any

from sat.errors import CheckpointError
from sat.training import run_folder
from sat.training.config import TrainConfig
from sat.training.layout import Layout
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
