"""What the tests of the layouts share: launching runs on several ranks, and comparing them with one process's."""

import contextlib
import functools
import json

import pytest
import torch

from ranks.training import train
from runs import figures, optimizer_state, weights
from support import ROOT, close, torchrun


def marked(quick, names):
    """The names as pytest parameters, which are slow unless they are among the `quick` ones."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


def launcher(script, folder, request, prepare=lambda wanted: None):
    """For a fixture: a function from a job's name and ranks to its folder, which fails if the job did.

    One launch of `tests/ranks/<script>` for each number of ranks makes the jobs that the selected tests name.
    """
    items = [item for item in request.session.items if item.path == request.path]
    users = [item for item in items if request.fixturename in item.fixturenames]
    wanted = sorted({name for item in users for name in item.callspec.params.values()})
    with contextlib.chdir(folder):
        prepare(wanted)

    @functools.cache
    def launch(ranks):
        with contextlib.chdir(folder):
            result = torchrun(ranks, ROOT / "tests/ranks" / script, *wanted, timeout=1800)
        return [json.loads(path.read_text()) for path in folder.glob(f"report-{ranks}-*.json")], result.stderr

    def finished(name, ranks=2):
        reports, errors = launch(ranks)
        failures = "".join(report.get(name, "") for report in reports)
        assert sum(name in report for report in reports) == ranks and not failures, failures or errors[-4000:]
        return folder / name

    return finished


def one_process_runs(folder, alone):
    """For a fixture: a function from settings to the folder of the run of `alone(settings)`, which is made once."""

    @functools.cache
    def once(text):
        place = folder / f"alone-{once.cache_info().misses}"
        with contextlib.chdir(folder):
            train(json.loads(text) | {"save": place})
        return place

    return lambda settings: once(json.dumps(alone(settings), sort_keys=True))


def assert_alike(run, plain, tolerance, floor=0.1):
    for line, expected in zip(figures(run), figures(plain), strict=True):
        line, expected = ({key: value for key, value in one.items() if value is not None} for one in (line, expected))
        assert line == pytest.approx(expected, rel=tolerance, abs=tolerance * floor)
    close({key: value.float() for key, value in weights(run).items()}, weights(plain), tolerance)


def assert_resumed_bit_for_bit(run, resumed=None):
    """`resumed` was stopped at step 2. By default it lies beside `run`."""
    resumed = resumed or run.with_name(f"{run.name}resumed")
    assert figures(resumed) == figures(run) and (resumed / "2").is_dir()
    torch.testing.assert_close(
        [weights(resumed), optimizer_state(resumed)], [weights(run), optimizer_state(run)], atol=0, rtol=0
    )
