"""Reading text and JSON, and replacing a file."""

import pytest

from sat.errors import CheckpointError
from sat.files import atomic_write, read_json, read_json_or_empty, read_optional_json, read_text, write_json


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding(codec, tmp_path):
    (tmp_path / "a.json").write_bytes('\ufeff{"name": "café 猫"}'.encode(codec))
    assert read_json(tmp_path / "a.json") == {"name": "café 猫"}


def test_bytes_without_a_mark_are_never_taken_for_utf16(tmp_path):
    (tmp_path / "ids").write_bytes(b"\x41\x00\xff\x30")
    with pytest.raises(CheckpointError, match="line 1: this is not UTF-8"):
        read_text(tmp_path / "ids")


def test_only_the_lenient_reader_passes_over_damage(tmp_path):
    path = tmp_path / "a.json"
    assert read_optional_json(path) == read_json_or_empty(path) == {}
    path.write_text('{"a": 1')
    assert read_json_or_empty(path) == {}
    with pytest.raises(CheckpointError, match="line 1, column 8"):
        read_optional_json(path)


def test_a_file_is_replaced_only_when_the_write_is_complete(tmp_path):
    path = tmp_path / "new" / "a.json"
    write_json({"a": 1}, path)
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        file.flush()
        assert read_json(path) == {"a": 1}
        raise KeyboardInterrupt
    assert read_json(path) == {"a": 1} and list(path.parent.iterdir()) == [path]
    with atomic_write(path) as file:
        file.write(b"whole")
    assert path.read_bytes() == b"whole" and list(path.parent.iterdir()) == [path]


def test_a_write_clears_away_unfinished_ones_without_failing_them(tmp_path):
    path = tmp_path / "a [1].json"
    with atomic_write(path) as unfinished:
        unfinished.write(b"slow")
        write_json({"a": 1}, path)
        assert list(tmp_path.iterdir()) == [path]
    assert read_json(path) == {"a": 1}
