"""ViT: an encoder over the patches of an image."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F

from sat.config import TransformerConfig, setting
from sat.errors import InputError
from sat.model.mixin import BaseMixin
from sat.model.official.blocks import (
    ClsMixin,
    HiddenStatesMixin,
    ImagePatchEmbeddingMixin,
    InterpolatedPositionEmbeddingMixin,
    ViTProperty,
)
from sat.model.official.blocks.patches import take_image
from sat.model.official.formats.vit import vit_format
from sat.model.official.task_model import TaskConfig, TaskModel
from sat.model.output import ModelOutput
from sat.ops.masks import OMITTED

__all__ = [
    "ClsMixin",
    "ImagePatchEmbeddingMixin",
    "InterpolatedPositionEmbeddingMixin",
    "ViTConfig",
    "ViTModel",
    "ViTProperty",
    "gelu",
]

gelu = F.gelu


@dataclass(frozen=True, kw_only=True)
class PatchConfig(TransformerConfig):
    """`max_sequence_length` follows from the other fields."""

    vocab_size: int = setting(1, "special tokens, such as the class token", low=0)
    image_size: tuple[int, ...] | int = setting((224, 224), "height and width")
    patch_size: int = setting(16, "side of a patch", low=1)
    in_channels: int = setting(3, "channels of an image", low=1)
    pre_len: int = setting(1, "special tokens before the patches", low=0)
    post_len: int = setting(0, "special tokens after them", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.force_fields(image_size=self.sequence.image_size, max_sequence_length=self.sequence.seq_len)

    @property
    def sequence(self) -> ViTProperty:
        return ViTProperty(self.image_size, self.patch_size, self.pre_len, self.post_len)


@dataclass(frozen=True, kw_only=True)
class ViTConfig(PatchConfig, TaskConfig):
    task_head: Literal["classification", "none"] = setting("classification", "what the model gives")
    num_classes: int = setting(21843, "classes of the classification head", low=1)
    patch_bias: bool = setting(True, "a bias on the patch embedding", flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_labels("num_classes")

    def spelt_out(self) -> dict[str, Any]:
        unused = ("num_classes", "problem_type") if self.task_head == "none" else ("use_pooler",)
        return super().spelt_out() | dict.fromkeys(unused)


class ViTModel(TaskModel):
    config: ViTConfig
    config_class = ViTConfig
    architecture_defaults: ClassVar[Mapping[str, Any]] = {"is_causal": False, "hidden_act": "gelu"}
    hugging_face = vit_format("ViT", ("cls_token",), {})
    head_settings, head_prefix = ("task_head", "num_classes"), "mixins.cls."

    def _add_mixins(self, config: Any) -> None:
        vars(self.transformer)["property"] = sequence = config.sequence
        patches = ImagePatchEmbeddingMixin(config.in_channels, config.hidden_size, sequence, bias=config.patch_bias)
        self.add_mixin("patch_embedding", patches)
        self.add_mixin("pos_embedding", InterpolatedPositionEmbeddingMixin())
        self.add_mixin("cls", self._head(config))

    def _head(self, config: Any) -> BaseMixin:
        if config.task_head == "none":
            return HiddenStatesMixin(config.hidden_size if config.use_pooler else None)
        return ClsMixin(config.hidden_size, config.num_classes, init_std=config.init_method_std)

    def forward(
        self, input_ids: Any = None, position_ids: Any = None, attention_mask: Any = OMITTED, **kw_args: Any
    ) -> ModelOutput:
        """Takes `image` [batch, channels, height, width], first or by keyword. `input_ids` picks the special tokens."""
        if "pixel_values" in kw_args:
            kw_args["image"] = take_image(kw_args.get("image"), kw_args)
        if "image" not in kw_args and isinstance(input_ids, torch.Tensor) and input_ids.dim() == 4:
            input_ids, kw_args["image"] = None, input_ids
        if input_ids is None:
            image, count = kw_args.get("image"), self.config.pre_len + self.config.post_len
            if not isinstance(image, torch.Tensor) or image.dim() != 4:
                raise InputError(
                    "Pass image=, of shape [batch, channels, height, width]. model.image_processor makes it."
                )
            input_ids = torch.arange(count, device=image.device).expand(len(image), -1)
        if attention_mask is OMITTED and not self.config.is_causal:
            attention_mask = None  # an image is one document, whatever the positions that it ignores
        return super().forward(input_ids, position_ids, attention_mask, **kw_args)

    def current_config(self) -> TransformerConfig:
        return dataclasses.replace(self.config, image_size=vars(self.transformer)["property"].image_size)
