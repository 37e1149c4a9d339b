"""A loopback file server and a loopback hub, and an environment that reaches nothing else."""

import contextlib
import hashlib
import io
import json
import os
import subprocess
import sys
import threading
import zipfile
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, file_download

from sat.resources import MODEL_URLS, download


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    stop_at: int | None = None  # send only this many bytes of the body
    stall: bool = False  # and then keep the connection open


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.route = unquote(urlsplit(self.path).path)
        self.server.requests.append(self)
        reply = self.server.answer(self)
        with contextlib.suppress(ConnectionError):
            self.send_response(reply.status)
            for key, value in {"Content-Length": len(reply.body), **reply.headers}.items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(reply.body[: reply.stop_at])
        if reply.stall:
            self.server.closed.wait(30)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    """Serves `files` with ranges. Each item of `faults` overrides fields of one reply, in turn."""

    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.faults, self.requests = {}, [], []
        self.honours = {"Range", "If-Range"}
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def put(self, body, route="/m.zip"):
        self.files[route] = body
        return self.url + route

    def answer(self, request):
        reply = self.reply(request)
        return Reply(**{**vars(reply), **self.faults.pop(0)}) if self.faults else reply

    def reply(self, request):
        if (body := self.files.get(request.route)) is None:
            return Reply(404)
        etag = f'"{hashlib.sha1(body).hexdigest()}"'
        asked = {key: request.headers[key] for key in self.honours if key in request.headers}
        if "Range" not in asked or asked.get("If-Range", etag) != etag:
            return Reply(200, body, {"ETag": etag})
        start, size = int(asked["Range"].removeprefix("bytes=").rstrip("-")), len(body)
        if start >= size:
            return Reply(416, b"", {"Content-Range": f"bytes */{size}"})
        return Reply(206, body[start:], {"ETag": etag, "Content-Range": f"bytes {start}-{size - 1}/{size}"})


class Hub(Server):
    """The routes of the hub that a model download uses. It also answers as a proxy, for any address."""

    def __init__(self):
        super().__init__()
        self.revisions, self.refusals, self.token = {}, {}, None

    def publish(self, files, name="org/model", branch="main"):
        """Commit `files`: a dict of contents, or a list of names. Returns the commit."""
        files = files if isinstance(files, dict) else {file: f"contents of {file}" for file in files}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions[name, branch] = self.revisions[name, commit] = commit, files
        return commit

    @property
    def model_requests(self):
        return [request for request in self.requests if "/revision/" in request.route or "/resolve/" in request.route]

    def reply(self, request):
        listing = "/tree/" if "/tree/" in request.route else "/revision/"
        if request.route.startswith("/api/models/"):
            name, _, revision = request.route.removeprefix("/api/models/").partition(listing)
            filename = None
        else:
            name, _, rest = request.route[1:].partition("/resolve/")
            revision, _, filename = rest.partition("/")
        allowed = self.token is None or request.headers["Authorization"] == f"Bearer {self.token}"
        if not allowed or all(name != known for known, _ in self.revisions):
            return Reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if (name, revision) not in self.revisions:
            return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if filename in self.refusals:
            return Reply(**self.refusals[filename])
        commit, files = self.revisions[name, revision]
        if listing == "/tree/":
            tree = [{"type": "file", "path": file, "size": len(files[file].encode()), "oid": "0"} for file in files]
            return Reply(200, json.dumps(tree).encode())
        if filename is None:
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return Reply(200, json.dumps(info).encode())
        if filename not in files:
            return Reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = files[filename].encode()
        return Reply(200, body, {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": commit})


@pytest.fixture
def server():
    with contextlib.closing(Server()) as server:
        yield server


@pytest.fixture
def other_hub():
    with contextlib.closing(Hub()) as hub:
        yield hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Points this process and its children at a loopback hub, with empty caches and no token."""
    with contextlib.closing(Hub()) as hub:
        for variable in ("SAT_URL", "SAT_DOWNLOAD_TIMEOUT", "SAT_DOWNLOAD_RETRIES", "HF_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
        # The client reads its variables once, at import.
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # an older client has a copy there
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield hub


@pytest.fixture
def home(hub, tmp_path, monkeypatch):
    """An unused SAT_HOME, an empty working directory and short pauses between retries."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("SAT_HOME", str(tmp_path / "home [é]"))
    monkeypatch.setattr(download, "BACKOFF_FACTOR", 0.001)
    registered = dict(MODEL_URLS)
    yield tmp_path / "home [é]"
    MODEL_URLS.clear()
    MODEL_URLS.update(registered)


@pytest.fixture
def zipped():
    """Builds a zip from {name or ZipInfo: contents}."""

    def build(files, compression=zipfile.ZIP_STORED):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", compression) as archive:
            for name, contents in files.items():
                archive.writestr(name, contents)
        return buffer.getvalue()

    return build


@pytest.fixture
def weights():
    return os.urandom(400_000)


@pytest.fixture
def archive(zipped, weights):
    return zipped({"top/model_config.json": "{}", "top/latest": "1", "top/1/weights": weights})


@pytest.fixture
def files_in():
    """Lists the files under a folder, lock files aside."""
    return lambda folder: {
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"
    }


@pytest.fixture
def spawn():
    """Starts Python on some code that may use `locate`."""
    children = []

    def start(code, stderr=subprocess.PIPE, **env):
        command = [sys.executable, "-c", f"import sys\nfrom sat.resources import locate\n{code}"]
        children.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=os.environ | env)
        )
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()
