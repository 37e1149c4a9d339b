"""Mistral: LLaMA with sliding-window attention."""

from sat.checkpoint import Derived, Field
from sat.model.official.blocks.hf_fields import key_heads_field, rotary_fields
from sat.model.official.llama_model import LLaMALikeConfig, LLaMAModel, llama_format

__all__ = ["MistralModel"]

MISTRAL_SIZES: list[Field | Derived] = [
    Field("inner_hidden_size", "intermediate_size", 14336, explicit=True),
    Field("max_sequence_length", "max_position_embeddings", 131072),
    key_heads_field(8),
]


class MistralModel(LLaMAModel):
    """The Mistral language model. It differs from LLaMA only in its default settings and its Hugging Face format."""

    config_class = LLaMALikeConfig
    hugging_face = llama_format(
        "mistral",
        "MistralForCausalLM",
        [*MISTRAL_SIZES, rotary_fields(10000.0), Field("sliding_window", "sliding_window", 4096)],
    )
