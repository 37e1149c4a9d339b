"""T5 and Flan-T5: an encoder-decoder with RMS norms, no biases, and relative positions as an attention bias."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from sat.checkpoint import ACTIVATION_NAMES, Concat, Derived, Field, HuggingFaceFormat, NameMap, Options, under
from sat.checkpoint.hf_names import Rules
from sat.config import setting
from sat.errors import ConfigError
from sat.hooks import non_conflict, pre_cache, tokenwise
from sat.model.mixin import BaseMixin
from sat.model.official.blocks import LMHeadMixin
from sat.model.official.blocks.hf_fields import LAYER, WORDS, token_fields
from sat.model.official.blocks.mlp import OuterGateMixin
from sat.model.official.encoder_decoder_model import EncoderDecoderConfig, EncoderDecoderModel
from sat.model.output import ModelOutput
from sat.mpu.eval_mode import Dropout
from sat.mpu.sharded import ShardedModule
from sat.ops import relative_bias, with_bias
from sat.sharding import ShardSpec

__all__ = ["T5Config", "T5Model"]


@dataclass(frozen=True, kw_only=True)
class T5Config(EncoderDecoderConfig):
    """T5's settings: the buckets of its position bias, its gated MLP, and whether its head is tied."""

    max_sequence_length: int = setting(0, "context length (0: any)", low=0)
    layernorm_epsilon: float = setting(1e-6, "epsilon of every norm", low=0)
    eos_token_id: int | tuple[int, ...] | None = setting(1, "tokens that end generation", flag=False)
    pad_token_id: int | None = setting(0, "token that fills finished rows", flag=False)
    decoder_start_token_id: int | None = setting(0, "the decoder's first token", low=0)
    relative_attention_num_buckets: int = setting(32, "buckets of distances", low=4, high=1 << 16)
    relative_attention_max_distance: int = setting(128, "the distance from which all share a bucket", low=2)
    gated_gelu_mlp: bool = setting(False, "a gated MLP whose linear branch lives in a mixin")
    no_share_embeddings: bool = setting(False, "give the head a matrix of its own")
    scale_decoder_outputs: bool | None = setting(None, "divide by the root of the width (default: if tied)", flag=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.force_fields(
            use_bias=False, hidden_act=self.hidden_act or ("gelu_tanh" if self.gated_gelu_mlp else "relu")
        )
        # Both settings add the same gate, stored in different places, so only one may be on.
        self.force_fields(is_gated_mlp=self.is_gated_mlp and not self.gated_gelu_mlp)
        if self.relative_attention_max_distance <= self.relative_attention_num_buckets // 2:
            raise ConfigError("relative_attention_max_distance must be over half of relative_attention_num_buckets.")

    @property
    def scales_output(self) -> bool:
        """Whether the decoder's output is divided by the square root of its width before the head."""
        return not self.no_share_embeddings if self.scale_decoder_outputs is None else self.scale_decoder_outputs

    def spelt_out(self) -> dict[str, Any]:
        own = {"scale_decoder_outputs": self.scales_output, "is_gated_mlp": self.is_gated_mlp or self.gated_gelu_mlp}
        return super().spelt_out() | own


class T5AttentionMixin(BaseMixin):
    """Adds T5's relative position bias to self attention, and leaves all attention scores unscaled.

    The bias is learnt for each head and each bucket of distances. One table serves every layer.
    """

    is_backbone = cacheable = True

    def __init__(
        self, buckets: int, heads: int, max_distance: int, bidirectional: bool, init_std: float = 0.02
    ) -> None:
        super().__init__()
        self.buckets, self.max_distance, self.bidirectional = buckets, max_distance, bidirectional
        self.relative_attention_bias: Any = ShardedModule()
        table = init_std * torch.randn(buckets, heads)
        self.relative_attention_bias.register_sharded("weight", table, ShardSpec(1, (heads,)))

    @pre_cache
    def attention_fn(self, q: Tensor, *args: Any, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        if not kw_args.get("cross_attention"):
            queries, keys = q.size(2), kw_args["key_positions"].size(1)
            # The bias is the same along each diagonal, so it is looked up once for each.
            diagonals = self.relative_attention_bias.weight[
                self._bucket(torch.arange(1 - keys, queries, device=q.device))
            ]
            kw_args = with_bias(kw_args, relative_bias(diagonals.T, queries))
        return old_impl(q, *args, **kw_args | {"scaling_attention_score": False})

    def _bucket(self, offsets: Tensor) -> Tensor:
        """Map key-minus-query offsets to buckets. Near offsets get one each, and far ones share logarithmic buckets."""
        count = self.buckets // 2 if self.bidirectional else self.buckets
        distance = offsets.abs() if self.bidirectional else (-offsets).clamp(min=0)
        near = count // 2
        share = (distance.clamp(min=near).float() / near).log() / math.log(self.max_distance / near)
        bucket = torch.where(distance < near, distance, (near + (share * (count - near)).long()).clamp(max=count - 1))
        return bucket + count * (offsets > 0) if self.bidirectional else bucket


class T5OutputMixin(BaseMixin):
    """Applies dropout and then a constant scale to the final hidden states, before the head."""

    is_backbone = cacheable = supports_parallelism = True

    def __init__(self, dropout: float, scale: float = 1.0) -> None:
        super().__init__()
        self.dropout, self.scale = Dropout(dropout), scale

    @non_conflict
    @tokenwise
    def final_forward(self, hidden_states: Tensor, old_impl: Callable[..., Any], **kw_args: Any) -> Any:
        hidden_states = self.dropout(hidden_states)
        return old_impl(hidden_states if self.scale == 1 else hidden_states * self.scale, **kw_args)


_BLOCK = "block.{i}.layer."
_CROSS = {
    "post_cross_attention_layernorm": "layer_norm",
    "cross_attention.query": "EncDecAttention.q",
    "cross_attention.key_value": Concat("EncDecAttention.k", "EncDecAttention.v"),
    "cross_attention.dense": "EncDecAttention.o",
}


def _stack_rules(config: Any, mlp: str) -> Rules:
    """Return the name rules of the encoder or the decoder. `mlp` is the MLP's index within a Hugging Face block."""
    attention = {
        "input_layernorm": "layer_norm",
        "attention.query_key_value": Concat(*(f"SelfAttention.{letter}" for letter in "qkv")),
        "attention.dense": "SelfAttention.o",
    }
    inputs = {LAYER + "mlp.dense_h_to_4h": "wi"}
    if config.is_gated_mlp:
        inputs = {LAYER + "mlp.dense_h_to_4h_gate": "wi_0", LAYER + "mlp.dense_h_to_4h": "wi_1"}
    elif config.gated_gelu_mlp:
        inputs = {LAYER + "mlp.dense_h_to_4h": "wi_0", "mixins.gated-mlp.gated_h_to_4h_list.{i}": "wi_1"}
    return {
        "mixins.t5-attention.relative_attention_bias": "block.0.layer.0.SelfAttention.relative_attention_bias",
        **under(LAYER, _BLOCK + "0.", attention),
        LAYER + "post_attention_layernorm": f"{_BLOCK}{mlp}.layer_norm",
        **under("", f"{_BLOCK}{mlp}.DenseReluDense.", {**inputs, LAYER + "mlp.dense_4h_to_h": "wo"}),
        "transformer.final_layernorm": "final_layer_norm",
    }


def _names(config: Any) -> NameMap:
    copies = ["encoder.embed_tokens", "decoder.embed_tokens"]
    head = "decoder.mixins.t5-final.lm_head"
    if not config.no_share_embeddings:
        copies.append("lm_head")
        head = "decoder.transformer.lm_head"
    return NameMap(
        {
            "encoder.transformer.word_embeddings": "shared",
            **under("encoder.", "encoder.", _stack_rules(config, "1")),
            **under("decoder.", "decoder.", {**_stack_rules(config, "2"), **under(LAYER, _BLOCK + "1.", _CROSS)}),
            head: "lm_head",
        },
        # The first T5 files hold a table for cross attention that was never used.
        ignored=["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias"],
        copies={f"{name}.weight": "shared.weight" for name in copies},
        ties=dict.fromkeys(["decoder." + WORDS, "decoder.transformer.lm_head.weight"], "encoder." + WORDS),
    )


def _read_mlp(options: Options) -> dict[str, Any]:
    kind = options.get("feed_forward_proj", "relu")
    activation = options.get("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    if activation not in ACTIVATION_NAMES:
        options.refuse("dense_act_fn" if options.get("dense_act_fn") else "feed_forward_proj")
    is_gated = options.get("is_gated_act", kind.startswith("gated-"))
    return {"hidden_act": ACTIVATION_NAMES.get(activation), "is_gated_mlp": is_gated}


def _write_mlp(config: Any) -> dict[str, Any]:
    is_gated, activation = config.is_gated_mlp or config.gated_gelu_mlp, config.hidden_act
    name = next((hf_name for hf_name, sat_name in ACTIVATION_NAMES.items() if sat_name == activation), "relu")
    kind = name
    if is_gated:
        kind = "gated-gelu" if name == "gelu_new" else f"gated-{name}"
    return {"feed_forward_proj": kind, "dense_act_fn": name, "is_gated_act": is_gated}


def _read_head(options: Options) -> dict[str, Any]:
    """Read whether the head has its own matrix. transformers 5 marks every T5 as tied, so the tensors must tell."""
    tied, scales = options.get("tie_word_embeddings", True), options.get("scale_decoder_outputs")
    if scales is None:  # written by transformers 4
        return {"no_share_embeddings": not tied, "scale_decoder_outputs": tied}
    has_head = options.stores("lm_head.weight", not (tied and scales))
    return {"no_share_embeddings": has_head, "scale_decoder_outputs": scales}


def _write_head(config: Any) -> dict[str, Any]:
    return {"tie_word_embeddings": not config.no_share_embeddings, "scale_decoder_outputs": config.scales_output}


_FORMAT = HuggingFaceFormat(
    "t5",
    "T5ForConditionalGeneration",
    [
        Field("num_layers", "num_layers", 6, alias="num_hidden_layers"),
        Field("dec_num_layers", "num_decoder_layers", explicit=True),
        Field("hidden_size", "d_model", 512, alias="hidden_size"),
        Field("num_attention_heads", "num_heads", 8, alias="num_attention_heads"),
        Field("hidden_size_per_attention_head", "d_kv", 64, alias="head_dim", explicit=True),
        Field("inner_hidden_size", "d_ff", 2048, explicit=True),
        Field("vocab_size", "vocab_size", 32128),
        Field("relative_attention_num_buckets", "relative_attention_num_buckets", 32),
        Field("relative_attention_max_distance", "relative_attention_max_distance", 128),
        Field("layernorm_epsilon", "layer_norm_epsilon", 1e-6),
        *(Field(f"{place}_dropout", "dropout_rate", 0.1) for place in ("attention", "activation", "hidden")),
        Field("decoder_start_token_id", "decoder_start_token_id", 0),
        *token_fields(None, 1, 0),
        Derived(_read_mlp, _write_mlp, {"feed_forward_proj": "hidden_act"}),
        Derived(_read_head, _write_head),
    ],
    _names,
    fixed={"is_encoder_decoder": True},
    settings={"max_sequence_length": 0},
    free=["max_sequence_length", "dec_max_sequence_length", "gated_gelu_mlp"],
)


class T5Model(EncoderDecoderModel):
    """The T5 and Flan-T5 text-to-text models, with the parts `encoder` and `decoder`."""

    cacheable = True
    config: T5Config
    config_class = T5Config
    architecture_defaults: ClassVar[Mapping[str, Any]] = {"layernorm_type": "rms", "use_position_table": False}
    hugging_face = _FORMAT

    def __init__(self, args: Any, params_dtype: torch.dtype = torch.float, **kwargs: Any) -> None:
        super().__init__(args, params_dtype=params_dtype, **kwargs)
        config = self.config
        for side in (self.encoder, self.decoder):
            own, is_encoder = side.config, side is self.encoder
            sizes = (
                config.relative_attention_num_buckets,
                own.num_attention_heads,
                config.relative_attention_max_distance,
            )
            side.add_mixin("t5-attention", T5AttentionMixin(*sizes, is_encoder, config.init_method_std))
            if config.gated_gelu_mlp:
                side.add_mixin("gated-mlp", OuterGateMixin(own, "gated_h_to_4h_list", activated=False))
            scale = own.hidden_size**-0.5 if config.scales_output and not is_encoder else 1.0
            side.add_mixin("t5-output", T5OutputMixin(config.hidden_dropout, scale))
        if config.no_share_embeddings:
            self.decoder.add_mixin("t5-final", LMHeadMixin.for_model(self.decoder.config))

    def forward(self, enc_input_ids: Any = None, dec_input_ids: Any = None, **kw_args: Any) -> ModelOutput:  # type: ignore[override]
        """Run `EncoderDecoderModel.forward`. T5's positions are relative, so it takes no position ids."""
        return super().forward(enc_input_ids, None, dec_input_ids, None, **kw_args)
