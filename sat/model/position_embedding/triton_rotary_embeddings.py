"""Rotary positions under SwissArmyTransformer's name and signature. They need no Triton here."""

import torch

from sat.errors import ConfigError
from sat.ops.rotary import RotaryEmbedding

__all__ = ["FastRotaryEmbedding"]


class FastRotaryEmbedding(RotaryEmbedding):
    """sat's `RotaryEmbedding` with SwissArmyTransformer's constructor. Angles are always computed in fp32."""

    def __init__(
        self,
        dim: int,
        base: float = 10000,
        interleaved: bool = False,
        scale_base: float | None = None,
        pos_idx_in_fp32: bool = True,
        device: torch.device | str | int | None = None,
        shift: int = 0,
    ) -> None:
        if scale_base is not None or shift:
            raise ConfigError("FastRotaryEmbedding implements neither scale_base nor shift. Leave them out.")
        super().__init__(dim, base, interleaved, device=device)
