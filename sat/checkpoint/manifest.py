"""Reads and writes `manifest.json`, the file that sat adds to each iteration of SwissArmyTransformer's layout."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sat.errors import CheckpointError, ShardingError, refuse_newer
from sat.files import read_json, write_json
from sat.sharding import ShardSpec

FILE_NAME = "manifest.json"
VERSION = 2
FROZEN_FILE = re.compile(r"frozen/mp_rank_\d+_[a-z]+_[0-9a-f]{32}\.safetensors")
#: Version 1 lacks these fields, and reads as if they were empty.
_SINCE_VERSION_2 = ("bases", "frozen", "frozen_files", "leftovers", "attributes", "unrecorded", "settings")


@dataclass(frozen=True)
class Manifest:
    """What is needed, besides the config and the weights, to rebuild a saved model and to reshard it."""

    #: The model's recipe: the module and name of its class, and its constructor's arguments.
    model: dict[str, Any] = field(default_factory=dict)
    #: Recipes of the mixins added after construction, in order.
    mixins: list[dict[str, Any]] = field(default_factory=list)
    #: The mixins that the constructor adds, but that were deleted before the save.
    removed_mixins: list[str] = field(default_factory=list)
    #: Tied weights: each name that is not stored, mapped to the name under which its tensor is.
    ties: dict[str, str] = field(default_factory=dict)
    #: How each sharded tensor is split, for any number of ranks. Tensors without a spec are replicated.
    specs: dict[str, ShardSpec] = field(default_factory=dict)
    #: Tensors from a converted checkpoint for which it is unknown whether they are sharded or replicated.
    undescribed: list[str] = field(default_factory=list)
    model_parallel_size: int = 1
    weights_format: str = "safetensors"
    #: The checkpoints that the model's weights came from, so that an adapter's export can name its base.
    bases: list[dict[str, Any]] = field(default_factory=list)
    #: The names of the frozen parameters.
    frozen: list[str] = field(default_factory=list)
    #: In a training run, the files that hold the frozen parameters for all steps, relative to the run's folder.
    frozen_files: list[str] = field(default_factory=list)
    #: Plain attributes that were changed after construction, as JSON values under their dotted paths.
    attributes: dict[str, Any] = field(default_factory=dict)
    #: Changed attributes that JSON cannot hold, each with a description of its value.
    unrecorded: dict[str, str] = field(default_factory=dict)
    #: The settings that `model_config.json` leaves out, because SwissArmyTransformer would take them for paths.
    settings: dict[str, Any] = field(default_factory=dict)
    #: The checksums of companion files, such as a tokenizer's, that an earlier model left in the folder.
    leftovers: dict[str, str] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        """Write `manifest.json` into an iteration's folder."""
        specs = {name: spec.to_dict() for name, spec in self.specs.items()}
        write_json({"format": "sat-checkpoint", "version": VERSION, **vars(self), "specs": specs}, folder / FILE_NAME)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Read and validate the `manifest.json` in an iteration's folder. Every earlier version is accepted."""
        path = folder / FILE_NAME
        content = read_json(path)
        version = content.get("version")
        if content.get("format") != "sat-checkpoint" or type(version) is not int:
            raise CheckpointError(f"{path} is not the manifest of a sat checkpoint: it has no format and version.")
        refuse_newer(path, version, VERSION)
        if version == 1:
            content |= {name: getattr(cls(), name) for name in _SINCE_VERSION_2}
        values: dict[str, Any] = {name: content.get(name) for name in vars(cls())}
        damaged = [name for name, default in vars(cls()).items() if type(values[name]) is not type(default)]
        for name, is_valid in _FIELD_CHECKS.items():
            if name not in damaged and not is_valid(values[name]):
                damaged.append(name)
        if damaged:
            raise CheckpointError(f"{path} is damaged: {damaged[0]!r} is missing or malformed. Restore the file.")
        values["specs"] = {name: parse_spec(spec, f"{path}: {name}") for name, spec in values["specs"].items()}
        return cls(**values)


def parse_spec(content: Any, place: str) -> ShardSpec:
    """Build a `ShardSpec` from its JSON form. `place` names the file and the tensor in the error."""
    try:
        return ShardSpec(**content)
    except (TypeError, ShardingError) as error:
        raise CheckpointError(f'{place} is not a shard spec such as {{"dim": 0, "segments": [64]}}: {error}') from None


def is_recipe(recipe: Any, keys: tuple[str, ...] = ("name", "class", "module")) -> bool:
    """Return whether a JSON value is a well-formed recipe: the record from which a model or mixin is rebuilt.

    `keys` are the entries that must be present, as strings.
    """
    kinds = {"kwargs": dict, "unrecorded": dict, "args": list, "replaces": list, "settings": list}
    kinds |= {"state": dict, "tensors": dict, "derived": dict, "fallbacks": dict, "not_json": list}
    return (
        isinstance(recipe, dict)
        and all(isinstance(recipe.get(key), str) for key in keys)
        and all(isinstance(recipe.get(key, kind()), kind) for key, kind in kinds.items())
        and all(isinstance(name, str) for name in (*recipe.get("replaces", ()), *recipe.get("settings", ())))
    )


#: The check of each field's content, once its type is known to be right.
_FIELD_CHECKS: dict[str, Callable[[Any], bool]] = {
    "model": lambda recipe: is_recipe(recipe, ()),
    "mixins": lambda recipes: all(map(is_recipe, recipes)),
    "removed_mixins": lambda names: all(isinstance(name, str) for name in names),
    "undescribed": lambda names: all(isinstance(name, str) for name in names),
    "bases": lambda bases: all(isinstance(base, dict) for base in bases),
    "frozen": lambda names: all(isinstance(name, str) for name in names),
    "frozen_files": lambda names: all(isinstance(name, str) and FROZEN_FILE.fullmatch(name) for name in names),
    "ties": lambda ties: all(isinstance(name, str) and name not in ties for name in ties.values()),
    "model_parallel_size": lambda size: size >= 1,
    "weights_format": lambda name: name in ("safetensors", "pt"),
}
