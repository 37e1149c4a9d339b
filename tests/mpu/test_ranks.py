"""The checks in `ranks/`: one launch for each file."""

import functools

import pytest

from ranks.harness import check_names, launch
from support import ROOT, sat_checkpoint

RANKS = {"two_ranks": 2, "four_ranks": 4, "stacks_on_two": 2, "families_on_two": 2, "real_gpt2": 2}
RANKS |= {"uneven_data": 2, "adapters_on_two": 2, "tokens_on_two": 2}
RANKS |= {"plain_modules": 2, "wrapped_models": 2, "chatglm_on_two": 2}
RANKS |= {"images_on_two": 2}
RANKS |= {"quantized_on_two": 2, "experts_on_two": 2}
SCRIPTS = {name: ROOT / "tests/ranks" / f"{name}.py" for name in RANKS}
CHECKS = [
    pytest.param(name, check, marks=[pytest.mark.slow] * (name != "two_ranks"))
    for name in RANKS
    for check in check_names(SCRIPTS[name])
]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return functools.cache(lambda name: launch(SCRIPTS[name], RANKS[name], tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize(("name", "check"), CHECKS)
def test_on_real_processes(request, failures, name, check):
    if name == "real_gpt2":
        request.getfixturevalue("gpt2_folder")
    if check == "check_sats_checkpoints_give_their_recorded_logits":
        sat_checkpoint("chatglm-mp1")
    assert not failures(name)[check], failures(name)[check]
