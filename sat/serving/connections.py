"""The HTTP protocol of the server's connections: uvicorn's, with a time limit on clients that stall."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


class WatchedConnection(H11Protocol):
    """Drops a client that does not finish its headers, or does not read its answer.

    uvicorn would wait for either forever, and so would its shutdown. This looks once in each `timeout_keep_alive`, and
    drops a connection that has been waiting for the client, with no progress, since the last look.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _watch(self, before: object) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_between_requests = self.cycle is None or self.cycle.response_complete
        now = (self.cycle, is_between_requests, unsent)
        if now == before and (is_between_requests or unsent):
            self.transport.abort()
        self._timer = self.loop.call_later(self.timeout_keep_alive, self._watch, now)
