"""Undoable changes to a model's modules.

A mixin makes its changes through an `Editor`, which records them in a `Journal`, so that `del_mixin` can undo them. A
`Snapshot` restores the whole model if adding or deleting a mixin fails halfway.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn

from sat.errors import MixinError, did_you_mean
from sat.model.weak_refs import Weak


class Bookkeeping:
    """The base class of helper objects that a module holds, and whose state a `Snapshot` of that module includes."""


@dataclass
class Replacement:
    """A record that the module `old` at `path` was replaced by `new`."""

    path: str
    old: nn.Module
    new: nn.Module


class Setting:
    """A record that a module's attribute was changed, with its previous value."""

    def __init__(self, module: nn.Module, attribute: str, old: Any) -> None:
        self._module, self.attribute, self.old = Weak(module), attribute, old

    @property
    def module(self) -> nn.Module:
        """The module whose attribute was changed, or an empty stand-in if that module has since been freed."""
        module = self._module()
        return nn.Module() if module is None else module


@dataclass
class Journal:
    """The changes that one mixin made through its `Editor`, kept so that deleting the mixin can undo them."""

    replacements: list[Replacement] = field(default_factory=list)
    settings: list[Setting] = field(default_factory=list)
    #: Each parameter that was frozen, paired with whether it was trainable before.
    frozen: list[tuple[nn.Parameter, bool]] = field(default_factory=list)

    def added_modules(self) -> list[nn.Module]:
        """Return the new modules that the mixin put into the model, without the original modules that they wrap."""
        return [module for edit in self.replacements for module in set(edit.new.modules()) - set(edit.old.modules())]

    def undo(self, model: nn.Module, name: str, later: dict[str, "Journal"], others: Iterable["Journal"]) -> None:
        """Undo the changes of the mixin `name`, or raise if a later mixin has wrapped one of its modules.

        `later` has the journals of the mixins that were added after it, and `others` those of all other mixins.
        """
        self._restore_modules(model, name, later)
        self._restore_attributes(later.values())
        self._unfreeze(others)

    def _restore_modules(self, model: nn.Module, name: str, later: dict[str, "Journal"]) -> None:
        for own in self.replacements:
            for other, journal in later.items():
                if any(_overlap(own.path, edit.path) for edit in journal.replacements):
                    raise MixinError(
                        f"Cannot delete {name!r}: {other!r} has since wrapped {own.path}. Delete {other!r} first."
                    )
        for own in reversed(self.replacements):
            if model.get_submodule(own.path) is not own.new:
                raise MixinError(
                    f"Cannot delete {name!r}: its module at {own.path} was replaced by hand. Put it back first."
                )
            model.set_submodule(own.path, own.old.train(own.new.training))

    def _restore_attributes(self, later: Iterable["Journal"]) -> None:
        next_changes: dict[tuple[int, str], Setting] = {}
        for journal in later:
            for setting in journal.settings:
                next_changes.setdefault((id(setting.module), setting.attribute), setting)
        for setting in reversed(self.settings):
            next_change = next_changes.get((id(setting.module), setting.attribute))
            if next_change is None:
                setattr(setting.module, setting.attribute, setting.old)
            else:  # the later mixin's value stays, and deleting that mixin will restore the original
                next_change.old = setting.old

    def _unfreeze(self, others: Iterable["Journal"]) -> None:
        also_frozen_by: dict[int, tuple[Journal, int]] = {}
        for journal in others:
            for index, (parameter, _) in enumerate(journal.frozen):
                also_frozen_by.setdefault(id(parameter), (journal, index))
        for parameter, was_trainable in self.frozen:
            if id(parameter) in also_frozen_by:  # it stays frozen until that mixin is deleted too
                journal, index = also_frozen_by[id(parameter)]
                journal.frozen[index] = (parameter, was_trainable or journal.frozen[index][1])
            else:
                parameter.requires_grad_(was_trainable)


class Editor:
    """Changes a model's modules on behalf of a mixin, in a way that `del_mixin` can undo.

    `BaseMixin.attach` gets one. Paths start at the model, as in `model.named_modules()`.
    """

    def __init__(self, model: Any, journal: Journal) -> None:
        self._model, self.journal = Weak(model), journal

    @property
    def model(self) -> Any:
        """The model that the mixin was added to."""
        if self._model() is None:
            raise MixinError("The model that this mixin was added to has been deleted. Keep the model.")
        return self._model()

    def holds(self, mixin: nn.Module) -> bool:
        """Return whether the model still exists and still has this mixin."""
        return self._model() is not None and mixin in self.model.mixins.values()

    def wrap(self, path: str, factory: Callable[[Any], nn.Module]) -> None:
        """Replace each module that matches the glob `path` with `factory(module)`, skipping nested matches."""
        modules = dict(self.model.named_modules(remove_duplicate=False))
        matches = _matching(path, modules, "module")
        # `*` also matches dots, and so everything inside a match.
        for match in [match for match in matches if not any(match.startswith(f"{outer}.") for outer in matches)]:
            self.replace(match, factory(modules[match]))

    def set(self, module: nn.Module, attribute: str, value: Any) -> None:
        """Set an existing attribute of one of the model's modules. To replace a submodule, use `wrap`."""
        if not hasattr(module, attribute):
            raise MixinError(
                f"{type(module).__name__} has no attribute {attribute!r}.{did_you_mean(attribute, dir(module))}"
            )
        if isinstance(getattr(module, attribute), nn.Module):
            raise MixinError(f"{attribute!r} is a module. Replace it with edit.wrap.")
        self.journal.settings.append(Setting(module, attribute, getattr(module, attribute)))
        setattr(module, attribute, value)

    def freeze(self, *patterns: str) -> None:
        """Freeze each parameter whose name, or whose module's path, matches one of the globs."""
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        done = {id(parameter) for parameter, _ in self.journal.frozen}
        for pattern in patterns:
            inside = [name for name in parameters if fnmatchcase(name, f"{pattern}.*")]
            for name in inside or _matching(pattern, parameters, "parameter"):
                if id(parameters[name]) not in done:
                    done.add(id(parameters[name]))
                    self.journal.frozen.append((parameters[name], parameters[name].requires_grad))
                    parameters[name].requires_grad_(False)

    def replace(self, path: str, new: nn.Module) -> None:
        """Replace the module at exactly this path with `new`, which is moved to the model's device and dtype."""
        if not isinstance(new, nn.Module):
            raise MixinError(f"The factory for {path} returned {new!r}. It must return a module.")
        old = self.model.get_submodule(path)
        place_like(new, self.model.transformer, skip=old)
        self.model.set_submodule(path, new.train(old.training))
        self.journal.replacements.append(Replacement(path, old, new))

    def dissolve(self, keep: Collection[str] = ()) -> None:
        """Remove this mixin's wrapper modules, except at the paths in `keep`, and make its other changes permanent.

        Merging LoRA uses this. It also works where a later mixin has wrapped the same modules again.
        """
        inner = {id(edit.new): edit.old for edit in self.journal.replacements if edit.path not in keep}
        for module in list(self.model.modules()):
            for name, child in list(module.named_children()):
                if id(child) in inner:
                    setattr(module, name, inner[id(child)])
        for entry in self.model.mixin_stack.all_entries().values():
            for edit in entry.journal.replacements:
                edit.old = inner.get(id(edit.old), edit.old)
        self.journal.replacements.clear()
        self.journal.settings.clear()


def place_like(module: nn.Module, transformer: nn.Module, skip: nn.Module | None = None) -> None:
    """Move `module` to the transformer's device, and cast it to the transformer's dtype unless that is fp32.

    The submodule `skip` is left as it is, and one with `keeps_dtype` is only moved.
    """
    weight = next((p for p in transformer.parameters() if p.is_floating_point()), None)
    if weight is None or (weight.is_cpu and weight.dtype == torch.float32):
        return
    dtype = None if weight.dtype == torch.float32 else weight.dtype
    done = set(skip.modules() if skip else ())
    for part in module.modules():
        if part not in done:
            wanted = None if getattr(part, "keeps_dtype", False) else dtype
            part._apply(partial(_moved, device=weight.device, dtype=wanted), recurse=False)


def _moved(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype | None) -> torch.Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


class Snapshot:
    """Records which submodules, parameters, buffers and attributes some modules have, so as to restore them later.

    It keeps references only, so changes made to a tensor in place are not undone.
    """

    def __init__(self, *roots: nn.Module) -> None:
        tables = [table for root in roots for module in root.modules() for table in _tables(module)]
        self._tables = [(table, dict(table)) for table in tables]
        self._trainable = [(parameter, parameter.requires_grad) for root in roots for parameter in root.parameters()]

    def restore(self) -> None:
        """Put back the recorded submodules, parameters, buffers, attributes and `requires_grad` flags."""
        for table, content in self._tables:
            table.clear()
            table.update(content)
        for parameter, trainable in self._trainable:
            parameter.requires_grad_(trainable)


def _tables(holder: object) -> Iterator[dict[Any, Any]]:
    """Yield the dicts that hold an object's state: its `__dict__`, the dicts in it, and those of `Bookkeeping`."""
    yield vars(holder)
    for value in vars(holder).values():
        if isinstance(value, dict):
            yield value
        members = value.values() if isinstance(value, dict) else [value]
        for inner in members:
            if isinstance(inner, Bookkeeping):
                yield from _tables(inner)


def _matching(pattern: str, names: Iterable[str], kind: str) -> list[str]:
    names = [name for name in names if name]
    found = [name for name in names if fnmatchcase(name, pattern)]
    if not found:
        raise MixinError(f"{pattern!r} matches no {kind} of the model.{did_you_mean(pattern, names)}")
    return found


def _overlap(a: str, b: str) -> bool:
    """Return whether two module paths are the same, or one lies inside the other."""
    return f"{a}.".startswith(f"{b}.") or f"{b}.".startswith(f"{a}.")
