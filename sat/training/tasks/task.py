"""What the trainer needs to know of a kind of training."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, islice
from typing import Any, ClassVar

import torch

from sat.checkpoint.manifest import Manifest
from sat.data_utils import Stream
from sat.errors import ConfigError, DataError, did_you_mean, listing
from sat.model.base_model import BaseModel
from sat.model.pretrained.reader import StoredCheckpoint
from sat.training.batches import MicroBatch, micro_batches
from sat.training.config import TrainConfig
from sat.training.fingerprint import Fingerprint
from sat.training.layout import Layout
from sat.training.run import Run

_BUILT_IN = {"lm": "sat.training.tasks.language", "classify": "sat.training.tasks.classify"}
_BUILT_IN |= {"mae": "sat.training.tasks.mae"} | {name: f"sat.rlhf.{name}" for name in ("reward", "dpo", "ppo")}
_TASKS: "dict[str, type[Task]]" = {}
PARTS = ("train", "valid", "test")


class Task:
    """A subclass with a `name` can be named as `task:`. It writes `dataset`, `collate`, `weight` and `loss`."""

    name: ClassVar[str | None] = None
    config_class: ClassVar[type[TrainConfig]] = TrainConfig
    #: Parameters that never train, whatever `train_only` says.
    never_trained: ClassVar[tuple[str, ...]] = ()
    #: Further settings that a resumed run must not change.
    resume_settings: ClassVar[tuple[str, ...]] = ()
    #: The settings that name further models. Only a version 1 run is known by these, and not by the models.
    role_settings: ClassVar[tuple[str, ...]] = ()
    #: Parameters that the task itself sets, although they do not train.
    changes_frozen: ClassVar[tuple[str, ...]] = ()
    #: For each further plot's file, the metrics on its two axes.
    extra_plots: ClassVar[Mapping[str, tuple[str, str]]] = {}
    #: Set by the trainer before the first step.
    run: Run

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if vars(cls).get("name"):
            _TASKS[vars(cls)["name"]] = cls

    def __init__(self, config: Any) -> None:
        self.config = config
        #: The samples for "train", and for "valid" and "test" if there are any.
        self.streams: dict[str, Any] = {}
        #: The datasets behind each.
        self.datasets: dict[str, list[Any]] = {}
        #: Further models, which the engine places and trains as it does the run's own.
        self.role_models: dict[str, BaseModel] = {}
        #: The roles that never change and come back from the config, so that no checkpoint holds them.
        self.unsaved_roles: tuple[str, ...] = ()
        #: What each role started as, or is if it never changes. A resumed run must have the same.
        self.role_fingerprints: dict[str, Fingerprint] = {}
        #: For a run that began in version 1, the step that it resumes from. Such a run goes on by the rules it had.
        self.version_1_step: Manifest | None = None
        self.uses_dropout = True

    # What a task writes

    def dataset(self, source: str, share: tuple[float, float], model: BaseModel) -> Any:
        """A map-style dataset of the part of `source` between these two fractions."""
        raise NotImplementedError

    def collate(self, samples: list[Any], count: int) -> Any:
        """One micro-batch. Only the first `count` samples are real: the others must add nothing to weight or loss."""
        raise NotImplementedError

    def weight(self, batch: Any) -> float:
        """How many things, such as tokens, the loss of this batch sums over."""
        raise NotImplementedError

    def loss(self, model: BaseModel, batch: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
        """The summed loss, and any further metrics as means."""
        raise NotImplementedError

    def evaluate(self, model: BaseModel, batch: Any) -> dict[str, Any]:
        """What `summarise` needs of one batch. By default, sums."""
        (total, metrics), weight = self.loss(model, batch), self.weight(batch)
        return {
            "weight": weight,
            "loss": float(total),
            **{key: float(value) * weight for key, value in metrics.items()},
        }

    def summarise(self, results: list[dict[str, Any]]) -> dict[str, float]:
        """The metrics of an evaluation, from every rank's results."""
        weight = sum(result["weight"] for result in results)
        return {
            key: sum(result[key] for result in results) / weight for key in results[0] if key != "weight" and weight
        }

    def tokens(self, batch: Any) -> int:
        """For the speed that is reported; 0 if the batch is not text."""
        return 0

    def model_settings(self, cls: type[BaseModel], stored: Mapping[str, Any]) -> dict[str, Any]:
        """Settings that the task needs of a model that is about to be built, such as its head."""
        return {}

    def prepare_model(self, model: BaseModel) -> list[str]:
        """Check the model, and add what the task needs. Returns what must train whatever `train_only` says."""
        return []

    def reached(self, step: int) -> None:
        """Told how many steps are done, at the start and after each."""

    def left_out(self, batch: Any) -> list[str]:
        """A message for each sample of the batch that could not be read, and counts for nothing."""
        return []

    def illustrate(self, step: int) -> None:
        """Write samples into `self.run.folder`. Every rank is called, at each validation and at the last step."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values that a resumed run needs."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass

    # What a task with further models, or with several updates in a step, also writes

    @classmethod
    def for_config(cls, config: Any) -> "Task":
        """The task that `task:` means for this config."""
        return cls(config)

    def load_stored_model(
        self, stored: StoredCheckpoint, changes: dict[str, Any], load: Callable[..., BaseModel]
    ) -> BaseModel:
        """`load` takes a class, the settings to change and options of `from_pretrained`."""
        return load(stored.model_class(), changes)

    def recall_state(self, state: Mapping[str, Any]) -> None:
        """Gets the `state_dict` of a run that resumes, before there is a model."""

    def model_facts(self) -> dict[str, Any]:
        """What else a resumed run's model must share with the first one, as JSON. Asked after `prepare_model`."""
        return {}

    def take_reward(self, reward: Any) -> None:
        raise ConfigError(f"task: {self.name} takes no reward. Leave it out, or set task: ppo.")

    def add_roles(self, model: BaseModel) -> list[str]:
        """Fill `role_models`, once the model has its mixins and is frozen as it will train. Returns lines to show."""
        return []

    def pipeline_passes(self) -> list[Callable[[Any, Any], Any]]:
        """`loss` as terms that each pass through one transformer, once. A pipeline runs them in turn."""
        return [self.loss]

    def samples_in_step(self, layout: Layout) -> int:
        return int(self.config.batch_size * self.config.gradient_accumulation_steps * layout.data.size)

    def updates_of_step(self, batches: list[MicroBatch]) -> Iterable[list[MicroBatch]]:
        """The micro-batches of each optimizer update in one of `steps`."""
        return [list(map(self.prepare_micro_batch, batches))]

    def prepare_micro_batch(self, batch: MicroBatch) -> MicroBatch:
        """With what `run.infer` adds to it, for training and for evaluation. Reading a batch takes no other rank."""
        return batch

    def own_scores(self, part: str) -> dict[str, float] | None:
        """The metrics of "valid" or "test", if the task takes them itself and not batch by batch."""
        return None

    def is_scored(self, part: str) -> bool:
        return part in self.streams

    # The data's way to the trainer

    def open_data(self, model: BaseModel) -> None:
        config = self.config
        if not config.train_data:
            raise ConfigError("train_data is not set. Name a file or a glob, or `generated` to try a run without one.")
        edges = [0.0, *accumulate(config.split or (1.0, 0.0, 0.0))]
        for part, low, high in zip(PARTS, edges, edges[1:], strict=False):
            own = getattr(config, f"{part}_data") if part != "train" else ()
            share = (0.0, 1.0) if own else (low, 1.0 if high > 1 - 1e-9 else high)
            sources = own or (config.train_data if high > low else ())
            self.datasets[part] = self._datasets(part, sources, share, model)
            if empty := [source for source, found in zip(sources, self.datasets[part], strict=True) if not len(found)]:
                raise DataError(f"{empty[0]} has no samples for {part}. Give it more data, or change split.")
            if sources:
                weights, shuffle = (config.train_data_weights, config.shuffle) if part == "train" else (None, False)
                self.streams[part] = Stream(self.datasets[part], weights, seed=config.seed, shuffle=shuffle)

    def _datasets(self, part: str, sources: Sequence[str], share: tuple[float, float], model: BaseModel) -> list[Any]:
        return [self.dataset(source, share, model) for source in sources]

    @property
    def epoch_size(self) -> int | None:
        return int(self.streams["train"].epoch_size)

    def fingerprints(self) -> list[str]:
        """A run resumes only on data of which this is unchanged."""
        return [getattr(dataset, "fingerprint", str(len(dataset))) for dataset in self.datasets["train"]]

    def steps(self, positions: range, layout: Layout) -> Iterator[list[MicroBatch]]:
        """This rank's micro-batches for each step over these positions of the data."""
        config, count = self.config, self.config.gradient_accumulation_steps
        batches = micro_batches(
            self.streams["train"], positions, config.batch_size, count, self.collate, config, layout
        )
        while step := list(islice(batches, count)):
            yield step

    def evaluation_batches(self, part: str, limit: int | None, layout: Layout) -> Iterator[MicroBatch]:
        """The same samples each time: all of them in order, or `limit` of them at random."""
        stream, size = self.streams[part], self.config.eval_batch_size or self.config.batch_size
        positions = range(min(stream.epoch_size, limit or stream.epoch_size))
        if len(positions) < stream.epoch_size:
            stream = Stream(stream.sources, seed=self.config.seed)
        return micro_batches(stream, positions, size, 1, self.collate, self.config, layout)


def task_class(name: object) -> type[Task]:
    if isinstance(name, str) and name in _BUILT_IN:
        importlib.import_module(_BUILT_IN[name])
    if not isinstance(name, str) or name not in _TASKS:
        known = sorted({*_BUILT_IN, *_TASKS})
        raise ConfigError(
            f"There is no task {name!r}.{did_you_mean(str(name), known)} There are: {listing(known)}. "
            "For a Task of your own, import it first (--import FILE.py)."
        )
    return _TASKS[name]
