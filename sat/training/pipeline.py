"""Runs a task with the model's layers spread over stages, on torch.distributed.pipelining."""

from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sat.errors import ConfigError, MixinError, listing
from sat.model.base_model import BaseModel
from sat.model.mixins.targets import layer_number
from sat.model.scoring import loss_terms
from sat.model.transformer import HandOver, Stage
from sat.model.weights import find_ties, live_tensors
from sat.training.batches import MicroBatch
from sat.training.config import TrainConfig
from sat.training.engines.engine import TaskModule


class Pipeline:
    """Every stage runs the task's own code. The transformer does its share, and leaves through `HandOver`.

    A stage keeps the whole module tree, so names and layer numbers are global, but frees the weights of the others.
    """

    def __init__(self, module: TaskModule, config: TrainConfig) -> None:
        self._module, self._layout, model = module, module.layout, module.model
        self._group, self._count = module.layout.pipe, config.gradient_accumulation_steps
        self._is_last = self._group.rank == self._group.size - 1
        spans = layer_spans(model, config)
        self._stage = model.transformer._stage = Stage(spans[self._group.rank])
        self._tensors = live_tensors(model)
        self._holders = _holders(model, self._tensors, spans)
        self._freed = {}
        for name, stages in self._holders.items():
            tensor = self._tensors[name]
            if self._group.rank not in stages and isinstance(tensor, nn.Parameter):
                self._freed[name] = tensor.shape, tensor.requires_grad
                tensor.requires_grad_(False).data = tensor.new_empty(0)
            elif self._group.rank in stages and len(stages) > 1:
                tensor.data.copy_(self._group_of(stages).broadcast(tensor))
        self._schedule: Any = None
        self._keys: list[str] = []

    def is_held(self, name: str) -> bool:
        return self._group.rank in self._holders[name]

    def is_counted(self, name: str) -> bool:
        return self._group.rank == self._holders[name][0]

    def accumulate(self, batches: list[MicroBatch], factor: float) -> list[dict[str, Any]]:
        """The gradients of one step. Only the last stage has metrics."""
        self._batches, self._factor, self._metrics = batches, factor, list[dict[str, Any]]()
        if self._schedule is None:
            self._schedule = self._make_schedule(batches[0])
        numbers = torch.arange(self._count)
        self._schedule.step(number=numbers, target=numbers if self._is_last else None, return_outputs=False)
        self._sum_shared_gradients()
        return self._metrics

    def evaluate(self, batch: MicroBatch) -> dict[str, Any] | None:
        output = self._relay(batch, None)[1]
        return output if self._is_last else None

    def release(self, gather: bool) -> None:
        self._module.model.transformer._stage = None
        live = live_tensors(self._module.model)  # an engine may have replaced the parameters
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
        self._stage.received = (received[0], dict(zip(self._keys, received[1:], strict=True))) if received else None
        self._stage.passes = 0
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
            self._stage.received = None
        if self._stage.passes != 1 or not self._is_last:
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
                f"Stage {rank} holds only the layers {self._stage.layers}: other stages' weights are empty here."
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
        outputs = (output[0],) if self._is_last else tuple(output.values())
        stage = PipelineStage(
            _StageModule(self),
            self._group.rank,
            self._group.size,
            self._layout.device,
            input_args=inputs,
            output_args=tuple(tensor.detach().requires_grad_(tensor.requires_grad) for tensor in outputs),
            group=self._group.handle,
        )
        kind = Schedule1F1B if self._count >= self._group.size else ScheduleGPipe  # the first holds fewer activations
        return kind(stage, self._count, loss_fn=lambda loss, _: loss, scale_grads=False)

    def _forward(self, received: tuple[torch.Tensor, ...], number: torch.Tensor) -> Any:
        output = self._run(received, self._batches[int(number)], self._factor)
        if not self._is_last:
            return tuple(output.values())
        self._metrics.append(output[1])
        return output[0]


class _StageModule(nn.Module):
    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self.task_module, self._forward = pipeline._module, pipeline._forward

    def forward(self, *received: torch.Tensor, number: torch.Tensor) -> Any:
        return self._forward(received, number)


def layer_spans(model: BaseModel, config: TrainConfig) -> list[range]:
    """The layers of each stage. This raises for a model that cannot be cut."""
    if model._parts:
        raise ConfigError(f"{type(model).__name__} has several transformers, and a pipeline cuts only one. Use ZeRO.")
    if terms := loss_terms(model):
        raise ConfigError(
            f"The {listing(terms)} needs every layer's output, but the last stage has only its own. "
            "Turn it off, or use ZeRO."
        )
    depth, stages = len(model.transformer.layers), config.stages
    counts = config.layers_per_stage or [depth // stages + (stage < depth % stages) for stage in range(stages)]
    if sum(counts) != depth or min(counts) < 1:
        raise ConfigError(
            f"The model's {depth} layers cannot go on {stages} stages as {list(counts)}. Check layers_per_stage."
        )
    return [range(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]


def _holders(model: BaseModel, tensors: dict[str, torch.Tensor], spans: list[range]) -> dict[str, tuple[int, ...]]:
    """The stages that hold each tensor, under its main name. What a mixin might use anywhere is on all."""
    first, last, links = 0, len(spans) - 1, model._binding.plan.links
    head = model._binding.plan.chain("final_forward").provider
    is_head = {link.owner for link in links} - {
        link.owner for link in links if link.point not in ("final_forward", "head_forward")
    }
    reads_table = (head is None and model.transformer.lm_head is None) or any(
        link.owner in is_head and not link.builtin for link in links
    )

    def stages_of(name: str) -> set[int]:
        owner = name.split(".")[1] if name.startswith("mixins.") else None
        if (layer := layer_number(name)) is not None:
            return {stage for stage, span in enumerate(spans) if layer in span}
        if name.startswith(("transformer.word_embeddings.", "transformer.position_embeddings.weight")):
            return {first, last} if reads_table and "word_" in name else {first}
        if name.startswith(("transformer.final_layernorm.", "transformer.lm_head.")) or owner in is_head:
            return {last}
        return set(range(len(spans)))

    ties, found = find_ties(tensors), dict[str, set[int]]()
    for name in tensors:
        found.setdefault(ties.get(name, name), set()).update(stages_of(name))
    everywhere = tuple(range(len(spans)))  # there are groups only for the ends and for all
    return {
        name: tuple(sorted(on)) if len(on) == 1 or on == {first, last} else everywhere for name, on in found.items()
    }
