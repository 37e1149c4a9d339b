"""Counts a model's parameters, for the first line of a run's summary and of a dry run."""

import math

from sat.model.base_model import BaseModel
from sat.mpu.sharded import shape_of, shard_specs
from sat.ops.quantized import quantized_size


def describe_parameters(model: BaseModel, tensor_size: int = 1) -> str:
    """Say how many of the model's parameters train."""
    trained, total = count_parameters(model, tensor_size)
    return f"{type(model).__name__}: {trained:,} of {total:,} parameters train"


def count_parameters(model: BaseModel, tensor_size: int = 1) -> tuple[int, int]:
    """Return the number of values that train, and that of all, over the `tensor_size` ranks that hold the model."""
    specs, trained, total = shard_specs(model, tensor_size), 0, quantized_size(model)
    for name, parameter in model.named_parameters():
        shape = specs[name].full_shape(shape_of(parameter)) if name in specs else shape_of(parameter)
        total += math.prod(shape)
        if parameter.requires_grad:
            trained += math.prod(shape)
    return trained, total
