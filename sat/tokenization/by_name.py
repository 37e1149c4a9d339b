"""Loads a tokenizer by a model's name, and keeps SwissArmyTransformer's process-wide `get_tokenizer`."""

import re
from typing import Any

from sat.errors import ConfigError, InputError
from sat.files import user_path
from sat.tokenization.tokenizer import Tokenizer

_OUTER = "outer_tokenizer"
_BUILT_INTO_SAT = re.compile(r"(cogview|glm|icetk)[^/]*")
_BRING_YOUR_OWN = "Build it yourself, and call get_tokenizer(outer_tokenizer=...)."
#: Holds at most one entry: the process-wide tokenizer, under its `tokenizer_type`.
_remembered: dict[str, Any] = {}


class NoTokenizerError(ConfigError, AssertionError):
    """`get_tokenizer()` was called before a tokenizer was set. SAT's scripts expect an AssertionError here."""


class FakeTokenizer:
    """The tokenizer "fake", which has only a vocabulary size, for scripts that never tokenize text."""

    def __init__(self, num_tokens: int) -> None:
        self.num_tokens = num_tokens

    def __len__(self) -> int:
        return self.num_tokens


def read_named(name: str) -> Tokenizer | None:
    """Load the tokenizer of a folder or of a named model, without its weights. Return None if it has none."""
    from sat.resources import locate

    folder = user_path(name)
    return Tokenizer.from_folder(folder if folder.is_dir() else locate(name, weights=False))


def get_tokenizer(args: Any = None, *, tokenizer_type: str | None = None, outer_tokenizer: Any = None) -> Any:
    """Return the process-wide tokenizer, loading or replacing it first if any argument is given.

    Args:
        args: Its `tokenizer_type` is the default for `tokenizer_type`.
        tokenizer_type: A folder, a model's name, or "fake" for an object that only has the size `args.vocab_size`.
        outer_tokenizer: Any object, which becomes the process-wide tokenizer.
    """
    if outer_tokenizer is not None:
        return _remember(_OUTER, outer_tokenizer)
    if tokenizer_type is None and args is None:
        if not _remembered:
            raise NoTokenizerError("There is no tokenizer yet. Pass args, tokenizer_type or outer_tokenizer once.")
        return next(iter(_remembered.values()))
    name = tokenizer_type or getattr(args, "tokenizer_type", None)
    if not name:
        raise ConfigError("args has no tokenizer_type. Pass tokenizer_type=, a folder or a model's name.")
    name = str(name)
    if name in _remembered:
        return _remembered[name]
    return _remember(name, _build(name, args))


def _remember(name: str, tokenizer: Any) -> Any:
    _remembered.clear()
    _remembered[name] = tokenizer
    return tokenizer


def _build(name: str, args: Any) -> Tokenizer | FakeTokenizer:
    if name == "fake":
        if getattr(args, "vocab_size", None) is None:
            raise ConfigError("The tokenizer 'fake' takes its size from args.vocab_size. Pass args that have one.")
        return FakeTokenizer(args.vocab_size)
    if name == _OUTER or (_BUILT_INTO_SAT.fullmatch(name) and not user_path(name).is_dir()):
        raise ConfigError(f"The tokenizer {name!r} is not part of sat. {_BRING_YOUR_OWN}")
    tokenizer = read_named(name)
    if tokenizer is None:
        raise InputError(
            f"{name} has no tokenizer.json, vocab.txt, or vocab.json with merges.txt that sat can read, and sat never "
            f"runs a tokenizer's own code. {_BRING_YOUR_OWN}"
        )
    return tokenizer
