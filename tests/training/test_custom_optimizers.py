"""A user's optimizer gives what a plain torch loop gives, resumes exactly, and is refused where it would be wrong."""

import copy
import json
from functools import partial

import pytest
import torch

import sat
from optimizers import RowNormed, SignMomentum, Slowing
from runs import figures
from sat.errors import CheckpointError, ConfigError
from sat.mpu.groups import Group
from sat.training import TrainConfig
from sat.training.optim import make_optimizer
from support import close, differ, ids, same_weights, tiny

ROWS = ids(8)
RUN = {"train_data": "rows.jsonl", "packing": False, "shuffle": False, "batch_size": 2, "tensorboard": False}
RUN |= {"lr": 0.1, "warmup_steps": 2, "lr_decay_ratio": 0.2, "clip_grad": 0.5, "weight_decay": 0.1, "log_interval": 1}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ROWS.tolist()))


def momentum_sgd(groups):
    return torch.optim.SGD(groups, momentum=0.8)


@pytest.mark.parametrize(
    ("settings", "plain"),
    [
        (
            {"optimizer": "torch.optim.SGD", "optimizer_args": {"momentum": 0.9, "nesterov": True}},
            partial(torch.optim.SGD, momentum=0.9, nesterov=True),
        ),
        ({"optimizer": "torch.optim.SGD"}, torch.optim.SGD),
        ({"optimizer": partial(torch.optim.Adagrad, eps=1e-2)}, partial(torch.optim.Adagrad, eps=1e-2)),
        ({"optimizer": torch.optim.RMSprop, "optimizer_args": {"eps": 0.1}}, partial(torch.optim.RMSprop, eps=0.1)),
        ({"optimizer": momentum_sgd}, partial(torch.optim.SGD, momentum=0.8)),
        ({"optimizer": SignMomentum}, SignMomentum),
        ({"optimizer": RowNormed, "weight_decay": 0}, RowNormed),
        ({"optimizer": Slowing, "optimizer_args": {"momentum": 0.9}}, partial(Slowing, momentum=0.9)),
    ],
)
def test_a_run_follows_a_plain_loop_and_resumes_bit_for_bit(tmp_path, settings, plain):
    start = tiny(num_layers=1)
    whole = sat.train(RUN | settings | {"save": "whole"}, copy.deepcopy(start))
    for stop in (2, None):
        resumed = sat.train(RUN | settings | {"save": "run", "exit_interval": stop}, copy.deepcopy(start))
    same_weights(resumed, whole)
    assert figures(tmp_path / "run") == figures(tmp_path / "whole") and differ(whole(ROWS)[0], start(ROWS)[0])

    matrices, vectors = ([p for p in start.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
    optimizer = plain([{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}], lr=0.1)
    for rows, lr in zip(ROWS.split(2), [0.05, 0.1, 0.06, 0.02], strict=True):
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.zero_grad()
        start.loss(rows).backward()
        torch.nn.utils.clip_grad_norm_(start.parameters(), 0.5)
        optimizer.step()
    close(whole.state_dict(), start.state_dict(), 1e-4)


def test_a_stored_run_opens_without_its_optimizer_and_resumes_with_no_other(tmp_path):
    start = tiny(num_layers=1)
    for name, optimizer in [("class", SignMomentum), ("lambda", lambda groups: torch.optim.SGD(groups))]:
        trained = sat.train(RUN | {"optimizer": optimizer, "save": name, "exit_interval": 1}, copy.deepcopy(start))
        same_weights(sat.AutoModel.from_pretrained(name)[0], trained)
    with pytest.raises(ConfigError, match="had optimizer='SignMomentum', not 'Slowing'"):
        sat.train(RUN | {"optimizer": Slowing, "save": "class"}, start)
    with pytest.raises(ConfigError, match="imports nothing else"):
        sat.train(json.loads((tmp_path / "class/run.json").read_text())["config"], start)
    with pytest.raises(CheckpointError, match="began with the optimizer SGD"):
        sat.train(RUN | {"optimizer": lambda groups: torch.optim.Adam(groups), "save": "lambda"}, start)


def keeping_a_set(groups):
    optimizer = torch.optim.SGD(groups)
    optimizer.state[groups[0]["params"][0]]["seen"] = set()
    return optimizer


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "sgd"}, r"such as torch\.optim\.SGD"),
        ({"optimizer": "json.dumps"}, "imports nothing else"),
        ({"optimizer": "torch.optim.lr_scheduler"}, "torch has no optimizer"),
        ({"optimizer": "torch.optim.RMSProp"}, r"Did you mean 'torch\.optim\.RMSprop'"),
        ({"optimizer": "torch.optim.SGD", "optimizer_args": {"momentun": 0.9}}, "Did you mean 'momentum'"),
        ({"optimizer": "torch.optim.SGD", "adam_beta1": 0.8}, "built-in optimizers"),
        ({"optimizer": "torch.optim.LBFGS"}, "LBFGS"),
        ({"optimizer": "torch.optim.Rprop"}, "no weight decay"),
        ({"optimizer_args": {"betas": [0.9, 0.9]}}, "takes no optimizer_args"),
        ({"optimizer": partial(torch.optim.SGD, lr=0.5)}, "setting of the run"),
        ({"optimizer": lambda groups: torch.optim.SGD(groups, lr=0.5)}, "Set lr in the config"),
        ({"optimizer": lambda groups: torch.optim.SGD(groups[:1])}, "exactly the parameter groups"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "in Python a class"),
        ({"optimizer": keeping_a_set, "save": "run"}, "keeps a set"),
    ],
)
def test_an_optimizer_that_cannot_be_used_as_given_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        sat.train(RUN | settings, tiny(num_layers=1))


def normed(groups):
    """Returns an SGD that divides by the norm of each tensor, so a pipeline can run it."""
    optimizer = torch.optim.SGD(groups)

    def divide(*_):
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            parameter.grad /= parameter.grad.norm()

    optimizer.register_step_pre_hook(divide)
    return optimizer


ELEMENTWISE = ["SGD", "Adagrad", "RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop", "AdamW"]


@pytest.mark.parametrize(
    ("optimizer", "refused_in"),
    [
        *((getattr(torch.optim, name), "") for name in ELEMENTWISE),
        (SignMomentum, ""),
        (normed, "ZeRO tensor"),
        (RowNormed, "ZeRO tensor"),
        (torch.optim.Adafactor, "ZeRO tensor"),
        (Slowing, "ZeRO tensor pipeline"),
    ],
)
def test_a_layout_that_cuts_the_model_takes_only_optimizers_that_do_not_notice(optimizer, refused_in):
    parameters = dict(torch.nn.Linear(4, 4).named_parameters())
    layouts = {"ZeRO": {"zero_stage": 1}, "tensor": {}, "pipeline": {"pipeline_parallel_size": 2}}
    for layout, settings in layouts.items():
        config, group = TrainConfig(optimizer=optimizer, **settings), Group(size=2 if layout == "tensor" else 1)
        if layout in refused_in:
            with pytest.raises(ConfigError, match=f"{optimizer.__name__} .*plain data parallelism"):
                make_optimizer(parameters, config, (), group)
        else:
            assert isinstance(make_optimizer(parameters, config, (), group), torch.optim.Optimizer)
