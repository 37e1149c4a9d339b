"""FSDP, alone, with replicas and with tensor parallelism, gives one process's losses, gradient norms and weights."""

import contextlib
import functools
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from spread_runs import assert_alike, assert_resumed_bit_for_bit, launcher, marked, one_process_runs
from test_layouts import folder  # noqa: F401

import sat
from ranks.fsdp_runs import FAMILIES, RUNS, SWITCHES, alone
from ranks.training import train
from runs import BASE, figures, weights
from sat.errors import ConfigError
from sat.model.registry import model_registry
from support import byte_tokenizer, close

CASES = {name: (ranks, settings) for ranks, runs in RUNS.items() for name, settings in runs.items()}
QUICK = ("parts", "moody", "in-place")
cases = functools.partial(marked, QUICK)


@pytest.fixture(scope="module")
def place(folder):  # noqa: F811
    for family, settings in FAMILIES.items():
        fields = settings["model"] | {"vocab_size": 257, "max_sequence_length": 32, "eos_token_id": 256}
        torch.manual_seed(0)
        policy = model_registry.get(fields.pop("model_class"))(fields)
        policy.tokenizer = byte_tokenizer()
        policy.save_pretrained(folder / f"{family}-policy")
    sat.AutoModel.from_pretrained(folder / "base", dtype="bfloat16")[0].save_pretrained(folder / "half-base")
    return folder


def write_image_chats(root):
    import image_chats

    root.mkdir()
    image_chats.saved("llava", root)
    image_chats.write_chats(root, 8)


def write_inputs(wanted):
    if "from-one-process" in wanted:
        train(alone({}) | {"save": "from-one-process", "exit_interval": 2})
    if "images" in wanted:
        write_image_chats(Path("images").absolute())


@pytest.fixture(scope="module")
def sharded_run(place, request):
    return launcher("fsdp_runs.py", place, request, write_inputs)


@pytest.fixture(scope="module")
def one_process(place):
    return one_process_runs(place, alone)


@pytest.mark.parametrize("name", cases(CASES))
def test_fsdp_matches_one_process(name, sharded_run, one_process):
    ranks, settings = CASES[name]
    run, plain = sharded_run(name, ranks), one_process(settings)
    is_half = settings.get("bf16") or settings.get("fp16")
    if name in ("lora-bf16+", "quantized"):  # these keep weights in another dtype than fp32
        tolerance = 4e-2 if is_half else 2e-5
        close(weights(run), weights(plain), tolerance)
        for line, expected in zip(figures(run), figures(plain), strict=True):
            assert line == pytest.approx(expected, rel=tolerance)
    else:
        assert_alike(run, plain, 4e-2 if is_half else 2e-4 if "half-moment" in name else 2e-5)
    last = figures(run)[-1]
    assert (last.get("skipped", 0) > 0, last.get("overflows", 0) > 0) == ("poison" in name, "fp16" in name)
    assert "is unpacked" not in "".join(path.read_text() for path in (run / "logs").iterdir())


@pytest.mark.parametrize("name", cases(name for name in CASES if name.endswith("+")))
def test_fsdp_resumes_bit_for_bit(name, sharded_run):
    assert_resumed_bit_for_bit(sharded_run(name, CASES[name][0]))


@pytest.mark.parametrize("name", cases([*SWITCHES, "from-one-process"]))
def test_a_run_resumes_into_and_out_of_fsdp(name, sharded_run, one_process):
    assert_alike(sharded_run(name), one_process(SWITCHES.get(name, [{}])[0]), 2e-5)


@pytest.mark.parametrize("name", cases(["tied+"]))
def test_one_process_resumes_what_fsdp_began(name, place, sharded_run, one_process):
    run = shutil.copytree(sharded_run(name).with_name(f"{name}resumed"), place / "finished-alone")
    (run / "latest").write_text("2")
    with contextlib.chdir(place):
        train(alone(CASES[name][1]) | {"save": run})
    assert_alike(run, one_process(CASES[name][1]), 2e-5)


@pytest.mark.parametrize("name", cases(["refusals"]))
def test_hooks_that_fsdp_cannot_serve_get_clear_errors(name, sharded_run):
    sharded_run(name)


@pytest.mark.parametrize("name", cases(["in-place"]))
def test_a_passed_model_trains_with_the_fused_loss_and_comes_back_ordinary(name, sharded_run, one_process):
    assert_alike(sharded_run(name), one_process({"model": "base"}), 2e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("name", cases(["memory"]))
def test_no_rank_holds_the_whole_model(name, sharded_run):
    """Each figure is in bytes for each parameter, so the whole model in fp32 is 4."""
    measured = json.loads((sharded_run(name, 4) / "figures.json").read_text())
    for case, ranks in (("1 rank", 1), ("2 ranks", 2), ("4 ranks", 4), ("resumed", 4), ("bf16", 4)):
        assert measured[case]["state"] == pytest.approx(16 / ranks, rel=0.05), case
    for case, figures_of_case in measured.items():
        assert figures_of_case["before sharding"] < 1, case
        assert figures_of_case["peak"] < figures_of_case["state"] + 2, case
    assert measured["bf16 LoRA"]["state"] < 0.6 and measured["DPO"]["state"] < 5.3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fsdp": True, "zero_stage": 1}, "fsdp cannot run with zero_stage"),
        ({"fsdp": True, "pipeline_parallel_size": 2}, "fsdp cannot run with a pipeline"),
        ({"fsdp": True, "compile": True}, "fsdp cannot run with compile"),
        ({"fsdp_shard_size": 2}, "fsdp_shard_size needs fsdp"),
        ({"fsdp_keep_gathered": True}, "fsdp_keep_gathered needs fsdp"),
    ],
)
def test_what_fsdp_cannot_run_with_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        sat.train(BASE | settings)
