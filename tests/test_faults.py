"""A few of the faults that `faults.py` injects by the hundred."""

import sys

import pytest

from support import ROOT, python


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and needs Linux's limits")
def test_no_writer_loses_anything_when_killed_or_out_of_room():
    result = python(ROOT / "tests/faults.py", "--kills", 8, timeout=1200)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "| tokenize, over a pair |" in result.stdout and "| async_save, 2 pipeline stages |" in result.stdout
