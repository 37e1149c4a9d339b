"""Reads a file of chats for a model that takes images, as documents whose images are decoded only for a batch.

Opening a file reads each image's header, for its number of tokens, and hashes its bytes, for the fingerprint. The cache
keeps the path of an image that is a file of its own, and a copy of one that is inside the data.
"""

import hashlib
import io
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from sat.data_utils.conversation_encoder import ConversationEncoder
from sat.data_utils.conversations import Conversation, placed, read_conversation
from sat.data_utils.formats.tables import Columns
from sat.data_utils.records import read_records
from sat.data_utils.samples import SampleImage
from sat.data_utils.sources import DataFile
from sat.data_utils.storage.arrays import Entry
from sat.data_utils.storage.cache import Cache, digest_of, file_digest
from sat.data_utils.storage.token_store import CachedDocuments, Chunk, write_chunks
from sat.images import ImageInput, load_image
from sat.images.loading import content_of_url, image_path, is_path
from sat.tokenization import Tokenizer
from sat.tokenization.image_tokens import ImageTokens
from sat.tokenization.messages import images_of

#: An image as the cache keeps it: the absolute path of its file, or the bytes of one.
_Stored = Path | bytes


class ImageChatSample(NamedTuple):
    """The ids and the loss mask of one sample, and for each of its images the positions that it starts and stops at."""

    ids: np.ndarray
    mask: np.ndarray
    spans: list[tuple[int, int]]


class ImageChatEncoder:
    """Tokenises conversations as `ConversationEncoder` does, and gives each image the tokens that generation would."""

    def __init__(self, tokenizer: Tokenizer, eos_id: int | None, image_input: ImageInput) -> None:
        self._eos_id, self._image_input = eos_id, image_input
        self._tokens = ImageTokens(tokenizer, image_input.token_id)
        self._encoder = ConversationEncoder(tokenizer, eos_id, self._tokens.text, starts_chats=True)

    @cached_property
    def _escaping_encoder(self) -> ConversationEncoder:
        return ConversationEncoder(self._tokens.escaping_tokenizer, self._eos_id, self._tokens.text, starts_chats=True)

    def encode(self, conversation: Conversation, images: list[_Stored]) -> list[ImageChatSample]:
        """Return a conversation's samples. Each has the first few `images`, and the last has all before an answer."""
        tokens = self._tokens
        given = {name: getattr(conversation, name) for name in ("messages", "tools", "template_args")}
        escaped = tokens.escaped(given)
        is_escaped = escaped != given
        encoder = self._escaping_encoder if is_escaped else self._encoder
        unexpanded = encoder.encode_conversation(replace(conversation, **escaped))
        last_answer = max((index for index, is_learnt in enumerate(conversation.learnt) if is_learnt), default=None)
        images = images[: len(images_of(conversation.messages[:last_answer]))]

        samples = []
        with placed(conversation.place):
            texts = [self._image_input.text_of(image, tokens.text) for image in images]
            for number, (ids, mask) in enumerate(unexpanded, 1):
                count = len(texts) if number == len(unexpanded) else ids.count(tokens.token_id)
                pieces = tokens.expand(ids, texts[:count], is_escaped)
                lengths = [len(piece) for piece in pieces]
                edges = np.cumsum([0, *lengths]).tolist()
                spans = [(edges[at], edges[at + 1]) for at, token in enumerate(ids) if token == tokens.token_id]
                samples.append(ImageChatSample(np.concatenate(pieces), np.repeat(mask, lengths), spans))
        return samples


class ImageChats(CachedDocuments):
    """The documents of a file of chats, with a table of their images."""

    def __init__(self, file: DataFile, entry: Entry, image_input: ImageInput) -> None:
        super().__init__(file.path, entry, file.unit)
        self._image_input = image_input
        #: For each image, where its tokens start in `tokens`. Then a row of four: where they stop, where it starts and
        #: stops in `_data`, and whether that is a path.
        self._starts, self._rows = entry.array("image_starts"), entry.array("image_rows")
        self._data = entry.array("image_data", "u1")

    def images(self, index: int) -> list[SampleImage]:
        if not len(self._starts):
            return []
        begin, end = self.edges(index, index + 1).tolist()
        found = []
        for number in range(self._starts.count_up_to(begin - 1), self._starts.count_up_to(end - 1)):
            stop, data_start, data_stop, is_file = self._rows.read(4 * number, 4 * number + 4).tolist()
            name = os.fsdecode(self._read(data_start, data_stop)) if is_file else f"{data_stop - data_start:,} bytes"
            load = partial(self._pixels, index, Path(name) if is_file else (data_start, data_stop))
            start = int(self._starts.read(number, number + 1)[0])
            found.append(SampleImage(start - begin, stop - begin, self._image_input.token_id, name, load))
        return found

    def _read(self, start: int, stop: int) -> bytes:
        return self._data.read(start, stop).tobytes()

    def _pixels(self, index: int, where: Path | tuple[int, int]) -> torch.Tensor:
        with placed(self.place(index)):
            return self._image_input.pixels([where if isinstance(where, Path) else self._read(*where)])


class ImageChatFile:
    """One file of conversations, as a model with this `image_input` reads it. `key` is as for `read_conversation`."""

    def __init__(self, file: DataFile, columns: Columns, key: str | None, image_input: ImageInput) -> None:
        self._file, self._columns, self._key, self._image_input = file, columns, key, image_input
        #: The folder that relative paths start from.
        self._folder = Path.cwd() if file.in_memory is not None else file.path.absolute().parent

    def open(self, tokenizer: Tokenizer, eos_id: int | None, settings: object, cache: Cache) -> ImageChats:
        """Return the documents, from the cache unless the file, one of its images or `settings` have changed."""
        identity = [self._file.digest(cache), self._key, str(self._folder)]
        key = [*identity, settings, self._image_input.settings(), self._stamp(identity, cache)]
        entry = cache.entry("tokens", key, partial(self._write, ImageChatEncoder(tokenizer, eos_id, self._image_input)))
        return ImageChats(self._file, entry, self._image_input)

    def _conversations(self) -> Iterator[tuple[int, Conversation, list[_Stored]]]:
        """Yield the number of each record, its conversation, and its images."""
        for record in read_records(self._file, self._columns):
            conversation = read_conversation(record, self._key, images=True)
            with placed(record.place):
                images = [self._stored(image) for image in images_of(conversation.messages)]
            yield record.line, conversation, images

    def _stored(self, image: Any) -> _Stored:
        if is_path(image):
            return self._folder / image_path(image)
        if isinstance(image, str):
            return content_of_url(image)
        if isinstance(image, bytes | bytearray | memoryview):
            return bytes(image)
        file = io.BytesIO()
        load_image(image).save(file, "PNG", compress_level=1)
        return file.getvalue()

    def _stamp(self, identity: object, cache: Cache) -> str:
        """Return a hash that changes whenever an image does, although the data's own hash stays the same."""
        images: Iterator[_Stored]
        if self._file.in_memory is not None:  # its hash covers no bytes and no Pillow images
            images = (image for _, _, of_record in self._conversations() for image in of_record)
        else:
            paths = cache.entry("paths", identity, self._write_paths).array("paths", "u1")
            names = paths.read(0, len(paths)).tobytes().split(b"\0")[:-1] if len(paths) else []
            images = (Path(os.fsdecode(name)) for name in names)
        stamp = hashlib.sha256()
        for image in images:
            if isinstance(image, bytes):
                stamp.update(hashlib.sha256(image).digest())
                continue
            with suppress(OSError, ValueError):  # tokenising reports such a file, with the line that names it
                status = image.stat()
                stamp.update(repr((str(image), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        return stamp.hexdigest()

    def _write_paths(self, folder: Path) -> dict[str, Any]:
        with open(folder / "paths", "wb") as output:
            for _, _, images in self._conversations():
                output.writelines(os.fsencode(image) + b"\0" for image in images if isinstance(image, Path))
        return {}

    def _write(self, encoder: ImageChatEncoder, folder: Path) -> dict[str, Any]:
        """Write the documents and the table of their images into a cache entry, and return its metadata."""
        contents = hashlib.sha256()

        def chunks(starts: BinaryIO, rows: BinaryIO, data: BinaryIO) -> Iterator[Chunk]:
            position = 0
            for line, conversation, images in self._conversations():
                samples, places = encoder.encode(conversation, images), []
                for image in images[: len(samples[-1].spans)]:
                    is_file, begin = isinstance(image, Path), data.tell()
                    data.write(os.fsencode(image))
                    places.append((begin, data.tell(), is_file))
                    digest = file_digest(image) if isinstance(image, Path) else hashlib.sha256(image).hexdigest()
                    contents.update(digest.encode())
                for ids, mask, spans in samples:
                    for (start, stop), place in zip(spans, places, strict=False):
                        starts.write(struct.pack("<q", position + start))
                        rows.write(struct.pack("<4q", position + stop, *place))
                    position += len(ids)
                    yield Chunk(ids, line, mask)

        with (
            open(folder / "image_starts", "wb") as starts,
            open(folder / "image_rows", "wb") as rows,
            open(folder / "image_data", "wb") as data,
        ):
            metadata = write_chunks(folder, chunks(starts, rows, data))
        digest = digest_of(metadata["digest"], contents.hexdigest(), self._image_input.settings())
        return metadata | {"digest": digest}
