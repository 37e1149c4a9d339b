"""SigLIP: CLIP with a sigmoid loss, a text encoder that is not causal, and attention pooling for the class token.

Its image tower is also that of Idefics3, SmolVLM and some LLaVA models.
"""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sat.checkpoint import Derived, Field, HuggingFaceFormat, NameMap, Options, under
from sat.config import setting
from sat.errors import InputError, warn
from sat.model.base_model import BaseModel
from sat.model.composite import CompositeConfig, CompositeModel
from sat.model.mixins.heads import apply_in_own_type, new_linear
from sat.model.official.blocks import AttentionPoolingMixin, HiddenStatesMixin
from sat.model.official.blocks.embeddings import take_image
from sat.model.official.blocks.hf_fields import size_fields, token_fields
from sat.model.official.clip_model import PATCH_RULES, TEXT_RULES
from sat.model.official.vit_model import ViTModel
from sat.model.output import ModelOutput
from sat.ops.precision import at_least_fp32

__all__ = ["SigLIP", "SigLIPConfig"]


@dataclass(frozen=True, kw_only=True)
class SigLIPConfig(CompositeConfig):
    """SigLIP's settings. Those that start with `text_` describe the text encoder, and the others the image encoder."""

    _prefixes = ("text_",)

    image_size: int = setting(224, "side of an image", low=1)
    patch_size: int = setting(16, "side of a patch", low=1)
    in_channels: int = setting(3, "channels of an image", low=1)
    layernorm_epsilon: float = setting(1e-6, "epsilon of every norm", low=0)
    text_num_layers: int = setting(12, "layers of the text encoder", low=1)
    text_hidden_size: int = setting(768, "width of the text encoder", low=1)
    text_num_attention_heads: int = setting(12, "heads of the text encoder", low=1)
    text_inner_hidden_size: int | None = setting(None, "width of its MLP (default: 4 x its width)", low=1)
    text_vocab_size: int = setting(32000, "rows of its word embedding table", low=1)
    text_max_sequence_length: int = setting(64, "the length to which every text is padded", low=1)
    text_hidden_act: str | None = setting(None, "if not hidden_act", flag=False)
    text_layernorm_epsilon: float | None = setting(None, "if not layernorm_epsilon", flag=False, low=0)
    text_attention_dropout: float | None = setting(None, "if not attention_dropout", flag=False, low=0, high=1)


class PatchTower(ViTModel):
    """A ViT that has only patches, and so no table of special tokens. ZeRO-3 could not shard an empty one."""

    def _add_mixins(self, config: Any) -> None:
        self.transformer.word_embeddings = None
        super()._add_mixins(config)


def siglip_tower(settings: Mapping[str, Any], *, pooling: bool, **options: Any) -> ViTModel:
    """Build a ViT with no class token that returns its hidden states and, with `pooling`, the side head "pooled"."""
    side = settings["image_size"] - settings["image_size"] % settings["patch_size"]
    fixed = {"image_size": side, "task_head": "none", "vocab_size": 0, "pre_len": 0}
    tower = PatchTower(argparse.Namespace(**{**settings, **fixed}), **options)
    if pooling:
        config = tower.config
        sizes = config.hidden_size, config.num_attention_heads, config.mlp_size
        tower.add_mixin("pooling", AttentionPoolingMixin(*sizes, str(config.hidden_act), config.layernorm_epsilon))
    return tower


def whole_patches(image: Any, patch_size: int) -> Any:
    """Cut off the rows and columns of pixels that fill no patch, as 384 pixels have with patches of 14."""
    if not isinstance(image, Tensor) or image.dim() != 4:
        return image  # the tower says what is wrong
    height, width = (side - side % patch_size for side in image.shape[-2:])
    return image[..., :height, :width]


def siglip_tower_names(ours: str, theirs: str) -> NameMap:
    """Return the map for a `siglip_tower` whose names start with `ours` in sat, and with `theirs` in the files."""
    pooling = {
        "probe": "probe",
        "projection_weight": "attention.in_proj_weight",
        "projection_bias": "attention.in_proj_bias",
        "dense": "attention.out_proj",
        "layernorm": "layernorm",
        "up": "mlp.fc1",
        "down": "mlp.fc2",
    }
    rules = under(ours, theirs, {**PATCH_RULES, **under("mixins.pooling.", "head.", pooling)})
    return NameMap(rules, ignored=[theirs + "embeddings.position_ids"])


def _names(config: Any) -> NameMap:
    image = siglip_tower_names("image_encoder.", "vision_model.")
    rest = {"text_projection": "text_model.head", "logit_scale": "logit_scale", "logit_bias": "logit_bias"}
    return NameMap(
        {**image.rules, **under("text_encoder.", "text_model.", TEXT_RULES), **rest},
        ignored=[*image.ignored, "text_model.embeddings.position_ids"],
    )


def _read_projection(options: Options) -> dict[str, Any]:
    """Check that a text is projected to the image encoder's width, which the two must share to be compared."""
    width = options.get("text_config.projection_size") or options.get("text_config.hidden_size", 768)
    if width != options.get("vision_config.hidden_size", 768):
        options.refuse("text_config.projection_size")
    return {}


def _read_architecture(options: Options) -> dict[str, Any]:
    """Refuse `SiglipForImageClassification`, whose files have a classifier in place of the text encoder."""
    if any("ForImageClassification" in name for name in options.get("architectures") or ()):
        options.refuse("architectures")
    return {}


_FORMAT = HuggingFaceFormat(
    "siglip",
    "SiglipModel",
    [
        *size_fields(12, 768, 12, 3072, "gelu_pytorch_tanh", hf_prefix="vision_config."),
        Field("image_size", "vision_config.image_size", 224),
        Field("patch_size", "vision_config.patch_size", 16),
        Field("in_channels", "vision_config.num_channels", 3),
        Field("layernorm_epsilon", "vision_config.layer_norm_eps", 1e-6),
        Field("attention_dropout", "vision_config.attention_dropout", 0.0),
        *size_fields(12, 768, 12, 3072, "gelu_pytorch_tanh", sat_prefix="text_", hf_prefix="text_config."),
        Field("text_vocab_size", "text_config.vocab_size", 32000),
        Field("text_max_sequence_length", "text_config.max_position_embeddings", 64),
        Field("text_layernorm_epsilon", "text_config.layer_norm_eps", 1e-6, explicit=True),
        Field("text_attention_dropout", "text_config.attention_dropout", 0.0, explicit=True),
        *token_fields(49406, 49407, 1, hf_prefix="text_config."),
        Derived(_read_projection, lambda config: {"text_config.projection_size": config.hidden_size}),
        Derived(_read_architecture, lambda config: {}),
    ],
    _names,
    fixed={"vision_config.vision_use_head": True},
)


class SigLIP(CompositeModel):
    """Scores how well images and texts match. Its two parts are `image_encoder` and `text_encoder`.

    A text is read at its last position, and was padded to the full length in training. So give texts as strings, which
    are padded in that way, or as the ids from `tokenize`.
    """

    config: SigLIPConfig
    config_class = SigLIPConfig
    architecture_defaults: ClassVar[Mapping[str, Any]] = {"is_causal": False, "hidden_act": "gelu_tanh"}
    hugging_face = _FORMAT
    parts: ClassVar[Mapping[str, str]] = {"image_encoder": "", "text_encoder": "text_"}

    def __init__(self, args: Any, params_dtype: torch.dtype = torch.float, **kwargs: Any) -> None:
        super().__init__(args, params_dtype, **kwargs)
        config = self.config
        self.image_encoder = siglip_tower(vars(self.part_args("image_encoder")), pooling=True, **self.part_options)
        self.text_encoder = BaseModel(self.part_args("text_encoder"), **self.part_options)
        self.text_encoder.add_mixin("final", HiddenStatesMixin())
        weight, width = self.first_weight(), config.text_hidden_size
        self.text_projection = new_linear(width, config.hidden_size, std=width**-0.5).to(weight)
        # The paper's first values. The bias says that most pairs in a batch do not match.
        self.logit_scale = nn.Parameter(weight.new_full((1,), 10.0).log())
        self.logit_bias = nn.Parameter(weight.new_full((1,), -10.0))

    def tokenize(self, texts: str | Sequence[str]) -> Tensor:
        """Return the ids [texts, text_max_sequence_length] of texts as in training: lower-cased, and cut or padded."""
        if self.tokenizer is None:
            raise InputError("This model has no tokenizer. Pass token ids, or set model.tokenizer.")
        length = self.config.text_max_sequence_length
        # SigLIP 2 never saw a capital letter, but it has Gemma's tokenizer, which keeps them.
        listed = texts if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
        lowered = [text.lower() if isinstance(text, str) else text for text in listed]
        ids = self.tokenizer(lowered, truncation=True, max_length=length, padding_side="right")["input_ids"]
        return F.pad(ids, (0, length - ids.size(1)), value=self.tokenizer.pad_token_id or 0)

    def encode_image(self, image: Tensor, **kw_args: Any) -> Tensor:
        """Return unit-length embeddings [batch, hidden_size] of images [batch, channels, height, width]."""
        return self._image(image, kw_args)[0]

    def encode_text(self, input_ids: Any, attention_mask: Tensor | None = None, **kw_args: Any) -> Tensor:
        """Return unit-length embeddings [batch, hidden_size] of texts, given as strings or as ids."""
        return self._text(input_ids, attention_mask, kw_args)[0]

    def forward(  # type: ignore[override]
        self, input_ids: Any, image: Any = None, attention_mask: Tensor | None = None, **kw_args: Any
    ) -> ModelOutput:
        """Return the logits [images, texts] as `out[0]`, and "image_embeds" and "text_embeds" in `out.heads`.

        The sigmoid of a logit is the probability that the image and the text match.
        """
        image = take_image(image, kw_args)
        images, image_heads = self._image(image, kw_args)
        texts, text_heads = self._text(input_ids, attention_mask, kw_args)
        logits = self.logit_scale.exp() * (images @ texts.T) + self.logit_bias
        embeddings = {"image_embeds": images, "text_embeds": texts}
        return ModelOutput([logits], self._joined_heads(image_heads, text_heads) | embeddings)

    def loss(self, input_ids: Any, image: Any = None, *, with_heads: bool = False, **kw_args: Any) -> Any:  # type: ignore[override]
        """Return the sigmoid loss, which classifies each pair on its own. Text i belongs to image i alone."""
        output = self(input_ids, image, **kw_args)
        logits = at_least_fp32(output[0])
        if logits.size(0) != logits.size(1):
            raise InputError(f"The loss takes pairs, but got {logits.size(1)} texts and {logits.size(0)} images.")
        matches = torch.eye(len(logits), device=logits.device, dtype=logits.dtype)
        pairwise = F.binary_cross_entropy_with_logits(logits, matches, reduction="sum") / len(logits)
        loss = self.with_loss_terms(pairwise, output.heads)
        return (loss, output.heads) if with_heads else loss

    def _image(self, image: Tensor, kw_args: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        heads = dict(self.image_encoder(image=whole_patches(image, self.config.patch_size), **kw_args).heads)
        return F.normalize(heads.pop("pooled"), dim=-1), heads

    def _text(self, input_ids: Any, mask: Tensor | None, kw_args: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        if not isinstance(input_ids, Tensor):
            input_ids = self.tokenize(input_ids)
        length = self.config.text_max_sequence_length
        if self.tokenizer is not None and input_ids.size(-1) < length and not torch.compiler.is_compiling():
            warn(f"SigLIP expects texts padded to {length} tokens. Pass strings, or the ids from model.tokenize.")
        # Padding has its positions too, since the last one is read even if it is padding.
        positions = torch.arange(input_ids.size(-1), device=input_ids.device)[None]
        output = self.text_encoder(input_ids, positions, mask, **kw_args)
        return F.normalize(apply_in_own_type(self.text_projection, output[0][:, -1]), dim=-1), output.heads
