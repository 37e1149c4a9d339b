"""`Engine`, the interface that the trainer drives, and the module that presents a task to it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import nn

from sat import copy_on_write
from sat.errors import ConfigError, TrainingError
from sat.hooks.marks import promises
from sat.model.base_model import BaseModel
from sat.model.official.blocks.family import FamilyModel
from sat.model.official.t5_model import T5Model
from sat.model.pretrained.weights import find_ties, live_tensors
from sat.mpu.groups import Group
from sat.mpu.sharded import shape_of, shard_specs
from sat.sharding import ShardSpec
from sat.torch_private import multiply_all, pytree
from sat.training.batches import MicroBatch, seed_all
from sat.training.config import TrainConfig
from sat.training.layout import Layout
from sat.training.logging import with_loss_as_mean
from sat.training.muon_matrices import find_matrices
from sat.training.optim import make_optimizer, state_keys
from sat.training.sequence_parallel import SplitModels
from sat.training.task import Task

#: The entries of a batch that `Task.takes_tokens_on_host` is about.
_TOKEN_KEYS = ("input_ids", "labels", "attention_mask", "document_ids")


class ModelSet:
    """The run's model and the task's extra models, with one namespace for all of their tensors.

    The main model's names stay as they are, so that a checkpoint opens as that model. An extra model's names get its
    own as a prefix, as in "critic.transformer.layers.0...".
    """

    def __init__(self, model: BaseModel, task: Task) -> None:
        #: Each model by its prefix, which is "" for the main one.
        self.models = {"": model}
        for name, extra in task.extra_models.items():
            if not name.isidentifier() or name in dict(model.named_children()):
                raise ConfigError(f"An extra model cannot be called {name!r}. Give it a plain name, such as 'teacher'.")
            ranks = model.transformer.parallel_group.size
            if name not in task.unsaved_models and extra.transformer.parallel_group.size != ranks:
                raise ConfigError(
                    f"The extra model {name!r} must be sharded as the main one is. "
                    f"Load it with overwrite_args={{'model_parallel_size': {ranks}}}."
                )
            self.models[f"{name}."] = extra
        #: The prefixes of the extra models that checkpoints hold.
        self.saved_prefixes = tuple(f"{name}." for name in task.extra_models if name not in task.unsaved_models)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return every model's parameters and persistent buffers. A tied tensor appears under each of its names."""
        tensors: dict[str, torch.Tensor] = {}
        for prefix, model in self.models.items():
            tensors |= {prefix + key: tensor for key, tensor in live_tensors(model).items()}
        return tensors

    def specs(self, ranks: int | None = None) -> dict[str, ShardSpec]:
        """Return how each tensor-parallel tensor is sharded over `ranks` ranks. Replicated ones are left out."""
        specs: dict[str, ShardSpec] = {}
        for prefix, model in self.models.items():
            specs |= {prefix + key: spec for key, spec in shard_specs(model, ranks).items()}
        return specs

    def prefix_of(self, name: str) -> str:
        """Return the prefix of the model that the tensor of this name belongs to."""
        return next(prefix for prefix in reversed(self.models) if name.startswith(prefix))


class TaskModule(nn.Module):
    """A module that holds all of a run's models, and whose `forward` runs the task. DDP and ZeRO wrap it."""

    def __init__(self, model: BaseModel, task: Task, layout: Layout) -> None:
        super().__init__()
        self.model, self.task, self.layout = model, task, layout
        self.model_set = ModelSet(model, task)
        self.extra_models = nn.ModuleDict(task.extra_models)
        #: An engine that leaves the weights in fp32 sets this, for the passes to run under autocast.
        self.autocast_dtype: torch.dtype | None = None
        self._loss = torch.compile(task.loss) if task.config.compile else task.loss
        self._takes_tokens_on_host = _takes_tokens_on_host(model, task)
        self.split_models = SplitModels(model, task, layout)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Set the main model's mode, if the task uses dropout. Extra models always stay in eval mode."""
        super().train(mode and self.task.uses_dropout)
        self.extra_models.eval()
        return self

    def forward(self, batch: MicroBatch, factor: float | None = None) -> Any:
        """Return the task's loss times `factor`, and its metrics. Without a factor, return the task's evaluation."""
        seed_all(batch.seed + self.layout.pipe.rank)
        device = self.layout.device
        data = batch.data_on(device, _TOKEN_KEYS if self._takes_tokens_on_host and batch.call is None else ())
        with torch.autocast(device.type, self.autocast_dtype) if self.autocast_dtype else nullcontext():
            if factor is None:
                return self.split_models.run(partial(batch.call or self.task.evaluate, self.model, data))
            total, metrics = self.split_models.run(partial(batch.call or self._loss, self.model, data))
        if not (isinstance(total, torch.Tensor) and total.numel() == 1 and total.requires_grad):
            raise TrainingError(
                "The loss must be one number that depends on a parameter that trains. Check what is frozen."
            )
        total = total.float().reshape(())
        metrics = with_loss_as_mean(total, metrics, self.task.weight(batch.data), self.task.reductions)
        # `0 * total` is NaN if the loss is not finite. That spoils the gradients, which are what every rank checks.
        scaled = total * (factor + 0 * total.detach())
        return scaled, pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, metrics)


class ModelInit:
    """Lets an engine shard the main model's weights while it is being built. This base class does nothing."""

    def building(self) -> AbstractContextManager[None]:
        """Return the context in which the model is built or loaded, and gets its mixins."""
        return nullcontext()

    def finish(self, model: BaseModel) -> None:
        """Complete the model, once it is frozen as it will train and has its dtypes."""


class Engine(ABC):
    """Owns the optimizer, and runs the task's passes and updates for one way of spreading the work over ranks.

    One update is `set_loss_scale`, `accumulate` and `step`. Checkpoints go through `read` and `write`, tensor by
    tensor, so their format does not depend on the engine. Every rank must make the same calls.
    """

    #: Whether the parameters are sharded over the data-parallel ranks, so that every pass is a collective.
    shards_parameters: ClassVar[bool] = False
    #: Whether the optimizer updates fp32 copies of the parameters, which resuming must restore too.
    has_master_weights: ClassVar[bool] = False
    #: Whether it needs torch.distributed even in one process, and on GPUs a backend other than Gloo.
    needs_backend: ClassVar[bool] = False

    # Before there is a model

    @classmethod
    def describe(cls, config: TrainConfig) -> str:
        """Return the engine's name for the summary that a run prints."""
        return "torch"

    @classmethod  # noqa: B027
    def check_environment(cls, config: TrainConfig, layout: Layout) -> None:
        """Raise if the engine cannot run this config here. It is called before any work."""

    @classmethod
    def model_init(cls, config: TrainConfig, layout: Layout) -> ModelInit:
        """Return the hooks to build one model under."""
        return ModelInit()

    @classmethod
    def building_extra_models(cls) -> AbstractContextManager[None]:
        """Return the context in which a task loads or copies its extra models."""
        return nullcontext()

    @classmethod  # noqa: B027
    def check_model(cls, model: BaseModel, config: TrainConfig) -> None:
        """Raise if the engine cannot train this model. It is called before the data is read."""

    # Setting up

    def __init__(self, module: TaskModule) -> None:
        self.module, self.layout = module, module.layout
        self.config: TrainConfig = module.task.config
        module.zero_grad()  # gradients left by earlier code would join the first step's
        _move_buffers(module, self.layout.device)
        #: How each tensor-parallel tensor is sharded.
        self.specs = module.model_set.specs(self.layout.tensor.size)
        self._collect_tensors()
        self._unshare_from_forks()
        matrices = find_matrices(module.model_set.models, self.trained, self.config, self.layout.pipe)

        self._wrap_model()
        self._collect_tensors()  # wrapping may have replaced some
        sharded = {id(parameter) for name, parameter in self.trained.items() if name in self.specs}
        layout = self.layout
        self.optimizer = make_optimizer(self.trained, self.config, sharded, layout.tensor, matrices, layout.copies)
        groups = {id(parameter): group for group in self.optimizer.param_groups for parameter in group["params"]}
        #: The optimizer's parameter group for each tensor that trains.
        self.optimizer_groups = {name: groups[id(parameter)] for name, parameter in self.trained.items()}
        self._attach_optimizer()

    @abstractmethod
    def _wrap_model(self) -> None:
        """Place and wrap `self.module`. There is no optimizer yet, so this may replace parameters."""

    @abstractmethod
    def _attach_optimizer(self) -> None:
        """Take over `self.optimizer`, and create its state so that a checkpoint can be read into it."""

    def holds(self, name: str) -> bool:
        """Return whether this rank has the tensor, or a shard of it. A pipeline stage has only its own."""
        return True

    def owns(self, name: str) -> bool:
        """Return whether this rank saves the tensor and counts it in the gradient norm, if several stages hold it."""
        return True

    def _collect_tensors(self) -> None:
        live = self.module.model_set.tensors()
        ties = find_ties(live)
        #: The parameters and buffers that this rank holds, each under its main name, and those of them that train.
        self.tensors: dict[str, Any] = {name: live[name] for name in live if name not in ties and self.holds(name)}
        self.trained = {
            name: tensor
            for name, tensor in self.tensors.items()
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad
        }
        self.shapes = {name: shape_of(tensor) for name, tensor in self.tensors.items()}

    def _unshare_from_forks(self) -> None:
        """Copy the tensors that the run will write to, so that a fork of the model which shares them is unchanged.

        Those are the ones that train, and any that differ from the first data-parallel rank's.
        """
        for parameter in self.trained.values():
            copy_on_write.unshare(parameter)
        replicas = self.layout.copies
        if replicas.size > 1:
            shared_here = [name for name, tensor in self.tensors.items() if copy_on_write.is_shared(tensor)]
            for name in sorted(set().union(*replicas.gather_objects(shared_here))):
                copy_on_write.overwrite(self.tensors[name], replicas.broadcast(self.tensors[name].detach()))

    # An update

    def set_loss_scale(self, scale: float) -> float:
        """Set the next update's loss scale. Returns the part of it that the caller must multiply the loss by."""
        return scale

    @abstractmethod
    def accumulate(self, batches: list[MicroBatch], factor: float) -> list[dict[str, Any]]:
        """Add up the gradients of `factor` times each micro-batch's loss.

        Returns the metrics of each micro-batch, or `[]` on a rank that does not compute the loss.
        """

    def step(self, lr: float, scale: float) -> float:
        """Average the gradients over the data-parallel ranks, divide them by `scale`, clip them and update the weights.

        Returns their norm before clipping. If that is not finite, it returns infinity and has changed nothing.
        """
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        norm = self._optimizer_step(scale)
        return norm if 0 <= norm < math.inf else math.inf

    @abstractmethod
    def _optimizer_step(self, scale: float) -> float: ...

    def _unscale_and_clip(self, grads: dict[str, torch.Tensor], scale: float, *spread_over: Group) -> float:
        """Divide `grads` by the loss scale and clip them, in place. Returns their norm before clipping.

        That is the norm over one whole copy of the model, whose pieces lie on the ranks of the groups `spread_over`.
        A tensor that several of those ranks replicate counts once.
        """
        if scale != 1 and grads:
            multiply_all(list(grads.values()), 1 / scale)
        is_first = self.layout.tensor.rank == 0
        counted = [grads[name] for name in grads if self.owns(name) and (is_first or name in self.specs)]
        own_norm = torch.nn.utils.get_total_norm([grad for grad in counted if grad.numel()])
        square = own_norm.to(self.layout.device, torch.float32).square()
        for group in spread_over:
            square = group.all_reduce(square)
        norm = math.sqrt(square)
        if grads and 0 < self.config.clip_grad < norm < math.inf:
            multiply_all(list(grads.values()), self.config.clip_grad / (norm + 1e-6))
        return norm

    # Passes without gradients

    def evaluate(self, batch: MicroBatch) -> Any:
        """Return the task's evaluation of a micro-batch, or None on a rank that does not compute the output."""
        return self.module(batch)

    def infer(self, function: Callable[[Any, Any], Any], data: Any) -> Any:
        """Return `function(model, data)` on every rank of a replica."""
        return self.evaluate(MicroBatch(data, 0, self.config.seed, function))

    # Checkpoints

    def refresh_buffers(self) -> None:
        """Look the buffers up again. Unlike a parameter, a buffer is a new object after it is cast or assigned to."""
        for name, tensor in self.module.model_set.tensors().items():
            if name in self.tensors and not isinstance(self.tensors[name], nn.Parameter):
                self.tensors[name], self.shapes[name] = tensor, shape_of(tensor)

    @abstractmethod
    def read(self, name: str, key: str | None = None) -> torch.Tensor:
        """Return this rank's tensor-parallel shard of a tensor, or of its optimizer state `key`, such as "exp_avg"."""

    @abstractmethod
    def write(self, name: str, key: str | None, value: torch.Tensor) -> None:
        """Set what `read` returns, for a tensor that trains."""

    def state_keys(self, name: str) -> tuple[str, ...]:
        """Return the keys of the state that a built-in optimizer keeps for a parameter."""
        return state_keys(self.optimizer, self.trained[name])

    def state_holders(self, name: str) -> list[torch.Tensor]:
        """Return the keys of `optimizer.state` that cover a parameter: itself, or flat tensors that stand in for it."""
        return [self.trained[name]]

    def link_optimizer_state(self) -> None:  # noqa: B027
        """Let `read` and `write` find the tensors that are in `optimizer.state` now, which may be new ones."""

    def dtype_of(self, name: str, key: str | None = None) -> torch.dtype:
        """Return the dtype of `read(name, key)`, without reading it."""
        if key == "exp_avg" and hasattr(self.optimizer, "first_moment_dtype"):
            return self.optimizer.first_moment_dtype
        return torch.float32 if key == "step" else self.tensors[name].dtype

    def release(self, gather: bool) -> None:
        """Let go of the model after training. With `gather`, undo the engine's sharding, leaving an ordinary model."""
        self.module.zero_grad()


def _takes_tokens_on_host(model: BaseModel, task: Task) -> bool:
    """Whether only code that moves a batch's tokens by itself will get them. A user's expects them moved."""
    for name in ("forward", "loss", "log_probs", "side_heads"):
        known = [getattr(cls, name, None) for cls in (BaseModel, FamilyModel, T5Model)]
        if name in vars(model) or getattr(type(model), name, None) not in known:
            return False
    return promises(task, "takes_tokens_on_host") and not task.config.compile


def _move_buffers(module: nn.Module, device: torch.device) -> None:
    """Move every buffer to `device`, keeping shared ones shared.

    `Module.to` would copy a quantised weight once for each model that has it, and ZeRO-3 may move no buffer at all.
    """
    moved = {buffer: buffer.to(device) for buffer in module.buffers()}
    for part in module.modules():
        part._buffers.update({name: moved[buffer] for name, buffer in part._buffers.items() if buffer is not None})
