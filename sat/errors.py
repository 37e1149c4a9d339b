"""The errors and the warning that sat raises, and helpers for wording them."""

import difflib
import errno
import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType

__all__ = [
    "CacheError",
    "CheckpointError",
    "ConfigError",
    "DataError",
    "DestinationExistsError",
    "DownloadError",
    "HookConflictError",
    "InputError",
    "MixinError",
    "ModelNotFoundError",
    "SatError",
    "SatWarning",
    "ShardingError",
    "TrainingError",
]


class SatError(Exception):
    """Bad input, with a message that names the cause and the fix. Commands print it without a traceback."""


class ConfigError(SatError, ValueError):
    """A setting is unknown, has the wrong type or contradicts another."""


class InputError(SatError, ValueError):
    """The tensors, text or options of a call do not fit the model."""


class CacheError(InputError):
    """A forward pass cannot use the KV cache."""


class DataError(SatError, ValueError):
    """A data file is damaged, or does not fit the model or the task."""


class TrainingError(SatError, RuntimeError):
    """A run cannot go on."""


class MixinError(SatError, ValueError):
    """A mixin cannot be added or removed."""


class HookConflictError(MixinError):
    """Two owners provide the same hook."""


class ShardingError(SatError, ValueError):
    """A tensor or a launch cannot be divided as asked."""


class CheckpointError(SatError, ValueError):
    """A checkpoint is damaged, does not fit the model or cannot be written in that format."""


class DestinationExistsError(SatError, FileExistsError):
    """Writing would replace the user's files."""


class ModelNotFoundError(SatError, FileNotFoundError):
    """A name is no folder, download or hub repository."""


class DownloadError(SatError, OSError):
    """A download failed, or what arrived is not a model archive."""


class SatWarning(UserWarning):
    """Something works, but more slowly or otherwise than the caller may expect."""


def warn(message: str) -> None:
    """Warn at the user's own line, however deep inside sat and torch the cause was found."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and _is_library(frame):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, SatWarning, stacklevel=level)


def _is_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("sat", "torch", "contextlib")


def named_if_full(error: OSError, destination: object) -> OSError:
    """The system's error for a full disk names no file. This gives one that does; any other comes back as it is."""
    if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "while writing" in str(error.strerror):
        return error
    return OSError(error.errno, f"{error.strerror} while writing {destination}. Free some space, and run it again")


def refuse_newer(path: object, version: object, known: int) -> None:
    """Raise if the file's format `version` is above the last that this release reads."""
    if type(version) is int and version > known:
        raise CheckpointError(f"{path} has format version {version}; this sat reads up to {known}. Upgrade sat.")


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name most like `name`, if any is alike enough."""
    spellings = {other.lower(): other for other in known}
    matches = difflib.get_close_matches(name.lower().replace("-", "_"), list(spellings), n=1, cutoff=cutoff)
    return spellings[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing."""
    match = closest(name, known)
    return f" Did you mean {match!r}?" if match else ""


def listing(items: Iterable[object], limit: int = 12) -> str:
    """Items separated by commas, cut short past `limit`."""
    texts = [os.fspath(item) if isinstance(item, os.PathLike) else str(item) for item in items]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if len(texts) > limit else "")
