"""What the engines have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import nn
from torch.utils import _pytree

from sat import copy_on_write
from sat.errors import TrainingError
from sat.model.base_model import BaseModel
from sat.model.pretrained.weights import find_ties
from sat.mpu.sharded import shape_of
from sat.training.batches import MicroBatch
from sat.training.config import TrainConfig
from sat.training.engines.optim import make_optimizer
from sat.training.layout import Layout
from sat.training.members import Members
from sat.training.seeding import seed_all
from sat.training.tasks.task import Task


class TaskModule(nn.Module):
    """The task as a module, since DDP and ZeRO act on calls of `forward`."""

    def __init__(self, model: BaseModel, task: Task, layout: Layout, autocast: torch.dtype | None) -> None:
        super().__init__()
        self.model, self.task, self.layout, self.autocast = model, task, layout, autocast
        self.roles = nn.ModuleDict(task.role_models)
        self.members = Members(model, task.role_models, task.unsaved_roles)
        self._loss = torch.compile(task.loss) if task.config.compile else task.loss
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Only dropout and the like follow the mode: recomputing does not."""
        super().train(mode and self.task.uses_dropout)
        self.roles.eval()
        return self

    def forward(self, batch: MicroBatch, factor: float | None = None) -> Any:
        """The loss times `factor` with the metrics, "loss" among them; or without a factor, the evaluation."""
        seed_all(batch.seed + self.layout.pipe.rank)
        device = self.layout.device
        data = batch.data_on(device)
        with torch.autocast(device.type, self.autocast) if self.autocast else nullcontext():
            if factor is None:
                return (batch.call or self.task.evaluate)(self.model, data)
            total, metrics = (batch.call or self._loss)(self.model, data)
        if not (isinstance(total, torch.Tensor) and total.numel() == 1 and total.requires_grad):
            raise TrainingError(
                "The loss must be one number that depends on a parameter that trains. Check what is frozen."
            )
        total = total.float().reshape(())
        means = {"loss": total.detach() / (self.task.weight(batch.data) or 1), **metrics}
        # A loss that is not finite must spoil the gradients, since those are what every rank checks.
        return total * (factor + 0 * total.detach()), _pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, means)


class Engine(ABC):
    """Holds the model's tensors by name. Under a pipeline, `is_held` tells this stage's."""

    def __init__(
        self,
        module: TaskModule,
        config: TrainConfig,
        is_held: Callable[[str], bool] = lambda _: True,
        is_counted: Callable[[str], bool] = lambda _: True,
    ) -> None:
        """`is_counted` is true on only one of the stages that hold a tensor."""
        self.module, self.config, self.layout, self.is_counted = module, config, module.layout, is_counted
        module.zero_grad()  # gradients left by earlier code would join the first step's
        _move_buffers(module, self.layout.device)
        live = module.members.tensors()
        ties = find_ties(live)
        self.tensors: dict[str, Any] = {name: t for name, t in live.items() if name not in ties and is_held(name)}
        self.shapes = {name: shape_of(tensor) for name, tensor in self.tensors.items()}
        self.trained = {name: t for name, t in self.tensors.items() if isinstance(t, nn.Parameter) and t.requires_grad}
        self._leave_forks_alone()
        self.specs = module.members.specs(self.layout.tensor.size)
        sharded = {id(parameter) for name, parameter in self.trained.items() if name in self.specs}
        self.optimizer = make_optimizer(self.trained, config, sharded, self.layout.tensor)

    def _leave_forks_alone(self) -> None:
        """Unshare what the run will write to: what trains, and what differs from the first replica's."""
        for parameter in self.trained.values():
            copy_on_write.unshare(parameter)
        if self.layout.data.size > 1:
            own = [name for name, tensor in self.tensors.items() if copy_on_write.is_shared(tensor)]
            for name in sorted({name for names in self.layout.data.gather_objects(own) for name in names}):
                copy_on_write.overwrite(self.tensors[name], self.layout.data.broadcast(self.tensors[name].detach()))

    def refresh_buffers(self) -> None:
        """A parameter stays the same object, but a buffer is replaced when it is moved, cast or assigned to."""
        for name, tensor in self.module.members.tensors().items():
            if name in self.tensors and not isinstance(self.tensors[name], nn.Parameter):
                self.tensors[name], self.shapes[name] = tensor, shape_of(tensor)

    @abstractmethod
    def backward(self, batch: MicroBatch, factor: float, is_last: bool) -> dict[str, Any]:
        """Add the gradient of `factor` times the batch's loss. Returns its metrics."""

    def evaluate(self, batch: MicroBatch) -> dict[str, Any]:
        return self.module(batch)

    def step(self, rate: float, scale: float) -> float:
        """Update the weights with the gradients, which are `scale` times too large, averaged over the replicas.

        Returns their norm. If that is not finite, nothing has changed.
        """
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["lr_scale"]
        norm = self._step(scale)
        return norm if 0 <= norm < math.inf else math.inf

    @abstractmethod
    def _step(self, scale: float) -> float: ...

    def set_scale(self, scale: float) -> float:
        """Before a step's backward passes. Returns what is left for the caller to multiply the loss by."""
        return scale

    @abstractmethod
    def read(self, name: str, key: str | None = None) -> torch.Tensor:
        """This rank's shard of a tensor, or of its optimizer state under `key`. Every replica must call this."""

    @abstractmethod
    def write(self, name: str, key: str | None, value: torch.Tensor) -> None:
        """The reverse of `read`, for a tensor that trains."""

    def dtype_of(self, name: str, key: str | None = None) -> torch.dtype:
        """The type that `read` gives."""
        if key == "exp_avg" and hasattr(self.optimizer, "first_moment_dtype"):
            return self.optimizer.first_moment_dtype
        return torch.float32 if key == "step" else self.tensors[name].dtype

    def release(self, gather: bool) -> None:
        """Let go of the model. With `gather`, leave it whole on every rank, as an ordinary model."""
        self.module.zero_grad()


def _move_buffers(module: nn.Module, device: torch.device) -> None:
    """`Module.to` would copy a quantised weight once for each model that shares it, and ZeRO-3 may move none."""
    moved = {buffer: buffer.to(device) for buffer in module.buffers()}
    for part in module.modules():
        part._buffers.update({name: moved[buffer] for name, buffer in part._buffers.items() if buffer is not None})
