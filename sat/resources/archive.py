"""Installs a zipped checkpoint from a URL as the folder `<SAT_HOME>/<name>`, completely or not at all.

The archive is downloaded and unpacked under `<SAT_HOME>/.downloads`, and one rename then puts it in place. It is not
trusted: its paths, sizes and number of entries are checked before anything is extracted.
"""

import contextlib
import hashlib
import io
import os
import shutil
import stat
import sys
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from sat.errors import ConfigError, DownloadError, SatError, listing
from sat.files import read_json_or_empty, write_json
from sat.resources.urls import ArchiveUrl

#: A folder is a checkpoint if it has one of these files.
CONFIGS = ("model_config.json", "config.json", "adapter_config.json")
#: The file in an installed folder that records which URL and digest it came from.
RECORD = ".sat-download.json"
_RECORD_VERSION = 1

MAX_ENTRIES = 100_000
MAX_DEPTH = 32
MAX_TABLE_BYTES = 64 << 20
# An archive may expand to this many times its size, or to the floor: a small checkpoint full of zeros compresses well.
MAX_EXPANSION = 100
EXPANSION_FLOOR = 1 << 30

_Parts = tuple[str, ...]


class BadArchiveError(Exception):
    """An archive cannot be used. The message is a clause, which the caller completes with the archive's URL."""


def install(source: ArchiveUrl, home: Path, name: str) -> Path:
    """Download the archive at `source`, unpack it as `<home>/<name>`, and return that folder.

    Processes that ask for the same name take turns under a file lock, so only the first downloads it.
    """
    folder = home / name
    # This is inside home so that the final rename stays on one file system. No model name has "--" or starts with ".".
    work = home / ".downloads" / name.replace("/", "--")
    try:
        with _locked(work.with_name(f".{work.name}.lock"), name):
            if holds_model(folder):
                check_origin(folder, source, None)
            else:
                _check_vacant(folder, home)
                _download_and_unpack(source, work, folder)
    except SatError:
        raise
    except OSError as error:
        raise DownloadError(
            f"Cannot save {source.url} under {home}: {error}. Point SAT_HOME or home_path= at a writable folder "
            "with free space."
        ) from error
    return folder


@contextlib.contextmanager
def _locked(path: Path, name: str) -> Iterator[None]:
    """Hold the file lock at `path`. If that takes a while, tell a user at a terminal why."""
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(timeout=2)
    except Timeout:
        if sys.stderr is not None and sys.stderr.isatty():
            print(f"Waiting for another process to download {name}", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _check_vacant(folder: Path, home: Path) -> None:
    """Raise if installing a model as `folder` would replace other files, or put it inside another model."""
    if folder.parent != home and is_downloaded(folder.parent):
        raise DownloadError(f"{folder} would lie inside the model {folder.parent}. Use another name.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DownloadError(f"{folder} exists and is not a model. Move it away, or use another name.")


def _download_and_unpack(source: ArchiveUrl, work: Path, folder: Path) -> None:
    from sat.resources.download import Download

    staged = work / "unpacked"
    download = Download(source, work / "archive.part", _check_zip_signature)
    shutil.rmtree(staged, ignore_errors=True)  # left by a run that was killed
    for temporary in work.glob(".*"):
        temporary.unlink()
    work.mkdir(exist_ok=True)
    try:
        download.run()
        with download.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if source.sha256 and digest != source.sha256:
            raise BadArchiveError(f"its sha256 is {digest}, not the expected {source.sha256}")
        unpack(download.path, staged, source.url)
        write_record(staged, source, digest)
        folder.parent.mkdir(exist_ok=True)
        download.discard()  # before the rename, because once the folder exists nobody comes back to tidy up
        if folder.exists():
            folder.rmdir()  # it is empty, but Windows cannot rename over a folder
        staged.rename(folder)
    except BadArchiveError as error:
        download.discard()
        raise DownloadError(
            f"Cannot use the file at {source.url}: {error}. Nothing was kept. Check that the URL is a direct link to "
            "the right zipped checkpoint, then run it again."
        ) from None
    finally:
        shutil.rmtree(staged, ignore_errors=True)
        with contextlib.suppress(OSError):
            work.rmdir()  # stays if it holds a part to resume from


def is_downloaded(folder: Path) -> bool:
    """Return whether sat installed this folder from an archive, as opposed to the user putting it there."""
    return os.path.isfile(folder / RECORD)


def holds_model(folder: Path) -> bool:
    """Return whether a folder in SAT_HOME is a model, and not empty or only the `org` of downloads named `org/name`."""
    return os.path.isdir(folder) and not all(is_downloaded(child) for child in folder.iterdir())


def write_record(folder: Path, source: ArchiveUrl, sha256: str) -> None:
    """Record in an unpacked folder which archive it came from. No secret of the URL is stored."""
    record = {"version": _RECORD_VERSION, "url": source.url, "query_digest": source.query_digest, "sha256": sha256}
    write_json(record, folder / RECORD)


def check_origin(folder: Path, source: ArchiveUrl | None, sha256: str | None) -> None:
    """Raise if `folder` was downloaded from another URL, or had another digest, than is now asked for."""
    if source:
        sha256 = source.sha256
    if not (source or sha256) or not is_downloaded(folder):
        return
    fix = f"Use another name, or delete {folder} to download it again."
    record = read_json_or_empty(folder / RECORD)
    if record.get("version") != _RECORD_VERSION:
        raise DownloadError(f"{folder / RECORD} is damaged or was written by a newer version of sat. {fix}")
    if sha256:  # The digest settles it: the same bytes from a mirror are the same model.
        if record.get("sha256") != sha256:
            raise ConfigError(f"{folder} came from an archive with sha256 {record.get('sha256')}, not {sha256}. {fix}")
    elif source and (record.get("url"), record.get("query_digest")) != (source.url, source.query_digest):
        asked = source.url if source.url != record.get("url") else "that address with another query string"
        raise ConfigError(
            f"{folder} was downloaded from {record.get('url')}, but is now asked for from {asked}. {fix} "
            "If both URLs serve the same archive, pass its sha256= too."
        )


class _BoundedReader(io.BufferedReader):
    """A file that refuses a huge read, since zipfile loads the whole table of entries before it can be counted."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_TABLE_BYTES:
            raise BadArchiveError(f"its table of entries is over the limit of {MAX_TABLE_BYTES >> 20} MiB")
        return super().read(size)


def _check_zip_signature(head: bytes) -> None:
    """Raise if a file that starts with the bytes `head` cannot be a zip archive."""
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise BadArchiveError("it is an HTML or XML page, not a zip archive (a dead link or a login page?)")
    if not b"PK".startswith(head[:2]):
        raise BadArchiveError(f"it is not a zip archive (it starts with {head[:4]!r})")


def unpack(path: Path, folder: Path, label: str) -> None:
    """Extract the checkpoint in the zip file `path` into the new `folder`. `label` names the archive in errors.

    Nothing is written until every entry has been checked.
    """
    from sat.resources.download import require_space

    try:
        with _BoundedReader(io.FileIO(path)) as file, zipfile.ZipFile(file) as archive:
            members = _checkpoint_members(_members(archive))
            size = sum(info.file_size for info in members.values())
            packed = path.stat().st_size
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
    """Return the archive's files by path, without folders and desktop clutter. An unsafe entry is an error."""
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
        fault = "appears twice" if parts in members else _why_refused(info, parts)
        if fault:
            raise BadArchiveError(f"its entry {info.filename!r} {fault}")
        members[parts] = info
    return members


def _is_clutter(parts: _Parts) -> bool:
    return "__MACOSX" in parts or parts[-1] in (".DS_Store", "Thumbs.db") or parts[-1].startswith("._")


def _why_refused(info: zipfile.ZipInfo, parts: _Parts) -> str | None:
    """Return the reason why a zip entry cannot be extracted safely, or None if it can."""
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


def _checkpoint_members(members: dict[_Parts, zipfile.ZipInfo]) -> dict[_Parts, zipfile.ZipInfo]:
    """Find the checkpoint at the archive's root or in one folder, and return its files by their path within it."""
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
            os.fsync(file.fileno())  # otherwise a power cut could keep the rename and lose the data
    except (FileExistsError, NotADirectoryError):
        raise BadArchiveError(f"its entry {info.filename!r} clashes with another") from None
