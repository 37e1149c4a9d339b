"""Scaled dot-product attention (SDPA) that never keeps the whole matrix of attention weights, where torch's would.

On CUDA it arranges the arguments so that a fused kernel accepts them. On a CPU, where torch has no fused kernel with
dropout, it works in blocks and recomputes them in the backward pass.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.kernels import cpu, native
from sat.kernels.matmul import is_emulated

#: The most queries in a block, and the most scores, so that a block stays in or near the CPU's cache.
_QUERIES = 128
_BLOCK = 1 << 20
#: Smaller inputs are left to torch.
_MIN_SCORES, _MIN_QUERIES = 1 << 20, 16
#: Dropout compares 16 random bits with a threshold, which is six times as fast as `bernoulli_`.
_LEVELS = 1 << 16
#: The widest head that FlashAttention takes.
_FLASH_WIDTH = 256
#: torch's CPU kernel takes 512 keys at a time, so up to there a causal mask saves it no work. Halving the queries does.
_HALVED_LENGTHS = range(384, 513)
#: Given grouped keys on a CPU, torch 2.8 leaves its fused kernel for one that holds every score.
_CPU_FUSES_GROUPS = torch.__version__ >= "2.9"


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, scale: float
) -> Tensor:
    """Compute `F.scaled_dot_product_attention` for queries [b, n, s, d] and keys and values [b, g, t, d].

    There may be fewer key heads g than query heads n. The mask must leave every query at least one key.
    """
    is_step = query.shape[2] == 1 and not (dropout_p or causal)
    if is_step and (result := native.attend(query, key, value, mask, scale)) is not None:
        return result
    grouped = query.size(1) != key.size(1)
    if (
        not torch.compiler.is_compiling()
        and query.size(2) >= _MIN_QUERIES
        and _may_use_own_kernel(query, key, value, mask)
    ):
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
        if 0 < round(dropout_p * _LEVELS) < _LEVELS and _fits_blocks(query, key, value, mask):
            if grouped:
                key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
            plan = _BlockPlan(causal, scale, round(dropout_p * _LEVELS), int(torch.randint(1 << 62, (), device="cpu")))
            mask = None if mask is None else mask.expand(*query.shape[:3], key.size(2))
            return _BlockedAttention.apply(query.to(dtype), key.to(dtype), value.to(dtype), mask, plan)
        if is_emulated(query, dtype):
            mask = mask.float() if mask is not None and mask.is_floating_point() else mask
            with torch.autocast("cpu", enabled=False):
                return attention(query.float(), key.float(), value.float(), mask, dropout_p, causal, scale).to(dtype)
    if query.is_cuda:
        return fused_attention(query, key, value, mask, dropout_p, causal, scale)
    if query.is_cpu and value.size(3) != query.size(3):  # torch's fused kernel takes only one width
        width, wanted = max(query.size(3), value.size(3)), value.size(3)
        query, key, value = (x if x.size(3) == width else F.pad(x, (0, width - x.size(3))) for x in (query, key, value))
        return attention(query, key, value, mask, dropout_p, causal, scale)[..., :wanted]
    if grouped and key.size(1) == query.size(2) == 1 and not causal:
        # The heads become the queries of one head, so that a decoding step reads their shared keys only once.
        mask = mask.transpose(-3, -2) if mask is not None and mask.dim() > 2 else mask
        output = F.scaled_dot_product_attention(query.transpose(1, 2), key, value, mask, dropout_p, scale=scale)
        return output.transpose(1, 2)
    if grouped and query.is_cpu and not _CPU_FUSES_GROUPS:
        key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
        grouped = False
    if causal and _suits_halves(query, key, value, mask, dropout_p):
        return _causal_in_halves(query, key, value, scale)
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal=causal, scale=scale, enable_gqa=grouped
    )


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, scale: float
) -> Tensor:
    """Call SDPA with arguments that a fused CUDA kernel accepts, since torch's fallback keeps every attention weight.

    Only FlashAttention takes grouped heads everywhere, and it takes no mask, no fp32 and no wide heads. The
    memory-efficient kernel takes those, if each query head has its own keys and the mask is dense along them.
    """
    heads, groups = query.size(1), key.size(1)
    is_folded = False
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
        query, key, value, mask, dropout_p, is_causal=causal, scale=scale, enable_gqa=grouped
    )
    return output.flatten(1, 2)[:, :, None] if is_folded else output


def _suits_halves(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float) -> bool:
    if torch.compiler.is_compiling() or mask is not None or dropout_p or not query.requires_grad:
        return False
    is_square = query.size(2) == key.size(2) and query.size(2) in _HALVED_LENGTHS
    return is_square and _may_use_own_kernel(query, key, value, mask)


def _causal_in_halves(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attend causally in two calls, so that the first half of the queries is not scored against the later keys."""
    attend = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=query.size(1) != key.size(1))
    early, late = query.chunk(2, 2)
    half = early.size(2)
    mask = query.new_full((late.size(2), key.size(2)), -torch.inf).triu_(half + 1)
    parts = attend(early, key[:, :, :half], value[:, :, :half], is_causal=True), attend(late, key, value, mask)
    # Joined by position and then by head, as the output projection takes them.
    return torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)


def _may_use_own_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    return cpu.RULES.enabled and query.dtype.itemsize <= 4 and cpu.are_ordinary_tensors(query, key, value, mask)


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
class _BlockPlan:
    """Cuts one attention call into blocks, and draws their dropout from a seed so that backward can repeat it."""

    causal: bool
    scale: float
    #: The dropout probability, in units of 1 / `_LEVELS`.
    dropped: int
    seed: int

    @property
    def gain(self) -> float:
        """The factor by which dropout scales the weights that it keeps."""
        return _LEVELS / (_LEVELS - self.dropped)

    def blocks(self, query: Tensor, key: Tensor, mask: Tensor | None) -> Iterator[tuple[Any, Any, Tensor, Tensor]]:
        """Yield each block's index into the queries, its index into the keys, its weights, and its dropout mask."""
        batch, heads, queries = query.shape[:3]
        keys = key.size(2)
        generator = torch.Generator().manual_seed(self.seed)
        causal_bias = query.new_full((_QUERIES, _QUERIES), -torch.inf).triu_(1)
        heads_per_block = max(1, _BLOCK // (min(queries, _QUERIES) * keys))
        for row, head, start in product(range(batch), range(0, heads, heads_per_block), range(0, queries, _QUERIES)):
            stop = min(start + _QUERIES, queries)
            query_index = (row, slice(head, head + heads_per_block), slice(start, stop))
            key_index = (*query_index[:2], slice(0, stop if self.causal else keys))
            scores = torch.baddbmm(causal_bias[0, 0], query[query_index], key[key_index].mT, beta=0, alpha=self.scale)
            if self.causal:
                scores[:, :, start:].add_(causal_bias[: stop - start, : stop - start])
            elif mask is not None:
                own = _unexpanded(mask[query_index])
                scores.add_(torch.where(own, 0.0, -torch.inf) if own.dtype is torch.bool else own)
            if mask is None:
                weights = scores.softmax(-1)
            else:  # a bias can block a whole row, to which SDPA gives zeros
                is_open = scores.amax(-1, keepdim=True) != -torch.inf
                weights = scores.masked_fill_(~is_open, 0).softmax(-1) * is_open
            yield query_index, key_index, weights, self._dropout_mask(scores, generator)

    def _dropout_mask(self, like: Tensor, generator: torch.Generator) -> Tensor:
        bits = like.new_empty(-(-like.numel() // 4), dtype=torch.int64).random_(-(1 << 63), None, generator=generator)
        levels = bits.view(torch.int16)[: like.numel()].view(like.shape)
        return levels.float().ge_(self.dropped - _LEVELS // 2)


def _unexpanded(x: Tensor) -> Tensor:
    """Undo `expand`: give each dimension that has the stride 0 the size 1."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


class _BlockedAttention(torch.autograd.Function):
    """Attention with dropout that saves only its inputs. The backward pass recomputes the weights and the dropout."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, plan: _BlockPlan) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.plan = plan
        result = _empty_position_major(query, value.size(3))
        with torch.autocast("cpu", enabled=False):
            value = value.float()
            for query_index, key_index, weights, kept in plan.blocks(query.float(), key.float(), mask):
                result[query_index] = torch.bmm(weights.mul_(kept), value[key_index]).mul_(plan.gain)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        plan = ctx.plan
        *inputs, mask = ctx.saved_tensors
        query, key, value = (x.float() for x in inputs)
        grad_query, grad_key, grad_value = (_empty_position_major(x, x.size(3)).zero_() for x in (query, key, value))
        with torch.autocast("cpu", enabled=False):
            grad_output = grad_output.float() * plan.gain
            for query_index, key_index, weights, kept in plan.blocks(query, key, mask):
                grad_weights = torch.bmm(grad_output[query_index], value[key_index].mT)
                dropped = weights * kept
                grad_value[key_index].add_(torch.bmm(dropped.mT, grad_output[query_index]))
                products = grad_weights * dropped
                grad_scores = torch.addcmul(products, weights, products.sum(-1, keepdim=True), value=-1)  # softmax's
                grad_query[query_index].add_(torch.bmm(grad_scores, key[key_index]), alpha=plan.scale)
                grad_key[key_index].add_(torch.bmm(grad_scores.mT, query[query_index]), alpha=plan.scale)
        return grad_query, grad_key, grad_value, None, None


def _empty_position_major(like: Tensor, width: int) -> Tensor:
    """Return an empty [batch, heads, length, width] whose memory is ordered by position, as the projections need."""
    return torch.empty_permuted((*like.shape[:3], width), (0, 2, 1, 3), dtype=like.dtype, device=like.device)
