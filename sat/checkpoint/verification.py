"""Checks a checkpoint or a saved mixin against its checksums."""

from pathlib import Path

from sat.checkpoint import checksums
from sat.checkpoint.folders import HF_CONFIG, LATEST, SatFolder, is_adapter, iteration_names, open_folder, shard_names
from sat.checkpoint.staging import finish_interrupted_commit
from sat.errors import CheckpointError, listing


def verify(path: Path, iteration: int | str | None = None) -> Path:
    """Read every file, and raise unless each is as it was written. Returns the folder that was checked."""
    finish_interrupted_commit(path)
    has_mixin = (path / checksums.MIXIN_FILE_NAME).is_file()
    if has_mixin:
        _refuse(checksums.faults(path, name=checksums.MIXIN_FILE_NAME), "restore it")
    has_model = iteration_names(path) or shard_names(path) or (path / HF_CONFIG).is_file()
    if iteration is None and not has_model:
        if has_mixin:
            return path
        if is_adapter(path):
            raise _unverifiable(path, checksums.MIXIN_FILE_NAME)
    folder = open_folder(path, iteration)
    if not (isinstance(folder, SatFolder) and checksums.has_checksums(folder.place)):
        raise _unverifiable(folder.place, checksums.FILE_NAME)
    # A later save may rightly have replaced the config and the tokenizer.
    is_latest = folder.iteration is None or (
        (folder.root / LATEST).is_file() and SatFolder(folder.root).tag == folder.tag
    )
    _refuse(checksums.faults(folder.place, shared=is_latest), "restore it or use another iteration")
    return folder.place


def _refuse(faults: list[str], fix: str) -> None:
    if faults:
        raise CheckpointError(f"{listing(faults)}. Unless you edited it yourself, {fix}.")


def _unverifiable(folder: Path, name: str) -> CheckpointError:
    return CheckpointError(f"{folder} has no {name}, so it cannot be verified. Only sat's own formats have one.")
