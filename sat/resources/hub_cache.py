"""One repository in the Hugging Face cache, read through its documented layout and without the network."""

import contextlib
import json
import re
from pathlib import Path

from sat.errors import ConfigError
from sat.files import read_json_or_empty, write_text


def is_commit(revision: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", revision) is not None


class CachedRepo:
    """`refs/<revision>` holds a commit, and `snapshots/<commit>/` those of its files that somebody fetched."""

    def __init__(self, cache: Path, name: str, revision: str) -> None:
        if re.search(r"[\\:\s]|\.\.|^/", revision):  # git forbids these too, and it becomes a path here
            raise ConfigError(f"revision={revision!r} is not a branch, a tag or a commit hash.")
        self.folder = cache / f"models--{name.replace('/', '--')}"
        self.revision = revision

    def commit(self) -> str | None:
        """What the revision meant when it was last fetched."""
        if is_commit(self.revision):
            return self.revision
        try:
            commit = (self.folder / "refs" / self.revision).read_text(errors="replace").strip()
        except OSError:
            return None
        return commit if is_commit(commit) else None

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def present(self, commit: str) -> set[str]:
        """The files on disk, less links whose blob is gone."""
        root = self.snapshot(commit)
        return {path.relative_to(root).as_posix() for path in [*root.glob("*"), *root.glob("*/*")] if path.is_file()}

    def listed(self, commit: str) -> list[str] | None:
        """All the files of a commit, if sat has seen it: offline, this tells 'not fetched' from 'does not exist'."""
        files = read_json_or_empty(self._listing_path(commit)).get("files")
        return [str(name) for name in files] if isinstance(files, list) else None

    def remember_files(self, commit: str, files: list[str]) -> None:
        if self.listed(commit) != files:
            with contextlib.suppress(OSError):  # a full cache may be read-only
                write_text(self._listing_path(commit), json.dumps({"files": files}))

    def remember_commit(self, commit: str) -> None:
        if self.commit() != commit:
            with contextlib.suppress(OSError):
                write_text(self.folder / "refs" / self.revision, commit)

    def _listing_path(self, commit: str) -> Path:
        return self.folder / ".sat" / f"{commit}.json"
