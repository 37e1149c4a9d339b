"""A run's settings as users write them: a YAML or JSON file, or a dict, and `key=value` on the command line."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash
import yaml

from sat.errors import CheckpointError, ConfigError
from sat.files import read_json, read_text, user_path
from sat.training.config import RIVALS

_MAX_BYTES, _MAX_VALUES = 1 << 20, 100_000
#: Other names that users reach for. They mean just what ours does.
_SYNONYMS = {"tokenizer": "tokenizer_type", "learning_rate": "lr", "tensor_parallel_size": "model_parallel_size"}
_DATA = ("train_data", "valid_data", "test_data")
#: Settings that name files or folders.
_PATHS = ("model", "tokenizer_type", *_DATA, "deepspeed_config", "save", "load", "summary_dir")
_MODEL_NAMES = tuple(f"model.{key}" for key in ("name", "revision", "sha256", "home_path", "cache_dir"))
_ENCLOSED = re.compile(r"""\[.*\]|\{.*\}|".*"|'.*'""", re.DOTALL)
_ESCAPED = re.compile("[\0-\x1f\x85\u2028\u2029]")
_CURLY_QUOTED = re.compile("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]")
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    _merged = 0

    def flatten_mapping(self, node: Any) -> None:
        """`<<` copies what it names, before `_plain` can count anything."""
        super().flatten_mapping(node)
        self._merged += len(node.value)
        if self._merged > _MAX_VALUES:
            problem = f"the config expands to more than {_MAX_VALUES:,} values; check its aliases"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-4 as text, a folder such as 2024-05-01 as a date, 010 as 8, and 90:10 as 5410.
_Loader.yaml_implicit_resolvers = {
    first: [pair for pair in resolvers if pair[0] not in (f"{_TAG}timestamp", f"{_TAG}int")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789"))
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?[0-9]+(_[0-9]+)*$"), list("-+0123456789"))
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value))


def read_settings(
    source: Mapping[str, Any] | str | os.PathLike[str], overrides: Iterable[str] = (), *, saves_by_default: bool = False
) -> dict[str, Any]:
    """Plain values. In `overrides`, a dot in the key leads into a mapping: `mixins.lora.r=4`.

    With `saves_by_default`, settings that say nothing of `save` get a folder under `runs`.
    """
    content = source if isinstance(source, Mapping) else _read_file(user_path(source))
    values: dict[str, Any] = {}
    for key, value in _plain(content, [_MAX_VALUES]).items():
        if _canonical(key) in values:
            raise ConfigError(f"The config sets {_canonical(key)!r} twice, once as {key!r}. Keep one.")
        values[_canonical(key)] = value
    if not isinstance(source, Mapping):
        _check_paths(values, os.fspath(source))
    of_file = set(values)
    for override in overrides:
        key, is_pair, text = override.partition("=")
        if not (is_pair and key):
            hint = " A config file goes first, and there can be only one." if os.path.isfile(override) else ""
            raise ConfigError(f"{override!r} is not key=value, as in lr=3e-4 or model.num_layers=2.{hint}")
        first, *inner = key.lstrip("-").split(".")
        holder, name = values, _canonical(first)
        of_file -= {name}
        value = _typed(text, override, is_name=".".join([name, *inner]) in (*_PATHS, *_MODEL_NAMES))
        rivals = {key for keys in (*RIVALS, ("lr", "base_lr")) if name in keys for key in keys}
        for rival in of_file & rivals if value is not None else ():
            values.pop(rival, None)  # train_iters=5 beats the file's epochs
        for part in inner:
            if name == "model" and isinstance(holder.get(name), str):
                holder[name] = {"name": holder[name]}
            if not isinstance(holder.setdefault(name, {}), dict):
                raise ConfigError(f"{override!r} leads into {name!r}, which is no mapping.")
            holder, name = holder[name], part
        holder[name] = value
    if saves_by_default and "save" not in values:
        values["save"] = _default_folder(source, values)
    _check_apart(values)
    return values


def _default_folder(source: Mapping[str, Any] | str | os.PathLike[str], values: Mapping[str, Any]) -> str:
    """The name follows from the settings, so that the same command resumes and any other starts its own run."""
    name = "run" if isinstance(source, Mapping) else Path(source).stem
    settings = json.dumps(sorted((key, repr(value)) for key, value in values.items() if value is not None))
    return f"runs/{name}-{xxhash.xxh32_hexdigest(settings.encode())}"


def _typed(text: str, place: str, is_name: bool) -> Any:
    """The shell has taken the quotes off already, so `runs #2` and `*.txt` are text, and no comment or alias."""
    if not text.strip():
        raise ConfigError(f"{place!r} has no value; is a shell variable unset? To clear it, write {place.strip()}null.")
    if _ENCLOSED.fullmatch(text):
        return _plain(_parse(text, place), [_MAX_VALUES])
    kind = _Loader("").resolve(yaml.ScalarNode, text, (True, False)).removeprefix(_TAG)
    if kind == "null" or (kind in ("bool", "int", "float") and not is_name):
        return _parse(text, place)
    return text


def _check_paths(values: Mapping[str, Any], place: str) -> None:
    """These mistakes are valid YAML and JSON, and would have a run saved under a name that nobody meant."""
    for key in _PATHS:
        for path in _texts(values.get(key)):
            if _ESCAPED.search(path):
                raise ConfigError(
                    f"{place}: {key} is {path!r}, with a control character. In double quotes a backslash starts an "
                    "escape, so write the path with /."
                )
            if _CURLY_QUOTED.fullmatch(path):
                raise ConfigError(f"{place}: {key} is {path}, in curly quotes. Type straight ones, or none.")


def _check_apart(values: Mapping[str, Any]) -> None:
    if not isinstance(save := values.get("save"), str):
        return
    if not save.strip():
        raise ConfigError("save is empty. Name the run's folder, or set it to null to keep nothing.")
    for key in _DATA:
        for source in _texts(values.get(key)):
            folder = user_path(source)
            if source and folder.is_dir() and user_path(save).resolve().is_relative_to(folder.resolve()):
                raise ConfigError(
                    f"save is {save}, within {key}, {source}, so the run would read its own files as data. "
                    "Save elsewhere, or narrow the data with a glob."
                )


def _texts(value: Any) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]


def _canonical(key: Any) -> str:
    name = str(key).lower().replace("-", "_")
    return _SYNONYMS.get(name, name)


def _read_file(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        cause = f"{path} is a folder" if path.is_dir() else f"There is no config file {path}"
        raise ConfigError(f"{cause}. Pass a YAML file, or settings such as model=gpt2 train_data=notes.txt.")
    try:
        if path.suffix.lower() == ".json":  # YAML would refuse its tabs, and leave an escaped emoji in halves
            return read_json(path, _MAX_BYTES)
        content = _parse(read_text(path, _MAX_BYTES), str(path))
    except CheckpointError as error:
        raise ConfigError(str(error)) from None
    if not isinstance(content, dict):
        start = f"{path} is empty. It" if content is None else path
        raise ConfigError(f"{start} should hold lines such as `lr: 1e-4`, with a space after each colon.")
    return content


def _parse(text: str, place: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        # A key that lacks its plain space is noticed only on the next line.
        near = text.splitlines()[max(mark.line - 1, 0) : mark.line + 1] if mark else []
        advice = "Indent with spaces, and put a glob or a Windows path in single quotes."
        raise ConfigError(f"{place}{where}: {error.problem}, near {' '.join(near)[:120]!r}. {advice}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ConfigError(f"{place} cannot be read as YAML ({type(error).__name__}).") from None


def _plain(value: Any, budget: list[int], depth: int = 0) -> Any:
    """A copy with paths as text. Aliases can make a small file stand for a huge value, so values are counted."""
    budget[0] -= 1
    if budget[0] < 0 or depth > 32:
        raise ConfigError(f"The config expands to more than {_MAX_VALUES:,} values or 32 levels. Check its aliases.")
    if isinstance(value, Mapping):
        return {key: _plain(item, budget, depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_plain(item, budget, depth + 1) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
