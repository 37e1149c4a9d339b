"""ViT: an encoder over the patches of an image. DeiT, MAE and CLIP build on its model and its Hugging Face format."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F

from sat.checkpoint import Concat, Derived, Field, HuggingFaceFormat, NameMap, Options, Rows, under
from sat.checkpoint.hf_names import Rules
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
from sat.model.official.blocks.embeddings import take_image
from sat.model.official.blocks.hf_fields import LAYER, WORDS, size_fields
from sat.model.official.blocks.task_model import TaskConfig, TaskModel, head_fields
from sat.model.output import ModelOutput
from sat.ops.masks import OMITTED
from sat.transfers import with_bounds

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
    """The settings of a model that reads an image as patches. They determine `max_sequence_length`."""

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
        """The layout of special tokens and patches that these settings describe."""
        return ViTProperty(self.image_size, self.patch_size, self.pre_len, self.post_len)


@dataclass(frozen=True, kw_only=True)
class ViTConfig(PatchConfig, TaskConfig):
    """ViT's settings: the image and patch sizes, and the classification head."""

    task_head: Literal["classification", "none"] = setting("classification", "what the model gives")
    num_classes: int = setting(21843, "classes of the classification head", low=1)
    patch_bias: bool = setting(True, "a bias on the patch embedding", flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_labels("num_classes")

    def spelt_out(self) -> dict[str, Any]:
        unused = ("num_classes", "problem_type") if self.task_head == "none" else ("use_pooler",)
        return super().spelt_out() | dict.fromkeys(unused)


VIT_LAYER = {
    "input_layernorm": "layernorm_before",
    "attention.query_key_value": Concat(*(f"attention.attention.{name}" for name in ("query", "key", "value"))),
    "attention.dense": "attention.output.dense",
    "post_attention_layernorm": "layernorm_after",
    "mlp.dense_h_to_4h": "intermediate.dense",
    "mlp.dense_4h_to_h": "output.dense",
}
#: Parts of the names in a file, each with what transformers 5 renames it to in memory.
LIVE_NAMES = {
    "encoder.layer": "layers",
    **{f"attention.attention.{name}": f"attention.{name[0]}_proj" for name in ("query", "key", "value")},
    "attention.output.dense": "attention.o_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


def backbone_rules(*tokens: str) -> Rules:
    """Return the name rules of a ViT without its head. `tokens` are the Hugging Face names of its special tokens."""
    return {
        WORDS: Rows(*(f"embeddings.{token}" for token in tokens)),
        "transformer.position_embeddings.weight": Rows("embeddings.position_embeddings"),
        "mixins.patch_embedding.proj": "embeddings.patch_embeddings.projection",
        **under(LAYER, "encoder.layer.{i}.", VIT_LAYER),
        "transformer.final_layernorm": "layernorm",
    }


def image_size_field(key: str = "image_size") -> Derived:
    """Return the field for the image size, which Hugging Face stores under `key` as one number for a square."""

    def write(config: Any) -> dict[str, Any]:
        height, width = config.image_size
        return {key: height if height == width else [height, width]}

    return Derived(lambda options: {"image_size": options.get(key, 224)}, write)


def _read_bias(options: Options) -> dict[str, Any]:
    return {"biased_layers": None if options.get("qkv_bias", True) else ("dense", "dense_h_to_4h", "dense_4h_to_h")}


def _read_pooler(options: Options) -> dict[str, Any]:
    if options.get("pooler_output_size") not in (None, options.get("hidden_size", 768)):
        options.refuse("pooler_output_size")
    return {}


VIT_FIELDS: list[Field | Derived] = [
    *size_fields(12, 768, 12, 3072, "gelu"),
    image_size_field(),
    Field("patch_size", "patch_size", 16),
    Field("in_channels", "num_channels", 3),
    Field("layernorm_epsilon", "layer_norm_eps", 1e-12),
    Field("hidden_dropout", "hidden_dropout_prob", 0.0),
    Field("attention_dropout", "attention_probs_dropout_prob", 0.0),
    Field("init_method_std", "initializer_range", 0.02),
    Derived(_read_bias, lambda config: {"qkv_bias": config.has_bias("query_key_value")}),
]


def vit_format(family: str, tokens: tuple[str, ...], heads: dict[str, str]) -> HuggingFaceFormat:
    """Return the Hugging Face format of ViT or DeiT, whose class names start with `family`.

    `tokens` names the special tokens. `heads` maps the endings of any further class names to their `task_head`.
    """
    prefix = family.lower() + "."

    def names(config: Any) -> NameMap:
        head = {
            "pooler": prefix + "pooler.dense",
            "classifier": "cls_classifier" if config.task_head == "distilled" else "classifier",
            "distillation_classifier": "distillation_classifier",
        }
        rules = under("", prefix, backbone_rules(*tokens)) | under("mixins.cls.", "", head)
        return NameMap(rules, prefix, bare=config.task_head == "none", live=LIVE_NAMES, spare=("mixins.cls.pooler.",))

    heads = {"ForImageClassification": "classification", **heads, "Model": "none"}
    return HuggingFaceFormat(
        family.lower(),
        family + "Model",
        [*VIT_FIELDS, Derived(_read_pooler, lambda _: {}), head_fields(family, heads, "num_classes")],
        names,
        fixed={"pooler_act": "tanh"},
        settings={"vocab_size": len(tokens), "pre_len": len(tokens)},
    )


class ViTModel(TaskModel):
    """The Vision Transformer. It returns class logits [batch, classes], or hidden states with `task_head="none"`."""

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
        """Run the model on an image [batch, channels, height, width], given first, as `image=` or as `pixel_values=`.

        `input_ids` chooses the special tokens. By default they are 0, 1 and so on.
        """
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
            input_ids = with_bounds(torch.arange(count, device=image.device).expand(len(image), -1), 0, count - 1)
        if attention_mask is OMITTED and not self.config.is_causal:
            attention_mask = None  # full attention: an image's `position_ids` must not be read as packed documents
        return super().forward(input_ids, position_ids, attention_mask, **kw_args)

    def input_size(self) -> Any:
        """Return the height and width that training and evaluation give to images: those of the position table."""
        return vars(self.transformer)["property"].image_size

    def current_config(self) -> TransformerConfig:
        """Return the config with the image size that the position table has now, since `reinit` can resize it."""
        return dataclasses.replace(self.config, image_size=vars(self.transformer)["property"].image_size)
