"""Runs that are signalled or killed, in real processes, end with the weights of one that was not."""

import json
import signal

import pytest
import torch

import sat
from runs import BASE, DROPOUT, figures, optimizer_state, weights
from support import python, torchrun

CONFIG = BASE | {"model": DROPOUT, "train_iters": 9, "save_interval": 2, "keep_last": 2, "lr_decay_style": "cosine"}
#: Loaded with --import. It sends this process a signal at the place that the environment names, once.
SABOTAGE = """
import os, pathlib, sys
from sat.training import trainer
from sat.training import step_writer

def sabotage(owner, name, number, call):
    original, calls = getattr(owner, name), []
    def replacement(*args, **kwargs):
        calls.append(1)
        if len(calls) == call:
            os.killpg(0, number) if number == 2 else os.kill(os.getpid(), number)
        return original(*args, **kwargs)
    setattr(owner, name, replacement)

if (os.environ.get("RANK", "1"), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")) == ("1", "0"):
    exec(os.environ["SABOTAGE"])
"""
ATTEMPTS = [
    ("sabotage(trainer.Trainer, '_update', 9, 2)", -9),  # before any checkpoint
    ("sabotage(step_writer, 'write_safetensors', 9, 4)", -9),  # between the weights and the optimizer
    ("sabotage(pathlib.Path, 'rename', 9, 6)", -9),  # while the files move into place
    ("sabotage(trainer.Trainer, '_update', 15, 1)", 128 + signal.SIGTERM),
    ("sabotage(trainer.Trainer, '_update', 2, 2)", 128 + signal.SIGINT),
]


@pytest.fixture
def command(tmp_path):
    (tmp_path / "sabotage.py").write_text(SABOTAGE)
    (tmp_path / "run.yaml").write_text(json.dumps(CONFIG | {"save": str(tmp_path / "run")}))
    return ["-m", "sat", "train", "--import", tmp_path / "sabotage.py", tmp_path / "run.yaml"]


@pytest.mark.slow
def test_kills_and_signals_lose_nothing(command, tmp_path):
    steps = []
    for sabotage, status in ATTEMPTS:
        workers = ["num_workers=1"] * (status == 128 + signal.SIGINT)  # Ctrl-C goes to the whole process group
        result = python(
            *command,
            *workers,
            env={"SABOTAGE": sabotage, "OMP_NUM_THREADS": str(torch.get_num_threads())},
            start_new_session=True,
        )
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        if len(steps) or "write_safetensors" in sabotage:
            weights(tmp_path / "run")  # it opens, whatever was cut short
            steps.append(int((tmp_path / "run/latest").read_text()))
    assert steps == [2, 4, 5, 7]
    sat.train(tmp_path / "run.yaml")
    sat.train(CONFIG | {"save": tmp_path / "whole"})
    ours, whole = ([weights(tmp_path / name), optimizer_state(tmp_path / name)] for name in ("run", "whole"))
    torch.testing.assert_close(ours, whole, atol=0, rtol=0)
    assert figures(tmp_path / "run") == figures(tmp_path / "whole")
    assert {path.name for path in (tmp_path / "run").iterdir()} == {
        path.name for path in (tmp_path / "whole").iterdir()
    }


@pytest.mark.slow
def test_torchrun_restarts_a_run_that_lost_a_rank(command, tmp_path, monkeypatch):
    monkeypatch.setenv("SABOTAGE", "sabotage(trainer.Trainer, '_update', 9, 6)")
    result = torchrun(2, "--max-restarts", 1, *command, "distributed_timeout=60")
    assert result.returncode == 0 and "Resuming from step 4" in result.stderr, result.stderr
    sat.train(CONFIG | {"save": tmp_path / "whole", "gradient_accumulation_steps": 2})
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"), atol=1e-5, rtol=0)
    assert [line["step"] for line in figures(tmp_path / "run")] == list(range(1, 10))
    assert "step 9" in (tmp_path / "run/logs/rank_1.log").read_text()
