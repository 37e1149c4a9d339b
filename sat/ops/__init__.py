"""The operations that a transformer is built from, on plain tensors: attention, masks, the KV cache, norms and more."""

from sat.ops.activations import register_activation
from sat.ops.biases import alibi_bias, lazy_bias, relative_bias, with_bias
from sat.ops.cross_layer import shared_keys
from sat.ops.delta_rule import chunked_delta_rule, delta_rule_step
from sat.ops.kv_cache import KVCache
from sat.ops.layernorm import Fp32RMSNorm, LayerNorm, OffsetRMSNorm, RMSNorm, register_norm
from sat.ops.masks import last_queries, with_prefix, with_window
from sat.ops.rotary import RotaryEmbedding
from sat.ops.scores import soft_cap
from sat.ops.sequence_share import SequenceShare, share_in, whole_length
from sat.ops.serialized import SerializedEmbedding, SerializedLinear
from sat.ops.short_conv import causal_conv

__all__ = [
    "Fp32RMSNorm",
    "KVCache",
    "LayerNorm",
    "OffsetRMSNorm",
    "RMSNorm",
    "RotaryEmbedding",
    "SequenceShare",
    "SerializedEmbedding",
    "SerializedLinear",
    "alibi_bias",
    "causal_conv",
    "chunked_delta_rule",
    "delta_rule_step",
    "last_queries",
    "lazy_bias",
    "register_activation",
    "register_norm",
    "relative_bias",
    "share_in",
    "shared_keys",
    "soft_cap",
    "whole_length",
    "with_bias",
    "with_prefix",
    "with_window",
]
