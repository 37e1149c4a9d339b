"""A failure on one rank ends the others, soon and with its cause. `pytest -s` prints the seconds that each took."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from runs import BASE, weights
from sat.helpers import get_free_port
from support import ROOT, torchrun

SCRIPT = ROOT / "tests/ranks/failing.py"
CONFIG = BASE | {"task": "failing", "save": "run", "save_interval": 3, "train_iters": 5}
LAYOUTS = {
    "data": {},
    "tensor": {"model_parallel_size": 2},
    "zero": {"zero_stage": 3},
    "pipeline": {"pipeline_parallel_size": 2},
}
#: The rank that has each fault. Without torchrun the first also serves the others' rendezvous.
FAULTS = {"step": 1, "data": 1, "save": 0, "kill": 0}
#: Far below `distributed_timeout`, and with room for a busy machine.
SOON = 30
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plain_processes(ranks, fault, rank):
    """Each rank's stderr, once all have ended."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(get_free_port()), "WORLD_SIZE": str(ranks)}
    shared |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    command, processes = [sys.executable, SCRIPT, fault, str(rank), "run.yaml"], []
    with ExitStack() as stack:
        for number in range(ranks):
            errors = stack.enter_context(open(f"stderr-{number}", "w"))
            processes.append(subprocess.Popen(command, env=os.environ | shared | {"RANK": str(number)}, stderr=errors))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].kill)
        statuses = [process.wait(4 * SOON) for process in processes if process is not processes[rank]]
        Path("released").touch()
        assert statuses == [1] * (ranks - 1) and processes[rank].wait(SOON) != 0
    return [Path(f"stderr-{number}").read_text() for number in range(ranks)]


def check(launcher, settings, fault, rank, ranks=2):
    Path("run.yaml").write_text(json.dumps(CONFIG | settings))
    kind = "DataError" if fault == "data" else "ValueError"
    cause = f"Rank {rank} ended without a word" if "kill" in fault else f"Rank {rank} failed. {kind}: the planted fault"
    cause = "Timed out: rank 0 waited too long" if fault == "stall" else cause
    if launcher == "torchrun":
        result = torchrun(ranks, SCRIPT, fault, rank, "run.yaml", timeout=4 * SOON)
        assert result.returncode == 1 and ("SIGKILL" if "kill" in fault else "the planted fault") in result.stderr
        assert "kill" in fault or "the planted fault" in result.stderr.rpartition("Root Cause")[2]
    else:
        for number, text in enumerate(plain_processes(ranks, fault, rank)):
            assert cause in text if number != rank or fault == "stall" else "kill" in fault or "planted" in text, text
    seconds = time.time() - Path("struck").stat().st_mtime
    print(f"\n{launcher}, {ranks} ranks, {settings}, {fault}: {seconds:.1f} s")
    assert seconds < SOON
    for number in set(range(ranks)) - {rank}:
        assert cause in Path(f"run/logs/rank_{number}.log").read_text()
    # Only bad data leaves every rank between two steps, where they can still save.
    assert [path.name for path in Path("run").glob("[0-9]*")] == ["2"] * (fault == "data")
    assert fault != "data" or weights("run")


@pytest.mark.parametrize(
    ("launcher", "layout", "fault"),
    [
        pytest.param(launcher, layout, fault, marks=[slow] * ((launcher, layout, fault) != ("plain", "data", "step")))
        for launcher in ("plain", "torchrun")
        for layout in LAYOUTS
        for fault in FAULTS
    ],
)
def test_each_layout(launcher, layout, fault):
    check(launcher, LAYOUTS[layout], fault, FAULTS[fault])


@slow
@pytest.mark.parametrize("fault", ["step", "kill"])
def test_the_cause_reaches_ranks_that_share_no_group_with_it(fault):
    check("plain", LAYOUTS["tensor"], fault, 2, ranks=4)


@slow
@pytest.mark.parametrize(
    ("fault", "settings"),
    [
        ("linger", {}),
        ("kill-with-worker", {"num_workers": 1}),
        ("stall", {"distributed_timeout": 10}),
        ("gather", LAYOUTS["zero"]),
    ],
)
def test_no_rank_waits_for_one_whose_sockets_stay_open(fault, settings):
    check("plain", settings, fault, 1)


@slow
def test_a_rank_that_is_only_slow_fails_none():
    result = torchrun(3, SCRIPT.with_name("late.py"))
    assert result.returncode == 0, result.stderr
