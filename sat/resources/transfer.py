"""One file over HTTP, with resume and retries."""

import json
import math
import os
import re
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from pathlib import Path

import requests
from tqdm import tqdm

from sat.errors import ConfigError, DownloadError
from sat.files import read_json_or_empty, write_json
from sat.resources.disk import require_space
from sat.resources.source import Source

FIRST_PAUSE = 0.5  # seconds; doubles with each failure in a row
LONGEST_PAUSE = 120.0
_CHUNK = 1 << 16  # small, because a cut connection loses the chunk in flight


class MissingArchiveError(DownloadError):
    """The server has no such file."""


class _TransientError(Exception):
    """A failure that another try may cure."""

    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


class Transfer:
    """Fills `path` from `source`, going on from what an earlier run left there. The caller holds the lock.

    `check_start` sees the first bytes and raises if they are wrong, so that a wrong file is not fetched in full.
    """

    def __init__(self, source: Source, path: Path, check_start: Callable[[bytes], None]) -> None:
        self.source, self.path, self.check_start = source, path, check_start
        self.state_path = path.with_name(path.name + ".json")
        self.timeout = _setting("SAT_DOWNLOAD_TIMEOUT", 30, least=0.001)
        self.retries = int(_setting("SAT_DOWNLOAD_RETRIES", 4, least=0))

    def run(self) -> None:
        failures, furthest = 0, self._size()
        while True:
            try:
                return self._attempt()
            except requests.RequestException as error:
                failure = self._classify(error)
            except _TransientError as error:
                failure = error
            # A long download may be cut many times: only failures with no gain between them add up.
            failures = 1 if self._size() > furthest else failures + 1
            furthest = max(furthest, self._size())
            if failures > self.retries:
                raise self._error(f"{failure} (tries: {failures})", "Check the URL and the network, then run it again.")
            if failure.pause > LONGEST_PAUSE:
                raise self._error(f"{failure} and asks for a pause of {failure.pause:.0f} s", "Run it again then.")
            time.sleep(max(failure.pause, min(FIRST_PAUSE * 2 ** min(failures - 1, 16), LONGEST_PAUSE)))

    def discard(self) -> None:
        """Forget what has arrived, so that the next try starts afresh."""
        self.state_path.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)

    def _attempt(self) -> None:
        state = read_json_or_empty(self.state_path)
        # Without a validator nothing shows that the rest belongs to the same file.
        resumable = state.get("source") == [self.source.url, self.source.query_digest] and state.get("validator")
        offset = self._size() if resumable else 0
        headers = {"Accept-Encoding": "identity"}  # ranges count encoded bytes
        if offset:
            headers |= {"Range": f"bytes={offset}-", "If-Range": state["validator"]}
        with requests.get(self.source.request_url, headers=headers, stream=True, timeout=self.timeout) as response:
            if offset and response.status_code in (206, 416):
                # Checked here too, because some servers honour Range and ignore If-Range.
                first, total = _content_range(response)
                same = total == state.get("total") and _validator(response) in (None, state["validator"])
                if same and response.status_code == 416 and offset == total:
                    return
                if not same or first != offset:
                    self.discard()
                    return self._attempt()
            else:
                self._check_status(response)
                offset, total = 0, self._begin(response)
            self._receive(response, offset, total)

    def _begin(self, response: requests.Response) -> int | None:
        """Start from byte 0, and note which version of the file this is. Returns its size, if known."""
        self.discard()
        plain = response.headers.get("Content-Encoding", "identity") == "identity"
        length = response.headers.get("Content-Length", "")
        total = int(length) if plain and length.isdecimal() else None
        state = {
            "source": [self.source.url, self.source.query_digest],
            "validator": _validator(response) if total else None,
            "total": total,
        }
        write_json(state, self.state_path)
        return total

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
        if total is not None and offset < total:
            raise _TransientError(f"the connection was cut after {offset:,} of {total:,} bytes")

    def _check_status(self, response: requests.Response) -> None:
        status = response.status_code
        cause = f"the server answered HTTP {status}"
        if status in (408, 429) or status >= 500:
            raise _TransientError(cause, _retry_after(response))
        if status in (404, 410):
            raise MissingArchiveError(f"Cannot download {self.source.url}: {cause} (no such file). Check the URL.")
        if status in (401, 403):
            raise self._error(f"{cause} (access denied)", "Check the credentials; a signed URL may have expired.")
        if status != 200:
            raise self._error(cause, "Check the URL.")

    def _classify(self, error: requests.RequestException) -> _TransientError:
        """Reword an error of requests, whose own messages quote the query string. Raises if retrying is pointless."""
        root: BaseException = error
        while deeper := root.__cause__ or root.__context__:
            root = deeper
        detail = getattr(root, "strerror", None) or type(root).__name__
        if isinstance(error, requests.Timeout) or isinstance(root, TimeoutError):
            return _TransientError(f"the server sent nothing for {self.timeout:g} s (SAT_DOWNLOAD_TIMEOUT)")
        if "CERTIFICATE_VERIFY_FAILED" in detail:
            raise self._error(detail, "For a private certificate authority, set REQUESTS_CA_BUNDLE.") from None
        if isinstance(error, requests.exceptions.ChunkedEncodingError):
            return _TransientError(f"the connection was cut after {self._size():,} bytes")
        if isinstance(error, requests.exceptions.ProxyError):
            return _TransientError(f"the connection to the proxy failed: {detail}")
        if isinstance(error, requests.exceptions.InvalidSchema) and "SOCKS" in str(error):
            raise self._error("the proxy is a SOCKS proxy", "Run: pip install 'requests[socks]'") from None
        if isinstance(error, requests.ConnectionError):
            return _TransientError(f"the connection failed: {detail}")
        if isinstance(error, requests.TooManyRedirects):
            raise self._error("it redirects without end", "Check the URL.") from None
        raise self._error(f"the request failed with {type(error).__name__}", "Check the URL.") from None

    def _error(self, cause: str, fix: str) -> DownloadError:
        return DownloadError(f"Cannot download {self.source.url}: {cause}. {fix}")

    def _size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0


def _setting(variable: str, default: float, least: float) -> float:
    text = os.environ.get(variable) or str(default)
    try:
        if least <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ConfigError(f"{variable} must be a number of at least {least}, not {text!r}. Unset it to get {default}.")


def _validator(response: requests.Response) -> str | None:
    """What names this version of the file. If-Range does not allow weak ETags."""
    etag = response.headers.get("ETag")
    return etag if etag and not etag.startswith("W/") else response.headers.get("Last-Modified")


def _content_range(response: requests.Response) -> tuple[int | None, int | None]:
    """The first byte sent and the size of the whole file."""
    match = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+)", response.headers.get("Content-Range", ""))
    return (int(match[1]) if match[1] else None, int(match[2])) if match else (None, None)


def _retry_after(response: requests.Response) -> float:
    """Seconds to wait. The header is a count or a date."""
    text = response.headers.get("Retry-After", "").strip()
    try:
        return float(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
    except ValueError:
        return 0.0
