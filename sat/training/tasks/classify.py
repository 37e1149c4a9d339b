"""A class for each text, from an encoder's own head or from a score head on a decoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from sat.config import setting
from sat.data_utils import labelled_samples, read_label_names
from sat.errors import ConfigError, listing
from sat.model.base_model import BaseModel
from sat.model.mixins import ScoreHeadMixin
from sat.model.scoring import IGNORED
from sat.ops.precision import at_least_fp32
from sat.training.config import TrainConfig
from sat.training.tasks.text import Batch, TextTask

_HEAD = "sequence_classification"


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(TrainConfig):
    text_column: str | tuple[str, ...] | None = setting(None, "the column of the text, or two for pairs")
    label_column: str | None = setting(None, "the column of the class")
    label_names: tuple[str, ...] | None = setting(None, "the classes, in order (default: those in train_data)")


class ClassifyTask(TextTask):
    name, config_class = "classify", ClassifyConfig

    @cached_property
    def label_names(self) -> tuple[str, ...]:
        config = self.config
        names = config.label_names or read_label_names(list(config.train_data), config.label_column)
        if len(names) < 2:
            raise ConfigError(
                f"To classify there must be two classes or more, but there is only {listing(names) or 'none'}."
            )
        return tuple(names)

    def model_settings(self, cls: type[BaseModel], stored: Mapping[str, Any]) -> dict[str, Any]:
        if "num_labels" not in cls._head_settings or self._fits(stored):
            return {}
        return {"task_head": _HEAD, "num_labels": len(self.label_names), "label_names": self.label_names}

    def _fits(self, settings: Mapping[str, Any]) -> bool:
        """Whether the model has a head for these classes. If so, its names and their order hold."""
        theirs, ours = settings.get("label_names"), self.label_names
        if settings.get("task_head") != _HEAD or settings.get("num_labels") != len(ours):
            return False
        are_numbers = ours == tuple(map(str, range(len(ours))))
        if theirs and (are_numbers or {name.lower() for name in theirs} == {name.lower() for name in ours}):
            self.label_names = tuple(theirs)
        return not theirs or self.label_names == tuple(theirs)

    def prepare_model(self, model: BaseModel) -> list[str]:
        if "num_labels" in model._head_settings:
            if not self._fits(vars(model.config)):
                raise ConfigError(
                    f"The model has no head for the classes {listing(self.label_names)}. Load it with "
                    f"task_head={_HEAD!r} and num_labels={len(self.label_names)}."
                )
            return [model._head_prefix.rstrip(".")]
        if model._parts or not model._predicts_tokens:
            raise ConfigError(f"task: classify reads text with one transformer, which {type(model).__name__} does not.")
        if "score" not in model.mixins:
            pooling = "last" if model.config.is_causal else "first"
            model.add_mixin("score", ScoreHeadMixin(model.config.hidden_size, len(self.label_names), pooling))
        head = model.mixins["score"]
        if isinstance(head, ScoreHeadMixin) and (classes := head.linear.out_features) != len(self.label_names):
            raise ConfigError(
                f"The model's head 'score' has {classes} classes, but the data has {listing(self.label_names)}. "
                "Set label_names, or call model.del_mixin('score') to get a new head."
            )
        return ["score"]

    def dataset(self, source: str, share: tuple[float, float], model: BaseModel) -> Any:
        if model.tokenizer is None:
            raise ConfigError("task: classify reads text, but the model has no tokenizer. Set tokenizer.")
        columns = {"text_column": self.config.text_column, "label_column": self.config.label_column}
        options = {"seq_length": self.seq_length, "tokenizer": model.tokenizer, "label_names": self.label_names}
        return labelled_samples(source, share=share, **options, **columns)

    def weight(self, batch: Batch) -> float:
        return int((batch["labels"] != IGNORED).sum())

    def loss(self, model: BaseModel, batch: Batch) -> tuple[torch.Tensor, dict[str, Any]]:
        inputs: dict[str, Any] = {key: value for key, value in batch.items() if key != "labels"}
        logits = model(**inputs)[0] if "num_labels" in model._head_settings else model.side_heads(**inputs)["score"]
        labels = batch["labels"]
        accuracy = (logits.argmax(-1) == labels).sum() / (labels != IGNORED).sum().clamp(min=1)
        total = F.cross_entropy(at_least_fp32(logits), labels, ignore_index=IGNORED, reduction="sum")
        return total, {"accuracy": accuracy}

    def state_dict(self) -> dict[str, Any]:
        return {"label_names": self.label_names}
