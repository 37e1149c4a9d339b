"""Reads a data file of any format as documents for a language model.

A file holds token ids, text, or prompts with responses. `content_of` says which, and there is one reader for each.
Training, `sat eval` and `sat tokenize` all use these readers.
"""

import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from sat.data_utils.conversation_encoder import ConversationEncoder
from sat.data_utils.conversations import CONVERSATION_COLUMNS, is_conversation
from sat.data_utils.formats import tfrecord
from sat.data_utils.formats.megatron import open_megatron
from sat.data_utils.formats.npy import NpyDocuments
from sat.data_utils.formats.pickles import pickled_documents
from sat.data_utils.formats.tables import Columns
from sat.data_utils.formats.text import read_blocks, read_lines
from sat.data_utils.image_chats import ImageChatFile
from sat.data_utils.records import peek_fields, read_records
from sat.data_utils.sources import RECORD_FORMATS, DataFile, DataSource, Source, as_source, find_files
from sat.data_utils.storage.arrays import block_ranges
from sat.data_utils.storage.cache import Cache
from sat.data_utils.storage.token_store import Chunk, Documents, as_ids
from sat.data_utils.token_records import MASK_FIELDS, masked_documents
from sat.data_utils.tokenizing import PART_SIZE, TextDocument, TextEncoder, template_settings, tokenizer_digest
from sat.errors import DataError, listing
from sat.images import ImageInput
from sat.tokenization import Tokenizer
from sat.tokenization.messages import holds_messages, images_in

Content = Literal["token ids", "text", "prompts and responses"]
#: What makes one document in a plain text file.
Split = Literal["file", "paragraph", "line"]

_IDS_FIELD, _TEXT_FIELD = "input_ids", "text"
_DEFAULT_COLUMNS = Columns((_TEXT_FIELD, *CONVERSATION_COLUMNS))


def find_documents(source: Source, key: str | None) -> list[DataFile]:
    """Return the files of a source of documents. `key` is the field that the user named, if any.

    A field's name makes sense only for records, so with a `key`, a `.txt` file that holds JSONL is read as JSONL.
    """
    files = []
    for file in find_files(source):
        if key is not None and not file.is_explicit and file.as_records().format in ("jsonl", "json"):
            file = file.as_records()
        files.append(file)
    return files


def content_of(file: DataFile, key: str | None) -> Content:
    """Return whether a file holds token ids, text, or prompts and responses. For records, the fields decide."""
    if file.format == "text":
        file.warn_if_misnamed()
        return "text"
    if file.format not in RECORD_FORMATS:
        return "token ids"
    columns = _DEFAULT_COLUMNS if key is None else Columns([key])
    record = peek_fields(file, columns)
    if file.is_table:  # only a cell shows whether its column holds messages
        cells = next(read_records(file, columns), record).fields
        record = record._replace(fields={name: cells.get(name) or "" for name in record.fields})
    if key is not None:
        value = record.value(key)
        if key.lower() == "messages" or holds_messages(value):
            return "prompts and responses"
        return "token ids" if isinstance(value, list) else "text"
    if _IDS_FIELD in record.fields and not file.is_table:
        return "token ids"
    if is_conversation(record.fields):
        return "prompts and responses"
    if _TEXT_FIELD in record.fields:
        return "text"
    found = listing(f"{name:.40}" for name in record.fields) or "none"
    if not file.is_table:
        raise DataError(
            f"{record.place} has the fields: {found}. Name the one with the text or ids as the key "
            "(data_key, or --key), or use 'text', 'input_ids', 'messages', 'prompt' with 'response', "
            "or 'instruction' with 'output'."
        )
    raise DataError(
        f"{record.place} has the columns: {found}. Name the one with the text as the key (data_key, or --key), "
        f"or use 'text', or 'prompt' with 'response'. To read the whole file as plain text, "
        f"give it as text:{file.path}"
    )


# Text


def read_texts(file: DataFile, key: str | None = None, split: Split = "file") -> Iterator[TextDocument]:
    """Yield the text documents of a file: the field `key` of each record, or plain text divided as `split` says."""
    if file.format != "text":
        names = _DEFAULT_COLUMNS.main if key is None else [key]
        for record in read_records(file, Columns(names), names):
            if key is None and is_conversation(record.fields):
                raise DataError(
                    f"{record.place} is a conversation, where plain text is expected. Put it in a file of "
                    "conversations, or name the field with the text as the key."
                )
            text = record.text(key or _TEXT_FIELD)
            yield TextDocument(record.line, [text[start:stop] for start, stop in block_ranges(0, len(text), PART_SIZE)])
    elif split == "file":
        yield TextDocument(1, read_blocks(file.path))
    elif split == "line":
        for number, line in read_lines(file.path):
            if line.strip():
                yield TextDocument(number, [line.removesuffix("\n")])
    else:
        yield from _paragraphs(file.path)


def _paragraphs(path: Path) -> Iterator[TextDocument]:
    """Yield each run of lines that are not blank. Its blocks must be consumed before the next one is asked for."""
    for is_blank, lines in itertools.groupby(read_lines(path), lambda numbered: not numbered[1].strip()):
        if not is_blank:
            number, first = next(lines)
            rest = ("\n" + line.removesuffix("\n") for _, line in lines)
            yield TextDocument(number, itertools.chain([first.removesuffix("\n")], rest))


# Token ids


def open_tokens(
    path: DataSource, key: str = _IDS_FIELD, *, cache_dir: str | os.PathLike[str] | None = None
) -> Documents:
    """Open one token file or Megatron prefix, and return its documents as stored: no padding dropped, nothing added.

    `key` names the TFRecord feature, or the JSONL field, that holds the ids.
    """
    files = find_documents(as_source(path), key)
    if len(files) > 1:
        raise DataError(
            f"{path} is {len(files)} files: {listing((file.path for file in files), 3)}. Open one at a time."
        )
    if files[0].format in ("text", "csv", "tsv"):
        raise DataError(f"{files[0].path} is text, not token ids. Make ids of it with `sat tokenize`.")
    return read_token_ids(files[0], key, Cache(cache_dir), apply_masks=False)


def read_token_ids(file: DataFile, key: str | None, cache: Cache, apply_masks: bool = True) -> Documents:
    """Open a file of token ids, converting it into the cache unless it can be memory-mapped as it is.

    With `apply_masks`, a record's attention mask removes its padding, and its `labels` or the like are the loss mask.
    """
    path, key = file.path, key or _IDS_FIELD
    settings = [file.format, key, apply_masks]
    if file.format == "megatron":
        return open_megatron(path, cache)
    if file.format == "npy":
        return NpyDocuments(path)
    if file.format == "pickle":
        return file.cached_documents(cache, [file.format, key], lambda: pickled_documents(path, key))
    if file.format in RECORD_FORMATS:
        return file.cached_documents(cache, settings, lambda: _record_ids(file, key, apply_masks))
    indexes = tfrecord.find_indexes(path)
    settings += [cache.digest(index) for index in indexes]
    return file.cached_documents(cache, settings, lambda: _tfrecord_ids(path, indexes, key, apply_masks))


def _tfrecord_ids(path: Path, indexes: list[Path], key: str, apply_masks: bool) -> Iterator[Chunk]:
    for number, payload in enumerate(tfrecord.read_payloads(path, indexes)):
        place = f"{path}, record {number} (counting from 0)"
        example = tfrecord.Example(payload, place)
        ids = as_ids(example.integers(key), place)
        masks = {name: example.integers(name) for name in MASK_FIELDS if apply_masks and name in example}
        if len(masks.get("labels", ids)) != len(ids):  # a class, for another task
            del masks["labels"]
        yield from masked_documents(ids, masks, number, place)


def _record_ids(file: DataFile, key: str, apply_masks: bool) -> Iterator[Chunk]:
    for record in read_records(file, Columns([key])):
        fields, place, value = record.fields, record.place, record.value(key)
        if isinstance(value, str):
            raise DataError(f"{place}: {key!r} is text, not a list of token ids. `sat tokenize` makes ids of text.")
        yield from masked_documents(as_ids(value, place), fields if apply_masks else {}, record.line, place)


# Any content, for training


class DocumentReader:
    """Opens files of any content as documents of token ids. Text is tokenised once, and then kept in the cache.

    Conversations may have images only if the model's `image_input` is given.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        key: str | None,
        eos_id: int | None,
        cache: Cache,
        image_input: ImageInput | None = None,
    ) -> None:
        self._tokenizer, self._key, self._eos_id, self._cache = tokenizer, key, eos_id, cache
        self._image_input = image_input

    def open(self, file: DataFile, content: Content) -> Documents:
        """Return the documents of a file, whose `content` is what `content_of` found."""
        path, tokenizer, key, eos_id, cache = file.path, self._tokenizer, self._key, self._eos_id, self._cache
        columns = _DEFAULT_COLUMNS if key is None else Columns([key])
        if self._image_input is not None and file.format in RECORD_FORMATS and content != "prompts and responses":
            _refuse_images_outside_chats(file, columns)
        if content == "token ids":
            return read_token_ids(file, key, cache)
        if tokenizer is None:
            raise DataError(
                f"{path} holds {content}, and there is no tokenizer. Give one, or make ids with `sat tokenize`."
            )
        settings: list[object] = [file.format, content, self._tokenizer_digest]
        if content == "prompts and responses":
            settings += [key, eos_id, template_settings(tokenizer)]
            if self._image_input is not None:
                return ImageChatFile(file, columns, key, self._image_input).open(tokenizer, eos_id, settings, cache)
            return file.cached_documents(cache, settings, lambda: _conversations(file, tokenizer, key, eos_id))

        if file.format == "text":
            eos_id = None  # a plain text file is taken exactly as it is
        else:
            settings += [key, eos_id]

        def tokenise() -> Iterator[Chunk]:
            return TextEncoder(tokenizer).encode_documents(read_texts(file, key), path, eos_id)

        return file.cached_documents(cache, settings, tokenise)

    @functools.cached_property
    def _tokenizer_digest(self) -> str | None:
        return None if self._tokenizer is None else tokenizer_digest(self._tokenizer)


def _refuse_images_outside_chats(file: DataFile, columns: Columns) -> None:
    """Raise if records of plain text or token ids come with images, which the model would not be shown."""
    record = next(read_records(file, columns), None)
    if record is not None and images_in(record.fields):
        raise DataError(
            f"{record.place} has an image beside plain text or token ids, but only a chat can show one. Give each "
            """record 'messages', or a 'prompt' such as "Describe the image." with the text as its 'response'."""
        )


def _conversations(file: DataFile, tokenizer: Tokenizer, key: str | None, eos_id: int | None) -> Iterator[Chunk]:
    """Yield each sample as a document. Those of one conversation are adjacent, and have the number of its record."""
    encoder = ConversationEncoder(tokenizer, eos_id)
    for record in read_records(file, _DEFAULT_COLUMNS if key is None else Columns([key])):
        for ids, loss_mask in encoder.encode(record, key):
            yield Chunk(ids, record.line, loss_mask)
