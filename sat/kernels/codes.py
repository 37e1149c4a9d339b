"""Turns the codes of a weight in 8 or 4 bits back into floats."""

import torch
from torch import Tensor

#: How many weights to dequantize at a time. On a CPU, that many stay in its cache.
CPU_SLICE, ACCELERATOR_SLICE = 1 << 20, 1 << 26


def dequantize(codes: Tensor, scales: Tensor, offsets: Tensor | None) -> Tensor:
    """Return some rows of a weight, stored as `sat.ops.quantized.QuantizedWeight` describes, in the scales' dtype."""
    if offsets is None:
        return codes.to(scales.dtype).mul_(scales[..., None])
    # Each half of a byte gets a byte of its own. Interleaving by index would be several times slower.
    pairs = codes.to(torch.int16)
    values = (pairs * 16).bitwise_or_(pairs).bitwise_and_(0x0F0F).view(torch.int8).to(scales.dtype)
    groups = values.view(*scales.shape, values.size(-1) // scales.size(-1))
    return groups.mul_(scales[..., None]).add_(offsets[..., None]).flatten(-2)
