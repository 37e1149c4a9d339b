"""The training task behind `training_main`, which calls a script's `forward_step` and dataset callbacks."""

import argparse
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from sat.compat.plain_module import PlainModule, as_given, models_in
from sat.compat.wrapped import Wrapped
from sat.errors import ConfigError, DataError, TrainingError
from sat.model.base_model import BaseModel
from sat.training.batches import MicroBatch, derive_seed, seed_all
from sat.training.config import TrainConfig
from sat.training.fingerprint import facts_of
from sat.training.interrupts import shield_worker
from sat.training.layout import Layout
from sat.training.task import PARTS, Task

#: A metric with this value has none for the batch, and is left out of averages.
_NO_VALUE = -100


class ForwardStepTask(Task):
    """Trains with the callbacks of a SwissArmyTransformer script.

    A batch is the collated data, with a flag that is false if it only fills out a step and must not count. Every other
    micro-batch has the weight 1, since `forward_step` returns a mean of its own.
    """

    def __init__(self, config: TrainConfig, args: argparse.Namespace, **callbacks: Callable[..., Any] | None) -> None:
        super().__init__(config)
        self._args, self._timers = args, Timers()
        self._callbacks: dict[str, Any] = callbacks
        self._datasets_by_path: dict[str, Any] = {}
        #: The number of samples to skip, because a checkpoint from outside this run has already trained on them.
        self.skipped = 0
        self._inner_facts: dict[str, Any] = {}

    def prepare_model(self, model: BaseModel) -> list[str]:
        # A plain module has no settings, so the run identifies it by the sat models inside it.
        if isinstance(model, PlainModule):
            for path, inner in models_in(model.module).items():
                self._inner_facts |= {f"{name} in {path}": value for name, value in facts_of(inner).items()}
        return []

    def model_facts(self) -> dict[str, Any]:
        return self._inner_facts

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped} if self.skipped else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.skipped = state.get("skipped", 0)

    def create_datasets(self) -> None:
        """Call `create_dataset` once for each path. It may set the vocabulary size, so the model comes later."""
        for path in dict.fromkeys(path for part in PARTS for path in getattr(self.config, f"{part}_data")):
            self._datasets_by_path[path] = self._callbacks["create_dataset"](path, self._args)
        kinds = {isinstance(dataset, IterableDataset) for dataset in self._datasets_by_path.values()}
        self._is_iterable = True in kinds
        if len(kinds) > 1 or (self._is_iterable and len(self.config.train_data) > 1):
            raise ConfigError("An iterable dataset cannot be mixed with others. Mix them inside one dataset.")

    def open_data(self, model: BaseModel) -> None:
        if not self._is_iterable:
            return super().open_data(model)
        paths = {part: getattr(self.config, f"{part}_data") for part in PARTS}
        self.streams = {part: [self._datasets_by_path[path] for path in own] for part, own in paths.items() if own}

    def dataset(self, source: str, share: tuple[float, float], model: BaseModel) -> Any:
        whole = self._datasets_by_path[source]
        if share == (0, 1):
            return whole
        order = list(range(len(whole)))
        random.Random(0).shuffle(order)
        # Round up, so that even a small dataset gives each part a sample.
        valid, test = (math.ceil(part * len(order)) for part in self.config.split[1:])
        edges = [0, len(order) - valid - test, len(order) - test, len(order)]
        if share[0] == 0:
            part = 0
        elif share[1] == 1 and test:
            part = 2
        else:
            part = 1
        return Subset(whole, order[max(0, edges[part]) : max(0, edges[part + 1])])

    @property
    def epoch_size(self) -> int | None:
        return None if self._is_iterable else super().epoch_size

    def fingerprints(self) -> list[str]:
        return [] if self._is_iterable else super().fingerprints()

    def collate(self, samples: list[Any], count: int) -> tuple[Any, bool]:
        return (self._callbacks["collate"] or default_collate)(samples), count > 0

    def weight(self, batch: tuple[Any, bool]) -> float:
        return float(batch[1])

    def steps(self, positions: range, layout: Layout) -> Iterator[list[MicroBatch]]:
        positions = range(positions.start + self.skipped, positions.stop + self.skipped)
        return self._iterable_steps(positions, layout) if self._is_iterable else super().steps(positions, layout)

    def reached(self, step: int) -> None:
        self._args.iteration = step

    def _iterable_steps(self, positions: range, layout: Layout) -> Iterator[list[MicroBatch]]:
        """Yield each step's micro-batches from an iterable dataset, which must shard itself among the ranks.

        A resumed run reads and discards the batches that it has already trained on.
        """
        accumulation, stride = self.config.gradient_accumulation_steps, self.config.batch_size * layout.data.size
        batches = self._iterable_batches(self.streams["train"], self.config.batch_size, layout, count())
        batches = islice(batches, positions.start // stride, positions.stop // stride)
        while step := list(islice(batches, accumulation)):
            yield step

    def evaluation_batches(self, part: str, limit: int | None, layout: Layout) -> Iterator[MicroBatch]:
        if not self._is_iterable:
            return super().evaluation_batches(part, limit, layout)
        size = self.config.eval_batch_size or self.config.batch_size
        return islice(
            self._iterable_batches(self.streams[part], size, layout, range(1)), self.config.eval_iters or None
        )

    def _iterable_batches(
        self, datasets: list[Any], size: int, layout: Layout, epochs: Iterable[int]
    ) -> Iterator[MicroBatch]:
        """Yield batches of `size` samples from each of the iterable `datasets` in turn, once for each epoch."""
        number = 0
        seed = partial(derive_seed, self.config.seed, layout.data.rank)
        for epoch in epochs:
            generator, first = torch.Generator().manual_seed(seed("epoch", epoch)), number
            for dataset in datasets:
                options = {"num_workers": self.config.num_workers, "collate_fn": self._callbacks["collate"]}
                # A dataset may draw random numbers, and must draw the same when a resumed run only reads past them.
                seed_all(seed("data", number))
                for data in DataLoader(dataset, size, generator=generator, worker_init_fn=shield_worker, **options):
                    yield MicroBatch((data, True), size, seed("step", number))
                    number += 1
                    seed_all(seed("data", number))
            if number == first:
                raise DataError(
                    "The iterable dataset gave no sample. If it is a generator, it must start anew each time."
                )

    def loss(self, model: BaseModel, batch: tuple[Any, bool]) -> tuple[torch.Tensor, Mapping[str, Any]]:
        loss, metrics = self._run_forward_step(self._callbacks["forward_step"], model, batch[0])
        logged = {}
        for name, value in metrics.items():
            if "eval" in name:
                continue
            if value.numel() != 1:
                raise TrainingError(
                    f"The metric {name!r} is not one number. In training, only a name with 'eval' may be more."
                )
            if name != "loss" and float(value) != _NO_VALUE:
                logged[name] = value
        return loss * batch[1], logged

    def evaluate(self, model: BaseModel, batch: tuple[Any, bool]) -> dict[str, Any]:
        loss, metrics = self._run_forward_step(
            self._callbacks["forward_step_eval"] or self._callbacks["forward_step"], model, batch[0]
        )
        return {"loss": float(loss), "metrics": {name: value.cpu() for name, value in metrics.items()}}

    def summarise(self, results: list[dict[str, Any]]) -> dict[str, float]:
        names = dict.fromkeys(name for result in results for name in result["metrics"])
        gathered = {name: _concatenate([r["metrics"][name] for r in results if name in r["metrics"]]) for name in names}
        if self._callbacks["handle_metrics"] is None:
            means = {name: values[values != _NO_VALUE].float().mean() for name, values in gathered.items()}
        else:
            means = self._callbacks["handle_metrics"](gathered)
        return {name: float(value) for name, value in means.items()} | {
            "loss": sum(r["loss"] for r in results) / len(results)
        }

    def _run_forward_step(
        self, step: Callable[..., Any], model: BaseModel, data: Any
    ) -> tuple[Any, dict[str, torch.Tensor]]:
        """Call a script's step function on one batch, and return its loss and its metrics as detached tensors."""
        try:
            result = step(iter([data]), _wrapped(model), self._args, self._timers)
        except StopIteration:
            raise TrainingError(
                "forward_step asked for a second batch. Call next() once, and use gradient_accumulation_steps."
            ) from None
        loss, metrics = result if isinstance(result, tuple) else (result, {})
        return loss, {name: torch.as_tensor(value).detach() for name, value in metrics.items()}


def _wrapped(model: BaseModel) -> Wrapped:
    wrapper = Wrapped(as_given(model))
    wrapper.training = model.training
    return wrapper


def _concatenate(values: list[torch.Tensor]) -> torch.Tensor:
    """Join one metric's values from all batches along the first dimension. Shorter rows are padded with -100."""
    if values[0].dim() < 2:
        return torch.cat([value.reshape(-1) for value in values])
    return torch.nn.utils.rnn.pad_sequence([row for value in values for row in value], True, _NO_VALUE)


class Timer:
    """A stopwatch that adds up the time between each `start` and `stop`, waiting for the accelerator at both."""

    def __init__(self) -> None:
        self._total = 0.0
        self._started_at: float | None = None

    def start(self) -> None:
        self._started_at = _now()

    def stop(self) -> None:
        if self._started_at is not None:
            self._total += _now() - self._started_at
            self._started_at = None

    def reset(self) -> None:
        self._total, self._started_at = 0.0, None

    def elapsed(self, reset: bool = True) -> float:
        """Return the total in seconds, including the current run, and with `reset` start counting from 0 again."""
        is_running = self._started_at is not None
        self.stop()
        total = self._total
        if reset:
            self._total = 0.0
        if is_running:
            self.start()
        return total


class Timers:
    """The `timers` argument of `forward_step`. Calling it with a name returns the `Timer` of that name."""

    def __init__(self) -> None:
        self.timers: dict[str, Timer] = {}

    def __call__(self, name: str) -> Timer:
        return self.timers.setdefault(name, Timer())


def _now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()
