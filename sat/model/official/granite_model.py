"""Granite: LLaMA with constant multipliers on the embeddings, the attention scores, the branches and the logits."""

from dataclasses import dataclass
from typing import Any

from sat.checkpoint import Field
from sat.config import setting
from sat.errors import ConfigError
from sat.model.official.blocks import AttentionScaleMixin, EmbeddingScaleMixin, LMHeadMixin, ResidualScaleMixin
from sat.model.official.blocks.hf_fields import bias_fields, key_heads_field, rotary_fields
from sat.model.official.llama_model import ATTENTION_LAYERS, MLP_LAYERS, LLaMALikeConfig, LLaMAModel, llama_format

__all__ = ["GraniteConfig", "GraniteModel"]

_CONSTANTS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(LLaMALikeConfig):
    """Granite's settings: LLaMA's, and four constants whose defaults change nothing."""

    embedding_multiplier: float = setting(1.0, "multiplies the embeddings")
    attention_multiplier: float | None = setting(None, "multiplies the scores (default: 1 / sqrt(head size))")
    residual_multiplier: float = setting(1.0, "multiplies the output of each attention and MLP")
    logits_scaling: float = setting(1.0, "divides the logits")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _CONSTANTS:
            value = getattr(self, name)
            if value is not None and value <= 0:
                raise ConfigError(f"{name} must be above 0, but it is {value!r}.")

    def spelt_out(self) -> dict[str, Any]:
        return super().spelt_out() | {"attention_multiplier": self.attention_multiplier or self.head_size**-0.5}


class GraniteModel(LLaMAModel):
    """The dense Granite language model, from version 3 on."""

    config: GraniteConfig
    config_class = GraniteConfig
    hugging_face = llama_format(
        "granite",
        "GraniteForCausalLM",
        [
            key_heads_field(None),
            rotary_fields(10000.0),
            bias_fields(attention_bias=ATTENTION_LAYERS, mlp_bias=MLP_LAYERS),
            *(Field(name, name, 1.0, explicit=True) for name in _CONSTANTS),
        ],
    )

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        if config.embedding_multiplier != 1:
            self.add_mixin("embedding-scale", EmbeddingScaleMixin(config.embedding_multiplier))
        if config.attention_multiplier is not None:
            self.add_mixin("attention-scale", AttentionScaleMixin(config.attention_multiplier))
        if config.residual_multiplier != 1:
            self.add_mixin("residual-scale", ResidualScaleMixin(config.residual_multiplier))

    def _add_lm_head(self, name: str, head_class: type[LMHeadMixin] = LMHeadMixin, **options: Any) -> None:
        super()._add_lm_head(name, head_class, scale=1 / self.config.logits_scaling, **options)
