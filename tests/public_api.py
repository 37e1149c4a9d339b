"""Prints the public surface, a line for each name, method, setting and flag."""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil

import sat
from sat.cli import runner


def shown(default):
    is_plain = isinstance(default, str | int | float | tuple | None) and " at 0x" not in repr(default)
    return repr(default) if is_plain else "..."


def signature(function):
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else _Text(shown(p.default)))
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


class _Text(str):
    __repr__ = str.__str__


#: Methods that only other parts of sat call. They have no underscore, but are no promise to users.
INTERNAL = {
    "KVCache": (
        "attend",
        "begin_fixed_step",
        "begin_pass",
        "count_call",
        "end_fixed_step",
        "end_layer",
        "end_pass",
        "state",
    ),
}


def members(cls):
    """What the class and its private bases define. A public base has lines of its own."""
    owners = [c for c in reversed(cls.__mro__) if c is cls or (c.__module__.startswith("sat.") and c not in PUBLIC)]
    found = {name: value for owner in owners for name, value in vars(owner).items()}
    if dataclasses.is_dataclass(cls):
        own = {name for owner in owners for name in inspect.get_annotations(owner)}
        yield from (f"{field.name} = {shown(field.default)}" for field in dataclasses.fields(cls) if field.name in own)
        found.pop("__init__", None)
    for name, value in found.items():
        if name in INTERNAL.get(cls.__name__, ()):
            continue
        function = getattr(value, "__func__", value)
        if inspect.isfunction(function) and (name in ("__init__", "__call__") or not name.startswith("_")):
            yield name + signature(function)
        elif isinstance(value, property) and not name.startswith("_"):
            yield name


NAMES = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in [sat, *(importlib.import_module(found.name) for found in pkgutil.walk_packages(sat.__path__, "sat."))]
    for name in getattr(module, "__all__", ())
}
PUBLIC = {value for value in NAMES.values() if inspect.isclass(value)}


def lines():
    seen = set()
    for path in sorted(NAMES, key=lambda path: (path.count("."), path)):  # each is described under its shortest path
        value, is_first = NAMES[path], id(NAMES[path]) not in seen
        seen.add(id(value))
        is_ours = is_first and str(getattr(value, "__module__", "")).startswith("sat.")
        yield path + (signature(value) if is_ours and inspect.isfunction(value) else "")
        if is_ours and inspect.isclass(value):
            yield from (f"{path}.{member}" for member in members(value))
    for name, command in runner._COMMANDS.items():
        runner._prepare(parser := argparse.ArgumentParser(add_help=False), command)
        yield from (f"$ sat {name} {flag}" for a in parser._actions for flag in a.option_strings or [a.dest])


if __name__ == "__main__":
    print("\n".join(sorted(lines())))
