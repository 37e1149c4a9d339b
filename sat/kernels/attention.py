"""Attention: torch's fused kernel, and our own for dropout on a CPU, where torch's would keep every weight."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.kernels import machine
from sat.kernels.products import is_emulated

_QUERIES = 128
#: Scores in a block, so that it stays near the cache.
_BLOCK = 1 << 20
_MIN_SCORES, _MIN_QUERIES = 1 << 20, 16
#: Dropout compares 16 random bits with a threshold, which is six times as fast as `bernoulli_`.
_LEVELS = 1 << 16
#: The widest head that FlashAttention takes.
_FLASH_WIDTH = 256
#: Given grouped keys on a CPU, torch 2.8 leaves its fused kernel for one that holds every score.
_CPU_FUSES_GROUPS = torch.__version__ >= "2.9"


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float, causal: bool, scale: float
) -> Tensor:
    """`F.scaled_dot_product_attention`, with grouped keys allowed. Every query must see some key."""
    grouped = query.size(1) != key.size(1)
    if not torch.compiler.is_compiling() and query.size(2) >= _MIN_QUERIES and _is_ours(query, key, value, mask):
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
        if 0 < round(rate * _LEVELS) < _LEVELS and _fits_blocks(query, key, value, mask):
            if grouped:
                key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
            plan = _Plan(causal, scale, round(rate * _LEVELS), int(torch.randint(1 << 62, (), device="cpu")))
            mask = None if mask is None else mask.expand(*query.shape[:3], key.size(2))
            return _Blocked.apply(query.to(dtype), key.to(dtype), value.to(dtype), mask, plan)
        if is_emulated(query, dtype):
            mask = mask.float() if mask is not None and mask.is_floating_point() else mask
            with torch.autocast("cpu", enabled=False):
                return attention(query.float(), key.float(), value.float(), mask, rate, causal, scale).to(dtype)
    if query.is_cuda:
        return fused_attention(query, key, value, mask, rate, causal, scale)
    if grouped and query.is_cpu and not _CPU_FUSES_GROUPS:
        key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
        grouped = False
    return F.scaled_dot_product_attention(
        query, key, value, mask, rate, is_causal=causal, scale=scale, enable_gqa=grouped
    )


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float, causal: bool, scale: float
) -> Tensor:
    """SDPA, with its arguments in a form that a fused CUDA kernel accepts. torch's fallback keeps every weight.

    Only FlashAttention takes grouped heads everywhere, and it takes no mask, no fp32 and no wide heads. The
    memory-efficient kernel takes those, if each query head has its own keys and the mask is dense along them.
    """
    heads, groups, is_folded = query.size(1), key.size(1), False
    fits_flash = mask is None and query.dtype is not torch.float32 and value.size(3) == query.size(3) <= _FLASH_WIDTH
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
    if heads != groups and not fits_flash:
        if query.size(2) == 1 and not causal:
            # A group's heads become the queries of one head, so that a decoding step does not copy the cache.
            query, is_folded = query.unflatten(1, (groups, -1)).squeeze(3), True
            if mask is not None and mask.size(1) > 1:
                mask = mask.unflatten(1, (groups, -1)).squeeze(3)
        else:
            key, value = (x.repeat_interleave(heads // groups, 1) for x in (key, value))
    if mask is not None:
        mask = mask.expand(*mask.shape[:-1], key.size(2)).contiguous()
    grouped = query.size(1) != key.size(1)
    output = F.scaled_dot_product_attention(
        query, key, value, mask, rate, is_causal=causal, scale=scale, enable_gqa=grouped
    )
    return output.flatten(1, 2)[:, :, None] if is_folded else output


def _is_ours(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    return machine.RULES.enabled and query.dtype.itemsize <= 4 and machine.are_plain(query, key, value, mask)


def _fits_blocks(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    return (
        query.dim() == key.dim() == 4
        and query.shape[:3].numel() * key.size(2) >= _MIN_SCORES
        and len(query) == len(key)
        and key.shape[:3] == value.shape[:3]
        and query.size(1) % key.size(1) == 0
        and (mask is None or (mask.dim() <= 4 and not mask.requires_grad))
    )


@dataclass(frozen=True)
class _Plan:
    causal: bool
    scale: float
    #: The levels, of `_LEVELS`, that drop a weight.
    dropped: int
    seed: int

    @property
    def gain(self) -> float:
        return _LEVELS / (_LEVELS - self.dropped)

    def blocks(self, query: Tensor, key: Tensor, mask: Tensor | None) -> Iterator[tuple[Any, Any, Tensor, Tensor]]:
        """Each block's index into the queries and into the keys, its weights, and 1 for those that dropout keeps."""
        (batch, heads, queries), keys = query.shape[:3], key.size(2)
        generator = torch.Generator().manual_seed(self.seed)
        future = query.new_full((_QUERIES, _QUERIES), -torch.inf).triu_(1)
        together = max(1, _BLOCK // (min(queries, _QUERIES) * keys))
        for row, head, start in product(range(batch), range(0, heads, together), range(0, queries, _QUERIES)):
            stop = min(start + _QUERIES, queries)
            asking = (row, slice(head, head + together), slice(start, stop))
            seen = (*asking[:2], slice(0, stop if self.causal else keys))
            scores = torch.baddbmm(future[0, 0], query[asking], key[seen].mT, beta=0, alpha=self.scale)
            if self.causal:
                scores[:, :, start:].add_(future[: stop - start, : stop - start])
            elif mask is not None:
                own = _unexpanded(mask[asking])
                scores.add_(torch.where(own, 0.0, -torch.inf) if own.dtype is torch.bool else own)
            # A bias can block a whole row, to which SDPA gives zeros.
            weights = torch._safe_softmax(scores, -1) if mask is not None else scores.softmax(-1)
            yield asking, seen, weights, self._kept(scores, generator)

    def _kept(self, like: Tensor, generator: torch.Generator) -> Tensor:
        bits = like.new_empty(-(-like.numel() // 4), dtype=torch.int64).random_(-(1 << 63), None, generator=generator)
        levels = bits.view(torch.int16)[: like.numel()].view(like.shape)
        return levels.float().ge_(self.dropped - _LEVELS // 2)


def _unexpanded(x: Tensor) -> Tensor:
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


class _Blocked(torch.autograd.Function):
    """Keeps only its inputs. Backward computes the weights again, and draws the same dropout from the seed."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, plan: _Plan) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.plan = plan
        result = _by_position(query, value.size(3))
        with torch.autocast("cpu", enabled=False):
            value = value.float()
            for asking, seen, weights, kept in plan.blocks(query.float(), key.float(), mask):
                result[asking] = torch.bmm(weights.mul_(kept), value[seen]).mul_(plan.gain)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        plan, (*inputs, mask) = ctx.plan, ctx.saved_tensors
        query, key, value = (x.float() for x in inputs)
        of_query, of_key, of_value = (_by_position(x, x.size(3)).zero_() for x in (query, key, value))
        with torch.autocast("cpu", enabled=False):
            upstream = upstream.float() * plan.gain
            for asking, seen, weights, kept in plan.blocks(query, key, mask):
                of_weights = torch.bmm(upstream[asking], value[seen].mT)
                of_value[seen].add_(torch.bmm((weights * kept).mT, upstream[asking]))
                of_scores = torch._softmax_backward_data(of_weights.mul_(kept), weights, -1, weights.dtype)
                of_query[asking].add_(torch.bmm(of_scores, key[seen]), alpha=plan.scale)
                of_key[seen].add_(torch.bmm(of_scores.mT, query[asking]), alpha=plan.scale)
        return of_query, of_key, of_value, None, None


def _by_position(like: Tensor, width: int) -> Tensor:
    """An empty [batch, heads, length, width], laid out as the projections on either side of attention have it."""
    return torch.empty_permuted((*like.shape[:3], width), (0, 2, 1, 3), dtype=like.dtype, device=like.device)
