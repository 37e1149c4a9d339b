"""A model's hook plan, turned into the callables that its transformer runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sat.hooks.links import Link
from sat.hooks.marks import Stage
from sat.hooks.plan import HookPlan
from sat.ops.kv_cache import cache_link, watch_link
from sat.transformer_defaults import HOOKS_DEFAULT, attention_fn_default

Hooks = dict[str, Callable[..., Any]]


@dataclass(eq=False)
class Binding:
    plan: HookPlan
    #: The overridden points, and always `attention_fn`, through which the cache runs.
    table: Hooks
    causal: bool
    #: Whether `final_forward` has a link that may leave its gradient's reduction to us.
    foreign_head: bool = False
    #: The layers that mixins ask to recompute.
    recomputed: frozenset[int] = frozenset()
    #: Whether a mixin puts the keyword `mems` in front of the keys.
    reads_mems: bool = False
    #: Whether `final_forward` looks across positions, and so is told which are real.
    pools: bool = False
    #: Whether any hook is the user's.
    foreign: bool = False


def bind(plan: HookPlan, transformer: object, causal: bool, recomputed: frozenset[int] = frozenset()) -> Binding:
    table: Hooks = {
        point: chain.build(partial(HOOKS_DEFAULT[point], transformer))
        for point, chain in plan.chains.items()
        if point != "attention_fn"
    }
    fixed: list[tuple[float, Callable[..., Any]]] = [(Stage.CACHE, cache_link)]
    if unmarked_behind_cache(plan):
        fixed.append((Stage.POST_CACHE - 1, watch_link))
    table["attention_fn"] = plan.chain("attention_fn").build(attention_fn_default, fixed)
    foreign_head = any(not link.builtin for link in plan.chain("final_forward").links)
    reads_mems = any(stage is Stage.CACHE for stage, _ in plan.chain("attention_fn").wrappers)
    pools = any(not link.marks.tokenwise for link in plan.chain("final_forward").links)
    foreign = any(not link.builtin for link in plan.links)
    return Binding(plan, table, causal, foreign_head, recomputed, reads_mems, pools, foreign)


def unmarked_behind_cache(plan: HookPlan) -> list[Link]:
    """The `attention_fn` hooks that meet cached keys without having said that they expect to."""
    chain = plan.chain("attention_fn")
    links = [link for stage, link in chain.wrappers if stage is Stage.POST_CACHE and link.marks.stage is None]
    return [link for link in (*links, chain.provider) if link is not None and not link.builtin]
