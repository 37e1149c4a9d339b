"""A run's folder: locking it, recording the run's settings there, and finding the checkpoint to resume from."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from sat.checkpoint import checksums
from sat.checkpoint.folders import (
    BEST_FILE,
    HF_CONFIG,
    LATEST,
    SAT_CONFIG,
    SatFolder,
    has_best_file,
    iteration_names,
    shard_names,
)
from sat.checkpoint.overwriting import hugging_face_weights
from sat.checkpoint.staging import finish_interrupted_commit, remove_abandoned
from sat.companions import companions_in, kind_of
from sat.errors import CheckpointError, DestinationExistsError, listing, named_if_full, refuse_newer
from sat.files import read_json, read_text, write_json, write_text
from sat.mpu.groups import Group

RUN_FILE = "run.json"
STATE_FILE = "trainer.json"
METRICS_FILE = "metrics.jsonl"
PLOT_FILE = "loss.png"
#: The format version of run.json and trainer.json. Version 1 lacks the stretches and the models' fingerprints.
VERSION = 2

#: The files that every run writes at the top of its folder.
_RUN_FILES = (SAT_CONFIG, HF_CONFIG, LATEST, METRICS_FILE, PLOT_FILE, RUN_FILE)
#: A checkpoint is renamed with this prefix before it is deleted, so that a kill leaves no half of one.
_REMOVED_PREFIX = ".sat-removed-"


# Writing to the folder


@contextmanager
def claimed(folder: Path, task_files: Sequence[str] = ()) -> Iterator[None]:
    """Lock the folder for this run during the block, and clean up after a run that was killed there.

    A folder that is no run is refused if it holds a file that the run would replace, `task_files` included.
    """
    from filelock import FileLock, Timeout

    outputs = [*_RUN_FILES, *task_files]
    _check_nothing_is_replaced(folder, outputs)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=3)
    try:
        lock.acquire()
    except Timeout:
        raise DestinationExistsError(
            f"Another run is using {folder}. Stop it, or set save to another folder."
        ) from None
    is_new = not _is_run(folder)
    try:
        finish_interrupted_commit(folder)
        remove_abandoned(folder)
        for leftover in folder.glob(f"{_REMOVED_PREFIX}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        if is_new:
            write_record(folder, [])
        yield
    except OSError as error:
        raise named_if_full(error, folder)  # noqa: B904
    finally:
        if is_new and _existing(folder, outputs) == [RUN_FILE]:
            (folder / RUN_FILE).unlink()  # the start was refused, so the folder holds no run
        lock.release()


def _check_nothing_is_replaced(folder: Path, outputs: Sequence[str]) -> None:
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise DestinationExistsError(f"{folder} exists and is not a folder. Set save to another name.")
    if not _is_run(folder):
        taken = _existing(folder, outputs) + iteration_names(folder)
        # A save never replaces documents, such as a README.
        taken += [name for name in companions_in(folder) if kind_of(name) != "papers"]
        if taken:
            raise DestinationExistsError(
                f"{folder} is no run, and holds {listing(taken, 4)}, which a run would replace. "
                "Set save to another folder."
            )
    if (folder / HF_CONFIG).is_file() and hugging_face_weights(folder):
        raise DestinationExistsError(
            f"{folder} now holds a Hugging Face model, which a checkpoint would replace. Set save to another folder."
        )


def _existing(folder: Path, names: Sequence[str]) -> list[str]:
    return [name for name in names if os.path.lexists(folder / name)]


def _is_run(folder: Path) -> bool:
    try:
        return (folder / RUN_FILE).is_file() and read_json(folder / RUN_FILE).get("format") == "sat-run"
    except CheckpointError:
        return False


def write_record(folder: Path, stretches: Sequence[Mapping[str, Any]]) -> None:
    """Write run.json, which marks the folder as a run and records its settings.

    A stretch is a range of steps that ran with the same settings: its `first_step`, `global_batch` and `config`.
    """
    config = stretches[-1]["config"] if stretches else {}
    write_json({"format": "sat-run", "version": VERSION, "config": config, "stretches": stretches}, folder / RUN_FILE)


class SettingsRecord:
    """The settings that each stretch of a run's steps ran with, for run.json and trainer.json. Every rank has one."""

    def __init__(self, folder: Path | None, resumption: "Resumption | None", world: Group) -> None:
        self._folder, self._world = folder, world
        self._stretches = [] if resumption is None else resumption.stretches
        #: Whether this start's settings are among them, as they are after its first step.
        self.has_this_start = False

    def add_this_start(self, step: int, config: object, global_batch: int) -> None:
        """Add this start's settings to run.json. Call it after a step, so that an idle start records nothing."""
        if self.has_this_start:
            return
        self.has_this_start = True
        settings = {"global_batch": global_batch, "config": as_record(vars(config))}
        if not self._stretches or any(self._stretches[-1].get(key) != settings[key] for key in settings):
            self._stretches.append({"first_step": step, **settings})
        self.write()

    def write(self) -> None:
        """Write run.json, if the run has a folder."""
        if self._folder is not None:
            self._world.on_first(partial(write_record, self._folder, self._stretches))

    def state(self, config: object, global_batch: int) -> dict[str, Any]:
        """Return the entries for trainer.json. They have the last step's settings, or these if there was no step."""
        last = {"global_batch": global_batch, "config": as_record(vars(config))}
        if self._stretches:
            last = self._stretches[-1]
        return {"config": last["config"], "global_batch": last.get("global_batch"), "stretches": self._stretches}


def check_best_is_free(folder: Path) -> None:
    """Raise if `keep_best` would replace a file of the user's."""
    if os.path.lexists(folder / BEST_FILE) and not has_best_file(folder):
        raise DestinationExistsError(f"keep_best writes {folder / BEST_FILE}, which is another file now. Rename it.")


def write_best(folder: Path, state: Mapping[str, Any]) -> None:
    """Write best.json as the trainer's `state` of the last step says, or delete it if the run keeps no best step."""
    best = state.get("best")
    if best is None or not best["is_kept"] or best["step"] is None:
        if has_best_file(folder):
            (folder / BEST_FILE).unlink()
        return
    found = {key: best[key] for key in ("step", "metric", "value")}
    write_json({"format": "sat-best", "version": 1, **found, "latest": state["progress"]["step"]}, folder / BEST_FILE)


def tidy(folder: Path, state: Mapping[str, Any], keep: int) -> None:
    """Bring the folder in line with the checkpoint that has this `state`, and delete all but the last `keep` up to it.

    A `keep` of 0 keeps all. The best step always stays, but one that was saved only as the best goes when it is beaten.
    """
    write_best(folder, state)
    best = state.get("best") or {}
    steps = [int(tag) for tag in steps_in(folder) if int(tag) <= state["progress"]["step"]]
    unwanted = [step for step in steps if step == best.get("outdated_step")]
    if keep:
        unwanted += [step for step in steps if step not in unwanted][:-keep]
    for step in unwanted:
        if not (best.get("is_kept") and step == best["step"]):
            shutil.rmtree((folder / str(step)).rename(folder / f"{_REMOVED_PREFIX}{step}"))


def drop_pictures_after(folder: Path, task_files: Sequence[str], step: int) -> None:
    """Delete each `step_N.png` with N above `step` from the task's folders. Those steps were lost, and run again."""
    for name in task_files:
        for path in (folder / name).glob("step_*.png"):
            number = path.stem.removeprefix("step_")
            if number.isdecimal() and int(number) > step:
                path.unlink()


# Finding the checkpoint to resume from


@dataclass(frozen=True)
class Resumption:
    """The checkpoint that a run resumes from."""

    folder: Path
    #: The step, as the name of its subfolder.
    tag: str
    #: The content of its trainer.json.
    state: dict[str, Any]
    #: The later steps that failed their checksums, newest first, each with what is wrong with it.
    damaged: dict[str, str] = field(default_factory=dict)

    @property
    def stretches(self) -> list[dict[str, Any]]:
        """The settings that the steps so far ran with. Version 1 recorded the last ones, but not since which step."""
        state = self.state
        last = {"first_step": None, "global_batch": state.get("global_batch"), "config": as_record(state["config"])}
        return list(state.get("stretches", [last]))

    def is_latest_in(self, folder: Path) -> bool:
        """Return whether `find_resumption(folder)` would still give this checkpoint: no run has saved there since."""
        return folder.samefile(self.folder) and _latest_tag(folder) == next(iter(self.damaged), self.tag)

    def set_damaged_aside(self) -> list[str]:
        """Rename the damaged steps to `STEP.damaged`, since the run will write them again. Returns the new names."""
        if self.damaged:
            write_text(self.folder / LATEST, self.tag)
        names = []
        for tag in self.damaged:
            candidates = (self.folder / f"{tag}.damaged{number or ''}" for number in count())
            target = next(path for path in candidates if not path.exists())
            (self.folder / tag).rename(target)
            names.append(target.name)
        return names


def find_resumption(folder: Path) -> Resumption | None:
    """Return the newest checkpoint of a run that passes its checksums, or None if the folder has no checkpoint."""
    if not (folder.is_dir() and ((folder / LATEST).is_file() or iteration_names(folder))):
        return None
    tag, damaged = _last_intact_step(folder)
    path = folder / tag / STATE_FILE
    if not path.is_file():
        raise CheckpointError(
            f"{path.parent} has weights but no {STATE_FILE}, so it cannot be resumed. "
            "Name it as the model of a new run."
        )
    state = read_json(path)
    refuse_newer(path, state.get("version"), VERSION)
    if not _is_trainer_state(state):
        raise CheckpointError(f"{path} is damaged. Restore it, or write an earlier step into {folder / LATEST}.")
    return Resumption(folder, tag, state, damaged)


def loaded_run(folder: Path) -> Resumption:
    """Return the checkpoint of the run that the setting `load` names, or raise if there is none."""
    if (folder / STATE_FILE).is_file():
        raise CheckpointError(
            f"load is {folder}, one step of a run. Name the run's folder, and write the step into its `{LATEST}` file."
        )
    finish_interrupted_commit(folder)
    found = find_resumption(folder)
    if found is None:
        raise CheckpointError(f"load is {folder}, which holds no checkpoint of a run.")
    return found


def steps_in(folder: Path) -> list[str]:
    """Return the names of the subfolders that hold a step which the trainer saved, oldest first."""
    return [tag for tag in iteration_names(folder) if tag.isdecimal() and (folder / tag / STATE_FILE).is_file()]


def _is_trainer_state(state: Mapping[str, Any]) -> bool:
    stretches = state.get("stretches", [])
    return (
        state.get("format") == "sat-trainer"
        and all(isinstance(state.get(key), dict) for key in ("identity", "progress", "task", "config"))
        and isinstance(stretches, list)
        and all(isinstance(stretch, dict) and isinstance(stretch.get("config"), dict) for stretch in stretches)
    )


def _last_intact_step(folder: Path) -> tuple[str, dict[str, str]]:
    """Return the last step that passes its checksums, and what is wrong with each step after it."""
    latest = _latest_tag(folder)
    earlier = [tag for tag in steps_in(folder) if latest.isdecimal() and int(tag) < int(latest)]
    damaged: dict[str, str] = {}
    for tag in [latest, *reversed(earlier)]:
        faults = checksums.faults(folder / tag)
        if not faults:
            return tag, damaged
        damaged[tag] = listing(faults, 3)
    raise CheckpointError(
        f"The run cannot resume: {damaged[latest]}, and no earlier step is sound. Restore the files. If you changed "
        f"them on purpose, delete that step's {checksums.FILE_NAME}; to go on from its weights alone, name the run as "
        "the model of a new one."
    )


def _latest_tag(folder: Path) -> str:
    """Return the step named in `latest`, even if its weights are missing, so that the caller can report the damage."""
    tag = read_text(folder / LATEST).strip() if (folder / LATEST).is_file() else ""
    if tag.isdecimal() and len(tag) < 20:
        # The trainer writes no .pt files, so a script's own `save_checkpoint` put such a step beside the run's.
        if any(name.endswith(".pt") for name in shard_names(folder / tag)) and steps_in(folder):
            return steps_in(folder)[-1]
        if checksums.has_checksums(folder / tag):
            return tag
    return SatFolder(folder).tag


# Settings as the folder records them

_URL = re.compile(r"\b(https?|ftp|s3|gs)://([^\s/]*@)?([^\s?#]*)(\?[^\s#'\"]*)?", re.IGNORECASE)
#: It must not match names such as `stop_token`.
_SECRET_NAME = re.compile(
    r"(.*_)?(password|secret|credentials|(api|access|secret)_?key|(hf|hub|api|auth|access|wandb)_token)|token",
    re.IGNORECASE,
)


def as_json(content: Any) -> Any:
    """Return `content` as it would come back from a JSON file. An object that JSON lacks becomes its type's name."""
    return json.loads(json.dumps(content, default=lambda value: f"<{type(value).__name__}>"))


def as_record(settings: Any) -> Any:
    """Return settings as a run's files and wandb may show them: as JSON, and without secrets."""
    return without_secrets(as_json(settings))


def without_secrets(content: Any) -> Any:
    """Copy text or nested settings, hiding each URL's password and query, and text under a name such as `api_key`.

    People share a run's files, so everything that is written there goes through this.
    """
    if isinstance(content, str):
        return _URL.sub(r"\1://\3", content)
    if isinstance(content, list | tuple):
        return [without_secrets(item) for item in content]
    if not isinstance(content, Mapping):
        return content
    cleaned = {}
    for key, value in content.items():
        is_secret = isinstance(value, str) and value and _SECRET_NAME.fullmatch(str(key))
        cleaned[key] = "<hidden>" if is_secret else without_secrets(value)
    return cleaned
