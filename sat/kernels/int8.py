"""torch's product of a few rows with 8-bit weights."""

import torch

from sat.kernels import machine
from sat.kernels.products import MIN_WEIGHTS

_ROWS = 16


def is_offered(codes: torch.Tensor) -> bool:
    is_large = codes.numel() >= MIN_WEIGHTS and codes.size(1) % 32 == 0
    exists = codes.device.type in ("cpu", "cuda") and hasattr(torch, "_weight_int8pack_mm")
    return codes.dtype is torch.int8 and is_large and exists and machine.RULES.enabled


def fits(x: torch.Tensor, codes: torch.Tensor) -> bool:
    """Whether `linear` beats making floats of the weights: for a few rows against a large matrix."""
    return (
        not torch.is_grad_enabled()
        and x.dtype in (torch.float32, torch.bfloat16)
        and 0 < x.numel() <= _ROWS * codes.size(1)
        and is_offered(codes)
        and (torch.compiler.is_compiling() or codes.data_ptr() % 32 == 0)
    )


def linear(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`F.linear` with `codes * scales[:, None]`. The input and the sums are rounded to bf16, the kernel's fast type."""
    # Always a copy: the kernel crashes on an address that is not aligned, as a slice's may be.
    rows = x.reshape(-1, x.size(-1)).to(torch.bfloat16, copy=True, memory_format=torch.contiguous_format)
    shape = (*x.shape[:-1], -1)
    if scales.dtype is torch.bfloat16:
        y = torch._weight_int8pack_mm(rows, codes, scales)
        return (y if bias is None else y + bias).to(x.dtype).view(shape)
    y = torch._weight_int8pack_mm(rows, codes, rows.new_ones(codes.size(0)))
    return (y * scales if bias is None else torch.addcmul(bias, y, scales)).to(x.dtype).view(shape)
