"""Text to ids, in bounded memory however long a document is."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from sat.data_utils.formats.fields import text_field
from sat.data_utils.storage.cache import digest_of
from sat.data_utils.storage.mapped import ranges
from sat.data_utils.storage.reading import json_lines, lines, text_blocks
from sat.data_utils.storage.store import Piece
from sat.errors import warn

if TYPE_CHECKING:
    from sat.tokenization import Tokenizer


#: A document: the line where it starts, and its text in blocks.
Text = tuple[int, Iterable[str]]
Split = Literal["file", "paragraph", "line"]

# In characters. The library takes some hundred bytes for each one that it is given at once.
_PART, _LONGEST_PART, _BATCH, _CONTEXT = 1 << 14, 1 << 20, 1 << 18, 256
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)[^\w\s]")
_TRIES = 16


def tokenizer_digest(tokenizer: "Tokenizer") -> str:
    return digest_of(tokenizer.backend.to_str(), tokenizer.backend.encode_special_tokens)


def jsonl_texts(path: Path, key: str) -> Iterator[Text]:
    for number, record in json_lines(path):
        text = text_field(record, key, f"{path}, line {number}")
        yield number, [text[start:stop] for start, stop in ranges(0, len(text), _PART)]


def plain_texts(path: Path, split: Split = "file") -> Iterator[Text]:
    if split == "file":
        yield 1, text_blocks(path)
    elif split == "line":
        yield from ((number, [line.removesuffix("\n")]) for number, line in lines(path) if line.strip())
    else:
        for is_blank, run in itertools.groupby(lines(path), lambda pair: not pair[1].strip()):
            if not is_blank:
                number, first = next(run)
                rest = ("\n" + line.removesuffix("\n") for _, line in run)
                yield number, itertools.chain([first.removesuffix("\n")], rest)


class Encoder:
    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._backend = tokenizer.backend
        # What the tokenizer puts around a text goes around a document, not around each part of it.
        probe = self._backend.encode("a")
        own = [position for position, owner in enumerate(probe.sequence_ids) if owner is not None]
        self.opening: list[int] = probe.ids[: own[0]] if own else []
        self.closing: list[int] = probe.ids[own[-1] + 1 :] if own else []

    def plain(self, text: str) -> list[int]:
        return list(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def pieces(self, texts: Iterable[Text], path: Path, end: int | None) -> Iterator[Piece]:
        """The ids of each document that is not empty, closed with `end` if that is given."""
        last = None
        for batch in self._batches(texts, path):
            encodings = self._backend.encode_batch_fast([text for _, text, _, _ in batch], add_special_tokens=False)
            for (number, _, skipped, is_last), encoding in zip(batch, encodings, strict=True):
                ids = encoding.ids[skipped:]
                if last is None and not ids:
                    continue
                ids = (self.opening if last is None else []) + ids + (self.closing if is_last else [])
                last = ids[-1] if ids else last
                if is_last:
                    ids, last = ids + ([] if end in (None, last) else [end]), None
                yield Piece(ids, number, is_last=is_last)

    def _batches(self, texts: Iterable[Text], path: Path) -> Iterator[list[tuple[int, str, int, bool]]]:
        batch, size = [], 0
        for number, blocks in texts:
            for text, skipped, is_last in self._parts(blocks, path):
                batch.append((number, text, skipped, is_last))
                if (size := size + len(text) + 16) >= _BATCH:
                    yield batch
                    batch, size = [], 0
        yield batch

    def _parts(self, blocks: Iterable[str], path: Path) -> Iterator[tuple[str, int, bool]]:
        """Parts of a document, each with how many of its first ids to skip, and whether it is the last.

        A part repeats the end of the one before, because many tokenizers treat the start of a text specially.
        """
        text, skipped, due = "", 0, _PART
        for block in blocks:
            text += block
            if len(text) < due:
                continue
            if (cut := self._seam(text)) is not None:
                yield text[:cut], skipped, False
                text, skipped, due = text[cut - _CONTEXT :], len(self.plain(text[cut - _CONTEXT : cut])), _PART
            elif len(text) < _LONGEST_PART:
                due = len(text) + _PART
            else:
                warn(
                    f"{path} has over {_LONGEST_PART:,} characters with no break between words. They are tokenised in "
                    "parts, so a few ids may differ from those of the whole text."
                )
                yield text, skipped, False
                text, skipped, due = "", 0, _PART
        yield text, skipped, True

    def _seam(self, text: str) -> int | None:
        """A place near the end where the text after it does not change the ids before it."""
        ends = _WORD_END.finditer(text, max(2 * _CONTEXT, len(text) - _PART), len(text) - _CONTEXT)
        for cut in reversed([match.start() for match in ends][-_TRIES:]):
            before = self.plain(text[cut - _CONTEXT : cut])
            if self.plain(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
                return cut
        return None
