"""DeepSeek-V3 and R1: latent attention, and after a few dense layers, many small experts under a sigmoid router."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sat.checkpoint import Derived, Field, NameMap, Options, prediction_layers, under
from sat.config import setting
from sat.errors import ConfigError
from sat.model.layer_spec import LayerSpec
from sat.model.official.blocks import LatentAttention, SigmoidRouterMixin
from sat.model.official.blocks.experts_family import (
    SigmoidExpertsConfig,
    experts_names,
    experts_spec,
    sigmoid_experts_fields,
)
from sat.model.official.blocks.hf_fields import LAYER, bias_fields, rotary_fields, size_fields, token_fields
from sat.model.official.llama_model import HF_LAYER, LLaMALikeConfig, LLaMAModel, llama_format, llama_names

__all__ = ["DeepseekV3Config", "DeepseekV3Model"]

_ROTARY = rotary_fields(10000.0)


@dataclass(frozen=True, kw_only=True)
class DeepseekV3Config(SigmoidExpertsConfig, LLaMALikeConfig):
    """DeepSeek-V3's settings. The head size is that of the queries and keys, whose last `rotary_dim` are rotated."""

    latent_rank: int = setting(512, "size of the latent that keys and values are made from", low=1)
    query_rank: int | None = setting(None, "size of the queries' bottleneck (default: none)", low=1)
    value_head_size: int | None = setting(None, "head size of the values (default: head size - rotary_dim)", low=1)
    rotary_interleaved: bool = setting(True, "rotate adjacent pairs, not the two halves", flag=False)
    yarn_score_weight: float = setting(0.0, "how much YaRN's factor sharpens the scores (mscale_all_dim)", low=0)

    def __post_init__(self) -> None:
        self.force_fields(is_rotary_emb=True)
        super().__post_init__()
        if self.key_heads != self.num_attention_heads:
            raise ConfigError("Latent attention makes a key and a value for each head. Leave num_multi_query_heads 0.")

    @property
    def rotary_size(self) -> int:
        """The size of a head's rotary part: by default a third of it, as in the published models."""
        return self.rotary_dim or max(2, self.head_size // 6 * 2)

    @property
    def has_yarn(self) -> bool:
        return (self.rotary_scaling or {}).get("rope_type") == "yarn"

    @property
    def attention_scale(self) -> float:
        """The factor on the attention scores. YaRN's correction applies to whole heads, not only their rotary part."""
        factor = self.rotary_scaling["factor"] if self.rotary_scaling and self.has_yarn else 1
        return (1 + 0.1 * self.yarn_score_weight * math.log(max(1, factor))) ** 2 / math.sqrt(self.head_size)

    def spelt_out(self) -> dict[str, Any]:
        return super().spelt_out() | {
            "value_head_size": self.value_head_size or self.head_size - self.rotary_size,
            "yarn_score_weight": self.yarn_score_weight if self.has_yarn else 0.0,
        }


def _read_heads(options: Options) -> dict[str, Any]:
    rotary, heads = options.get("qk_rope_head_dim", 64), options.get("num_attention_heads", 128)
    if options.get("num_key_value_heads") not in (None, heads):
        options.refuse("num_key_value_heads")
    options.get("qk_head_dim")  # transformers works this out anew
    return {"hidden_size_per_attention_head": options.get("qk_nope_head_dim", 128) + rotary, "rotary_dim": rotary}


def _write_heads(config: DeepseekV3Config) -> dict[str, Any]:
    return {
        "num_key_value_heads": config.num_attention_heads,
        "qk_nope_head_dim": config.head_size - config.rotary_size,
        "qk_rope_head_dim": config.rotary_size,
        "head_dim": config.rotary_size,  # from which transformers makes its rotary frequencies
    }


def _read_rotary(options: Options) -> dict[str, Any]:
    scaling = options.get("rope_scaling") or options.get("rope_parameters") or {}
    return _ROTARY.read(options) | {"yarn_score_weight": scaling.get("mscale_all_dim") or 0.0}


def _write_rotary(config: DeepseekV3Config) -> dict[str, Any]:
    options = _ROTARY.write(config)
    if config.has_yarn and config.yarn_score_weight:
        scaling = options["rope_scaling"] = options["rope_scaling"] | {"mscale_all_dim": config.yarn_score_weight}
        if scaling.get("attention_factor") == 1:  # the published files' way to say so, which other readers need
            scaling["mscale"] = config.yarn_score_weight
    return options


def _read_extras(options: Options) -> dict[str, Any]:
    options.get("auto_map")  # the published files name their own code, which computes the same and is never run
    options.get("num_nextn_predict_layers")
    return {}


def _names(config: DeepseekV3Config) -> NameMap:
    attention = {
        "query": "q_proj",
        "query_down": "q_a_proj",
        "query_norm": "q_a_layernorm",
        "query_up": "q_b_proj",
        "key_value_down": "kv_a_proj_with_mqa",
        "key_value_norm": "kv_a_layernorm",
        "key_value_up": "kv_b_proj",
    }
    return experts_names(llama_names(config, under(LAYER + "attention.", HF_LAYER + "self_attn.", attention)), config)


_FIELDS: list[Field | Derived] = [
    *size_fields(61, 7168, 128, 18432, "silu"),
    Field("vocab_size", "vocab_size", 129280),
    Field("max_sequence_length", "max_position_embeddings", 4096),
    Field("latent_rank", "kv_lora_rank", 512),
    Field("query_rank", "q_lora_rank", 1536),
    Field("value_head_size", "v_head_dim", 128, explicit=True),
    Field("rotary_interleaved", "rope_interleave", True),
    Derived(_read_heads, _write_heads, {"qk_rope_head_dim": "rotary_dim"}),
    Derived(_read_rotary, _write_rotary, _ROTARY.renames),
    Derived(_read_extras, lambda _: {"num_nextn_predict_layers": 0}),
    bias_fields(attention_bias=("query_key_value", "dense")),
    *sigmoid_experts_fields(experts=256, per_token=8, width=2048, groups=8, groups_per_token=4, scale=2.5, dense=3),
    *token_fields(0, 1),
]


class DeepseekV3Model(LLaMAModel):
    """The DeepSeek-V3 language model, without its layer for multi-token prediction."""

    config: DeepseekV3Config
    config_class = DeepseekV3Config
    hugging_face = replace(
        llama_format("deepseek_v3", "DeepseekV3ForCausalLM", _FIELDS, names=_names), left_out=prediction_layers
    )

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        config: Any = spec.config
        mixer = partial(
            LatentAttention,
            rank=config.latent_rank,
            query_rank=config.query_rank,
            value_size=config.value_head_size,
            scale=config.attention_scale,
        )
        return experts_spec(spec).replace(mixer=mixer)

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        self.add_mixin("router", SigmoidRouterMixin.for_model(config))
