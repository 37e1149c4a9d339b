"""Downloads one file over HTTP, with retries, and resumes it after a cut connection or in a later run."""

import math
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import requests
from tqdm import tqdm
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from sat.errors import ConfigError, DownloadError
from sat.files import read_json_or_empty, write_json
from sat.resources.urls import ArchiveUrl

#: As in urllib3: the first retry is immediate, and the later ones wait 2, 4, 8, ... times this many seconds.
BACKOFF_FACTOR = 0.5
#: The longest `Retry-After` that is waited for, in seconds.
LONGEST_PAUSE = 120
_RETRIED_STATUSES = (408, 429, *range(500, 600))
_CHUNK = 1 << 16  # small, because a cut connection loses the chunk in flight


class MissingArchiveError(DownloadError):
    """The server answered that it has no such file."""


class Download:
    """Downloads `source` to the file `path`, continuing from whatever an earlier attempt left there.

    `check_start` is called with the first bytes, and raises if they are wrong, so that a wrong file is not fetched in
    full. The caller must keep other processes away from `path`.
    """

    def __init__(self, source: ArchiveUrl, path: Path, check_start: Callable[[bytes], None]) -> None:
        self.source = source
        self.path = path
        self.check_start = check_start
        #: Records which version of which file `path` is the start of.
        self.state_path = path.with_name(path.name + ".json")
        self.timeout = _setting("SAT_DOWNLOAD_TIMEOUT", 30, least=0.001)
        self.retries = int(_setting("SAT_DOWNLOAD_RETRIES", 4, least=0))

    def run(self) -> None:
        """Download until the file is complete, or raise a `DownloadError`."""
        # `Retry` is driven here and not mounted on a session, where it would miss a connection that is cut during
        # the body, and would log the URL with its signature.
        retry = fresh = Retry(total=self.retries, backoff_factor=BACKOFF_FACTOR)
        furthest = self._size()
        while True:
            try:
                return self._attempt()
            except requests.RequestException as error:
                cause, response = self._transient_cause(error), error.response
            if self._size() > furthest:  # a long download may be cut many times, so progress resets the count
                retry, furthest = fresh, self._size()
            if not retry.total:
                raise self._error(f"{cause} (tries: {self.retries + 1})", "Check the URL and the network, then retry.")
            pause = _retry_after(retry, response)
            if pause > LONGEST_PAUSE:
                raise self._error(f"{cause} and asks for a pause of over {LONGEST_PAUSE} s", "Run it again later.")
            retry = retry.increment()
            time.sleep(max(pause, retry.get_backoff_time()))

    def discard(self) -> None:
        """Delete what has been downloaded, so that the next attempt starts from the first byte."""
        self.state_path.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)

    def _attempt(self) -> None:
        """Make one request for the bytes that are still missing, and append them to the file."""
        state = read_json_or_empty(self.state_path)
        identity = [self.source.url, self.source.query_digest]
        headers = {"Accept-Encoding": "identity"}  # ranges count encoded bytes
        offset = 0
        # Without a validator, nothing would show that the rest belongs to the same file.
        if state.get("source") == identity and state.get("validator") and self._size():
            offset = self._size()
            headers |= {"Range": f"bytes={offset}-", "If-Range": state["validator"]}
        with requests.get(self.source.request_url, headers=headers, stream=True, timeout=self.timeout) as response:
            if offset and response.status_code in (206, 416):
                # Some servers honour Range and ignore If-Range, so check here too that the file is unchanged.
                first, total = _content_range(response)
                is_unchanged = total == state.get("total") and _validator(response) in (None, state["validator"])
                if is_unchanged and response.status_code == 416 and offset == total:
                    return  # the partial file is already complete
                if not is_unchanged or first != offset:
                    self.discard()
                    return self._attempt()
            else:
                self._check_status(response)
                self.discard()
                offset, total = 0, _content_length(response)
                validator = _validator(response) if total else None
                write_json({"source": identity, "validator": validator, "total": total}, self.state_path)
            self._receive(response, offset, total)

    def _receive(self, response: requests.Response, offset: int, total: int | None) -> None:
        if total is not None:
            require_space(self.path.parent, total - offset, f"Downloading {self.source.url}")
        label = self.source.url.rpartition("/")[2]
        # disable=None draws the bar on a terminal only.
        bar = tqdm(desc=label, initial=offset, total=total, unit="B", unit_scale=True, disable=None)
        with bar, self.path.open("ab") as file:
            for chunk in response.iter_content(_CHUNK):
                if offset == 0:
                    self.check_start(chunk)
                offset += file.write(chunk)
                bar.update(len(chunk))
        if total is not None and offset < total:  # urllib3 1 does not notice this itself
            raise requests.exceptions.ChunkedEncodingError

    def _check_status(self, response: requests.Response) -> None:
        status = response.status_code
        cause = f"the server answered HTTP {status}"
        if status in _RETRIED_STATUSES:
            raise requests.HTTPError(cause, response=response)
        if status in (404, 410):
            raise MissingArchiveError(f"Cannot download {self.source.url}: {cause} (no such file). Check the URL.")
        if status in (401, 403):
            raise self._error(f"{cause} (access denied)", "Check the credentials; a signed URL may have expired.")
        if status != 200:
            raise self._error(cause, "Check the URL.")

    def _transient_cause(self, error: requests.RequestException) -> str:
        """Describe a failure that a retry may cure, or raise a `DownloadError` for one that it cannot.

        The messages of requests are never passed on, because they quote the URL's query.
        """
        if isinstance(error, requests.HTTPError):  # from `_check_status`
            return str(error)
        root: BaseException = error
        while deeper := root.__cause__ or root.__context__:
            root = deeper
        detail = getattr(root, "strerror", None) or type(root).__name__
        if isinstance(error, requests.Timeout) or isinstance(root, TimeoutError):
            return f"the server sent nothing for {self.timeout:g} s (SAT_DOWNLOAD_TIMEOUT)"
        if "CERTIFICATE_VERIFY_FAILED" in detail:
            raise self._error(detail, "For a private certificate authority, set REQUESTS_CA_BUNDLE.") from None
        if isinstance(error, requests.exceptions.ChunkedEncodingError):
            return f"the connection was cut after {self._size():,} bytes"
        if isinstance(error, requests.exceptions.ProxyError):
            return f"the connection to the proxy failed: {detail}"
        if isinstance(error, requests.ConnectionError):
            return f"the connection failed: {detail}"
        if isinstance(error, requests.exceptions.InvalidSchema) and "SOCKS" in str(error):
            raise self._error("the proxy is a SOCKS proxy", "Run: pip install 'requests[socks]'") from None
        if isinstance(error, requests.TooManyRedirects):
            raise self._error("it redirects without end", "Check the URL.") from None
        raise self._error(f"the request failed with {type(error).__name__}", "Check the URL.") from None

    def _error(self, cause: str, fix: str) -> DownloadError:
        return DownloadError(f"Cannot download {self.source.url}: {cause}. {fix}")

    def _size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0


def require_space(folder: Path, size: int, purpose: str) -> None:
    """Raise unless the disk of `folder` has `size` bytes free, so that a long write fails before it starts."""
    free = shutil.disk_usage(folder).free
    if size > free:
        raise DownloadError(
            f"{purpose} needs {size / 1e6:,.0f} MB, but {folder} has {free / 1e6:,.0f} MB free. "
            "Free some space, or point SAT_HOME at a larger disk."
        )


def _setting(variable: str, default: float, least: float) -> float:
    """Return the number in an environment variable, or `default` if it is unset."""
    text = os.environ.get(variable) or str(default)
    try:
        if least <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ConfigError(f"{variable} must be a number of at least {least}, not {text!r}. Unset it to get {default}.")


def _validator(response: requests.Response) -> str | None:
    """Return the ETag or Last-Modified that identifies this version of the file. If-Range allows no weak ETag."""
    etag = response.headers.get("ETag")
    return etag if etag and not etag.startswith("W/") else response.headers.get("Last-Modified")


def _content_range(response: requests.Response) -> tuple[int | None, int | None]:
    """Return the offset of the first byte in a partial response, and the size of the whole file."""
    match = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+)", response.headers.get("Content-Range", ""))
    if match is None:
        return None, None
    return int(match[1]) if match[1] else None, int(match[2])


def _content_length(response: requests.Response) -> int | None:
    """Return the size of the file, or None if the server does not say, or compresses it for the transfer."""
    length = response.headers.get("Content-Length", "")
    if length.isdecimal() and response.headers.get("Content-Encoding", "identity") == "identity":
        return int(length)
    return None


def _retry_after(retry: Retry, response: requests.Response | None) -> float:
    """Return the seconds for which the server asks to be left alone, or 0."""
    if response is None:
        return 0
    try:
        return retry.get_retry_after(response.raw) or 0
    except InvalidHeader:
        return 0
