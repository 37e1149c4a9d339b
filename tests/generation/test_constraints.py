"""Text under a schema or a pattern, against `re`, `json`, pydantic and a search of every token."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pydantic
import pytest
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers

from sat import AutoModel
from sat.errors import ConfigError, GrammarError, InputError
from sat.generation.constraints import token_bytes
from sat.tokenization import Tokenizer
from support import byte_tokenizer, tiny

LETTERS = list("abcdenost.,:'{}[]\"0123456789-")
WORDS = ["a", "no", "do", "n't", "{", ".", '"']
SAMPLES = {"temperature": 2.0, "seed": 0, "num_return_sequences": 8, "details": True}


def sentencepiece(byte_fallback):
    """Llama 2's kind with `byte_fallback`, and otherwise T5's, which also cleans up spaces."""
    names = ["<unk>", "</s>", "▁", *LETTERS, *(f"▁{word}" for word in WORDS)]
    names += [f"<0x{byte:02X}>" for byte in range(256)] * byte_fallback
    backend = tokenizers.Tokenizer(models.Unigram([(name, -1.0) for name in names], 0, byte_fallback))
    if byte_fallback:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        parts = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(parts)
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.add_special_tokens(["<unk>", "</s>"])
    return Tokenizer(backend, {"eos_token": "</s>", "clean_up_tokenization_spaces": not byte_fallback})


def wordpiece():
    names = ["[UNK]", "[SEP]", *LETTERS, *(f"##{letter}" for letter in LETTERS), "no", "do"]
    backend = tokenizers.Tokenizer(models.WordPiece({name: i for i, name in enumerate(names)}, unk_token="[UNK]"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece(cleanup=False)
    return Tokenizer(backend, {"eos_token": "[SEP]", "clean_up_tokenization_spaces": True})


TOKENIZERS = {
    "bytes": byte_tokenizer,
    "llama": lambda: sentencepiece(True),
    "t5": lambda: sentencepiece(False),
    "wordpiece": wordpiece,
}


def with_tokenizer(tokenizer, **settings):
    model = tiny(**{"vocab_size": len(tokenizer), "max_sequence_length": 160, "num_layers": 1} | settings)
    model.tokenizer = tokenizer
    return model


@pytest.fixture(scope="module")
def model():
    return with_tokenizer(byte_tokenizer(), eos_token_id=256)


def random_pattern(draw, depth=3):
    if depth == 0:
        return draw.choice(["a", "no", " do", r" \.", " n't", "[0-9]", "[a-e]", r"\{"])
    a, b = random_pattern(draw, depth - 1), random_pattern(draw, depth - 1)
    return draw.choice([f"{a}{b}", f"{a}{b}", f"({a}|{b})", f"({a})?{b}", f"({a}){{1,2}}"])


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_returned_text_matches_the_pattern_under_any_tokenizer(kind):
    model = with_tokenizer(TOKENIZERS[kind]())
    for seed in range(10):
        pattern = random_pattern(random.Random(seed))
        for result in model.generate("a", regex=pattern, **SAMPLES):
            assert re.fullmatch(pattern, result.text) and result.finish_reason == "stop", (pattern, result)


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_bytes_of_a_texts_tokens_are_the_text(kind):
    tokenizer = TOKENIZERS[kind]()
    text = "do no abc" + "\n é→😀\x00\xad" * (kind in ("bytes", "llama"))
    joined = b"".join(token_bytes(tokenizer, token) for token in tokenizer.encode(text))
    assert joined == b" " * (kind != "bytes") + text.encode()
    assert token_bytes(tokenizer, 10**6) == b""
    longer = tokenizer.with_tokens(["<é plan>"], special=True)
    assert token_bytes(longer, len(tokenizer)) == "<é plan>".encode()


@pytest.mark.slow
def test_gpt2_takes_the_likeliest_token_that_can_still_match(gpt2_folder):
    model, _ = AutoModel.from_pretrained(gpt2_folder)
    answers, tokens, text = [" Paris, on the Seine", " Lyon, on the Rhône", " the sea"], [], b""
    prompt, pieces = model.tokenizer.encode("Its capital is"), [token_bytes(model.tokenizer, i) for i in range(50256)]
    assert [piece.decode(errors="replace") for piece in pieces] == model.tokenizer.batch_decode(
        torch.arange(50256)[:, None]
    )
    while text not in map(str.encode, answers):
        order = model(torch.tensor([prompt + tokens]))[0][0, -1, :50256].argsort(descending=True).tolist()
        tokens.append(next(i for i in order if any(each.encode().startswith(text + pieces[i]) for each in answers)))
        text += pieces[tokens[-1]]
    result = model.generate("Its capital is", regex="|".join(answers), details=True)
    assert (result.token_ids, result.text) == (tokens, text.decode())


def test_a_sentencepiece_model_may_begin_with_the_space_that_its_tokenizer_drops():
    model = with_tokenizer(sentencepiece(True))
    word = model.tokenizer.convert_tokens_to_ids("▁no")
    for pattern, text in (("no", "no"), (" no", " no"), ("no no", "no no")):
        result = model.generate("a", regex=pattern, logit_bias={word: 50}, details=True)
        assert result.text == text and set(result.token_ids) == {word}
    brace = model.tokenizer.convert_tokens_to_ids("▁{")
    result = model.generate("a", json_schema={"const": {}}, logit_bias={brace: 50}, details=True)
    assert (result.text, result.token_ids[0]) == ("{}", brace)


class Place(pydantic.BaseModel, extra="forbid", strict=True):
    name: str = pydantic.Field(max_length=4)
    size: int = pydantic.Field(ge=-5, le=300)


class Trip(pydantic.BaseModel, extra="forbid", strict=True):
    by: Literal["sea", "air"]
    stops: list[Place] = pydantic.Field(max_length=2)
    paid: bool | None


@pytest.mark.parametrize("kind", ["bytes", "llama"])
def test_the_text_is_json_that_pydantic_accepts(kind):
    tokenizer = TOKENIZERS[kind]()
    model, end = with_tokenizer(tokenizer), len(tokenizer) - 1 if kind == "bytes" else 1
    tempting = dict.fromkeys([end, 0 if kind == "llama" else end, *tokenizer.encode(" \n")], 20)
    results = model.generate("a", json_schema=Trip, logit_bias=tempting, max_new_tokens=150, **SAMPLES)
    trips = [Trip.model_validate_json(result.text) for result in results]
    assert any(trip.stops for trip in trips)
    assert all(result.finish_reason == "stop" and end not in result.token_ids for result in results)


def test_any_object_is_an_object_and_white_space_cannot_go_on(model):
    bias = dict.fromkeys(model.tokenizer.encode(" \n\t\r"), 5) | dict.fromkeys(model.tokenizer.encode('"}]'), 7)
    results = model.generate("a", json_schema={"type": "object"}, logit_bias=bias, max_new_tokens=150, **SAMPLES)
    objects = [json.loads(result.text) for result in results]
    assert all(isinstance(each, dict) for each in objects) and any(objects)
    spaces = dict.fromkeys(model.tokenizer.encode(" \n\t\r"), 50)
    assert model.generate("a", json_schema={"const": {"a": [1, 2]}}, logit_bias=spaces) == '{"a": [1, 2]}'


@pytest.mark.parametrize("width", [100, 300])
def test_the_logits_may_be_narrower_or_wider_than_the_tokenizer(width):
    model = with_tokenizer(byte_tokenizer(), vocab_size=width, eos_token_id=[256, 299])
    for result in model.generate("a", regex="[!-~]{5}", logit_bias=dict.fromkeys(range(256, width), 9), **SAMPLES):
        assert len(result.text) == 5 and max(result.token_ids) < 256


def test_an_end_token_waits_until_the_text_matches(model):
    ends = [256, model.tokenizer.encode("z")[0]]
    for end in ends:
        options = {"regex": "[a-z]{3,9}", "eos_token_id": ends, "logit_bias": {end: 50}, "details": True}
        result = model.generate("a", **options)
        assert (len(result.text), result.token_ids[3:], result.finish_reason) == (3, [end], "stop")
        assert len(model.generate("a", min_new_tokens=5, **options).text) == 5
        assert len(model.generate("a", min_new_tokens=20, **options).text) == 9  # nothing more could follow
    assert model.generate("a", regex="abc", eos_token_id=[], max_new_tokens=3, details=True).finish_reason == "stop"
    assert model.generate("a", regex="") == ""


def test_a_chats_end_of_turn_ends_the_text():
    tokenizer = byte_tokenizer().with_tokens(["<|end|>"], special=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    chat = [{"role": "user", "content": "Hi"}]
    result = with_tokenizer(tokenizer).generate(chat, regex=".{2,}", logit_bias={257: 50}, details=True)
    assert (len(result.text), result.token_ids[-1], result.finish_reason) == (2, 257, "stop")


def test_a_stop_and_the_length_cut_the_text_and_forced_tokens_stay_out_of_it(model):
    def run(**options):
        result = model.generate("a", regex="one, two", details=True, **options)
        return result.text, result.finish_reason

    assert run(stop=", t") == ("one", "stop")
    assert run(max_new_tokens=4) == ("one,", "length")
    assert run(forced_bos_token_id=5) == ("one, two", "stop")
    assert run(forced_eos_token_id=256, max_new_tokens=4) == ("one", "length")


@pytest.mark.parametrize("text", ["a/b", "\\/", 'a\n"\t b#', "(?x\\", "é\r\x00"])
def test_an_escaped_text_matches_itself(model, text):
    assert model.generate("a", regex=re.escape(text)) == text


def test_beams_rank_all_the_texts_of_a_pattern(model):
    texts, prompt = [a + b for a in "ab" for b in "cde"], model.tokenizer.encode("Hi")
    scores = {
        text: model.log_probs(torch.tensor([prompt + model.tokenizer.encode(text)]))[0, -2:].sum() for text in texts
    }
    ranked = sorted(texts, key=lambda text: -scores[text].item())
    assert model.generate("Hi", regex="[ab][cde]", num_beams=8, num_return_sequences=7) == [*ranked, ranked[-1]]


def test_threads_share_a_tokenizer():
    model = with_tokenizer(byte_tokenizer())
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda n: model.generate("a", regex=f"{n}[a-z]{{{n}}}"), range(1, 9)))
    assert texts == [model.generate("a", regex=f"{n}[a-z]{{{n}}}") for n in range(1, 9)]


def test_a_dead_end_on_the_way_is_an_error(capfd):
    model = with_tokenizer(sentencepiece(False))
    with pytest.raises(GrammarError, match="no token can continue the text"):
        model.generate("a", regex="abcX")
    with pytest.raises(InputError, match="No token can be chosen"):
        model.generate("a", regex="1111", no_repeat_ngram_size=2)
    assert capfd.readouterr().err == ""


def nested(depth, inner):
    for _ in range(depth):
        inner = {"items": inner}
    return inner


def chain(links, depth):
    definitions = {f"d{i}": nested(depth, {"$ref": f"#/$defs/d{i + 1}"}) for i in range(links)}
    return {"$defs": definitions | {f"d{links}": {}}, "$ref": "#/$defs/d0"}


REFUSED = [
    ({"regex": "a("}, "regex cannot be enforced: unclosed group"),
    ({"regex": "(?=a)b"}, "look-around"),
    ({"regex": "a\\"}, "lone backslash"),
    ({"regex": "(?x)a # b"}, "the flag x"),
    ({"regex": "\ud800"}, "not valid Unicode"),
    ({"regex": r"[^\s\S]"}, "no token can continue"),
    ({"regex": "a" * 10_001}, "at most 10,000"),
    ({"json_schema": "{}"}, "json_schema is a str"),
    ({"json_schema": {"const": {1, 2}}}, "cannot be written as JSON"),
    ({"json_schema": {"maximum": float("nan")}}, "cannot be written as JSON"),
    ({"json_schema": {"type": "list"}}, "Invalid type: list"),
    ({"json_schema": {"items": {"uniqueItems": True}}}, "uniqueItems"),
    ({"json_schema": {"type": "string", "format": "colour"}}, "colour"),
    ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "Use anyOf"),
    ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 3}}, "Unsatisfiable"),
    ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "x-guidance"),
    ({"json_schema": {"items": {"$ref": "other.json"}}}, "nothing is fetched"),
    ({"json_schema": {"$ref": "#/$defs/missing"}}, "does not exist"),
    ({"json_schema": nested(5000, {})}, "more than 64 levels"),
    ({"json_schema": {"enum": list(range(10_001))}}, "more than 10,000 values"),
    ({"json_schema": {"const": "a" * 100_000}}, "at most 100,000"),
    ({"json_schema": {"properties": {str(i): {} for i in range(1001)}}}, "1,001 keys"),
    ({"json_schema": {"patternProperties": {f"^{i}$": {} for i in range(17)}}}, "17 patternProperties"),
    ({"json_schema": chain(450, 18)}, "Use fewer definitions"),
    ({"json_schema": {"prefixItems": [chain(15, 30) | {"$id": name} for name in "ab"]}}, "Use fewer definitions"),
]


@pytest.mark.parametrize(("options", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_wrong_or_huge_grammar_is_refused_before_the_first_step(model, options, message, capfd):
    with pytest.raises(GrammarError, match=message):
        model.stream("a", **options)
    assert capfd.readouterr().err == ""


def test_a_grammar_needs_a_tokenizer_and_comes_alone(model):
    with pytest.raises(InputError, match="json_schema and regex describe text"):
        tiny().generate(torch.tensor([1]), regex="a")
    with pytest.raises(ConfigError, match="Leave out one"):
        model.generate("a", regex="a", json_schema={})


def test_calls_with_the_same_grammar_compile_it_once(monkeypatch):
    from llguidance import LLMatcher

    compiled, compile_grammar = [], LLMatcher.grammar_from_lark
    monkeypatch.setattr(LLMatcher, "grammar_from_lark", lambda text: compiled.append(text) or compile_grammar(text))
    model = tiny(vocab_size=257)
    model.tokenizer = byte_tokenizer()
    patterns = ["ab", "ab", "c", "d", "ab", "e", "f", "ab", "c"]  # only the last four that were used are kept
    assert [model.generate("a", regex=pattern) for pattern in patterns] == patterns
    assert len(compiled) == 6
