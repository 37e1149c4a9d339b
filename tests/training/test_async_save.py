"""With `async_save`, training goes on while a step is written, and the folder ends up as it would without."""

import errno
import os
import random
import signal
from pathlib import Path

import pytest
import torch

import sat
from held_writer import Witness, assert_same_files, held
from ranks import harness
from runs import BASE, DROPOUT, figures, lines, weights
from sat.errors import CheckpointError
from sat.model.pretrained import lineage
from sat.training import Callback, snapshots, step_writer
from sat.training.run_folder import steps_in
from support import ROOT, close, tiny

RUN = BASE | {"model": DROPOUT | {"num_layers": 1}, "train_iters": 6, "save_interval": 2, "save": "run"}
ASYNC = RUN | {"async_save": True}
RESTLESS = {"mixins": {"restless": {"class": "Restless"}}, "freeze": "transformer.layers.0.mlp"}
SCRIPT = ROOT / "tests/ranks/async_saving.py"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)


def saved():
    return [int(tag) for tag in steps_in(Path("run"))]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.quick_cases(4)
def test_the_files_are_those_of_a_run_that_waits_whenever_the_writer_runs(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr("sat.checkpoint.lazy_tensor._BLOCK_BYTES", chance.choice([3000, 1 << 25]))
    settings = RUN | RESTLESS | {"save_interval": chance.choice([1, 2, 4]), "keep_last": chance.choice([0, 1, 2])}
    settings |= chance.choice([{}, {"bf16": True}, {"optimizer": "torch.optim.RMSprop"}])
    del settings["adam_eps"]
    settings |= chance.choice([{}, {"keep_best": "val_loss", "valid_data": "generated:4", "eval_interval": 1}])
    plain, finishes_at = Witness(), chance.sample(range(1, 7), 2)
    expected = sat.train(settings, callbacks=[plain])
    reference = Path("run").rename("reference")
    with held() as writer:
        witness = Witness(lambda state: state.step in finishes_at and writer.finish())
        model = sat.train(settings | {"async_save": True}, callbacks=[witness])
    assert_same_files(Path("run"), reference)
    assert figures(Path("run")) == figures(reference)
    assert [step for step, _ in witness.saves] == [step for step, _ in plain.saves]
    assert lineage.known(model) == lineage.known(expected)
    close(model.state_dict(), expected.state_dict(), 0)


def test_steps_are_taken_while_the_writer_is_held_and_all_else_follows_its_commit():
    seen = {}

    def look(state):
        if state.step == 5:
            writer.finish()
        latest = Path("run/latest").read_text() if saved() else None
        seen[state.step] = (saved(), latest, [base.iteration for base in lineage.known(state.model)])

    with held() as writer:
        witness = Witness(look)
        sat.train(ASYNC | {"train_iters": 10, "save_interval": 3, "keep_last": 1}, callbacks=[witness])
    assert seen[4] == ([], None, [])
    assert seen[5] == ([3], "3", [])  # the writer commits by itself, and the run learns of it after the step
    assert seen[6] == seen[9] == ([3], "3", ["3"])
    assert seen[10] == ([6], "6", ["3", "6"])
    assert witness.saves == [(3, 5), (6, 9), (9, 10), (10, 10)] and saved() == [10]


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("harm", "raised", "steps"),
    [
        (lambda state: state.stop(), None, [2, 3]),
        (lambda _: os.kill(os.getpid(), signal.SIGTERM), SystemExit, [2, 3]),
        (lambda _: fail(), ZeroDivisionError, [2, 3]),
        ("in the update", ZeroDivisionError, [2]),
        ("exit_interval", None, [2, 3]),
    ],
    ids=["stop", "signal", "error that saves", "error that cannot save", "exit_interval"],
)
def test_each_way_to_end_waits_for_the_writer_and_resumes_exactly(harm, raised, steps, monkeypatch):
    settings = ASYNC | {"train_iters": 4}

    def after_step(state):
        if state.step == 3 and callable(harm):
            harm(state)
        if state.step == 2 and harm == "in the update":
            patch.setattr("sat.training.trainer.Trainer._update", lambda *_: fail())

    with held(), monkeypatch.context() as patch, pytest.raises(raised) if raised else patch.context():
        sat.train(settings | {"exit_interval": 3 if harm == "exit_interval" else None}, callbacks=[Witness(after_step)])
    assert saved() == steps
    close(sat.train(settings).state_dict(), sat.train(RUN | {"train_iters": 4, "save": "whole"}).state_dict(), 0)
    assert figures(Path("run")) == figures(Path("whole"))


def test_a_second_ctrl_c_stops_the_writer_and_leaves_nothing_of_its_step():
    def interrupt(state):
        if state.step == 5:
            raise KeyboardInterrupt

    with held(), pytest.raises(KeyboardInterrupt):
        sat.train(ASYNC, callbacks=[Witness(interrupt)])
    assert saved() == [2] and not list(Path("run").glob(".sat-*"))


def fill_the_disk_at(step, monkeypatch):
    write = step_writer.write_safetensors

    def write_or_fail(tensors, path):
        write(tensors, path)
        if path.parent.name == str(step):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(step_writer, "write_safetensors", write_or_fail)


def test_a_full_disk_stops_the_run_at_the_next_step_and_keeps_the_earlier_checkpoint(monkeypatch):
    settings = ASYNC | {"keep_last": 1, "train_iters": 8}
    with monkeypatch.context() as patch, held() as writer, pytest.raises(OSError, match=r"No space .* writing .*run"):
        fill_the_disk_at(4, patch)
        witness = Witness(lambda state: state.step == 5 and writer.finish())
        sat.train(settings, callbacks=[witness])
    assert witness.saves == [(2, 4)] and witness.steps[-1] == 5
    assert saved() == [2] and not list(Path("run").glob(".sat-*"))
    sat.train(settings)
    assert [line["step"] for line in lines(Path("run"))] == list(range(1, 9))


def test_a_failure_of_the_writer_does_not_hide_the_error_that_ends_the_run(monkeypatch):
    def break_the_update(state):
        if state.step == 2:
            monkeypatch.setattr("sat.training.trainer.Trainer._update", lambda *_: fail())

    fill_the_disk_at(2, monkeypatch)
    with held(), pytest.raises(ZeroDivisionError) as caught:
        sat.train(ASYNC, callbacks=[Witness(break_the_update)])
    assert "Saving step 2 failed too" in caught.value.__notes__[0] and "No space" in caught.value.__notes__[0]


def test_an_error_in_on_save_costs_none_of_the_steps_since():
    class Upload(Callback):
        def on_save(self, state):
            fail()

    with held() as writer, pytest.raises(ZeroDivisionError):
        sat.train(ASYNC, callbacks=[Upload(), Witness(lambda state: state.step == 3 and writer.finish())])
    assert saved() == [2, 3]


def test_the_copy_is_one_checkpoint_large_and_its_buffers_are_reused(monkeypatch):
    take, addresses = snapshots.Snapshots.take, []

    def recorded(self, content):
        content = take(self, content)
        addresses.append([(buffer, buffer.data_ptr()) for buffer in self._buffers])
        return content

    monkeypatch.setattr(snapshots.Snapshots, "take", recorded)
    model = sat.train(ASYNC | {"freeze": "transformer.word_embeddings"})
    assert len(addresses) == 3 and len({frozenset(address for _, address in each) for each in addresses}) == 1
    expected = sum(3 * p.nbytes + 4 if p.requires_grad else p.nbytes for p in model.parameters())
    assert sum(buffer.nbytes for buffer, _ in addresses[0]) == expected
    assert Path("run/logs/rank_0.log").read_text().count(f"keeps {expected / 1e6:.1f} MB") == 1
    close(weights(Path("run")), model.state_dict(), 0)


def test_too_little_host_memory_names_the_setting(monkeypatch):
    empty = torch.empty

    def refusing(*arguments, **options):
        return empty(1 << 60) if "pin_memory" in options else empty(*arguments, **options)

    model = tiny(vocab_size=1003)
    monkeypatch.setattr(torch, "empty", refusing)
    with pytest.raises(CheckpointError, match=r"out of host memory.*async_save: false"):
        sat.train({key: value for key, value in ASYNC.items() if key != "model"}, model)


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    return harness.launch(SCRIPT, 2, tmp_path_factory.mktemp("async"))


@pytest.mark.slow
@pytest.mark.parametrize("check", harness.check_names(SCRIPT))
def test_on_two_ranks(on_two_ranks, check):
    assert not on_two_ranks[check], on_two_ranks[check]
