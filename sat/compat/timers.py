"""The named stopwatches that SwissArmyTransformer hands to `forward_step`."""

import time

import torch


class Timer:
    def __init__(self) -> None:
        self._total = 0.0
        self._began: float | None = None

    def start(self) -> None:
        self._began = _now()

    def stop(self) -> None:
        if self._began is not None:
            self._total, self._began = self._total + _now() - self._began, None

    def reset(self) -> None:
        self._total, self._began = 0.0, None

    def elapsed(self, reset: bool = True) -> float:
        """Seconds in all, those of a running timer included."""
        is_running = self._began is not None
        self.stop()
        total, self._total = self._total, 0.0 if reset else self._total
        if is_running:
            self.start()
        return total


class Timers:
    def __init__(self) -> None:
        self.timers: dict[str, Timer] = {}

    def __call__(self, name: str) -> Timer:
        return self.timers.setdefault(name, Timer())


def _now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()
