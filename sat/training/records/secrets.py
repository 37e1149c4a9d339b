"""Keeps passwords, keys and signed URLs out of a run's files, which people share."""

import re
from collections.abc import Mapping
from typing import Any

_URL = re.compile(r"\b(https?|ftp|s3|gs)://([^\s/]*@)?([^\s?#]*)(\?[^\s#'\"]*)?", re.IGNORECASE)
#: `stop_token` and its like are no secrets.
_SECRET_NAME = re.compile(
    r"(.*_)?(password|secret|credentials|(api|access|secret)_?key|(hf|hub|api|auth|access|wandb)_token)|token",
    re.IGNORECASE,
)


def without_secrets(content: Any) -> Any:
    """A copy of nested settings, less the text under a name such as `api_key`, and each URL's password and query."""
    if isinstance(content, str):
        return _URL.sub(r"\1://\3", content)
    if isinstance(content, list | tuple):
        return [without_secrets(item) for item in content]
    if not isinstance(content, Mapping):
        return content
    cleaned = {}
    for key, value in content.items():
        is_secret = isinstance(value, str) and value and _SECRET_NAME.fullmatch(str(key))
        cleaned[key] = "<hidden>" if is_secret else without_secrets(value)
    return cleaned
