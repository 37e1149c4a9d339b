"""Rounds a matrix to the codes and scales that a `QuantizedWeight` stores.

Each function takes a few rows, so the matrix never has to be in memory as floats, and the rows stay in a CPU's cache
for all the passes over them. They work in place, and so spoil the values that they are given.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from sat.mpu.groups import Group


def column_statistics(parts: Iterable[Tensor], sums: Tensor, ranks: Group) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation of each column, over the rows in `parts` on all `ranks`.

    The parts are in fp64, and so are `sums` [3, columns], which are zeros to add to. A rank may have no rows.
    """
    for values in parts:
        sums[0] += len(values)
        sums[1] += values.sum(0)
        sums[2] += values.mul_(values).sum(0)
    count, total, squares = ranks.all_reduce(sums)
    spread = (squares / count - (total / count) ** 2).clamp(min=0).sqrt()
    return total / count, spread.clamp(min=1e-4)


def peaks(values: Tensor) -> Tensor:
    """Return the largest magnitude in each row."""
    return torch.maximum(values.amax(1).abs_(), values.amin(1).abs_())


def int8_codes(values: Tensor, scales: Tensor) -> Tensor:
    """Return the codes, as floats, of `values` [rows, columns] with `scales` [rows]."""
    return values.div_(_divisors(scales)).round_().clamp_(-127, 127)


def int4_groups(values: Tensor, group_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return the packed codes of `values` [rows, columns], and each group's scale and offset in `dtype`."""
    groups = values.unflatten(1, (-1, group_size))
    lowest = groups.amin(2)
    scales, offsets = ((groups.amax(2) - lowest) / 15).to(dtype), lowest.to(dtype)
    codes = groups.sub_(offsets[..., None].float()).div_(_divisors(scales)).round_().clamp_(0, 15)
    # Two neighbours are read as one int16, which is several times faster than taking every other one.
    pairs = codes.flatten(1).to(torch.int8).view(torch.int16)
    return pairs.bitwise_or_(pairs >> 4).to(torch.uint8), scales, offsets


def _divisors(scales: Tensor) -> Tensor:
    """Return the scales in fp32 as a column. A scale of zero becomes infinite, so that its codes are zero."""
    return torch.where(scales > 0, scales.float(), torch.inf)[..., None]
