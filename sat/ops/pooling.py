"""Pooling, which reduces the hidden states of a text's tokens to one vector."""

import torch
from torch import Tensor

from sat.errors import ConfigError, listing
from sat.ops.precision import at_least_fp32

__all__ = ["POOLINGS", "pool"]

#: "sqrt_mean" divides the sum by the root of the length. "weighted_mean" gives the n-th token the weight n.
POOLINGS = ("first", "last", "mean", "max", "sqrt_mean", "weighted_mean")


def check_pooling(mode: str) -> None:
    """Raise unless `mode` is one of `POOLINGS`."""
    if mode not in POOLINGS:
        raise ConfigError(f"pooling is {mode!r}. Use one of {listing(POOLINGS, len(POOLINGS))}.")


def pool(hidden_states: Tensor, real_tokens: Tensor | None, mode: str, chosen: Tensor | None = None) -> Tensor:
    """Pool `hidden_states` [batch, length, hidden] to [batch, hidden], in one of the ways in `POOLINGS`.

    `real_tokens` [batch or 1, length] is False at padding, which is left out. `chosen` has the same shape, and narrows
    the pooling to some tokens, such as those after a prompt. A row in which no real token is chosen pools them all.
    """
    check_pooling(mode)
    batch, length = hidden_states.shape[:2]
    if real_tokens is None and chosen is None and mode in ("first", "last"):
        return hidden_states[:, 0 if mode == "first" else -1]
    if real_tokens is None:
        real_tokens = torch.ones(1, length, dtype=torch.bool, device=hidden_states.device)
    pooled = real_tokens
    if chosen is not None:
        both = real_tokens & chosen
        pooled = torch.where(both.any(-1, keepdim=True), both, real_tokens)
    if mode in ("first", "last"):
        position = pooled.int().argmax(-1) if mode == "first" else length - 1 - pooled.flip(-1).int().argmax(-1)
        return hidden_states[torch.arange(batch, device=position.device), position]
    if mode == "max":
        return hidden_states.masked_fill(~pooled[..., None], -torch.inf).amax(1)
    weights = pooled * real_tokens.cumsum(-1) if mode == "weighted_mean" else pooled
    # Filled and not only multiplied, since what a pad holds need not be finite.
    states = at_least_fp32(hidden_states).masked_fill(~pooled[..., None], 0)
    count = weights.sum(-1, keepdim=True).clamp(min=1).to(states.dtype)
    total = (states * weights[..., None]).sum(1)
    return (total / (count.sqrt() if mode == "sqrt_mean" else count)).to(hidden_states.dtype)
