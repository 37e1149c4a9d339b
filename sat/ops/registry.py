"""A registry of functions by name, so that a config or a checkpoint can refer to one without holding code."""

from collections.abc import Mapping
from typing import TypeVar

from sat.errors import ConfigError, did_you_mean

_T = TypeVar("_T")


class NameRegistry(dict[str, _T]):
    """Maps names to the functions of one `kind`, such as "norm". Users add theirs with `sat.ops.register_<kind>`."""

    def __init__(self, kind: str, entries: Mapping[str, _T]) -> None:
        super().__init__(entries)
        self.kind = kind

    def register(self, name: str, entry: _T) -> None:
        """Add `entry` under `name`, and raise if that name already stands for something else."""
        if self.setdefault(name, entry) is not entry:
            article = "An" if self.kind[0] in "aeiou" else "A"
            raise ConfigError(f"{article} {self.kind} called {name!r} already exists. Choose another name.")

    def find(self, name: str) -> _T:
        """Return the entry called `name`, or raise an error that lists the known names."""
        if name not in self:
            raise ConfigError(
                f"Unknown {self.kind} {name!r}.{did_you_mean(name, self)} Known: {', '.join(self)}. "
                f"Add your own with sat.ops.register_{self.kind}."
            )
        return self[name]
