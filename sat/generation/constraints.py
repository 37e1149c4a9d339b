"""Restricts generated text to a JSON schema or a regular expression."""

from typing import Any

from sat.generation.vocabulary import vocabulary_of


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """Return the exact bytes of a token, which may be a part of a character. An id that no token has gives none."""
    pieces = vocabulary_of(tokenizer).pieces
    return pieces[token] if 0 <= token < len(pieces) else b""
