"""LayerNorm, the RMS norms, and the registry of norms by name. A model builds each as `factory(width, eps=...)`."""

from collections.abc import Callable
from functools import partial
from types import MethodType

import torch
import torch.nn.functional as F
from torch import nn

from sat.kernels import native
from sat.kernels.norms import fused_rms_norm, suits_fused_rms_norm
from sat.mpu.eval_mode import ThreadModeModule
from sat.ops.precision import at_least_fp32
from sat.ops.registry import NameRegistry
from sat.torch_private import callee, member

__all__ = ["Fp32RMSNorm", "LayerNorm", "OffsetRMSNorm", "RMSNorm", "register_norm"]

LayerNorm = nn.LayerNorm
#: The kernel stands in for this function only, and not for one that a program puts in its place.
_LAYER_NORM_FORWARD = LayerNorm.forward


class RMSNorm(ThreadModeModule):
    """Divides each vector by its root mean square, computed in at least fp32, and multiplies by a learnt weight."""

    cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size))
        self.eps = eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.normalize(x, member(self, "weight"))

    def normalize(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Apply the norm with `weight` in place of its own, such as a view whose gradient is summed over ranks."""
        return rms_norm(x, weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.weight.numel()}, eps={self.eps}"


class Fp32RMSNorm(RMSNorm):
    """An RMS norm that also multiplies by its weight in at least fp32, so that a half-precision result rounds once."""

    cacheable = supports_packing = supports_sequence_parallelism = True
    #: What is added to the weight before it multiplies.
    offset = 0.0

    def normalize(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if (result := native.rms_norm(x, weight, self.eps, self.offset)) is not None:
            return result
        precise = at_least_fp32(x)
        gain = (self.offset + at_least_fp32(weight) if self.offset else weight).to(precise.dtype)
        if suits_fused_rms_norm(precise, gain):
            return fused_rms_norm(precise, gain, self.eps).to(x.dtype)
        return torch.rms_norm(precise, x.shape[-1:], gain, self.eps).to(x.dtype)


class OffsetRMSNorm(Fp32RMSNorm):
    """An RMS norm that multiplies by `1 + weight`, in at least fp32, as Gemma's does. Its weight starts at zero."""

    cacheable = supports_packing = supports_sequence_parallelism = True
    offset = 1.0

    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__(hidden_size, eps)
        nn.init.zeros_(self.weight)


def apply_norm(owner: nn.Module, name: str, x: torch.Tensor) -> torch.Tensor:
    """Call the norm that is `owner`'s submodule `name`. For a few tokens, sat's kernel stands in for a LayerNorm."""
    call = callee(owner, name)
    norm = call.__self__ if type(call) is MethodType and call.__func__ is _LAYER_NORM_FORWARD else None
    if isinstance(norm, LayerNorm):
        result = native.layer_norm(x, member(norm, "weight"), member(norm, "bias"), norm.eps)
        if result is not None:
            return result
    return call(x)


def rms_norm(x: torch.Tensor, gain: torch.Tensor, eps: float) -> torch.Tensor:
    """Normalise the last dimension of `x` by its root mean square, in at least fp32, and multiply by `gain`."""
    if (result := native.rms_norm(x, gain, eps, rounds_twice=True)) is not None:
        return result
    if suits_fused_rms_norm(x, gain):
        return fused_rms_norm(x, gain, eps)
    return gain * F.rms_norm(at_least_fp32(x), x.shape[-1:], eps=eps).to(x.dtype)


NormFactory = Callable[..., nn.Module]
NORMS = NameRegistry[NormFactory](
    "norm",
    {
        "layer": LayerNorm,
        "unbiased_layer": partial(LayerNorm, bias=False),
        "rms": RMSNorm,
        "fp32_rms": Fp32RMSNorm,
        "offset_rms": OffsetRMSNorm,
    },
)


def register_norm(name: str, factory: NormFactory) -> None:
    """Make `factory(width, eps=...)` available as `layernorm_type`, and in a `LayerSpec`'s `norms`."""
    NORMS.register(name, factory)


def get_norm(name: str) -> NormFactory:
    """Return the factory of the norm that is registered as `name`."""
    return NORMS.find(name)
