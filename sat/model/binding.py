"""Turns a model's resolved hooks into the callables that its transformer runs, and tracks which are in effect.

A `Binding` is one state of a model's hooks. A `Frame` puts a binding into effect for one call in one thread. So several
models can share a transformer, and a call keeps the hooks that it began with.
"""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableSet
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from sat.hooks.chain import HookPlan, Link
from sat.hooks.marks import Stage
from sat.model.weak_refs import OnTransformer, Token
from sat.ops.kv_cache import cache_link
from sat.ops.layer_state import run_with_own_state
from sat.ops.sequence_share import SequenceShare
from sat.transformer_defaults import HOOKS_DEFAULT, attention_fn_default

Hooks = dict[str, Callable[..., Any]]
#: A mixin's `position_share`.
PositionShare = Callable[[int, Mapping[str, Any]], SequenceShare | None]


@dataclass(frozen=True, eq=False)
class Binding:
    """A model's hooks as callables, with the facts about them that a forward pass needs, worked out in advance.

    Adding or deleting a mixin makes a new binding. A call that is already running keeps the old one.
    """

    plan: HookPlan
    #: The callable for each overridden point, and always for `attention_fn`, which includes the KV cache.
    table: Hooks
    causal: bool
    #: Identifies the model. All of one model's bindings have the same token.
    owner: Token
    #: The layers that mixins ask to recompute.
    recomputed: frozenset[int]
    #: Whether `final_forward` has a hook that may not sum its own gradient over the tensor-parallel ranks.
    head_needs_reduction: bool
    #: Whether a mixin puts the keyword `mems` in front of the keys.
    reads_mems: bool
    #: Whether `final_forward` looks across positions, and so needs the keyword `real_tokens`.
    pools: bool
    #: Whether there are hooks besides those of the architecture.
    has_added_hooks: bool
    #: Whether the hooks that could replace attention are all tokenwise, so that a layer may cache no keys.
    may_skip_attention: bool
    #: Whether a hook names the keyword `pixel_values` among its parameters.
    names_pixel_values: bool
    #: Chooses the positions that this rank runs, if a mixin splits them among ranks.
    position_share: PositionShare | None = None


def bind(
    plan: HookPlan, transformer: object, causal: bool, owner: Token, recomputed: frozenset[int] = frozenset()
) -> Binding:
    """Build the `Binding` that runs the hooks of `plan` on this transformer."""
    holder = OnTransformer()  # a default hook accepts as `self` any object that has a `transformer`
    holder.set_transformer(transformer)
    table: Hooks = {
        point: chain.build(partial(run_with_own_state, point, HOOKS_DEFAULT[point], None, holder), _with_own_state)
        for point, chain in plan.chains.items()
        if point != "attention_fn"
    }
    table["attention_fn"] = plan.chain("attention_fn").build(attention_fn_default, _with_own_state, cache_link)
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
        names_pixel_values=any("pixel_values" in inspect.signature(link.function).parameters for link in plan.links),
    )


def _with_own_state(link: Link, old_impl: Callable[..., Any] | None) -> Callable[..., Any]:
    """Wrap a hook so that each time it runs within a layer, it gets its own `layer_state`."""
    # Partials, unlike closures, survive deepcopy and pickling with their methods rebound. One without keywords is also
    # faster to call, since it need not merge them with the hook's.
    return partial(run_with_own_state, f"{link.point} of {link.owner}", link.function, old_impl)


class Frame:
    """The hooks that are in effect on a transformer during one call. `outer` is the frame of the enclosing call."""

    def __init__(self, binding: Binding, transformer: object = None, outer: "Frame | None" = None) -> None:
        self.binding, self.transformer, self.outer = binding, transformer, outer
        #: What `transformer.hooks` shows. It is a copy, since code made for SwissArmyTransformer edits it.
        self.hooks = dict(binding.table)


class _Running(threading.local):
    def __init__(self) -> None:
        self.frame: Frame | None = None


#: `running.frame` is the frame of this thread's innermost model call, or None outside any call.
running = _Running()


def running_frames() -> Iterator[Frame]:
    """Yield the frames of the model calls that this thread is inside, from the innermost out."""
    frame = running.frame
    while frame is not None:
        yield frame
        frame = frame.outer


class OpenCall(Protocol):
    """A call of a model that still has work to do later, such as a stream or logits that are not computed yet."""

    def finish(self) -> None:
        """Do the remaining work now and keep the result, because the model's modules are about to change."""


class OpenCalls(MutableSet[OpenCall]):
    """A weak set of unfinished calls that threads may share. It is ordered, so all ranks finish theirs in step."""

    def __init__(self) -> None:
        self._calls: weakref.WeakKeyDictionary[OpenCall, None] = weakref.WeakKeyDictionary()

    def __iter__(self) -> Iterator[OpenCall]:
        calls = (reference() for reference in self._calls.keyrefs())
        return (call for call in calls if call is not None)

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
    """Return the set of unfinished calls on a transformer. Each call adds and discards itself."""
    return _OPEN_CALLS.setdefault(transformer, OpenCalls())
