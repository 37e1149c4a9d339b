"""The default attention kernel. It works from the description of a mask or a bias wherever there is one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sat.errors import InputError
from sat.kernels import attention as kernel
from sat.mpu.collectives import gather_from_model_parallel_region
from sat.mpu.eval_mode import Dropout
from sat.mpu.random import per_rank_rng
from sat.ops.attention_blocks import by_blocks, by_segments, has_plain_segments, plan_blocks
from sat.ops.biases import cut, described_bias, is_short
from sat.ops.lazy import can_defer, plain
from sat.ops.mask_spec import DescribedMask, KernelForm, kernel_form
from sat.ops.masks import KnownMask, described_mask

__all__ = ["attention"]

#: None if every query sees every key.
_Mask = DescribedMask | KernelForm | None


def attention(
    query_layer: Tensor,
    key_layer: Tensor,
    value_layer: Tensor,
    attention_mask: Tensor | None,
    attention_dropout: Callable[[Tensor], Tensor] | None = None,
    log_attention_weights: Tensor | None = None,
    scaling_attention_score: bool = True,
    known_masks: Sequence[KnownMask] = (),
    **kwargs: Any,
) -> Tensor:
    """Attend from queries [b, n, s, d] to keys and values [b, g, t, d], giving [b, n, s, d].

    In the mask 1 attends and 0 blocks; a wholly blocked query attends evenly. `log_attention_weights` is added to
    the scores. Query head h reads key/value head h // (n / g).
    """
    query, key, value, bias = query_layer, key_layer, value_layer, log_attention_weights
    mask = _read(attention_mask, known_masks, query.size(2), key.size(2))
    scale, dropout = query.size(-1) ** -0.5 if scaling_attention_score else 1.0, attention_dropout
    is_reported = kwargs.get("output_attentions") and "output_this_layer" in kwargs
    if is_reported or not (dropout is None or type(dropout) in (nn.Dropout, Dropout)):
        # SDPA takes only a dropout rate, and gives no weights.
        weights = _weights(query, key, mask, bias, scale, dropout)
        if is_reported:
            name = "cross_attentions" if kwargs.get("cross_attention") else "attentions"
            kwargs["output_this_layer"][name] = gather_from_model_parallel_region(weights.movedim(1, -1)).movedim(-1, 1)
        return (weights.unflatten(1, (key.size(1), -1)) @ value[:, :, None]).flatten(1, 2)
    if not isinstance(dropout, nn.Dropout) or not (dropout.training and dropout.p):
        return _attend(query, key, value, mask, bias, 0.0, scale)
    with per_rank_rng(query.device):
        return _attend(query, key, value, mask, bias, dropout.p, scale)


def _read(mask: Tensor | None, known_masks: Sequence[KnownMask], queries: int, keys: int) -> _Mask:
    if mask is None:
        return None
    described = described_mask(mask, known_masks)
    if described is not None and described.queries == queries and described.keys + described.spec.prefix == keys:
        if described.hides_nothing:
            return None
        return described.kernel_form() if described.is_per_key else described
    _check_fit("A mask", mask, queries, keys)
    if described is not None and described.hides_nothing:
        return None
    for known in known_masks:
        if known.kernel_form is not None and known.describes(mask):
            return known.kernel_form
    return kernel_form(plain(mask))


def _check_fit(name: str, x: Tensor, queries: int, keys: int) -> None:
    rows, columns = (1, 1, *x.shape)[-2:]
    if columns not in (1, keys) or rows not in (1, queries):
        raise InputError(
            f"{name} of shape {list(x.shape)} does not fit {queries} queries and {keys} keys. "
            "A hook that adds keys or positions must extend it too."
        )


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: _Mask, bias: Tensor | None, rate: float, scale: float
) -> Tensor:
    """Choose between one call of the kernel, a call for each document, and a call for each block of queries."""
    described = mask if isinstance(mask, DescribedMask) else None
    if bias is None and mask is None:
        return kernel.attention(query, key, value, None, rate, False, scale)
    if bias is None and described is not None and described.is_plain_causal:
        return kernel.attention(query, key, value, None, rate, True, scale)
    is_lazy = described is not None or described_bias(bias) is not None
    if not (is_lazy and can_defer()) or is_short(query.size(2), key.size(2)):
        query, added = _written_out(query, mask, bias)
        return kernel.attention(query, key, value, added, rate, False, scale)
    if bias is None and described is not None and has_plain_segments(described):
        return by_segments(
            query,
            key,
            value,
            described,
            lambda query, key, value, mask, causal: kernel.attention(query, key, value, mask, rate, causal, scale),
        )
    return _attend_by_blocks(query, key, value, mask, bias, rate, scale)


def _attend_by_blocks(
    query: Tensor, key: Tensor, value: Tensor, mask: _Mask, bias: Tensor | None, rate: float, scale: float
) -> Tensor:
    described, lazy = mask if isinstance(mask, DescribedMask) else None, described_bias(bias)
    prefix = 0 if described is None else described.spec.prefix
    keys = key.size(2) - prefix
    if lazy is not None and described is not None and lazy.prefix != prefix:
        lazy = None
    if bias is not None:
        _check_fit("log_attention_weights", bias, query.size(2), key.size(2))

    def bias_block(asking: slice, seen: slice) -> Tensor | None:
        if lazy is not None:
            return lazy.block(asking, slice(seen.start, min(seen.stop, lazy.keys)))
        if bias is None:
            return None
        block = cut(plain(bias), asking, seen)
        if prefix and bias.size(-1) > 1:
            return torch.cat([block, cut(plain(bias), asking, slice(keys, None))], -1)
        return block

    def attend(query: Tensor, key: Tensor, value: Tensor, asking: slice, seen: slice) -> Tensor:
        if isinstance(mask, DescribedMask):
            part: _Mask = mask.block(asking, seen), None
        elif mask is not None:
            part = cut(mask[0], asking, seen), None if mask[1] is None else cut(mask[1], asking, seen)
        else:
            part = None
        query, added = _written_out(query, part, bias_block(asking, seen))
        return kernel.attention(query, key, value, added, rate, False, scale)

    shapes = [x.shape[:-2] for x in (bias, mask[0] if isinstance(mask, tuple) else mask) if x is not None]
    blocks = plan_blocks(query, keys, described, math.prod(torch.broadcast_shapes(*shapes)))
    return by_blocks(query, key, value, blocks, prefix, attend, rate > 0)


def _written_out(query: Tensor, mask: _Mask, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The queries, and the mask and the bias as the one tensor that SDPA takes."""
    allowed, sees = mask.kernel_form() if isinstance(mask, DescribedMask) else mask or (None, None)
    if sees is not None:
        query = query * sees  # zero scores attend evenly, with exact gradients on every backend
    if bias is None:
        return query, allowed
    bias = torch.atleast_2d(plain(bias).to(query.dtype))
    if sees is not None:
        bias = bias * sees
    return query, bias if allowed is None else torch.where(allowed, bias, -torch.inf)


def _weights(
    query: Tensor, key: Tensor, mask: _Mask, bias: Tensor | None, scale: float, edit: Callable[[Tensor], Tensor] | None
) -> Tensor:
    """The attention weights [b, n, s, t], after dropout or whatever else `edit` does."""
    query, added = _written_out(query, mask, bias)
    scores = (query.unflatten(1, (key.size(1), -1)) @ key[:, :, None].mT).flatten(1, 2) * scale
    if added is not None:
        scores = scores.masked_fill(~added, -torch.inf) if added.dtype is torch.bool else scores + added
    weights = scores.softmax(-1)
    if edit is None:
        return weights
    if type(edit) not in (nn.Dropout, Dropout):
        return edit(weights)
    with per_rank_rng(query.device):
        return edit(weights)
