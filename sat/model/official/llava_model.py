"""LLaVA: the patches of some layers of a CLIP or SigLIP tower go through an MLP, and each becomes one token."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from sat.checkpoint import ACTIVATION_NAMES, Derived, Field, NameMap, Options, under
from sat.config import setting
from sat.errors import ConfigError
from sat.model.image_tokens import ImageTokensMixin
from sat.model.mixins.heads import apply_in_own_type, new_linear
from sat.model.official.blocks.vision_language import (
    VisionConfig,
    VisionLanguageFormat,
    VisionLanguageModel,
    tower_fields,
)
from sat.model.official.clip_model import IMAGE_RULES, clip_tower
from sat.model.official.siglip_model import siglip_tower, siglip_tower_names, whole_patches
from sat.ops.activations import get_activation

__all__ = ["LlavaConfig", "LlavaModel"]


@dataclass(frozen=True, kw_only=True)
class LlavaConfig(VisionConfig):
    """The settings of LLaVA's tower and projector. The model's config also has those of its text model."""

    vision_model_type: Literal["clip", "siglip"] = setting("clip", "the family of the tower")
    vision_use_head: bool = setting(False, "keep a SigLIP tower's pooling head, which is not used", flag=False)
    vision_feature_layers: tuple[int, ...] = setting(
        (-2,), "the tower's layers to read, from 1, or from -1 for the last"
    )
    vision_feature_select_strategy: Literal["default", "full"] = setting("default", "default drops the first token")
    projector_hidden_act: str = setting("gelu", "activation of the projector", flag=False)
    projector_bias: bool = setting(True, "biases in the projector", flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        layers, count = self.vision_feature_layers, self.vision_num_layers
        if not layers or not all(1 <= abs(layer) <= count for layer in layers):
            raise ConfigError(
                f"vision_feature_layers (vision_feature_layer) is {list(layers)}, but the tower's layers are 1 to "
                f"{count}, or -{count} to -1."
            )


class LlavaVisionMixin(ImageTokensMixin):
    """LLaVA's `tower`, and its projector of the two layers `up` and `down`."""

    is_backbone = cacheable = supports_packing = supports_parallelism = True

    def __init__(self, config: Any, **tower_options: Any) -> None:
        has_class_token = config.vision_model_type == "clip"
        first_token = int(config.vision_feature_select_strategy == "default")
        super().__init__(config.image_token_id, config.patches_per_side**2 + has_class_token - first_token)
        self.first_token = first_token
        #: The numbers of the layers whose outputs are read, from 1.
        self.feature_layers = [layer % (config.vision_num_layers + 1) for layer in config.vision_feature_layers]
        if has_class_token:
            self.tower = clip_tower(config.tower_settings(), **tower_options)
        else:
            self.tower = siglip_tower(config.tower_settings(), pooling=config.vision_use_head, **tower_options)
        width, std = config.vision_hidden_size * len(self.feature_layers), config.init_method_std
        self.up = new_linear(width, config.hidden_size, std=std, bias=config.projector_bias)
        self.activation = get_activation(config.projector_hidden_act)
        self.down = new_linear(config.hidden_size, config.hidden_size, std=std, bias=config.projector_bias)

        # What follows the last layer that is read gets no gradient. It is kept so that an export is whole.
        self.tower.transformer.layers[max(self.feature_layers) :].requires_grad_(False)
        self.tower.transformer.final_layernorm.requires_grad_(False)
        if "pooling" in self.tower.mixins:
            self.tower.mixins["pooling"].requires_grad_(False)

    def encode(self, tiles: Tensor) -> Tensor:
        tiles = whole_patches(tiles, self.tower.config.patch_size)
        output = self.tower(image=tiles, output_hidden_states=True, recompute_layers=self.recomputes)
        patches = torch.cat(
            [output[layer]["hidden_states"][:, self.first_token :] for layer in self.feature_layers], -1
        )
        return apply_in_own_type(self.down, self.activation(apply_in_own_type(self.up, patches)))


_TOWER_TYPES = {"clip_vision_model": "clip", "siglip_vision_model": "siglip"}
_TOWER_FIELDS = {
    "clip": tower_fields(12, 768, 12, 3072, "quick_gelu", 224, 32, 1e-5),
    "siglip": tower_fields(12, 768, 12, 3072, "gelu_pytorch_tanh", 224, 16, 1e-6),
    "absent": tower_fields(24, 1024, 16, 4096, "quick_gelu", 336, 14, 1e-5),
}
_TOWER_TYPE = Field("vision_model_type", "vision_config.model_type", "clip_vision_model", _TOWER_TYPES)


def _read_tower(options: Options) -> dict[str, Any]:
    """Read the tower's settings, whose defaults depend on its family."""
    settings = _TOWER_TYPE.read(options)
    kind = settings.get("vision_model_type", "clip") if options.get("vision_config") is not None else "absent"
    for field in _TOWER_FIELDS[kind]:
        settings |= field.read(options)
    return settings | {"vision_use_head": kind == "siglip" and options.get("vision_config.vision_use_head", True)}


def _write_tower(config: Any) -> dict[str, Any]:
    options = _TOWER_TYPE.write(config)
    for field in _TOWER_FIELDS[config.vision_model_type]:
        options |= field.write(config)
    if config.vision_model_type == "siglip":
        options["vision_config.vision_use_head"] = config.vision_use_head
    return options


def _read_layers(options: Options) -> dict[str, Any]:
    layers = options.get("vision_feature_layer", -2)
    return {"vision_feature_layers": layers if isinstance(layers, list | tuple) else [layers]}


def _write_layers(config: Any) -> dict[str, Any]:
    layers = config.vision_feature_layers
    return {"vision_feature_layer": layers[0] if len(layers) == 1 else list(layers)}


def _names(config: Any) -> NameMap:
    theirs = "vision_tower.vision_model."
    tower = NameMap(under("tower.", theirs, IMAGE_RULES), ignored=[theirs + "embeddings.position_ids"])
    if config.vision_model_type == "siglip":
        tower = siglip_tower_names("tower.", theirs)
    return dataclasses.replace(
        tower,
        rules={**tower.rules, "up": "multi_modal_projector.linear_1", "down": "multi_modal_projector.linear_2"},
        # Applied in order, these bring every release's name for the tower to the one in the published files.
        spellings={
            "model.vision_tower": "vision_tower",
            "vision_tower.vision_model": "vision_tower",
            "vision_tower": "vision_tower.vision_model",
        },
        live={
            "language_model.model": "model.language_model",
            "language_model.lm_head": "lm_head",
            "vision_tower.vision_model": "model.vision_tower",
            "multi_modal_projector": "model.multi_modal_projector",
        },
    )


class LlavaModel(VisionLanguageModel):
    """LLaVA 1.5, and the other models of transformers' `llava` type, with a text model of any decoder family."""

    vision_format = VisionLanguageFormat(
        "llava",
        "LlavaForConditionalGeneration",
        LlavaConfig,
        [
            Derived(_read_tower, _write_tower),
            Derived(_read_layers, _write_layers, {"vision_feature_layer": "vision_feature_layers"}),
            Field("image_token_id", "image_token_index", 32000, alias="image_token_id"),
            Field("vision_feature_select_strategy", "vision_feature_select_strategy", "default"),
            Field("projector_hidden_act", "projector_hidden_act", "gelu", ACTIVATION_NAMES),
            Field("projector_bias", "multimodal_projector_bias", True),
        ],
        _names,
        backbone="language_model.model",
        head="language_model.lm_head",
        text_config_may_tie=True,
    )

    def vision_mixin(self, **tower_options: Any) -> ImageTokensMixin:
        return LlavaVisionMixin(self.config, **tower_options)
