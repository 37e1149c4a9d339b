"""Rotary positions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

__all__ = ["RotaryEmbedding"]


class RotaryEmbedding(nn.Module):
    """Rotates the first `dim` elements of each head. Element i pairs with i + dim/2, or i + 1 if `interleaved`."""

    inv_freq: torch.Tensor

    def __init__(self, dim: int, base: float = 10000, interleaved: bool = False, *, device: Any = None) -> None:
        super().__init__()
        self.dim, self.interleaved = dim, interleaved
        self.register_buffer(
            "inv_freq", 1 / base ** (torch.arange(0, dim, 2, dtype=torch.float32, device=device) / dim)
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "RotaryEmbedding":
        # Half-precision frequencies put far positions at the wrong angle, so a cast only moves them.
        frequencies = self.inv_freq
        super()._apply(fn, recurse)
        if self.inv_freq.dtype != torch.float32:
            self.inv_freq = frequencies.to(self.inv_freq.device)
        return self

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        position_ids: torch.Tensor,
        max_seqlen: Any = None,
        layer_id: Any = 0,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Rotate query and key [batch, heads, length, size] by `position_ids` [batch or 1, length]."""
        angles = position_ids[:, None, :, None].float() * self.inv_freq
        cos, sin = angles.cos().to(query.dtype), angles.sin().to(query.dtype)
        return self._rotate(query, cos, sin), self._rotate(key, cos, sin)

    def _rotate(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        turning = x[..., : self.dim]
        a, b = (turning[..., 0::2], turning[..., 1::2]) if self.interleaved else turning.chunk(2, dim=-1)
        pair = (a * cos - b * sin, b * cos + a * sin)
        turned = torch.stack(pair, dim=-1).flatten(-2) if self.interleaved else torch.cat(pair, dim=-1)
        return turned if self.dim == x.size(-1) else torch.cat([turned, x[..., self.dim :]], dim=-1)
