"""A QK norm that spans all heads of a layer, and so needs a sum over the ranks under tensor parallelism."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sat.errors import MixinError
from sat.hooks import pre_cache
from sat.model.edits import Editor
from sat.model.layers import head_shapes
from sat.model.mixin import BaseMixin
from sat.mpu.collectives import copy_to_model_parallel_region, reduce_from_model_parallel_region
from sat.mpu.sharded import ShardedModule
from sat.ops.precision import at_least_fp32
from sat.sharding import ShardSpec


class _HeadGains(ShardedModule):
    """A gain for each element of each head, in one vector that is sharded by head."""

    cacheable = supports_packing = supports_sequence_parallelism = True
    weight: nn.Parameter

    def __init__(self, heads: int, head_size: int) -> None:
        super().__init__()
        width = heads * head_size
        self.register_sharded("weight", torch.ones(width), ShardSpec(0, (width,), head_size))

    def forward(self, x: Tensor) -> Tensor:
        """Multiply this rank's heads [batch, heads, length, head size] by their gains."""
        return x * self.weight.view(-1, 1, x.size(-1))


class CrossHeadQKNormMixin(BaseMixin):
    """Applies one RMS norm to all heads of a token's queries, and one to all heads of its keys, as OLMo 2 does.

    `QKNormMixin` normalises each head alone. Here the heads keep their relative sizes, and each has its own gains.
    `heads` and `key_heads` count over all tensor-parallel ranks.
    """

    is_backbone = cacheable = supports_packing = supports_parallelism = ignores_weights = True
    supports_sequence_parallelism = True

    def __init__(self, num_layers: int, heads: int, key_heads: int, head_size: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.heads, self.key_heads, self.head_size, self.eps = heads, key_heads, head_size, eps
        self.query = nn.ModuleList(_HeadGains(heads, head_size) for _ in range(num_layers))
        self.key = nn.ModuleList(_HeadGains(key_heads, head_size) for _ in range(num_layers))

    def attach(self, edit: Editor) -> None:
        layers = self.transformer.layers
        for layer_id, (size, key_heads) in head_shapes(self.transformer).items():
            needed = (len(layers), layers[layer_id].config.num_attention_heads, key_heads, size)
            if needed != (len(self.query), self.heads, self.key_heads, self.head_size):
                raise MixinError(f"Layer {layer_id} of this model needs CrossHeadQKNormMixin{needed}.")

    @pre_cache
    def attention_fn(self, q: Tensor, k: Tensor, *args: Any, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        if kw_args.get("cross_attention"):
            return old_impl(q, k, *args, **kw_args)
        group, layer_id = self.parallel_group, kw_args["layer_id"]
        exact_q, exact_k = at_least_fp32(q), at_least_fp32(k)
        squares = torch.stack([x.square().mean((1, 3), keepdim=True) for x in (exact_q, exact_k)])
        if group.size > 1:
            # Every rank's heads use the total, so its gradient is a sum over the ranks too.
            total = copy_to_model_parallel_region(reduce_from_model_parallel_region(squares, group), group)
            squares = total / group.size
        q_scale, k_scale = (squares + self.eps).rsqrt()
        q = self.query[layer_id](exact_q * q_scale).to(q.dtype)
        k = self.key[layer_id](exact_k * k_scale).to(k.dtype)
        return old_impl(q, k, *args, **kw_args)
