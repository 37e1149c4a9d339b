"""Finds the plain attributes that were changed by hand after a module was built, so that a checkpoint can keep them.

An example is `mixin.strength = 8.0`, which is in neither the config nor the state dict. Loading runs the constructors
again, and then each mixin's `attach` and `reinit`. So each module keeps a snapshot of itself as it was built, and each
of those later steps keeps a `Step` with what it assigned. Whatever differs from these was changed by hand.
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

from sat.errors import CheckpointError
from sat.hooks.points import HOOK_POINTS
from sat.model.recording.arguments import UnencodableError, decode, encode
from sat.model.recording.snapshots import (
    HOOKS,
    Child,
    LargeTensor,
    ModuleSnapshot,
    differences,
    kind_of,
    sketch_of,
    snapshot_of,
)
from sat.model.weak_refs import Token
from sat.torch_private import forward_hooks, pytree

#: The attributes in which a module keeps its snapshot from when it was built, and its key in `Step.changes`.
_AS_BUILT, _TOKEN = "_as_built", "_step_token"
#: The attribute in which a mixin keeps the names of its attributes that a hook was the last to assign.
_SET_BY_HOOKS = "_set_by_hooks"
#: A checkpoint's limits for all the changed values together, and for all the plain tensors that constructors made.
_MAX_JSON_BYTES, _MAX_INITIAL_BYTES = 16 << 20, 1 << 20
_DATA = (numbers.Real, str, type(None), torch.Tensor)
#: Stands in a `Step` for an attribute that it deleted.
_DELETED = "<deleted>"


@dataclass
class Step:
    """Records the attributes that one step of building a model, such as adding a mixin, assigned in its modules."""

    #: Keyed by a token and not by the module, which may be the model that holds this step: that would be a cycle.
    changes: dict[Token, ModuleSnapshot] = field(default_factory=dict)
    order: int = field(default_factory=itertools.count().__next__)

    def changes_in(self, module: nn.Module) -> ModuleSnapshot:
        """Return the attributes that this step assigned in `module`, with their values."""
        return self.changes.get(vars(module).get(_TOKEN), {})  # type: ignore[arg-type]

    def note(self, module: nn.Module, names: Iterable[str], snapshot: ModuleSnapshot) -> None:
        """Record that this step gave the attributes `names` of `module` the values that they have in `snapshot`."""
        token = vars(module).setdefault(_TOKEN, Token())
        self.changes.setdefault(token, {}).update({name: snapshot.get(name, _DELETED) for name in names})


@dataclass
class Changes:
    """Lists the attributes that were changed by hand. A key is a module's path, a dot and the attribute's name."""

    #: The new values, as JSON.
    values: dict[str, Any] = field(default_factory=dict)
    #: The changes that JSON cannot hold, each with a phrase for messages, such as "now a function".
    unrecorded: dict[str, str] = field(default_factory=dict)
    #: The paths of the modules that have had torch forward hooks added.
    hooked: list[str] = field(default_factory=list)
    json_bytes: int = 0

    def names(self) -> list[str]:
        return [*self.values, *self.unrecorded]


def remember_as_built(root: nn.Module) -> None:
    """Store on each module in `root` a snapshot of its present attributes, unless it has one from earlier."""
    for module in root.modules():
        if _AS_BUILT not in vars(module):
            vars(module)[_AS_BUILT] = snapshot_of(module)


def rebuilt(module: nn.Module) -> None:
    """Take a module's present attributes as those that it was built with, because loading will build it so."""
    vars(module)[_AS_BUILT] = snapshot_of(module)


def remembering(constructor: Callable[..., None]) -> Callable[..., None]:
    """Wrap a mixin's `__init__` so that it calls `remember_as_built` at its end, if it is the outermost constructor."""

    @functools.wraps(constructor)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)
        if type(self).__init__ is wrapper and "_modules" in vars(self):
            remember_as_built(self)

    return wrapper


def is_remembering(constructor: Callable[..., None]) -> bool:
    """Return whether `remembering` is the outermost wrapper of this constructor."""
    return getattr(getattr(constructor, "__code__", None), "co_qualname", "") == "remembering.<locals>.wrapper"


def note_assignment(mixin: nn.Module, name: str) -> None:
    """Record whether the assignment to `mixin.<name>` that is under way comes from inside a hook.

    That tells an activation which a hook has stashed, and which is not saved, from a steering vector that the user has
    set.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name not in HOOK_POINTS:
        frame = frame.f_back
    names = vars(mixin).get(_SET_BY_HOOKS, frozenset())
    is_in_hook = frame is not None
    if is_in_hook and name not in names:
        vars(mixin)[_SET_BY_HOOKS] = names | {name}
    elif not is_in_hook and name in names:
        vars(mixin)[_SET_BY_HOOKS] = names - {name}


def was_built_with(module: nn.Module, name: str) -> bool:
    """Return whether the module had the attribute `name` when its constructor returned."""
    return name in vars(module).get(_AS_BUILT, ())


def was_set_by_hook(module: nn.Module, name: str) -> bool:
    """Return whether the last assignment to a mixin's attribute `name` came from inside a hook."""
    return name in vars(module).get(_SET_BY_HOOKS, ())


@contextmanager
def recording(root: nn.Module, step: Step) -> Iterator[None]:
    """Record in `step` every attribute of the modules in `root` that the `with` block assigns or deletes."""
    before = {module: vars(module) | module._modules for module in root.modules()}
    hook_counts = {module: sum(map(len, forward_hooks(module))) for module in before}
    yield
    for module, old in before.items():
        new = vars(module) | module._modules
        assigned = [name for name in old | new if old.get(name, _DELETED) is not new.get(name, _DELETED)]
        if sum(map(len, forward_hooks(module))) != hook_counts[module]:
            assigned.append(HOOKS)
        if assigned:
            step.note(module, assigned, snapshot_of(module))


def accept(root: nn.Module, step: Step, steps: Iterable[Step] = ()) -> None:
    """Attribute to `step` every change in `root` that the earlier `steps` do not explain.

    Such changes then no longer count as made by hand, since loading will repeat them.
    """
    remember_as_built(root)
    for module, _, expected in _expected_snapshots(root, steps):
        snapshot = snapshot_of(module)
        if changed := differences(expected, snapshot):
            step.note(module, changed, snapshot)


def forget(mixin: nn.Module, step: Step, keep: Collection[str]) -> None:
    """Fold what `step` did inside a deleted mixin into its as-built snapshots, before the step is dropped.

    The attributes in `keep` are left out, so that they still count as changed by hand if the mixin is added again.
    """
    for path, module in mixin.named_modules():
        if _AS_BUILT in vars(module):
            changes = {name: value for name, value in step.changes_in(module).items() if _key(path, name) not in keep}
            vars(module)[_AS_BUILT] = _with_changes(vars(module)[_AS_BUILT], changes)


def changed(root: nn.Module, steps: Iterable[Step] = (), skip: Collection[nn.Module] = ()) -> Changes:
    """Find what was changed by hand in `root`: all that building its modules and repeating `steps` would not give."""
    found = Changes()
    for module, path, expected in _expected_snapshots(root, steps):
        if module in skip:
            continue
        snapshot = snapshot_of(module)
        # The manifest and the config already say which mixins and how many layers there are.
        is_described_elsewhere = path.rpartition(".")[2] in ("mixins", "layers") and _is_container(module)
        for name in differences(expected, snapshot):
            if name == HOOKS:
                if snapshot[HOOKS] > expected[HOOKS]:
                    found.hooked.append(path or type(root).__name__)
            elif not is_described_elsewhere:
                _add_change(found, _key(path, name), module, name, expected, snapshot)
    return found


def reset(root: nn.Module, steps: Iterable[Step] = (), skip: Collection[nn.Module] = ()) -> None:
    """Undo the changes made by hand in `root` to attributes that held numbers, strings or small tensors."""
    for module, _, expected in list(_expected_snapshots(root, steps)):
        if module in skip:
            continue
        for name in differences(expected, snapshot_of(module)):
            if name not in expected or name not in vars(module):
                continue
            if all(isinstance(leaf, _DATA) for leaf in pytree.tree_leaves(expected[name])):
                device = getattr(vars(module)[name], "device", None)
                vars(module)[name] = _on_device(copy.deepcopy(expected[name]), device)


def initial_tensors(root: nn.Module, skip: Collection[nn.Module] = ()) -> dict[str, Any]:
    """Return, as JSON, the tensors that constructors stored as plain attributes and not as parameters or buffers.

    They may have been drawn at random, so a checkpoint must keep them. Past a size limit it keeps only a sketch of
    each, from which loading can tell whether the constructor made the same tensor again.
    """
    found, room = {}, _MAX_INITIAL_BYTES
    for path, module in root.named_modules():
        if module in skip:
            continue
        for name, value in vars(module).get(_AS_BUILT, {}).items():
            if isinstance(value, LargeTensor):
                found[_key(path, name)] = value.sketch
            elif type(value) is torch.Tensor and not value.is_meta and value.layout is torch.strided:
                room -= value.nbytes
                found[_key(path, name)] = encode(value) if room >= 0 else sketch_of(value)
    return found


def restore_initial(root: nn.Module, tensors: Mapping[str, Any], place: str) -> None:
    """Restore the tensors that `initial_tensors` recorded. `place` names the checkpoint in errors.

    A tensor of which only a sketch was kept cannot be restored, so this raises if the constructor drew other values.
    """
    modules = dict(root.named_modules(remove_duplicate=False))
    for key, content in tensors.items():
        path, _, name = key.rpartition(".")
        built = vars(modules[path]).get(name) if path in modules else None
        if type(built) is not torch.Tensor or built.is_meta:
            continue
        if not (isinstance(content, dict) and "shape" in content):
            restore(root, {key: content}, place, keep_shapes=True)
            module = modules[path]
            vars(module)[_AS_BUILT] = vars(module).get(_AS_BUILT, {}) | {name: snapshot_of(module).get(name)}
            continue
        sketch = sketch_of(built)
        pairs = zip(sketch["values"], content.get("values", ()), strict=False)
        if sketch["shape"] == content["shape"] and not all(math.isclose(*pair, abs_tol=1e-3) for pair in pairs):
            raise CheckpointError(
                f"{place} could not record {key}: it is large, its constructor draws it at random, and it is neither a "
                "parameter nor a buffer. Build it with the seed that it had, and pass that mixin in mixins=."
            )


def derived_floats(mixin: nn.Module, step: Step, with_tensors: bool) -> dict[str, Any]:
    """Return, as JSON, the floats that a mixin's `attach` and `reinit` set on it, and with `with_tensors` the tensors.

    They may have been computed from weights that have trained since, so running those methods again would give others.
    Integers are left to be computed again: they are mostly sizes, which depend on the number of ranks.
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
    """Set recorded attributes on the modules in `root`, skipping the modules that it lacks.

    `values` maps "path.attribute" to JSON, and `place` names the checkpoint in errors. A tensor goes to `device`, or
    else to the device of the one that it replaces. With `keep_shapes`, it replaces only a tensor of its own shape.
    """
    modules = dict(root.named_modules(remove_duplicate=False))
    for key, content in values.items():
        path, _, name = key.rpartition(".")
        if path not in modules:  # this module was not loaded
            continue
        module = modules[path]
        try:
            value = decode(content)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise CheckpointError(f"{place}: the value of {key} cannot be read: {error}.") from error
        old = vars(module).get(name)
        is_plain = name not in vars(module) or name in snapshot_of(module)
        if not is_plain or name.startswith("__") or name in module._modules or name in module._parameters:
            continue
        if keep_shapes and getattr(old, "shape", None) != getattr(value, "shape", None):
            continue
        vars(module)[name] = _on_device(value, device or getattr(old, "device", None))


def restore_recipe(mixin: nn.Module, recipe: Mapping[str, Any], place: str) -> None:
    """Restore the attributes that a recipe records on a mixin that is already in a model."""
    restore_initial(mixin, recipe.get("tensors", {}), place)
    restore(mixin, recipe.get("state", {}), place)
    restore(mixin, recipe.get("derived", {}), place, keep_shapes=True)


def is_transient(root: nn.Module, key: str) -> bool:
    """Return whether the attribute `key` may be lost: its module lists it in `transient`, or is not in `root`."""
    path, _, name = key.rpartition(".")
    module = dict(root.named_modules(remove_duplicate=False)).get(path)
    return module is None or name in getattr(module, "transient", ())


def _add_change(
    found: Changes, key: str, module: nn.Module, name: str, expected: ModuleSnapshot, snapshot: ModuleSnapshot
) -> None:
    """Add one changed attribute to `found`, unless it cannot affect what the model computes."""
    # The module's code can hardly read an attribute that it was built without, unless that hides one of its class.
    is_read = name in expected or hasattr(type(module), name) or _is_container(module)
    if name not in snapshot:
        if not name.startswith("_"):
            found.unrecorded[key] = "deleted"
    elif isinstance(snapshot[name], Child) or isinstance(expected.get(name), Child):
        if is_read:
            found.unrecorded[key] = f"now a {snapshot[name].kind}" if isinstance(snapshot[name], Child) else "removed"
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


def _expected_snapshots(root: nn.Module, steps: Iterable[Step]) -> Iterator[tuple[nn.Module, str, ModuleSnapshot]]:
    """Yield each module with its path and the snapshot that building it and repeating `steps` would give."""
    steps = sorted(steps, key=lambda step: step.order)
    for path, module in root.named_modules():
        expected = vars(module).get(_AS_BUILT)
        if expected is None:  # the user inserted this module, so it has no snapshot
            expected = _assumed_snapshot(module, is_root=not path)
        for step in steps:
            expected = _with_changes(expected, step.changes_in(module))
        yield module, path, expected


def _assumed_snapshot(module: nn.Module, is_root: bool) -> ModuleSnapshot:
    """Make up an as-built snapshot for a module that was put into the model by hand, and so has none.

    Loading builds the module that it replaced, so every attribute must count as changed, and be restored.
    """
    snapshot = snapshot_of(module)
    if kind_of(module) in ("linear layer", "embedding") or is_root:
        return snapshot | {HOOKS: 0}
    return {name: value if isinstance(value, Child) or name == HOOKS else _DELETED for name, value in snapshot.items()}


def _with_changes(snapshot: ModuleSnapshot, changes: ModuleSnapshot) -> ModuleSnapshot:
    return {
        name: value for name, value in (snapshot | changes).items() if name not in changes or not _is_deleted(value)
    }


def _key(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _is_deleted(value: Any) -> bool:
    return isinstance(value, str) and value == _DELETED


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)


def _on_device(value: Any, device: torch.device | None) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def _is_activation(module: nn.Module, name: str, built: Any) -> bool:
    """Return whether an attribute holds activations that a forward pass left behind, which are not worth saving.

    A vector that a hook keeps, such as a running mean, is state and not an activation.
    """
    value = vars(module)[name]
    tensors = [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    is_mixin = hasattr(module, "constructor_call")
    if not is_mixin or not (isinstance(value, torch.Tensor) or was_set_by_hook(module, name)):
        # A `grad_fn` is the only sign that a forward pass set it.
        return any(tensor.grad_fn is not None for tensor in tensors)
    keeps_shape = isinstance(built, torch.Tensor) and getattr(value, "shape", None) == built.shape
    is_batch = any(tensor.squeeze().dim() > 1 or tensor.grad_fn is not None for tensor in tensors)
    return was_set_by_hook(module, name) and is_batch and not keeps_shape
