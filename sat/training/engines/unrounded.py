"""The exact values of parameters that ZeRO is about to cast to a half type.

DeepSpeed casts the whole model, and makes its fp32 master weights from the result. Without these values a frozen
weight would be saved rounded, and one that trains would start so. The replicas share them out, in host memory.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F

from sat.mpu.groups import Group
from sat.mpu.sharded import shape_of

_ATTRIBUTE = "_unrounded_part"


def keep(parameter: torch.Tensor, values: torch.Tensor, dtype: torch.dtype, replicas: Group) -> None:
    """Keep this replica's part of `values`, unless `dtype` holds them exactly. All must pass the same values."""
    forget(parameter)
    if torch.equal(values.to(dtype).to(values.dtype), values):
        return
    size = math.ceil(values.numel() / replicas.size)
    part = values.detach().flatten()[replicas.rank * size : (replicas.rank + 1) * size]
    vars(parameter)[_ATTRIBUTE] = F.pad(part, (0, size - len(part))).to("cpu", copy=True)


def kept_dtype(parameter: torch.Tensor) -> torch.dtype | None:
    """The type of the values that are kept for it, or None if there are none."""
    part = vars(parameter).get(_ATTRIBUTE)
    return None if part is None else part.dtype


def forget(parameter: torch.Tensor) -> None:
    vars(parameter).pop(_ATTRIBUTE, None)


def exact_values(tensor: Any, replicas: Group) -> torch.Tensor:
    """The tensor as it was before ZeRO rounded or partitioned it. Every replica must call this."""
    part = vars(tensor).get(_ATTRIBUTE, getattr(tensor, "ds_tensor", None))
    if part is None:
        return tensor.detach()
    shape = shape_of(tensor)
    parts = replicas.all_gather(part.to(tensor.device if replicas.size == 1 else replicas.device))
    return torch.cat(parts)[: math.prod(shape)].view(shape)
