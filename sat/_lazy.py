"""Lazy exports, so that importing a package costs nothing until a name is used."""

import gc
import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def lazy_exports(package: str, homes: dict[str, list[str]]) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` for `package` that imports each exported name on first use.

    `homes` maps a module to the names that it defines. The package's public submodules are imported on first use too.
    """
    home_of = {name: home for home, names in homes.items() for name in names}

    def __getattr__(name: str) -> Any:
        if name in home_of:
            return getattr(_import(home_of[name]), name)
        is_package = "__path__" in vars(sys.modules[package])
        if is_package and name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return __getattr__


def _import(name: str) -> ModuleType:
    """Import a module without setting off Python's cycle collector.

    So many new objects would make it walk all of torch's as well, which takes as long as the import. A program that
    manages the collector itself is left alone.
    """
    if name in sys.modules or not gc.isenabled() or gc.get_freeze_count():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()  # with the next line, this files the objects as old ones without walking them
        gc.unfreeze()
        gc.enable()
