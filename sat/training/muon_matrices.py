"""Chooses the parameters that Muon trains, and says of each which matrices it consists of. AdamW gets the rest."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from sat.errors import CheckpointError, ConfigError
from sat.model.base_model import BaseModel
from sat.model.layers import BaseTransformerLayer
from sat.model.mixin import BaseMixin
from sat.model.mixins.lora_experts import LoraExperts
from sat.model.mixins.targets import innermost, is_named
from sat.mpu.groups import SINGLE_RANK, Group
from sat.mpu.layers import ParallelLinear
from sat.mpu.sharded import ShardedModule, shape_of
from sat.ops.experts import ExpertsLinear
from sat.sharding import ShardSpec
from sat.training.config import TrainConfig

#: The linear layers of a mixin with one of these hooks are heads or routers.
_OUTPUT_HOOKS = ("final_forward", "head_forward", "routing_forward")


@dataclass(frozen=True)
class Matrix:
    """A two-dimensional parameter, whose parts Muon orthogonalises one by one."""

    #: The whole shape, over all tensor-parallel ranks and without padding.
    shape: tuple[int, ...]
    #: The sizes of the parts along `dim`, such as those of Q, K and V, or of each expert.
    parts: tuple[int, ...]
    dim: int = 0
    #: How tensor parallelism shards it, or None if each rank has all of it.
    spec: ShardSpec | None = None


def find_matrices(
    models: Mapping[str, BaseModel], trained: Mapping[str, nn.Parameter], config: TrainConfig, pipe: Group = SINGLE_RANK
) -> dict[str, Matrix]:
    """Return those of the `trained` parameters that are Muon's, by name. With another optimizer there are none.

    Raises if there are none on any stage of `pipe`, or if a pattern of `muon_include` or `muon_exclude` has no match.
    """
    if config.optimizer != "muon":
        return {}
    described: dict[int, Matrix] = {}
    not_hidden = set()  # by id, so that a weight which is tied to an embedding counts as one
    for model in models.values():
        for parameter, matrix, is_hidden in _walk(model):
            described.setdefault(id(parameter), matrix)
            if not is_hidden:
                not_hidden.add(id(parameter))

    chosen, matched = {}, set[str]()
    for name, parameter in trained.items():
        if id(parameter) in described:
            included = [pattern for pattern in config.muon_include if is_named(name, pattern)]
            excluded = [pattern for pattern in config.muon_exclude if is_named(name, pattern)]
            matched.update(included, excluded)
            if (included or id(parameter) not in not_hidden) and not excluded:
                chosen[name] = described[id(parameter)]

    of_stages = pipe.gather_objects((matched, len(chosen)))
    for key in ("muon_include", "muon_exclude"):
        for pattern in getattr(config, key):
            if not any(pattern in patterns for patterns, _ in of_stages):
                raise ConfigError(
                    f"{key} has {pattern!r}, which matches no matrix that trains. "
                    "Give a part of a parameter's name, such as query_key_value or layers.0.mlp."
                )
    if not any(count for _, count in of_stages):
        raise ConfigError(
            "optimizer is muon, but none of the layers' weights train, so AdamW would get every parameter. "
            "Use adamw, or name matrices in muon_include: LoRA's are 'matrix_[AB]'."
        )
    return chosen


def check_same_matrices(config: TrainConfig, stored: Mapping[str, Any]) -> None:
    """Raise if a run that had the settings `stored` is to resume with other parameters under Muon."""
    for key in ("muon_include", "muon_exclude"):
        before, now = sorted(stored.get(key, ())), sorted(getattr(config, key))
        if before != now:
            raise CheckpointError(
                f"The run began with {key}={before}, and cannot resume with {now}, because Muon and AdamW keep "
                "different state. Change it back, or set save to another folder."
            )


def _walk(
    module: nn.Module, in_layer: bool = False, in_head: bool = False, experts: int = 1
) -> Iterator[tuple[nn.Parameter, Matrix, bool]]:
    """Yield each matrix under `module`, with whether it is a hidden layer's weight.

    `experts` is the number of experts whose matrices are stacked in the rows of the parameters here.
    """
    if isinstance(module, BaseMixin | BaseModel):
        in_head = any(hasattr(module, hook) for hook in _OUTPUT_HOOKS)
    if isinstance(module, BaseTransformerLayer):
        in_layer, in_head = True, False
    if isinstance(module, ExpertsLinear | LoraExperts):
        experts = innermost(module).count
    is_hidden = not in_head and (isinstance(module, ParallelLinear) or (in_layer and isinstance(module, nn.Linear)))

    for name, parameter in module.named_parameters(recurse=False):
        if len(shape_of(parameter)) == 2:
            matrix = _describe(module, name, shape_of(parameter), experts)
            if min(matrix.shape) > 1:  # a single row or column is a vector
                yield parameter, matrix, is_hidden and name == "weight"
    for child in module.children():
        yield from _walk(child, in_layer, in_head, experts)


def _describe(module: nn.Module, name: str, shape: tuple[int, ...], experts: int) -> Matrix:
    if isinstance(module, ShardedModule) and name in module.shard_specs:
        spec = module.shard_specs[name]
        shape, parts, dim = spec.full_shape(shape), spec.segments, spec.dim
        sharding = spec if module.parallel_group.size > 1 else None
    else:
        parts, dim, sharding = shape[:1], 0, None
    if experts > 1:
        parts, dim = (shape[0] // experts,) * experts, 0
    return Matrix(shape, parts, dim, sharding)
