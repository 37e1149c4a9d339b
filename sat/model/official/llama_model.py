"""LLaMA 1 to 3: RMS norms, rotary positions and a gated MLP."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from sat.checkpoint import Concat, Derived, Field, HuggingFaceFormat, NameMap, Options, under
from sat.checkpoint.hf_names import Rules
from sat.config import setting
from sat.errors import ConfigError
from sat.model.official.blocks import RotaryMixin
from sat.model.official.blocks.mlp import OuterGateMixin
from sat.model.official.family import LAYER, FamilyModel, WindowConfig, lm_ties, size_fields, token_fields
from sat.model.official.formats.rotary import implied_frequencies, rotary_fields

__all__ = ["LLaMAConfig", "LLaMAModel"]

THEIR_LAYER = "model.layers.{i}."
_ATTENTION, _MLP = ("query_key_value", "dense"), ("dense_h_to_4h", "dense_h_to_4h_gate", "dense_4h_to_h")


@dataclass(frozen=True, kw_only=True)
class LLaMAConfig(WindowConfig):
    """`is_rotary_emb` and `is_gated_mlp` choose only where the weights live: in the transformer, or in mixins."""

    bos_token_id: int | None = setting(0, "first token of a text")
    eos_token_id: int | tuple[int, ...] | None = setting(1, "tokens that end generation")
    pad_token_id: int | None = setting(-1, "token that fills finished rows")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_rotary()
        if self.num_experts > 1 and not self.is_gated_mlp:
            raise ConfigError("Experts need is_gated_mlp=True, so that each has a gate of its own.")


@dataclass(frozen=True, kw_only=True)
class LLaMALikeConfig(LLaMAConfig):
    """For the families that came later, with no older checkpoints to keep to."""

    is_rotary_emb: bool = setting(True, "keep the rotary frequencies in the transformer")
    is_gated_mlp: bool = setting(True, "keep the gates in the layers")
    use_bias: bool = setting(False, "biases on linear layers", flag=False)
    bos_token_id: int | None = setting(None, "first token of a text")
    eos_token_id: int | tuple[int, ...] | None = setting(None, "tokens that end generation")
    pad_token_id: int | None = setting(None, "token that fills finished rows")


def llama_names(config: LLaMAConfig, more: Rules | None = None) -> NameMap:
    """`more` are rules that come first."""
    first, projections = more or {}, [f"self_attn.{letter}_proj" for letter in "qkv"]
    layer = {
        "input_layernorm": "input_layernorm",
        "attention.query_key_value": Concat(*projections, ratios=(config.num_attention_heads, *[config.key_heads] * 2)),
        "attention.dense": "self_attn.o_proj",
        "post_attention_layernorm": "post_attention_layernorm",
        "mlp.dense_h_to_4h": "mlp.up_proj",
        "mlp.dense_4h_to_h": "mlp.down_proj",
    }
    rules = {
        gate_name(config): THEIR_LAYER + "mlp.gate_proj",
        "transformer.word_embeddings": "model.embed_tokens",
        **under(LAYER, THEIR_LAYER, layer),
        "transformer.final_layernorm": "model.norm",
        "mixins.lm.lm_head": "lm_head",
    }
    return NameMap(
        {**first, **{ours: theirs for ours, theirs in rules.items() if ours not in first}},
        prefix="model.",
        ignored=[THEIR_LAYER + "self_attn.rotary_emb.inv_freq"],
        ties=lm_ties(config),
        implied=implied_frequencies(config),
    )


def gate_name(config: LLaMAConfig) -> str:
    return LAYER + "mlp.dense_h_to_4h_gate" if config.is_gated_mlp else "mixins.mlp.gate_proj.{i}"


def llama_format(
    model_type: str, architecture: str, fields: list[Field | Derived], **options: Any
) -> HuggingFaceFormat:
    """LLaMA's format under another name. Of two `fields` for one setting, the later counts."""
    shared: list[Field | Derived] = [
        *size_fields(32, 4096, 32, 11008, "silu"),
        Field("vocab_size", "vocab_size", 32000),
        Field("max_sequence_length", "max_position_embeddings", 2048),
        Field("hidden_size_per_attention_head", "head_dim", explicit=True),
        Field("layernorm_epsilon", "rms_norm_eps", 1e-6),
        Field("attention_dropout", "attention_dropout", 0.0),
        Field("init_method_std", "initializer_range", 0.02),
        Field("tie_word_embeddings", "tie_word_embeddings", False),
        *token_fields(1, 2),
    ]
    settings = {"is_rotary_emb": True, "is_gated_mlp": True, "use_bias": False} | options.pop("settings", {})
    names, free = options.pop("names", llama_names), ("is_rotary_emb", "is_gated_mlp")
    return HuggingFaceFormat(
        model_type, architecture, [*shared, *fields], names, settings=settings, free=free, **options
    )


def key_heads_field(default: int | None) -> Derived:
    return Derived(
        lambda options: {"num_multi_query_heads": options.get("num_key_value_heads", default) or 0},
        lambda config: {"num_key_value_heads": config.key_heads},
        {"num_key_value_heads": "num_multi_query_heads"},
    )


def bias_fields(**layers: tuple[str, ...]) -> Derived:
    """Each keyword is an option of theirs that is off by default, with the layers that it gives a bias."""

    def read(options: Options) -> dict[str, Any]:
        return {"biased_layers": [name for key in layers if options.get(key) for name in layers[key]] or None}

    return Derived(read, lambda config: {key: config.has_bias(names[0]) for key, names in layers.items()})


class LLaMAModel(FamilyModel):
    config: LLaMAConfig
    config_class = LLaMAConfig
    architecture_defaults: ClassVar[Mapping[str, Any]] = {
        "is_causal": True,
        "hidden_act": "silu",
        "layernorm_type": "rms",
        "use_position_table": False,
    }
    hugging_face = llama_format(
        "llama",
        "LlamaForCausalLM",
        [key_heads_field(None), rotary_fields(10000.0), bias_fields(attention_bias=_ATTENTION, mlp_bias=_MLP)],
    )

    def _add_mixins(self, config: Any) -> None:
        if not config.is_rotary_emb:
            self.add_mixin("rotary", RotaryMixin(config))
        if not config.is_gated_mlp:
            self.add_mixin("mlp", OuterGateMixin(config, "gate_proj", activated=True))
        self._add_window()
        self._add_lm_head("lm")
