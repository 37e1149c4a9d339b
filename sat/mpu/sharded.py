"""The base class of modules with sharded parameters, and the functions that list, shard and synchronise them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn

from sat import copy_on_write
from sat.errors import ShardingError
from sat.mpu.deferred_weights import DeferredWeight, defer_drawing, is_deferring
from sat.mpu.eval_mode import ThreadModeModule
from sat.mpu.groups import SINGLE_RANK, Group, current_group
from sat.sharding import ShardSpec

_skipping_init = ContextVar("skipping_init", default=False)
_on_ready: ContextVar[Callable[[nn.Parameter], None] | None] = ContextVar("on_ready", default=None)


@contextmanager
def skipping_init(skip: bool = True) -> Iterator[None]:
    """Inside this context, new layers leave their weights uninitialised, because a checkpoint is about to fill them."""
    token = _skipping_init.set(skip)
    try:
        yield
    finally:
        _skipping_init.reset(token)


def is_skipping_init() -> bool:
    """Return whether this code runs inside `skipping_init`."""
    return _skipping_init.get()


@contextmanager
def on_weight_ready(on_ready: Callable[[nn.Parameter], None]) -> Iterator[None]:
    """Inside this context, call `on_ready` on each parallel linear layer's weight as soon as it has its values.

    ZeRO-3 uses this to partition a model layer by layer, so that no rank ever holds all of it.
    """
    token = _on_ready.set(on_ready)
    try:
        yield
    finally:
        _on_ready.reset(token)


def weight_ready_callback() -> Callable[[nn.Parameter], None] | None:
    """Return the function that the enclosing `on_weight_ready` block was given, or None outside one."""
    return _on_ready.get()


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return a tensor's shape. For a parameter that ZeRO-3 has partitioned and left empty, return its real shape."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


class ShardedModule(ThreadModeModule):
    """A module whose parameters may be sharded across the ranks of `parallel_group`.

    `shard_specs` says how each sharded parameter is split. All other parameters are replicated.
    """

    def __init__(self) -> None:
        super().__init__()
        self.parallel_group: Group = current_group()
        # Kept here because deepcopy, to_empty and assign=True drop attributes of a Parameter.
        self.shard_specs: dict[str, ShardSpec] = {}

    def register_sharded(self, name: str, whole: torch.Tensor, spec: ShardSpec | None) -> nn.Parameter:
        """Register this rank's shard of the full initial value `whole` as the parameter `name`, and return it.

        With `spec=None` the parameter is replicated.
        """
        group = self.parallel_group
        if spec is not None:
            if spec.dim >= whole.dim() or whole.size(spec.dim) != spec.size:
                raise ValueError(f"{spec} does not describe {name!r}, whose whole shape is {list(whole.shape)}.")
            spec.check(group.size, f"{type(self).__name__}.{name}")
            self.shard_specs[name] = spec
            if group.size > 1:
                whole = spec.split(whole, group.rank, group.size)
        parameter = nn.Parameter(whole)
        self.register_parameter(name, parameter)
        return parameter

    def _add_weight(
        self,
        shape: tuple[int, ...],
        spec: ShardSpec | None,
        init: Callable[[torch.Tensor], Any] | None,
        **tensor_options: Any,
    ) -> None:
        """Register this rank's shard of a `weight` whose full shape is `shape`. With no `init`, leave it unset."""
        if init is None or is_skipping_init():
            if spec is not None:
                self.shard_specs["weight"] = spec
                spec.check(self.parallel_group.size, f"{type(self).__name__}.weight")
                shape = spec.shard_shape(shape, self.parallel_group.size)
            weight = nn.Parameter(torch.empty(shape, **tensor_options))
            self.register_parameter("weight", weight)
            if is_deferring() and not weight.is_meta:
                DeferredWeight.defer(weight, partial(torch.zeros, shape), weight.dtype, weight.device)
            return
        # Drawing the whole tensor gives the same model for the same seed at every parallel size.
        whole = torch.empty(shape, **tensor_options)
        if is_deferring() and not whole.is_meta:
            weight = self.register_sharded("weight", whole, spec)
            draw = partial(_drawn_shard, init, shape, whole.dtype, whole.device, spec, self.parallel_group)
            defer_drawing(weight, draw, type(self).__name__)
            return
        with torch.no_grad():
            init(whole)
        self.register_sharded("weight", whole, spec)

    def group_of(self, name: str) -> Group:
        """Return the ranks that the parameter `name` is sharded across. A replicated one has a group of one."""
        return self.parallel_group if name in self.shard_specs else SINGLE_RANK


def _drawn_shard(
    init: Callable[[torch.Tensor], Any],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    spec: ShardSpec | None,
    group: Group,
) -> torch.Tensor:
    """Draw a whole weight, and return this rank's shard of it."""
    whole = torch.empty(shape, dtype=dtype, device=device)
    with torch.no_grad():
        init(whole)
    return whole if spec is None or group.size == 1 else spec.split(whole, group.rank, group.size)


class ShardedList(ShardedModule):
    """A list of sharded parameters, with the state-dict keys that an `nn.ParameterList` would give them."""

    def __getitem__(self, number: int) -> nn.Parameter:
        return getattr(self, str(int(number)))

    def __iter__(self) -> Iterator[nn.Parameter]:
        return self.parameters()

    def __len__(self) -> int:
        return len(self._parameters)

    def keep_only(self, numbers: Iterable[int]) -> bool:
        """Delete all other parameters, and keep the numbering. If one of `numbers` is absent, only return False."""
        wanted, held = set(map(str, numbers)), set(self.shard_specs)
        if not wanted <= held:
            return False
        for name in held - wanted:
            delattr(self, name)
            del self.shard_specs[name]
        return True


def shard_specs(model: nn.Module, world: int | None = None) -> dict[str, ShardSpec]:
    """Map the state-dict key of each tensor that tensor parallelism shards to its `ShardSpec`.

    With `world`, include only the tensors that are now sharded across that many ranks.
    """
    specs = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, ShardedModule) and world in (None, module.parallel_group.size):
            for name, spec in module.shard_specs.items():
                if isinstance(getattr(module, name, None), torch.Tensor):
                    specs[f"{path}.{name}".lstrip(".")] = spec
    return specs


def repartition(modules: Iterable[nn.Module], group: Group) -> None:
    """Shard unsharded modules across `group` in place, keeping this rank's part. Tied weights stay tied."""
    moving = [module for module in modules if isinstance(module, ShardedModule) and module.parallel_group is not group]
    splits = {}
    for module in moving:
        size = module.parallel_group.size
        if size == group.size:
            continue
        for name, spec in module.shard_specs.items():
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
    """Copy the first rank's replicated tensors to all ranks, and return the names of those that differed.

    Tensors whose `id` is in `skip` are left alone.
    """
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
