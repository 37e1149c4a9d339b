"""Follows one validation metric through a run, for the settings `keep_best` and `early_stopping_patience`."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sat.errors import CheckpointError, ConfigError, did_you_mean, listing
from sat.training import run_folder
from sat.training.run_folder import Resumption
from sat.training.task import Task


@dataclass
class Best:
    """The best validation so far. A checkpoint keeps it in trainer.json, under these field names."""

    metric: str
    greater_is_better: bool
    #: Whether the best step has a checkpoint, as it does with `keep_best`.
    is_kept: bool
    #: What was validated on: the data's fingerprints, and the most samples that were read.
    measured_on: list[Any]
    #: The best step and its value. They are None until a validation gives a finite number.
    step: int | None = None
    value: float | None = None
    #: The validations since the best one, and the step of the last of them.
    waited: int = 0
    last_step: int | None = None
    #: Whether the best step was saved only for being the best. If the best before it was, that is `outdated_step`.
    is_extra: bool = False
    outdated_step: int | None = None
    #: The best step's metrics on the test data, if the step is kept, and the fingerprints of that data.
    test_scores: dict[str, float] = field(default_factory=dict)
    tested_on: list[str] = field(default_factory=list)

    @property
    def basis(self) -> list[Any]:
        """What two validations must have in common to be compared."""
        return [self.metric, self.greater_is_better, self.is_kept, self.measured_on]


class BestStep:
    """Keeps a run's `Best` up to date, and says when to save and when to stop. Every rank has an equal one."""

    def __init__(self, task: Task, global_batch: int, stored: Best | None) -> None:
        config = self._config = task.config
        #: The record to begin with under this start's settings, or None if they watch no metric.
        self._fresh: Best | None = None
        self._test_data: list[str] = []
        if config.watched_metric is not None:
            # If validation reads all of its data, the batch size makes no difference to it.
            limit = config.eval_iters * global_batch
            size = task.streams["valid"].epoch_size if "valid" in task.streams else limit
            measured_on = [*_fingerprints(task, "valid"), min(limit, size)]
            self._test_data = _fingerprints(task, "test")
            self._fresh = Best(config.watched_metric, config.watches_maximum, bool(config.keep_best), measured_on)
        #: A stored record stays until the run takes a step. So a start that trains nothing loses no best step.
        self.best = stored or self._fresh

    @property
    def _is_current(self) -> bool:
        return self.best is not None and self._fresh is not None and self.best.basis == self._fresh.basis

    @property
    def has_seen_metric(self) -> bool:
        """Whether a validation of this run has given the metric that the settings name."""
        return self._is_current and self.best is not None and self.best.last_step is not None

    @property
    def is_out_of_patience(self) -> bool:
        patience = self._config.early_stopping_patience
        return self._is_current and self.best is not None and patience is not None and self.best.waited >= patience

    @property
    def kept_step(self) -> int | None:
        """The best step, if the run keeps its checkpoint."""
        return self.best.step if self.best is not None and self.best.is_kept else None

    @property
    def test_scores(self) -> dict[str, float]:
        """The best step's test metrics, or `{}` if the test data has changed since they were measured."""
        return self.best.test_scores if self.best is not None and self.best.tested_on == self._test_data else {}

    def keep_test_scores(self, scores: Mapping[str, float]) -> None:
        """Note the test metrics of the best step, which is the current one."""
        assert self.best is not None
        self.best.test_scores = {name: float(value) for name, value in scores.items()}
        self.best.tested_on = self._test_data

    def adopt_settings(self) -> str | None:
        """Start again if the settings or the validation data have changed. Returns a message if that drops a step."""
        if self._is_current:
            return None
        dropped, self.best = self.best, self._fresh
        if dropped is None or dropped.step is None:
            return None
        return f"keep_best or the validation has changed, so step {dropped.step} no longer counts as the best."

    def check_metric(self, scores: Mapping[str, float]) -> None:
        """Raise unless a validation's `scores` have the metric that is watched."""
        metric = self._config.watched_metric
        setting = "keep_best" if self._config.keep_best else "early_stopping_patience"
        if not scores:
            raise ConfigError(f"{setting} needs validation data. Set valid_data, or split: 95,5.")
        if metric not in scores:
            raise ConfigError(
                f"{setting} watches {metric}, but validation gives only {listing(scores)}. "
                f"Set keep_best to one of them.{did_you_mean(metric, scores)}"
            )

    def update(self, step: int, scores: Mapping[str, float]) -> None:
        """Take in a step's validation. A step whose validation is repeated after an error counts once."""
        best = self.best
        if best is None or best.last_step == step:
            return
        self.check_metric(scores)
        value, sign = float(scores[best.metric]), 1 if best.greater_is_better else -1
        best.last_step = step
        if math.isfinite(value) and (best.value is None or sign * value > sign * best.value):
            best.outdated_step = best.step if best.is_extra else None
            best.step, best.value, best.waited = step, value, 0
            best.is_extra, best.test_scores = best.is_kept, {}
        else:
            best.waited += 1

    def keep_for_good(self, step: int) -> None:
        """Note that a step is saved for another reason too, so that a better one does not replace it."""
        if self.best is not None and self.best.step == step:
            self.best.is_extra = False

    def describe(self) -> str:
        """Return a sentence about the best step so far."""
        assert self.best is not None
        if self.best.step is None:
            return f"No validation has given a finite {self.best.metric}, so there is no best step."
        use = " That is the step which the run's folder opens as." if self.best.is_kept else ""
        if self.test_scores:
            use += " The test_ metrics are that step's."
        elif self.best.is_kept and self._test_data:
            use += " It was not tested on this test_data: use `sat eval`."
        return f"The best {self.best.metric} is {self.best.value:.4g}, at step {self.best.step}.{use}"

    def state_dict(self) -> dict[str, Any] | None:
        return None if self.best is None else asdict(self.best)


def _fingerprints(task: Task, part: str) -> list[str]:
    return [getattr(dataset, "fingerprint", str(len(dataset))) for dataset in task.datasets.get(part, [])]


def stored_best(resumption: Resumption | None, folder: Path | None) -> Best | None:
    """Return the checkpoint's record of the best step, unless the run's folder lacks the step that it promises."""
    if resumption is None or "best" not in resumption.state:
        return None
    try:
        best = Best(**resumption.state["best"])
    except TypeError:
        path = resumption.folder / resumption.tag / run_folder.STATE_FILE
        raise CheckpointError(f"{path} is damaged. Restore it.") from None
    has_step = folder is not None and str(best.step) in run_folder.steps_in(folder)
    return best if has_step or best.step is None or not best.is_kept else None
