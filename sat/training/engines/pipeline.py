"""Runs a task with the model's layers spread over stages, on torch.distributed.pipelining."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import _pytree

from sat import copy_on_write
from sat.errors import ConfigError, MixinError, listing
from sat.training.batches import MicroBatch
from sat.training.config import TrainConfig
from sat.training.engines.engine import TaskModule
from sat.training.engines.stage_share import HandOver, StageShare
from sat.training.engines.stages import holders, layer_spans


class Pipeline:
    """Every stage runs the task's own code. The transformer does its share, and leaves through `HandOver`.

    A stage keeps the whole module tree, so names and layer numbers are global, but frees the weights of the others.
    """

    def __init__(self, module: TaskModule, config: TrainConfig) -> None:
        self._module, self._layout, models = module, module.layout, module.members.models
        self._group, self._count = module.layout.pipe, config.gradient_accumulation_steps
        self._is_last = self._group.rank == self._group.size - 1
        spans = {prefix: layer_spans(model, config, bool(prefix)) for prefix, model in models.items()}
        self._stages = [StageShare(m.transformer, spans[prefix][self._group.rank]) for prefix, m in models.items()]
        self._tensors = module.members.tensors()
        self._holders = holders(module.members, spans)
        self._freed = {}
        for name, stages in self._holders.items():
            tensor = self._tensors[name]
            if self._group.rank not in stages and isinstance(tensor, nn.Parameter):
                self._freed[name] = tensor.shape, tensor.requires_grad
                tensor.requires_grad_(False).data = tensor.new_empty(0)
            elif self._group.rank in stages and len(stages) > 1:
                copy_on_write.overwrite(tensor, self._group_of(stages).broadcast(tensor))
        #: For each of the task's passes, its schedule and the names of what this stage receives.
        self._schedules: dict[int, tuple[Any, list[str]]] = {}
        self._keys: list[str] = []

    def is_held(self, name: str) -> bool:
        return self._group.rank in self._holders[name]

    def is_counted(self, name: str) -> bool:
        return self._group.rank == self._holders[name][0]

    def accumulate(self, batches: list[MicroBatch], factor: float) -> list[dict[str, Any]]:
        """The gradients of one step. Only the last stage has metrics."""
        numbers, totals = torch.arange(self._count), [dict[str, Any]() for _ in batches] if self._is_last else []
        for turn, call in enumerate(self._module.task.pipeline_passes()):
            self._batches = [dataclasses.replace(batch, call=call) for batch in batches]
            self._factor, self._metrics = factor, list[dict[str, Any]]()
            if turn not in self._schedules:
                self._schedules[turn] = self._make_schedule(self._batches[0]), self._keys
            schedule, self._keys = self._schedules[turn]
            try:
                schedule.step(number=numbers, target=numbers if self._is_last else None)
            except RuntimeError as error:  # torch wraps what a stage raises in a list of its tensors
                if error.__cause__ is None or "failed to run" not in str(error).lower():
                    raise
                raise error.__cause__ from error.__cause__.__cause__
            for total, metrics in zip(totals, self._metrics, strict=True):
                total |= metrics | {"loss": total.get("loss", 0) + metrics["loss"]}
        self._sum_shared_gradients()
        return totals

    def evaluate(self, batch: MicroBatch) -> dict[str, Any] | None:
        output = self._relay(batch, None)[1]
        return output if self._is_last else None

    def shared(self, result: Any) -> Any:
        """The last stage's `result` on every stage. Tensors go by themselves: a pickle would name their device."""
        leaves, structure = _pytree.tree_flatten(result)
        notes = [(x.shape, x.dtype, x.is_cpu) if isinstance(x, torch.Tensor) else [x] for x in leaves]
        notes, structure = self._group.gather_objects((notes, structure))[-1]
        values = []
        for place, note in enumerate(notes):
            if isinstance(note, tuple):
                tensor = leaves[place] if self._is_last else torch.empty(note[0], dtype=note[1])
                tensor = tensor.to(self._group.device).contiguous()
                dist.broadcast(tensor, group_src=self._group.size - 1, group=self._group.handle)
            values.append(tensor.to("cpu" if note[2] else self._layout.device) if isinstance(note, tuple) else note[0])
        return _pytree.tree_unflatten(values, structure)

    def release(self, gather: bool) -> None:
        for stage in self._stages:
            stage.release()
        live = self._module.members.tensors()  # an engine may have replaced the parameters
        for name, stages in self._holders.items() if gather else ():
            tensor, source = live[name], dist.get_global_rank(self._group.handle, stages[0])
            shape, trains = self._freed.get(name, (tensor.shape, tensor.requires_grad))
            dtype = self._group.gather_objects(tensor.dtype)[stages[0]]
            values = tensor.detach().to(dtype) if name not in self._freed else tensor.new_empty(shape, dtype=dtype)
            dist.broadcast(values, source, group=self._group.handle)
            tensor.data = values
            tensor.requires_grad_(trains)

    def _group_of(self, stages: tuple[int, ...]) -> Any:
        return self._group if len(stages) == self._group.size else self._layout.ends

    def _sum_shared_gradients(self) -> None:
        for name, stages in self._holders.items():
            tensor = self._tensors[name]
            if len(stages) > 1 and self._group.rank in stages and tensor.requires_grad:
                group = self._group_of(stages)
                if int(group.all_reduce(torch.tensor(int(tensor.grad is not None), device=group.device))):
                    tensor.grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
                    dist.all_reduce(tensor.grad, group=group.handle)

    def _run(self, received: tuple[torch.Tensor, ...], batch: MicroBatch, factor: float | None) -> Any:
        """The task's result, or before the last stage what crosses to the next: by name, hidden states first."""
        for stage in self._stages:
            stage.received = (received[0], dict(zip(self._keys, received[1:], strict=True))) if received else None
            stage.passes = 0
        try:
            result = self._module(batch, factor)
        except HandOver as handed:
            if odd := [key for key, value in handed.carried.items() if not isinstance(value, torch.Tensor)]:
                raise MixinError(
                    f"Only tensors cross between stages, but output_cross_layer has {listing(odd)}."
                ) from None
            return {"": handed.hidden.contiguous()} | {
                key: handed.carried[key].contiguous() for key in sorted(handed.carried)
            }
        finally:
            for stage in self._stages:
                stage.received = None
        if sum(stage.passes for stage in self._stages) != 1 or not self._is_last:
            raise ConfigError("A pipeline needs a task that passes each batch through the transformer exactly once.")
        return result

    def _relay(self, batch: MicroBatch, factor: float | None) -> tuple[tuple[torch.Tensor, ...], Any]:
        """One forward pass through the stages in turn, each telling the next what it sends. Gives input and output."""
        rank, options, received = self._group.rank, {"group": self._group.handle}, list[torch.Tensor]()
        if rank:
            note: list[Any] = [None]
            dist.recv_object_list(note, group_src=rank - 1, **options)
            self._keys = list(note[0])[1:]
            for shape, dtype, trains in note[0].values():
                received.append(torch.empty(shape, dtype=dtype, device=self._layout.device))
                dist.recv(received[-1], group_src=rank - 1, **options)
                received[-1].requires_grad_(trains)
        try:
            output = self._run(tuple(received), batch, factor)
        except RuntimeError as error:
            error.add_note(
                f"Stage {rank} holds only the layers {self._stages[0].layers}: other stages' weights are empty here."
            )
            raise
        if not self._is_last:
            dist.send_object_list(
                [{key: (t.shape, t.dtype, t.requires_grad) for key, t in output.items()}], group_dst=rank + 1, **options
            )
            for tensor in output.values():
                dist.send(tensor.detach(), group_dst=rank + 1, **options)
        return tuple(received), output

    def _make_schedule(self, batch: MicroBatch) -> Any:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

        self._module.eval()  # a trial pass, which must not move any running state
        inputs, output = self._relay(batch, 1.0)
        self._module.train()
        outputs = (_as_row(output[0]),) if self._is_last else tuple(output.values())
        stage = PipelineStage(
            _StageModule(self._module, self._forward),
            self._group.rank,
            self._group.size,
            self._layout.device,
            input_args=inputs,
            output_args=tuple(tensor.detach().requires_grad_(tensor.requires_grad) for tensor in outputs),
            group=self._group.handle,
        )
        kind = Schedule1F1B if self._count >= self._group.size else ScheduleGPipe  # the first holds fewer activations
        return kind(stage, self._count, loss_fn=lambda loss, _: loss.sum(), scale_grads=False)

    def _forward(self, received: tuple[torch.Tensor, ...], number: torch.Tensor) -> Any:
        output = self._run(received, self._batches[int(number)], self._factor)
        if not self._is_last:
            return tuple(output.values())
        self._metrics.append(output[1])
        return _as_row(output[0])


def _as_row(loss: torch.Tensor) -> torch.Tensor:
    """torch concatenates the last stage's outputs, and older releases cannot be told not to. So a scalar will not do.

    It is a copy, because torch frees an output's graph after the backward pass only if the output is no view.
    """
    return loss.reshape(1).clone()


class _StageModule(nn.Module):
    def __init__(self, task_module: TaskModule, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.task_module, self._forward = task_module, forward

    def forward(self, *received: torch.Tensor, number: torch.Tensor) -> Any:
        return self._forward(received, number)
