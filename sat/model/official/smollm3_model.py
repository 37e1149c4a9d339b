"""SmolLM3: LLaMA in which every fourth layer has no positions at all (NoPE)."""

from dataclasses import dataclass
from typing import Any

from sat.checkpoint import Derived, Field, Options
from sat.config import setting
from sat.errors import ConfigError
from sat.model.layer_spec import LayerSpec
from sat.model.official.blocks import RotaryMixin
from sat.model.official.blocks.hf_fields import (
    FULL,
    SLIDING,
    bias_fields,
    key_heads_field,
    read_layer_types,
    rotary_fields,
    size_fields,
    token_fields,
)
from sat.model.official.llama_model import ATTENTION_LAYERS, MLP_LAYERS, LLaMALikeConfig, LLaMAModel, llama_format

__all__ = ["SmolLM3Config", "SmolLM3Model"]


@dataclass(frozen=True, kw_only=True)
class SmolLM3Config(LLaMALikeConfig):
    """SmolLM3's settings: LLaMA's, and which layers go without rotary positions."""

    tie_word_embeddings: bool = setting(True, "use the word embedding matrix as the output matrix")
    nope_layers: tuple[int, ...] | None = setting(None, "layers without rotary positions (default: every fourth)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(layer < 0 for layer in self.nope_layers or ()):
            raise ConfigError(f"nope_layers counts from 0, but is {self.nope_layers}.")

    def rotates(self, layer_id: int) -> bool:
        """Return whether this layer has rotary positions."""
        return layer_id % 4 != 3 if self.nope_layers is None else layer_id not in self.nope_layers

    def spelt_out(self) -> dict[str, Any]:
        return super().spelt_out() | {"nope_layers": [i for i in range(self.num_layers) if not self.rotates(i)]}


def _read_layers(options: Options) -> dict[str, Any]:
    """Read which layers lack positions, and which have the window. By default those are the same layers."""
    flags, interval = options.get("no_rope_layers"), options.get("no_rope_layer_interval", 4)
    window = options.get("sliding_window")
    has_window = options.get("use_sliding_window") and window is not None

    def rotates(i: int) -> bool:
        return (i + 1) % interval != 0 if flags is None else bool(flags[i])  # despite the name, 1 means that it does

    kinds = read_layer_types(options, 36, lambda i: SLIDING if has_window and not rotates(i) else FULL)
    settings: dict[str, Any] = {"nope_layers": [i for i in range(len(kinds)) if not rotates(i)]}
    if SLIDING in kinds:
        if not has_window:
            options.refuse("layer_types")
        settings |= {"sliding_window": window, "sliding_layers": [i for i, kind in enumerate(kinds) if kind == SLIDING]}
    return settings


def _write_layers(config: SmolLM3Config) -> dict[str, Any]:
    return {
        "no_rope_layers": [int(config.rotates(i)) for i in range(config.num_layers)],
        "use_sliding_window": any(config.windowed),
        "sliding_window": config.sliding_window,
        "layer_types": [SLIDING if windowed else FULL for windowed in config.windowed],
    }


class SmolLM3Model(LLaMAModel):
    """The SmolLM3 language model. SmolLM and SmolLM2 are plain LLaMAs."""

    config: SmolLM3Config
    config_class = SmolLM3Config
    hugging_face = llama_format(
        "smollm3",
        "SmolLM3ForCausalLM",
        [
            *size_fields(36, 2048, 16, 11008, "silu"),
            Field("vocab_size", "vocab_size", 128256),
            Field("max_sequence_length", "max_position_embeddings", 32768),
            Field("tie_word_embeddings", "tie_word_embeddings", True),
            key_heads_field(4),
            rotary_fields(2e6),
            bias_fields(attention_bias=ATTENTION_LAYERS, mlp_bias=MLP_LAYERS),
            Derived(_read_layers, _write_layers, {"no_rope_layers": "nope_layers"}),
            *token_fields(128000, 128001, 128004),
        ],
    )

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        return spec if self.config.rotates(spec.layer_id) else spec.replace(is_rotary_emb=False)

    def _rotary_mixin(self, config: Any) -> RotaryMixin:
        return RotaryMixin(config, layers=[i for i in range(config.num_layers) if config.rotates(i)])
