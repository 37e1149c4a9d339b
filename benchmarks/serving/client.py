"""A small HTTP client on asyncio's streams, with a connection for each request.

It shares its cores with the server, so it does little while an answer arrives. It can also stop at any byte of a
request or an answer, which a library would not let it do.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

HOST = "127.0.0.1"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@dataclass
class Answer:
    """What a whole body or a stream of events says about the first choice."""

    text: str = ""
    finish_reason: str | None = None
    usage: dict[str, Any] | None = None
    #: An error that came in place of an event.
    error: Any = None


@dataclass
class Reply:
    status: int
    body: bytes
    #: The `time.perf_counter` at which the first text of a stream arrived.
    first_text_at: float | None = None

    def answer(self) -> Answer:
        return read_answer(self.body)


def read_answer(body: bytes) -> Answer:
    """Read a chat's or a completion's answer. Of a stream that is still arriving, the finished events count."""
    if body.startswith(b"{"):
        events = [body]
    else:
        events = [line[6:] for line in body.split(b"\n")[:-1] if line.startswith(b"data: {")]
    answer = Answer()
    for event in map(json.loads, events):
        answer.usage, answer.error = event.get("usage") or answer.usage, event.get("error") or answer.error
        for choice in event.get("choices", [])[:1]:
            message = choice.get("delta") or choice.get("message") or {}
            answer.text += choice.get("text") or message.get("content") or ""
            answer.finish_reason = choice.get("finish_reason") or answer.finish_reason
    return answer


def request_bytes(port: int, path: str, body: dict[str, Any] | bytes | None, content_type="application/json") -> bytes:
    """Return a POST request, or a GET without a body."""
    head = f"{path} HTTP/1.1\r\nHost: {HOST}:{port}\r\nConnection: close\r\n"
    if body is None:
        return f"GET {head}\r\n".encode()
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return f"POST {head}Content-Type: {content_type}\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content


@asynccontextmanager
async def sending(port: int, request: bytes) -> AsyncIterator[asyncio.StreamReader]:
    """Connect and start to send `request`. The connection is cut when the block ends."""
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        writer.write(request)
        yield reader
    finally:
        writer.transport.abort()


async def exchange(port: int, request: bytes, *, leave_at_first_text: bool = False) -> Reply:
    """Send a request and return the reply. A reply that breaks off is a `ConnectionError`."""
    async with sending(port, request) as reader:
        try:
            status_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").lower().split("\r\n")
            headers = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
            reply = Reply(int(status_line.split()[1]), b"")
            if headers.get("transfer-encoding") != "chunked":
                reply.body = await reader.readexactly(int(headers.get("content-length", 0)))
                return reply
            is_stream = "event-stream" in headers.get("content-type", "")
            while size := int(await reader.readuntil(b"\r\n"), 16):
                reply.body += (await reader.readexactly(size + 2))[:-2]
                if is_stream and reply.first_text_at is None and reply.answer().text:
                    reply.first_text_at = time.perf_counter()
                    if leave_at_first_text:
                        break
            return reply
        except asyncio.IncompleteReadError:
            raise ConnectionError("the server closed the connection before the end of its reply") from None


async def get(port: int, path: str) -> Reply:
    return await exchange(port, request_bytes(port, path, None))
