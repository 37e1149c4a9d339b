"""Generation from chats with images, against transformers' models and processors."""

import io
import json
import shutil
import sys

import pytest
import torch

import image_chats
from image_chats import IMAGE, TEMPLATES, data_url, message, picture, png, their_inputs, their_model, user
from sat import AutoModel, BaseMixin, KVCache, non_conflict
from sat.cli import main
from sat.errors import InputError
from sat.generation import GenerationOptions
from sat.generation.chats import encode_chats
from sat.images import ImageProcessor
from sat.model.official.blocks import ImageTokensMixin
from support import byte_tokenizer, close, greedy, tiny

A, B, C = map(picture, range(3))
CHATS = [
    [user(A, "What is it?")],
    [user("Compare ", B, " with ", C), message("assistant", "Alike."), user(A, "And this?")],
    [user("Hello")],
    [user(picture(3), "What is it?")],  # the same ids as the first
]
SHORT = {"max_new_tokens": 6}
both = pytest.mark.parametrize("family", TEMPLATES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("image-chats")
    return lambda family="idefics3": image_chats.saved(family, root)


@pytest.fixture
def model(folder):
    return AutoModel.from_pretrained(folder())[0]


def prompt_of(model, chat):
    return encode_chats(model.make_stepper(), [chat], GenerationOptions())[0].ids


def tiles_seen(model):
    seen = []
    model.get_mixin("vision").tower.get_mixin("patch_embedding").proj.register_forward_hook(
        lambda _, inputs, output: seen.append(len(output))
    )
    return seen


@both
@pytest.mark.parametrize("beams", [1, 3])
def test_a_batch_of_chats_gets_the_ids_and_the_replies_of_transformers(family, beams, folder):
    model, inputs = AutoModel.from_pretrained(folder(family))[0], their_inputs(folder(family), CHATS)
    rows = zip(inputs["input_ids"], inputs["attention_mask"].bool(), strict=True)
    assert [prompt_of(model, chat) for chat in CHATS] == [ids[real].tolist() for ids, real in rows]

    options = SHORT | {"num_beams": beams}
    expected = their_model(folder(family)).generate(**inputs, **options, do_sample=False)
    assert torch.equal(model.generate(**inputs, **options), expected)
    replies = model.tokenizer.batch_decode(expected[:, -6:])
    assert model.generate(CHATS, **options) == model.generate(CHATS, **options, use_cache=False) == replies
    assert len(set(replies)) > 2


def test_the_features_of_the_prompts_give_the_logits_of_transformers_in_pieces_too(model, folder):
    inputs = their_inputs(folder(), CHATS)
    ids, real = inputs["input_ids"], inputs["attention_mask"].bool()
    expected = their_model(folder())(**inputs).logits[real]
    close(model(**inputs)[0][real], expected, 1e-4)
    keywords, cache = model.make_stepper().encode_images(ids, real, {"image": inputs["pixel_values"]}), KVCache()
    with torch.no_grad():
        ends = [*range(7, ids.size(1), 23), ids.size(1)]
        steps = [model(ids[:, cache.length : end], None, real[:, :end], kv_cache=cache, **keywords)[0] for end in ends]
    close(torch.cat(steps, 1)[real], expected, 1e-4)


def test_every_way_of_decoding_gives_each_row_its_own_images(model):
    alone = [model.generate(chat, **SHORT) for chat in CHATS]
    assert ["".join(pieces) for pieces in zip(*model.stream(CHATS, **SHORT), strict=True)] == alone
    assert model.generate(CHATS, **SHORT, draft="prompt") == model.generate(CHATS, **SHORT, draft=model) == alone
    stop = [int(model.generate(**their_ids(model, CHATS[row]), max_new_tokens=2)[0, -1]) for row in (0, 1)]
    assert model.generate(CHATS, **SHORT, stop=stop) == [model.generate(chat, **SHORT, stop=stop) for chat in CHATS]


@pytest.mark.slow
def test_the_compiled_step_follows_prompts_with_images(model, graphs):
    assert model.generate(CHATS, **SHORT, compile=True) == model.generate(CHATS, **SHORT) and graphs


def their_ids(model, chat):
    [prompt] = encode_chats(model.make_stepper(), [chat], GenerationOptions())
    return {"input_ids": torch.tensor([prompt.ids])} | model.image_processor(list(prompt.images))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}])
def test_the_tower_reads_each_tile_once(model, options):
    seen = tiles_seen(model)
    model.generate(CHATS, **SHORT, **options)
    assert sum(seen) == len(model.image_processor([A, B, C, A, picture(3)])["image"]) == 21


def test_an_image_token_that_the_model_writes_gets_no_features(model):
    class PreferImageToken(BaseMixin):
        @non_conflict
        def final_forward(self, hidden_states, old_impl, **kw_args):
            logits = old_impl(hidden_states, **kw_args)
            return logits.index_fill(-1, torch.tensor(IMAGE), 3.0)

    model.add_mixin("prefer", PreferImageToken())  # undeclared, so an uncached pass checks the steps
    inputs = their_ids(model, CHATS[0])
    mask = torch.nn.functional.pad(inputs["input_ids"] == IMAGE, (0, 8))
    result = model.generate(**inputs, max_new_tokens=8)
    assert IMAGE in result[0, -8:-1]
    logits = model(result, image=inputs["image"], image_mask=mask)[0]
    assert torch.equal(logits[0, -9:-1].argmax(-1), result[0, -8:])


def test_every_spelling_of_an_image_gives_the_same_reply(model, tmp_path):
    A.save(tmp_path / "a.png")
    url, text = data_url(A), {"type": "text", "text": "What is it?"}
    sources = (tmp_path / "a.png", str(tmp_path / "a.png"), png(A), bytearray(png(A)), url)
    parts = [{"type": "image", "image": source} for source in sources]
    parts += [{"type": "image", "path": str(tmp_path / "a.png")}, {"type": "image", "base64": url.partition(",")[2]}]
    parts += [
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "input_image", "image_url": url},
    ]
    chats = [[{"role": "user", "content": [part, text]}] for part in parts]
    chats.append([{"role": "user", "content": "What is it?", "images": [A]}])
    assert set(model.generate(chats, **SHORT)) == {model.generate(CHATS[0], **SHORT)}


@both
def test_a_typed_image_token_is_text(family, folder):
    model = AutoModel.from_pretrained(folder(family))[0]
    typed, other = (prompt_of(model, [user(f"Is <{word}> a tag?", A)]) for word in ("image", "imago"))
    e, o = (model.tokenizer.encode(letter, False)[0] for letter in "eo")
    assert [(a, b) for a, b in zip(typed, other, strict=True) if a != b] == [(e, o)]
    assert IMAGE not in prompt_of(model, [user("<ima", "ge>\ufdd0")])
    mixed = model.generate(["<image>", CHATS[0]], **SHORT)
    assert mixed == [model.generate("<image>", **SHORT), model.generate(CHATS[0], **SHORT)]


@both
def test_images_keep_their_tokens_when_special_tokens_are_escaped(family, folder):
    model = AutoModel.from_pretrained(folder(family))[0]
    chats, eos = [*CHATS, [user("Is <image> a tag?", A)]], model.tokenizer.eos_token
    escaping = GenerationOptions(escape_special_tokens=True)
    *prompts, typed = encode_chats(model.make_stepper(), [*chats, [user(f"Is {eos} a tag?", A)]], escaping)
    assert [prompt.ids for prompt in prompts] == [prompt_of(model, chat) for chat in chats]
    assert typed.ids.count(model.tokenizer.eos_token_id) == prompts[-1].ids.count(model.tokenizer.eos_token_id)


@pytest.mark.parametrize(
    ("chat", "message_part"),
    [
        ([user(b"no image")], "is not an image"),
        ([user(png(A)[:200])], "damaged or cut short"),
        ([user(None, "Hi")], "holds no image"),
        ([user(torch.zeros(3, 4, 4))], "but got Tensor"),
        (
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://a.invalid/a"}}]}],
            "is a URL",
        ),
        ([{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}], "only text and images"),
        ([user("Hi"), message("assistant", A), user("Hi")], "writes only text"),
        ([user(*[A] * 20)], "exceed the context length"),
    ],
)
def test_a_wrong_chat_is_refused(model, chat, message_part):
    with pytest.raises(InputError, match=message_part):
        model.stream(chat)


def test_wrong_pixels_are_refused(model):
    inputs = their_ids(model, CHATS[0])
    ids, image = inputs.values()
    for call in (model, model.generate):
        with pytest.raises(InputError, match=r"has 20 image tokens .* its 4 images or tiles fill 16"):
            call(ids, image=image[1:])
        with pytest.raises(InputError, match="goes into a message"):
            call(ids, image="a.png")
        with pytest.raises(InputError, match=r"tiles are \[8, 8\]"):
            call(ids, image=image[..., :8, :8])
        with pytest.raises(InputError, match="hides a part of a tile"):
            call(ids, image=image, pixel_attention_mask=torch.ones(5, 16, 16).tril())
    model.tokenizer.chat_template = "{{ messages[-1].content }}"
    with pytest.raises(InputError, match=r"writes 1 image tokens .* for 3 images"):
        model.generate(CHATS[1])


def test_a_model_for_text_refuses_an_image():
    model = tiny(vocab_size=257)
    model.tokenizer = byte_tokenizer()
    model.tokenizer.chat_template = TEMPLATES["idefics3"]
    for chat in (CHATS[0], [{"role": "user", "content": "Hi", "images": [A]}]):
        with pytest.raises(InputError, match="reads only text"):
            model.generate(chat)


def test_a_mixin_of_ones_own_lets_any_decoder_read_images():
    class MeanColour(ImageTokensMixin):
        cacheable = True

        def __init__(self, token_id, width):
            super().__init__(token_id, tokens_per_tile=1)
            self.linear = torch.nn.Linear(3, width)

        def encode(self, tiles):
            return self.linear(tiles.mean((2, 3)))[:, None] * 50

    model = tiny(vocab_size=258)
    model.tokenizer = byte_tokenizer().with_tokens(["<picture>"], special=True)
    model.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"  # it knows no images
    model.image_processor = ImageProcessor.for_size(4)
    model.add_mixin("colour", MeanColour(257, 32))
    ids = torch.tensor([model.tokenizer.encode("a<picture>b")])
    expected = greedy(model, ids, 6, **model.image_processor(A))[0, 3:]
    assert model.generate([user("a", A, "b")], **SHORT) == model.tokenizer.decode(expected)


def test_the_template_of_an_older_processor_wins_over_the_tokenizers(folder, tmp_path):
    shutil.copytree(folder("llava"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATES["llava"]}))
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text()) | {"chat_template": "{{ messages }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ids = prompt_of(AutoModel.from_pretrained(tmp_path)[0], CHATS[0])
    assert ids == their_inputs(tmp_path, CHATS[:1])["input_ids"][0].tolist()


def test_sat_chat_attaches_images_by_a_flag_and_by_a_command(model, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    A.save("a.png")
    B.save("b c.png")

    def chat(name, lines, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO("\n".join(lines).encode()))))
        return main(["chat", str(name), "--max-new-tokens", "6", *flags]), capsys.readouterr()

    turns = []
    for question in (user(A, "One"), user("Two"), user(B, B, "Three")):
        turns += [question, message("assistant", model.generate([*turns, question], **SHORT))]
    lines = ["One", "/image a.png", "/image", "Two", "/image 'b c.png'", "/image b c.png", "Three"]
    status, printed = chat(folder(), lines, "--image", "a.png")
    assert (status, printed.out) == (0, "".join(turn["content"][0]["text"] + "\n" for turn in turns[1::2]))

    status, printed = chat(folder(), ["/image none.png"])
    assert status and "none.png does not exist" in printed.err
    text_model = tiny(vocab_size=270)
    text_model.tokenizer = model.tokenizer
    text_model.save_pretrained("text")
    status, printed = chat("text", ["Hi"], "--image", "a.png")
    assert status and "reads only text" in printed.err


def test_the_samples_of_a_chat_share_one_pass_of_its_images(model):
    options = SHORT | {"temperature": 1.0, "seed": 1}
    seen = tiles_seen(model)
    expected = model.generate([chat for chat in CHATS[:3] for _ in range(2)], **options)
    repeated = sum(seen)
    assert model.generate(CHATS[:3], num_return_sequences=2, **options) == expected
    assert sum(seen) - repeated == repeated / 2
