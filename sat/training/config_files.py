"""Reads a run's config as users write it: a YAML or JSON file or a dict, and `key=value` on the command line."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash
import yaml

from sat.data_utils.in_memory import as_setting
from sat.data_utils.sources import split_format
from sat.errors import CheckpointError, ConfigError
from sat.files import read_json, read_text, user_path
from sat.mpu.groups import launch_size
from sat.training.config import ALTERNATIVES, DATA_SETTINGS, TrainConfig
from sat.training.engines import deepspeed_json
from sat.training.task import task_class

#: The settings themselves, or the path of a file that holds them.
Source = Mapping[str, Any] | str | os.PathLike[str]

#: Names from other libraries that are accepted for a setting.
SYNONYMS = {"tokenizer": "tokenizer_type", "learning_rate": "lr", "tensor_parallel_size": "model_parallel_size"}

_MAX_BYTES, _MAX_VALUES, _MAX_DEPTH = 1 << 20, 100_000, 32
_MODEL_SETTINGS = ("model", "teacher", "tokenizer_type")
_PATH_SETTINGS = (*_MODEL_SETTINGS, *DATA_SETTINGS, "deepspeed_config", "save", "load", "summary_dir")
#: On the command line these stay text even if they look like a number, as in `save=007`.
_TEXT_SETTINGS = (*_PATH_SETTINGS, "model.name", "model.revision", "model.sha256", "model.home_path", "model.cache_dir")
_LAYOUT_SIZES = ("sequence_parallel_size", "model_parallel_size", "pipeline_parallel_size", "layers_per_stage")


# From settings to a config


def read_config(
    source: Source | TrainConfig, overrides: Iterable[str] = (), tensor_size: int = 1, saves_by_default: bool = True
) -> TrainConfig:
    """Return the validated config, of the class that its task asks for.

    A DeepSpeed JSON and `base_lr` are resolved into plain settings here. Both depend on the number of data-parallel
    ranks, for which `tensor_size` stands in if the config has no `model_parallel_size`.
    """
    if isinstance(source, TrainConfig):  # its task may have further settings, and its DeepSpeed JSON is still unread
        source = _non_default_settings(source)
    given = read_settings(source, overrides, saves_by_default=saves_by_default)
    values = {key: value for key, value in given.items() if value is not None}
    try:
        task = task_class(values.get("task", "lm"))
        cls = task.config_class_for(values)
        unknown = [key for key in values if key not in cls.field_names()]
        for key in unknown:
            if key in task.model_config_class.field_names():
                raise ConfigError(
                    f"{key} is a setting of the model. Put it under model, or pass model.{key}={values[key]}."
                )
        sizes = cls.from_dict(_subset(values, [*unknown, *_LAYOUT_SIZES]))  # this reports any other unknown key
        replicas = max(1, launch_size() // sizes.replica_size(tensor_size))
        values = deepspeed_json.absorb(values, replicas)
        return cls.from_dict(_resolve_base_lr(cls, values, replicas))
    except ConfigError as error:
        if isinstance(source, Mapping):
            raise
        raise ConfigError(f"{source}: {error}") from None


def _non_default_settings(config: TrainConfig) -> dict[str, Any]:
    values = {"task": config.task}  # always name the task, since each subclass has its own default
    for field in dataclasses.fields(config):
        if getattr(config, field.name) != field.default:
            values[field.name] = getattr(config, field.name)
    return values


def _resolve_base_lr(cls: type[TrainConfig], values: dict[str, Any], replicas: int) -> dict[str, Any]:
    """Replace `base_lr` by the `lr` that it stands for: `base_lr` times the global batch, over 256."""
    if "base_lr" not in values:
        return values
    if "lr" in values:
        raise ConfigError("lr and base_lr say the same thing. Set only one.")
    given = cls.from_dict(_subset(values, ["base_lr", "batch_size", "gradient_accumulation_steps"]))
    lr = (given.base_lr or 0) * given.batch_size * given.gradient_accumulation_steps * replicas / 256
    return {key: value for key, value in values.items() if key != "base_lr"} | {"lr": lr}


def _subset(values: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
    return {key: values[key] for key in keys if key in values}


# From a file and a command line to settings


def read_settings(source: Source, overrides: Iterable[str] = (), *, saves_by_default: bool = False) -> dict[str, Any]:
    """Return the settings of a file or a mapping as a plain dict, with the `key=value` overrides applied.

    Keys get their canonical names, but values are not yet validated. With `saves_by_default`, settings that do not
    mention `save` get a folder under `runs`.
    """
    content = _with_data_as_sources(source) if isinstance(source, Mapping) else _read_file(user_path(source))
    values: dict[str, Any] = {}
    for key, value in _plain_copy(content).items():
        name = _canonical_name(key)
        if name in values:
            raise ConfigError(f"The config sets {name!r} twice, once as {key!r}. Keep one.")
        values[name] = value
    if not isinstance(source, Mapping):
        _check_quoting_of_paths(values, os.fspath(source))
    _apply_overrides(values, overrides)
    if saves_by_default and "save" not in values:
        values["save"] = _default_folder(source, values)
    _check_save_folder(values)
    return values


def _with_data_as_sources(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Wrap each list of dicts or `Dataset` as a source, so that it is not copied or counted as settings."""
    return {
        key: as_setting(value) if _canonical_name(key) in DATA_SETTINGS else value for key, value in settings.items()
    }


def _canonical_name(key: object) -> str:
    name = str(key).lower().replace("-", "_")
    return SYNONYMS.get(name, name)


def _apply_overrides(values: dict[str, Any], overrides: Iterable[str]) -> None:
    """Set each `key=value` in `values`. A dot in the key leads into a mapping, as in `mixins.lora.r=4`."""
    from_file = set(values)
    for override in overrides:
        key, has_equals, text = override.partition("=")
        if not (has_equals and key):
            hint = " A config file goes first, and there can be only one." if os.path.isfile(override) else ""
            raise ConfigError(f"{override!r} is not key=value, as in lr=3e-4 or model.num_layers=2.{hint}")
        first, *inner_keys = key.lstrip("-").split(".")
        name = _canonical_name(first)
        value = _parse_override(text, override, is_text=".".join([name, *inner_keys]) in _TEXT_SETTINGS)

        from_file.discard(name)
        for names in (*ALTERNATIVES, ("lr", "base_lr")):
            if name in names and value is not None:  # train_iters=5 replaces the file's epochs
                for other in from_file.intersection(names):
                    values.pop(other, None)

        mapping = values
        for inner_key in inner_keys:
            if name == "model" and isinstance(mapping.get(name), str):
                mapping[name] = {"name": mapping[name]}
            if not isinstance(mapping.setdefault(name, {}), dict):
                raise ConfigError(f"{override!r} leads into {name!r}, which is no mapping.")
            mapping, name = mapping[name], inner_key
        mapping[name] = value


def _parse_override(text: str, override: str, is_text: bool) -> Any:
    """Parse the value of a `key=value`: as YAML if it is in brackets or quotes, or is a number, a bool or null.

    Anything else is text as typed. The shell has removed its quotes already, so `runs #2` and `*.txt` must not be
    taken for a YAML comment and an alias.
    """
    if not text.strip():
        raise ConfigError(
            f"{override!r} has no value; is a shell variable unset? To clear it, write {override.strip()}null."
        )
    if len(text) > 1 and text[0] + text[-1] in ("[]", "{}", '""', "''"):
        return _plain_copy(_parse_yaml(text, override))
    kind = _Loader("").resolve(yaml.ScalarNode, text, (True, False)).removeprefix(_TAG)
    if kind == "null" or (kind in ("bool", "int", "float") and not is_text):
        return _parse_yaml(text, override)
    return text


def _default_folder(source: Source, values: Mapping[str, Any]) -> str:
    """Name a run's folder by a hash of its settings, so that the same command resumes and another starts anew."""
    name = "run" if isinstance(source, Mapping) else Path(source).stem
    settings = json.dumps(sorted((key, repr(value)) for key, value in values.items() if value is not None))
    return f"runs/{name}-{xxhash.xxh32_hexdigest(settings.encode())}"


def _check_quoting_of_paths(values: Mapping[str, Any], file: str) -> None:
    """Refuse two mistakes that are valid YAML, but would save a run under a name that nobody meant."""
    for key in _PATH_SETTINGS:
        for path in _strings_in(values.get(key)):
            if re.search("[\0-\x1f\x85\u2028\u2029]", path):
                raise ConfigError(
                    f"{file}: {key} is {path!r}, with a control character. In double quotes a backslash starts an "
                    "escape, so write the path with /."
                )
            if re.fullmatch("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]", path):
                raise ConfigError(f"{file}: {key} is {path}, in curly quotes. Type straight ones, or none.")


def _check_save_folder(values: Mapping[str, Any]) -> None:
    """Refuse a `save` that is empty, or that lies inside a folder of the run's data."""
    save = values.get("save")
    if not isinstance(save, str):
        return
    if not save.strip():
        raise ConfigError("save is empty. Name the run's folder, or set it to null to keep nothing.")
    for key in DATA_SETTINGS:
        for source in _strings_in(values.get(key)):
            if not source:
                continue
            _, folder = split_format(source)
            if folder.is_dir() and user_path(save).resolve().is_relative_to(folder.resolve()):
                raise ConfigError(
                    f"save is {save}, within {key}, {source}, so the run would read its own files as data. "
                    "Save elsewhere, or narrow the data with a glob."
                )


def _strings_in(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str)]


# YAML

_TAG = "tag:yaml.org,2002:"
_TOO_LARGE = f"The config expands to more than {_MAX_VALUES:,} values or {_MAX_DEPTH} levels. Check its aliases."


class _Loader(yaml.SafeLoader):
    """PyYAML's safe loader, with decimal numbers, no dates, and an error for a key that is set twice."""

    _num_entries = 0

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Count the entries that `<<` merges copy, since a few nested merges could fill the memory while loading."""
        super().flatten_mapping(node)
        self._num_entries += len(node.value)
        if self._num_entries > _MAX_VALUES:
            raise ConfigError(_TOO_LARGE)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# PyYAML follows YAML 1.1, which reads 1e-4 as text, 010 as 8, 90:10 as 5410, and a folder such as 2024-05-01 as a date.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_DIGITS = "[0-9]+(_[0-9]+)*"
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(rf"[-+]?{_DIGITS}$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    f"{_TAG}float",
    re.compile(rf"[-+]?(({_DIGITS}(\.[0-9_]*)?|\.{_DIGITS})([eE][-+]?[0-9]+)?|\.(?i:inf|nan))$"),
    list("-+.0123456789"),
)
_Loader.add_constructor(f"{_TAG}int", lambda _, node: int(node.value))


def _read_file(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        cause = f"{path} is a folder" if path.is_dir() else f"There is no config file {path}"
        raise ConfigError(f"{cause}. Pass a YAML file, or settings such as model=gpt2 train_data=notes.txt.")
    try:
        # Not through PyYAML, which refuses tabs in JSON and does not join escaped surrogate pairs.
        if path.suffix.lower() == ".json":
            return read_json(path, _MAX_BYTES)
        content = _parse_yaml(read_text(path, _MAX_BYTES), str(path))
    except CheckpointError as error:
        raise ConfigError(str(error)) from None
    if not isinstance(content, dict):
        found = "is empty" if content is None else f"reads as {content!r:.60}"
        raise ConfigError(f"{path} {found}. It should hold lines such as `lr: 1e-4`, with a space after each colon.")
    return content


def _parse_yaml(text: str, place: str) -> Any:
    """Parse YAML. A syntax error names `place` and quotes the lines, so that invisible characters show."""
    try:
        return yaml.load(text, _Loader)
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        assert mark is not None
        # A key that lacks the space after its colon is noticed only on the next line, so quote the one before too.
        lines = [line[:80] for line in text.splitlines()[max(mark.line - 1, 0) : mark.line + 1]]
        quoted = " ".join(map(repr, lines))
        raise ConfigError(
            f"{place}, line {mark.line + 1}, column {mark.column + 1}: {error.problem}, near {quoted}. "
            "Indent with spaces, put a plain space after each colon, and a glob or a Windows path in single quotes."
        ) from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"{place} cannot be read as YAML: {cause:.120}.") from None


def _plain_copy(content: Any) -> Any:
    """Copy nested settings into dicts and lists, with paths as text.

    The values are counted on the way, because YAML aliases can make a small file stand for a huge structure.
    """
    count = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise ConfigError(_TOO_LARGE)
        if isinstance(value, Mapping):
            return {key: copy(item, depth + 1) for key, item in value.items()}
        if type(value) in (list, tuple):
            return [copy(item, depth + 1) for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return copy(content, 0)
