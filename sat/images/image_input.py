"""`ImageInput`, which says how a language model takes images: as which pixels, and as which text in its prompt."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from sat.errors import InputError
from sat.images.loading import ImageSource, image_size
from sat.images.processor import ImageProcessor

#: From the text of one tile's image tokens, and the rows and columns of an image's tiles, to the image's whole text.
ImageLayout = Callable[[str, int, int], str]


def tiles_in_a_row(tile: str, rows: int, columns: int) -> str:
    """The `ImageLayout` of a model that puts nothing around an image's tiles, or between them."""
    return tile * (rows * columns + 1)


@dataclass(frozen=True)
class ImageInput:
    """What generation and the data readers must know of a model that reads images. It holds no weights."""

    processor: ImageProcessor | None
    #: The id of the token whose embeddings are replaced by an image's features.
    token_id: int
    tokens_per_tile: int
    layout: ImageLayout = tiles_in_a_row

    def text_of(self, image: ImageSource, token: str) -> str:
        """Return the text that stands for an image in a prompt. `token` is the image token. This decodes no pixels."""
        return self.layout(token * self.tokens_per_tile, *self._checked_processor().grid(image_size(image)))

    def pixels(self, images: list[ImageSource]) -> torch.Tensor:
        """Return the tiles [tiles, channels, height, width] of all the images, in the order of their tokens."""
        return self._checked_processor()(images)["image"]

    def settings(self) -> list[object]:
        """Return everything that decides an image's tokens and pixels, for use in cache keys and fingerprints."""
        steps = None if self.processor is None else repr(self.processor.steps())
        return [steps, self.token_id, self.tokens_per_tile, self.layout("tile", 0, 0), self.layout("tile", 2, 3)]

    def _checked_processor(self) -> ImageProcessor:
        if self.processor is None:
            raise InputError(
                "The model has no image processor. Put its preprocessor_config.json into the model's folder, or set "
                "model.image_processor."
            )
        return self.processor
