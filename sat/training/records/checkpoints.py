"""One checkpoint format for every engine: weights and optimizer state by parameter, divided as the model is."""

import dataclasses
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from sat.checkpoint import checksums, overwriting, tensor_files, writer
from sat.checkpoint.folders import SatFolder, frozen_prefix, iteration_names, shard_name
from sat.checkpoint.lazy_tensor import Box, LazyTensor
from sat.checkpoint.manifest import FROZEN_FILE, Manifest
from sat.checkpoint.reshard import merged, shard_of
from sat.checkpoint.staging import staged
from sat.checkpoint.tensor_files import header_for, read_header, read_safetensors, write_safetensors
from sat.errors import CheckpointError, listing, warn
from sat.files import write_json
from sat.model.base_model import BaseModel
from sat.model.pretrained import lineage, saving
from sat.model.pretrained.reader import StoredCheckpoint
from sat.model.pretrained.weights import find_ties
from sat.model.recording import attributes
from sat.mpu.groups import Group
from sat.ops.quantized import quantized_buffers
from sat.training.engines.engine import Engine
from sat.training.engines.optim import MOMENTS
from sat.training.members import Members
from sat.training.records.run_folder import STATE_FILE

_KEYS = ("step", *MOMENTS)
Item = tuple[str, str | None]


class Saver:
    def __init__(self, model: BaseModel, warns: bool) -> None:
        """Make it before an engine or a pipeline divides the model."""
        self._model, self._description = model, dataclasses.replace(saving.to_checkpoint(model), tensors={})
        self._attributes = {module: set(vars(module)) for module in model.modules()}
        self._named: set[str] = set()
        if warns:
            saving.warn_about_unsaved(model, self._description, "safetensors", is_run=True)

    def save(self, engine: Engine, folder: Path, step: int, state: dict[str, Any]) -> None:
        """The folder gets the whole checkpoint or nothing. Every rank must call this."""
        layout, tag = engine.layout, str(step)
        world, rank, is_writer = layout.world, layout.tensor.rank, layout.data.rank == 0
        engine.refresh_buffers()
        members, own = engine.module.members, [name for name in engine.tensors if engine.is_counted(name)]
        files: dict[str, list[Item]] = {
            shard_name(rank, "safetensors"): [(name, None) for name in own if not members.split(name)[0]],
            _file("optimizer", rank): [(name, key) for name in own if name in engine.trained for key in _KEYS],
        }
        if members.saved_roles:
            files[_file("role", rank)] = [(name, None) for name in own if name.startswith(members.saved_roles)]
        frozen = _take_frozen(engine, files, rank)
        with ExitStack() as commit:

            def open_stage() -> Path:
                stage = commit.enter_context(staged(folder, True, _outdated))
                for place in {tag, *(f"{tag}/{number}" for number in range(layout.pipe.size) if layout.pipe.size > 1)}:
                    (stage / place).mkdir(parents=True, exist_ok=True)
                return stage

            stage = world.on_first(open_stage)
            place = stage / tag / str(layout.pipe.rank) if layout.pipe.size > 1 else stage / tag
            for file, items in files.items():
                world.together(lambda: _write(engine, items, place / file if is_writer else None))  # noqa: B023
            if layout.pipe.size > 1:
                joined = list(files) if is_writer and layout.pipe.rank == 0 else []
                world.together(lambda: _join(stage / tag, joined, layout.pipe.size))
            shared = [name for kind in frozen for name in _store_once(engine, frozen[kind], kind, folder, stage)]
            world.on_first(lambda: self._finish(folder, stage, tag, engine, state, shared, commit))
        lineage.note_saved(self._model, folder, tag)

    def _finish(
        self,
        folder: Path,
        stage: Path,
        tag: str,
        engine: Engine,
        state: dict[str, Any],
        frozen_files: list[str],
        commit: ExitStack,
    ) -> None:
        model, ranks = self._model, engine.layout.tensor.size
        for part in [path for path in (stage / tag).iterdir() if path.is_dir()]:
            shutil.rmtree(part)
        manifest = dataclasses.replace(self._with_mixin_state(), frozen_files=frozen_files)
        description = dataclasses.replace(self._description, tag=tag, manifest=manifest)
        writer.write_description(description, stage, ranks, "safetensors")
        write_json(state, stage / tag / STATE_FILE)
        paths = [stage / name if (stage / name).is_file() else folder / name for name in frozen_files]
        saving.finalize(model, stage, tag, "safetensors", paths)
        commit.close()
        _remove_unused_frozen(folder)

    def _with_mixin_state(self) -> Manifest:
        """The manifest, with the present values of the mixins' attributes. Their hooks may change those as they train.

        The attributes that an engine has added to the modules do not count.
        """
        manifest, changes = self._description.manifest, saving.hand_changes(self._model)

        def is_in_mixin(key: str) -> bool:
            return "mixins" in key.split(".")

        def updated(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
            kept = {key: value for key, value in before.items() if not is_in_mixin(key)}
            return kept | {key: value for key, value in now.items() if is_in_mixin(key) and self._is_models(key)}

        if lost := [key for key in updated({}, changes.unrecorded) if key not in {*manifest.unrecorded, *self._named}]:
            self._named.update(lost)
            warn(
                f"A checkpoint cannot record {listing(lost)}, so loading it will ask for strict=False. "
                "If the mixin only keeps a cache there, name the attribute in its `transient`."
            )
        return dataclasses.replace(
            manifest,
            attributes=updated(manifest.attributes, changes.values),
            unrecorded=manifest.unrecorded | updated({}, changes.unrecorded),
        )

    def _is_models(self, key: str) -> bool:
        """Whether the attribute was there before the run, or a hook made it."""
        path, _, name = key.rpartition(".")
        module = self._model.get_submodule(path)
        return name in self._attributes.get(module, ()) or attributes.was_set_by_hook(module, name)


def restore(engine: Engine, folder: Path, tag: str) -> None:
    """Fill in the optimizer's state and any fp32 master weights, from a checkpoint of any layout."""
    stored, ranks = StoredCheckpoint(SatFolder(folder, tag)), engine.layout.tensor
    members = engine.module.members
    whole = _read("optimizer", stored, members) | stored.unsharded_tensors({}, set())
    whole |= _read("role", stored, members) if members.saved_roles else {}
    for name in engine.trained:
        for key in (*_KEYS, *[None] * bool(engine.config.zero_stage)):
            if _label((name, key)) not in whole:
                raise CheckpointError(
                    f"{folder / tag} has no optimizer state for {name}, which did not train in that run."
                )
            spec = None if key == "step" else engine.specs.get(name)
            engine.write(name, key, shard_of(whole[_label((name, key))], spec, ranks.rank, ranks.size).read())


def restore_roles(members: Members, folder: Path, tag: str, ranks: Group) -> None:
    """Give the task's further models their stored weights, before an engine divides them."""
    if not members.saved_roles:
        return
    whole, live = _read("role", StoredCheckpoint(SatFolder(folder, tag)), members), members.tensors()
    ties, specs = find_ties(live), members.specs(ranks.size)
    for name in (name for name in live if name.startswith(members.saved_roles) and name not in ties):
        source = name in whole and shard_of(whole[name], specs.get(name), ranks.rank, ranks.size)
        if not source or source.shape != live[name].shape:
            raise CheckpointError(
                f"{folder / tag} has no {name} of this shape, so it is a run of other models. Save to another folder."
            )
        source.copy_to(live[name].detach())


def _read(kind: str, stored: StoredCheckpoint, members: Members) -> dict[str, LazyTensor]:
    assert stored.manifest is not None and isinstance(stored.folder, SatFolder)
    place = stored.folder.root / stored.folder.tag
    paths = [place / _file(kind, rank) for rank in range(stored.manifest.model_parallel_size)]
    if absent := [path.name for path in paths if not path.is_file()]:
        raise CheckpointError(
            f"{place} lacks {listing(absent)}, so the run cannot resume. To go on from its weights alone, "
            "name it as the model of a new run."
        )
    specs = members.specs() | stored.manifest.specs
    specs |= {f"{name}/{key}": spec for name, spec in specs.items() for key in MOMENTS}
    return merged([stored.folder.read(path, rank, kind) for rank, path in enumerate(paths)], specs, str(place))


def _file(kind: str, rank: int) -> str:
    return f"mp_rank_{rank:02d}_{kind}_states.safetensors"


def _label(item: Item) -> str:
    return item[0] if item[1] is None else f"{item[0]}/{item[1]}"


def _outdated(folder: Path, stage: Path) -> list[str]:
    again = [child.name for child in stage.iterdir() if (child / STATE_FILE).is_file()]
    return overwriting.make_way(folder, stage) + [
        f"{tag}/{path.name}" for tag in again for path in (folder / tag).glob("mp_rank_*")
    ]


def _take_frozen(engine: Engine, files: dict[str, list[Item]], rank: int) -> dict[str, list[Item]]:
    """Remove the weights that do not train from `files`, and return them by the kind of their file.

    Buffers stay with each step, since a pass may change them. Those that hold quantised weights do not.
    """
    quantized = {id(buffer) for buffer in quantized_buffers(engine.module)}
    names = {
        name
        for name, tensor in engine.tensors.items()
        if name not in engine.trained and (isinstance(tensor, nn.Parameter) or id(tensor) in quantized)
    }
    frozen = {}
    for kind in ("model", "role"):
        if (file := _file(kind, rank)) in files:
            frozen[kind] = [item for item in files[file] if item[0] in names]
            files[file] = [item for item in files[file] if item[0] not in names]
    return frozen


def _store_once(engine: Engine, items: list[Item], kind: str, folder: Path, stage: Path) -> list[str]:
    """Write each rank's frozen weights, unless the run has a sound file of them. Returns the names of those files.

    A file is named by its content, so a weight that changes although it is frozen, as a moving average does, gets
    a new one.
    """
    layout, is_writer = engine.layout, engine.layout.data.rank == 0 and bool(items)

    def name_and_need() -> tuple[str | None, bool]:
        with _in_turn(engine, _widest_first(engine, items)) as tensors:
            if not is_writer:
                return None, False
            header = header_for(
                tensors, {key: tensor_files.stream_with_checksums(tensor) for key, tensor in tensors.items()}
            )
        prefix, digest = frozen_prefix(layout.tensor.rank, kind), xxhash.xxh3_128_hexdigest(header)
        name = f"{checksums.FROZEN_FOLDER}/{prefix}{digest}.safetensors"
        path = folder / name
        is_stored = path.is_file() and read_header(path) == header and checksums.has_sound_tensors(path)
        return name, not is_stored

    name, is_needed = layout.world.together(name_and_need)
    everyones = layout.world.gather_objects((name, is_needed))
    if any(needed for _, needed in everyones):
        layout.world.on_first(lambda: (stage / checksums.FROZEN_FOLDER).mkdir(exist_ok=True))
        layout.world.together(lambda: _write(engine, items, stage / name if name and is_needed else None))
    return sorted(name for name, _ in everyones if name)


def _remove_unused_frozen(folder: Path) -> None:
    """Delete the files of frozen weights that no step of the run needs any longer."""
    try:
        used = {name for tag in iteration_names(folder) for name in Manifest.read(folder / tag).frozen_files}
    except (CheckpointError, OSError):  # a damaged step may need any of them once it is restored
        return
    for path in (folder / checksums.FROZEN_FOLDER).glob("*"):
        name = path.relative_to(folder).as_posix()
        if FROZEN_FILE.fullmatch(name) and name not in used:
            path.unlink()


def _widest_first(engine: Engine, items: list[Item]) -> list[Item]:
    """In the order that a safetensors file holds them."""
    return sorted(items, key=lambda item: -engine.dtype_of(*item).itemsize)


def _write(engine: Engine, items: list[Item], path: Path | None) -> None:
    """Under ZeRO each read is a collective, so the replicas that write nothing still read, in the writer's order."""
    with _in_turn(engine, _widest_first(engine, items)) as tensors:
        if path is not None and not path.parent.is_dir():
            raise CheckpointError(
                f"Rank {engine.layout.world.rank} cannot see {path.parent}. Save to a folder that all nodes share."
            )
        if path is not None:
            write_safetensors(tensors, path)


@contextmanager
def _in_turn(engine: Engine, items: list[Item]) -> Iterator[dict[str, LazyTensor]]:
    """The tensors, of which one is held at a time. Those that the block leaves unread are read after it."""
    pending, current = ((item, engine.read(*item)) for item in items), dict[Item, torch.Tensor]()

    def lazy(item: Item) -> LazyTensor:
        def fetch(box: Box) -> torch.Tensor:
            while item not in current:
                current.clear()
                current.update([next(pending)])
            return current[item][box]

        return LazyTensor(() if item[1] == "step" else engine.shapes[item[0]], engine.dtype_of(*item), fetch)

    try:
        yield {_label(item): lazy(item) for item in items}
    except Exception:  # the other replicas are waiting for the rest
        deque(pending, 0)
        raise
    deque(pending, 0)


def _join(place: Path, files: list[str], stages: int) -> None:
    for file in files:
        parts = [read_safetensors(place / str(stage) / file) for stage in range(stages)]
        joined = {name: tensor for part in parts for name, tensor in part.items()}
        write_safetensors(joined, place / file)
