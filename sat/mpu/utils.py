"""SwissArmyTransformer's helpers for dividing sizes and tensors evenly."""

from collections.abc import Sequence

import torch

from sat.errors import ShardingError
from sat.sharding import segments_by_stride

__all__ = ["divide", "split_tensor_along_last_dim"]


def divide(numerator: int, denominator: int) -> int:
    """Return the quotient of two integers, and raise a `ShardingError` if there is a remainder."""
    if numerator % denominator:
        raise ShardingError(f"{numerator} is not divisible by {denominator}.")
    return numerator // denominator


def split_tensor_along_last_dim(
    tensor: torch.Tensor, num_partitions: int | Sequence[int], contiguous_split_chunks: bool = False
) -> tuple[torch.Tensor, ...]:
    """Split the last dimension into `num_partitions` equal parts, or into parts in the ratios that it lists."""
    parts = tensor.split(list(segments_by_stride(tensor.size(-1), num_partitions)), dim=-1)
    return tuple(part.contiguous() for part in parts) if contiguous_split_chunks else tuple(parts)
