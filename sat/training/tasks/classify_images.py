"""A class for each image in class folders, from a ViT or from an MAE's encoder."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from sat.data_utils import read_image_classes
from sat.data_utils.labels import distinct_names
from sat.errors import ConfigError
from sat.model.base_model import BaseModel
from sat.model.loss import IGNORED
from sat.model.official.mae_model import MAE
from sat.model.official.vit_model import ViTModel
from sat.model.pretrained.reader import StoredCheckpoint
from sat.training.tasks.classes import ClassesTask
from sat.training.tasks.images import Batch, ImageTask, check_conversion


class ImageClassifyTask(ClassesTask, ImageTask):
    _head, _count, _kind, _foreign = "classification", "num_classes", "images", ("text_column", "label_column")
    _other_heads = ("distilled",)

    def _read_names(self) -> Sequence[str]:
        return read_image_classes(self.config.train_data)

    def _label_names(self) -> Sequence[str]:
        return self.label_names if self.config.label_names else distinct_names(self.label_names)

    def load_stored_model(
        self, stored: StoredCheckpoint, changes: dict[str, Any], load: Callable[..., BaseModel]
    ) -> BaseModel:
        cls = stored.model_class()
        if not issubclass(cls, MAE):
            _checked(cls)
            return self._at_size(changes, partial(super().load_stored_model, stored, load=load))
        check_conversion(stored, ViTModel, changes)
        return self._at_size(changes, partial(load, ViTModel, prefix="encoder.", _renews_head=True))

    def model_settings(self, cls: type[BaseModel], stored: Mapping[str, Any]) -> dict[str, Any]:
        return super().model_settings(_checked(cls), stored)

    def prepare_model(self, model: Any) -> list[str]:
        _checked(type(model))
        needed = self._own_head(model)
        self._prepare_processor(model)
        return needed

    def collate(self, samples: list[Any], count: int) -> Batch:
        batch = super().collate(samples, count)
        return batch | {"labels": torch.tensor([s["labels"] for s in samples]).masked_fill(~batch["real"], IGNORED)}

    def _logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return model(self.processor.normalize(batch["pixels"]))[0]


def _checked(cls: type[BaseModel]) -> type[BaseModel]:
    if not issubclass(cls, ViTModel):
        fix = "Save it, and name its folder as the model." if issubclass(cls, MAE) else "Name a ViT or an MAE."
        raise ConfigError(f"train_data holds images, which a ViT classifies, and {cls.__name__} is none. {fix}")
    return cls
