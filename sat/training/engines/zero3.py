"""The engine for DeepSpeed's ZeRO-3, and the sharding of parameters that sets it apart from the other stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sat.errors import MixinError, ShardingError, listing
from sat.model.base_model import BaseModel
from sat.model.mixins.lora_layer import LoraLinear
from sat.mpu.sharded import on_weight_ready
from sat.torch_private import edit_count, forward_hooks
from sat.training import unrounded
from sat.training.batches import MicroBatch
from sat.training.config import TrainConfig
from sat.training.engines.base import ModelInit
from sat.training.engines.deepspeed_setup import deepspeed_config, deepspeed_mpu, import_deepspeed
from sat.training.engines.layer_places import Place
from sat.training.engines.zero import ZeroEngine
from sat.training.engines.zero_order import SameOrder
from sat.training.layer_weights import layer_finder
from sat.training.layout import Layout
from sat.training.optim import half_dtype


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
                config_dict_or_path=deepspeed_config(self._config, self._layout),
                dtype=self.dtype,
                mpu=deepspeed_mpu(self._layout),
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
