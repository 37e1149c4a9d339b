"""Self attention whose output passes through a sigmoid gate, as in Qwen3-Next and Qwen3.5."""

from typing import Any

from torch import Tensor

from sat.model.layers import SelfAttention


class GatedAttention(SelfAttention):
    """Multiplies each head's output by a sigmoid gate, which the token computes together with its query.

    In `query_key_value`, each head's gate follows its query, and so is a part of "q" to LoRA. Hooks at `attention_fn`
    see the usual queries, keys and values.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True
    vectors_per_query = 2

    @property
    def stride(self) -> list[int]:
        """How the fused projection splits into queries with their gates, K and V, in this rank's heads."""
        heads = self.num_attention_heads_per_partition
        key_heads = self.num_multi_query_heads_per_partition or heads
        return [2 * heads, key_heads, key_heads]

    def compute(self, hidden_states: Tensor, mask: Tensor, **kw_args: Any) -> Tensor:
        fused = self.query_key_value(hidden_states).unflatten(-1, (-1, self.hidden_size_per_attention_head))
        pairs, key, value = fused.split_with_sizes(self.stride, 2)
        query, gate = pairs.unflatten(2, (-1, 2)).unbind(3)
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        rotary = self._rotary()
        if rotary is not None:
            query, key = rotary(query, key, kw_args["position_ids"])
        return self._attend(query, key, value, mask, kw_args, gate=gate.sigmoid().flatten(2))
