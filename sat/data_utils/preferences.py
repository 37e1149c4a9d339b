"""Preference pairs, for reward models and DPO."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from sat.data_utils.cached_records import CachedRecords, Tally
from sat.data_utils.conversation_encoder import ConversationEncoder, MaskedIds
from sat.data_utils.conversations import SIDES, Conversation, read_pair
from sat.data_utils.formats.tables import Columns
from sat.data_utils.records import read_records
from sat.data_utils.samples import (
    IGNORED,
    LISTED_PLACES,
    Omission,
    Samples,
    check_integer,
    check_tokenizer,
    counted,
)
from sat.data_utils.sources import RECORD_FORMATS, DataFile, DataSource, as_source
from sat.data_utils.storage.cache import Cache
from sat.data_utils.storage.token_store import Chunk
from sat.data_utils.tokenizing import TextEncoder
from sat.errors import DataError
from sat.tokenization import Tokenizer

#: In the cache, a side of a pair is one document. This mark is on the first token of each of its samples but the first.
_NEXT_SAMPLE = 2


def preference_samples(
    source: DataSource,
    *,
    tokenizer: Tokenizer,
    seq_length: int,
    response_prefix: str = "",
    last_turn_only: bool = False,
    share: tuple[float, float] = (0.0, 1.0),
    cache_dir: str | os.PathLike[str] | None = None,
    starts_chats: bool = False,
) -> Samples:
    """Return a dataset of preference pairs. A sample has "chosen" and "rejected", each with `input_ids` and `labels`.

    The labels are -100 outside the assistant's turns after the prompt. In each record of the source, `chosen` and
    `rejected` are answers to its prompt, whole texts, or lists of messages. `response_prefix` goes before an answer
    that has no leading space. If the template rewrites a side's earlier turns, the sample also has "earlier": for each
    side, a list of the further sequences in which those turns are scored. With `last_turn_only`, only a side's last
    turn has labels, so that it is always one sequence, as a reward model needs. `starts_chats` gives a chat
    the tokenizer's start token if the template writes none, as generation does on a model that reads images.
    """
    source = as_source(source)
    check_tokenizer(tokenizer, source)
    encoder = AnswerEncoder(tokenizer, check_integer("seq_length", seq_length, 4), starts_chats)

    def read(file: DataFile, tally: Tally) -> Iterator[Chunk]:
        file = file.as_records()
        if file.format not in RECORD_FORMATS:
            raise DataError(f"{file.path} holds token ids. Give JSONL, CSV or TSV with prompt, chosen and rejected.")
        first_line, first_has_prompt = None, None
        for record in read_records(file, Columns(SIDES, ["prompt"])):
            sides = read_pair(record, response_prefix)
            has_prompt = sides[0].style != "text" or bool(sides[0].messages[0]["content"])
            if first_line is None:
                first_line, first_has_prompt = record.line, has_prompt
            if has_prompt != first_has_prompt:
                here, there = ("a", "none") if has_prompt else ("no", "one")
                raise DataError(
                    f"{record.place} has {here} prompt, and {file.unit} {first_line} has {there}. "
                    "Give every line a prompt, or put whole texts in their own file."
                )
            whole = [[encoder.encode_whole(side)] if last_turn_only else encoder.encode(side) for side in sides]
            last = encoder.fitted([samples[-1] for samples in whole])
            pair = [[encoder.fitted([sample])[0] for sample in samples[:-1]] for samples in whole]
            pair = [[*earlier, sample] for earlier, sample in zip(pair, last, strict=True)]
            tally.keep_largest("earlier", sum(len(samples) - 1 for samples in pair))
            if pair != whole:
                tally.add("truncated", record.line)
            if [ids for ids, _ in pair[0]] == [ids for ids, _ in pair[1]]:
                tally.add("equal", record.line)
            for samples in pair:
                for number, (ids, loss_mask) in enumerate(samples):
                    marks = [_NEXT_SAMPLE, *loss_mask[1:]] if number else loss_mask
                    yield Chunk(ids, record.line, marks, is_last=number == len(samples) - 1)

    settings = ["pairs", seq_length, response_prefix, last_turn_only, starts_chats]
    return _PreferencePairs(CachedRecords(source, read, tokenizer, settings, share, Cache(cache_dir)))


class AnswerEncoder:
    """Tokenises a prompt with an answer, in at most `length` tokens.

    A reward model's training data and the responses that it later scores both go through this class, so they match.
    """

    def __init__(self, tokenizer: Tokenizer, length: int, starts_chats: bool = False) -> None:
        encoder, eos_id = TextEncoder(tokenizer), tokenizer.eos_token_id
        if eos_id is None and encoder.suffix_ids:  # BERT has no end token, but closes a text with [SEP]
            eos_id = encoder.suffix_ids[-1]
        self._encoder = ConversationEncoder(tokenizer, eos_id, starts_chats=starts_chats)
        self._tokenizer = tokenizer
        self._prefix_length, self._length = len(encoder.prefix_ids), length

    def encode(self, conversation: Conversation) -> list[MaskedIds]:
        """Return a conversation's untruncated samples. The last one ends with its last answer."""
        samples = self._encoder.encode_conversation(conversation)
        if not samples[-1][0]:
            raise DataError(f"{conversation.place}: the text gives no token. Remove the line.")
        return samples

    def encode_whole(self, conversation: Conversation) -> MaskedIds:
        """Return a conversation as the one sequence that a reward model reads, with a mask of its last turn.

        That includes whatever closes the text after the end-of-turn token, apart from white space.
        """
        learnt = (False,) * (len(conversation.messages) - 1) + (True,)
        [(ids, mask)] = self.encode(dataclasses.replace(conversation, learnt=learnt))
        start, end = mask.index(True) if True in mask else len(ids), len(ids)
        while end > start and not mask[end - 1] and self._tokenizer.decode(ids[end - 1 : end]).isspace():
            end -= 1
        return ids, [start <= position < end for position in range(len(ids))]

    def fitted(self, rows: list[MaskedIds]) -> list[MaskedIds]:
        """Truncate the encoded answers to one prompt so that each fits the length.

        First, all lose the same tokens from the start of their common prefix, until that takes half of the length.
        Then each loses the end of its answer. The tokenizer's start tokens are kept.
        """
        if len(rows) > 1:
            shared = len(os.path.commonprefix([ids for ids, _ in rows]))  # noqa: RUF071
        else:
            _, mask = rows[0]
            shared = mask.index(True) if True in mask else 0
        excess = max(len(ids) for ids, _ in rows) - self._length
        start = self._prefix_length
        stop = start + max(0, min(excess, shared - self._length // 2))
        return [
            ((ids[:start] + ids[stop:])[: self._length], (mask[:start] + mask[stop:])[: self._length])
            for ids, mask in rows
        ]


class _PreferencePairs(Samples):
    def __init__(self, records: CachedRecords) -> None:
        self._records, self.fingerprint = records, records.fingerprint
        #: The most sequences that any pair of the source has under "earlier", on both sides together.
        self.most_earlier = max(counts["earlier"] for counts in records.counts)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        documents, first = self._records.locate(index)
        assert documents.marks is not None
        sides = []
        for number in (first, first + 1):
            ids = documents[number].astype(np.int64)
            start, stop = documents.edges(number, number + 1)
            marks = documents.marks[start:stop]
            starts = np.flatnonzero(marks == _NEXT_SAMPLE)
            parts = zip(np.split(ids, starts), np.split(np.where(marks == 1, ids, IGNORED), starts), strict=True)
            sides.append([{"input_ids": input_ids, "labels": labels} for input_ids, labels in parts])
        sample: dict[str, Any] = {side: samples[-1] for side, samples in zip(SIDES, sides, strict=True)}
        if any(len(samples) > 1 for samples in sides):
            sample["earlier"] = {side: samples[:-1] for side, samples in zip(SIDES, sides, strict=True)}
        return sample

    def places(self, index: int) -> list[str]:
        return [self._records.place(index)]

    def omissions(self) -> list[Omission]:
        """Return the pairs that were cut, and those that teach nothing, in the whole source."""
        counts, found = sum(self._records.counts, Counter[str]()), []
        for kind, phrase in {"truncated": "cut {} to seq_length", "equal": "found {} with equal sides"}.items():
            if counts[kind]:
                places = self._records.examples[kind][:LISTED_PLACES]
                found.append(Omission(phrase.format(counted(counts[kind], "pair")), counts[kind], places))
        return found

    def describe(self) -> str:
        records = self._records
        counts = sum(records.counts, Counter[str]())
        text = f"{records.name}: {counted(len(self), 'pair')}"
        if len(self) < records.total:
            text += f" of {records.total:,}"
        text += f"; {counts['truncated']:,} cut to seq_length"
        if counts["equal"]:
            text += f", and {counts['equal']:,} with equal sides, which teach nothing"
        return text
