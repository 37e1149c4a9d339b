"""What classifying text and classifying images share: the classes, the head that has them, and the loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from sat.config import setting
from sat.errors import ConfigError, listing
from sat.model.base_model import BaseModel
from sat.model.scoring import IGNORED
from sat.model.storage.stored import Stored
from sat.ops.precision import at_least_fp32
from sat.training.config import TrainConfig
from sat.training.tasks.images import ImageConfig
from sat.training.tasks.task import Task


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(ImageConfig):
    text_column: str | tuple[str, ...] | None = setting(None, "the column of the text, or two for pairs")
    label_column: str | None = setting(None, "the column of the class")
    label_names: tuple[str, ...] | None = setting(None, "the classes, in order (default: those in train_data)")
    probe: bool = setting(False, "on images, train only a linear layer on the encoder's standardised features")


class ClassesTask(Task):
    config_class: ClassVar[type[TrainConfig]] = ClassifyConfig
    #: The `task_head` that classifies this kind of data, and the setting that has its number of classes.
    _head: ClassVar[str]
    _count: ClassVar[str]
    #: Heads that classify it too, and stay if they have the right classes.
    _other_heads: ClassVar[tuple[str, ...]] = ()
    #: The kind of data, and the settings that only the other kind has.
    _kind: ClassVar[str]
    _foreign: ClassVar[tuple[str, ...]]

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        for key in (key for key in self._foreign if getattr(config, key) != getattr(ClassifyConfig, key)):
            raise ConfigError(f"{key} has no meaning for {self._kind}, which train_data holds. Leave it out.")

    def _read_names(self) -> Sequence[str]:
        raise NotImplementedError

    def _logits(self, model: Any, batch: dict[str, Any]) -> torch.Tensor:
        raise NotImplementedError

    @cached_property
    def label_names(self) -> tuple[str, ...]:
        names = self.config.label_names or self._read_names()
        if len(names) < 2:
            raise ConfigError(
                f"To classify there must be two classes or more, but there is only {listing(names) or 'none'}."
            )
        return tuple(names)

    def model_settings(self, cls: type[BaseModel], stored: Mapping[str, Any]) -> dict[str, Any]:
        if self._count not in cls._head_settings:
            return {}
        head = self._asked_head()
        if not self._fits(stored):
            return {"task_head": head, self._count: len(self.label_names), "label_names": self.label_names}
        # Whatever the head learnt before, it now picks one class.
        return {"problem_type": "single_label_classification"} if stored.get("problem_type") else {}

    def _asked_head(self) -> str:
        """Refuses what `model` says of the head if the data would overrule it."""
        asked = self.config.model if isinstance(self.config.model, Mapping) else {}
        head, count = asked.get("task_head", self._head), len(self.label_names)
        if head not in (self._head, *self._other_heads):
            raise ConfigError(f"model: task_head is {head!r}, but task: classify needs {self._head!r}. Leave it out.")
        if asked.get(self._count, count) != count:
            raise ConfigError(
                f"model: {self._count} is {asked[self._count]!r}, but there are {count} classes: "
                f"{listing(self.label_names)}. Leave it out, or name every class in label_names."
            )
        if asked.get("label_names") and not self._fits({**asked, "task_head": head, self._count: count}):
            raise ConfigError(
                f"model: label_names differs from the classes {listing(self.label_names)}. Set it beside model instead."
            )
        return str(head)

    def _load_model(self, stored: Stored, changes: dict[str, Any], load: Callable[..., BaseModel]) -> BaseModel:
        cls = stored.model_class()
        renews = self._count in cls._head_settings and not self._fits({**stored.settings, **changes})
        return load(cls, changes, _renews_head=renews)

    def _fits(self, settings: Mapping[str, Any]) -> bool:
        """Whether the model has a head for these classes. If so, its names hold, and their order unless one is set."""
        theirs, ours = settings.get("label_names"), self.label_names
        if settings.get("task_head") not in (self._head, *self._other_heads) or settings.get(self._count) != len(ours):
            return False
        are_numbers = ours == tuple(map(str, range(len(ours))))
        own, wanted = ([str(name).lower() for name in names] for names in (theirs or (), ours))
        # Data with class numbers means them in the order of label_names.
        if theirs and (are_numbers or (own == wanted if self.config.label_names else set(own) == set(wanted))):
            self.label_names = tuple(theirs)
        return not theirs or self.label_names == tuple(theirs)

    def _own_head(self, model: BaseModel) -> list[str]:
        if not self._fits(vars(model.config)):
            raise ConfigError(
                f"The model has no head for the classes {listing(self.label_names)}. Load it with "
                f"task_head={self._head!r} and {self._count}={len(self.label_names)}."
            )
        return [model._head_prefix.rstrip(".")]

    def weight(self, batch: Any) -> float:
        return int((batch["labels"] != IGNORED).sum())

    def loss(self, model: BaseModel, batch: Any) -> tuple[torch.Tensor, dict[str, Any]]:
        logits, labels = self._logits(model, batch), batch["labels"]
        accuracy = (logits.argmax(-1) == labels).sum() / (labels != IGNORED).sum().clamp(min=1)
        total = F.cross_entropy(at_least_fp32(logits), labels, ignore_index=IGNORED, reduction="sum")
        return total, {"accuracy": accuracy}

    def state_dict(self) -> dict[str, Any]:
        return {"label_names": self.label_names}
