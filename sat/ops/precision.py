"""Leaving half precision for the sums that it would round."""

import torch


def at_least_fp32(x: torch.Tensor) -> torch.Tensor:
    """Unlike `x.float()`, this keeps fp64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def is_tf32_enabled() -> bool:
    """Whether fp32 matmuls on CUDA round their inputs to TF32."""
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):  # once a program has set this, reading `allow_tf32` raises
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)  # torch 2.8
