"""Finds the hooks that an object defines, and checks their signatures."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sat.errors import MixinError, closest, did_you_mean, warn
from sat.hooks.marks import Marks, marks_of
from sat.hooks.points import HOOK_POINTS, HookPoint
from sat.hooks.traits import Traits, traits_of


@dataclass(frozen=True)
class Link:
    """One owner's hook at one point."""

    point: str
    owner: str
    function: Callable[..., Any]
    marks: Marks
    #: What the owner declares about itself.
    traits: Traits
    #: The function's name, file and line.
    place: str

    @property
    def is_declared(self) -> bool:
        """Whether its author promises that it is right with the cache, with drafts and with any choice of rows."""
        return self.marks.tokenwise or self.traits.cacheable


def place_of(function: Callable[..., Any]) -> str:
    """The function's name, file and line."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    name = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
    return f"{name} at {code.co_filename}:{code.co_firstlineno}" if code else name


def find_links(owner: str, holder: object) -> list[Link]:
    """The hooks of `holder`, a model or a mixin called `owner`."""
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
    """Report the methods of `holder` that look meant as hooks but would never run."""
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
        elif (match := _near_miss(name)) and not _is_called(name, methods):
            warn(f"{place_of(function)} is not a hook and will not run. Did you mean {match!r}?")


def _near_miss(name: str) -> str | None:
    spelled_out = name.replace("attn", "attention").replace("_fwd", "_forward").replace("_func", "_fn")
    return f"{name}_forward" if f"{name}_forward" in HOOK_POINTS else closest(spelled_out, HOOK_POINTS, cutoff=0.85)


def _is_called(name: str, methods: dict[str, Any]) -> bool:
    """Whether another method refers to `name`, which makes it a helper."""
    functions = (inspect.unwrap(value) for value in methods.values() if inspect.isfunction(value))
    return any(name in function.__code__.co_names for function in functions if inspect.isfunction(function))


def _takes_keywords(signature: inspect.Signature) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())


def _check_signature(point: HookPoint, link: Link) -> None:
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
