"""GPT-Neo: GPT-2 with unscaled attention scores, no bias on Q, K and V, and a sliding window in some layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any, ClassVar

from sat.checkpoint import ACTIVATION_NAMES, Concat, Derived, Field, HuggingFaceFormat, NameMap, Options, under
from sat.config import setting
from sat.model.official.blocks import UnscaledAttentionMixin
from sat.model.official.blocks.family import FamilyModel, WindowConfig
from sat.model.official.blocks.hf_fields import LAYER, lm_ties, token_fields

__all__ = ["GPTNeoConfig", "GPTNeoModel"]

_KINDS = ("global", "local")
#: Keeps an absurd repeat count in a config from filling memory.
_MAX_LAYERS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class GPTNeoConfig(WindowConfig):
    """GPT-Neo's settings. `sliding_layers` lists the layers that transformers calls "local"."""

    tie_word_embeddings: bool = setting(True, "use the word embedding matrix as the output matrix")


def _read_window(options: Options) -> dict[str, Any]:
    """Read which layers are local: from a list of all layers, or else from (pattern, repeat count) pairs."""
    runs, kinds = options.get("attention_types") or [[_KINDS, 12]], options.get("attention_layers")
    if not kinds:
        patterns = chain.from_iterable(repeat(pattern, min(times, _MAX_LAYERS)) for pattern, times in runs)
        kinds = list(islice(chain.from_iterable(patterns), _MAX_LAYERS))
    if len(kinds) != options.get("num_hidden_layers", options.get("num_layers", 24)) or not set(kinds) <= set(_KINDS):
        options.refuse("attention_layers" if options.get("attention_layers") else "attention_types")
    local = [i for i, kind in enumerate(kinds) if kind == "local"]
    return {"sliding_window": options.get("window_size", 256), "sliding_layers": local}


def _write_window(config: GPTNeoConfig) -> dict[str, Any]:
    kinds = ["local" if windowed else "global" for windowed in config.windowed]
    return {"window_size": config.sliding_window or 256, "attention_types": [[kinds, 1]], "attention_layers": kinds}


def _names(config: GPTNeoConfig) -> NameMap:
    layer = {
        "input_layernorm": "ln_1",
        "attention.query_key_value": Concat(*(f"attn.attention.{letter}_proj" for letter in "qkv")),
        "attention.dense": "attn.attention.out_proj",
        "post_attention_layernorm": "ln_2",
        "mlp.dense_h_to_4h": "mlp.c_fc",
        "mlp.dense_4h_to_h": "mlp.c_proj",
    }
    return NameMap(
        {
            "transformer.word_embeddings": "transformer.wte",
            "transformer.position_embeddings": "transformer.wpe",
            **under(LAYER, "transformer.h.{i}.", layer),
            "transformer.final_layernorm": "transformer.ln_f",
            "mixins.lm.lm_head": "lm_head",
        },
        prefix="transformer.",
        ignored=["transformer.h.{i}.attn.attention.bias", "transformer.h.{i}.attn.attention.masked_bias"],
        ties=lm_ties(config),
    )


class GPTNeoModel(FamilyModel):
    """The GPT-Neo language model, whose layers mix global and sliding-window attention."""

    config: GPTNeoConfig
    config_class = GPTNeoConfig
    architecture_defaults: ClassVar[Mapping[str, Any]] = {
        "is_causal": True,
        "hidden_act": "gelu_tanh",
        "biased_layers": ("dense", "dense_h_to_4h", "dense_4h_to_h"),
    }
    hugging_face = HuggingFaceFormat(
        model_type="gpt_neo",
        architecture="GPTNeoForCausalLM",
        fields=[
            Field("num_layers", "num_layers", 24, alias="num_hidden_layers"),
            Field("hidden_size", "hidden_size", 2048),
            Field("num_attention_heads", "num_heads", 16, alias="num_attention_heads"),
            Field("vocab_size", "vocab_size", 50257),
            Field("max_sequence_length", "max_position_embeddings", 2048),
            Field("inner_hidden_size", "intermediate_size"),
            Field("hidden_act", "activation_function", "gelu_new", ACTIVATION_NAMES),
            Field("layernorm_epsilon", "layer_norm_epsilon", 1e-5),
            Field("hidden_dropout", "resid_dropout", 0.0),
            Field("embedding_dropout_prob", "embed_dropout", 0.0, explicit=True),
            Field("attention_dropout", "attention_dropout", 0.0),
            Field("init_method_std", "initializer_range", 0.02),
            Field("tie_word_embeddings", "tie_word_embeddings", True),
            Derived(_read_window, _write_window, {"window_size": "sliding_window"}),
            *token_fields(50256, 50256),
        ],
        names=_names,
    )

    def _add_mixins(self, config: GPTNeoConfig) -> None:
        self.add_mixin("unscaled", UnscaledAttentionMixin())
        self._add_window()
        self._add_lm_head("lm")
