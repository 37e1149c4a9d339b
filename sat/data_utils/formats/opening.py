"""Opens a file of any format as documents."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from sat.data_utils.formats import fields, tfrecord
from sat.data_utils.formats.arrays import ArrayDocuments
from sat.data_utils.formats.dialogue import dialogues, is_dialogue
from sat.data_utils.formats.encoding import Encoder, jsonl_texts, plain_texts, tokenizer_digest
from sat.data_utils.formats.megatron import open_megatron
from sat.data_utils.formats.pickles import pickled_documents
from sat.data_utils.formats.sources import Format, Source, detect, find_files
from sat.data_utils.storage.cache import Cache
from sat.data_utils.storage.documents import Documents
from sat.data_utils.storage.reading import first_record
from sat.data_utils.storage.store import stored
from sat.errors import DataError, listing

if TYPE_CHECKING:
    from sat.tokenization import Tokenizer


Content = Literal["token ids", "text", "prompts and responses"]
_IDS, _TEXT = "input_ids", "text"


def open_tokens(path: Source, key: str = _IDS, *, cache_dir: str | os.PathLike[str] | None = None) -> Documents:
    """The documents of a token file or a Megatron prefix, as they are stored: padding stays, and nothing is added.

    `key` names the feature of a TFRecord, or the field of JSONL, that holds the ids.
    """
    files = find_files(path)
    if len(files) > 1:
        raise DataError(f"{path} is {len(files)} files: {listing(files, 3)}. Open one at a time.")
    if (form := detect(files[0])) == "text":
        raise DataError(f"{files[0]} is text, not token ids. Make ids of it with `sat tokenize`.")
    return _open_ids(files[0], form, key, Cache(cache_dir), for_training=False)


def _open_ids(path: Path, form: Format, key: str, cache: Cache, for_training: bool) -> Documents:
    settings = [form, key, for_training]
    if form == "megatron":
        return open_megatron(path, cache)
    if form == "npy":
        return ArrayDocuments(path)
    if form == "pickle":
        return stored(path, cache, "document", [form, key], lambda: pickled_documents(path, key))
    if form == "jsonl":
        return stored(path, cache, "line", settings, lambda: fields.jsonl_ids(path, key, for_training))
    indexes = tfrecord.find_indexes(path)
    settings += map(cache.digest, indexes)
    return stored(path, cache, "record", settings, lambda: fields.tfrecord_ids(path, indexes, key, for_training))


class Opener:
    """Opens files for a language model: text is tokenised, and padding is dropped."""

    def __init__(self, tokenizer: "Tokenizer | None", key: str | None, end: int | None, cache: Cache) -> None:
        self._given, self._key, self._end, self._cache = tokenizer, key, end, cache

    def content(self, path: Path) -> Content:
        if (form := detect(path)) != "jsonl":
            return "text" if form == "text" else "token ids"
        number, record = first_record(path)
        place = f"{path}, line {number}"
        if self._key is not None:
            value = fields.field(record, self._key, place)
            if self._key.lower() != "messages":
                return "token ids" if isinstance(value, list) else "text"
        elif _IDS in record:
            return "token ids"
        if is_dialogue(record):
            return "prompts and responses"
        if _TEXT in record:
            return "text"
        raise DataError(
            f"{place} has the fields: {listing(record) or 'none'}. Name the one with the text or ids as the key, or "
            "use 'text', 'input_ids', 'messages', or 'prompt' with 'response'."
        )

    def open(self, path: Path, content: Content) -> Documents:
        form, key, end, cache = detect(path), self._key, self._end, self._cache
        if content == "token ids":
            return _open_ids(path, form, key or _IDS, cache, for_training=True)
        if (tokenizer := self._given) is None:
            raise DataError(
                f"{path} holds {content}, and there is no tokenizer. Give one, or make ids with `sat tokenize`."
            )
        settings: list[Any] = [form, content, self._digest]
        if content == "prompts and responses":
            settings += [end, tokenizer.chat_template, tokenizer.bos_token_id, tokenizer.eos_token_id]
            return stored(path, cache, "line", settings, lambda: dialogues(path, tokenizer, end))
        encoder = Encoder(tokenizer)
        if form == "text":
            return stored(path, cache, "file", settings, lambda: encoder.pieces(plain_texts(path), path, None))
        texts = jsonl_texts(path, key or _TEXT)
        return stored(path, cache, "line", [*settings, key or _TEXT, end], lambda: encoder.pieces(texts, path, end))

    @functools.cached_property
    def _digest(self) -> str | None:
        return None if self._given is None else tokenizer_digest(self._given)
