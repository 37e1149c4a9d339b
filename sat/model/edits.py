"""Changes to a model's modules that can be taken back."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from sat.errors import MixinError, did_you_mean
from sat.model.weak import Weak


class Bookkeeping:
    """State that a module keeps in an object of its own, and that a `Snapshot` of the module covers."""


@dataclass
class Replacement:
    path: str
    old: nn.Module
    new: nn.Module


class Setting:
    """An attribute that was given another value, with the one before."""

    def __init__(self, module: nn.Module, attribute: str, old: Any) -> None:
        self._module, self.attribute, self.old = Weak(module), attribute, old

    @property
    def module(self) -> nn.Module:
        """If it has left the model and is gone, an empty one stands in."""
        module = self._module()
        return nn.Module() if module is None else module


@dataclass
class Journal:
    """What one mixin did through its `Editor`."""

    replacements: list[Replacement] = field(default_factory=list)
    settings: list[Setting] = field(default_factory=list)
    #: Each frozen parameter, with whether it was trainable before.
    frozen: list[tuple[nn.Parameter, bool]] = field(default_factory=list)

    def added_modules(self) -> list[nn.Module]:
        """Those that the replacements brought, without the ones that they wrap."""
        return [module for edit in self.replacements for module in set(edit.new.modules()) - set(edit.old.modules())]

    def undo(self, model: nn.Module, name: str, later: dict[str, "Journal"], others: Iterable["Journal"]) -> None:
        """Take back the edits of the mixin `name`, unless one of the `later` mixins has built on them."""
        for own in self.replacements:
            for other, journal in later.items():
                if any(_overlap(own.path, theirs.path) for theirs in journal.replacements):
                    raise MixinError(
                        f"Cannot delete {name!r}: {other!r} has since wrapped {own.path}. Delete {other!r} first."
                    )
        for own in reversed(self.replacements):
            if model.get_submodule(own.path) is not own.new:
                raise MixinError(
                    f"Cannot delete {name!r}: its module at {own.path} was replaced by hand. Put it back first."
                )
            model.set_submodule(own.path, own.old.train(own.new.training))
        heirs = {
            (id(s.module), s.attribute): s for journal in reversed(later.values()) for s in reversed(journal.settings)
        }
        for setting in reversed(self.settings):
            if heir := heirs.get((id(setting.module), setting.attribute)):  # its value stays until that mixin goes
                heir.old = setting.old
            else:
                setattr(setting.module, setting.attribute, setting.old)
        holders = {id(p): (journal, i) for journal in reversed(list(others)) for i, (p, _) in enumerate(journal.frozen)}
        for parameter, was_trainable in self.frozen:
            if id(parameter) in holders:  # stays frozen until that mixin goes too
                journal, i = holders[id(parameter)]
                journal.frozen[i] = (parameter, was_trainable or journal.frozen[i][1])
            else:
                parameter.requires_grad_(was_trainable)


class Editor:
    """Handed to `BaseMixin.attach`. Paths are from the model, as in `model.named_modules()`."""

    def __init__(self, model: Any, journal: Journal) -> None:
        self._model, self.journal = Weak(model), journal

    @property
    def model(self) -> Any:
        if self._model() is None:
            raise MixinError("The model that this mixin was added to has been deleted. Keep the model.")
        return self._model()

    def holds(self, mixin: nn.Module) -> bool:
        """Whether the model still exists and has this mixin."""
        return self._model() is not None and mixin in self.model.mixins.values()

    def wrap(self, path: str, factory: Callable[[Any], nn.Module]) -> None:
        """Put `factory(module)` in the place of each outermost module whose path matches the glob `path`."""
        modules = dict(self.model.named_modules(remove_duplicate=False))
        matches = _matching(path, modules, "module")
        # `*` also matches dots, and so everything inside a match.
        for match in [match for match in matches if not any(match.startswith(f"{outer}.") for outer in matches)]:
            self.replace(match, factory(modules[match]))

    def set(self, module: nn.Module, attribute: str, value: Any) -> None:
        """Give an existing attribute of one of the model's modules another value."""
        if not hasattr(module, attribute):
            raise MixinError(
                f"{type(module).__name__} has no attribute {attribute!r}.{did_you_mean(attribute, dir(module))}"
            )
        if isinstance(getattr(module, attribute), nn.Module):
            raise MixinError(f"{attribute!r} is a module. Replace it with edit.wrap.")
        self.journal.settings.append(Setting(module, attribute, getattr(module, attribute)))
        setattr(module, attribute, value)

    def freeze(self, *patterns: str) -> None:
        """Stop training each parameter whose name, or whose module's path, matches one of the globs."""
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
        """Put `new` in the place of the module at exactly this path."""
        if not isinstance(new, nn.Module):
            raise MixinError(f"The factory for {path} returned {new!r}. It must return a module.")
        old = self.model.get_submodule(path)
        place_like(new, self.model.transformer, skip=old)
        self.model.set_submodule(path, new.train(old.training))
        self.journal.replacements.append(Replacement(path, old, new))

    def dissolve(self, keep: Collection[str] = ()) -> None:
        """Take this mixin's wrappers off, from under any later ones too, and keep its other edits for good."""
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
    """Give `module` the transformer's device, and its type unless that is fp32. `skip` is a part to leave alone."""
    weight = next((p for p in transformer.parameters() if p.is_floating_point()), None)
    if weight is None or (weight.is_cpu and weight.dtype == torch.float32):
        return
    dtype, done = None if weight.dtype == torch.float32 else weight.dtype, set(skip.modules() if skip else ())
    for part in module.modules():
        if part not in done:
            part._apply(lambda x: x.to(weight.device, dtype if x.is_floating_point() else None), recurse=False)


class Snapshot:
    """Every module's children, parameters, buffers and attributes. It does not copy the tensors' values."""

    def __init__(self, *roots: nn.Module) -> None:
        tables = [table for root in roots for module in root.modules() for table in _tables(module)]
        self._tables = [(table, dict(table)) for table in tables]
        self._trainable = [(parameter, parameter.requires_grad) for root in roots for parameter in root.parameters()]

    def restore(self) -> None:
        for table, content in self._tables:
            table.clear()
            table.update(content)
        for parameter, trainable in self._trainable:
            parameter.requires_grad_(trainable)


def _tables(holder: object) -> Iterator[dict[Any, Any]]:
    """The dicts in which `holder` keeps its state."""
    yield vars(holder)
    for value in vars(holder).values():
        if isinstance(value, dict):
            yield value
        for inner in value.values() if isinstance(value, dict) else [value]:
            if isinstance(inner, Bookkeeping):
                yield from _tables(inner)


def _matching(pattern: str, names: Iterable[str], kind: str) -> list[str]:
    names = [name for name in names if name]
    found = [name for name in names if fnmatchcase(name, pattern)]
    if not found:
        raise MixinError(f"{pattern!r} matches no {kind} of the model.{did_you_mean(pattern, names)}")
    return found


def _overlap(a: str, b: str) -> bool:
    return f"{a}.".startswith(f"{b}.") or f"{b}.".startswith(f"{a}.")
