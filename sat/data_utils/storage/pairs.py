"""Puts a new `.bin` and `.idx` in place as one change, though that takes two renames.

Both wait in a hidden stage. Renaming the staged index to `commit` decides that the write has happened, and whoever next
looks at the folder finishes the moves if the writer could not.
"""

from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from sat.errors import DataError

STAGE = ".sat-stage-"


def stage_for(tokens: Path) -> Path:
    return tokens.with_name(STAGE + tokens.name)


def commit(stage: Path) -> None:
    """The caller holds the stage's lock."""
    (stage / "idx").replace(stage / "commit")
    _roll_forward(stage)


def finish_interrupted(folder: Path) -> None:
    for stage in [marker.parent for marker in folder.glob(f"{STAGE}*.bin/commit")]:
        try:
            with FileLock(stage / "lock"):
                _roll_forward(stage)
        except OSError as error:
            if (stage / "commit").exists():
                raise DataError(
                    f"`sat tokenize` was interrupted in {folder}, and cannot be finished ({error.strerror}). "
                    "Open the data once with write access."
                ) from error
        with suppress(OSError):
            (stage / "lock").unlink(missing_ok=True)
            stage.rmdir()


def _roll_forward(stage: Path) -> None:
    if stage.is_symlink():
        raise DataError(f"{stage} was not written by sat. Remove it.")
    tokens = stage.with_name(stage.name.removeprefix(STAGE))
    if (stage / "commit").exists():
        tokens.with_suffix(".idx").unlink(missing_ok=True)  # first, so that no other tool pairs it with other ids
        if (stage / "bin").exists():
            (stage / "bin").replace(tokens)
        (stage / "commit").replace(tokens.with_suffix(".idx"))
