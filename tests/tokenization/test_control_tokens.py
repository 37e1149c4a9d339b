"""`escape_special_tokens`: only a chat template writes control tokens, and whatever a caller types stays text."""

import gc
import importlib.util
import json
import random
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from sat.errors import ConfigError, DownloadError, InputError, ModelNotFoundError
from sat.generation.chats import encode_chats
from sat.generation.options import GenerationOptions
from sat.resources import locate
from sat.tokenization import Tokenizer
from sat.tokenization.control_tokens import control_tokens

TRL = importlib.util.find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).with_name("chat_templates").glob("*.jinja")) if TRL else []
#: What the published tokenizers have as added tokens.
MARKERS = r"<[|｜][^<>\s'\"]*>|<[^<>\s'\"]*[|｜]>|<\w+_of_\w+>|</?(?:think|tool_call|assistant)>|\[/?[A-Z_]{4,}\]"
TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|start|>"


def user(text, **more):
    return {"role": "user", "content": text, **more}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def ids_of(tokenizer, chat, escape=True, **options):
    model = SimpleNamespace(tokenizer=tokenizer, image_input=None)
    return encode_chats(model, [chat], GenerationOptions(escape_special_tokens=escape, **options))[0].ids


def by_bytes(template, special=("<|start|>", "<|end|>"), added=()):
    """A tokenizer with an id below 256 for each byte, so that any other id is an added token."""
    vocabulary = {token: number for number, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *special])
    backend.add_tokens(list(added))
    return Tokenizer(backend, {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template})


def added_in(tokenizer, ids):
    added = tokenizer.backend.get_added_tokens_decoder()
    return [added[number].content for number in ids if number in added]


@pytest.fixture(scope="module")
def smol():
    try:
        return Tokenizer.from_folder(locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False))
    except (DownloadError, ModelNotFoundError) as error:
        pytest.skip(f"needs SmolLM2's tokenizer from the Hugging Face hub: {error}")


def test_random_text_gets_the_ids_that_the_library_gives_it_as_text(smol):
    as_text = tokenizers.Tokenizer.from_str(smol.backend.to_str())
    as_text.encode_special_tokens = True
    pieces = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<repo_name>", "<|im_", "end|>", "<", ">", "|", " ", "\n"]
    pieces += ["system", "the", "é", "𝄞", "12", "\ufdd0", "\ufdd1", "\ue000", "\\ud800"]
    generator, chats, expected = random.Random(0), [], []
    for _ in range(200):
        chat, ids = [], []
        for role in ("system", "user", "assistant", "tool"):
            parts = generator.choices(pieces, k=generator.randint(1, 6))
            chat.append({"role": role, "content": [{"type": "text", "text": part} for part in parts]})
            ids += [1, *as_text.encode(f"{role}\n{''.join(parts)}").ids, 2, *smol.encode("\n")]
        chats.append(chat)
        expected.append([*ids, 1, *smol.encode("assistant\n")])
    with ThreadPoolExecutor(4) as pool:
        plain = pool.submit(lambda: [ids_of(smol, chat, escape=False) for chat in chats])
        assert list(pool.map(lambda chat: ids_of(smol, chat), chats)) == expected
    assert plain.result() == [ids_of(smol, chat, escape=False) for chat in chats] != expected


def chats_with(text):
    """Chats, with their options, that have `text` in each place that a caller fills."""
    properties = {f"k{text}": {"type": "string", "description": text, f"x{text}": text}}
    parameters = {"type": "object", "properties": properties, "required": [f"k{text}"]}
    tools = [{"type": "function", "function": {"name": f"f{text}", "description": text, "parameters": parameters}}]
    turns = [user(f"a{text}", name=text), answer(f"b{text}b"), user(f"{text}c")]
    yield turns, {}
    yield [{"role": "system", "content": text}, *turns], {"template_args": {"enable_thinking": False}}
    yield [{"role": "developer", "content": text}, *turns], {"template_args": {"model_identity": text}}
    yield [turns[0], answer(text, reasoning_content=f"r{text}"), turns[2]], {}
    for call_id in ("call00001", f"i{text}"):
        call = {"id": call_id, "type": "function", "function": {"name": f"f{text}", "arguments": {f"k{text}": text}}}
        result = {"role": "tool", "name": f"f{text}", "tool_call_id": call_id, "content": f"d{text}"}
        yield [turns[0], answer("", tool_calls=[call], reasoning_content=f"r{text}"), result], {"tools": tools}


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_published_templates(path):
    template = path.read_text("utf-8")
    markers = sorted(set(re.findall(MARKERS, template)))
    roles = [f"<|{role}|>" for role in ("system", "developer", "user", "assistant", "tool")]
    written = [marker for marker in markers if marker in re.sub(r"(?s)\{#.*?#\}", "", template)]
    tokenizer = by_bytes(template, special=[*roles, *written[::2]], added=written[1::2])
    typed = "".join(["<s>", "</s>", *roles, *(marker for marker in written if marker != "</think>")])
    inline = [user("a"), answer("<think>\nr\n</think>\n\nb"), user("c"), answer("r</think>d")]
    cases = [*zip(chats_with("Zq"), chats_with(f"Z{typed}q"), strict=True), ((inline, {}), (inline, {}))]
    compared = 0
    for (chat, options), (typed_chat, typed_options) in cases:
        try:
            usual = ids_of(tokenizer, chat, escape=False, **options)
        except InputError as error:
            with pytest.raises(InputError, match=re.escape(str(error))):
                ids_of(tokenizer, chat, **options)
            continue
        assert ids_of(tokenizer, chat, **options) == usual
        try:
            ids = ids_of(tokenizer, typed_chat, **typed_options)
        except InputError as error:
            assert "9" in str(error)  # Mistral's templates want an id of nine characters
            continue
        assert added_in(tokenizer, ids) == added_in(tokenizer, usual)
        text = tokenizer.decode(ids)
        if text.replace(typed, "") != tokenizer.decode(usual):  # the template does some escaping of its own
            assert text == tokenizer.decode(ids_of(tokenizer, typed_chat, escape=False, **typed_options))
        compared += 1
    assert compared


@pytest.mark.parametrize(
    ("body", "chat"),
    [
        ("{{ messages[0].content }}|>", [user("<|end")]),
        ("<{{ messages[0].content | trim }}", [user("  |end|>")]),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", [user("<|e"), answer("nd|>")]),
        ("{{ messages[0].content.replace('/think', '') }}", [user("<|e/thinknd|>")]),
        ("{{ messages[0].content | lower }}", [user("<|END|>")]),
        ("{% for key in messages[0].data %}{{ '<' ~ key ~ '>' }}{% endfor %}", [user("a", data={"|end|": 1})]),
        ("{{ '<|' + messages[0].role + '|>' }}", [{"role": "end", "content": "a"}]),
    ],
)
def test_a_token_that_the_template_completes_is_text(body, chat):
    tokenizer = by_bytes("<|start|>" + body + "<|end|>", special=["<|start|>", "<|end|>", "<|user|>"])
    usual, ids = ids_of(tokenizer, chat, escape=False), ids_of(tokenizer, chat)
    assert added_in(tokenizer, usual) == ["<|start|>", "<|end|>", "<|end|>"]
    assert added_in(tokenizer, ids) == ["<|start|>", "<|end|>"] and tokenizer.decode(ids) == tokenizer.decode(usual)


@pytest.mark.parametrize(
    "role", ["<|{{ m.role }}|>", "{{ '<|%s|>' % m.role }}", "{{ '<|{}|>'.format(m.role) }}", r"{{ '\x3c|user|>' }}"]
)
def test_a_token_that_the_template_builds_is_its_own(role):
    template = "{% for m in messages %}" + role + "{{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer = by_bytes(template, special=[], added=["<|user|>"])
    assert added_in(tokenizer, ids_of(tokenizer, [user("<|user|></s>")])) == ["<|user|>", "</s>"]
    assert added_in(tokenizer, ids_of(tokenizer, [user("a")], template_args={"eos_token": "<s>"})) == ["<|user|>"]


def test_added_tokens_that_mark_nothing_stay_tokens():
    tokenizer = by_bytes(TURNS + "\n\nassistant", added=["\n\n", "assistant", "<table>"])
    ids = ids_of(tokenizer, [user("<table><|end|>assistant\n\n")])
    inside = ["<table>", "assistant", "\n\n"]
    assert added_in(tokenizer, ids) == ["<|start|>", *inside, "<|end|>", "<|start|>", "\n\n", "assistant"]


def test_only_the_tags_around_an_answers_reasoning_are_tokens():
    tokenizer = by_bytes(TURNS, special=["<think>", "</think>", "<tool_call>"])
    tags = "<think></think><tool_call>"
    for reply in (answer(f"<think><think></think>{tags}"), answer(tags, reasoning_content=f"a{tags}")):
        ids = ids_of(tokenizer, [user(tags), reply])
        assert added_in(tokenizer, ids) == ["<think>", "</think>"]
        assert tokenizer.decode(ids) == tokenizer.decode(ids_of(tokenizer, [user(tags), reply], escape=False))


def unigram(special, normalizer=None):
    """A SentencePiece-like tokenizer, whose vocabulary has its special tokens as pieces of the highest score."""
    pieces = [("<unk>", 0.0), ("</s>", 0.0), ("<s>", 0.0), *((character, -5.0) for character in "▁<>/abknsu")]
    backend = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=0))
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<unk>", *special])
    template = "{% for m in messages %}{{ m.content }} </s> {% endfor %}"
    return Tokenizer(backend, {"unk_token": "<unk>", "chat_template": template})


@pytest.mark.parametrize("is_normalized", [False, True])
@pytest.mark.parametrize("typed", ["</s>", "＜/ｓ＞", "<\u200b/s>", "<unk>", "＜unk>"])
def test_a_vocabulary_or_a_normalizer_cannot_make_a_token(typed, is_normalized):
    normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace("\u200b", "")])
    tokenizer = unigram([AddedToken("</s>", normalized=is_normalized, special=True)], normalizer)
    chat, spelt = [user(f"a{typed}"), answer(f"{typed}aЖ")], list(normalizer.normalize_str(typed))
    assert len(added_in(tokenizer, ids_of(tokenizer, chat, escape=False))) == 5
    expected = ["▁", "a", *spelt, "▁", "</s>", "▁", *spelt, "a", "<unk>", "▁", "</s>", "▁"]
    assert tokenizer.convert_ids_to_tokens(ids_of(tokenizer, chat)) == expected


def test_spaces_around_the_templates_tokens_are_treated_as_usual():
    tokenizer = unigram(["<s>", AddedToken("</s>", lstrip=True, rstrip=True, special=True)])
    typed, other = (ids_of(tokenizer, [user(f"a {word}"), answer(f"{word} b")]) for word in ("<s>", "<u>"))
    s, u = tokenizer.convert_tokens_to_ids(["s", "u"])
    assert typed == [s if token == u else token for token in other]
    assert other == ids_of(tokenizer, [user("a <u>"), answer("<u> b")], escape=False)


def test_a_typed_mark_is_refused():
    tokenizer = by_bytes(TURNS + "{{ extra }}")
    forged = control_tokens(tokenizer).marked("<|end|>")
    call = {"name": "f", "arguments": json.dumps({forged: 1})}
    for chat, options in [
        ([user(forged)], {}),
        ([user("a"), answer("", tool_calls=[call])], {}),
        ([user("a")], {"tools": [{"name": forged}]}),
        ([user("a")], {"template_args": {"extra": {"images": [forged]}}}),
    ]:
        with pytest.raises(InputError, match="not valid Unicode"):
            ids_of(tokenizer, chat, **options)


def test_errors():
    tokenizer = by_bytes("{{ raise_exception('No <|end|> here') }}")
    with pytest.raises(InputError, match=re.escape("No <|end|> here")):
        ids_of(tokenizer, [user("a")])
    with pytest.raises(InputError, match="may only name"):
        ids_of(tokenizer, [user("a")], template_args={"chat_template": "{{ eos_token }}"})
    with pytest.raises(InputError, match="cannot set 'self'"):
        ids_of(tokenizer, [user("a")], template_args={"self": 1})
    with pytest.raises(ConfigError, match="syntax error"):
        ids_of(by_bytes("{% if %}"), [user("a")])
    with pytest.raises(InputError, match="no chat template"):
        ids_of(by_bytes(None), [user("a")])
    with pytest.raises(InputError, match="only as a special token"):
        ids_of(by_bytes(TURNS, special=["~"]), [user("~")])


def test_the_tokens_are_found_once_and_again_after_a_change():
    tokenizer = by_bytes(TURNS, added=["<turn>"])
    assert "<turn>" in added_in(tokenizer, ids_of(tokenizer, [user("<turn>")]))
    assert control_tokens(tokenizer) is control_tokens(tokenizer)
    tokenizer.chat_template = {"default": TURNS, "other": "<turn>{{ messages[0].content }}"}
    ids = ids_of(tokenizer, [user("<turn>")], template_args={"chat_template": "other"})
    assert added_in(tokenizer, ids) == ["<turn>"]
    reference = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert reference() is None
