"""Applies `sequence_parallel_size` to a run: splits the passes of its models, and says what that leaves whole."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from sat.model.base_model import BaseModel
from sat.model.mixins.sequence_parallel import SequenceSplit, split_refusal
from sat.training.layout import Layout
from sat.training.task import Task

_T = TypeVar("_T")


class SplitModels:
    """The models of a run whose positions the ranks of `layout.sequence` share. Create it before the engine.

    An extra model that cannot be split, such as a teacher, runs whole on every rank.
    """

    def __init__(self, model: BaseModel, task: Task, layout: Layout) -> None:
        #: Each model's split by its name. The main model's is first, so that its frame is the innermost.
        self._splits: dict[str, SequenceSplit] = {}
        self._unsplit: list[str] = []
        if layout.sequence.size == 1:
            return
        self._splits["model"] = SequenceSplit(model, layout.sequence)
        for name, extra in task.extra_models.items():
            if split_refusal(extra) is None:
                self._splits[name] = SequenceSplit(extra, layout.sequence)
            else:
                self._unsplit.append(name)

    def run(self, function: Callable[[], _T]) -> _T:
        """Call `function`, in which the models' passes are split."""
        for split in self._splits.values():
            function = partial(split.run, function)
        return function()

    def describe(self) -> list[str]:
        """Return a warning, for the run's summary, for each part that runs on the whole sequence."""
        lines = [
            f"Warning, for the {name}: {line}" for name, split in self._splits.items() for line in split.describe()
        ]
        return lines + [f"Warning: every rank runs the {name} on the whole sequence." for name in self._unsplit]
