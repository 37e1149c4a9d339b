"""`Task`, the interface between the trainer and a kind of training, and the registry of tasks by name."""

import dataclasses
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch

from sat.checkpoint.manifest import Manifest
from sat.config import Config, TransformerConfig
from sat.data_utils import Stream
from sat.errors import ConfigError, DataError, TrainingError, did_you_mean, listing
from sat.model.base_model import BaseModel
from sat.model.pretrained.reader import StoredCheckpoint
from sat.training.batches import MicroBatch, micro_batches
from sat.training.config import TrainConfig
from sat.training.fingerprint import Fingerprint, fingerprint_of
from sat.training.layout import Layout
from sat.training.logging import MetricTotals, Reduction, as_total_and_weight, with_loss_as_mean
from sat.training.optim import set_precision
from sat.training.passages import Passage, next_token_passages

#: The parts that a run's data is split into.
PARTS = ("train", "valid", "test")

#: The module that defines each built-in task. It is imported when a config names the task.
BUILT_IN_TASKS = {
    "lm": "sat.training.tasks.language",
    "seq2seq": "sat.training.tasks.seq2seq",
    "classify": "sat.training.tasks.classify",
    "mae": "sat.training.tasks.mae",
    "reward": "sat.rlhf.reward_model",
    "dpo": "sat.rlhf.dpo",
    "ppo": "sat.rlhf.ppo",
    "grpo": "sat.rlhf.grpo",
    "distill": "sat.rlhf.distill",
}
_REGISTRY: "dict[str, type[Task]]" = {}


class Run(Protocol):
    """What the trainer offers a task while it trains, as `task.run`."""

    #: This rank's device and process groups.
    layout: Layout
    #: The run's folder, or None if it keeps nothing.
    folder: Path | None
    #: The number of the last step.
    steps: int
    #: Whether every forward pass gathers parameters from the other data-parallel ranks, as under FSDP or ZeRO-3.
    #: If so, all of them must make the same number of passes.
    shards_parameters: bool

    def say(self, message: str) -> None:
        """Print a message on the first rank, and write it to every rank's log."""

    def infer(self, function: Callable[[Any, Any], Any], data: Any) -> Any:
        """Return `function(model, data)`, run on the device, in eval mode and without gradients.

        The function makes one forward pass, through the model or an extra model. It goes through the engine, which
        may have sharded them, so every rank must make the call.
        """

    def record(self, metrics: Mapping[str, Any], weight: float) -> None:
        """Add metrics, in the form that `Task.loss` gives them, to the next line of the log. All ranks' are pooled."""

    def evaluate(self, part: str) -> dict[str, float]:
        """Run `Task.evaluate` over the "valid" or "test" data, and return what `Task.summarise` makes of it."""


class TaskInputError(TrainingError):
    """Says that an input which `Task.record_input` named has failed, and must be repaired or replaced.

    Raise it on every rank, from `Task.updates` or `Task.validate`. The run saves, even before its first step, and
    accepts another input of that name when it resumes.
    """

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class Task:
    """A kind of training: its data, its loss and its metrics. The trainer does the rest, in any parallel layout.

    A subclass that sets `name` can be chosen with `task:` in a config. It must write `dataset`, `collate`, `weight`
    and `loss`. The other methods are optional, and the trainer calls them in this order:

        at the start    prepare_model, open_data, add_models, load_state_dict, reached
        in each step    steps, updates (which calls prepare_batch), loss for each micro-batch, reached
        at intervals    validate (which calls evaluate and summarise), illustrate, state_dict

    Every rank has its own task, and gets the same calls.
    """

    name: ClassVar[str | None] = None
    #: The class of `self.config`. Subclass `TrainConfig` to add settings.
    config_class: ClassVar[type[TrainConfig]] = TrainConfig
    #: Parameters that never train, whatever `train_only` says.
    never_trained: ClassVar[tuple[str, ...]] = ()
    #: Frozen parameters that the task itself changes, so that a resumed run must not compare them.
    changes_frozen: ClassVar[tuple[str, ...]] = ()
    #: The task's settings that must keep their values when a run resumes.
    resume_settings: ClassVar[tuple[str, ...]] = ()
    #: The metrics that are not averaged over batches and ranks, each with "sum", "max" or "min".
    reductions: ClassVar[Mapping[str, Reduction]] = {}
    #: The metrics that the progress bar shows.
    progress_metrics: ClassVar[tuple[str, ...]] = ("loss",)
    #: Plots to draw besides loss.png: each file's name, with the metrics on its x and y axes.
    extra_plots: ClassVar[Mapping[str, tuple[str, str]]] = {}
    #: The files and folders that `illustrate` writes. A new run refuses a `save` folder that already has one.
    output_files: ClassVar[tuple[str, ...]] = ()
    #: A setting of this class that is found at the top level of a config is reported as belonging under `model`.
    model_config_class: ClassVar[type[Config]] = TransformerConfig
    #: The settings that name extra models. A run in format version 1 has no fingerprints, and is compared by these.
    extra_model_settings: ClassVar[tuple[str, ...]] = ()

    #: True says that `loss` and `evaluate` only hand these entries of a batch to the model, or use them with each
    #: other: `input_ids`, `labels`, `attention_mask` and `document_ids`. They then stay on the host, where the model
    #: reads them without a host sync. A subclass with methods of its own must declare this again.
    takes_tokens_on_host: ClassVar[bool] = False

    #: The trainer's services. It is set just before the first call of `reached`.
    run: Run

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if vars(cls).get("name"):
            _REGISTRY[vars(cls)["name"]] = cls

    def __init__(self, config: Any) -> None:
        self.config = config
        #: Set it to False to keep the model in eval mode while it trains.
        self.uses_dropout = True
        #: The datasets of each of `PARTS`, one for each source.
        self.datasets: dict[str, list[Any]] = {}
        #: For each part that has data, its datasets as one endless sequence of samples, mixed and shuffled.
        self.streams: dict[str, Any] = {}
        #: The models that `add_model` was given, and the names of those that checkpoints leave out.
        self.extra_models: dict[str, BaseModel] = {}
        self.unsaved_models: set[str] = set()
        #: The fingerprints that `record_input` has taken.
        self.input_fingerprints: dict[str, Fingerprint] = {}
        #: If the run began in format version 1, the manifest of the step that it resumes from. Such a run keeps the
        #: defaults that it began with.
        self.version_1_step: Manifest | None = None

    @classmethod
    def config_class_for(cls, settings: Mapping[str, Any]) -> type[TrainConfig]:
        """Return the class that reads these settings. Override it if one of them decides which others there are."""
        return cls.config_class

    @classmethod
    def for_config(cls, config: Any) -> "Task":
        """Build the task. Override it to choose a subclass by the config, as `classify` does for images."""
        return cls(config)

    def set_reward(self, reward: Any) -> None:
        """Receive the third argument of `sat.train`. It is called only if that was given."""
        raise ConfigError(f"task: {self.name} takes no reward. Leave it out, or set task: grpo or ppo.")

    # What every task writes

    def dataset(self, source: str, share: tuple[float, float], model: BaseModel) -> Any:
        """Return a map-style dataset for one entry of `train_data`, `valid_data` or `test_data`.

        `share` is the part of it to use, as two fractions: (0, 1) is all of it, and (0.9, 1) its last tenth.
        """
        raise NotImplementedError

    def collate(self, samples: list[Any], count: int) -> Any:
        """Join samples into one micro-batch.

        Only the first `count` are real. The others pad a batch at the end of the data, and must add nothing to
        `weight` or `loss`.
        """
        raise NotImplementedError

    def weight(self, batch: Any) -> float:
        """Return the number of things, such as tokens, that the loss of this batch sums over."""
        raise NotImplementedError

    def loss(self, model: BaseModel, batch: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
        """Return the summed loss of a micro-batch, and a dict of further metrics.

        The trainer divides the loss by the `weight` of the whole global batch. A metric is a mean over this batch's
        `weight`, or a pair (sum, count) if it averages over something else, or a value for one of the `reductions`.
        The summed loss itself may be a metric too, and is then logged as its mean.
        """
        raise NotImplementedError

    # The model

    def model_settings(self, cls: type[BaseModel], stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return settings to override in the model that is about to be built, such as the size of its head.

        `stored` has the settings that the checkpoint and the config give it.
        """
        return {}

    def load_stored_model(
        self, stored: StoredCheckpoint, changes: dict[str, Any], load: Callable[..., BaseModel]
    ) -> BaseModel:
        """Load the checkpoint that the config names. Override it to load one as another class.

        `changes` are the settings under `model`. Call `load(cls, changes, **options)`, with any options of
        `from_pretrained`.
        """
        return load(stored.model_class(), changes)

    def prepare_model(self, model: BaseModel) -> list[str]:
        """Check the model and add what the task needs, such as a head. A resumed model has that already.

        Returns the mixins or paths that must train whatever `train_only` says.
        """
        return []

    def trains_on_chats(self, model: BaseModel) -> bool:
        """Return whether the data goes through the chat template, so that the model must learn to end its turn."""
        return False

    # Extra models

    def add_models(self, model: BaseModel) -> None:
        """Call `add_model` for each extra model, such as a teacher. By now `model` is frozen as it will train."""

    def add_model(self, name: str, model: BaseModel, *, saved: bool = True) -> None:
        """Register a model as `self.extra_models[name]`, for the engine to place and shard as it does the main one.

        It stays in eval mode, and its parameters that require gradients train. Pass `saved=False` for a model that
        never changes: checkpoints then leave it out, and a resumed run checks that it is given the same one.
        """
        if not saved:
            if any(parameter.requires_grad for parameter in model.parameters()):
                raise ConfigError(
                    f"The extra model {name!r} is not saved, so it must not train. Call requires_grad_(False) on it."
                )
            self.unsaved_models.add(name)
            if name not in self.input_fingerprints:
                self.record_input(name, model)
        set_precision(model, self.config)
        self.extra_models[name] = model

    def record_input(self, name: str, source: BaseModel | str, **facts: Any) -> None:
        """Record something that the run depends on, so that resuming with another is refused.

        `source` is a model, which is compared by its fingerprint as it is now, or a description. `facts` are further
        JSON values to compare. Call this no later than in `add_models`.
        """
        if self.config.save is None and self.config.load is None:
            return
        if isinstance(source, str):
            self.input_fingerprints[name] = Fingerprint({"its source": source} | facts)
        else:
            found = fingerprint_of(source)
            facts = {"its source": "a model"} | found.facts | facts
            self.input_fingerprints[name] = dataclasses.replace(found, facts=facts)

    # The data

    def open_data(self, model: BaseModel) -> None:
        """Fill `datasets` and `streams` from the config's data settings and `split`."""
        config = self.config
        if not config.train_data:
            raise ConfigError("train_data is not set. Name a file or a glob, or `generated` to try a run without one.")
        edges = [0.0, *accumulate(config.split or (1.0, 0.0, 0.0))]
        for part, start, end in zip(PARTS, edges, edges[1:], strict=False):
            sources: Sequence[str] = ()
            share = (0.0, 1.0)
            if part != "train" and getattr(config, f"{part}_data"):
                sources = getattr(config, f"{part}_data")
            elif end > start:
                sources = config.train_data
                share = (start, 1.0 if end > 1 - 1e-9 else end)
            datasets = self.datasets[part] = self.open_datasets(part, sources, share, model)
            for source, dataset in zip(sources, datasets, strict=True):
                if not len(dataset):
                    raise DataError(f"{source} has no samples for {part}. Give it more data, or change split.")
            if part == "train":
                self.streams[part] = Stream(
                    datasets, config.train_data_weights, seed=config.seed, shuffle=config.shuffle
                )
            elif datasets:
                self.streams[part] = Stream(datasets, seed=config.seed, shuffle=False)

    def open_datasets(
        self, part: str, sources: Sequence[str], share: tuple[float, float], model: BaseModel
    ) -> list[Any]:
        """Return a dataset for each source of one part. Override it if training data differs, as by augmentation."""
        return [self.dataset(source, share, model) for source in sources]

    @property
    def epoch_size(self) -> int | None:
        """The number of training samples in an epoch, or None if the data has no length."""
        return int(self.streams["train"].epoch_size)

    def read_batches(self, stream: Stream, positions: range, size: int, layout: Layout) -> Iterator[MicroBatch]:
        """Yield this rank's share of the samples at `positions`, collated into micro-batches of `size`."""
        return micro_batches(stream, positions, size, 1, self.collate, self.config, layout)

    def passages(self, sample: Any) -> list[Passage]:
        """Return the token sequences in one sample, for `sat data` and the start of a run to show.

        By default they are read from a dict's `input_ids` and `labels`, and any other sample has none.
        """
        return next_token_passages(sample) if isinstance(sample, Mapping) and "input_ids" in sample else []

    # A step

    def samples_per_step(self, layout: Layout) -> int:
        """Return the number of training samples that one step consumes on all ranks: the global batch."""
        return int(self.config.batch_size * self.config.gradient_accumulation_steps * layout.data.size)

    def steps(self, positions: range, layout: Layout) -> Iterator[list[MicroBatch]]:
        """Yield this rank's micro-batches for each step. `positions` are the samples that the run has yet to see."""
        config, count = self.config, self.config.gradient_accumulation_steps
        stream = self.streams["train"]
        batches = micro_batches(stream, positions, config.batch_size, count, self.collate, config, layout)
        while step := list(islice(batches, count)):
            yield step

    def updates(self, batches: list[MicroBatch]) -> Iterable[list[MicroBatch]]:
        """Turn one item of `steps` into optimizer updates, each of `gradient_accumulation_steps` micro-batches.

        By default a step is one update. PPO samples its rollouts here, and returns an update for each minibatch.
        An error in this call saves the run first, so do what may fail before returning a generator.
        """
        return [[dataclasses.replace(batch, data=self.prepare_batch(batch.data)) for batch in batches]]

    def prepare_batch(self, batch: Any) -> Any:
        """Return a collated batch with what `loss` and `evaluate` need added, such as a teacher's logits.

        Unlike `collate`, it runs in the main process and on every rank at once, so it may call `self.run.infer`.
        """
        return batch

    def pipeline_passes(self) -> list[Callable[[Any, Any], Any]]:
        """Return `loss` as a list of terms, each a function like it that makes exactly one forward pass.

        A pipeline runs them in turn, so a loss that makes several passes must override this to run on one.
        """
        return [self.loss]

    def reached(self, step: int) -> None:
        """Receive the number of steps that are done, once at the start and then after each step."""

    def finish_early(self) -> None:
        """Do to the model what `reached` does after the last step, because this earlier one may be the run's result.

        It is called at each new best step under `keep_best`, where training goes on, and when the run stops early.
        """

    def tokens(self, batch: Any) -> int:
        """Return the number of tokens in a batch, for `tokens_per_second`. With 0, the log counts samples."""
        return 0

    def flops(self, batch: Any) -> float:
        """Return the floating-point operations that training on a batch needs, for `mfu`. With 0, the log has none."""
        return 0

    def left_out(self, batch: Any) -> list[str]:
        """Return a message for each sample of the batch that could not be read. The log counts them."""
        return []

    # Validation

    def validate(self, part: str) -> dict[str, float]:
        """Return the metrics of "valid" or "test", or `{}` if there is no such data.

        Override it for an evaluation that does not go batch by batch, such as one that generates text.
        """
        return self.run.evaluate(part) if part in self.streams else {}

    def evaluation_batches(self, part: str, limit: int | None, layout: Layout) -> Iterator[MicroBatch]:
        """Yield this rank's batches of a part: all samples in order, or the same `limit` random ones each time."""
        stream = self.streams[part]
        positions = range(min(stream.epoch_size, limit or stream.epoch_size))
        if len(positions) < stream.epoch_size:
            stream = Stream(stream.sources, seed=self.config.seed)
        return self.read_batches(stream, positions, self.config.eval_batch_size or self.config.batch_size, layout)

    def evaluate(self, model: BaseModel, batch: Any) -> dict[str, Any]:
        """Return what `summarise` needs of one batch. By default that is its `weight`, and each metric's sum."""
        total, metrics = self.loss(model, batch)
        weight = self.weight(batch)
        result: dict[str, Any] = {"weight": weight, "loss": float(total)}
        means = with_loss_as_mean(torch.as_tensor(total), metrics, weight, self.reductions)
        for name in metrics:
            pair = as_total_and_weight(means[name], weight, self.reductions.get(name, "mean"))
            result[name] = pair if isinstance(means[name], tuple) or pair[1] != weight else pair[0]
        return result

    def summarise(self, results: list[dict[str, Any]]) -> dict[str, float]:
        """Reduce what `evaluate` returned, for all batches of all ranks, to the metrics to log.

        By default each value is a sum over the batch's "weight", or a pair (sum, count).
        """
        totals = MetricTotals(self.reductions)
        for result in results:
            for name, value in result.items():
                if name != "weight":
                    total, count = value if isinstance(value, tuple) else (value, result["weight"])
                    totals.add(name, total, count)
        return totals.results()

    def illustrate(self, step: int) -> None:
        """Write samples into `self.run.folder`. It is called at each validation, and at the last step."""

    # Resuming

    def state_dict(self) -> dict[str, Any]:
        """Return the JSON values that a checkpoint must keep for the task. The first rank's are saved."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned, once the models and the data are ready."""

    def prepare_resume(self, state: Mapping[str, Any]) -> None:
        """Receive the stored `state_dict` before the model is built, for state that decides how to build it."""

    def fingerprints(self) -> list[str]:
        """Return a string for each training dataset that changes with its content. Resuming compares them."""
        return [getattr(dataset, "fingerprint", str(len(dataset))) for dataset in self.datasets["train"]]

    def model_facts(self) -> dict[str, Any]:
        """Return further JSON values for the model's fingerprint. It is called after `prepare_model`."""
        return {}


def task_class(name: object) -> type[Task]:
    """Return the `Task` subclass that has this `name`."""
    if isinstance(name, str) and name in BUILT_IN_TASKS:
        importlib.import_module(BUILT_IN_TASKS[name])
    if not isinstance(name, str) or name not in _REGISTRY:
        known = sorted({*BUILT_IN_TASKS, *_REGISTRY})
        raise ConfigError(
            f"There is no task {name!r}.{did_you_mean(str(name), known)} There are: {listing(known)}. "
            "For a Task of your own, import it first (--import FILE.py)."
        )
    return _REGISTRY[name]
