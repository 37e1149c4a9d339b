"""Heads, prefixes, adapters, serialized layers, recompute and activation capture."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sat import BaseModel, KVCache
from sat.errors import ConfigError, MixinError
from sat.hooks import HOOK_POINTS
from sat.model.finetune import AdapterMixin, PTuningV2Mixin
from sat.model.mixins import (
    ActivationMixin,
    LoraMixin,
    MLPHeadMixin,
    RecomputeMixin,
    ScoreHeadMixin,
    SerializedEmbeddingMixin,
    SerializedLinearMixin,
    ValueHeadMixin,
)
from sat.ops import SerializedEmbedding, SerializedLinear
from support import Operations, close, differ, gradients, ids, randomize, tiny


def with_mixins(model, **mixins):
    for name, mixin in mixins.items():
        model.add_mixin(name, randomize(mixin))
    return model


def final_states(model, tokens):
    return model.transformer.final_layernorm(model(tokens, output_hidden_states=True)[-1]["hidden_states"])


def test_heads_come_from_the_same_pass_as_the_logits_or_the_loss():
    model = with_mixins(tiny(), value=ValueHeadMixin(32), score=ScoreHeadMixin(32, 3))
    states = final_states(model, ids())
    expected = {
        "value": model.mixins["value"].linear(states)[..., 0],
        "score": model.mixins["score"].linear(states[:, -1]),
    }
    close(model(ids())[0], tiny()(ids())[0])
    with Operations() as operations:
        scores, heads = model.log_probs(ids(), with_heads=True)
    assert operations.count("scaled_dot_product") == 2
    close(
        [scores, heads, model(ids()).heads, model.loss(ids(), with_heads=True)[1]],
        [model.log_probs(ids()), *[expected] * 3],
    )
    with Operations() as operations:
        close(model.side_heads(ids()), expected)
    assert all(shape[-1:] != (97,) for _, shapes, _ in operations.seen for shape in shapes)


def test_a_new_value_head_is_zero():
    with tiny().using(value=ValueHeadMixin(32)) as model:
        assert not model(ids()).heads["value"].any()


@pytest.mark.parametrize("pooling", ["last", "first"])
def test_the_score_is_read_at_a_real_token_whatever_the_padding(pooling):
    model, text = (
        with_mixins(tiny(is_causal=pooling == "last"), score=ScoreHeadMixin(32, pooling=pooling)),
        [5, 1, 6, 7, 1],
    )
    tokens, mask = torch.tensor([[1, 1, *text], [*text, 1, 1]]), torch.tensor([[0] * 2 + [1] * 5, [1] * 5 + [0] * 2])
    alone = model(torch.tensor([text])).heads["score"]
    close(model(tokens, attention_mask=mask).heads["score"], alone.expand(2))
    pattern = mask[:, None, None] * (torch.ones(7, 7).tril() if pooling == "last" else 1)
    close(model(tokens, (mask.cumsum(1) - 1).clamp(min=0), pattern).heads["score"], alone.expand(2))
    assert differ(model(torch.tensor([[5, 1, 6, 8, 1]])).heads["score"], alone)


def test_the_mlp_head():
    model = with_mixins(tiny(BaseModel), head=MLPHeadMixin(32, 7, 3, activation_func=torch.tanh))
    first, second = model.mixins["head"].layers
    close(model(ids())[0], second(first(final_states(model, ids())).tanh()))


def test_a_prefix_equals_transformers_with_those_past_keys(tmp_path):
    from transformers import AutoModelForCausalLM, DynamicCache

    tiny().save_pretrained(tmp_path, "hf")
    model, cache = with_mixins(tiny(), prefix=PTuningV2Mixin(2, 8, 4, 3)), DynamicCache()
    for i, prefix in enumerate(model.mixins["prefix"].prefix):
        cache.update(*prefix.detach()[:, None].expand(-1, 2, -1, -1, -1), i)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)(
        ids(), past_key_values=cache, position_ids=torch.arange(9)[None]
    )
    close(model(ids())[0], theirs.logits)
    close(model(ids(), log_attention_weights=torch.zeros(9, 9))[0], theirs.logits)
    assert model.state_dict()["mixins.prefix.prefix.1"].shape == (2, 4, 3, 8)


@pytest.mark.parametrize("order", ["pre", "post", "sandwich"])
def test_an_adapter_follows_each_sublayer(order):
    model, plain, adapter = tiny(layernorm_order=order), tiny(layernorm_order=order), AdapterMixin(2, 32, 5)
    model.add_mixin("adapter", adapter)
    close(model(ids())[0], plain(ids())[0])
    randomize(adapter)
    for i, layer in enumerate(plain.transformer.layers):
        for module, down, up in [
            (layer.attention, adapter.ff1[i], adapter.ff2[i]),
            (layer.mlp, adapter.ff3[i], adapter.ff4[i]),
        ]:
            module.register_forward_hook(lambda _, args, y, down=down, up=up: y + up(F.gelu(down(y))))
    close(model(ids())[0], plain(ids())[0])


@pytest.mark.parametrize("mode", ["output", "rows", "reduce"])
@pytest.mark.parametrize("factor", [1, 3, 50])
@pytest.mark.parametrize("shape", [(11,), (2, 5, 11), (0, 11)])
def test_a_serialized_linear_equals_the_plain_one(mode, factor, shape):
    plain, x = randomize(nn.Linear(11, 7, bias=factor != 3)), torch.randn(shape)
    serialized, before = SerializedLinear.from_linear(plain, factor, mode), x.clone()
    close(serialized(x), plain(x))
    close(gradients(plain, serialized(x).square().sum()), gradients(plain, plain(x).square().sum()))
    assert torch.equal(x, before) and serialized.deserialize().weight is plain.weight
    SerializedLinear(11, 7, factor, factor != 3, mode).load_state_dict(plain.state_dict())


@pytest.mark.parametrize("factor", [1, 4, 50])
@pytest.mark.parametrize("padding_idx", [None, 0, 7])
def test_a_serialized_embedding_equals_the_plain_one(factor, padding_idx):
    plain, tokens = randomize(nn.Embedding(13, 5, padding_idx)), torch.arange(26).view(2, 13) % 13
    serialized, before = SerializedEmbedding(plain, factor), tokens.clone()
    close(serialized(tokens), plain(tokens), 0)
    close(gradients(plain, serialized(tokens).square().sum()), gradients(plain, plain(tokens).square().sum()))
    back = serialized.deserialize()
    assert (
        torch.equal(tokens, before)
        and back.weight is plain.weight
        and (type(back), back.padding_idx) == (nn.Embedding, padding_idx)
    )
    with pytest.raises(IndexError):
        serialized(torch.tensor([13]))


def test_serialized_mixins_keep_keys_and_ties_and_never_hold_the_whole():
    def peaks(model):
        with Operations() as operations:
            model.loss(ids(8, 40)).backward()
        activations = [
            shape for _, shapes, _ in operations.seen for shape in shapes if len(shape) > 1 and shape[0] != 32
        ]
        return max(s.numel() for s in activations if s[-1] == 128), any(s[-1] == 211 for s in activations)

    model = tiny(tie_word_embeddings=True, vocab_size=211)
    state = {name: id(p) for name, p in model.named_parameters(remove_duplicate=False)}
    assert peaks(model) == (8 * 40 * 128, True)
    with_mixins(model, linear=SerializedLinearMixin(4), embed=SerializedEmbeddingMixin(4))
    assert peaks(model) == (8 * 40 * 128 / 4, False)
    assert {name: id(p) for name, p in model.named_parameters(remove_duplicate=False)} == state
    model.get_mixin("embed").deserialize()
    assert "embed" not in model.mixins and model.transformer.word_embeddings.lookup is F.embedding


def test_settings_are_undone_in_any_order():
    model = with_mixins(tiny(), a=SerializedLinearMixin(2), lora=LoraMixin(targets="mlp"), b=SerializedLinearMixin(3))
    mlp = model.transformer.layers[0].mlp
    model.del_mixin("a")
    assert mlp.runner.factor == 3
    model.del_mixin("lora")
    model.del_mixin("b")
    assert mlp.runner is None and model.explain() == tiny().explain()


@pytest.mark.parametrize(
    ("options", "expected"), [({}, [0, 1, 2, 3]), ({"every": 3}, [0, 3]), ({"layers": [1, -1]}, [1, 3])]
)
@pytest.mark.quick_cases(1)
def test_which_layers_are_recomputed(options, expected):
    model, calls = with_mixins(tiny(num_layers=4), recompute=RecomputeMixin(**options)), []
    for layer in model.transformer.layers:
        layer.register_forward_pre_hook(lambda layer, _: calls.append(layer.layer_id))
    model.loss(ids()).backward()
    assert sorted(calls[4:]) == expected


@pytest.mark.parametrize("point", HOOK_POINTS)
def test_every_point_is_captured_once_even_under_recompute(point):
    model, probe = (
        tiny(is_decoder=True, num_experts=1 + (point == "routing_forward"), checkpoint_activations=True),
        ActivationMixin(point),
    )
    with model.using(probe=probe):
        model(ids(), encoder_outputs=torch.randn(2, 3, 32))[0].sum().backward()
    counts = {layer: len(outputs) for layer, outputs in probe.captured.items()}
    assert counts == (
        dict.fromkeys([0, 1], 1 + (point == "attention_fn")) if HOOK_POINTS[point].per_layer else {None: 1}
    )


def test_patching_in_another_runs_activation_gives_its_result():
    model, probe = tiny(), ActivationMixin("layer_forward", layers=0)
    with model.using(probe=probe):
        expected = model(ids(seed=2), output_hidden_states=True)
    close(probe[0], expected[1]["hidden_states"])
    with model.using(patch=ActivationMixin("layer_forward", [0], lambda output, layer: probe[layer])):
        close(model(ids())[0], expected[0])
    with model.using(probe=probe), torch.no_grad():
        model.generate(ids(), max_new_tokens=3)
        model(ids(), kv_cache=KVCache())
    assert [x.size(1) for x in probe.captured[0]] == [9, 9, 1, 1, 9]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ValueHeadMixin(16), "the model's is 32"),
        (lambda: PTuningV2Mixin(2, 8, 2, 3), r"model has \(2, 8, 4\)"),
        (lambda: AdapterMixin(3, 32, 4), r"model has \(2, 32\)"),
        (lambda: RecomputeMixin([2]), "layers are 0 to 1"),
        (lambda: SerializedLinearMixin(0), "1 or more"),
        (lambda: SerializedLinearMixin(2, "row"), "Did you mean 'rows'"),
        (lambda: ActivationMixin("mlp"), "no hook point"),
    ],
)
def test_mistakes_are_explained(make, message):
    model = tiny()
    with pytest.raises((MixinError, ConfigError), match=message):
        model.add_mixin("bad", make())
    assert list(model.mixins) == ["gpt2-final"]
