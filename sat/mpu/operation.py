"""SwissArmyTransformer's import path for the functions that shard and merge a model in memory."""

from sat.compat.repartition import (
    mp_merge_model_rank0,
    mp_merge_model_send,
    mp_split_model,
    mp_split_model_rank0,
    mp_split_model_receive,
)

__all__ = [
    "mp_merge_model_rank0",
    "mp_merge_model_send",
    "mp_split_model",
    "mp_split_model_rank0",
    "mp_split_model_receive",
]
