"""Copies to and from an accelerator with few host syncs, and lets indices be checked without reading them there.

While the host waits for the device it queues no work, so each such sync leaves the device idle for a moment.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sat.torch_private import edit_count, is_plain_eager

#: For indices on an accelerator: a lower bound, an upper bound, and the tensor's count of edits when they held.
_BOUNDS = WeakIdKeyDictionary()


def send(x: Tensor, device: torch.device) -> Tensor:
    """Return `x.to(device)`. A copy to CUDA does not wait for queued work, and `x` may be reused at once."""
    if device.type == "cpu" or not x.is_cpu or type(x) is not Tensor or not _runs_eagerly():
        return x.to(device)
    if x.layout is not torch.strided or x.is_nested:
        return x.to(device)
    if device.type == "cuda" and not x.requires_grad:  # only a copy from pinned memory is asynchronous
        moved = torch.empty_like(x, pin_memory=True).copy_(x).to(device, non_blocking=True)
    else:
        moved = x.to(device)
    if x.dtype in (torch.int64, torch.int32) and x.numel():
        with_bounds(moved, int(x.min()), int(x.max()))
    return moved


def send_values(values: Sequence[Any], like: Tensor, dtype: torch.dtype = torch.long) -> Tensor:
    """Return `values` as a tensor on the device of `like`, by way of `send`."""
    return send(torch.tensor(values, dtype=dtype, device="cpu"), like.device)


def to_lists(*tensors: Tensor) -> list[Any]:
    """Return each tensor's `tolist()`, for one host sync in all. They may differ in shape and type."""
    if tensors[0].is_cpu:
        return [x.tolist() for x in tensors]
    joined = torch.cat([x.contiguous().view(-1).view(torch.uint8) for x in tensors]).cpu()
    parts = zip(joined.split([x.nbytes for x in tensors]), tensors, strict=True)
    return [part.clone().view(x.dtype).view(x.shape).tolist() for part, x in parts]  # a clone is aligned for its type


def with_bounds(indices: Tensor, low: int, high: int) -> Tensor:
    """Return `indices`, noting for `are_below` that none is under `low` or over `high`."""
    if not indices.is_cpu and _runs_eagerly():
        _BOUNDS[indices] = (low, high, _edits(indices))
    return indices


def are_below(indices: Tensor, limit: int) -> bool:
    """Whether all `indices` are in `range(limit)`. This is a host sync, unless their known bounds show it."""
    if indices in _BOUNDS:
        low, high, edits = _BOUNDS[indices]
        if low >= 0 and high < limit and edits == _edits(indices):
            return True
    return not ((indices < 0) | (indices >= limit)).any()


def _runs_eagerly() -> bool:
    return not torch.compiler.is_compiling() and is_plain_eager()


def _edits(x: Tensor) -> int | None:
    return None if x.is_inference() else edit_count(x)
