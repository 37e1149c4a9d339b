"""One trainer over a task and an engine."""

from typing import TYPE_CHECKING

from sat._lazy import lazy_exports

if TYPE_CHECKING:
    from sat.training.config import TrainConfig
    from sat.training.launch import train
    from sat.training.model_io import load_checkpoint, save_checkpoint
    from sat.training.tasks.task import Task

__all__ = ["Task", "TrainConfig", "load_checkpoint", "save_checkpoint", "train"]

__getattr__ = lazy_exports(
    __name__,
    {
        "sat.training.config": ["TrainConfig"],
        "sat.training.launch": ["train"],
        "sat.training.model_io": ["load_checkpoint", "save_checkpoint"],
        "sat.training.tasks.task": ["Task"],
    },
)
