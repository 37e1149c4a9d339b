"""Saves and restores a run's checkpoints, in one format for every engine.

Weights and optimizer state are stored by parameter name, in one safetensors file of each kind for each tensor-parallel
rank. The kinds are "model", "optimizer", and "role" for the task's extra models. Frozen weights go into the run's
`frozen` folder, once for all steps. Nothing in the files depends on ZeRO or on the pipeline, so any layout can resume.
"""

import dataclasses
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import nn

from sat.checkpoint import checksums, overwriting, tensor_files, writer
from sat.checkpoint.folders import SatFolder, frozen_prefix, iteration_names, shard_name
from sat.checkpoint.lazy_tensor import Box, LazyTensor
from sat.checkpoint.manifest import FROZEN_FILE, Manifest
from sat.checkpoint.reshard import merge_shards, shard_of
from sat.checkpoint.staging import staged
from sat.checkpoint.tensor_files import header_for, read_header, read_safetensors, write_safetensors
from sat.errors import CheckpointError, listing, warn
from sat.files import write_json
from sat.model.base_model import BaseModel
from sat.model.pretrained import lineage, saving, weights
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.pretrained.weights import find_ties
from sat.model.recording import attributes
from sat.mpu.groups import Group
from sat.ops.quantized import quantized_buffers
from sat.training import optimizer_state, run_attributes
from sat.training.engines.base import Engine, ModelSet
from sat.training.optim import MOMENTS
from sat.training.run_folder import STATE_FILE, Resumption, write_best


class _Entry(NamedTuple):
    """One tensor in a checkpoint: a parameter or a buffer, or with `key` one part of a parameter's optimizer state."""

    name: str
    key: str | None = None
    #: The values, for a part of a user's optimizer state that the engine need not gather.
    tensor: torch.Tensor | None = None

    def read(self, engine: Engine) -> torch.Tensor:
        return engine.read(self.name, self.key) if self.tensor is None else self.tensor

    def dtype(self, engine: Engine) -> torch.dtype:
        return engine.dtype_of(self.name, self.key) if self.tensor is None else self.tensor.dtype

    def shape(self, engine: Engine) -> tuple[int, ...]:
        if self.tensor is not None:
            return tuple(self.tensor.shape)
        return () if self.key == "step" else engine.shapes[self.name]

    @property
    def stored_name(self) -> str:
        return self.name if self.key is None else f"{self.name}/{self.key}"


def _file_name(kind: str, rank: int) -> str:
    if kind == "model":
        return shard_name(rank, "safetensors")
    return f"mp_rank_{rank:02d}_{kind}_states.safetensors"


# Saving


class Saver:
    """Writes the checkpoints of one run. Create it before the engine, while the model is still unsharded."""

    def __init__(self, model: BaseModel, warns: bool) -> None:
        """If `warns`, it warns at once of anything about the model that a checkpoint cannot record."""
        self._model = model
        self._description = dataclasses.replace(saving.to_checkpoint(model), tensors={})
        #: The attributes that each module had before the engine added its own.
        self._attribute_names = {module: set(vars(module)) for module in model.modules()}
        self._warned_of: set[str] = set()
        if warns:
            saving.warn_about_unsaved(model, self._description, "safetensors", is_run=True)

    def save(self, engine: Engine, folder: Path, step: int, state: dict[str, Any]) -> None:
        """Write a step atomically, with `state` as its trainer.json. Every rank must call this."""
        layout, world, tag = engine.layout, engine.layout.world, str(step)
        is_writer, num_stages = layout.copies.rank == 0, layout.pipe.size
        engine.refresh_buffers()
        per_step, frozen = _entries_by_kind(engine)
        if engine.config.has_custom_optimizer:
            per_step["optimizer"], description = _custom_optimizer_entries(engine)
            state = state | {"optimizer": description}
        files = {_file_name(kind, layout.tensor.rank): entries for kind, entries in per_step.items()}
        with ExitStack() as commit:

            def open_staging_folder() -> Path:
                staging = commit.enter_context(staged(folder, True, _outdated_files))
                (staging / tag).mkdir(exist_ok=True)
                if num_stages > 1:
                    for stage in range(num_stages):
                        (staging / tag / str(stage)).mkdir(exist_ok=True)
                return staging

            staging = world.on_first(open_staging_folder)
            # Each stage of a pipeline writes into a folder of its own, and the first one then joins their files.
            place = staging / tag / str(layout.pipe.rank) if num_stages > 1 else staging / tag
            for file, entries in files.items():
                world.together(partial(_write, engine, entries, place / file if is_writer else None))
            if num_stages > 1:
                to_join = list(files) if is_writer and layout.pipe.rank == 0 else []
                world.together(lambda: _join_stages(staging / tag, to_join, num_stages))

            frozen_files = []
            for kind, entries in frozen.items():
                frozen_files += _write_frozen(engine, entries, kind, folder, staging)

            def finish() -> None:
                self._write_metadata(folder, staging, tag, layout.tensor.size, state, frozen_files)
                commit.close()
                _remove_unused_frozen(folder)

            world.on_first(finish)
        lineage.note_saved(self._model, folder, tag)

    def _write_metadata(
        self, folder: Path, staging: Path, tag: str, ranks: int, state: dict[str, Any], frozen_files: list[str]
    ) -> None:
        """Add all that is not a tensor to the staged step: the config, manifest, tokenizer, state and checksums."""
        for stage_folder in [path for path in (staging / tag).iterdir() if path.is_dir()]:
            shutil.rmtree(stage_folder)
        manifest = dataclasses.replace(self._current_manifest(), frozen_files=frozen_files)
        description = dataclasses.replace(self._description, tag=tag, manifest=manifest)
        writer.write_description(description, staging, ranks, "safetensors")
        write_json(state, staging / tag / STATE_FILE)
        write_best(staging, state)
        paths = [staging / name if (staging / name).is_file() else folder / name for name in frozen_files]
        saving.finalize(self._model, staging, tag, "safetensors", paths)

    def _current_manifest(self) -> Manifest:
        """Return the manifest with the present values of the mixins' attributes, which hooks may change in training."""
        manifest, changes = self._description.manifest, saving.hand_changes(self._model)
        values = {key: value for key, value in manifest.attributes.items() if "mixins" not in key.split(".")}
        values |= {key: value for key, value in changes.values.items() if self._is_mixin_state(key)}
        unrecorded = {key: value for key, value in changes.unrecorded.items() if self._is_mixin_state(key)}

        lost = [key for key in unrecorded if key not in manifest.unrecorded and key not in self._warned_of]
        if lost:
            self._warned_of.update(lost)
            warn(
                f"A checkpoint cannot record {listing(lost)}, so loading it will ask for strict=False. "
                "If the mixin only keeps a cache there, name the attribute in its `transient`."
            )
        return dataclasses.replace(manifest, attributes=values, unrecorded=manifest.unrecorded | unrecorded)

    def _is_mixin_state(self, key: str) -> bool:
        """Return whether an attribute lies in a mixin, and was there before the run or set by a hook, not an engine."""
        if "mixins" not in key.split("."):
            return False
        path, _, name = key.rpartition(".")
        module = self._model.get_submodule(path)
        return name in self._attribute_names.get(module, ()) or attributes.was_set_by_hook(module, name)


def _entries_by_kind(engine: Engine) -> tuple[dict[str, list[_Entry]], dict[str, list[_Entry]]]:
    """Return this rank's entries by the kind of their file: those to save with each step, and the frozen ones.

    Buffers are saved with each step, since a pass may change them, except those that hold quantised weights.
    """
    model_set = engine.module.model_set
    quantized = {id(buffer) for buffer in quantized_buffers(engine.module)}
    per_step: dict[str, list[_Entry]] = {"model": [], "optimizer": []}
    frozen: dict[str, list[_Entry]] = {"model": []}
    if model_set.saved_prefixes:
        per_step["role"], frozen["role"] = [], []
    for name, tensor in engine.tensors.items():
        if not engine.owns(name):
            continue
        if name in engine.trained:
            per_step["optimizer"] += [_Entry(name, key) for key in engine.state_keys(name)]
        prefix = model_set.prefix_of(name)
        if prefix and prefix not in model_set.saved_prefixes:
            continue
        kind = "role" if prefix else "model"
        if name not in engine.trained and (isinstance(tensor, nn.Parameter) or id(tensor) in quantized):
            frozen[kind].append(_Entry(name))
        else:
            per_step[kind].append(_Entry(name))
    return per_step, frozen


def _custom_optimizer_entries(engine: Engine) -> tuple[list[_Entry], dict[str, Any]]:
    """Return this rank's entries for a user's optimizer, and the description of all stages' for trainer.json."""
    found = engine.layout.world.together(lambda: optimizer_state.collect(engine))
    parameters: dict[str, Any] = {}
    for of_stage in engine.layout.pipe.gather_objects(found.parameters):
        parameters |= of_stage
    description = {"class": optimizer_state.class_name(engine), "parameters": parameters, "whole": found.whole}
    return [_Entry(name, key, tensor) for (name, key), tensor in found.tensors.items()], description


def _outdated_files(folder: Path, staging: Path) -> list[str]:
    """Return the files that the commit must delete, among them the old shards of a step that is being saved again."""
    outdated = overwriting.prepare_overwrite(folder, staging)
    for step in staging.iterdir():
        if (step / STATE_FILE).is_file():
            outdated += [f"{step.name}/{path.name}" for path in (folder / step.name).glob("mp_rank_*")]
    return outdated


def _write(engine: Engine, entries: list[_Entry], path: Path | None) -> None:
    """Write the entries as one safetensors file. A rank whose `path` is None only takes part in reading them."""
    with _streamed(engine, entries) as tensors:
        if path is None:
            return
        if not path.parent.is_dir():
            raise CheckpointError(
                f"Rank {engine.layout.world.rank} cannot see {path.parent}. Save to a folder that all nodes share."
            )
        write_safetensors(tensors, path)


@contextmanager
def _streamed(engine: Engine, entries: list[_Entry]) -> Iterator[dict[str, LazyTensor]]:
    """Yield the entries as lazy tensors, of which only one is in memory at a time. Read them in the order given.

    Under ZeRO each read is a collective, so all ranks must read every entry in the same order. Those that the block
    leaves unread are therefore read when it ends.
    """
    entries = sorted(entries, key=lambda entry: -entry.dtype(engine).itemsize)  # as a safetensors file orders them
    unread = ((entry, entry.read(engine)) for entry in entries)
    current: dict[_Entry, torch.Tensor] = {}

    def fetch(entry: _Entry, box: Box) -> torch.Tensor:
        while entry not in current:
            current.clear()
            current.update([next(unread)])
        return current[entry][box]

    def read_the_rest() -> None:
        for _ in unread:
            pass

    tensors = {}
    for entry in entries:
        tensors[entry.stored_name] = LazyTensor(entry.shape(engine), entry.dtype(engine), partial(fetch, entry))
    try:
        yield tensors
    except Exception:  # the other ranks are waiting; but do not delay a KeyboardInterrupt
        read_the_rest()
        raise
    read_the_rest()


def _join_stages(place: Path, files: list[str], num_stages: int) -> None:
    """Merge each file that the pipeline's stages wrote into their subfolders of `place` into one file there."""
    for file in files:
        joined: dict[str, LazyTensor] = {}
        for stage in range(num_stages):
            joined |= read_safetensors(place / str(stage) / file)
        write_safetensors(joined, place / file)


def _write_frozen(engine: Engine, entries: list[_Entry], kind: str, folder: Path, staging: Path) -> list[str]:
    """Write this rank's frozen weights, unless the run has an intact file of them. Returns every rank's file name.

    A file is named by a hash of its content. So a weight that changes although it is frozen, as a moving average does,
    gets a new file.
    """
    layout, world = engine.layout, engine.layout.world

    def find_file() -> tuple[str | None, bool]:
        """Return the name of this rank's file, or None if it writes none, and whether it has yet to be written."""
        with _streamed(engine, entries) as tensors:
            if layout.copies.rank > 0 or not entries:
                return None, False
            header = header_for(
                tensors, {key: tensor_files.stream_with_checksums(tensor) for key, tensor in tensors.items()}
            )
        prefix, digest = frozen_prefix(layout.tensor.rank, kind), xxhash.xxh3_128_hexdigest(header)
        name = f"{checksums.FROZEN_FOLDER}/{prefix}{digest}.safetensors"
        path = folder / name
        is_stored = path.is_file() and read_header(path) == header and checksums.has_sound_tensors(path)
        return name, not is_stored

    name, is_missing = world.together(find_file)
    of_each_rank = world.gather_objects((name, is_missing))
    if any(missing for _, missing in of_each_rank):
        world.on_first(lambda: (staging / checksums.FROZEN_FOLDER).mkdir(exist_ok=True))
        world.together(lambda: _write(engine, entries, staging / name if name and is_missing else None))
    return sorted(name for name, _ in of_each_rank if name)


def _remove_unused_frozen(folder: Path) -> None:
    """Delete the files of frozen weights that no step of the run needs any longer."""
    try:
        used = {name for tag in iteration_names(folder) for name in Manifest.read(folder / tag).frozen_files}
    except (CheckpointError, OSError):
        # Keep all frozen files, because a damaged step may need any of them once it is repaired.
        return
    for path in (folder / checksums.FROZEN_FOLDER).glob("*"):
        name = path.relative_to(folder).as_posix()
        if FROZEN_FILE.fullmatch(name) and name not in used:
            path.unlink()


# Restoring


def load_weights(model: BaseModel, folder: Path, tag: str, *, with_attributes: bool = True) -> None:
    """Give a model the weights of one step of its run, and the attributes that its mixins had at that step."""
    stored = StoredCheckpoint(SatFolder(folder, tag))
    match = weights.match(model, model.transformer.parallel_group, stored)
    if report := match.report():
        raise CheckpointError(f"{report} So it is a run of another model. Set save to another folder.")
    if stored.manifest is not None and with_attributes:
        run_attributes.restore_from_step(model, stored.manifest, stored.place)
    match.copy()


def restore_extra_models(model_set: ModelSet, resumption: Resumption, group: Group) -> None:
    """Load the saved extra models' weights, resharded for the tensor-parallel `group`. Call it before the engine."""
    if not model_set.saved_prefixes:
        return
    stored = _open_tensors("role", StoredCheckpoint(SatFolder(resumption.folder, resumption.tag)), model_set)
    live, specs = model_set.tensors(), model_set.specs(group.size)
    ties = find_ties(live)
    for name, tensor in live.items():
        if not name.startswith(model_set.saved_prefixes) or name in ties:
            continue
        shard = shard_of(stored[name], specs.get(name), group.rank, group.size) if name in stored else None
        if shard is None or shard.shape != tensor.shape:
            raise CheckpointError(
                f"{resumption.folder / resumption.tag} has no {name} of this shape, so it is a run of other models. "
                "Save to another folder."
            )
        shard.copy_to(tensor.detach())


def restore_optimizer(engine: Engine, resumption: Resumption) -> None:
    """Load the optimizer's state, and the engine's master weights if it has any, from a checkpoint of any layout."""
    checkpoint = StoredCheckpoint(SatFolder(resumption.folder, resumption.tag))
    model_set, group = engine.module.model_set, engine.layout.tensor
    custom = resumption.state.get("optimizer") if engine.config.has_custom_optimizer else None
    elementwise = None
    if custom is not None:
        described = custom["parameters"].items()
        elementwise = {name: optimizer_state.elementwise_keys(parts["state"]) for name, parts in described}
    stored = _open_tensors("optimizer", checkpoint, model_set, elementwise) | checkpoint.unsharded_tensors({}, set())
    if model_set.saved_prefixes:
        stored |= _open_tensors("role", checkpoint, model_set)

    def read(name: str, key: str | None, is_elementwise: bool) -> torch.Tensor:
        whole = stored.get(_Entry(name, key).stored_name)
        if whole is None:
            raise CheckpointError(
                f"{resumption.folder / resumption.tag} has no optimizer state for {name}, which did not train in "
                "that run."
            )
        return shard_of(whole, engine.specs.get(name) if is_elementwise else None, group.rank, group.size).read()

    if custom is not None:
        optimizer_state.restore(engine, custom, read)
    for name in engine.trained:
        keys: list[str | None] = list(engine.state_keys(name)) if custom is None else []
        if engine.has_master_weights:
            keys.append(None)
        for key in keys:
            engine.write(name, key, read(name, key, key != "step"))


def _open_tensors(
    kind: str, checkpoint: StoredCheckpoint, model_set: ModelSet, elementwise: Mapping[str, list[str]] | None = None
) -> dict[str, LazyTensor]:
    """Return the tensors in a step's files of one kind, as lazy tensors that join the tensor-parallel shards.

    `elementwise` has the keys of each parameter's optimizer state that are sharded as it is, if they are not Adam's.
    """
    assert checkpoint.manifest is not None and isinstance(checkpoint.folder, SatFolder)
    place = checkpoint.folder.root / checkpoint.folder.tag
    paths = [place / _file_name(kind, rank) for rank in range(checkpoint.manifest.model_parallel_size)]
    missing = [path.name for path in paths if not path.is_file()]
    if missing:
        raise CheckpointError(
            f"{place} lacks {listing(missing)}, so the run cannot resume. To go on from its weights alone, "
            "name it as the model of a new run."
        )
    specs = model_set.specs() | checkpoint.manifest.specs
    for name, spec in list(specs.items()):
        for key in MOMENTS if elementwise is None else elementwise.get(name, ()):
            specs[_Entry(name, key).stored_name] = spec
    return merge_shards(
        [checkpoint.folder.read(path, rank, kind) for rank, path in enumerate(paths)], specs, str(place)
    )
