"""`hf:org/name`, with the real `datasets` client and a loopback hub."""

import hashlib
import io
import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sat.data_utils.sources import find_files
from sat.errors import DataError
from support import python

CARD = """---
configs:
- config_name: short
  default: true
  data_files:
  - {split: train, path: short/train-*}
  - {split: test, path: short/test-*}
- config_name: long
  data_files:
  - {split: train, path: long/train-*}
---
"""
#: Prints the texts of each source, or its error. `datasets` reads HF_ENDPOINT once, so it gets a process of its own.
READ = """
import json, sys
from sat.data_utils.formats.tables import Columns
from sat.data_utils.records import read_records
from sat.data_utils.sources import find_files
from sat.errors import DataError
found = {}
for source in sys.argv[1:]:
    try:
        files = find_files(source)
        found[source] = [record.text("text") for file in files for record in read_records(file, Columns([]))]
    except DataError as error:
        found[source] = str(error)
print(json.dumps(found))
"""


def parquet(*texts):
    file = io.BytesIO()
    pq.write_table(pa.table({"text": texts}), file)
    return file.getvalue()


def serve_datasets(hub, repositories):
    """Make the hub answer the routes that `load_dataset` uses. `repositories` maps (name, branch) to files."""
    commits = {key: hashlib.sha1(repr(files).encode()).hexdigest() for key, files in repositories.items()}
    reply_class = type(hub.reply(type("Request", (), {"route": "/none"})))

    def reply(request):
        parts = request.route.removeprefix("/api").removeprefix("/datasets/").split("/")
        name, action, revision, path = "/".join(parts[:2]), parts[2:3], "".join(parts[3:4]), "/".join(parts[4:])
        key = next((key for key in commits if key[0] == name and (revision or "main") in (key[1], commits[key])), None)
        if key is None:
            return reply_class(404, headers={"X-Error-Code": "RepoNotFound"})
        files, headers = repositories[key], {"X-Repo-Commit": commits[key]}
        if action in ([], ["revision"]):
            info = {"id": name, "sha": commits[key], "siblings": [{"rfilename": file} for file in files]}
            return reply_class(200, json.dumps(info).encode())
        if action == ["tree"]:
            entries = [
                {"type": "directory", "path": folder, "oid": "0"} for folder in {str(Path(f).parent) for f in files}
            ]
            entries += [{"type": "file", "path": file, "size": len(body), "oid": "0"} for file, body in files.items()]
            folder, is_recursive = Path(path), "recursive=true" in request.path.lower()
            below = [entry for entry in entries if folder in Path(entry["path"]).parents]
            tree = [entry for entry in below if is_recursive or Path(entry["path"]).parent == folder]
            if tree:
                return reply_class(200, json.dumps(tree).encode())
        if action == ["resolve"] and path in files:
            return reply_class(200, files[path], headers | {"ETag": f'"{hashlib.sha1(files[path]).hexdigest()}"'})
        return reply_class(404, headers=headers | {"X-Error-Code": "EntryNotFound"})

    hub.reply = reply


def read_in_child(hub, *sources, **variables):
    """The hub is the proxy too, so a request for any other host ends there."""
    proxies = {
        name: hub.url for scheme in ("http", "https", "all") for name in (f"{scheme}_proxy", f"{scheme.upper()}_PROXY")
    }
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_XET": "1"}
    local = {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1", "HF_DATASETS_CACHE": str(Path("cache").absolute())}
    result = python("-c", READ, *sources, env=proxies | quiet | local | variables, timeout=120)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_a_dataset_by_name_configuration_split_and_revision(hub, home):
    pytest.importorskip("datasets")
    files = {"README.md": CARD.encode(), "long/train-0.parquet": parquet("long")}
    files |= {"short/train-0.parquet": parquet("a", "b", "c"), "short/test-0.parquet": parquet("t")}
    script = {"coded.py": b"open('ran', 'w')", "train.jsonl": b'{"text": "a"}\n'}
    repositories = {("org/notes", "main"): files, ("org/notes", "v1"): files | {"long/train-0.parquet": parquet("old")}}
    serve_datasets(hub, repositories | {("org/coded", "main"): script})
    expected = {
        "hf:org/notes:train": ["a", "b", "c"],
        "hf:org/notes/short:test": ["t"],
        "hf:org/notes:train[1:]": ["b", "c"],
        "hf:org/notes/long@v1": ["old"],
        "hf:org/notes/long": ["long"],
    }
    errors = {
        "hf:org/notes": "has the splits train, test. Name one, as in hf:org/notes:train",
        "hf:org/notes:dev": "['train', 'test']",
        "hf:org/notes/wide": "['short', 'long']",
        "hf:org/none": "HF_TOKEN",
        "hf:org/coded": "scripts are no longer supported",
    }
    found = read_in_child(hub, *expected, *errors)
    assert {source: found[source] for source in expected} == expected
    for source, message in errors.items():
        assert message in found[source]
    assert not Path("ran").exists()

    hub.requests.clear()
    source = "hf:org/notes/short:test"
    assert read_in_child(hub, source, HF_HUB_OFFLINE="1") == {source: ["t"]} and not hub.requests


def test_a_missing_path_is_not_looked_up(hub, home):
    with pytest.raises(DataError, match=r"no such file.*give hf:org/notes$"):
        find_files("org/notes")
    with pytest.raises(DataError, match=r"Megatron prefix\.$"):
        find_files("data/notes.jsonl")
    with pytest.raises(DataError, match="should be hf:ORG/NAME"):
        find_files("hf:json")
    Path("org/notes").mkdir(parents=True)
    with pytest.raises(DataError, match="also a path here"):
        find_files("hf:org/notes")
    assert not hub.requests


def test_without_a_library_that_runs_no_code_it_says_what_to_install(hub, home, monkeypatch):
    for module in (None, type("datasets", (), {"__version__": "3.6.0"})):
        monkeypatch.setitem(sys.modules, "datasets", module)
        with pytest.raises(DataError, match=r"pip install 'sat-transformers\[datasets\]'"):
            find_files("hf:org/notes")
