"""Products of very few rows, as one dot product for each row of the weight, which reads it once and in order."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    """`F.linear` on the CPU, in fp32 or bf16, without gradients."""
    if x.dtype is torch.bfloat16:
        return _without_onednn(x, weight, bias)
    # This gradient of an embedding bag is the one place where torch runs BLAS's dot product on all threads.
    kernel = torch.ops.aten._embedding_bag_per_sample_weights_backward.default
    flat = kernel(x.contiguous().view(rows, -1), weight, *_pairs(weight.size(0), rows), 0)
    result = (flat if rows == 1 else flat.view(-1, rows).T.contiguous()).view(*x.shape[:-1], -1)
    return result if bias is None else result.add_(bias)


@functools.lru_cache(32)
def _pairs(outputs: int, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each dot product's row of the weight, offsets that the kernel does not read, and each one's row of the input."""
    places = torch.arange(outputs * rows, dtype=torch.int32, device="cpu")
    return places // rows, places.new_zeros(1), places % rows


def _without_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch has a kernel of dot products for bf16, but only a switch for the whole process leads to it."""
    if not torch._C._get_mkldnn_enabled():
        return F.linear(x, weight, bias)
    try:
        torch._C._set_mkldnn_enabled(False)
        return F.linear(x, weight, bias)
    finally:
        torch._C._set_mkldnn_enabled(True)
