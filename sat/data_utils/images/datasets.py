"""Samples of images, with or without classes."""

import hashlib
import operator
from collections.abc import Sequence
from numbers import Real
from random import Random
from typing import Any, Literal

import numpy as np
import torch

from sat.data_utils.formats.sources import Source
from sat.data_utils.images.classes import folder_labels
from sat.data_utils.images.sources import Images, open_images, printable
from sat.data_utils.labels import Classes
from sat.data_utils.samples import Samples, check_share, check_whole, counted, position_in, span_of
from sat.data_utils.storage.cache import digest_of
from sat.errors import ConfigError, DataError, InputError, listing
from sat.images import ImageProcessor
from sat.images.views import CentreView, RandomView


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
    """Samples of `pixels`, uint8 [channels, height, width], with a `seed`, a `name` and a `problem` or None.

    With `label_names`, the source has class folders, and `labels` is a class number.
    """
    if processor is None:
        raise ConfigError(f"{source} holds images, and there is no processor. ImageProcessor.for_size makes one.")
    if on_bad not in ("skip", "error"):
        raise ConfigError(f"on_bad is {on_bad!r}. Use 'skip' or 'error'.")
    if not isinstance(size, Sequence) or len(size) != 2:
        raise ConfigError(f"size is {size!r}. Give the height and the width, such as (224, 224).")
    size = check_whole("The height", size[0], 1), check_whole("The width", size[1], 1)
    area, share = _check_area(crop_area), check_share(share)
    view = RandomView(processor.channels, size, area, bool(flip)) if augment else CentreView(processor, size)
    classes = None if label_names is None else Classes(label_names)
    return ImageSamples(open_images(source), view, classes, share, operator.index(seed), on_bad == "skip")


def _check_area(area: Sequence[float]) -> tuple[float, float]:
    is_pair = isinstance(area, Sequence) and len(area) == 2 and all(isinstance(end, Real) for end in area)
    if not is_pair or not 0 < area[0] <= area[1] <= 1:
        raise ConfigError(f"crop_area is {area!r}. Give the least and the most of an image, such as (0.2, 1.0).")
    return float(area[0]), float(area[1])


class ImageSamples(Samples):
    def __init__(
        self,
        images: Images,
        view: CentreView | RandomView,
        classes: Classes | None,
        share: tuple[float, float],
        seed: int,
        skips: bool,
    ) -> None:
        self._images, self._view, self._seed, self._skips = images, view, seed, skips
        self.label_names = None if classes is None else classes.names
        self._labels = None if classes is None else folder_labels(images, classes)
        self._numbers = range(len(images)) if share == (0, 1) else _choose(images.folder_of, share, classes is None)
        if not len(self._numbers):
            whole = printable(f"{images.source}, which has {counted(len(images), 'image')}")
            raise DataError(f"The share {share} of {whole}, is empty. Take a larger share, or add images.")
        images.check_readable()
        self.fingerprint = digest_of(images.digest, view.key, self.label_names, share, len(self), seed)[:16]

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.sample(index, 0)

    def sample(self, index: int, epoch: int) -> dict[str, Any]:
        """All that is random follows from the seed, the epoch and the image's path below the source."""
        number = int(self._numbers[position_in(len(self), index)])
        bits = hashlib.sha256(b"%d %d %b" % (self._seed, epoch, self._images.key(number))).digest()
        sample: dict[str, Any] = {"seed": int.from_bytes(bits[:8]) >> 1, "name": self._images.name(number)}
        if self._labels is not None:
            sample["labels"] = int(self._labels[self._images.folder_of[number]])
        try:
            image = self._images.load(number, self._view.size)
            pixels = self._view(image, sample["name"], Random(int.from_bytes(bits[8:])))
        except InputError as error:
            problem = printable(str(error))
            if not self._skips:
                raise DataError(f"{problem} The setting `bad_images: skip` goes on without it.") from None
            blank = torch.zeros(self._view.channels, *self._view.size, dtype=torch.uint8, device="cpu")
            return sample | {"pixels": blank, "problem": problem}
        return sample | {"pixels": pixels, "problem": None}

    def spread(self, count: int) -> list[int]:
        """The indexes of `count` samples, from each first-level folder by its size."""
        order = np.argsort(self._images.folder_of[self._numbers], kind="stable")
        return [int(order[turn * len(self) // count]) for turn in range(count)]

    def describe(self) -> str:
        images, names = self._images, self.label_names
        count = counted(len(self), "image") + (f" of {len(images):,}" if len(self) < len(images) else "")
        if names is not None:
            count += f" with {counted(len(names), 'label')} ({listing(names, 5)})"
        elif folders := [folder for folder in images.folders if folder]:
            count += f" from {counted(len(folders), 'folder')} ({listing(folders, 5)})"
        return printable(f"{images.source}: {count}, {self._view}{images.remark}")


def _choose(groups: np.ndarray, share: tuple[float, float], pools_singles: bool) -> np.ndarray:
    """The numbers of the images in a share. Each first-level folder is divided by itself."""
    if pools_singles:  # with a folder for each image, all would go to the larger side
        groups = np.where(np.bincount(groups)[groups] == 1, -1, groups)
    # In a fixed random order, since names are often sorted by subject. NumPy keeps raw bits the same across releases.
    order = np.lexsort((np.random.PCG64(0).random_raw(len(groups)), groups))
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    spans = (span_of(share, len(part)) for part in members)
    return np.sort(np.concatenate([part[span.start : span.stop] for part, span in zip(members, spans, strict=True)]))
