"""The engine for DeepSpeed's ZeRO-1 and ZeRO-2, on which `zero3` builds.

DeepSpeed shards the state and communicates. The optimizer, the schedule, the accumulation and the loss scale stay
sat's own, so no kernel has to be compiled, and a run gives the numbers that it would without ZeRO.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from sat.training import unrounded
from sat.training.batches import MicroBatch
from sat.training.config import TrainConfig
from sat.training.engines.base import Engine
from sat.training.engines.deepspeed_setup import deepspeed_config, deepspeed_mpu, import_deepspeed, sums_in_fp32
from sat.training.engines.gradient_sums import summing_in_fp32
from sat.training.engines.layer_places import Place, modules_with_places
from sat.training.engines.zero_order import GradientAnchor, SameOrder
from sat.training.layout import Layout
from sat.training.optim import create_state, half_dtype

#: How many weights are compared with their master weights at a time, which bounds the scratch memory.
_COMPARED_VALUES = 1 << 24


class ZeroEngine(Engine):
    """ZeRO-1 and ZeRO-2: the data-parallel ranks shard the optimizer state, and at stage 2 the gradients too."""

    has_master_weights = True
    needs_backend = True

    @classmethod
    def describe(cls, config: TrainConfig) -> str:
        return f"ZeRO-{config.zero_stage}"

    @classmethod
    def check_environment(cls, config: TrainConfig, layout: Layout) -> None:
        import_deepspeed(config, layout.device)

    def _wrap_model(self) -> None:
        """Prepare the parameters. DeepSpeed itself takes the model together with the optimizer, in the next step."""
        self._deepspeed = import_deepspeed(self.config, self.layout.device)
        #: The attributes that each module had before DeepSpeed added its own.
        self._attribute_names = {module: set(vars(module)) for module in self.module.modules()}
        parameter: Any
        for name, parameter in self.trained.items():  # without these marks, its gradient norm is wrong
            parameter.tensor_model_parallel = name in self.specs
            parameter.ds_pipe_replicated = not self.owns(name)
        #: The frozen weights that came in half precision, and so are given back in it. `zero_init` has cast them all.
        self._half = {name for name, tensor in self.tensors.items() if tensor.dtype.itemsize == 2} - set(self.trained)
        if self.config.zero_init and any(unrounded.kept_dtype(self.tensors[name]) for name in self._half):
            self._half = set()
        self._keep_unrounded_values()

    def _keep_unrounded_values(self) -> None:
        """Keep the exact values of each parameter that checkpoints hold, before DeepSpeed rounds it."""
        half, model_set, replicas = half_dtype(self.config), self.module.model_set, self.layout.copies
        if half is None:
            return
        for name, tensor in self.tensors.items():
            is_saved = model_set.prefix_of(name) in ("", *model_set.saved_prefixes)
            is_kept = hasattr(tensor, "ds_id")  # `ZeroInit` has already kept its exact values
            if is_saved and isinstance(tensor, nn.Parameter) and tensor.dtype != half and not is_kept:
                unrounded.keep(tensor, replicas.broadcast(tensor.detach()), half, replicas)

    def _attach_optimizer(self) -> None:
        num_trained = sum(math.prod(self.shapes[name]) for name in self.trained)
        self._engine, self._zero, *_ = self._deepspeed.initialize(
            model=self.module,
            optimizer=self.optimizer,
            config=deepspeed_config(self.config, self.layout, num_trained),
            mpu=deepspeed_mpu(self.layout),
        )
        self._zero.optimizer = self.optimizer  # DeepSpeed replaces an Adagrad by one of its own
        create_state(self.optimizer, self._partitions(), self.config)
        self.link_optimizer_state()
        for name, parameter in self.trained.items():  # the master weights start from the exact values
            if unrounded.kept_dtype(parameter) is not None:
                self.write(name, None, unrounded.exact_values(parameter, self.layout.copies).float())
                unrounded.forget(parameter)
        self._keep_ranks_in_step()

    def _keep_ranks_in_step(self) -> None:
        """Have the gradients arrive in the same order on all ranks, which matters from stage 2 on. See `zero_order`."""
        self._gradient_order = SameOrder(
            self.layout.copies,
            f"The ranks' gradients differ in order, so ZeRO-{self.config.zero_stage} would mix them up",
            "Have each rank's pass use the same layers and parameters, or use fsdp in place of zero_stage.",
        )
        #: What `release` removes.
        self._order_hooks: list[Any] = []
        if self.config.zero_stage > 1 and self.layout.copies.size > 1:
            self._order_hooks.append(GradientAnchor(self.module, self._anchored_parameters(), self.layout.device))
            for name, parameter in self.trained.items():
                note = partial(self._gradient_order.note, name)
                self._order_hooks.append(parameter.register_post_accumulate_grad_hook(note))

    def _anchored_parameters(self) -> dict[Place, list[nn.Parameter]]:
        """Return the parameters that train, by their place. Compiled code gives all of its gradients at its end."""
        parameters: dict[Place, list[nn.Parameter]] = {}
        for model in self.module.model_set.models.values():
            for module, place in modules_with_places(model):
                trained = [parameter for parameter in module.parameters(recurse=False) if parameter.requires_grad]
                if trained:
                    parameters.setdefault(None if self.config.compile else place, []).extend(trained)
        return parameters

    def _partitions(self) -> list[torch.Tensor]:
        """Return this rank's flat fp32 slices of the master weights. They are what the optimizer now updates."""
        return self._zero.single_partition_of_fp32_groups

    def state_holders(self, name: str) -> list[torch.Tensor]:
        return self.optimizer_groups[name]["params"]

    def link_optimizer_state(self) -> None:
        self._zero._relink_hp_params_optimizer_state()
        # Otherwise DeepSpeed links it amid the first step, and so adds an empty state that an optimizer may trip over.
        self._zero._hp_optimizer_states_linked = True

    def set_loss_scale(self, scale: float) -> float:
        self._zero.loss_scale = scale
        return 1.0  # DeepSpeed's backward applies it

    def accumulate(self, batches: list[MicroBatch], factor: float) -> list[dict[str, Any]]:
        all_metrics = []
        with self._accumulating(len(batches)):
            for number, batch in enumerate(batches, 1):
                if self._engine.managed_gradient_accumulation():
                    self._engine.set_gradient_accumulation_boundary(number == len(batches))
                loss, metrics = self._engine(batch, factor)
                self._engine.backward(loss, scale_wrt_gas=False)
                all_metrics.append(metrics)
        if self._order_hooks:
            self._gradient_order.check()
        return all_metrics

    def _accumulating(self, num_batches: int) -> AbstractContextManager[None]:
        """Return the context for an update's backward passes, in which ZeRO-1's gradients add up in fp32.

        At the other stages DeepSpeed does that. Asked to at stage 1, it would skip no step whose gradients overflow.
        """
        if self.config.zero_stage == 1 and num_batches > 1 and sums_in_fp32(self.config):
            return summing_in_fp32(self.trained.values())
        return nullcontext()

    def _optimizer_step(self, scale: float) -> float:
        if self.config.zero_stage == 1:  # it reduces the gradients that it finds now, so all ranks need the same ones
            for parameter in self.trained.values():
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        self._adopt_edits()
        self._engine.step()
        return math.inf if self._zero.overflow else float(self._engine.get_global_grad_norm())

    def _adopt_edits(self) -> None:
        """Copy into the master weights what a hook or a callback has changed in place, as by clamping or pruning.

        Otherwise the next update would undo it, and no checkpoint would have it.
        """
        for master, of_ranks in zip(self._partitions(), self._zero.parallel_partitioned_bit16_groups, strict=True):
            own = of_ranks[self.layout.copies.rank].detach()
            for exact, used in zip(master.detach().split(_COMPARED_VALUES), own.split(_COMPARED_VALUES), strict=True):
                used = used.to(exact.device)
                exact.copy_(torch.where(used == exact.to(used.dtype), exact, used))

    def refresh_buffers(self) -> None:
        """A save begins with this, so the master weights are brought up to date too."""
        super().refresh_buffers()
        self._adopt_edits()

    def evaluate(self, batch: MicroBatch) -> Any:
        return self._engine(batch)

    def dtype_of(self, name: str, key: str | None = None) -> torch.dtype:
        is_half_moment = key == "exp_avg" and self.config.first_moment_dtype != "float32"
        if name in self.trained and not is_half_moment:
            return torch.float32
        return unrounded.kept_dtype(self.tensors[name]) or super().dtype_of(name, key)

    def read(self, name: str, key: str | None = None) -> torch.Tensor:
        tensor, utils = self.tensors[name], self._deepspeed.utils
        if key == "step":
            return self.optimizer.state[self._partitions()[0]]["step"]
        if key is not None:
            return utils.safe_get_full_optimizer_state(tensor, key).to(self.dtype_of(name, key))
        if name in self.trained:
            return utils.safe_get_full_fp32_param(tensor)
        return unrounded.exact_values(tensor, self.layout.copies)

    def write(self, name: str, key: str | None, value: torch.Tensor) -> None:
        if key == "step":  # all parameters of a partition share one step count
            for partition in self._partitions():
                self.optimizer.state[partition]["step"].clamp_(min=float(value))
        else:
            self._write_partition(self.trained[name], key, value)

    def _write_partition(self, parameter: Any, key: str | None, value: torch.Tensor) -> None:
        """Copy this rank's part of `value` into the parameter's master weights, or into its optimizer state `key`."""
        if key is None:
            self._deepspeed.utils.safe_set_full_fp32_param(parameter, value)
        else:
            self._deepspeed.utils.safe_set_full_optimizer_state(parameter, value, key)

    def release(self, gather: bool) -> None:
        for hook in self._order_hooks:
            hook.remove()
        if not gather:
            self._engine.destroy()
            return
        self._adopt_edits()
        # DeepSpeed has written on every parameter and module. So the parameters are replaced, and the modules cleaned.
        replacements = {}
        for name, tensor in self.tensors.items():
            if isinstance(tensor, nn.Parameter):
                replacements[id(tensor)] = self._plain_parameter(name)
        self._engine.destroy()
        for module, names in self._attribute_names.items():
            # ZeRO-3 swaps `_parameters` for a dict that gathers on access, which `dict.items` avoids.
            parameters = {key: replacements.get(id(old), old) for key, old in dict.items(module._parameters)}
            for key in set(vars(module)) - names:
                del vars(module)[key]
            vars(module)["_parameters"] = parameters

    def _plain_parameter(self, name: str) -> nn.Parameter:
        """Return an ordinary parameter with the gathered values of this one, in fp32 unless it came in half."""
        old = self.tensors[name]
        values = self.read(name).to(self.layout.device, copy=True)
        keeps_dtype = name in self._half or not values.is_floating_point()
        new = nn.Parameter(values if keeps_dtype else values.float(), old.requires_grad)
        vars(new).update({key: vars(old)[key] for key in ("no_weight_decay", "lr_scale") if key in vars(old)})
        return new
