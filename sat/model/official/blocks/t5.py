"""The mixins of T5."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sat.hooks import non_conflict, pre_cache, tokenwise
from sat.model.mixin import BaseMixin
from sat.mpu.mode import Dropout
from sat.mpu.sharded import ShardedModule
from sat.ops import relative_bias, with_bias
from sat.sharding import ShardSpec


class T5AttentionMixin(BaseMixin):
    """Unscaled scores, with a learnt bias for each head and bucket of distances. One table serves every layer."""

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
        """Near keys have a bucket each, and far ones share buckets that widen with the distance."""
        count = self.buckets // 2 if self.bidirectional else self.buckets
        distance, near = offsets.abs() if self.bidirectional else (-offsets).clamp(min=0), count // 2
        share = (distance.clamp(min=near).float() / near).log() / math.log(self.max_distance / near)
        bucket = torch.where(distance < near, distance, (near + (share * (count - near)).long()).clamp(max=count - 1))
        return bucket + count * (offsets > 0) if self.bidirectional else bucket


class T5OutputMixin(BaseMixin):
    """Dropout and a scale between the final norm and the head."""

    is_backbone = cacheable = supports_parallelism = True

    def __init__(self, dropout: float, scale: float = 1.0) -> None:
        super().__init__()
        self.dropout, self.scale = Dropout(dropout), scale

    @non_conflict
    @tokenwise
    def final_forward(self, hidden_states: Tensor, old_impl: Callable[..., Any], **kw_args: Any) -> Any:
        hidden_states = self.dropout(hidden_states)
        return old_impl(hidden_states if self.scale == 1 else hidden_states * self.scale, **kw_args)
