"""BLOOM: a decoder with ALiBi in place of position embeddings, and a layer norm after the word embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from sat.checkpoint import ByHead, Field, HuggingFaceFormat, NameMap, under
from sat.config import setting
from sat.model.official.blocks import ALiBiMixin, EmbeddingNormMixin
from sat.model.official.blocks.family import FamilyModel, TiedConfig
from sat.model.official.blocks.hf_fields import LAYER, lm_ties, token_fields

__all__ = ["BloomConfig", "BloomModel"]


@dataclass(frozen=True, kw_only=True)
class BloomConfig(TiedConfig):
    """BLOOM's settings. With no position table, its context length is unlimited by default."""

    max_sequence_length: int = setting(0, "context length (0: any)", low=0)
    embedding_dropout_prob: float | None = setting(0.0, "dropout on the embeddings", flag=False, low=0, high=1)
    tie_word_embeddings: bool = setting(True, "use the word embedding matrix as the output matrix")


def _names(config: BloomConfig) -> NameMap:
    layer = {
        "attention.query_key_value": ByHead("self_attention.query_key_value", heads=config.num_attention_heads),
        "attention.dense": "self_attention.dense",
        "input_layernorm": "input_layernorm",
        "post_attention_layernorm": "post_attention_layernorm",
        "mlp.dense_h_to_4h": "mlp.dense_h_to_4h",
        "mlp.dense_4h_to_h": "mlp.dense_4h_to_h",
    }
    return NameMap(
        {
            "transformer.word_embeddings": "transformer.word_embeddings",
            "mixins.embedding-norm.layernorm": "transformer.word_embeddings_layernorm",
            **under(LAYER, "transformer.h.{i}.", layer),
            "transformer.final_layernorm": "transformer.ln_f",
            "mixins.lm.lm_head": "lm_head",
        },
        prefix="transformer.",
        ties=lm_ties(config),
    )


class BloomModel(FamilyModel):
    """The BLOOM language model: a causal transformer with ALiBi and a tied output matrix."""

    config: BloomConfig
    config_class = BloomConfig
    architecture_defaults: ClassVar[Mapping[str, Any]] = {
        "is_causal": True,
        "hidden_act": "gelu_tanh",
        "use_position_table": False,
    }
    hugging_face = HuggingFaceFormat(
        model_type="bloom",
        architecture="BloomForCausalLM",
        fields=[
            Field("num_layers", "n_layer", 2, alias="num_hidden_layers"),
            Field("hidden_size", "hidden_size", 64, alias="n_embed"),
            Field("num_attention_heads", "n_head", 8, alias="num_attention_heads"),
            Field("vocab_size", "vocab_size", 250880),
            Field("layernorm_epsilon", "layer_norm_epsilon", 1e-5),
            Field("hidden_dropout", "hidden_dropout", 0.0),
            Field("attention_dropout", "attention_dropout", 0.0),
            Field("init_method_std", "initializer_range", 0.02),
            Field("tie_word_embeddings", "tie_word_embeddings", True),
            *token_fields(1, 2),
        ],
        fixed={"apply_residual_connection_post_layernorm": False, "slow_but_exact": False},
        settings={"max_sequence_length": 0},
        free=["max_sequence_length"],
        names=_names,
    )

    def _add_mixins(self, config: BloomConfig) -> None:
        self.add_mixin("embedding-norm", EmbeddingNormMixin(config.hidden_size, config.layernorm_epsilon))
        self.add_mixin("alibi", ALiBiMixin())
        self._add_lm_head("lm")
