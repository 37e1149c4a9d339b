"""Cuts a large image into square tiles, as Idefics3 and SmolVLM do, so that a tower of one size can see its detail."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

#: The models were trained with no side longer than this.
_LONGEST_SIDE = 4096


@dataclass(frozen=True)
class Tiling:
    """How an image becomes tiles of `side` x `side` pixels. Sizes are (width, height), as in Pillow.

    It is scaled to `size`, stretched to a whole number of tiles, and cut up row by row. The whole image, shrunk to one
    tile, comes last. Without `splits`, or if the image fits into one tile, that is the only one.
    """

    #: One number is the length of the longer edge. None keeps the image's own size.
    size: tuple[int, int] | int | None
    side: int
    splits: bool

    def grid(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the rows and columns that an image of this size is cut into. They are (0, 0) if it is not cut."""
        columns, rows = self._tiles_across(self._scaled(size))
        return (rows, columns) if rows * columns > 1 else (0, 0)

    def cut(self, image: "Image", resample: int) -> "list[Image]":
        """Return the tiles of an image. `resample` is one of Pillow's filters."""
        side, (rows, columns) = self.side, self.grid(image.size)
        image = image.resize(self._scaled(image.size), resample)
        tiles = []
        if rows:
            image = image.resize((columns * side, rows * side), resample)
            corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
            tiles = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return [*tiles, image.resize((side, side), resample)]

    def _scaled(self, size: tuple[int, int]) -> tuple[int, int]:
        if not isinstance(self.size, int):
            return self.size or size
        shorter = _shorter_edge(size, self.size)
        scaled = _oriented(size, self.size, max(shorter + shorter % 2, 1))
        if max(scaled) <= _LONGEST_SIDE:
            return scaled
        return _oriented(scaled, _LONGEST_SIDE, max(_shorter_edge(scaled, _LONGEST_SIDE), 1))

    def _tiles_across(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the columns and rows of tiles that cover an image, once its longer edge is a whole number of them."""
        if not self.splits:
            return 1, 1
        along = -(-max(size) // self.side)
        return _oriented(size, along, max(-(-_shorter_edge(size, along * self.side) // self.side), 1))


def _shorter_edge(size: tuple[int, int], longer: int) -> int:
    """Return the shorter edge of an image of this shape whose longer edge is `longer`, rounded down.

    It goes through the ratio as a float, since that rounding decides some pixels in the models' own preprocessing.
    """
    ratio = size[0] / size[1]
    return int(longer / ratio) if ratio >= 1 else int(longer * ratio)


def _oriented(size: tuple[int, int], longer: int, shorter: int) -> tuple[int, int]:
    """Order two lengths as (width, height), for an image that lies or stands as one of `size` does."""
    return (longer, shorter) if size[0] >= size[1] else (shorter, longer)
