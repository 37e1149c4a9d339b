"""Writes whole tensors as a checkpoint of any shard count, one block of one tensor at a time."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sat.checkpoint.folders import HF_CONFIG, LATEST, SAT_CONFIG, shard_name
from sat.checkpoint.manifest import Manifest
from sat.checkpoint.reshard import check_splittable, shard_of
from sat.checkpoint.safetensors_io import write_safetensors
from sat.checkpoint.source import Box, LazyTensor, TensorSource
from sat.checkpoint.torch_io import write_torch
from sat.errors import CheckpointError, did_you_mean
from sat.sharding import ShardSpec
from sat.files import write_json

FORMATS = ("safetensors", "pt", "hf")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint apart from any file format or shard count."""

    config: dict[str, Any]
    #: Whole, and each tied tensor once.
    tensors: TensorSource
    manifest: Manifest
    tag: str = "1"
    #: Further entries for `.pt` files, such as the iteration.
    extra: dict[str, Any] = field(default_factory=dict)


def check_format(format: str) -> None:
    if format not in FORMATS:
        raise CheckpointError(f"Unknown format {format!r}.{did_you_mean(format, FORMATS)} Use safetensors, pt or hf.")


def stored_specs(specs: Mapping[str, ShardSpec], weights_format: str) -> dict[str, ShardSpec]:
    """The specs by which files of this format are divided."""
    return {name: spec for name, spec in specs.items() if not (weights_format == "pt" and spec.whole_in_pt)}


def plan_shards(checkpoint: Checkpoint, world: int, weights_format: str) -> list[dict[str, LazyTensor]]:
    """What each file will hold. This raises for a split that cannot be made, and reads nothing."""
    tensors, specs = dict(checkpoint.tensors), stored_specs(checkpoint.manifest.specs, weights_format)
    if weights_format == "pt":  # SwissArmyTransformer knows no ties and wants every key
        tensors |= {alias: tensors[name] for alias, name in checkpoint.manifest.ties.items()}
    check_splittable(tensors, specs, world)
    for name in tensors if weights_format == "pt" else ():
        if name in specs and specs[name].size % world:
            raise CheckpointError(
                f"SwissArmyTransformer could not open this split: the vocabulary of {specs[name].size} in {name} is "
                f"not divisible by {world}, and it does not pad. Use the safetensors format, which does."
            )
    return [{name: shard_of(t, specs.get(name), rank, world) for name, t in tensors.items()} for rank in range(world)]


def write_shard(tensors: TensorSource, checkpoint: Checkpoint, folder: Path, rank: int, weights_format: str) -> None:
    path = folder / checkpoint.tag / shard_name(rank, weights_format)
    path.parent.mkdir(exist_ok=True)
    if weights_format == "pt":
        write_torch(tensors, path, checkpoint.extra)
    else:
        write_safetensors(tensors, path)


def write_shards(shards: Sequence[TensorSource], checkpoint: Checkpoint, folder: Path, weights_format: str) -> None:
    """Every shard and the description, from one process."""
    for rank, tensors in enumerate(shards):
        write_shard(tensors, checkpoint, folder, rank, weights_format)
    write_description(checkpoint, folder, len(shards), weights_format)


def write_description(checkpoint: Checkpoint, folder: Path, world: int, weights_format: str) -> None:
    """Everything but the shards."""
    manifest = dataclasses.replace(checkpoint.manifest, model_parallel_size=world, weights_format=weights_format)
    manifest.write(folder / checkpoint.tag)
    write_json(checkpoint.config | {"model_parallel_size": world}, folder / SAT_CONFIG)
    (folder / LATEST).write_text(checkpoint.tag, encoding="utf-8")


def write_hugging_face(config: dict[str, Any], tensors: TensorSource, folder: Path) -> None:
    write_safetensors(tensors, folder / "model.safetensors")
    write_json(config, folder / HF_CONFIG)


def reporting(tensors: TensorSource, advance: Callable[[int], Any]) -> dict[str, LazyTensor]:
    """The same tensors, telling `advance` the size of each read."""

    def watched(tensor: LazyTensor) -> LazyTensor:
        def fetch(box: Box) -> Any:
            block = tensor.fetch(box)
            advance(block.nbytes)
            return block

        return dataclasses.replace(tensor, fetch=fetch)

    watchers = {id(tensor): watched(tensor) for tensor in tensors.values()}
    return {name: watchers[id(tensor)] for name, tensor in tensors.items()}
