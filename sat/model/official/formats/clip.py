"""The Hugging Face format of CLIP."""

from typing import Any

from sat.checkpoint import Concat, Field, HuggingFaceFormat, NameMap, Rows, under
from sat.model.official.family import LAYER, WORDS, size_fields, token_fields
from sat.model.official.formats.vit import image_size_field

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


def _names(config: Any) -> NameMap:
    image = {
        WORDS: Rows("embeddings.class_embedding", dims=1),
        "mixins.patch_embedding.proj": "embeddings.patch_embedding",
        "mixins.embedding-norm.layernorm": "pre_layrnorm",
        "transformer.final_layernorm": "post_layernorm",
    }
    text = {
        "transformer.word_embeddings": "embeddings.token_embedding",
        "transformer.final_layernorm": "final_layer_norm",
    }
    return NameMap(
        {
            **under("image_encoder.", "vision_model.", {**_TOWER, **image}),
            **under("text_encoder.", "text_model.", {**_TOWER, **text}),
            **{name: name for name in ("visual_projection", "text_projection", "logit_scale")},
        },
        ignored=["vision_model.embeddings.position_ids", "text_model.embeddings.position_ids"],
    )


CLIP_FORMAT = HuggingFaceFormat(
    "clip",
    "CLIPModel",
    [
        *size_fields(12, 768, 12, 3072, "quick_gelu", theirs="vision_config."),
        image_size_field("vision_config.image_size"),
        Field("patch_size", "vision_config.patch_size", 32),
        Field("in_channels", "vision_config.num_channels", 3),
        Field("layernorm_epsilon", "vision_config.layer_norm_eps", 1e-5),
        Field("attention_dropout", "vision_config.attention_dropout", 0.0),
        *size_fields(12, 512, 8, 2048, "quick_gelu", ours="text_", theirs="text_config."),
        Field("text_vocab_size", "text_config.vocab_size", 49408),
        Field("text_max_sequence_length", "text_config.max_position_embeddings", 77),
        Field("text_layernorm_epsilon", "text_config.layer_norm_eps", 1e-5, explicit=True),
        Field("text_attention_dropout", "text_config.attention_dropout", 0.0, explicit=True),
        *(Field(own.ours, "text_config." + own.theirs, own.default) for own in token_fields(49406, 49407, 1)),
        Field("projection_dim", "projection_dim", 512),
        Field("logit_scale_init_value", "logit_scale_init_value", 2.6592),
    ],
    _names,
    settings={"vocab_size": 1},
)
