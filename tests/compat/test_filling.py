"""SwissArmyTransformer's generation interface: `filling_sequence`, the strategies and `mems`."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F

from sat import AutoModel, BaseMixin, non_conflict
from sat.errors import InputError, MixinError, SatWarning
from sat.generation.autoregressive_sampling import (
    evaluate_perplexity,
    filling_sequence,
    get_masks_and_position_ids_default,
    stream_filling_sequence,
    update_mems,
)
from sat.generation.sampling_strategies import BaseStrategy, BeamSearchStrategy, top_k_logits
from sat.hooks import post_cache
from sat.model.cached_autoregressive_model import CachedAutoregressiveMixin, CachedAutoregressiveModel
from sat.ops.attention import attention
from support import close, greedy, ids, plain_loss, tiny, tiny_hf, torchrun

pytestmark = pytest.mark.filterwarnings("error::sat.errors.SatWarning")
PROMPT = ids(1, 6)


def blanks(count, prompt=PROMPT):
    return F.pad(prompt[0], (0, count), value=-1)


def fill(model, count=8, batch_size=1, **options):
    return filling_sequence(model, blanks(count), batch_size, BaseStrategy(top_k=1), **options)


def draws(strategy, logits):
    return set(strategy.forward(logits.expand(400, -1), PROMPT, None)[0][:, -1].tolist())


def with_mixins(*mixins, **settings):
    model = tiny(**settings)
    for i, mixin in enumerate(mixins):
        model.add_mixin(f"m{i}", mixin)
    return model


def prefix(decorator):
    class Prefix(BaseMixin):
        extra = torch.randn(2, 1, 4, 3, 8, generator=torch.Generator().manual_seed(0)) * 3

        @decorator
        def attention_fn(self, q, k, v, mask, dropout_fn, old_impl, **kw_args):
            keys, values = self.extra.expand(-1, len(k), -1, -1, -1)
            mask = F.pad(mask, (3, 0), value=1)
            return old_impl(q, torch.cat([keys, k], 2), torch.cat([values, v], 2), mask, dropout_fn, **kw_args)

    return Prefix()


class OwnAttention(BaseMixin):
    """The stock attention, but without a call of attention_fn."""

    def attention_forward(self, hidden_states, mask, **kw_args):
        layer = self.transformer.layers[kw_args["layer_id"]].attention
        q, k, v = map(layer._transpose_for_scores, layer.query_key_value(hidden_states).chunk(3, -1))
        return layer.dense(attention(q, k, v, mask).transpose(1, 2).flatten(2))


class Twice(BaseMixin):
    def layer_forward(self, hidden_states, mask, **kw_args):
        layer = self.transformer.layers[kw_args["layer_id"]]
        return layer(layer(hidden_states, mask, **kw_args), mask, **kw_args)


class ScalesNewKeys(BaseMixin):
    @non_conflict
    def attention_fn(self, q, k, v, mask, dropout_fn, old_impl, **kw_args):
        return old_impl(q, k * kw_args["position_ids"][:, None, :, None], v, mask, dropout_fn, **kw_args)


class Uncacheable(BaseMixin):
    cacheable = False


@pytest.mark.parametrize("settings", [{}, {"is_rotary_emb": True, "num_multi_query_heads": 2}])
@pytest.mark.parametrize("explicit", [False, True])
def test_greedy_filling_equals_the_plain_loop_and_generate(settings, explicit):
    model = with_mixins(*[CachedAutoregressiveMixin()] * explicit, **settings)
    names, expected, shapes = list(model.mixins), greedy(model, PROMPT, 8), []
    assert torch.equal(model.generate(PROMPT, max_new_tokens=8), expected)
    model.register_forward_pre_hook(lambda _, __, kw: shapes.append(kw["input_ids"].shape), with_kwargs=True)
    tokens, mems = fill(model, batch_size=3)
    assert torch.equal(tokens, expected.expand(3, -1)) and list(model.mixins) == names
    assert mems.shape == (2, 3, 13, 32 if settings else 64) and shapes == [(1, 6), *[(3, 1)] * 7, (3, 13)]


def test_mems_have_sats_layout_and_one_row_serves_a_batch():
    model, tokens = tiny(CachedAutoregressiveModel, is_causal=True, num_multi_query_heads=2), ids(3, 2)
    _, *layers = model(PROMPT)
    first = model.transformer.layers[0]
    embedded = model.transformer.embed(PROMPT, torch.arange(6)[None], {}, lambda x: {})[0]
    close(layers[0]["mem_kv"], first.attention.query_key_value(first.input_layernorm(embedded))[..., 32:])
    mems = update_mems([layer["mem_kv"] for layer in layers], None, 100)
    assert not layers[0]["mem_kv"].requires_grad
    close(model(tokens, mems=mems)[0], model(torch.cat([PROMPT.expand(3, -1), tokens], 1))[0][:, 6:])
    with pytest.raises(InputError, match="mems has shape"):
        model(tokens, mems=mems[:1])
    with pytest.raises(MixinError, match="already has the cache mixin"):
        model.add_mixin("again", CachedAutoregressiveMixin())


def test_given_tokens_are_kept_and_returned_mems_carry_on():
    model, given = tiny(), torch.tensor([[5, 6]])
    seq = torch.cat([blanks(2), given[0], torch.tensor([-1]), given[0]])
    expected = torch.cat([greedy(model, torch.cat([greedy(model, PROMPT, 2), given], 1), 1), given], 1)
    tokens, mems = filling_sequence(model, seq, 1, BaseStrategy(top_k=1))
    assert torch.equal(tokens, expected) and mems.size(2) == len(seq) - 1
    more = filling_sequence(model, blanks(4, tokens), 2, BaseStrategy(top_k=1), mems=mems)[0]
    assert torch.equal(more, greedy(model, tokens, 4).expand(2, -1))


def test_a_seq_with_nothing_to_fill_comes_back_with_its_mems():
    tokens, mems = filling_sequence(tiny(), PROMPT[0], 2)
    assert torch.equal(tokens, PROMPT.expand(2, -1)) and mems.shape == (2, 2, 5, 64)
    assert [x.tolist() for x in filling_sequence(tiny(), PROMPT[0], 2, BeamSearchStrategy(2))[0]] == PROMPT.tolist()


def test_a_stream_leaves_the_model_and_the_strategy_usable_when_abandoned():
    model = tiny(hidden_dropout=0.5)
    expected = greedy(model, PROMPT, 8)
    strategy = BaseStrategy(top_k=1, end_tokens=[expected[0, 6]])
    for _ in range(2):
        stream = stream_filling_sequence(model.train(), blanks(8), 1, strategy)
        assert torch.equal(next(stream)[0], expected[:, :7]) and strategy.is_done
        assert list(model.mixins) == ["gpt2-final"] and model.transformer.training and torch.is_grad_enabled()
    steps = list(stream_filling_sequence(model, blanks(8), 1, BaseStrategy(top_k=1)))
    assert [mems.size(2) for _, mems in steps] == list(range(6, 14)) and torch.equal(steps[-1][0], expected)
    with pytest.raises(InputError, match="context length"):
        fill(model, 60)
    assert list(model.mixins) == ["gpt2-final"]


@pytest.mark.parametrize("order", ["before", "after", "alone"])
def test_a_prefix_is_never_cached(order):
    mixins = [prefix(post_cache), CachedAutoregressiveMixin()]
    model = with_mixins(*{"before": mixins, "after": mixins[::-1], "alone": mixins[:1]}[order])
    tokens, mems = fill(model)
    assert torch.equal(tokens, greedy(model, PROMPT, 8)) and mems.size(2) == 13
    assert not torch.equal(tokens, greedy(tiny(), PROMPT, 8))


@pytest.mark.parametrize(
    "mixins", [lambda: [CachedAutoregressiveMixin(), ScalesNewKeys()], lambda: [prefix(non_conflict)]]
)
def test_unmarked_wrappers_on_their_right_side_keep_the_cache(mixins):
    model = with_mixins(*mixins())
    tokens, mems = fill(model)
    assert torch.equal(tokens, greedy(model, PROMPT, 8)) and mems is not None


@pytest.mark.parametrize(
    ("mixins", "message"),
    [
        (lambda: [OwnAttention()], "no mem_kv"),
        (lambda: [Twice()], "no mem_kv"),
        (lambda: [Uncacheable()], "not cacheable"),
        (lambda: [ScalesNewKeys()], "@pre_cache"),
        (lambda: [CachedAutoregressiveMixin(), prefix(non_conflict)], "@post_cache"),
    ],
)
def test_what_cannot_be_cached_is_right_with_one_warning(mixins, message):
    model = with_mixins(*mixins())
    with pytest.warns(SatWarning, match=message) as caught:
        tokens, mems = fill(model, batch_size=2)
    assert torch.equal(tokens, greedy(model, PROMPT, 8).expand(2, -1)) and mems is None and len(caught) == 1


@pytest.mark.parametrize("memory", [0, 3, 8])
@pytest.mark.parametrize("cached", [True, False])
def test_a_short_memory_equals_a_sliding_mask(memory, cached):
    model, bias, at = with_mixins(*[Uncacheable()] * (not cached)), torch.randn(14, 14), torch.arange(14)
    mask, expected = (at <= at[:, None]) & ((at >= at[:, None] - memory) | (at[:, None] < 6)), PROMPT
    for n in range(6, 14):
        logits = model(expected, attention_mask=mask[None, None, :n, :n], log_attention_weights=bias[:n, :n])[0]
        expected = torch.cat([expected, logits[:, -1:].argmax(-1)], 1)
    with warnings.catch_warnings(action="error" if cached else "ignore"):
        tokens, mems = fill(model, max_memory_length=memory, log_attention_weights=bias)
    assert torch.equal(tokens, expected) and (not cached or mems.size(2) == memory)


def test_custom_masks_and_positions_are_made_once_and_sliced():
    model, calls = tiny(), []

    def layout(seq):
        tokens, mask, positions = get_masks_and_position_ids_default(seq)
        mask[..., :6] = 1
        calls.append((mask, positions * 2))
        return tokens, *calls[0]

    tokens = fill(model, get_masks_and_position_ids=layout)[0]
    [(mask, positions)] = calls
    assert torch.equal(model(tokens, positions, mask)[0].argmax(-1)[:, 5:-1], tokens[:, 6:])


@pytest.mark.parametrize("rows", [1, 2])
def test_the_encoder_is_projected_once(rows):
    model, encoded, calls = tiny(is_decoder=(False, True)), torch.randn(rows, 4, 32), []
    expected = greedy(model, PROMPT.expand(rows, -1), 8, encoder_outputs=encoded)
    model.transformer.layers[1].cross_attention.key_value.register_forward_hook(lambda *_: calls.append(1))
    assert torch.equal(fill(model, batch_size=2, encoder_outputs=encoded)[0], expected.expand(2, -1))
    assert calls == [1]


def test_each_sample_reads_its_own_encoder_row_after_shared_mems():
    model, encoded = tiny(is_decoder=(False, True)), torch.randn(6, 4, 32, generator=torch.Generator().manual_seed(0))
    mems = filling_sequence(model, PROMPT[0], 1, encoder_outputs=encoded[:1])[1]  # no layer follows cross attention
    expected = greedy(model, PROMPT.expand(6, -1), 3, encoder_outputs=9 * encoded)
    assert len(expected[:, 6].unique()) > 1
    assert torch.equal(fill(model, 3, batch_size=6, mems=mems, encoder_outputs=9 * encoded)[0], expected)


def test_top_k_and_top_p_each_work_alone():
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1]).log()
    assert draws(BaseStrategy(top_k=3), logits) == {0, 1, 2}
    assert draws(BaseStrategy(top_k=0, top_p=0.6), logits) == {0, 1}
    assert draws(BaseStrategy(top_k=200), logits) == {0, 1, 2, 3}
    assert draws(BaseStrategy(temperature=0), logits) == {0}
    assert draws(BaseStrategy([slice(0, 2), 3]), logits) == {2}
    close(top_k_logits(logits, 2, filter_value=-9), torch.cat([logits[:2], torch.full((2,), -9)]))


def test_the_penalty_spares_the_prompt():
    strategy, tokens = BaseStrategy(top_k=1, repetition_penalty=3), torch.tensor([[0]])
    for _ in range(3):
        tokens = strategy.forward(torch.tensor([[4.0, 3, 2]]), tokens, None)[0]
    assert tokens.tolist() == [[0, 0, 1, 2]]


def test_each_row_ends_by_itself():
    tokens = filling_sequence(tiny(), blanks(40), 6, BaseStrategy(temperature=5, end_tokens=range(30)))[0][:, 6:]
    ends = (tokens < 30).int().argmax(1).tolist()
    assert len(set(ends)) > 1 and tokens.size(1) == max(ends) + 1
    assert all((row[end:] == row[end]).all() for row, end in zip(tokens, ends, strict=True))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    theirs, folder = tiny_hf(), tmp_path_factory.mktemp("hf")
    theirs.save_pretrained(folder)
    return AutoModel.from_pretrained(folder)[0].eval(), theirs


@pytest.mark.parametrize("seed", range(12))
def test_beam_search_equals_transformers(pair, seed):
    (ours, theirs), pick, prompt = pair, random.Random(seed).choice, ids(1, 6, seed=seed)
    ends, least = greedy(ours, prompt, 10)[0, [pick([7, 9]), 14]].tolist(), pick([0, 4])
    beams = pick([2, 4])
    options = {"length_penalty": pick([1.0, 0.0, 2.0]), "no_repeat_ngram_size": pick([0, 1, 2])}
    strategy = BeamSearchStrategy(beams, end_tokens=ends, min_tgt_length=least, prefer_min_length=0, **options)
    options |= {"num_beams": beams, "num_return_sequences": beams, "eos_token_id": ends, "pad_token_id": 1}
    expected = theirs.generate(prompt, max_new_tokens=10, min_new_tokens=least, **options)
    for batch_size in (1, beams):  # twice, so it is deterministic and finalize resets it
        found, mems = filling_sequence(ours, blanks(10, prompt), batch_size, strategy)
        assert torch.equal(torch.nn.utils.rnn.pad_sequence(found, True, 1), expected) and mems is None


def test_beams_equal_generate_and_narrow_to_greedy():
    model = tiny()
    best = filling_sequence(model, blanks(8), 3, BeamSearchStrategy(3))[0][0]
    assert torch.equal(best, model.generate(PROMPT, max_new_tokens=8, num_beams=3)[0])
    [only] = filling_sequence(model, blanks(8), 3, BeamSearchStrategy(3, top_k=1))[0]
    assert torch.equal(only, greedy(model, PROMPT, 8)[0])


def test_the_length_preferences_and_the_patience_of_beam_search():
    ranked = BeamSearchStrategy(2, prefer_min_length=4, prefer_max_length=6)
    scores = []
    for length in (2, 4, 12):
        ranked._filled = list(range(length))
        scores.append(ranked._normalised(-12))
    assert scores == [-12, -3, -2]
    for patience in (2, 3):
        strategy, tokens = BeamSearchStrategy(2, end_tokens=[0], stop_n_iter_unchanged=patience), torch.tensor([[1]])
        while not strategy.is_done:
            odds = [0.1, 0.89, 0.01] if tokens.size(1) < 3 else [1e-9, 0.99, 0.01]
            tokens = strategy.forward(torch.tensor(odds).log().expand(len(tokens), -1), tokens, None)[0]
        assert tokens.size(1) == 3 + patience


def test_perplexity_is_the_loss_of_each_sequence():
    model, tokens = tiny(), ids()
    _, mask, positions = get_masks_and_position_ids_default(tokens[0])
    scored = torch.arange(9) >= 4
    logits, labels = model(tokens)[0], tokens.masked_fill(~scored, -100)
    expected = torch.stack([plain_loss(logits[i, None], labels[i, None]) for i in range(2)])
    close(evaluate_perplexity(model, tokens, mask, positions, scored), expected)
    close(evaluate_perplexity(model, tokens, mask, positions, scored, reduction="none").sum(1), expected * 5)
    assert (evaluate_perplexity(model, tokens, mask, positions, scored, [slice(0, 2)]) < expected).all()


@pytest.mark.slow
def test_a_compiled_model_fills_alike():
    model = tiny()
    assert torch.equal(fill(torch.compile(model, backend="eager"), 3)[0], greedy(model, PROMPT, 3))
    torch.compiler.reset()


RANKS = """
import torch, torch.distributed as dist
from sat import mpu
from sat.generation.autoregressive_sampling import BaseStrategy, filling_sequence
from support import greedy, tiny
dist.init_process_group("gloo")
rank, seq = dist.get_rank(), torch.tensor([5, 6, 7] + [-1] * 8)
whole = tiny()
whole.register_buffer("broadcast_by_each_forward", torch.zeros(1))
wrapped, expected = torch.nn.parallel.DistributedDataParallel(whole), greedy(whole, seq[None, :3], 8)
assert torch.equal(filling_sequence(wrapped, seq[: 6 + rank], 1, BaseStrategy(top_k=1))[0], expected[:, : 6 + rank])
mpu.initialize_model_parallel(2)
split = tiny(model_parallel_size=2, parallel_output=True)
greedy_ids = split.generate(seq[None, :3], max_new_tokens=8)
torch.manual_seed(rank)
tokens = filling_sequence(split, seq, 4, BaseStrategy(temperature=3))[0]
assert torch.equal(*split.transformer.parallel_group.all_gather(tokens)) and tokens.max() > 49
assert torch.equal(filling_sequence(split, seq, 1, BaseStrategy(top_k=1))[0], greedy_ids)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_replicas_fill_alone_and_shards_fill_together(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    result = torchrun(2, tmp_path / "ranks.py")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq": PROMPT}, "1-dimensional"),
        ({"seq": torch.tensor([-1, -1])}, "no prompt"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"strategy": BaseStrategy}, "Pass an object"),
        ({"strategy": BaseStrategy([slice(None)])}, "every token"),
        ({"strategy": BaseStrategy([500])}, "invalid_slices holds 500"),
        ({"strategy": BaseStrategy(end_tokens=[500])}, "end token 500"),
        ({"strategy": BeamSearchStrategy(3), "batch_size": 2}, "batch_size=3"),
        ({"mems": torch.zeros(2, 1, 6, 64)}, "Begin seq with"),
        ({"mems": torch.zeros(2, 1, 3, 64), "max_memory_length": 3}, "lost its start"),
        ({"log_attention_weights": torch.zeros(6, 6)}, "whole of seq"),
        ({"attention_mask": -1}, "get_masks_and_position_ids"),
        ({"top_k": 5}, "to the strategy"),
        ({"model": torch.nn.Linear(1, 1)}, "needs a BaseModel"),
    ],
)
def test_bad_calls_are_explained(options, message):
    with pytest.raises(InputError, match=message):
        filling_sequence(**{"model": tiny(), "seq": blanks(3), "batch_size": 1} | options)


@pytest.mark.parametrize("options", [{"top_p": 2}, {"top_k": 1.5}, {"temperature": -1}, {"end_tokens": 3}])
def test_bad_strategy_options_are_explained(options):
    with pytest.raises(InputError, match=next(iter(options))):
        BaseStrategy(**options)
