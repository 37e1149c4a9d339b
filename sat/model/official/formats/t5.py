"""The Hugging Face format of T5."""

from typing import Any

from sat.checkpoint import ACTIVATION_NAMES, Concat, Derived, Field, HuggingFaceFormat, NameMap, Options, under
from sat.checkpoint.hf_names import Rules
from sat.model.official.family import LAYER, WORDS, token_fields

_BLOCK = "block.{i}.layer."
_CROSS = {
    "post_cross_attention_layernorm": "layer_norm",
    "cross_attention.query": "EncDecAttention.q",
    "cross_attention.key_value": Concat("EncDecAttention.k", "EncDecAttention.v"),
    "cross_attention.dense": "EncDecAttention.o",
}


def _side(config: Any, mlp: str) -> Rules:
    """`mlp` is the MLP's place in their block."""
    attention = {
        "input_layernorm": "layer_norm",
        "attention.query_key_value": Concat(*(f"SelfAttention.{letter}" for letter in "qkv")),
        "attention.dense": "SelfAttention.o",
    }
    inputs = {LAYER + "mlp.dense_h_to_4h": "wi"}
    if config.is_gated_mlp:
        inputs = {LAYER + "mlp.dense_h_to_4h_gate": "wi_0", LAYER + "mlp.dense_h_to_4h": "wi_1"}
    elif config.gated_gelu_mlp:
        inputs = {LAYER + "mlp.dense_h_to_4h": "wi_0", "mixins.gated-mlp.gated_h_to_4h_list.{i}": "wi_1"}
    return {
        "mixins.t5-attention.relative_attention_bias": "block.0.layer.0.SelfAttention.relative_attention_bias",
        **under(LAYER, _BLOCK + "0.", attention),
        LAYER + "post_attention_layernorm": f"{_BLOCK}{mlp}.layer_norm",
        **under("", f"{_BLOCK}{mlp}.DenseReluDense.", {**inputs, LAYER + "mlp.dense_4h_to_h": "wo"}),
        "transformer.final_layernorm": "final_layer_norm",
    }


def _names(config: Any) -> NameMap:
    copies = ["encoder.embed_tokens", "decoder.embed_tokens", *["lm_head"] * (not config.no_share_embeddings)]
    return NameMap(
        {
            "encoder.transformer.word_embeddings": "shared",
            **under("encoder.", "encoder.", _side(config, "1")),
            **under("decoder.", "decoder.", {**_side(config, "2"), **under(LAYER, _BLOCK + "1.", _CROSS)}),
            "decoder.mixins.t5-final.lm_head"
            if config.no_share_embeddings
            else "decoder.transformer.lm_head": "lm_head",
        },
        # The first T5 files hold a table for cross attention that was never used.
        ignored=["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias"],
        copies={f"{name}.weight": "shared.weight" for name in copies},
        ties=dict.fromkeys(["decoder." + WORDS, "decoder.transformer.lm_head.weight"], "encoder." + WORDS),
    )


def _read_mlp(options: Options) -> dict[str, Any]:
    kind = options.get("feed_forward_proj", "relu")
    activation = options.get("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    if activation not in ACTIVATION_NAMES:
        options.refuse("dense_act_fn" if options.get("dense_act_fn") else "feed_forward_proj")
    is_gated = options.get("is_gated_act", kind.startswith("gated-"))
    return {"hidden_act": ACTIVATION_NAMES.get(activation), "is_gated_mlp": is_gated}


def _write_mlp(config: Any) -> dict[str, Any]:
    is_gated, activation = config.is_gated_mlp or config.gated_gelu_mlp, config.hidden_act
    name = next((theirs for theirs, ours in ACTIVATION_NAMES.items() if ours == activation), "relu")
    kind = "gated-gelu" if is_gated and name == "gelu_new" else "gated-" * is_gated + name
    return {"feed_forward_proj": kind, "dense_act_fn": name, "is_gated_act": is_gated}


def _read_head(options: Options) -> dict[str, Any]:
    """transformers 5 calls every T5 tied, and lets the tensors and `scale_decoder_outputs` tell."""
    tied, scales = options.get("tie_word_embeddings", True), options.get("scale_decoder_outputs")
    has_head = not tied if scales is None else options.stores("lm_head.weight", not (tied and scales))
    return {"no_share_embeddings": has_head, "scale_decoder_outputs": tied if scales is None else scales}


def _write_head(config: Any) -> dict[str, Any]:
    return {"tie_word_embeddings": not config.no_share_embeddings, "scale_decoder_outputs": config.scales_output}


T5_FORMAT = HuggingFaceFormat(
    "t5",
    "T5ForConditionalGeneration",
    [
        Field("num_layers", "num_layers", 6, alias="num_hidden_layers"),
        Field("dec_num_layers", "num_decoder_layers", explicit=True),
        Field("hidden_size", "d_model", 512, alias="hidden_size"),
        Field("num_attention_heads", "num_heads", 8, alias="num_attention_heads"),
        Field("hidden_size_per_attention_head", "d_kv", 64, alias="head_dim", explicit=True),
        Field("inner_hidden_size", "d_ff", 2048, explicit=True),
        Field("vocab_size", "vocab_size", 32128),
        Field("relative_attention_num_buckets", "relative_attention_num_buckets", 32),
        Field("relative_attention_max_distance", "relative_attention_max_distance", 128),
        Field("layernorm_epsilon", "layer_norm_epsilon", 1e-6),
        *(Field(f"{place}_dropout", "dropout_rate", 0.1) for place in ("attention", "activation", "hidden")),
        Field("decoder_start_token_id", "decoder_start_token_id", 0),
        *token_fields(None, 1, 0),
        Derived(_read_mlp, _write_mlp, {"feed_forward_proj": "hidden_act"}),
        Derived(_read_head, _write_head),
    ],
    _names,
    fixed={"is_encoder_decoder": True},
    settings={"max_sequence_length": 0},
    free=["max_sequence_length", "dec_max_sequence_length", "gated_gelu_mlp"],
)
