"""Prompts for a policy to sample responses to, with any other columns that its rewards read."""

import datetime
import decimal
import json
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sat.data_utils.cached_records import CachedRecords, Tally
from sat.data_utils.conversation_encoder import ConversationEncoder
from sat.data_utils.conversations import CHAT_FIELDS, SIDES, Conversation, read_prompt
from sat.data_utils.formats.tables import Columns, column_key
from sat.data_utils.formats.text import read_lines
from sat.data_utils.generated_prompts import GENERATED
from sat.data_utils.records import Record, peek_fields, read_records
from sat.data_utils.samples import (
    Samples,
    check_integer,
    check_tokenizer,
    counted,
)
from sat.data_utils.sources import RECORD_FORMATS, DataFile, DataSource, as_source, find_files
from sat.data_utils.storage.cache import Cache, digest_of
from sat.data_utils.storage.token_store import Chunk
from sat.errors import DataError, listing
from sat.tokenization import Tokenizer
from sat.tokenization.messages import Message, Tool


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
    columns: Collection[str] | None = (),
    tools: Sequence[Tool] = (),
) -> "Prompts":
    """Return a dataset of prompts. A sample has `input_ids`, the `prompt` as text or messages, and its `place`.

    `source` is text with a prompt on each line, records of prompts, conversations or pairs in any form, "generated" or
    "generated:arithmetic". `cut` keeps only that many tokens from the start of each. A prompt over `max_length` is an
    error. `starts_chats` is as for `preference_samples`. Under "columns", a sample has those of `columns` that its
    record has, or with None all of them. With `tools`, every prompt is a chat that shows those schemas.
    """
    source = as_source(source)
    check_tokenizer(tokenizer, source)
    max_length = check_integer("max_length", max_length, 1)
    if cut is not None:
        cut = check_integer("cut", cut, 1)
    encoder = ConversationEncoder(tokenizer, None, starts_chats=starts_chats)

    def encode(conversation: Conversation) -> dict[str, Any]:
        place = conversation.place
        if tools:
            conversation = _with_tools(conversation, tools)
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
            fix = "Shorten it, set prompt_length to keep only its start, or lower max_new_tokens."
            if tools:
                fix = "Shorten it or the tools' docstrings, or lower max_new_tokens, max_turns or max_tool_tokens."
            raise DataError(f"{place}: the prompt has {len(ids)} tokens, and there is room for {max_length}. {fix}")
        return {"input_ids": ids, "prompt": prompt}

    if isinstance(source, str) and source in GENERATED:
        records = [Record(row, 0, f"{source}, item {i}") for i, row in enumerate(GENERATED[source](share))]
        return _GeneratedPrompts(source, [encode(read_prompt(record)) for record in records], records, columns)

    def read(file: DataFile, tally: Tally) -> Iterator[Chunk]:
        for record in _read_records(file):
            line, conversation = record.line, read_prompt(record)
            sample = encode(conversation)
            stored = sample["prompt"]
            if conversation.tools or conversation.template_args:
                stored = {"messages": stored, "tools": conversation.tools, "template_args": conversation.template_args}
            tally.keep_largest("longest", len(sample["input_ids"]))
            yield Chunk(sample["input_ids"], line)
            yield _as_chunk(stored, line)

    def read_columns(file: DataFile, tally: Tally) -> Iterator[Chunk]:
        for record in _read_records(file):
            for name in record.fields:
                tally.keep_largest(name, 1)
            chosen = _chosen_columns(record, columns)
            for name, value in chosen.items():
                json.dumps(value, default=partial(_check_has_text_form, name, record.place))
            yield _as_chunk(list(chosen), record.line)
            yield _as_chunk(list(chosen.values()), record.line)

    for file in find_files(source):
        file.warn_if_misnamed()
    cache = Cache(cache_dir)
    prompts = CachedRecords(source, read, tokenizer, ["prompts", max_length, cut, starts_chats, *tools], share, cache)
    if columns is not None and not columns:
        return _FilePrompts(prompts, None)
    # These are kept apart, and are no part of the fingerprint, so that a run resumes after an answer is corrected.
    settings = ["columns", None if columns is None else sorted(columns)]
    return _FilePrompts(prompts, CachedRecords(source, read_columns, tokenizer, settings, share, cache))


def _with_tools(conversation: Conversation, tools: Sequence[Tool]) -> Conversation:
    """Return a prompt as a chat that shows `tools`. Any that its record lists must be among them."""
    names = [tool["function"]["name"] for tool in tools]
    for tool in conversation.tools or ():
        if (name := tool.get("function", {}).get("name")) not in names:
            raise DataError(
                f"{conversation.place} lists the tool {name!r}, but the run can call only: {listing(names)}. "
                "Add it to the config's tools, or remove it from the data."
            )
    return replace(conversation, tools=list(tools), style="chat")


def _read_records(file: DataFile) -> Iterator[Record]:
    """Yield each record of a file. A line of text is a record with only a prompt."""
    fix = "Give a .txt file with a prompt on each line, or JSONL or a table with 'prompt'."
    if file.format == "text":
        for number, line in read_lines(file.path):
            if line.strip():
                yield Record({"text": line.strip().lstrip("\ufeff")}, number, f"{file.path}, line {number}")
        return
    if file.format not in RECORD_FORMATS:
        raise DataError(f"{file.path} holds token ids. {fix}")
    columns = Columns(["prompt", "instruction", "question", *CHAT_FIELDS], SIDES)
    if file.is_table and not set(columns.main) & set(peek_fields(file, columns).fields):
        raise DataError(f"{file.path} is a table with no 'prompt' column. {fix}")
    yield from read_records(file, columns)


def _chosen_columns(record: Record, names: Collection[str] | None) -> dict[str, Any]:
    """Return a record's values under `names`, which match whatever their letter case, spaces, `_` and `-`."""
    if names is None:
        return dict(record.fields)
    by_key = {column_key(name): value for name, value in record.fields.items()}
    return {name: record.fields.get(name, by_key[column_key(name)]) for name in names if column_key(name) in by_key}


def _check_has_text_form(name: str, place: str, value: object) -> None:
    """Raise for a value that JSON lacks, unless its text says all of it. A reward would get that text in its place."""
    if not isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        raise DataError(
            f"{place}: {name!r} holds a {type(value).__name__}, which cannot be stored for a reward. "
            "Make it text, a number, a list or a dict, or remove the column."
        )


def _as_chunk(value: Any, line: int) -> Chunk:
    """Store a value as the bytes of its JSON. What JSON has no type for, such as a date, becomes text."""
    return Chunk(list(json.dumps(value, default=str).encode()), line)


def _from_document(document: np.ndarray) -> Any:
    return json.loads(document.astype(np.uint8).tobytes())


class Prompts(Samples):
    """The dataset that `prompt_samples` returns."""

    name: str
    #: The number of tokens in the source's longest prompt.
    longest: int
    #: The columns that any record of the source has, if `prompt_samples` was asked for some.
    column_names: Collection[str]

    def describe(self) -> str:
        return f"{self.name}: {counted(len(self), 'prompt')} of up to {counted(self.longest, 'token')}"


class _FilePrompts(Prompts):
    def __init__(self, records: CachedRecords, columns: CachedRecords | None) -> None:
        self._records, self._columns, self.name, self.fingerprint = records, columns, records.name, records.fingerprint
        self.longest = max(counts["longest"] for counts in records.counts)
        self.column_names = {name for counts in columns.counts for name in counts} if columns else ()

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        documents, first = self._records.locate(index)
        prompt = _from_document(documents[first + 1])
        if isinstance(prompt, dict):
            prompt = ChatPrompt(**prompt)
        sample = {"input_ids": documents[first].tolist(), "prompt": prompt, "place": documents.place(first)}
        if self._columns is None:
            return sample | {"columns": {}}
        documents, first = self._columns.locate(index)
        names, values = _from_document(documents[first]), _from_document(documents[first + 1])
        return sample | {"columns": dict(zip(names, values, strict=True))}

    def places(self, index: int) -> list[str]:
        return [self._records.place(index)]


class _GeneratedPrompts(Prompts):
    def __init__(
        self, name: str, samples: list[dict[str, Any]], records: list[Record], columns: Collection[str] | None
    ) -> None:
        self.name, self.fingerprint = name, digest_of(samples)[:16]
        self._samples = [
            sample | {"place": record.place, "columns": _chosen_columns(record, columns)}
            for sample, record in zip(samples, records, strict=True)
        ]
        self.longest = max((len(sample["input_ids"]) for sample in samples), default=0)
        self.column_names = {name for record in records for name in record.fields}

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._samples[index]
