"""The errors and the warning that sat raises, and helpers for wording them."""

import difflib
import errno
import re
import sys
import warnings
from collections.abc import Iterable
from types import FrameType

__all__ = [
    "CacheError",
    "CheckpointError",
    "ConfigError",
    "ContextLengthError",
    "DataError",
    "DestinationExistsError",
    "DownloadError",
    "GrammarError",
    "HookConflictError",
    "InputError",
    "MixinError",
    "ModelNotFoundError",
    "SatError",
    "SatWarning",
    "ShardingError",
    "TrainingError",
]

# C0 and C1 control characters except tab and newline, and the Unicode marks that reverse the direction of text.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    r"""Return `text` with control characters, other than tab and newline, written as escapes such as `\x1b`.

    Labels, keys and names from a user's files end up on the terminal, where a raw escape code could rewrite the screen.
    Every `SatError` and every warning from `warn` already passes through this.
    """
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


class SatError(Exception):
    """The base class of sat's errors. The message names the cause and the fix, so commands print no traceback."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ConfigError(SatError, ValueError):
    """A setting is unknown, has the wrong type or contradicts another."""


class InputError(SatError, ValueError):
    """The tensors, text or options of a call do not fit the model."""


class CacheError(InputError):
    """A forward pass cannot use the KV cache."""


class ContextLengthError(InputError):
    """A prompt, together with the tokens that are to follow it, does not fit the model's context."""


class GrammarError(InputError):
    """A JSON schema or a regular expression is wrong, too large, or asks for something that cannot be enforced."""


class DataError(SatError, ValueError):
    """A data file is damaged, or does not fit the model or the task."""


class TrainingError(SatError, RuntimeError):
    """A training run cannot continue."""


class MixinError(SatError, ValueError):
    """A mixin cannot be added or removed."""


class HookConflictError(MixinError):
    """Two mixins, or a mixin and the model, both replace the same hook."""


class ShardingError(SatError, ValueError):
    """A tensor cannot be sharded as asked, or the number of processes does not fit the parallel layout."""


class CheckpointError(SatError, ValueError):
    """A checkpoint is damaged, does not fit the model or cannot be written in that format."""


class DestinationExistsError(SatError, FileExistsError):
    """Writing would replace the user's files."""


class ModelNotFoundError(SatError, FileNotFoundError):
    """A model name matches no local folder, no download and no hub repository."""


class DownloadError(SatError, OSError):
    """A download failed, or what arrived is not a model archive."""


class SatWarning(UserWarning):
    """A call worked, but it was slower, or did something other, than the caller may expect."""


def warn(message: str) -> None:
    """Issue a `SatWarning` that points at the user's own line, however deep inside sat or torch the call is."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and _is_library(frame):
        level, frame = level + 1, frame.f_back
    warnings.warn(printable(message), SatWarning, stacklevel=level)


def _is_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("sat", "torch", "contextlib")


def named_if_full(error: OSError, destination: object) -> OSError:
    """Return a "disk full" error reworded to name `destination`, or any other error unchanged.

    The operating system's error for a failed write names no file.
    """
    if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "while writing" in str(error.strerror):
        return error
    return OSError(error.errno, f"{error.strerror} while writing {destination}. Free some space, and run it again")


def refuse_newer(path: object, version: object, known: int) -> None:
    """Raise if a stored file's format `version` is above `known`, the newest that this release can read."""
    if type(version) is int and version > known:
        raise CheckpointError(f"{path} has format version {version}; this sat reads up to {known}. Upgrade sat.")


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the name in `known` that is spelled most like `name`, or None if none is similar enough."""
    spellings = {other.lower(): other for other in known}
    matches = difflib.get_close_matches(name.lower().replace("-", "_"), list(spellings), n=1, cutoff=cutoff)
    return spellings[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" to append to a message, or "" if no name in `known` is like `name`."""
    match = closest(name, known)
    return f" Did you mean {match!r}?" if match else ""


def listing(items: Iterable[object], limit: int = 12) -> str:
    """Join the first `limit` items with commas for a message, and say how many more there are."""
    texts = [str(item) for item in items]
    if len(texts) > limit:
        return f"{', '.join(texts[:limit])} and {len(texts) - limit} more"
    return ", ".join(texts)
