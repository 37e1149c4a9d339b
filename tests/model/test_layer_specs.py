"""Layers that differ from one another, each compared with a model in which all are like that one."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sat import AutoModel, BaseMixin, BaseModel, KVCache, last_positions, non_conflict
from sat.errors import CheckpointError, ConfigError, MixinError
from sat.model import FeedForward, GPT2Model, LLaMAModel, TokenMixer, convert_checkpoint, fast_paths
from sat.model.mixins import LoraMixin, PrefixTuningMixin, RecomputeMixin
from sat.model.official.blocks import ALiBiMixin, QKNormMixin
from sat.ops import RMSNorm, register_norm
from support import close, differ, gradients, greedy, ids, randomize, tiny, tiny_args


class OnePlusNorm(RMSNorm):
    cacheable = True

    def forward(self, x):
        return (1 + self.weight) * F.rms_norm(x, x.shape[-1:], eps=self.eps)


register_norm("one-plus", OnePlusNorm)


class ShortConv(TokenMixer):
    cacheable = True

    def __init__(self, build):
        super().__init__(build)
        width = build.config.hidden_size
        self.taps, self.dense = nn.Parameter(torch.randn(3, width) / 3), nn.Linear(width, width)

    def compute(self, hidden_states, mask, **kw_args):
        return self.dense((last_positions(self, hidden_states, 3, kw_args) * self.taps).sum(2))


class Square(FeedForward):
    cacheable = True

    def __init__(self, build):
        super().__init__(build)
        self.up, self.down = build.column(self, "up", build.config.hidden_size, 8), build.row(self, "down", 8)

    def compute(self, hidden_states, **kw_args):
        return self.down(self.up(hidden_states) ** 2)


class Hybrid(GPT2Model):
    def layer_spec(self, spec):
        if spec.layer_id == 0:
            return spec.replace(mixer=ShortConv, mlp=Square, norms={"post_attention_layernorm": None})
        return spec.replace(hidden_size_per_attention_head=16, num_multi_query_heads=2, layernorm_type="one-plus")


class Halving(BaseMixin):
    @non_conflict
    def attention_forward(self, hidden_states, mask, old_impl, **kw_args):
        return old_impl(hidden_states, mask, **kw_args) / 2

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) / 2


def varying(base, **changes):
    class SecondLayerDiffers(base):
        def layer_spec(self, spec):
            return spec.replace(**changes) if spec.layer_id == 1 else spec

    return SecondLayerDiffers


def second_layer(model, hidden=None):
    """Its input and output in a pass, where `hidden` takes the place of the input."""
    seen = []

    class Tap(BaseMixin):
        @non_conflict
        def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
            hidden_states = hidden_states if hidden is None else hidden
            seen.append((hidden_states, old_impl(hidden_states, mask, **kw_args)))
            return seen[-1][1]

    with model.using(tap=Tap()):
        model(ids())
    return seen[1]


ROTARY = {"is_rotary_emb": True}


@pytest.mark.parametrize(
    ("base", "settings", "changes"),
    [
        (GPT2Model, {}, {"num_attention_heads": 2, "hidden_size_per_attention_head": 6, "num_multi_query_heads": 1}),
        (GPT2Model, {}, {"inner_hidden_size": 10, "is_gated_mlp": True, "hidden_act": "silu", "use_bias": False}),
        (GPT2Model, {}, {"layernorm_type": "one-plus", "layernorm_order": "sandwich", "layernorm_epsilon": 0.1}),
        (BaseModel, ROTARY, {"rotary_base": 5.0}),
        (BaseModel, ROTARY, {"hidden_size_per_attention_head": 16}),
        (BaseModel, ROTARY, {"is_rotary_emb": False}),
        (BaseModel, {}, ROTARY),
        (LLaMAModel, {"is_rotary_emb": False}, {"rotary_base": 5.0}),
    ],
)
def test_a_layer_with_its_own_settings_equals_that_layer_of_a_model_that_has_them(base, settings, changes, tmp_path):
    model, uniform = tiny(varying(base, **changes), **settings), tiny(base, **settings | changes)
    own = uniform.transformer.layers[1]
    own.load_state_dict({key: model.transformer.layers[1].state_dict()[key] for key in own.state_dict()})
    given, result = second_layer(model)
    close(second_layer(uniform, given)[1], result)
    assert differ(second_layer(tiny(base, **settings), given)[1], result)
    model.save_pretrained(tmp_path)
    close(type(model).from_pretrained(tmp_path)[0](ids())[0], model(ids())[0])


def test_a_mixer_and_an_mlp_of_ones_own_run_under_hooks():
    model = tiny(Hybrid)
    model.add_mixin("halving", Halving())
    layer, x = model.transformer.layers[0], model.transformer.embed(ids(), torch.arange(9)[None], {}, {})[0]
    taps = layer.attention.taps.T[:, None]
    mixed = F.conv1d(F.pad(layer.input_layernorm(x).mT, (2, 0)), taps, groups=32).mT
    x = x + layer.attention.dense(mixed) / 2
    close(second_layer(model)[0], x + layer.mlp.down(layer.mlp.up(x) ** 2) / 2)


def test_a_hybrid_is_cached_and_keeps_every_fast_path():
    model, cache = tiny(Hybrid), KVCache()
    assert set(vars(fast_paths.of(model)).values()) == {None, (), True}
    with torch.no_grad():
        steps = [model(part, kv_cache=cache)[0] for part in ids().split([4, 1, 1, 3], 1)]
    close(torch.cat(steps, 1), model(ids())[0])
    for options in ({}, {"draft": "prompt"}):
        assert torch.equal(model.generate(ids(), max_new_tokens=8, **options), greedy(model, ids(), 8))


def test_a_hybrid_trains_copies_and_reloads(tmp_path):
    model = tiny(Hybrid)
    model.add_mixin("lora", LoraMixin())
    expected = gradients(model, randomize(model).loss(ids()))
    assert expected.keys() == dict(model.named_parameters()).keys()
    with model.using(again=RecomputeMixin()):
        close(gradients(model, model.loss(ids())), expected)
    model.save_pretrained(tmp_path)
    for twin in (AutoModel.from_pretrained(tmp_path)[0], copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        close(twin(ids())[0], model(ids())[0])
    assert {p.dtype for p in Hybrid(tiny_args(), params_dtype=torch.bfloat16).transformer.parameters()} == {
        torch.bfloat16
    }


def test_no_export_drops_a_layers_own_settings(tmp_path):
    model = tiny(varying(GPT2Model, hidden_act="relu"))
    model.save_pretrained(tmp_path / "ours")
    for format, message in (("hf", "layers of its own"), ("pt", "layer_spec")):
        with pytest.raises(CheckpointError, match=message):
            model.save_pretrained(tmp_path / format, format)
        with pytest.raises(CheckpointError, match=message):
            convert_checkpoint(tmp_path / "ours", tmp_path / format, format=format)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 64}, "Layer 1 cannot have its own 'hidden_size'"),
        ({"num_multi_query_heads": 3}, "In layer 1: num_multi_query_heads 3"),
        ({"norms": {"input_norm": "rms"}}, "Did you mean 'input_layernorm'"),
        ({"layernorm_type": "one_plus"}, "Unknown norm 'one_plus'. Did you mean 'one-plus'"),
        ({"mixer": lambda build: nn.Identity()}, "Derive it from TokenMixer"),
    ],
)
def test_a_wrong_spec_says_what_to_write(changes, message):
    with pytest.raises(ConfigError, match=message):
        tiny(varying(GPT2Model, **changes))


def test_blocks_and_prefixes_go_by_each_layers_heads():
    model = tiny(varying(GPT2Model, hidden_size_per_attention_head=16, num_attention_heads=2))
    for refused in (QKNormMixin(2, 8), PrefixTuningMixin(2, 8, 4, 3)):
        with pytest.raises(MixinError, match="ayer 1"):
            model.add_mixin("refused", refused)
    with model.using(norm=QKNormMixin(2, [8, 16]), alibi=ALiBiMixin()):
        assert torch.equal(model.generate(ids(), max_new_tokens=4), greedy(model, ids(), 4))
    with tiny(Hybrid).using(prefix=PrefixTuningMixin(2, 16, 2, 3)) as hybrid:
        assert differ(hybrid(ids())[0], tiny(Hybrid)(ids())[0])
