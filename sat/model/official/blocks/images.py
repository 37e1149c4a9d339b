"""What image towers and their connectors are made of: pooling by attention, and the pixel shuffle."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sat.hooks import hook
from sat.model.mixin import BaseMixin
from sat.model.mixins.heads import apply_in_own_type, new_linear
from sat.ops.activations import get_activation
from sat.ops.layernorm import LayerNorm


class AttentionPoolingMixin(BaseMixin):
    """Adds the side head "pooled" [batch, hidden]: a learnt query attends to all real tokens, and an MLP follows.

    This is how SigLIP reads an image, which has no class token there.
    """

    is_backbone = supports_parallelism = True

    def __init__(
        self, hidden_size: int, num_heads: int, inner_size: int, activation: str = "gelu_tanh", eps: float = 1e-6
    ) -> None:
        super().__init__()
        self.num_heads, self.activation = num_heads, get_activation(activation)
        std = hidden_size**-0.5
        self.probe = nn.Parameter(std * torch.randn(1, 1, hidden_size))
        #: The projections of the query, the keys and the values, in that order.
        self.projection_weight = nn.Parameter(std * torch.randn(3 * hidden_size, hidden_size))
        self.projection_bias = nn.Parameter(torch.zeros(3 * hidden_size))
        self.dense = new_linear(hidden_size, hidden_size, std=std)
        self.layernorm = LayerNorm(hidden_size, eps=eps)
        self.up = new_linear(hidden_size, inner_size, std=std)
        self.down = new_linear(inner_size, hidden_size, std=inner_size**-0.5)

    @hook
    def head_forward(self, hidden_states: Tensor, **kw_args: Any) -> dict[str, Tensor]:
        states, real = hidden_states.to(self.probe.dtype), kw_args["real_tokens"]
        inputs = (self.probe.expand(len(states), -1, -1), states, states)
        q, k, v = (
            F.linear(x, weight, bias).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
            for x, weight, bias in zip(
                inputs, self.projection_weight.chunk(3), self.projection_bias.chunk(3), strict=True
            )
        )
        attended = F.scaled_dot_product_attention(q, k, v, None if real is None else real[:, None, None])
        pooled = apply_in_own_type(self.dense, attended.flatten(1))
        return {"pooled": pooled + self.down(self.activation(self.up(self.layernorm(pooled))))}


def pixel_shuffle(patches: Tensor, factor: int) -> Tensor:
    """Join each block of `factor` x `factor` patches of a square image into one token, as wide as all of them.

    `patches` [batch, side * side, width] become [batch, (side / factor) ** 2, factor ** 2 * width], both row by row.
    """
    batch, count, width = patches.shape
    blocks = math.isqrt(count) // factor
    grid = patches.reshape(batch, blocks, factor, blocks, factor, width)
    return grid.transpose(2, 3).reshape(batch, blocks * blocks, factor * factor * width)
