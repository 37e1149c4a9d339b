"""A source of images as a numbered list: files, or pictures that are drawn on demand."""

import hashlib
import itertools
import os
import re
from array import array
from typing import TYPE_CHECKING

import numpy as np

from sat.data_utils.formats.sources import Source
from sat.data_utils.images.search import Search, portable
from sat.errors import ConfigError, DataError, InputError, listing
from sat.images import load_image
from sat.images.drawing import SHAPES, draw_scene

if TYPE_CHECKING:
    from PIL.Image import Image


_DEFAULT_COUNT, _SMALLEST_SIDE = 512, 64
# How far holds_images looks.
_FOLDERS, _ENTRIES = 256, 256
_PROBES = 16
_CHUNK = 4096


def holds_images(source: Source) -> bool:
    """Whether a look at the start of a folder, glob or file finds an image. True for `generated-images` too."""
    if _stem(source) == "generated-images":
        return True
    try:
        search = Search(source, _ENTRIES)
    except DataError:  # whichever reader is given the source says what is wrong with it
        return False
    return any(names for _, names in itertools.islice(search, _FOLDERS))


def open_images(source: Source) -> "Images":
    return DrawnImages(str(source)) if _stem(source) in ("generated", "generated-images") else ImageFiles(source)


def printable(text: str) -> str:
    """One line that any UTF-8 stream accepts, whatever bytes the file names in it have."""
    return text.encode(errors="backslashreplace").decode().replace("\n", "\\n").replace("\r", "\\r")


def _stem(source: Source) -> str | None:
    return source.partition(":")[0] if isinstance(source, str) else None


class ImageFiles:
    """The names lie in one buffer. A forked worker would copy a list of strings just by counting references."""

    def __init__(self, source: Source) -> None:
        search, digest = Search(source), hashlib.sha256()
        self.source, self._root, self._absolute = os.fspath(source), search.root, search.root.absolute()
        self._names, lengths = bytearray(), array("I", [0])
        counts: dict[str, int] = {}
        for prefix, names in search:
            # In chunks, because join takes 80 bytes for each item.
            for start in range(0, len(names), _CHUNK):
                chunk = names[start : start + _CHUNK]
                joined = prefix + (b"\0" + prefix).join(chunk) + b"\0"
                self._names += joined
                digest.update(portable(joined))
                lengths.extend([len(prefix) + len(name) + 1 for name in chunk])
                folder = os.fsdecode(prefix.partition(b"/")[0])
                counts[folder] = counts.get(folder, 0) + len(chunk)
        self._starts = np.cumsum(lengths, dtype=np.int64)
        self.digest = digest.hexdigest()
        #: The first-level folders that hold images, with "" for the root itself, and the number of each image's.
        self.folders = tuple(counts)
        self.folder_of = np.repeat(np.arange(len(counts), dtype=np.int32), list(counts.values()))
        examples = listing(search.examples) + ", ..." * (search.ignored > len(search.examples))
        self.remark = f"; {search.ignored:,} ignored ({examples})" if search.ignored else ""
        if not counts:
            fix = f"Give a folder, glob or file of images. A relative path starts from {os.getcwd()}."
            raise DataError(printable(f"{self.source} holds no image{self.remark}. {fix}"))

    def __len__(self) -> int:
        return len(self.folder_of)

    def key(self, number: int) -> bytes:
        """What tells an image from the others, wherever the folder lies."""
        return portable(self._relative(number))

    def name(self, number: int) -> str:
        return str(self._root / os.fsdecode(self._relative(number)))

    def load(self, number: int, size: tuple[int, int]) -> "Image":
        return load_image(self._absolute / os.fsdecode(self._relative(number)))

    def check_readable(self) -> None:
        """A run that skips bad images would otherwise train on nothing, as on a checkout of Git LFS pointers."""
        problems = []
        for number in np.unique(np.linspace(0, len(self) - 1, _PROBES).astype(int)):
            try:
                self.load(number, (1, 1))
                return
            except InputError as error:
                problems.append(str(error))
        tried = f"{self.source}: none of the {len(problems)} images that were tried, of {len(self):,}, can be read. "
        raise DataError(printable(tried * (len(self) > 1) + problems[0]))

    def _relative(self, number: int) -> bytes:
        return bytes(self._names[self._starts[number] : self._starts[number + 1] - 1])


class DrawnImages:
    """As if each shape had a class folder."""

    folders, remark = SHAPES, ""

    def __init__(self, source: str) -> None:
        if not (match := re.fullmatch(r"[a-z-]+(?::\s*([1-9]\d{0,7}))?", source)):
            raise ConfigError(f"{source!r} should be 'generated-images', or 'generated-images:N' for N pictures.")
        count = int(match[1] or _DEFAULT_COUNT)
        self.source, self.digest = "generated-images", f"generated-images:{count}"
        self.folder_of = np.arange(count, dtype=np.int32) % len(SHAPES)

    def __len__(self) -> int:
        return len(self.folder_of)

    def key(self, number: int) -> bytes:
        return self.name(number).encode()

    def name(self, number: int) -> str:
        return f"{self.source}/{SHAPES[self.folder_of[number]]}/{number}"

    def load(self, number: int, size: tuple[int, int]) -> "Image":
        return draw_scene(number, SHAPES[self.folder_of[number]], max(*size, _SMALLEST_SIDE))

    def check_readable(self) -> None:
        pass


Images = ImageFiles | DrawnImages
