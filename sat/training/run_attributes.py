"""How a model's plain attributes and its constructors' arguments count when a run resumes.

An attribute that a script has set, such as a steering strength, is part of the model's identity. One that a hook has
set is training state, which resuming restores. A key here is a module's path, a dot, and the attribute's name.
"""

import argparse
import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import xxhash
from torch import nn

from sat.checkpoint.lazy_tensor import LazyTensor, as_bytes
from sat.checkpoint.manifest import Manifest
from sat.config import Config
from sat.model import mixin_stack
from sat.model.base_model import BaseModel
from sat.model.mixin import BaseMixin
from sat.model.mixin_stack import key_prefix
from sat.model.pretrained import saving
from sat.model.recording import attributes
from sat.model.recording.arguments import UnencodableError, encode, names_in_function
from sat.training.run_folder import without_secrets

#: A task writes these into the model. They are compared as part of the data's fingerprint, not the model's.
FROM_THE_DATA = ("label_names", "response_prefix")
_MAX_DEPTH = 16


def set_by_hand(model: BaseModel) -> dict[str, Any]:
    """Return the attributes that a script has changed since the constructors ran, with their present values."""
    keys = [key for key in saving.hand_changes(model).names() if _is_used(*_module_and_name(model, key))]
    for name, entry in model.mixin_stack.all_entries().items():
        for attribute in entry.state.names():  # these were set before the mixin was added
            key = key_prefix(name) + attribute
            if identifies(model, key) and (not entry.from_constructor or is_scalar(_value(model, key))):
                keys.append(key)
    return {key: _value(model, key) for key in keys if identifies(model, key)}


def identifies(model: BaseModel, key: str) -> bool:
    """Return whether an attribute counts towards the model's identity. Transient ones and hooks' state do not."""
    if attributes.is_transient(model, key):
        return False
    module, name = _module_and_name(model, key)
    if isinstance(module, BaseMixin) and name in module.state_before_attach():  # the weights show it
        return False
    return name not in FROM_THE_DATA and not attributes.was_set_by_hook(module, name)


def is_scalar(value: Any) -> bool:
    """Return whether the value is None, a number or a string, which nothing can have changed in place."""
    return value is None or isinstance(value, bool | int | float | str)


def hashes_of(values: Mapping[str, Any]) -> dict[str, str]:
    """Return a hash of each value's `comparable` form, with secrets left out."""
    return {
        key: xxhash.xxh3_64_hexdigest(repr(without_secrets(comparable(value))).encode())
        for key, value in values.items()
    }


def restore_from_step(model: BaseModel, step: Manifest, place: str) -> None:
    """Set the attributes of a model that was passed to a resumed run as loading the step would have set them.

    A mixin's attribute gets the step's value, or else the one that it was built with. One that no checkpoint can hold
    stays as it is. `place` names the checkpoint in errors.
    """
    changes, mixins = saving.hand_changes(model), model.named_mixins()
    outdated = [key for key in changes.values if key not in step.attributes and "mixins" in key.split(".")]
    for key in outdated:
        _reset(model, key)
    kept = set(changes.names()) - set(outdated)
    for recipe in step.mixins:
        if recipe["name"] not in mixins:
            continue
        prefix, recorded = key_prefix(recipe["name"]), {}
        for kind in ("tensors", "state", "derived"):
            recorded[kind] = {key: value for key, value in recipe.get(kind, {}).items() if prefix + key not in kept}
        attributes.restore_recipe(mixins[recipe["name"]], recorded, place)
    attributes.restore(model, step.attributes, place)


def _reset(model: BaseModel, key: str) -> None:
    """Give one attribute the value that it was built with, or delete it if a hook created it."""
    module, name = _module_and_name(model, key)
    if attributes.was_built_with(module, name):
        others = {other: value for other, value in vars(module).items() if other != name}
        attributes.reset(module, mixin_stack.steps_of(model), skip=set(module.modules()) - {module})
        vars(module).update(others)
    elif attributes.was_set_by_hook(module, name):
        del vars(module)[name]


def _is_used(module: nn.Module, name: str) -> bool:
    """Return whether the module's own code may read the attribute, and it was not just left there by an engine."""
    if attributes.was_built_with(module, name) or hasattr(type(module), name):
        return True
    return isinstance(module, BaseMixin) and name in names_in_code([type(module)])


def _module_and_name(model: BaseModel, key: str) -> tuple[nn.Module, str]:
    path, _, name = key.rpartition(".")
    return model.get_submodule(path), name


def _value(model: BaseModel, key: str) -> Any:
    module, name = _module_and_name(model, key)
    return getattr(module, name, None)


# Values as JSON that can be compared


def comparable(value: Any, depth: int = 0) -> Any:
    """Turn an argument or an attribute into JSON that another start of the same script would give too.

    Data is represented by its value, a function or a class by its qualified name, and any other object by its class.
    """
    if depth > _MAX_DEPTH:  # the value may contain itself
        return "..."
    if isinstance(value, list | tuple):  # a YAML file has only lists
        return [comparable(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {str(comparable(key, depth + 1)): comparable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, functools.partial):
        return comparable([value.func, value.args, value.keywords], depth + 1)
    if type(value) is torch.Tensor and not value.is_meta and value.layout is torch.strided:
        return f"the tensor {tensor_hash(value.detach())}"
    if is_settings_object(value) or isinstance(value, torch.device | nn.Parameter):
        return f"a {type(value).__name__}"
    try:
        return encode(value)
    except UnencodableError:
        if inspect.isroutine(value) or inspect.isclass(value):
            return getattr(value, "__qualname__", "a function")
        return f"a {type(value).__name__}"


def is_settings_object(value: Any) -> bool:
    """Return whether the value may hold a whole script's flags, of which only some say what a model computes."""
    return isinstance(value, argparse.Namespace | Config)


def tensor_hash(values: torch.Tensor) -> str:
    """Hash a tensor's shape and values. The hash is the same in every floating-point dtype that holds those values."""
    state, lazy = xxhash.xxh3_64(repr(tuple(values.shape)).encode()), LazyTensor.of(values)
    for box in lazy.blocks():
        block = lazy.fetch(box).cpu()
        state.update(as_bytes(block.float() if block.is_floating_point() else block).numpy().data)
    return state.hexdigest()


def names_in_code(classes: Iterable[type]) -> set[str]:
    """Return every name and string literal in the methods of these classes, leaving out sat's and torch's own.

    It tells which attributes, and which fields of an `args`, a user's class might read.
    """
    names = set()
    for cls in {base for given in classes for base in given.__mro__}:
        if cls.__module__.partition(".")[0] in ("sat", "torch", "builtins"):
            continue
        for member in vars(cls).values():
            function = member.fget if isinstance(member, property) else member
            if callable(function):
                names |= names_in_function(function)
    return names
