"""Soft caps, and how attention turns its scores into weights: the scale, a cap, sinks and dropout.

The fused kernels know only the scale and dropout. With a cap or sinks the scores are computed here, and
`sat.ops.attention` keeps them small by passing a block of queries at a time.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.errors import ConfigError
from sat.kernels import attention as kernel
from sat.kernels.matmul import is_emulated
from sat.ops.precision import at_least_fp32

__all__ = ["soft_cap"]

#: From this many queries on, it pays to convert the keys from a dtype that the CPU only emulates.
_MIN_CONVERTED_QUERIES = 16


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """Return `cap * tanh(x / cap)`, which keeps `x` between `-cap` and `cap`, and hardly changes small values."""
    return torch.tanh(x / cap) * cap


def rescaled_logits(logits: Tensor, scale: float = 1.0, cap: float | None = None) -> Tensor:
    """Multiply `logits` by `scale`, and then apply the soft `cap`. A logit of -inf, as in a shard's padding, stays."""
    if scale != 1:
        logits = logits * scale
    if cap is None:
        return logits
    return soft_cap(logits, cap).masked_fill_(logits.isneginf(), -torch.inf)


def checked_positive(name: str, value: float) -> float:
    """Return the argument `name` as a float, or raise unless it is a finite number above 0."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < torch.inf:
        raise ConfigError(f"{name} must be a finite number above 0, but it is {value!r}.")
    return float(value)


class Scoring(NamedTuple):
    """The settings of one attention call that are the same for all its queries and keys."""

    #: Multiplies the dot products of the queries and the keys.
    scale: float
    #: A soft cap on the scaled scores. It applies before the bias and the mask.
    cap: float | None = None
    #: [heads]: one more logit in each head's softmax. It takes its share of the weight, and has no value.
    sinks: Tensor | None = None
    dropout_p: float = 0.0

    @property
    def is_fused(self) -> bool:
        """Whether a fused kernel, which never stores the scores, can compute this."""
        return self.cap is None and self.sinks is None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
        """Attend from queries [b, n, s, d] to keys and values [b, g, t, d]. `mask` and `causal` are as in SDPA."""
        if self.is_fused:
            return kernel.attention(query, key, value, mask, self.dropout_p, causal, self.scale)
        if query.size(2) >= _MIN_CONVERTED_QUERIES and is_emulated(value):
            with torch.autocast("cpu", enabled=False):
                return self.attend(query.float(), key.float(), value.float(), mask, causal).to(value.dtype)
        if causal:
            mask = query.new_ones(query.size(2), key.size(2), dtype=torch.bool).tril()
        weights = self.weights(query, key, mask).to(value.dtype)
        return grouped_matmul(F.dropout(weights, self.dropout_p) if self.dropout_p else weights, value)

    def weights(self, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
        """Return the attention weights [b, n, s, t] before dropout, in at least fp32."""
        scores = at_least_fp32(grouped_matmul(query, key.mT))
        scores = scores * self.scale if self.cap is None else torch.tanh(scores * (self.scale / self.cap)) * self.cap
        if mask is not None:
            scores = torch.where(mask, scores, -torch.inf) if mask.dtype is torch.bool else scores + mask
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def grouped_matmul(x: Tensor, y: Tensor) -> Tensor:
    """Multiply each head of `x` [b, n, s, i] by its group's matrix in `y` [b, g, i, j], giving [b, n, s, j].

    A group's heads become the rows of one matrix, so that `y`, which may be the whole KV cache, is not copied.
    """
    batch, heads, rows, width = x.shape
    groups = y.size(1)
    result = x.reshape(batch, groups, heads // groups * rows, width) @ y
    return result.reshape(len(result), heads, rows, y.size(3))
