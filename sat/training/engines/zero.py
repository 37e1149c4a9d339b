"""DeepSpeed's ZeRO, stages 1 to 3, around our own optimizer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sat.errors import ConfigError
from sat.model.mixins.lora_layer import LoraLinear
from sat.model.mixins.targets import layer_number
from sat.training.batches import MicroBatch
from sat.training.engines import unrounded
from sat.training.engines.deepspeed_setup import engine_config, groups_for, import_deepspeed
from sat.training.engines.engine import Engine
from sat.training.engines.optim import new_state


class ZeroEngine(Engine):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, layout = self.config, self.layout
        self._deepspeed = deepspeed = import_deepspeed(config, layout.device)
        if frozen := [stage for stage, count in enumerate(layout.pipe.gather_objects(len(self.trained))) if not count]:
            raise ConfigError(f"Stage {frozen[0]} has nothing to train, which ZeRO cannot handle. Set zero_stage to 0.")
        self._attributes = {module: dict(vars(module)) for module in self.module.modules()}
        hooks = {
            module: (set(module._forward_pre_hooks), set(module._forward_hooks)) for module in self.module.modules()
        }
        for name, parameter in self.trained.items():  # or the gradient norm would count them wrongly
            parameter.tensor_model_parallel = name in self.specs  # type: ignore[attr-defined]
            parameter.ds_pipe_replicated = not self.is_counted(name)  # type: ignore[attr-defined]
        self._keep_unrounded()
        self._engine, self._zero, *_ = deepspeed.initialize(
            model=self.module,
            optimizer=self.optimizer,
            config=engine_config(config, layout, sum(math.prod(self.shapes[name]) for name in self.trained)),
            mpu=groups_for(layout),
        )
        self._is_stage3 = config.zero_stage == 3
        self._flat = (
            self._zero.fp32_partitioned_groups_flat if self._is_stage3 else self._zero.single_partition_of_fp32_groups
        )
        for flat in self._flat:
            self.optimizer.state[flat] = new_state(self.optimizer, flat)
        if self._is_stage3:
            for model in self.module.members.models.values():
                self._gather_for_hooks(model, hooks)
        else:
            self._zero._lazy_init_hp_params_optimizer_state()
        for name, parameter in self.trained.items():
            if unrounded.kept_dtype(parameter) is not None:
                self.write(name, None, unrounded.exact_values(parameter, layout.data).float())
                unrounded.forget(parameter)

    def _keep_unrounded(self) -> None:
        """Of each parameter that a checkpoint holds. `zero_init` has done so for those that it divided."""
        if not (self.config.bf16 or self.config.fp16):
            return
        half, members = torch.bfloat16 if self.config.bf16 else torch.float16, self.module.members
        for name, tensor in self.tensors.items():
            is_saved = members.split(name)[0] in ("", *members.saved_roles)
            if is_saved and isinstance(tensor, nn.Parameter) and tensor.dtype != half and not hasattr(tensor, "ds_id"):
                unrounded.keep(tensor, self.layout.data.broadcast(tensor.detach()), half, self.layout.data)

    def _gather_for_hooks(self, model: nn.Module, earlier: dict[nn.Module, tuple[set[int], set[int]]]) -> None:
        """ZeRO-3 gathers a weight when its own module is called, but a hook uses its mixin's weights without a call.

        So what lies outside the layers stays gathered for a whole pass, and a LoRA layer gathers all of its own.
        """
        register = self._deepspeed.zero.register_external_parameter
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if layer_number(name) is None:
                register(self.module, parameter)
        for path, module in model.named_modules():
            if layer_number(f"{path}.") is None:
                # DeepSpeed's hooks would rule out the fused loss, and need every rank to cut as many chunks.
                for table, known in zip(
                    (module._forward_pre_hooks, module._forward_hooks), earlier[module], strict=True
                ):
                    for key in set(table) - known:
                        del table[key]
                continue
            for child in module.children():
                if isinstance(module, LoraLinear) or isinstance(child, nn.ParameterList | nn.ParameterDict):
                    for parameter in child.parameters():
                        register(module, parameter)

    def set_scale(self, scale: float) -> float:
        self._zero.loss_scale = scale
        return scale if self.layout.pipe.size > 1 else 1.0  # its own backward applies the scale

    def backward(self, batch: MicroBatch, factor: float, is_last: bool) -> dict[str, Any]:
        loss, metrics = self._engine(batch, factor)
        self._engine.backward(loss, scale_wrt_gas=False)
        return metrics

    def evaluate(self, batch: MicroBatch) -> dict[str, Any]:
        return self._engine(batch)

    def _step(self, scale: float) -> float:
        self._engine.step()
        return math.inf if self._zero.overflow else float(self._engine.get_global_grad_norm())

    def dtype_of(self, name: str, key: str | None = None) -> torch.dtype:
        is_master = name in self.trained and not (key == "exp_avg" and self.config.first_moment_dtype != "float32")
        if is_master:
            return torch.float32
        return unrounded.kept_dtype(self.tensors[name]) or super().dtype_of(name, key)

    def read(self, name: str, key: str | None = None) -> torch.Tensor:
        tensor, utils = self.tensors[name], self._deepspeed.utils
        if key == "step":
            return self.optimizer.state[self._flat[0]]["step"]
        if key is not None:
            return utils.safe_get_full_optimizer_state(tensor, key).to(self.dtype_of(name, key))
        if name in self.trained:
            return utils.safe_get_full_fp32_param(tensor)
        return unrounded.exact_values(tensor, self.layout.data)

    def write(self, name: str, key: str | None, value: torch.Tensor) -> None:
        parameter: Any = self.trained[name]
        utils, ranks = self._deepspeed.utils, self.layout.data
        if key == "step":  # one count serves a whole flat partition
            for flat in self._flat:
                self.optimizer.state[flat]["step"].clamp_(min=float(value))
        elif self._is_stage3:  # the setters of whole tensors fail on a size that the ranks do not divide
            size = parameter.ds_tensor.numel()
            own = F.pad(value.flatten(), (0, size * ranks.size - value.numel())).view(ranks.size, size)[ranks.rank]
            utils.safe_set_local_fp32_param(parameter, own) if key is None else utils.safe_set_local_optimizer_state(
                parameter, own, key
            )
        elif key is None:
            utils.safe_set_full_fp32_param(parameter, value)
        else:
            utils.safe_set_full_optimizer_state(parameter, value, key)

    def release(self, gather: bool) -> None:
        """DeepSpeed has written on every module and parameter. Each goes back to what it was, with its new values."""
        whole = {
            name: self.read(name).to(self.layout.device, copy=True)
            for name, t in self.tensors.items()
            if gather and isinstance(t, nn.Parameter)
        }
        self._engine.destroy()
        if not gather:
            return
        half = {tensor.dtype for tensor in whole.values()} != {torch.float32}
        fresh = {}
        for name, values in whole.items():
            old = self.tensors[name]
            fresh[id(old)] = nn.Parameter(
                values.float() if half and values.is_floating_point() else values, old.requires_grad
            )
            vars(fresh[id(old)]).update(
                {key: vars(old)[key] for key in ("no_weight_decay", "lr_scale") if key in vars(old)}
            )
        for module, attributes in self._attributes.items():
            parameters = {key: fresh.get(id(p), p) for key, p in dict.items(module._parameters)}
            for key in set(vars(module)) - set(attributes):
                del vars(module)[key]
            vars(module)["_parameters"] = parameters
