"""A run's folder: who may write to it, and which checkpoint to resume from."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from sat.checkpoint import checksums
from sat.checkpoint.folders import HF_CONFIG, LATEST, SAT_CONFIG, SatFolder, iteration_names, shard_names
from sat.checkpoint.overwriting import hugging_face_weights
from sat.checkpoint.staging import finish_interrupted_commit, remove_abandoned
from sat.companions import companions_in, kind_of
from sat.errors import CheckpointError, DestinationExistsError, listing, named_if_full, refuse_newer
from sat.files import read_json, read_text, write_json, write_text
from sat.training.records.secrets import without_secrets

RUN_FILE, STATE_FILE, METRICS_FILE, PLOT_FILE = "run.json", "trainer.json", "metrics.jsonl", "loss.png"
#: Of run.json and trainer.json. Version 1 lacks the stretches, and the fingerprints of the models.
VERSION = 2
_DOOMED = ".sat-removed-"
_SAMPLES = ("reconstructions", "samples.md", "reward_kl.png")
_WRITTEN = (SAT_CONFIG, HF_CONFIG, LATEST, METRICS_FILE, PLOT_FILE, RUN_FILE, *_SAMPLES)


@dataclass(frozen=True)
class Resumption:
    folder: Path
    tag: str
    state: dict[str, Any]
    #: The later steps, each with what is wrong with it.
    damaged: dict[str, str] = field(default_factory=dict)

    def is_last_of(self, folder: Path) -> bool:
        """Whether it is still what `find_resumption` would give: no run has saved there since."""
        return folder.samefile(self.folder) and _latest(folder) == next(iter(self.damaged), self.tag)

    def set_damaged_aside(self) -> list[str]:
        """Keep the damaged steps under other names, since the run is about to write theirs again. Returns those."""
        if self.damaged:
            write_text(self.folder / LATEST, self.tag)
        names = []
        for tag in self.damaged:
            free = (self.folder / f"{tag}.damaged{number or ''}" for number in count())
            names.append((self.folder / tag).rename(next(path for path in free if not path.exists())).name)
        return names

    @property
    def stretches(self) -> list[dict[str, Any]]:
        """The settings that the steps so far ran with. Version 1 knew the last ones, but not since which step."""
        state = self.state
        last = {"first_step": None, "global_batch": state.get("global_batch"), "config": as_record(state["config"])}
        return list(state.get("stretches", [last]))


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder this run's alone."""
    from filelock import FileLock, Timeout

    if os.path.lexists(folder) and not folder.is_dir():
        raise DestinationExistsError(f"{folder} exists and is not a folder. Set save to another name.")
    if folder.is_dir() and not _is_run(folder):
        taken = [name for name in _WRITTEN if os.path.lexists(folder / name)] + iteration_names(folder)
        # A save never replaces papers, such as a README.
        taken += [name for name in companions_in(folder) if kind_of(name) != "papers"]
        if taken:
            raise DestinationExistsError(
                f"{folder} is no run, and holds {listing(taken, 4)}, which a run would replace. "
                "Set save to another folder."
            )
    if folder.is_dir() and (folder / HF_CONFIG).is_file() and hugging_face_weights(folder):
        raise DestinationExistsError(
            f"{folder} now holds a Hugging Face model, which a checkpoint would replace. Set save to another folder."
        )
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
        for doomed in folder.glob(f"{_DOOMED}*"):
            shutil.rmtree(doomed, ignore_errors=True)
        if is_new:
            write_record(folder, [])
        yield
    except OSError as error:
        raise named_if_full(error, folder)  # noqa: B904
    finally:
        if is_new and [name for name in _WRITTEN if os.path.lexists(folder / name)] == [RUN_FILE]:
            (folder / RUN_FILE).unlink()  # the start was refused, so the folder holds no run
        lock.release()


def write_record(folder: Path, stretches: Sequence[Mapping[str, Any]]) -> None:
    """Say that the folder is a run, which settings its last step ran with, and which each stretch of steps did."""
    config = stretches[-1]["config"] if stretches else {}
    record = {"format": "sat-run", "version": VERSION, "config": config, "stretches": stretches}
    write_json(record, folder / RUN_FILE)


def find_resumption(folder: Path) -> Resumption | None:
    if not (folder.is_dir() and ((folder / LATEST).is_file() or iteration_names(folder))):
        return None
    tag, damaged = _last_sound(folder)
    path = folder / tag / STATE_FILE
    if not path.is_file():
        raise CheckpointError(
            f"{path.parent} has weights but no {STATE_FILE}, so it cannot be resumed. "
            "Name it as the model of a new run."
        )
    state = read_json(path)
    refuse_newer(path, state.get("version"), VERSION)
    has_parts = all(isinstance(state.get(key), dict) for key in ("identity", "progress", "task", "config"))
    if state.get("format") != "sat-trainer" or not has_parts or not _are_stretches(state.get("stretches", [])):
        raise CheckpointError(f"{path} is damaged. Restore it, or write an earlier step into {folder / LATEST}.")
    return Resumption(folder, tag, state, damaged)


def _are_stretches(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(stretch, dict) and isinstance(stretch.get("config"), dict) for stretch in content
    )


def _last_sound(folder: Path) -> tuple[str, dict[str, str]]:
    """The last step that passes its checksums, and the faults of those after it."""
    latest, damaged = _latest(folder), dict[str, str]()
    earlier = [tag for tag in steps_in(folder) if latest.isdecimal() and int(tag) < int(latest)]
    for tag in [latest, *reversed(earlier)]:
        if not (faults := checksums.faults(folder / tag)):
            return tag, damaged
        damaged[tag] = listing(faults, 3)
    raise CheckpointError(
        f"The run cannot resume: {damaged[latest]}, and no earlier step is sound. Restore the files. If you changed "
        f"them on purpose, delete that step's {checksums.FILE_NAME}; to go on from its weights alone, name the run as "
        "the model of a new one."
    )


def _latest(folder: Path) -> str:
    """A step that has lost its weights is no iteration to a reader, but its checksums can still say so."""
    tag = read_text(folder / LATEST).strip() if (folder / LATEST).is_file() else ""
    if tag.isdecimal() and len(tag) < 20 and _is_scripts_own(folder / tag) and steps_in(folder):
        return steps_in(folder)[-1]
    return tag if tag.isdecimal() and len(tag) < 20 and checksums.has_checksums(folder / tag) else SatFolder(folder).tag


def _is_scripts_own(place: Path) -> bool:
    """Whether `save_checkpoint` put this iteration beside the run's steps. The trainer writes no `.pt` files."""
    return any(name.endswith(".pt") for name in shard_names(place))


def steps_in(folder: Path) -> list[str]:
    return [tag for tag in iteration_names(folder) if tag.isdecimal() and (folder / tag / STATE_FILE).is_file()]


def loaded_run(folder: Path) -> Resumption:
    """The checkpoint that `load` names."""
    if (folder / STATE_FILE).is_file():
        raise CheckpointError(
            f"load is {folder}, one step of a run. Name the run's folder, and write the step into its `{LATEST}` file."
        )
    finish_interrupted_commit(folder)
    if (found := find_resumption(folder)) is None:
        raise CheckpointError(f"load is {folder}, which holds no checkpoint of a run.")
    return found


def prune(folder: Path, step: int, keep: int) -> None:
    """Delete all but the last `keep` of this run's checkpoints."""
    tags = [tag for tag in steps_in(folder) if int(tag) <= step]
    for tag in tags[:-keep] if keep else ():
        shutil.rmtree((folder / tag).rename(folder / f"{_DOOMED}{tag}"))  # so that a kill leaves no half of one


def drop_pictures_after(folder: Path, step: int) -> None:
    """Delete the reconstructions of steps that were lost, which the run is about to take again."""
    for path in (folder / "reconstructions").glob("step_*.png"):
        number = path.stem.removeprefix("step_")
        if number.isdecimal() and int(number) > step:
            path.unlink()


def as_json(content: Any) -> Any:
    """As it would come back from a file. An object counts by its type."""
    return json.loads(json.dumps(content, default=lambda value: f"<{type(value).__name__}>"))


def as_record(settings: Any) -> Any:
    """Settings as a run's files and wandb may show them."""
    return without_secrets(as_json(settings))


def _is_run(folder: Path) -> bool:
    try:
        return (folder / RUN_FILE).is_file() and read_json(folder / RUN_FILE).get("format") == "sat-run"
    except CheckpointError:
        return False
