"""From the URL of an archive to an entry of SAT_HOME, whole or not at all."""

import contextlib
import hashlib
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from sat.errors import DownloadError, SatError
from sat.resources.archive import BadArchiveError, check_start, unpack
from sat.resources.home import check_origin, is_downloaded, is_entry, write_record
from sat.resources.source import Source
from sat.resources.transfer import Transfer


def download(source: Source, home: Path, name: str) -> Path:
    """Make `<home>/<name>` from the archive at `source`, unless another process does so first."""
    entry = home / name
    # Inside home, so that the final rename stays on one file system. No name starts with "." or holds "--".
    work = home / ".downloads" / name.replace("/", "--")
    try:
        with _locked(work.with_name(f".{work.name}.lock"), name):
            if is_entry(entry):
                check_origin(entry, source, None)
            else:
                _check_vacant(entry, home)
                _install(source, work, entry)
    except SatError:
        raise
    except OSError as error:
        raise DownloadError(
            f"Cannot save {source.url} under {home}: {error}. Point SAT_HOME or home_path= at a writable folder "
            "with free space."
        ) from error
    return entry


@contextlib.contextmanager
def _locked(path: Path, name: str) -> Iterator[None]:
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


def _check_vacant(entry: Path, home: Path) -> None:
    if entry.parent != home and is_downloaded(entry.parent):
        raise DownloadError(f"{entry} would lie inside the model {entry.parent}. Use another name.")
    if entry.exists() and (not entry.is_dir() or any(entry.iterdir())):
        raise DownloadError(f"{entry} exists and is not a model. Move it away, or use another name.")


def _install(source: Source, work: Path, entry: Path) -> None:
    staged = work / "unpacked"
    transfer = Transfer(source, work / "archive.part", check_start)
    shutil.rmtree(staged, ignore_errors=True)  # left by a run that was killed
    for draft in work.glob(".*"):
        draft.unlink()
    work.mkdir(exist_ok=True)
    try:
        transfer.run()
        with transfer.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if source.sha256 and digest != source.sha256:
            raise BadArchiveError(f"its sha256 is {digest}, not the expected {source.sha256}")
        unpack(transfer.path, staged, source.url)
        write_record(staged, source, digest)
        entry.parent.mkdir(exist_ok=True)
        transfer.discard()  # before the rename, because once the entry exists nobody comes back to tidy up
        if entry.exists():
            entry.rmdir()  # empty; Windows does not rename over a folder
        staged.rename(entry)
    except BadArchiveError as error:
        transfer.discard()
        raise DownloadError(
            f"Cannot use the file at {source.url}: {error}. Nothing was kept. Check that the URL is a direct link to "
            "the right zipped checkpoint, then run it again."
        ) from None
    finally:
        shutil.rmtree(staged, ignore_errors=True)
        with contextlib.suppress(OSError):
            work.rmdir()  # stays if it holds a part to resume from
