"""What an archive may hold."""

import random
import stat
import zipfile

import pytest

from sat.errors import DownloadError
from sat.resources import archive as limits
from sat.resources import locate

pytestmark = pytest.mark.usefixtures("home")


def symlink(name):
    info = zipfile.ZipInfo(name)
    info.external_attr = (stat.S_IFLNK | 0o777) << 16
    return info


@pytest.mark.parametrize(
    "names",
    [
        ["config.json", "1/w"],
        ["./config.json", "./1/w"],
        ["any name/", "any name/config.json", "any name/1/w", "README.txt"],
        ["top\\config.json", "top\\1\\w"],
        ["top/config.json", "top/1/w", "top/.DS_Store", "top/._config.json", "__MACOSX/config.json"],
    ],
)
def test_the_checkpoint_is_at_the_root_or_in_one_folder(names, server, zipped, files_in):
    folder = locate("m", url=server.put(zipped(dict.fromkeys(names, ""))))
    assert files_in(folder) == {"config.json", "1/w", ".sat-download.json"}


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "no checkpoint"),
        (["notes.txt"], "no checkpoint.*notes.txt"),
        (["a/b/config.json"], "no checkpoint"),
        (["a/config.json", "b/adapter_config.json"], r"several checkpoints \(a, b\)"),
        (["config.json", "../../../evil"], "outside"),
        (["config.json", "..\\evil"], "outside"),
        (["config.json", "C:evil"], "outside"),
        (["config.json", symlink("link")], "symbolic link"),
        (["config.json", "./config.json"], "twice"),
        (["config.json", "a", "a/b"], "clashes"),
        (["config.json", "a/" * 40 + "b"], "nested"),
    ],
)
def test_refusals_leave_nothing(names, cause, server, zipped, tmp_path, files_in):
    with pytest.raises(DownloadError, match=cause):
        locate("m", url=server.put(zipped(dict.fromkeys(names, "x"))))
    assert not files_in(tmp_path)


def test_an_absolute_name(server, zipped, tmp_path):
    with pytest.raises(DownloadError, match="outside"):
        locate("m", url=server.put(zipped({"config.json": "", str(tmp_path / "evil"): "x"})))
    assert not (tmp_path / "evil").exists()


@pytest.mark.parametrize(
    ("limit", "cause"), [("MAX_ENTRIES", "2 entries"), ("MAX_TABLE_BYTES", "table"), ("EXPANSION_FLOOR", "expand")]
)
def test_limits(limit, cause, server, zipped, monkeypatch):
    url = server.put(zipped({"config.json": "", "zeros": bytes(1 << 20)}, zipfile.ZIP_DEFLATED))
    assert (locate("within", url=url) / "zeros").stat().st_size == 1 << 20
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(DownloadError, match=cause):
        locate("beyond", url=url)


def test_damage_is_reported_or_harmless(zipped, tmp_path):
    whole, chance = zipped({"config.json": "{}" * 50}, zipfile.ZIP_DEFLATED), random.Random(0)
    refused = 0
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= chance.randrange(1, 256)
        (tmp_path / "m.zip").write_bytes(damaged)
        try:
            limits.unpack(tmp_path / "m.zip", tmp_path / str(position), "m.zip")
        except limits.BadArchiveError:
            refused += 1
        else:
            assert (tmp_path / str(position) / "config.json").read_text() == "{}" * 50
    assert refused > len(whole) / 3
