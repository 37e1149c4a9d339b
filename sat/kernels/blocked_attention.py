"""Attention on a CPU in blocks of queries, from torch's matmuls. The backward pass recomputes each block.

It is for training where torch's fused kernel is missing, as with dropout, or slow, as in bf16 on AMD's CPUs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from sat.kernels import cpu
from sat.torch_private import softmax_gradient

#: The most queries in a block, and the most scores, so that a block stays in or near the CPU's cache.
_QUERIES = 128
_BLOCK = 1 << 20
#: Smaller inputs are left to torch.
_MIN_SCORES = 1 << 20
#: Dropout compares 16 random bits with a threshold, which is six times as fast as `bernoulli_`.
_LEVELS = 1 << 16


def suits_blocks(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, dtype: torch.dtype
) -> bool:
    """Whether `blocked_attention` takes these arguments, and beats torch's kernel for them in `dtype`."""
    if dropout_p:
        is_better = 0 < round(dropout_p * _LEVELS) < _LEVELS
    else:
        trains_in_bf16 = dtype is torch.bfloat16 and query.requires_grad and cpu.RULES.bf16_blocks
        is_better = trains_in_bf16 and mask is None and query.size(2) >= 2 * _QUERIES
    return is_better and (
        query.dim() == key.dim() == 4
        and query.shape[:3].numel() * key.size(2) >= _MIN_SCORES
        and len(query) == len(key)
        and key.shape[:3] == value.shape[:3]
        and query.size(1) % key.size(1) == 0
        and (mask is None or (mask.dim() <= 4 and not mask.requires_grad))
    )


def blocked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, scale: float
) -> Tensor:
    """Compute SDPA for queries [b, n, s, d] and keys and values [b, g, t, d], saving only those for backward."""
    seed = int(torch.randint(1 << 62, (), device="cpu")) if dropout_p else 0
    is_bf16 = query.dtype is torch.bfloat16 and cpu.RULES.bf16_blocks
    plan = _Plan(causal, scale, round(dropout_p * _LEVELS), seed, torch.bfloat16 if is_bf16 else torch.float32)
    if mask is not None:
        mask = _by_key_head(mask.expand(*query.shape[:3], key.size(2)), key)
    output = _BlockedAttention.apply(_by_key_head(query, key), key, value, mask, plan)
    return output.transpose(2, 3).flatten(1, 2)


def _by_key_head(x: Tensor, key: Tensor) -> Tensor:
    """View [b, n, s, ...] as [b, g, s, n / g, ...], so that the heads which share keys are rows of one matmul."""
    return x.unflatten(1, (key.size(1), -1)).transpose(2, 3)


@dataclass(frozen=True)
class _Plan:
    """Cuts one attention call into blocks, and draws their dropout from a seed so that backward can repeat it."""

    causal: bool
    scale: float
    #: The dropout probability, in units of 1 / `_LEVELS`.
    dropped: int
    seed: int
    #: The type of the matmuls.
    dtype: torch.dtype

    @property
    def gain(self) -> float:
        """The factor by which dropout scales the weights that it keeps."""
        return _LEVELS / (_LEVELS - self.dropped)

    def prepare(self, x: Tensor, factor: float = 1.0) -> Tensor:
        """Return `x * factor` as the matmuls take it."""
        x = x.to(self.dtype).contiguous()
        return x if factor == 1 else x * factor

    def blocks(self, query: Tensor, key: Tensor, mask: Tensor | None) -> Iterator[tuple[Any, Any, Tensor, Any]]:
        """Yield each block's index into the queries, its index into the keys, its weights, and any dropout mask."""
        batch, heads, queries, sharing = query.shape[:4]
        keys = key.size(2)
        generator = torch.Generator().manual_seed(self.seed)
        causal_bias = query.new_full((_QUERIES, _QUERIES), -torch.inf).triu_(1)[:, None]
        heads_per_block = max(1, _BLOCK // (min(queries, _QUERIES) * sharing * keys))
        for row, head, start in product(range(batch), range(0, heads, heads_per_block), range(0, queries, _QUERIES)):
            stop = min(start + _QUERIES, queries)
            query_index = (row, slice(head, head + heads_per_block), slice(start, stop))
            key_index = (*query_index[:2], slice(0, stop if self.causal else keys))
            scores = torch.bmm(query[query_index].flatten(1, 2), key[key_index].mT)
            by_query = scores.unflatten(1, (-1, sharing))
            if self.causal:
                by_query[..., start:].add_(causal_bias[: stop - start, :, : stop - start])
            elif mask is not None:
                own = _unexpanded(mask[query_index])
                by_query.add_(torch.where(own, 0.0, -torch.inf) if own.dtype is torch.bool else own)
            if mask is None:
                weights = scores.softmax(-1)
            else:  # a bias can block a whole row, to which SDPA gives zeros
                is_open = scores.amax(-1, keepdim=True) != -torch.inf
                weights = scores.masked_fill_(~is_open, 0).softmax(-1) * is_open
            yield query_index, key_index, weights, self._dropout_mask(scores, generator) if self.dropped else None

    def _dropout_mask(self, like: Tensor, generator: torch.Generator) -> Tensor:
        bits = like.new_empty(-(-like.numel() // 4), dtype=torch.int64).random_(-(1 << 63), None, generator=generator)
        levels = bits.view(torch.int16)[: like.numel()].view(like.shape)
        return levels.float().ge_(self.dropped - _LEVELS // 2).to(like.dtype)


def _unexpanded(x: Tensor) -> Tensor:
    """Undo `expand`: give each dimension that has the stride 0 the size 1."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


class _BlockedAttention(torch.autograd.Function):
    """Its queries, mask and result are laid out by `_by_key_head`."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, plan: _Plan) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.plan = plan
        result = _empty_position_major((*query.shape[:4], value.size(3)), query.dtype)
        query, key, value = plan.prepare(query, plan.scale), plan.prepare(key), plan.prepare(value, plan.gain)
        with torch.autocast("cpu", enabled=False):
            for query_index, key_index, weights, kept in plan.blocks(query, key, mask):
                block = torch.bmm(weights if kept is None else weights.mul_(kept), value[key_index])
                result[query_index] = block.unflatten(1, (-1, query.size(3)))
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        plan = ctx.plan
        query, key, value, mask = ctx.saved_tensors
        grad_query = _empty_position_major(query.shape, plan.dtype)
        grad_key, grad_value = (torch.zeros(x.shape, dtype=torch.float32, device="cpu") for x in (key, value))
        query, key, value = plan.prepare(query, plan.scale), plan.prepare(key), plan.prepare(value)
        grad_output = plan.prepare(grad_output, plan.gain)
        with torch.autocast("cpu", enabled=False):
            for query_index, key_index, weights, kept in plan.blocks(query, key, mask):
                grad = grad_output[query_index].flatten(1, 2).contiguous()
                grad_value[key_index].add_(torch.bmm((weights if kept is None else weights * kept).mT, grad))
                grad_weights = torch.bmm(grad, value[key_index].mT)
                grad_scores = softmax_gradient(grad_weights if kept is None else grad_weights.mul_(kept), weights)
                grad_query[query_index] = torch.bmm(grad_scores, key[key_index]).unflatten(1, (-1, query.size(3)))
                grad_key[key_index].add_(torch.bmm(grad_scores.mT, query[query_index].flatten(1, 2)))
        return grad_query.mul_(plan.scale), grad_key, grad_value, None, None


def _empty_position_major(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return an empty [b, g, s, n / g, d] whose memory is ordered by position, as the projections need."""
    return torch.empty_permuted(shape, (0, 2, 1, 3, 4), dtype=dtype, device="cpu")
