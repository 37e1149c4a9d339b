"""Datasets for RLHF: preference pairs for reward models and DPO, and prompts for PPO."""

import bisect
import dataclasses
import itertools
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sat.data_utils.conversation_encoder import ConversationEncoder, MaskedIds
from sat.data_utils.conversations import CHAT_FIELDS, SIDES, Conversation, read_pair, read_prompt
from sat.data_utils.formats.tables import Columns
from sat.data_utils.formats.text import read_lines
from sat.data_utils.records import peek_fields, read_records
from sat.data_utils.samples import (
    IGNORED,
    LISTED_PLACES,
    Omission,
    Samples,
    check_integer,
    check_share,
    check_tokenizer,
    checked_index,
    counted,
    share_range,
)
from sat.data_utils.sources import RECORD_FORMATS, DataFile, DataSource, Source, as_source, find_files, source_name
from sat.data_utils.storage.cache import Cache, digest_of
from sat.data_utils.storage.token_store import CachedDocuments, Chunk, place_in, write_chunks
from sat.data_utils.tokenizing import TextEncoder, template_settings, tokenizer_digest
from sat.errors import DataError, printable
from sat.tokenization import Tokenizer
from sat.tokenization.messages import Message, Tool

#: In the cache, a side of a pair is one document. This mark is on the first token of each of its samples but the first.
_NEXT_SAMPLE = 2
# The prompts of the source "generated" are each of these subjects in each of these templates.
_SUBJECTS = """The movie, My neighbour, This book, Our hotel, The ending, Her speech, The new phone, That restaurant,
His first album, The weather, Monday morning, The train ride, Their plan, The coffee, My old job, The second season,
This game, The lecture, Our landlord, The sequel, Dinner, The city, Customer service, The main actor, My laptop,
The concert, This update, The meeting, Her latest novel, The flight, Last night, The soup, Our team, The report,
My brother, The museum, This product, The script, High school, The traffic, His advice, The beach, Their response,
The director, My first week, The garden, This software, The exam, Our trip, The music, Winter, The doctor,
The apartment, His behaviour, The interview, This story, The party, My commute, The election, Her performance,
The pizza, Our teacher, The festival, This camera, The wedding, My weekend, The documentary, Their new song,
The hospital, Breakfast, The final match, This course, The waiter, Our manager, The painting, My car, The play,
That summer, The library, His explanation"""
_OPENINGS = ("{}", "{} was", "{} is", "{} seemed", "{} made me", "{} has been", "{}, to be honest,", "{} turned out")


@dataclasses.dataclass
class _Tally:
    """What a reader counted in one file, by kind, and the first lines of each kind."""

    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    lines: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    def add(self, kind: str, line: int) -> None:
        self.counts[kind] = self.counts.get(kind, 0) + 1
        if self.counts[kind] <= LISTED_PLACES:
            self.lines.setdefault(kind, []).append(line)

    def keep_largest(self, kind: str, value: int) -> None:
        self.counts[kind] = max(self.counts.get(kind, 0), value)


#: Yields two chunks for each record of a file, and may count things in the tally.
_Reader = Callable[[DataFile, _Tally], Iterator[Chunk]]


class _CachedRecords:
    """The records of a source, tokenised once and kept in the cache as two documents each.

    `settings` is whatever else `read` depends on. `share` takes consecutive records, so that those with the same prompt
    seldom land on both sides of a split.
    """

    def __init__(
        self,
        source: Source,
        read: _Reader,
        tokenizer: Tokenizer,
        settings: object,
        share: tuple[float, float],
        cache: Cache,
    ) -> None:
        def write(file: DataFile, folder: Path) -> dict[str, Any]:
            tally = _Tally()
            return write_chunks(folder, read(file, tally)) | {"tally": vars(tally)}

        files, share = find_files(source), check_share(share)
        key = [settings, tokenizer_digest(tokenizer), template_settings(tokenizer)]
        self.name = printable(source_name(source, files))
        #: What `read` counted in each file.
        self.counts: list[Counter[str]] = []
        #: The first places of each kind that it counted.
        self.examples: dict[str, list[str]] = {}
        self._documents: list[CachedDocuments] = []
        for file in files:
            entry = cache.entry("records", [file.digest(cache), file.format, key], partial(write, file))
            self._documents.append(CachedDocuments(file.path, entry, file.unit))
            tally = _Tally(**entry.metadata["tally"])
            self.counts.append(Counter(tally.counts))
            for kind, lines in tally.lines.items():
                self.examples.setdefault(kind, []).extend(place_in(file.path, file.unit, line) for line in lines)
        self._offsets = [0, *itertools.accumulate(len(documents) // 2 for documents in self._documents)]
        self.total = self._offsets[-1]
        self._chosen = share_range(share, self.total)
        if not self._chosen:
            fix = "Take a larger share" if self.total else "Add some"
            raise DataError(f"{self.name} has {self.total} records, and so none between {share}. {fix}.")
        self.fingerprint = digest_of([documents.digest(cache) for documents in self._documents], share)[:16]

    def __len__(self) -> int:
        return len(self._chosen)

    def locate(self, index: int) -> tuple[CachedDocuments, int]:
        """Return the documents of the file that holds record `index`, and the number of the first of its two."""
        record = self._chosen[checked_index(len(self), index)]
        file = bisect.bisect_right(self._offsets, record) - 1
        return self._documents[file], 2 * (record - self._offsets[file])

    def place(self, index: int) -> str:
        """Return the file and the line of record `index`."""
        documents, first = self.locate(index)
        return documents.place(first)


# Preference pairs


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

    def read(file: DataFile, tally: _Tally) -> Iterator[Chunk]:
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
    return _PreferencePairs(_CachedRecords(source, read, tokenizer, settings, share, Cache(cache_dir)))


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
    def __init__(self, records: _CachedRecords) -> None:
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


# Prompts


class ChatPrompt(list[Message]):
    """The messages of a prompt, as a list that also has the `tools` and `template_args` that they are rendered with."""

    def __init__(self, messages: list[Message], tools: list[Tool] | None, template_args: dict[str, Any]) -> None:
        super().__init__(messages)
        self.tools, self.template_args = tools, template_args


def prompt_samples(
    source: DataSource,
    *,
    tokenizer: Tokenizer,
    max_length: int,
    cut: int | None = None,
    share: tuple[float, float] = (0.0, 1.0),
    cache_dir: str | os.PathLike[str] | None = None,
    starts_chats: bool = False,
) -> "Prompts":
    """Return a dataset of prompts. A sample has `input_ids`, and the `prompt` itself as text or a list of messages.

    `source` is text with a prompt on each line, records of prompts, conversations or pairs in any form, or
    "generated". `cut` keeps only that many tokens from the start of each. A prompt over `max_length` is an error.
    `starts_chats` is as for `preference_samples`.
    """
    source = as_source(source)
    check_tokenizer(tokenizer, source)
    max_length = check_integer("max_length", max_length, 1)
    if cut is not None:
        cut = check_integer("cut", cut, 1)
    encoder = ConversationEncoder(tokenizer, None, starts_chats=starts_chats)

    def encode(conversation: Conversation) -> dict[str, Any]:
        place = conversation.place
        ids = encoder.encode_prompt(conversation) if conversation.messages else []
        if not ids:
            raise DataError(f"{place}: the prompt is empty. Remove the line.")
        prompt: str | list[Message] = list(conversation.messages)
        if not encoder.uses_template(conversation):
            prompt = encoder.plain_prompt(conversation)
        if cut is not None and len(ids) > cut:
            if not isinstance(prompt, str):
                raise DataError(f"{place}: a conversation of {len(ids)} tokens cannot be cut. Leave out prompt_length.")
            ids, prompt = ids[:cut], tokenizer.decode(ids[:cut], skip_special_tokens=True)
        if len(ids) > max_length:
            raise DataError(
                f"{place}: the prompt has {len(ids)} tokens, and there is room for {max_length}. Shorten it, set "
                "prompt_length to keep only its start, or lower max_new_tokens."
            )
        return {"input_ids": ids, "prompt": prompt}

    if source == "generated":
        subjects = [subject.strip() for subject in _SUBJECTS.split(",")]
        # Split by subject, so that validation has unseen ones.
        chosen = [subjects[i] for i in share_range(check_share(share), len(subjects))]
        texts = [opening.format(subject) for subject in chosen for opening in _OPENINGS]
        return _GeneratedPrompts([encode(_text_prompt(text, "generated")) for text in texts])

    def read(file: DataFile, tally: _Tally) -> Iterator[Chunk]:
        for line, conversation in _read_prompts(file):
            sample = encode(conversation)
            stored = sample["prompt"]
            if conversation.tools or conversation.template_args:
                stored = {"messages": stored, "tools": conversation.tools, "template_args": conversation.template_args}
            tally.keep_largest("longest", len(sample["input_ids"]))
            yield Chunk(sample["input_ids"], line)
            yield Chunk(list(json.dumps(stored).encode()), line)  # the prompt itself, as bytes of JSON

    for file in find_files(source):
        file.warn_if_misnamed()
    settings = ["prompts", max_length, cut, starts_chats]
    return _FilePrompts(_CachedRecords(source, read, tokenizer, settings, share, Cache(cache_dir)))


def _read_prompts(file: DataFile) -> Iterator[tuple[int, Conversation]]:
    """Yield the line number and the prompt of each line or record of a file."""
    fix = "Give a .txt file with a prompt on each line, or JSONL or a table with 'prompt'."
    if file.format == "text":
        for number, line in read_lines(file.path):
            if line.strip():
                yield number, _text_prompt(line.strip().lstrip("\ufeff"), f"{file.path}, line {number}")
        return
    if file.format not in RECORD_FORMATS:
        raise DataError(f"{file.path} holds token ids. {fix}")
    columns = Columns(["prompt", "instruction", "question", *CHAT_FIELDS], SIDES)
    if file.is_table and not set(columns.main) & set(peek_fields(file, columns).fields):
        raise DataError(f"{file.path} is a table with no 'prompt' column. {fix}")
    for record in read_records(file, columns):
        yield record.line, read_prompt(record)


def _text_prompt(text: str, place: str) -> Conversation:
    return Conversation(({"role": "user", "content": text},), (False,), style="text", place=place)


class Prompts(Samples):
    """The dataset that `prompt_samples` returns. `longest` is the number of tokens in its source's longest prompt."""

    _name: str
    longest: int

    def describe(self) -> str:
        return f"{self._name}: {counted(len(self), 'prompt')} of up to {counted(self.longest, 'token')}"


class _FilePrompts(Prompts):
    def __init__(self, records: _CachedRecords) -> None:
        self._records, self._name, self.fingerprint = records, records.name, records.fingerprint
        self.longest = max(counts["longest"] for counts in records.counts)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        documents, first = self._records.locate(index)
        prompt = json.loads(documents[first + 1].astype(np.uint8).tobytes())
        if isinstance(prompt, dict):
            prompt = ChatPrompt(**prompt)
        return {"input_ids": documents[first].tolist(), "prompt": prompt}

    def places(self, index: int) -> list[str]:
        return [self._records.place(index)]


class _GeneratedPrompts(Prompts):
    def __init__(self, samples: list[dict[str, Any]]) -> None:
        self._name, self._samples, self.fingerprint = "generated", samples, digest_of(samples)[:16]
        self.longest = max((len(sample["input_ids"]) for sample in samples), default=0)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._samples[index]
