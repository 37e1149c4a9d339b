"""Tokenises documents of any length in bounded memory, with the same ids as if each were tokenised whole."""

import re
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from sat.data_utils.storage.cache import digest_of
from sat.data_utils.storage.token_store import Chunk
from sat.errors import warn
from sat.tokenization import Tokenizer
from sat.tokenization.chat_format import ChatFormat
from sat.tokenization.special_ids import SpecialIds

# Sizes in characters. The tokenizers library needs some hundred bytes for each character that it is given at once.
PART_SIZE = 1 << 14  # a longer document is tokenised in parts of about this size
_LONGEST_PART = 1 << 20  # a part with no safe place to split is split here anyway
_BATCH_SIZE = 1 << 18  # characters passed to one call of the tokenizer
_OVERLAP = 256  # how much of the previous part each part repeats
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)[^\w\s]")
_SPLIT_TRIES = 16


class TextDocument(NamedTuple):
    """A document to tokenise: the line on which it starts in its file, and its text in consecutive blocks."""

    line: int
    blocks: Iterable[str]


class _Part(NamedTuple):
    """A stretch of a document that is short enough to tokenise at once."""

    line: int
    text: str
    #: How many of its first ids belong to the overlap with the previous part, and must be dropped.
    overlap_ids: int
    is_last: bool


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    """Return a hash of everything that decides which ids a tokenizer gives a text, for use in cache keys."""
    return digest_of(tokenizer.backend.to_str(), tokenizer.backend.encode_special_tokens)


def template_settings(tokenizer: Tokenizer) -> list[object]:
    """Return everything that decides the text which a chat template gives a conversation, for use in cache keys."""
    return [tokenizer.chat_template, tokenizer.special_tokens_map, ChatFormat(tokenizer).day]


class TextEncoder(SpecialIds):
    """Turns text into token ids, and adds the tokenizer's special tokens once per document instead of once per call."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend
        super().__init__(self._backend)

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text, with no special tokens added."""
        return list(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def encode_start(self, text: str) -> list[int]:
        """Return the ids of a text that the model is to continue: with the start tokens, and none at its end."""
        return self.with_prefix(self.encode(text))

    def encode_continuation(self, text: str) -> list[int]:
        """Return ids that spell exactly `text` when they follow other ids.

        Many tokenizers put a space before a text. So it is tokenised after a character that it does not merge with.
        """
        for lead in "\n0.a":
            lead_ids, ids = self.encode(lead), self.encode(lead + text)
            if ids[: len(lead_ids)] == lead_ids:
                return ids[len(lead_ids) :]
        return self.encode(text)

    def encode_documents(self, documents: Iterable[TextDocument], path: Path, eos_id: int | None) -> Iterator[Chunk]:
        """Yield the ids of each document that is not empty, in one or more chunks.

        If `eos_id` is given, it is appended to each document that does not already end with it. `path` is for messages.
        """
        last_id = None  # the current document's last token id, or None if it has none yet
        for batch in self._batches(documents, path):
            encodings = self._backend.encode_batch_fast([part.text for part in batch], add_special_tokens=False)
            for part, encoding in zip(batch, encodings, strict=True):
                ids = encoding.ids[part.overlap_ids :]
                if last_id is None:
                    if not ids:
                        continue
                    ids = self.with_prefix(ids)
                if part.is_last and ids[len(ids) - len(self.suffix_ids) :] != self.suffix_ids:
                    ids += self.suffix_ids
                if ids:
                    last_id = ids[-1]
                if part.is_last:
                    if eos_id is not None and last_id != eos_id:
                        ids.append(eos_id)
                    last_id = None
                yield Chunk(ids, part.line, is_last=part.is_last)

    def _batches(self, documents: Iterable[TextDocument], path: Path) -> Iterator[list[_Part]]:
        """Group the parts of many documents into batches, which the tokenizer encodes in parallel."""
        batch, size = [], 0
        for document in documents:
            for part in self._parts(document, path):
                batch.append(part)
                size += len(part.text) + 16  # so that empty documents fill a batch too
                if size >= _BATCH_SIZE:
                    yield batch
                    batch, size = [], 0
        yield batch

    def _parts(self, document: TextDocument, path: Path) -> Iterator[_Part]:
        """Split a document into parts at places where splitting does not change its ids.

        Each part repeats the end of the previous one, because many tokenizers treat the start of a text specially.
        """
        text, overlap_ids, split_from = "", 0, PART_SIZE
        for block in document.blocks:
            text += block
            if len(text) < split_from:
                continue
            split = self._safe_split(text)
            if split is not None:
                yield _Part(document.line, text[:split], overlap_ids, False)
                overlap_ids = len(self.encode(text[split - _OVERLAP : split]))
                text, split_from = text[split - _OVERLAP :], PART_SIZE
            elif len(text) < _LONGEST_PART:
                split_from = len(text) + PART_SIZE
            else:
                warn(
                    f"{path} has over {_LONGEST_PART:,} characters with no break between words. They are tokenised in "
                    "parts, so a few ids may differ from those of the whole text."
                )
                yield _Part(document.line, text, overlap_ids, False)
                text, overlap_ids, split_from = "", 0, PART_SIZE
        yield _Part(document.line, text, overlap_ids, True)

    def _safe_split(self, text: str) -> int | None:
        """Return a word boundary near the end of `text` where what follows does not change the ids before it."""
        ends = _WORD_END.finditer(text, max(2 * _OVERLAP, len(text) - PART_SIZE), len(text) - _OVERLAP)
        for split in reversed([match.start() for match in ends][-_SPLIT_TRIES:]):
            before = self.encode(text[split - _OVERLAP : split])
            if self.encode(text[split - _OVERLAP : split + _OVERLAP])[: len(before)] == before:
                return split
        return None


class GrowingTextEncoder:
    """Tokenises texts that each begin much like the one before, as the prompts of a conversation's turns do.

    A tokenizer splits a text at its added tokens first, so the ids before one do not depend on what follows it. Only
    the text from the last added token that two texts share is tokenised again, and a long chat takes linear time.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend
        added = self._backend.get_added_tokens_decoder()
        self._added = {number: token.content for number, token in added.items() if not token.normalized}
        self._longest = max((len(token.content) for token in added.values()), default=0)
        self._text = ""
        self._ids = array("i")
        #: Where each added token of `_text` starts: in characters, and in ids.
        self._starts: list[tuple[int, int]] = []

    def encode(self, text: str) -> "array[int]":
        """Return the ids of a text, with no special tokens added, as an array, which is quick to copy and compare."""
        position = count = 0
        while self._starts:
            start, index = self._starts.pop()
            if text.startswith(self._text[: start + self._longest]):  # so no longer added token can match there now
                position, count = start, index
                break
        encoding = self._backend.encode(text[position:], add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        for index, token in enumerate(ids):
            if token in self._added:
                start = position + offsets[index][0]
                if text.startswith(self._added[token], start):
                    self._starts.append((start, count + index))
        self._text, self._ids = text, self._ids[:count] + array("i", ids)
        return self._ids
