"""The default engine, in plain torch: fp32 weights under autocast, and DistributedDataParallel on several ranks."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from sat.training.batches import MicroBatch
from sat.training.engines.base import Engine
from sat.training.optim import create_state, half_dtype


class DDPEngine(Engine):
    """Every data-parallel rank holds all of the weights, gradients and optimizer state. It also serves one process."""

    _ddp: DistributedDataParallel | None = None

    def _wrap_model(self) -> None:
        self.module.autocast_dtype = half_dtype(self.config)
        self.module.to(self.layout.device)
        if self.layout.copies.size > 1:
            self._replicate()

    def _replicate(self) -> None:
        """Give every data-parallel rank the first one's weights, and arrange for their gradients to be averaged."""
        self._ddp = DistributedDataParallel(
            self.module,
            process_group=self.layout.copies.handle,
            find_unused_parameters=True,  # a mixin may have weights that this loss does not use, such as a value head
            gradient_as_bucket_view=True,
        )
        self._ddp.broadcast_buffers = False

    def _attach_optimizer(self) -> None:
        if not self.config.has_custom_optimizer:
            create_state(self.optimizer, self.trained.values(), self.config)

    def accumulate(self, batches: list[MicroBatch], factor: float) -> list[dict[str, Any]]:
        ddp, all_metrics = self._ddp, []
        forward = self.module if ddp is None else ddp
        for number, batch in enumerate(batches, 1):
            # The gradients are averaged only once, in the last backward pass.
            with ddp.no_sync() if ddp is not None and number < len(batches) else nullcontext():
                loss, metrics = forward(batch, factor)
                loss.backward()
            all_metrics.append(metrics)
        return all_metrics

    def _optimizer_step(self, scale: float) -> float:
        grads = {name: parameter.grad for name, parameter in self.trained.items() if parameter.grad is not None}
        norm = self._unscale_and_clip(grads, scale, self.layout.parts)
        if math.isfinite(norm):
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def read(self, name: str, key: str | None = None) -> torch.Tensor:
        tensor = self.tensors[name]
        return tensor.detach() if key is None else self.optimizer.state[tensor][key]

    def write(self, name: str, key: str | None, value: torch.Tensor) -> None:
        self.read(name, key).copy_(value)
