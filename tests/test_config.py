import argparse
import json
import random

import numpy as np
import pytest
import torch

from sat import BaseModel, TransformerConfig, get_model
from sat.arguments import overwrite_args_by_dict, reset_random_seed, set_random_seed, update_args_with_file
from sat.errors import CheckpointError, ConfigError, SatWarning, ShardingError
from sat.helpers import check_if_zero3, print_rank0
from sat.model import GPT2Model
from sat.model.registry import model_registry
from support import TINY, tiny_args


class WithFlag(BaseModel):
    @classmethod
    def add_model_specific_args(cls, parser):
        parser.add_argument("--num-widgets", type=int, default=3)
        return super().add_model_specific_args(parser)


def test_get_args_has_the_parsers_defaults_and_keeps_unknown_keys():
    args = WithFlag.get_args(num_layers=3, dec_num_layers=5)
    assert (args.num_layers, args.dec_num_layers, args.num_widgets, args.hidden_size) == (3, 5, 3, 1024)
    assert args.hidden_dropout == args.attention_dropout == 0.1
    assert BaseModel(tiny_args()).config.hidden_dropout == 0


def test_flags_come_from_the_fields(capsys):
    parser = GPT2Model.list_avail_args()
    assert "--layernorm-order ('pre')" in capsys.readouterr().out
    args = parser.parse_args(["--num-layers", "1", "--hidden-size", "32", "--tie-word-embeddings", "--is-gated-mlp"])
    config = GPT2Model(args).config
    assert (config.num_layers, config.tie_word_embeddings, config.is_gated_mlp, config.hidden_dropout) == (
        1,
        True,
        True,
        0.1,
    )


@pytest.mark.parametrize("args", [BaseModel.get_args(**TINY), TransformerConfig(**TINY), TINY])
def test_gpt2_is_causal_whoever_made_its_args(args):
    assert GPT2Model(args).config.is_causal and not BaseModel(args).config.is_causal


def test_a_field_given_as_a_keyword_wins_and_args_stay_as_they_were():
    args = tiny_args(use_bias=True, layernorm_epsilon=0.5)
    before = dict(vars(args))
    model = BaseModel(args, use_bias=False, layernorm_epsilon=0.25, attention_dropout_prob=0.5)
    assert model.transformer.layers[0].attention.dense.bias is None and model.transformer.final_layernorm.eps == 0.25
    assert model.config.attention_dropout == 0.5 and vars(args) == before


def test_a_misspelt_key_gets_a_suggestion_everywhere():
    with pytest.raises(ConfigError, match="Did you mean 'hidden_size'"):
        BaseModel(tiny_args(), hiden_size=8)
    with pytest.raises(ConfigError, match="Did you mean 'num_layers'"):
        TransformerConfig.from_dict({"n_layers": 8})
    with pytest.warns(SatWarning, match="Did you mean 'num_layers'"):
        BaseModel.get_args(num_layer=2)
    with pytest.warns(SatWarning, match="Did you mean 'layernorm_order'"):
        BaseModel(tiny_args(layer_norm_order="post"))
    with pytest.warns(SatWarning, match="Did you mean 'num_layers'"):
        overwrite_args_by_dict(tiny_args(), {"num_layer": 1})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_layers": "2"}, "num_layers must be int"),
        ({"num_layers": 0}, "at least 1"),
        ({"num_layers": True}, "num_layers must be int"),
        ({"use_bias": "false"}, "use_bias must be bool"),
        ({"hidden_dropout": 1.5}, "between 0 and 1"),
        ({"hidden_dropout": float("nan")}, "finite"),
        ({"layernorm_order": "sandwhich"}, "Did you mean 'sandwich'"),
        ({"hidden_size": 30}, "not divisible"),
        ({"num_multi_query_heads": 3}, "must divide"),
        ({"is_decoder": [True]}, "1 entries for 2 layers"),
        ({"hidden_act": "gelu_tan"}, "Did you mean 'gelu_tanh'"),
    ],
)
def test_bad_settings_are_explained(settings, message):
    with pytest.raises(ConfigError, match=message):
        BaseModel(tiny_args(**settings))


def test_a_split_model_needs_a_launcher():
    with pytest.raises(ShardingError, match="torchrun --nproc-per-node 2"):
        BaseModel(tiny_args(model_parallel_size=2))


def test_get_model_casts_and_places():
    model = get_model(tiny_args(bf16=True, device="cpu", num_layers=np.int64(1)), GPT2Model)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


def test_the_registry_finds_subclasses_and_refuses_to_guess():
    assert model_registry.get("WithFlag") is WithFlag and model_registry.get("GPT2Model") is GPT2Model
    twins = [type("Twin", (BaseModel,), {"__module__": module}) for module in ("left", "right")]
    assert model_registry.get("Twin", "right") is twins[1]
    with pytest.raises(CheckpointError, match=r"left\.Twin, right\.Twin"):
        model_registry.get("Twin")


def test_update_args_with_file_resolves_paths(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"vocab_path": "v.txt", "drop_path": 0.1, "x": 2}))
    args = update_args_with_file(argparse.Namespace(x=1, y=1), tmp_path / "a.json")
    assert vars(args) == {"x": 2, "y": 1, "vocab_path": str(tmp_path / "v.txt"), "drop_path": 0.1}


def test_seeding():
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    set_random_seed(14)
    expected = draw()
    set_random_seed(7)
    reset_random_seed(2)
    assert draw() == expected


def test_helpers(capsys):
    print_rank0("shown")
    print_rank0("hidden", level="debug")
    assert capsys.readouterr().out == "[INFO] [RANK 0] shown\n"
    assert check_if_zero3(argparse.Namespace(zero_stage=3))
    assert not check_if_zero3(argparse.Namespace(zero_stage=3, deepspeed_config={"zero_optimization": {"stage": 2}}))
