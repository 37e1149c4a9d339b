"""State in the cache, and a window's keys, give what an uncached pass gives."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from sat import BaseMixin, KVCache, last_positions, layer_state, non_conflict
from sat.errors import CacheError, InputError
from sat.model.official.blocks.attention import ALiBiMixin, SlidingWindowMixin
from support import close, gradients, greedy, ids, tiny
from user_mixins import CausalFilter, Changes, Recurrence

MASK = torch.tensor([[0] * 4 + [1] * 5, [1] * 9, [0] + [1] * 8])


def stateful(**settings):
    model = tiny(**settings)
    model.add_mixin("convolution", CausalFilter())
    model.add_mixin("recurrence", Recurrence())
    return model


def windowed(window=5, **settings):
    model = tiny(max_sequence_length=200, **settings)
    model.add_mixin("alibi", ALiBiMixin())
    model.add_mixin("window", SlidingWindowMixin(window))
    return model


@pytest.mark.parametrize("seed", range(20))
def test_last_positions_skips_padding_and_stays_in_its_document(seed):
    torch.manual_seed(seed)
    x, k = torch.randn(3, 11, 2), 1 + seed % 4
    real = torch.rand(3, 11) > 0.3 if seed % 3 else None
    documents = (torch.rand(3, 11) > 0.7).cumsum(1) if seed % 2 else None
    found = last_positions(object(), x, k, {"real_tokens": real, "document_ids": documents})
    for row in range(3):
        for at in range(11):
            earlier = [i for i in range(at) if real is None or real[row, i]]
            kept = [i for i in [*earlier, at] if documents is None or documents[row, i] == documents[row, at]][-k:]
            assert torch.equal(found[row, at], F.pad(x[row, kept], (0, 0, k - len(kept), 0)))


@pytest.mark.parametrize("build", [stateful, windowed])
@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_a_cache_fed_in_any_pieces_gives_each_row_alone(build, seed):
    model, tokens, cache = build(), ids(3, 45), KVCache()
    mask = F.pad(MASK, (0, 36), value=1)
    ends = [*sorted(random.Random(seed).sample(range(1, 45), 3 + 9 * seed)), 45]
    pieces = [model(tokens[:, cache.length : end], attention_mask=mask[:, :end], kv_cache=cache)[0] for end in ends]
    for logits, row, real in zip(torch.cat(pieces, 1), tokens, mask.bool(), strict=True):
        close(logits[real], model(row[real][None])[0][0], 1e-4)


@pytest.mark.parametrize("build", [stateful, windowed])
@torch.no_grad()
def test_a_cache_follows_its_rows_goes_back_and_joins_others(build):
    model, tokens, cache, other = build(), ids(3, 44), KVCache(), KVCache()
    expected = model(tokens)[0]
    model(tokens[:2, :6], kv_cache=cache)
    cache.expand(2)
    cache.reorder([3, 0])
    snapshot = cache.snapshot()
    for _ in range(2):
        for at in range(6, 40):
            close(model(tokens[[1, 0], at, None], kv_cache=cache)[0], expected[[1, 0], at, None], 1e-4)
        with pytest.raises(CacheError, match=r"cache\.snapshot\(\)"):
            cache.truncate(6)
        cache.restore(snapshot)
    model(tokens[2:, :30], kv_cache=other)
    joined = copy.deepcopy(KVCache.join([cache, other]))
    mask = torch.arange(33) >= torch.tensor([24, 24, 0])[:, None]
    logits = model(torch.cat([tokens[[1, 0], 6:9], tokens[2:, 30:33]]), attention_mask=mask, kv_cache=joined)[0]
    close(logits, torch.cat([expected[[1, 0], 6:9], expected[2:, 30:33]]), 1e-4)
    cache.reorder([0])
    with pytest.raises(CacheError, match="Take a new snapshot"):
        cache.restore(snapshot)


@torch.no_grad()
def test_a_sliding_window_keeps_only_its_window():
    model, tokens, sizes = windowed(), ids(1, 200), set()
    cache, whole = KVCache(200), KVCache(200, keep_all=True)
    for end in (50, *range(51, 100), 200):
        model(tokens[:, cache.length : end], kv_cache=cache)
        sizes.add(cache.nbytes)
    model(tokens, kv_cache=whole)
    assert sizes == {whole.nbytes // 10}
    for kept, length in ((cache, 195), (whole, 20)):
        kept.truncate(length)
        close(model(tokens[:, length:], kv_cache=kept)[0], model(tokens)[0][:, length:], 1e-4)


@pytest.mark.parametrize("point", ["embedding_forward", "layer_forward", "mlp_forward", "final_forward"])
@pytest.mark.parametrize("has_torch_hook", [False, True])
def test_a_convolution_at_any_point_treats_padded_rows_and_packed_documents_as_if_alone(point, has_torch_hook):
    model, tokens = tiny(), ids(3)
    model.add_mixin("convolution", Changes("convolution", point, "cacheable"))
    if has_torch_hook:  # generation then calls the model as its user would
        model.register_forward_hook(lambda *_: None)
    texts = model.generate(tokens, attention_mask=MASK, max_new_tokens=5)
    for text, row, real in zip(texts, tokens, MASK.bool(), strict=True):
        assert torch.equal(text[-5:], greedy(model, row[real][None], 5)[0, -5:])
    packed = model(tokens, position_ids=torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]))[0]
    close(packed, torch.cat([model(part)[0] for part in tokens.split([4, 5], 1)], 1), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("build", [stateful, windowed])
def test_every_way_to_generate_gives_the_uncached_text(build, graphs):
    model, prompts = build(), ids(3)[[0, 1, 2, 0, 1, 2]]
    common = {"attention_mask": MASK.repeat(2, 1), "max_new_tokens": 30}
    sampled = {"temperature": 1.5, "seed": 0, "eos_token_id": list(range(8))}
    drafts = [{"draft": build(), "draft_tokens": 12}, {"draft": build(seed=1)}, {"draft": "prompt"}]
    for options, ways in (({}, [*drafts, {"compile": True}]), (sampled, drafts), ({"num_beams": 2}, [])):
        expected = model.generate(prompts, use_cache=False, **common, **options)
        for way in ({}, *ways):
            assert torch.equal(model.generate(prompts, **common, **options, **way), expected)
    assert len(graphs) == 1


def test_state_is_fresh_in_each_uncached_pass_and_under_recomputation():
    plain, recomputed = stateful(), stateful(checkpoint_activations=True)
    for model in (plain, recomputed):
        model.train()
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0
        model(ids())
        model(ids())[0].square().mean().backward()
    for a, b in zip(plain.parameters(), recomputed.parameters(), strict=True):
        close(a.grad, b.grad)


class Repeats(BaseMixin):
    """Runs the rest of the chain at `point` as `how` says."""

    cacheable = True

    def __init__(self, point, how):
        super().__init__()

        @non_conflict
        def hook(x, *args, old_impl, **kw_args):
            inner = self.transformer.layers[kw_args["layer_id"]] if how == "layer" else old_impl

            def run(x):
                return inner(x, *args, **kw_args)

            if how in ("checkpoint", "reentrant"):
                return checkpoint(run, x, use_reentrant=how == "reentrant")
            return run(run(x))

        setattr(self, point, hook)


class HandsOn(BaseMixin):
    """Its attention hook leaves a tensor for its MLP hook, which keeps a running sum."""

    cacheable = True

    @non_conflict
    def attention_forward(self, hidden_states, mask, old_impl, **kw_args):
        layer_state(self, kw_args)["gate"] = hidden_states.detach().sigmoid()
        return old_impl(hidden_states, mask, **kw_args)

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        state = layer_state(self, kw_args)
        sums = state.get("sum", 0) + (state["gate"] * hidden_states).cumsum(1)
        layer_state(self, kw_args)["sum"] = sums[:, -1:]
        return old_impl(0.3 * sums, **kw_args)


@pytest.mark.parametrize("point", ["layer_forward", "mlp_forward"])
@pytest.mark.parametrize("how", ["checkpoint", "reentrant"])
def test_a_users_checkpoint_around_a_stateful_hook_keeps_the_gradients(point, how):
    model = tiny()
    model.add_mixin("state", HandsOn())
    expected = gradients(model, model.loss(ids()))
    model.add_mixin("repeats", Repeats(point, how))
    torch.testing.assert_close(gradients(model, model.loss(ids())), expected)


@pytest.mark.parametrize(
    "repeats",
    [
        [("layer_forward", "loop")],
        [("layer_forward", "layer")],
        [("mlp_forward", "loop")],
        [("embedding_forward", "loop")],
        [("layer_forward", "loop"), ("mlp_forward", "loop")],
    ],
)
@torch.no_grad()
def test_a_stateful_hook_that_runs_twice_is_causal_and_cached(repeats):
    model, tokens, cache = tiny(), ids(), KVCache()
    model.add_mixin("state", HandsOn())
    model.add_mixin("embedding", Changes("running sum", "embedding_forward"))
    for point, how in repeats:
        model.add_mixin(point, Repeats(point, how))
    expected = model(tokens)[0]
    close(model(tokens[:, :5])[0], expected[:, :5], 1e-4)
    close(torch.cat([model(part, kv_cache=cache)[0] for part in tokens.split([5, 1, 3], 1)], 1), expected, 1e-4)


class Keeps(BaseMixin):
    def __init__(self, value):
        super().__init__()
        self.value = value

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        layer_state(self, kw_args)["kept"] = [self.value]
        return old_impl(hidden_states, **kw_args)


@pytest.mark.parametrize(("value", "message"), [(torch.zeros(5, 2), "Put the batch first"), (object(), "is a object")])
def test_state_that_cannot_follow_the_rows_is_named(value, message):
    model = tiny()
    model.add_mixin("keeps", Keeps(value))
    with pytest.raises(CacheError, match=rf"\['kept'\]\[0\] of Keeps in layer 0.*{message}"):
        model(ids(), kv_cache=KVCache())


def test_misuse_of_state_is_explained():
    model, cache = tiny(), KVCache()
    model(ids(), kv_cache=cache)
    with model.using(late=Recurrence()), pytest.raises(CacheError, match="did not in the pass that filled"):
        model(ids(), kv_cache=cache)
    with pytest.raises(InputError, match="k is 0"):
        last_positions(model, torch.zeros(1, 3), 0, {})
    with pytest.raises(InputError, match="positions second"):
        last_positions(model, torch.zeros(1, 4, 3), 2, {"real_tokens": torch.ones(1, 3)})
