"""Writes one step of a run from all of its ranks, and commits it atomically.

It knows nothing of the engine. So the same code writes the live tensors of a run that waits for it, and in a background
thread the copies of a run that goes on.
"""

import dataclasses
import shutil
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from sat.checkpoint import checksums, overwriting, tensor_files, writer
from sat.checkpoint.folders import frozen_prefix, iteration_names, shard_name
from sat.checkpoint.lazy_tensor import LazyTensor, TensorSource
from sat.checkpoint.manifest import FROZEN_FILE, Manifest
from sat.checkpoint.staging import staged
from sat.checkpoint.tensor_files import header_for, read_header, read_safetensors, write_safetensors
from sat.errors import CheckpointError, named_if_full
from sat.files import write_json
from sat.model.base_model import BaseModel
from sat.model.pretrained import saving
from sat.mpu.groups import Group
from sat.training.layout import Layout
from sat.training.run_folder import STATE_FILE, write_best

#: Opens the tensors of one file, to be read once and in order. That may be a collective, so every rank opens them.
OpenTensors = Callable[[], AbstractContextManager[TensorSource]]


@dataclass(frozen=True)
class StepContent:
    """What one rank has for the checkpoint of a step."""

    step: int
    #: The content of trainer.json.
    state: dict[str, Any]
    #: The config and the manifest. Only the first rank's are written.
    description: writer.Checkpoint
    #: The tensors by the kind of their file: those that each step stores, and those that the steps share.
    per_step: Mapping[str, OpenTensors]
    frozen: Mapping[str, OpenTensors]


def file_name(kind: str, rank: int) -> str:
    """Return the name of a step's file of this kind, for a tensor-parallel rank."""
    if kind == "model":
        return shard_name(rank, "safetensors")
    return f"mp_rank_{rank:02d}_{kind}_states.safetensors"


def writes_tensors(layout: Layout) -> bool:
    """Return whether this rank writes tensors. Of the ranks that share weights, the first does."""
    return layout.copies.rank == 0


class StepWriter:
    """Writes steps into a run's folder. Its only collectives are those of `world`, a group of all ranks."""

    def __init__(self, model: BaseModel, folder: Path, layout: Layout, world: Group) -> None:
        """Of the `model` it reads only what training leaves unchanged: the tokenizer and the other companion files."""
        self._model, self._folder, self._layout, self._world = model, folder, layout, world

    def write(self, content: StepContent) -> None:
        """Write and commit a step. Every rank must call this. If one fails, all raise, and the folder is as it was."""
        layout, world, tag = self._layout, self._world, str(content.step)
        is_writer, num_stages = writes_tensors(layout), layout.pipe.size
        files = {file_name(kind, layout.tensor.rank): tensors for kind, tensors in content.per_step.items()}
        with ExitStack() as commit:

            def open_staging_folder() -> Path:
                staging = commit.enter_context(staged(self._folder, True, _outdated_files))
                (staging / tag).mkdir(exist_ok=True)
                if num_stages > 1:
                    for stage in range(num_stages):
                        (staging / tag / str(stage)).mkdir(exist_ok=True)
                return staging

            staging = world.on_first(open_staging_folder)
            # Each stage of a pipeline writes into a folder of its own, and the first one then joins their files.
            place = staging / tag / str(layout.pipe.rank) if num_stages > 1 else staging / tag
            for file, tensors in files.items():
                world.together(partial(self._write_tensors, tensors, place / file if is_writer else None))
            if num_stages > 1:
                to_join = list(files) if is_writer and layout.pipe.rank == 0 else []
                world.together(lambda: self._join_stages(staging / tag, to_join))

            frozen_files = []
            for kind, tensors in content.frozen.items():
                frozen_files += self._write_frozen(tensors, kind, staging)

            def finish() -> None:
                self._write_metadata(content, staging, frozen_files)
                commit.close()
                _remove_unused_frozen(self._folder)

            world.on_first(finish)

    def _write_tensors(self, open_tensors: OpenTensors, path: Path | None) -> None:
        """Write one safetensors file. A rank whose `path` is None only takes part in reading the tensors."""
        with open_tensors() as tensors:
            if path is None:
                return
            if not path.parent.is_dir():
                raise CheckpointError(
                    f"Rank {self._world.rank} cannot see {path.parent}. Save to a folder that all nodes share."
                )
            self._write_file(tensors, path)

    def _write_file(self, tensors: TensorSource, path: Path) -> None:
        try:
            write_safetensors(tensors, path)
        except OSError as error:  # the other ranks are told its message, which must name the place
            raise named_if_full(error, self._folder)  # noqa: B904

    def _join_stages(self, place: Path, files: list[str]) -> None:
        """Merge each file that the pipeline's stages wrote into their subfolders of `place` into one file there."""
        for file in files:
            joined: dict[str, LazyTensor] = {}
            for stage in range(self._layout.pipe.size):
                joined |= read_safetensors(place / str(stage) / file)
            self._write_file(joined, place / file)

    def _write_frozen(self, open_tensors: OpenTensors, kind: str, staging: Path) -> list[str]:
        """Write this rank's frozen weights, unless the run has an intact file of them. Returns every rank's file name.

        A file is named by a hash of its content. So a weight that changes although it is frozen, as a moving average
        does, gets a new file.
        """
        layout, world = self._layout, self._world

        def find_file() -> tuple[str | None, bool]:
            """Return the name of this rank's file, or None if it writes none, and whether it has yet to be written."""
            with open_tensors() as tensors:
                if not (writes_tensors(layout) and tensors):
                    return None, False
                header = header_for(
                    tensors, {key: tensor_files.stream_with_checksums(tensor) for key, tensor in tensors.items()}
                )
            prefix, digest = frozen_prefix(layout.tensor.rank, kind), xxhash.xxh3_128_hexdigest(header)
            name = f"{checksums.FROZEN_FOLDER}/{prefix}{digest}.safetensors"
            path = self._folder / name
            is_stored = path.is_file() and read_header(path) == header and checksums.has_sound_tensors(path)
            return name, not is_stored

        name, is_missing = world.together(find_file)
        of_each_rank = world.gather_objects((name, is_missing))
        if any(missing for _, missing in of_each_rank):
            world.on_first(lambda: (staging / checksums.FROZEN_FOLDER).mkdir(exist_ok=True))
            world.together(lambda: self._write_tensors(open_tensors, staging / name if name and is_missing else None))
        return sorted(name for name, _ in of_each_rank if name)

    def _write_metadata(self, content: StepContent, staging: Path, frozen_files: list[str]) -> None:
        """Add all that is not a tensor to the staged step: the config, manifest, tokenizer, state and checksums."""
        tag = str(content.step)
        for stage_folder in [path for path in (staging / tag).iterdir() if path.is_dir()]:
            shutil.rmtree(stage_folder)
        manifest = dataclasses.replace(content.description.manifest, frozen_files=frozen_files)
        description = dataclasses.replace(content.description, tag=tag, manifest=manifest)
        writer.write_description(description, staging, self._layout.tensor.size, "safetensors")
        write_json(content.state, staging / tag / STATE_FILE)
        write_best(staging, content.state)
        paths = [staging / name if (staging / name).is_file() else self._folder / name for name in frozen_files]
        saving.finalize(self._model, staging, tag, "safetensors", paths)


def _outdated_files(folder: Path, staging: Path) -> list[str]:
    """Return the files that the commit must delete, among them the old shards of a step that is being saved again."""
    outdated = overwriting.prepare_overwrite(folder, staging)
    for step in staging.iterdir():
        if (step / STATE_FILE).is_file():
            outdated += [f"{step.name}/{path.name}" for path in (folder / step.name).glob("mp_rank_*")]
    return outdated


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
