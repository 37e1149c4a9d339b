"""GLM-4: LLaMA with a bias on Q, K and V, and interleaved rotary positions on half of each head.

The later GLM-4-0414 and GLM-Z1 add a norm after each branch.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from sat.checkpoint import Derived, Field, NameMap, Split, under
from sat.config import setting
from sat.model.official.blocks.hf_fields import LAYER, key_heads_field, rotary_fields, size_fields, token_fields
from sat.model.official.llama_model import HF_LAYER, LLaMALikeConfig, LLaMAModel, gate_name, llama_format, llama_names

__all__ = ["GLM4Config", "GLM4Model", "GLM4SandwichConfig", "GLM4SandwichModel"]


@dataclass(frozen=True, kw_only=True)
class GLM4Config(LLaMALikeConfig):
    """GLM-4's settings. Unless `rotary_dim` says otherwise, half of each head is rotated."""

    use_qkv_bias: bool = setting(True, "a bias on Q, K and V", flag=False)
    rotary_interleaved: bool = setting(True, "pair neighbours, not the two halves", flag=False)

    @property
    def rotary_size(self) -> int:
        return self.rotary_dim or self.head_size // 2


@dataclass(frozen=True, kw_only=True)
class GLM4SandwichConfig(GLM4Config):
    """The settings of GLM-4-0414: GLM-4's, with sandwich norms."""

    layernorm_order: Literal["sandwich"] = setting("sandwich", "a norm before and after each branch")


def _names(config: GLM4Config) -> NameMap:
    rules = {
        (gate_name(config), LAYER + "mlp.dense_h_to_4h"): Split("mlp.gate_up_proj"),
        LAYER + "third_layernorm": "post_self_attn_layernorm",
        LAYER + "fourth_layernorm": "post_mlp_layernorm",
    }
    return llama_names(config, under("", HF_LAYER, rules))


_FIELDS: list[Field | Derived] = [
    *size_fields(40, 4096, 32, 13696, "silu"),
    Field("vocab_size", "vocab_size", 151552),
    Field("max_sequence_length", "max_position_embeddings", 131072),
    Field("hidden_size_per_attention_head", "head_dim", 128, explicit=True),
    Field("layernorm_epsilon", "rms_norm_eps", 1.5625e-07),
    Field("use_qkv_bias", "attention_bias", True),
    key_heads_field(2),
    rotary_fields(10000.0, share=0.5),
    *token_fields(None, [151329, 151336, 151338], 151329),
]


class GLM4Model(LLaMAModel):
    """The GLM-4 language model, which reads the checkpoints whose `model_type` is "glm"."""

    config_class = GLM4Config
    hugging_face = llama_format("glm", "GlmForCausalLM", _FIELDS, settings={"rotary_interleaved": True}, names=_names)


class GLM4SandwichModel(LLaMAModel):
    """The GLM-4-0414 and GLM-Z1 language models, with four norms in a layer. Their `model_type` is "glm4"."""

    config_class: ClassVar[type[GLM4SandwichConfig]] = GLM4SandwichConfig
    hugging_face = llama_format("glm4", "Glm4ForCausalLM", _FIELDS, settings={"rotary_interleaved": True}, names=_names)
