"""Scaled dot-product attention (SDPA) that never keeps the whole matrix of attention weights, where torch's would.

On CUDA it arranges the arguments so that a fused kernel accepts them. On a CPU, where torch has no fused kernel with
dropout, it turns to `sat.kernels.blocked_attention`.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.kernels import cpu, native, operators
from sat.kernels.blocked_attention import blocked_attention, suits_blocks
from sat.kernels.matmul import is_emulated

#: Fewer queries are left to torch.
_MIN_QUERIES = 16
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
    attend = operators.attend if torch.compiler.is_compiling() else native.attend
    if is_step and (result := attend(query, key, value, mask, scale)) is not None:
        return result
    grouped = query.size(1) != key.size(1)
    if (
        not torch.compiler.is_compiling()
        and query.size(2) >= _MIN_QUERIES
        and _may_use_own_kernel(query, key, value, mask)
    ):
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
        if suits_blocks(query, key, value, mask, dropout_p, dtype):
            return blocked_attention(query.to(dtype), key.to(dtype), value.to(dtype), mask, dropout_p, causal, scale)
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
