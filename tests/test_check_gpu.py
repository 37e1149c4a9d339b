"""`make check-gpu`, in its CPU mode: that it runs with little installed, notices wrong results, and keeps to time."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import torch

from benchmarks.check_gpu import __main__ as command
from benchmarks.check_gpu.parts import Check
from benchmarks.check_gpu.weights import SIZES
from benchmarks.speed.sides import Sat
from support import ROOT, python

#: Every Python that starts with this on its path lacks these packages, and stops at a connection.
BARE_MACHINE = """
import os, sys
sys.modules.update(deepspeed=None, google_crc32c=None)

def refuse_connections(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("Tried to connect:", arguments, flush=True)
        os._exit(3)

sys.addaudithook(refuse_connections)
"""
#: Starts a child, says which, and then neither ends nor obeys an interrupt.
HANGS = """
import signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print("child", child.pid, flush=True)
time.sleep(600)
"""


def run_parts(programs, limit, overall_limit):
    commands = {name: [sys.executable, "-c", program] for name, program in programs.items()}
    limits = dict.fromkeys(programs, 600) | {"hangs": limit}
    return command.run_parts(commands, limits, overall_limit, os.environ)


def test_the_cpu_mode_passes_without_deepspeed_crc32c_or_a_network(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE_MACHINE)
    result = python("-m", "benchmarks.check_gpu", "--cpu", cwd=ROOT, env={"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 0, result.stdout + result.stderr
    results, _, summary = result.stdout.partition("== results\n")[2].partition("== summary\n")
    parts = ("machine", "tests", "agreement", "decoding", "training")
    assert summary.splitlines() == [f"{part}: passed" for part in parts]
    for title in ("Logits, bf16", "batch 1, tokens/s", "batch 16, tokens/s", "tokens, ms"):
        assert any(title in line and "ratio" in line for line in results.splitlines()), title


@pytest.mark.slow
def test_the_cpu_mode_compiles_when_asked():
    result = python("-m", "benchmarks.check_gpu", "--cpu", "--only", "compiled", cwd=ROOT)
    assert result.returncode == 0 and "Compiled decoding, batch 1, tokens/s" in result.stdout, result.stderr


def test_without_a_gpu_it_says_so_and_fails():
    result = python("-m", "benchmarks.check_gpu", cwd=ROOT, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 1 and "no GPU" in result.stderr and "--cpu" in result.stderr
    assert "== tests" not in result.stdout


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_installs_nothing_and_takes_the_environment_that_there_is(tmp_path):
    def planned():
        make = ["make", "--dry-run", "--silent", "check-gpu", f"VENV={tmp_path}", "PYTHON=python3"]
        return subprocess.run(make, cwd=ROOT, capture_output=True, text=True, env={"PATH": os.environ["PATH"]}).stdout

    assert planned() == "python3 -m benchmarks.check_gpu\n"
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").touch()
    assert planned() == f"{tmp_path}/bin/python -m benchmarks.check_gpu\n"


@pytest.mark.parametrize("part", ["agreement", "decoding", "training"])
@pytest.mark.quick_cases(1)
def test_a_wrong_model_fails_the_part(part, tmp_path, monkeypatch):
    load = Sat.__init__

    def load_with_a_wrong_layer(self, job):
        load(self, job)
        with torch.no_grad():
            self.model.transformer.layers[0].attention.dense.weight.neg_()

    monkeypatch.setattr(Sat, "__init__", load_with_a_wrong_layer)
    check = Check("cpu", SIZES["tiny"], tmp_path)
    getattr(check, part)()
    assert check.failures and "WRONG" in (tmp_path / "results.txt").read_text()


def test_the_parts_go_on_after_one_fails_or_hangs(monkeypatch, capfd):
    monkeypatch.setattr(command, "GRACE", 0.1)
    outcomes = run_parts({"fails": "raise SystemExit(3)", "hangs": HANGS, "works": "pass"}, 2, 600)
    assert outcomes == {"fails": "FAILED with exit status 3", "hangs": "OUT OF TIME", "works": "passed"}
    assert command.report(outcomes) == 1
    children = [int(line.split()[1]) for line in capfd.readouterr().out.splitlines() if line.startswith("child")]
    for child in children:
        with suppress(psutil.NoSuchProcess):
            assert psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_the_overall_limit_cuts_a_part_short_and_leaves_out_the_rest(monkeypatch):
    monkeypatch.setattr(command, "GRACE", 0.1)
    outcomes = run_parts({"hangs": HANGS, "late": "pass"}, 600, 0.2)
    assert outcomes == {"hangs": "OUT OF TIME", "late": "NOT RUN: no time was left"}
    assert command.report(outcomes) == 1


def test_the_limits_come_to_less_than_eight_minutes():
    assert command.OVERALL_LIMIT + 2 * command.GRACE < 8 * 60
