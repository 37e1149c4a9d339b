"""Orders hooks into chains, once, when a model is assembled."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sat.errors import HookConflictError
from sat.hooks.links import Link
from sat.hooks.marks import Stage
from sat.hooks.points import HOOK_POINTS


@dataclass(frozen=True)
class Chain:
    """One provider (None: the default) under any number of wrappers, outermost first."""

    provider: Link | None = None
    wrappers: tuple[tuple[Stage, Link], ...] = ()
    #: Providers that gave way to a later one.
    displaced: tuple[Link, ...] = ()

    @property
    def links(self) -> list[Link]:
        """The hooks that run, outermost first."""
        return [link for _, link in self.wrappers] + ([self.provider] if self.provider else [])

    @property
    def origin(self) -> str:
        return " -> ".join([link.owner for link in self.links] + ([] if self.provider else ["default"]))

    def build(
        self,
        default: Callable[..., Any],
        bind_link: Callable[[Link, Callable[..., Any] | None], Callable[..., Any]],
        cache_link: Callable[..., Any] | None = None,
    ) -> Callable[..., Any]:
        """Nest the links into one callable, from the provider outwards.

        `bind_link(link, old_impl)` makes a link's callable; a provider's `old_impl` is None. `cache_link` is one more
        wrapper, which goes at the KV cache's place in the chain.
        """
        call = bind_link(self.provider, None) if self.provider else default
        for stage, link in reversed(self.wrappers):
            if cache_link is not None and stage >= Stage.CACHE:
                call, cache_link = partial(cache_link, old_impl=call), None
            call = bind_link(link, call)
        return call if cache_link is None else partial(cache_link, old_impl=call)


@dataclass(frozen=True)
class HookPlan:
    """The chain at each overridden point, and the side heads."""

    chains: dict[str, Chain]
    heads: tuple[Link, ...] = ()

    def chain(self, point: str) -> Chain:
        return self.chains.get(point, Chain())

    @property
    def links(self) -> list[Link]:
        return [link for chain in self.chains.values() for link in chain.links] + list(self.heads)


def resolve(links: Sequence[Link], replaces: Mapping[str, Collection[str]]) -> HookPlan:
    """Order `links`, given in the order their owners were added. `replaces` lists whom each owner may displace."""
    chains, heads = {}, []
    for point in HOOK_POINTS.values():
        here = [link for link in links if link.point == point.name]
        if point.coexists:
            heads += here
        elif here:
            chains[point.name] = _chain(here, replaces)
    return HookPlan(chains, tuple(heads))


def _chain(links: Sequence[Link], replaces: Mapping[str, Collection[str]]) -> Chain:
    provider: Link | None = None
    displaced: list[Link] = []
    wrappers: list[tuple[Stage, Link]] = []
    unmarked = Stage.POST_CACHE
    for link in links:
        if link.marks.wrapper:
            wrappers.insert(0, (unmarked if link.marks.stage is None else link.marks.stage, link))
            wrappers.sort(key=lambda pair: -pair[0])
            if link.marks.stage is Stage.CACHE:
                unmarked = Stage.PRE_CACHE  # what is added after an explicit cache mixin wraps it
            continue
        if provider is not None:
            if not (provider.marks.replacable or provider.owner in replaces.get(link.owner, ())):
                raise HookConflictError(_conflict(provider, link, Chain(provider, tuple(wrappers))))
            displaced.append(provider)
        provider = link
    return Chain(provider, tuple(wrappers), tuple(displaced))


def _conflict(holder: Link, newcomer: Link, current: Chain) -> str:
    fixes = [
        f"decorate the hook of {newcomer.owner!r} with @non_conflict and call old_impl, to run both",
        f"add_mixin({newcomer.owner!r}, ..., replaces={holder.owner!r}), to take its place",
    ]
    if holder.owner != "model":
        fixes.append(f"del_mixin({holder.owner!r}) first")
    return "\n".join(
        [
            f"Hook conflict: {holder.owner!r} and {newcomer.owner!r} both provide {holder.point}.",
            *(f"  {link.owner}: {link.place}" for link in (holder, newcomer)),
            f"  current chain: {current.origin}",
            "Do one of these:",
            *(f"  - {fix}" for fix in fixes),
        ]
    )
