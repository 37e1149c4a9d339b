"""Finds the image files of a folder, a glob or a path, in an order that no file system changes."""

import fnmatch
import glob
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from sat.data_utils.formats.sources import Source
from sat.errors import DataError, did_you_mean
from sat.files import split_existing, user_path

_SUFFIXES = "jpg jpeg jpe jfif png apng webp avif gif bmp tif tiff ppm pgm pbm pnm jp2 tga qoi heic heif jxl"
_IMAGE_SUFFIXES = frozenset(_SUFFIXES.encode().split())
# Formats that Pillow lacks, such as HEIC, count too: they are then named as unreadable instead of left out.
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM.{4}\0{4}|II[*+]\0|MM\0[*+]|RIFF.{4}WEBP|qoif\0|\0{3}\x0c(jP  |JXL )"
    rb"|.{4}ftyp(avi[fs]|hei[cx]|mif1)|P[1-6]\s+(#[^\n]*\n)*\d+\s+\d+\s",
    re.DOTALL,
)
_SYSTEM_FOLDERS = frozenset(
    [b"__macosx", b"__pycache__", b"@eadir", b"#recycle", b"$recycle.bin", b"system volume information", b"lost+found"]
)
_EXAMPLES = 3


def portable(name: bytes) -> bytes:
    """One spelling for a name, since macOS may store an accent apart from its letter."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name.decode(errors="surrogateescape")).encode(errors="surrogateescape")


class Search:
    """Iterating gives each folder's path below `root`, with a closing slash, and the sorted names of its images."""

    def __init__(self, source: Source, most_entries: int | None = None) -> None:
        """`most_entries` limits how much of each folder is looked at."""
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise DataError(f"{source!r} is not a source of images. Give one folder, glob or file.")
        path = user_path(source)
        self.root, parts = split_existing(path)
        if parts and not (self.root.is_dir() and any(map(glob.has_magic, parts))):
            names = os.listdir(self.root) if self.root.is_dir() else []
            raise DataError(f"{path}: there is no such file or folder.{did_you_mean(parts[0], names)}")
        self._file = None if self.root.is_dir() else os.fsencode(path.name)
        self.root = self.root.parent if self._file else self.root
        self._parts, self._most_entries = parts, most_entries
        #: How many entries were left out, and the first few of them.
        self.ignored = 0
        self.examples: list[str] = []

    def __iter__(self) -> Iterator[tuple[bytes, list[bytes]]]:
        root = os.fsencode(self.root)
        try:
            if not self._file:
                yield from self._below(root, b"", self._onward({0}), ())
            elif os.path.isfile(path := os.path.join(root, self._file)) and (_is_named(path) or _starts_right(path)):
                yield b"", [self._file]
            else:
                self._ignore([self._file])
        except OSError as error:
            place = os.fsdecode(error.filename or root)
            raise DataError(f"{place} cannot be read ({error.strerror}). Repair it, or move it away.") from None

    def _below(
        self, folder: bytes, prefix: bytes, places: set[int], above: tuple[Path, ...]
    ) -> Iterator[tuple[bytes, list[bytes]]]:
        real = Path(os.fsdecode(os.path.realpath(folder)))
        if any(earlier.is_relative_to(real) for earlier in above):  # a link back up
            self._ignore([prefix])
            return
        images, folders, others = self._entries(folder, places)
        self._ignore([prefix + name for name in others] if images or folders or others or not prefix else [prefix])
        yield prefix, _in_order(images)
        for name in _in_order(folders):
            inner = os.path.join(folder, name)
            yield from self._below(inner, prefix + name + b"/", self._after(places, name), (*above, real))

    def _entries(self, folder: bytes, places: set[int]) -> tuple[list[bytes], list[bytes], list[bytes]]:
        """Images, folders and the rest. An image's name and the listing's own types spare a call for each file."""
        images: list[bytes] = []
        folders: list[bytes] = []
        others: list[bytes] = []
        end = len(self._parts)
        takes_all = end in places
        with os.scandir(folder) as entries:
            for entry in itertools.islice(entries, self._most_entries):
                name = entry.name
                if not takes_all and end not in (after := self._after(places, name)) and not (after and entry.is_dir()):
                    continue
                if name.startswith(b"."):
                    others.append(name)
                elif _is_named(name) and (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
                    images.append(name)
                elif entry.is_dir():
                    (others if name.lower() in _SYSTEM_FOLDERS else folders).append(name)
                elif entry.is_file():
                    (images if _starts_right(entry.path) else others).append(name)
                else:
                    entry.stat()  # fails for a link to nothing, which may have been a whole class
                    others.append(name)
        return images, folders, others

    def _after(self, places: set[int], name: bytes) -> set[int]:
        """The parts of the glob that may come next, after `name`. Its end takes everything below.

        glob.glob would follow a loop of links, and make a string for every match.
        """
        if len(self._parts) in places:
            return places
        text = os.fsdecode(name)
        matched = (place for place in places if fnmatch.fnmatchcase(text, self._parts[place]))
        return self._onward({place + (self._parts[place] != "**") for place in matched})

    def _onward(self, places: set[int]) -> set[int]:
        """`**` may stand for no folder at all."""
        for place, part in enumerate(self._parts):
            if part == "**" and place in places:
                places.add(place + 1)
        return places

    def _ignore(self, names: list[bytes]) -> None:
        self.ignored += len(names)
        self.examples += map(os.fsdecode, sorted(names)[: _EXAMPLES - len(self.examples)])


def _is_named(name: bytes) -> bool:
    _, dot, suffix = name.rpartition(b".")
    return bool(dot) and suffix.lower() in _IMAGE_SUFFIXES


def _starts_right(path: bytes) -> bool:
    with open(path, "rb", buffering=0) as file:
        return bool(_IMAGE_START.match(file.read(256)))


def _in_order(names: list[bytes]) -> list[bytes]:
    names.sort()
    if not all(map(bytes.isascii, names)):
        names.sort(key=portable)
    return names
