"""Where a run's figures go: metrics.jsonl, TensorBoard, Weights & Biases and a plot."""

import importlib.util
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from sat.errors import ConfigError
from sat.files import atomic_write, user_path, write_text
from sat.training.config import TrainConfig
from sat.training.records.run_folder import METRICS_FILE, PLOT_FILE, as_record, drop_pictures_after
from sat.training.seeding import derive_seed


def check_sinks(config: TrainConfig) -> None:
    if config.wandb and importlib.util.find_spec("wandb") is None:
        raise ConfigError("wandb is set, but it is not installed: pip install wandb.")


class Metrics:
    """On the first rank only."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._file: TextIO | None = None
        self._board: Any = None
        self._wandb: Any = None

    def open(self, config: TrainConfig, step: int) -> None:
        """Get ready to log the steps after `step`. What a run that was then lost logged of those is dropped."""
        folder = self._folder
        if folder is not None:
            drop_pictures_after(folder, step)
            kept = [json.dumps(line) + "\n" for line in self._lines() if line["step"] <= step]
            write_text(folder / METRICS_FILE, "".join(kept))
            self._file = open(folder / METRICS_FILE, "a", encoding="utf-8")  # noqa: SIM115
        if config.tensorboard and (config.summary_dir or folder):
            from torch.utils.tensorboard import SummaryWriter

            place = user_path(config.summary_dir or Path(folder or "", "tensorboard"))
            self._board = SummaryWriter(str(place), purge_step=step + 1)
        if config.wandb:
            wandb = importlib.import_module("wandb")
            name = (
                {"id": f"{derive_seed(str(folder.resolve())):x}", "resume": "allow", "name": folder.name}
                if folder
                else {}
            )
            self._wandb = wandb.init(
                project=config.wandb_project_name, dir=folder, config=as_record(vars(config)), **name
            )

    def write(self, line: Mapping[str, Any]) -> None:
        figures = {key: value for key, value in line.items() if value is not None and math.isfinite(value)}
        if self._file is not None:
            self._file.write(json.dumps({key: figures.get(key) for key in line}) + "\n")
            self._file.flush()
        step = figures.pop("step")
        for key, value in figures.items() if self._board else ():
            self._board.add_scalar(key, value, step)
        if self._wandb is not None:
            self._wandb.log(figures, step=step)

    def flush(self) -> None:
        """Before a checkpoint, which must not be ahead of the log."""
        if self._file is not None:
            os.fsync(self._file.fileno())
        if self._board is not None:
            self._board.flush()

    def plot(self, further: Mapping[str, tuple[str, str]]) -> None:
        """The loss by step, and for each of the `further` files one metric against another."""
        from matplotlib.figure import Figure

        lines = list(self._lines()) if self._folder else []
        for file, (across, up) in {PLOT_FILE: ("step", "loss"), **further}.items() if self._folder else ():
            figure = Figure((7, 4), layout="constrained")
            axes = figure.subplots()
            for prefix, label, style in (
                ("", "training", "-" if across == "step" else "."),
                ("val_", "validation", "o-"),
            ):
                pairs = [(line.get(prefix + across, line["step"]), line.get(prefix + up)) for line in lines]
                if points := [pair for pair in pairs if None not in pair]:
                    axes.plot(*zip(*points, strict=True), style if len(points) > 1 else "o", label=label, markersize=4)
            axes.set(xlabel=across, ylabel=up)
            axes.grid(alpha=0.3)
            if axes.lines:
                axes.legend()
            with atomic_write(Path(self._folder or "", file)) as output:
                figure.savefig(output, format="png", dpi=110)

    def close(self) -> None:
        for sink in (self._file, self._board):
            if sink is not None:
                sink.close()
        if self._wandb is not None:
            self._wandb.finish()

    def _lines(self) -> Iterator[dict[str, Any]]:
        path = Path(self._folder or "", METRICS_FILE)
        for text in path.read_bytes().splitlines() if path.is_file() else ():
            try:
                line = json.loads(text)
            except ValueError:  # cut short by a kill
                continue
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line
