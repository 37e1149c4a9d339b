"""Qwen3.5's text model: Gated DeltaNet in three layers of four and gated attention in the fourth, with 1 + w norms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from sat.checkpoint import (
    Concat,
    Derived,
    Field,
    HuggingFaceFormat,
    Multimodal,
    NameMap,
    Options,
    prediction_layers,
    under,
)
from sat.config import setting
from sat.model.layer_spec import LayerSpec
from sat.model.official.blocks import GatedAttention, GatedDeltaNet, QKNormMixin
from sat.model.official.blocks.hf_fields import (
    LAYER,
    bias_fields,
    key_heads_field,
    read_layer_types,
    rotary_fields,
    size_fields,
    token_fields,
)
from sat.model.official.blocks.hybrid_family import HybridConfig
from sat.model.official.llama_model import HF_LAYER, LLaMALikeConfig, LLaMAModel, llama_format, llama_names

__all__ = ["Qwen3_5Config", "Qwen3_5Model"]

_ATTENTION, _LINEAR = "full_attention", "linear_attention"


@dataclass(frozen=True, kw_only=True)
class Qwen3_5Config(HybridConfig, LLaMALikeConfig):
    """Qwen3.5's settings. The QK norm must run before the rotation, so rotary positions are always a mixin."""

    linear_num_value_heads: int = setting(32, "heads of a DeltaNet layer", low=1)
    linear_num_key_heads: int = setting(16, "query/key heads of a DeltaNet layer", low=1)
    linear_key_head_dim: int = setting(128, "size of a DeltaNet's queries and keys", low=1)
    linear_value_head_dim: int = setting(128, "size of a DeltaNet's values", low=1)
    linear_conv_kernel_dim: int = setting(4, "positions that a DeltaNet's convolution reads", low=1)

    def __post_init__(self) -> None:
        self.force_fields(is_rotary_emb=False)
        super().__post_init__()


def _layer_fields(layers: int) -> Derived:
    """Return the field for which layers attend: `layer_types`, or else the last of each `full_attention_interval`."""

    def read(options: Options) -> dict[str, Any]:
        interval = options.get("full_attention_interval", 4)
        kinds = read_layer_types(
            options, layers, lambda i: _LINEAR if (i + 1) % interval else _ATTENTION, (_ATTENTION, _LINEAR)
        )
        return {"attention_layers": [i for i, kind in enumerate(kinds) if kind == _ATTENTION]}

    def write(config: Qwen3_5Config) -> dict[str, Any]:
        return {"layer_types": [_ATTENTION if config.attends(i) else _LINEAR for i in range(config.num_layers)]}

    return Derived(read, write, {"layer_types": "attention_layers"})


def _read_output_gate(options: Options) -> dict[str, Any]:
    if options.get("output_gate_type") not in (None, "silu", "swish"):
        options.refuse("output_gate_type")
    return {}


def qwen3_5_names(config: Qwen3_5Config, projections: tuple[str, ...] = ("qkv", "z", "b", "a")) -> NameMap:
    """Return the map of tensor names. `projections` are the endings of the DeltaNet's `in_proj_` layers."""
    same = ("A_log", "dt_bias", "norm", "out_proj", *(f"in_proj_{ending}" for ending in projections))
    delta_net = {name: name for name in same} | {"conv": "conv1d"}
    rows = (2 * config.num_attention_heads, config.key_heads, config.key_heads)
    attention = {
        LAYER + "attention.query_key_value": Concat("q_proj", "k_proj", "v_proj", ratios=rows),
        "mixins.qk-norm.query.{i}": "q_norm",
        "mixins.qk-norm.key.{i}": "k_norm",
    }
    rules = under(LAYER + "attention.", HF_LAYER + "linear_attn.", delta_net)
    return llama_names(config, rules | under("", HF_LAYER + "self_attn.", attention))


def qwen3_5_format(
    model_type: str, architecture: str, fields: list[Field | Derived], *, layers: int, **options: Any
) -> HuggingFaceFormat:
    """Return the format of a family that is built like Qwen3.5. `layers` is its default depth. See `llama_format`."""
    shared: list[Field | Derived] = [
        Field("vocab_size", "vocab_size", 248320),
        Field("max_sequence_length", "max_position_embeddings", 32768),
        Field("hidden_size_per_attention_head", "head_dim", 256, explicit=True),
        Field("linear_num_value_heads", "linear_num_value_heads", 32),
        Field("linear_num_key_heads", "linear_num_key_heads", 16),
        Field("linear_key_head_dim", "linear_key_head_dim", 128),
        Field("linear_value_head_dim", "linear_value_head_dim", 128),
        Field("linear_conv_kernel_dim", "linear_conv_kernel_dim", 4),
        rotary_fields(10000.0, 0.25, head_size=256, unused_keys=("mrope_section", "mrope_interleaved")),
        bias_fields(attention_bias=("query_key_value", "dense")),
        _layer_fields(layers),
        Derived(_read_output_gate, lambda config: {}),
        *token_fields(None, None),
    ]
    family = llama_format(model_type, architecture, [*shared, *fields], **options)
    return replace(family, fixed={"attn_output_gate": True, **family.fixed}, left_out=prediction_layers)


class Qwen3_5Model(LLaMAModel):
    """The text model of Qwen3.5. Its `attention_layers` have `GatedAttention`, and the others a `GatedDeltaNet`."""

    config: Qwen3_5Config
    config_class = Qwen3_5Config
    architecture_defaults: ClassVar[Mapping[str, Any]] = {
        **LLaMAModel.architecture_defaults,
        "layernorm_type": "offset_rms",
    }
    hugging_face = replace(
        qwen3_5_format(
            "qwen3_5_text",
            "Qwen3_5ForCausalLM",
            [*size_fields(32, 4096, 16, 12288, "silu"), key_heads_field(4)],
            layers=32,
            names=qwen3_5_names,
        ),
        inside=[Multimodal("qwen3_5", towers=("visual",), causal_lm_has_towers=False)],
    )
    #: The token mixer of the layers that do not attend.
    delta_net_class: ClassVar[type[GatedDeltaNet]] = GatedDeltaNet

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        config: Any = spec.config
        if config.attends(spec.layer_id):
            return spec.replace(mixer=GatedAttention)
        mixer = partial(
            self.delta_net_class,
            heads=config.linear_num_value_heads,
            key_heads=config.linear_num_key_heads,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
            kernel_size=config.linear_conv_kernel_dim,
        )
        return spec.replace(mixer=mixer)

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        norm = QKNormMixin(config.num_layers, config.head_sizes, config.layernorm_epsilon, norm="offset_rms")
        self.add_mixin("qk-norm", norm)
