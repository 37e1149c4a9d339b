"""Ctrl-C and SIGTERM wait for the end of the step, so that the run can save first."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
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


def leave(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
