"""Qwen2 is LLaMA with a bias on Q, K and V. Qwen3 drops the bias, and normalises each head of Q and K."""

from dataclasses import dataclass
from typing import Any

from sat.checkpoint import Derived, Field, NameMap, Options
from sat.config import setting
from sat.model.official.blocks import QKNormMixin
from sat.model.official.family import token_fields
from sat.model.official.formats.rotary import rotary_fields
from sat.model.official.llama_model import (
    THEIR_LAYER,
    LLaMALikeConfig,
    LLaMAModel,
    bias_fields,
    key_heads_field,
    llama_format,
    llama_names,
)

__all__ = ["Qwen2Config", "Qwen2Model", "Qwen3Config", "Qwen3Model"]

_KINDS = ("full_attention", "sliding_attention")


@dataclass(frozen=True, kw_only=True)
class Qwen2Config(LLaMALikeConfig):
    use_qkv_bias: bool = setting(True, "a bias on Q, K and V", flag=False)


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(LLaMALikeConfig):
    def __post_init__(self) -> None:
        self.force_fields(is_rotary_emb=False)  # the norm must come before the rotation, so that is a mixin too
        super().__post_init__()


def _read_window(options: Options) -> dict[str, Any]:
    window, kinds = options.get("sliding_window", 4096), options.get("layer_types")
    first, layers = options.get("max_window_layers", 28), options.get("num_hidden_layers", 32)
    if kinds and (len(kinds) != layers or not set(kinds) <= set(_KINDS)):
        options.refuse("layer_types")
    if not options.get("use_sliding_window"):
        return {}
    chosen = [i for i, kind in enumerate(kinds) if kind == _KINDS[1]] if kinds else range(first, min(layers, 1 << 16))
    return {"sliding_window": window, "sliding_layers": list(chosen)}


def _write_window(config: LLaMALikeConfig) -> dict[str, Any]:
    return {
        "use_sliding_window": any(config.windowed),
        "sliding_window": config.sliding_window,
        "max_window_layers": [*config.windowed, True].index(True),
        "layer_types": [_KINDS[windowed] for windowed in config.windowed],
    }


_FIELDS: list[Field | Derived] = [
    Field("vocab_size", "vocab_size", 151936),
    Field("inner_hidden_size", "intermediate_size", 22016, explicit=True),
    Field("max_sequence_length", "max_position_embeddings", 32768),
    key_heads_field(32),
    rotary_fields(10000.0),
    Derived(_read_window, _write_window),
    *token_fields(None, None),
]


class Qwen2Model(LLaMAModel):
    config_class = Qwen2Config
    hugging_face = llama_format("qwen2", "Qwen2ForCausalLM", _FIELDS, settings={"use_qkv_bias": True})


def _qwen3_names(config: Qwen3Config) -> NameMap:
    norms = {"mixins.qk-norm.query.{i}": "self_attn.q_norm", "mixins.qk-norm.key.{i}": "self_attn.k_norm"}
    return llama_names(config, {ours: THEIR_LAYER + theirs for ours, theirs in norms.items()})


class Qwen3Model(LLaMAModel):
    config_class = Qwen3Config
    hugging_face = llama_format(
        "qwen3",
        "Qwen3ForCausalLM",
        [
            *_FIELDS,
            Field("hidden_size_per_attention_head", "head_dim", 128, explicit=True),
            bias_fields(attention_bias=("query_key_value", "dense")),
        ],
        settings={"is_rotary_emb": False},
        names=_qwen3_names,
    )

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        self.add_mixin("qk-norm", QKNormMixin(config.num_layers, config.head_size, config.layernorm_epsilon))
