"""The order in which a model is looked for."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from sat.errors import ConfigError, DownloadError, ModelNotFoundError, warn
from sat.resources import urls
from sat.resources.home import check_origin, home_folder, is_downloaded, is_entry
from sat.resources.names import existing_folder, is_model_name, missing_path, suggestion
from sat.resources.source import Source, parse_digest, under


def locate(
    name: str | os.PathLike[str],
    *,
    home_path: str | os.PathLike[str] | None = None,
    url: str | None = None,
    sha256: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    weights: bool = True,
    tag: str | int | None = None,
) -> Path:
    """The absolute path of the folder that holds a model, downloaded first if need be.

    The order is: an existing folder; `<home_path or $SAT_HOME or ~/.sat_models>/<name>`; `url` or `MODEL_URLS[name]`;
    `$SAT_URL/<name>.zip`; the Hugging Face hub.

    Args:
        url: A zip archive, or "local" never to download.
        sha256: The digest that the archive must have.
        revision, token, cache_dir: As in huggingface_hub.
        local_files_only: Use what is on disk, in SAT_HOME or in the hub's cache.
        weights: False leaves the weight files on the hub. An archive always comes whole.
        tag: The iteration to fetch from a hub repository in SAT's layout, instead of the one that `latest` names.

    Raises:
        ModelNotFoundError: With every place that was tried.
        DownloadError: A transfer failed, or what arrived is no checkpoint.
        ConfigError: The options contradict one another, or the copy on disk.
    """
    if not isinstance(name, (str, os.PathLike)):
        raise ConfigError(f"A model's name is a str or a path, not {type(name).__name__}.")
    search = _Search(os.fspath(name), home_folder(home_path), url, sha256, revision, local_files_only)
    if folder := existing_folder(name):
        search.check_folder(folder)
        return folder
    if not isinstance(name, str) or not is_model_name(name):
        raise missing_path(name, has_url=search.url is not None)
    search.tried.append(f"the folder {Path(name).absolute()}: does not exist")
    return search.archive() or search.hub(token, cache_dir, weights, None if tag is None else str(tag))


def auto_create(
    name: str, *, path: str | os.PathLike[str] | None = None, url: str | None = None, sha256: str | None = None
) -> str:
    """The folder `<path or $SAT_HOME or ~/.sat_models>/<name>`, downloaded first if need be.

    As `locate`, except that a plain name never means a folder in the working directory.
    """
    if not isinstance(name, str) or not is_model_name(name):
        return str(locate(name, home_path=path, url=url, sha256=sha256))
    search = _Search(name, home_folder(path), url, sha256)
    return str(search.archive() or search.hub())


@dataclass(repr=False)
class _Search:
    """One request for a model, and the places tried so far."""

    name: str
    home: Path
    url: str | None
    sha256: str | None
    revision: str | None = None
    local_files_only: bool = False
    tried: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.offline_because = "local_files_only=True" if self.local_files_only else None
        self.registered = urls.MODEL_URLS.get(self.name)
        if (self.url or self.registered) == "local":
            self.url, self.registered, self.offline_because = None, None, "url='local'"
        self.url = self.url or None
        self.sha256 = None if self.sha256 is None else parse_digest(self.sha256)
        if self.url and self.revision:
            raise ConfigError("url= names an archive and revision= a version on the hub. Drop one.")

    def check_folder(self, folder: Path) -> None:
        """Refuse the options that mean nothing for a folder that sat did not download."""
        self._refuse_revision(f"the folder {folder}")
        if self.sha256:
            raise ConfigError(f"sha256= checks a downloaded archive, but {folder} is a local folder. Drop it.")
        if self.url and folder != self.home / self.name:
            warn(f"url= is not used, because the folder {folder} exists. Use another name to download it.")

    def archive(self) -> Path | None:
        """The entry in SAT_HOME, downloaded now if a URL serves it."""
        entry, url = self.home / self.name, self.url or self.registered
        source = Source.parse(url, self.sha256) if url else None
        if is_entry(entry):
            if not is_downloaded(entry):
                self.check_folder(entry)
            self._refuse_revision(f"the folder {entry}")
            check_origin(entry, source, self.sha256)
            return entry
        self.tried.append(f"{entry}: {'holds no model' if entry.exists() else 'does not exist'}")
        if source is None:
            self.tried.append("url= and MODEL_URLS: no URL for this name")
            return self._mirror()
        self._refuse_revision(f"registered in MODEL_URLS as {source.url}")
        if self.offline_because:
            # The hub's model of the same name may be quite another, so its cache is not consulted.
            raise self._not_found(f"{source.url}: not asked ({self.offline_because})")
        from sat.resources.download import download

        return download(source, self.home, self.name)

    def hub(
        self,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        weights: bool = True,
        tag: str | None = None,
    ) -> Path:
        if self.sha256:
            if os.environ.get("SAT_URL") or self.offline_because:
                raise self._not_found("the hub: not asked, as sha256= is the digest of an archive")
            raise ConfigError(
                f"sha256= checks a downloaded archive, but {self.name!r} has no URL. "
                "Pass url=, or pin a hub model with revision=<commit hash>."
            )
        from sat.resources.hub import HubModel, HubUnreachableError, NotOnHubError

        name = urls.HUB_NAMES.get(self.name, self.name)
        model = HubModel(name, revision=self.revision, token=token, cache_dir=cache_dir, weights=weights, tag=tag)
        try:
            return model.folder(self.offline_because)
        except NotOnHubError as error:
            raise self._not_found(str(error)) from None
        except HubUnreachableError as error:
            raise DownloadError(self._report(str(error), "Check the network, then run it again.")) from None

    def _mirror(self) -> Path | None:
        if not (base := os.environ.get("SAT_URL")):
            return None
        try:
            source = Source.parse(under(base, f"{self.name}.zip"), self.sha256)
        except ConfigError as error:
            raise ConfigError(f"SAT_URL is not usable. {error}") from None
        if reason := self.offline_because or ("only the hub has revisions" if self.revision else None):
            self.tried.append(f"{source.url} (SAT_URL): not asked ({reason})")
            return None
        from sat.resources.download import download
        from sat.resources.transfer import MissingArchiveError

        try:
            return download(source, self.home, self.name)
        except MissingArchiveError:
            self.tried.append(f"{source.url} (SAT_URL): no such file")
            return None

    def _refuse_revision(self, what: str) -> None:
        if self.revision:
            raise ConfigError(
                f"revision= chooses a version on the hub, but {self.name!r} is {what}. "
                "Drop it, or free the name to reach the hub's model."
            )

    def _not_found(self, last: str) -> ModelNotFoundError:
        return ModelNotFoundError(self._report(last, "Pass a folder, a hub name, or url= with a zip archive."))

    def _report(self, last: str, fix: str) -> str:
        places = "".join(f"\n  - {place}" for place in [*self.tried, last])
        hint = suggestion(self.name, [self.home], [*urls.HUB_NAMES, *urls.MODEL_URLS])
        return f"Cannot find the model {self.name!r}.{hint} Tried:{places}\n{fix}"
