"""Finds the plain attributes that were changed after a module was built, so that a checkpoint can restore them.

Loading runs the constructors again, and each mixin's `attach` and `reinit`. So each module remembers how it was when
it was built, and each of those later steps remembers what it did. Whatever else differs was changed by hand.
"""

import copy
import functools
import itertools
import json
import math
import numbers
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from sat.errors import CheckpointError
from sat.hooks.points import HOOK_POINTS
from sat.model.recording.codec import UnencodableError, decode, encode
from sat.model.recording.module_views import HOOKS, Child, LargeTensor, View, differences, kind_of, sketch_of, view_of
from sat.model.weak_refs import Token

_AS_BUILT, _TOKEN = "_as_built", "_step_token"
#: The names of a mixin's attributes that a hook assigned last.
_SET_BY_HOOKS = "_set_by_hooks"
#: For all the changed values together, and for all of a constructor's tensors.
_MAX_JSON_BYTES, _MAX_INITIAL_BYTES = 16 << 20, 1 << 20
_DATA = (numbers.Real, str, type(None), torch.Tensor)
#: Stands in a `Step` for an attribute that it deleted.
_DELETED = "<deleted>"


@dataclass
class Step:
    """What a step that loading repeats, such as adding a mixin, changed in modules that were built before it."""

    #: By a token for each module: the model that holds this step may be one of them.
    changes: dict[Token, View] = field(default_factory=dict)
    order: int = field(default_factory=itertools.count().__next__)

    def changes_in(self, module: nn.Module) -> View:
        return self.changes.get(vars(module).get(_TOKEN), {})  # type: ignore[arg-type]

    def note(self, module: nn.Module, names: Iterable[str], view: View) -> None:
        """Count the values that these attributes have in `view` as this step's work."""
        token = vars(module).setdefault(_TOKEN, Token())
        self.changes.setdefault(token, {}).update({name: view.get(name, _DELETED) for name in names})


@dataclass
class Changes:
    """What was changed by hand. A key is a module's path, a dot and the attribute's name."""

    #: The new values, as JSON.
    values: dict[str, Any] = field(default_factory=dict)
    #: For those that JSON cannot hold, what they are now.
    unrecorded: dict[str, str] = field(default_factory=dict)
    #: The paths of the modules that have had torch forward hooks added.
    hooked: list[str] = field(default_factory=list)
    json_bytes: int = 0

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


def is_remembering(constructor: Callable[..., None]) -> bool:
    return getattr(getattr(constructor, "__code__", None), "co_qualname", "") == "remembering.<locals>.wrapper"


def note_assignment(mixin: nn.Module, name: str) -> None:
    """Remember whether a hook is assigning this attribute. That tells a stashed activation from a steering vector."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name not in HOOK_POINTS:
        frame = frame.f_back
    names = vars(mixin).get(_SET_BY_HOOKS, frozenset())
    if (frame is not None) != (name in names):
        vars(mixin)[_SET_BY_HOOKS] = names ^ {name}


def was_built_with(module: nn.Module, name: str) -> bool:
    """Whether the module had this attribute when it was built."""
    return name in vars(module).get(_AS_BUILT, ())


def was_set_by_hook(module: nn.Module, name: str) -> bool:
    return name in vars(module).get(_SET_BY_HOOKS, ())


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
            step.note(module, assigned, view_of(module))


def accept(root: nn.Module, step: Step, steps: Iterable[Step] = ()) -> None:
    """Count all that has changed in `root` so far as the work of `step`. `steps` are those before it."""
    remember_as_built(root)
    for module, _, expected in _expectations(root, steps):
        view = view_of(module)
        if changed := differences(expected, view):
            step.note(module, changed, view)


def forget(mixin: nn.Module, step: Step, keep: Collection[str]) -> None:
    """Treat what `step` did inside a deleted mixin as a part of building it, but for the changes named in `keep`."""
    for path, module in mixin.named_modules():
        if _AS_BUILT in vars(module):
            changes = {name: value for name, value in step.changes_in(module).items() if _key(path, name) not in keep}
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


def reset(root: nn.Module, steps: Iterable[Step] = (), skip: Collection[nn.Module] = ()) -> None:
    """Put back the numbers, texts and small tensors that were changed by hand."""
    for module, _, expected in list(_expectations(root, steps)):
        for name in differences(expected, view_of(module)) if module not in skip else ():
            built = expected.get(name, Child("absent"))
            is_data = all(isinstance(leaf, _DATA) for leaf in _pytree.tree_leaves(built))
            if name in vars(module) and is_data:
                vars(module)[name] = _placed(copy.deepcopy(built), getattr(vars(module)[name], "device", None))


def initial_tensors(root: nn.Module, skip: Collection[nn.Module] = ()) -> dict[str, Any]:
    """The tensors that constructors made, and that are neither parameters nor buffers, as JSON. They may be random.

    Past a limit there is only a sketch of each, by which loading can tell whether the constructor made it again.
    """
    found, room = {}, _MAX_INITIAL_BYTES
    for path, module in root.named_modules():
        for name, value in vars(module).get(_AS_BUILT, {}).items() if module not in skip else ():
            if isinstance(value, LargeTensor):
                found[_key(path, name)] = value.sketch
            elif type(value) is torch.Tensor and not value.is_meta and value.layout is torch.strided:
                room -= value.nbytes
                found[_key(path, name)] = encode(value) if room >= 0 else sketch_of(value)
    return found


def restore_initial(root: nn.Module, tensors: Mapping[str, Any], place: str) -> None:
    """Put back what `initial_tensors` gave. Raises if a constructor has drawn other values than a sketch shows."""
    modules = dict(root.named_modules(remove_duplicate=False))
    for key, content in tensors.items():
        path, _, name = key.rpartition(".")
        built = vars(modules[path]).get(name) if path in modules else None
        if type(built) is not torch.Tensor or built.is_meta:
            continue
        if not (isinstance(content, dict) and "shape" in content):
            restore(root, {key: content}, place, keep_shapes=True)
            module = modules[path]
            vars(module)[_AS_BUILT] = vars(module).get(_AS_BUILT, {}) | {name: view_of(module).get(name)}
            continue
        sketch = sketch_of(built)
        pairs = zip(sketch["values"], content.get("values", ()), strict=False)
        if sketch["shape"] == content["shape"] and not all(math.isclose(*pair, abs_tol=1e-3) for pair in pairs):
            raise CheckpointError(
                f"{place} could not record {key}: it is large, its constructor draws it at random, and it is neither a "
                "parameter nor a buffer. Build it with the seed that it had, and pass that mixin in mixins=."
            )


def derived_floats(mixin: nn.Module, step: Step, with_tensors: bool) -> dict[str, Any]:
    """The floats that adding the mixin set on it. They may come from weights that have trained since.

    Whole numbers are left to be worked out again: they are mostly sizes, which depend on the number of ranks.
    """
    found = {}
    for path, module in mixin.named_modules():
        for name, value in step.changes_in(module).items():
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
) -> None:
    """Set the attributes of the modules that `root` has. A tensor goes to `device`, or else to the old one's.

    With `keep_shapes`, a tensor replaces only one of its own shape.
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
        vars(module)[name] = _placed(value, device or getattr(old, "device", None))


def restore_recipe(mixin: nn.Module, recipe: Mapping[str, Any], place: str) -> None:
    """Give a mixin that is in a model already the attributes that its recipe records."""
    restore_initial(mixin, recipe.get("tensors", {}), place)
    restore(mixin, recipe.get("state", {}), place)
    restore(mixin, recipe.get("derived", {}), place, keep_shapes=True)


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
    elif not _is_activation(module, name, expected.get(name)):
        try:
            content = encode(vars(module)[name])
            size = len(json.dumps(content))
            if found.json_bytes + size > _MAX_JSON_BYTES:
                raise UnencodableError(f"past the {_MAX_JSON_BYTES >> 20} MiB that a checkpoint records")
            found.values[key] = content
            found.json_bytes += size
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
            expected = _applied(expected, step.changes_in(module))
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


def _placed(value: Any, device: torch.device | None) -> Any:
    return _pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def _is_activation(module: nn.Module, name: str, built: Any) -> bool:
    """Whether a forward pass left this behind. A vector that a hook keeps, such as a running mean, is state."""
    value = vars(module)[name]
    tensors = [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    if not hasattr(module, "constructor_call") or not (
        isinstance(value, torch.Tensor) or was_set_by_hook(module, name)
    ):
        return any(tensor.grad_fn is not None for tensor in tensors)  # nothing else tells who put it there
    keeps_shape = isinstance(built, torch.Tensor) and getattr(value, "shape", None) == built.shape
    is_batch = any(tensor.squeeze().dim() > 1 or tensor.grad_fn is not None for tensor in tensors)
    return was_set_by_hook(module, name) and is_batch and not keeps_shape
