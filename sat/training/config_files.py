"""A run's settings as users write them: a YAML file or a dict, and `key=value` on the command line."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from sat.errors import CheckpointError, ConfigError
from sat.textfiles import read_text
from sat.training.config import RIVALS

_MAX_BYTES, _MAX_VALUES = 1 << 20, 100_000
#: Other names that users reach for. They mean just what ours does.
_SYNONYMS = {"tokenizer": "tokenizer_type", "learning_rate": "lr", "tensor_parallel_size": "model_parallel_size"}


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


# YAML 1.1 reads 1e-4 as text, and a folder such as 2024-05-01 as a date.
_Loader.yaml_implicit_resolvers = {
    first: [pair for pair in resolvers if not pair[0].endswith(":timestamp")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def read_settings(source: Mapping[str, Any] | str | os.PathLike[str], overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Plain values. In `overrides`, a dot in the key leads into a mapping: `mixins.lora.r=4`."""
    content = source if isinstance(source, Mapping) else _read_file(Path(source).expanduser())
    values: dict[str, Any] = {}
    for key, value in _plain(content, [_MAX_VALUES]).items():
        if _canonical(key) in values:
            raise ConfigError(f"The config sets {_canonical(key)!r} twice, once as {key!r}. Keep one.")
        values[_canonical(key)] = value
    of_file = set(values)
    for override in overrides:
        key, is_pair, text = override.partition("=")
        if not (is_pair and key):
            raise ConfigError(f"{override!r} is not key=value, as in lr=3e-4 or model.num_layers=2.")
        first, *inner = key.lstrip("-").split(".")
        holder, name = values, _canonical(first)
        of_file -= {name}
        for rival in of_file & {key for keys in (*RIVALS, ("lr", "base_lr")) if name in keys for key in keys}:
            values.pop(rival, None)  # train_iters=5 beats the file's epochs
        for part in inner:
            if name == "model" and isinstance(holder.get(name), str):
                holder[name] = {"name": holder[name]}
            if not isinstance(holder.setdefault(name, {}), dict):
                raise ConfigError(f"{override!r} leads into {name!r}, which is no mapping.")
            holder, name = holder[name], part
        holder[name] = _plain(_parse(text, override), [_MAX_VALUES])
    return values


def _canonical(key: Any) -> str:
    name = str(key).lower().replace("-", "_")
    return _SYNONYMS.get(name, name)


def _read_file(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        raise ConfigError(f"There is no config file {path}. Pass a YAML file, such as one in examples/configs.")
    try:
        content = _parse(read_text(path, _MAX_BYTES), str(path))
    except CheckpointError as error:
        raise ConfigError(str(error)) from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} should hold lines such as `lr: 1e-4`, with a space after each colon.")
    return content


def _parse(text: str, place: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ConfigError(
            f"{place}{where}: {error.problem}. Indent with spaces, and put a glob or a Windows path in single quotes."
        ) from None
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
