"""Mistral: LLaMA with a sliding window."""

from sat.checkpoint import Derived, Field
from sat.model.official.formats.rotary import rotary_fields
from sat.model.official.llama_model import LLaMALikeConfig, LLaMAModel, key_heads_field, llama_format

__all__ = ["MistralModel"]

MISTRAL_SIZES: list[Field | Derived] = [
    Field("inner_hidden_size", "intermediate_size", 14336, explicit=True),
    Field("max_sequence_length", "max_position_embeddings", 131072),
    key_heads_field(8),
]


class MistralModel(LLaMAModel):
    config_class = LLaMALikeConfig
    hugging_face = llama_format(
        "mistral",
        "MistralForCausalLM",
        [*MISTRAL_SIZES, rotary_fields(10000.0), Field("sliding_window", "sliding_window", 4096)],
    )
