"""The entries of SAT_HOME, and the record of where each came from."""

import json
import os
from pathlib import Path

from sat.errors import ConfigError, DownloadError
from sat.files import read_json_or_empty, write_json
from sat.resources.source import Source

RECORD = ".sat-download.json"
_VERSION = 1


def home_folder(home_path: str | os.PathLike[str] | None) -> Path:
    return Path(os.path.expanduser(home_path or os.environ.get("SAT_HOME") or "~/.sat_models")).absolute()


def is_downloaded(entry: Path) -> bool:
    return os.path.isfile(entry / RECORD)


def is_entry(entry: Path) -> bool:
    """Whether a folder is a model, rather than empty or just the 'org' of downloads named 'org/name'."""
    return os.path.isdir(entry) and not all(is_downloaded(child) for child in entry.iterdir())


def write_record(folder: Path, source: Source, sha256: str) -> None:
    record = {"version": _VERSION, "url": source.url, "query_digest": source.query_digest, "sha256": sha256}
    write_json(record, folder / RECORD)


def check_origin(entry: Path, source: Source | None, sha256: str | None) -> None:
    """Refuse an entry that was downloaded from something other than what is now asked for."""
    sha256 = source.sha256 if source else sha256
    if not (source or sha256) or not is_downloaded(entry):
        return
    fix = f"Use another name, or delete {entry} to download it again."
    record = read_json_or_empty(entry / RECORD)
    if record.get("version") != _VERSION:
        raise DownloadError(f"{entry / RECORD} is damaged or was written by a newer version of sat. {fix}")
    if sha256:  # The digest settles it: the same bytes from a mirror are the same model.
        if record.get("sha256") != sha256:
            raise ConfigError(f"{entry} came from an archive with sha256 {record.get('sha256')}, not {sha256}. {fix}")
    elif source and (record.get("url"), record.get("query_digest")) != (source.url, source.query_digest):
        asked = source.url if source.url != record.get("url") else "that address with another query string"
        raise ConfigError(
            f"{entry} was downloaded from {record.get('url')}, but is now asked for from {asked}. {fix} "
            "If both URLs serve the same archive, pass its sha256= too."
        )
