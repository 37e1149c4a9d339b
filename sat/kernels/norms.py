"""An RMS norm for training on a CPU, where torch has no fused kernel."""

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
