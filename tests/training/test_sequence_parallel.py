"""Under `sequence_parallel_size`, a pass and a run give the losses, gradients and weights of one process."""

import functools

import pytest
from spread_runs import assert_alike, assert_resumed_bit_for_bit, launcher, marked, one_process_runs
from test_layouts import folder  # noqa: F401

import sat
from ranks.harness import check_names, launch
from ranks.sequence_parallel_runs import FAMILIES, REFUSED, RUNS, SPLIT, SWITCHES, alone
from runs import BASE
from sat.errors import ConfigError, MixinError, ShardingError
from sat.model.mixins.sequence_parallel import SequenceParallelMixin
from sat.model.registry import model_registry
from sat.mpu.groups import SINGLE_RANK
from support import ROOT, tiny

CASES = {name: (ranks, settings) for ranks, runs in RUNS.items() for name, settings in runs.items()}
PASSES = ROOT / "tests/ranks/split_sequences.py"
QUICK = ("alone-lm-experts", "alone-lm-hybrid", "alone-grpo-dense", "refused-seq2seq")
cases = functools.partial(marked, QUICK)


@pytest.fixture(scope="module")
def inputs(folder):  # noqa: F811
    """The folder of the other layouts' tests, with a policy of each family."""
    first = sat.AutoModel.from_pretrained(folder / "policy")[0]
    for name, settings in FAMILIES.items():
        sizes = {key: value for key, value in settings.items() if key != "model_class"}
        policy = tiny(model_registry.get(settings["model_class"]), **sizes, eos_token_id=first.config.eos_token_id)
        policy.tokenizer = first.tokenizer
        policy.save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="module")
def split_run(inputs, request):
    return launcher("sequence_parallel_runs.py", inputs, request)


@pytest.fixture(scope="module")
def plain_run(inputs):
    return one_process_runs(inputs, alone)


@pytest.mark.parametrize("name", cases(name for name in CASES if "dropout" not in name))
def test_a_split_run_matches_one_process(name, split_run, plain_run):
    ranks, settings = CASES[name]
    run, plain = split_run(name, ranks), plain_run(settings)
    assert_alike(run, plain, 4e-2 if settings.get("bf16") else 5e-5)
    log = "".join(path.read_text() for path in (run / "logs").iterdir())
    assert f"{settings['sequence_parallel_size']} sequence" in log
    assert ("on the whole sequence" in log) == name.startswith(("undeclared", "all-", "dora", "ppo-uncacheable"))
    for path in run.rglob("*.json"):
        assert "SequenceParallel" not in path.read_text()


@pytest.mark.parametrize("name", cases(name for name in CASES if name.endswith("+")))
def test_a_split_run_resumes_bit_for_bit(name, split_run):
    assert_resumed_bit_for_bit(split_run(name, CASES[name][0]))


@pytest.mark.parametrize("name", cases(SWITCHES))
def test_a_run_resumes_with_its_sequences_split_or_no_longer(name, split_run, plain_run):
    assert_alike(split_run(name, 2), plain_run({}), 2e-5)


@pytest.mark.parametrize("name", cases(REFUSED))
def test_a_model_of_several_transformers_is_refused_before_its_data_is_read(name, split_run):
    split_run(name, 2)


@pytest.mark.parametrize(
    ("other", "named"), [({"compile": True}, "compile"), ({"layers_per_stage": [2, 2]}, "a pipeline")]
)
def test_what_it_cannot_be_combined_with_is_refused(other, named):
    with pytest.raises(ConfigError, match=f"sequence_parallel_size does not work together with {named}"):
        sat.train(BASE | SPLIT | other)


def test_the_mixin_cannot_be_left_in_a_model():
    with pytest.raises(MixinError, match="Set sequence_parallel_size"):
        tiny().add_mixin("split", SequenceParallelMixin(SINGLE_RANK))


def test_too_few_processes_are_refused():
    with pytest.raises(ShardingError, match=r"sequence_parallel_size 2 .* multiple of 2 processes"):
        sat.train(BASE | SPLIT)


@pytest.fixture(scope="module")
def pass_failures(tmp_path_factory):
    return launch(PASSES, 4, tmp_path_factory.mktemp("passes"))


@pytest.mark.slow
@pytest.mark.parametrize("check", check_names(PASSES))
def test_a_split_pass(check, pass_failures):
    assert not pass_failures[check], pass_failures[check]
