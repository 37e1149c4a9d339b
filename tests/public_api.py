"""Prints the public surface, a line for each name, method, setting and flag.

A name is public if the README or the manual shows it as code, or if `promised_names.txt` lists it.
With --all it prints every line that could be pinned. The test looks for the pinned lines among those, so that neither
a new name nor an edit of the manual fails it.
"""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path

import sat
from sat.cli import runner

ROOT = Path(__file__).parent.parent


def words_in(code):
    """Each name and dotted path, the latter also in all its parts. A flag counts as its name with underscores."""
    code = re.sub(r"--[a-z][\w-]*", lambda flag: flag[0][2:].replace("-", "_"), code)
    paths = [path.split(".") for path in re.findall(r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*", code)]
    return {".".join(path[i:j]) for path in paths for j in range(len(path) + 1) for i in range(j)}


def code_in(markdown):
    """Its blocks without their comments, and what stands in backticks."""
    parts = markdown.split("```")
    blocks = [re.sub(r"(^|\s)# .*", "", block) for block in parts[1::2]]
    return "\n".join([*blocks, *re.findall(r"`([^`\n]+)`", "".join(parts[::2]))])


def public_words():
    pages = [ROOT / "README.md", *(page for page in (ROOT / "docs").glob("*.md") if page.name != "contributing.md")]
    promised = re.sub(r"#.*", "", (ROOT / "tests/promised_names.txt").read_text("utf-8"))
    return words_in("\n".join(code_in(page.read_text("utf-8")) for page in pages)) | set(promised.split())


class _AllWords:
    def __contains__(self, word):
        return True


ALL = _AllWords()


def shown(default):
    is_plain = isinstance(default, str | int | float | tuple | None) and " at 0x" not in repr(default)
    return repr(default) if is_plain else "..."


def earlier_signatures(function):
    """The signature without its last optional parameters. Adding one at the end breaks no call."""
    parameters = list(inspect.signature(function).parameters.values())
    while parameters and parameters.pop().default is not inspect.Parameter.empty:
        yield signature(function, len(parameters))


def signature(function, count=None):
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else _Text(shown(p.default)))
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters[:count]))


class _Text(str):
    __repr__ = str.__str__


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("sat.")


def exported():
    """All that an `__all__` lists, by path, the shortest paths first."""
    modules = [sat, *(importlib.import_module(found.name) for found in pkgutil.walk_packages(sat.__path__, "sat."))]
    names = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in getattr(m, "__all__", ())}
    return {path: names[path] for path in sorted(names, key=lambda path: (path.count("."), path))}


def members(cls, words, described):
    """What the class has, apart from what it inherits from one of the `described` classes."""
    inherited = {base for other in described if other in cls.__mro__[1:] for base in other.__mro__}
    owners = [owner for owner in reversed(cls.__mro__) if is_ours(owner) and owner not in inherited]
    found = {name: value for owner in owners for name, value in vars(owner).items()}
    if dataclasses.is_dataclass(cls):
        own = {name for owner in owners for name in inspect.get_annotations(owner) if name in words}
        yield from (f"{field.name} = {shown(field.default)}" for field in dataclasses.fields(cls) if field.name in own)
        found.pop("__init__", None)
    for name, value in found.items():
        function = getattr(value, "__func__", value)
        if inspect.isfunction(function) and (name in ("__init__", "__call__") or (name in words and name[0] != "_")):
            yield name + signature(function)
            if words is ALL:
                yield from (name + earlier for earlier in earlier_signatures(function))
        elif isinstance(value, property) and name in words:
            yield name


def names(words):
    """Each value is described under its shortest path. A longer one counts if its module is shown too."""
    everything, first = exported(), {}
    for path, value in everything.items():
        module, _, name = path.rpartition(".")
        is_first = first.setdefault(id(value), path) == path
        if name in words and (is_first or module in words or module.removeprefix("sat.") in words):
            is_described = is_first and is_ours(value) and inspect.isfunction(value)
            yield path + (signature(value) if is_described else "")
            if is_described and words is ALL:
                yield from (path + earlier for earlier in earlier_signatures(value))
    classes = {value: first[id(value)] for value in everything.values() if inspect.isclass(value) and is_ours(value)}
    described = {cls: path for cls, path in classes.items() if path.rpartition(".")[2] in words}
    # Users write a family's or a task's settings without ever naming its class.
    configs = {cls: f"setting {cls.__name__}" for cls in classes if issubclass(cls, sat.config.Config)}
    if words is ALL:
        for cls, path in [*configs.items(), *described.items()]:
            yield from (f"{path}.{member}" for member in members(cls, words, ()))
    else:
        for cls, path in (configs | described).items():
            yield from (f"{path}.{member}" for member in members(cls, words, configs | described))


def flags(words):
    for name, command in runner._COMMANDS.items():
        runner._prepare(parser := argparse.ArgumentParser(add_help=False), command)
        for action in parser._actions:
            known = [flag for flag in action.option_strings if flag.lstrip("-").replace("-", "_") in words]
            yield from (f"$ sat {name} {flag}" for flag in (known if action.option_strings else [action.dest]))


if __name__ == "__main__":
    words = ALL if "--all" in sys.argv else public_words()
    print("\n".join(sorted([*names(words), *flags(words)])))
