import random

import pytest
import torch
import torch.nn.functional as F

from sat import AutoModel, BaseMixin, BaseModel, KVCache, non_conflict, post_cache, pre_cache, tokenwise
from sat.errors import CacheError, ConfigError, InputError, SatWarning
from sat.generation.sampling import keep_top_k, keep_top_p
from sat.generation.stopping import Row, StopCriteria
from sat.ops import RotaryEmbedding
from support import Operations, byte_tokenizer, close, greedy, ids, tiny, tiny_hf

PADDED = torch.tensor([[0, 0, 0, 0, 0, 1, 1], [1] * 7, [0, 0, 1, 1, 1, 1, 1]])


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    theirs, folder = tiny_hf(tie_word_embeddings=False), tmp_path_factory.mktemp("hf")
    theirs.save_pretrained(folder)
    return AutoModel.from_pretrained(folder)[0], theirs


@pytest.mark.parametrize("seed", range(12))
def test_greedy_and_beam_search_equal_transformers(pair, seed):
    ours, theirs = pair
    pick, prompts = random.Random(seed).choice, ids(3, 7, seed=seed)
    unstopped = ours.generate(prompts, attention_mask=PADDED, max_new_tokens=12)[:, 7:]
    options = {
        "attention_mask": PADDED,
        "max_new_tokens": 12,
        "min_new_tokens": pick([0, 0, 5]),
        "eos_token_id": pick([[int(unstopped[0, 2])], [int(unstopped[1, 3]), int(unstopped[2, 6])]]),
        "pad_token_id": 1,
    }
    if seed % 3:
        options |= {"num_beams": pick([2, 4]), "length_penalty": pick([1.0, 0.0, 2.0])}
    assert torch.equal(ours.generate(prompts, **options), theirs.generate(prompts, **options))


@pytest.mark.parametrize("beams", [1, 3])
def test_the_repetition_penalty_equals_transformers_and_ignores_pads(pair, beams):
    ours, theirs = pair
    options = {"max_new_tokens": 15, "repetition_penalty": 1.8, "num_beams": beams, "pad_token_id": 1}
    alone = ours.generate(ids(1, 4), **options)
    assert torch.equal(alone, theirs.generate(ids(1, 4), **options))
    padded = torch.cat([alone[:, 4:7], ids(1, 4)], 1)  # pads that are tokens which should come next
    assert torch.equal(
        ours.generate(padded, attention_mask=torch.tensor([[0, 0, 0, 1, 1, 1, 1]]), **options)[:, 3:], alone
    )


@pytest.mark.parametrize("settings", [{}, {"is_rotary_emb": True, "num_multi_query_heads": 2}, {"cls": BaseModel}])
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("mask", [PADDED, PADDED.flip(1)])
def test_a_padded_batch_equals_each_prompt_alone(settings, use_cache, mask):
    model, prompts = tiny(**settings), ids(3, 7)
    output = model.generate(prompts, attention_mask=mask, max_new_tokens=10, use_cache=use_cache)
    assert torch.equal(output[:, :7], prompts)
    for row, prompt, real in zip(output, prompts, mask.bool(), strict=True):
        assert torch.equal(row[7:], greedy(model, prompt[real][None], 10)[0, -10:])


@pytest.mark.parametrize("capacity", [0, 20])
def test_a_cache_fed_in_any_pieces_gives_the_uncached_logits(capacity):
    model, tokens, cache = tiny(num_multi_query_heads=2), ids(2, 15), KVCache(capacity)
    with torch.no_grad():
        expected = model(tokens)[0]
        close(torch.cat([model(piece, kv_cache=cache)[0] for piece in tokens.split([4, 1, 7, 3], 1)], 1), expected)
        cache.truncate(6)
        cache.expand(2)
        cache.reorder(torch.tensor([3, 0, 1]))
        close(model(tokens[[1, 0, 0], 6:], kv_cache=cache)[0], expected[[1, 0, 0], 6:])
        with pytest.raises(CacheError, match="new keys have"):
            model(tokens[:, :1], kv_cache=cache)
    assert cache.length == 15


class Watch(BaseMixin):
    cacheable = True

    def __init__(self):
        super().__init__()
        self.calls = []

    @non_conflict
    def attention_fn(self, q, k, v, mask, dropout_fn, old_impl, **kw_args):
        self.calls.append((q.size(2), k.size(2), k.data_ptr()))
        return old_impl(q, k, v, mask, dropout_fn, **kw_args)


def test_the_cache_is_allocated_once_and_only_the_last_position_is_projected():
    model, watch = tiny(num_layers=1), Watch()
    model.add_mixin("watch", watch)
    with Operations() as operations:
        model.generate(ids(1, 5), max_new_tokens=4)
    assert [call[:2] for call in watch.calls] == [(5, 5), (1, 6), (1, 7), (1, 8)]
    assert len({call[2] for call in watch.calls}) == 1
    assert (
        max(
            shape[:-1].numel()
            for _, shapes, _ in operations.seen
            for shape in shapes
            if shape[-1:] == (97,) and len(shape) == 3
        )
        == 1
    )


class Prefix(BaseMixin):
    def __init__(self):
        super().__init__()
        self.prefix = torch.nn.Parameter(torch.randn(2, 1, 4, 3, 8))

    @non_conflict
    def attention_fn(self, q, k, v, mask, dropout_fn, old_impl, **kw_args):
        k, v = (torch.cat([x, p.expand(len(x), -1, -1, -1)], 2) for x, p in zip((k, v), self.prefix, strict=True))
        return old_impl(q, k, v, F.pad(mask, (0, 3), value=1), dropout_fn, **kw_args)


class Rotate(BaseMixin):
    def __init__(self):
        super().__init__()
        self.rotary = RotaryEmbedding(8)

    @pre_cache
    def attention_fn(self, q, k, v, mask, dropout_fn, old_impl, **kw_args):
        return old_impl(*self.rotary(q, k, kw_args["position_ids"]), v, mask, dropout_fn, **kw_args)


class Window(BaseMixin):
    @post_cache
    def attention_fn(self, q, k, v, mask, dropout_fn, old_impl, **kw_args):
        return old_impl(q, k, v, mask.triu(k.size(2) - q.size(2) - 3), dropout_fn, **kw_args)


class OwnKernel(BaseMixin):
    def attention_fn(self, q, k, v, mask, dropout_fn, **kw_args):
        return ((q @ k.mT).relu() * mask) @ v / 8


class Twice(BaseMixin):
    @non_conflict
    def layer_forward(self, hidden_states, mask, old_impl, **kw_args):
        return old_impl(old_impl(hidden_states, mask, **kw_args), mask, **kw_args)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.quick_cases(5)
def test_any_stack_of_attention_hooks_is_cached_and_right(seed):
    model, watch = tiny(), Watch()
    for cls in random.Random(seed).sample([Prefix, Rotate, OwnKernel, Twice], k=1 + seed % 4) + [Window] * (seed % 2):
        model.add_mixin(cls.__name__, cls())
    expected = greedy(model, ids(), 12)
    model.add_mixin("watch", watch)
    assert torch.equal(model.generate(ids(), max_new_tokens=12), expected)
    assert {(1, keys) for keys in range(10, 21)} <= {call[:2] for call in watch.calls}


class UnmarkedRotate(Rotate):
    @non_conflict
    def attention_fn(self, *args, old_impl, **kw_args):
        return super().attention_fn(*args, old_impl=old_impl, **kw_args)


class IgnoresTheMask(BaseMixin):
    def attention_fn(self, q, k, v, mask, dropout_fn, **kw_args):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class EditsInPlace(BaseMixin):
    @non_conflict
    def attention_fn(self, q, k, v, mask, dropout_fn, old_impl, **kw_args):
        v[:, 0] *= 2
        return old_impl(q, k, v, mask, dropout_fn, **kw_args)


class AddsFirstValues(BaseMixin):
    @non_conflict
    def attention_fn(self, q, k, v, mask, dropout_fn, old_impl, **kw_args):
        return old_impl(q, k, v, mask, dropout_fn, **kw_args) + v[:, :, : q.size(2)]


class LateWindow(BaseMixin):
    """Wrong only once there are more than 12 keys."""

    @non_conflict
    def attention_forward(self, hidden_states, mask, old_impl, **kw_args):
        return old_impl(hidden_states, mask.triu(-11), **kw_args)


class Bypass(BaseMixin):
    def attention_forward(self, hidden_states, mask, **kw_args):
        return hidden_states.cumsum(1)


class SoftPrompt(BaseMixin):
    @non_conflict
    def embedding_forward(self, hidden_states, old_impl, **kw_args):
        return F.pad(old_impl(hidden_states, **kw_args), (0, 0, 2, 0), value=0.3)


class TokenShift(BaseMixin):
    cacheable = False

    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, **kw_args):
        return old_impl(F.pad(hidden_states, (0, 0, 1, -1)), **kw_args)


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (UnmarkedRotate, "@pre_cache"),
        (IgnoresTheMask, "obey the mask"),
        (EditsInPlace, "EditsInPlace"),
        (AddsFirstValues, "fewer queries"),
        (LateWindow, "LateWindow"),
        (Bypass, "Bypass.*layer_state"),
        (SoftPrompt, "9 new tokens into 11 keys"),
        (TokenShift, "not cacheable"),
    ],
)
def test_a_hook_that_cannot_be_cached_is_named_and_still_gives_the_right_text(cls, reason):
    model = tiny()
    model.add_mixin("odd", cls())
    with pytest.warns(SatWarning, match=f"without the KV cache.*{reason}"):
        assert torch.equal(model.generate(ids(), max_new_tokens=10), greedy(model, ids(), 10))


@pytest.mark.parametrize("beams", [1, 3])
def test_keywords_reach_the_hooks_and_follow_the_beams(beams):
    model, encoder = tiny(is_decoder=True), torch.randn(2, 4, 32)
    output = model.generate(ids(), max_new_tokens=6, num_beams=beams, encoder_outputs=encoder)
    for i in range(2):
        alone = model.generate(
            ids()[i], max_new_tokens=6, num_beams=beams, use_cache=False, encoder_outputs=encoder[i, None]
        )
        assert torch.equal(output[i], alone)


def test_generation_turns_dropout_off_and_leaves_the_model_as_it_was():
    model = tiny(hidden_dropout=0.5).train()
    steps = []
    for step in model.stream(ids(), max_new_tokens=6):
        assert model.transformer.training and torch.is_grad_enabled()
        steps.append(step)
    assert torch.equal(torch.stack(steps, 1), greedy(model.eval(), ids(), 6)[:, 9:])


def test_the_filters_equal_transformers():
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = torch.randn(20, 50) * 3
    for k in (1, 7, 500):
        assert torch.equal(keep_top_k(logits, k), TopKLogitsWarper(k)(None, logits))
    for p in (0.01, 0.5, 0.93):
        assert torch.equal(keep_top_p(logits, p), TopPLogitsWarper(p)(None, logits))


@pytest.mark.parametrize(
    "options", [{"temperature": 0.5}, {"top_k": 4}, {"top_p": 0.5}, {"temperature": 2.0, "top_k": 500}]
)
@pytest.mark.quick_cases(1)
def test_samples_follow_the_distribution(options):
    model, prompt = tiny(), ids(1, 2)
    logits = model(prompt)[0][0, -1].detach() / options.get("temperature", 1)
    expected = keep_top_p(keep_top_k(logits, options.get("top_k")), options.get("top_p")).softmax(-1)
    counts = model.generate(prompt.expand(6000, 2), max_new_tokens=1, seed=0, **options)[:, -1].bincount(minlength=97)
    assert not counts[expected == 0].any()
    assert ((counts / 6000 - expected).abs() <= 4.5 * (expected / 6000).sqrt() + 2e-4).all()


def test_a_seed_repeats_a_sample_and_leaves_the_global_generator_alone():
    model = tiny()
    state = torch.get_rng_state()
    a, b, c = (model.generate(ids(), max_new_tokens=10, temperature=1.0, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(a, b) and not torch.equal(a, c) and torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(*(model.generate(ids(), max_new_tokens=10, temperature=1.0) for _ in range(2)))
    assert torch.equal(model.generate(ids(), max_new_tokens=10, temperature=0), greedy(model, ids(), 10))


class Script(BaseMixin):
    """Makes row i say `lines[i]`, then the end token for ever."""

    def __init__(self, lines):
        super().__init__()
        self.lines, self.step = lines, 0

    @tokenwise
    def final_forward(self, hidden_states, **kw_args):
        tokens = [line[self.step] if self.step < len(line) else 256 for line in self.lines]
        self.step += 1
        return F.one_hot(torch.tensor(tokens), 257)[:, None].float()


def scripted(*texts):
    model = tiny(BaseModel, vocab_size=257, max_sequence_length=100)
    model.tokenizer = byte_tokenizer()
    model.add_mixin("script", Script([model.tokenizer.encode(text) for text in texts]))
    return model


@pytest.mark.parametrize("seed", range(5))
def test_a_long_run_of_invalid_bytes_is_decoded_in_pieces(seed):
    tokenizer, draw = byte_tokenizer(), random.Random(seed)
    first, *rest = tokenizer.encode("😀")
    tokens = [draw.choice([first] * 30 + rest) for _ in range(400)] + [first, *rest]
    row = Row(StopCriteria((), (), 0), tokenizer, [])
    pieces = [row.push(token) for token in tokens]
    assert "".join(pieces) == tokenizer.decode(tokens) and max(map(len, pieces)) < 45


def test_streaming_never_splits_a_character():
    text = "aé€😀 漢字!"
    assert list(scripted(text).stream("é")) == list(text)
    assert scripted(text).generate("é") == text
    assert scripted(text).generate("é", max_new_tokens=4) == "aé\ufffd"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("END", "one EN two "),
        (["two", "EN"], "one "),
        ("😀", "one EN two END "),
        ("😀 never", "one EN two END 😀"),
        ([], "one EN two END 😀"),
    ],
)
def test_a_stop_string_ends_the_text_and_is_never_streamed(stop, expected):
    assert "".join(scripted("one EN two END 😀").stream("x", stop=stop)) == expected


def test_each_row_stops_by_itself():
    texts = ["ab.cdef", "abcd.ef", "x"]
    assert scripted(*texts).generate(["1", "22", ""], stop=".") == ["ab", "abcd", "x"]
    assert scripted(*texts).generate(["1", "22", ""], stop=".", min_new_tokens=3)[:2] == ["ab.cdef", "abcd"]
    model = scripted(*texts)
    encode = model.tokenizer.encode
    output = model.generate(torch.full((3, 1), 5), stop=[encode("cd")], pad_token_id=0)
    assert output[:, 1:].tolist() == [encode("ab.cd"), [*encode("abcd"), 0], [*encode("x"), 256, 0, 0, 0]]
    assert model.get_mixin("script").step == 5
    assert scripted(*texts).generate(["1", "2", "3"], stop=[encode("cd")]) == ["ab.", "ab", "x"]
    assert ["".join(row) for row in zip(*scripted(*texts).stream(["1", "2", "3"]), strict=True)] == texts


def test_the_context_length_is_used_to_the_last_token_and_no_further():
    model = tiny()
    assert model.generate(ids(1, 40), max_new_tokens=8).shape == model.generate(ids(1, 40)).shape == (1, 48)
    assert model.generate(ids(), max_new_tokens=0).shape == (2, 9)
    with pytest.raises(InputError, match=r"context length of 48.*at most 8"):
        model.generate(ids(1, 40), max_new_tokens=9)
    with pytest.raises(InputError, match="context length of 48"):
        model.stream(ids(1, 48))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (ids(), {"max_new_token": 3}, "Did you mean 'max_new_tokens'"),
        (ids(), {"do_sample": True}, "Sampling is on when"),
        (ids(), {"temperature": -1}, "at least 0"),
        (ids(), {"top_p": 1.5}, "between 0 and 1"),
        (ids(), {"top_k": 2.5}, "top_k must be"),
        (ids(), {"num_beams": 2, "top_k": 5}, "deterministic"),
        (ids(), {"attention_mask": torch.zeros(2, 9)}, "Prompt 0 is empty"),
        (ids().float(), {}, "integers"),
        ("text", {}, "no tokenizer"),
    ],
)
def test_bad_calls_are_explained(inputs, options, message):
    with pytest.raises((InputError, ConfigError), match=message):
        tiny().generate(inputs, **options)


def test_logits_that_are_not_finite_stop_generation():
    model = tiny()
    model.transformer.final_layernorm.bias.data[0] = torch.nan
    with pytest.raises(InputError, match="not finite"):
        model.generate(ids())


def test_a_keyword_as_long_as_the_beam_is_not_taken_for_rows():
    class Gains(BaseMixin):
        @non_conflict
        def mlp_forward(self, hidden_states, old_impl, gains, **kw_args):
            return old_impl(hidden_states, **kw_args) * gains[kw_args["layer_id"]]

    model = tiny()
    model.add_mixin("gains", Gains())
    assert torch.equal(
        *(
            model.generate(ids(1), num_beams=2, gains=gains, max_new_tokens=9)
            for gains in ([0.0, 3.0], torch.tensor([0.0, 3.0]))
        )
    )


def test_a_stream_follows_a_change_of_mode():
    model = tiny(hidden_dropout=0.5)
    stream, steps = model.stream(ids(), max_new_tokens=4), []
    for training in (True, False, True, False):
        steps.append(model.train(training) and next(stream))
        assert model.transformer.training is training
    assert torch.equal(torch.stack(steps, 1), greedy(model, ids(), 4)[:, 9:])
