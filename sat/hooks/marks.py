"""Decorators that say how a hook combines with others. A mark is on the function, so an override loses it."""

import dataclasses
import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])


class Stage(enum.IntEnum):
    """A wrapper's side of the KV cache. Higher stages stand further out and run first."""

    POST_CACHE = 0
    CACHE = 1
    PRE_CACHE = 2


@dataclass(frozen=True)
class Marks:
    wrapper: bool = False
    replacable: bool = False
    tokenwise: bool = False
    stage: Stage | None = None
    #: For a `final_forward` that only applies one of its owner's modules: that attribute's name.
    projection: str | None = None


def marks_of(function: object) -> Marks | None:
    marks = getattr(function, "_sat_marks", None)
    return marks if isinstance(marks, Marks) else None


def mark(function: _F, **changes: Any) -> _F:
    function.__dict__["_sat_marks"] = dataclasses.replace(marks_of(function) or Marks(), **changes)
    return function


def hook(function: _F) -> _F:
    """Declare a method to be a hook. `position_ids_forward`, `embedding_forward` and `head_forward` need a mark."""
    return mark(function)


def non_conflict(function: _F) -> _F:
    """Wrap whatever else holds the point, which arrives as `old_impl`. The latest wrapper runs first."""
    return mark(function, wrapper=True)


def replacable(function: _F) -> _F:
    """Let a later plain hook take this one's place."""
    return mark(function, replacable=True)


def pre_cache(function: _F) -> _F:
    """An `attention_fn` wrapper that sees new keys and values before they are cached, as rotary positions must."""
    return mark(function, wrapper=True, stage=Stage.PRE_CACHE)


def post_cache(function: _F) -> _F:
    """An `attention_fn` wrapper that sees all keys and values and whose changes are not cached, as a prefix must."""
    return mark(function, wrapper=True, stage=Stage.POST_CACHE)


def tokenwise(function: _F) -> _F:
    """Promise that a hook treats each position alone, so that it can run on any few of them at a time."""
    return mark(function, tokenwise=True)


def projects_with(attribute: str) -> Callable[[_F], _F]:
    """Promise that a `final_forward` only applies this module of its owner, which lets the loss fuse with it."""
    return lambda function: mark(function, tokenwise=True, projection=attribute)
