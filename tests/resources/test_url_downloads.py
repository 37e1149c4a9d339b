"""Downloads from a server that misbehaves."""

import contextlib
import gzip
import hashlib
import os
import time
import traceback

import pytest

import sat
from runs import BASE
from sat.errors import ConfigError, DownloadError, SatError
from sat.resources import MODEL_URLS, locate
from support import tiny, tree

pytestmark = pytest.mark.usefixtures("home")
WHOLE = {"m/model_config.json", "m/latest", "m/1/weights", "m/.sat-download.json"}


def fetched(url, **options):
    return (locate("m", url=url, **options) / "1" / "weights").read_bytes()


def starts(server):
    return [int(request.headers.get("Range", "bytes=0-")[6:-1]) for request in server.requests]


def test_a_page_then_half_a_zip_then_the_zip(server, home, archive, weights, files_in):
    for body, cause in [
        (b"\n<!DOCTYPE html>gone", "HTML"),
        (archive[:200_000], "truncated"),
        (b"\x1f\x8b", "not a zip"),
    ]:
        url = server.put(body)
        with pytest.raises(DownloadError, match=f"{url}.*{cause}"):
            fetched(url)
        assert not (home / "m").exists() and not files_in(home)
    assert fetched(server.put(archive)) == weights
    assert files_in(home) == WHOLE


def test_sha256(server, home, archive, weights, files_in):
    url, digest = server.put(archive), hashlib.sha256(archive).hexdigest()
    MODEL_URLS["m"] = f"{url}#sha256={'0' * 64}"
    with pytest.raises(DownloadError, match=f"{digest}, not the expected 0"):
        locate("m")
    assert not files_in(home)
    assert fetched(url, sha256=digest.upper()) == weights


def test_cuts_are_resumed_and_do_not_use_up_the_retries(server, archive, weights, monkeypatch):
    monkeypatch.setenv("SAT_DOWNLOAD_RETRIES", "1")
    server.faults = [{"stop_at": 70_000}] * 4
    assert fetched(server.put(archive)) == weights
    assert len(set(starts(server))) == 5 and "If-Range" in server.requests[-1].headers


def test_a_stall_is_resumed(server, archive, weights, monkeypatch):
    monkeypatch.setenv("SAT_DOWNLOAD_TIMEOUT", "0.3")
    server.faults = [{"stop_at": 200_000, "stall": True}]
    assert fetched(server.put(archive)) == weights
    assert starts(server)[-1] > 0


def test_a_server_that_ignores_ranges(server, archive, weights):
    server.honours, server.faults = set(), [{"stop_at": 200_000}]
    assert fetched(server.put(archive)) == weights


def test_no_resume_without_a_strong_validator(server, archive, weights):
    server.faults = [{"stop_at": 200_000, "headers": {"ETag": 'W/"1"'}}]
    assert fetched(server.put(archive)) == weights
    assert starts(server) == [0, 0]


@pytest.mark.parametrize("size", [400_000, 1000])
@pytest.mark.parametrize("honours", [{"Range", "If-Range"}, {"Range"}])
def test_a_file_that_changed_between_runs(honours, size, server, archive, zipped, monkeypatch):
    monkeypatch.setenv("SAT_DOWNLOAD_RETRIES", "0")
    server.honours, server.faults = honours, [{"stop_at": 200_000}]
    with pytest.raises(DownloadError, match="cut"):
        fetched(server.put(archive))
    new = os.urandom(size)
    assert fetched(server.put(zipped({"top/model_config.json": "{}", "top/latest": "1", "top/1/weights": new}))) == new
    assert starts(server)[1] > 0


def test_retry_after_is_obeyed(server, archive, weights):
    server.faults = [{"status": 500}, {"status": 429, "headers": {"Retry-After": 1}}]
    start = time.monotonic()
    assert fetched(server.put(archive)) == weights
    assert time.monotonic() - start >= 1


def test_a_malformed_retry_after_is_ignored(server, archive, weights):
    server.faults = [{"status": 503, "headers": {"Retry-After": "soon"}}]
    assert fetched(server.put(archive)) == weights


def test_retries_log_no_secret(server, archive, caplog):
    url = server.put(archive).replace("//", "//me:hunter2@") + "?key=hunter3"
    server.close()
    with caplog.at_level("INFO"), pytest.raises(DownloadError, match="tries: 5"):
        fetched(url)
    assert "hunter" not in caplog.text


@pytest.mark.parametrize(
    ("fault", "tries", "cause"),
    [
        ({"status": 404}, 1, "404"),
        ({"status": 403}, 1, "credentials"),
        ({"status": 503}, 5, "503"),
        ({"stop_at": 10}, 5, "cut"),
        ({"status": 429, "headers": {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}}, 1, "pause"),
        ({"status": 302, "body": b"", "headers": {"Location": "/m.zip"}}, 31, "redirects"),
        ({"headers": {"Content-Length": 10**18}}, 1, "MB free"),
    ],
)
def test_lasting_failures(fault, tries, cause, server, home, archive):
    server.faults, url = [fault] * 50, server.put(archive)
    with pytest.raises(DownloadError, match=f"{url}.*{cause}"):
        fetched(url)
    assert len(server.requests) == tries and not (home / "m").exists()


def test_a_redirect_elsewhere_drops_the_credentials(server, hub, archive, weights):
    hub.faults = [{"status": 302, "headers": {"Location": server.put(archive)}}]
    assert fetched(hub.url.replace("//", "//me:pw@") + "/m.zip") == weights
    assert "Authorization" in hub.requests[0].headers and "Authorization" not in server.requests[0].headers


def test_a_server_that_compresses_unasked(server, archive, weights):
    server.faults = [{"body": gzip.compress(archive), "headers": {"Content-Encoding": "gzip"}}]
    assert fetched(server.put(archive)) == weights


def test_secrets_are_neither_stored_nor_printed(server, home, archive, monkeypatch):
    def leaks(name, url):
        with pytest.raises(SatError) as caught:
            locate(name, url=url)
        stored = b"".join(path.read_bytes() for path in home.rglob("*.json"))
        return "hunter" in "".join(traceback.format_exception(caught.value)) or b"hunter" in stored

    monkeypatch.setenv("SAT_DOWNLOAD_RETRIES", "0")
    url = server.put(archive).replace("//", "//me:hunter2@") + "?key=hunter3"
    server.faults = [{"status": 403}, {"stop_at": 200_000}]
    assert not leaks("m", url) and not leaks("m", url)
    locate("m", url=url)
    assert not leaks("m", url + "4") and not leaks(url, None)
    assert not leaks("other", url.replace("hunter2", "hunter/2"))
    server.close()
    assert not leaks("other", url)


def test_an_unwritable_home(server, home, archive):
    home.write_text("a file")
    with pytest.raises(DownloadError, match="SAT_HOME"):
        fetched(server.put(archive))


def test_a_bad_setting(server, archive, monkeypatch):
    monkeypatch.setenv("SAT_DOWNLOAD_TIMEOUT", "soon")
    with pytest.raises(ConfigError, match="SAT_DOWNLOAD_TIMEOUT"):
        fetched(server.put(archive))


def test_eight_processes_fetch_it_once(server, home, archive, spawn, files_in):
    # The first reply holds the lock for a second, so that the others pile up behind it.
    server.faults = [{"status": 429, "headers": {"Retry-After": 1}}]
    children = [spawn(f"print(locate('m', url={server.put(archive)!r}))") for _ in range(8)]
    assert {child.communicate() for child in children} == {(f"{home / 'm'}\n", "")}
    assert len(server.requests) == 2 and files_in(home) == WHOLE


def test_a_killed_download_is_resumed_and_tidied(server, home, archive, weights, spawn, files_in):
    server.faults, url = [{"stop_at": 200_000, "stall": True}], server.put(archive)
    child, deadline = spawn(f"locate('m', url={url!r})"), time.monotonic() + 20
    while not any(path.stat().st_size for path in home.rglob("*.part")):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    child.kill()
    child.wait()
    assert not (home / "m").exists()
    assert fetched(url) == weights
    assert starts(server)[1] > 0 and files_in(home) == WHOLE


def test_a_failed_unpacking_does_not_cost_a_second_download(server, home, zipped, spawn):
    pytest.importorskip("resource")
    url = server.put(zipped({"config.json": "{}", "1/weights": bytes(1 << 20)}, compression=8))
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))"
    assert "DownloadError: Cannot save" in spawn(f"{limit}; locate('m', url={url!r})").communicate()[1]
    assert not (home / "m").exists()
    assert fetched(url) == bytes(1 << 20)
    assert starts(server) == [0, len(server.files["/m.zip"])]


def test_a_terminal_gets_a_progress_bar(server, archive, spawn):
    termios = pytest.importorskip("termios")
    screen, terminal = os.openpty()
    if hasattr(termios, "tcsetwinsize"):
        termios.tcsetwinsize(terminal, (24, 80))
    spawn(f"locate('m', url={server.put(archive)!r})", stderr=terminal).wait()
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as file:
        while text := file.read(4096):
            shown += text
    assert b"m.zip: 100%" in shown


def test_a_run_keeps_no_secret_of_its_models_url_and_resumes_under_a_new_signature(server, zipped, tmp_path, capsys):
    tiny().save_pretrained(tmp_path / "model")
    address = server.put(zipped(tree(tmp_path / "model"))).replace("://", "://me:hunter2@")
    for token in ("hunter3", "hunter4"):
        model = {"name": "m", "url": f"{address}?token={token}"}
        sat.train(BASE | {"model": model, "save": tmp_path / "run", "exit_interval": 1})
    said = capsys.readouterr().err
    assert "Resuming from step 1" in said and "hunter" not in said
    assert [name for name, content in tree(tmp_path / "run").items() if b"hunter" in content] == []


@pytest.mark.usefixtures("home")
class TestProxies:
    @pytest.fixture
    def origin(self, hub, monkeypatch):
        """An address on a loopback server that holds no archive, so that only the proxy can supply it."""
        for variable in ("NO_PROXY", "no_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"):
            monkeypatch.delenv(variable, raising=False)
        return f"{hub.url}/m.zip"

    @pytest.mark.parametrize("variable", ["ALL_PROXY", "HTTP_PROXY", "http_proxy"])
    def test_an_archive_comes_through_the_proxy(self, variable, origin, hub, server, archive, monkeypatch):
        server.put(archive)
        monkeypatch.setenv(variable, server.url)
        assert (locate("m", url=origin) / "latest").read_text() == "1"
        assert not hub.requests

    def test_no_proxy(self, origin, hub, server, archive, monkeypatch):
        monkeypatch.setenv("ALL_PROXY", hub.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        locate("m", url=server.put(archive))
        assert not hub.requests

    def test_a_proxy_that_is_down_is_named_and_not_bypassed(self, origin, hub, server, monkeypatch):
        server.close()
        monkeypatch.setenv("ALL_PROXY", server.url)
        with pytest.raises(DownloadError, match="connection to the proxy failed"):
            locate("m", url=origin)
        assert not hub.requests
