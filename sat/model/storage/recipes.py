"""A recipe is a class's name and its constructor's arguments: enough to build a mixin or a model again."""

import inspect
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

from sat.errors import CheckpointError, ConfigError, SatError, listing
from sat.model.assembly import parts
from sat.model.registry import mixin_registry
from sat.model.storage import attributes
from sat.model.storage.codec import UnencodableError, decode, encode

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


def stack_recipe(model: Any, name: str) -> Recipe:
    """How to build the model's mixin `name` and add it again."""
    model, own = parts.holder(model, name)
    mixin, entry, chains = model.mixins[own], model._entries.get(own), model._binding.plan.chains.values()
    # Whom it displaces as the stack now stands: mixins that have come and gone since do not count.
    lines = ([*chain.displaced, chain.provider] for chain in chains if chain.provider)
    replaces = {old.owner for line in lines for old, new in pairwise(line) if new.owner == own}
    recipe = recipe_for(type(mixin), *named_arguments(type(mixin), *mixin._constructor_call))
    if entry is not None and entry.state.values:
        recipe["state"] = entry.state.values
    if entry is not None and entry.state.unrecorded:
        recipe["unrecorded"] = recipe.get("unrecorded", {}) | {
            f"its attribute {key}": why for key, why in entry.state.unrecorded.items()
        }
    is_split = model.transformer.parallel_group.size > 1  # each rank may then have tensors of its own
    if not is_split and (tensors := attributes.initial_tensors(mixin)):
        recipe["tensors"] = tensors
    if entry is not None and (derived := attributes.derived_floats(mixin, entry.step, with_tensors=not is_split)):
        recipe["derived"] = derived
    return {"name": name, **recipe, "reinit": bool(entry and entry.reinit), "replaces": sorted(replaces)}


def describe_unrecorded(recipe: Recipe, given: Collection[str] = ()) -> str:
    return listing(f"{name} ({why})" for name, why in dict(recipe.get("unrecorded", {})).items() if name not in given)


def recorded_arguments(recipe: Recipe, place: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        return decode(recipe.get("args", [])), {name: decode(value) for name, value in recipe.get("kwargs", {}).items()}
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise CheckpointError(f"{place}: the arguments of {recipe.get('class')} cannot be read: {error}.") from error


def build_mixin(recipe: Recipe, place: str) -> Any:
    name = recipe["name"]
    by_hand = f"pass it as mixins={{{name!r}: ...}}, and its weights will be loaded into it"
    if unrecorded := describe_unrecorded(recipe):
        raise CheckpointError(
            f"{place} could not record these arguments of the mixin {name!r}: {unrecorded}. Build the "
            f"{recipe['class']} yourself and {by_hand}."
        )
    try:
        cls = mixin_registry.get(recipe["class"], recipe["module"])
    except SatError as error:
        raise CheckpointError(f"{place} needs the mixin {name!r}. {error}") from None
    args, kwargs = recorded_arguments(recipe, place)
    try:
        named_arguments(cls, tuple(args), kwargs)
    except TypeError as error:
        raise CheckpointError(
            f"{place}: {cls.__name__} no longer takes the arguments saved for {name!r} ({error}). "
            f"Build it and {by_hand}."
        ) from None
    try:
        mixin = cls(*args, **kwargs)
    except ConfigError as error:
        raise ConfigError(f"{place}, mixin {name!r}: {error}") from None
    attributes.restore_initial(mixin, recipe.get("tensors", {}), place)
    attributes.restore(mixin, recipe.get("state", {}), place)
    return mixin


def same_construction(a: Any, b: Any) -> bool:
    """Whether two mixins were built by equal calls. Arguments that cannot be recorded are taken to be equal."""
    if type(a).__qualname__ != type(b).__qualname__:
        return False
    calls = [named_arguments(type(x), x._constructor_call[0], x._constructor_call[1], defaults=True) for x in (a, b)]
    recipes = [recipe_for(type(a), *call) for call in calls]
    return all(recipes[0][key] == recipes[1][key] for key in ("args", "kwargs"))


def other_arguments(mixin: Any, recipe: Recipe) -> list[str]:
    """The numbers in the recipe, such as LoRA's alpha, that the mixin was built with other values of. Not dropout."""
    if type(mixin).__qualname__ != recipe["class"]:
        return []
    args, kwargs = mixin._constructor_call
    own = named_arguments(type(mixin), args, kwargs, defaults=True)[1]
    parameters = inspect.signature(type(mixin).__init__).parameters.values()
    saved = {parameter.name: parameter.default for parameter in parameters} | recipe.get("kwargs", {})
    return [
        f"{key}={value!r}"
        for key, value in saved.items()
        if isinstance(value, int | float) and isinstance(own.get(key), int | float)
        if value != own[key] and "dropout" not in key
    ]
