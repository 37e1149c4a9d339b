"""Finds the images of a folder, a glob or a single file, and numbers them in an order that no file system changes.

The source `generated-images` has no files: its pictures are drawn on demand.
"""

import fnmatch
import glob
import hashlib
import itertools
import os
import re
import unicodedata
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sat.data_utils.sources import Source
from sat.errors import ConfigError, DataError, InputError, did_you_mean, listing, printable
from sat.files import split_existing, user_path
from sat.images import load_image
from sat.images.drawing import SHAPES, draw_scene

if TYPE_CHECKING:
    from PIL.Image import Image

_SUFFIXES = "jpg jpeg jpe jfif png apng webp avif gif bmp tif tiff ppm pgm pbm pnm jp2 tga qoi heic heif jxl"
_IMAGE_SUFFIXES = frozenset(_SUFFIXES.encode().split())
# Formats that Pillow lacks, such as HEIC, count too: they are then named as unreadable instead of left out.
_IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM.{4}\0{4}|II[*+]\0|MM\0[*+]|RIFF.{4}WEBP|qoif\0|\0{3}\x0c(jP  |JXL )"
    rb"|.{4}ftyp(avi[fs]|hei[cx]|mif1)|P[1-6]\s+(#[^\n]*\n)*\d+\s+\d+\s",
    re.DOTALL,
)
_SYSTEM_FOLDERS = frozenset(
    [b"__macosx", b"__pycache__", b"@eadir", b"#recycle", b"$recycle.bin", b"system volume information", b"lost+found"]
)
_EXAMPLES = 3  # how many ignored entries a summary names
_PEEK_FOLDERS, _PEEK_ENTRIES = 256, 256  # how far `holds_images` looks
_PROBES = 16  # how many images are tried when a source is opened
_CHUNK = 4096
_DEFAULT_COUNT, _SMALLEST_SIDE = 512, 64  # for `generated-images`: their default number, and their smallest side


def holds_images(source: Source) -> bool:
    """Return whether a folder, glob or file holds images, judging by its first entries. `generated-images` does."""
    if _prefix(source) == "generated-images":
        return True
    try:
        search = _ImageSearch(source, _PEEK_ENTRIES)
    except DataError:  # the reader that gets the source next will say what is wrong with it
        return False
    return any(names for _, names in itertools.islice(search, _PEEK_FOLDERS))


def open_images(source: Source) -> "ImageSource":
    """List the images of a source, without decoding any."""
    if _prefix(source) in ("generated", "generated-images"):
        return GeneratedImages(str(source))
    return ImageFiles(source)


def one_line(text: str) -> str:
    """Return text that holds file names as one printable line, whatever bytes those names have."""
    return printable(text.encode(errors="backslashreplace").decode()).replace("\n", "\\n")


def _prefix(source: Source) -> str | None:
    return source.partition(":")[0] if isinstance(source, str) else None


class ImageFiles:
    """The image files of a source, numbered in sorted order.

    The paths are kept in one byte buffer. A list of strings would be copied by every forked data loader worker, because
    reading a string changes its reference count.
    """

    def __init__(self, source: Source) -> None:
        search, digest = _ImageSearch(source), hashlib.sha256()
        self.source, self._root, self._absolute = os.fspath(source), search.root, search.root.absolute()
        self._names, lengths = bytearray(), array("I", [0])
        counts: dict[str, int] = {}
        for prefix, names in search:
            # In chunks, because bytes.join needs 80 bytes of memory for each item.
            for start in range(0, len(names), _CHUNK):
                chunk = names[start : start + _CHUNK]
                joined = prefix + (b"\0" + prefix).join(chunk) + b"\0"
                self._names += joined
                digest.update(_nfc(joined))
                lengths.extend([len(prefix) + len(name) + 1 for name in chunk])
                folder = os.fsdecode(prefix.partition(b"/")[0])
                counts[folder] = counts.get(folder, 0) + len(chunk)
        self._starts = np.cumsum(lengths, dtype=np.int64)
        self.digest = digest.hexdigest()
        #: The first-level folders that hold images, with "" for the root itself.
        self.folders = tuple(counts)
        #: For each image, the index of its folder in `folders`.
        self.folder_of = np.repeat(np.arange(len(counts), dtype=np.int32), list(counts.values()))
        examples = listing(search.examples)
        if search.ignored > len(search.examples):
            examples += ", ..."
        self.ignored_note = f"; {search.ignored:,} ignored ({examples})" if search.ignored else ""
        if not counts:
            fix = f"Give a folder, glob or file of images. A relative path starts from {os.getcwd()}."
            raise DataError(one_line(f"{self.source} holds no image{self.ignored_note}. {fix}"))

    def __len__(self) -> int:
        return len(self.folder_of)

    def key(self, number: int) -> bytes:
        """Return an image's path below the source, which identifies it wherever the folder is moved."""
        return _nfc(self._relative(number))

    def name(self, number: int) -> str:
        return str(self._root / os.fsdecode(self._relative(number)))

    def load(self, number: int, size: tuple[int, int]) -> "Image":
        """Decode an image as RGB, at its own size. `size` matters only to generated images."""
        return load_image(self._absolute / os.fsdecode(self._relative(number)))

    def check_readable(self) -> None:
        """Raise if none of a few evenly spread images can be decoded.

        A run that skips bad images would otherwise train on nothing, as on a checkout of Git LFS pointers.
        """
        problems = []
        for number in np.unique(np.linspace(0, len(self) - 1, _PROBES).astype(int)):
            try:
                self.load(number, (1, 1))
                return
            except InputError as error:
                problems.append(str(error))
        if len(self) == 1:
            raise DataError(one_line(problems[0]))
        tried = f"{self.source}: none of the {len(problems)} images that were tried, of {len(self):,}, can be read."
        raise DataError(one_line(f"{tried} {problems[0]}"))

    def _relative(self, number: int) -> bytes:
        return bytes(self._names[self._starts[number] : self._starts[number + 1] - 1])


class GeneratedImages:
    """The pictures of `generated-images`, with the interface of `ImageFiles` and a class folder for each shape."""

    folders, ignored_note = SHAPES, ""

    def __init__(self, source: str) -> None:
        match = re.fullmatch(r"[a-z-]+(?::\s*([1-9]\d{0,7}))?", source)
        if not match:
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


ImageSource = ImageFiles | GeneratedImages


def _nfc(name: bytes) -> bytes:
    """Return a file name with its accents composed (NFC), since macOS may store them decomposed."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name.decode(errors="surrogateescape")).encode(errors="surrogateescape")


class _ImageSearch:
    """Walks a source, and yields each folder's path below `root`, with a final slash, and its images' sorted names.

    `max_entries` limits how many entries of each folder are looked at. A glob is matched during the walk, because
    `glob.glob` would follow a loop of links and build a string for every match. The `states` of the walk are the
    indexes of the glob's parts that may match next.
    """

    def __init__(self, source: Source, max_entries: int | None = None) -> None:
        if not os.fspath(source):
            raise DataError(f"{source!r} is not a source of images. Give one folder, glob or file.")
        path = user_path(source)
        self.root, parts = split_existing(path)
        if parts and not (self.root.is_dir() and any(map(glob.has_magic, parts))):
            names = os.listdir(self.root) if self.root.is_dir() else []
            raise DataError(f"{path}: there is no such file or folder.{did_you_mean(parts[0], names)}")
        self._file = None if self.root.is_dir() else os.fsencode(path.name)
        if self._file:
            self.root = self.root.parent
        self._parts, self._max_entries = parts, max_entries
        #: How many entries were left out, and the first few of them.
        self.ignored = 0
        self.examples: list[str] = []

    def __iter__(self) -> Iterator[tuple[bytes, list[bytes]]]:
        root = os.fsencode(self.root)
        try:
            if not self._file:
                yield from self._walk(root, b"", self._skip_double_stars({0}), ())
                return
            path = os.path.join(root, self._file)
            if os.path.isfile(path) and (has_image_suffix(path) or _has_image_signature(path)):
                yield b"", [self._file]
            else:
                self._ignore([self._file])
        except OSError as error:
            place = os.fsdecode(error.filename or root)
            raise DataError(f"{place} cannot be read ({error.strerror}). Repair it, or move it away.") from None

    def _walk(
        self, folder: bytes, prefix: bytes, states: set[int], ancestors: tuple[Path, ...]
    ) -> Iterator[tuple[bytes, list[bytes]]]:
        real = Path(os.fsdecode(os.path.realpath(folder)))
        if any(earlier.is_relative_to(real) for earlier in ancestors):  # a symlink to an ancestor folder
            self._ignore([prefix])
            return
        images, folders, others = self._entries(folder, states)
        if prefix and not (images or folders or others):  # an empty subfolder
            self._ignore([prefix])
        self._ignore([prefix + name for name in others])
        yield prefix, _sorted_names(images)
        for name in _sorted_names(folders):
            inner = os.path.join(folder, name)
            yield from self._walk(inner, prefix + name + b"/", self._advance_glob(states, name), (*ancestors, real))

    def _entries(self, folder: bytes, states: set[int]) -> tuple[list[bytes], list[bytes], list[bytes]]:
        """Sort a folder's entries into images, subfolders and others. Only files with no image suffix are opened."""
        images: list[bytes] = []
        folders: list[bytes] = []
        others: list[bytes] = []
        end = len(self._parts)
        takes_all = end in states
        with os.scandir(folder) as entries:
            for entry in itertools.islice(entries, self._max_entries):
                name = entry.name
                if not takes_all:
                    after = self._advance_glob(states, name)
                    may_lead_to_match = bool(after) and entry.is_dir()
                    if end not in after and not may_lead_to_match:
                        continue
                if name.startswith(b"."):
                    others.append(name)
                elif has_image_suffix(name) and (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
                    images.append(name)
                elif entry.is_dir() and name.lower() not in _SYSTEM_FOLDERS:
                    folders.append(name)
                elif entry.is_file() and _has_image_signature(entry.path):
                    images.append(name)
                else:
                    entry.stat()  # raises for a broken link, which may have been a whole class
                    others.append(name)
        return images, folders, others

    def _advance_glob(self, states: set[int], name: bytes) -> set[int]:
        """Return the states of the glob after matching the path component `name`. A full match takes all below it."""
        if len(self._parts) in states:
            return states
        text = os.fsdecode(name)
        advanced = set()
        for state in states:
            if self._parts[state] == "**":
                advanced.add(state)
            elif fnmatch.fnmatchcase(text, self._parts[state]):
                advanced.add(state + 1)
        return self._skip_double_stars(advanced)

    def _skip_double_stars(self, states: set[int]) -> set[int]:
        """Add to `states` the part after each `**`, which may match no folder at all."""
        for state, part in enumerate(self._parts):
            if part == "**" and state in states:
                states.add(state + 1)
        return states

    def _ignore(self, names: list[bytes]) -> None:
        self.ignored += len(names)
        self.examples += map(os.fsdecode, sorted(names)[: _EXAMPLES - len(self.examples)])


def has_image_suffix(name: bytes) -> bool:
    """Return whether a file's name ends as that of an image does."""
    _, dot, suffix = name.rpartition(b".")
    return bool(dot) and suffix.lower() in _IMAGE_SUFFIXES


def _has_image_signature(path: bytes) -> bool:
    with open(path, "rb", buffering=0) as file:
        return bool(_IMAGE_SIGNATURE.match(file.read(256)))


def _sorted_names(names: list[bytes]) -> list[bytes]:
    names.sort()
    if not all(map(bytes.isascii, names)):
        names.sort(key=_nfc)
    return names
