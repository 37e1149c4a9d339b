"""Norms. Each class is a factory that a model calls as `layernorm(width, eps=...)`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from sat.mpu.eval_mode import ThreadModeModule
from sat.ops.named import NamedTable
from sat.ops.precision import at_least_fp32

__all__ = ["LayerNorm", "RMSNorm", "register_norm"]

LayerNorm = nn.LayerNorm


class RMSNorm(ThreadModeModule):
    """Divides by the root mean square, taken in at least fp32, and applies a gain."""

    cacheable = True

    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size))
        self.eps = eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return rms_norm(x, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.weight.numel()}, eps={self.eps}"


def rms_norm(x: torch.Tensor, gain: torch.Tensor, eps: float) -> torch.Tensor:
    return gain * F.rms_norm(at_least_fp32(x), x.shape[-1:], eps=eps).to(x.dtype)


NormFactory = Callable[..., nn.Module]
NORMS = NamedTable[NormFactory]("norm", {"layer": LayerNorm, "rms": RMSNorm})


def register_norm(name: str, factory: NormFactory) -> None:
    """Make `factory(width, eps=...)` available as `layernorm_type`, and in a `LayerSpec`'s `norms`."""
    NORMS.register(name, factory)


def get_norm(name: str) -> NormFactory:
    return NORMS.find(name)
