"""What a run reports: the totals behind its metrics, the files and services that get them, and the console."""

import datetime
import importlib.util
import json
import math
import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self, TextIO

import torch
from tqdm import tqdm

from sat.errors import ConfigError, printable
from sat.files import atomic_write, user_path, write_text
from sat.mpu.groups import Group
from sat.training.batches import derive_seed
from sat.training.config import TrainConfig
from sat.training.run_folder import METRICS_FILE, PLOT_FILE, as_record, without_secrets

Reduction = Literal["mean", "sum", "max", "min"]


def as_total_and_weight(value: Any, weight: float, reduction: Reduction) -> tuple[float, float]:
    """Turn a metric as `Task.loss` gives it, for a batch of this weight, into the form that `MetricTotals` adds up."""
    if isinstance(value, tuple):
        return float(value[0]), float(value[1])
    weight = float(weight)  # `Task.weight` may return a tensor, such as `mask.sum()`
    if reduction == "mean":
        return float(value) * weight, weight
    return float(value), weight or 1.0  # a batch without labels counts too, as it would inside a larger one


def with_loss_as_mean(
    total: torch.Tensor, metrics: Mapping[str, Any], weight: Any, reductions: Mapping[str, Reduction]
) -> dict[str, Any]:
    """Return a task's metrics with "loss", its summed loss `total` over the batch's `weight`.

    A metric that repeats `total` is a sum too, so it is divided likewise. Otherwise it would grow with the micro-batch.
    """
    total = total.detach().float().reshape(())
    mean = total / (weight or 1)
    means = {"loss": mean, **metrics}
    for name, value in metrics.items():
        if isinstance(value, tuple) or reductions.get(name, "mean") != "mean":
            continue
        value = value.detach().reshape(()) if isinstance(value, torch.Tensor) else float(value)
        # They are compared on the device, so that the backward pass need not wait for the result.
        means[name] = torch.where((total - value).abs() < 1e-6 * total.abs(), mean, value)
    return means


@dataclass
class MetricTotals:
    """Accumulates metrics over batches and ranks. Each is a weighted mean, unless `reductions` says otherwise."""

    reductions: Mapping[str, Reduction]
    #: For each metric, its sum (or its extreme value) so far, and the weight that has gone into it.
    totals: dict[str, list[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, reduction in self.reductions.items():
            if reduction not in ("mean", "sum", "max", "min"):
                raise ConfigError(f"The task's reductions give {name} {reduction!r}. Use mean, sum, max or min.")

    def add(self, name: str, total: float, weight: float) -> None:
        """Add one batch's part of a metric. A batch of no weight counts only if it adds to the total of a mean."""
        total, weight = float(total), float(weight)  # a task may give tensors, which JSON cannot hold
        if not weight and not (total and self.reductions.get(name, "mean") == "mean"):
            return
        if name in self.totals:
            before, weight_before = self.totals[name]
            reduction = self.reductions.get(name)
            if reduction == "max":
                total = max(before, total)
            elif reduction == "min":
                total = min(before, total)
            else:
                total = before + total
            weight += weight_before
        self.totals[name] = [total, weight]

    def pool(self, world: Group) -> None:
        """Move every rank's totals to the first rank, and leave the others empty."""
        gathered = world.gather_objects(dict(self.totals))
        self.totals.clear()
        if world.rank == 0:
            for totals in gathered:
                for name, (total, weight) in totals.items():
                    self.add(name, total, weight)

    def results(self) -> dict[str, float]:
        """Return the value of each metric so far."""
        results = {}
        for name, (total, weight) in self.totals.items():
            if weight:
                results[name] = total / weight if self.reductions.get(name, "mean") == "mean" else total
        return results


def check_wandb_is_installed(config: TrainConfig) -> None:
    if config.wandb and importlib.util.find_spec("wandb") is None:
        raise ConfigError("wandb is set, but it is not installed: pip install wandb.")


class Metrics:
    """Writes a run's metrics to metrics.jsonl, TensorBoard, Weights & Biases and plots. Only the first rank has one."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._file: TextIO | None = None
        self._tensorboard: Any = None
        self._wandb: Any = None

    def open(self, config: TrainConfig, step: int) -> None:
        """Get ready to log the steps after `step`, and drop what a run that was killed has logged of them."""
        folder = self._folder
        if folder is not None:
            kept = [json.dumps(line) + "\n" for line in _read_lines(folder) if line["step"] <= step]
            write_text(folder / METRICS_FILE, "".join(kept))
            self._file = open(folder / METRICS_FILE, "a", encoding="utf-8")  # noqa: SIM115
        if config.tensorboard and (config.summary_dir or folder):
            from torch.utils.tensorboard import SummaryWriter

            log_dir = user_path(config.summary_dir or Path(folder or "", "tensorboard"))
            self._tensorboard = SummaryWriter(str(log_dir), purge_step=step + 1)
        if config.wandb:
            options = {}
            if folder is not None:  # the id follows from the folder, so a resumed run goes on in the same wandb run
                options = {"id": f"{derive_seed(str(folder.resolve())):x}", "resume": "allow", "name": folder.name}
            self._wandb = importlib.import_module("wandb").init(
                project=config.wandb_project_name, dir=folder, config=as_record(vars(config)), **options
            )

    def write(self, line: Mapping[str, Any]) -> None:
        """Log the metrics of the step `line["step"]`. A value that is not finite is null in metrics.jsonl."""
        finite = {key: value for key, value in line.items() if value is not None and math.isfinite(value)}
        if self._file is not None:
            self._file.write(json.dumps({key: finite.get(key) for key in line}) + "\n")
            self._file.flush()
        step = finite.pop("step")
        if self._tensorboard is not None:
            for key, value in finite.items():
                self._tensorboard.add_scalar(key, value, step)
        if self._wandb is not None:
            self._wandb.log(finite, step=step)

    def flush(self) -> None:
        """Force the log to disk. Call it before saving, so that no checkpoint is ahead of the log after a crash."""
        if self._file is not None:
            os.fsync(self._file.fileno())
        if self._tensorboard is not None:
            self._tensorboard.flush()

    def plot(self, extra_plots: Mapping[str, tuple[str, str]]) -> None:
        """Draw loss.png, and for each file of `extra_plots` its two metrics, the second against the first."""
        if self._folder is None:
            return
        lines = list(_read_lines(self._folder))
        for file, (x_name, y_name) in {PLOT_FILE: ("step", "loss"), **extra_plots}.items():
            _draw_plot(lines, x_name, y_name, self._folder / file)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        if self._tensorboard is not None:
            self._tensorboard.close()
        if self._wandb is not None:
            self._wandb.finish()


def _read_lines(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the lines of a run's metrics.jsonl, skipping one that a kill cut short."""
    path = folder / METRICS_FILE
    if not path.is_file():
        return
    for text in path.read_bytes().splitlines():
        try:
            line = json.loads(text)
        except ValueError:
            continue
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            yield line


def _draw_plot(lines: list[dict[str, Any]], x_name: str, y_name: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    training_style = "-" if x_name == "step" else "."
    for prefix, label, style in (("", "training", training_style), ("val_", "validation", "o-")):
        points = [(line.get(prefix + x_name, line["step"]), line.get(prefix + y_name)) for line in lines]
        points = [point for point in points if None not in point]
        if points:
            axes.plot(*zip(*points, strict=True), style if len(points) > 1 else "o", label=label, markersize=4)
    axes.set(xlabel=x_name, ylabel=y_name)
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend()
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=110)


class Console:
    """Shows a run's progress on the first rank, as a bar or as plain lines, and keeps a log file for every rank.

    Use it as a context manager, which also writes the traceback of a failure to the log.
    """

    def __init__(self, folder: Path | None, rank: int) -> None:
        self._rank = rank
        self._bar: Any = None
        self._log: TextIO | None = None
        if folder is not None:
            path = folder / "logs" / f"rank_{rank}.log"
            path.parent.mkdir(parents=True, exist_ok=True)
            self._log = open(path, "a", encoding="utf-8", errors="backslashreplace")  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception):
            self.note("".join(traceback.format_exception(error)))
        if self._bar is not None:
            self._bar.close()
        if self._log is not None:
            self._log.close()

    def note(self, message: str) -> None:
        """Write a message to this rank's log file, without printing it."""
        if self._log is not None:
            message = printable(without_secrets(message))
            print(f"{datetime.datetime.now():%Y-%m-%d %H:%M:%S} {message}", file=self._log, flush=True)

    def say(self, message: str, prints: bool | None = None) -> None:
        """Log a message, and print it if `prints` is true. By default only the first rank prints."""
        self.note(message)
        if prints is None:
            prints = self._rank == 0
        if prints:
            tqdm.write(printable(message), file=sys.stderr)

    def start(self, step: int, steps: int, bar_metrics: Sequence[str]) -> None:
        """Begin at `step` of `steps`. In a terminal or a notebook, open a progress bar that shows `bar_metrics`."""
        self._steps, self._bar_metrics = steps, bar_metrics
        if self._rank == 0 and sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            self._bar = tqdm(total=steps, initial=step, unit="step", dynamic_ncols=True)

    def advance(self) -> None:
        """Move the progress bar on by one step."""
        if self._bar is not None:
            self._bar.update()

    def show(self, line: Mapping[str, Any], seconds_left: float) -> None:
        """Show a line of metrics. While there is a progress bar, only a line with an evaluation is also printed."""
        speed, values = "", {}
        for key, value in line.items():
            if key.endswith("_per_second"):
                decimals = 1 if value < 100 else 0
                speed = f"{value:,.{decimals}f} {key.removesuffix('_per_second')}/s"
            elif value is not None and key not in ("step", "samples", "epoch"):
                values[key] = f"{value:.4g}"
        if self._bar is not None:
            shown = [f"{key} {values.get(key, 'none')}" for key in self._bar_metrics]
            self._bar.set_postfix_str(", ".join([*shown, speed]))

        text = ", ".join(f"{key} {value}" for key, value in values.items())
        text = f"step {line['step']}/{self._steps}: {text}, {speed}, {tqdm.format_interval(seconds_left)} left"
        if self._bar is None or any(key.startswith(("val_", "test_")) for key in line):
            self.say(text)
        else:
            self.note(text)
