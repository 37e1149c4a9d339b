"""The routes, and the way of a request: read, prepared in a worker thread, run by the scheduler, and answered."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from sat.errors import GrammarError, listing
from sat.serving.access import Listener
from sat.serving.answers import Answer, Json
from sat.serving.api_errors import ApiError, busy
from sat.serving.chat import prepare_chat
from sat.serving.completions import prepare_completion
from sat.serving.embeddings import prepare_embeddings
from sat.serving.fields import Fields, parse_json
from sat.serving.guards import BodyReader, Guard, json_response, to_json
from sat.serving.jobs import Update
from sat.serving.metrics import Metrics
from sat.serving.scheduler import QueueFullError, Scheduler
from sat.serving.served_model import ServedModel

_Prepare = Callable[[Fields, ServedModel, Scheduler], Answer]
_POST_ROUTES: dict[str, _Prepare] = {
    "/v1/chat/completions": prepare_chat,
    "/v1/completions": prepare_completion,
    "/v1/embeddings": prepare_embeddings,
}
#: Threads that parse and tokenize. More would only take time from the model.
_WORKERS = 2
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class _Inbox:
    """The updates of one request's jobs that it has not handled yet, each with its job's number."""

    def __init__(self) -> None:
        self._updates: list[tuple[int, Update]] = []
        self._has_updates = asyncio.Event()

    def put(self, number: int, update: Update) -> None:
        self._updates.append((number, update))
        self._has_updates.set()

    async def take_all(self) -> list[tuple[int, Update]]:
        await self._has_updates.wait()
        self._has_updates.clear()
        updates, self._updates = self._updates, []
        return updates


class Service:
    """The ASGI `app` of a scheduler's models. Make it in the event loop that will run it."""

    def __init__(self, scheduler: Scheduler, listener: Listener) -> None:
        self._scheduler = scheduler
        self._models = {name: ServedModel(name, scheduler) for name in scheduler.models}
        self._created = int(time.time())
        self._metrics, self._bodies = Metrics(scheduler), BodyReader(listener.settings)
        self._loop = asyncio.get_running_loop()
        self._workers = ThreadPoolExecutor(_WORKERS, "sat-prepare")
        self._preparing = 0
        self._inboxes: set[_Inbox] = set()
        #: Updates on their way from the scheduler's thread, and whether the loop has been asked to fetch them.
        self._posted: deque[tuple[_Inbox, int, Update]] = deque()
        self._is_woken = False
        #: Once it is set, every request that needs the scheduler fails with this message.
        self._failure: str | None = None

        self.app = FastAPI(openapi_url=None, redirect_slashes=False)  # the docs pages would load scripts from a CDN
        self.app.add_middleware(Guard, listener=listener, metrics=self._metrics)
        self.app.add_exception_handler(HTTPException, _refuse_route)
        for path, prepare in _POST_ROUTES.items():
            self.app.router.routes.append(Route(path, _AsgiEndpoint(partial(self._post, prepare)), methods=["POST"]))
        self.app.router.add_route("/v1/models", self._list_models)
        self.app.router.add_route("/v1/models/{name:path}", self._show_model)
        self.app.router.add_route("/health", self._health)
        self.app.router.add_route("/metrics", self._show_metrics)

    def fail_requests(self, message: str) -> None:
        """End all open requests, and any later ones, with a 503. Any thread may call this."""

        def fail() -> None:
            self._failure = message
            for inbox in self._inboxes:
                inbox.put(0, Update(error=_unavailable(message), is_last=True))

        with suppress(RuntimeError):  # the loop has closed, so none is open
            self._loop.call_soon_threadsafe(fail)

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    # GET

    async def _list_models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card(model) for model in self._models.values()]})

    async def _show_model(self, request: Request) -> Response:
        return json_response(self._card(self._model(request.path_params["name"])))

    async def _health(self, request: Request) -> Response:
        self._check_is_running()
        return json_response({"status": "ok"})

    async def _show_metrics(self, request: Request) -> Response:
        return Response(self._metrics.as_text(), media_type=CONTENT_TYPE_LATEST)

    def _card(self, model: ServedModel) -> Json:
        card = {"id": model.name, "object": "model", "created": self._created, "owned_by": "sat"}
        return card | {"max_model_len": model.context}

    def _model(self, name: str) -> ServedModel:
        if name not in self._models:
            message = f"There is no model {name!r:.100}. This server has: {listing(self._models, 50)}."
            raise ApiError(message, "model", status=404, code="model_not_found")
        return self._models[name]

    def _check_is_running(self) -> None:
        if self._failure is not None:
            raise _unavailable(self._failure)

    # POST

    async def _post(self, prepare: _Prepare, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._bodies.body(Request(scope, receive)) as body:
            work = asyncio.create_task(self._answer(prepare, body, send))
            watch = asyncio.ensure_future(receive())  # after the body, the only message is that the client has left
            try:
                await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            finally:
                watch.cancel()
                work.cancel()
            try:
                await work
            except asyncio.CancelledError:
                raise ClientDisconnect from None

    async def _answer(self, prepare: _Prepare, body: bytes, send: Send) -> None:
        started = time.perf_counter()
        answer, inbox = await self._prepared(prepare, body), _Inbox()
        self._check_is_running()
        for number, job in enumerate(answer.jobs):
            job.listener = partial(self._post_update, inbox, number)
        try:
            self._scheduler.submit(answer.jobs)
        except QueueFullError:
            raise busy("its queue is full") from None
        self._inboxes.add(inbox)
        try:
            await self._send_updates(answer, inbox, send, started)
        except BaseException:
            for job in answer.jobs:
                self._scheduler.cancel(job)
            raise
        finally:
            self._inboxes.remove(inbox)
            self._metrics.count_tokens(answer)

    async def _prepared(self, prepare: _Prepare, body: bytes) -> Answer:
        """Have a worker thread check the request and make its jobs, unless there would be no room for them."""
        settings, waiting = self._scheduler.settings, self._scheduler.stats().waiting_jobs
        if waiting >= settings.max_queue or self._preparing >= settings.max_queue + settings.max_rows:
            raise busy("its queue is full")

        def work() -> Answer:
            fields = Fields(parse_json(body))
            return prepare(fields, self._model(fields.require("model", str)), self._scheduler)

        self._preparing += 1
        try:
            return await self._loop.run_in_executor(self._workers, work)
        finally:
            self._preparing -= 1

    async def _send_updates(self, answer: Answer, inbox: _Inbox, send: Send, started: float) -> None:
        """Send the answer. A stream starts with its first update, so that an earlier error still has its status."""
        running, has_started = len(answer.jobs), False
        while running:
            events, had_tokens, error = [], answer.completion_tokens, None
            for number, update in await inbox.take_all():
                if (error := update.error) is not None:
                    break
                events += answer.add(number, update)
                running -= update.is_last
            if answer.completion_tokens and not had_tokens:
                self._metrics.count_first_token(answer, time.perf_counter() - started)
            if not running:
                events += answer.last_events()
            if events:
                text = "".join([f"data: {to_json(event)}\n\n" for event in events])
                if not has_started:
                    has_started = True
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            if isinstance(error, GrammarError):  # one may turn out too complex only at some token
                raise ApiError(str(error), code="invalid_grammar")
            if error is not None:
                raise error
        if answer.stream:
            body = b"data: [DONE]\n\n"
        else:
            response = json_response(answer.whole())
            body = bytes(response.body)
            await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
        await send({"type": "http.response.body", "body": body})

    def _post_update(self, inbox: _Inbox, number: int, update: Update) -> None:
        """Pass an update on from the scheduler's thread. The loop is woken once for all that pile up."""
        self._posted.append((inbox, number, update))
        if not self._is_woken:
            self._is_woken = True
            with suppress(RuntimeError):  # the loop has closed, while a cancelled job was still in its last step
                self._loop.call_soon_threadsafe(self._deliver_updates)

    def _deliver_updates(self) -> None:
        self._is_woken = False
        while self._posted:
            inbox, number, update = self._posted.popleft()
            inbox.put(number, update)


class _AsgiEndpoint:
    """Makes the router hand a function the connection itself, which it does only for an object."""

    def __init__(self, function: ASGIApp) -> None:
        self._function = function

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._function(scope, receive, send)


def _unavailable(message: str) -> ApiError:
    return ApiError(message, status=503, code="service_unavailable")


async def _refuse_route(request: Request, refusal: Exception) -> Response:
    """Reword the router's 404 or 405."""
    assert isinstance(refusal, HTTPException)
    if refusal.status_code == 405:
        error = ApiError("This route does not take that method.", status=405, code="method_not_allowed")
        error.headers |= refusal.headers or {}
        raise error
    routes = listing([*_POST_ROUTES, "/v1/models", "/health", "/metrics"])
    raise ApiError(f"There is no such route. This server has: {routes}.", status=404, code="unknown_url")
