"""The one training loop."""

import dataclasses
import math
import operator
import signal
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from sat.errors import ConfigError, TrainingError
from sat.model.base_model import BaseModel
from sat.mpu.eval_mode import switched_to_eval
from sat.training.batches import MicroBatch, in_step
from sat.training.engines.engine import TaskModule
from sat.training.engines.pipeline import Pipeline
from sat.training.engines.plain import TorchEngine
from sat.training.engines.zero import ZeroEngine
from sat.training.identity import Identity
from sat.training.interrupts import Interrupts
from sat.training.layout import Layout
from sat.training.records import checkpoints, run_folder
from sat.training.records.console import Console
from sat.training.records.metrics import Metrics
from sat.training.records.progress import Progress
from sat.training.run import RewardError, Run
from sat.training.schedule import Schedule
from sat.training.tasks.task import Task

_PLOT_SECONDS = 60


class Trainer:
    """Takes a model that is ready to train. `identity` goes into each checkpoint, to tell this run from others."""

    def __init__(
        self,
        model: BaseModel,
        task: Task,
        layout: Layout,
        console: Console,
        progress: Progress,
        identity: Identity,
        stretches: list[dict[str, Any]],
        is_saved: bool,
    ) -> None:
        """`stretches` has the settings of the steps so far. `is_saved` tells whether the folder has the last one."""
        self.model, self.task, self.layout, self.console = model, task, layout, console
        self.config = config = task.config
        self.progress, self._identity, self._saved_at = progress, identity, progress.step if is_saved else 0
        self.folder, self._stretches, self._is_recorded = config.run_folder, stretches, False
        self.global_batch = task.samples_in_step(layout)
        self.positions = self._positions()
        self.steps = progress.step + -(-len(self.positions) // self.global_batch)
        self.schedule = Schedule(config, self.steps, task.epoch_size and task.epoch_size / self.global_batch)
        self._saver = checkpoints.Saver(model, layout.is_first) if self.folder else None
        half = None if config.zero_stage else torch.bfloat16 if config.bf16 else torch.float16 if config.fp16 else None
        module = self._module = TaskModule(model, task, layout, half)
        self.pipeline = Pipeline(module, config) if layout.pipe.size > 1 else None
        stage = (self.pipeline.is_held, self.pipeline.is_counted) if self.pipeline else ()
        self.engine = (ZeroEngine if config.zero_stage else TorchEngine)(module, config, *stage)
        self._parameters = [id(parameter) for parameter in model.parameters()]
        self._named: set[str] = set()
        self._metrics: Metrics | None = None
        # Weakly, since a cycle would keep the optimizer's state in memory after the run.
        infer = partial(type(self).infer, weakref.proxy(self))
        task.run = Run(layout, self.folder, self.steps, console.say, infer, progress.add)

    def _positions(self) -> range:
        """The part of the data that is still to come."""
        config, progress, size = self.config, self.progress, self.task.epoch_size
        if config.train_iters is not None:
            return range(progress.samples, progress.samples + (config.train_iters - progress.step) * self.global_batch)
        if size is None:
            raise ConfigError("This data has no length, so epochs mean nothing. Set train_iters.")
        return range(progress.samples, math.ceil((config.epochs or 1) * size))

    @property
    def is_finished(self) -> bool:
        """Whether it had nothing to do from the start."""
        return not self.positions and self.progress.unreported is None

    def run(self) -> int:
        """Returns the signal that stopped the run, or 0. Call `close` afterwards, whatever happens."""
        interrupts, progress, world = Interrupts(), self.progress, self.layout.world
        logged = progress.step - (progress.unreported is not None)
        self._metrics = None if world.rank else Metrics(self.folder)
        if not self.is_finished:
            world.together(lambda: None if self._metrics is None else self._metrics.open(self.config, logged))
        self.console.start(progress.step, self.steps)
        self.task.reached(progress.step)
        self._plotted_at, self._work = time.monotonic(), {"seconds": 0.0, "tokens": 0.0, "samples": 0.0}
        with interrupts.deferred(), closing(self.task.steps(self.positions, self.layout)) as steps:  # type: ignore[type-var]
            if progress.unreported is not None:
                self._work = progress.unreported["work"]
                self._report(progress.unreported["line"])
                self._saved_at = -1  # the checkpoint still says that this is to do
            received = self._loop(steps, interrupts)
            self.save()
            if self._metrics is not None:
                self._metrics.plot(self.task.extra_plots)
            received = self._agree(received or interrupts.received)[0]  # it may come during the last step or save
        if received:
            self.console.say(
                f"Stopped by {signal.Signals(received).name} at step {progress.step}."
                + " The same command resumes." * bool(self.folder)
            )
        return received

    def close(self) -> None:
        self.model.eval()
        if self._metrics is not None:
            self._metrics.close()

    def _loop(self, steps: Iterator[list[MicroBatch]], interrupts: Interrupts) -> int:
        """Returns the signal that ended it, or 0."""
        config, progress, began = self.config, self.progress, time.perf_counter()
        while True:
            with self._saving_on_error():
                batches = self.layout.world.together(lambda: next(steps, None))
            if batches is None:
                break
            tokens, unread = sum(self.task.tokens(b.data) for b in batches), sum(map(self._count_unread, batches))
            received, (tokens, unread) = self._agree(interrupts.received, tokens, unread)
            if received:
                return received
            with self._saving_on_error():
                updates = self.task.updates_of_step(batches)
            progress.step += 1
            progress.skipped_samples += int(unread)
            line = [self._update(update) for update in updates][-1]
            self._record_settings()
            count = min(self.global_batch, self.positions.stop - progress.samples)
            progress.samples += count
            for key, amount in {"seconds": time.perf_counter() - began, "tokens": tokens, "samples": count}.items():
                self._work[key] += amount
            self.console.advance()
            self.task.reached(progress.step)
            self._report(line)
            if config.save_interval and progress.step % config.save_interval == 0:
                self.save()
            if config.exit_interval and progress.step % config.exit_interval == 0:
                break
            began = time.perf_counter()
        return 0

    def _record_settings(self) -> None:
        """Only once a step has run with them, so that a start which fails or has nothing to do leaves no claim."""
        if self._is_recorded:
            return
        self._is_recorded = True
        settings = {"global_batch": self.global_batch, "config": run_folder.as_record(vars(self.config))}
        if not self._stretches or any(self._stretches[-1].get(key) != settings[key] for key in settings):
            self._stretches.append({"first_step": self.progress.step, **settings})
        if self.folder is not None:
            self.layout.world.on_first(partial(run_folder.write_record, self.folder, self._stretches))

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """Between steps the weights are sound, so bad data or a failed evaluation need not cost them."""
        try:
            yield
        except Exception as error:
            is_reward = isinstance(error, RewardError)
            if is_reward:
                self._identity.forget_reward()
                self._saved_at = -1
            is_agreed = is_reward or self.layout.world.agrees_on(error)  # a save takes every rank
            if is_agreed and self.folder and self._saved_at != self.progress.step:
                self.save()
                self.console.say(f"Step {self.progress.step} is saved in {self.folder}, before the error below.")
            raise

    def _agree(self, received: int, *amounts: float) -> tuple[int, list[Any]]:
        """A signal that any rank has had, and the sum of each amount over the replicas."""
        world, counts = self.layout.world, self.layout.replica.rank == 0
        own = [received == signal.SIGINT, received == signal.SIGTERM, *(amount * counts for amount in amounts)]
        interrupted, ended, *sums = world.all_reduce(
            torch.tensor(own, dtype=torch.float64, device=world.device)
        ).tolist()
        return signal.SIGTERM if ended else signal.SIGINT if interrupted else 0, sums

    def _count_unread(self, batch: MicroBatch) -> int:
        """Each file is named once, by a rank that met it."""
        messages = self.task.left_out(batch.data)
        for message in (message for message in messages if message not in self._named):
            self._named.add(message)
            self.console.say(f"Skipped: {message}", self.layout.replica.rank == 0)
        return len(messages)

    def _update(self, batches: list[MicroBatch]) -> dict[str, Any]:
        progress, scale = self.progress, self.progress.scale.value
        weights = [self.task.weight(batch.data) for batch in batches]
        total = self._agree(0, sum(weights))[1][0]
        line: dict[str, Any] = {"lr": self.schedule.rate(progress.step), "grad_norm": None} | (
            {"loss_scale": scale} if self.config.fp16 else {}
        )
        if not total:
            self.console.say(
                f"Step {progress.step} changes nothing: none of its samples could be read, or has a label."
            )
            return line
        factor = self.engine.set_scale(scale) * self.layout.data.size / total  # the engine averages over the replicas
        if self.pipeline is None:
            metrics = [self.engine.backward(batch, factor, batch is batches[-1]) for batch in batches]
        else:
            metrics = self.pipeline.accumulate(batches, factor)
        if self._parameters != [id(parameter) for parameter in self.model.parameters()]:
            raise TrainingError(
                "The model's parameters changed during the run. Add and delete mixins before it starts."
            )
        norm = self.engine.step(line["lr"], scale)
        for means, weight in zip(metrics, weights, strict=False) if self.layout.tensor.rank == 0 else ():
            progress.add(means, weight)
        self._count_skips(math.isinf(norm))
        return line | {"grad_norm": norm}

    def _count_skips(self, skipped: bool) -> None:
        config, progress = self.config, self.progress
        scale = progress.scale.value
        progress.scale.update(config, skipped)
        is_probing = progress.scale.value < scale  # a dynamic scale finds its level by overflowing
        progress.skipped += skipped
        progress.skipped_in_a_row = (progress.skipped_in_a_row + (not is_probing)) * skipped
        if skipped:
            cause = (
                f"it overflowed at a loss scale of {scale:g}" if config.fp16 else "its loss or gradients are not finite"
            )
            (self.console.note if is_probing else self.console.say)(f"Step {progress.step} is skipped: {cause}.")
        if progress.skipped_in_a_row > config.max_skipped_steps:
            raise TrainingError(
                f"{progress.skipped_in_a_row} steps in a row, up to step {progress.step}, were not finite. "
                "None reached the weights or a checkpoint. Lower lr or loss_scale, try bf16, or check the data."
            )

    def _report(self, line: dict[str, Any]) -> None:
        self.progress.unreported = {"line": line, "work": self._work}
        with self._saving_on_error():
            self._validate_and_log(line)
        self.progress.unreported = None

    def _validate_and_log(self, line: dict[str, Any]) -> None:
        config, progress, is_scored = self.config, self.progress, self.task.is_scored
        is_last, interval = progress.step == self.steps, config.eval_interval or max(1, self.steps // 10)
        is_due = is_last or progress.step % interval == 0
        scores = self.evaluate("valid", "val_") if is_scored("valid") and is_due else {}
        scores |= self.evaluate("test", "test_") if is_scored("test") and is_last else {}
        if is_due:
            self.task.illustrate(progress.step)
        if not (scores or is_last or progress.step % config.log_interval == 0):
            return
        own = progress.window.get("loss")
        progress.pool(self.layout.world)
        means = {"loss": None} | {key: total / weight for key, (total, weight) in progress.window.items()}
        work, size, unit = self._work, self.task.epoch_size, "tokens" if self._work["tokens"] else "samples"
        line = {"step": progress.step, **means, **line, **scores, "samples": progress.samples}
        line |= ({"epoch": progress.samples / size} if size else {}) | {
            f"{unit}_per_second": work[unit] / work["seconds"]
        }
        line |= {"overflows" if config.fp16 else "skipped": progress.skipped} if config.fp16 or progress.skipped else {}
        line |= {"skipped_samples": progress.skipped_samples} if progress.skipped_samples else {}
        if self._metrics is None:
            self.console.note(f"step {progress.step}" + (f": this rank's loss {own[0] / own[1]:.4g}" if own else ""))
        else:
            self._metrics.write(line)
            self.console.show(line, (self.positions.stop - progress.samples) * work["seconds"] / work["samples"])
        progress.window, self._work = {}, dict.fromkeys(work, 0.0)

    def evaluate(self, part: str, prefix: str) -> dict[str, float]:
        if (own := self.task.own_scores(part)) is not None:
            return {prefix + key: value for key, value in own.items()}
        limit = self.config.eval_iters * self.global_batch if part == "valid" else None
        layout, is_divided, results, unread = self.layout, self.config.zero_stage == 3, [], 0
        # A rank that fails in a pass which others take part in cannot tell them so.
        guarded = layout.world.together if layout.replica.size == 1 and not is_divided else operator.call
        with switched_to_eval(self._module), torch.no_grad():
            for batches in in_step(self.task.evaluation_batches(part, limit, layout), layout, fills=is_divided):
                results += guarded(partial(self._results, batches))
                unread += sum(self._count_unread(batch) for batch in batches if batch.count)
        rounds = zip_longest(*layout.world.gather_objects(results))  # the ranks took the batches in turn
        pooled = [result for of_round in rounds for result in of_round if result is not None]
        unread = int(self._agree(0, unread)[1][0])
        scores = layout.world.together(lambda: self.task.summarise(pooled))
        return {
            prefix + key: value for key, value in (scores | ({"skipped_samples": unread} if unread else {})).items()
        }

    def _results(self, batches: list[MicroBatch]) -> list[dict[str, Any]]:
        """Those that are this rank's to report."""
        prepared = list(map(self.task.prepare_micro_batch, batches))
        pairs = [(batch, (self.pipeline or self.engine).evaluate(batch)) for batch in prepared]
        return [result for batch, result in pairs if result is not None and batch.count and not self.layout.tensor.rank]

    def infer(self, function: Callable[[Any, Any], Any], data: Any) -> Any:
        with switched_to_eval(self._module), torch.no_grad():
            result = (self.pipeline or self.engine).evaluate(MicroBatch(data, 0, self.config.seed, function))
        return self.pipeline.shared(result) if self.pipeline else result

    def save(self) -> None:
        progress = self.progress
        if self._saver is None or self.folder is None or self._saved_at == progress.step:
            return
        progress.pool(self.layout.world)
        if self._metrics is not None:
            self._metrics.flush()
        own = {"global_batch": self.global_batch, "config": run_folder.as_record(vars(self.config))}
        last = self._stretches[-1] if self._stretches else own
        state = {
            "format": "sat-trainer",
            "version": run_folder.VERSION,
            "progress": dataclasses.asdict(progress),
            "task": self.task.state_dict(),
            "config": last["config"],
            "global_batch": last.get("global_batch"),
            "stretches": self._stretches,
            "identity": self._identity.state(),
        }
        if not self._is_recorded:  # the steps are those of the run that `load` names
            self.layout.world.on_first(partial(run_folder.write_record, self.folder, self._stretches))
        self._saver.save(self.engine, self.folder, progress.step, run_folder.as_json(state))
        self._saved_at = progress.step
        self.console.note(f"Saved step {progress.step}.")
        self.layout.world.on_first(partial(self._tidy, self.folder))

    def _tidy(self, folder: Path) -> None:
        run_folder.prune(folder, self.progress.step, self.config.keep_last)
        if self._metrics is not None and time.monotonic() - self._plotted_at > _PLOT_SECONDS:
            self._metrics.plot(self.task.extra_plots)
            self._plotted_at = time.monotonic()

    def release(self, gather: bool) -> None:
        self.engine.release(gather)
        if self.pipeline is not None:
            self.pipeline.release(gather)
        if self.layout.world.size > 1:  # no rank leaves the watch for failures while another may still fail
            dist.barrier()
