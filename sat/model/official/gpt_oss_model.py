"""gpt-oss: attention with sinks, a window in every other layer, and biased experts with a clamped SwiGLU."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from sat.checkpoint import Derived, Field, NameMap, Options
from sat.config import setting
from sat.model.layer_spec import LayerSpec
from sat.model.official.blocks import AttentionSinkMixin, RouterMixin
from sat.model.official.blocks.experts_family import ExpertsConfig, balancing_fields, experts_names, experts_spec
from sat.model.official.blocks.hf_fields import (
    key_heads_field,
    rotary_fields,
    size_fields,
    token_fields,
    window_fields,
)
from sat.model.official.llama_model import HF_LAYER, LLaMALikeConfig, LLaMAModel, llama_format, llama_names
from sat.ops.experts import clamped_swiglu

__all__ = ["GptOssConfig", "GptOssModel"]

_ATTENTION, _EXPERTS = ("query_key_value", "dense"), ("dense_h_to_4h", "dense_h_to_4h_gate", "dense_4h_to_h")
#: The rotary scaling that transformers assumes where a file has none.
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_ROTARY = rotary_fields(150000.0)


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(ExpertsConfig, LLaMALikeConfig):
    """gpt-oss's settings. Every linear layer but the head has a bias, and `hidden_act` has no effect."""

    biased_layers: tuple[str, ...] | None = setting(_ATTENTION + _EXPERTS, "the layers with a bias", flag=False)
    swiglu_alpha: float = setting(1.702, "multiplies the gate inside its sigmoid")
    swiglu_limit: float = setting(7.0, "caps the gate, and the size of what it multiplies", low=0)


def _read_rotary(options: Options) -> dict[str, Any]:
    settings = _ROTARY.read(options)
    if not (options.get("rope_scaling") or options.get("rope_parameters")):
        settings["rotary_scaling"] = dict(_YARN)
    return settings


def _write_rotary(config: GptOssConfig) -> dict[str, Any]:
    """Write the rotary options. No scaling has to be spelt out, or it would be read as YaRN."""
    options = _ROTARY.write(config)
    return options | {"rope_scaling": options["rope_scaling"] or {"rope_type": "default"}}


def _names(config: GptOssConfig) -> NameMap:
    names = llama_names(config, {"mixins.sinks.sinks.{i}": HF_LAYER + "self_attn.sinks"})
    return experts_names(names, config, router="router", apart=False, transposed=True, interleaved=True)


class GptOssModel(LLaMAModel):
    """OpenAI's gpt-oss language models. The sinks are in the mixin "sinks", and the routers in "router"."""

    config: GptOssConfig
    config_class = GptOssConfig
    architecture_defaults: ClassVar[Mapping[str, Any]] = {
        **LLaMAModel.architecture_defaults,
        "layernorm_type": "fp32_rms",
    }
    hugging_face = llama_format(
        "gpt_oss",
        "GptOssForCausalLM",
        [
            *size_fields(36, 2880, 64, 2880, "silu"),
            Field("vocab_size", "vocab_size", 201088),
            Field("max_sequence_length", "max_position_embeddings", 131072),
            Field("hidden_size_per_attention_head", "head_dim", 64, explicit=True),
            Field("layernorm_epsilon", "rms_norm_eps", 1e-5),
            key_heads_field(8),
            Derived(_read_rotary, _write_rotary, _ROTARY.renames),
            window_fields(128, 36, lambda options, layer: layer % 2 == 0),
            Derived(
                lambda options: {
                    "biased_layers": _ATTENTION + _EXPERTS if options.get("attention_bias", True) else _EXPERTS
                },
                lambda config: {"attention_bias": config.has_bias("dense")},
            ),
            Field("num_experts", "num_local_experts", 128, alias="num_experts"),
            Field("num_experts_per_token", "num_experts_per_tok", 4),
            Field("swiglu_alpha", "swiglu_alpha", 1.702),
            Field("swiglu_limit", "swiglu_limit", 7.0),
            *balancing_fields(),
            *token_fields(None, None),
        ],
        names=_names,
    )

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        config: Any = spec.config
        return experts_spec(spec, partial(clamped_swiglu, alpha=config.swiglu_alpha, limit=config.swiglu_limit))

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        self.add_mixin("sinks", AttentionSinkMixin(config.num_layers, config.num_attention_heads))
        self.add_mixin("router", RouterMixin.for_model(config, bias=True))
