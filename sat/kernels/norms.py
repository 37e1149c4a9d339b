"""RMS norms for a CPU, where torch has no fused kernel: one for training, and one for a step of decoding."""

import functools
from typing import Any

import torch
from torch import Tensor

from sat.kernels import cpu

#: For fewer elements, the cost of the call outweighs the gain.
_MIN_ELEMENTS = 1 << 16


def suits_fused_rms_norm(x: Tensor, gain: Tensor) -> bool:
    """Whether `fused_rms_norm` takes these tensors and is faster: for many fp32 rows that need a gradient."""
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and x.requires_grad and cpu.RULES.enabled):
        return False
    fits = x.dtype is gain.dtype is torch.float32 and gain.shape == x.shape[-1:] and gain.is_contiguous()
    return fits and x.dim() > 1 and x.numel() >= _MIN_ELEMENTS and cpu.are_ordinary_tensors(x, gain)


def fused_rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Return `gain * F.rms_norm(x)`, saving only `x` for a backward pass of three steps."""
    return _RMSNorm.apply(x, gain, eps)


def suits_step_rms_norm(x: Tensor) -> bool:
    """Whether `x` is one fp32 position of each row and needs no gradient, so that `step_rms_norm` is faster."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or x.dtype is not torch.float32:
        return False
    return x.dim() > 2 and x.size(-2) == 1 and cpu.RULES.enabled and cpu.are_ordinary_tensors(x)


def step_rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Return `gain * F.rms_norm(x)` in the fewest calls, which for so few numbers are all that costs time."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x * torch.addcmul(_as_tensor(eps), length, length, value=1 / x.size(-1)).rsqrt_() * gain


@functools.lru_cache(16)
def _as_tensor(eps: float) -> Tensor:
    return torch.tensor(eps, dtype=torch.float32, device="cpu")


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        result = x.square()
        scale = result.mean(-1, keepdim=True).add_(eps).rsqrt_()
        ctx.eps = eps
        ctx.save_for_backward(x, gain, scale)
        return torch.mul(x, scale, out=result).mul_(gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, scale = ctx.saved_tensors
        needs_gain = ctx.needs_input_grad[1]
        with torch.autocast("cpu", enabled=False):
            if torch.is_grad_enabled() or not cpu.are_ordinary_tensors(grad):  # a second derivative, or a batched one
                return (*_plain_gradients(x, gain, ctx.eps, grad, needs_gain), None)
            # This is a LayerNorm whose mean is 0 and has no gradient. LayerNorm's kernel subtracts the mean's share of
            # the gradient, so that is added back.
            grad, scale = grad.contiguous(), scale.contiguous()
            grad_x, grad_gain, _ = torch.ops.aten.native_layer_norm_backward(
                grad, x, gain.shape, torch.zeros_like(scale), scale, gain, None, [True, needs_gain, False]
            )
            return grad_x.addcmul_((grad @ gain)[..., None], scale, value=1 / len(gain)), grad_gain, None


def _plain_gradients(x: Tensor, gain: Tensor, eps: float, grad: Tensor, needs_gain: bool) -> list[Tensor | None]:
    scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    normed, weighted = x * scale, grad * gain
    grad_x = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
    return [grad_x, (grad * normed).sum_to_size(gain.shape) if needs_gain else None]
