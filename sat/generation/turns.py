"""Keeps threads that generate with one model from taking back what the other's hooks have recorded."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn


class Turns:
    """Any number of threads may make passes `together`. One that may take its passes back makes them `alone`.

    A list does not tell which thread appended to it, so nothing else may write between a record and its restoring.
    Both contexts nest in any order, since a hook may generate too.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._alone: int | None = None
        #: A thread's id for each `together` that it is in.
        self._together: list[int] = []

    @contextmanager
    def together(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: self._alone in (None, thread) or thread in self._together)
            self._together.append(thread)
        try:
            yield
        finally:
            with self._changed:
                self._together.remove(thread)
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        thread = threading.get_ident()
        if self._alone == thread:
            yield
            return
        with self._changed:  # it steps out, or two threads that both came from `together` would wait for each other
            own = [thread] * self._together.count(thread)
            self._together = [other for other in self._together if other != thread]
            self._changed.notify_all()
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._alone is None)
                self._alone = thread
                self._changed.wait_for(lambda: not self._together)
            yield
        finally:
            with self._changed:
                self._together += own
                if self._alone == thread:
                    self._alone = None
                self._changed.notify_all()


_TURNS: "weakref.WeakKeyDictionary[nn.Module, Turns]" = weakref.WeakKeyDictionary()


def turns_of(hook_owners: Sequence[nn.Module]) -> Turns:
    """Those of the model, which is the first of its hook owners."""
    return _TURNS.setdefault(hook_owners[0], Turns())
