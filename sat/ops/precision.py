"""Leaving half precision for the sums that it would round."""

import torch


def at_least_fp32(x: torch.Tensor) -> torch.Tensor:
    """Unlike `x.float()`, this keeps fp64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
