"""Plain torch: fp32 weights under autocast, and DistributedDataParallel."""

import math
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from sat.training.batches import MicroBatch
from sat.training.engines.engine import Engine
from sat.training.engines.optim import new_state


class TorchEngine(Engine):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.module.to(self.layout.device)
        self.refresh_buffers()
        for parameter in self.trained.values():
            self.optimizer.state[parameter] = new_state(self.optimizer, parameter)
        self._replicas = None
        if self.layout.data.size > 1 and self.layout.pipe.size == 1:
            # A mixin may have weights that this task's loss does not use, such as a value head.
            self._replicas = DistributedDataParallel(
                self.module,
                process_group=self.layout.data.handle,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )
            self._replicas.broadcast_buffers = False
        elif self.layout.data.size > 1:
            for tensor in self.tensors.values():
                tensor.data.copy_(self.layout.data.broadcast(tensor))

    def backward(self, batch: MicroBatch, factor: float, is_last: bool) -> dict[str, Any]:
        with nullcontext() if is_last or self._replicas is None else self._replicas.no_sync():
            loss, metrics = (self.module if self._replicas is None else self._replicas)(batch, factor)
            loss.backward()
        return metrics

    def _step(self, scale: float) -> float:
        if self._replicas is None and self.layout.data.size > 1:
            self._average()
        grads = {name: parameter.grad for name, parameter in self.trained.items() if parameter.grad is not None}
        if scale != 1 and grads:
            torch._foreach_mul_(list(grads.values()), 1 / scale)
        is_first = self.layout.tensor.rank == 0
        counted = [grad for name, grad in grads.items() if self.is_counted(name) and (is_first or name in self.specs)]
        square = torch.nn.utils.get_total_norm(counted).to(self.layout.device, torch.float32).square()
        norm = math.sqrt(self.layout.replica.all_reduce(square))
        if math.isfinite(norm):
            if grads and 0 < self.config.clip_grad < norm:
                torch._foreach_mul_(list(grads.values()), self.config.clip_grad / (norm + 1e-6))
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _average(self) -> None:
        """Under a pipeline, whose stages call the module themselves."""
        group, parameters = self.layout.data, list(self.trained.values())
        used = group.all_reduce(
            torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32, device=group.device)
        )
        sent = []
        for parameter in (parameter for parameter, count in zip(parameters, used.tolist(), strict=True) if count):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.div_(group.size)
            sent.append(dist.all_reduce(parameter.grad, group=group.handle, async_op=True))
        for work in sent:
            work.wait()

    def read(self, name: str, key: str | None = None) -> torch.Tensor:
        tensor = self.tensors[name]
        return tensor.detach() if key is None else self.optimizer.state[tensor][key]

    def write(self, name: str, key: str | None, value: torch.Tensor) -> None:
        self.read(name, key).copy_(value)
