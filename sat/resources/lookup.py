"""Turns a model's name into the folder that holds it, by trying the disk, then archive URLs, then the hub.

Finding a local model imports no networking library.
"""

import contextlib
import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from sat.errors import ConfigError, DownloadError, ModelNotFoundError, warn
from sat.files import absolute, user_path
from sat.resources import urls
from sat.resources.archive import check_origin, holds_model, install, is_downloaded
from sat.resources.urls import ArchiveUrl, parse_digest, url_under

_NAME_PART = r"\w(?:[\w.-]{0,94}\w)?"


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
    """Return the absolute path of the folder that holds a model, downloading the model first if needed.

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
    folder = _existing_folder(name)
    if folder is not None:
        search.check_folder(folder)
        return folder
    if not isinstance(name, str) or not _is_model_name(name):
        raise _missing_path_error(name, has_url=search.url is not None)
    search.tried.append(f"the folder {Path(name).absolute()}: does not exist")
    return search.archive() or search.hub(token, cache_dir, weights, None if tag is None else str(tag))


def auto_create(
    name: str, *, path: str | os.PathLike[str] | None = None, url: str | None = None, sha256: str | None = None
) -> str:
    """Return the folder `<path or $SAT_HOME or ~/.sat_models>/<name>` as a string, downloading it first if needed.

    This is SwissArmyTransformer's call. Unlike `locate`, it never takes a plain name for a folder in the working
    directory.
    """
    if not isinstance(name, str) or not _is_model_name(name):
        return str(locate(name, home_path=path, url=url, sha256=sha256))
    search = _Search(name, home_folder(path), url, sha256)
    return str(search.archive() or search.hub())


def home_folder(home_path: str | os.PathLike[str] | None) -> Path:
    """Return the folder for downloaded archives and the data cache: `home_path`, $SAT_HOME or `~/.sat_models`."""
    return user_path(home_path or os.environ.get("SAT_HOME") or "~/.sat_models").absolute()


class _Search:
    """One request for a model by name. It collects the places that were tried, for the error if none has the model."""

    def __init__(
        self,
        name: str,
        home: Path,
        url: str | None,
        sha256: str | None,
        revision: str | None = None,
        local_files_only: bool = False,
    ) -> None:
        self.name = name
        self.home = home
        self.url = url or None
        self.registered_url = urls.MODEL_URLS.get(name)
        self.sha256 = None if sha256 is None else parse_digest(sha256)
        self.revision = revision
        self.tried: list[str] = []
        #: The option that forbids using the network, if any.
        self.offline_because = "local_files_only=True" if local_files_only else None
        if (self.url or self.registered_url) == "local":
            self.url = self.registered_url = None
            self.offline_because = "url='local'"
        if self.url and self.revision:
            raise ConfigError("url= names an archive and revision= a version on the hub. Drop one.")

    def check_folder(self, folder: Path) -> None:
        """Raise or warn about options that would have no effect on a folder that the user supplied."""
        self._refuse_revision(f"the folder {folder}")
        if self.sha256:
            raise ConfigError(f"sha256= checks a downloaded archive, but {folder} is a local folder. Drop it.")
        if self.url and folder != self.home / self.name:
            warn(f"url= is not used, because the folder {folder} exists. Use another name to download it.")

    def archive(self) -> Path | None:
        """Return the model's folder in SAT_HOME, downloading it if a URL serves it. Return None to try the hub next."""
        folder = self.home / self.name
        url = self.url or self.registered_url
        source = ArchiveUrl.parse(url, self.sha256) if url else None
        if holds_model(folder):
            if not is_downloaded(folder):
                self.check_folder(folder)
            self._refuse_revision(f"the folder {folder}")
            check_origin(folder, source, self.sha256)
            return folder
        self.tried.append(f"{folder}: {'holds no model' if folder.exists() else 'does not exist'}")
        if source is None:
            self.tried.append("url= and MODEL_URLS: no URL for this name")
            return self._mirror()
        self._refuse_revision(f"registered in MODEL_URLS as {source.url}")
        if self.offline_because:
            # The hub's model of the same name may be a different one, so do not fall back to its cache.
            raise self._not_found(f"{source.url}: not asked ({self.offline_because})")
        return install(source, self.home, self.name)

    def hub(
        self,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        weights: bool = True,
        tag: str | None = None,
    ) -> Path:
        """Return the model's folder in the Hugging Face cache, downloading it if needed. This is the last resort."""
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
        """Install `$SAT_URL/<name>.zip` and return its folder, or return None if the mirror does not have it."""
        base = os.environ.get("SAT_URL")
        if not base:
            return None
        try:
            source = ArchiveUrl.parse(url_under(base, f"{self.name}.zip"), self.sha256)
        except ConfigError as error:
            raise ConfigError(f"SAT_URL is not usable. {error}") from None
        if self.offline_because or self.revision:
            reason = self.offline_because or "only the hub has revisions"
            self.tried.append(f"{source.url} (SAT_URL): not asked ({reason})")
            return None
        from sat.resources.download import MissingArchiveError

        try:
            return install(source, self.home, self.name)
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
        """Word the error that lists every place tried, with `last` as the final one."""
        places = "".join(f"\n  - {place}" for place in [*self.tried, last])
        hint = _suggest_name(self.name, [self.home], [*urls.HUB_NAMES, *urls.MODEL_URLS])
        return f"Cannot find the model {self.name!r}.{hint} Tried:{places}\n{fix}"


def _is_model_name(name: str) -> bool:
    """Return whether this is `name` or `org/name` by the hub's rules. Such a name cannot lead out of SAT_HOME."""
    return bool(re.fullmatch(f"({_NAME_PART}/)?{_NAME_PART}", name)) and not re.search(r"--|\.\.|\.git$", name)


def _existing_folder(name: str | os.PathLike[str]) -> Path | None:
    """Return the absolute path of the folder `name`, or None if nothing is there. A file there is an error."""
    path = os.path.expanduser(name)
    if os.path.isfile(path):
        file = Path(path).absolute()
        folder = file.parent.parent if file.name.startswith("mp_rank_") else file.parent
        fix = "Unzip it and pass the folder." if file.suffix == ".zip" else f"Pass the folder instead: {folder}"
        raise ModelNotFoundError(f"{file} is a file, but a model is a folder. {fix}")
    return Path(path).absolute() if os.path.isdir(path) else None


def _missing_path_error(name: str | os.PathLike[str], has_url: bool) -> ModelNotFoundError:
    """Return the error for a string that is neither an existing folder nor a valid model name."""
    text = os.fspath(name)
    if not text.strip():
        return ModelNotFoundError("The model's name is empty. Pass a folder, or a name such as 'gpt2'.")
    if "://" in text or re.match(r"https?:", text):  # do not quote it, since it may hold credentials
        return ModelNotFoundError(
            "A URL is not a model's name. For a zip archive pass a name of your choice and url=; "
            "for a hub repository pass 'org/name'."
        )
    message = f"There is no folder {absolute(user_path(text))}.{_suggest_name(text)}"
    if has_url or not (os.path.isabs(text) or text.startswith((".", "~"))):
        message += (
            " It was taken as a path: a name to download is a str such as 'name' or 'org/name', "
            "of letters, digits, '_', '-' and '.'."
        )
    return ModelNotFoundError(message)


def _suggest_name(name: str, roots: Iterable[Path] = (), known: Iterable[str] = ()) -> str:
    """Return " Did you mean ...?" or "", from the `known` names and the folders here and under `roots`."""
    parent, leaf = os.path.split(name.rstrip("/" + os.sep))
    spellings = {other.rpartition("/")[2].lower(): other for other in known}
    for root in (*roots, Path()):
        with contextlib.suppress(OSError, ValueError), os.scandir(root / os.path.expanduser(parent)) as children:
            spellings |= {child.name.lower(): os.path.join(parent, child.name) for child in children if child.is_dir()}
    # Only last parts are compared, or a long shared parent would make every sibling look alike.
    candidates = [key for key, spelling in spellings.items() if spelling != name and not key.startswith(".")]
    matches = difflib.get_close_matches(leaf.lower(), candidates, n=1, cutoff=0.7)
    return f" Did you mean {spellings[matches[0]]!r}?" if matches else ""
