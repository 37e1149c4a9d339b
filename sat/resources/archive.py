"""Unpacking the checkpoint in a zip archive that is not trusted."""

import io
import os
import shutil
import stat
import zipfile
import zlib
from pathlib import Path

from sat.errors import listing
from sat.resources.disk import require_space
from sat.resources.layouts import CONFIGS

MAX_ENTRIES = 100_000
MAX_DEPTH = 32
MAX_TABLE_BYTES = 64 << 20
# Weights barely compress, but a small checkpoint full of zeros does, hence the floor.
MAX_EXPANSION = 100
EXPANSION_FLOOR = 1 << 30

_Parts = tuple[str, ...]


class BadArchiveError(Exception):
    """What is wrong with an archive, as a clause. The caller knows where it came from."""


class _BoundedReader(io.BufferedReader):
    """zipfile reads the table of entries in one piece before they can be counted, so that read is limited."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_TABLE_BYTES:
            raise BadArchiveError(f"its table of entries is over the limit of {MAX_TABLE_BYTES >> 20} MiB")
        return super().read(size)


def check_start(head: bytes) -> None:
    """Refuse a file whose first bytes are not those of a zip archive."""
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise BadArchiveError("it is an HTML or XML page, not a zip archive (a dead link or a login page?)")
    if not b"PK".startswith(head[:2]):
        raise BadArchiveError(f"it is not a zip archive (it starts with {head[:4]!r})")


def unpack(path: Path, folder: Path, label: str) -> None:
    """Write the archive's checkpoint into the new `folder`. Nothing is written until every entry has been checked."""
    try:
        with _BoundedReader(io.FileIO(path)) as file, zipfile.ZipFile(file) as archive:
            members = _checkpoint(_members(archive))
            size, packed = sum(info.file_size for info in members.values()), path.stat().st_size
            if size > max(EXPANSION_FLOOR, MAX_EXPANSION * packed):
                raise BadArchiveError(
                    f"its {packed:,} bytes expand to {size:,}, over the limit of {MAX_EXPANSION} times its size"
                )
            require_space(folder.parent, size, f"Unpacking {label}")
            for parts, info in members.items():
                _extract(archive, info, folder.joinpath(*parts))
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OverflowError) as error:
        raise BadArchiveError(f"the zip archive is truncated or damaged ({error})") from None


def _members(archive: zipfile.ZipFile) -> dict[_Parts, zipfile.ZipInfo]:
    """The archive's files by path, less folders and clutter."""
    entries = archive.infolist()
    if len(entries) > MAX_ENTRIES:
        raise BadArchiveError(f"it has {len(entries):,} entries, over the limit of {MAX_ENTRIES:,}")
    members: dict[_Parts, zipfile.ZipInfo] = {}
    for info in entries:
        name = info.filename.replace("\\", "/")  # as some Windows tools write them
        parts = tuple(part for part in name.split("/") if part not in ("", "."))
        if name.startswith("/") or any(part == ".." or ":" in part for part in parts):
            raise BadArchiveError(f"its entry {info.filename!r} could reach outside the model's folder")
        if not parts or name.endswith("/") or _is_clutter(parts):
            continue
        if fault := _fault(info, parts) or ("appears twice" if parts in members else None):
            raise BadArchiveError(f"its entry {info.filename!r} {fault}")
        members[parts] = info
    return members


def _is_clutter(parts: _Parts) -> bool:
    return "__MACOSX" in parts or parts[-1] in (".DS_Store", "Thumbs.db") or parts[-1].startswith("._")


def _fault(info: zipfile.ZipInfo, parts: _Parts) -> str | None:
    if stat.S_IFMT(info.external_attr >> 16) not in (0, stat.S_IFREG):
        return "is a symbolic link or another special file"
    if info.flag_bits & 1:
        return "is encrypted"
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        # zipfile puts no bound on the memory that the other methods take.
        return "is compressed with a method other than deflate"
    if info.header_offset < 0:
        return "is damaged"
    if len(parts) > MAX_DEPTH:
        return f"is nested over the limit of {MAX_DEPTH} folders"
    return None


def _checkpoint(members: dict[_Parts, zipfile.ZipInfo]) -> dict[_Parts, zipfile.ZipInfo]:
    """The members that make up the checkpoint, by their path within it."""
    if any((config,) in members for config in CONFIGS):
        return members
    tops = sorted({parts[0] for parts in members if len(parts) == 2 and parts[1] in CONFIGS})
    if len(tops) > 1:
        raise BadArchiveError(f"it holds several checkpoints ({listing(tops)}) where one is expected")
    if not tops:
        found = listing("/".join(parts) for parts in members) or "nothing"
        raise BadArchiveError(
            f"it holds no checkpoint: none of {listing(CONFIGS)} is at its root or in one folder (found: {found})"
        )
    return {parts[1:]: info for parts, info in members.items() if parts[0] == tops[0] and len(parts) > 1}


def _extract(archive: zipfile.ZipFile, info: zipfile.ZipInfo, target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with archive.open(info) as packed, target.open("xb") as file:
            shutil.copyfileobj(packed, file, 1 << 20)  # stops at the declared size and checks the CRC
            file.flush()
            os.fsync(file.fileno())  # or after a power cut the rename could outlive the data
    except (FileExistsError, NotADirectoryError):
        raise BadArchiveError(f"its entry {info.filename!r} clashes with another") from None
