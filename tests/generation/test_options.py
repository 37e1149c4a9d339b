"""Biases, penalties, min-p, processors, samples and details, against transformers and against the plain way."""

import functools
import math
import random
import warnings
from collections import Counter

import pytest
import torch
import transformers

from sat import AutoModel, BaseMixin, non_conflict, tokenwise
from sat.errors import ConfigError, ContextLengthError, InputError, SatWarning
from sat.generation import Completion, grouping
from sat.generation.request import Request
from sat.generation.sampling import keep_min_p
from support import byte_tokenizer, close, ids, tiny, tiny_hf
from user_mixins import Changes

PROMPTS = ids(3, 7)
MASK = torch.tensor([[0, 0, 0, 0, 0, 1, 1], [1] * 7, [0] + [1] * 6])
BATCH = {"attention_mask": MASK, "max_new_tokens": 10}
ENDS = {"eos_token_id": list(range(8)), "pad_token_id": 0}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    theirs, folder = tiny_hf(), tmp_path_factory.mktemp("gpt2")
    theirs.save_pretrained(folder)
    return AutoModel.from_pretrained(folder)[0], theirs


@pytest.fixture
def model():
    model = tiny(vocab_size=257)
    model.tokenizer = byte_tokenizer()
    return model


@pytest.mark.parametrize("p", [0.01, 0.3, 1.0])
def test_min_p_keeps_the_tokens_that_transformers_keeps(p):
    logits = 3 * torch.randn(5, 200)
    assert torch.equal(keep_min_p(logits, p), transformers.MinPLogitsWarper(p)(None, logits))


@pytest.mark.parametrize("more", [{}, {"temperature": 2.0, "top_k": 30, "top_p": 0.9}])
def test_samples_with_min_p_are_those_of_transformers(pair, more):
    ours, theirs = pair
    options = BATCH | ENDS | {"min_p": 0.3, "num_return_sequences": 3} | more
    torch.manual_seed(5)
    expected = theirs.generate(PROMPTS, do_sample=True, **{"top_k": 0} | options)
    assert torch.equal(ours.generate(PROMPTS, seed=5, **options), expected)
    assert not torch.equal(ours.generate(PROMPTS, seed=5, **options | {"min_p": 0}), expected)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_bias_and_the_processors_of_transformers_give_its_tokens(pair, beams):
    ours, theirs = pair
    options = BATCH | {"num_beams": beams, "num_return_sequences": beams, "repetition_penalty": 1.5}
    options |= {"eos_token_id": 1, "pad_token_id": 1}
    prompts, bias = PROMPTS.masked_fill(MASK == 0, 1), {20: 2.0, 33: 1.5, 41: -math.inf}

    def allowed(row, tokens):
        return [token for token in range(2, 97) if (token + row + int(tokens.sum())) % 3]

    processors = [
        transformers.PrefixConstrainedLogitsProcessor(allowed, beams),
        transformers.SuppressTokensLogitsProcessor([50, 51]),
    ]
    expected = theirs.generate(
        prompts,
        sequence_bias={(token,): value for token, value in bias.items()},
        logits_processor=processors,
        **options,
    )
    assert torch.equal(ours.generate(prompts, logit_bias=bias, logits_processors=processors, **options), expected)
    assert not torch.equal(ours.generate(prompts, logits_processors=processors, **options), expected)


@pytest.mark.parametrize(("presence", "frequency"), [(0.6, 0), (0, 0.3), (-1.0, 0.4), (2.0, -2.5)])
def test_penalties_follow_openais_formula(presence, frequency):
    model, text, counts = tiny(), PROMPTS[0].tolist(), Counter()
    for _ in range(25):
        logits = model(torch.tensor([text]), attention_mask=-1)[0][0, -1].tolist()
        scores = [logit - counts[j] * frequency - (counts[j] > 0) * presence for j, logit in enumerate(logits)]
        text.append(scores.index(max(scores)))
        counts[text[-1]] += 1
    result = model.generate(PROMPTS[0], presence_penalty=presence, frequency_penalty=frequency, max_new_tokens=25)
    assert result.tolist() == text != model.generate(PROMPTS[0], max_new_tokens=25).tolist()


def test_logprobs_are_the_models_own_whatever_the_options():
    model = tiny()
    options = {"temperature": 3, "seed": 1, "logit_bias": {5: 3}, "logits_processors": [lambda _, x: x.mul_(2)]}
    for prompt, real, result in zip(
        PROMPTS, MASK, model.generate(PROMPTS, logprobs=3, **BATCH, **options), strict=True
    ):
        text = torch.tensor([prompt[real == 1].tolist() + result.token_ids])
        assert [score.token for score in result.logprobs] == result.token_ids
        close(torch.tensor([score.logprob for score in result.logprobs]), model.log_probs(text)[0, -10:])
        values, tokens = model(text, attention_mask=-1)[0][0, -11:-1].log_softmax(-1).topk(3)
        assert [[token for token, _ in score.top] for score in result.logprobs] == tokens.tolist()
        close(torch.tensor([[value for _, value in score.top] for score in result.logprobs]), values)
    assert len(model.generate(PROMPTS[0], logprobs=1000, max_new_tokens=1).logprobs[0].top) == 97
    assert model.generate(PROMPTS[0], logprobs=0, max_new_tokens=1).logprobs[0].top == ()


def test_finish_reasons(model):
    def run(**options):
        return model.generate("Hi", details=True, **{"max_new_tokens": 4} | options)

    letters = {"logit_bias": dict.fromkeys(model.tokenizer.encode("abcdefgh"), 50), "presence_penalty": 20}
    whole = run(**letters)
    assert (len(whole.text), whole.finish_reason, whole.logprobs) == (4, "length", None)
    assert run(**letters, eos_token_id=whole.token_ids[3]) == Completion(whole.text[:3], whole.token_ids, "stop", None)
    assert run(**letters, stop=whole.text[1:3]) == Completion(whole.text[:1], whole.token_ids[:3], "stop", None)
    assert run(**letters, stop=whole.text[2:] + "z") == whole  # the text that was held back comes at the end
    assert run(**letters, eos_token_id=256, forced_eos_token_id=256).finish_reason == "length"
    assert run(max_new_tokens=0, logprobs=1) == Completion("", [], "length", [])


def test_the_shape_of_the_result_follows_the_prompts_and_the_samples(model):
    options = {"num_return_sequences": 2, "temperature": 2, "seed": 1, "max_new_tokens": 5}
    repeated = options | {"num_return_sequences": 1}
    assert model.generate("Hi", **options) == model.generate(["Hi", "Hi"], **repeated)
    assert model.generate(["Hi", "Ho ho"], **options) == model.generate(["Hi", "Hi", "Ho ho", "Ho ho"], **repeated)
    assert list(map("".join, zip(*model.stream("Hi", **options), strict=True))) == model.generate("Hi", **options)
    tokens = model.generate(PROMPTS[0].int(), **options)
    assert tokens.dtype == torch.int32 and torch.equal(tokens, model.generate(PROMPTS[[0, 0]].int(), **repeated))
    assert torch.equal(torch.stack(list(model.stream(PROMPTS[0], **options)), 1), tokens[:, 7:])
    assert model.generate([], details=True, **options) == []


class AddsVector(BaseMixin):
    @tokenwise
    @non_conflict
    def mlp_forward(self, hidden_states, old_impl, vector, **kw_args):
        return old_impl(hidden_states, **kw_args) + vector[:, None]


def test_a_keyword_with_a_row_for_each_prompt_is_repeated_for_its_samples():
    model, vector, rows = tiny(), torch.randn(3, 32), [0, 0, 1, 1, 2, 2]
    model.add_mixin("vector", AddsVector())
    options = {"temperature": 0.5, "seed": 1, "max_new_tokens": 6}
    expected = model.generate(PROMPTS[rows], vector=vector[rows], **options)
    assert torch.equal(model.generate(PROMPTS, vector=vector, num_return_sequences=2, **options), expected)
    assert torch.equal(model.generate(PROMPTS, vector=vector[rows], num_return_sequences=2, **options), expected)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"min_p": 0.01, "seed": 5}], ids=["beams", "sampled"])
def test_an_encoder_decoder_gives_the_sequences_of_transformers(options, tmp_path):
    sizes = {"vocab_size": 97, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    theirs = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()
    theirs.save_pretrained(tmp_path)
    common = {"attention_mask": MASK.flip(1), "max_new_tokens": 5, "num_return_sequences": 2, "repetition_penalty": 2.0}
    sampling = {"do_sample": True, "top_k": 0, "min_p": 0.01} if "seed" in options else options
    torch.manual_seed(5)
    expected = theirs.generate(PROMPTS, **common, **sampling)
    assert torch.equal(AutoModel.from_pretrained(tmp_path)[0].generate(PROMPTS, **common, **options), expected)


def test_the_best_beams_come_with_their_finish_reasons(pair):
    ours, theirs = pair
    options = BATCH | {"num_beams": 4, "num_return_sequences": 3, "eos_token_id": list(range(12)), "pad_token_id": 96}
    results = ours.generate(PROMPTS, details=True, **options)
    for result, row in zip(results, theirs.generate(PROMPTS, **options)[:, 7:].tolist(), strict=True):
        assert result.token_ids == row[: len(result.token_ids)]
        assert result.finish_reason == ("stop" if min(row) < 12 else "length")
    assert {result.finish_reason for result in results} == {"stop", "length"}


def test_a_processor_sees_pads_before_a_prompt_and_after_its_end_and_may_edit_what_it_is_given():
    model, seen = tiny(), []

    def spoil(tokens, logits):
        seen.append(tokens.clone())
        has_ended = ((tokens[:, 7:] < 8).any(1))[:, None]
        tokens.zero_()
        return logits.masked_fill_(has_ended, -torch.inf)

    options = BATCH | ENDS | {"pad_token_id": 96, "temperature": 2, "seed": 3}
    result = model.generate(PROMPTS, logits_processors=[spoil], **options)
    assert torch.equal(result, model.generate(PROMPTS, **options)) and (result[:, -2] == 96).any()
    result[:, :7].masked_fill_(MASK == 0, 96)
    assert all(torch.equal(tokens, result[:, : 7 + step]) for step, tokens in enumerate(seen))


def favour(logits, count):
    return logits + 2 * (torch.arange(logits.size(-1)) % 5 == count % 5)


class Counts:
    def __init__(self):
        self.calls = 0

    def __call__(self, tokens, logits):
        self.calls += 1
        return favour(logits, self.calls)

    def method(self, tokens, logits):
        return self(tokens, logits)


def in_a_closure():
    calls = 0

    def process(tokens, logits):
        nonlocal calls
        calls += 1
        return favour(logits, calls)

    return process


def in_globals():
    source = "def count():\n global calls\n calls += 1\n log.append(0)\n return calls + len(log)\n"
    namespace = {"calls": 0, "log": [], "favour": favour}
    exec(source + "process = lambda tokens, logits: favour(logits, count())", namespace)
    return namespace["process"]


def with_log(log, tokens, logits):
    log.append(logits)
    return favour(logits, len(log))


STATEFUL = {
    "object": Counts,
    "method": lambda: Counts().method,
    "closure": in_a_closure,
    "globals": in_globals,
    "partial": lambda: functools.partial(with_log, []),
    "list": lambda: transformers.LogitsProcessorList([Counts()]),
}


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("kind", STATEFUL)
def test_a_processors_state_is_rolled_back_with_the_steps(kind, beams):
    model, options = tiny(), {"max_new_tokens": 7, "num_beams": beams}
    model.add_mixin("shift", Changes("shift"))
    expected = model.generate(PROMPTS, logits_processors=[STATEFUL[kind]()], use_cache=False, **options)
    with pytest.warns(SatWarning, match="without the KV cache"):
        assert torch.equal(model.generate(PROMPTS, logits_processors=[STATEFUL[kind]()], **options), expected)


def summary(completions):
    return [(each.text, each.token_ids, each.finish_reason) for each in completions]


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("seed", range(60))
def test_every_way_to_decode_gives_the_same_completions_for_any_options(seed, model, monkeypatch, graphs):
    draw = random.Random(seed)
    choices = {
        "min_p": 0.05,
        "temperature": 1.5,
        "presence_penalty": 0.7,
        "frequency_penalty": 0.4,
        "logit_bias": {70: 3, 256: 4},
        "num_return_sequences": 2,
        "logprobs": 2,
        "stop": ["b", "é"],
        "min_new_tokens": 2,
        "regex": draw.choice(["[a-h]{2,7}", "(é|ab|c )+", ".*"]),
    }
    options = {name: value for name, value in choices.items() if draw.random() < 0.5}
    options |= BATCH | {"eos_token_id": 256, "seed": seed, "details": True}
    has_processor = draw.random() < 0.5

    def run(method=model.generate, **more):
        return method(PROMPTS, logits_processors=[Counts()] * has_processor, **options, **more)

    expected = run(use_cache=False)
    results = [run(), run(draft="prompt"), run(draft=tiny(vocab_size=257)), run(draft=tiny(seed=1, vocab_size=200))]
    if seed % 20 == 0:
        results.append(run(compile=True))
    monkeypatch.setattr(grouping, "_CPU_STEP_TOKENS", 0)
    for result in [*results, run()]:
        assert summary(result) == summary(expected), options
        for ours, theirs in zip(result, expected, strict=True):
            close(*(torch.tensor([score.logprob for score in each.logprobs or ()]) for each in (ours, theirs)), 1e-4)

    model.add_mixin("shift", Changes(draw.choice(["shift", "far shift", "halve"])))
    expected = run(use_cache=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SatWarning)
        assert summary(run()) == summary(expected), options
        deltas = list(run(model.stream))
    for row, completion in enumerate(expected):
        own = [delta for delta in deltas if delta.row == row]
        assert "".join(delta.text for delta in own) == completion.text
        assert [delta.token for delta in own] == completion.token_ids
        assert [delta.finish_reason for delta in own] == [None] * (len(own) - 1) + [completion.finish_reason]


def test_a_request_has_a_prompt_for_each_row_and_as_many_new_tokens_as_fit(model):
    request = Request(
        model.make_stepper(), PROMPTS[0], None, {"num_return_sequences": 2, "temperature": 1}, default_new_tokens=99
    )
    assert request.prompts == [PROMPTS[0].tolist()] * 2 and request.options.max_new_tokens == 48 - 7


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"min_p": 1.5}, ConfigError, "min_p must be between 0 and 1"),
        ({"min_p": 0.1, "num_beams": 2}, ConfigError, "min_p, or num_beams"),
        ({"logprobs": 1, "num_beams": 2}, ConfigError, "Beam search returns no logprobs"),
        ({"num_return_sequences": 3, "num_beams": 2}, ConfigError, "num_return_sequences 3 is above num_beams 2"),
        ({"logit_bias": [1]}, ConfigError, "logit_bias is a list"),
        ({"logit_bias": {"a": 1}}, ConfigError, "logit_bias has the key 'a'"),
        ({"logit_bias": {-1: 1}}, ConfigError, "logit_bias has the key -1"),
        ({"logit_bias": {1: math.nan}}, ConfigError, r"logit_bias\[1\] is nan"),
        ({"logit_bias": {97: 1}}, InputError, "the id 97, but the vocabulary has 97"),
        ({"logit_bias": dict.fromkeys(range(97), -math.inf)}, InputError, "No token can be chosen"),
        ({"logits_processors": favour}, ConfigError, "Use a list of functions"),
        ({"logits_processor": [favour]}, InputError, "Use logits_processors"),
        ({"logits_processors": [lambda _, x: None]}, InputError, r"logits_processors\[0\] returned None"),
        ({"logits_processors": [Counts(), lambda _, x: x[0]]}, InputError, r"\[1\] returned torch.float32 \[97\]"),
        ({"logits_processors": [lambda _, x: x - math.inf]}, InputError, "No token can be chosen"),
        ({"logits_processors": [lambda _, x: x - math.inf], "num_beams": 2}, InputError, "No token can be chosen"),
        ({"logits_processors": [lambda _, x: x * math.nan], "num_beams": 2}, InputError, "No token can be chosen"),
        ({"max_new_tokens": 42}, ContextLengthError, "at most 41"),
    ],
)
def test_wrong_options_are_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        tiny().generate(PROMPTS, **options)
