"""The engines for pipeline parallelism, on torch.distributed.pipelining.

Every stage runs the task's own loss function on the whole module tree, so parameter names and layer numbers stay
global. A stage frees the weights of the other stages, and its transformer is patched to start from the activations that
it received, to run only its own layers, and then to leave the loss function by raising `_StageOutput`.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sat import copy_on_write
from sat.errors import ConfigError, MixinError, listing
from sat.model.base_model import BaseModel
from sat.model.inputs import Keywords
from sat.model.transformer import BaseTransformer
from sat.mpu.groups import Group
from sat.torch_private import pytree
from sat.training.batches import MicroBatch
from sat.training.config import TrainConfig
from sat.training.engines.base import Engine, TaskModule
from sat.training.engines.ddp import DDPEngine
from sat.training.engines.layer_places import LayerPatch
from sat.training.engines.stages import layer_spans, stages_holding
from sat.training.engines.zero import ZeroEngine

#: What a stage receives: the hidden states, and then the tensors of `output_cross_layer`. The first stage gets none.
Activations = tuple[torch.Tensor, ...]


class PipelineEngine(Engine):
    """Spreads the layers over stages, and runs the passes. A subclass adds the engine that updates each stage."""

    needs_backend = True

    @classmethod
    def check_model(cls, model: BaseModel, config: TrainConfig) -> None:
        layer_spans(model, config)

    def __init__(self, module: TaskModule) -> None:
        self.layout, self._pipe = module.layout, module.layout.pipe
        self._is_last = self._pipe.rank == self._pipe.size - 1
        models = module.model_set.models
        spans = {prefix: layer_spans(model, module.task.config, bool(prefix)) for prefix, model in models.items()}
        self._patches = [_StagePatch(models[prefix].transformer, spans[prefix][self._pipe.rank]) for prefix in models]
        self._holders = stages_holding(module.model_set, spans)
        #: The shape and `requires_grad` of each parameter that this stage has freed.
        self._freed: dict[str, tuple[torch.Size, bool]] = {}
        #: For each of the task's `pipeline_passes`, its schedule and its `_received_keys`.
        self._schedules: dict[int, tuple[Any, list[str]]] = {}
        #: The names of the `output_cross_layer` tensors that this stage receives in the current pass.
        self._received_keys: list[str] = []
        self._keep_own_weights(module.model_set.tensors())
        super().__init__(module)

    def _keep_own_weights(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Free the other stages' parameters, and make the copies of a tensor that several stages hold equal."""
        for name, stages in self._holders.items():
            tensor = tensors[name]
            if not self.holds(name) and isinstance(tensor, nn.Parameter):
                self._freed[name] = tensor.shape, tensor.requires_grad
                tensor.requires_grad_(False)
                tensor.data = tensor.new_empty(0)
            elif self.holds(name) and len(stages) > 1:
                copy_on_write.overwrite(tensor, self._group_holding(name).broadcast(tensor))

    def holds(self, name: str) -> bool:
        return self._pipe.rank in self._holders[name]

    def owns(self, name: str) -> bool:
        return self._pipe.rank == self._holders[name][0]

    def _group_holding(self, name: str) -> Group:
        """Return the group of the stages that share a tensor: all of them, or the first and the last."""
        return self._pipe if len(self._holders[name]) == self._pipe.size else self.layout.ends

    # Training

    def accumulate(self, batches: list[MicroBatch], factor: float) -> list[dict[str, Any]]:
        all_metrics = self._run_schedules(batches, factor)
        self._sum_shared_gradients()
        return all_metrics

    def _run_schedules(self, batches: list[MicroBatch], factor: float) -> list[dict[str, Any]]:
        # The schedule is given only each micro-batch's index, since every stage has the batches already.
        indices = torch.arange(self.config.gradient_accumulation_steps)
        all_metrics: list[dict[str, Any]] = [{} for _ in batches] if self._is_last else []
        for number, loss_term in enumerate(self.module.task.pipeline_passes()):
            self._batches = [dataclasses.replace(batch, call=loss_term) for batch in batches]
            self._factor = factor
            self._term_metrics: list[dict[str, Any]] = []
            if number not in self._schedules:
                self._schedules[number] = self._make_schedule(self._batches[0]), self._received_keys
            schedule, self._received_keys = self._schedules[number]
            try:
                schedule.step(index=indices, target=indices if self._is_last else None)
            except RuntimeError as error:  # torch wraps what a stage raises in an error that lists its tensors
                if error.__cause__ is None or "failed to run" not in str(error).lower():
                    raise
                raise error.__cause__ from error.__cause__.__cause__
            for metrics, of_term in zip(all_metrics, self._term_metrics, strict=True):
                metrics.update(of_term, loss=metrics.get("loss", 0) + of_term["loss"])
        return all_metrics

    def _make_schedule(self, batch: MicroBatch) -> Any:
        """Build torch's schedule for one loss term, after a trial pass that finds the shapes between the stages."""
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

        self.module.eval()  # the trial pass must not move any running statistics
        inputs, output = self._forward_through_stages(batch, 1.0)
        self.module.train()
        outputs = (_as_row(output[0]),) if self._is_last else tuple(output.values())
        stage = PipelineStage(
            _StageModule(self.module, self._scheduled_forward),
            self._pipe.rank,
            self._pipe.size,
            self.layout.device,
            input_args=inputs,
            output_args=tuple(tensor.detach().requires_grad_(tensor.requires_grad) for tensor in outputs),
            group=self._pipe.handle,
        )
        # 1F1B holds fewer activations, but needs a micro-batch for each stage.
        count = self.config.gradient_accumulation_steps
        schedule_class = Schedule1F1B if count >= self._pipe.size else ScheduleGPipe
        return schedule_class(stage, count, loss_fn=lambda loss, _: loss.sum(), scale_grads=False)

    def _scheduled_forward(self, received: Activations, index: torch.Tensor) -> Any:
        output = self._run_stage(received, self._batches[int(index)], self._factor)
        if not self._is_last:
            return tuple(output.values())
        loss, metrics = output
        self._term_metrics.append(metrics)
        return _as_row(loss)

    def _sum_shared_gradients(self) -> None:
        """Sum the gradients of each parameter that several stages hold, such as a tied embedding."""
        for name, parameter in self.trained.items():
            if len(self._holders[name]) > 1:
                group = self._group_holding(name)
                if int(group.all_reduce(torch.tensor(int(parameter.grad is not None), device=group.device))):
                    if parameter.grad is None:
                        parameter.grad = torch.zeros_like(parameter)
                    dist.all_reduce(parameter.grad, group=group.handle)

    # One forward pass

    def _run_stage(self, received: Activations, batch: MicroBatch, factor: float | None) -> Any:
        """Run this stage's part of a pass.

        The last stage returns the task's result. The others return the tensors for the next stage by name, with the
        hidden states first.
        """
        for patch in self._patches:
            patch.num_passes = 0
            if received:
                patch.received = received[0], dict(zip(self._received_keys, received[1:], strict=True))
        try:
            result = self.module(batch, factor)
        except _StageOutput as output:
            return output.tensors()
        finally:
            for patch in self._patches:
                patch.received = None
        if sum(patch.num_passes for patch in self._patches) != 1 or not self._is_last:
            raise ConfigError(
                "A pipeline needs a task that passes each batch through the transformer exactly once. "
                "Split a loss that makes several passes with Task.pipeline_passes."
            )
        return result

    def _forward_through_stages(self, batch: MicroBatch, factor: float | None) -> tuple[Activations, Any]:
        """Pass one batch through the stages in turn, without a schedule. Returns this stage's input and output."""
        received = self._receive() if self._pipe.rank > 0 else ()
        try:
            output = self._run_stage(received, batch, factor)
        except RuntimeError as error:
            layers = self._patches[0].layers
            error.add_note(
                f"Stage {self._pipe.rank} holds only the layers {layers}: other stages' weights are empty here."
            )
            raise
        if not self._is_last:
            self._send(output)
        return received, output

    def _send(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Send tensors to the next stage, after a header with their names and shapes."""
        group, destination = self._pipe.handle, self._pipe.rank + 1
        header = {key: (tensor.shape, tensor.dtype, tensor.requires_grad) for key, tensor in tensors.items()}
        dist.send_object_list([header], group=group, group_dst=destination)
        for tensor in tensors.values():
            dist.send(tensor.detach(), group=group, group_dst=destination)

    def _receive(self) -> Activations:
        """Receive what the stage before passed to `_send`."""
        group, source = self._pipe.handle, self._pipe.rank - 1
        headers: list[Any] = [None]
        dist.recv_object_list(headers, group=group, group_src=source)
        self._received_keys = list(headers[0])[1:]
        tensors = []
        for shape, dtype, requires_grad in headers[0].values():
            tensor = torch.empty(shape, dtype=dtype, device=self.layout.device)
            dist.recv(tensor, group=group, group_src=source)
            tensors.append(tensor.requires_grad_(requires_grad))
        return tuple(tensors)

    def evaluate(self, batch: MicroBatch) -> Any:
        _, output = self._forward_through_stages(batch, None)
        return output if self._is_last else None

    def infer(self, function: Callable[[Any, Any], Any], data: Any) -> Any:
        return self._broadcast_from_last(super().infer(function, data))

    def _broadcast_from_last(self, result: Any) -> Any:
        """Return the last stage's `result` on every stage. Tensors travel apart, since a pickle names their device."""
        leaves, structure = pytree.tree_flatten(result)
        headers = [_TensorHeader(x.shape, x.dtype, x.is_cpu) if isinstance(x, torch.Tensor) else x for x in leaves]
        headers, structure = self._pipe.gather_objects((headers, structure))[-1]
        values = list(headers)
        for index, header in enumerate(headers):
            if isinstance(header, _TensorHeader):
                tensor = leaves[index] if self._is_last else torch.empty(header.shape, dtype=header.dtype)
                tensor = tensor.to(self._pipe.device).contiguous()
                dist.broadcast(tensor, group_src=self._pipe.size - 1, group=self._pipe.handle)
                values[index] = tensor.to("cpu" if header.is_cpu else self.layout.device)
        return pytree.tree_unflatten(values, structure)

    def release(self, gather: bool) -> None:
        super().release(gather)
        self._schedules.clear()  # they refer back to the engine, which would keep the optimizer's state in memory
        for patch in self._patches:
            patch.remove()
        if gather:
            self._gather_stages()

    def _gather_stages(self) -> None:
        """Give every stage the whole model again."""
        tensors = self.module.model_set.tensors()  # ZeRO has replaced the parameters by now
        for name, stages in self._holders.items():
            tensor = tensors[name]
            dtype = self._pipe.gather_objects(tensor.dtype)[stages[0]]
            if name in self._freed:
                shape, requires_grad = self._freed[name]
                values = tensor.new_empty(shape, dtype=dtype)
            else:
                values, requires_grad = tensor.detach().to(dtype), tensor.requires_grad
            dist.broadcast(values, group_src=stages[0], group=self._pipe.handle)
            tensor.data = values
            tensor.requires_grad_(requires_grad)


class PipelineDDPEngine(PipelineEngine, DDPEngine):
    """A pipeline in plain torch. The schedule calls the module itself, so the gradients are averaged without DDP."""

    def _replicate(self) -> None:
        self.refresh_buffers()
        for tensor in self.tensors.values():
            tensor.data.copy_(self.layout.copies.broadcast(tensor))

    def _optimizer_step(self, scale: float) -> float:
        if self.layout.copies.size > 1:
            self._average_gradients()
        return super()._optimizer_step(scale)

    def _average_gradients(self) -> None:
        """Average over the data-parallel ranks. A parameter that none of them used keeps no gradient."""
        group, parameters = self.layout.copies, list(self.trained.values())
        is_used = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32, device=group.device)
        pending = []
        for parameter, num_users in zip(parameters, group.all_reduce(is_used).tolist(), strict=True):
            if not num_users:
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            pending.append(dist.all_reduce(parameter.grad.div_(group.size), group=group.handle, async_op=True))
        for work in pending:
            work.wait()


class PipelineZeroEngine(PipelineEngine, ZeroEngine):
    """A pipeline whose stages each shard their optimizer state with ZeRO-1."""

    def _wrap_model(self) -> None:
        for stage, count in enumerate(self._pipe.gather_objects(len(self.trained))):
            if not count:
                raise ConfigError(f"Stage {stage} has nothing to train, which ZeRO cannot handle. Set zero_stage to 0.")
        super()._wrap_model()

    def set_loss_scale(self, scale: float) -> float:
        super().set_loss_scale(scale)
        return scale  # the schedule runs the backward pass, so DeepSpeed cannot apply it

    def _run_schedules(self, batches: list[MicroBatch], factor: float) -> list[dict[str, Any]]:
        with self._accumulating(len(batches)):
            return super()._run_schedules(batches, factor)


# Running one stage of a transformer


class _StageOutput(BaseException):
    """Carries a stage's activations out of the task's code. It is no `Exception`, so no handler there catches it."""

    def __init__(self, hidden: torch.Tensor, cross_layer: Keywords) -> None:
        self.hidden, self.cross_layer = hidden, cross_layer

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return the hidden states under the name "", and then the tensors of `output_cross_layer`."""
        others = [key for key, value in self.cross_layer.items() if not isinstance(value, torch.Tensor)]
        if others:
            raise MixinError(
                f"Only tensors cross between stages, but output_cross_layer has {listing(others)}."
            ) from None
        cross_layer = {key: self.cross_layer[key].contiguous() for key in sorted(self.cross_layer)}
        return {"": self.hidden.contiguous()} | cross_layer


class _StagePatch(LayerPatch):
    """Replaces a transformer's `embed` and `run_layers`, so that a forward pass runs only one stage's layers."""

    methods = ("embed", "run_layers")

    def __init__(self, transformer: BaseTransformer, layers: range) -> None:
        super().__init__(transformer)
        self.layers = layers
        #: The hidden states and `output_cross_layer` from the stage before, which take the embeddings' place.
        self.received: tuple[torch.Tensor, Keywords] | None = None
        self.num_passes = 0

    def embed(self, *arguments: Any) -> tuple[torch.Tensor, Keywords]:
        return self.received or type(self.transformer).embed(self.transformer, *arguments)

    def run_layers(
        self, layers: range, hidden: torch.Tensor, mask: torch.Tensor, shared: Keywords, *more: Any
    ) -> tuple[torch.Tensor, Keywords, list[Keywords]]:
        run_layers = type(self.transformer).run_layers
        hidden, cross_layer, outputs = run_layers(self.transformer, self.layers, hidden, mask, shared, *more)
        self.num_passes += 1
        if self.layers.stop < layers.stop:
            if shared.get("kv_cache") is not None:  # this stage stops before the transformer would end the cache's pass
                shared["kv_cache"].end_pass()
            raise _StageOutput(hidden, cross_layer)
        return hidden, cross_layer, outputs


class _StageModule(nn.Module):
    """The module that torch's `PipelineStage` calls: it has the task's parameters, and runs the engine's `forward`."""

    def __init__(self, task_module: TaskModule, forward: Callable[[Activations, torch.Tensor], Any]) -> None:
        super().__init__()
        self.task_module, self._forward = task_module, forward

    def forward(self, *received: torch.Tensor, index: torch.Tensor) -> Any:
        return self._forward(received, index)


@dataclasses.dataclass(frozen=True)
class _TensorHeader:
    shape: torch.Size
    dtype: torch.dtype
    is_cpu: bool


def _as_row(loss: torch.Tensor) -> torch.Tensor:
    """Return a scalar loss as a new tensor of shape [1].

    torch concatenates the last stage's outputs, which a scalar does not allow, and older releases cannot be told not
    to. It is a copy because torch frees an output's graph after the backward pass only if the output is no view.
    """
    return loss.reshape(1).clone()
