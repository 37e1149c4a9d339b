"""Encodes text so that it gets none of a given set of token ids, and their texts are read as ordinary characters."""

import secrets
from collections.abc import Collection
from typing import Any

from sat.errors import InputError


class PlainText:
    """A tokenizer without the added tokens `hidden`. It shares the tokenizer's vocabulary, and changes nothing in it.

    The library's `encode_special_tokens` would not do: it is a setting that all threads share, it covers only the
    tokens that are flagged special, and a Unigram vocabulary can yield those by itself.
    """

    def __init__(self, tokenizer: Any, hidden: Collection[int]) -> None:
        import tokenizers

        original = tokenizer.backend
        self._original, self._hidden, self._unk_id = original, frozenset(hidden), tokenizer.unk_token_id
        self._backend = tokenizers.Tokenizer(original.model)
        self._backend.normalizer, self._backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        self._backend.encode_special_tokens = original.encode_special_tokens
        kept = {number: token for number, token in original.get_added_tokens_decoder().items() if number not in hidden}
        #: A token to put before text from the middle of a prompt, since some tokenizers add a space at the very start.
        self._anchor = secrets.token_hex(16)
        self._backend.add_tokens([*kept.values(), tokenizers.AddedToken(self._anchor, normalized=False)])
        self._original_ids = {self._backend.token_to_id(token.content): number for number, token in kept.items()}

    def encode(self, text: str, *, is_start: bool = True) -> list[int]:
        """Return the ids of `text`, which starts a prompt or else follows an added token."""
        skipped = 0 if is_start else 1
        text = self._anchor * skipped + text
        encoding = self._backend.encode(text, add_special_tokens=False)
        ids: list[int] = []
        for index, token in enumerate(encoding.ids[skipped:], skipped):
            if token in self._hidden and token not in self._original_ids:
                start, stop = encoding.token_to_chars(index) or (0, 0)
                ids += [token] if self.is_unknown(token, text[start:stop]) else self._characters(token)
            else:
                ids.append(self._original_ids.get(token, token))
        return ids

    def is_unknown(self, token: int, source: str) -> bool:
        """Return whether `token` only says that the vocabulary lacks the characters `source`, which do not spell it."""
        if token != self._unk_id:
            return False
        name, normalizer = self._original.id_to_token(token), self._original.normalizer
        if normalizer is None:
            return name not in source
        return normalizer.normalize_str(name).strip("▁ ") not in normalizer.normalize_str(source)

    def _characters(self, token: int) -> list[int]:
        """Return an id for each character of a hidden token that the vocabulary itself has produced."""
        name = self._original.id_to_token(token)
        ids = [piece.id for character in name for piece in self._backend.model.tokenize(character)]
        if any(number in self._hidden and number != self._unk_id for number in ids):
            raise InputError(f"This tokenizer can write {name!r} only as a special token. Remove it from the text.")
        return ids
