"""The checks that every request passes before it is routed, and the reading of a body within its limits."""

import asyncio
import hashlib
import hmac
import json
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sat.serving import limits
from sat.serving.access import Listener, ServerSettings, ip_address
from sat.serving.api_errors import ApiError, as_api_error, busy
from sat.serving.metrics import Metrics

#: The status under which the metrics count a request whose client has left. It is nginx's.
CLIENT_LEFT = 499
_HOST_HEADER = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::[0-9]*)?")
#: Its ASCII output has nothing that a client could take for the end of a line, and can always be encoded.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


class Guard:
    """Middleware that checks a request's host, origin and key, answers for any error, and counts the request.

    No exception gets past it, since uvicorn would log its message, which may quote a prompt.
    """

    def __init__(self, app: ASGIApp, listener: Listener, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics
        settings = listener.settings
        self._hosts = {name.lower() for name in ("localhost", settings.host, *settings.allowed_hosts)}
        self._is_loopback = listener.is_loopback
        self._key_digest = None if listener.api_key is None else _digest(listener.api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), None

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            headers = Headers(scope=scope)
            self._check_host(headers)
            if scope["path"] != "/health":
                self._check_key(headers)
            await self._app(scope, receive, send_and_note)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as failure:
            error = as_api_error(failure)
            if status is None:
                await json_response(error.body(), error.status, error.headers)(scope, receive, send)
            else:  # a stream has begun
                await send({"type": "http.response.body", "body": f"data: {to_json(error.body())}\n\n".encode()})
            status = error.status
        self._metrics.count_request(scope["path"], status or CLIENT_LEFT, time.perf_counter() - started)

    def _check_host(self, headers: Headers) -> None:
        """Keep web pages out: both one of another origin, and one whose own name was pointed at this machine."""
        header = headers.get("host", "").lower()
        match = _HOST_HEADER.fullmatch(header)
        host = match["address"] or match["name"] if match else ""
        address = ip_address(host)
        if host not in self._hosts and (address is None or (self._is_loopback and not address.is_loopback)):
            message = "The Host header names another server. If that name is right, add it to --allowed-hosts."
            raise ApiError(message, status=403, code="host_not_allowed")
        if "origin" in headers and headers["origin"].lower() not in (f"http://{header}", f"https://{header}"):
            raise ApiError("This server takes no calls from another origin.", status=403, code="origin_not_allowed")

    def _check_key(self, headers: Headers) -> None:
        if self._key_digest is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Digests have one length, so the time taken does not show the key's either.
        if not hmac.compare_digest(_digest(key.strip()), self._key_digest) or scheme.lower() != "bearer":
            message = "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'."
            error = ApiError(message, status=401, code="invalid_api_key")
            error.headers["www-authenticate"] = "Bearer"
            raise error


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


class BodyReader:
    """Reads requests' bodies, within limits on the size and time of each, and on the size of all that are in use."""

    def __init__(self, settings: ServerSettings) -> None:
        self._limit, self._seconds = int(settings.max_body_mb * 2**20), settings.client_timeout
        self._bytes_in_use = 0

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """Yield the body. It counts as in use until the block ends."""
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError("Send the header 'Content-Type: application/json'.", status=415, code="invalid_content_type")
        self._check_size(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        try:
            try:
                async with asyncio.timeout(self._seconds):
                    async for chunk in request.stream():
                        chunks.append(chunk)
                        size += len(chunk)
                        self._bytes_in_use += len(chunk)
                        self._check_size(size)
            except TimeoutError:
                message = f"The body did not arrive within {self._seconds:g} seconds (--client-timeout)."
                raise ApiError(message, status=408, code="request_timeout") from None
            content = b"".join(chunks)
            chunks.clear()
            yield content
        finally:
            self._bytes_in_use -= size

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            message = f"The body is over the limit of {self._limit:,} bytes (--max-body-mb)."
            raise ApiError(message, status=413, code="request_too_large")
        if self._bytes_in_use > self._limit * limits.BODIES_IN_MEMORY:
            raise busy("it holds too many large requests")
