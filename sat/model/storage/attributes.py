"""Finds the plain attributes that were changed after a module was built, so that a checkpoint can restore them.

Loading runs the constructors again, and each mixin's `attach` and `reinit`. So each module remembers how it was when
it was built, and each of those later steps remembers what it did. Whatever else differs was changed by hand.
"""

import functools
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from sat.errors import CheckpointError
from sat.model.storage.codec import UnencodableError, decode, encode
from sat.model.storage.module_views import HOOKS, Child, View, differences, kind_of, view_of

_AS_BUILT = "_as_built"
_MAX_JSON_BYTES = 4 << 20
#: Stands in a `Step` for an attribute that it deleted.
_DELETED = "<deleted>"


@dataclass
class Step:
    """What a step that loading repeats, such as adding a mixin, changed in modules that were built before it."""

    changes: dict[nn.Module, View] = field(default_factory=dict)
    order: int = field(default_factory=itertools.count().__next__)


@dataclass
class Changes:
    """What was changed by hand. A key is a module's path, a dot and the attribute's name."""

    #: The new values, as JSON.
    values: dict[str, Any] = field(default_factory=dict)
    #: For those that JSON cannot hold, what they are now.
    unrecorded: dict[str, str] = field(default_factory=dict)
    #: The paths of the modules that have had torch forward hooks added.
    hooked: list[str] = field(default_factory=list)

    def names(self) -> list[str]:
        return [*self.values, *self.unrecorded]


def remember_as_built(root: nn.Module) -> None:
    """Remember how the modules in `root` are now, unless that is known from earlier."""
    for module in root.modules():
        if _AS_BUILT not in vars(module):
            vars(module)[_AS_BUILT] = view_of(module)


def remembering(constructor: Callable[..., None]) -> Callable[..., None]:
    """A mixin's `__init__` that ends by remembering the mixin as built, unless a subclass has yet to go on."""

    @functools.wraps(constructor)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        if type(self).__init__ is wrapper and "_modules" in vars(self):
            remember_as_built(self)

    return wrapper


@contextmanager
def recording(root: nn.Module, step: Step) -> Iterator[None]:
    """Note in `step` the attributes of `root`'s modules that the block assigns."""
    before = {module: vars(module) | module._modules for module in root.modules()}
    hook_counts = {module: len(module._forward_hooks) + len(module._forward_pre_hooks) for module in before}
    yield
    for module, old in before.items():
        new = vars(module) | module._modules
        assigned = [name for name in old | new if old.get(name, _DELETED) is not new.get(name, _DELETED)]
        if len(module._forward_hooks) + len(module._forward_pre_hooks) != hook_counts[module]:
            assigned.append(HOOKS)
        if assigned:
            view = view_of(module)
            step.changes.setdefault(module, {}).update({name: view.get(name, _DELETED) for name in assigned})


def accept(root: nn.Module, step: Step, steps: Iterable[Step] = ()) -> None:
    """Count all that has changed in `root` so far as the work of `step`. `steps` are those before it."""
    remember_as_built(root)
    for module, _, expected in _expectations(root, steps):
        view = view_of(module)
        if changed := differences(expected, view):
            step.changes.setdefault(module, {}).update({name: view.get(name, _DELETED) for name in changed})


def forget(mixin: nn.Module, step: Step, keep: Collection[str]) -> None:
    """Treat what `step` did inside a deleted mixin as a part of building it, but for the changes named in `keep`."""
    for path, module in mixin.named_modules():
        if module in step.changes and _AS_BUILT in vars(module):
            changes = {name: value for name, value in step.changes[module].items() if _key(path, name) not in keep}
            vars(module)[_AS_BUILT] = _applied(vars(module)[_AS_BUILT], changes)


def changed(root: nn.Module, steps: Iterable[Step] = (), skip: Collection[nn.Module] = ()) -> Changes:
    """How `root` and the modules in it differ from what building them and repeating `steps` would give."""
    found = Changes()
    for module, path, expected in _expectations(root, steps):
        if module in skip:
            continue
        view = view_of(module)
        for name in differences(expected, view):
            if name == HOOKS:
                found.hooked += [path or type(root).__name__] if view[HOOKS] > expected[HOOKS] else []
            elif path.rpartition(".")[2] not in ("mixins", "layers") or not _is_container(module):
                _note(found, _key(path, name), module, name, expected, view)
    return found


def initial_tensors(root: nn.Module) -> dict[str, Any]:
    """The small tensors that a constructor made, and that are neither parameters nor buffers. They may be random."""
    return {
        _key(path, name): encode(value)
        for path, module in root.named_modules()
        for name, value in vars(module).get(_AS_BUILT, {}).items()
        if type(value) is torch.Tensor and not value.is_meta and value.layout is torch.strided
    }


def derived_floats(mixin: nn.Module, step: Step, with_tensors: bool) -> dict[str, Any]:
    """The floats that adding the mixin set on it. They may come from weights that have trained since.

    Whole numbers are left to be worked out again: they are mostly sizes, which depend on the number of ranks.
    """
    found = {}
    for path, module in mixin.named_modules():
        for name, value in step.changes.get(module, {}).items():
            is_tensor = type(value) is torch.Tensor and value.is_floating_point() and not value.is_meta
            if type(value) is float or (with_tensors and is_tensor):
                found[_key(path, name)] = encode(value)
    return found


def restore(
    root: nn.Module,
    values: Mapping[str, Any],
    place: str,
    device: torch.device | None = None,
    *,
    keep_shapes: bool = False,
    as_built: bool = False,
) -> None:
    """Set the attributes of the modules that `root` has. A tensor goes to `device`, or else to the old one's.

    With `keep_shapes`, a tensor replaces only one of its own shape. `as_built` takes the values for the constructor's.
    """
    modules = dict(root.named_modules(remove_duplicate=False))
    for key, content in values.items():
        path, _, name = key.rpartition(".")
        if path not in modules:  # it was left out
            continue
        module = modules[path]
        try:
            value = decode(content)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise CheckpointError(f"{place}: the value of {key} cannot be read: {error}.") from error
        old = vars(module).get(name)
        is_plain = name not in vars(module) or name in view_of(module)
        if not is_plain or name.startswith("__") or name in module._modules or name in module._parameters:
            continue
        if keep_shapes and getattr(old, "shape", None) != getattr(value, "shape", None):
            continue
        target = device or getattr(old, "device", None)
        vars(module)[name] = _pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(target), value)  # noqa: B023
        if as_built and _AS_BUILT in vars(module):
            vars(module)[_AS_BUILT] = vars(module)[_AS_BUILT] | {name: view_of(module)[name]}


def is_transient(root: nn.Module, key: str) -> bool:
    """Whether the module says that this attribute need not be saved. One that `root` lacks need not."""
    path, _, name = key.rpartition(".")
    module = dict(root.named_modules(remove_duplicate=False)).get(path)
    return module is None or name in getattr(module, "transient", ())


def _note(found: Changes, key: str, module: nn.Module, name: str, expected: View, view: View) -> None:
    """Add one changed attribute, unless it cannot change what the model computes."""
    is_read = name in expected or hasattr(type(module), name) or _is_container(module)
    if name not in view:
        if not name.startswith("_"):
            found.unrecorded[key] = "deleted"
    elif isinstance(view[name], Child) or isinstance(expected.get(name), Child):
        if is_read:
            found.unrecorded[key] = f"now a {view[name].kind}" if isinstance(view[name], Child) else "removed"
    elif not _has_activations(vars(module)[name]):
        try:
            content = encode(vars(module)[name])
            if len(json.dumps(content)) > _MAX_JSON_BYTES:
                raise UnencodableError(f"more than {_MAX_JSON_BYTES >> 20} MiB")
            found.values[key] = content
        except (UnencodableError, RecursionError) as error:
            if is_read:
                found.unrecorded[key] = f"now {error}"


def _expectations(root: nn.Module, steps: Iterable[Step]) -> Iterator[tuple[nn.Module, str, View]]:
    """Each module with its path, and with the view that building it and repeating `steps` would give."""
    steps = sorted(steps, key=lambda step: step.order)
    for path, module in root.named_modules():
        expected = vars(module).get(_AS_BUILT)
        if expected is None:  # put in by hand
            expected = _stand_in(module, is_root=not path)
        for step in steps:
            expected = _applied(expected, step.changes.get(module, {}))
        yield module, path, expected


def _stand_in(module: nn.Module, is_root: bool) -> View:
    """For a module that took another's place. Loading builds that other, so any attribute may need restoring."""
    view = view_of(module)
    if kind_of(module) in ("linear layer", "embedding") or is_root:
        return view | {HOOKS: 0}
    return {name: value if isinstance(value, Child) or name == HOOKS else _DELETED for name, value in view.items()}


def _applied(view: View, changes: View) -> View:
    return {name: value for name, value in (view | changes).items() if name not in changes or not _is_deleted(value)}


def _key(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _is_deleted(value: Any) -> bool:
    return isinstance(value, str) and value == _DELETED


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)


def _has_activations(value: Any) -> bool:
    """Whether a forward pass left this behind, which its place in the autograd graph shows."""
    return any(isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None for leaf in _pytree.tree_leaves(value))
