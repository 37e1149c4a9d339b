"""The Hugging Face format of ViT, which DeiT and MAE share."""

from typing import Any

from sat.checkpoint import Concat, Derived, Field, HuggingFaceFormat, NameMap, Options, Rows, under
from sat.checkpoint.hf_names import Rules
from sat.model.official.family import LAYER, WORDS, size_fields
from sat.model.official.task_model import head_fields

VIT_LAYER = {
    "input_layernorm": "layernorm_before",
    "attention.query_key_value": Concat(*(f"attention.attention.{name}" for name in ("query", "key", "value"))),
    "attention.dense": "attention.output.dense",
    "post_attention_layernorm": "layernorm_after",
    "mlp.dense_h_to_4h": "intermediate.dense",
    "mlp.dense_4h_to_h": "output.dense",
}
#: transformers 5 renames these as it loads a file.
LIVE_NAMES = {
    "encoder.layer": "layers",
    **{f"attention.attention.{name}": f"attention.{name[0]}_proj" for name in ("query", "key", "value")},
    "attention.output.dense": "attention.o_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


def backbone_rules(*tokens: str) -> Rules:
    return {
        WORDS: Rows(*(f"embeddings.{token}" for token in tokens)),
        "transformer.position_embeddings.weight": Rows("embeddings.position_embeddings"),
        "mixins.patch_embedding.proj": "embeddings.patch_embeddings.projection",
        **under(LAYER, "encoder.layer.{i}.", VIT_LAYER),
        "transformer.final_layernorm": "layernorm",
    }


def image_size_field(key: str = "image_size") -> Derived:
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
