"""Each way of spreading a run over real processes gives one process's losses, gradient norms and weights."""

import contextlib
import functools
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from spread_runs import assert_alike, assert_resumed_bit_for_bit, launcher, marked, one_process_runs

import sat
from ranks.training import REFUSED, RUNS, SWITCHES, alone, train
from runs import MODEL, figures, weights, write_chats, write_photos, write_preferences, write_ragged
from sat.model import BertModel, LLaMAModel, T5Model
from support import byte_tokenizer, close, tiny
from tool_policy import write_caller

CASES = {name: (ranks, settings) for ranks, runs in RUNS.items() for name, settings in runs.items()}
#: One of each layout. The others are slow.
QUICK = ("ddp+", "zero1-poisoned", "zero2-offload+", "zero3-dora", "tensor", "pipeline+", "tensor-mae+", "ppo-ddp+")
QUICK += ("pipeline-to-ddp",)
cases = functools.partial(marked, QUICK)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    write_ragged(folder / "ragged.jsonl")
    write_chats(folder / "chats.jsonl")
    tiny(**{key: value for key, value in MODEL.items() if key != "model_class"}).save_pretrained(folder / "base")
    encoder = tiny(BertModel, vocab_size=257, task_head="sequence_classification")
    encoder.tokenizer = byte_tokenizer()
    encoder.save_pretrained(folder / "encoder")
    rows = [f"{'ab'[i % 2] * (1 + i % 7)}{i}\t{i % 2}\n" for i in range(42)]
    (folder / "labelled.tsv").write_text("text\tlabel\n" + "".join(rows))
    write_photos(folder / "photos", broken=True)
    t5 = tiny(T5Model, vocab_size=257, eos_token_id=256)
    t5.tokenizer = byte_tokenizer()
    t5.save_pretrained(folder / "t5")
    answers = [{"prompt": "p" * (i % 5) + str(i), "response": "ab"[i % 2] * (1 + i % 7)} for i in range(31)]
    (folder / "answers.jsonl").write_text("".join(json.dumps(record) + "\n" for record in answers))
    write_preferences(folder)
    teacher = tiny(LLaMAModel, vocab_size=1021, hidden_size=24, num_layers=3)
    teacher.tokenizer = byte_tokenizer()
    teacher.save_pretrained(folder / "teacher")
    write_rewritten_pairs(folder)
    write_caller(folder)
    return folder


def write_rewritten_pairs(folder):
    """A policy whose template marks only the last answer, and pairs whose sides have one to three turns."""
    model = sat.AutoModel.from_pretrained(folder / "policy")[0]
    mark = "{{ '!' if loop.last and m.role == 'assistant' }}"
    model.tokenizer.chat_template = "{% for m in messages %}" + mark + "{{ m.content }}<|endoftext|>{% endfor %}"
    model.save_pretrained(folder / "rewriter")

    def side(letter, turns):
        return ([{"role": "assistant", "content": letter}, {"role": "user", "content": "?"}] * turns)[:-1]

    pairs = [{"prompt": str(n), "chosen": side("a", 1 + n % 3), "rejected": side("b", 1 + n // 9)} for n in range(27)]
    (folder / "turns.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


@pytest.fixture(scope="module")
def spread_run(folder, request):
    return launcher("training.py", folder, request)


@pytest.fixture(scope="module")
def plain_run(folder):
    return one_process_runs(folder, alone)


# Each rank draws its own attention dropout.
@pytest.mark.parametrize("name", cases(name for name in CASES if name != "tensor-dropout+"))
def test_a_layout_matches_one_process(name, spread_run, plain_run):
    ranks, settings = CASES[name]
    run, plain = spread_run(name, ranks), plain_run(settings)
    is_half = settings.get("bf16") or settings.get("fp16")
    # PPO's KL and policy loss are small differences of log-probabilities, which half precision blurs.
    floor = 2 if is_half and settings.get("task") == "ppo" else 0.1
    assert_alike(run, plain, 4e-2 if is_half else 2e-4 if "half-moment" in name else 2e-5, floor)
    last = figures(run)[-1]
    assert ("skipped_samples" in last or "val_skipped_samples" in last) == ("photos" in str(settings))
    for picture in (plain / "reconstructions").glob("*"):
        pixels = [np.asarray(Image.open(place / "reconstructions" / picture.name), int) for place in (run, plain)]
        assert abs(pixels[0] - pixels[1]).max() <= 1
    assert (last.get("skipped", 0) > 0) == ("poison" in str(settings)) and (last.get("overflows", 0) > 0) == (
        "fp16" in name
    )


@pytest.mark.parametrize("name", cases(name for name in CASES if name.startswith("packed")))
def test_packed_chats_train_as_unpacked_ones_in_one_process(name, spread_run, plain_run):
    run, plain = spread_run(name, 2), plain_run(CASES[name][1] | {"packing": False, "batch_size": 3})
    for line, expected in zip(figures(run), figures(plain), strict=True):
        assert line | {"samples": 3 * line["samples"]} == pytest.approx(expected, rel=2e-5)
    close(weights(run), weights(plain))
    assert ("is unpacked" in "".join(path.read_text() for path in (run / "logs").iterdir())) == ("leaking" in name)


@pytest.mark.parametrize("name", cases(name for name in CASES if name.endswith("+")))
def test_a_layout_resumes_bit_for_bit(name, spread_run):
    assert_resumed_bit_for_bit(spread_run(name, CASES[name][0]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zero3-classify", "reward-zero3", "dpo-ddp+", "own-task-zero3", "ppo-zero3+"])
def test_a_tasks_metrics_do_not_depend_on_the_micro_batch(name, folder, plain_run):
    settings = CASES[name][1]
    sizes = {"batch_size": 8, "gradient_accumulation_steps": 1}
    if "ptx_data" in settings:
        sizes["ptx_batch_size"] = 8
    with contextlib.chdir(folder):
        train(alone(settings) | sizes | {"save": f"{name}-at-once"})
    assert_alike(folder / f"{name}-at-once", plain_run(settings), 1e-4)


@pytest.mark.parametrize("name", cases(SWITCHES))
def test_a_run_resumes_in_another_layout(name, spread_run, plain_run):
    assert_alike(spread_run(name, 2), plain_run(SWITCHES[name][0]), 2e-5)


@pytest.mark.parametrize("name", cases(REFUSED))
def test_zero_refuses_ranks_that_it_would_mix_up(name, spread_run):
    spread_run(name)


@pytest.mark.parametrize("name", cases(["tensor-dropout+"]))
def test_dropout_leaves_whole_tensors_equal_across_ranks_and_shards_unequal(name, spread_run):
    run = spread_run(name, 2)
    first, second = (load_file(run / f"4/mp_rank_0{rank}_model_states.safetensors") for rank in range(2))
    divided = json.loads((run / "4/manifest.json").read_text())["specs"]
    assert {key for key in first if not torch.equal(first[key], second[key])} == divided.keys() & first.keys()


@pytest.mark.parametrize("name", cases(["pipeline-tensor-data-zero1+"]))
def test_one_process_resumes_what_eight_began(name, folder, spread_run, plain_run):
    run = shutil.copytree(spread_run(name, 8).with_name(f"{name}resumed"), folder / "finished-alone")
    (run / "latest").write_text("2")
    sat.train(alone({}) | {"save": run})
    assert_alike(run, plain_run({}), 2e-5)
