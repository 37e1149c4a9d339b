"""Implements `save_pretrained`: describes a live model as a checkpoint, and writes that atomically from its ranks."""

import dataclasses
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from sat.checkpoint import checksums, original_sat, overwriting, writer
from sat.checkpoint.folders import HF_CONFIG, HuggingFaceFolder, SatFolder
from sat.checkpoint.manifest import Manifest
from sat.checkpoint.staging import staged
from sat.checkpoint.writer import Checkpoint
from sat.errors import CheckpointError, DestinationExistsError, listing, warn
from sat.files import user_path
from sat.model import mixin_stack, settings
from sat.model.core import HookedModel
from sat.model.ownership import added_mixins, wrapped_by_other_models
from sat.model.pretrained import companion_files, lineage
from sat.model.pretrained.deferred import as_lazy_tensor
from sat.model.pretrained.hf_export import to_hugging_face
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.pretrained.recipes import (
    ROTARY_SETTINGS,
    describe_unrecorded,
    late_nested_mixins,
    mixin_recipe,
    nested_changes,
)
from sat.model.pretrained.weights import find_ties, live_tensors
from sat.model.recording import attributes
from sat.model.recording.arguments import recipe_for
from sat.mpu.groups import Group, global_rank
from sat.mpu.sharded import shard_specs

_T = TypeVar("_T")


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
    """Write the model to `folder`. Every rank must call this, but only the first data-parallel replica writes.

    Args:
        format: "safetensors", "pt" or "hf".
        tag: the name of the iteration's subfolder.
        extra: further entries for each `.pt` file, such as the iteration.
        outdated: given the destination and the staged folder, lists the files that the save replaces.
        script_adds: for "pt", the mixins that the reading script adds itself. None marks a script's own checkpoint,
            as opposed to an export, for which nothing is refused.
    """
    writer.check_format(format)
    group = model.transformer.parallel_group
    if global_rank() >= group.size:
        return
    destination, is_export = user_path(folder), script_adds is not None
    group.together(lambda: overwriting.refuse_run(destination, None if is_export else tag))
    checkpoint = dataclasses.replace(to_checkpoint(model), tag=tag, extra=extra or {})
    checkpoint = group.together(lambda: for_folder(checkpoint, destination, companion_files.kinds_of_model(model)))
    if format == "pt":
        _on_first_rank(group, lambda: _check_pt_format(model, checkpoint, script_adds))
    if group.rank == 0:
        warn_about_unsaved(model, checkpoint, format)
    with ExitStack() as cleanup:
        staging = staged(destination, overwrite, outdated or overwriting.prepare_overwrite)
        stage = group.gather_objects(_on_first_rank(group, lambda: cleanup.enter_context(staging)))[0]
        assert stage is not None
        if group.size == 1:
            _write(model, checkpoint, stage, format, 1, is_export)
        else:
            _write_from_ranks(model, checkpoint, stage, format, is_export)

        def commit() -> None:
            finalize(model, stage, tag, format)
            cleanup.close()

        _on_first_rank(group, commit)
    lineage.note_saved(model, destination, None if format == "hf" else tag)


def _on_first_rank(group: Group, work: Callable[[], _T]) -> _T | None:
    """Run `work` on the group's first rank, and return its result there. If it fails, every rank raises."""
    return group.together(lambda: work() if group.rank == 0 else None)


def finalize(model: HookedModel, stage: Path, tag: str, format: str, frozen: Iterable[Path] = ()) -> None:
    """Add the tokenizer and the other companion files to a staged checkpoint, and then its checksums.

    Nothing may be written to `stage` after this. `frozen` are the files in which a run keeps this iteration's frozen
    weights.
    """
    for processor in (model.tokenizer, model.image_processor):
        if processor is not None:
            processor.save_pretrained(stage)
    companion_files.write(companion_files.files_of_model(model), vars(model.config), stage)
    if format == "hf":
        return
    if model.provenance.source is not None:
        copy_named_paths(model.provenance.source, settings.bundled_paths(model).values(), stage)
    checksums.seal(stage, tag, frozen)


def to_checkpoint(model: HookedModel) -> Checkpoint:
    """Describe the model as a `Checkpoint`: its config, its manifest, and this rank's tensors, which are not copied."""
    live = live_tensors(model)
    if unset := [name for name, tensor in live.items() if tensor.is_meta]:
        raise CheckpointError(f"{listing(unset, 3)} are on the meta device and have no values to save.")
    if wrapped := wrapped_by_other_models(model):
        raise CheckpointError(
            f"A mixin of another model on this transformer has wrapped {listing(wrapped, 3)}, "
            "and this model's checkpoint "
            "could not rebuild that. Merge or delete it first, or give each model its own transformer with fork()."
        )
    manifest = manifest_of(model)
    tensors = {name: as_lazy_tensor(tensor) for name, tensor in live.items() if name not in manifest.ties}
    return Checkpoint(settings.saved_config(model), tensors, manifest)


def manifest_of(model: HookedModel) -> Manifest:
    """Build the model's manifest, with all that loading needs besides the config and the weights."""
    mixins, added = model.named_mixins(), added_mixins(model)
    fields = settings.fields_in_use(model)
    extras = [key for key in settings.saved_config(model) if key not in fields]
    merged = [name for name, mixin in mixins.items() if getattr(mixin, "is_merged", False)]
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
    if model.provenance.new_tokens:
        recipe["new_tokens"] = model.provenance.new_tokens
    # The added mixins' own recipes record these modules.
    in_added = {module for name in added for module in mixins[name].modules()}
    if model.transformer.parallel_group.size == 1 and (tensors := attributes.initial_tensors(model, skip=in_added)):
        recipe |= {"tensors": tensors, "built_from": settings.digest(model)}
    return Manifest(
        model=recipe,
        mixins=[mixin_recipe(model, name) for name in added if name not in merged],
        removed_mixins=[*model.mixin_stack.all_removed(), *(name for name in merged if name not in added)],
        ties=find_ties(live_tensors(model)),
        specs=shard_specs(model, model.transformer.parallel_group.size),
        bases=list(model.provenance.bases),
        # What was frozen for the sake of an adapter has no reason to stay so once that is merged.
        frozen=[] if merged else frozen,
        attributes=changes.values,
        unrecorded=changes.unrecorded | dict.fromkeys(late_nested_mixins(model), "added by hand"),
    )


def hand_changes(model: HookedModel) -> attributes.Changes:
    """Find the attributes of the model and its mixins that were changed by hand, which rebuilding would not restore."""
    merged = [mixin for mixin in model.named_mixins().values() if getattr(mixin, "is_merged", False)]
    rows = [mixin.token_rows for mixin in merged if hasattr(mixin, "token_rows")]
    return attributes.changed(model, mixin_stack.steps_of(model), skip=[*merged, *rows])


def for_folder(checkpoint: Checkpoint, destination: Path, companion_kinds: Collection[str]) -> Checkpoint:
    """Note in the checkpoint's manifest which companion files in `destination` belong to an earlier model.

    `companion_kinds` are the kinds of file, such as "tokenizer", that the new checkpoint brings itself.
    """
    _refuse_losing_parts(destination)
    leftovers = overwriting.leftovers(destination, companion_kinds)
    return dataclasses.replace(checkpoint, manifest=dataclasses.replace(checkpoint.manifest, leftovers=leftovers))


def _refuse_losing_parts(destination: Path) -> None:
    """Refuse to save over weights that loading leaves out, such as a vision tower, since no save has them."""
    if not (destination / HF_CONFIG).is_file():
        return
    try:
        left_out = StoredCheckpoint(HuggingFaceFolder(destination)).left_out
    except CheckpointError:  # it holds no model that sat could have loaded
        return
    if left_out:
        raise DestinationExistsError(
            f"{destination} also holds {listing(left_out)}, which sat does not load, so saving over it would lose "
            "them. Choose another folder."
        )


def copy_named_paths(root: Path, names: Iterable[str], stage: Path) -> None:
    """Copy the files and folders that the config's `*_path` settings name from `root` into the staged checkpoint."""
    for name in names:
        source, target = root / name, stage / name
        if source.exists() and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, target)
            else:
                shutil.copyfile(source, target)


def _write(model: HookedModel, checkpoint: Checkpoint, stage: Path, format: str, world: int, is_export: bool) -> None:
    """Write a checkpoint of unsharded tensors from one process, as `world` shards."""
    if format == "pt":
        checkpoint = original_sat.for_original(checkpoint, world, is_export)
    if format == "hf":
        writer.write_hugging_face(*to_hugging_face(model, checkpoint), stage)
    else:
        writer.write_shards(writer.plan_shards(checkpoint, world, format), checkpoint, stage, format)


def _write_from_ranks(model: HookedModel, checkpoint: Checkpoint, stage: Path, format: str, is_export: bool) -> None:
    """Write a sharded model, with each rank writing its own shard as safetensors.

    For another format, the shards go to a scratch folder and the first rank converts them, so that no rank ever holds
    the full model.
    """
    group = model.transformer.parallel_group
    scratch = None if group.rank or format == "safetensors" else tempfile.TemporaryDirectory(dir=stage)
    target = group.gather_objects(Path(scratch.name) if scratch else stage)[0]

    def write_own_shard() -> None:
        if not target.is_dir():
            raise CheckpointError(f"Rank {group.rank} cannot see {target}. Save to a folder that all ranks share.")
        writer.write_shard(checkpoint.tensors, checkpoint, target, group.rank, "safetensors")

    def describe_and_convert() -> None:
        writer.write_description(checkpoint, target, group.size, "safetensors")
        # This also raises if a replicated tensor has diverged between the ranks.
        tensors = StoredCheckpoint(SatFolder(target)).unsharded_tensors({})
        if scratch is not None:
            with scratch:
                _write(model, dataclasses.replace(checkpoint, tensors=tensors), stage, format, group.size, is_export)

    group.together(write_own_shard)
    _on_first_rank(group, describe_and_convert)


def warn_about_unsaved(model: HookedModel, checkpoint: Checkpoint, format: str, is_run: bool = False) -> None:
    """Warn about each argument, setting and change that the checkpoint cannot record, and say how to restore it."""
    if format == "hf":  # that export refuses whatever it cannot hold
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
    changes = [*nested_changes(model), *(f"{key} is {what}" for key, what in by_hand.unrecorded.items())]
    if by_hand.hooked and not is_run:  # during training, forward hooks are mostly there for logging
        changes.append(f"{listing(by_hand.hooked, 3)} has torch forward hooks")
    if changes:
        warn(
            f"A checkpoint cannot record that {listing(changes)}. Make such changes in a constructor or a mixin, "
            "or again after loading with strict=False."
        )


def _check_pt_format(model: HookedModel, checkpoint: Checkpoint, script_adds: Collection[str] | None) -> None:
    """Refuse a "pt" export that SwissArmyTransformer would compute differently. `save_checkpoint` only warns."""
    if script_adds is not None:
        hooks = [f"that {path} has torch forward hooks" for path in hand_changes(model).hooked]
        nested = [f"that {change}" for change in nested_changes(model)]
        original_sat.check_export(checkpoint, script_adds, [*hooks, *nested])
    elif lost := original_sat.lost_on_original(checkpoint):
        warn(f"SwissArmyTransformer would not restore {listing(lost)} from this checkpoint. sat does.")
