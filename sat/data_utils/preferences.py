"""Pairs of a chosen and a rejected answer."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sat.config import misspellings
from sat.data_utils.formats.dialogue import DialogueEncoder
from sat.data_utils.formats.encoding import Encoder
from sat.data_utils.formats.fields import check_text
from sat.data_utils.formats.sources import Source, detect
from sat.data_utils.formats.turns import joined, prompt_of
from sat.data_utils.records import Records
from sat.data_utils.samples import IGNORED, Samples, check_tokenizer, check_whole, counted
from sat.data_utils.storage.cache import Cache
from sat.data_utils.storage.reading import json_lines
from sat.data_utils.storage.store import Piece
from sat.errors import DataError, did_you_mean, listing

if TYPE_CHECKING:
    from sat.tokenization import Tokenizer


_SIDES = ("chosen", "rejected")
_OTHER_NAMES = ("question", "instruction", "input", "query", "context", "messages", "conversations")
#: Ids, and whether each belongs to the answer.
Marked = tuple[list[int], list[bool]]


def preference_samples(
    source: Source,
    *,
    tokenizer: "Tokenizer",
    seq_length: int,
    response_prefix: str = "",
    share: tuple[float, float] = (0.0, 1.0),
    cache_dir: str | os.PathLike[str] | None = None,
) -> Samples:
    """Samples of "chosen" and "rejected", each with `input_ids`, and `labels` that are -100 outside the answer.

    Each line of the JSONL has `chosen` and `rejected`: answers to its `prompt`, whole texts, or lists of messages.
    `response_prefix` goes before an answer that starts without white space.
    """
    check_tokenizer(tokenizer, source)
    encoder = AnswerEncoder(tokenizer, check_whole("seq_length", seq_length, 4))

    def read(path: Path, notes: dict[str, int]) -> Iterator[Piece]:
        if detect(path) != "jsonl":
            raise DataError(f'{path} is not JSONL. Write lines like {{"prompt": ..., "chosen": ..., "rejected": ...}}.')
        notes |= {"cut": 0, "same": 0}
        first: dict[bool, int] = {}
        for number, record in json_lines(path):
            place = f"{path}, line {number}"
            prompt, sides = _parts(record, response_prefix, place)
            is_asked = bool(prompt) or isinstance(sides[0], list)
            first.setdefault(is_asked, number)
            if len(first) > 1:
                raise DataError(
                    f"{place} has {'a' if is_asked else 'no'} prompt, and line {first[not is_asked]} has "
                    f"{'none' if is_asked else 'one'}. Give every line a prompt, or put whole texts in their own file."
                )
            whole = [encoder.encode(prompt, side, place) for side in sides]
            pair = encoder.fitted(whole)
            notes["cut"] += pair != whole
            notes["same"] += pair[0][0] == pair[1][0]
            yield from (Piece(ids, number, marks) for ids, marks in pair)

    return _Pairs(source, read, tokenizer, ["comparisons", seq_length, response_prefix], share, Cache(cache_dir))


def _parts(record: Mapping[str, Any], prefix: str, place: str) -> tuple[Any, list[Any]]:
    """The prompt, and the two answers."""
    for side in (side for side in _SIDES if side not in record):
        raise DataError(
            f"{place} has no {side!r}, only: {listing(record) or 'nothing'}. Give every line 'chosen' and 'rejected'."
            + did_you_mean(side, record)
        )
    sides, prompt = [record[side] for side in _SIDES], prompt_of(record, "prompt", place)
    are_turns = all(isinstance(side, list) for side in sides)
    if "prompt" not in record and not (are_turns and len(sides[0]) > 1):
        for key in (key for key in record if record[key] and (key in _OTHER_NAMES or misspellings([key], ["prompt"]))):
            raise DataError(f"{place} has {key!r} but no 'prompt', so the answers would be read alone. Rename it.")
    if are_turns:
        return prompt, sides
    texts = [check_text(record[side], side, place) for side in _SIDES]
    follows_text = prompt and isinstance(prompt, str)
    return prompt, [prefix + text if follows_text and not text[:1].isspace() else text for text in texts]


class AnswerEncoder:
    """A prompt with its answer as ids, the same when a reward model trains and when it scores."""

    def __init__(self, tokenizer: "Tokenizer", length: int) -> None:
        encoder = Encoder(tokenizer)
        # An encoder such as BERT has no end token, but closes a text with one of its own.
        closing = encoder.closing[-1] if encoder.closing else None
        end = closing if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self._dialogue, self._opening, self._length = DialogueEncoder(tokenizer, end), len(encoder.opening), length

    def encode(self, prompt: Any, answer: Any, place: str) -> Marked:
        if isinstance(prompt, list) or isinstance(answer, list):
            ids, marks = self._dialogue({"messages": joined(prompt, answer, place)}, place)
            last = max((at for at in range(1, len(marks)) if marks[at] and not marks[at - 1]), default=0)
            marks = [False] * last + marks[last:]  # the assistant's earlier turns belong to the prompt
        else:
            ids, marks = self._dialogue({"prompt": "" if prompt is None else prompt, "response": answer}, place)
        if not ids:
            raise DataError(f"{place}: the text gives no token. Remove the line.")
        return ids, marks

    def fitted(self, rows: list[Marked]) -> list[Marked]:
        """All lose the same start of what they share, down to half the room, and then the ends of their answers."""
        excess, start = max(len(ids) for ids, _ in rows) - self._length, self._opening
        asked = rows[0][1].index(True) if True in rows[0][1] else 0
        shared = asked if len(rows) == 1 else len(os.path.commonprefix([ids for ids, _ in rows]))  # noqa: RUF071
        stop = start + max(0, min(excess, shared - self._length // 2))
        return [
            ((ids[:start] + ids[stop:])[: self._length], (marks[:start] + marks[stop:])[: self._length])
            for ids, marks in rows
        ]


class _Pairs(Records):
    def __getitem__(self, index: int) -> dict[str, Any]:
        file, first = self._locate(index)
        sample = {}
        for document, side in enumerate(_SIDES, first):
            ids, (start, stop) = file[document].astype(np.int64), file.edges(document, document + 1)
            assert file.marks is not None
            sample[side] = {"input_ids": ids, "labels": np.where(file.marks[start:stop], ids, IGNORED)}
        return sample

    def describe(self) -> str:
        cut, same = (sum(notes[key] for notes in self._notes) for key in ("cut", "same"))
        of_all = f" of {self._firsts[-1]:,}" if len(self) < self._firsts[-1] else ""
        alike = f", and {same:,} with equal sides, which teach nothing" if same else ""
        return f"{self._name}: {counted(len(self), 'pair')}{of_all}; {cut:,} cut to seq_length{alike}"
