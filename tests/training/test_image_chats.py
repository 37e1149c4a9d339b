"""Training and evaluating on chats with images: the samples against transformers' processor, and whole runs."""

import json
import pickle
import shutil

import peft
import pyarrow
import pyarrow.parquet
import pytest
import torch

import image_chats
import sat
from image_chats import (
    END,
    IMAGE,
    START,
    TEMPLATES,
    data_url,
    message,
    picture,
    png,
    their_inputs,
    their_model,
    user,
    write_chats,
    write_records,
)
from runs import figures, weights
from sat import AutoModel
from sat.cli import main
from sat.data_utils import collate, language_samples
from sat.errors import ConfigError, DataError, InputError
from sat.evaluation import evaluate
from sat.generation import GenerationOptions
from sat.generation.chats import encode_chats
from sat.images import ImageProcessor
from sat.model.image_tokens import image_input_of
from sat.model.mixins import RecomputeMixin
from sat.training import Callback
from support import close, gradients

A, B = picture(0), picture(1)
ANSWER = message("assistant", "Yes")
LORA = {"lora": {"class": "LoraMixin", "r": 2, "lora_alpha": 8}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("image-chats")
    return lambda family="idefics3": image_chats.saved(family, root)


@pytest.fixture
def model(folder):
    return AutoModel.from_pretrained(folder())[0]


@pytest.fixture
def config(folder, tmp_path):
    data = write_chats(tmp_path / "data")[0]
    run = {"train_iters": 4, "batch_size": 2, "lr": 1e-2, "log_interval": 1, "tensorboard": False, "device": "cpu"}
    return {"model": str(folder()), "mixins": LORA, "train_data": data, "save": str(tmp_path / "run")} | run


def samples_of(model, source, seq_length=200, **options):
    sizes = {"seq_length": seq_length, "vocab_size": model.config.vocab_size}
    return language_samples(source, tokenizer=model.tokenizer, image_input=image_input_of(model), **sizes, **options)


def batch_of(samples):
    return collate([samples[index] for index in range(len(samples))], 0)


@pytest.mark.parametrize("family", TEMPLATES)
def test_the_samples_and_their_loss_are_those_of_transformers(family, folder, tmp_path):
    model, (source, chats) = AutoModel.from_pretrained(folder(family))[0], write_chats(tmp_path, 3)
    samples, theirs, total, count = samples_of(model, source), their_model(folder(family)), 0, 0
    for sample, chat in zip(pickle.loads(pickle.dumps(samples)), chats, strict=True):
        batch, inputs = collate([sample], 0), their_inputs(folder(family), [chat], add_generation_prompt=False)
        assert torch.equal(batch["input_ids"], inputs["input_ids"])
        if "pixel_values" in inputs:
            assert torch.equal(batch["image"], inputs["pixel_values"].flatten(0, -4))
        learnt = batch["labels"][batch["labels"] != -100]
        assert model.tokenizer.decode(learnt) == chat[1]["content"][0]["text"] + "</s>"
        total, count = total + theirs(**inputs, labels=batch["labels"]).loss * len(learnt), count + len(learnt)
    close(model.loss(**batch_of(samples)), total / count, 1e-4)
    close(evaluate(model, source).loss, (total / count).item(), 1e-4)


def test_every_form_of_a_record_gives_the_same_sample(model, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    A.save(tmp_path / "data/a.png")
    B.save(tmp_path / "data/b.png")
    names, plain = ["a.png", "b.png"], [{"role": "user", "content": "Hm?"}, {"role": "assistant", "content": "Yes"}]
    urls = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in (A, B)]
    records = [
        {"messages": [user(None, None, "Hm?"), ANSWER], "images": names},
        {"messages": plain, "images": [str(tmp_path / "data" / name) for name in names]},
        {"messages": [{"role": "user", "content": [*urls, {"type": "text", "text": "Hm?"}]}, ANSWER]},
        {"messages": [plain[0] | {"images": names}, plain[1]]},
        {"prompt": "Hm?", "completion": "Yes", "images": names},
        {"prompt": [user(None, None, "Hm?")], "completion": [ANSWER], "images": names},
        {
            "conversations": [{"from": "human", "value": "<image>\n<image>\nHm?"}, {"from": "gpt", "value": "Yes"}],
            "image": names,
        },
    ]
    stored = [{"bytes": png(A), "path": "gone.png"}, {"bytes": None, "path": "b.png"}]
    table = pyarrow.Table.from_pylist([records[0] | {"images": stored}])
    pyarrow.parquet.write_table(table, tmp_path / "data/a.parquet")
    (tmp_path / "data/a.csv").write_text('prompt,response,images\nHm?,Yes,"[""a.png"", ""b.png""]"\n')
    monkeypatch.chdir(tmp_path)
    sources = [write_records(tmp_path / "data/a.jsonl", records), "data/a.parquet", "data/a.csv"]
    sources += [[{"messages": [user(A, png(B), "Hm?"), ANSWER]}], [{"messages": plain, "images": ["data/a.png", B]}]]
    first, *others = (collate([sample], 0) for source in sources for sample in samples_of(model, source))
    assert len(others) == len(records) + 3 and torch.equal(first["image"], model.image_processor([A, B])["image"])
    for other in others:
        close(other, first, 0)


def test_a_dataset_with_a_column_of_images_is_read(model):
    datasets = pytest.importorskip("datasets")
    rows = {"messages": [[user(None, "Hm?"), ANSWER]], "images": [[A]]}
    close(batch_of(samples_of(model, datasets.Dataset.from_dict(rows)))["image"], model.image_processor(A)["image"], 0)


def test_each_turn_is_learnt_after_the_prompt_that_generation_gives_it(model):
    chat = [user("Is <image> a tag?", A), message("assistant", "<image> is."), user(B), ANSWER, user(A, "Unanswered")]
    [sample] = samples_of(model, [{"messages": chat}], 400)
    starts = [i for i, label in enumerate(sample["labels"]) if label != -100 and sample["labels"][i - 1] == -100]
    prompts = encode_chats(model.make_stepper(), [chat[:1], chat[:3]], GenerationOptions())
    assert [sample["input_ids"][:start].tolist() for start in starts] == [prompt.ids for prompt in prompts]
    assert IMAGE not in sample["labels"] and len(sample["images"]) == 2
    assert model.tokenizer.decode(sample["labels"][sample["labels"] != -100]) == "<image> is.</s>Yes</s>"


@pytest.mark.parametrize("family", TEMPLATES)
@pytest.mark.parametrize("task", ["dpo", "reward", "ppo"])
def test_preference_tuning_reads_the_prompt_that_transformers_processor_gives(family, task, config, folder, tmp_path):
    seen = []

    def note(_, inputs):
        seen.append(inputs[0][0].tolist())

    model = AutoModel.from_pretrained(folder(family))[0]
    model.transformer.word_embeddings.register_forward_pre_hook(note)
    pair = {"prompt": [user("Hm?")], "chosen": [ANSWER], "rejected": [message("assistant", "No")]}
    run = config | {"task": task, "train_iters": 1, "batch_size": 1, "model": None}
    run["train_data"] = write_records(tmp_path / "pairs.jsonl", [pair])
    if task == "ppo":
        sat.train(run | {"max_new_tokens": 2, "num_rollouts": 2}, model, lambda _, texts: [1.0] * len(texts))
    else:
        sat.train(run, model)
    prompt = their_inputs(folder(family), [pair["prompt"]])["input_ids"][0].tolist()
    assert prompt[0] == START and any(ids[: len(prompt)] == prompt for ids in seen)


def test_a_model_for_text_refuses_pixels(published):
    model = AutoModel.from_pretrained(published("qwen3"))[0]
    with pytest.raises(InputError, match="reads only text"):
        model(torch.tensor([[5, 6]]), pixel_values=torch.zeros(1, 3, 12, 12))


def test_at_no_length_is_an_image_cut_or_an_answer_learnt_without_its_images(model):
    chat = [user("A long start. ", A, "Well?"), message("assistant", "a" * 20), user(B), message("assistant", "b" * 9)]
    records, outcomes = [{"messages": chat}, {"messages": [user("Hi"), ANSWER]}], set()
    for length in range(40, 170, 7):
        samples = samples_of(model, records, length)
        for sample in list(samples)[:-1]:
            learnt, batch = model.tokenizer.decode(sample["labels"][sample["labels"] != -100]), collate([sample], 0)
            assert len(sample["input_ids"]) <= length and sample["input_ids"][0] == START
            assert torch.equal(batch["image"], model.image_processor([A, B] if "b" in learnt else [A])["image"])
            assert int((batch["input_ids"] == IMAGE).sum()) == int(batch["image_mask"].sum()) == 4 * len(batch["image"])
        outcomes |= {omission.what for omission in samples.omissions()}
    assert {f"left out {n} whose images do not fit into seq_length" for n in ("1 answer", "2 answers")} < outcomes
    assert END in sample["labels"] and not samples.omissions()
    with pytest.raises(DataError, match=r"its images take all of seq_length, 30: those of .*row 0"):
        samples_of(model, records[:1], 30)
    with pytest.raises(DataError, match=r"row 0.*an answer and the images before it"):
        evaluate(model, records, window=60)


def test_packing_and_recomputing_the_tower_change_no_gradient(model, tmp_path):
    source, calls = write_chats(tmp_path)[0], []
    packed, padded = (batch_of(samples_of(model, source, packing=packing)) for packing in (True, False))
    assert len(packed["input_ids"]) < len(padded["input_ids"]) / 2
    expected = gradients(model, model.loss(**padded))
    model.add_mixin("recompute", RecomputeMixin())
    model.get_mixin("vision").tower.transformer.layers[0].attention.register_forward_pre_hook(
        lambda *_: calls.append(1)
    )
    close(gradients(model, model.loss(**packed)), expected, 1e-4)
    assert len(calls) == 2


def test_images_are_decoded_only_for_a_batch_and_a_changed_one_is_noticed(model, tmp_path, monkeypatch):
    source = write_chats(tmp_path / "data", 1)[0]
    with monkeypatch.context() as patch:
        patch.delattr(ImageProcessor, "__call__")
        before = samples_of(model, source)
        assert before[0]["images"][0].name == str(tmp_path / "data/photos/0-0.png")
    shutil.copytree(tmp_path / "data", tmp_path / "moved")
    assert samples_of(model, tmp_path / "moved/chats.jsonl").fingerprint == before.fingerprint
    for image in (picture(3), B):  # of the same size, and of another
        image.save(tmp_path / "data/photos/0-0.png")
        for data in (source, [{"messages": [user(image, "Hm?"), ANSWER]}]):
            after = samples_of(model, data)
            assert after.fingerprint != before.fingerprint
            assert torch.equal(batch_of(after)["image"], model.image_processor(image)["image"])
            model.loss(**batch_of(after))


@pytest.mark.parametrize(
    ("record", "error"),
    [
        ({"messages": [user(None, "Hm?"), ANSWER]}, "places for 1 image, but 'images' holds 0"),
        ({"prompt": "<image>", "response": "Yes", "images": ["a.png"] * 2}, "places for 1 image, but 'images' holds 2"),
        ({"messages": [user(None) | {"images": ["a.png"]}, ANSWER], "images": ["a.png"] * 2}, "places for 1 image"),
        ({"prompt": "Hm?", "response": "Yes", "image": "gone.png"}, "gone.png does not exist"),
        ({"prompt": "Hm?", "response": "Yes", "image": "https://a.invalid/a.png"}, "is a URL"),
        ({"prompt": "Hm?", "response": "Yes", "image": "bad.jsonl"}, "is not an image"),
        ({"prompt": "Hm?", "response": "Yes", "image": 7}, "but got int"),
        ({"prompt": "Hm?", "response": "Yes", "image": "cut.png"}, "cut short"),
        ({"prompt": "Hm?", "response": "Yes", "video": "a.mp4"}, "only text and images"),
        ({"text": "A caption", "image": "a.png"}, "an image beside plain text"),
        ({"input_ids": [1, 2, 3], "image": "a.png"}, "an image beside plain text or token ids"),
        ({"messages": [user("Hm?"), ANSWER], "image_path": "a.png"}, "'image_path' holds an image"),
        ({"prompt": "Hm?", "response": "Yes", "photos": [{"path": "a", "bytes": None}]}, "'photos' holds an image"),
    ],
)
def test_a_wrong_record_is_refused_by_its_line(model, record, error, tmp_path):
    (tmp_path / "cut.png").write_bytes(png(A)[:200])
    with pytest.raises(DataError, match=f"bad.jsonl, line 1.*{error}"):
        batch_of(samples_of(model, write_records(tmp_path / "bad.jsonl", [record])))


def test_a_file_name_in_the_text_or_beside_a_shown_image_is_no_unread_image(model, tmp_path):
    A.save(tmp_path / "a.png")
    records = [{"system": "", "prompt": "Name a file", "response": "b.png"}]
    records += [{"prompt": "Hm?", "response": "Yes", "image": "a.png", "source": "b.png"}]
    assert len(samples_of(model, write_records(tmp_path / "good.jsonl", records))) == 2


def test_a_model_for_text_refuses_data_with_images(model, tmp_path):
    with pytest.raises(DataError, match="line 1: the record has 'images', but this model or task reads only text"):
        language_samples(write_chats(tmp_path)[0], seq_length=99, vocab_size=270, tokenizer=model.tokenizer)


@pytest.mark.parametrize("changes", [{}, {"packing": True, "seq_length": 150, "num_workers": 1}])
@pytest.mark.quick_cases(1)
def test_a_resumed_run_equals_one_that_never_stopped(config, changes, tmp_path):
    class StopHalfway(Callback):
        def on_step_end(self, run):
            run.stop()

    config |= changes
    sat.train(config)
    again = config | {"save": str(tmp_path / "again")}
    sat.train(again, callbacks=[StopHalfway()])
    assert len(figures(tmp_path / "again")) < 4
    sat.train(again)
    assert figures(tmp_path / "again") == figures(tmp_path / "run")
    close(weights(tmp_path / "again"), weights(tmp_path / "run"), 0)
    picture(3).save(tmp_path / "data/photos/0-0.png")
    with pytest.raises(ConfigError, match="data"):
        sat.train(again | {"train_iters": 6})


def test_a_run_logs_the_loss_of_its_images_even_beside_text_that_holds_the_token(config, model, tmp_path):
    text = write_records(tmp_path / "text.jsonl", [{"input_ids": [5, IMAGE, IMAGE, 7]}])
    samples = [*samples_of(model, config["train_data"]), *samples_of(model, text)]
    sat.train(config | {"train_data": [config["train_data"], text], "batch_size": len(samples), "train_iters": 1})
    close(figures(tmp_path / "run")[0]["loss"], model.loss(**collate(samples, 0)).item(), 1e-4)


@pytest.mark.parametrize("family", TEMPLATES)
@pytest.mark.quick_cases(1)
def test_a_lora_trains_on_the_text_model_and_runs_in_transformers_and_peft(family, config, folder, tmp_path):
    changes = {"idefics3": {"do_image_splitting": False}, "llava": {"resample": 2}}[family]
    trained = sat.train(config | {"model": str(folder(family)), "image_processor": changes}).eval()
    names = [name for name, parameter in trained.named_parameters() if parameter.requires_grad]
    assert names and all(name.startswith("transformer.layers.") for name in names)
    run, merged, adapter = (str(tmp_path / name) for name in ("run", "merged", "adapter"))
    assert main(["export", run, merged, "--merge-lora"]) == main(["export", run, adapter, "--format", "peft"]) == 0

    chat = [user(A, "What?")]
    inputs = their_inputs(merged, [chat])
    assert encode_chats(trained.make_stepper(), [chat], GenerationOptions())[0].ids == inputs["input_ids"][0].tolist()
    expected = trained(inputs["input_ids"], **trained.image_processor(A))[0]
    for theirs in (their_model(merged), peft.PeftModel.from_pretrained(their_model(folder(family)), adapter)):
        close(theirs(**inputs).logits, expected, 2e-4)
    for saved in (run, merged, adapter):
        assert AutoModel.from_pretrained(saved)[0].generate(chat) == trained.generate(chat)


def test_a_lora_trains_on_a_base_that_stays_in_half_precision(config, folder, tmp_path):
    shutil.copytree(folder(), tmp_path / "half")
    their_model(folder()).bfloat16().save_pretrained(tmp_path / "half")
    config |= {"model": str(tmp_path / "half"), "train_iters": 1}
    seen = set()

    class NoteTypes(Callback):
        def on_step_end(self, state):
            seen.update(p.dtype for p in state.model.get_mixin("vision").parameters())

    sat.train(config | {"bf16": True}, callbacks=[NoteTypes()])
    assert seen == {torch.bfloat16}
    sat.train(config | {"save": str(tmp_path / "full")})
    close(figures(tmp_path / "run")[0]["loss"], figures(tmp_path / "full")[0]["loss"], 1e-2)


def test_sat_data_names_the_images_and_shortens_their_tokens(config, tmp_path, capsys):
    (tmp_path / "run.json").write_text(json.dumps(config | {"shuffle": False}))
    assert main(["data", str(tmp_path / "run.json"), "--samples", "1"]) == 0
    printed = capsys.readouterr().out
    assert f"image   {tmp_path}/data/photos/0-0.png" in printed and printed.count("<image>(x4)") == 5
    assert 'TRAINED "It is 0</s>"' in printed
