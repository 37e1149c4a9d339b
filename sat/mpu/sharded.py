"""Modules that hold shards, and what can be read off a tree of them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from sat import copy_on_write
from sat.errors import ShardingError
from sat.mpu.group import WHOLE, Group
from sat.mpu.initialize import current_group
from sat.mpu.mode import ThreadModeModule
from sat.sharding import ShardSpec

_skipping_init = ContextVar("skipping_init", default=False)
_settle: ContextVar[Callable[[nn.Parameter], None] | None] = ContextVar("settle", default=None)


@contextmanager
def skipping_init(skip: bool = True) -> Iterator[None]:
    """Within this, sat's layers leave their weights unset, because a checkpoint is about to fill them."""
    token = _skipping_init.set(skip)
    try:
        yield
    finally:
        _skipping_init.reset(token)


@contextmanager
def settling_weights(settle: Callable[[nn.Parameter], None]) -> Iterator[None]:
    """Within this, `settle` gets the weight of each parallel linear layer as soon as that has its values."""
    token = _settle.set(settle)
    try:
        yield
    finally:
        _settle.reset(token)


def weight_settler() -> Callable[[nn.Parameter], None] | None:
    return _settle.get()


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Also of a parameter that ZeRO-3 has divided, and left empty."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def is_skipping_init() -> bool:
    return _skipping_init.get()


class ShardedModule(ThreadModeModule):
    """A module whose parameters may be divided among the ranks of `parallel_group`."""

    def __init__(self) -> None:
        super().__init__()
        self.parallel_group: Group = current_group()
        # Kept here because deepcopy, to_empty and assign=True drop attributes of a Parameter.
        self.shard_specs: dict[str, ShardSpec] = {}

    def register_sharded(self, name: str, whole: torch.Tensor, spec: ShardSpec | None) -> nn.Parameter:
        """Register this rank's share of the initial value `whole` as the parameter `name`."""
        group = self.parallel_group
        if spec is not None:
            if spec.dim >= whole.dim() or whole.size(spec.dim) != spec.size:
                raise ValueError(f"{spec} does not describe {name!r}, whose whole shape is {list(whole.shape)}.")
            spec.check(group.size, f"{type(self).__name__}.{name}")
            self.shard_specs[name] = spec
        parameter = nn.Parameter(
            whole if spec is None or group.size == 1 else spec.split(whole, group.rank, group.size)
        )
        self.register_parameter(name, parameter)
        return parameter

    def _add_weight(
        self,
        shape: tuple[int, ...],
        spec: ShardSpec | None,
        init: Callable[[torch.Tensor], Any] | None,
        **tensor_options: Any,
    ) -> None:
        if init is None or is_skipping_init():
            if spec is not None:
                self.shard_specs["weight"] = spec
                spec.check(self.parallel_group.size, f"{type(self).__name__}.weight")
                shape = spec.shard_shape(shape, self.parallel_group.size)
            self.register_parameter("weight", nn.Parameter(torch.empty(shape, **tensor_options)))
            return
        # Drawing the whole tensor gives the same model for the same seed at every parallel size.
        whole = torch.empty(shape, **tensor_options)
        with torch.no_grad():
            init(whole)
        self.register_sharded("weight", whole, spec)

    def group_of(self, name: str) -> Group:
        """The ranks among which the parameter `name` is divided."""
        return self.parallel_group if name in self.shard_specs else WHOLE


class ShardedList(ShardedModule):
    """Parameters under numbers, with the keys that an `nn.ParameterList` would give them."""

    def __getitem__(self, number: int) -> nn.Parameter:
        return getattr(self, str(int(number)))

    def __iter__(self) -> Iterator[nn.Parameter]:
        return self.parameters()

    def __len__(self) -> int:
        return len(self._parameters)


def shard_specs(model: nn.Module, world: int | None = None) -> dict[str, ShardSpec]:
    """The spec of each state-dict key that has one. With `world`, only of those now divided that many ways."""
    specs = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, ShardedModule) and world in (None, module.parallel_group.size):
            for name, spec in module.shard_specs.items():
                if isinstance(getattr(module, name, None), torch.Tensor):
                    specs[f"{path}.{name}".lstrip(".")] = spec
    return specs


def repartition(modules: Iterable[nn.Module], group: Group) -> None:
    """Turn whole modules into this rank's shards for `group`, in place. Tied weights stay tied."""
    moving = [module for module in modules if isinstance(module, ShardedModule) and module.parallel_group is not group]
    splits = {}
    for module in moving:
        size = module.parallel_group.size
        for name, spec in module.shard_specs.items() if size != group.size else ():
            if size > 1:
                raise ShardingError(
                    f"{type(module).__name__} was built for {size} model-parallel ranks, but the model has "
                    f"{group.size}. Call sat.mpu.initialize_model_parallel({group.size}) before building it."
                )
            spec.check(group.size, f"{type(module).__name__}.{name}")
            splits[id(getattr(module, name))] = getattr(module, name), spec
    for parameter, spec in splits.values():
        parameter.data, parameter.grad = spec.split(parameter.data, group.rank, group.size), None
    for module in moving:
        module.parallel_group = group


def synchronize_replicas(model: nn.Module, group: Group, skip: set[int]) -> list[str]:
    """Give every rank the first rank's whole tensors, except those with an id in `skip`. Names those that differed."""
    if group.size == 1:
        return []
    sharded, differed = shard_specs(model, group.size), []
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name not in sharded and isinstance(tensor, torch.Tensor) and id(tensor) not in skip:
            first = group.broadcast(tensor)
            if not torch.equal(first, tensor):
                differed.append(name)
                copy_on_write.unshare(tensor)
                tensor.data.copy_(first)
    return sorted({name for names in group.gather_objects(differed) for name in names})
