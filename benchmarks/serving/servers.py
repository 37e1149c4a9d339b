"""Starts a server on a free port of the loopback address, waits until it answers, and stops it."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.serving.client import HOST, get

#: What `sat_command` calls the model, and the model with the steering mixin.
BASE, STEERED = "base", "steered"
_START_SECONDS, _STOP_SECONDS = 300, 30
#: Each of these would make a server ask its clients for a key.
_KEY_VARIABLES = ("SAT_API_KEY", "LLAMA_API_KEY")


class ServerError(Exception):
    """A server did not start, or failed on a request."""


@dataclass
class Server:
    port: int
    process: psutil.Popen
    log_file: Path

    def log(self) -> str:
        return self.log_file.read_text("utf-8", "replace")

    def failure(self, what: str) -> ServerError:
        return ServerError(f"{what}\nThe end of the server's log:\n{self.log()[-3000:]}")


def sat_command(model: str, adapter: Path | None = None) -> list[object]:
    """Return the command that serves `model`, and the steering mixin that was saved in `adapter`."""
    command = [sys.executable, "-m", "sat", "serve", model, "--name", BASE, "--dtype", "float32", "--device", "cpu"]
    if adapter is not None:
        command += ["--import", Path(__file__).with_name("steering.py"), "--adapter", f"{STEERED}={adapter}"]
    return command


@contextmanager
def serving(*command: object) -> Iterator[Server]:
    """Run a server that takes `--host` and `--port` and has `/health`, until the block ends."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", HOST, "--port", str(port)]
    env = {name: value for name, value in os.environ.items() if name not in _KEY_VARIABLES}
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = psutil.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)
        server = Server(port, process, Path(log.name))
        try:
            _wait_until_healthy(server, " ".join(words))
            yield server
        finally:
            stop(server)


def stop(server: Server) -> int:
    """Send the server SIGTERM, kill it and its children if that is not enough, and return its exit status."""
    process = server.process
    if process.poll() is not None:
        return process.returncode
    family = [process, *process.children(recursive=True)]
    process.terminate()
    with suppress(psutil.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    return process.wait()


def _wait_until_healthy(server: Server, command: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            if asyncio.run(get(server.port, "/health")).status == 200:
                return
        time.sleep(0.25)
    raise server.failure(f"This server did not start: {command}")
