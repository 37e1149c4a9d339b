"""Lazy exports, so that importing a package costs nothing until a name is used."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def lazy_exports(package: str, homes: dict[str, list[str]]) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` for `package` that imports each exported name on first use.

    `homes` maps a module to the names that it defines. The package's public submodules are imported on first use too.
    """
    home_of = {name: home for home, names in homes.items() for name in names}

    def __getattr__(name: str) -> Any:
        if name in home_of:
            return getattr(importlib.import_module(home_of[name]), name)
        is_package = "__path__" in vars(sys.modules[package])
        if is_package and name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return __getattr__
