"""Rounds a matrix of floats to the codes and scales that a `QuantizedWeight` stores.

It reads a few rows at a time into a buffer that stays in a CPU's cache, and works on them in place. So the matrix never
has to be in memory as floats.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sat.kernels.memory import copy_into
from sat.mpu.groups import SINGLE_RANK, Group

#: How many weights are quantized at a time. On a CPU, more would add to the peak memory of a load.
_CPU_SLICE, _ACCELERATOR_SLICE = 1 << 17, 1 << 26

#: Stands for the class in `quantized`, which imports this module.
QuantizedWeight = Any
#: Returns the given rows of the matrix.
RowReader = Callable[[slice], Tensor]


def fill(weight: QuantizedWeight, read: RowReader, tokens: int | None = None) -> None:
    """Set the buffers of `weight` from this rank's floats. All the ranks that share it must call this together.

    For an embedding table, `tokens` is its number of rows without padding.
    """
    spec = weight.shard_specs.get("codes")
    ranks = SINGLE_RANK if spec is None else weight.parallel_group
    if tokens is not None:
        _measure_columns(weight, read, tokens, ranks)
    if weight.offsets is not None:
        _fill_groups(weight, read)
    else:
        _fill_rows(weight, read, ranks if spec and spec.dim == 1 else SINGLE_RANK)


def _slices(
    weight: QuantizedWeight, read: RowReader, count: int, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[slice, Tensor]]:
    """Yield the first `count` rows a few at a time, with their values in one buffer that the caller may overwrite."""
    step = max(1, min(count, (_CPU_SLICE if device.type == "cpu" else _ACCELERATOR_SLICE) // weight.shape[1]))
    buffer = torch.empty(step, weight.shape[1], dtype=dtype, device=device)
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        yield rows, copy_into(buffer[: rows.stop - start], read(rows))


def _standardised_slices(weight: QuantizedWeight, read: RowReader) -> Iterator[tuple[slice, Tensor]]:
    """Yield all rows in fp32 as `_slices` does. Those of an embedding table have their columns centred and scaled."""
    for rows, values in _slices(weight, read, len(weight), torch.float32, weight.codes.device):
        if weight.means is not None:
            values.sub_(weight.means.float()).div_(weight.spreads.float())
        yield rows, values


def _measure_columns(weight: QuantizedWeight, read: RowReader, tokens: int, ranks: Group) -> None:
    """Set a table's `means` and `spreads` from the rows of real tokens on all `ranks`.

    The sums need float64, which Apple's GPUs lack, so they are taken on the CPU.
    """
    sums = torch.zeros(3, weight.shape[1], dtype=torch.float64, device="cpu")
    for _, values in _slices(weight, lambda rows: read(rows).cpu(), tokens, torch.float64, sums.device):
        sums[0] += len(values)
        sums[1] += values.sum(0)
        sums[2] += values.mul_(values).sum(0)
    count, total, squares = ranks.all_reduce(sums)
    spreads = (squares / count - (total / count) ** 2).clamp(min=0).sqrt().clamp(min=1e-4)
    weight.means.copy_((total / count).to(weight.means.dtype))
    weight.spreads.copy_(spreads.to(weight.spreads.dtype))


def _fill_rows(weight: QuantizedWeight, read: RowReader, ranks: Group) -> None:
    """Quantize to 8 bits, with a scale for each row. `ranks` are those that split the columns."""
    if ranks.size > 1:  # they must agree on each row's scale, which they do in a single all-reduce
        peaks = torch.cat([_peaks(values) for _, values in _standardised_slices(weight, read)])
        weight.scales.copy_(ranks.all_reduce(peaks, dist.ReduceOp.MAX) / 127)
    for rows, values in _standardised_slices(weight, read):
        if ranks.size == 1:
            weight.scales[rows] = _peaks(values) / 127
        weight.codes[rows] = _to_steps(values, weight.scales[rows]).clamp_(-127, 127)


def _fill_groups(weight: QuantizedWeight, read: RowReader) -> None:
    """Quantize to 4 bits, with a scale and an offset for each group."""
    for rows, values in _standardised_slices(weight, read):
        groups = values.unflatten(1, (-1, weight.group_size))
        lowest = groups.amin(2)
        weight.offsets[rows], weight.scales[rows] = lowest, (groups.amax(2) - lowest) / 15
        _to_steps(groups.sub_(weight.offsets[rows, :, None].float()), weight.scales[rows]).clamp_(0, 15)
        # Two neighbours are read as one int16, which is several times faster than taking every other one.
        pairs = values.to(torch.int8).view(torch.int16)
        weight.codes[rows] = pairs.bitwise_or_(pairs >> 4)


def _peaks(values: Tensor) -> Tensor:
    """Return the largest magnitude in each row."""
    return torch.maximum(values.amax(1).abs_(), values.amin(1).abs_())


def _to_steps(values: Tensor, scales: Tensor) -> Tensor:
    """Turn `values` in place into the nearest multiples of their `scales`. A scale of zero gives zeros."""
    return values.div_(torch.where(scales > 0, scales.float(), torch.inf)[..., None]).round_()
