"""CLIP: a ViT and a causal text encoder, whose outputs are projected into one embedding space."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sat.checkpoint import Concat, Field, HuggingFaceFormat, NameMap, Rows, under
from sat.config import setting
from sat.errors import InputError
from sat.model.base_model import BaseModel
from sat.model.composite import CompositeConfig, CompositeModel
from sat.model.mixins.heads import apply_in_own_type, new_linear
from sat.model.official.blocks import EmbeddingNormMixin, HiddenStatesMixin
from sat.model.official.blocks.embeddings import take_image
from sat.model.official.blocks.hf_fields import LAYER, WORDS, size_fields, token_fields
from sat.model.official.vit_model import PatchConfig, ViTModel, image_size_field
from sat.model.output import ModelOutput
from sat.ops.precision import at_least_fp32

__all__ = ["CLIP", "CLIPConfig"]

#: The first published configs give this as the end token. It stands for the highest id of each text.
_HIGHEST_ID = 2


@dataclass(frozen=True, kw_only=True)
class CLIPConfig(PatchConfig, CompositeConfig):
    """CLIP's settings. Those that start with `text_` describe the text encoder, and the others the image encoder."""

    _prefixes = ("text_",)

    text_num_layers: int = setting(12, "layers of the text encoder", low=1)
    text_hidden_size: int = setting(512, "width of the text encoder", low=1)
    text_num_attention_heads: int = setting(8, "heads of the text encoder", low=1)
    text_inner_hidden_size: int | None = setting(None, "width of its MLP (default: 4 x its width)", low=1)
    text_vocab_size: int = setting(49408, "rows of its word embedding table", low=1)
    text_max_sequence_length: int = setting(77, "its context length", low=1)
    text_hidden_act: str | None = setting(None, "if not hidden_act", flag=False)
    text_layernorm_epsilon: float | None = setting(None, "if not layernorm_epsilon", flag=False, low=0)
    text_attention_dropout: float | None = setting(None, "if not attention_dropout", flag=False, low=0, high=1)
    eos_token_id: int | tuple[int, ...] | None = setting(_HIGHEST_ID, "the token at which a text is read", flag=False)
    projection_dim: int = setting(512, "width of the shared space", low=1)
    logit_scale_init_value: float = setting(2.6592, "the first value of the logarithm of the logits' scale")


_LAYER = {
    "input_layernorm": "layer_norm1",
    "attention.query_key_value": Concat(*(f"self_attn.{letter}_proj" for letter in "qkv")),
    "attention.dense": "self_attn.out_proj",
    "post_attention_layernorm": "layer_norm2",
    "mlp.dense_h_to_4h": "mlp.fc1",
    "mlp.dense_4h_to_h": "mlp.fc2",
}
_TOWER = {
    "transformer.position_embeddings": "embeddings.position_embedding",
    **under(LAYER, "encoder.layers.{i}.", _LAYER),
}
#: The name rules of an image tower that has only patches, of one with CLIP's class token and norm, and of a text tower.
PATCH_RULES = {
    **_TOWER,
    "mixins.patch_embedding.proj": "embeddings.patch_embedding",
    "transformer.final_layernorm": "post_layernorm",
}
IMAGE_RULES = {
    **PATCH_RULES,
    WORDS: Rows("embeddings.class_embedding", dims=1),
    "mixins.embedding-norm.layernorm": "pre_layrnorm",
}
TEXT_RULES = {
    **_TOWER,
    "transformer.word_embeddings": "embeddings.token_embedding",
    "transformer.final_layernorm": "final_layer_norm",
}


def clip_tower(settings: Mapping[str, Any], **options: Any) -> ViTModel:
    """Build a ViT that has a norm after its embeddings, and returns its hidden states."""
    fixed = {"task_head": "none", "patch_bias": False}
    tower = ViTModel(argparse.Namespace(**{**settings, **fixed}), **options)
    tower.add_mixin("embedding-norm", EmbeddingNormMixin(tower.config.hidden_size, tower.config.layernorm_epsilon))
    return tower


def _names(config: Any) -> NameMap:
    return NameMap(
        {
            **under("image_encoder.", "vision_model.", IMAGE_RULES),
            **under("text_encoder.", "text_model.", TEXT_RULES),
            **{name: name for name in ("visual_projection", "text_projection", "logit_scale")},
        },
        ignored=["vision_model.embeddings.position_ids", "text_model.embeddings.position_ids"],
    )


_FORMAT = HuggingFaceFormat(
    "clip",
    "CLIPModel",
    [
        *size_fields(12, 768, 12, 3072, "quick_gelu", hf_prefix="vision_config."),
        image_size_field("vision_config.image_size"),
        Field("patch_size", "vision_config.patch_size", 32),
        Field("in_channels", "vision_config.num_channels", 3),
        Field("layernorm_epsilon", "vision_config.layer_norm_eps", 1e-5),
        Field("attention_dropout", "vision_config.attention_dropout", 0.0),
        *size_fields(12, 512, 8, 2048, "quick_gelu", sat_prefix="text_", hf_prefix="text_config."),
        Field("text_vocab_size", "text_config.vocab_size", 49408),
        Field("text_max_sequence_length", "text_config.max_position_embeddings", 77),
        Field("text_layernorm_epsilon", "text_config.layer_norm_eps", 1e-5, explicit=True),
        Field("text_attention_dropout", "text_config.attention_dropout", 0.0, explicit=True),
        *token_fields(49406, 49407, 1, hf_prefix="text_config."),
        Field("projection_dim", "projection_dim", 512),
        Field("logit_scale_init_value", "logit_scale_init_value", 2.6592),
    ],
    _names,
    settings={"vocab_size": 1},
)


class CLIP(CompositeModel):
    """Scores how well images and texts match. Its two parts are `image_encoder` and `text_encoder`."""

    config: CLIPConfig
    config_class = CLIPConfig
    architecture_defaults: ClassVar[Mapping[str, Any]] = {"is_causal": False, "hidden_act": "quick_gelu"}
    hugging_face = _FORMAT
    parts: ClassVar[Mapping[str, str]] = {"image_encoder": "", "text_encoder": "text_"}

    def __init__(self, args: Any, params_dtype: torch.dtype = torch.float, **kwargs: Any) -> None:
        super().__init__(args, params_dtype, **kwargs)
        config = self.config
        self.image_encoder = clip_tower(vars(self.part_args("image_encoder")), **self.part_options)
        self.text_encoder = BaseModel(self.part_args("text_encoder", is_causal=True), **self.part_options)
        self.text_encoder.add_mixin("final", HiddenStatesMixin())
        weight = self.first_weight()
        self.visual_projection, self.text_projection = (
            new_linear(width, config.projection_dim, std=width**-0.5, bias=False).to(weight)
            for width in (config.hidden_size, config.text_hidden_size)
        )
        self.logit_scale = nn.Parameter(weight.new_full((), config.logit_scale_init_value))

    def encode_image(self, image: Tensor, **kw_args: Any) -> Tensor:
        """Return unit-length embeddings [batch, projection_dim] of images [batch, channels, height, width]."""
        return self._image(image, kw_args)[0]

    def encode_text(self, input_ids: Tensor, attention_mask: Tensor | None = None, **kw_args: Any) -> Tensor:
        """Return unit-length embeddings [batch, projection_dim] of texts, each taken at the text's end token."""
        return self._text(input_ids, attention_mask, kw_args)[0]

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, image: Any = None, attention_mask: Tensor | None = None, **kw_args: Any
    ) -> ModelOutput:
        """Return the logits [images, texts] as `out[0]`, and "image_embeds" and "text_embeds" in `out.heads`."""
        image = take_image(image, kw_args)
        images, image_heads = self._image(image, kw_args)
        texts, text_heads = self._text(input_ids, attention_mask, kw_args)
        logits = self.logit_scale.exp() * images @ texts.T
        return ModelOutput(
            [logits], self._joined_heads(image_heads, text_heads) | {"image_embeds": images, "text_embeds": texts}
        )

    def loss(self, input_ids: Tensor, image: Any = None, *, with_heads: bool = False, **kw_args: Any) -> Any:  # type: ignore[override]
        """Return the contrastive loss, averaged over image-to-text and text-to-image. Text i belongs to image i."""
        image = take_image(image, kw_args)
        if len(input_ids) != len(image):
            raise InputError(f"The loss takes pairs, but got {len(input_ids)} texts and {len(image)} images.")
        output = self(input_ids, image, **kw_args)
        logits, pairs = at_least_fp32(output[0]), torch.arange(len(image), device=output[0].device)
        contrastive = (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2
        loss = self.with_loss_terms(contrastive, output.heads)
        return (loss, output.heads) if with_heads else loss

    def _image(self, image: Tensor, kw_args: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        output = self.image_encoder(image=image, **kw_args)
        return F.normalize(apply_in_own_type(self.visual_projection, output[0][:, 0]), dim=-1), output.heads

    def _text(self, input_ids: Tensor, mask: Tensor | None, kw_args: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        input_ids, mask = self.on_device(input_ids, mask)
        output, end = self.text_encoder(input_ids, None, mask, **kw_args), self.config.eos_token_id
        ids = input_ids
        if mask is not None and mask.shape == input_ids.shape:
            ids = ids.masked_fill(mask == 0, -1)
        if end not in (_HIGHEST_ID, None):
            ids = torch.isin(ids, ids.new_tensor(end)).int()
            if not torch.compiler.is_compiling() and not bool(ids.any(-1).all()):
                raise InputError(f"A text lacks the end token {end}, at which CLIP reads it. Use model.tokenizer.")
        states = output[0][torch.arange(len(ids), device=ids.device), ids.argmax(-1)]
        return F.normalize(apply_in_own_type(self.text_projection, states), dim=-1), output.heads
