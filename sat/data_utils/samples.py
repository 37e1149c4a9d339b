"""The base class of sat's datasets, the function that pads samples into a batch, and checks of shared options."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from sat.errors import ConfigError, DataError

#: The label of a position that the loss ignores.
IGNORED = -100
#: An `Omission` lists at most this many places.
LISTED_PLACES = 5


class Omission(NamedTuple):
    """One way in which a dataset cut or left out some of its source."""

    #: A phrase for the log, such as "cut the end off 3 answers".
    what: str
    times: int
    #: The file and the line or record of the first few.
    places: list[str]


@dataclass(frozen=True)
class SampleImage:
    """An image of a sample, which is decoded only when `collate` makes a batch. A sample lists them under "images"."""

    #: The positions in the sample at which the image's tokens start and stop, with any markers among them.
    start: int
    stop: int
    #: The id at the positions that its features fill.
    token_id: int
    #: The path of its file, or a description.
    name: str
    #: Returns its tiles [tiles, channels, height, width].
    load: Callable[[], torch.Tensor]


def images_between(images: Sequence[SampleImage], start: int, stop: int) -> list[SampleImage]:
    """Return the images that lie between two positions, with their positions counted from `start`."""
    inside = [image for image in images if start <= image.start and image.stop <= stop]
    return [replace(image, start=image.start - start, stop=image.stop - start) for image in inside]


def image_keywords(input_ids: torch.Tensor, images: Sequence[Sequence[SampleImage]]) -> dict[str, torch.Tensor]:
    """Decode the images of each row, and return the model's `image` and `image_mask`. Without images it has neither."""
    if not any(images):
        return {}
    mask = torch.zeros_like(input_ids, dtype=torch.bool)
    for row, of_row in enumerate(images):
        for image in of_row:
            mask[row, image.start : image.stop] = input_ids[row, image.start : image.stop] == image.token_id
    return {"image": torch.cat([image.load() for of_row in images for image in of_row]), "image_mask": mask}


class Samples(ABC):
    """A map-style dataset of dicts. It can be pickled cheaply, so it works with a data loader's workers."""

    #: A hash of the samples, which a run checks when it resumes. A file's name and date do not affect it.
    fingerprint: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> dict[str, Any]: ...

    @abstractmethod
    def describe(self) -> str:
        """Return a one-line summary for the log: the source, the number of samples, and what was cut or left out."""

    def places(self, index: int) -> list[str]:
        """Return where a sample comes from, such as "chats.jsonl, line 7". A packed row has one for each part."""
        return []

    def omissions(self) -> list[Omission]:
        """Return what was cut or left out, one item for each cause."""
        return []

    def __repr__(self) -> str:
        return f"<{self.describe()}>"


def collate(
    samples: Sequence[Mapping[str, Any]], pad_token_id: int, length: int | None = None
) -> dict[str, torch.Tensor]:
    """Pad samples on the right into a batch, to the longest sample or to `length`.

    The batch has `input_ids` and `attention_mask`, both [batch, length]. If the samples have them, it also has
    `token_type_ids`, and `labels`: [batch] for classes, or [batch, length] padded with -100 for tokens. The mask comes
    from the samples' lengths and not from the ids, so an end token counts even if it is also the pad token.

    A packed sample has `position_ids` that are 0 at the start of each of its documents. The batch then has
    `document_ids` [batch, length], which keep the documents apart in a call of the model.

    If any sample has `images`, the batch has all their tiles as `image`, and `image_mask` [batch, length].
    """
    if not samples:
        raise DataError("A batch needs at least one sample.")
    sizes = [len(sample["input_ids"]) for sample in samples]
    if length is not None and max(sizes) > length:
        raise DataError(f"A sample has {max(sizes)} tokens, and the batch only {length}. Cut it, or raise the length.")
    if length is None:
        length = max(sizes)
    real = np.arange(length) < np.array(sizes)[:, None]

    def padded(name: str, filler: int) -> torch.Tensor:
        rows = np.full(real.shape, filler, np.int64)
        for row, size, sample in zip(rows, sizes, samples, strict=True):
            if name == "token_type_ids" and name not in sample:  # a single text in a batch of pairs keeps zeros
                continue
            if np.shape(sample.get(name, ())) != (size,):
                raise DataError(f"A sample has {size} input_ids, but not as many {name}. They should line up.")
            row[:size] = np.asarray(sample[name])
        return torch.from_numpy(rows)

    batch = {"input_ids": padded("input_ids", pad_token_id), "attention_mask": torch.from_numpy(real).long()}
    if all("labels" in sample and np.ndim(sample["labels"]) == 0 for sample in samples):
        batch["labels"] = torch.tensor([np.asarray(sample["labels"]).item() for sample in samples])
    elif any("labels" in sample for sample in samples):
        batch["labels"] = padded("labels", IGNORED)
    if any("token_type_ids" in sample for sample in samples):
        batch["token_type_ids"] = padded("token_type_ids", 0)
    if any("position_ids" in sample for sample in samples):
        starts = np.arange(length) == np.array(sizes)[:, None]  # the padding is one more document
        for row, size, sample in zip(starts, sizes, samples, strict=True):
            if "position_ids" in sample:
                row[1:size] = np.asarray(sample["position_ids"])[1:] == 0
        batch["document_ids"] = torch.from_numpy(starts.cumsum(1))
    return batch | image_keywords(batch["input_ids"], [images_of_sample(sample) for sample in samples])


def images_of_sample(sample: Mapping[str, Any]) -> list[SampleImage]:
    """Return a sample's images. One from a user's own dataset may hold anything else under that name."""
    images = sample.get("images")
    return [image for image in images if isinstance(image, SampleImage)] if isinstance(images, list) else []


def checked_index(size: int, index: int) -> int:
    """Return `index` as a position in `size` items. As in a list, negative indexes count from the end."""
    index = operator.index(index)
    if not -size <= index < size:
        raise IndexError(f"There is no item {index} among {size}.")
    return index % size


def check_integer(name: str, value: Any, least: int) -> int:
    """Return the option `name` as an int, or raise if it is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{name} is {value!r}. Use a whole number, {least} or more.")
    return int(value)


def check_share(share: Sequence[float]) -> tuple[float, float]:
    """Validate a `share` option, the two fractions between which a part of a source lies, and round it."""
    if len(share) != 2 or not 0 <= share[0] < share[1] <= 1 + 1e-9:  # a sum of fractions may overshoot
        raise ConfigError(f"share is {share!r}. Give two rising fractions from 0 to 1, such as (0.0, 0.9).")
    return round(float(share[0]), 9), round(float(share[1]), 9)


def share_range(share: tuple[float, float], count: int) -> range:
    """Return the indexes of the items, out of `count`, that lie between the two fractions of `share`.

    With two items or more, both sides of a split get at least one. A single item goes to the larger side.
    """

    def cut(fraction: float) -> int:
        nearest = int(fraction * count + 0.5)
        if 0 < fraction < 1 and count > 1:
            return min(max(nearest, 1), count - 1)
        return nearest

    return range(cut(share[0]), cut(share[1]))


def check_tokenizer(tokenizer: object, source: object) -> None:
    """Raise if there is no tokenizer for a source that holds text."""
    if tokenizer is None:
        raise DataError(f"{source} holds text, and there is no tokenizer. Give one.")


def counted(number: int, noun: str) -> str:
    """Format a count for a message, such as "1 token" or "2,048 tokens"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
