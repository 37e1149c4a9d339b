"""A DeepSpeed JSON means what it means to DeepSpeed, or is refused. On two ranks, ZeRO sums and places as it should."""

import inspect
import random

import pytest
import torch

from ranks.harness import check_names, launch
from sat.errors import ConfigError, SatWarning
from sat.training import TrainConfig
from sat.training.config_files import read_config
from sat.training.engines.deepspeed_json import absorb
from sat.training.engines.deepspeed_setup import import_deepspeed
from sat.training.engines.gradient_sums import summing_in_fp32
from sat.training.optim import LossScale
from support import ROOT

SCRIPT = ROOT / "tests/ranks/zero_on_two.py"


def read(content, **settings):
    return read_config({"deepspeed_config": content, **settings})


@pytest.fixture
def deepspeed():
    pytest.importorskip("deepspeed")
    return import_deepspeed(TrainConfig(), torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def test_keys_that_a_section_leaves_out_have_deepspeeds_defaults(deepspeed):
    adam = {key: value.default for key, value in inspect.signature(deepspeed.ops.adam.FusedAdam).parameters.items()}
    fp16 = deepspeed.runtime.precision_config.DeepSpeedFP16Config()
    config = read({"optimizer": {"type": "AdamW"}, "fp16": {"enabled": True}}, task="ppo")
    assert (config.lr, config.weight_decay, config.adam_eps) == (adam["lr"], adam["weight_decay"], adam["eps"])
    assert (config.adam_beta1, config.adam_beta2) == adam["betas"]
    assert (config.loss_scale_hysteresis, config.min_loss_scale) == (fp16.hysteresis, fp16.min_loss_scale)
    assert (config.initial_loss_scale, config.loss_scale_window) == (
        2**fp16.initial_scale_power,
        fp16.loss_scale_window,
    )


def test_the_config_gives_what_is_auto_or_left_out():
    adam = {"optimizer": {"type": "Adam"}}
    assert read(adam, weight_decay=0.3).weight_decay == 0.3
    assert read({"optimizer": {"type": "Adam", "params": {"weight_decay": "auto"}}}).weight_decay == 0.01
    assert read({"optimizer": {"type": "Adam", "params": {"torch_adam": True}}}).weight_decay == 0.01
    assert read(adam, base_lr=0.256, batch_size=1).lr == pytest.approx(1e-3)
    from_flags = absorb({"deepspeed_config": adam, "weight_decay": 0.01, "lr": 0.5}, 1, json_wins=True)
    assert (from_flags["weight_decay"], from_flags["lr"]) == (0, 0.5)


@pytest.mark.parametrize("seed", range(6))
def test_the_loss_scale_falls_as_deepspeeds_does(seed, deepspeed, monkeypatch):
    scalers, chance = deepspeed.runtime.fp16.loss_scaler, random.Random(seed)
    monkeypatch.setattr(scalers.dist, "get_rank", lambda: 1)
    hysteresis, floor = chance.randint(1, 4), chance.choice([0.01, 1, 24])
    keys = {"hysteresis": hysteresis, "min_loss_scale": floor, "initial_scale_power": 6, "loss_scale_window": 5}
    config = read({"fp16": {"enabled": True, **keys}})
    ours = LossScale.start(config)
    theirs = scalers.DynamicLossScaler(64, 5, floor, hysteresis, False, raise_error_at_min_scale=False)
    for _ in range(30):
        # DeepSpeed's scale rises one step later than sat's, so no stretch of good steps ends just at a rise.
        for overflowed in [True] + [False] * chance.choice([0, 0, 1, 3, 7]):
            ours.update(config, overflowed)
            theirs.update_scale(overflowed)
        assert ours.value == theirs.cur_scale


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"fp16": {"enabled": True, "consecutive_hysteresis": True}}, "sets fp16.consecutive_hysteresis"),
        ({"bf16": {"enabled": True, "bf16_optimizer_states": True}}, "sets bf16.bf16_optimizer_states"),
        ({"bf16": {"enabled": True, "check_grad_overflow": False}}, "bf16.check_grad_overflow is False"),
        ({"activation_checkpointing": {"cpu_checkpointing": True}}, "Use checkpoint_activations"),
        ({"optimizer": {"type": "Muon"}}, "optimizer.type is muon"),
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type is lamb"),
        ({"zero_optimisation": {"stage": 2}}, "zero_optimisation.stage.*Did you mean 'zero_optimization'"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}}, "ratio is 0.5"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "weights to 'nvme'"),
        ({"zero_optimization": {"zenflow": {"topk_ratio": 0.1}}}, "zenflow"),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, "grad_accum_dtype is 'bf16'"),
        ({"data_efficiency": {"enabled": True}}, "sets data_efficiency.enabled"),
        ({"checkpoint": {"load_universal": True}}, "sets checkpoint.load_universal"),
    ],
)
def test_a_key_that_would_not_be_honoured_is_refused_by_name(content, message):
    with pytest.raises(ConfigError, match=message):
        read(content, zero_stage=3)


def test_what_is_turned_off_is_accepted_and_stage_1_says_that_it_does_not_overlap():
    off = {"activation_checkpointing": {"partition_activations": False}, "autotuning": {"enabled": False, "fast": True}}
    with pytest.warns(SatWarning, match="sets overlap_comm, but ZeRO-1"):
        config = read(off | {"steps_per_print": 10, "zero_optimization": {"stage": 1, "overlap_comm": True}})
    assert config.deepspeed_config == {"zero_optimization": {"overlap_comm": True}}


def test_a_sum_in_fp32_keeps_small_terms_and_leaves_no_hook():
    used, unused = (torch.nn.Parameter(torch.zeros((), dtype=torch.bfloat16)) for _ in range(2))
    with summing_in_fp32([used, unused]):
        for _ in range(512):
            used.backward()
    assert used.grad == 512 and unused.grad is None
    used.backward()
    assert used.grad == 512  # in bf16, 512 + 1


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    pytest.importorskip("deepspeed")
    return launch(SCRIPT, 2, tmp_path_factory.mktemp("zero"))


@pytest.mark.slow
@pytest.mark.parametrize("name", check_names(SCRIPT))
def test_on_two_ranks(name, failures):
    assert not failures[name], failures[name]
