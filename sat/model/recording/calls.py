"""A constructor's call, as JSON."""

import inspect
from collections.abc import Mapping
from typing import Any

from sat.model.recording.codec import UnencodableError, encode

Recipe = dict[str, Any]


def named_arguments(
    cls: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], defaults: bool = False
) -> tuple[list[Any], dict[str, Any]]:
    """A constructor call with every argument that can go by name under its name."""
    signature = inspect.signature(cls.__init__)
    bound = signature.bind(None, *args, **kwargs)
    if defaults:
        bound.apply_defaults()
    kinds = {name: signature.parameters[name].kind for name in list(bound.arguments)[1:]}
    if any(kind in (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL) for kind in kinds.values()):
        return list(bound.args[1:]), dict(bound.kwargs)
    named = {name: bound.arguments[name] for name, kind in kinds.items() if kind is not inspect.Parameter.VAR_KEYWORD}
    return [], named | dict(bound.kwargs)


def recipe_for(cls: type, args: list[Any], kwargs: Mapping[str, Any]) -> Recipe:
    """Arguments that cannot be recorded are listed under `unrecorded`, with the reason."""
    recipe: Recipe = {"class": cls.__qualname__, "module": cls.__module__, "args": [], "kwargs": {}}
    for name, value in [*enumerate(args), *kwargs.items()]:
        try:
            content = encode(value)
        except (UnencodableError, RecursionError) as error:
            recipe.setdefault("unrecorded", {})[str(name)] = str(error)
            continue
        if isinstance(name, int):
            recipe["args"].append(content)
        else:
            recipe["kwargs"][name] = content
    return recipe


def same_construction(a: Any, b: Any) -> bool:
    """Whether two mixins were built by equal calls. Arguments that cannot be recorded are taken to be equal."""
    if type(a).__qualname__ != type(b).__qualname__:
        return False
    calls = [named_arguments(type(x), x.constructor_call[0], x.constructor_call[1], defaults=True) for x in (a, b)]
    recipes = [recipe_for(type(a), *call) for call in calls]
    return all(recipes[0][key] == recipes[1][key] for key in ("args", "kwargs"))
