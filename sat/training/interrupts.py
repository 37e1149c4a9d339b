"""Defers Ctrl-C and SIGTERM to the end of the step, so that a run can save before it stops."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

import torch

from sat.training.layout import Layout

#: A launcher may forward one Ctrl-C twice, so a repeat within this time does not count as a second one.
_REPEAT_SECONDS = 2


class Interrupts:
    """Notes the first SIGINT or SIGTERM for the training loop to act on. A second Ctrl-C stops the process at once."""

    def __init__(self) -> None:
        #: The number of the signal that has arrived, or 0.
        self.received = 0
        self._received_at = 0.0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Install the signal handlers for the block. Outside the main thread, which alone can, do nothing."""
        previous = {}
        if threading.current_thread() is threading.main_thread():
            previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: object) -> None:
        if not self.received:
            self.received, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _REPEAT_SECONDS:
            exit_for_signal(number)


def exit_for_signal(number: int) -> NoReturn:
    """Raise the exception that ends a Python program as this signal would have."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)


@contextmanager
def starting_workers() -> Iterator[None]:
    """Let the workers that start in this block begin with SIGTERM blocked, as `shield_worker` leaves it.

    A library may start a thread in a worker before that runs, and such a thread would take the signal and die of it.
    """
    if not hasattr(signal, "sigwaitinfo"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def shield_worker(worker: int) -> None:
    """Keep a data loader's worker alive through signals meant for the run. Pass it as `worker_init_fn`.

    If a worker died with the signal, the loader would raise and end the run before it could save.
    """
    if hasattr(os, "setpgid"):  # Ctrl-C and torchrun signal the whole process group
        os.setpgid(0, 0)
    parent = multiprocessing.parent_process()
    if parent is None:
        return
    if hasattr(signal, "sigwaitinfo"):  # Slurm and systemd signal every process
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_on_sigterm_from, args=(parent.pid,), daemon=True).start()
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: BaseProcess) -> None:
    """End this data loader worker when its parent rank dies.

    The worker inherits the rank's sockets and lock, so while it lives the other ranks cannot see the failure.
    """
    parent.join()
    os._exit(0)


def _exit_on_sigterm_from(parent: int) -> None:
    """Exit on a SIGTERM from the rank itself, which is how the data loader ends its workers."""
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)


def sync(layout: Layout, received: int, *amounts: float) -> tuple[int, list[Any]]:
    """Return a signal that any rank has received, or 0, and each amount summed over the data-parallel ranks.

    Both travel in one all-reduce, so that watching for signals costs a step nothing.
    """
    world = layout.world
    if layout.replica.rank > 0:  # the ranks of a replica all read the same samples
        amounts = (0,) * len(amounts)
    own = [received == signal.SIGINT, received == signal.SIGTERM, *amounts]
    totals = world.all_reduce(torch.tensor(own, dtype=torch.float64, device=world.device))
    interrupted, terminated, *sums = totals.tolist()
    if terminated:
        return signal.SIGTERM, sums
    return signal.SIGINT if interrupted else 0, sums
