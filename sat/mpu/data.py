"""Gives the ranks that share a model the same batch."""

from collections.abc import Mapping, Sequence

import torch

from sat.errors import InputError
from sat.mpu.group import current_accelerator
from sat.mpu.initialize import current_group


def broadcast_data(
    keys: Sequence[str], data: Mapping[str, torch.Tensor] | None, datatype: torch.dtype
) -> dict[str, torch.Tensor]:
    """The first model-parallel rank's tensors under `keys`, on this rank's device. Other ranks may pass None."""
    group = current_group()

    def own_tensors() -> list[torch.Tensor]:
        if group.rank:
            return []
        for key in keys:
            if data is None or key not in data or data[key].dtype != datatype:
                raise InputError(f"broadcast_data needs data[{key!r}], a tensor of {datatype}, on the first rank.")
        return [data[key] for key in keys] if data else []

    tensors = group.together(own_tensors)
    shapes = group.gather_objects([tuple(tensor.shape) for tensor in tensors])[0]
    tensors = tensors or [torch.empty(shape, dtype=datatype) for shape in shapes]
    return {key: group.broadcast(tensor).to(current_accelerator()) for key, tensor in zip(keys, tensors, strict=True)}
