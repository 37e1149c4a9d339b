"""When one rank fails, makes the others exit within seconds and report that rank's error.

torchrun's agent ends the other ranks too, but it tells them nothing, and plain processes have no agent. So the ranks
form a ring in a Gloo group of their own. Each sends the next rank one message: the first error that it learns of, or
an empty one when its work is done. A thread waits for that message, so it arrives even while the rank is blocked in a
collective, and a killed rank shows up as a closed connection. No rank is a hub, so any of them may be lost.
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

from sat.errors import SatError, printable

#: How long a failed rank waits for the others to reach a point where all can stop cleanly.
PATIENCE_SECONDS = 60.0
#: How long a rank that has heard of a failure gets to raise, before it exits. A collective cannot be interrupted.
_GRACE_SECONDS = 5.0
_MESSAGE_BYTES = 4096
_FOREVER = datetime.timedelta(days=3650)


class RankError(SatError, RuntimeError):
    """Raised on a healthy rank because another rank failed. The message describes that rank's error."""


def cause_of(error: BaseException, rank: int) -> str:
    """Describe an error of `rank` for the other ranks. An error that is already relayed keeps its wording."""
    if isinstance(error, RankError):
        return str(error)
    if _is_timeout(error):
        return (
            f"Timed out: rank {rank} waited too long for another rank, which is stuck or slow. "
            "See the other ranks' logs, and raise distributed_timeout if one is only slow."
        )
    return printable(f"Rank {rank} failed. {type(error).__name__}: {error}")


class Watch:
    """This rank's place in the ring: it listens for another rank's failure, and passes its own on."""

    def __init__(self, timeout: datetime.timedelta | None) -> None:
        #: Called with another rank's error as soon as it arrives, since a launcher may kill this process soon after.
        self.log: Callable[[str], None] = lambda _: None
        self._rank = dist.get_rank()
        self._size = dist.get_world_size()
        self._timeout = None if timeout is None else timeout.total_seconds()
        self._ring = dist.new_group(backend="gloo", timeout=timeout)
        self._cause: str | None = None
        self._lock = threading.Lock()
        self._heard = threading.Event()
        self._ended = threading.Event()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        """Wait for the previous rank's message. On a failure, pass it on, and exit if this rank does not stop."""
        previous = (self._rank - 1) % self._size
        buffer = torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8, device="cpu")
        try:
            self._ring.recv([buffer], previous, 0).wait(_FOREVER)
            cause = buffer.numpy().tobytes().rstrip(b"\0").decode(errors="ignore")
        except RuntimeError:
            cause = (
                f"Rank {previous} ended without a word: it crashed, lost its connection or was killed, "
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
        """Send `cause` to the next rank, or "" for success. Return False if this rank has already sent its message."""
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
        """Report how this rank ended (`error`, or None for success), and leave the ring.

        If `error` is only a broken connection that another rank's failure caused, raise a `RankError` with that cause.
        """
        if self._ended.is_set():
            return
        self._ended.set()
        is_echo = _is_from_transport(error)
        if is_echo:
            self._heard.wait(_GRACE_SECONDS)
        elif isinstance(error, Exception):
            _record_for_torchrun(error)
        is_first = self.tell("" if error is None else cause_of(error, self._rank))
        self._heard.wait(self._timeout if error is None else _GRACE_SECONDS)  # a healthy rank may be slow to leave
        if self._heard.is_set():  # a thread that is still running when Python exits can abort the process
            self._listener.join()
            dist.destroy_process_group(self._ring)
        if (is_echo and not is_first) or _is_timeout(error):
            raise RankError(self._cause) from error


_watch: Watch | None = None


@contextmanager
def watching(timeout: datetime.timedelta | None = None) -> Iterator[Watch | None]:
    """Relay failures between the ranks while the block runs. Yields the `Watch`, or None in a single process.

    Every rank must enter the block, and must leave it straight after a collective. If blocks are nested, they share one
    watch, which ends with the inner block.
    """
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
    """Put a time limit on a block in which this rank waits for the others, to tell them of `error`.

    They may be blocked in a different collective, and never arrive. After `PATIENCE_SECONDS` the error is sent round
    the ring, which makes them exit.
    """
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


def _record_for_torchrun(error: Exception) -> None:
    """Under torchrun, hand the error to its agent, which prints it as the root cause at the end of the output.

    This is what torch's `@record` does, but that would miss the errors that `sat train` turns into an exit status.
    """
    if os.environ.get("TORCHELASTIC_ERROR_FILE"):
        from torch.distributed.elastic.multiprocessing.errors import get_error_handler

        with suppress(OSError):  # the write may fail, as when a full disk caused the error
            get_error_handler().record_exception(error)


def _is_from_transport(error: BaseException | None) -> bool:
    """Return whether an error is a failed collective. Gloo has no error class, but its messages name its sources."""
    if isinstance(error, SatError) or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, dist.DistError) or "gloo/" in str(error).replace("\\", "/") or _is_timeout(error)


def _is_timeout(error: BaseException | None) -> bool:
    """Return whether a Gloo collective gave up waiting. Those queued behind it get the second wording."""
    if isinstance(error, SatError) or not isinstance(error, RuntimeError):
        return False
    return ("gloo" in str(error) and "Timed out" in str(error)) or "Application timeout caused" in str(error)
