"""Gemma 2 and Gemma 3: LLaMA with a norm on both sides of each branch, scaled embeddings, and windows in most layers.

Gemma 2 has soft caps on the attention scores and the logits. Gemma 3 has a QK norm instead, and its windowed layers
have a rotary base of their own.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from sat.checkpoint import ACTIVATION_NAMES, Derived, Field, Multimodal, NameMap, Options, under
from sat.checkpoint.hf_names import Rules
from sat.config import setting
from sat.model.layer_spec import LayerSpec
from sat.model.mixins.targets import innermost
from sat.model.official.blocks import AttentionCapMixin, AttentionScaleMixin, LMHeadMixin, QKNormMixin
from sat.model.official.blocks.family import SlidingRotaryConfig
from sat.model.official.blocks.hf_fields import (
    LAYER,
    bias_fields,
    key_heads_field,
    rotary_fields,
    size_fields,
    sliding_rotary_fields,
    token_fields,
    window_fields,
)
from sat.model.official.llama_model import HF_LAYER, LLaMALikeConfig, LLaMAModel, llama_format, llama_names
from sat.ops.scores import checked_positive

__all__ = ["Gemma2Config", "Gemma2Model", "Gemma3Config", "Gemma3Model"]

#: An export writes the first name that fits, and other libraries accept only this one for Gemma.
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh"} | ACTIVATION_NAMES
#: sat's names for the norms around the branches. The two libraries mean different ones by "post_attention_layernorm".
_NORMS = {
    "third_layernorm": "post_attention_layernorm",
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "fourth_layernorm": "post_feedforward_layernorm",
}


@dataclass(frozen=True, kw_only=True)
class GemmaConfig(LLaMALikeConfig):
    """The settings that every version of Gemma has."""

    layernorm_order: Literal["pre", "post", "sandwich"] = setting("sandwich", "where the norms are in a layer")
    layernorm_epsilon: float = setting(1e-6, "epsilon of every norm", low=0)
    tie_word_embeddings: bool = setting(True, "use the word embedding matrix as the output matrix")
    logit_cap: float | None = setting(None, "soft cap on the logits")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.logit_cap is not None:
            checked_positive("logit_cap", self.logit_cap)


@dataclass(frozen=True, kw_only=True)
class _ScaledScoresConfig(GemmaConfig):
    """The settings of Gemma 2 and 3, whose attention scores need not be scaled by the head size."""

    query_pre_attn_scalar: int | None = setting(None, "scores are divided by its root (default: head size)", low=1)

    @property
    def attention_scale(self) -> float:
        """The factor of the attention scores."""
        return (self.query_pre_attn_scalar or self.head_size) ** -0.5

    def spelt_out(self) -> dict[str, Any]:
        return super().spelt_out() | {"query_pre_attn_scalar": self.query_pre_attn_scalar or self.head_size}


@dataclass(frozen=True, kw_only=True)
class Gemma2Config(_ScaledScoresConfig):
    """Gemma 2's settings."""

    attention_score_cap: float | None = setting(None, "soft cap on the attention scores")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention_score_cap is not None:
            checked_positive("attention_score_cap", self.attention_score_cap)


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(_ScaledScoresConfig, SlidingRotaryConfig):
    """Gemma 3's settings. The QK norm must run before the rotation, so rotary positions are always a mixin."""

    def __post_init__(self) -> None:
        self.force_fields(is_rotary_emb=False)
        super().__post_init__()


def gemma_fields(layers: int, vocabulary: int, context: int) -> list[Field | Derived]:
    """Return the fields that every version of Gemma has. The arguments are that version's defaults in transformers."""
    return [
        *size_fields(layers, 2304, 8, 9216, "gelu_pytorch_tanh"),
        Field("hidden_act", "hidden_act", "gelu_pytorch_tanh", _ACTIVATIONS),  # a leftover, which the next overrides
        Field("hidden_act", "hidden_activation", "gelu_pytorch_tanh", _ACTIVATIONS),
        Field("vocab_size", "vocab_size", vocabulary),
        Field("max_sequence_length", "max_position_embeddings", context),
        Field("hidden_size_per_attention_head", "head_dim", 256, explicit=True),
        Field("tie_word_embeddings", "tie_word_embeddings", True),
        key_heads_field(4),
        bias_fields(attention_bias=("query_key_value", "dense")),
        *token_fields(2, 1, 0),
    ]


def gemma_names(config: GemmaConfig, overrides: Rules | None = None) -> NameMap:
    """Return the map between sat's tensor names and those of a Hugging Face Gemma. Rules in `overrides` come first."""
    return llama_names(config, {**(overrides or {}), **under(LAYER, HF_LAYER, _NORMS)})


def _gemma3_names(config: Gemma3Config) -> NameMap:
    norms = {"mixins.qk-norm.query.{i}": "self_attn.q_norm", "mixins.qk-norm.key.{i}": "self_attn.k_norm"}
    return gemma_names(config, under("", HF_LAYER, norms))


def _read_direction(options: Options) -> dict[str, Any]:
    """Refuse a model whose text attends in both directions, as EmbeddingGemma's does."""
    if options.get("use_bidirectional_attention") not in (None, False, "vision"):
        options.refuse("use_bidirectional_attention")
    return {}


CAUSAL_FIELD = Derived(_read_direction, lambda config: {})
_SCALAR_FIELD = Field("query_pre_attn_scalar", "query_pre_attn_scalar", 256, explicit=True)


class GemmaBase(LLaMAModel):
    """What every version of Gemma does: it scales the word embeddings by the root of the width, and may cap logits."""

    architecture_defaults: ClassVar[Mapping[str, Any]] = {
        **LLaMAModel.architecture_defaults,
        "hidden_act": "gelu_tanh",
        "layernorm_type": "offset_rms",
    }
    config_class: ClassVar[Any] = GemmaConfig
    hugging_face: ClassVar[Any] = None  # not LLaMA's

    def _add_mixins(self, config: Any) -> None:
        innermost(self.transformer.word_embeddings).scale = config.hidden_size**0.5
        super()._add_mixins(config)

    def _add_lm_head(self, name: str, head_class: type[LMHeadMixin] = LMHeadMixin, **options: Any) -> None:
        config: Any = self.config
        super()._add_lm_head(name, head_class, cap=config.logit_cap, **options)


class Gemma2Model(GemmaBase):
    """The Gemma 2 language model."""

    config_class = Gemma2Config
    hugging_face = llama_format(
        "gemma2",
        "Gemma2ForCausalLM",
        [
            *gemma_fields(26, 256000, 8192),
            _SCALAR_FIELD,
            CAUSAL_FIELD,
            Field("logit_cap", "final_logit_softcapping", 30.0),
            Field("attention_score_cap", "attn_logit_softcapping", 50.0),
            rotary_fields(10000.0),
            window_fields(4096, 26, lambda options, i: i % 2 == 0),
        ],
        names=gemma_names,
    )

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        self.add_mixin("score-scale", AttentionScaleMixin(config.attention_scale))
        if config.attention_score_cap is not None:
            self.add_mixin("score-cap", AttentionCapMixin(config.attention_score_cap))


class Gemma3Model(GemmaBase):
    """The text model of Gemma 3. The norms of its queries and keys are in the mixin "qk-norm"."""

    config_class = Gemma3Config
    hugging_face = replace(
        llama_format(
            "gemma3_text",
            "Gemma3ForCausalLM",
            [
                *gemma_fields(26, 262208, 131072),
                _SCALAR_FIELD,
                CAUSAL_FIELD,
                Field("logit_cap", "final_logit_softcapping"),
                sliding_rotary_fields({"rope_theta": 1e6}, {"rope_theta": 1e4}),
                window_fields(4096, 26, lambda options, i: (i + 1) % options.get("sliding_window_pattern", 6) != 0),
            ],
            settings={"is_rotary_emb": False},
            names=_gemma3_names,
        ),
        inside=[Multimodal("gemma3", towers=("vision_tower", "multi_modal_projector"))],
    )

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        config: Any = spec.config
        return spec.replace(**config.rotary_of(spec.layer_id))

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        self.add_mixin("score-scale", AttentionScaleMixin(config.attention_scale))
        norms = QKNormMixin(config.num_layers, config.head_size, config.layernorm_epsilon, norm="offset_rms")
        self.add_mixin("qk-norm", norms)
