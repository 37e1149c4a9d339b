"""Muon in one process: its updates beside torch's optimizers on unfused weights, what it trains, and its refusals."""

import random

import pytest
import torch
from torch import nn

import sat
from runs import BASE, figures, optimizer_state, weights
from sat.errors import CheckpointError, ConfigError, SatError
from sat.model import MAE, BertModel, GPT2Model, GptOssModel, LLaMAModel, MixtralModel, Qwen3_5Model, T5Model
from sat.model.mixins import LoraMixin
from sat.mpu import ColumnParallelLinear
from sat.mpu.groups import SINGLE_RANK
from sat.training import TrainConfig, muon
from sat.training.muon_matrices import Matrix, find_matrices
from sat.training.optim import create_state, make_optimizer
from support import close, ids, tiny

MUON = BASE | {"optimizer": "muon"}
needs_torchs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9 on")


def matrices_of(model, **settings):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return find_matrices({"": model}, trained, TrainConfig(optimizer="muon", **settings))


def unfused(name, tensor):
    """Cut a tensor of the model below into Q, K and V, or into its 4 experts."""
    if "query_key_value" in name:
        return tensor.split([32, 16, 16])
    return tensor.chunk(4 if "experts" in name else 1)


@needs_torchs_muon
@pytest.mark.parametrize("bf16", [False, True])
def test_the_updates_are_those_of_torchs_muon_and_adamw_on_unfused_weights(bf16, monkeypatch):
    if not bf16:
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # torch's always orthogonalises in bf16
    model = tiny(GptOssModel, num_experts=4, num_multi_query_heads=2, inner_hidden_size=48)
    config = TrainConfig(optimizer="muon", lr=0.01, weight_decay=0.1, muon_momentum=0.8, muon_steps=4, bf16=bf16)
    ours = dict(model.named_parameters())
    optimizer = make_optimizer(ours, config, (), SINGLE_RANK, find_matrices({"": model}, ours, config))
    assert ours["transformer.layers.0.mlp.experts.dense_4h_to_h.weight"].shape == (4 * 32, 48)
    start = {name: parameter.detach().clone() for name, parameter in ours.items()}
    theirs = {name: [nn.Parameter(part.clone()) for part in unfused(name, start[name])] for name in ours}
    hidden = [part for name in ours if ".layers." in name for part in theirs[name] if part.dim() == 2]
    tables = [part for name in ours if ".layers." not in name for part in theirs[name] if part.dim() == 2]
    vectors = [part for name in ours for part in theirs[name] if part.dim() == 1]
    references = [
        torch.optim.Muon(hidden, 0.01, 0.1, momentum=0.8, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": tables}, {"params": vectors, "weight_decay": 0}], 0.01, weight_decay=0.1),
    ]
    for step in range(3):
        model.zero_grad()
        model.loss(ids(length=40, seed=step)).backward()
        for name, parameter in ours.items():
            for part, grad in zip(theirs[name], unfused(name, parameter.grad), strict=True):
                part.grad = grad.clone()
        for each in (optimizer, *references):
            each.step()
    for name, parameter in ours.items():
        expected = torch.cat(theirs[name]) - start[name]
        assert (parameter - start[name] - expected).norm() <= (2e-2 if bf16 else 1e-4) * expected.norm(), name


@pytest.mark.parametrize("seed", range(8))
def test_each_part_keeps_its_singular_vectors_and_gets_adamws_size(seed, monkeypatch):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(muon, "_BATCH_VALUES", chance.choice([1, 300, 10**6]))
    parts, dim = tuple(chance.choice([2, 5, 40]) for _ in range(chance.randint(1, 5))), seed % 2
    grad = torch.randn(sum(parts), 12).movedim(0, dim).contiguous()
    idle = grad.split(parts, dim)[-1].zero_() if len(parts) > 1 else None  # as an expert that got no token
    weight, config = nn.Parameter(torch.zeros_like(grad)), TrainConfig(optimizer="muon", lr=1, muon_steps=8)
    weight.grad = grad * 10.0 ** chance.randint(-4, 4)
    make_optimizer({"w": weight}, config, (), SINGLE_RANK, {"w": Matrix(grad.shape, parts, dim)}).step()
    moves = list(zip(grad.split(parts, dim), weight.detach().split(parts, dim), strict=True))
    if idle is not None:
        assert not moves.pop()[1].any()
    for part, move in moves:
        left, _, right = torch.linalg.svd(part, full_matrices=False)
        gains = left.T @ -move @ right.T / (0.2 * max(part.shape) ** 0.5)
        close(gains, gains.diag().diag(), 1e-3)
        assert gains.diag().min() > 0.65 and gains.diag().max() < 1.21


def kinds(model, **settings):
    """Return the last words of the names of Muon's matrices."""
    return {
        name.removesuffix(".weight").rstrip(".0123456789").split(".")[-1] for name in matrices_of(model, **settings)
    }


DENSE = {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}
GATED = DENSE | {"dense_h_to_4h_gate"}


class OwnHead(sat.BaseMixin):
    def __init__(self):
        super().__init__()
        self.head, self.table = ColumnParallelLinear(32, 50), nn.Parameter(torch.ones(4, 32))

    def final_forward(self, hidden_states, **kw_args):
        return self.head(hidden_states)


def test_muon_gets_the_layers_matrices_and_no_table_head_router_or_convolution():
    with_heads = tiny(GPT2Model)
    with_heads.add_mixin("own", OwnHead(), replaces="gpt2-final")
    assert kinds(with_heads) == kinds(tiny(BertModel, task_head="masked_lm")) == DENSE
    assert kinds(with_heads, muon_include="own.table", muon_exclude="mlp") == {"query_key_value", "dense", "table"}
    assert kinds(tiny(GptOssModel)) == GATED
    assert kinds(tiny(LLaMAModel)) == DENSE | {"gate_proj"}  # its gates are in a mixin, outside the layers
    assert all(".layers." in name for name in matrices_of(tiny(MixtralModel)))
    assert kinds(tiny(T5Model)) == DENSE | {"query", "key_value"}
    recurrent = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}
    assert kinds(tiny(Qwen3_5Model, attention_layers=[1])) >= DENSE | recurrent
    assert "conv" not in kinds(tiny(Qwen3_5Model, attention_layers=[1]), muon_include="*")
    decoder = {"dec_num_layers": 1, "dec_hidden_size": 16, "dec_num_attention_heads": 2}
    assert len(matrices_of(tiny(MAE, image_size=16, patch_size=4, **decoder))) == 3 * len(DENSE)


def test_loras_matrices_are_adamws_unless_included_and_then_each_experts_are_apart():
    model = tiny(GptOssModel, num_experts=4, inner_hidden_size=48)
    model.add_mixin("lora", LoraMixin(r=3, targets="mlp"))
    with pytest.raises(ConfigError, match="AdamW would get every parameter"):
        matrices_of(model.train_only("lora"))
    found = matrices_of(model, muon_include="matrix_[AB]")
    assert {matrix.parts for matrix in found.values()} == {(3,) * 4, (48,) * 4, (32,) * 4}


def test_a_run_keeps_one_moment_of_a_matrix_and_resumes_only_as_it_began(tmp_path):
    run = MUON | {"first_moment_dtype": "bfloat16", "muon_exclude": "layers.0", "save": tmp_path / "resumed"}
    sat.train(run | {"save": tmp_path / "whole"})
    sat.train(run | {"exit_interval": 2})
    with pytest.raises(SatError, match="optimizer='muon', not 'adamw'"):
        sat.train(run | {"optimizer": "adamw", "muon_exclude": None})
    with pytest.raises(CheckpointError, match=r"began with muon_exclude=\['layers.0'\]"):
        sat.train(run | {"muon_exclude": None})
    sat.train(run)
    whole, resumed = (
        [weights(folder), optimizer_state(folder), [line["loss"] for line in figures(folder)]]
        for folder in (tmp_path / "whole", tmp_path / "resumed")
    )
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    state = whole[1][0]
    for layer, expected in enumerate([{"step", "exp_avg", "exp_avg_sq"}, {"exp_avg"}]):
        name = f"transformer.layers.{layer}.attention.dense.weight/"
        assert {key.removeprefix(name) for key in state if key.startswith(name)} == expected
        assert state[name + "exp_avg"].dtype == torch.bfloat16 and state[name + "exp_avg"].any()


def test_the_state_in_memory_is_one_moment_of_each_matrix():
    model, config = tiny(), TrainConfig(optimizer="muon")
    trained = dict(model.named_parameters())
    optimizer = make_optimizer(trained, config, (), SINGLE_RANK, matrices_of(model))
    create_state(optimizer, trained.values(), config)
    model.loss(ids()).backward()
    optimizer.step()
    held = sum(tensor.numel() for state in optimizer.state.values() for key, tensor in state.items() if key != "step")
    assert held == 2 * sum(parameter.numel() for parameter in trained.values()) - 2 * 12 * 32**2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"zero_stage": 1}, "Muon needs whole matrices.*fsdp"),
        ({"optimizer": "adamw", "muon_steps": 3}, "muon_steps is for optimizer: muon"),
        ({"muon_exclude": "qkv"}, "muon_exclude has 'qkv', which matches no matrix"),
        ({"muon_include": "final_layernorm"}, "muon_include has 'final_layernorm', which matches no matrix"),
        ({"optimizer_args": {"momentum": 0.9}}, "takes no optimizer_args"),
    ],
)
def test_what_cannot_be_right_is_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        sat.train(MUON | change)
