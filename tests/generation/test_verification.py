"""Generation gives the uncached result under any hook, and each call equals the same call alone."""

import itertools
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sat import AutoModel, BaseMixin, non_conflict, tokenwise
from sat.errors import InputError, SatWarning
from sat.generation.autoregressive_sampling import filling_sequence, stream_filling_sequence
from sat.generation.sampling_strategies import BaseStrategy, BeamSearchStrategy
from sat.model.mixins import ActivationMixin, CachedAutoregressiveMixin, LoraMixin
from support import greedy, ids, randomize, tiny
from user_mixins import CHANGES, NOT_CACHEABLE, STATEFUL, TOKENWISE, Changes

MASK = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1] * 7, [0] + [1] * 6])
QUICK = (0, 4, 5, 9, 13, 14)
POINTS = ["mlp_forward", "attention_forward", "layer_forward"]
SEQ = torch.cat([ids(1, 7)[0], torch.full((14,), -1)])


def hooked(*specs, **settings):
    model = tiny(**settings)
    for number, spec in enumerate(specs):
        model.add_mixin(f"hook{number}", Changes(*spec))
    return model


def draw_hooks(seed):
    """One or two hooks. The first goes through every kind in turn."""
    draw = random.Random(seed)
    changes = [list(CHANGES)[seed % len(CHANGES)], *draw.sample([*TOKENWISE, *STATEFUL], draw.randrange(2))]
    promises = dict.fromkeys(TOKENWISE, ("tokenwise", "cacheable")) | dict.fromkeys(STATEFUL, ("cacheable",))
    return [(change, draw.choice(POINTS), draw.choice([None, *promises.get(change, ())])) for change in changes]


def with_warnings(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return call(), [str(warning.message) for warning in caught if warning.category is SatWarning]


def streamed(model, prompts, **options):
    return torch.cat([prompts, torch.stack(list(model.stream(prompts, **options)), 1)], 1)


@pytest.mark.parametrize("seed", [pytest.param(i, marks=[pytest.mark.slow] * (i not in QUICK)) for i in range(68)])
def test_every_way_to_generate_gives_the_uncached_result_under_any_hooks(seed):
    specs, rows = draw_hooks(seed), [0, 1, 2, 1][: 4 if seed % 3 else 1]
    prompts, common = ids(3, 7, seed=seed)[rows], {"attention_mask": MASK[rows], "max_new_tokens": 12}
    sampled = {"temperature": 1.5, "seed": seed, "eos_token_id": list(range(6))}
    draft = {"draft": random.Random(seed).choice(["prompt", tiny(), hooked(*specs)])}
    for options, ways in (({}, [{}, draft]), (sampled, [{}, draft, "stream"]), ({"num_beams": 2}, [{}])):
        expected = hooked(*specs).generate(prompts, use_cache=False, **common, **options)
        for way in ways:
            model, more = hooked(*specs), draft if way == "stream" and seed % 2 else {}
            generate = (lambda *a, **k: streamed(model, *a, **k)) if way == "stream" else model.generate  # noqa: B023
            given = common | options | (more if way == "stream" else way)
            result, warned = with_warnings(lambda: generate(prompts, **given))  # noqa: B023
            assert torch.equal(result, expected), (specs, options, way)
            if specs[0][0] in TOKENWISE | STATEFUL:
                assert not warned
            elif specs[0][0] in NOT_CACHEABLE and not options:
                assert "without the KV cache" in warned[-1]


@pytest.mark.parametrize("spec", [("shift", "mlp_forward"), ("first two", "layer_forward")])
def test_a_hook_that_mixes_positions_gives_the_plain_loops_text_and_is_told_how_to_be_fast(spec):
    model = hooked(spec)
    with pytest.warns(SatWarning, match="without the KV cache.*'hook0'.*last_positions.*layer_state") as caught:
        assert torch.equal(model.generate(ids(), max_new_tokens=10), greedy(model, ids(), 10))
    assert len(caught) == 1 and "verified by an uncached pass" in model.explain()


@pytest.mark.slow
@pytest.mark.parametrize("change", ["halve", "convolution", "shift", "counter", "own memory"])
def test_the_compiled_step_is_verified_too(change, graphs):
    expected = hooked((change,), num_layers=1).generate(ids(), max_new_tokens=8, use_cache=False)
    model = hooked((change,), num_layers=1)
    result, warned = with_warnings(lambda: model.generate(ids(), max_new_tokens=8, compile=True))
    assert torch.equal(result, expected) and graphs and bool(warned) == (change in NOT_CACHEABLE)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["convolution", "shift"])
def test_an_encoder_decoder_is_verified_too(change, published):
    model = AutoModel.from_pretrained(published("t5"))[0]
    model.add_mixin("decoder.hook", Changes(change))
    options = {"attention_mask": MASK.flip(1), "max_new_tokens": 8, "temperature": 1.0, "seed": 0}
    result, warned = with_warnings(lambda: model.generate(ids(3, 7), **options))
    assert torch.equal(result, model.generate(ids(3, 7), use_cache=False, **options))
    assert bool(warned) == (change == "shift")


class Records(BaseMixin):
    def __init__(self):
        super().__init__()
        self.shapes = []
        self.register_buffer("tokens", torch.zeros(()))

    @non_conflict
    def embedding_forward(self, hidden_states, old_impl, **kw_args):
        self.shapes.append(tuple(hidden_states.shape[:2]))
        self.tokens += hidden_states.size(1)
        return old_impl(hidden_states, **kw_args)


def passes_of(model, monkeypatch):
    seen, encode = [], model.transformer.encode
    monkeypatch.setattr(model.transformer, "encode", lambda x, *rest: seen.append(tuple(x.shape)) or encode(x, *rest))
    return seen


@pytest.mark.parametrize(("declared", "checks"), [(None, [(2, 12)]), ("tokenwise", []), ("cacheable", [])])
def test_a_declared_hook_is_trusted_and_an_undeclared_one_costs_one_pass(declared, checks, monkeypatch):
    model = hooked(("halve", "mlp_forward", declared))
    seen = passes_of(model, monkeypatch)
    model.generate(ids(1).repeat(2, 1), max_new_tokens=4)
    assert seen == [(1, 9), (2, 1), (2, 1), (2, 1), *checks]


def test_a_stream_verifies_at_growing_intervals_before_it_yields(monkeypatch):
    model = hooked(("halve",))
    seen = passes_of(model, monkeypatch)
    for made, _ in enumerate(model.stream(ids(1, 4), max_new_tokens=20)):
        assert max(length for _, length in seen) >= 4 + made
    assert [length for _, length in seen if length > 1] == [4, 5, 7, 11, 19, 23]


def test_a_hook_that_records_sees_every_row_and_each_token_once():
    model, records, probe = tiny(), Records(), ActivationMixin("mlp_forward", layers=[0])
    options = {"max_new_tokens": 9, "temperature": 2.0, "seed": 0, "eos_token_id": list(range(12))}
    with model.using(records=records):
        steps = model.generate(ids(1).repeat(8, 1), **options).size(1) - 10
    assert records.shapes == [(8, 9)] + [(8, 1)] * steps and records.tokens == 9 + steps
    with model.using(probe=probe, halve=Changes("halve")):
        model.generate(ids(), max_new_tokens=3)
    assert [x.size(1) for x in probe.captured[0]] == [9, 1, 1]


def test_a_hook_with_a_value_for_each_row_loses_the_shortcut_and_keeps_the_cache(monkeypatch):
    model, prompts = hooked(("by row",)), ids(1).repeat(3, 1)
    expected, seen = greedy(model, prompts, 5), passes_of(model, monkeypatch)
    with pytest.warns(SatWarning, match="without skipping repeated or finished rows"):
        assert torch.equal(model.generate(prompts, max_new_tokens=5), expected)
    assert seen[-6:] == [(3, 9), *[(3, 1)] * 4, (3, 13)]


def test_a_mismatch_draws_the_same_samples_again():
    model = hooked(("shift",))
    expected = torch.manual_seed(5) and model.generate(ids(), max_new_tokens=8, temperature=1.0, use_cache=False)
    with pytest.warns(SatWarning):
        assert torch.equal(torch.manual_seed(5) and model.generate(ids(), max_new_tokens=8, temperature=1.0), expected)


class EndsAfterAPair(BaseMixin):
    """It acts only in beams that then end, and that no later pass holds."""

    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        self.hits = (input_ids == self.second) & (torch.nn.functional.pad(input_ids, (1, -1)) == self.first)
        return old_impl(input_ids, **kw_args)

    @non_conflict
    def final_forward(self, hidden_states, old_impl, **kw_args):
        logits = old_impl(hidden_states, **kw_args)
        return logits + 20 * self.hits[..., None] * (torch.arange(logits.size(-1)) == 1)


@pytest.mark.parametrize("loop", ["generate", "filling"])
def test_beams_that_end_or_are_pruned_are_verified_too(loop):
    def search(seed, place, cacheable):
        model, prompt = tiny(), ids(1, 5, seed=seed)
        likely = model(prompt)[0][0, -1].topk(3).indices.tolist()
        model.add_mixin("ends", EndsAfterAPair(int(prompt[0, -1]), likely[place]))
        model.get_mixin("ends").cacheable = cacheable
        if loop == "generate":
            return model.generate(prompt, num_beams=3, max_new_tokens=6, eos_token_id=1).tolist()
        seq = torch.cat([prompt[0], torch.full((6,), -1)])
        return [row.tolist() for row in filling_sequence(model, seq, 3, BeamSearchStrategy(3, end_tokens=[1]))[0]]

    for case in itertools.product(range(5), range(3)):
        assert with_warnings(partial(search, *case, None))[0] == with_warnings(partial(search, *case, False))[0]


@dataclass(slots=True)
class Counter:
    count: int = 0


class Draws(BaseMixin):
    """It scales a vector by `draw(self)`, which gives another number at each call."""

    def __init__(self, draw):
        super().__init__()
        self.draw, self.counter, self.nested = draw, Counter(), SimpleNamespace(inner=SimpleNamespace(count=0))
        self.counts = ([torch.zeros(())], np.zeros(()))
        self.generators = [torch.Generator().manual_seed(0), np.random.default_rng(0), random.Random(0)]

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args) + 9 * (torch.arange(32) * float(self.draw(self))).sin()


def counted(counter):
    counter.count += 1
    return counter.count


DRAWS = {
    "nested object": lambda mixin: counted(mixin.nested.inner),
    "slots": lambda mixin: counted(mixin.counter),
    "nested tensor": lambda mixin: mixin.counts[0][0].add_(1),
    "array": lambda mixin: np.add(mixin.counts[1], 1, out=mixin.counts[1]),
    "torch": lambda mixin: torch.rand(()),
    "numpy": lambda mixin: np.random.rand(),
    "python": lambda mixin: random.random(),
    "own torch": lambda mixin: torch.rand((), generator=mixin.generators[0]),
    "own numpy": lambda mixin: mixin.generators[1].random(),
    "own python": lambda mixin: mixin.generators[2].random(),
}


@pytest.mark.parametrize("kind", DRAWS)
def test_steps_go_back_with_what_their_hooks_counted_and_drew(kind):
    def generate(**options):
        model, prompts = tiny(), ids()
        model.add_mixin("draws", Draws(DRAWS[kind]))
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        return model.generate(prompts, max_new_tokens=6, **options)

    with pytest.warns(SatWarning, match="without the KV cache"):
        assert torch.equal(generate(), generate(use_cache=False))


def test_threads_keep_each_others_records():
    def call(seed):
        model.generate(ids(seed=seed), max_new_tokens=6, use_cache=seed % 4 > 0)

    model, records = tiny(), Records()
    model.add_mixin("records", records)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(12)))
    assert len(records.shapes) == 12 * 6


class Shifted(torch.nn.Module):
    def __init__(self, original):
        super().__init__()
        self.original = original

    def forward(self, x):
        return self.original(x.cumsum(1))


class BansByLength(BaseMixin):
    @non_conflict
    def final_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(hidden_states, **kw_args).index_fill(-1, torch.tensor(hidden_states.size(1)), -torch.inf)


@pytest.mark.parametrize("kind", ["module", "torch hook", "head"])
def test_modules_torch_hooks_and_heads_are_verified_too(kind):
    model = tiny()
    mlp = model.transformer.layers[0].mlp
    if kind == "module":
        mlp.dense_h_to_4h = Shifted(mlp.dense_h_to_4h)
    elif kind == "torch hook":
        mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    else:
        model.add_mixin("bans", BansByLength())
    with pytest.warns(SatWarning, match="without the KV cache"):
        assert torch.equal(model.generate(ids(), max_new_tokens=8), greedy(model, ids(), 8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_tells_rounding_from_a_mismatch(dtype):
    hooked(("halve",)).to(dtype).generate(ids(), max_new_tokens=20)
    with pytest.warns(SatWarning, match="without the KV cache"):
        hooked(("shift",)).to(dtype).generate(ids(), max_new_tokens=20)


def test_an_error_of_the_hooks_own_is_raised_without_a_word_on_the_cache():
    with pytest.raises(IndexError):
        hooked(("second position",)).generate(ids(1, 1), max_new_tokens=3)


@pytest.mark.parametrize("mark", [tokenwise, lambda hook: hook])
def test_a_layer_that_is_skipped_is_cached(mark, monkeypatch):
    class Skips(BaseMixin):
        @mark
        @non_conflict
        def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
            return old_impl(hidden_states, mask, **kw_args) if kw_args["layer_id"] else hidden_states

    model = tiny()
    model.add_mixin("skips", Skips())
    expected, seen = greedy(model, ids(), 5), passes_of(model, monkeypatch)
    assert torch.equal(model.generate(ids(), max_new_tokens=5), expected) and seen.count((2, 1)) == 4


# SwissArmyTransformer's loop


def without_cache(model):
    model.get_mixin("hook0").cacheable = False
    return model


@pytest.mark.parametrize("change", ["halve", "convolution", "shift", "far shift", "second position", "counter"])
def test_filling_gives_the_uncached_result_under_any_hook(change):
    def fill(model, strategy):
        torch.manual_seed(0)
        return filling_sequence(model, SEQ, 2, strategy())[0]

    def stream(model, strategy):
        torch.manual_seed(0)
        chosen = strategy()
        return [(tokens.tolist(), chosen.is_done) for tokens, _ in stream_filling_sequence(model, SEQ, 2, chosen)]

    for run, strategy in ((fill, BaseStrategy), (stream, lambda: BeamSearchStrategy(2)), (stream, BaseStrategy)):
        model = hooked((change,))
        if run is stream:
            model.add_mixin("cache", CachedAutoregressiveMixin())
        expected = with_warnings(lambda: run(without_cache(hooked((change,))), strategy))[0]  # noqa: B023
        result, warned = with_warnings(lambda: run(model, strategy))  # noqa: B023
        assert torch.equal(result, expected) if run is fill else result == expected
        assert len(warned) == (change != "halve")


def test_a_verified_stream_gives_each_step_its_own_mems():
    steps = (stream_filling_sequence(hooked(("halve", "mlp_forward", declared)), SEQ, 1, BaseStrategy(top_k=1))
             for declared in (None, "tokenwise"))  # fmt: skip
    torch.testing.assert_close(*map(list, steps), atol=0, rtol=0)


class Rearranges:
    """A user's greedy strategy that swaps its two rows at each step, and may rewrite a token of the prompt in place."""

    is_done = False

    def __init__(self, rewrites_at):
        self.rewrites_at = rewrites_at

    def forward(self, logits, tokens, mems):
        if tokens.size(1) == self.rewrites_at:
            tokens[:, 0] = 3
        best = logits.topk(2).indices.diagonal()  # row 1 takes its second choice, so that the rows differ
        return torch.cat([tokens, best[:, None]], 1).flip(0), None if mems is None else mems.flip(1)

    def finalize(self, tokens, mems):
        return tokens, mems


@pytest.mark.parametrize(("rewrites_at", "keeps_cache"), [(None, True), (12, False), (len(SEQ) - 1, True)])
def test_a_users_strategy_may_reorder_rows_and_rewrite_tokens_around_given_ones(rewrites_at, keeps_cache):
    def fill(model):
        seq = SEQ.index_fill(0, torch.tensor([9, 10, 15]), 5)
        return with_warnings(lambda: filling_sequence(model, seq, 2, Rearranges(rewrites_at)))

    (tokens, mems), warned = fill(hooked(("halve",)))
    assert torch.equal(tokens, fill(without_cache(hooked(("halve",))))[0][0])
    assert (mems is not None, not warned) == (keeps_cache, keeps_cache)


# Keywords


def _gain(kw_args):
    return kw_args.get(f"gain_{kw_args['layer_id']}", 1)


class Reads(BaseMixin):
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, offset=0, **kw_args):
        return old_impl(hidden_states, **kw_args) * _gain(kw_args) * self.scale(kw_args) + offset

    def scale(self, kw_args):
        return kw_args["scale"] if kw_args.get("scales") else 1


@pytest.mark.parametrize("keyword", ["max_tokens", "prefix_allowed_tokens_fn", "gain_2"])
def test_a_keyword_that_nothing_reads_is_an_error(keyword):
    model = tiny()
    model.add_mixin("reads", Reads())
    model(ids(), **{keyword: 5})
    for call in (model.generate, model.stream, tiny().generate):
        with pytest.raises(InputError, match=f"no option '{keyword}'"):
            call(ids(), **{keyword: 5})


@pytest.mark.parametrize(
    "keywords", [{"offset": 0.5}, {"gain_1": -3}, {"scale": 2}, {"scaling_attention_score": False}]
)
def test_a_keyword_that_something_reads_reaches_it(keywords):
    model = tiny()
    model.add_mixin("reads", Reads())
    assert torch.equal(model.generate(ids(), max_new_tokens=6, **keywords), greedy(model, ids(), 6, **keywords))


# Calls that overlap


def new_lora(model):
    model.add_mixin("steer", LoraMixin())
    randomize(model.train_only("steer"), trainable_only=True)


@pytest.mark.parametrize("add", [new_lora, lambda model: model.add_mixin("steer", Changes("convolution"))])
@pytest.mark.parametrize("read_before", [0, 2])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_stream_keeps_the_mixins_that_it_began_with(add, read_before, is_shared):
    model = tiny()
    model = type(model)(model.config, transformer=model.transformer).eval() if is_shared else model
    plain, early = greedy(model, ids(), 8), model.stream(ids(), max_new_tokens=8)
    add(model)
    expected, stream = greedy(model, ids(), 8), model.stream(ids(), max_new_tokens=8)
    steps = [next(stream) for _ in range(read_before)]
    model.del_mixin("steer")
    assert torch.equal(torch.stack(list(early), 1), plain[:, 9:]) and not torch.equal(plain, expected)
    assert torch.equal(torch.stack([*steps, *stream], 1), expected[:, 9:])
    assert torch.equal(greedy(model, ids(), 8), plain)


def test_a_stream_of_filling_keeps_its_mixins_too():
    model = tiny()
    with model.using(steer=Changes("steer")):
        expected, stream = (
            greedy(model, SEQ[None, :7], 14),
            stream_filling_sequence(model, SEQ, 1, BaseStrategy(top_k=1)),
        )
    assert torch.equal(list(stream)[-1][0], expected)


def test_a_mixin_that_edits_modules_waits_for_a_call_in_another_thread():
    model, has_begun = tiny(), threading.Event()
    expected = greedy(model, ids(), 30)
    model.transformer.layers[0].register_forward_hook(lambda *_: has_begun.set())
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(model.generate, ids(), max_new_tokens=30)
        has_begun.wait()
        new_lora(model)
        assert torch.equal(result.result(), expected)


def test_open_streams_run_ahead_in_the_order_of_their_making_as_ranks_need():
    model, records = tiny(), Records()
    model.add_mixin("records", records)
    streams = [model.stream(ids(1, length), max_new_tokens=1) for length in range(1, 10)]
    streams.pop().close()
    new_lora(model)
    assert records.shapes == [(1, length) for length in range(1, 9)]


def test_taking_steps_back_leaves_what_another_thread_has_set():
    model = hooked(("shift",))
    mixin = model.get_mixin("hook0")

    def set_from_outside(*_):
        if not hasattr(mixin, "was_set"):
            thread = threading.Thread(target=setattr, args=(mixin, "was_set", object()))
            thread.start()
            thread.join()
            values.append(mixin.was_set)

    values = []
    model.transformer.layers[0].register_forward_hook(set_from_outside)
    with pytest.warns(SatWarning):
        model.generate(ids(), max_new_tokens=3)
    assert values == [mixin.was_set]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_calls_in_four_threads_equal_the_same_calls_alone(dtype):
    model = hooked(("convolution",), hidden_dropout=0.5).to(dtype).train()

    def call(seed):
        if seed % 3:
            return model.generate(ids(seed=seed), max_new_tokens=8, temperature=1.0, seed=seed)
        return filling_sequence(plain, SEQ, 1, BaseStrategy(top_k=1))[0]

    plain = tiny(hidden_dropout=0.5).to(dtype).train()
    expected = [call(seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(call, range(12)), expected))
    assert all(module.training for module in (*model.modules(), *plain.modules()))
