"""Products of very few rows, as one dot product for each row of the weight, which reads it once and in order."""

import functools

import torch
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    """`F.linear` on the CPU, in fp32 or bf16, without gradients."""
    # This gradient of an embedding bag is the one place where torch runs its dot product on all threads. For bf16,
    # `F.linear` would reach the same kernel only with oneDNN switched off, and that switch is the whole process's.
    kernel = torch.ops.aten._embedding_bag_per_sample_weights_backward.default
    flat = kernel(x.contiguous().view(rows, -1), weight, *_pairs(weight.size(0), rows), 0)
    result = (flat if rows == 1 else flat.view(-1, rows).T.contiguous()).view(*x.shape[:-1], -1)
    return result if bias is None else result.add_(bias)


@functools.lru_cache(32)
def _pairs(outputs: int, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each dot product's row of the weight, offsets that the kernel does not read, and each one's row of the input."""
    places = torch.arange(outputs * rows, dtype=torch.int32, device="cpu")
    return places // rows, places.new_zeros(1), places % rows
