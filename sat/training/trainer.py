"""The training loop, which every task and every engine runs under."""

import dataclasses
import math
import signal
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from sat.errors import TrainingError
from sat.model.base_model import BaseModel
from sat.model.pretrained import lineage
from sat.mpu.eval_mode import switched_to_eval
from sat.training import checkpoints, optimizer_state, run_folder
from sat.training.batches import MicroBatch
from sat.training.best_step import BestStep, stored_best
from sat.training.callbacks import Callback, Callbacks
from sat.training.engines import engine_class
from sat.training.engines.base import TaskModule
from sat.training.identity import Identity
from sat.training.interrupts import Interrupts, sync
from sat.training.layout import Layout
from sat.training.logging import Console, Metrics, MetricTotals, as_total_and_weight
from sat.training.optim import Schedule
from sat.training.progress import Progress
from sat.training.run_folder import Resumption
from sat.training.savers import Saver, create_saver
from sat.training.task import Task, TaskInputError
from sat.training.utilisation import utilisation
from sat.training.validation import evaluate_part

#: A save also redraws the plots, but no more often than this.
_PLOT_SECONDS = 60


class Trainer:
    """Trains a model that `sat.training.setup` has made ready. Tasks see it as `task.run`, which is a `Run`."""

    def __init__(
        self,
        model: BaseModel,
        task: Task,
        layout: Layout,
        console: Console,
        progress: Progress,
        identity: Identity,
        resumption: Resumption | None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        config = task.config
        self.model, self.task, self.config = model, task, config
        self.layout, self.console, self.progress = layout, console, progress
        self.folder: Path | None = config.run_folder
        self._identity = identity

        self.global_batch = task.samples_per_step(layout)
        #: The positions in the training data that are still to come.
        self.positions = progress.remaining_positions(config, task.epoch_size, self.global_batch)
        self.steps = progress.step + math.ceil(len(self.positions) / self.global_batch)
        self.schedule = Schedule(config, self.steps, task.epoch_size and task.epoch_size / self.global_batch)
        self.best_step = BestStep(task, self.global_batch, stored_best(resumption, self.folder))
        if self.best_step.is_out_of_patience:
            self._end_early()

        #: The step of the last save, or -1 if the current step's checkpoint must be written again.
        self._saved_step = progress.step if resumption is not None and resumption.folder == self.folder else 0
        self._settings = run_folder.SettingsRecord(self.folder, resumption, layout.world)
        self._saver = create_saver(model, config, layout, console)

        self.engine = engine_class(config)(TaskModule(model, task, layout))
        self.shards_parameters = self.engine.shards_parameters
        self.has_whole_model = not self.shards_parameters and layout.pipe.size == 1
        self._parameter_ids = [id(parameter) for parameter in model.parameters()]
        self._callbacks = Callbacks(callbacks, self, resumption.state.get("callbacks", {}) if resumption else {})

        self._metrics = Metrics(self.folder) if layout.is_first else None
        self._window = MetricTotals(task.reductions, progress.window)
        #: The metrics of the current step alone, if a callback wants them.
        self._step_totals = MetricTotals(task.reductions) if self._callbacks.handles("on_step_end") else None
        #: The work since the last line of the log, from which the speed is reported.
        self._work = {"seconds": 0.0, "tokens": 0.0, "samples": 0.0, "flops": 0.0}
        self._reported_unread: set[str] = set()
        task.run = weakref.proxy(self)  # a cycle would keep the optimizer's state in memory after the run

    def _end_early(self) -> None:
        """Make the current step the last. The learning rate schedule stays as it was planned."""
        self.steps, self.positions = self.progress.step, range(self.progress.samples, self.progress.samples)

    @property
    def is_finished(self) -> bool:
        """Whether the run that was resumed has no step left to take or to log."""
        return not self.positions and self.progress.unreported is None

    # The loop

    def train(self) -> int:
        """Train to the end, and save. Returns the signal that stopped the run, or 0. Always call `close` afterwards."""
        interrupts, progress = Interrupts(), self.progress
        self.console.start(progress.step, self.steps, self.task.progress_metrics)
        self.task.reached(progress.step)
        if not self.is_finished:
            self._check_watched_metric()
            self.layout.world.together(self._open_metrics)
        self._plotted_at = time.monotonic()

        steps: Any = self.task.steps(self.positions, self.layout)
        # Closing the generator stops the data loader's workers.
        with interrupts.deferred(), self._saver or nullcontext(), closing(steps):
            self._notify("on_train_begin")
            if progress.unreported is not None:
                self._work |= progress.unreported["work"]
                self._saved_step = -1  # save again, because the checkpoint still marks this step as not logged
                self._report(progress.unreported["line"], progress.unreported.get("step_metrics", {}))
                self._save_if_due()
            received = self._take_steps(steps, interrupts)
            self._save_in_turn()
            self._notify_of_commit(wait=True)
            if self._metrics is not None:
                self._metrics.plot(self.task.extra_plots)
            # A signal may arrive during the last step or the save.
            received, _ = sync(self.layout, received or interrupts.received)
        if received:
            advice = " The same command resumes." if self.folder else ""
            self.say(f"Stopped by {signal.Signals(received).name} at step {progress.step}.{advice}")
        elif self.best_step.is_out_of_patience:
            patience = self.config.early_stopping_patience
            self.say(f"Stopped early at step {progress.step}: the last {patience} validations were no better.")
        elif self._callbacks.wants_stop and progress.step < self.steps:
            self.say(f"Stopped by a callback at step {progress.step}.")
        return received

    def _take_steps(self, steps: Iterator[list[MicroBatch]], interrupts: Interrupts) -> int:
        """Step until the data ends or the run is to stop, and return 0; or until a signal, and return that."""
        config, progress, task = self.config, self.progress, self.task
        while not (self._callbacks.wants_stop or self.best_step.is_out_of_patience):
            began = time.perf_counter()
            with self._saving_on_error():
                batches = self.layout.world.together(lambda: next(steps, None))
            if batches is None:
                return 0
            tokens = sum(task.tokens(batch.data) for batch in batches)
            unread = sum(self._count_unread(batch) for batch in batches)
            flops = sum(task.flops(batch.data) for batch in batches)
            received, (tokens, unread, flops) = sync(self.layout, interrupts.received, tokens, unread, flops)
            if received:
                return received

            with self._saving_on_error():
                updates = task.updates(batches)
            progress.step += 1
            progress.skipped_samples += int(unread)
            line: dict[str, Any] = {}
            for update in updates:
                line = self._update(update)
            if not self._settings.has_this_start and self.folder and config.has_custom_optimizer:
                optimizer_state.collect(self.engine)  # so that a state which cannot be saved costs only one step
            self._settings.add_this_start(progress.step, config, self.global_batch)

            samples = min(self.global_batch, self.positions.stop - progress.samples)
            progress.samples += samples
            self._work["seconds"] += time.perf_counter() - began
            self._work["tokens"] += tokens
            self._work["samples"] += samples
            self._work["flops"] += flops
            self.console.advance()
            task.reached(progress.step)
            self._report(line, self._step_metrics())
            self._save_if_due()
            if config.exit_interval and progress.step % config.exit_interval == 0:
                return 0
        return 0

    def _update(self, batches: list[MicroBatch]) -> dict[str, Any]:
        """Make one optimizer update. Returns its learning rate, gradient norm and loss scale, for the log."""
        step, scale = self.progress.step, self.progress.scale.value
        line: dict[str, Any] = {"lr": self.schedule.learning_rate(step), "grad_norm": None}
        if self.config.fp16:
            line["loss_scale"] = scale
        weights = [self.task.weight(batch.data) for batch in batches]
        _, (total_weight,) = sync(self.layout, 0, sum(weights))
        if not total_weight:
            self.say(f"Step {step} changes nothing: none of its samples could be read, or has a label.")
            return line

        # The engine averages the gradients over the data-parallel ranks, where their sum is wanted.
        factor = self.engine.set_loss_scale(scale) * self.layout.data.size / total_weight
        all_metrics = self.engine.accumulate(batches, factor)
        if self._parameter_ids != [id(parameter) for parameter in self.model.parameters()]:
            raise TrainingError(
                "The model's parameters changed during the run. Add and delete mixins before it starts."
            )
        line["grad_norm"] = self.engine.step(line["lr"], scale)
        was_skipped = math.isinf(line["grad_norm"])
        if not (was_skipped and self._has_infinite_loss(all_metrics)) and self.layout.reports_metrics:
            for metrics, weight, batch in zip(all_metrics, weights, batches, strict=False):
                if not weight:  # a term that needs no labels, such as PPO's pretraining loss, still counts
                    metrics = metrics | {"loss": (as_total_and_weight(metrics["loss"], 1, "mean")[0], 0)}
                if not (weight or batch.count):  # only padding, so only what brings its own weight is logged
                    metrics = {name: value for name, value in metrics.items() if isinstance(value, tuple)}
                self.record(metrics, weight)
        self.progress.count_update(was_skipped, self.config, self.console)
        return line

    def _has_infinite_loss(self, all_metrics: list[dict[str, Any]]) -> bool:
        """Return whether any micro-batch of the update, on any rank, had a loss that is not finite.

        The whole update is then left out of the log, since the layout decides which samples share that micro-batch.
        """
        losses = [as_total_and_weight(metrics["loss"], 1, "mean")[0] for metrics in all_metrics]
        return any(self.layout.world.gather_objects(not all(map(math.isfinite, losses))))

    def _count_unread(self, batch: MicroBatch) -> int:
        """Return how many of the batch's samples could not be read, and print each cause the first time."""
        messages = self.task.left_out(batch.data)
        for message in messages:
            if message not in self._reported_unread:
                self._reported_unread.add(message)
                self.console.say(f"Skipped: {message}", prints=self.layout.replica.rank == 0)
        return len(messages)

    # What a task may call: see `Run`

    def say(self, message: str) -> None:
        self.console.say(message)

    def record(self, metrics: Mapping[str, Any], weight: float) -> None:
        for name, value in metrics.items():
            total, count = as_total_and_weight(value, weight, self.task.reductions.get(name, "mean"))
            if math.isfinite(total):  # a skipped step must not spoil the mean
                self._window.add(name, total, count)
                if self._step_totals is not None:
                    self._step_totals.add(name, total, count)

    def infer(self, function: Callable[[Any, Any], Any], data: Any) -> Any:
        with switched_to_eval(self.engine.module), torch.no_grad():
            return self.engine.infer(function, data)

    def evaluate(self, part: str) -> dict[str, float]:
        limit = self.config.eval_iters * self.global_batch if part == "valid" else None
        scores, unread = evaluate_part(self.engine, part, limit, self._count_unread)
        _, (unread,) = sync(self.layout, 0, unread)
        return scores | {"skipped_samples": int(unread)} if unread else scores

    # Validating and logging

    def _open_metrics(self) -> None:
        """Open the logs on the first rank, and drop what they hold of steps that are about to be taken again."""
        if self._metrics is None:
            return
        last_logged = self.progress.step
        if self.progress.unreported is not None:
            last_logged -= 1
        if self.folder is not None:
            run_folder.drop_pictures_after(self.folder, self.task.output_files, last_logged)
        self._metrics.open(self.config, last_logged)

    def _check_watched_metric(self) -> None:
        """Validate once before the first step, so that a `keep_best` that validation never gives costs no training."""
        if self.config.watched_metric is None or self.best_step.has_seen_metric:
            return
        if not self._callbacks.handles("on_evaluate"):  # a callback may add the metric, which shows only when it runs
            self.best_step.check_metric({f"val_{name}": value for name, value in self.task.validate("valid").items()})

    def _notify(self, event: str) -> None:
        """Call the callbacks at an event that has no metrics."""
        self._add_to_next_line(self._callbacks.call(event, self.progress.step, {}))

    def _add_to_next_line(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if self.layout.is_first and math.isfinite(value):
                self._window.add(name, value, 1)

    def _step_metrics(self) -> dict[str, Any]:
        """Return all ranks' metrics of the step that has just ended, or `{}` if no callback wants them."""
        if self._step_totals is None:
            return {}
        self._step_totals.pool(self.layout.world)
        metrics = self.layout.world.gather_objects(self._step_totals.results())[0]
        self._step_totals.totals.clear()
        return {"loss": None, **metrics}

    def _report(self, line: dict[str, Any], step_metrics: dict[str, Any]) -> None:
        """Call the callbacks after a step, and validate and log if either is due. `line` is what `_update` returned."""
        step, before = self.progress.step, self.progress.unreported or {}
        self.progress.unreported = before | {"line": line, "work": self._work, "step_metrics": step_metrics}
        if message := self.best_step.adopt_settings():
            self.say(message)
        with self._saving_on_error():
            logged = self._callbacks.call("on_step_end", step, step_metrics | line)
            if logged and not before.get("is_in_window"):
                self._add_to_next_line(logged)
                self.progress.unreported["is_in_window"] = True
            scores = self._validate()
            if scores or step == self.steps or step % self.config.log_interval == 0:
                self._log(line | scores)
        self.progress.unreported = None
        self._callbacks.end_step()

    def _validate(self) -> dict[str, float]:
        """Return the validation metrics if they are due, and at the last step the test metrics of the run's result."""
        step, task = self.progress.step, self.task
        interval = self.config.eval_interval or max(1, self.steps // 10)
        if step % interval and step != self.steps:
            return {}
        scores = {f"val_{name}": value for name, value in task.validate("valid").items()}
        if self._callbacks.handles("on_evaluate") or self.config.watched_metric:
            scores = self.layout.world.gather_objects(scores)[0]  # all ranks must come to the same decision
            scores |= self._callbacks.call("on_evaluate", step, scores)
            self.best_step.update(step, scores)
        if step != self.steps and (self.best_step.is_out_of_patience or self.best_step.kept_step == step):
            task.finish_early()
        if self.best_step.is_out_of_patience:
            self._end_early()
        # The best step is tested while the model has its weights, since it may turn out to be the run's result.
        if self.best_step.kept_step == step:
            self.best_step.keep_test_scores(self.layout.world.gather_objects(task.validate("test"))[0])
        if step == self.steps:
            tested = task.validate("test") if self.best_step.kept_step is None else self.best_step.test_scores
            scores |= {f"test_{name}": value for name, value in tested.items()}
        task.illustrate(step)
        return scores

    def _log(self, values: dict[str, Any]) -> None:
        """Write one line of the log: the metrics since the line before, these values, and the run's progress."""
        progress, work = self.progress, self._work
        own_loss = self._window.results().get("loss")
        self._window.pool(self.layout.world)
        line = {"step": progress.step, "loss": None, **self._window.results(), **values}
        line |= progress.for_the_log(self.config, self.task.epoch_size, work)
        line |= utilisation(self.config, self.layout, work["flops"], work["seconds"])
        if self._callbacks.handles("on_log"):
            line |= self._callbacks.call("on_log", progress.step, self.layout.world.gather_objects(line)[0])

        if self._metrics is not None:
            self._metrics.write(line)
            self.console.show(line, (self.positions.stop - progress.samples) * work["seconds"] / work["samples"])
        elif own_loss is not None:
            self.console.note(f"step {progress.step}: this rank's loss {own_loss:.4g}")
        else:
            self.console.note(f"step {progress.step}")
        self._window.totals.clear()
        self._work = dict.fromkeys(work, 0.0)

    # Saving

    def _save_if_due(self) -> None:
        """Save after a step, if `save_interval`, a callback or `keep_best` asks for it."""
        step, interval = self.progress.step, self.config.save_interval
        is_due = self._callbacks.wants_save or bool(interval and step % interval == 0)
        if is_due or step == self.steps:
            self.best_step.keep_for_good(step)
        if is_due or self.best_step.kept_step == step:
            self._save_in_turn()
        self._notify_of_commit(wait=False)
        self._callbacks.wants_save = False

    def _save_in_turn(self) -> None:
        """Save the current step, unless that is done. The save before it must be committed and announced first."""
        if self._saver is not None and self._saved_step != self.progress.step:
            self._notify_of_commit(wait=True)
            self._save(self._saver)

    def _notify_of_commit(self, wait: bool) -> None:
        """If the last save has been committed since the last call, redraw the plots and tell the callbacks."""
        step = None if self._saver is None else self._saver.committed(wait)
        if step is not None:
            self.layout.world.on_first(self._plot_if_due)
            with self._saving_on_error():  # training may have gone on since that step
                self._add_to_next_line(self._callbacks.call("on_save", step, {}))

    def _save(self, saver: Saver) -> None:
        try:
            self._callbacks.collect_states()
        finally:  # a callback that cannot give its state must not cost the steps
            self._window.pool(self.layout.world)
            if self._metrics is not None:
                self._metrics.flush()
            # No step has run in this folder, so the record is that of the run that `load` names.
            if not self._settings.has_this_start:
                self._settings.write()
            saver.save(self.engine, self.progress.step, self._state())
            self._saved_step = self.progress.step

    def _state(self) -> dict[str, Any]:
        """Return the content of trainer.json."""
        state = {
            "format": "sat-trainer",
            "version": run_folder.VERSION,
            "progress": dataclasses.asdict(self.progress),
            "task": self.task.state_dict(),
            **self._settings.state(self.config, self.global_batch),
            "identity": self._identity.state(),
        }
        optional = {"best": self.best_step.state_dict(), "callbacks": self._callbacks.state_dict()}
        return state | {key: value for key, value in optional.items() if value}

    def _plot_if_due(self) -> None:
        if self._metrics is not None and time.monotonic() - self._plotted_at > _PLOT_SECONDS:
            self._metrics.plot(self.task.extra_plots)
            self._plotted_at = time.monotonic()

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """Save before an error leaves the block, so that bad data costs no steps. Use it only between updates."""
        try:
            yield
        except Exception as error:
            all_ranks_raise = self.layout.world.agrees_on(error)  # saving needs every rank
            if isinstance(error, TaskInputError):
                self._identity.forget_input(error.name)
                self._saved_step, all_ranks_raise = -1, True
            if all_ranks_raise and self._saver is not None and self._saved_step != self.progress.step:
                self._saver.committed(wait=True)
                self._save(self._saver)
                self._saver.committed(wait=True)
                self.say(f"Step {self.progress.step} is saved in {self.folder}, before the error below.")
            raise

    # The end

    def release(self, gather: bool) -> None:
        """Take the model back from the engine. With `gather` it is made whole, and gets the best step's weights."""
        self.engine.release(gather)
        self.has_whole_model |= gather
        kept_step = self.best_step.kept_step
        if gather and self.folder is not None and kept_step not in (None, self.progress.step):
            self.layout.world.together(partial(checkpoints.load_weights, self.model, self.folder, str(kept_step)))
            lineage.note_saved(self.model, self.folder, str(kept_step))
        self._notify("on_train_end")
        if self.layout.world.size > 1:  # no rank may stop watching for failures while another can still fail
            dist.barrier()

    def close(self) -> None:
        """Put the model in eval mode, and close the logs."""
        self.model.eval()
        if self._metrics is not None:
            self._metrics.close()
