"""OLMo 2 and OLMo 3: LLaMA with each norm after its branch, and a QK norm across all heads. OLMo 3 adds windows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from sat.checkpoint import Derived, Field, NameMap, under
from sat.config import setting
from sat.model.layer_spec import LayerSpec
from sat.model.official.blocks import CrossHeadQKNormMixin
from sat.model.official.blocks.family import SlidingRotaryConfig
from sat.model.official.blocks.hf_fields import (
    LAYER,
    bias_fields,
    key_heads_field,
    rotary_fields,
    sliding_rotary_fields,
    token_fields,
    window_fields,
)
from sat.model.official.llama_model import HF_LAYER, LLaMALikeConfig, LLaMAModel, llama_format, llama_names

__all__ = ["OLMo2Config", "OLMo2Model", "OLMo3Config", "OLMo3Model"]


@dataclass(frozen=True, kw_only=True)
class OLMo2Config(LLaMALikeConfig):
    """OLMo 2's settings. The QK norm must run before the rotation, so rotary positions are always a mixin."""

    layernorm_order: Literal["sandwich"] = setting("sandwich", "of which only the norms after the branches exist")

    def __post_init__(self) -> None:
        self.force_fields(is_rotary_emb=False)
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class OLMo3Config(OLMo2Config, SlidingRotaryConfig):
    """OLMo 3's settings: OLMo 2's, and rotary settings of their own for the layers with a window."""


def _names(config: OLMo2Config) -> NameMap:
    norms = {
        LAYER + "third_layernorm": "post_attention_layernorm",
        LAYER + "fourth_layernorm": "post_feedforward_layernorm",
        "mixins.qk-norm.query.{i}": "self_attn.q_norm",
        "mixins.qk-norm.key.{i}": "self_attn.k_norm",
    }
    return llama_names(config, under("", HF_LAYER, norms))


_FIELDS: list[Field | Derived] = [
    Field("vocab_size", "vocab_size", 50304),
    Field("layernorm_epsilon", "rms_norm_eps", 1e-5),
    key_heads_field(None),
    bias_fields(attention_bias=("query_key_value", "dense")),
    *token_fields(None, 50279, 1),
]


class OLMo2Model(LLaMAModel):
    """The OLMo 2 language model. A layer's norms are `third_layernorm` and `fourth_layernorm`, after its branches."""

    config_class: ClassVar[type[OLMo2Config]] = OLMo2Config
    architecture_defaults: ClassVar[Mapping[str, Any]] = {
        **LLaMAModel.architecture_defaults,
        "layernorm_type": "fp32_rms",
    }
    hugging_face = llama_format(
        "olmo2",
        "Olmo2ForCausalLM",
        [*_FIELDS, rotary_fields(10000.0)],
        settings={"is_rotary_emb": False},
        names=_names,
    )

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        return spec.replace(norms={"input_layernorm": None, "post_attention_layernorm": None})

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        sizes = (config.num_layers, config.num_attention_heads, config.key_heads, config.head_size)
        self.add_mixin("qk-norm", CrossHeadQKNormMixin(*sizes, config.layernorm_epsilon))


class OLMo3Model(OLMo2Model):
    """The OLMo 3 language model. Three layers in four have a window, and YaRN stretches only the others."""

    config: OLMo3Config
    config_class = OLMo3Config
    hugging_face = llama_format(
        "olmo3",
        "Olmo3ForCausalLM",
        [
            *_FIELDS,
            window_fields(4096, 32, lambda options, i: i % 4 != 3),
            sliding_rotary_fields({"rope_theta": 5e5}, {"rope_theta": 5e5}, base_keys=("rope_theta", "rope_theta")),
        ],
        settings={"is_rotary_emb": False},
        names=_names,
    )

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        return super().layer_spec(spec).replace(**self.config.rotary_of(spec.layer_id))
