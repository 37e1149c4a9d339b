"""The engine for torch's FSDP2, which shards the weights, the gradients and the optimizer's state over the ranks.

`fsdp_units` says how the models' parameters are divided and gathered. Tensor parallelism stays in plain tensors, so
what FSDP shards is this rank's tensor-parallel shard of each.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from sat import copy_on_write
from sat.errors import ShardingError
from sat.mpu import groups
from sat.mpu.deferred_weights import deferring_weights
from sat.mpu.stand_in import StandIn, refuse_accumulation_hook
from sat.torch_private import without_subclass_overrides
from sat.training.batches import MicroBatch
from sat.training.config import TrainConfig
from sat.training.engines.base import Engine, ModelInit
from sat.training.engines.fsdp_units import Anchor, GatheringLayers, Unit, make_units
from sat.training.layout import Layout
from sat.training.optim import create_state, half_dtype

_T = TypeVar("_T")


def shard_count(config: TrainConfig, copies: int) -> int:
    """Return how many of the `copies` ranks with the same weights share one copy. Raises if they cannot be grouped."""
    count = config.fsdp_shard_size or copies
    if copies % count:
        raise ShardingError(
            f"fsdp_shard_size is {count}, which does not divide the {copies} ranks that hold the same weights. "
            "Set it to a divisor, or leave it out to shard over all of them."
        )
    return count


class DeferredInit(ModelInit):
    """Leaves the matrices in their checkpoint, or undrawn, until the engine shards them one by one."""

    def building(self) -> AbstractContextManager[None]:
        return deferring_weights()


class FSDPEngine(Engine):
    """Each rank holds some rows of every tensor, and a layer's weights are gathered only while the layer runs.

    `tensors` and `trained` have FSDP's sharded DTensors. The models have stand-ins in their places.
    """

    shards_parameters = True
    needs_backend = True
    #: Whether the layers now stay gathered after they have run.
    _keeps_layers = False

    @classmethod
    def describe(cls, config: TrainConfig) -> str:
        return "FSDP" if config.fsdp_shard_size is None else f"FSDP in groups of {config.fsdp_shard_size}"

    @classmethod
    def check_environment(cls, config: TrainConfig, layout: Layout) -> None:
        shard_count(config, layout.copies.size)
        if layout.device.type == "mps":
            raise ShardingError("FSDP does not run on Apple's GPUs. Leave fsdp out, or set device: cpu.")

    @classmethod
    def model_init(cls, config: TrainConfig, layout: Layout) -> ModelInit:
        return DeferredInit()

    @classmethod
    def building_extra_models(cls) -> AbstractContextManager[None]:
        return deferring_weights()

    # Setting up

    def _unshare_from_forks(self) -> None:
        """Sharding copies every parameter, so no fork can be changed through one."""

    def _collect_tensors(self) -> None:
        super()._collect_tensors()
        sharded = vars(self).get("_sharded", {})
        self.tensors |= sharded
        self.trained = {name: sharded.get(name, parameter) for name, parameter in self.trained.items()}

    def _wrap_model(self) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

        models, half = self.module.model_set.models, half_dtype(self.config)
        self.module.autocast_dtype = half
        by_place = make_units(models, {id(tensor): name for name, tensor in self.tensors.items()})
        self._root: Any = by_place[None]
        self._layers: list[Any] = [unit for unit in dict.fromkeys(by_place.values()) if unit is not self._root]
        self._units: list[Any] = [*self._layers, self._root]
        self._root.layers = nn.ModuleList(self._layers)  # FSDP overlaps the communication of the units under one root

        # Gathered in fp32, a weight's half-precision copy from autocast would stay until the backward pass.
        precision = MixedPrecisionPolicy(half, torch.float32, cast_forward_inputs=False)
        mesh = self._create_mesh()
        for unit in self._units:
            fully_shard(unit, mesh=mesh, reshard_after_forward=unit is not self._root, mp_policy=precision)
        self._root.to_empty(device=self.layout.device)
        self._sharded: dict[str, Any] = {}
        #: What `release` removes.
        self._patches: list[Any] = []
        for unit in self._units:
            self._watch_gradients(unit)
        for unit in self._units:
            self._take_weights(unit)
        if self.layout.copies.size > 1:
            for buffer in self.module.buffers():
                copy_on_write.overwrite(buffer, self.layout.copies.broadcast(buffer))

        self._anchor = Anchor()
        transformers = dict.fromkeys(leaf.transformer for model in models.values() for leaf in model.leaf_models())
        self._patches += [GatheringLayers(transformer, by_place, self._anchor) for transformer in transformers]

    def _create_mesh(self) -> Any:
        """Return the ranks to shard over, and under HSDP in a dimension before that, those with the same shard."""
        from torch.distributed.device_mesh import DeviceMesh

        layout, device = self.layout, self.layout.device.type
        size = shard_count(self.config, layout.copies.size)
        self._shards, self._is_hybrid = layout.copies, size < layout.copies.size
        if not self._is_hybrid:
            return DeviceMesh.from_group(layout.copies.handle, device, mesh_dim_names=("shard",))
        grid = torch.arange(layout.world.size).view(-1, size, layout.tensor.size).permute(2, 0, 1)
        self._shards = groups.own_group(grid.flatten(0, 1).tolist())
        replicas = groups.own_group(grid.transpose(1, 2).flatten(0, 1).tolist())
        handles, own = [replicas.handle, self._shards.handle], grid[layout.tensor.rank].contiguous()
        return DeviceMesh.from_group(handles, device, own, mesh_dim_names=("replicate", "shard"))

    def _watch_gradients(self, unit: Unit) -> None:
        """Have the unit take the gradients that reach its stand-ins, as from an `autograd.Function` that is given one.

        Raises if a parameter has a user's hook for its accumulated gradient.
        """
        for number, (name, parameter, _) in enumerate(unit.weights):
            if parameter.requires_grad:
                take = partial(unit.take_gradient, number)
                with without_subclass_overrides():
                    handle = parameter.register_post_accumulate_grad_hook(take)
                self._patches.append(handle)
                if any(hook not in (take, copy_on_write.unshare) for hook in handle.hooks_dict_ref().values()):
                    for patch in self._patches:
                        patch.remove()
                    refuse_accumulation_hook(name)

    def _take_weights(self, unit: Unit) -> None:
        """Fill the unit's shards with the first rank's values, one tensor at a time, and leave stand-ins behind."""
        copies, device = self.layout.copies, self.layout.device
        for number, (name, parameter, _) in enumerate(unit.weights):
            sharded = self._sharded[name] = unit.own(number)
            values = None if copies.rank else parameter.detach().to(device)
            self._copy_own_rows(sharded, copies.send_to_all(values, 0, parameter.shape, parameter.dtype, device))
            vars(sharded).update({key: value for key, value in vars(parameter).items() if not key.startswith("_")})
            StandIn.take_over(parameter, partial(unit.lent, number), parameter.dtype, device)

    def _attach_optimizer(self) -> None:
        #: What the optimizer updates. A user's need not know of DTensors, and so gets plain views of the shards.
        self._updated: dict[str, Tensor] = dict(self.trained)
        if self.config.has_custom_optimizer:
            views = {id(p): nn.Parameter(_local(p)) for p in self.trained.values()}
            self._updated = {name: views[id(parameter)] for name, parameter in self.trained.items()}
            for group in self.optimizer.param_groups:
                group["params"] = [views[id(parameter)] for parameter in group["params"]]
        create_state(self.optimizer, self._updated.values(), self.config)

    # Passes

    def _run_pass(self, function: Callable[[], _T]) -> tuple[_T, Tensor]:
        """Call `function` with all that is outside the layers gathered. Returns its result, and the pass's anchor."""
        results = []

        def run(anchor: Tensor, _: None) -> Any:
            outer, self._anchor.value = self._anchor.value, anchor
            try:
                results.append(function())
                return self._anchor.value
            finally:
                self._anchor.value = outer

        anchor = self._root.run(run, None, None)
        return results.pop(), anchor

    def accumulate(self, batches: list[MicroBatch], factor: float) -> list[dict[str, Any]]:
        all_metrics = []
        self._reshard()
        at_start = before_last = [unit.num_passes for unit in self._units]
        for number, batch in enumerate(batches, 1):
            # Every backward pass leaves only sharded gradients. Under HSDP, only the last averages the replicas'.
            self._root.set_requires_all_reduce(number == len(batches))
            before_last = [unit.num_passes for unit in self._units]
            (loss, metrics), anchor = self._run_pass(partial(self.module, batch, factor))
            torch.autograd.backward([loss, anchor])
            all_metrics.append(metrics)
        counts = zip(self._units, at_start, before_last, strict=True)
        if self._is_hybrid and (idle := [unit for unit, first, last in counts if first < last == unit.num_passes]):
            self._run_pass(partial(self._run_empty, idle))[1].backward()
        return all_metrics

    def _run_empty(self, units: list[Unit]) -> None:
        """Run units that the last micro-batch did not, such as a critic's, so that their gradients get averaged."""
        for unit in units:
            self._anchor.value = unit.run(lambda anchor, _: anchor, self._anchor.value, None)

    def evaluate(self, batch: MicroBatch) -> Any:
        if self.config.fsdp_keep_gathered and not self._keeps_layers:
            self._keeps_layers = True
            for unit in self._layers:
                unit.set_reshard_after_forward(False, recurse=False)
        return self._run_pass(partial(self.module, batch))[0]

    def _reshard(self) -> None:
        """Drop what passes without gradients have left gathered. It must not outlive a change of the weights."""
        for unit in self._units:
            unit.reshard()
        if self._keeps_layers:
            self._keeps_layers = False
            for unit in self._layers:
                unit.set_reshard_after_forward(True, recurse=False)

    # An update

    def _optimizer_step(self, scale: float) -> float:
        self._reshard()
        self._drop_unused_gradients()
        grads = {name: _local(p.grad) for name, p in self.trained.items() if p.grad is not None}
        norm = self._unscale_and_clip(grads, scale, self._shards, self.layout.tensor)
        if math.isfinite(norm):
            for name, grad in grads.items():
                if self._updated[name] is not self.trained[name]:
                    self._updated[name].grad = grad
            self.optimizer.step()
        self.optimizer.zero_grad()
        for parameter in self.trained.values():
            parameter.grad = None
        return norm

    def _drop_unused_gradients(self) -> None:
        """Remove the zeros that stand for the gradients which no rank had, so that those weights do not decay."""
        used = set().union(*(unit.used for unit in self._units))
        flags = torch.tensor([name in used for name in self.trained], dtype=torch.int32, device=self.layout.device)
        for parameter, count in zip(self.trained.values(), self.layout.copies.all_reduce(flags).tolist(), strict=True):
            if not count:
                parameter.grad = None
        for unit in self._units:
            unit.used.clear()

    # Checkpoints

    def state_holders(self, name: str) -> list[Tensor]:
        return [self._updated[name]]

    def read(self, name: str, key: str | None = None) -> Tensor:
        if name not in self._sharded:
            return self.tensors[name].detach()
        if key == "step":
            return self.optimizer.state[self._updated[name]][key]
        own, shape = _local(self._part(name, key)), self._sharded[name].shape
        rows = math.ceil(shape[0] / self._shards.size)
        padded = torch.cat([own, own.new_zeros(rows - len(own), *shape[1:])]) if len(own) < rows else own
        return torch.cat(self._shards.all_gather(padded))[: shape[0]].view(self.shapes[name])

    def write(self, name: str, key: str | None, value: Tensor) -> None:
        if key == "step":
            self.read(name, key).copy_(value)
        else:
            self._copy_own_rows(self._part(name, key), value)

    def _part(self, name: str, key: str | None) -> Tensor:
        return self._sharded[name] if key is None else self.optimizer.state[self._updated[name]][key]

    def _copy_own_rows(self, target: Tensor, whole: Tensor) -> None:
        """Copy this rank's rows of `whole` into `target`, which is a DTensor or its local part."""
        whole, own = torch.atleast_1d(whole), _local(target)
        start = self._shards.rank * math.ceil(len(whole) / self._shards.size)
        if own.numel():
            own.copy_(whole[start : start + len(own)])

    def release(self, gather: bool) -> None:
        self._reshard()
        self.optimizer.state.clear()
        for patch in self._patches:
            patch.remove()
        if gather:
            for unit in self._units:
                for name, parameter, _ in unit.weights:
                    cast(StandIn, parameter).become_ordinary(self.read(name))
                    _local(self._sharded[name]).untyped_storage().resize_(0)  # FSDP's reference cycles would keep it


def _local(tensor: Any) -> Tensor:
    """Return this rank's part of a DTensor, or a plain tensor as it is. Writing to the result changes the original."""
    with torch.no_grad():
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()
