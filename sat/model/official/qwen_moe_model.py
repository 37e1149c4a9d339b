"""Qwen3-MoE: Qwen3 with many small experts in place of the MLP, in all layers or in some."""

from dataclasses import dataclass
from typing import Any

from sat.checkpoint import Derived, Field, NameMap, Options
from sat.model.layer_spec import LayerSpec
from sat.model.official.blocks import QKNormMixin, RouterMixin
from sat.model.official.blocks.experts_family import ExpertsConfig, experts_fields, experts_names, experts_spec
from sat.model.official.blocks.hf_fields import bias_fields, key_heads_field, rotary_fields, size_fields, token_fields
from sat.model.official.llama_model import HF_LAYER, LLaMALikeConfig, LLaMAModel, llama_format, llama_names

__all__ = ["Qwen3MoEConfig", "Qwen3MoEModel"]


@dataclass(frozen=True, kw_only=True)
class Qwen3MoEConfig(ExpertsConfig, LLaMALikeConfig):
    """Qwen3-MoE's settings. The QK norm must run before the rotation, so rotary positions are always a mixin."""

    def __post_init__(self) -> None:
        self.force_fields(is_rotary_emb=False)
        super().__post_init__()


def _read_window(options: Options) -> dict[str, Any]:
    """Read the window, which all layers have or none. The files' `max_window_layers` has no effect in this family."""
    window = options.get("sliding_window", 4096)
    return {"sliding_window": window if options.get("use_sliding_window") else None}


def _write_window(config: Qwen3MoEConfig) -> dict[str, Any]:
    return {"use_sliding_window": config.sliding_window is not None, "sliding_window": config.sliding_window}


def _names(config: Qwen3MoEConfig) -> NameMap:
    norms = {
        "mixins.qk-norm.query.{i}": HF_LAYER + "self_attn.q_norm",
        "mixins.qk-norm.key.{i}": HF_LAYER + "self_attn.k_norm",
    }
    return experts_names(llama_names(config, norms), config)


class Qwen3MoEModel(LLaMAModel):
    """The Qwen3 language models with experts, such as Qwen3-30B-A3B. The routers are in the mixin "router"."""

    config: Qwen3MoEConfig
    config_class = Qwen3MoEConfig
    hugging_face = llama_format(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        [
            *size_fields(24, 2048, 32, 6144, "silu"),
            Field("vocab_size", "vocab_size", 151936),
            Field("max_sequence_length", "max_position_embeddings", 32768),
            key_heads_field(4),
            rotary_fields(10000.0),
            bias_fields(attention_bias=("query_key_value", "dense")),
            Derived(_read_window, _write_window),
            *experts_fields(experts=128, per_token=8, width=768, normalize=False, layers=24),
            *token_fields(None, None),
        ],
        settings={"is_rotary_emb": False},
        names=_names,
    )

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        return experts_spec(spec)

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        self.add_mixin("qk-norm", QKNormMixin(config.num_layers, config.head_size, config.layernorm_epsilon))
        self.add_mixin("router", RouterMixin.for_model(config))
