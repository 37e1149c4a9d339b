"""Qwen2 and Qwen3. Qwen2 is LLaMA with a bias on Q, K and V. Qwen3 drops the bias, and adds a QK norm."""

from dataclasses import dataclass
from typing import Any

from sat.checkpoint import Derived, Field, NameMap, Options, under
from sat.config import setting
from sat.model.official.blocks import QKNormMixin
from sat.model.official.blocks.hf_fields import (
    FULL,
    SLIDING,
    bias_fields,
    key_heads_field,
    read_layer_types,
    rotary_fields,
    token_fields,
)
from sat.model.official.llama_model import HF_LAYER, LLaMALikeConfig, LLaMAModel, llama_format, llama_names

__all__ = ["Qwen2Config", "Qwen2Model", "Qwen3Config", "Qwen3Model"]


@dataclass(frozen=True, kw_only=True)
class Qwen2Config(LLaMALikeConfig):
    """Qwen2's settings: LLaMA's, with a bias on Q, K and V by default."""

    use_qkv_bias: bool = setting(True, "a bias on Q, K and V", flag=False)


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(LLaMALikeConfig):
    """Qwen3's settings. The QK norm must run before the rotation, so rotary positions are always a mixin."""

    def __post_init__(self) -> None:
        self.force_fields(is_rotary_emb=False)
        super().__post_init__()


def _read_window(options: Options) -> dict[str, Any]:
    """Read which layers have the window: from `layer_types`, or else all from `max_window_layers` on."""
    window, first = options.get("sliding_window", 4096), options.get("max_window_layers", 28)
    kinds = read_layer_types(options, 32, lambda layer: SLIDING if layer >= first else FULL)
    if not options.get("use_sliding_window"):
        return {}
    return {"sliding_window": window, "sliding_layers": [i for i, kind in enumerate(kinds) if kind == SLIDING]}


def _write_window(config: LLaMALikeConfig) -> dict[str, Any]:
    return {
        "use_sliding_window": any(config.windowed),
        "sliding_window": config.sliding_window,
        "max_window_layers": config.windowed.index(True) if any(config.windowed) else config.num_layers,
        "layer_types": [SLIDING if windowed else FULL for windowed in config.windowed],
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
    """The Qwen2 and Qwen2.5 language models."""

    config_class = Qwen2Config
    hugging_face = llama_format("qwen2", "Qwen2ForCausalLM", _FIELDS, settings={"use_qkv_bias": True})


def _qwen3_names(config: Qwen3Config) -> NameMap:
    norms = {"mixins.qk-norm.query.{i}": "self_attn.q_norm", "mixins.qk-norm.key.{i}": "self_attn.k_norm"}
    return llama_names(config, under("", HF_LAYER, norms))


class Qwen3Model(LLaMAModel):
    """The dense Qwen3 language model. The norms of its queries and keys are in the mixin "qk-norm"."""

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
