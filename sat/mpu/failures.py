"""A failure on one rank ends the others, with its cause.

The ranks form a ring beside their other groups. Each sends the next one message: the first cause that it learns of, or
an empty one when its work is done. A thread waits for it, so it arrives even while the rank is in a collective, and a
rank that is killed shows as a closed connection. No rank is a hub, so any may be lost.
"""

import datetime
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist

from sat.errors import SatError

#: How long a rank that has failed waits for the others to reach a place where all can stop in good order.
PATIENCE_SECONDS = 60.0
#: How long a rank that knows the cause has to raise it. Nothing but an exit gets a rank out of a collective.
_GRACE_SECONDS = 5.0
_MESSAGE_BYTES = 4096
_FOREVER = datetime.timedelta(days=3650)


class RankError(SatError, RuntimeError):
    """Another rank has failed. The message is its cause."""


def cause_of(error: BaseException, rank: int) -> str:
    return str(error) if isinstance(error, RankError) else f"Rank {rank} failed. {type(error).__name__}: {error}"


class Watch:
    def __init__(self, timeout: datetime.timedelta | None) -> None:
        #: Is given the cause as soon as it arrives, since a launcher may end the process before that is raised.
        self.log: Callable[[str], None] = lambda _: None
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._timeout = None if timeout is None else timeout.total_seconds()
        self._ring = dist.new_group(backend="gloo", timeout=timeout)
        self._cause: str | None = None
        self._lock, self._heard, self._ended = threading.Lock(), threading.Event(), threading.Event()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        before, buffer = (self._rank - 1) % self._size, torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8, device="cpu")
        try:
            self._ring.recv([buffer], before, 0).wait(_FOREVER)
            cause = buffer.numpy().tobytes().rstrip(b"\0").decode(errors="ignore")
        except RuntimeError:
            cause = (
                f"Rank {before} ended without a word: it crashed, lost its connection or was killed, "
                "as for lack of memory. See its own output, and the system's log."
            )
        if cause and self.tell(cause):
            with suppress(OSError, ValueError):
                self.log(cause)
        self._heard.set()
        if cause and not self._ended.wait(_GRACE_SECONDS):
            try:
                print(f"sat: error: {self._cause}\nRank {self._rank} is still busy, so it exits.", file=sys.stderr)
                sys.stdout.flush()
            finally:
                os._exit(1)

    def tell(self, cause: str) -> bool:
        """Send this rank's one message. Returns whether that was still to do."""
        with self._lock:
            if self._cause is not None:
                return False
            self._cause = cause
            data = cause.encode(errors="backslashreplace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
            buffer = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            with suppress(RuntimeError):  # the next rank is gone too, and the one after it will say so
                sent = self._ring.send([buffer], (self._rank + 1) % self._size, 0)
                sent.wait(datetime.timedelta(seconds=_GRACE_SECONDS))
            return True

    def end(self, error: BaseException | None) -> None:
        """Raises another rank's cause, if `error` only follows from that."""
        if self._ended.is_set():
            return
        self._ended.set()
        if is_echo := _is_from_transport(error):
            self._heard.wait(_GRACE_SECONDS)
        is_first = self.tell("" if error is None else cause_of(error, self._rank))
        self._heard.wait(self._timeout if error is None else _GRACE_SECONDS)  # a healthy rank may be slow to leave
        if self._heard.is_set():  # a thread that is still running when Python exits can abort the process
            self._listener.join()
            dist.destroy_process_group(self._ring)
        if is_echo and not is_first:
            raise RankError(self._cause) from error


_watch: Watch | None = None


@contextmanager
def watching(timeout: datetime.timedelta | None = None) -> Iterator[Watch | None]:
    """Every rank must enter this, and leave it after a collective. An inner block takes over, and ends the watch."""
    global _watch
    if _watch is None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        _watch = Watch(timeout)
    watch, failure = _watch, None
    try:
        yield watch
    except BaseException as error:
        failure = error
        raise
    finally:
        _watch = None
        if watch is not None:
            watch.end(failure)


@contextmanager
def waiting_after(error: Exception) -> Iterator[None]:
    """While this rank waits to tell the others of `error`. They may be waiting for it elsewhere, and never come."""
    watch = _watch

    def give_up() -> None:
        if watch is not None and watch.tell(cause_of(error, dist.get_rank())):
            traceback.print_exception(error)

    timer = threading.Timer(PATIENCE_SECONDS, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _is_from_transport(error: BaseException | None) -> bool:
    """Gloo has no class for its errors, but they name its source files."""
    if isinstance(error, SatError) or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, dist.DistError) or "gloo/" in str(error).replace("\\", "/")
