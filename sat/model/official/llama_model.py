"""LLaMA 1 to 3: a decoder with RMS norms, rotary positions and a gated MLP.

Most later decoders are variations of it. They subclass `LLaMAModel` and `LLaMALikeConfig`, and describe their Hugging
Face files with `llama_format` and `llama_names`. `mistral_model.py` is the shortest example.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from sat.checkpoint import Concat, Derived, Field, HuggingFaceFormat, NameMap, under
from sat.checkpoint.hf_names import Rules
from sat.config import setting
from sat.errors import ConfigError
from sat.model.official.blocks import RotaryMixin
from sat.model.official.blocks.family import FamilyModel, WindowConfig
from sat.model.official.blocks.hf_fields import (
    LAYER,
    bias_fields,
    implied_frequencies,
    key_heads_field,
    lm_ties,
    rotary_fields,
    size_fields,
    token_fields,
)
from sat.model.official.blocks.mlp import OuterGateMixin

__all__ = ["LLaMAConfig", "LLaMAModel"]

#: The Hugging Face prefix of the names within layer i.
HF_LAYER = "model.layers.{i}."
#: The linear layers to which the options `attention_bias` and `mlp_bias` apply.
ATTENTION_LAYERS = ("query_key_value", "dense")
MLP_LAYERS = ("dense_h_to_4h", "dense_h_to_4h_gate", "dense_4h_to_h")


@dataclass(frozen=True, kw_only=True)
class LLaMAConfig(WindowConfig):
    """LLaMA's settings, with SwissArmyTransformer's defaults.

    The model always has rotary positions and a gated MLP. Here `is_rotary_emb` and `is_gated_mlp` only choose where
    their weights are stored: in the transformer if set, and otherwise in mixins. SwissArmyTransformer has checkpoints
    of both kinds.
    """

    bos_token_id: int | None = setting(0, "first token of a text")
    eos_token_id: int | tuple[int, ...] | None = setting(1, "tokens that end generation")
    pad_token_id: int | None = setting(-1, "token that fills finished rows")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_rotary()
        if self.num_experts > 1 and not self.is_gated_mlp:
            raise ConfigError("Experts need is_gated_mlp=True, so that each has a gate of its own.")


@dataclass(frozen=True, kw_only=True)
class LLaMALikeConfig(LLaMAConfig):
    """The settings of families derived from LLaMA: no biases, and all weights in the transformer, by default."""

    is_rotary_emb: bool = setting(True, "keep the rotary frequencies in the transformer")
    is_gated_mlp: bool = setting(True, "keep the gates in the layers")
    use_bias: bool = setting(False, "biases on linear layers", flag=False)
    bos_token_id: int | None = setting(None, "first token of a text")
    eos_token_id: int | tuple[int, ...] | None = setting(None, "tokens that end generation")
    pad_token_id: int | None = setting(None, "token that fills finished rows")


def llama_names(config: LLaMAConfig, overrides: Rules | None = None) -> NameMap:
    """Return the map between sat's tensor names and those of a Hugging Face LLaMA. Rules in `overrides` come first."""
    heads = (config.num_attention_heads, config.key_heads, config.key_heads)
    layer = {
        "input_layernorm": "input_layernorm",
        "attention.query_key_value": Concat("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", ratios=heads),
        "attention.dense": "self_attn.o_proj",
        "post_attention_layernorm": "post_attention_layernorm",
        "mlp.dense_h_to_4h": "mlp.up_proj",
        "mlp.dense_4h_to_h": "mlp.down_proj",
    }
    defaults = {
        gate_name(config): HF_LAYER + "mlp.gate_proj",
        "transformer.word_embeddings": "model.embed_tokens",
        **under(LAYER, HF_LAYER, layer),
        "transformer.final_layernorm": "model.norm",
        "mixins.lm.lm_head": "lm_head",
    }
    rules = dict(overrides or {})
    for name, rule in defaults.items():
        rules.setdefault(name, rule)
    return NameMap(
        rules,
        prefix="model.",
        ignored=[HF_LAYER + "self_attn.rotary_emb.inv_freq"],
        ties=lm_ties(config),
        implied=implied_frequencies(config),
    )


def gate_name(config: LLaMAConfig) -> str:
    """Return sat's name for the gate projection of layer i, which is in the layer or in the mixin "mlp"."""
    return LAYER + "mlp.dense_h_to_4h_gate" if config.is_gated_mlp else "mixins.mlp.gate_proj.{i}"


def llama_format(
    model_type: str,
    architecture: str,
    fields: list[Field | Derived],
    *,
    names: Callable[[Any], NameMap] = llama_names,
    settings: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> HuggingFaceFormat:
    """Return the Hugging Face format of a family that is built like LLaMA.

    `fields` add to LLaMA's, and override those for the same setting. They should include `key_heads_field` and
    `rotary_fields`. The other arguments are those of `HuggingFaceFormat`.
    """
    shared: list[Field | Derived] = [
        *size_fields(32, 4096, 32, 11008, "silu"),
        Field("vocab_size", "vocab_size", 32000),
        Field("max_sequence_length", "max_position_embeddings", 2048),
        Field("hidden_size_per_attention_head", "head_dim", explicit=True),
        Field("layernorm_epsilon", "rms_norm_eps", 1e-6),
        Field("attention_dropout", "attention_dropout", 0.0),
        Field("init_method_std", "initializer_range", 0.02),
        Field("tie_word_embeddings", "tie_word_embeddings", False),
        *token_fields(1, 2),
    ]
    return HuggingFaceFormat(
        model_type,
        architecture,
        [*shared, *fields],
        names,
        fixed=fixed or {},
        settings={"is_rotary_emb": True, "is_gated_mlp": True, "use_bias": False, **(settings or {})},
        free=("is_rotary_emb", "is_gated_mlp"),
    )


class LLaMAModel(FamilyModel):
    """The LLaMA language model, versions 1 to 3, and the base class of the families that are built like it."""

    config: LLaMAConfig
    config_class = LLaMAConfig
    architecture_defaults: ClassVar[Mapping[str, Any]] = {
        "is_causal": True,
        "hidden_act": "silu",
        "layernorm_type": "rms",
        "use_position_table": False,
    }
    hugging_face = llama_format(
        "llama",
        "LlamaForCausalLM",
        [
            key_heads_field(None),
            rotary_fields(10000.0),
            bias_fields(attention_bias=ATTENTION_LAYERS, mlp_bias=MLP_LAYERS),
        ],
    )

    def _add_mixins(self, config: Any) -> None:
        if not config.is_rotary_emb:
            self.add_mixin("rotary", self._rotary_mixin(config))
        if not config.is_gated_mlp:
            self.add_mixin("mlp", OuterGateMixin(config, "gate_proj", activated=True))
        self._add_window()
        self._add_lm_head("lm")

    def _rotary_mixin(self, config: Any) -> RotaryMixin:
        return RotaryMixin(config)
