"""The URL of an archive: what is requested, what may be shown, and what makes two URLs the same."""

import hashlib
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, urlencode, urlsplit, urlunsplit

from sat.errors import ConfigError

# Query parameters that grant access rather than choose a file (S3, Google Cloud, OSS, CloudFront, plain tokens).
_SIGNING = re.compile(r"x-(amz|goog|oss)-.*|.*access(key)?id|expires|signature|key-pair-id|policy|(.*[-_])?token")
# Azure's are too short to be told from other parameters, so they count only beside its `sig`.
_AZURE_SIGNING = re.compile(r"sig|s[eiprstv]|sip|spr|srt|ss|sk[a-z]+")


@dataclass(frozen=True)
class Source:
    """Where an archive comes from. Only `request_url` holds secrets, and it is never stored or printed."""

    request_url: str = field(repr=False)
    url: str
    query_digest: str | None
    sha256: str | None

    @classmethod
    def parse(cls, url: str, sha256: str | None = None) -> "Source":
        try:
            parts = urlsplit(url.strip())
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            # Not echoed: where a URL cannot be parsed, neither can the password in it be found.
            raise ConfigError(
                "A download URL must look like https://host/path/model.zip (or http://), with any special characters "
                "in a password percent-encoded. For an archive on disk, unzip it and pass the folder as the name."
            )
        shown = urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2].lower(), parts.path, "", ""))
        pinned = _pinned_digest(parts.fragment, shown)
        if pinned and sha256 and pinned != sha256:
            raise ConfigError(f"The URL {shown} pins sha256 {pinned}, but sha256={sha256!r} was given. Drop one.")
        return cls(urlunsplit(parts._replace(fragment="")), shown, _query_digest(parts.query), sha256 or pinned)


def parse_digest(text: str) -> str:
    """A SHA-256 in lower-case hex."""
    if not isinstance(text, str) or not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise ConfigError(f"sha256 must be 64 hex digits, as `sha256sum model.zip` prints them, not {text!r}.")
    return text.strip().lower()


def under(base: str, filename: str) -> str:
    """The URL of a file below `base`, keeping the query, which may be what grants access."""
    address, mark, query = base.strip().partition("#")[0].partition("?")
    return f"{address.rstrip('/')}/{quote(filename)}{mark}{query}"


def _pinned_digest(fragment: str, shown: str) -> str | None:
    if not fragment:
        return None
    if not fragment.startswith("sha256="):
        raise ConfigError(f"The part after '#' in {shown} would be ignored. Write #sha256=<hex>, or drop it.")
    return parse_digest(fragment.removeprefix("sha256="))


def _query_digest(query: str) -> str | None:
    """A digest of the parameters that choose the file: `?id=1` is not `?id=2`, but a fresh signature is no change."""
    pairs = [pair for pair in parse_qsl(query, keep_blank_values=True) if not _SIGNING.fullmatch(pair[0].lower())]
    if any(key == "sig" for key, _ in pairs):
        pairs = [pair for pair in pairs if not _AZURE_SIGNING.fullmatch(pair[0])]
    return hashlib.sha256(urlencode(sorted(pairs)).encode()).hexdigest() if pairs else None
