"""The optimizers, the learning rate schedule, and the master weights and loss scale of mixed precision.

A built-in optimizer keeps `STATE_KEYS` for a parameter, or some of them, so one checkpoint format serves them all.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sat.errors import ConfigError
from sat.mpu.groups import SINGLE_RANK, Group
from sat.mpu.sharded import shape_of
from sat.training import custom_optimizer
from sat.training.config import TrainConfig
from sat.training.muon import Muon, store_moment
from sat.training.muon_matrices import Matrix

MOMENTS = ("exp_avg", "exp_avg_sq")
STATE_KEYS = ("step", *MOMENTS)


# Optimizers


def make_optimizer(
    parameters: Mapping[str, nn.Parameter],
    config: TrainConfig,
    sharded: Collection[int],
    group: Group,
    matrices: Mapping[str, Matrix] | None = None,
    copies: Group = SINGLE_RANK,
) -> torch.optim.Optimizer:
    """Build the config's optimizer: the user's, Muon, torch's fused Adam or AdamW where it serves, or `AdamVariants`.

    `sharded` has the ids of the parameters that are sharded over the tensor-parallel `group`. `matrices` are those that
    Muon trains, and `copies` the ranks with the same weights, among which it shares out its work.
    """
    if matrices:
        rest = {name: parameter for name, parameter in parameters.items() if name not in matrices}
        own_groups = _parameter_groups({name: parameters[name] for name in matrices}, config.weight_decay)
        described: dict[torch.Tensor, Matrix] = {parameters[name]: matrix for name, matrix in matrices.items()}
        return Muon(own_groups, described, make_optimizer(rest, config, sharded, group), config, copies, group)
    groups = _parameter_groups(parameters, config.weight_decay)
    if config.has_custom_optimizer:
        names = {id(parameter): name for name, parameter in parameters.items()}
        for own in groups:
            own["param_names"] = [names[id(parameter)] for parameter in own["params"]]
        custom_optimizer.check_layout(groups, config, group.size)
        return custom_optimizer.build(groups, config)
    options: dict[str, Any] = {
        "lr": config.lr,
        "betas": (config.adam_beta1, config.adam_beta2),
        "eps": config.adam_eps or (1e-6 if config.optimizer == "lamb" else 1e-8),
    }
    is_standard = config.first_moment_dtype == "float32" and config.bias_correction and not config.tensorflow_eps
    if config.optimizer == "lamb" or not is_standard:
        return AdamVariants(groups, options, config, sharded, group)
    fused = all(parameter.device.type in ("cpu", "cuda", "mps", "xpu") for parameter in parameters.values())
    optimizer_class = torch.optim.Adam if config.optimizer == "adam" else torch.optim.AdamW
    return optimizer_class(groups, fused=fused, **options)


def _parameter_groups(parameters: Mapping[str, nn.Parameter], weight_decay: float) -> list[dict[str, Any]]:
    """Group the parameters by their weight decay and `lr_scale`. Biases, norms and other vectors get no decay."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        decay = weight_decay
        if len(shape_of(parameter)) < 2 or name.endswith(".bias") or getattr(parameter, "no_weight_decay", False):
            decay = 0.0
        groups.setdefault((decay, getattr(parameter, "lr_scale", 1.0)), []).append(parameter)
    if not groups:  # a pipeline stage that is all frozen
        groups[0.0, 1.0] = []
    return [{"params": params, "weight_decay": decay, "lr_scale": scale} for (decay, scale), params in groups.items()]


def state_keys(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> tuple[str, ...]:
    """Return the keys of the state that a built-in optimizer keeps for a parameter."""
    return ("exp_avg",) if isinstance(optimizer, Muon) and parameter in optimizer.matrices else STATE_KEYS


def create_state(optimizer: torch.optim.Optimizer, tensors: Iterable[torch.Tensor], config: TrainConfig) -> None:
    """Give the optimizer its state before the first step for `tensors`, which may have replaced its parameters."""
    if not config.has_custom_optimizer:
        for tensor in tensors:  # created early, so that a checkpoint can be read into it
            optimizer.state[tensor] = _new_state(optimizer, tensor)
    elif optimizer.state:  # most optimizers create it in their first step, but Adagrad does so as it is built
        params = list(tensors)
        group = {"params": params, "param_names": ["weight"] * len(params), "weight_decay": config.weight_decay}
        optimizer.state.clear()
        optimizer.state.update(custom_optimizer.build([group], config).state)


def _new_state(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    state = {"exp_avg": torch.zeros_like(parameter, dtype=getattr(optimizer, "first_moment_dtype", None))}
    if state_keys(optimizer, parameter) == STATE_KEYS:
        state["exp_avg_sq"] = torch.zeros_like(parameter)
        state["step"] = torch.zeros((), device=parameter.device if optimizer.defaults.get("fused") else "cpu")
    return state


class AdamVariants(torch.optim.Optimizer):
    """Adam with the options that torch's lacks: LAMB, a half-precision first moment, and other bias corrections."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        options: dict[str, Any],
        config: TrainConfig,
        sharded: Collection[int] = (),
        tensor_group: Group = SINGLE_RANK,
    ) -> None:
        super().__init__(groups, options)
        self.first_moment_dtype = getattr(torch, config.first_moment_dtype)
        self._config = config
        self._sharded = sharded
        self._tensor_group = tensor_group

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    update = self._adam_update(parameter, parameter.grad, group)
                    if self._config.optimizer == "lamb":
                        update *= self._trust_ratio(parameter, update)
                    parameter.add_(update, alpha=-group["lr"])

    def _adam_update(self, parameter: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
        """Advance the moments, and return the update before it is multiplied by the learning rate."""
        config, state = self._config, self.state[parameter]
        beta1, beta2 = group["betas"]
        if not state:
            state.update(_new_state(self, parameter))
        if config.optimizer == "adam":
            grad = grad.add(parameter, alpha=group["weight_decay"])

        step = float(state["step"].add_(1))
        first = state["exp_avg"].to(parameter.dtype).lerp(grad, 1 - beta1)
        store_moment(state["exp_avg"], first)
        second = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)

        eps = group["eps"]
        if config.bias_correction:
            first = first.div_(1 - beta1**step)
            second = second / (1 - beta2**step)
            if config.tensorflow_eps:
                eps = eps / (1 - beta2**step) ** 0.5
        update = first.div_(second.sqrt().add_(eps))
        if config.optimizer != "adam":
            update.add_(parameter, alpha=group["weight_decay"])
        return update

    def _trust_ratio(self, parameter: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
        """Return LAMB's ratio of the weight's norm to the update's. Both norms cover all tensor-parallel shards."""
        squares = torch.stack([parameter.norm(), update.norm()]).square()
        if hasattr(squares, "full_tensor"):  # under FSDP it is a DTensor, which the tensor-parallel ranks cannot sum
            squares = squares.full_tensor()
        if id(parameter) in self._sharded:
            squares = self._tensor_group.all_reduce(squares)
        weight_norm, update_norm = squares.sqrt()
        return torch.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1.0)


# The learning rate


@dataclass(frozen=True)
class Schedule:
    """The learning rate at each step of a run of `steps` steps: a linear warm-up, and then the config's decay."""

    config: TrainConfig
    steps: int
    steps_per_epoch: float | None

    def __post_init__(self) -> None:
        if self.config.warmup_epochs is not None and self.steps_per_epoch is None:
            raise ConfigError("This data has no length, so warmup_epochs means nothing. Use warmup_steps.")

    @property
    def last_step(self) -> int:
        """The step at which the decay reaches the final learning rate."""
        return self.config.lr_decay_iters or self.steps + self.config.steps_past_end

    @property
    def warmup_steps(self) -> int:
        """The length of the warm-up in steps, whichever unit the config gave it in."""
        config = self.config
        if config.warmup_epochs is not None:
            return round(config.warmup_epochs * (self.steps_per_epoch or 0))
        if config.warmup_steps is not None:
            return config.warmup_steps
        return round((0.01 if config.warmup is None else config.warmup) * self.last_step)

    def learning_rate(self, step: int) -> float:
        """Return the learning rate of a step, counting from 1. The warm-up's last step has the peak."""
        config, peak_step = self.config, max(1, self.warmup_steps)
        if step <= peak_step or config.lr_decay_style == "constant" or not config.lr:
            return config.lr * min(1, step / peak_step)
        final = config.lr * config.lr_decay_ratio if config.min_lr is None else config.min_lr
        done = min(1, (step - peak_step) / max(1, self.last_step - peak_step))
        if config.lr_decay_style == "exponential":
            return config.lr * (final / config.lr) ** done
        if config.lr_decay_style == "linear":
            return final + (config.lr - final) * (1 - done)
        return final + (config.lr - final) * ((1 + math.cos(math.pi * done)) / 2)


# Mixed precision


def half_dtype(config: TrainConfig) -> torch.dtype | None:
    """Return the half-precision dtype that the run computes in, or None if it computes in fp32."""
    if config.bf16:
        return torch.bfloat16
    return torch.float16 if config.fp16 else None


def set_precision(model: nn.Module, config: TrainConfig) -> None:
    """Cast half-precision parameters to fp32, except frozen ones that are in the run's half dtype already.

    Parameters that train need fp32, or small updates would be rounded away.
    """
    half = half_dtype(config)
    for parameter in model.parameters():
        if parameter.dtype in (torch.float16, torch.bfloat16) and (parameter.requires_grad or parameter.dtype != half):
            parameter.data = parameter.data.float()


@dataclass
class LossScale:
    """The factor that an fp16 loss is multiplied by, so that small gradients do not underflow. Otherwise it is 1."""

    value: float = 1.0
    #: Steps since the last overflow or rise.
    good_steps: int = 0
    #: Overflows since the last rise.
    overflows: int = 0

    @classmethod
    def start(cls, config: TrainConfig, stored: "LossScale | None" = None) -> "LossScale":
        """Return the scale to begin with. A dynamic one goes on from the checkpoint's `stored` scale, if given."""
        if not config.fp16 or config.loss_scale:
            return cls(config.loss_scale or 1.0)
        return stored or cls(config.initial_loss_scale)

    def update(self, config: TrainConfig, overflowed: bool) -> None:
        """Lower a dynamic scale after an overflow, and raise it after `loss_scale_window` steps without one.

        After each rise, it falls only from the `loss_scale_hysteresis`-th overflow on, as DeepSpeed's does.
        """
        if not config.fp16 or config.loss_scale:
            return
        if overflowed:
            self.good_steps, self.overflows = 0, self.overflows + 1
            if self.overflows >= config.loss_scale_hysteresis:
                self.value = max(config.min_loss_scale, self.value / config.loss_scale_factor)
            return
        self.good_steps += 1
        if self.good_steps >= config.loss_scale_window:
            self.value *= config.loss_scale_factor
            self.good_steps = self.overflows = 0
