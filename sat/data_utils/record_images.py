"""Puts the images that a record has in a field of its own into the messages that they belong to."""

import re
from collections.abc import Mapping
from typing import Any

from sat.data_utils.image_files import has_image_suffix
from sat.data_utils.samples import counted
from sat.errors import InputError
from sat.tokenization.messages import IMAGE_PLACE, IMAGES, Message, images_of

#: How LLaVA's data and its like mark an image's place in a text. The newline is their template's, and not the user's.
_MARK = re.compile("<image>\n?|\n<image>$")


def with_images(messages: list[Message], images: list[Any]) -> list[Message]:
    """Return normalised messages with a record's `images` in their places, in order.

    The places are the image parts that hold no image, as in TRL's data. Without such parts they are the marks `<image>`
    in the user's texts, and without those too, the images come before the user's first text.
    """
    empty = sum(image is None for image in images_of(messages))
    if images and not empty:
        if images_of(messages):
            raise InputError("there are images both in the messages and in a field of the record. Keep one of them.")
        messages = _with_places(messages, len(images))
        empty = len(images_of(messages))
    if empty != len(images):
        raise InputError(
            f"the messages have places for {counted(empty, 'image')}, but 'images' holds {len(images)}. "
            "Give each image one part of type 'image', or one mark <image>."
        )
    waiting, placed = iter(images), []
    for message in messages:
        if IMAGES in message:
            message = message | {IMAGES: [next(waiting) if image is None else image for image in message[IMAGES]]}
        placed.append(message)
    return placed


def refuse_unread_images(fields: Mapping[str, Any], messages: list[Message]) -> None:
    """Raise if a record's messages have no image, while a field with a name that is not read holds one.

    A model that was trained on such records would learn to describe images that it has not seen.
    """
    if images_of(messages):
        return
    texts = [message.get("content", "") for message in messages]
    for key, value in fields.items():
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, str):
            is_image = has_image_suffix(first.encode(errors="replace")) and not any(first in text for text in texts)
        else:  # as the `datasets` library stores one
            is_image = isinstance(first, Mapping) and bool(first) and first.keys() <= {"bytes", "path"}
        if is_image:
            raise InputError(
                f"{key!r} holds an image, which the model would not be shown. Rename it to 'image', or remove it."
            )


def _with_places(messages: list[Message], count: int) -> list[Message]:
    """Make an empty place for each mark in a user's text or, without marks, `count` places at the start."""
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    texts = {index: _MARK.split(messages[index]["content"].replace(IMAGE_PLACE, "")) for index in questions}
    if questions and all(len(pieces) == 1 for pieces in texts.values()):
        texts[questions[0]][:0] = [""] * count
    placed = list(messages)
    for index, pieces in texts.items():
        if len(pieces) > 1:
            placed[index] = messages[index] | {"content": IMAGE_PLACE.join(pieces), IMAGES: [None] * (len(pieces) - 1)}
    return placed
