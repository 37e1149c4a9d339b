"""A model's hooks as the callables that its transformer runs, and which of them each thread is running under."""

import threading
import weakref
from collections.abc import Callable, Iterator, MutableSet
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from sat.hooks.links import Link
from sat.hooks.marks import Stage
from sat.hooks.plan import HookPlan
from sat.model.weak import OnTransformer, Token
from sat.ops.kv_cache import cache_link
from sat.ops.state import run_with_own_state
from sat.transformer_defaults import HOOKS_DEFAULT, attention_fn_default

Hooks = dict[str, Callable[..., Any]]


@dataclass(frozen=True, eq=False)
class Binding:
    """One state of a model's mixins. Adding or deleting a mixin makes a new one, and a running call keeps the old."""

    plan: HookPlan
    #: The overridden points, and always `attention_fn`, through which the cache runs.
    table: Hooks
    causal: bool
    #: The same in all the bindings of one model.
    owner: Token
    #: The layers that mixins ask to recompute.
    recomputed: frozenset[int]
    #: Whether `final_forward` has a link that may leave it to us to sum its gradient over the model-parallel ranks.
    head_needs_reduction: bool
    #: Whether a mixin puts the keyword `mems` in front of the keys.
    reads_mems: bool
    #: Whether `final_forward` looks across positions, and so is told which are real.
    pools: bool
    #: Whether there are hooks besides those of the architecture.
    has_added_hooks: bool
    #: Whether the hooks that could stand in for attention have all promised to need nothing of earlier positions.
    may_skip_attention: bool


def bind(
    plan: HookPlan, transformer: object, causal: bool, owner: Token, recomputed: frozenset[int] = frozenset()
) -> Binding:
    holder = OnTransformer()  # a default takes anything that has a `transformer`
    holder.set_transformer(transformer)
    table: Hooks = {
        point: chain.build(partial(run_with_own_state, point, HOOKS_DEFAULT[point], None, holder), _with_own_state)
        for point, chain in plan.chains.items()
        if point != "attention_fn"
    }
    table["attention_fn"] = plan.chain("attention_fn").build(
        attention_fn_default, _with_own_state, cache_link
    )
    head = plan.chain("final_forward").links
    around = [link for point in ("layer_forward", "attention_forward") for link in plan.chain(point).links]
    return Binding(
        plan,
        table,
        causal,
        owner,
        recomputed,
        head_needs_reduction=any(not link.traits.supports_parallelism for link in head),
        reads_mems=any(stage is Stage.CACHE for stage, _ in plan.chain("attention_fn").wrappers),
        pools=any(not link.marks.tokenwise for link in head),
        has_added_hooks=any(not link.traits.is_backbone for link in plan.links),
        may_skip_attention=bool(around) and all(link.marks.tokenwise for link in around),
    )


def _with_own_state(link: Link, old_impl: Callable[..., Any] | None) -> Callable[..., Any]:
    # Partials, unlike closures, survive deepcopy and pickling with their methods rebound. One without keywords is also
    # faster to call, since it need not merge them with the hook's.
    return partial(run_with_own_state, f"{link.point} of {link.owner}", link.function, old_impl)


class Frame:
    """A binding in effect on a transformer. `outer` is the frame of the call that this one runs within."""

    def __init__(self, binding: Binding, transformer: object = None, outer: "Frame | None" = None) -> None:
        self.binding, self.transformer, self.outer = binding, transformer, outer
        #: What `transformer.hooks` shows. It is a copy, since code made for SwissArmyTransformer edits it.
        self.hooks = dict(binding.table)


class _Running(threading.local):
    def __init__(self) -> None:
        self.frame: Frame | None = None


#: This thread's innermost frame.
running = _Running()


def running_frames() -> Iterator[Frame]:
    frame = running.frame
    while frame is not None:
        yield frame
        frame = frame.outer


class OpenCall(Protocol):
    """A call that has begun and goes on later, such as a stream."""

    def finish(self) -> None:
        """Compute the rest now and keep it for the reader, because the model's modules are about to change."""


class OpenCalls(MutableSet[OpenCall]):
    """A weak set that threads may share. It keeps its order, so that all ranks finish their calls in the same one."""

    def __init__(self) -> None:
        self._calls: weakref.WeakKeyDictionary[OpenCall, None] = weakref.WeakKeyDictionary()

    def __iter__(self) -> Iterator[OpenCall]:
        return (call for reference in self._calls.keyrefs() if (call := reference()) is not None)

    def __len__(self) -> int:
        return len(self._calls)

    def __contains__(self, call: object) -> bool:
        return call in self._calls

    def add(self, call: OpenCall) -> None:
        self._calls[call] = None

    def discard(self, call: OpenCall) -> None:
        self._calls.pop(call, None)


_OPEN_CALLS: "weakref.WeakKeyDictionary[object, OpenCalls]" = weakref.WeakKeyDictionary()


def open_calls(transformer: object) -> OpenCalls:
    """The unfinished calls on a transformer. Each adds and discards itself."""
    return _OPEN_CALLS.setdefault(transformer, OpenCalls())
