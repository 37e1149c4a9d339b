"""GPT-2: the default transformer with a causal mask, and an output matrix that may be tied to the embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from sat.checkpoint import ACTIVATION_NAMES, Field, HuggingFaceFormat, NameMap, Transpose, under
from sat.model.official.blocks import LMHeadMixin
from sat.model.official.blocks.family import FamilyModel, TiedConfig
from sat.model.official.blocks.hf_fields import LAYER, lm_ties, token_fields

__all__ = ["GPT2Config", "GPT2FinalMixin", "GPT2Model"]


@dataclass(frozen=True, kw_only=True)
class GPT2Config(TiedConfig):
    """GPT-2's settings: those of the transformer, and `tie_word_embeddings`."""


class GPT2FinalMixin(LMHeadMixin):
    """GPT-2's output matrix. SwissArmyTransformer's `.pt` files store it unsharded, unlike other families' heads."""

    _whole_in_pt = True


def _names(config: GPT2Config) -> NameMap:
    layer = {
        "input_layernorm": "ln_1",
        "attention.query_key_value": Transpose("attn.c_attn"),
        "attention.dense": Transpose("attn.c_proj"),
        "post_attention_layernorm": "ln_2",
        "mlp.dense_h_to_4h": Transpose("mlp.c_fc"),
        "mlp.dense_4h_to_h": Transpose("mlp.c_proj"),
    }
    return NameMap(
        {
            "transformer.word_embeddings": "transformer.wte",
            "transformer.position_embeddings": "transformer.wpe",
            **under(LAYER, "transformer.h.{i}.", layer),
            "transformer.final_layernorm": "transformer.ln_f",
            "mixins.gpt2-final.lm_head": "lm_head",
        },
        prefix="transformer.",
        ignored=["transformer.h.{i}.attn.bias", "transformer.h.{i}.attn.masked_bias"],
        ties=lm_ties(config, "mixins.gpt2-final.lm_head.weight"),
    )


class GPT2Model(FamilyModel):
    """The GPT-2 language model. Its only mixin is the output head, "gpt2-final"."""

    config: GPT2Config
    config_class = GPT2Config
    architecture_defaults: ClassVar[Mapping[str, Any]] = {"is_causal": True, "hidden_act": "gelu_tanh"}
    hugging_face = HuggingFaceFormat(
        model_type="gpt2",
        architecture="GPT2LMHeadModel",
        fields=[
            Field("num_layers", "n_layer", 12, alias="num_hidden_layers"),
            Field("hidden_size", "n_embd", 768, alias="hidden_size"),
            Field("num_attention_heads", "n_head", 12, alias="num_attention_heads"),
            Field("vocab_size", "vocab_size", 50257),
            Field("max_sequence_length", "n_positions", 1024, alias="max_position_embeddings"),
            Field("inner_hidden_size", "n_inner"),
            Field("hidden_act", "activation_function", "gelu_new", ACTIVATION_NAMES),
            Field("layernorm_epsilon", "layer_norm_epsilon", 1e-5),
            Field("hidden_dropout", "resid_pdrop", 0.1),
            Field("embedding_dropout_prob", "embd_pdrop", 0.1, explicit=True),
            Field("attention_dropout", "attn_pdrop", 0.1),
            Field("init_method_std", "initializer_range", 0.02),
            Field("tie_word_embeddings", "tie_word_embeddings", True),
            *token_fields(50256, 50256),
        ],
        fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
        names=_names,
    )

    def _add_mixins(self, config: GPT2Config) -> None:
        self._add_lm_head("gpt2-final", GPT2FinalMixin)
