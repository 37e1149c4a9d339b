"""The time that chat templates see. Some write today's date into the system prompt.

A training run fixes it at the day on which the run began, so that its samples are the same when it is resumed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import date, datetime, time

_FIXED_DAY: ContextVar[date | None] = ContextVar("fixed_day", default=None)


def fixed_day() -> date | None:
    """Return the day that `on_day` has fixed, or None if templates see the real time."""
    return _FIXED_DAY.get()


def now() -> datetime:
    """Return the real time, or the start of the day that `on_day` has fixed."""
    day = fixed_day()
    return datetime.now() if day is None else datetime.combine(day, time())


@contextmanager
def on_day(day: date | None) -> Iterator[None]:
    """Make chat templates see this day inside the `with` block, or the real time for None."""
    token = _FIXED_DAY.set(day)
    try:
        yield
    finally:
        _FIXED_DAY.reset(token)
