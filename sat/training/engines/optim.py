"""The optimizers. All keep the same state for a parameter, so one checkpoint format serves them."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from sat.mpu.groups import WHOLE, Group
from sat.mpu.sharded import shape_of
from sat.training.config import TrainConfig

MOMENTS = ("exp_avg", "exp_avg_sq")


def make_optimizer(
    parameters: Mapping[str, nn.Parameter], config: TrainConfig, sharded: Collection[int], group: Group
) -> torch.optim.Optimizer:
    """`sharded` has the ids of the parameters that are divided among `group`."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        is_spared = (
            len(shape_of(parameter)) < 2 or name.endswith(".bias") or getattr(parameter, "no_weight_decay", False)
        )
        key = (0.0 if is_spared else config.weight_decay, getattr(parameter, "lr_scale", 1.0))
        groups.setdefault(key, []).append(parameter)
    listed = [
        {"params": members, "weight_decay": decay, "lr_scale": scale} for (decay, scale), members in groups.items()
    ]
    listed = listed or [{"params": [], "weight_decay": 0.0, "lr_scale": 1.0}]  # a frozen stage of a pipeline
    options: dict[str, Any] = {
        "lr": config.lr,
        "betas": (config.adam_beta1, config.adam_beta2),
        "eps": config.adam_eps or (1e-6 if config.optimizer == "lamb" else 1e-8),
    }
    is_stock = config.first_moment_dtype == "float32" and config.bias_correction and not config.tensorflow_eps
    if config.optimizer == "lamb" or not is_stock:
        return Moments(listed, options, config, sharded, group)
    fused = all(parameter.device.type in ("cpu", "cuda") for parameter in parameters.values())
    return (torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam)(listed, fused=fused, **options)


def new_state(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    """The state before the first step. Made at once, it can always be saved and loaded into."""
    return {
        "step": torch.zeros((), device=parameter.device if optimizer.defaults.get("fused") else "cpu"),
        "exp_avg": torch.zeros_like(parameter, dtype=getattr(optimizer, "first_moment_dtype", None)),
        "exp_avg_sq": torch.zeros_like(parameter),
    }


class Moments(torch.optim.Optimizer):
    """What torch's Adam lacks: LAMB's trust ratio, a half first moment, and other bias corrections."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        options: dict[str, Any],
        config: TrainConfig,
        sharded: Collection[int] = (),
        ranks: Group = WHOLE,
    ) -> None:
        super().__init__(groups, options)
        self.first_moment_dtype = getattr(torch, config.first_moment_dtype)
        self._early_eps = config.tensorflow_eps and config.bias_correction
        self._kind, self._corrects, self._sharded, self._ranks = (
            config.optimizer,
            config.bias_correction,
            sharded,
            ranks,
        )

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    update = self._direction(parameter, group)
                    if self._kind == "lamb":
                        update *= self._trust(parameter, update)
                    parameter.add_(update, alpha=-group["lr"])

    def _direction(self, parameter: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
        state, (first_decay, second_decay) = self.state[parameter], group["betas"]
        state |= {} if state else new_state(self, parameter)
        grad: Any = parameter.grad
        if self._kind == "adam":
            grad = grad.add(parameter, alpha=group["weight_decay"])
        step = float(state["step"].add_(1))
        first = state["exp_avg"].to(parameter.dtype).lerp(grad, 1 - first_decay)
        limit = torch.finfo(self.first_moment_dtype).max
        state["exp_avg"].copy_(first.clamp(-limit, limit))
        second = state["exp_avg_sq"].mul_(second_decay).addcmul_(grad, grad, value=1 - second_decay)
        if self._corrects:
            first, second = first.div_(1 - first_decay**step), second / (1 - second_decay**step)
        eps = group["eps"] / (1 - second_decay**step) ** 0.5 if self._early_eps else group["eps"]
        update = first.div_(second.sqrt().add_(eps))
        return update if self._kind == "adam" else update.add_(parameter, alpha=group["weight_decay"])

    def _trust(self, parameter: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
        squares = torch.stack([parameter.norm(), update.norm()]).square()
        weight, change = (self._ranks.all_reduce(squares) if id(parameter) in self._sharded else squares).sqrt()
        return torch.where((weight > 0) & (change > 0), weight / change, 1.0)
