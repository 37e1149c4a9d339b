"""The exact bytes of each token. `decode` cannot give them: it replaces parts of characters, and tidies spaces."""

import json
import re
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from sat.errors import InputError
from sat.tokenization.backends import WORD_END
from sat.tokenization.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """The bytes that each token of a tokenizer adds to a text that has begun, so with any leading space."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = backend = tokenizer.backend
        ids = backend.get_vocab()
        #: A token after which others are decoded, so that they are not treated as the start of a text.
        self._anchor = next((ids[name] for name in ("a", "▁a", "0") if name in ids), min(ids.values()))
        #: Indexed by id. An id that no token has is empty.
        self.pieces = [b""] * (max(ids.values()) + 1)
        for token, piece in self._read_pieces(ids):
            self.pieces[token] = piece
        added = backend.get_added_tokens_decoder()
        named = [ids.get(name) for name in tokenizer.special_tokens_map.values() if isinstance(name, str)]
        unknown = ids.get(getattr(backend.model, "unk_token", None) or "<unk>")
        #: The ids that stand for no text, such as the end of a turn.
        self.special = {token for token, entry in added.items() if entry.special}
        self.special |= {token for token in (*named, unknown) if token is not None}
        for token in self.special:
            self.pieces[token] = (backend.id_to_token(token) or "").encode()
        #: Whether a text's first word is a token with a leading space, which `decode` drops, as in SentencePiece.
        first = [token for token in backend.encode("a", add_special_tokens=False).ids if token not in self.special]
        self.adds_first_space = self.join(first) == b" a" and backend.decode(first) == "a"

    def join(self, tokens: Sequence[int], spells_special: bool = False) -> bytes:
        """Return the bytes of `tokens`. The special ones are left out, unless `spells_special` is set."""
        skipped = () if spells_special else self.special
        return b"".join(self.pieces[token] for token in tokens if token < len(self.pieces) and token not in skipped)

    def _read_pieces(self, ids: dict[str, int]) -> Iterator[tuple[int, bytes]]:
        backend = self._backend
        decoders = set(_decoder_types(json.loads(backend.decoder.__getstate__()) if backend.decoder else {}))
        if "ByteLevel" in decoders:
            alphabet, has_word_ends = _byte_alphabet(), getattr(backend.model, "end_of_word_suffix", None) == WORD_END
            for name, token in ids.items():
                is_in_alphabet = all(character in alphabet for character in name)  # an added token need not be
                piece = bytes(map(alphabet.__getitem__, name)) if is_in_alphabet else name.encode()
                yield token, piece.replace(WORD_END.encode(), b" ") if has_word_ends else piece
            return
        # Twice, since a decoder may treat the last token differently too, and then only `middle` is right.
        anchor = self._anchor
        start, both = (backend.decode([anchor] * count, skip_special_tokens=False) for count in (1, 2))
        end = both.removeprefix(start)
        for name, token in ids.items():
            if "ByteFallback" in decoders and (match := _BYTE_TOKEN.fullmatch(name)):
                yield token, bytes.fromhex(match[1])
            else:
                text = backend.decode([anchor, token, anchor], skip_special_tokens=False)
                yield token, text.removeprefix(start).removesuffix(end).encode()


_VOCABULARIES: "weakref.WeakKeyDictionary[Tokenizer, Vocabulary]" = weakref.WeakKeyDictionary()
_LOCK = threading.Lock()


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    """Return a tokenizer's vocabulary, which is read once."""
    if not isinstance(tokenizer, Tokenizer):
        raise InputError(
            f"json_schema, regex and a token's bytes need a sat Tokenizer, not {type(tokenizer).__name__}. "
            "Set model.tokenizer = Tokenizer.from_folder(FOLDER)."
        )
    if tokenizer not in _VOCABULARIES:
        with _LOCK:
            if tokenizer not in _VOCABULARIES:
                _VOCABULARIES[tokenizer] = Vocabulary(tokenizer)
    return _VOCABULARIES[tokenizer]


def _decoder_types(decoder: dict[str, Any]) -> Iterator[str]:
    """Yield the type of a decoder of `tokenizer.json`, and those of its parts."""
    yield decoder.get("type", "")
    for part in decoder.get("decoders", ()):
        yield from _decoder_types(part)


def _byte_alphabet() -> dict[str, int]:
    """Map the characters of byte-level BPE to bytes. A visible byte is itself, and the others follow from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + place): byte for place, byte in enumerate(hidden)}
