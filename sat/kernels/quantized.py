"""Multiplies by a weight in 8 or 4 bits without making floats of it: by sat's C kernel, or on CUDA by torch's."""

import torch
from torch import Tensor

from sat import torch_private
from sat.kernels import cpu, native, operators

#: A smaller weight is dequantized, which is as quick.
MIN_WEIGHTS = 1 << 16
#: For more rows than these on CUDA, dequantizing the weight for a matmul of floats is faster.
_MAX_CUDA_ROWS = 16
_CUDA_GROUP_SIZES = (32, 64, 128, 256)


def quantized_linear(
    x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor | None, bias: Tensor | None
) -> Tensor | None:
    """Return `F.linear` with a weight as `QuantizedWeight` stores it, or None if no kernel suits these tensors.

    None of the kernels has a gradient.
    """
    if codes.numel() < MIN_WEIGHTS:
        return None
    if (y := native.quantized_linear(x, codes, scales, offsets, bias)) is not None:
        return y
    if torch.is_grad_enabled() or x.dim() == 0:
        return None
    device = "cpu" if x.is_cpu else "cuda"
    if torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            y = quantized_linear(x.to(scales.dtype), codes, scales, offsets, bias)
        return None if y is None else y.to(torch.get_autocast_dtype(device))
    if x.is_cpu and torch.compiler.is_compiling():
        return operators.linear(x, codes, bias, scales, *([] if offsets is None else [offsets]))
    if not (x.is_cuda and 0 < x.numel() <= _MAX_CUDA_ROWS * x.size(-1) and _suits_cuda(x, codes, scales, offsets)):
        return None
    flat = x.reshape(-1, x.size(-1)).contiguous()
    y = torch_private.int8_matmul(flat, codes, scales) if offsets is None else _int4(flat, codes, scales, offsets)
    return (y if bias is None else y + bias).to(x.dtype).view(*x.shape[:-1], -1)


def _suits_cuda(x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor | None) -> bool:
    if not (cpu.RULES.enabled and torch_private.HAS_QUANTIZED_MATMULS and x.dtype is scales.dtype):
        return False
    if offsets is None:
        return x.dtype is not torch.float64
    fits = x.size(-1) // scales.size(1) in _CUDA_GROUP_SIZES and len(codes) % 8 == 0
    is_ampere = torch.version.hip is None and torch.cuda.get_device_capability(x.device) >= (8, 0)
    return fits and x.dtype is torch.bfloat16 and is_ampere


def _int4(x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    """Multiply by torch's 4-bit kernel, which has a layout of its own.

    The codes are rearranged for each call. That moves fewer bytes than a bf16 weight has, and a lasting copy would
    double the model's memory.
    """
    swapped = x.unflatten(1, (-1, 2)).flip(2).flatten(1)  # torch reads a byte's two halves in the other order
    scales_and_zeros = torch.stack([scales.T, offsets.add(scales, alpha=8).T], -1).contiguous()
    return torch_private.int4_matmul(swapped, codes, x.size(1) // scales.size(1), scales_and_zeros)
