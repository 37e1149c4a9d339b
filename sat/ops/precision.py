"""Helpers for floating-point precision: upcasting from half precision, and finding out whether TF32 is on."""

import torch


def at_least_fp32(x: torch.Tensor) -> torch.Tensor:
    """Upcast a half-precision tensor to fp32. Unlike `x.float()`, this leaves fp64 as it is."""
    if x.dtype is torch.float32:  # even a cast that does nothing takes time in a step of decoding
        return x
    return x.to(torch.promote_types(x.dtype, torch.float32))


def is_tf32_enabled() -> bool:
    """Whether fp32 matmuls on CUDA round their inputs to TF32."""
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):  # once a program has set this, reading `allow_tf32` raises
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)  # torch 2.8
