"""SwissArmyTransformer's functions that split a model in memory over tensor-parallel ranks, and merge it again.

Checkpoints need none of this, since loading reshards them.
"""

import dataclasses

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
    """Shard `model` in place. Every rank must hold the same full model, and keeps only its own part of each weight."""
    initialize_model_parallel(new_model_parallel_size)
    repartition(model.modules(), current_group())
    for module in model.modules():
        if isinstance(module, BaseModel | BaseTransformer):
            module.config = dataclasses.replace(module.config, model_parallel_size=new_model_parallel_size)
        if isinstance(module, BaseTransformer):
            vars(module)["model_parallel_size"] = new_model_parallel_size


def mp_split_model_rank0(model: BaseModel, model_full: nn.Module, use_node_group: bool = True) -> None:
    """On rank 0: copy the weights of `model_full` into the sharded `model` of every rank.

    The other ranks call `mp_split_model_receive` meanwhile. `use_node_group` has no effect.
    """
    _split(model, model_full)


def mp_split_model_receive(model: BaseModel, use_node_group: bool = True) -> None:
    """On the ranks above 0: receive this rank's shards into `model`, while rank 0 calls `mp_split_model_rank0`."""
    _split(model, None)


def mp_merge_model_rank0(model: BaseModel, model_full: nn.Module) -> None:
    """On rank 0: gather the shards of every rank's `model` into `model_full`. The others call `mp_merge_model_send`."""
    _merge(model, model_full)


def mp_merge_model_send(model: BaseModel) -> None:
    """On the ranks above 0: send the shards of `model`, while rank 0 calls `mp_merge_model_rank0`."""
    _merge(model, None)


@torch.no_grad()
def _split(model: BaseModel, full: nn.Module | None) -> None:
    group, world = model.transformer.parallel_group, world_group()
    specs = shard_specs(model, group.size)
    full_state = world.together(lambda: _full_state(model, full))
    if not world.gather_objects(full is not None)[0]:
        raise ShardingError("Rank 0 must call mp_split_model_rank0, with the full model.")
    for name, tensor in model.state_dict(keep_vars=True).items():
        shape = specs[name].full_shape(tensor.shape) if name in specs else tensor.shape
        value = world.broadcast(full_state[name].to(tensor) if world.rank == 0 else tensor.new_empty(shape))
        copy_on_write.overwrite(tensor, specs[name].split(value, group.rank, group.size) if name in specs else value)


@torch.no_grad()
def _merge(model: BaseModel, full: nn.Module | None) -> None:
    group = model.transformer.parallel_group
    specs = shard_specs(model, group.size)
    full_state = group.together(lambda: _full_state(model, full))
    for name, tensor in model.state_dict().items():
        value = specs[name].join(group.all_gather(tensor)) if name in specs else tensor
        if full is not None:
            copy_on_write.overwrite(full_state[name], value)


def _full_state(model: BaseModel, full: nn.Module | None) -> dict[str, torch.Tensor]:
    """Return the state dict of `full`, after checking that it has the names and the unsharded shapes of `model`."""
    if full is None:
        return {}
    specs = shard_specs(model, model.transformer.parallel_group.size)
    expected = {}
    for name, tensor in model.state_dict().items():
        expected[name] = specs[name].full_shape(tensor.shape) if name in specs else tuple(tensor.shape)
    full_state = full.state_dict(keep_vars=True)
    found = {name: tuple(tensor.shape) for name, tensor in full_state.items()}
    different = sorted(name for name in expected | found if expected.get(name) != found.get(name))
    if different:
        raise ShardingError(f"model_full is not the unsharded form of model: they disagree on {listing(different)}.")
    return full_state
