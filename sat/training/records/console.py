"""What a person sees of a run: a progress bar or plain lines, and a log for each rank."""

import datetime
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from tqdm import tqdm

from sat.training.records.secrets import without_secrets


class Console:
    def __init__(self, folder: Path | None, rank: int) -> None:
        self._rank, self._log = rank, None
        self._bar: Any = None
        if folder is not None:
            (folder / "logs").mkdir(parents=True, exist_ok=True)
            self._log = open(folder / "logs" / f"rank_{rank}.log", "a", encoding="utf-8", errors="backslashreplace")  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception):
            self.note("".join(traceback.format_exception(error)))
        for sink in (self._bar, self._log):
            if sink is not None:
                sink.close()

    def note(self, message: str) -> None:
        """For this rank's log alone."""
        if self._log is not None:
            message = without_secrets(message)
            print(f"{datetime.datetime.now():%Y-%m-%d %H:%M:%S} {message}", file=self._log, flush=True)

    def say(self, message: str, speaks: bool | None = None) -> None:
        """The first rank also prints it, or else those that `speaks` picks."""
        self.note(message)
        if self._rank == 0 if speaks is None else speaks:
            tqdm.write(message, file=sys.stderr)

    def start(self, step: int, steps: int) -> None:
        has_torch_hooks = (
            self._rank == 0 and sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        )
        self._steps = steps
        self._bar = tqdm(total=steps, initial=step, unit="step", dynamic_ncols=True) if has_torch_hooks else None

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def show(self, line: Mapping[str, Any], seconds_left: float) -> None:
        speed = next(
            (
                f"{line[key]:,.{int(line[key] < 100)}f} {key.replace('_per_second', '/s')}"
                for key in line
                if key.endswith("_per_second")
            ),
            "",
        )
        shown = {
            key: f"{value:.4g}" for key, value in line.items() if value is not None and not key.endswith("_per_second")
        }
        text = ", ".join(f"{key} {value}" for key, value in shown.items() if key not in ("step", "samples", "epoch"))
        text = f"step {line['step']}/{self._steps}: {text}, {speed}, {tqdm.format_interval(seconds_left)} left"
        watched = ("reward", "kl") if "reward" in line and "kl" in line else ("loss",)
        if self._bar is not None:
            self._bar.set_postfix_str(", ".join([*(f"{key} {shown.get(key, 'none')}" for key in watched), speed]))
        is_evaluation = any(key.startswith(("val_", "test_")) for key in line)
        (self.say if self._bar is None or is_evaluation else self.note)(text)
