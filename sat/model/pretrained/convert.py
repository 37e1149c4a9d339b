"""Rewrites a checkpoint with another shard count, format or dtype, in one process and without loading the model."""

import dataclasses
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sat.checkpoint import checksums, original_sat, overwriting, writer
from sat.checkpoint.folders import SatFolder
from sat.checkpoint.lazy_tensor import TensorSource
from sat.checkpoint.manifest import Manifest
from sat.checkpoint.reshard import matching, specs_from_file
from sat.checkpoint.staging import check_destination, staged
from sat.checkpoint.writer import Checkpoint
from sat.companions import kind_of
from sat.errors import CheckpointError, ShardingError, listing
from sat.files import user_path
from sat.model import settings
from sat.model.core import HookedModel
from sat.model.pretrained import companion_files, lineage, saving, weights
from sat.model.pretrained.hf_export import to_hugging_face
from sat.model.pretrained.reader import ADAPTER_NAME, StoredCheckpoint, open_checkpoint
from sat.model.pretrained.recipes import ModelBuilder, check_size, without_weights
from sat.model.recording import attributes
from sat.mpu.groups import SINGLE_RANK, using_group
from sat.sharding import ShardSpec

_LAYER = re.compile(r"transformer\.layers\.(\d+)\.")


@dataclass(frozen=True)
class Conversion:
    """Reports what `convert_checkpoint` wrote, or in a dry run would have written."""

    source_shards: int
    tensors: int
    #: The bytes of weights in each new file.
    shard_bytes: list[int]


def convert_checkpoint(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    model_parallel_size: int = 1,
    format: str = "safetensors",
    dtype: torch.dtype | str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    spec_file: str | os.PathLike[str] | None = None,
    replicate: Sequence[str] = (),
    specific_iteration: int | str | None = None,
    script_adds: str | Sequence[str] = (),
    **location: Any,
) -> Conversion:
    """Rewrite the checkpoint `source`, a name or a folder, into `destination`. Every check comes before any write.

    Args:
        model_parallel_size: the number of tensor-parallel shards to write.
        format: "safetensors", "pt" for SwissArmyTransformer, or "hf" for transformers.
        dtype: cast the floating-point tensors to this.
        dry_run: run the checks and return the sizes, but write nothing.
        spec_file: a JSON file that maps globs to shard specs, for tensors whose sharding neither a manifest, a known
            class nor their names explain.
        replicate: globs of such tensors that every rank holds in full.
        script_adds: for "pt", the mixins that SwissArmyTransformer's script adds itself before it loads.
        location: `from_pretrained`'s options for finding a model, such as `url` and `revision`.
    """
    world, destination = model_parallel_size, user_path(destination)
    writer.check_format(format)
    if type(world) is not int or world < 1 or (format == "hf" and world != 1):
        raise ShardingError(
            f"Cannot write {world} shards: the count must be {'1 for hf' if format == 'hf' else '1 or more'}."
        )
    check_destination(destination, overwrite)
    overwriting.refuse_run(destination)
    stored = open_checkpoint(source, specific_iteration, **location)
    if stored.adapter is not None:
        raise CheckpointError(
            f"{stored.place} has a PEFT adapter beside its weights, which is a part of that model. First load it with "
            f"from_pretrained and save it, or run sat export with --merge-lora or --without {ADAPTER_NAME}."
        )

    if dtype is None:
        stored.keep_stored_dtype()
    companions = companion_files.files_of_checkpoint(stored)
    checkpoint = _read(stored, world, spec_file, [replicate] if isinstance(replicate, str) else replicate)
    checkpoint = saving.for_folder(checkpoint, destination, {str(kind_of(name)) for name in companions})
    if dtype is not None:
        cast = settings.as_dtype(dtype)
        tensors = {k: t.cast(cast) if t.dtype.is_floating_point else t for k, t in checkpoint.tensors.items()}
        checkpoint = dataclasses.replace(checkpoint, tensors=tensors)
    if format == "pt":
        original_sat.check_export(checkpoint, [script_adds] if isinstance(script_adds, str) else script_adds)
        checkpoint = original_sat.for_original(checkpoint, world)

    config: dict[str, Any] = {}
    shards: Sequence[TensorSource]
    if format == "hf":
        model = skeleton(stored)
        _check_fit(model, stored)
        config, tensors = to_hugging_face(model, checkpoint)
        shards = [tensors]
    else:
        shards = writer.plan_shards(checkpoint, world, format)
    stored.warn_about_left_out()
    sizes = [_size_in_bytes(shard) for shard in shards]
    if not dry_run:
        with staged(destination, overwrite, overwriting.prepare_overwrite) as stage, _progress_bar(sum(sizes)) as bar:
            shards = [writer.with_progress(shard, bar.update) for shard in shards]
            if format == "hf":
                writer.write_hugging_face(config, shards[0], stage)
            else:
                writer.write_shards(shards, checkpoint, stage, format)
            companion_files.write(companions, stored.settings, stage)
            saving.copy_named_paths(stored.folder.root, settings.inner_paths(stored.settings).values(), stage)
            if format != "hf":
                checksums.seal(stage, checkpoint.tag)
    return Conversion(len(stored.shards), len(checkpoint.tensors), sizes)


def _size_in_bytes(shard: TensorSource) -> int:
    """Add up the sizes of a shard's tensors, counting one that has several names once."""
    distinct = {id(tensor): tensor for tensor in shard.values()}
    return sum(tensor.nbytes for tensor in distinct.values())


def _progress_bar(size: int) -> Any:
    from tqdm import tqdm

    return tqdm(total=size, unit="B", unit_scale=True, disable=not (sys.stderr and sys.stderr.isatty()), leave=False)


def skeleton(stored: StoredCheckpoint) -> Any:
    """Build the checkpoint's model unsharded and without weights, to inspect its structure at no cost in memory."""
    with using_group(SINGLE_RANK):
        builder = ModelBuilder(stored.model_class(), stored)
        check_size(builder)
        model = without_weights(lambda: builder.build()[0])
    if stored.manifest is not None:
        weights.restore_ties(model, stored)
        attributes.restore(model, stored.manifest.attributes, stored.place)
    return model


def _read(
    stored: StoredCheckpoint, world: int, spec_file: str | os.PathLike[str] | None, replicate: Sequence[str]
) -> Checkpoint:
    """Describe the stored model as a `Checkpoint` of full, lazy tensors, with a spec for each that is to be sharded."""
    _check_layer_count(stored)
    manifest, config, names = stored.manifest, stored.settings, stored.shards[0]
    known: dict[str, ShardSpec | None]  # None for a replicated tensor, and no entry if it is not known
    if manifest is not None:
        if not manifest.undescribed:
            _check_recorded_fit(stored)
        described = [name for name in (*names, *manifest.ties) if name not in manifest.undescribed]
        known = {name: manifest.specs.get(name) for name in described}
    elif stored.class_is_known:
        model = skeleton(stored)
        _check_fit(model, stored, allow_extra=stored.hugging_face is None)
        lineage.note_loaded(model, stored)
        manifest = saving.manifest_of(model)
        ties = {alias: main for alias, main in manifest.ties.items() if main in names}
        manifest = dataclasses.replace(manifest, ties=ties)
        live = weights.live_tensors(model)
        names = {name: tensor for name, tensor in names.items() if name in live or not stored.is_spare(name)}
        known = stored.specs_by_name() | {name: manifest.specs.get(name) for name in live}
        if stored.hugging_face:
            config = config | model.config.to_dict()
    else:
        manifest, known = Manifest(), stored.specs_by_name()

    if spec_file is not None:
        _add_specs_from_file(known, spec_file, names, len(stored.shards))
    for pattern in replicate:
        for name in matching(pattern, names, "--replicate"):
            known.setdefault(name, None)
    undescribed = [name for name in names if name not in known]
    if undescribed and max(world, len(stored.shards)) > 1:
        raise CheckpointError(
            f"{stored.place} does not say how these are sharded among ranks: {listing(undescribed)}. Load the code of "
            "their model with --import FILE.py, pass --replicate GLOB if each rank holds them in full, "
            "or give --spec FILE."
        )

    specs = {name: spec for name, spec in known.items() if spec is not None}
    unsharded = stored.unsharded_tensors(specs)
    tensors = {name: tensor for name, tensor in unsharded.items() if name in names and name not in manifest.ties}
    manifest = dataclasses.replace(manifest, specs=specs, undescribed=undescribed, frozen_files=[], settings={})
    tag = stored.folder.tag if isinstance(stored.folder, SatFolder) and stored.folder.tag != "." else "1"
    return Checkpoint(config, tensors, manifest, tag)


def _add_specs_from_file(
    known: dict[str, ShardSpec | None], spec_file: str | os.PathLike[str], tensors: TensorSource, shard_count: int
) -> None:
    """Add the user's shard specs to `known`, refusing any that contradicts one that is already there."""
    for name, spec in specs_from_file(user_path(spec_file), tensors, shard_count).items():
        existing = known.get(name)
        if existing is None:
            known[name] = spec
        elif spec is None or (spec.dim, spec.segments) != (existing.dim, existing.segments):
            raise CheckpointError(
                f"{spec_file} gives {name} the spec {spec}, but it is known to be {existing}. Narrow the glob."
            )


def _check_fit(model: HookedModel, stored: StoredCheckpoint, allow_extra: bool = False) -> None:
    """Raise if the stored weights are not those of `model`, which was built from the stored config."""
    match = weights.match(model, SINGLE_RANK, stored)
    # SwissArmyTransformer's files do not record added mixins, which may have renamed or replaced weights.
    if not (allow_extra and match.unexpected) and (report := match.report()):
        raise CheckpointError(f"{report} The config does not describe these weights.")


def _check_recorded_fit(stored: StoredCheckpoint) -> None:
    """Refuse a checkpoint of sat's own that would not load. If its classes are not imported, it cannot be checked."""
    assert stored.manifest is not None
    try:
        model = skeleton(stored)
    except (CheckpointError, RuntimeError):  # a class is not imported, or needs real weights or an argument
        return
    _check_fit(model, stored)


def _check_layer_count(stored: StoredCheckpoint) -> None:
    """Compare `num_layers` with the stored keys. Unlike the other checks, this needs none of the model's code."""
    numbers = {int(match[1]) for name in stored.shards[0] if (match := _LAYER.match(name))}
    count = stored.settings.get("num_layers")
    if numbers and isinstance(count, int) and max(numbers) + 1 != count:
        raise CheckpointError(
            f"{stored.config_file} sets num_layers to {count}, but the weights have {max(numbers) + 1} layers. "
            "Correct it."
        )
