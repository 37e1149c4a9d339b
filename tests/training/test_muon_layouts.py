"""In each layout, Muon gives one process's losses, gradient norms and weights."""

import contextlib
import functools
import json

import pytest
import torch

import sat
from ranks.muon_runs import FAMILIES, LAYOUTS, RUNS, train
from runs import figures, optimizer_state, weights, write_preferences
from support import ROOT, close, tiny, torchrun

pytestmark = pytest.mark.slow
CASES = {name: (ranks, *run) for ranks, runs in RUNS.items() for name, run in runs.items()}
#: Muon magnifies the rounding in a gradient of low rank, and GRPO makes several updates in each step.
LOOSER = {"bf16": 4e-2, "half-moment": 1e-3, "grpo-hybrid": 1e-4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_preferences(tmp_path_factory.mktemp("muon"))
    policy = sat.AutoModel.from_pretrained(folder / "policy")[0]
    for name, settings in FAMILIES.items():
        sizes = settings["model"] | {"eos_token_id": policy.config.eos_token_id}
        model = tiny(getattr(sat.model, sizes.pop("model_class")), **sizes)
        model.tokenizer = policy.tokenizer
        model.save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="module")
def muon_run(folder, request):
    """One launch for each number of ranks makes the runs that the selected tests name."""
    items = [item for item in request.session.items if item.path == request.path]
    wanted = {name for item in items for name in item.callspec.params.values()}

    @functools.cache
    def launch(ranks):
        with contextlib.chdir(folder):
            return torchrun(ranks, ROOT / "tests/ranks/muon_runs.py", *wanted, timeout=1800).stderr

    def finished(name):
        errors = launch(CASES[name][0])
        assert (folder / f"{name}.done").exists(), errors[-6000:]
        return folder / name

    return finished


@pytest.fixture(scope="module")
def plain_run(folder):
    @functools.cache
    def once(text):
        place = folder / f"alone-{once.cache_info().misses}"
        with contextlib.chdir(folder):
            train(place, json.loads(text), [{}], 1)
        return place

    return lambda settings: once(json.dumps(settings, sort_keys=True))


@pytest.mark.parametrize("name", CASES)
def test_a_layout_matches_one_process(name, muon_run, plain_run):
    run, plain = muon_run(name), plain_run(CASES[name][1])
    tolerance = next((value for word, value in LOOSER.items() if word in name), 2e-5)
    for line, expected in zip(figures(run), figures(plain), strict=True):
        assert line == pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
    close(weights(run), weights(plain), tolerance)


@pytest.mark.parametrize(("resumed", "whole"), [(f"resumed-{name}", f"lm-dense-{name}") for name in LAYOUTS])
def test_a_layout_resumes_bit_for_bit(resumed, whole, muon_run):
    resumed, whole = muon_run(resumed), muon_run(whole)
    assert figures(resumed) == figures(whole) and (resumed / "2").is_dir()
    torch.testing.assert_close(
        [weights(resumed), optimizer_state(resumed)], [weights(whole), optimizer_state(whole)], atol=0, rtol=0
    )
