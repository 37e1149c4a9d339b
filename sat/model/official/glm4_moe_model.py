"""GLM-4.5 and its successors: rotary positions on half of each head, and DeepSeek's experts after a dense start."""

from dataclasses import dataclass, replace
from typing import Any

from sat.checkpoint import Field, NameMap, prediction_layers
from sat.config import setting
from sat.model.layer_spec import LayerSpec
from sat.model.official.blocks import QKNormMixin, SigmoidRouterMixin
from sat.model.official.blocks.experts_family import (
    SigmoidExpertsConfig,
    experts_names,
    experts_spec,
    sigmoid_experts_fields,
)
from sat.model.official.blocks.hf_fields import key_heads_field, rotary_fields, size_fields, token_fields
from sat.model.official.llama_model import HF_LAYER, LLaMALikeConfig, LLaMAModel, llama_format, llama_names

__all__ = ["GLM4MoEConfig", "GLM4MoEModel"]


@dataclass(frozen=True, kw_only=True)
class GLM4MoEConfig(SigmoidExpertsConfig, LLaMALikeConfig):
    """GLM-4.5's settings. A QK norm must run before the rotation, so rotary positions are always a mixin."""

    use_qk_norm: bool = setting(False, "an RMS norm on each head of the queries and keys")

    def __post_init__(self) -> None:
        self.force_fields(is_rotary_emb=False)
        super().__post_init__()

    @property
    def rotary_size(self) -> int:
        return self.rotary_dim or self.head_size // 2


def _names(config: GLM4MoEConfig) -> NameMap:
    norms = {
        "mixins.qk-norm.query.{i}": HF_LAYER + "self_attn.q_norm",
        "mixins.qk-norm.key.{i}": HF_LAYER + "self_attn.k_norm",
    }
    return experts_names(llama_names(config, norms), config)


_FORMAT = llama_format(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    [
        *size_fields(46, 4096, 96, 10944, "silu"),
        Field("vocab_size", "vocab_size", 151552),
        Field("max_sequence_length", "max_position_embeddings", 131072),
        Field("layernorm_epsilon", "rms_norm_eps", 1e-5),
        Field("use_qkv_bias", "attention_bias", False),
        Field("use_qk_norm", "use_qk_norm", False),
        key_heads_field(8),
        rotary_fields(10000.0, share=0.5, head_size=None),
        *sigmoid_experts_fields(experts=128, per_token=8, width=1408, groups=1, groups_per_token=1, scale=1.0, dense=1),
        *token_fields(None, None),
    ],
    settings={"is_rotary_emb": False},
    names=_names,
)


class GLM4MoEModel(LLaMAModel):
    """The GLM-4.5, 4.6 and 4.7 language models. Their layer for multi-token prediction is not loaded."""

    config: GLM4MoEConfig
    config_class = GLM4MoEConfig
    hugging_face = replace(_FORMAT, left_out=prediction_layers)

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        return experts_spec(spec)

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        if config.use_qk_norm:
            self.add_mixin("qk-norm", QKNormMixin(config.num_layers, config.head_size, config.layernorm_epsilon))
        self.add_mixin("router", SigmoidRouterMixin.for_model(config))
