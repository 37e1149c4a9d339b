"""Changes to a model's modules that can be taken back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from torch import nn

from sat.errors import MixinError, did_you_mean

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel

__all__ = ["Editor"]


@dataclass
class Replacement:
    path: str
    old: nn.Module
    new: nn.Module


@dataclass
class Journal:
    """What one mixin did through its `Editor`."""

    replacements: list[Replacement] = field(default_factory=list)
    #: Each frozen parameter, with whether it was trainable before.
    frozen: list[tuple[nn.Parameter, bool]] = field(default_factory=list)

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
        holders = {id(p): (journal, i) for journal in reversed(list(others)) for i, (p, _) in enumerate(journal.frozen)}
        for parameter, was_trainable in self.frozen:
            if id(parameter) in holders:  # stays frozen until that mixin goes too
                journal, i = holders[id(parameter)]
                journal.frozen[i] = (parameter, was_trainable or journal.frozen[i][1])
            else:
                parameter.requires_grad_(was_trainable)


class Editor:
    """Handed to `BaseMixin.attach`. Paths are from the model, as in `model.named_modules()`."""

    def __init__(self, model: "BaseModel", journal: Journal) -> None:
        self.model, self._journal = model, journal

    def wrap(self, path: str, factory: Callable[[Any], nn.Module]) -> None:
        """Put `factory(module)` in the place of each module whose path matches the glob `path`."""
        modules = dict(self.model.named_modules(remove_duplicate=False))
        # Innermost first, since a wrapper changes the paths beneath it.
        for match in sorted(_matching(path, modules, "module"), key=lambda match: -match.count(".")):
            new = factory(modules[match])
            if not isinstance(new, nn.Module):
                raise MixinError(f"The factory for {match} returned {new!r}. It must return a module.")
            self.model.set_submodule(match, new.train(modules[match].training))
            self._journal.replacements.append(Replacement(match, modules[match], new))

    def freeze(self, *patterns: str) -> None:
        """Stop training each parameter whose name, or whose module's path, matches one of the globs."""
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        done = {id(parameter) for parameter, _ in self._journal.frozen}
        for pattern in patterns:
            inside = [name for name in parameters if fnmatchcase(name, f"{pattern}.*")]
            for name in inside or _matching(pattern, parameters, "parameter"):
                if id(parameters[name]) not in done:
                    done.add(id(parameters[name]))
                    self._journal.frozen.append((parameters[name], parameters[name].requires_grad))
                    parameters[name].requires_grad_(False)


class Snapshot:
    """Every module's children, parameters, buffers and attributes. It does not copy the tensors' values."""

    def __init__(self, *roots: nn.Module) -> None:
        modules = [module for root in roots for module in root.modules()]
        tables = [vars(module) for module in modules]
        tables += [value for module in modules for value in vars(module).values() if isinstance(value, dict)]
        self._tables = [(table, dict(table)) for table in tables]
        self._trainable = [(parameter, parameter.requires_grad) for root in roots for parameter in root.parameters()]

    def restore(self) -> None:
        for table, content in self._tables:
            table.clear()
            table.update(content)
        for parameter, trainable in self._trainable:
            parameter.requires_grad_(trainable)


def _matching(pattern: str, names: Iterable[str], kind: str) -> list[str]:
    names = [name for name in names if name]
    found = [name for name in names if fnmatchcase(name, pattern)]
    if not found:
        raise MixinError(f"{pattern!r} matches no {kind} of the model.{did_you_mean(pattern, names)}")
    return found


def _overlap(a: str, b: str) -> bool:
    return f"{a}.".startswith(f"{b}.") or f"{b}.".startswith(f"{a}.")
