"""A model's plain attributes in a run. Those set by hand tell one model from another; those a hook set are state.

A key is a module's path, a dot and the attribute's name.
"""

from collections.abc import Mapping
from typing import Any

import xxhash
from torch import nn

from sat.checkpoint.manifest import Manifest
from sat.model import mixin_stack
from sat.model.base_model import BaseModel
from sat.model.mixin import BaseMixin
from sat.model.mixin_stack import key_prefix
from sat.model.pretrained import saving
from sat.model.recording import attributes
from sat.training.comparable import comparable, names_in_code
from sat.training.records.secrets import without_secrets

#: A task writes these into the model. The fingerprint of the data has them.
FROM_THE_DATA = ("label_names", "response_prefix")


def set_by_hand(model: BaseModel) -> dict[str, Any]:
    """The attributes that a script has given other values than the constructors did, with their present values."""
    keys = [key for key in saving.hand_changes(model).names() if _is_read(*_place(model, key))]
    for name, entry in model.mixin_stack.all_entries().items():
        for key in (key_prefix(name) + own for own in entry.state.names()):  # set before the mixin was added
            if counts(model, key) and (not entry.from_constructor or is_scalar(_value(model, key))):
                keys.append(key)
    return {key: _value(model, key) for key in keys if counts(model, key)}


def counts(model: BaseModel, key: str) -> bool:
    """Whether the attribute can be a part of the model's identity."""
    if attributes.is_transient(model, key):
        return False
    module, name = _place(model, key)
    return name not in FROM_THE_DATA and not attributes.was_set_by_hook(module, name)


def is_scalar(value: Any) -> bool:
    """If so, nothing can have changed it in place."""
    return value is None or isinstance(value, bool | int | float | str)


def hashes_of(values: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: xxhash.xxh3_64_hexdigest(repr(without_secrets(comparable(value))).encode())
        for key, value in values.items()
    }


def take_from_step(model: BaseModel, step: Manifest, place: str) -> None:
    """Give the mixins the attributes that loading the step would: its values, or else those they were built with.

    What no checkpoint can hold stays as it is.
    """
    changes, mixins = saving.hand_changes(model), model.named_mixins()
    outdated = [key for key in changes.values if key not in step.attributes and "mixins" in key.split(".")]
    for key in outdated:
        _reset(model, key)
    left = set(changes.names()) - set(outdated)
    for recipe in (recipe for recipe in step.mixins if recipe["name"] in mixins):
        prefix, recorded = key_prefix(recipe["name"]), {}
        for kind in ("tensors", "state", "derived"):
            recorded[kind] = {key: value for key, value in recipe.get(kind, {}).items() if prefix + key not in left}
        attributes.restore_recipe(mixins[recipe["name"]], recorded, place)
    attributes.restore(model, step.attributes, place)


def _reset(model: BaseModel, key: str) -> None:
    """Put one attribute back as it was built. One that a hook made goes."""
    module, name = _place(model, key)
    if attributes.was_built_with(module, name):
        others = {other: value for other, value in vars(module).items() if other != name}
        attributes.reset(module, mixin_stack.steps_of(model), skip=set(module.modules()) - {module})
        vars(module).update(others)
    elif attributes.was_set_by_hook(module, name):
        del vars(module)[name]


def _is_read(module: nn.Module, name: str) -> bool:
    """An attribute that an engine or a pass has only left on the module is not."""
    if attributes.was_built_with(module, name) or hasattr(type(module), name):
        return True
    return isinstance(module, BaseMixin) and name in names_in_code([type(module)])


def _place(model: BaseModel, key: str) -> tuple[nn.Module, str]:
    path, _, name = key.rpartition(".")
    return model.get_submodule(path), name


def _value(model: BaseModel, key: str) -> Any:
    module, name = _place(model, key)
    return getattr(module, name, None)
