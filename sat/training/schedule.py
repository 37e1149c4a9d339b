"""The learning rate at each step, and the loss scale of fp16."""

import math
from dataclasses import dataclass

from sat.errors import ConfigError
from sat.training.config import TrainConfig


@dataclass(frozen=True)
class Schedule:
    config: TrainConfig
    steps: int
    steps_per_epoch: float | None

    def __post_init__(self) -> None:
        if self.config.warmup_epochs is not None and self.steps_per_epoch is None:
            raise ConfigError("This data has no length, so warmup_epochs means nothing. Use warmup_steps.")

    @property
    def last_step(self) -> int:
        return self.config.lr_decay_iters or self.steps + self.config.steps_past_end

    @property
    def warmup_steps(self) -> int:
        config = self.config
        if config.warmup_epochs is not None:
            return round(config.warmup_epochs * (self.steps_per_epoch or 0))
        if config.warmup_steps is not None:
            return config.warmup_steps
        return round((0.01 if config.warmup is None else config.warmup) * self.last_step)

    def rate(self, step: int) -> float:
        """Steps count from 1. The warm-up's last step has the peak rate, and the decay's last the end rate."""
        config, peak = self.config, max(1, self.warmup_steps)
        if step <= peak or config.lr_decay_style == "constant" or not config.lr:
            return config.lr * min(1, step / peak)
        end = config.lr * config.lr_decay_ratio if config.min_lr is None else config.min_lr
        done = min(1, (step - peak) / max(1, self.last_step - peak))
        if config.lr_decay_style == "exponential":
            return config.lr * (end / config.lr) ** done
        left = 1 - done if config.lr_decay_style == "linear" else (1 + math.cos(math.pi * done)) / 2
        return end + (config.lr - end) * left


@dataclass
class LossScale:
    value: float = 1.0
    good_steps: int = 0

    @classmethod
    def start(cls, config: TrainConfig, stored: "LossScale | None" = None) -> "LossScale":
        if not config.fp16 or config.loss_scale:
            return cls(config.loss_scale or 1.0)
        return stored or cls(config.initial_loss_scale)

    def update(self, config: TrainConfig, overflowed: bool) -> None:
        if not config.fp16 or config.loss_scale:
            return
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.value = max(1.0, self.value / config.loss_scale_factor)
        elif self.good_steps >= config.loss_scale_window:
            self.value, self.good_steps = self.value * config.loss_scale_factor, 0
