"""Tensor parallelism on torch.distributed ("mpu" is Megatron's name: model parallel utilities).

Without a process group there is one rank, and every collective returns its input.
"""

from sat._lazy import lazy_exports
from sat.mpu.collectives import (
    broadcast_data,
    copy_to_model_parallel_region,
    gather_from_model_parallel_region,
    reduce_from_model_parallel_region,
    scatter_to_model_parallel_region,
    vocab_parallel_cross_entropy,
)
from sat.mpu.initialize import (
    destroy_model_parallel,
    get_data_parallel_group,
    get_data_parallel_rank,
    get_data_parallel_world_size,
    get_model_parallel_group,
    get_model_parallel_rank,
    get_model_parallel_src_rank,
    get_model_parallel_world_size,
    get_node_rank,
    initialize_model_parallel,
    model_parallel_is_initialized,
)
from sat.mpu.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding, VocabParallelHead
from sat.mpu.random import checkpoint, get_cuda_rng_tracker
from sat.mpu.sharded import shard_specs
from sat.mpu.utils import divide, split_tensor_along_last_dim

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "VocabParallelHead",
    "broadcast_data",
    "checkpoint",
    "copy_to_model_parallel_region",
    "destroy_model_parallel",
    "divide",
    "gather_from_model_parallel_region",
    "get_cuda_rng_tracker",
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
    "reduce_from_model_parallel_region",
    "scatter_to_model_parallel_region",
    "shard_specs",
    "split_tensor_along_last_dim",
    "vocab_parallel_cross_entropy",
]

__getattr__ = lazy_exports(__name__, {"sat.mpu.operation": ["mp_split_model"]})
