"""The engines for DeepSpeed's ZeRO, stages 1 to 3.

DeepSpeed shards the state and communicates. The optimizer, the schedule, the accumulation and the loss scale stay
sat's own, so no kernel has to be compiled, and a run gives the numbers that it would without ZeRO.
"""

import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sat.errors import ConfigError, MixinError, ShardingError, listing
from sat.model.base_model import BaseModel
from sat.model.mixins.lora_layer import LoraLinear
from sat.mpu.sharded import on_weight_ready
from sat.torch_private import edit_count, forward_hooks
from sat.training import unrounded
from sat.training.batches import MicroBatch
from sat.training.config import TrainConfig
from sat.training.engines import deepspeed_json
from sat.training.engines.base import Engine, ModelInit
from sat.training.engines.gradient_sums import summing_in_fp32
from sat.training.engines.layer_places import Place, modules_with_places
from sat.training.engines.zero_order import GradientAnchor, SameOrder
from sat.training.layer_weights import layer_finder
from sat.training.layout import Layout
from sat.training.optim import create_state, half_dtype

#: DeepSpeed's default size for its buffer of gradients, which it allocates however few parameters train.
_DEFAULT_BUCKET_SIZE = 500_000_000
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
            config=_deepspeed_config(self.config, self.layout, num_trained),
            mpu=_deepspeed_mpu(self.layout),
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
        if self.config.zero_stage == 1 and num_batches > 1 and _sums_in_fp32(self.config):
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


class Zero3Engine(ZeroEngine):
    """ZeRO-3: the parameters are sharded too, and each module's are gathered when it is called."""

    shards_parameters = True

    @classmethod
    def model_init(cls, config: TrainConfig, layout: Layout) -> ModelInit:
        return ZeroInit(config, layout) if config.zero_init else ModelInit()

    def _wrap_model(self) -> None:
        """Also shard the parameters, one at a time. DeepSpeed would first move all of them to the device."""
        super()._wrap_model()
        sharder = _Sharder(self.config, self.layout)
        for parameter in self.module.parameters():
            if not hasattr(parameter, "ds_id"):
                sharder.shard(parameter)

    def _attach_optimizer(self) -> None:
        own_hooks = {module: set().union(*forward_hooks(module)) for module in self.module.modules()}
        super()._attach_optimizer()
        for model in self.module.model_set.models.values():
            self._gather_for_mixin_hooks(model, own_hooks)
        if self.layout.copies.size > 1:
            self._watch_calls()

    def _anchored_parameters(self) -> dict[Place, list[nn.Parameter]]:
        """Only those outside the layers are gathered from the start of a pass. `_watch_calls` sees to the others."""
        outside = []
        for model in self.module.model_set.models.values():
            outside += [parameter for parameter in _outside_layers(model) if parameter.requires_grad]
        return {None: outside}

    def _watch_calls(self) -> None:
        """Raise at the end of a pass if the ranks have called different modules, and so mixed up their weights."""
        calls = SameOrder(
            self.layout.copies,
            "ZeRO-3 gathers a module's weights when it is called, but the ranks call different ones",
            "Call the same parts of the layers on every rank, or use fsdp or zero_stage 2.",
        )
        for prefix, model in self.module.model_set.models.items():
            layer_of = layer_finder(model)
            for path, module in model.named_modules():
                if layer_of(f"{path}.") is not None and any(True for _ in module.parameters()):
                    self._order_hooks.append(module.register_forward_pre_hook(partial(calls.note, prefix + path)))
        self._order_hooks.append(self.module.register_forward_pre_hook(lambda *_: calls.names.clear()))
        self._order_hooks.append(self.module.register_forward_hook(lambda *_: calls.check(), prepend=True))

    def _gather_for_mixin_hooks(self, model: BaseModel, own_hooks: dict[nn.Module, set[int]]) -> None:
        """Have DeepSpeed gather the parameters that a mixin's hook may use without calling the module that owns them.

        Everything outside the layers stays gathered for a whole pass, and a LoRA layer gathers all of its own.
        `own_hooks` has the ids of the torch hooks that each module had before DeepSpeed added its own.
        """
        gather_with = self._deepspeed.zero.register_external_parameter
        layer_of = layer_finder(model)
        for parameter in _outside_layers(model):
            gather_with(self.module, parameter)
        for path, module in model.named_modules():
            if layer_of(f"{path}.") is None:
                # DeepSpeed's hooks here would rule out the fused loss, and need every rank to cut as many chunks.
                for hooks in forward_hooks(module):
                    for key in set(hooks) - own_hooks[module]:
                        del hooks[key]
                continue
            for child in module.children():
                if isinstance(module, LoraLinear) or isinstance(child, nn.ParameterList | nn.ParameterDict):
                    for parameter in child.parameters():
                        gather_with(module, parameter)

    def _partitions(self) -> list[torch.Tensor]:
        return self._zero.fp32_partitioned_groups_flat

    def state_holders(self, name: str) -> list[torch.Tensor]:
        groups, numbers = self.optimizer.param_groups, self._zero.sub_group_to_group_id
        return [flat for i, flat in enumerate(self._partitions()) if groups[numbers[i]] is self.optimizer_groups[name]]

    def accumulate(self, batches: list[MicroBatch], factor: float) -> list[dict[str, Any]]:
        """Also raise if a pass changes a parameter in place. It changes a gathered copy, which is then dropped."""
        before = {name: edit_count(parameter) for name, parameter in self.module.named_parameters()}
        all_metrics = super().accumulate(batches, factor)
        for name, parameter in self.module.named_parameters():
            if edit_count(parameter) != before[name]:
                raise ShardingError(
                    f"A pass changed {name} in place, and ZeRO-3 would lose that change. Keep such state in a buffer, "
                    "or use zero_stage 2."
                )
        return all_metrics

    def _adopt_edits(self) -> None:
        """A pass has only gathered copies, which are gone by now."""

    def link_optimizer_state(self) -> None:
        """ZeRO-3 looks the state up at each read, so there is nothing to do."""

    def _write_partition(self, parameter: Any, key: str | None, value: torch.Tensor) -> None:
        # DeepSpeed's setters for whole tensors fail here on a size that the ranks do not divide.
        ranks, size = self.layout.copies, parameter.ds_tensor.numel()
        part = F.pad(value.flatten(), (0, size * ranks.size - value.numel())).view(ranks.size, size)[ranks.rank]
        if key is None:
            self._deepspeed.utils.safe_set_local_fp32_param(parameter, part)
        else:
            self._deepspeed.utils.safe_set_local_optimizer_state(parameter, part, key)


def _outside_layers(model: BaseModel) -> list[nn.Parameter]:
    layer_of = layer_finder(model)
    return [parameter for name, parameter in model.named_parameters(remove_duplicate=False) if layer_of(name) is None]


class _Sharder:
    """Turns ordinary parameters into ZeRO-3's, which have the first data-parallel rank's values."""

    def __init__(self, config: TrainConfig, layout: Layout) -> None:
        self._deepspeed = import_deepspeed(config, layout.device)
        # Until it has joined the running process group, DeepSpeed checks its batch sizes against a world of one rank.
        self._deepspeed.init_distributed()
        self._config, self._layout = config, layout
        self.dtype = half_dtype(config) or torch.float32
        self._zero_init: Any = None

    def shard(self, parameter: nn.Parameter) -> None:
        """Cast a parameter to the run's dtype, and keep only this rank's slice of it, on the device."""
        if self._zero_init is None:
            self._zero_init = self._deepspeed.zero.Init(
                module=nn.Module(),
                data_parallel_group=self._layout.copies.handle,
                config_dict_or_path=_deepspeed_config(self._config, self._layout),
                dtype=self.dtype,
                mpu=_deepspeed_mpu(self._layout),
            )
        parameter.data = parameter.data.to(self._layout.device, self.dtype if parameter.is_floating_point() else None)
        self._zero_init._zero_init_param(parameter)


class ZeroInit(ModelInit):
    """Implements `zero_init`: shards each linear layer's weight as soon as it has its values, so no rank holds all.

    DeepSpeed's own `zero.Init` context shards a module as soon as it is constructed, and so silently loses the values
    that its parent then sets.
    """

    def __init__(self, config: TrainConfig, layout: Layout) -> None:
        self._sharder, self._copies = _Sharder(config, layout), layout.copies
        #: The version counter that each sharded parameter had when it was sharded, by its id.
        self._versions: dict[int, int] = {}

    @contextmanager
    def building(self) -> Iterator[None]:
        try:
            with on_weight_ready(self._shard):
                yield
        except RuntimeError as error:
            error.add_note(
                "With zero_init, the layers' weights are sharded at once, and code that reads them finds them empty."
            )
            raise

    def finish(self, model: BaseModel) -> None:
        """Shard the remaining parameters. Raises if one was written to after it had been sharded."""
        lost = [
            name for name, p in model.named_parameters() if self._versions.get(id(p), edit_count(p)) != edit_count(p)
        ]
        if lost:
            raise MixinError(
                f"{listing(lost, 3)} were set after zero_init had sharded them, which is lost. Turn zero_init off."
            )
        parameter: Any
        for parameter in model.parameters():
            if not hasattr(parameter, "ds_id"):
                self._shard(parameter)
            parameter.data = parameter.data.to(parameter.ds_tensor.dtype)

    def _shard(self, weight: nn.Parameter) -> None:
        unrounded.keep(weight, weight.data, self._sharder.dtype, self._copies)
        self._sharder.shard(weight)
        self._versions[id(weight)] = edit_count(weight)


def import_deepspeed(config: TrainConfig, device: torch.device) -> Any:
    """Import DeepSpeed so that it compiles nothing and stays quiet. Raises if it cannot run `config` on `device`."""
    if device.type == "cpu" and "deepspeed" not in sys.modules:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    try:
        import deepspeed
    except ImportError:
        raise ConfigError(
            "zero_stage needs DeepSpeed: pip install 'deepspeed>=0.20.3,<0.21'. Or set it to 0."
        ) from None
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # building this op takes minutes, and may fail
    deepspeed.utils.logger.setLevel(max(deepspeed.utils.logger.level, logging.WARNING))
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed|deepspeed")

    accelerator = deepspeed.get_accelerator()
    if accelerator.device_name() != device.type:
        raise ConfigError(
            f"DeepSpeed runs on {accelerator.device_name()} here, but device is {device.type}. Set DS_ACCELERATOR."
        )
    # DeepSpeed takes its device from this variable, which only a launcher sets.
    local_rank = int(os.environ.setdefault("LOCAL_RANK", str(device.index or 0)))
    if device.index not in (None, local_rank):
        raise ConfigError(f"DeepSpeed runs on the device of LOCAL_RANK {local_rank}, not {device}. Leave device out.")
    if config.fp16 and not accelerator.is_fp16_supported():
        raise ConfigError(f"DeepSpeed has no fp16 on this {device.type}. Use bf16, or zero_stage 0.")
    return deepspeed


def _deepspeed_config(config: TrainConfig, layout: Layout, num_trained: int = _DEFAULT_BUCKET_SIZE) -> dict[str, Any]:
    """Return the JSON for DeepSpeed: the user's own, under the keys that the trainer decides.

    `num_trained` is the number of values that train on this rank, which bounds the buffer of gradients.
    """
    own = config.deepspeed_config or {}
    overlaps = config.zero_stage > 1 and bool(deepspeed_json.value_of(own, "zero_optimization.overlap_comm"))
    decided: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": config.batch_size,
        "train_batch_size": config.batch_size * layout.copies.size,
        "gradient_accumulation_steps": 1,
        # Stage 3 overlaps only if DeepSpeed manages the accumulation, and so is told which backward pass is the last.
        "managed_gradient_accumulation": overlaps and config.zero_stage == 3,
        "zero_optimization.overlap_comm": overlaps,
        "data_types.grad_accum_dtype": "fp32" if config.zero_stage > 1 and _sums_in_fp32(config) else None,
        "gradient_clipping": config.clip_grad,  # always set it: DeepSpeed's default is 1
        "steps_per_print": 1 << 60,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization.stage": config.zero_stage,
        "bf16.enabled": config.bf16,
        "bf16.check_grad_overflow": True,
        "fp16.enabled": config.fp16,
        "fp16.loss_scale": 1.0,
    }
    if config.offload_optimizer:
        decided["zero_optimization.offload_optimizer.device"] = "cpu"
    content = deepspeed_json.with_overrides(own, decided)
    content["zero_optimization"].setdefault("reduce_bucket_size", min(_DEFAULT_BUCKET_SIZE, 2 * num_trained))
    return content


def _sums_in_fp32(config: TrainConfig) -> bool:
    """Return whether half-precision gradients add up in fp32, as they do unless the user's JSON says otherwise."""
    asked = deepspeed_json.value_of(config.deepspeed_config or {}, "data_types.grad_accum_dtype")
    return half_dtype(config) is not None and asked in (None, "fp32")


def _deepspeed_mpu(layout: Layout) -> SimpleNamespace:
    """Return the object with `get_data_parallel_group()` and so on, from which DeepSpeed takes its process groups.

    It sums gradient norms over the "model" group, so that group must span the pipeline's stages too.
    """
    getters = {}
    for name, group in {"data": layout.copies, "model": layout.parts, "tensor_model": layout.tensor}.items():
        getters[f"get_{name}_parallel_group"] = partial(getattr, group, "handle")
        getters[f"get_{name}_parallel_rank"] = partial(getattr, group, "rank")
        getters[f"get_{name}_parallel_world_size"] = partial(getattr, group, "size")
    return SimpleNamespace(**getters)
