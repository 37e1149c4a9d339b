"""A recipe is a class's name and its constructor's arguments: enough to build a mixin or a model again."""

import inspect
from collections.abc import Collection
from itertools import pairwise
from typing import Any

from sat.errors import CheckpointError, ConfigError, SatError, listing
from sat.model.recording import attributes
from sat.model.recording.calls import Recipe, named_arguments, recipe_for
from sat.model.recording.codec import decode
from sat.model.registry import mixin_registry


def stack_recipe(model: Any, name: str) -> Recipe:
    """How to build the model's mixin `name` and add it again."""
    model, own = model.holder_of(name)
    mixin, entry = model.mixins[own], model.mixin_stack.entries.get(own)
    chains = model.mixin_stack.binding.plan.chains.values()
    # Whom it displaces as the stack now stands: mixins that have come and gone since do not count.
    lines = ([*chain.displaced, chain.provider] for chain in chains if chain.provider)
    replaces = {old.owner for line in lines for old, new in pairwise(line) if new.owner == own}
    recipe = recipe_for(type(mixin), *named_arguments(type(mixin), *mixin.constructor_call))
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


def other_arguments(mixin: Any, recipe: Recipe) -> list[str]:
    """The numbers in the recipe, such as LoRA's alpha, that the mixin was built with other values of. Not dropout."""
    if type(mixin).__qualname__ != recipe["class"]:
        return []
    args, kwargs = mixin.constructor_call
    own = named_arguments(type(mixin), args, kwargs, defaults=True)[1]
    parameters = inspect.signature(type(mixin).__init__).parameters.values()
    saved = {parameter.name: parameter.default for parameter in parameters} | recipe.get("kwargs", {})
    return [
        f"{key}={value!r}"
        for key, value in saved.items()
        if isinstance(value, int | float) and isinstance(own.get(key), int | float)
        if value != own[key] and "dropout" not in key
    ]
