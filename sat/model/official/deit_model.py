"""DeiT: ViT with a distillation token after the class token. The undistilled DeiT checkpoints are plain ViTs."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from sat.config import setting
from sat.model.mixin import BaseMixin
from sat.model.mixins.heads import apply_in_own_type, new_linear
from sat.model.official.vit_model import ViTConfig, ViTModel, vit_format

__all__ = ["DeiTConfig", "DeiTModel"]


@dataclass(frozen=True, kw_only=True)
class DeiTConfig(ViTConfig):
    """ViT's settings, with two special tokens and the further task head "distilled"."""

    vocab_size: int = setting(2, "special tokens: the class token and the distillation token", low=0)
    pre_len: int = setting(2, "special tokens before the patches", low=2)
    task_head: Literal["classification", "distilled", "none"] = setting("classification", "what the model gives")  # type: ignore[assignment]


class _DistilledMixin(BaseMixin):
    """Averages the logits of two classifiers, one on the class token and one on the distillation token."""

    is_backbone = supports_parallelism = True

    def __init__(self, hidden_size: int, num_classes: int) -> None:
        super().__init__()
        self.classifier = new_linear(hidden_size, num_classes, std=0.02)
        self.distillation_classifier = new_linear(hidden_size, num_classes, std=0.02)

    def final_forward(self, hidden_states: torch.Tensor, **kw_args: Any) -> torch.Tensor:
        first = apply_in_own_type(self.classifier, hidden_states[:, 0])
        return (first + apply_in_own_type(self.distillation_classifier, hidden_states[:, 1])) / 2


class DeiTModel(ViTModel):
    """The distilled Vision Transformer. With `task_head="distilled"` it classifies from both special tokens."""

    config_class = DeiTConfig
    hugging_face = vit_format(
        "DeiT", ("cls_token", "distillation_token"), {"ForImageClassificationWithTeacher": "distilled"}
    )

    def _head(self, config: Any) -> BaseMixin:
        if config.task_head == "distilled":
            return _DistilledMixin(config.hidden_size, config.num_classes)
        return super()._head(config)
