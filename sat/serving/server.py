"""`Server`, which runs the scheduler and the HTTP side in two threads, and `serve`, which runs one until a signal."""

import asyncio
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Self

from sat.errors import ConfigError, SatError, SatWarning, did_you_mean, printable
from sat.model.base_model import BaseModel
from sat.mpu.groups import global_rank, world_group
from sat.serving.access import Listener, ServerSettings
from sat.serving.api_errors import log_failure
from sat.serving.scheduler import Scheduler
from sat.serving.scheduler_settings import SchedulerSettings
from sat.serving.served_model import serving_tokenizers

if TYPE_CHECKING:
    import uvicorn

    from sat.serving.app import Service

Models = BaseModel | Mapping[str, BaseModel]
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_HAS_FAILED = "The server has failed, and has stopped. The traceback above says where."


def serve(models: Models, *, api_key: str | None = None, **settings: Any) -> None:
    """Serve a model, or several by name, behind OpenAI's API, until SIGTERM or Ctrl-C. A lone model is named "model".

    `settings` are the fields of `ServerSettings` and `SchedulerSettings`. Under torchrun, every rank must call this.
    """
    server_settings, scheduler_settings = _split_settings(settings)
    listener = listener_on_first_rank(server_settings, api_key)
    serve_until_signal(_by_name(models), scheduler_settings, listener)


class Server:
    """A server in the background of this process. It answers from when it is made until `stop`, or a `with` ends.

    The arguments are those of `serve`. Do not run or change the models meanwhile.
    """

    def __init__(self, models: Models, *, api_key: str | None = None, **settings: Any) -> None:
        if world_group().size > 1:
            raise ConfigError("A Server runs in one process. Under torchrun, call sat.serving.serve on every rank.")
        server_settings, scheduler_settings = _split_settings(settings)
        listener = Listener(server_settings, api_key)
        self._threads = _Threads(_by_name(models), scheduler_settings, listener)
        self._scheduler_thread = _start_thread("sat-scheduler", self._threads.schedule)
        #: The `base_url` for an OpenAI client.
        self.url = listener.url
        #: For each model, a line on how it is served.
        self.notes = self._threads.scheduler.notes

    def stop(self) -> None:
        """Stop accepting requests, and wait for those that are running."""
        self._threads.begin_stopping()
        self._scheduler_thread.join()
        self._threads.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def listener_on_first_rank(settings: ServerSettings, api_key: str | None = None) -> Listener | None:
    """Return the listener on rank 0, and None on the others. If the settings are wrong, all ranks raise."""
    return world_group().together(lambda: Listener(settings, api_key) if global_rank() == 0 else None)


def serve_until_signal(models: Mapping[str, BaseModel], settings: SchedulerSettings, listener: Listener | None) -> None:
    """Serve until SIGTERM or Ctrl-C, and finish the open requests. A further Ctrl-C ends them at once."""
    if listener is None:
        _follow_first_rank(models, settings)
        return
    threads = _Threads(models, settings, listener)

    def on_signal(number: int, frame: object) -> None:
        if threads.is_stopping and number == signal.SIGINT:
            threads.service.fail_requests("The server was stopped.")
        threads.begin_stopping()

    with _handling_signals(on_signal):
        for name, note in threads.scheduler.notes.items():
            print(printable(f"{name}: {note}"))
        print(f"Listening on {listener.url}", flush=True)
        # In the thread that loaded the model. Another would start a second team of OpenMP threads, and with more of
        # those than cores they sleep between operators.
        threads.schedule()
        threads.join()


def _follow_first_rank(models: Mapping[str, BaseModel], settings: SchedulerSettings) -> None:
    """Run this rank's share of each pass. torchrun signals every rank, but rank 0 needs the others until it ends."""
    with _handling_signals(signal.SIG_IGN), serving_tokenizers(models):
        scheduler = Scheduler(models, settings)
        with _warnings_without_text():
            try:
                scheduler.run()
            except Exception as error:
                log_failure("the scheduler failed", error)
                raise SatError(_HAS_FAILED) from None


class _Threads:
    """Starts the event loop's thread, beside which another must run `schedule`. When either ends, so does the other."""

    def __init__(self, models: Mapping[str, BaseModel], settings: SchedulerSettings, listener: Listener) -> None:
        self._has_failed = False
        with ExitStack() as stack:
            stack.enter_context(listener.socket)
            stack.enter_context(serving_tokenizers(models))
            self.scheduler = Scheduler(models, settings)
            stack.enter_context(_warnings_without_text())
            listener.socket.listen()
            started: Future[tuple[Service, uvicorn.Server]] = Future()
            self._http_thread = _start_thread("sat-http", lambda: asyncio.run(self._http(listener, started)))
            self.service, self._uvicorn = started.result()
            self._cleanup = stack.pop_all()

    @property
    def is_stopping(self) -> bool:
        return self._uvicorn.should_exit

    def begin_stopping(self) -> None:
        self._uvicorn.should_exit = True

    def join(self) -> None:
        """Wait until the server has stopped, and raise if it did so because it failed."""
        while self._http_thread.is_alive():
            self._http_thread.join(0.2)  # a signal that reaches another thread is handled only once this one wakes
        self._cleanup.close()
        if self._has_failed:
            raise SatError(_HAS_FAILED)

    def schedule(self) -> None:
        """Run the jobs until the event loop has ended."""
        try:
            self.scheduler.run()
        except BaseException as error:
            self._has_failed = True
            log_failure("the scheduler failed", error)
        self.service.fail_requests("The server has failed, and is stopping.")
        self.begin_stopping()

    async def _http(self, listener: Listener, started: "Future[Any]") -> None:
        try:
            from sat.serving.app import Service

            service = Service(self.scheduler, listener)
            server = _uvicorn_server(service, listener.settings)
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result((service, server))
        try:
            await server.serve([listener.socket])
        except BaseException as error:
            self._has_failed = True
            log_failure("the HTTP server failed", error)
        self.scheduler.stop()
        service.close()


def _uvicorn_server(service: "Service", settings: ServerSettings) -> "uvicorn.Server":
    import uvicorn

    from sat.serving.connections import WatchedConnection

    config = uvicorn.Config(
        service.app,
        http=WatchedConnection,
        ws="none",
        lifespan="off",
        timeout_keep_alive=settings.client_timeout,  # type: ignore[arg-type]
        proxy_headers=False,
        server_header=False,
        access_log=False,  # it would show paths and queries, which are the client's text
        log_config=None,
        log_level="error",
    )
    return uvicorn.Server(config)


def _start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread


def _by_name(models: Models) -> dict[str, BaseModel]:
    named = dict(models) if isinstance(models, Mapping) else {"model": models}
    if not named or not all(isinstance(name, str) and isinstance(model, BaseModel) for name, model in named.items()):
        raise ConfigError("Pass a model, or a dict of models by name. from_pretrained returns (model, args).")
    return named


def _split_settings(values: dict[str, Any]) -> tuple[ServerSettings, SchedulerSettings]:
    own, known = ServerSettings.field_names(), ServerSettings.field_names() + SchedulerSettings.field_names()
    for name in values:
        if name not in known:
            raise ConfigError(f"A server has no setting {name!r}.{did_you_mean(name, known)}")
    server = ServerSettings(**{name: value for name, value in values.items() if name in own})
    return server, SchedulerSettings(**{name: value for name, value in values.items() if name not in own})


@contextmanager
def _handling_signals(handler: Any) -> Iterator[None]:
    """Give SIGINT and SIGTERM this handler while the block runs, if this is the main thread, which alone may."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def _warnings_without_text() -> Iterator[None]:
    """Show only the type and place of warnings that are not sat's own. A hook's or a library's may quote a prompt."""
    show = warnings.showwarning

    def show_place(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any, **more: Any) -> None:
        if issubclass(category, SatWarning):
            show(message, category, filename, lineno, *rest, **more)
        else:
            print(f"sat: warning: {category.__name__} at {filename}, line {lineno}", file=sys.stderr)

    warnings.showwarning = show_place
    try:
        yield
    finally:
        warnings.showwarning = show
