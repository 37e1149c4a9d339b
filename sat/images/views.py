"""From a picture to a sample's uint8 [channels, height, width]: as the processor does it, or at random."""

import math
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sat.images.processor import ImageProcessor, _pixels

if TYPE_CHECKING:
    from PIL.Image import Image

_WIDEST = 4 / 3
_TRIES = 10


class CentreView:
    """The processor's own resize and centre crop."""

    def __init__(self, processor: ImageProcessor, size: tuple[int, int]) -> None:
        self._recipe = recipe = processor.recipe()
        self.channels, self.size = processor.channels, size
        #: All that decides the pixels.
        self.key = self.channels, size, recipe.resize, recipe.resample, recipe.crop

    def __call__(self, image: "Image", name: str, rng: Random) -> torch.Tensor:
        return torch.from_numpy(_pixels(image, name, self._recipe, self.size).copy())

    def __str__(self) -> str:
        return f"at {self.size[0]} x {self.size[1]}"


@dataclass(frozen=True)
class RandomView:
    """The random resized crop and flip of the MAE recipe."""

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
        image = (image.convert("L") if self.channels == 1 else image).resize(self.size[::-1], Resampling.BICUBIC)
        if self.flip and rng.random() < 0.5:
            image = image.transpose(Transpose.FLIP_LEFT_RIGHT)
        return torch.from_numpy(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy())

    def __str__(self) -> str:
        return f"cropped{' and flipped' * self.flip} at random to {self.size[0]} x {self.size[1]}"


def random_box(width: int, height: int, area: tuple[float, float], rng: Random) -> tuple[int, int, int, int]:
    """Left, top, right and bottom. The share of the area is uniform, and the aspect log-uniform from 3/4 to 4/3."""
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
