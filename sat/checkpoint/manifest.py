"""`manifest.json`: what a checkpoint knows beyond SwissArmyTransformer's files."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sat.errors import CheckpointError, ShardingError, refuse_newer
from sat.sharding import ShardSpec
from sat.files import read_json, write_json

FILE_NAME = "manifest.json"
VERSION = 2
FROZEN_FILE = re.compile(r"frozen/mp_rank_\d+_[a-z]+_[0-9a-f]{32}\.safetensors")
#: Version 1 lacks these fields, and reads as if they were empty.
_SINCE_VERSION_2 = ("bases", "frozen", "frozen_files", "leftovers", "attributes", "unrecorded", "settings")


@dataclass(frozen=True)
class Manifest:
    #: The class's module and qualified name, and its constructor's arguments.
    model: dict[str, Any] = field(default_factory=dict)
    #: Recipes of the mixins added after construction, in order.
    mixins: list[dict[str, Any]] = field(default_factory=list)
    #: The constructor's own mixins that were deleted.
    removed_mixins: list[str] = field(default_factory=list)
    #: Names that stand for the tensor stored under another name.
    ties: dict[str, str] = field(default_factory=dict)
    #: How each divisible tensor divides, at any count. The others are whole on every rank.
    specs: dict[str, ShardSpec] = field(default_factory=dict)
    #: Tensors from a converted checkpoint of which it is not known whether they divide.
    undescribed: list[str] = field(default_factory=list)
    model_parallel_size: int = 1
    weights_format: str = "safetensors"
    #: The checkpoints that the model's weights came from, so that an adapter's export can name its base.
    bases: list[dict[str, Any]] = field(default_factory=list)
    #: The parameters that did not train.
    frozen: list[str] = field(default_factory=list)
    #: In a run, the files that hold their values for all steps, as paths from the run's folder.
    frozen_files: list[str] = field(default_factory=list)
    #: The plain attributes that were changed by hand, by their paths, as JSON.
    attributes: dict[str, Any] = field(default_factory=dict)
    #: Those that JSON cannot hold, each with what it was.
    unrecorded: dict[str, str] = field(default_factory=dict)
    #: The settings that `model_config.json` leaves out, because SwissArmyTransformer would take them for paths.
    settings: dict[str, Any] = field(default_factory=dict)
    #: The checksums of companion files, such as a tokenizer's, that an earlier model left in the folder.
    leftovers: dict[str, str] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        specs = {name: spec.to_dict() for name, spec in self.specs.items()}
        write_json({"format": "sat-checkpoint", "version": VERSION, **vars(self), "specs": specs}, folder / FILE_NAME)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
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
        for name, is_sound in _SOUND.items():
            if name not in damaged and not is_sound(values[name]):
                damaged.append(name)
        if damaged:
            raise CheckpointError(f"{path} is damaged: {damaged[0]!r} is missing or malformed. Restore the file.")
        values["specs"] = {name: parse_spec(spec, f"{path}: {name}") for name, spec in values["specs"].items()}
        return cls(**values)


def parse_spec(content: Any, place: str) -> ShardSpec:
    try:
        return ShardSpec(**content)
    except (TypeError, ShardingError) as error:
        raise CheckpointError(f'{place} is not a shard spec such as {{"dim": 0, "segments": [64]}}: {error}') from None


def is_recipe(recipe: Any, keys: tuple[str, ...] = ("name", "class", "module")) -> bool:
    kinds = {"kwargs": dict, "unrecorded": dict, "args": list, "replaces": list, "settings": list}
    kinds |= {"state": dict, "tensors": dict, "derived": dict, "fallbacks": dict, "not_json": list}
    return (
        isinstance(recipe, dict)
        and all(isinstance(recipe.get(key), str) for key in keys)
        and all(isinstance(recipe.get(key, kind()), kind) for key, kind in kinds.items())
        and all(isinstance(name, str) for name in (*recipe.get("replaces", ()), *recipe.get("settings", ())))
    )


_SOUND: dict[str, Any] = {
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
