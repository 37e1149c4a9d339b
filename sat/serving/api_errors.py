"""Errors as OpenAI's API reports them, and the reporting of failures without the text of any request."""

import sys
import traceback
from typing import Any


class ApiError(Exception):
    """An error for the client. `param` is the path of the field at fault, such as "messages[0].content"."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.param, self.status, self.code = message, param, status, code
        self.headers: dict[str, str] = {}

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error"
        if self.status == 429:
            kind = "rate_limit_error"
        elif self.status >= 500:
            kind = "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def busy(cause: str) -> ApiError:
    """Return the 429 for a request that the server has no room for at the moment."""
    error = ApiError(f"The server is busy: {cause}. Try again shortly.", status=429, code="rate_limit_exceeded")
    error.headers["retry-after"] = "1"
    return error


def as_api_error(error: BaseException) -> ApiError:
    """Return what the client may see of an error. One that was not meant for it is logged, and becomes a plain 500."""
    if isinstance(error, ApiError):
        return error
    log_failure("a request failed", error)
    return ApiError("The server failed on this request. Its log says where.", status=500, code="internal_error")


def log_failure(what: str, error: BaseException) -> None:
    """Print an error's type and traceback to stderr. Its message is left out, since it may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    print(f"sat: error: {what} with {type(error).__name__}, at:\n{frames}", end="", file=sys.stderr, flush=True)
