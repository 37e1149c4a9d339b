"""A class for each text, from an encoder's own head or from a score head on a decoder."""

from collections.abc import Sequence
from typing import Any

import torch

from sat.data_utils import holds_images, labelled_samples, read_label_names
from sat.data_utils.formats.sources import find_files
from sat.errors import ConfigError, DataError, listing
from sat.model.base_model import BaseModel
from sat.model.mixins import ScoreHeadMixin
from sat.model.official.vit_model import PatchConfig
from sat.training.tasks.classes import ClassesTask
from sat.training.tasks.classify_images import ImageClassifyTask
from sat.training.tasks.probe import ProbeTask
from sat.training.tasks.task import Task
from sat.training.tasks.text import Batch, TextTask


class ClassifyTask(ClassesTask, TextTask):
    name, _head, _count = "classify", "sequence_classification", "num_labels"
    _kind, _foreign = "text", ("augment", "crop_area", "flip", "bad_images", "probe")

    @classmethod
    def _for(cls, config: Any) -> Task:
        if cls is not ClassifyTask:
            return cls(config)
        if any(map(holds_images, config.train_data)):
            return (ProbeTask if config.probe else ImageClassifyTask)(config)
        for source in (source for source in config.train_data if source.partition(":")[0] != "generated"):
            find_files(source)  # a mistyped folder of images must not pass for text
        return cls(config)

    def _read_names(self) -> Sequence[str]:
        return read_label_names(list(self.config.train_data), self.config.label_column)

    def prepare_model(self, model: BaseModel) -> list[str]:
        if self._count in model._head_settings:
            return self._own_head(model)
        if isinstance(model.config, PatchConfig):
            raise DataError(
                f"{type(model).__name__} reads images, but train_data ({listing(self.config.train_data) or 'not set'}) "
                "holds no image. Name a folder of class folders, or generated-images."
            )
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

    def _logits(self, model: Any, batch: Batch) -> torch.Tensor:
        inputs = {key: value for key, value in batch.items() if key != "labels"}
        return model(**inputs)[0] if self._count in model._head_settings else model.side_heads(**inputs)["score"]
