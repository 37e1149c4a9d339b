"""The default attention kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from sat.errors import InputError
from sat.kernels import attention as kernel
from sat.mpu.random import per_rank_rng
from sat.ops.masks import Mask, kernel_form

__all__ = ["attention"]


def attention(
    query_layer: torch.Tensor,
    key_layer: torch.Tensor,
    value_layer: torch.Tensor,
    attention_mask: torch.Tensor | None,
    attention_dropout: Callable[[torch.Tensor], torch.Tensor] | None = None,
    log_attention_weights: torch.Tensor | None = None,
    scaling_attention_score: bool = True,
    known_masks: Sequence[Mask] = (),
    **kwargs: Any,
) -> torch.Tensor:
    """Attend from queries [b, n, s, d] to keys and values [b, g, t, d], giving [b, n, s, d].

    In the mask 1 attends and 0 blocks; a wholly blocked query attends evenly. `log_attention_weights` is added to
    the scores. Query head h reads key/value head h // (n / g).
    """
    allowed, sees, causal = _read(attention_mask, known_masks, query_layer.size(2), key_layer.size(2))
    bias, dropout = log_attention_weights, attention_dropout
    if causal and (bias is not None or query_layer.size(2) != key_layer.size(2) or not _is_standard(dropout)):
        assert attention_mask is not None
        allowed, causal = attention_mask != 0, False  # SDPA's own causal mask aligns top-left and takes no bias
    if sees is not None:
        query_layer = query_layer * sees  # zero scores attend evenly, with exact gradients on every backend
        bias = None if bias is None else bias * sees
    if bias is not None:
        bias = torch.atleast_2d(bias.to(query_layer.dtype))
        allowed = bias if allowed is None else torch.where(allowed, bias, -torch.inf)
    scale = query_layer.size(-1) ** -0.5 if scaling_attention_score else 1.0
    if dropout is not None and not _is_standard(dropout):
        return _with_visible_weights(query_layer, key_layer, value_layer, allowed, scale, dropout)
    rate = dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0
    if not rate:
        return kernel.attention(query_layer, key_layer, value_layer, allowed, rate, causal, scale)
    with per_rank_rng(query_layer.device):
        return kernel.attention(query_layer, key_layer, value_layer, allowed, rate, causal, scale)


def _read(
    mask: torch.Tensor | None, known_masks: Sequence[Mask], queries: int, keys: int
) -> tuple[torch.Tensor | None, torch.Tensor | None, bool]:
    """The mask as bools (None: all attend), which queries see a key (None: all), and whether it is causal."""
    if mask is None:
        return None, None, False
    if mask.size(-1) not in (1, keys) or mask.size(-2) not in (1, queries):
        raise InputError(
            f"A mask of shape {list(mask.shape)} does not fit {queries} queries and {keys} keys. "
            "A hook that adds keys or positions must extend the mask too."
        )
    for known in known_masks:
        if known.describes(mask):
            if queries == 1:  # a branch, because SDPA refuses the symbolic bool that a comparison compiles to
                return known.allowed, known.sees, False
            return known.allowed, known.sees, known.causal
    return *kernel_form(mask), False


def _is_standard(dropout: object) -> bool:
    return dropout is None or type(dropout) is nn.Dropout


def _with_visible_weights(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    edit: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """SDPA takes only a dropout rate, so any other function of the weights needs them written out."""
    groups = key.size(1)
    scores = (query.unflatten(1, (groups, -1)) @ key[:, :, None].mT).flatten(1, 2) * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    weights = edit(scores.softmax(-1))
    return (weights.unflatten(1, (groups, -1)) @ value[:, :, None]).flatten(1, 2)
