"""Keeps the exact values of parameters that ZeRO is about to cast to half precision.

DeepSpeed casts the whole model, and makes its fp32 master weights from the rounded result. Without the values kept
here, a frozen weight would be saved rounded, and one that trains would start rounded. Each data-parallel rank keeps
one slice of a parameter, in host memory.
"""

import math

import torch
import torch.nn.functional as F

from sat.mpu.groups import Group
from sat.mpu.sharded import shape_of

_ATTRIBUTE = "_unrounded_part"


def keep(parameter: torch.Tensor, values: torch.Tensor, dtype: torch.dtype, replicas: Group) -> None:
    """Attach this rank's slice of `values` to the parameter, unless casting them to `dtype` loses nothing.

    All ranks of `replicas` must pass the same values.
    """
    forget(parameter)
    if torch.equal(values.to(dtype).to(values.dtype), values):
        return
    size = math.ceil(values.numel() / replicas.size)
    part = values.detach().flatten()[replicas.rank * size : (replicas.rank + 1) * size]
    vars(parameter)[_ATTRIBUTE] = F.pad(part, (0, size - len(part))).to("cpu", copy=True)


def kept_dtype(parameter: torch.Tensor) -> torch.dtype | None:
    """Return the dtype of the values that `keep` attached to the parameter, or None if it attached none."""
    part = vars(parameter).get(_ATTRIBUTE)
    return None if part is None else part.dtype


def forget(parameter: torch.Tensor) -> None:
    """Drop the values that `keep` attached to the parameter."""
    vars(parameter).pop(_ATTRIBUTE, None)


def exact_values(tensor: torch.Tensor, replicas: Group) -> torch.Tensor:
    """Return a tensor's values as they were before ZeRO rounded or partitioned it. All `replicas` must call this."""
    part = vars(tensor).get(_ATTRIBUTE, getattr(tensor, "ds_tensor", None))
    if part is None:
        return tensor.detach()
    shape = shape_of(tensor)
    parts = replicas.all_gather(part.to(tensor.device if replicas.size == 1 else replicas.device))
    return torch.cat(parts)[: math.prod(shape)].view(shape)
