"""The random LLaMA that both libraries load, and how much work it is given."""

from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Size:
    #: Arguments of transformers' `LlamaConfig`.
    config: dict
    prompt_length: int
    new_tokens: int
    train_length: int
    learning_rate: float


LLAMA_3_2_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
TINY_LLAMA = LLAMA_3_2_1B | {
    "vocab_size": 500,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,  # with smaller weights, so narrow a model only repeats its last token
}
SIZES = {
    "1B": Size(LLAMA_3_2_1B, prompt_length=128, new_tokens=64, train_length=1024, learning_rate=1e-5),
    "tiny": Size(TINY_LLAMA, prompt_length=8, new_tokens=8, train_length=16, learning_rate=1e-3),
}


def write_random_model(size: Size, device: str, folder: Path) -> int:
    """Save random bf16 weights as a Hugging Face checkpoint, and return their number.

    They are drawn on the device, since a CPU takes many seconds over a billion of them.
    """
    import transformers

    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.LlamaConfig(**size.config)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Renamed at the end, so that a part that is stopped here leaves no half for the next one to load.
    partial = folder.with_suffix(".partial")
    model.save_pretrained(partial)
    partial.rename(folder)
    return model.num_parameters()
