"""GPT-NeoX and Pythia: a decoder whose attention and MLP run side by side, with rotary positions on part of a head."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from sat.checkpoint import ByHead, Derived, Field, HuggingFaceFormat, NameMap, Options, under
from sat.config import LayerOrder, setting
from sat.model.official.blocks import RotaryMixin
from sat.model.official.blocks.family import FamilyModel, TiedConfig
from sat.model.official.blocks.hf_fields import (
    LAYER,
    implied_frequencies,
    lm_ties,
    rotary_fields,
    size_fields,
    token_fields,
)

__all__ = ["GPTNeoXConfig", "GPTNeoXModel"]

_HF_LAYER = "gpt_neox.layers.{i}."


@dataclass(frozen=True, kw_only=True)
class GPTNeoXConfig(TiedConfig):
    """GPT-NeoX's settings. Unless `rotary_dim` says otherwise, a quarter of each head is rotated."""

    layernorm_order: LayerOrder = setting("parallel", "where the norms are in a layer")
    is_rotary_emb: bool = setting(True, "keep the rotary frequencies in the transformer, not in a mixin")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_rotary()

    @property
    def rotary_size(self) -> int:
        return self.rotary_dim or self.head_size // 4


def _names(config: GPTNeoXConfig) -> NameMap:
    layer = {
        "input_layernorm": "input_layernorm",
        "attention.query_key_value": ByHead("attention.query_key_value", heads=config.num_attention_heads),
        "attention.dense": "attention.dense",
        "post_attention_layernorm": "post_attention_layernorm",
        "mlp.dense_h_to_4h": "mlp.dense_h_to_4h",
        "mlp.dense_4h_to_h": "mlp.dense_4h_to_h",
    }
    return NameMap(
        {
            "transformer.word_embeddings": "gpt_neox.embed_in",
            **under(LAYER, _HF_LAYER, layer),
            "transformer.final_layernorm": "gpt_neox.final_layer_norm",
            "mixins.lm.lm_head": "embed_out",
        },
        prefix="gpt_neox.",
        ignored=[_HF_LAYER + "attention." + name for name in ("bias", "masked_bias", "rotary_emb.inv_freq")],
        live={"embed_out": "lm_head"},
        ties=lm_ties(config),
        implied=implied_frequencies(config),
    )


def _read_layout(options: Options) -> dict[str, Any]:
    """Read the order of a layer's branches, and which of them have biases. The MLP always has."""
    options.get("is_decoder")  # some files set it, and the model is causal either way
    return {
        "layernorm_order": "parallel" if options.get("use_parallel_residual", True) else "pre",
        "biased_layers": None if options.get("attention_bias", True) else ["dense_h_to_4h", "dense_4h_to_h"],
    }


def _write_layout(config: GPTNeoXConfig) -> dict[str, Any]:
    return {"use_parallel_residual": config.layernorm_order == "parallel", "attention_bias": config.has_bias("dense")}


class GPTNeoXModel(FamilyModel):
    """The GPT-NeoX language model, which is also that of the Pythia suite."""

    config: GPTNeoXConfig
    config_class = GPTNeoXConfig
    architecture_defaults: ClassVar[Mapping[str, Any]] = {
        "is_causal": True,
        "hidden_act": "gelu",
        "use_position_table": False,
    }
    hugging_face = HuggingFaceFormat(
        model_type="gpt_neox",
        architecture="GPTNeoXForCausalLM",
        fields=[
            *size_fields(44, 6144, 64, 24576, "gelu"),
            Field("vocab_size", "vocab_size", 50432),
            Field("max_sequence_length", "max_position_embeddings", 2048),
            Field("layernorm_epsilon", "layer_norm_eps", 1e-5),
            Field("hidden_dropout", "hidden_dropout", 0.0),
            Field("attention_dropout", "attention_dropout", 0.0),
            Field("init_method_std", "initializer_range", 0.02),
            Field("tie_word_embeddings", "tie_word_embeddings", False),
            Derived(_read_layout, _write_layout, {"use_parallel_residual": "layernorm_order"}),
            rotary_fields(10000.0, 0.25, head_size=None, base_key="rotary_emb_base", share_key="rotary_pct"),
            *token_fields(0, 2),
        ],
        free=["is_rotary_emb"],
        names=_names,
    )

    def _add_mixins(self, config: GPTNeoXConfig) -> None:
        if not config.is_rotary_emb:
            self.add_mixin("rotary", RotaryMixin(config))
        self._add_lm_head("lm")
