"""Idefics3 and SmolVLM: a SigLIP tower reads an image as tiles, and a pixel shuffle makes few tokens of each."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sat.checkpoint import Field, NameMap
from sat.config import setting
from sat.errors import ConfigError, InputError
from sat.model.image_tokens import ImageTokensMixin
from sat.model.mixins.heads import apply_in_own_type, new_linear
from sat.model.official.blocks import pixel_shuffle
from sat.model.official.blocks.vision_language import (
    VisionConfig,
    VisionLanguageFormat,
    VisionLanguageModel,
    tower_fields,
)
from sat.model.official.siglip_model import siglip_tower, siglip_tower_names, whole_patches

__all__ = ["Idefics3Config", "Idefics3Model", "SmolVLMModel"]

_EDGE, _WHOLE = "<fake_token_around_image>", "<global-img>"


@dataclass(frozen=True, kw_only=True)
class Idefics3Config(VisionConfig):
    """The settings of Idefics3's tower and connector. The model's config also has those of its text model."""

    scale_factor: int = setting(2, "this many patches along each side become one token", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.patches_per_side or self.patches_per_side % self.scale_factor:
            raise ConfigError(
                f"scale_factor {self.scale_factor} must divide the {self.patches_per_side} patches along a tile's side."
            )


def _labelled_tiles(tile: str, rows: int, columns: int) -> str:
    """Return an image's text: a line for each row of tiles, with each tile's place before it, then the whole image."""
    lines = [
        "".join(f"{_EDGE}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1)) + "\n"
        for row in range(1, rows + 1)
    ]
    return "".join([*lines, "\n" if lines else "", _EDGE, _WHOLE, tile, _EDGE])


class Idefics3VisionMixin(ImageTokensMixin):
    """Idefics3's `tower`, and the `projection` that takes its shuffled patches to the text model's width."""

    is_backbone = cacheable = supports_packing = supports_parallelism = True
    layout = staticmethod(_labelled_tiles)

    def __init__(self, config: Any, **tower_options: Any) -> None:
        super().__init__(config.image_token_id, (config.patches_per_side // config.scale_factor) ** 2)
        self.scale_factor = config.scale_factor
        self.tower = siglip_tower(config.tower_settings(), pooling=False, **tower_options)
        width = config.vision_hidden_size * config.scale_factor**2
        self.projection = new_linear(width, config.hidden_size, std=config.init_method_std, bias=False)

    def encode(self, tiles: Tensor) -> Tensor:
        config, patches = self.tower.config, whole_patches(tiles, self.tower.config.patch_size)
        if patches.shape[-2:] != config.image_size:
            raise InputError(
                f"The tiles are {list(tiles.shape[-2:])}, but the tower reads {config.image_size}. "
                "Make them with model.image_processor, and leave its max_image_size as it is."
            )
        states = self.tower(image=patches, recompute_layers=self.recomputes)[0]
        return apply_in_own_type(self.projection, pixel_shuffle(states, self.scale_factor))


def _names(config: Any) -> NameMap:
    tower = siglip_tower_names("tower.", "model.vision_model.")
    return dataclasses.replace(tower, rules={**tower.rules, "projection": "model.connector.modality_projection.proj"})


_FORMAT = VisionLanguageFormat(
    "idefics3",
    "Idefics3ForConditionalGeneration",
    Idefics3Config,
    [
        *tower_fields(12, 1152, 16, 3072, "gelu_pytorch_tanh", 224, 32, 1e-6),
        Field("image_token_id", "image_token_id", 128257),
        Field("scale_factor", "scale_factor", 2),
    ],
    _names,
    backbone="model.text_model",
    head="lm_head",
)


class Idefics3Model(VisionLanguageModel):
    """Idefics3, which is also the architecture of the first SmolVLM models."""

    vision_format = _FORMAT

    def vision_mixin(self, **tower_options: Any) -> ImageTokensMixin:
        return Idefics3VisionMixin(self.config, **tower_options)


class SmolVLMModel(Idefics3Model):
    """SmolVLM2, which is Idefics3 under another name. It reads images here, and no videos."""

    vision_format = dataclasses.replace(_FORMAT, model_type="smolvlm", architecture="SmolVLMForConditionalGeneration")
