"""Attention, masks, norms, rotary positions, the KV cache and chunked log-probabilities, on plain tensors."""

from sat.ops.activations import register_activation
from sat.ops.kv_cache import KVCache
from sat.ops.layernorm import LayerNorm, RMSNorm
from sat.ops.rotary import RotaryEmbedding
from sat.ops.serialized import SerializedEmbedding, SerializedLinear

__all__ = [
    "KVCache",
    "LayerNorm",
    "RMSNorm",
    "RotaryEmbedding",
    "SerializedEmbedding",
    "SerializedLinear",
    "register_activation",
]
