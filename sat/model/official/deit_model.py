"""DeiT: ViT with a second leading token, which learnt from a teacher. The undistilled DeiT models are plain ViTs."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from sat.config import setting
from sat.model.mixin import BaseMixin
from sat.model.mixins.heads import apply_in_own_type, new_linear
from sat.model.official.formats.vit import vit_format
from sat.model.official.vit_model import ViTConfig, ViTModel

__all__ = ["DeiTConfig", "DeiTModel"]


@dataclass(frozen=True, kw_only=True)
class DeiTConfig(ViTConfig):
    vocab_size: int = setting(2, "special tokens: the class token and the distillation token", low=0)
    pre_len: int = setting(2, "special tokens before the patches", low=2)
    task_head: Literal["classification", "distilled", "none"] = setting("classification", "what the model gives")  # type: ignore[assignment]


class _DistilledMixin(BaseMixin):
    """The mean of two classifiers, one on each leading token."""

    is_backbone = supports_parallelism = True

    def __init__(self, hidden_size: int, num_classes: int) -> None:
        super().__init__()
        self.classifier, self.distillation_classifier = (
            new_linear(hidden_size, num_classes, std=0.02) for _ in range(2)
        )

    def final_forward(self, hidden_states: torch.Tensor, **kw_args: Any) -> torch.Tensor:
        first = apply_in_own_type(self.classifier, hidden_states[:, 0])
        return (first + apply_in_own_type(self.distillation_classifier, hidden_states[:, 1])) / 2


class DeiTModel(ViTModel):
    config_class = DeiTConfig
    hugging_face = vit_format(
        "DeiT", ("cls_token", "distillation_token"), {"ForImageClassificationWithTeacher": "distilled"}
    )

    def _head(self, config: Any) -> BaseMixin:
        if config.task_head == "distilled":
            return _DistilledMixin(config.hidden_size, config.num_classes)
        return super()._head(config)
