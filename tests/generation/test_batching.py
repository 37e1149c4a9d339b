"""Calls that share passes give what each gives alone."""

import os
import random
import warnings

import pytest
import torch

import image_chats
from families import CASES
from sat import AutoModel, BaseMixin, KVCache, layer_state, non_conflict, tokenwise
from sat.errors import InputError, SatWarning
from sat.generation.batching import batcher as batcher_module
from sat.generation.batching.batcher import Batcher, Call
from sat.generation.batching.prefixes import PrefixCache
from sat.generation.request import Request
from sat.generation.results import join_deltas
from sat.model import LLaMAModel, MistralModel
from sat.model.mixins import LoraMixin
from sat.ops import open_cache
from support import ROOT, SHARED, close, ids, python, randomize, tiny
from user_mixins import NOT_CACHEABLE, PLAINLY_CACHEABLE, STATEFUL, TOKENWISE, CausalFilter, Changes, Recurrence

GENERATING = [name for name, case in CASES.items() if case.kind in ("decoder", "seq2seq") and case.generates]
POISON = 96


@pytest.fixture(autouse=True)
def _small_buffers(monkeypatch):
    """So that texts of a few tokens outgrow them."""
    monkeypatch.setattr(open_cache, "_SPARE_POSITIONS", 4)


def new_batcher(model, chunk=6, prefix_bytes=10**7):
    batcher = Batcher(model.make_stepper(), chunk, PrefixCache(prefix_bytes))
    batcher.try_out()
    return batcher


def new_call(batcher, prompt, options, **settings):
    return Call(Request(batcher.model, prompt, None, options | {"details": True}), **settings)


def random_orders(seed, count=9, longest=26):
    """Prompts of mixed lengths, some with the same beginning, each with options of its own."""
    draw, orders = random.Random(seed), []
    common = ids(1, longest, POISON, seed)[0]
    for number in range(count):
        own = ids(1, draw.randint(1, longest), POISON, seed * 100 + number)[0]
        shared = draw.choice([0, 0, 3, 18, len(own)])
        options = {"max_new_tokens": draw.randint(1, 14), "logprobs": 2, "stop": draw.sample(range(POISON), 4)}
        if draw.random() < 0.5:
            options |= {"temperature": 0.9, "seed": number, "num_return_sequences": draw.randint(1, 3)}
            options |= {"presence_penalty": 0.5, "top_p": 0.95}
        orders.append((torch.cat([common[:shared], own])[: len(own)], options))
    return orders


def run(batcher, orders, seed=0, **settings):
    """Let the orders arrive at random steps, and return their calls once all have ended."""
    draw, calls = random.Random(seed), [new_call(batcher, *order, **settings) for order in orders]
    waiting = list(calls)
    while waiting or batcher.running:
        while waiting and not batcher.is_full and draw.random() < 0.4:
            batcher.add(waiting.pop(0))
        list(batcher.step())
    return calls


def assert_as_alone(model, orders, calls, tolerance=1e-4):
    for (prompt, options), call in zip(orders, calls, strict=True):
        assert call.error is None
        expected = model.generate(prompt, **options, details=True)
        expected = expected if isinstance(expected, list) else [expected]
        found = join_deltas([call.deltas], len(expected), "logprobs" in options)
        assert [(c.token_ids, c.text, c.finish_reason) for c in found] == [
            (c.token_ids, c.text, c.finish_reason) for c in expected
        ]
        logprobs = [[entry.logprob for c in each for entry in c.logprobs or ()] for each in (found, expected)]
        close(*map(torch.tensor, logprobs), tolerance)


class Passes(BaseMixin):
    """Notes the shape of each pass."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    @tokenwise
    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        self.shapes.append(tuple(input_ids.shape))
        return old_impl(input_ids, **kw_args)


def watched(model, **settings):
    model.add_mixin("passes", Passes())
    return new_batcher(model, **settings), model.mixins["passes"].shapes


@pytest.mark.parametrize("name", GENERATING)
@pytest.mark.quick_cases(12)
def test_every_family_gives_what_it_gives_alone(name, published):
    model = AutoModel.from_pretrained(published(name))[0]
    batcher = new_batcher(model)
    assert batcher.refusal == batcher.model.batch_refusal and batcher.is_trusted
    orders = random_orders(1, longest=min(26, (model.config.max_sequence_length or 64) - 14))
    assert_as_alone(model, orders, run(batcher, orders), 1e-3)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.quick_cases(4)
def test_windows_and_state_follow_rows_that_come_and_go(seed):
    model = tiny(MistralModel, sliding_window=3 + 2 * seed) if seed % 3 else tiny(LLaMAModel)
    if seed % 2:
        model.add_mixin("filter", CausalFilter())
        model.add_mixin("recurrence", Recurrence())
    batcher, orders = new_batcher(model, chunk=3 + seed), random_orders(seed, 14)
    assert batcher.refusal is None
    assert_as_alone(model, orders, run(batcher, orders, seed, streaming=seed % 4 == 1))
    assert batcher.nbytes == 0


def test_calls_share_a_pass_and_a_long_prompt_does_not_stall_them():
    model = tiny(LLaMAModel)
    model.add_mixin("lora", LoraMixin(r=2))
    batcher, shapes = watched(randomize(model), chunk=8)
    short = [new_call(batcher, prompt, {"max_new_tokens": 20, "eos_token_id": []}) for prompt in ids(3, 2)]
    for call in short:
        batcher.add(call)
    list(batcher.step()), list(batcher.step())
    shapes.clear()
    batcher.add(new_call(batcher, ids(1, 32, seed=5)[0], {"max_new_tokens": 9, "eos_token_id": []}))
    for _ in range(5):
        list(batcher.step())
    assert shapes == [(3, 1), (1, 8)] * 4 + [(4, 1)]
    batcher.remove(short[1])
    list(batcher.step())
    assert shapes[-1] == (3, 1)


@pytest.mark.parametrize("stateful", [False, True])
def test_a_shared_beginning_is_read_once(stateful):
    model = tiny(LLaMAModel)
    if stateful:
        model.add_mixin("filter", CausalFilter())
        model.mixins["filter"].supports_packing = True
    batcher, shapes = watched(model, chunk=8)
    shapes.clear()
    endings = torch.arange(20).view(5, 4)
    orders = [(torch.cat([ids(1, 30)[0], ending]), {"max_new_tokens": 1}) for ending in endings]
    calls = [new_call(batcher, *order) for order in orders]
    for group in (calls[:4], calls[4:]):  # four at once, and one long after
        for call in group:
            batcher.add(call)
        while batcher.running:
            list(batcher.step())
    assert sum(length for _, length in shapes) == 30 + 5 * 4
    assert sorted(call.reused_length for call in calls) == [0, 30, 30, 30, 30]
    assert_as_alone(model, orders, calls)


def test_the_prefix_cache_keeps_to_its_size_and_to_each_model():
    model, other = tiny(), tiny(seed=1)
    size = 3 * 20 * 2 * 2 * 32 * 4  # three prompts
    prefixes = PrefixCache(size)
    first, second = (Batcher(each.make_stepper(), 64, prefixes) for each in (model, other))
    orders = [(torch.full((20,), token), {"max_new_tokens": 3}) for token in (2, 3, 4, 2, 5, 2, 3)]
    assert [run(first, [order])[0].reused_length for order in orders] == [0, 0, 0, 19, 0, 19, 0]
    assert prefixes.nbytes == size
    calls = run(second, orders[-1:])
    assert calls[0].reused_length == 0
    assert_as_alone(other, orders[-1:], calls)


def test_a_long_row_does_not_pad_short_ones(monkeypatch):
    monkeypatch.setattr(batcher_module, "_SHORT_LENGTH", 8)
    model = tiny()
    batcher, shapes = watched(model, chunk=200)
    orders = [(ids(1, length)[0], {"max_new_tokens": 3, "eos_token_id": []}) for length in (40, 2, 3, 30, 4)]
    calls = [new_call(batcher, *order) for order in orders]
    for call in calls:
        batcher.add(call)
    while batcher.running:
        list(batcher.step())
    assert sorted(shapes[-2:]) == [(2, 1), (3, 1)]
    assert_as_alone(model, orders, calls)


@pytest.mark.parametrize("change", [*TOKENWISE, *STATEFUL])
@pytest.mark.parametrize("streaming", [False, True])
def test_undeclared_hooks_that_are_right_are_batched_and_verified(change, streaming):
    model = tiny()
    model.add_mixin("change", Changes(change))
    batcher, shapes = watched(model)
    assert "verified" in batcher.describe() and "'change'" in batcher.describe()
    orders = random_orders(2)
    calls = run(batcher, orders, streaming=streaming)
    assert max(rows for rows, length in shapes if length == 1) > 3
    assert_as_alone(model, orders, calls)


@pytest.mark.parametrize("change", sorted({*NOT_CACHEABLE, *PLAINLY_CACHEABLE} - {"counter"}))
@pytest.mark.parametrize("is_tried_out", [False, True])
@pytest.mark.filterwarnings("ignore::sat.errors.SatWarning")
@pytest.mark.quick_cases(10)
def test_hooks_that_are_wrong_in_a_batch_are_served_alone(change, is_tried_out):
    """Without the trial, as when a fault shows only on some input, each call finds out for itself."""
    model = tiny()
    model.add_mixin("change", Changes(change))
    batcher = Batcher(model.make_stepper(), 6, PrefixCache(10**7))
    if is_tried_out:
        batcher.try_out()
        assert batcher.describe().startswith("one request at a time. In a batch, a step")
    orders = [order for order in random_orders(3) if len(order[0]) > 1]
    assert_as_alone(model, orders, run(batcher, orders))


@pytest.mark.parametrize("declared", ["tokenwise", None])
def test_a_text_that_passes_longropes_trained_length_leaves_the_batch_and_is_not_decoded_again(declared):
    scaling = {"rope_type": "longrope", "factor": 4.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    model = tiny(LLaMAModel, rotary_scaling=scaling | {"original_max_position_embeddings": 28})
    model.add_mixin("steer", Changes("steer", declared=declared))
    options = {"max_new_tokens": 8, "eos_token_id": [], "logprobs": 0}
    batcher, orders = new_batcher(model), [(ids(1, length)[0], options) for length in (5, 24, 28, 30)]
    assert batcher.refusal is None
    assert_as_alone(model, orders, run(batcher, orders))  # a fallback's warning would be a call's error


class FirstKeyBias(BaseMixin):
    """Right with a cache, as it says, but not behind padding."""

    cacheable = True

    @non_conflict
    def attention_fn(self, query, key, value, *args, old_impl, **kw_args):
        bias = (torch.arange(key.size(2)) == 0) * 3.0
        return old_impl(query, key, value, *args, **kw_args | {"log_attention_weights": bias[None]})


class CountsPositions(BaseMixin):
    """Its state is a number, which rows of different lengths cannot share."""

    cacheable = supports_packing = True

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        state = layer_state(self, kw_args)
        start = state.get("count", 0)
        state["count"] = start + hidden_states.size(1)
        return old_impl(hidden_states, **kw_args) * torch.arange(start, state["count"]).cos()[:, None]


class NoCache(BaseMixin):
    cacheable = False


@pytest.mark.parametrize(
    ("mixin", "reason"),
    [(FirstKeyBias, "another result"), (CountsPositions, "layer_state['count']"), (NoCache, "'own' is not cacheable")],
)
@pytest.mark.filterwarnings("ignore:Generating without the KV cache")
def test_a_mixin_that_cannot_be_batched_is_named_and_still_right(mixin, reason):
    model = tiny()
    model.add_mixin("own", mixin())
    batcher, orders = new_batcher(model), random_orders(4)
    assert reason in batcher.describe() and not batcher.describe().startswith("batched")
    assert_as_alone(model, orders, run(batcher, orders))


def test_calls_do_not_alternate_under_a_cacheable_mixin_that_keeps_state_in_its_attributes():
    model = tiny()
    model.add_mixin("change", Changes("own memory", declared="cacheable"))
    batcher, orders = new_batcher(model), [(prompt, {"max_new_tokens": 9, "logprobs": 0}) for prompt in ids(4)]
    assert_as_alone(model, orders, run(batcher, orders))
    assert batcher.describe().startswith("one request at a time")


class Poisoned(BaseMixin):
    def __init__(self, raises):
        super().__init__()
        self.raises = raises

    @tokenwise
    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        if self.raises and (input_ids == POISON).any():
            raise KeyError("poison")
        return old_impl(input_ids, **kw_args).masked_fill((input_ids == POISON)[..., None], torch.nan)


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("native", [False, True])
def test_one_calls_error_touches_no_other(raises, native, monkeypatch):
    if not native:  # torch's attention reads masked keys too
        monkeypatch.setattr("sat.kernels.native.EXTENSION", None)
    model = tiny()
    model.add_mixin("poisoned", Poisoned(raises))
    good = [(prompt, options | {"logit_bias": {POISON: -100}}) for prompt, options in random_orders(5, 12)]
    in_prompt = [(torch.cat([prompt, torch.tensor([POISON])]), {"max_new_tokens": 3}) for prompt, _ in good[:6]]
    in_answer = [(prompt, {"max_new_tokens": 3, "logit_bias": {POISON: 100}}) for prompt, _ in good[6:]]
    orders = [order for pair in zip(in_prompt + in_answer, good, strict=True) for order in pair]
    calls = run(new_batcher(model, chunk=64), orders)
    assert all(isinstance(call.error, KeyError if raises else InputError) for call in calls[::2])
    assert_as_alone(model, good, calls[1::2])


class QuotesThePrompt(BaseMixin):
    @non_conflict
    def word_embedding_forward(self, input_ids, old_impl, **kw_args):
        if input_ids.size(1) == 1:
            raise ValueError(f"secret {input_ids}")
        return old_impl(input_ids, **kw_args)


def test_a_warning_does_not_repeat_a_hooks_message():
    model = tiny()
    model.add_mixin("quotes", QuotesThePrompt())
    with pytest.warns(SatWarning, match="fails with ValueError") as caught:
        (call,) = run(new_batcher(model), [(ids(1)[0], {"max_new_tokens": 3})])
    assert call.error is None and not any("secret" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("declared", ["tokenwise", None])
@pytest.mark.parametrize("new_tokens", [0, 2])
def test_a_prompts_logprobs_are_those_of_the_model(declared, new_tokens):
    model = tiny()
    model.add_mixin("steer", Changes("steer", declared=declared))
    orders = [(prompt, {"max_new_tokens": new_tokens, "logprobs": 1}) for prompt, _ in random_orders(6)]
    calls = run(new_batcher(model), orders * 2, scores_prompt=True)
    for (prompt, _), call in zip(orders * 2, calls, strict=True):
        log_probs = model(prompt[None])[0][0, :-1].log_softmax(-1).detach()
        close(torch.tensor([e.logprob for e in call.prompt_logprobs]), log_probs.gather(1, prompt[1:, None])[:, 0])
        assert [entry.top[0][0] for entry in call.prompt_logprobs] == log_probs.argmax(-1).tolist()
    assert_as_alone(model, orders * 2, calls)


@pytest.mark.parametrize("family", image_chats.TEMPLATES)
def test_chats_with_images_join_the_batch_and_share_no_prefix(family, tmp_path):
    model = AutoModel.from_pretrained(image_chats.saved(family, tmp_path))[0]
    chats = [[image_chats.user(image_chats.picture(number), "What is it?")] for number in (0, 3, 1)]
    orders = [(chat, {"max_new_tokens": 6, "logprobs": 0}) for chat in [*chats, [image_chats.user("Hello")]]]
    orders.append((chats[0], {"max_new_tokens": 6, "temperature": 1.0, "seed": 0, "num_return_sequences": 2}))
    batcher = new_batcher(model, chunk=5)
    calls = run(batcher, orders)
    assert batcher.describe() == "batched" and not any(call.reused_length for call in calls)
    assert_as_alone(model, orders, calls)


def test_the_trial_leaves_no_trace():
    model = tiny()
    model.add_mixin("counter", Changes("counter"))
    state = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error", SatWarning)
        new_batcher(model)
    assert model.mixins["counter"].passes == 0 and torch.equal(torch.get_rng_state(), state)


@torch.no_grad()
def test_a_copy_of_a_caches_beginning_goes_its_own_way():
    model, tokens, cache = tiny(), ids(1, 12), KVCache()
    model(tokens[:, :9], kv_cache=cache)
    other = torch.cat([tokens[:, :5], tokens[:, :3]], 1)
    close(model(other[:, 5:], kv_cache=cache.copy(5, 8))[0], model(other)[0][:, 5:])
    close(model(tokens[:, 9:], kv_cache=cache)[0], model(tokens)[0][:, 9:])


@pytest.mark.slow
def test_a_batch_on_a_gpu_makes_one_host_sync_for_each_calls_token():
    if not (SHARED / "fake-cuda").is_dir() or not torch.__version__.startswith("2.13"):
        pytest.skip(f"needs the stand-in device in {SHARED}, which is made for torch 2.13")
    path = os.pathsep.join(map(str, [ROOT, SHARED / "fake-cuda"]))
    result = python(ROOT / "tests" / "batching_on_a_stand_in_device.py", env={"PYTHONPATH": path})
    assert result.returncode == 0, result.stderr
