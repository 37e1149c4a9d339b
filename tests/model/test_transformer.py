"""The stock transformer against arithmetic written out by hand, and against transformers."""

import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F

from sat import BaseMixin, BaseModel, TransformerConfig, non_conflict
from sat.errors import InputError, SatWarning
from sat.model import BaseTransformer
from sat.ops import RMSNorm, RotaryEmbedding
from support import TINY, Operations, close, differ, gradients, ids, randomize, tiny, tiny_args


def written_out(model, tokens, positions, mask, encoder=None, cross_mask=None):
    """The documented arithmetic, from the state dict alone."""
    config, weights = model.config, {k.removeprefix("transformer."): v for k, v in model.named_parameters()}
    heads = config.num_attention_heads

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(x, name):
        return F.layer_norm(
            x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], config.layernorm_epsilon
        )

    def rotate(x):
        half = x.size(-1) // 2
        turn = torch.polar(
            torch.ones(()), positions[:, :, None, None] * config.rotary_base ** (-torch.arange(half) / half)
        )
        turned = torch.complex(x[..., :half], x[..., half:]) * turn
        return torch.cat([turned.real, turned.imag], -1)

    def attend(q, k, v, allowed, name):
        k, v = (x.repeat_interleave(heads // x.size(2), 2) for x in (k, v))
        scores = torch.einsum("bsnd,btnd->bnst", q, k) / q.size(-1) ** 0.5
        return linear(
            torch.einsum("bnst,btnd->bsnd", scores.masked_fill(allowed == 0, -1e4).softmax(-1), v).flatten(2), name
        )

    def self_attention(x, at):
        groups = config.num_multi_query_heads or heads
        q, k, v = (
            linear(x, f"{at}.attention.query_key_value")
            .unflatten(-1, (heads + 2 * groups, -1))
            .split([heads, groups, groups], 2)
        )
        q, k = (rotate(q), rotate(k)) if config.is_rotary_emb else (q, k)
        return attend(q, k, v, mask, f"{at}.attention.dense")

    def cross_attention(x, at):
        q = linear(x, f"{at}.cross_attention.query").unflatten(-1, (heads, -1))
        k, v = linear(encoder, f"{at}.cross_attention.key_value").unflatten(-1, (-1, q.size(-1))).chunk(2, 2)
        return attend(q, k, v, cross_mask, f"{at}.cross_attention.dense")

    def mlp(x, at):
        inner = linear(x, f"{at}.mlp.dense_h_to_4h")
        if config.is_gated_mlp:
            return linear(
                F.gelu(linear(x, f"{at}.mlp.dense_h_to_4h_gate"), approximate="tanh") * inner, f"{at}.mlp.dense_4h_to_h"
            )
        return linear(F.gelu(inner, approximate="tanh"), f"{at}.mlp.dense_4h_to_h")

    x = weights["word_embeddings.weight"][tokens]
    x = x if config.is_rotary_emb else x + weights["position_embeddings.weight"][positions]
    for i in range(config.num_layers):
        at = f"layers.{i}"
        n1, n2, nc = (f"{at}.{name}_layernorm" for name in ("input", "post_attention", "post_cross_attention"))
        crosses = config.is_decoder[i] if isinstance(config.is_decoder, tuple) else config.is_decoder
        if config.layernorm_order == "post":
            x = norm(norm(x, n1) + self_attention(norm(x, n1), at), n2)
            x = norm(x + cross_attention(x, at), nc) if crosses else x
            x = x + mlp(x, at)
            continue
        closing = norm if config.layernorm_order == "sandwich" else lambda x, name: x
        x = x + closing(self_attention(norm(x, n1), at), f"{at}.third_layernorm")
        x = x + cross_attention(norm(x, nc), at) if crosses else x
        x = x + closing(mlp(norm(x, n2), at), f"{at}.fourth_layernorm")
    return (norm(x, "final_layernorm") if config.use_final_layernorm else x) @ weights["word_embeddings.weight"].T


def random_settings(seed):
    pick = random.Random(seed).choice
    return {
        "layernorm_order": ["pre", "post", "sandwich"][seed % 3],
        "layernorm_epsilon": pick([1e-5, 1e-2]),
        "num_multi_query_heads": pick([0, 1, 2, 4]),
        "hidden_size_per_attention_head": pick([None, 6]),
        "inner_hidden_size": pick([None, 20]),
        "is_gated_mlp": pick([False, True]),
        "is_rotary_emb": pick([False, True]),
        "rotary_base": pick([10000, 50]),
        "use_bias": pick([False, True]),
        "use_qkv_bias": pick([False, True]),
        "use_final_layernorm": pick([False, True, True]),
        "is_decoder": pick([False, True, [False, True]]),
        "cross_attn_hidden_size": 12,
        "cross_num_multi_query_heads": pick([0, 2]),
        "cross_hidden_size_per_attention_head": pick([None, 4]),
        "checkpoint_activations": pick([False, True]),
    }


class PassThrough(BaseMixin):
    @non_conflict
    def _forward(self, *args, old_impl, **kw_args):
        return old_impl(*args, **kw_args)

    word_embedding_forward = position_embedding_forward = embedding_forward = layer_forward = _forward
    attention_forward = attention_fn = cross_attention_forward = mlp_forward = routing_forward = final_forward = (
        _forward
    )


@pytest.mark.parametrize("seed", range(24))
def test_random_architectures_follow_the_documented_arithmetic(seed):
    model = tiny(BaseModel, seed, **random_settings(seed))
    if seed % 2:
        model.add_mixin("nothing", PassThrough())
    tokens, positions, encoder = ids(), torch.randint(48, (2, 9)), torch.randn(2, 5, 12)
    mask, cross_mask = torch.rand(2, 1, 9, 9) > 0.4, torch.rand(2, 1, 1, 5) > 0.3
    mask[0, 0, 3] = False  # a wholly blocked row attends evenly
    logits = model(tokens, positions, mask, encoder_outputs=encoder, cross_attention_mask=cross_mask)[0]
    expected = written_out(model, tokens, positions, mask, encoder, cross_mask)
    close(logits, expected, 1e-4)
    close(gradients(model, logits.square().mean()), gradients(model, expected.square().mean()), 2e-4)


def test_a_llama_shaped_transformer_equals_transformers():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    theirs = randomize(
        LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=97, intermediate_size=40, tie_word_embeddings=True))
    )
    args = tiny_args(
        num_multi_query_heads=2, inner_hidden_size=40, is_gated_mlp=True, is_rotary_emb=True, hidden_act="silu"
    )
    ours = BaseModel(args, layernorm=RMSNorm, use_bias=False, layernorm_epsilon=1e-6, is_causal=True)
    ours.transformer.word_embeddings.weight = theirs.model.embed_tokens.weight
    ours.transformer.final_layernorm.weight = theirs.model.norm.weight
    for a, b in zip(ours.transformer.layers, theirs.model.layers, strict=True):
        a.attention.query_key_value.weight.data = torch.cat([getattr(b.self_attn, f"{x}_proj").weight for x in "qkv"])
        a.attention.dense.weight, a.mlp.dense_4h_to_h.weight = b.self_attn.o_proj.weight, b.mlp.down_proj.weight
        a.mlp.dense_h_to_4h.weight, a.mlp.dense_h_to_4h_gate.weight = b.mlp.up_proj.weight, b.mlp.gate_proj.weight
        a.input_layernorm.weight = b.input_layernorm.weight
        a.post_attention_layernorm.weight = b.post_attention_layernorm.weight
    close(ours(ids())[0], theirs(ids()).logits)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="its fused CPU kernel takes no grouped keys")
def test_grouped_keys_reach_sdpa_without_a_copy():
    with Operations() as operations:
        tiny(num_multi_query_heads=2)(ids())
    calls = [args for name, _, args in operations.seen if "scaled_dot_product" in name]
    assert [(q.size(1), k.size(1), v.size(1)) for q, k, v, *_ in calls] == [(4, 2, 2)] * 2
    assert not operations.count("repeat")


@pytest.mark.parametrize("mask", [-1, torch.ones(1, 1, 9, 9).tril(), torch.tensor([[0] * 3 + [1] * 6] * 2)])
def test_mask_values_are_not_read_in_each_layer(mask):
    def host_reads(layers):
        model = tiny(num_layers=layers)
        with Operations() as operations:
            model(ids(), attention_mask=mask)
        return operations.count("_local_scalar_dense") + operations.count("aten.any") + operations.count("aten.all.")

    assert host_reads(1) == host_reads(4)


def test_the_output_is_a_list_with_a_dict_for_each_layer():
    model = tiny()
    output = model(ids(), output_hidden_states=True)
    logits, *layers = output
    assert isinstance(output, list) and output.logits is logits and output.heads == {}
    assert [list(layer) for layer in layers] == [["hidden_states"]] * 2
    close(model.get_mixin("gpt2-final").lm_head(model.transformer.final_layernorm(layers[-1]["hidden_states"])), logits)
    assert model(ids())[1:] == [{}, {}]


def test_drop_path_drops_whole_samples_and_keeps_the_mean():
    layer = tiny(drop_path=0.25).train().transformer.layers[0]
    scales = layer._dropped(torch.ones(4000, 3, 2))
    assert set(scales.flatten(1).std(1).tolist()) == {0.0}
    assert scales.unique().tolist() == pytest.approx([0, 1 / 0.75])
    assert scales.mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["hidden_dropout", "attention_dropout", "embedding_dropout_prob", "drop_path"])
def test_each_dropout_acts_in_training_only(name):
    model = tiny(**{name: 0.5})
    close(model(ids())[0], tiny()(ids())[0])
    assert differ(model.train()(ids())[0], tiny()(ids())[0])


def test_experts_are_mixed_by_the_router():
    class Router(BaseMixin):
        def routing_forward(self, hidden_states, **kw_args):
            return hidden_states.flatten(0, 1)[:, :3].softmax(-1).topk(2)

    model = tiny(num_experts=3)
    model.add_mixin("router", Router())
    mlp, x = model.transformer.layers[0].mlp, torch.randn(2, 5, 32)
    shares = x[..., :3].softmax(-1)
    shares = shares * (shares > shares.amin(-1, keepdim=True))
    names = [("dense_h_to_4h" + suffix, "dense_4h_to_h" + suffix) for suffix in ("", "_1", "_2")]
    outputs = [getattr(mlp, down)(mlp.activation_func(getattr(mlp, up)(x))) for up, down in names]
    close(mlp(x), sum(shares[..., e, None] * output for e, output in enumerate(outputs)))
    weights, experts = mlp.route_at_random(x)
    close(weights.sum(-1), torch.ones(10))
    assert (experts[:, 0] != experts[:, 1]).all()


def test_new_weights_have_the_documented_spread():
    weights = BaseModel(tiny_args(hidden_size=256, num_layers=8)).transformer.layers[0].state_dict()
    assert weights["attention.query_key_value.weight"].std() == pytest.approx(0.02, rel=0.02)
    assert weights["mlp.dense_4h_to_h.weight"].std() == pytest.approx(0.02 / 4, rel=0.02)
    assert not weights["attention.dense.bias"].any()
    names = []
    BaseModel(tiny_args(num_layers=1), init_method=lambda weight, module, name: names.append(name))
    assert names == ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]


def test_building_neither_seeds_nor_starts_a_process_group():
    a, b = BaseModel(tiny_args(seed=1)), BaseModel(tiny_args(seed=1))
    assert differ(a.transformer.word_embeddings.weight, b.transformer.word_embeddings.weight)
    assert not torch.distributed.is_initialized()


def test_a_transformer_stands_alone():
    model = tiny(BaseModel)
    for transformer in (BaseTransformer(**TINY), BaseTransformer(TransformerConfig(**TINY))):
        transformer.load_state_dict(model.transformer.state_dict())
        close(transformer(ids())[0], model(ids())[0])


class Scale(BaseMixin):
    def __init__(self, factor):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.tensor(factor))

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) * self.factor


@pytest.mark.parametrize("recompute", [False, True])
def test_models_on_a_shared_transformer_each_run_their_own_hooks(recompute):
    def build(shared):
        first = tiny(BaseModel, checkpoint_activations=recompute and shared)
        second = BaseModel(tiny_args(), transformer=first.transformer if shared else copy.deepcopy(first.transformer))
        first.add_mixin("scale", Scale(2.0))
        second.add_mixin("scale", Scale(-1.0))
        outputs = first(ids())[0], second(ids())[0]
        sum(output.square().mean() for output in outputs).backward()
        grads = [model.transformer.layers[0].mlp.dense_h_to_4h.weight.grad for model in (first, second)]
        return outputs, grads[0] if shared else sum(grads), first.mixins["scale"].factor.grad

    close(build(shared=True), build(shared=False))


def test_a_hook_may_call_another_model_on_the_same_transformer():
    outer = tiny(BaseModel)
    inner = BaseModel(tiny_args(), transformer=outer.transformer)
    outer.add_mixin("scale", Scale(3.0))
    expected = outer(ids())[0]

    class Peek(BaseMixin):
        @non_conflict
        def word_embedding_forward(self, input_ids, old_impl, **kw_args):
            inner(input_ids)
            return old_impl(input_ids, **kw_args)

    outer.add_mixin("peek", Peek())
    close(outer(ids())[0], expected)


@pytest.mark.parametrize("settings", [{}, {"checkpoint_num_layers": 2}, {"checkpoint_skip_layers": 1}])
def test_recompute_equals_the_plain_pass_with_dropout_and_frozen_embeddings(settings):
    def run(**more):
        model = tiny(num_layers=3, hidden_dropout=0.2, attention_dropout=0.2, **more).train()
        model.transformer.word_embeddings.requires_grad_(False)
        model.transformer.position_embeddings.requires_grad_(False)
        calls = []
        for layer in model.transformer.layers:
            layer.register_forward_pre_hook(lambda *_: calls.append(1))
        torch.manual_seed(3)
        return gradients(model, model.loss(ids())), len(calls)

    (plain, plain_calls), (recomputed, calls) = run(), run(checkpoint_activations=True, **settings)
    close(recomputed, plain)
    assert (plain_calls, calls) == (3, 6 - settings.get("checkpoint_skip_layers", 0))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_mixins(duplicate):
    model = tiny(tie_word_embeddings=True)
    model.add_mixin("scale", Scale(2.0))
    twin, before = duplicate(model), model(ids())[0]
    close(twin(ids())[0], before)
    twin.get_mixin("scale").factor.data.fill_(5)
    twin.transformer.layers[0].mlp.dense_h_to_4h.weight.data.zero_()
    assert differ(twin(ids())[0], before)
    close(model(ids())[0], before)
    assert twin.get_mixin("scale").transformer is twin.transformer


def test_rotary_frequencies_survive_a_cast():
    rotary = RotaryEmbedding(16)
    assert torch.equal(copy.deepcopy(rotary).bfloat16().inv_freq, rotary.inv_freq)


def test_interleaved_and_partial_rotary_are_a_permutation_of_the_plain_kind():
    x, positions = torch.randn(1, 2, 5, 12), torch.arange(5)[None]
    order = [0, 2, 4, 6, 1, 3, 5, 7, 8, 9, 10, 11]
    turned = RotaryEmbedding(8, interleaved=True)(x, x, positions)[0]
    close(turned[..., order], RotaryEmbedding(8)(x[..., order], x, positions)[0])
    assert torch.equal(turned[..., 8:], x[..., 8:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(torch.tensor([1, 2])), r"\[batch, length\]"),
        (lambda model: model("text"), "is a str"),
        (lambda model: model(torch.tensor([[1, 97]])), "vocabulary has 97"),
        (lambda model: model(ids(length=49)), "context length is 48"),
        (lambda model: model(ids(), torch.arange(5)[None]), "5 positions for 9"),
        (lambda model: tiny(is_decoder=True)(ids()), "encoder_outputs"),
    ],
)
def test_bad_inputs_are_explained(call, message):
    with pytest.raises(InputError, match=message):
        call(tiny())


def test_a_forward_copied_from_sat_keeps_its_hooks_and_the_cache():
    class Copied(BaseModel):
        def forward(self, *args, **kwargs):
            self.transformer.hooks.clear()
            self.transformer.hooks.update(self.hooks)
            return self.transformer(*args, **kwargs)

    class Direct(BaseModel):
        def forward(self, input_ids, position_ids=None, attention_mask=None, **kwargs):
            return self.transformer(input_ids, position_ids, attention_mask.float(), **kwargs)

    expected = tiny(BaseModel).generate(ids(), max_new_tokens=5)
    for model in (tiny(Copied), tiny(Direct)):
        BaseModel(tiny_args(), transformer=model.transformer).add_mixin("scale", Scale(-3.0))
        assert torch.equal(model.generate(ids(), max_new_tokens=5), expected)


@pytest.mark.parametrize("keyword", ["past_key_values"])
def test_a_keyword_of_transformers_that_nothing_reads_is_reported(keyword):
    with pytest.warns(SatWarning, match=f"ignores the keyword '{keyword}'"):
        tiny()(ids(), **{keyword: torch.ones(1)})
