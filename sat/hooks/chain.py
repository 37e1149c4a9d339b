"""Finds the hooks that a model and its mixins define, checks them, and orders them into one chain for each point.

This happens when a mixin is added or deleted, so a forward pass only calls the finished chains.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sat.errors import HookConflictError, MixinError, closest, did_you_mean, warn
from sat.hooks.marks import Marks, Stage, Traits, marks_of, traits_of
from sat.hooks.points import HOOK_POINTS, HookPoint


@dataclass(frozen=True)
class Link:
    """One hook in a chain: the method that a mixin, or the model itself, defines for one hook point."""

    point: str
    #: The name of the mixin, or "model".
    owner: str
    function: Callable[..., Any]
    marks: Marks
    #: What the owner declares about itself.
    traits: Traits
    #: The function's name, file and line.
    place: str

    @property
    def is_declared(self) -> bool:
        """Whether the hook is declared to work with the KV cache, with draft tokens and with any subset of the rows."""
        return self.marks.tokenwise or self.traits.cacheable


def place_of(function: Callable[..., Any]) -> str:
    """Describe a function by its name, file and line, for error messages and `explain()`."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    name = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
    return f"{name} at {code.co_filename}:{code.co_firstlineno}" if code else name


def find_links(owner: str, holder: object) -> list[Link]:
    """Return the hooks that a model or mixin defines, after checking their signatures. `owner` is its name."""
    links, traits = [], traits_of(holder)
    for point in HOOK_POINTS.values():
        function = getattr(holder, point.name, None)
        if function is None:
            continue
        marks = marks_of(function)
        if marks is not None or not point.needs_mark:
            links.append(Link(point.name, owner, function, marks or Marks(), traits, place_of(function)))
            _check_signature(point, links[-1])
    return links


def check_names(holder: object) -> None:
    """Warn or raise if a model or mixin has a method that looks meant as a hook but would never run, such as a typo."""
    methods = {name: value for cls in reversed(type(holder).__mro__) for name, value in vars(cls).items()}
    aliased = [methods[name] for name in HOOK_POINTS if name in methods]
    for name, function in methods.items():
        if not inspect.isfunction(function) or name.startswith("_"):
            continue
        marked = marks_of(function) is not None
        if name in HOOK_POINTS:
            if HOOK_POINTS[name].needs_mark and not marked and _takes_keywords(inspect.signature(function)):
                warn(f"{place_of(function)} will not run as a hook. Decorate it with @sat.hook if it should.")
        elif function in aliased:
            continue
        elif marked:
            raise MixinError(
                f"{place_of(function)} is decorated as a hook, but there is no hook point {name!r}."
                + (did_you_mean(name, HOOK_POINTS) or f" The points are: {', '.join(HOOK_POINTS)}.")
            )
        else:
            match = _near_miss(name)
            if match and not _is_helper(name, methods):
                warn(f"{place_of(function)} is not a hook and will not run. Did you mean {match!r}?")


def _near_miss(name: str) -> str | None:
    """Return the hook point that a method's name looks like a misspelling of, or None."""
    spelled_out = name.replace("attn", "attention").replace("_fwd", "_forward").replace("_func", "_fn")
    return f"{name}_forward" if f"{name}_forward" in HOOK_POINTS else closest(spelled_out, HOOK_POINTS, cutoff=0.85)


def _is_helper(name: str, methods: dict[str, Any]) -> bool:
    """Return whether another of the methods refers to `name`, which shows that it is a helper and no misspelt hook."""
    functions = (inspect.unwrap(value) for value in methods.values() if inspect.isfunction(value))
    return any(name in function.__code__.co_names for function in functions if inspect.isfunction(function))


def _takes_keywords(signature: inspect.Signature) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())


def _check_signature(point: HookPoint, link: Link) -> None:
    """Raise if a hook could not be called at its point, and show the signature that it should have."""
    if not callable(link.function):
        raise MixinError(f"{point.name} of {link.owner!r} is {link.function!r}, not a method. Rename that attribute.")
    signature, wrapper = inspect.signature(link.function), link.marks.wrapper
    old_impl = signature.parameters.get("old_impl")
    problem = None
    if wrapper and point.coexists:
        problem, wrapper = "cannot be a wrapper, because side heads run side by side; decorate it with @hook", False
    elif link.marks.stage is not None and point.name != "attention_fn":
        problem = "is marked with a side of the KV cache, which only attention_fn has; use @non_conflict"
    elif wrapper and old_impl is None:
        problem = "is a wrapper, so it must take old_impl"
    elif not wrapper and old_impl is not None and old_impl.default is old_impl.empty:
        problem, wrapper = "takes old_impl, so it must be decorated with @non_conflict", True
    elif not _takes_keywords(signature):
        problem = "must take **kw_args, because every hook gets the keywords of the call"
    else:
        try:
            signature.bind_partial(*point.positional, **({"old_impl": None} if wrapper else {}))
        except TypeError as error:
            problem = f"does not take the arguments of this point ({error})"
    if problem:
        arguments = ", ".join(["self", *point.positional, *(["old_impl"] if wrapper else []), "**kw_args"])
        raise MixinError(f"The hook {link.place} of {link.owner!r} {problem}. Write: def {point.name}({arguments})")


@dataclass(frozen=True)
class Chain:
    """The hooks at one point: a provider that does the work, inside any number of wrappers.

    `provider` is None if the default does the work. `wrappers` are listed from the outermost in, each with its stage.
    """

    provider: Link | None = None
    wrappers: tuple[tuple[Stage, Link], ...] = ()
    #: Earlier providers that the present one has replaced.
    displaced: tuple[Link, ...] = ()

    @property
    def links(self) -> list[Link]:
        """All hooks of the chain that run, from the outermost wrapper to the provider."""
        return [link for _, link in self.wrappers] + ([self.provider] if self.provider else [])

    @property
    def origin(self) -> str:
        """The owners of the chain's hooks, from the outermost in, such as "b -> a -> default"."""
        return " -> ".join([link.owner for link in self.links] + ([] if self.provider else ["default"]))

    def build(
        self,
        default: Callable[..., Any],
        bind_link: Callable[[Link, Callable[..., Any] | None], Callable[..., Any]],
        cache_link: Callable[..., Any] | None = None,
    ) -> Callable[..., Any]:
        """Nest the chain into one callable, from the provider outwards.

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
    """All of a model's hooks in resolved order: the chain at each overridden point, and the side heads."""

    chains: dict[str, Chain]
    heads: tuple[Link, ...] = ()

    def chain(self, point: str) -> Chain:
        """Return the chain at a point. It is empty if nothing overrides that point."""
        return self.chains.get(point, Chain())

    @property
    def links(self) -> list[Link]:
        return [link for chain in self.chains.values() for link in chain.links] + list(self.heads)


def resolve(links: Sequence[Link], replaces: Mapping[str, Collection[str]]) -> HookPlan:
    """Order a model's hooks into chains, or raise a `HookConflictError` if two provide the same point.

    `links` are in the order that their mixins were added. `replaces` maps each mixin's name to those that it may
    replace.
    """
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
    """Write the message for two providers of one point, with the ways to resolve the conflict."""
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
