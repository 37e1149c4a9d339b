"""A call whose results are read one by one, and that the model can ask to finish first."""

import threading
from collections import deque
from collections.abc import Generator, Iterator, MutableSet, Sequence
from typing import Any, TypeVar

_T = TypeVar("_T")


class OpenCall(Iterator[_T]):
    """Iterates over `steps`, and is a member of each of `registries` until it ends.

    A call keeps the hooks that it began with, but a mixin that edits modules changes them for everyone. So before it
    does, the model calls `finish` on its open calls: a stream runs ahead, and a call in another thread is waited for.
    """

    def __init__(self, steps: Generator[_T, None, None], registries: Sequence[MutableSet[Any]]) -> None:
        self._steps, self._registries = steps, registries
        self._ready: deque[_T] = deque()
        self._error: BaseException | None = None
        self._lock, self._is_stepping = threading.RLock(), False
        for registry in registries:
            registry.add(self)

    def __next__(self) -> _T:
        with self._lock:
            if self._ready:
                return self._ready.popleft()
            if self._error is not None:
                error, self._error = self._error, None
                raise error
            return self._step()

    def finish(self) -> None:
        """Compute the rest now. The reader gets it later, and any error in its place."""
        with self._lock:
            try:
                while not self._is_stepping:  # one of its own hooks may be what changes the model
                    self._ready.append(self._step())
            except StopIteration:
                pass
            except BaseException as error:
                self._error = error
                if not isinstance(error, Exception):  # an interrupt ends the change of the model too
                    raise

    def close(self) -> None:
        """Give up the rest, as with a generator."""
        with self._lock:
            self._steps.close()
            self._ready.clear()
            self._error = None
            self._leave()

    def _step(self) -> _T:
        self._is_stepping = True
        try:
            return next(self._steps)
        except BaseException:
            self._leave()
            raise
        finally:
            self._is_stepping = False

    def _leave(self) -> None:
        for registry in self._registries:
            registry.discard(self)
