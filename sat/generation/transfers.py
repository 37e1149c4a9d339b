"""Moves a decoding step's few values between the host and an accelerator, with as few waits as possible.

While the host waits for the device it queues no work, so each such sync leaves the device idle for a moment.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def to_device(values: Sequence[Any], like: Tensor, dtype: torch.dtype = torch.long) -> Tensor:
    """Return `values` as a tensor on the device of `like`. On CUDA this does not wait for the work that is queued."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(like.device, non_blocking=like.is_cuda)


def to_lists(*tensors: Tensor) -> list[Any]:
    """Return each tensor's `tolist()`, for one host sync in all. They may differ in shape and type."""
    if tensors[0].is_cpu:
        return [x.tolist() for x in tensors]
    joined = torch.cat([x.contiguous().view(-1).view(torch.uint8) for x in tensors]).cpu()
    parts = zip(joined.split([x.nbytes for x in tensors]), tensors, strict=True)
    return [part.clone().view(x.dtype).view(x.shape).tolist() for part, x in parts]  # a clone is aligned for its type
