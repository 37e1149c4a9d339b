"""Writes a live model as a checkpoint."""

import dataclasses
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sat.checkpoint import checksums, original_sat, overwriting, writer
from sat.checkpoint.folders import SatFolder
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.checkpoint.manifest import Manifest
from sat.checkpoint.staging import staged
from sat.checkpoint.writer import Checkpoint
from sat.errors import CheckpointError, listing, warn
from sat.files import user_path
from sat.model import mixin_stack
from sat.model.core import HookedModel
from sat.model.ownership import foreign_wrappers
from sat.model.pretrained import bases, companion_files, settings
from sat.model.pretrained.blueprint import ROTARY_SETTINGS
from sat.model.pretrained.export import to_hugging_face
from sat.model.pretrained.recipes import describe_unrecorded, stack_recipe
from sat.model.pretrained.stored import Stored
from sat.model.pretrained.weights import find_ties, live_tensors
from sat.model.recording import attributes
from sat.model.recording.calls import recipe_for
from sat.mpu.groups import global_rank
from sat.mpu.sharded import shard_specs


def save(
    model: HookedModel,
    folder: str | os.PathLike[str],
    format: str,
    overwrite: bool,
    tag: str = "1",
    extra: dict[str, Any] | None = None,
    outdated: Callable[[Path, Path], list[str]] | None = None,
    script_adds: Collection[str] | None = (),
) -> None:
    """Only the ranks of the first data-parallel replica write. The others return at once.

    With `script_adds=None`, the `pt` format is a script's own checkpoint and not an export, so nothing is refused.
    """
    writer.check_format(format)
    group = model.transformer.parallel_group
    if global_rank() >= group.size:
        return
    destination, is_export = user_path(folder), script_adds is not None
    group.together(lambda: overwriting.refuse_run(destination, None if is_export else tag))
    checkpoint = dataclasses.replace(describe(model), tag=tag, extra=extra or {})
    checkpoint = group.together(lambda: for_folder(checkpoint, destination, companion_files.kinds_of_model(model)))
    if format == "pt":
        group.together(lambda: None if group.rank else _check_for_original(model, checkpoint, script_adds))
    if group.rank == 0:
        warn_of_losses(model, checkpoint, format)
    with ExitStack() as cleanup:
        opened = group.together(
            lambda: (
                None
                if group.rank
                else cleanup.enter_context(staged(destination, overwrite, outdated or overwriting.make_way))
            )
        )
        stage = group.gather_objects(opened)[0]
        assert stage is not None
        if group.size == 1:
            _write(model, checkpoint, stage, format, 1, is_export)
        else:
            _write_from_ranks(model, checkpoint, stage, format, is_export)

        def finish() -> None:
            if group.rank == 0:
                complete(model, stage, tag, format)
            cleanup.close()

        group.together(finish)
    bases.note_saved(model, destination, None if format == "hf" else tag)


def complete(model: HookedModel, stage: Path, tag: str, format: str, frozen: Iterable[Path] = ()) -> None:
    """Add what travels with the weights, and then the checksums. Nothing may be written to the stage after this.

    `frozen` are the files of a run that hold further weights of this iteration.
    """
    for processor in (model.tokenizer, model.image_processor):
        if processor is not None:
            processor.save_pretrained(stage)
    companion_files.write(companion_files.files_of_model(model), vars(model.config), stage)
    if format == "hf":
        return
    if model.provenance.source is not None:
        copy_named_paths(model.provenance.source, settings.companions(model).values(), stage)
    checksums.seal(stage, tag, frozen)


def describe(model: HookedModel) -> Checkpoint:
    """The model as a checkpoint whose tensors are this rank's."""
    live = live_tensors(model)
    if unset := [name for name, tensor in live.items() if tensor.is_meta]:
        raise CheckpointError(f"{listing(unset, 3)} are on the meta device and have no values to save.")
    if wrapped := foreign_wrappers(model):
        raise CheckpointError(
            f"A mixin of another model on this transformer has wrapped {listing(wrapped, 3)}, "
            "and this model's checkpoint "
            "could not rebuild that. Merge or delete it first, or give each model its own transformer with fork()."
        )
    manifest = manifest_of(model)
    tensors = {name: LazyTensor.of(tensor) for name, tensor in live.items() if name not in manifest.ties}
    return Checkpoint(settings.saved_config(model), tensors, manifest)


def manifest_of(model: HookedModel) -> Manifest:
    mixins, entries = model.named_mixins(), model.mixin_stack.all_entries()
    added = [name for name in mixins if name not in entries or not entries[name].from_constructor]
    extras = [key for key in settings.saved_config(model) if key not in model.config.field_names()]
    spent = [name for name, mixin in mixins.items() if getattr(mixin, "is_merged", False)]
    frozen = [name for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad]
    changes = hand_changes(model)
    recipe = recipe_for(type(model), model.provenance.constructor_args, model.provenance.constructor_kwargs) | {
        "settings": extras,
        "not_json": sorted(settings.unsaved_settings(model)),
        "fallbacks": settings.undeclared_settings(model),
        "rotary": [model.config.to_dict().get(key) for key in ROTARY_SETTINGS],
    }
    if any(leaf.transformer.varied_layers for leaf in model.leaf_models()):
        recipe["varies_layers"] = True
    later = {module for name in added for module in mixins[name].modules()}
    if model.transformer.parallel_group.size == 1 and (tensors := attributes.initial_tensors(model, skip=later)):
        recipe |= {"tensors": tensors, "built_from": settings.digest(model)}
    return Manifest(
        model=recipe,
        mixins=[stack_recipe(model, name) for name in added if name not in spent],
        removed_mixins=[*model.mixin_stack.all_removed(), *(name for name in spent if name not in added)],
        ties=find_ties(live_tensors(model)),
        specs=shard_specs(model, model.transformer.parallel_group.size),
        bases=bases.record(model),
        # What was frozen for the sake of an adapter has no reason to stay so once that is merged.
        frozen=[] if spent else frozen,
        attributes=changes.values,
        unrecorded=changes.unrecorded | dict.fromkeys(settings.late_mixins(model), "added by hand"),
    )


def hand_changes(model: HookedModel) -> attributes.Changes:
    """The attributes of the model and its mixins that loading would not bring back by itself."""
    merged = [mixin for mixin in model.named_mixins().values() if getattr(mixin, "is_merged", False)]
    return attributes.changed(model, mixin_stack.steps_of(model), skip=merged)


def for_folder(checkpoint: Checkpoint, destination: Path, companion_kinds: Collection[str]) -> Checkpoint:
    """The checkpoint as it is to be written over whatever `destination` holds."""
    leftovers = overwriting.leftovers(destination, companion_kinds)
    return dataclasses.replace(checkpoint, manifest=dataclasses.replace(checkpoint.manifest, leftovers=leftovers))


def copy_named_paths(root: Path, names: Iterable[str], stage: Path) -> None:
    """Copy the files and folders that the config's `*_path` settings name."""
    for name in names:
        source, target = root / name, stage / name
        if source.exists() and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if source.is_dir() else shutil.copyfile)(source, target)


def _write(model: HookedModel, checkpoint: Checkpoint, stage: Path, format: str, world: int, is_export: bool) -> None:
    """Write whole tensors from one process."""
    if format == "pt":
        checkpoint = original_sat.for_original(checkpoint, world, is_export)
    if format == "hf":
        writer.write_hugging_face(*to_hugging_face(model, checkpoint), stage)
    else:
        writer.write_shards(writer.plan_shards(checkpoint, world, format), checkpoint, stage, format)


def _write_from_ranks(model: HookedModel, checkpoint: Checkpoint, stage: Path, format: str, is_export: bool) -> None:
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
                    _write(model, dataclasses.replace(checkpoint, tensors=whole), stage, format, group.size, is_export)

    group.together(write_own_shard)
    group.together(describe_and_convert)


def warn_of_losses(model: HookedModel, checkpoint: Checkpoint, format: str, is_run: bool = False) -> None:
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
    if names := manifest.model["not_json"]:
        warn(
            f"The settings {listing(names)} are not JSON and are not saved. Pass them in args when you load the model."
        )
    by_hand = hand_changes(model)
    changes = [*settings.unrecorded_changes(model), *(f"{key} is {what}" for key, what in by_hand.unrecorded.items())]
    if by_hand.hooked and not is_run:  # those of a run mostly watch it
        changes.append(f"{listing(by_hand.hooked, 3)} has torch forward hooks")
    if changes:
        warn(
            f"A checkpoint cannot record that {listing(changes)}. Make such changes in a constructor or a mixin, "
            "or again after loading with strict=False."
        )


def _check_for_original(model: HookedModel, checkpoint: Checkpoint, script_adds: Collection[str] | None) -> None:
    if script_adds is not None:
        hooks = [f"that {path} has torch forward hooks" for path in hand_changes(model).hooked]
        nested = [f"that {change}" for change in settings.unrecorded_changes(model)]
        original_sat.check_export(checkpoint, script_adds, [*hooks, *nested])
    elif lost := original_sat.lost_on_original(checkpoint):
        warn(f"SwissArmyTransformer would not restore {listing(lost)} from this checkpoint. sat does.")
