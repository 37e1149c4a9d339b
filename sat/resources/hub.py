"""Models on the Hugging Face hub.

Only the hub's client talks to the hub, so its proxies, tokens and certificates apply to every request. Importing it
takes longer than anything else here, so that waits until a request is really needed.
"""

import glob
import logging
import os
import re
from pathlib import Path

from huggingface_hub import constants

from sat.errors import DownloadError, ModelNotFoundError, listing, warn
from sat.resources.hub_cache import CachedRepo, is_commit
from sat.resources.layouts import NoCheckpointError, carried_files, needed_files

_GATED = "it is gated; accept its terms on its hub page, then pass token= or set HF_TOKEN"


class NotOnHubError(ModelNotFoundError):
    """The hub has no such model. The message is one line for the list of places tried."""


class HubUnreachableError(DownloadError):
    """The hub gave no usable answer. The message is one line for the list of places tried."""


class HubModel:
    """The files of one revision of a repository that a caller needs."""

    def __init__(
        self,
        name: str,
        *,
        revision: str | None,
        token: str | bool | None,
        cache_dir: str | os.PathLike[str] | None,
        weights: bool,
        tag: str | None,
    ) -> None:
        self.name, self.token, self.weights, self.tag = name, token, weights, tag
        self.cache = Path(os.path.expanduser(cache_dir or constants.HF_HUB_CACHE)).absolute()
        self.repo = CachedRepo(self.cache, name, revision or "main")
        self.label = f"the hub repository {name!r}" + (f" at revision {revision!r}" if revision else "")

    def folder(self, offline_because: str | None) -> Path:
        """The snapshot, with every needed file in it."""
        offline_because = offline_because or ("HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else None)
        if offline_because:
            if folder := self._cached(offline_because):
                return folder
            raise NotOnHubError(f"the hub cache {self.cache}: no copy, and the hub was not asked ({offline_because})")
        if is_commit(self.repo.revision) and self._is_fully_cached(self.repo.revision):  # a commit never changes
            return self.repo.snapshot(self.repo.revision)
        try:
            commit, files = self._ask()
        except (NotOnHubError, HubUnreachableError) as error:
            if not (folder := self._cached(str(error))):
                raise
            warn(f"Using the cached copy of {self.name!r}, which may be out of date; {error}.")
            return folder
        return self._complete(commit, files)

    def _is_fully_cached(self, commit: str) -> bool:
        """Whether a download of this commit would fetch nothing."""
        files = self.repo.listed(commit)
        if files is None or self._absent(commit, carried_files(files)):
            return False
        try:
            self._require_cached(commit)
        except NoCheckpointError:
            return False
        return True

    def _ask(self) -> tuple[str, list[str]]:
        """The commit that the revision names now, and its files."""
        from huggingface_hub import HfApi, errors

        place = f"the hub at {_redact(constants.ENDPOINT)}"
        try:
            info = HfApi().model_info(
                self.name, revision=self.repo.revision, token=self.token, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
        except errors.RevisionNotFoundError:
            raise NotOnHubError(f"{place}: {self.name!r} has no revision {self.repo.revision!r}") from None
        except errors.GatedRepoError:
            raise NotOnHubError(f"{place}: {_GATED}") from None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status in (401, 403, 404):  # the hub does not tell a missing repository from a private one
                raise NotOnHubError(
                    f"{place}: no such repository, or a private one that needs token= or HF_TOKEN (HTTP {status})"
                ) from None
            raise HubUnreachableError(f"{place}: it answered HTTP {status}") from None
        except errors.LocalTokenNotFoundError:
            raise DownloadError("token=True needs a saved token. Run `hf auth login`, or set HF_TOKEN.") from None
        except Exception as error:  # the client's transport errors share no base class with ours or Python's
            raise HubUnreachableError(f"{place}: no usable answer ({self._cause(error)})") from None
        if not info.sha or not is_commit(info.sha) or info.siblings is None:
            raise HubUnreachableError(f"{place}: its answer has no commit or no list of files")
        return info.sha, sorted(sibling.rfilename for sibling in info.siblings)

    def _complete(self, commit: str, files: list[str]) -> Path:
        """Fetch what the snapshot of `commit` lacks. `files` are all that the commit has."""
        snapshot = self.repo.snapshot(commit)

        def fetch(filename: str) -> Path:
            self._download(commit, [filename])
            return snapshot / filename

        try:
            needed = needed_files(files, fetch, label=self.label, weights=self.weights, tag=self.tag)
        except NoCheckpointError as error:
            raise NotOnHubError(str(error)) from None
        try:
            self._download(commit, needed)
        finally:
            if snapshot.is_dir():  # the hub's tools call a repository without snapshots corrupt
                self.repo.remember_files(commit, files)
        try:
            self._download(commit, carried_files(files))
        except DownloadError as error:  # as with a read-only cache, or a mirror that serves only some files
            warn(f"Using {self.name!r} without some files that it does not need to run. {error}")
        self.repo.remember_commit(commit)  # last, so that an interrupted update leaves the old copy in use offline
        return snapshot

    def _download(self, commit: str, filenames: list[str]) -> None:
        absent = self._absent(commit, filenames)
        if not absent:
            return
        from huggingface_hub import errors, snapshot_download

        patterns = [glob.escape(filename) for filename in absent]
        cause = "the hub did not send it"  # the client returns a partial snapshot when it cannot list the commit
        try:
            snapshot_download(
                self.name, revision=commit, allow_patterns=patterns, cache_dir=self.cache, token=self.token
            )
        except errors.GatedRepoError:
            raise DownloadError(f"Cannot download {listing(absent)} from {self.label}: {_GATED}.") from None
        except Exception as error:
            cause = self._cause(error)
        if absent := self._absent(commit, absent):
            raise DownloadError(
                f"Cannot download {listing(absent)} from {self.label} into {self.cache}: {cause}. "
                "Check the network, the token and the disk, then run it again; finished files are kept."
            )

    def _absent(self, commit: str, filenames: list[str]) -> list[str]:
        return [filename for filename in filenames if not (self.repo.snapshot(commit) / filename).is_file()]

    def _cached(self, why: str) -> Path | None:
        """The cached snapshot if the model can run from it, None if there is none."""
        commit = self.repo.commit()
        if commit is None or not self.repo.present(commit):
            return None
        snapshot = self.repo.snapshot(commit)
        try:
            self._require_cached(commit)
        except NoCheckpointError as error:
            raise DownloadError(
                f"{snapshot} is incomplete: {error}. The rest cannot be fetched now ({why}). "
                "Run it once with access to the hub."
            ) from None
        return snapshot

    def _require_cached(self, commit: str) -> None:
        """Raise NoCheckpointError unless every needed file is on disk."""
        label = f"the cached copy of {self.name!r}"

        def require(*filenames: str) -> Path:
            if absent := self._absent(commit, list(filenames)):
                raise NoCheckpointError(f"{label} lacks {listing(absent)}")
            return self.repo.snapshot(commit) / filenames[0]

        # Of a snapshot that another library fetched, only what is on disk is known.
        files = self.repo.listed(commit) or self.repo.present(commit)
        require(*needed_files(files, require, label=label, weights=self.weights, tag=self.tag))

    def _cause(self, error: BaseException) -> str:
        """One line about an error of the client, whose messages can quote signed URLs and headers."""
        if isinstance(error, FileNotFoundError) and error.__cause__:  # "not in the cache" hides why
            error = error.__cause__
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return f"HTTP {status}"
        text = _redact(str(error).strip().partition("\n")[0]).rstrip(".")
        return f"{type(error).__name__}: {text}"


def _redact(text: str) -> str:
    """Drop the credentials and queries of URLs, and a quoted Authorization header."""
    return re.sub(r"(?<=://)[^/\s]*@|\?\S+|(?<=Bearer ).*", "", text)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = _redact(record.getMessage()), ()
    return True


# The client logs a whole signed URL when it retries.
for _module in ("file_download", "utils._http"):
    logging.getLogger(f"huggingface_hub.{_module}").addFilter(_redact_record)
