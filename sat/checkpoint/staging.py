"""Makes a folder's new content appear all at once.

Content is written to a hidden stage. A new folder is then renamed into place. An existing one, which may be a mount
point or hold other files, gets a journal: renaming that to `.sat-commit` decides that the write has happened, and
whoever next opens the folder finishes the moves if the writer could not.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sat.errors import CheckpointError, DestinationExistsError, listing, named_if_full
from sat.files import absolute, read_json

_STAGE, _COMMIT = ".sat-stage-", ".sat-commit"


def check_destination(destination: Path, overwrite: bool) -> None:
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
    """Yield an empty folder whose content goes to `destination` if the block ends well.

    Files replace those at the same paths. Given the destination and the finished stage, `outdated` names the further
    files that must go.
    """
    destination = absolute(destination)
    check_destination(destination, overwrite)
    existed = destination.is_dir()
    home = destination if existed else destination.parent
    home.mkdir(parents=True, exist_ok=True)
    remove_abandoned(destination)
    try:
        with _locked_stage(home, destination) as stage:
            journal = stage / "journal"  # apart from the lock, which must be held while this is renamed
            new = journal / "new"
            new.mkdir(parents=True)
            yield new
            doomed = {*outdated(destination, new), *_files(new)} if existed else set()
            _flush(new)
            check_destination(destination, overwrite)
            if existed:
                _check_paths(destination, doomed)
                (journal / "outdated.json").write_text(json.dumps({"version": 1, "names": sorted(doomed)}))
                _sync(journal / "outdated.json")
                journal.rename(destination / _COMMIT)
                finish_interrupted_commit(destination)
            else:
                new.rename(destination)
        _sync(home)
    except OSError as error:
        raise named_if_full(error, destination)  # noqa: B904


@contextmanager
def _locked_stage(home: Path, destination: Path) -> Iterator[Path]:
    """A new hidden folder. Until it is locked another writer may take it for abandoned, and then a second is made."""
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
    """Each name must be the place of a file, under real folders, inside `folder`."""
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
    """Delete the stages of writers to `destination` that were killed. A live writer holds its stage's lock."""
    from filelock import FileLock

    prefix = _prefix(destination)
    for folder in (destination, destination.parent):
        for name in os.listdir(folder) if os.access(folder, os.R_OK) else ():
            if name.startswith(prefix) and len(name) == len(prefix) + 32:
                # An OSError means that it is in use, or not ours to delete.
                with suppress(OSError), FileLock(folder / name / "lock", timeout=0):
                    shutil.rmtree(folder / name, ignore_errors=True)


def _flush(folder: Path) -> None:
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
