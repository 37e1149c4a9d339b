"""Writers to one folder do not harm each other."""

import itertools
import sys

import pytest

from sat.checkpoint.staging import remove_abandoned, staged
from support import tree


def write(folder, moment):
    """Stage two files, while another writer tidies up before one of the calls to the system. Returns their number."""
    calls = itertools.count()

    def interrupt(frame, event, function):
        is_system = event == "c_call" and function.__name__ in ("mkdir", "open", "flock", "rename", "fsync")
        if is_system and next(calls) == moment:
            remove_abandoned(folder)

    sys.setprofile(interrupt)
    try:
        with staged(folder, overwrite=True) as stage:
            for name in "ab":
                (stage / name).write_bytes(b"new")
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("existed", [True, False])
def test_a_live_stage_is_never_taken_for_abandoned(tmp_path, existed):
    for moment in itertools.count():
        folder = tmp_path / str(moment) / "target"
        if existed:
            folder.mkdir(parents=True)
            (folder / "a").write_bytes(b"old")
        calls = write(folder, moment)
        assert tree(folder) == {"a": b"new", "b": b"new"} and not list(folder.parent.rglob(".sat*")), moment
        if moment >= calls:
            break
    assert moment > 8
