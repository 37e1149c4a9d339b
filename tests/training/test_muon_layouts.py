"""In each layout, Muon gives one process's losses, gradient norms and weights."""

import pytest
from spread_runs import assert_resumed_bit_for_bit, launcher, one_process_runs

import sat
from ranks.muon_runs import FAMILIES, LAYOUTS, RUNS, with_muon
from runs import figures, weights, write_preferences
from support import close, tiny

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
    finished = launcher("muon_runs.py", folder, request)
    return lambda name: finished(name, CASES[name][0])


@pytest.fixture(scope="module")
def plain_run(folder):
    return one_process_runs(folder, lambda settings: with_muon(settings, 1))


@pytest.mark.parametrize("name", CASES)
def test_a_layout_matches_one_process(name, muon_run, plain_run):
    run, plain = muon_run(name), plain_run(CASES[name][1])
    tolerance = next((value for word, value in LOOSER.items() if word in name), 2e-5)
    for line, expected in zip(figures(run), figures(plain), strict=True):
        assert line == pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
    close(weights(run), weights(plain), tolerance)


@pytest.mark.parametrize(("resumed", "whole"), [(f"resumed-{name}", f"lm-dense-{name}") for name in LAYOUTS])
def test_a_layout_resumes_bit_for_bit(resumed, whole, muon_run):
    assert_resumed_bit_for_bit(muon_run(whole), muon_run(resumed))
