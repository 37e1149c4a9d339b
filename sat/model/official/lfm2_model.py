"""LFM2: LLaMA with a QK norm, in most of whose layers a gated short convolution takes the place of attention."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from sat.checkpoint import Derived, Field, HuggingFaceFormat, NameMap, Options, under
from sat.config import setting
from sat.model.layer_spec import LayerSpec
from sat.model.official.blocks import GatedShortConvolution, QKNormMixin
from sat.model.official.blocks.hf_fields import LAYER, key_heads_field, read_layer_types, rotary_fields, token_fields
from sat.model.official.blocks.hybrid_family import HybridConfig
from sat.model.official.llama_model import HF_LAYER, LLaMALikeConfig, LLaMAModel, llama_names

__all__ = ["LFM2Config", "LFM2Model"]

_ATTENTION, _CONVOLUTION = "full_attention", "conv"


@dataclass(frozen=True, kw_only=True)
class LFM2Config(HybridConfig, LLaMALikeConfig):
    """LFM2's settings. The QK norm must run before the rotation, so rotary positions are always a mixin."""

    conv_kernel_size: int = setting(3, "positions that the convolution reads", low=1)
    conv_bias: bool = setting(False, "biases on the convolution and its projections")

    def __post_init__(self) -> None:
        self.force_fields(is_rotary_emb=False)
        super().__post_init__()


def _read_layers(options: Options) -> dict[str, Any]:
    """Read which layers attend: from `layer_types`, or else from `full_attn_idxs`, or else all."""
    listed = options.get("full_attn_idxs")

    def usual(layer: int) -> str:
        return _ATTENTION if listed is None or layer in listed else _CONVOLUTION

    kinds = read_layer_types(options, 32, usual, (_ATTENTION, _CONVOLUTION))
    return {"attention_layers": [i for i, kind in enumerate(kinds) if kind == _ATTENTION]}


def _write_layers(config: LFM2Config) -> dict[str, Any]:
    return {"layer_types": [_ATTENTION if config.attends(i) else _CONVOLUTION for i in range(config.num_layers)]}


def _read_mlp_size(options: Options) -> dict[str, Any]:
    """Read the MLP's width. Most files give that of an MLP without a gate, of which a gated one has two thirds."""
    size = options.get("block_ff_dim", options.get("intermediate_size", 12288))
    factor, multiple = options.get("block_ffn_dim_multiplier", 1.0), options.get("block_multiple_of", 256)
    if options.get("block_auto_adjust_ff_dim", True):
        size = 2 * size // 3
        if factor is not None:
            size = -(-int(factor * size) // multiple) * multiple
    return {"inner_hidden_size": size}


def _write_mlp_size(config: LFM2Config) -> dict[str, Any]:
    return {"intermediate_size": config.mlp_size, "block_auto_adjust_ff_dim": False}


def _names(config: LFM2Config) -> NameMap:
    layer = {
        "input_layernorm": "operator_norm",
        "attention.dense": "self_attn.out_proj",
        "attention.in_proj": "conv.in_proj",
        "attention.conv": "conv.conv",
        "attention.out_proj": "conv.out_proj",
        "post_attention_layernorm": "ffn_norm",
        "mlp.dense_h_to_4h_gate": "feed_forward.w1",
        "mlp.dense_4h_to_h": "feed_forward.w2",
        "mlp.dense_h_to_4h": "feed_forward.w3",
    }
    norms = {"mixins.qk-norm.query.{i}": "self_attn.q_layernorm", "mixins.qk-norm.key.{i}": "self_attn.k_layernorm"}
    final = {"transformer.final_layernorm": "model.embedding_norm"}
    return llama_names(config, under(LAYER, HF_LAYER, layer) | under("", HF_LAYER, norms) | final)


class LFM2Model(LLaMAModel):
    """The LFM2 and LFM2.5 language models. The layers outside `attention_layers` have a `GatedShortConvolution`."""

    config: LFM2Config
    config_class = LFM2Config
    hugging_face = HuggingFaceFormat(
        "lfm2",
        "Lfm2ForCausalLM",
        [
            Field("num_layers", "num_hidden_layers", 32),
            Field("hidden_size", "hidden_size", 2560),
            Field("num_attention_heads", "num_attention_heads", 32),
            Field("hidden_size_per_attention_head", "head_dim", explicit=True),
            Field("vocab_size", "vocab_size", 65536),
            Field("max_sequence_length", "max_position_embeddings", 128000),
            Field("layernorm_epsilon", "norm_eps", 1e-5),
            Field("init_method_std", "initializer_range", 0.02),
            Field("tie_word_embeddings", "tie_word_embeddings", True, alias="tie_embedding"),
            Field("conv_kernel_size", "conv_L_cache", 3),
            Field("conv_bias", "conv_bias", False),
            key_heads_field(8),
            rotary_fields(1000000.0),
            Derived(_read_layers, _write_layers, {"layer_types": "attention_layers"}),
            Derived(_read_mlp_size, _write_mlp_size, {"intermediate_size": "inner_hidden_size"}),
            *token_fields(1, 2, 0),
        ],
        _names,
        fixed={"block_use_swiglu": True, "use_pos_enc": True},
        settings={"is_gated_mlp": True, "use_bias": False},
    )

    def layer_spec(self, spec: LayerSpec) -> LayerSpec:
        config: Any = spec.config
        if config.attends(spec.layer_id):
            return spec
        mixer = partial(GatedShortConvolution, kernel_size=config.conv_kernel_size, bias=config.conv_bias)
        return spec.replace(mixer=mixer)

    def _add_mixins(self, config: Any) -> None:
        super()._add_mixins(config)
        self.add_mixin("qk-norm", QKNormMixin(config.num_layers, config.head_sizes, config.layernorm_epsilon))
