"""Finds the mixins of a model that is made of several, where "encoder.lora" names the encoder's mixin "lora"."""

import dataclasses
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sat.model.assembly.stack import Entry
    from sat.model.base_model import BaseModel


def members(model: "BaseModel") -> "dict[str, BaseModel]":
    """The model's parts and then itself, each under the prefix of its keys."""
    return {f"{name}.": getattr(model, name) for name in model._parts} | {"": model}


def runners(model: "BaseModel") -> "list[BaseModel]":
    """The members that have a transformer of their own."""
    return [getattr(model, name) for name in model._parts] or [model]


def holder(model: "BaseModel", name: str) -> "tuple[BaseModel, str]":
    """The member that a mixin's name leads to, and the name there."""
    part, _, rest = name.partition(".") if isinstance(name, str) else ("", "", "")
    return (getattr(model, part), rest) if rest and part in model._parts else (model, name)


def mixins(model: "BaseModel") -> dict[str, Any]:
    """Every member's mixins, in the order that they were added."""
    found = {prefix + name: mixin for prefix, member in members(model).items() for name, mixin in member.mixins.items()}
    order = {name: entry.order for name, entry in entries(model).items()} if model._parts else {}
    return {name: found[name] for name in sorted(found, key=lambda name: order.get(name, 0))}


def entries(model: "BaseModel") -> "dict[str, Entry]":
    """As `model` sees them: a part's own constructor did not add what its composite did."""
    return {
        prefix + name: dataclasses.replace(entry, from_constructor=False)
        if entry.from_composite and not prefix
        else entry
        for prefix, one in members(model).items()
        for name, entry in one._entries.items()
    }


def removed(model: "BaseModel") -> dict[str, bool]:
    found = {prefix + name: spent for prefix, one in members(model).items() for name, spent in one._removed.items()}
    return vars(model).get("_removed_by_composite", {}) | found


def key_prefix(name: str) -> str:
    """What the state-dict keys of the mixin `name` start with."""
    part, dot, own = name.rpartition(".")
    return f"{part}{dot}mixins.{own}."


def within_member(model: "BaseModel", path: str) -> str:
    """A module's path from the member that has it."""
    return holder(model, path)[1]
