"""What classifying text and classifying images share: the classes, the head that has them, and the loss."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from sat.config import setting
from sat.errors import ConfigError, listing
from sat.model.base_model import BaseModel
from sat.model.loss import IGNORED
from sat.model.pretrained.reader import StoredCheckpoint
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

    @property
    def chooses_what_trains(self) -> bool:
        return self.probe or super().chooses_what_trains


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
        #: The head's classes in order, if the config or a run that resumes has settled them.
        self._ordered_names: Sequence[str] | None = config.label_names

    def recall_state(self, state: Mapping[str, Any]) -> None:
        self._ordered_names = self._ordered_names or state.get("label_names")

    def _read_names(self) -> Sequence[str]:
        raise NotImplementedError

    def _logits(self, model: Any, batch: dict[str, Any]) -> torch.Tensor:
        raise NotImplementedError

    @cached_property
    def label_names(self) -> tuple[str, ...]:
        return tuple(self._ordered_names or self._read_names())

    def _check_two_classes(self) -> None:
        """For a new head. One that the model has may go on learning from a single one of its classes."""
        if len(self.label_names) < 2:
            found = listing(self.label_names) or "none"
            raise ConfigError(f"To classify there must be two classes or more, but there is only {found}.")

    def model_settings(self, cls: type[BaseModel], stored: Mapping[str, Any]) -> dict[str, Any]:
        if self._count not in cls.head_settings:
            return {}
        head = self._asked_head()
        if not self._fits(stored):
            self._check_two_classes()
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

    def load_stored_model(
        self, stored: StoredCheckpoint, changes: dict[str, Any], load: Callable[..., BaseModel]
    ) -> BaseModel:
        cls = stored.model_class()
        renews = self._count in cls.head_settings and not self._fits({**stored.settings, **changes})
        model = load(cls, changes, _renews_head=renews)
        if renews and stored.settings.get("task_head") in (self._head, *self._other_heads):
            for name, parameter in model.named_parameters():
                is_classifier = name.startswith(cls.head_prefix) and name.split(".")[-2].endswith("classifier")
                if is_classifier and name in stored.shards[0]:
                    self._copy_known_rows(stored.settings.get("label_names"), stored.shards[0][name].read(), parameter)
        return model

    @torch.no_grad()
    def _copy_known_rows(self, old_names: Sequence[str] | None, old: torch.Tensor, new: torch.Tensor) -> None:
        """In a new head, a class that the old head had too starts with what it had learnt."""
        rows = {str(name).casefold(): row for row, name in enumerate(old_names or ())}
        for row, name in enumerate(self.label_names):
            if name.casefold() in rows:
                new[row] = old[rows[name.casefold()]]

    def _fits(self, settings: Mapping[str, Any]) -> bool:
        """Whether a model of these settings has a head of its own that serves."""
        if settings.get("task_head") not in (self._head, *self._other_heads):
            return False
        return self._take_classes(settings.get(self._count), settings.get("label_names"))

    def _take_classes(self, count: int | None, names: Sequence[str] | None) -> bool:
        """Whether a head of `count` classes has all of the data's. If so, the run takes its names, in its order."""
        if not names or self.version_1_step is not None:  # such a run kept any head of the right size, and renamed it
            return count == len(self.label_names) > 1
        own, wanted = ([str(name).casefold() for name in listed] for listed in (names, self.label_names))
        if wanted == [str(number) for number in range(len(own))] and not all(name.isdecimal() for name in own):
            serves = True  # the data has class numbers, which mean the head's classes in order
        elif self._ordered_names:
            serves = own == wanted
        else:
            serves = own == wanted or all(own.count(name) == 1 for name in wanted)
        if serves:
            self.label_names = tuple(names)
        return serves

    def _own_head(self, model: Any) -> list[str]:
        if not self._fits(vars(model.config)):
            self._check_two_classes()
            raise ConfigError(
                f"The model has no head for the classes {listing(self.label_names)}. Load it with "
                f"task_head={self._head!r} and {self._count}={len(self.label_names)}."
            )
        model.config = dataclasses.replace(model.config, label_names=self.label_names)
        return [model.head_prefix.rstrip(".")]

    def weight(self, batch: Any) -> float:
        return int((batch["labels"] != IGNORED).sum())

    def loss(self, model: BaseModel, batch: Any) -> tuple[torch.Tensor, dict[str, Any]]:
        logits, labels = self._logits(model, batch), batch["labels"]
        accuracy = (logits.argmax(-1) == labels).sum() / (labels != IGNORED).sum().clamp(min=1)
        total = F.cross_entropy(at_least_fp32(logits), labels, ignore_index=IGNORED, reduction="sum")
        return total, {"accuracy": accuracy}

    def state_dict(self) -> dict[str, Any]:
        return {"label_names": self.label_names}
