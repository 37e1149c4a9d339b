"""The tables of known model names, and the parsing of an archive's URL so that its secrets are never shown."""

import hashlib
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, urlencode, urlsplit, urlunsplit

from sat.errors import ConfigError

__all__ = ["MODEL_URLS"]

#: Model names mapped to the URLs of zipped checkpoints. It starts empty, and users add their own:
#: MODEL_URLS["my-model"] = "https://example.com/my-model.zip#sha256=<hex>"
MODEL_URLS: dict[str, str] = {}

#: SwissArmyTransformer's short model names, mapped to their hub repositories.
HUB_NAMES = {
    **{name: f"google-bert/{name}" for name in ("bert-base-uncased", "bert-large-uncased")},
    **{name: f"FacebookAI/{name}" for name in ("roberta-base", "roberta-large")},
    **{f"t5-{size}": f"google-t5/t5-{size}" for size in ("small", "base", "large")},
    **{f"deit-{size}": f"facebook/deit-{size}-patch16-224" for size in ("tiny", "small", "base")},
    **{f"mae-vit-{size}": f"facebook/vit-mae-{size}" for size in ("base", "large", "huge")},
    **{name: f"google/{name}" for name in ("vit-base-patch16-224", "vit-base-patch16-224-in21k")},
    "clip": "openai/clip-vit-base-patch32",
    "gpt-neo-1.3B": "EleutherAI/gpt-neo-1.3B",
}

# Query parameters that grant access rather than choose a file (S3, Google Cloud, OSS, CloudFront, plain tokens).
_SIGNING = re.compile(r"x-(amz|goog|oss)-.*|.*access(key)?id|expires|signature|key-pair-id|policy|(.*[-_])?token")
# Azure's names are short enough to clash with ordinary ones, so they count only in a URL that has its `sig`.
_AZURE_SIGNING = re.compile(r"sig|s[eiprstv]|sip|spr|srt|ss|sk[a-z]+")


@dataclass(frozen=True)
class ArchiveUrl:
    """The URL of a zipped checkpoint, split into what is requested and what may be printed or stored."""

    #: The full URL, which may hold a password or a signature. It is never stored or printed.
    request_url: str = field(repr=False)
    #: The URL without credentials and query, which is safe to show.
    url: str
    query_digest: str | None
    #: The digest that the archive must have, if the user gave one.
    sha256: str | None

    @classmethod
    def parse(cls, url: str, sha256: str | None = None) -> "ArchiveUrl":
        """Parse an HTTP or HTTPS URL. The expected digest may be `sha256`, or a `#sha256=<hex>` ending the URL."""
        try:
            parts = urlsplit(url.strip())
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            # Do not quote the URL: since it does not parse, a password in it cannot be removed.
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
    """Validate a SHA-256 digest that the user typed, and return it in lower-case hex."""
    if not isinstance(text, str) or not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise ConfigError(f"sha256 must be 64 hex digits, as `sha256sum model.zip` prints them, not {text!r}.")
    return text.strip().lower()


def url_under(base: str, filename: str) -> str:
    """Return the URL of the file `filename` below `base`. The query of `base` is kept, since it may grant access."""
    address, mark, query = base.strip().partition("#")[0].partition("?")
    return f"{address.rstrip('/')}/{quote(filename)}{mark}{query}"


def _pinned_digest(fragment: str, shown: str) -> str | None:
    """Return the digest in a URL's fragment `sha256=<hex>`, or None if there is no fragment."""
    if not fragment:
        return None
    if not fragment.startswith("sha256="):
        raise ConfigError(f"The part after '#' in {shown} would be ignored. Write #sha256=<hex>, or drop it.")
    return parse_digest(fragment.removeprefix("sha256="))


def _query_digest(query: str) -> str | None:
    """Hash the query parameters that select a file, and not those that sign the request.

    So `?id=1` and `?id=2` count as different archives, while a URL with a fresh signature counts as the same.
    """
    pairs = [pair for pair in parse_qsl(query, keep_blank_values=True) if not _SIGNING.fullmatch(pair[0].lower())]
    if any(key == "sig" for key, _ in pairs):
        pairs = [pair for pair in pairs if not _AZURE_SIGNING.fullmatch(pair[0])]
    return hashlib.sha256(urlencode(sorted(pairs)).encode()).hexdigest() if pairs else None
