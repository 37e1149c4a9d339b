"""Holds the background writer of `async_save`, so that a test decides when it runs, and compares runs file by file."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from sat import BaseMixin, non_conflict
from sat.checkpoint import checksums
from sat.training import Callback, savers
from sat.training.step_writer import StepWriter


@contextmanager
def held():
    """Keep each save from starting until the run waits for it, or the test calls `finish()` on what this yields."""
    write, start, wait, jobs, gate = StepWriter.write, savers._Job.__init__, savers._Job.wait, [], threading.Event()

    def held_write(writer, content):
        assert threading.current_thread() is not threading.main_thread() and gate.wait(120)
        write(writer, content)

    def start_held(job, *arguments):
        assert all(earlier.is_done for earlier in jobs), "two saves at once"
        gate.clear()
        jobs.append(job)
        start(job, *arguments)

    def open_and_wait(job):
        gate.set()
        wait(job)

    with (
        mock.patch.object(StepWriter, "write", held_write),
        mock.patch.multiple(savers._Job, __init__=start_held, wait=open_and_wait),
    ):
        yield SimpleNamespace(finish=lambda: jobs and open_and_wait(jobs[-1]))
    assert all(job.is_done for job in jobs), "the run ended before its writer"


class Restless(BaseMixin):
    """Changes a frozen weight behind autograd's back, a buffer and a list, all in place and in each training pass."""

    def __init__(self):
        super().__init__()
        self.average = torch.nn.Parameter(torch.zeros(32), requires_grad=False)
        self.register_buffer("passes", torch.zeros((), dtype=torch.long))
        self.lengths = []

    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        words = old_impl(input_ids, **kw_args)
        if self.training:
            self.average.data.lerp_(words.detach().mean((0, 1)), 0.1)
            self.passes += 1
            self.lengths.append(input_ids.size(1))
        return words + self.average.clone()


class Witness(Callback):
    """Keeps a state that grows in place, and notes each `on_save` with the step that training has reached by then."""

    def __init__(self, after_step=lambda state: None):
        self.after_step, self.steps, self.saves = after_step, [], []

    def on_step_end(self, state):
        self.steps.append(state.step)
        self.after_step(state)

    def on_save(self, state):
        assert (state.folder / "latest").read_text() == str(state.step)
        self.saves.append((state.step, self.steps[-1]))

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def assert_same_files(folder, reference):
    """The two runs must have had the same `save`. Only their logs and their record of `async_save` may differ."""
    ours, theirs = (
        {path.relative_to(run) for path in run.rglob("*") if path.is_file() and path.name != ".lock"}
        for run in (folder, reference)
    )
    assert ours == theirs, ours ^ theirs
    for name in ours:
        if name.name == "checksums.json":  # it covers trainer.json
            assert not checksums.faults(folder / name.parent)
        elif name.suffix not in (".log", ".jsonl", ".png"):
            content = (folder / name).read_bytes().replace(b'"async_save": true', b'"async_save": false')
            assert content == (reference / name).read_bytes(), name
