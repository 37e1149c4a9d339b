"""Phi-3, Phi-3.5 and Phi-4: LLaMA with fused projections in its files, and LongRoPE for a long context."""

from typing import Any

from sat.checkpoint import Derived, Field, NameMap, Options, Split
from sat.model.official.blocks.hf_fields import LAYER, key_heads_field, rotary_fields, size_fields, token_fields
from sat.model.official.llama_model import HF_LAYER, LLaMALikeConfig, LLaMAModel, gate_name, llama_format, llama_names

__all__ = ["Phi3Model"]

_TRAINED_LENGTH = "original_max_position_embeddings"
#: The first checkpoints have other names for LongRoPE.
_ROTARY = rotary_fields(10000.0, 1.0, head_size=None, renamed_types={"su": "longrope", "yarn": "longrope"})


def _names(config: LLaMALikeConfig) -> NameMap:
    fused = {
        LAYER + "attention.query_key_value": HF_LAYER + "self_attn.qkv_proj",
        (gate_name(config), LAYER + "mlp.dense_h_to_4h"): Split(HF_LAYER + "mlp.gate_up_proj"),
    }
    return llama_names(config, fused)


def _read_rotary(options: Options) -> dict[str, Any]:
    """Read the rotary settings. The only scaling is LongRoPE, whose trained length is an option beside the others."""
    settings, trained = _ROTARY.read(options), options.get(_TRAINED_LENGTH, 4096)
    scaling = settings["rotary_scaling"]
    if scaling and scaling["rope_type"] != "longrope":
        options.refuse("rope_scaling" if options.get("rope_scaling") else "rope_parameters")
    elif scaling and scaling[_TRAINED_LENGTH] != trained:
        options.refuse(_TRAINED_LENGTH)
    return settings


def _write_rotary(config: LLaMALikeConfig) -> dict[str, Any]:
    """Write the rotary settings as the published files have them, since transformers 4 accepts no further keys."""
    options = _ROTARY.write(config) | {_TRAINED_LENGTH: config.max_sequence_length}
    if config.rotary_scaling and config.rotary_scaling["rope_type"] == "longrope":
        scaling = dict(config.rotary_scaling)
        scaling["type"], trained = scaling.pop("rope_type"), scaling.pop(_TRAINED_LENGTH)
        if scaling["factor"] == config.max_sequence_length / trained:
            del scaling["factor"]
        options |= {"rope_scaling": scaling, _TRAINED_LENGTH: trained}
    return options


def _read_own_code(options: Options) -> dict[str, Any]:
    """Accept the `auto_map` of the published files, which names a copy of transformers' class. It is never run."""
    classes = options.get("auto_map") or {}
    if not classes.get("AutoModelForCausalLM", ".Phi3ForCausalLM").endswith(".Phi3ForCausalLM"):
        options.refuse("auto_map")
    return {}


class Phi3Model(LLaMAModel):
    """The Phi-3 language model, which is also that of Phi-3.5-mini, Phi-4 and Phi-4-mini."""

    config_class = LLaMALikeConfig
    hugging_face = llama_format(
        "phi3",
        "Phi3ForCausalLM",
        [
            *size_fields(32, 3072, 32, 8192, "silu"),
            Field("vocab_size", "vocab_size", 32064),
            Field("max_sequence_length", "max_position_embeddings", 4096),
            Field("layernorm_epsilon", "rms_norm_eps", 1e-5),
            Field("hidden_dropout", "resid_pdrop", 0.0),
            Field("sliding_window", "sliding_window"),
            key_heads_field(None),
            Derived(_read_rotary, _write_rotary, _ROTARY.renames),
            Derived(_read_own_code, lambda config: {}),
            *token_fields(1, 32000, 32000),
        ],
        settings={"embedding_dropout_prob": 0.0},
        fixed={"lm_head_bias": False},
        names=_names,
    )
