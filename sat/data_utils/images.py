"""Image datasets, with or without classes. The classes are the names of the source's first-level folders."""

import hashlib
import math
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from sat.data_utils.image_files import ImageSource, one_line, open_images
from sat.data_utils.labels import Classes, clean_label, find_classes, warn_of_merges
from sat.data_utils.samples import Samples, check_integer, check_share, checked_index, counted, share_range
from sat.data_utils.sources import Source
from sat.data_utils.storage.cache import digest_of
from sat.errors import ConfigError, DataError, InputError, listing
from sat.images import ImageProcessor
from sat.images.processor import resize_and_crop

if TYPE_CHECKING:
    from PIL.Image import Image

# Folders with these names are usually the splits of a data set, and not its classes.
_TRAINING = {"train", "training"}
_HELD_OUT = {"val", "valid", "validation", "dev", "eval", "test", "testing"}
# The random crop's most extreme aspect ratio, and how many boxes it draws before it gives up.
_WIDEST = 4 / 3
_TRIES = 10


def image_samples(
    source: Source,
    *,
    processor: ImageProcessor,
    size: tuple[int, int],
    augment: bool = False,
    seed: int = 0,
    crop_area: tuple[float, float] = (0.2, 1.0),
    flip: bool = True,
    label_names: Sequence[str] | None = None,
    on_bad: Literal["skip", "error"] = "error",
    share: tuple[float, float] = (0.0, 1.0),
) -> "ImageSamples":
    """Return an image dataset whose samples have `pixels`, uint8 [channels, height, width] at `size`.

    A sample also has its path as `name`, a `seed` for drawing a mask, and a `problem`, which is None unless the image
    could not be read and `on_bad` is "skip". With `label_names`, the source must have class folders, and `labels` is a
    class number. `augment` takes a random crop, covering a fraction of the image within `crop_area`, in place of the
    processor's resize and centre crop.
    """
    if processor is None:
        raise ConfigError(f"{source} holds images, and there is no processor. ImageProcessor.for_size makes one.")
    if on_bad not in ("skip", "error"):
        raise ConfigError(f"on_bad is {on_bad!r}. Use 'skip' or 'error'.")
    if not isinstance(size, Sequence) or len(size) != 2:
        raise ConfigError(f"size is {size!r}. Give the height and the width, such as (224, 224).")
    size = check_integer("The height", size[0], 1), check_integer("The width", size[1], 1)
    if not isinstance(crop_area, Sequence) or len(crop_area) != 2 or not 0 < crop_area[0] <= crop_area[1] <= 1:
        raise ConfigError(f"crop_area is {crop_area!r}. Give the least and the most of an image, such as (0.2, 1.0).")
    area, share = (float(crop_area[0]), float(crop_area[1])), check_share(share)
    crop = _RandomCrop(processor.channels, size, area, bool(flip)) if augment else _CentreCrop(processor, size)
    classes = None if label_names is None else Classes(label_names)
    return ImageSamples(open_images(source), crop, classes, share, operator.index(seed), on_bad == "skip")


class ImageSamples(Samples):
    """The dataset that `image_samples` returns. An image is decoded each time that its sample is read."""

    def __init__(
        self,
        images: ImageSource,
        crop: "_CentreCrop | _RandomCrop",
        classes: Classes | None,
        share: tuple[float, float],
        seed: int,
        skips_bad: bool,
    ) -> None:
        self._images, self._crop, self._seed, self._skips_bad = images, crop, seed, skips_bad
        self.label_names: tuple[str, ...] | None = None
        self._labels: list[int] | None = None  # the class number of each first-level folder
        self._merges = ""
        if classes is not None:
            labels = _folder_labels(images, classes.names)
            places = [one_line(f"{images.source}, folder {folder}") for folder in images.folders]
            self.label_names, self._labels = classes.names, list(map(classes.number, labels, places))
            self._merges = classes.describe_merges(labels)
            warn_of_merges(one_line(images.source), self._merges)
        self._numbers: range | np.ndarray = range(len(images))
        if share != (0, 1):
            self._numbers = _images_in_share(images.folder_of, share, pools_singles=classes is None)
        if not len(self._numbers):
            whole = one_line(f"{images.source}, which has {counted(len(images), 'image')}")
            raise DataError(f"The share {share} of {whole}, is empty. Take a larger share, or add images.")
        images.check_readable()
        self.fingerprint = digest_of(images.digest, crop.key, self.label_names, share, len(self), seed)[:16]

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.sample(index, 0)

    def sample(self, index: int, epoch: int) -> dict[str, Any]:
        """Return sample `index`, augmented for `epoch`. The randomness depends only on the seed, epoch and path."""
        number = int(self._numbers[checked_index(len(self), index)])
        bits = hashlib.sha256(b"%d %d %b" % (self._seed, epoch, self._images.key(number))).digest()
        sample: dict[str, Any] = {"seed": int.from_bytes(bits[:8]) >> 1, "name": self._images.name(number)}
        if self._labels is not None:
            sample["labels"] = self._labels[self._images.folder_of[number]]
        try:
            image = self._images.load(number, self._crop.size)
            pixels = self._crop(image, sample["name"], Random(int.from_bytes(bits[8:])))
        except InputError as error:
            problem = one_line(str(error))
            if not self._skips_bad:
                raise DataError(f"{problem} The setting `bad_images: skip` goes on without it.") from None
            blank = torch.zeros(self._crop.channels, *self._crop.size, dtype=torch.uint8, device="cpu")
            return sample | {"pixels": blank, "problem": problem}
        return sample | {"pixels": pixels, "problem": None}

    def spread(self, count: int) -> list[int]:
        """Return the indexes of `count` evenly spread samples, so that each folder is represented by its size."""
        order = np.argsort(self._images.folder_of[self._numbers], kind="stable")
        return [int(order[turn * len(self) // count]) for turn in range(count)]

    def describe(self) -> str:
        images, names = self._images, self.label_names
        folders = [folder for folder in images.folders if folder]
        text = f"{images.source}: {counted(len(self), 'image')}"
        if len(self) < len(images):
            text += f" of {len(images):,}"
        if names is not None:
            text += f" with {counted(len(names), 'label')} ({listing(names, 5)})"
        elif folders:
            text += f" from {counted(len(folders), 'folder')} ({listing(folders, 5)})"
        text += f", {self._crop}{images.ignored_note}"
        if self._merges:
            text += f"; {self._merges}"
        return one_line(text)


def _images_in_share(groups: np.ndarray, share: tuple[float, float], pools_singles: bool) -> np.ndarray:
    """Return the numbers of the images in `share`, stratified by `groups`, the first-level folder of each image.

    With `pools_singles`, all the folders that hold a single image count as one group.
    """
    if pools_singles:  # otherwise, with one folder per image, every image would go to the larger side
        groups = np.where(np.bincount(groups)[groups] == 1, -1, groups)
    # Shuffle with a fixed seed, since names are often sorted by subject. Raw bits are stable across NumPy releases.
    order = np.lexsort((np.random.PCG64(0).random_raw(len(groups)), groups))
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    spans = (share_range(share, len(part)) for part in members)
    return np.sort(np.concatenate([part[span.start : span.stop] for part, span in zip(members, spans, strict=True)]))


def read_image_classes(sources: Sequence[Source]) -> tuple[str, ...]:
    """Return the names of the sources' class folders: in numeric order if all are integers, and sorted otherwise."""
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    if not sources:
        raise DataError("There is no source to read classes from. Give a folder of class folders.")
    return find_classes(label for source in sources for label in _folder_labels(open_images(source), ()))


def _folder_labels(images: ImageSource, known: Sequence[str]) -> list[str]:
    """Return the label of each first-level folder, or raise if the source is not laid out as class folders.

    Folders such as `train` and `val` are refused, unless they are among the `known` class names.
    """
    source, folders = images.source, images.folders
    if folders == ("",):
        raise DataError(
            one_line(f"{source} has no class folders. Put each image in a folder named after its class, ")
            + "as in photos/cat/1.jpg, and give the folder above them."
        )
    if "" in folders:  # the root's own images come first
        loose = counted(int((images.folder_of == 0).sum()), "image")
        raise DataError(
            one_line(f"{source} has {loose} beside its class folders, such as {images.name(0)}. ")
            + "Move each into the folder of its class, or out of the data."
        )
    keys = {folder.casefold() for folder in folders}
    # "train" is also a fine class, beside "car" and "ship".
    are_splits = keys <= _TRAINING | _HELD_OUT or (keys & _TRAINING and keys & _HELD_OUT)
    if are_splits and not keys <= {name.casefold() for name in known}:
        example = min(folders, key=lambda folder: (folder.casefold() not in _TRAINING, folder))
        raise DataError(
            one_line(f"{source} holds the folders {listing(folders)}, which are parts of a data set, not classes. ")
            + one_line(f"Name one of them, such as {os.path.join(source, example)}.")
        )
    return [one_line(clean_label(folder)) for folder in folders]


class _CentreCrop:
    """Turns an image into uint8 [channels, height, width] with the processor's own resize and centre crop."""

    def __init__(self, processor: ImageProcessor, size: tuple[int, int]) -> None:
        self._steps = steps = processor.steps()
        self.channels, self.size = processor.channels, size
        #: The settings that decide the pixels, for the dataset's fingerprint.
        self.key = self.channels, size, steps.resize, steps.resample, steps.crop

    def __call__(self, image: "Image", name: str, rng: Random) -> torch.Tensor:
        return torch.from_numpy(resize_and_crop(image, name, self._steps, self.size).copy())

    def __str__(self) -> str:
        return f"at {self.size[0]} x {self.size[1]}"


@dataclass(frozen=True)
class _RandomCrop:
    """Turns an image into uint8 [channels, height, width] with the random resized crop and flip of the MAE paper."""

    channels: int
    size: tuple[int, int]
    area: tuple[float, float]
    flip: bool

    @property
    def key(self) -> tuple[Any, ...]:
        return self.channels, self.size, self.area, self.flip

    def __call__(self, image: "Image", name: str, rng: Random) -> torch.Tensor:
        from PIL.Image import Resampling, Transpose

        image = image.crop(random_box(image.width, image.height, self.area, rng))
        if self.channels == 1:
            image = image.convert("L")
        image = image.resize(self.size[::-1], Resampling.BICUBIC)
        if self.flip and rng.random() < 0.5:
            image = image.transpose(Transpose.FLIP_LEFT_RIGHT)
        return torch.from_numpy(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy())

    def __str__(self) -> str:
        verb = "cropped and flipped" if self.flip else "cropped"
        return f"{verb} at random to {self.size[0]} x {self.size[1]}"


def random_box(width: int, height: int, area: tuple[float, float], rng: Random) -> tuple[int, int, int, int]:
    """Draw a crop box, as (left, top, right, bottom), for an image of the given size.

    The fraction of the image that it covers is uniform within `area`, and its aspect ratio is log-uniform from 3/4 to
    4/3.
    """
    for _ in range(_TRIES):
        pixels, aspect = width * height * rng.uniform(*area), _WIDEST ** rng.uniform(-1, 1)
        across, down = round(math.sqrt(pixels * aspect)), round(math.sqrt(pixels / aspect))
        if 0 < across <= width and 0 < down <= height:
            break
    else:  # a panorama holds no such box, so take the largest of an allowed aspect
        across, down = min(width, round(height * _WIDEST)), min(height, round(width * _WIDEST))
    # Not randrange: Python promises the same numbers from one release to the next only for random().
    left, top = int(rng.random() * (width - across + 1)), int(rng.random() * (height - down + 1))
    return left, top, left + across, top + down
