"""Downloads models from the Hugging Face hub, into the cache that transformers also uses.

`snapshot_download` does the transfers, so huggingface_hub's proxies, tokens and certificates apply. This module
chooses the files (one weight format, and never code), and decides whether a cached copy is complete. It reads the
cache by its documented layout, and asks whether that is up to date with one plain request, because importing the hub's
client takes longer than opening a cached model.
"""

import contextlib
import glob
import http.client
import json
import logging
import os
import re
import sys
import urllib.parse
import urllib.request
from collections.abc import Callable, Collection
from pathlib import Path

from huggingface_hub import constants

from sat.companions import GENERATION_CONFIG, TOKENIZER_FILES, kind_of
from sat.errors import ConfigError, DownloadError, ModelNotFoundError, listing, warn
from sat.files import read_json_or_empty, read_text, user_path, write_json, write_text
from sat.resources.archive import CONFIGS

#: The weights files of a model and of an adapter. Of each pair, only the first that exists is fetched.
_WEIGHTS = (("model.safetensors", "pytorch_model.bin"), ("adapter_model.safetensors", "adapter_model.bin"))
#: A cached copy that lacks one of these would silently tokenize, preprocess or generate differently.
_REQUIRED_COMPANIONS = (GENERATION_CONFIG, "preprocessor_config.json", *TOKENIZER_FILES)
_ITERATION_FILES = ("manifest.json", "model_config.json", "checksums.json")
_SHARD = re.compile(r"(?P<tag>\w[\w.-]*)/mp_rank_\d+_model_states\.(safetensors|pt)")
_FROZEN_FILE = re.compile(r"frozen/\w[\w.-]*\.safetensors")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_QUICK_CHECK_SECONDS = 2
_GATED = "it is gated; accept its terms on its hub page, then pass token= or set HF_TOKEN"


class NotOnHubError(ModelNotFoundError):
    """The hub has no such model, or not all of it. The message is one line for the list of places tried."""


class HubUnreachableError(DownloadError):
    """The hub gave no usable answer. The message is one line for the list of places tried."""


class HubModel:
    """One revision of a hub repository, and its copy in the cache. The arguments are those of `locate`."""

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
        if revision and re.search(r"[\\:\s]|\.\.|^/", revision):  # git forbids these too, and it becomes a path here
            raise ConfigError(f"revision={revision!r} is not a branch, a tag or a commit hash.")
        self.name = name
        self.revision = revision or "main"
        self.token = token
        self.weights = weights
        self.tag = tag
        self.cache = user_path(cache_dir or constants.HF_HUB_CACHE).absolute()
        self.repo = self.cache / f"models--{name.replace('/', '--')}"
        self.label = f"the hub repository {name!r}" + (f" at revision {revision!r}" if revision else "")

    def folder(self, offline_because: str | None) -> Path:
        """Return the cache's snapshot folder with every required file in it, downloading those that it lacks.

        `offline_because` names the option that forbids using the network, if there is one.
        """
        if not offline_because and constants.HF_HUB_OFFLINE:
            offline_because = "HF_HUB_OFFLINE is set"
        if offline_because:
            if folder := self._cached_folder(offline_because):
                return folder
            raise NotOnHubError(f"the hub cache {self.cache}: no copy, and the hub was not asked ({offline_because})")
        cached = self._cached_commit()
        if cached and self._is_fully_cached(cached) and (cached == self.revision or self._is_still_at(cached)):
            return self._snapshot(cached)
        try:
            commit, files = self._ask_hub()
        except (NotOnHubError, HubUnreachableError) as error:
            folder = self._cached_folder(str(error))
            if folder is None:
                raise
            warn(f"Using the cached copy of {self.name!r}, which may be out of date; {error}.")
            return folder
        return self._update(commit, files)

    def _is_still_at(self, commit: str) -> bool:
        """Return whether the hub confirms, to a request without a token, that the revision points to `commit`.

        After any other outcome the hub's client is asked, which knows about tokens and explains failures. It alone is
        asked if the program may have configured it, or if a proxy is set that only it would use.
        """
        if self.token or "huggingface_hub.utils._http" in sys.modules or "all" in urllib.request.getproxies():
            return False
        revision = urllib.parse.quote(self.revision, safe="")
        url = f"{constants.ENDPOINT}/api/models/{self.name}/revision/{revision}"
        try:
            with urllib.request.urlopen(url, timeout=min(_QUICK_CHECK_SECONDS, constants.HF_HUB_ETAG_TIMEOUT)) as reply:
                answer = json.load(reply)
        except (OSError, ValueError, http.client.HTTPException):
            return False
        return isinstance(answer, dict) and answer.get("sha") == commit

    def _ask_hub(self) -> tuple[str, list[str]]:
        """Return the commit that the revision points to now, and the names of all its files."""
        from huggingface_hub import HfApi, errors

        place = f"the hub at {_redact(constants.ENDPOINT)}"
        try:
            info = HfApi().model_info(
                self.name, revision=self.revision, token=self.token, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
        except errors.RevisionNotFoundError:
            raise NotOnHubError(f"{place}: {self.name!r} has no revision {self.revision!r}") from None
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
        except Exception as error:  # the client's transport errors have no common base class
            raise HubUnreachableError(f"{place}: no usable answer ({describe_error(error)})") from None
        if not info.sha or not _COMMIT.fullmatch(info.sha) or info.siblings is None:
            raise HubUnreachableError(f"{place}: its answer has no commit or no list of files")
        return info.sha, sorted(sibling.rfilename for sibling in info.siblings)

    def _update(self, commit: str, files: list[str]) -> Path:
        """Download whatever the snapshot of `commit` lacks, and return its folder. `files` are all the commit's."""
        snapshot = self._snapshot(commit)

        def fetch(filename: str) -> Path:
            self._download(commit, [filename])
            return snapshot / filename

        required = _Selection(files, fetch, self.label).required(self.weights, self.tag)
        try:
            self._download(commit, required)
        finally:
            # The hub's tools call a repository without snapshots corrupt, so write nothing into one.
            if snapshot.is_dir() and self._recorded_files(commit) != files:
                with contextlib.suppress(OSError):  # a full cache may be read-only
                    write_json({"files": files}, self._record_path(commit))
        try:
            self._download(commit, _optional_files(files))
        except DownloadError as error:  # as with a read-only cache, or a mirror that serves only some files
            warn(f"Using {self.name!r} without some files that it does not need to run. {error}")
        if self._cached_commit() != commit:  # last, so that an interrupted update leaves the old copy in use offline
            with contextlib.suppress(OSError):
                write_text(self.repo / "refs" / self.revision, commit)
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
            cause = describe_error(error)
        if absent := self._absent(commit, absent):
            raise DownloadError(
                f"Cannot download {listing(absent)} from {self.label} into {self.cache}: {cause}. "
                "Check the network, the token and the disk, then run it again; finished files are kept."
            )

    def _cached_folder(self, why_offline: str) -> Path | None:
        """Return the cached snapshot of the revision, or None if there is none. An incomplete one is an error."""
        commit = self._cached_commit()
        if commit is None or not self._files_on_disk(commit):
            return None
        try:
            self._check_cached(commit)
        except NotOnHubError as error:
            raise DownloadError(
                f"{self._snapshot(commit)} is incomplete: {error}. The rest cannot be fetched now ({why_offline}). "
                "Run it once with access to the hub."
            ) from None
        return self._snapshot(commit)

    def _is_fully_cached(self, commit: str) -> bool:
        """Return whether downloading this commit would fetch nothing, not even an optional file."""
        files = self._recorded_files(commit)
        if not files or self._absent(commit, _optional_files(files)):
            return False
        try:
            self._check_cached(commit)
        except NotOnHubError:
            return False
        return True

    def _check_cached(self, commit: str) -> None:
        """Raise a `NotOnHubError` unless every required file of the commit is in the cache."""
        label = f"the cached copy of {self.name!r}"

        def require(*filenames: str) -> Path:
            if absent := self._absent(commit, filenames):
                raise NotOnHubError(f"{label} lacks {listing(absent)}")
            return self._snapshot(commit) / filenames[0]

        # For a snapshot that another library fetched, only the files on disk are known.
        files = self._recorded_files(commit) or self._files_on_disk(commit)
        require(*_Selection(files, require, label).required(self.weights, self.tag))

    def _cached_commit(self) -> str | None:
        """Return the commit that the revision pointed to when it was last fetched."""
        commit = self.revision
        if not _COMMIT.fullmatch(commit):
            with contextlib.suppress(OSError, ValueError):
                commit = read_text(self.repo / "refs" / self.revision).strip()
        return commit if _COMMIT.fullmatch(commit) else None

    def _recorded_files(self, commit: str) -> list[str]:
        """Return the commit's files as sat last saw them on the hub, or [] if it never did.

        Offline, this tells a file that was never downloaded from one that the model does not have.
        """
        files = read_json_or_empty(self._record_path(commit)).get("files")
        return [str(name) for name in files] if isinstance(files, list) else []

    def _files_on_disk(self, commit: str) -> list[str]:
        root = self._snapshot(commit)
        return [path.relative_to(root).as_posix() for path in [*root.glob("*"), *root.glob("*/*")] if path.is_file()]

    def _absent(self, commit: str, filenames: Collection[str]) -> list[str]:
        return [filename for filename in filenames if not (self._snapshot(commit) / filename).is_file()]

    def _snapshot(self, commit: str) -> Path:
        return self.repo / "snapshots" / commit

    def _record_path(self, commit: str) -> Path:
        return self.repo / ".sat" / f"{commit}.json"


class _Selection:
    """Chooses, from all the `files` of a repository, those without which its model cannot be loaded.

    `fetch` returns the local path of a file that names others, such as an index. `label` names the source in errors.
    """

    def __init__(self, files: Collection[str], fetch: Callable[[str], Path], label: str) -> None:
        self.files = files
        self.fetch = fetch
        self.label = label

    def required(self, weights: bool, tag: str | None) -> list[str]:
        """Return the required files, small ones first. `weights` and `tag` are as in `locate`."""
        companions = self._existing(*_REQUIRED_COMPANIONS)
        tags = sorted({match["tag"] for match in map(_SHARD.fullmatch, self.files) if match})
        if "model_config.json" in self.files and (tags or "latest" in self.files or "config.json" not in self.files):
            return [*companions, *self._sat_layout(tags, weights, tag)]
        if tag is not None:
            raise ConfigError(
                f"{self.label} has no iteration folders, so {tag!r} cannot be chosen. Did you mean revision=?"
            )
        configs = self._existing("config.json", "adapter_config.json")
        if not configs and (weights or not companions):  # a tokenizer alone will do when no weights are wanted
            raise NotOnHubError(f"{self.label} has none of {listing(CONFIGS)} at its root")
        small = [*companions, *configs, *self._existing("sat_adapter.json")]
        if not weights:
            return small
        large = [name for choices in _WEIGHTS for name in self._first_format(choices)]
        if not large:
            raise NotOnHubError(f"{self.label} has no model.safetensors, pytorch_model.bin or other PyTorch weights")
        return small + large

    def _first_format(self, choices: tuple[str, ...]) -> list[str]:
        """Return the first of these weights files that the repository has, either whole or as an index and shards."""
        for name in choices:
            if name in self.files:
                return [name]
            if f"{name}.index.json" in self.files:
                return [f"{name}.index.json", *self._indexed_shards(f"{name}.index.json", Path(name).suffix)]
        return []

    def _indexed_shards(self, index: str, suffix: str) -> list[str]:
        weight_map = read_json_or_empty(self.fetch(index)).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise DownloadError(f"{index} in {self.label} is damaged: it has no weight_map. Try another revision=.")
        shards = sorted({str(shard) for shard in weight_map.values()})
        if odd := [repr(shard) for shard in shards if re.search(r"[/\\:]", shard) or not shard.endswith(suffix)]:
            raise DownloadError(
                f"{index} in {self.label} names {listing(odd)}, but shards must be {suffix} files beside it. "
                "Try another revision=."
            )
        return self._all_exist(shards, named_by=index)

    def _sat_layout(self, tags: list[str], weights: bool, tag: str | None) -> list[str]:
        """Return the files of one iteration of a repository in SAT's layout, whose iterations are `tags`."""
        required = self._existing("model_config.json", "latest", "best.json")
        if tag is None and "latest" in self.files:
            tag = read_text(self.fetch("latest")).strip()
            best = read_json_or_empty(self.fetch("best.json")) if "best.json" in self.files else {}
            if best.get("format") == "sat-best" and str(best.get("latest")) == tag:  # a run opens as its best step
                tag = str(best.get("step"))
        elif tag is None and len(tags) == 1:
            tag = tags[0]
        if tag not in tags:  # this also keeps a hostile `latest` from naming a path
            if not weights:
                return required
            lack = "has no `latest` file" if tag is None else f"has no weights for iteration {tag[:40]!r}"
            raise NotOnHubError(f"{self.label} {lack} (iterations to choose from: {listing(tags) or 'none'})")
        required += self._existing(*(f"{tag}/{name}" for name in _ITERATION_FILES))
        if weights:
            shards = sorted(name for name in self.files if name.startswith(f"{tag}/") and _SHARD.fullmatch(name))
            required += [name for name in shards if name.endswith(".safetensors")] or shards
            required += self._frozen_files(f"{tag}/manifest.json")
        return required

    def _frozen_files(self, manifest: str) -> list[str]:
        """Return the files of frozen weights that an iteration shares with the other steps of its training run."""
        if manifest not in self.files:
            return []
        names = read_json_or_empty(self.fetch(manifest)).get("frozen_files", [])
        if not isinstance(names, list) or not all(_FROZEN_FILE.fullmatch(str(name)) for name in names):
            raise DownloadError(
                f"{manifest} in {self.label} is damaged: frozen_files must list frozen/*.safetensors. "
                "Try another revision=."
            )
        return self._all_exist(names, named_by=manifest)

    def _existing(self, *names: str) -> list[str]:
        return [name for name in names if name in self.files]

    def _all_exist(self, names: list[str], named_by: str) -> list[str]:
        if absent := [name for name in names if name not in self.files]:
            raise NotOnHubError(f"{self.label} lacks {listing(absent)}, which {named_by} names")
        return names


def _optional_files(files: Collection[str]) -> list[str]:
    """Return the files, such as the model card, that a download brings along but that a cached copy may lack."""
    return [name for name in files if kind_of(name) and name not in _REQUIRED_COMPANIONS]


def describe_error(error: BaseException, lines: int = 1) -> str:
    """Describe an error of the hub's client in one line, without the signed URLs and headers that it may quote."""
    if isinstance(error, FileNotFoundError) and error.__cause__:  # "not in the cache" hides the real cause
        error = error.__cause__
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return f"HTTP {status}"
    text = _redact(" ".join(str(error).strip().splitlines()[:lines])).rstrip(".")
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
