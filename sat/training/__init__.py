"""One trainer, which runs any `Task` (what to learn) on any engine (how the work is spread over ranks).

The names below are all that a task needs. The tasks in `sat.rlhf` use nothing else from this package.
"""

from typing import TYPE_CHECKING

from sat._lazy import lazy_exports

if TYPE_CHECKING:
    from sat.training.batches import MicroBatch, derive_seed, seed_all
    from sat.training.callbacks import Callback, TrainState
    from sat.training.config import LanguageConfig, TrainConfig
    from sat.training.layout import Layout
    from sat.training.model_io import load_checkpoint, save_checkpoint
    from sat.training.passages import Passage
    from sat.training.run_folder import without_secrets
    from sat.training.setup import train
    from sat.training.task import Run, Task, TaskInputError
    from sat.training.tasks.language import LanguageTask, TextTask

__all__ = [
    "Callback",
    "LanguageConfig",
    "LanguageTask",
    "Layout",
    "MicroBatch",
    "Passage",
    "Run",
    "Task",
    "TaskInputError",
    "TextTask",
    "TrainConfig",
    "TrainState",
    "derive_seed",
    "load_checkpoint",
    "save_checkpoint",
    "seed_all",
    "train",
    "without_secrets",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "sat.training.batches": ["MicroBatch", "derive_seed", "seed_all"],
        "sat.training.callbacks": ["Callback", "TrainState"],
        "sat.training.config": ["LanguageConfig", "TrainConfig"],
        "sat.training.layout": ["Layout"],
        "sat.training.model_io": ["load_checkpoint", "save_checkpoint"],
        "sat.training.passages": ["Passage"],
        "sat.training.run_folder": ["without_secrets"],
        "sat.training.setup": ["train"],
        "sat.training.task": ["Run", "Task", "TaskInputError"],
        "sat.training.tasks.language": ["LanguageTask", "TextTask"],
    },
)
