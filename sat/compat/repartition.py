"""Splits and merges live models, as SwissArmyTransformer's scripts do. Checkpoints need none of this."""

import dataclasses
from typing import Any

import torch
from torch import nn

from sat import copy_on_write
from sat.errors import ShardingError, listing
from sat.model.base_model import BaseModel
from sat.model.transformer import BaseTransformer
from sat.mpu.groups import current_group, world_group
from sat.mpu.initialize import initialize_model_parallel
from sat.mpu.sharded import repartition, shard_specs


def mp_split_model(model: BaseModel, new_model_parallel_size: int) -> None:
    """Keep only this rank's shards of a whole model that every rank holds."""
    initialize_model_parallel(new_model_parallel_size)
    repartition(model.modules(), current_group())
    for module in model.modules():
        if isinstance(module, BaseModel | BaseTransformer):
            module.config = dataclasses.replace(module.config, model_parallel_size=new_model_parallel_size)
        if isinstance(module, BaseTransformer):
            vars(module)["model_parallel_size"] = new_model_parallel_size


def mp_split_model_rank0(model: BaseModel, model_full: nn.Module, use_node_group: bool = True) -> None:
    """Fill every rank's `model` from the `model_full` of rank 0."""
    _split(model, model_full)


def mp_split_model_receive(model: BaseModel, use_node_group: bool = True) -> None:
    """The other ranks' side of `mp_split_model_rank0`."""
    _split(model, None)


def mp_merge_model_rank0(model: BaseModel, model_full: nn.Module) -> None:
    """Fill `model_full` from every rank's `model`."""
    _merge(model, model_full)


def mp_merge_model_send(model: BaseModel) -> None:
    """The other ranks' side of `mp_merge_model_rank0`."""
    _merge(model, None)


@torch.no_grad()
def _split(model: BaseModel, full: nn.Module | None) -> None:
    group, world = model.transformer.parallel_group, world_group()
    specs, whole = shard_specs(model, group.size), world.together(lambda: _whole_state(model, full))
    if not world.gather_objects(full is not None)[0]:
        raise ShardingError("Rank 0 must call mp_split_model_rank0, with the whole model.")
    for name, tensor in model.state_dict(keep_vars=True).items():
        shape = specs[name].whole_shape(tensor.shape) if name in specs else tensor.shape
        value = world.broadcast(whole[name].to(tensor) if world.rank == 0 else tensor.new_empty(shape))
        copy_on_write.overwrite(tensor, specs[name].split(value, group.rank, group.size) if name in specs else value)


@torch.no_grad()
def _merge(model: BaseModel, full: nn.Module | None) -> None:
    group = model.transformer.parallel_group
    specs, whole = shard_specs(model, group.size), group.together(lambda: _whole_state(model, full))
    for name, tensor in model.state_dict().items():
        value = specs[name].join(group.all_gather(tensor)) if name in specs else tensor
        if full is not None:
            copy_on_write.overwrite(whole[name], value)


def _whole_state(model: BaseModel, full: nn.Module | None) -> dict[str, Any]:
    if full is None:
        return {}
    specs, whole = shard_specs(model, model.transformer.parallel_group.size), full.state_dict(keep_vars=True)
    wanted = {
        (k, specs[k].whole_shape(t.shape) if k in specs else tuple(t.shape)) for k, t in model.state_dict().items()
    }
    if odd := sorted({name for name, _ in wanted ^ {(k, tuple(t.shape)) for k, t in whole.items()}}):
        raise ShardingError(f"model_full is not the whole form of model: they disagree on {listing(odd)}.")
    return dict(whole)
