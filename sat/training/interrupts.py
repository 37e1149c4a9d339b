"""Ctrl-C and SIGTERM wait for the end of the step, so that the run can save first."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import NoReturn

# A launcher may pass one signal on twice in quick succession.
_ECHO_SECONDS = 2


class Interrupts:
    def __init__(self) -> None:
        #: The number of the signal that has arrived, or 0.
        self.received = 0
        self._at = 0.0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """A second Ctrl-C stops at once."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: object) -> None:
        if not self.received:
            self.received, self._at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._at > _ECHO_SECONDS:
            leave(number)


def shield_worker(worker: int) -> None:
    """A loader's workers must outlive the last step, since the death of one ends the run before it can save."""
    if hasattr(os, "setpgid"):  # Ctrl-C and torchrun signal the whole process group
        os.setpgid(0, 0)
    parent = multiprocessing.parent_process()
    if parent is None:
        return
    if hasattr(signal, "sigwaitinfo"):  # Slurm and systemd signal every process
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_end_when_told, args=(parent.pid,), daemon=True).start()
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: BaseProcess) -> None:
    """A worker holds copies of its rank's sockets and lock, which would hide from the others that the rank is dead."""
    parent.join()
    os._exit(0)


def _end_when_told(parent: int) -> None:
    """The loader itself ends a worker with SIGTERM, and then waits for it."""
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)


def leave(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
