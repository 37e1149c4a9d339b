"""Which place answers for a name, and which requests are refused."""

import hashlib
from pathlib import Path

import pytest

from sat.errors import ConfigError, DownloadError, ModelNotFoundError, SatWarning
from sat.resources import auto_create, locate
from sat.resources.urls import MODEL_URLS

pytestmark = pytest.mark.usefixtures("home")
DIGEST = "ab" * 32


def by_hand(folder):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    return folder.absolute()


def test_each_place_beats_the_later_ones(tmp_path, server, hub, zipped, monkeypatch):
    def origin(attempt, **options):
        return (locate("m", home_path=tmp_path / attempt, **options) / "config.json").read_text()

    hub.publish({"config.json": "hub", "model.safetensors": "w"}, "m")
    monkeypatch.setenv("SAT_URL", server.url + "/base/?key=1")
    assert origin("a") == "hub"
    assert server.requests[0].path == "/base/m.zip?key=1"
    server.put(zipped({"config.json": "SAT_URL"}), "/base/m.zip")
    assert origin("b") == "SAT_URL"
    assert origin("c", revision="main") == "hub"
    MODEL_URLS["m"] = server.put(zipped({"config.json": "registered"}), "/r.zip")
    assert origin("d") == "registered"
    url = server.put(zipped({"config.json": "url"}))
    assert origin("e", url=url) == "url"
    by_hand(tmp_path / "f" / "m")
    assert origin("f", url=url) == "{}"
    here = by_hand(Path("m"))
    assert locate("m", home_path=tmp_path / "f") == here
    with pytest.warns(SatWarning, match="url= is not used"):
        assert locate("m", url=url) == here


def test_tilde_and_default_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SAT_HOME")
    folder = by_hand(tmp_path / ".sat_models" / "m")
    assert locate("m") == locate("~/.sat_models/m") == locate("m", home_path="~/.sat_models") == folder


def test_auto_create_ignores_the_working_directory(tmp_path, server, archive):
    by_hand(Path("m"))
    assert auto_create("m", path=tmp_path / "store", url=server.put(archive)) == str(tmp_path / "store" / "m")
    assert auto_create("m", path=tmp_path / "store", url="local") == str(tmp_path / "store" / "m")
    assert len(server.requests) == 1


def test_a_file_gets_the_folder_to_pass():
    folder = by_hand(Path("ckpt"))
    with pytest.raises(ModelNotFoundError) as caught:
        locate("ckpt/config.json")
    assert str(caught.value).endswith(f"Pass the folder instead: {folder}")


@pytest.mark.parametrize(
    "name", ["./m", "../m", "~/no such model", "/no/such/m", "a/b/c", "org/../../m", "a\\b", "a\0b", "", Path("m")]
)
def test_a_missing_path_uses_no_network_and_writes_nothing(name, server, hub, home, archive, monkeypatch):
    monkeypatch.setenv("SAT_URL", server.url)
    for options in ({}, {"url": server.put(archive)}):
        with pytest.raises(ModelNotFoundError):
            locate(name, **options)
    assert not server.requests and not hub.requests and not home.exists()


@pytest.mark.parametrize("name", ["./runs/frist", "runs/frist"])
def test_did_you_mean_a_sibling(name):
    by_hand(Path("runs/first"))
    with pytest.raises(ModelNotFoundError, match=r"Did you mean '(\./)?runs/first'"):
        locate(name)


def test_not_found_lists_every_place(server, hub, home, monkeypatch):
    monkeypatch.setenv("SAT_URL", server.url)
    by_hand(home / "my-model")
    with pytest.raises(ModelNotFoundError) as caught:
        locate("my-modl")
    for text in (Path.cwd() / "my-modl", home / "my-modl", "MODEL_URLS", server.url, hub.url, "mean 'my-model'"):
        assert str(text) in str(caught.value)


def test_a_failing_mirror_does_not_fall_back_to_the_hub(server, hub, monkeypatch):
    monkeypatch.setenv("SAT_URL", server.url)
    server.faults = [{"status": 403}]
    with pytest.raises(DownloadError, match="403"):
        locate("m")
    assert not hub.requests


@pytest.mark.parametrize("options", [{"url": "local"}, {"local_files_only": True}])
@pytest.mark.parametrize("name", ["registered", "m"])
def test_local_never_downloads(name, options, server, hub, archive, monkeypatch):
    MODEL_URLS["registered"] = server.put(archive)
    monkeypatch.setenv("SAT_URL", server.url)
    with pytest.raises(ModelNotFoundError, match="not asked"):
        locate(name, **options)
    assert not server.requests and not hub.requests


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("here", {"revision": "v1"}, "revision="),
        ("here", {"sha256": DIGEST}, "local folder"),
        ("at-home", {"revision": "v1"}, "revision="),
        ("at-home", {"sha256": DIGEST}, "local folder"),
        ("registered", {"revision": "v1"}, "MODEL_URLS"),
        ("registered", {"sha256": "cd" * 32}, "Drop one"),
        ("m", {"url": "http://127.0.0.1/m.zip", "revision": "v1"}, "Drop one"),
        ("m", {"url": "http://127.0.0.1/m.zip#md5=00"}, "ignored"),
        ("m", {"url": "file:///m.zip"}, "unzip it"),
        ("m", {"sha256": DIGEST}, "has no URL"),
        ("m", {"sha256": "abc"}, "64 hex"),
        ("m", {"revision": "../../x"}, "not a branch"),
        (None, {}, "str or a path"),
    ],
)
def test_options_that_would_be_ignored_are_refused(name, options, message, home, server):
    by_hand(Path("here"))
    by_hand(home / "at-home")
    MODEL_URLS["registered"] = f"{server.url}/m.zip#sha256={DIGEST}"
    with pytest.raises(ConfigError, match=message):
        locate(name, **options)


def test_a_cached_name_keeps_its_origin(server, home, archive):
    url, digest = server.put(archive), hashlib.sha256(archive).hexdigest()
    entry = locate("m", url=url + "?id=1&X-Amz-Signature=a&X-Amz-Date=1")
    for same in ({}, {"url": url + "?X-Amz-Date=2&X-Amz-Signature=b&id=1"}, {"url": url + "2", "sha256": digest}):
        assert locate("m", **same) == entry
    for other in ({"url": url + "?id=2"}, {"url": url + "2?id=1"}, {"sha256": DIGEST}):
        with pytest.raises(ConfigError) as caught:
            locate("m", **other)
        assert f"delete {entry}" in str(caught.value)
    (entry / ".sat-download.json").write_text('{"version": 2}')
    with pytest.raises(DownloadError, match="newer version"):
        locate("m", url=url)
    assert len(server.requests) == 1


def test_an_organisation_folder_is_not_a_model(server, home, archive):
    url = server.put(archive)
    assert locate("org/m", url=url) == home / "org" / "m"
    with pytest.raises(ModelNotFoundError):
        locate("org")
    with pytest.raises(DownloadError, match="is not a model"):
        locate("org", url=url)
    (home / "empty").mkdir()
    assert (locate("empty", url=url) / "latest").is_file()
    with pytest.raises(DownloadError, match="inside the model"):
        locate("empty/m", url=url)


def test_nothing_heavy_is_imported_for_a_local_model(spawn, home):
    by_hand(home / "m")
    heavy = {"torch", "requests", "filelock", "tqdm", "huggingface_hub"}
    assert spawn(f"locate('m'); print(sys.modules.keys() & {heavy})").communicate() == ("set()\n", "")
