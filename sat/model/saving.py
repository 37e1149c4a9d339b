"""Writes a live model as a checkpoint."""

import dataclasses
import os
import tempfile
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sat.checkpoint import writer
from sat.checkpoint.folders import SatFolder
from sat.checkpoint.manifest import Manifest
from sat.checkpoint.source import LazyTensor
from sat.checkpoint.staging import staged
from sat.checkpoint.writer import Checkpoint
from sat.errors import CheckpointError, listing, warn
from sat.model import settings
from sat.model.export import to_hugging_face
from sat.model.recipes import Recipe, describe_unrecorded, mixin_recipe, recipe_for
from sat.model.stored import Stored
from sat.model.weights import find_ties, live_tensors
from sat.mpu.initialize import global_rank
from sat.mpu.sharded import shard_specs
from sat.tokenization.tokenizer import FILE_NAMES as TOKENIZER_FILES

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel

#: Our config fields that SwissArmyTransformer would ignore, with the values that it computes by.
_FIXED_IN_ORIGINAL = {"hidden_act": (None, "gelu_tanh"), "rotary_base": (10000,)}


def save(
    model: "BaseModel",
    folder: str | os.PathLike[str],
    format: str,
    overwrite: bool,
    tag: str = "1",
    extra: dict[str, Any] | None = None,
) -> None:
    """Only the ranks of the first data-parallel replica write. The others return at once."""
    writer.check_format(format)
    group = model.transformer.parallel_group
    if global_rank() >= group.size:
        return
    checkpoint = dataclasses.replace(describe(model), tag=tag, extra=extra or {})
    if group.rank == 0:
        _warn_of_losses(model, checkpoint, format)
    with ExitStack() as cleanup:
        destination = Path(folder).expanduser()
        opened = group.together(
            lambda: None if group.rank else cleanup.enter_context(staged(destination, overwrite, outdated_entries))
        )
        stage = group.gather_objects(opened)[0]
        assert stage is not None
        if group.size == 1:
            write(model, checkpoint, stage, format, 1)
        else:
            _write_from_ranks(model, checkpoint, stage, format)

        def finish() -> None:
            if group.rank == 0 and model.tokenizer is not None:
                model.tokenizer.save_pretrained(stage)
            cleanup.close()

        group.together(finish)


def describe(model: "BaseModel") -> Checkpoint:
    """The model as a checkpoint whose tensors are this rank's."""
    live = live_tensors(model)
    if unset := [name for name, tensor in live.items() if tensor.is_meta]:
        raise CheckpointError(f"{listing(unset, 3)} are on the meta device and have no values to save.")
    manifest = manifest_of(model)
    tensors = {name: LazyTensor.of(tensor) for name, tensor in live.items() if name not in manifest.ties}
    return Checkpoint(settings.saved_config(model), tensors, manifest)


def manifest_of(model: "BaseModel") -> Manifest:
    added = [name for name in model.mixins if name not in model._entries or not model._entries[name].from_constructor]
    return Manifest(
        model=recipe_for(type(model), [], model._constructor_kwargs),
        mixins=[_recipe(model, name) for name in added],
        removed_mixins=list(model._removed),
        ties=find_ties(live_tensors(model)),
        specs=shard_specs(model, model.transformer.parallel_group.size),
    )


def outdated_entries(folder: Path) -> list[str]:
    """What must not outlive the checkpoint that is being replaced."""
    entries = writer.checkpoint_entries(folder)
    return [*entries, *TOKENIZER_FILES] if entries else []


def write(model: "BaseModel", checkpoint: Checkpoint, stage: Path, format: str, world: int) -> None:
    """Write whole tensors from one process."""
    if format == "hf":
        writer.write_hugging_face(*to_hugging_face(model, checkpoint), stage)
        return
    for rank, tensors in enumerate(writer.plan_shards(checkpoint, world, format)):
        writer.write_shard(tensors, checkpoint, stage, rank, format)
    writer.write_description(checkpoint, stage, world, format)


def _write_from_ranks(model: "BaseModel", checkpoint: Checkpoint, stage: Path, format: str) -> None:
    """Each rank writes its own shard. For another format the first then converts the files, so no rank holds all."""
    group = model.transformer.parallel_group
    scratch = None if group.rank or format == "safetensors" else tempfile.TemporaryDirectory(dir=stage)
    target = group.gather_objects(Path(scratch.name) if scratch else stage)[0]

    def write_own_shard() -> None:
        if not target.is_dir():
            raise CheckpointError(f"Rank {group.rank} cannot see {target}. Save to a folder that all ranks share.")
        writer.write_shard(checkpoint.tensors, checkpoint, target, group.rank, "safetensors")

    def describe_and_convert() -> None:
        if group.rank == 0:
            writer.write_description(checkpoint, target, group.size, "safetensors")
            whole = Stored(SatFolder(target)).whole_tensors({})  # raises if the ranks' whole tensors have diverged
            if scratch is not None:
                with scratch:
                    write(model, dataclasses.replace(checkpoint, tensors=whole), stage, format, group.size)

    group.together(write_own_shard)
    group.together(describe_and_convert)


def _recipe(model: "BaseModel", name: str) -> Recipe:
    entry, chains = model._entries.get(name), model._binding.plan.chains.values()
    # Whom it displaces as the stack now stands: mixins that have come and gone since do not count.
    lines = ([*chain.displaced, chain.provider] for chain in chains if chain.provider)
    replaces = {old.owner for line in lines for old, new in pairwise(line) if new.owner == name}
    return {
        "name": name,
        **mixin_recipe(model.mixins[name]),
        "reinit": bool(entry and entry.reinit),
        "replaces": sorted(replaces),
    }


def _warn_of_losses(model: "BaseModel", checkpoint: Checkpoint, format: str) -> None:
    if format == "hf":  # refuses whatever it cannot hold
        return
    manifest = checkpoint.manifest
    if unrecorded := describe_unrecorded(manifest.model):
        warn(
            f"A checkpoint cannot record these arguments of the model: {unrecorded}. "
            "Pass them again to from_pretrained."
        )
    for recipe in manifest.mixins:
        if unrecorded := describe_unrecorded(recipe):
            warn(
                f"A checkpoint cannot record these arguments of the mixin {recipe['name']!r}: {unrecorded}. "
                "Its weights are saved; load with "
                f"mixins={{{recipe['name']!r}: {recipe['class'].rpartition('.')[2]}(...)}}."
            )
    unknown = [key for key, values in _FIXED_IN_ORIGINAL.items() if getattr(model.config, key) not in values]
    if format == "pt" and unknown:
        warn(
            f"SwissArmyTransformer has no setting {listing(unknown)}, "
            "so it would compute other results from this checkpoint."
        )
