"""A class for each text, from an encoder's own head or from a score head on a decoder."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from sat.data_utils import holds_images, labelled_samples, read_label_names
from sat.data_utils.sources import find_files
from sat.errors import ConfigError, DataError, listing
from sat.model.base_model import BaseModel
from sat.model.mixins import ScoreHeadMixin
from sat.model.official.vit_model import PatchConfig
from sat.model.pretrained.reader import StoredCheckpoint
from sat.training.tasks.classes import ClassesTask
from sat.training.tasks.classify_images import ImageClassifyTask
from sat.training.tasks.probe import ProbeTask
from sat.training.tasks.task import Task
from sat.training.tasks.text import Batch, TextTask


class ClassifyTask(ClassesTask, TextTask):
    name, _head, _count = "classify", "sequence_classification", "num_labels"
    _kind, _foreign = "text", ("augment", "crop_area", "flip", "bad_images", "probe")
    #: transformers' score head has none, so one with a bias cannot be exported. Version 1 runs gave theirs one.
    _new_head_has_bias = False

    @classmethod
    def for_config(cls, config: Any) -> Task:
        if cls is not ClassifyTask:
            return cls(config)
        if any(map(holds_images, config.train_data)):
            return (ProbeTask if config.probe else ImageClassifyTask)(config)
        for source in (source for source in config.train_data if source.partition(":")[0] != "generated"):
            find_files(source)  # a mistyped folder of images must not pass for text
        return cls(config)

    def recall_state(self, state: Mapping[str, Any]) -> None:
        super().recall_state(state)
        self._new_head_has_bias = state.get("new_head_has_bias", True)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"new_head_has_bias": self._new_head_has_bias}

    def _read_names(self) -> Sequence[str]:
        return read_label_names(list(self.config.train_data), self.config.label_column)

    def load_stored_model(
        self, stored: StoredCheckpoint, changes: dict[str, Any], load: Callable[..., BaseModel]
    ) -> BaseModel:
        """A decoder's head for other classes makes way for a new one, as an encoder's does."""
        model = super().load_stored_model(stored, changes, load)
        old = dict(model.mixins.items()).get("score")
        if self._count in model.head_settings or not isinstance(old, ScoreHeadMixin):
            return model
        if not self._take_classes(old.linear.out_features, old.label_names):
            model.del_mixin("score")
            new = self._add_head(model, old.pooling, self._new_head_has_bias or old.linear.bias is not None)
            self._copy_known_rows(old.label_names, old.linear.weight, new.linear.weight)
            if old.linear.bias is not None:
                self._copy_known_rows(old.label_names, old.linear.bias, new.linear.bias)
            if model.provenance.origin is not None:
                loaded = frozenset(
                    name for name in model.provenance.origin.loaded if not name.startswith("mixins.score.")
                )
                unused = (*model.provenance.origin.unused, "mixins.score")
                model.provenance.origin = dataclasses.replace(model.provenance.origin, loaded=loaded, unused=unused)
        return model

    def _add_head(self, model: BaseModel, pooling: str, bias: bool) -> ScoreHeadMixin:
        self._check_two_classes()
        head = ScoreHeadMixin(
            model.config.hidden_size, len(self.label_names), pooling, bias, label_names=self.label_names
        )
        model.add_mixin("score", head)
        return head

    def prepare_model(self, model: BaseModel) -> list[str]:
        if self._count in model.head_settings:
            return self._own_head(model)
        if isinstance(model.config, PatchConfig):
            raise DataError(
                f"{type(model).__name__} reads images, but train_data ({listing(self.config.train_data) or 'not set'}) "
                "holds no image. Name a folder of class folders, or generated-images."
            )
        if model.part_names or not model.predicts_tokens:
            raise ConfigError(f"task: classify reads text with one transformer, which {type(model).__name__} does not.")
        if "score" not in model.mixins:
            self._add_head(model, "last" if model.config.is_causal else "first", self._new_head_has_bias)
        head = model.mixins["score"]
        if not isinstance(head, ScoreHeadMixin):
            self._check_two_classes()
        elif self._take_classes(head.linear.out_features, head.label_names):
            head.set_argument("label_names", self.label_names)
        else:
            names = f" ({listing(head.label_names)})" if head.label_names else ""
            raise ConfigError(
                f"The model's head 'score' has {head.linear.out_features} classes{names}, but the data has "
                f"{listing(self.label_names)}. Set label_names, or call model.del_mixin('score') to get a new head."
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
        return model(**inputs)[0] if self._count in model.head_settings else model.side_heads(**inputs)["score"]
