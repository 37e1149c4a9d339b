"""Writes a checkpoint's files for any tensor-parallel size, holding one block of one tensor in memory at a time.

The functions write straight into the folder that they are given. Callers make that atomic with `staging.staged`.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from sat.checkpoint.folders import HF_CONFIG, LATEST, SAT_CONFIG, shard_name
from sat.checkpoint.lazy_tensor import Box, LazyTensor, TensorSource
from sat.checkpoint.manifest import Manifest
from sat.checkpoint.reshard import check_splittable, shard_of
from sat.checkpoint.tensor_files import write_safetensors, write_torch
from sat.errors import CheckpointError, did_you_mean
from sat.files import write_json
from sat.sharding import ShardSpec

FORMATS = ("safetensors", "pt", "hf")


@dataclass(frozen=True)
class Checkpoint:
    """The content of a checkpoint, independent of its file format and of its tensor-parallel size."""

    config: dict[str, Any]
    #: The unsharded tensors. A tied tensor appears under one name only.
    tensors: TensorSource
    manifest: Manifest
    #: The name of the iteration's folder.
    tag: str = "1"
    #: Further entries for `.pt` files, such as the iteration.
    extra: dict[str, Any] = field(default_factory=dict)


def check_format(format: str) -> None:
    """Raise unless `format` names a checkpoint format that sat can write."""
    if format not in FORMATS:
        raise CheckpointError(f"Unknown format {format!r}.{did_you_mean(format, FORMATS)} Use safetensors, pt or hf.")


def stored_specs(specs: Mapping[str, ShardSpec], weights_format: str) -> dict[str, ShardSpec]:
    """Return the shard specs that apply to files of this format. `.pt` files keep some tensors replicated."""
    return {name: spec for name, spec in specs.items() if not (weights_format == "pt" and spec.whole_in_pt)}


def plan_shards(checkpoint: Checkpoint, world: int, weights_format: str) -> list[dict[str, LazyTensor]]:
    """Return the state dict of each of `world` tensor-parallel ranks, without reading any values.

    Raises if a tensor cannot be split that many ways, so a save fails before it has written anything.
    """
    tensors = dict(checkpoint.tensors)
    specs = stored_specs(checkpoint.manifest.specs, weights_format)
    if weights_format == "pt":  # SwissArmyTransformer expects tied weights under every one of their names
        tensors |= {alias: tensors[name] for alias, name in checkpoint.manifest.ties.items()}
    check_splittable(tensors, specs, world)
    if weights_format == "pt":
        for name in tensors:
            if name in specs and specs[name].size % world:
                raise CheckpointError(
                    f"SwissArmyTransformer could not open this split: the vocabulary of {specs[name].size} in {name} "
                    f"is not divisible by {world}, and it does not pad. Use the safetensors format, which does."
                )
    shards = []
    for rank in range(world):
        shards.append({name: shard_of(tensor, specs.get(name), rank, world) for name, tensor in tensors.items()})
    return shards


def write_shard(tensors: TensorSource, checkpoint: Checkpoint, folder: Path, rank: int, weights_format: str) -> None:
    """Write one rank's weights file into the iteration's folder under `folder`."""
    path = folder / checkpoint.tag / shard_name(rank, weights_format)
    path.parent.mkdir(exist_ok=True)
    if weights_format == "pt":
        write_torch(tensors, path, checkpoint.extra)
    else:
        write_safetensors(tensors, path)


def write_shards(shards: Sequence[TensorSource], checkpoint: Checkpoint, folder: Path, weights_format: str) -> None:
    """Write all ranks' weights files from this one process, and then the manifest, the config and `latest`."""
    for rank, tensors in enumerate(shards):
        write_shard(tensors, checkpoint, folder, rank, weights_format)
    write_description(checkpoint, folder, len(shards), weights_format)


def write_description(checkpoint: Checkpoint, folder: Path, world: int, weights_format: str) -> None:
    """Write the small files of a checkpoint: the manifest, `model_config.json` and `latest`."""
    manifest = dataclasses.replace(checkpoint.manifest, model_parallel_size=world, weights_format=weights_format)
    manifest.write(folder / checkpoint.tag)
    write_json(checkpoint.config | {"model_parallel_size": world}, folder / SAT_CONFIG)
    (folder / LATEST).write_text(checkpoint.tag, encoding="utf-8")


def write_hugging_face(config: dict[str, Any], tensors: TensorSource, folder: Path) -> None:
    """Write `model.safetensors` and `config.json`. Both arguments must already use Hugging Face's names."""
    write_safetensors(tensors, folder / "model.safetensors")
    write_json(config, folder / HF_CONFIG)


def with_progress(tensors: TensorSource, advance: Callable[[int], object]) -> dict[str, LazyTensor]:
    """Wrap the tensors so that each read calls `advance` with its size in bytes, to drive a progress bar."""

    def wrap(tensor: LazyTensor) -> LazyTensor:
        def fetch(box: Box) -> torch.Tensor:
            block = tensor.fetch(box)
            advance(block.nbytes)
            return block

        return dataclasses.replace(tensor, fetch=fetch)

    # Tied names must keep sharing one object, which is how `write_torch` recognises them.
    wrapped = {id(tensor): wrap(tensor) for tensor in tensors.values()}
    return {name: wrapped[id(tensor)] for name, tensor in tensors.items()}
