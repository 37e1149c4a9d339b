"""The two ways in which a run saves: while training waits, or with `async_save` in a background thread."""

import copy
import dataclasses
import datetime
import threading
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist

from sat.checkpoint.manifest import Manifest
from sat.checkpoint.writer import Checkpoint
from sat.errors import listing, warn
from sat.model.base_model import BaseModel
from sat.model.pretrained import lineage, saving
from sat.model.recording import attributes
from sat.mpu.groups import SINGLE_RANK, Group
from sat.training import checkpoints, run_folder
from sat.training.config import TrainConfig
from sat.training.engines.base import Engine
from sat.training.layout import Layout
from sat.training.logging import Console
from sat.training.snapshots import Snapshots
from sat.training.step_writer import StepContent, StepWriter


def create_saver(model: BaseModel, config: TrainConfig, layout: Layout, console: Console) -> "Saver | None":
    """Return the saver that the config asks for, or None if the run has no folder. Call it before the engine."""
    if config.run_folder is None:
        return None
    saver_class = AsyncSaver if config.async_save else Saver
    return saver_class(model, config.run_folder, config, layout, console)


class Saver:
    """Saves the steps of one run, while training waits.

    Train inside its `with` block. After each `save`, ask `committed` until it returns the step, and only then save
    again. Every rank must make the same calls.
    """

    def __init__(self, model: BaseModel, folder: Path, config: TrainConfig, layout: Layout, console: Console) -> None:
        self._model, self._folder, self._config = model, folder, config
        self._layout, self._console = layout, console
        self._description = _ModelDescription(model, warns=layout.is_first)
        #: The step that is committed, until `committed` has returned it.
        self._committed_step: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        """Leave no save unfinished."""

    def save(self, engine: Engine, step: int, state: dict[str, Any]) -> None:
        """Save the step that the engine is at, with `state` as its trainer.json, and then prune the earlier ones."""
        self._write(self._content(engine, step, state), self._layout.world)
        self._note_commit(step)

    def committed(self, wait: bool) -> int | None:
        """Return the step of the last save, once, when it is committed. Otherwise return None, the same on all ranks.

        With `wait`, a save that is under way is finished first. If it has failed, all ranks raise its error.
        """
        step, self._committed_step = self._committed_step, None
        return step

    def _content(self, engine: Engine, step: int, state: dict[str, Any]) -> StepContent:
        """Return the step's content. All of it is a copy, except for the tensors."""
        per_step, frozen, optimizer = checkpoints.tensors_to_save(engine)
        if optimizer is not None:
            state = state | {"optimizer": optimizer}
        describe = self._description.current if self._layout.is_first else self._description.initial
        return StepContent(step, run_folder.as_json(state), self._layout.world.together(describe), per_step, frozen)

    def _write(self, content: StepContent, world: Group) -> None:
        StepWriter(self._model, self._folder, self._layout, world).write(content)
        world.on_first(lambda: run_folder.tidy(self._folder, content.state, self._config.keep_last))

    def _note_commit(self, step: int) -> None:
        self._committed_step = step
        lineage.note_saved(self._model, self._folder, str(step))
        self._console.note(f"Saved step {step}.")


class AsyncSaver(Saver):
    """Copies a step to host memory, and writes it in a thread while training goes on.

    The thread commits and prunes by itself, without waiting for a training step to end. The ranks' threads meet in a
    Gloo group of their own, since two threads cannot keep their collectives in the same order on every rank.
    """

    def __init__(self, model: BaseModel, folder: Path, config: TrainConfig, layout: Layout, console: Console) -> None:
        super().__init__(model, folder, config, layout, console)
        self._snapshots = Snapshots(layout)
        self._writers = SINGLE_RANK
        self._job: _Job | None = None

    def __enter__(self) -> Self:
        world = self._layout.world
        if world.size > 1:
            timeout = datetime.timedelta(seconds=self._config.distributed_timeout)
            self._writers = Group(world.rank, world.size, dist.new_group(backend="gloo", timeout=timeout))
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        """Wait for the writer, so that an error costs no checkpoint. After a second Ctrl-C, stop it instead.

        This needs no collective of the training thread, since an error may have reached this rank alone.
        """
        try:
            if not isinstance(error, KeyboardInterrupt):
                self._finish_after(error)
        finally:
            self._snapshots.release()
            if self._job is not None:
                self._job.wait()  # it must not write once the run has unlocked its folder
                self._job = None
            if self._writers.handle is not None:
                dist.destroy_process_group(self._writers.handle)

    def save(self, engine: Engine, step: int, state: dict[str, Any]) -> None:
        assert self._job is None, "the buffers still hold a step that is being written"
        content, size_before = self._content(engine, step, state), self._snapshots.nbytes
        content = self._snapshots.take(content)
        self._job = _Job(step, lambda: self._write(content, self._writers))
        if self._snapshots.nbytes != size_before:
            self._console.note(f"async_save keeps {self._snapshots.nbytes / 1e6:,.1f} MB in this rank's host memory.")

    def committed(self, wait: bool) -> int | None:
        job, world = self._job, self._layout.world
        if job is None:
            return None
        if not wait:
            num_done = world.all_reduce(torch.tensor(int(job.is_done), device=world.device))
            if int(num_done) < world.size:
                return None
        job.wait()
        self._job = None
        world.together(job.raise_if_failed)
        self._note_commit(job.step)
        return super().committed(wait)

    def _finish_after(self, error: BaseException | None) -> None:
        """Wait for a save that is under way. Its failure must not hide the `error` that is ending the run."""
        job = self._job
        if job is None:
            return
        job.wait()
        if job.error is None:
            self._note_commit(job.step)
        elif error is None:
            raise job.error
        else:
            error.add_note(f"Saving step {job.step} failed too. {type(job.error).__name__}: {job.error}")


class _Job:
    """The writing of one step, in a thread that starts at once."""

    def __init__(self, step: int, write: Callable[[], None]) -> None:
        self.step = step
        self.error: BaseException | None = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(write,), name="sat-checkpoint-writer", daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return self._done.is_set()

    def wait(self) -> None:
        self._done.wait()  # a `join` that Ctrl-C interrupts can take a running thread for an ended one
        self._thread.join()

    def raise_if_failed(self) -> None:
        if self.error is not None:
            raise self.error

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            self.error = error
        finally:
            self._done.set()


class _ModelDescription:
    """The config and the manifest of a model that trains. Create it while the model is still unsharded."""

    def __init__(self, model: BaseModel, warns: bool) -> None:
        """If `warns`, it warns at once of anything about the model that a checkpoint cannot record."""
        self._model = model
        self._initial = dataclasses.replace(saving.to_checkpoint(model), tensors={})
        #: The attributes that each module had before the engine added its own.
        self._attribute_names = {module: set(vars(module)) for module in model.modules()}
        self._warned_of: set[str] = set()
        if warns:
            saving.warn_about_unsaved(model, self._initial, "safetensors", is_run=True)

    def initial(self) -> Checkpoint:
        """Return the description as it was before the first step."""
        return self._initial

    def current(self) -> Checkpoint:
        """Return the description as it is now. Later changes to the model leave it as it is."""
        return dataclasses.replace(self._initial, manifest=copy.deepcopy(self._current_manifest()))

    def _current_manifest(self) -> Manifest:
        """Return the manifest with the present values of the mixins' attributes, which hooks may change in training."""
        manifest, changes = self._initial.manifest, saving.hand_changes(self._model)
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
