"""SwissArmyTransformer's functions for setting up the process groups and asking for this process's place in them."""

from typing import Any

from sat.mpu.groups import (
    current_group,
    data_group,
    destroy_model_parallel,
    get_node_rank,
    global_rank,
    initialize_model_parallel,
    model_parallel_is_initialized,
)

__all__ = [
    "destroy_model_parallel",
    "get_data_parallel_group",
    "get_data_parallel_rank",
    "get_data_parallel_world_size",
    "get_model_parallel_group",
    "get_model_parallel_rank",
    "get_model_parallel_src_rank",
    "get_model_parallel_world_size",
    "get_node_rank",
    "initialize_model_parallel",
    "model_parallel_is_initialized",
]


def get_model_parallel_group() -> Any:
    """Return the torch process group of the ranks that share this model, or None if there is none."""
    return current_group().handle


def get_model_parallel_rank() -> int:
    """Return this process's rank among those that share its model."""
    return current_group().rank


def get_model_parallel_world_size() -> int:
    """Return the number of ranks that the model is sharded across."""
    return current_group().size


def get_model_parallel_src_rank() -> int:
    """Return the global rank of the first process among those that share this model."""
    return global_rank() - current_group().rank


def get_data_parallel_group() -> Any:
    """Return the torch process group of the ranks that hold the same shard, or None if there is none."""
    return data_group().handle


def get_data_parallel_rank() -> int:
    """Return the index of the model replica that this process belongs to."""
    return data_group().rank


def get_data_parallel_world_size() -> int:
    """Return the number of model replicas."""
    return data_group().size
