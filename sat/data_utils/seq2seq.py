"""Datasets for an encoder-decoder: the encoder reads a conversation so far, and the decoder writes the next answer."""

import bisect
import copy
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sat.data_utils.conversation_encoder import ConversationEncoder
from sat.data_utils.conversations import CONVERSATION_COLUMNS, Conversation, read_conversation
from sat.data_utils.formats.tables import Columns
from sat.data_utils.records import read_records
from sat.data_utils.samples import (
    IGNORED,
    Samples,
    check_integer,
    check_share,
    check_tokenizer,
    checked_index,
    collate,
    counted,
    share_range,
)
from sat.data_utils.sources import RECORD_FORMATS, DataFile, DataSource, as_source, find_files, source_name
from sat.data_utils.storage.cache import Cache, digest_of
from sat.data_utils.storage.token_store import CachedDocuments, Chunk, write_chunks
from sat.data_utils.tokenizing import TextEncoder, tokenizer_digest
from sat.errors import ConfigError, DataError, printable
from sat.tokenization import Tokenizer
from sat.tokenization.chat_format import ChatFormat

#: A lone question stays as it is, so the model answers plain text too. Otherwise each message gets its role before it.
_PLAIN_TEMPLATE = (
    "{% if messages | length == 1 %}{{ messages[0]['content'] }}{% else %}"
    "{% for message in messages %}{{ message['role'] + ': ' + message['content'] }}"
    "{% if not loop.last %}{{ '\\n' }}{% endif %}{% endfor %}{% endif %}"
)
#: What the summary says of each kind of loss, with the number of samples in the braces.
_LOSSES = {
    "source": "{} with the prompt cut to fit",
    "target": "{} with the answer cut to fit",
    "unknown": "{} with characters in the answer that the tokenizer lacks",
    "unlearnt": "{} left out for having no answer to learn",
}


def with_chat_template(tokenizer: Tokenizer) -> Tokenizer:
    """Return the tokenizer if it has a chat template, or else a copy with a plain one that adds its special tokens."""
    if tokenizer.chat_template is not None:
        return tokenizer
    encoder, tokenizer = TextEncoder(tokenizer), copy.deepcopy(tokenizer)
    start, end = ("".join(tokenizer.convert_ids_to_tokens(ids)) for ids in (encoder.prefix_ids, encoder.suffix_ids))
    tokenizer.chat_template = start + _PLAIN_TEMPLATE + end
    return tokenizer


def seq2seq_samples(
    source: DataSource,
    *,
    tokenizer: Tokenizer | None,
    seq_length: int,
    target_length: int | None = None,
    eos_token_id: int | None = None,
    key: str | None = None,
    share: tuple[float, float] = (0.0, 1.0),
    cache_dir: str | os.PathLike[str] | None = None,
) -> Samples:
    """Return a dataset with a sample for each answer in a source of conversations, which may have any form.

    A sample has the encoder's `input_ids`, at most `seq_length`, and the answer as `labels`, at most `target_length`.
    `key` names the field that holds the messages. `share` takes a part of the source, and splits no conversation.
    """
    source = as_source(source)
    check_tokenizer(tokenizer, source)
    assert tokenizer is not None
    tokenizer, share, cache = with_chat_template(tokenizer), check_share(share), Cache(cache_dir)
    seq_length = check_integer("seq_length", seq_length, 2)
    target_length = seq_length if target_length is None else check_integer("target_length", target_length, 1)
    eos_id = tokenizer.eos_token_id if eos_token_id is None else eos_token_id
    encoder = _PairEncoder(tokenizer, eos_id, seq_length, target_length)
    special_ids = [eos_id, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id]
    settings = [tokenizer_digest(tokenizer), tokenizer.chat_template, special_ids, seq_length, target_length, key]

    def write(file: DataFile, folder: Path) -> dict[str, Any]:
        losses: dict[str, list[int]] = {}
        return write_chunks(folder, encoder.chunks(file, key, losses)) | {"losses": losses}

    files, opened, notes = find_files(source), [], []
    for file in (file.as_records() for file in files):
        if file.format not in RECORD_FORMATS:
            raise DataError(f"{file.path} holds token ids, but an encoder-decoder needs prompts with their answers.")
        entry = cache.entry("seq2seq", [file.digest(cache), file.format, settings], partial(write, file))
        opened.append(CachedDocuments(file.path, entry, file.unit))
        notes += [(kind, count, file.place(first)) for kind, (count, first) in entry.metadata["losses"].items()]
    fingerprint = digest_of([documents.digest(cache) for documents in opened], share)[:16]
    return _Pairs(source_name(source, files), opened, share, notes, fingerprint)


def collate_pairs(samples: Sequence[Mapping[str, Any]], pad_token_id: int) -> dict[str, torch.Tensor]:
    """Pad samples on the right: `input_ids` and `attention_mask` [batch, source], and `labels` [batch, target]."""
    batch = collate([{"input_ids": sample["input_ids"]} for sample in samples], pad_token_id)
    return batch | {"labels": collate([{"input_ids": sample["labels"]} for sample in samples], IGNORED)["input_ids"]}


class _PairEncoder:
    """Tokenises each answer of a conversation and the prompt before it, and cuts both to their lengths."""

    def __init__(self, tokenizer: Tokenizer, eos_id: int | None, source_length: int, target_length: int) -> None:
        self._text, self._format = TextEncoder(tokenizer), ChatFormat(tokenizer)
        self._conversations = ConversationEncoder(tokenizer, eos_id)
        self._eos_id, self._unknown_id = eos_id, tokenizer.unk_token_id
        self._source_length, self._target_length = source_length, target_length
        if source_length <= len(self._text.prefix_ids) + len(self._text.suffix_ids):
            raise ConfigError(f"seq_length is {source_length}, which the special tokens alone fill. Raise it.")

    def chunks(self, file: DataFile, key: str | None, losses: dict[str, list[int]]) -> Iterator[Chunk]:
        """Yield each sample's source and then its target. `losses` gets the count and first line of each `_LOSSES`."""
        for record in read_records(file, Columns(CONVERSATION_COLUMNS if key is None else [key])):
            conversation = read_conversation(record, key)
            if conversation.tools:
                raise DataError(f"{record.place} has tools, which an encoder-decoder cannot call. Remove them.")
            found = [] if any(conversation.learnt) else ["unlearnt"]
            for index in itertools.compress(itertools.count(), conversation.learnt):
                prompt = conversation.first(index)
                source, target = self._source(prompt), self._target(conversation, index)
                if len(source) > self._source_length:
                    found.append("source")
                    source = self._cut(source, prompt)
                if len(target) > self._target_length:  # it gets no end token, which would teach the model to break off
                    found.append("target")
                if self._unknown_id in target and self._unknown_id != self._eos_id:
                    found.append("unknown")
                yield Chunk(source, record.line)
                yield Chunk(target[: self._target_length], record.line)
            for kind in found:
                losses.setdefault(kind, [0, record.line])[0] += 1

    def _source(self, prompt: Conversation) -> list[int]:
        """Return the ids that generation would give the encoder for this prompt."""
        ids = self._conversations.encode_prompt(prompt)
        if not self._conversations.uses_template(prompt):
            ids = _ending_with(ids, self._text.suffix_ids)
        if not ids:
            raise DataError(f"{prompt.place}: the prompt gives no token for the encoder to read. Remove the line.")
        return ids

    def _target(self, conversation: Conversation, index: int) -> list[int]:
        message = conversation.messages[index]
        if message.get("tool_calls") or message.get("function_call"):
            raise DataError(
                f"{conversation.place}: message {index} calls a tool, but an encoder-decoder learns only text. "
                "Write the call as the message's content."
            )
        ids = self._text.encode_start("".join(self._format.split_reasoning({"content": "", **message})))
        if self._eos_id is None:
            raise ConfigError("The model has no end token, so it could not learn to stop. Set its eos_token_id.")
        return _ending_with(_ending_with(ids, self._text.suffix_ids), [self._eos_id])

    def _cut(self, ids: list[int], prompt: Conversation) -> list[int]:
        """Cut a prompt between its special tokens. A chat loses its oldest turns, and a single question its end."""
        start = len(os.path.commonprefix([ids, self._text.prefix_ids]))  # noqa: RUF071
        end = len(os.path.commonprefix([ids[::-1], self._text.suffix_ids[::-1]]))  # noqa: RUF071
        if any(message["role"] == "assistant" for message in prompt.messages):
            return ids[:start] + ids[start + len(ids) - self._source_length :]
        return ids[: self._source_length - end] + ids[len(ids) - end :]


def _ending_with(ids: list[int], end: list[int]) -> list[int]:
    return ids if not end or ids[-len(end) :] == end else ids + end


class _Pairs(Samples):
    """The samples of some files, in each of which a sample is two documents. `notes` are (kind, count, first place)."""

    def __init__(
        self,
        name: str,
        files: list[CachedDocuments],
        share: tuple[float, float],
        notes: list[tuple[str, int, str]],
        fingerprint: str,
    ) -> None:
        self._name, self._files, self._notes, self.fingerprint = name, files, notes, fingerprint
        self._offsets = [0, *itertools.accumulate(len(documents) // 2 for documents in files)]
        self._total = self._offsets[-1]
        wanted = share_range(share, self._total)
        self._chosen = range(self._conversation_start(wanted.start), self._conversation_start(wanted.stop))
        if not self._chosen:
            fix = "Take a larger share" if self._total else "Add some"
            raise DataError(f"{name} has {counted(self._total, 'answer')} to learn, and none between {share}. {fix}.")

    def _locate(self, number: int) -> tuple[CachedDocuments, int]:
        file = bisect.bisect_right(self._offsets, number) - 1
        return self._files[file], 2 * (number - self._offsets[file])

    def _place(self, number: int) -> str:
        documents, first = self._locate(number)
        return documents.place(first)

    def _conversation_start(self, number: int) -> int:
        """Return the first sample of the conversation that has sample `number`."""
        while 0 < number < self._total and self._place(number) == self._place(number - 1):
            number -= 1
        return number

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> dict[str, Any]:
        documents, first = self._locate(self._chosen[checked_index(len(self), index)])
        return {"input_ids": documents[first].astype(np.int64), "labels": documents[first + 1].astype(np.int64)}

    def places(self, index: int) -> list[str]:
        return [self._place(self._chosen[checked_index(len(self), index)])]

    def describe(self) -> str:
        phrases = [f"{self._name}: {counted(len(self), 'answer')}"]
        if len(self) < self._total:
            phrases[0] += f" of {self._total:,}"
        for kind, phrase in _LOSSES.items():
            if notes := [note for note in self._notes if note[0] == kind]:
                count = sum(count for _, count, _ in notes)
                phrases.append(f"{phrase.format(f'{count:,}')} (first: {notes[0][2]})")
        return printable("; ".join(phrases))
