"""Writes a folder atomically: after a crash, a reader sees all of the new content or none of it.

The content is first written to a hidden staging folder, the "stage". If the destination is new, the stage is renamed
into place. An existing destination may be a mount point or hold other files, so it is updated file by file from a
journal. Renaming the journal to `.sat-commit` is the commit point: if the writer dies after that, whoever next opens
the folder finishes the moves. For a single file, use `sat.files.atomic_write`.
"""

import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sat.errors import CheckpointError, DestinationExistsError, listing, named_if_full
from sat.files import absolute, read_json, write_json

_STAGE, _COMMIT = ".sat-stage-", ".sat-commit"


def check_destination(destination: Path, overwrite: bool) -> None:
    """Raise unless `destination` is absent, an empty folder, or a folder that may be overwritten."""
    if destination.is_dir():
        finish_interrupted_commit(destination)
        present = sorted(path.name for path in destination.iterdir() if not path.name.startswith(_STAGE))
        if present and not overwrite:
            raise DestinationExistsError(
                f"{destination} is not empty: it holds {listing(present, 5)}. Choose another folder, or pass "
                "overwrite=True (--overwrite) to replace a checkpoint there and keep other files."
            )
    elif os.path.lexists(destination):
        raise DestinationExistsError(f"{destination} exists and is not a folder. Choose another name.")


@contextmanager
def staged(
    destination: Path, overwrite: bool = False, outdated: Callable[[Path, Path], Iterable[str]] = lambda *_: ()
) -> Iterator[Path]:
    """Yield an empty folder to write into. If the block ends without an error, move its content to `destination`.

    The new files replace those at the same paths, and other files stay. `outdated(destination, stage)` is called on
    the finished stage, and returns the relative paths of any further files to delete in the same commit.
    """
    destination = absolute(destination)
    check_destination(destination, overwrite)
    existed = destination.is_dir()
    home = destination if existed else destination.parent
    home.mkdir(parents=True, exist_ok=True)
    remove_abandoned(destination)
    try:
        with _locked_stage(home, destination) as stage:
            journal = stage / "journal"  # a subfolder, so that the stage's lock stays put when this is renamed
            new = journal / "new"
            new.mkdir(parents=True)
            yield new
            replaced = set()
            if existed:
                replaced = {*outdated(destination, new), *_files(new)}
            _flush(new)
            check_destination(destination, overwrite)
            if existed:
                _check_paths(destination, replaced)
                write_json({"version": 1, "names": sorted(replaced)}, journal / "outdated.json")
                journal.rename(destination / _COMMIT)
                finish_interrupted_commit(destination)
            else:
                new.rename(destination)
        _sync(home)
    except OSError as error:
        raise named_if_full(error, destination)  # noqa: B904


@contextmanager
def _locked_stage(home: Path, destination: Path) -> Iterator[Path]:
    """Create a hidden folder in `home`, hold its lock for the block, and delete it afterwards.

    Before it is locked another writer may delete it as abandoned. In that case this tries again with a new one.
    """
    from filelock import FileLock

    while True:
        stage = home / f"{_prefix(destination)}{uuid.uuid4().hex}"
        lock = FileLock(stage / "lock")
        try:
            stage.mkdir()
            with suppress(FileNotFoundError):
                lock.acquire()
            if lock.is_locked and (stage / "lock").exists():
                yield stage
                return
        finally:
            lock.release()
            shutil.rmtree(stage, ignore_errors=True)


def finish_interrupted_commit(folder: Path) -> None:
    """Complete a save into `folder` whose writer died after the commit point. Readers call this first."""
    journal = folder / _COMMIT
    if not journal.is_dir():
        return
    from filelock import FileLock

    try:
        with FileLock(journal / "lock"):
            _roll_forward(folder, journal)
        # Renamed first, so that no reader meets a journal that is half deleted.
        shutil.rmtree(journal.rename(folder / f"{_prefix(folder)}{uuid.uuid4().hex}"), ignore_errors=True)
    except OSError as error:
        if journal.is_dir():
            raise CheckpointError(
                f"A save into {folder} was interrupted and cannot be finished ({error}). "
                "Open it once with write access."
            ) from error


def _roll_forward(folder: Path, journal: Path) -> None:
    """Apply a committed journal: move the outdated files out, then the new files in. It is safe to repeat."""
    record, old, new = journal / "outdated.json", journal / "old", journal / "new"
    if any(path.is_symlink() for path in (journal, old, new)):
        raise CheckpointError(f"{journal} was not written by sat. Remove it.")
    if record.exists():
        names = read_json(record)["names"]
        _check_paths(folder, names)
        old.mkdir(exist_ok=True)
        for name in names:
            if os.path.lexists(folder / name):
                (folder / name).rename(old / uuid.uuid4().hex)
        record.unlink()
    _check_paths(folder, _files(new))
    for name in _files(new):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (new / name).rename(folder / name)


def _files(folder: Path) -> list[str]:
    return [Path(home, name).relative_to(folder).as_posix() for home, _, names in os.walk(folder) for name in names]


def _check_paths(folder: Path, names: Iterable[str]) -> None:
    """Raise unless each name can be a file inside `folder`, with no symlink, file or folder in its way."""
    for name in names:
        if Path(name).anchor or ".." in Path(name).parts:
            raise CheckpointError(f"{folder / _COMMIT} names {name!r}, which is outside the folder. Remove it.")
        parents = [folder / parent for parent in Path(name).parents[:-1]]
        blocking = [path for path in parents if path.is_symlink() or path.is_file()]
        if blocking or (folder / name).is_dir():
            raise DestinationExistsError(
                f"{[*blocking, folder / name][0]} is in the way of {name}. Move it, or choose another folder."
            )


def _prefix(destination: Path) -> str:
    return f"{_STAGE}{absolute(destination).name[:100]}-"


def remove_abandoned(destination: Path) -> None:
    """Delete the staging folders that killed writers to `destination` left behind. A live writer's is locked."""
    from filelock import FileLock

    prefix = _prefix(destination)
    for folder in (destination, destination.parent):
        if not os.access(folder, os.R_OK):
            continue
        for name in os.listdir(folder):
            if name.startswith(prefix) and len(name) == len(prefix) + 32:
                # An OSError means that it is in use, or that this user may not delete it.
                with suppress(OSError), FileLock(folder / name / "lock", timeout=0):
                    shutil.rmtree(folder / name, ignore_errors=True)


def _flush(folder: Path) -> None:
    """Sync everything under `folder` to disk, so that a later rename cannot outlive the data in a power cut."""
    for path in [*folder.rglob("*"), folder]:
        _sync(path)


def _sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems refuse this for folders
            raise
    finally:
        os.close(descriptor)
