"""Samples with a loss mask: where a long one is cut, which side of a split it lands on, and how rows are packed."""

import json
import pickle
import random
import tracemalloc
from unittest import mock

import numpy as np
import pytest

from sat.data_utils import collate, language_samples, packing
from sat.data_utils.packing import best_fit_decreasing, split_row
from sat.data_utils.storage import arrays
from sat.tokenization import Tokenizer
from support import byte_tokenizer

END = 256


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("SAT_HOME", str(tmp_path / ".home"))
    monkeypatch.chdir(tmp_path)


def samples(records, **options):
    with open("a.jsonl", "w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return language_samples("a.jsonl", **{"seq_length": 16, "vocab_size": 90_000, "eos_token_id": END} | options)


def chat(*lengths, first=1000):
    """Token ids that count up from `first`, in turns of these lengths. Every second turn is an answer."""
    is_answer = [turn % 2 for turn, length in enumerate(lengths) for _ in range(length)]
    ids = list(range(first, first + len(is_answer)))
    return {"input_ids": ids, "labels": [id_ if learnt else -100 for id_, learnt in zip(ids, is_answer, strict=True)]}


def spans(dataset):
    """For each sample of one `chat`: the positions at which it starts and stops, and those that it learns."""
    return [
        (s["input_ids"][0] - 1000, s["input_ids"][-1] - 999, (s["labels"][s["labels"] != -100] - 1000).tolist())
        for s in dataset
    ]


def test_an_answer_is_learnt_after_as_much_of_its_prompt_as_fits():
    tokenizer = byte_tokenizer()
    dataset = samples([{"prompt": "0123456789abcdef", "response": " yes"}], tokenizer=tokenizer)
    [sample] = dataset
    assert sample["input_ids"].tolist() == [*tokenizer.encode("56789abcdef yes"), END]
    assert sample["labels"].tolist() == [-100] * 11 + [*tokenizer.encode(" yes"), END]
    assert "cut the start off the prompt of 1 answer (first: a.jsonl, line 1)" in dataset.describe()


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ((4, 3, 4, 2, 3), [(0, 16, [4, 5, 6, 11, 12])]),
        ((4, 3, 4, 2, 9), [(0, 13, [4, 5, 6, 11, 12])]),
        ((4, 3, 8, 2, 1, 2), [(0, 7, [4, 5, 6]), (1, 17, [15, 16]), (4, 20, [18, 19])]),
        ((20, 12), [(16, 32, [*range(20, 32)])]),
        ((20, 13), [(12, 28, [*range(20, 28)])]),
        ((3, 40, 2, 1), [(0, 16, [*range(3, 16)]), (30, 46, [45])]),
        ((0, 20), [(0, 16, [*range(16)]), (16, 20, [*range(16, 20)])]),
    ],
    ids=["fits", "long tail", "many turns", "long answer", "too long answer", "answer after a cut one", "no prompt"],
)
def test_where_a_long_chat_is_cut(turns, expected):
    assert spans(samples([chat(*turns)])) == expected


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.quick_cases(8)
def test_no_token_is_learnt_twice_and_every_answer_is_begun_after_its_prompt(seed):
    rng = random.Random(seed)
    record, length = chat(*(rng.choice([1, 2, 5, 30]) for _ in range(rng.randint(2, 9)))), rng.randint(2, 24)
    dataset = samples([record], seq_length=length, stride=rng.randint(1, length))
    wanted = [at for at, label in enumerate(record["labels"]) if label != -100]
    learnt = [at for _, _, own in spans(dataset) for at in own]
    assert learnt == sorted(set(learnt)) and set(learnt) <= set(wanted)
    assert {at for at in wanted if at - 1 not in wanted} <= set(learnt)
    for sample, (start, stop, own) in zip(dataset, spans(dataset), strict=True):
        assert sample["input_ids"].tolist() == record["input_ids"][start:stop]
        assert start < own[0] and own[0] - 1 not in wanted and (start == 0 or stop - start == length)
    unfinished = sum(at + 1 not in wanted and at not in learnt for at in wanted)
    assert unfinished == sum(each.times for each in dataset.omissions() if "the end off" in each.what)


def test_a_cut_sample_keeps_the_start_token():
    tokenizer, record = Tokenizer(byte_tokenizer().backend, {"bos_token": "<|endoftext|>"}), chat(20, 2)
    assert samples([record], tokenizer=tokenizer)[0]["input_ids"][:2].tolist() == [1006, 1007]
    record["input_ids"][0] = END
    assert samples([record], tokenizer=tokenizer)[0]["input_ids"][:2].tolist() == [END, 1007]


@pytest.mark.parametrize("packing", [False, True])
def test_what_was_cut_or_left_out_is_counted_with_its_places(packing):
    records = [chat(2, 2), chat(5), *[chat(20, 2)] * 7, chat(2, 40), {"input_ids": [], "labels": []}, chat(1, 1)]
    dataset = samples(records, packing=packing)
    assert [(each.times, [place.split()[-1] for place in each.places]) for each in dataset.omissions()] == [
        (7, ["3", "4", "5", "6", "7"]),
        (1, ["10"]),
        (2, ["2", "11"]),
    ]
    assert dataset.places(0) == ["a.jsonl, line 1", "a.jsonl, line 12"][: 1 + packing]


@pytest.mark.parametrize("percent", [1, 25, 50, 75, 99])
def test_the_samples_of_one_conversation_stay_on_one_side_of_a_split(percent):
    # This template shows only the last question, so each answer needs a sample of its own.
    template = "{% for m in messages[-1 if add_generation_prompt else -2:] %}{{ m.content }}:{% endfor %}"
    tokenizer = Tokenizer(byte_tokenizer().backend, {"chat_template": template})
    exchange = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    records = [{"messages": exchange * count} for count in (3, 1, 4, 2)]
    sides = [samples(records, tokenizer=tokenizer, share=share) for share in ((0, percent / 100), (percent / 100, 1))]
    first, second = ({side.places(index)[0] for index in range(len(side))} for side in sides)
    assert sum(map(len, sides)) == 10 and not first & second


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.quick_cases(3)
def test_packed_rows_hold_exactly_the_unpacked_samples(seed, monkeypatch):
    monkeypatch.setattr(packing, "_BLOCK", 16)
    rng = random.Random(seed)
    chats = [chat(*rng.choices([1, 2, 3, 14], k=rng.choice([2, 4])), first=1000 * n) for n in range(1, 50)]
    texts = [{"input_ids": record["input_ids"]} for record in chats]
    for records, option in ((chats, "packing"), (texts, "isolate_documents")):
        rows = pickle.loads(pickle.dumps(samples(records, **{option: True})))
        unpacked = samples(records, packing=False)
        found = [(s["input_ids"].tolist(), s["labels"].tolist()) for row in rows for s in split_row(row)]
        assert sorted(found) == sorted((s["input_ids"].tolist(), [-100, *s["labels"][1:]]) for s in unpacked)
        assert max(len(row["input_ids"]) for row in rows) <= 16 and len(rows) < len(unpacked)
        assert rows.fill == sum(len(ids) for ids, _ in found) / (16 * len(rows))
        assert rows.fingerprint != unpacked.fingerprint


def test_best_fit_leaves_little_of_a_row_empty():
    assert best_fit_decreasing([2, 7, 5, 3, 4, 1], 8) == [[0, 4], [1, 5], [2, 3]]
    lengths = np.random.default_rng(0).lognormal(5, 1, 1 << 14).clip(2, 1024).astype(int).tolist()
    assert sum(lengths) / (1024 * len(best_fit_decreasing(lengths, 1024))) > 0.999


def test_a_batch_of_packed_rows_numbers_their_documents():
    rows = samples([chat(2, 1), chat(1, 1), chat(1, 3)], seq_length=5, packing=True)
    batch = collate([*rows, samples([chat(1, 1)])[0]], 0)
    assert batch["document_ids"].tolist() == [[0, 0, 0, 1, 1], [0, 0, 0, 0, 1], [0, 0, 1, 1, 1]]
    assert batch["attention_mask"].sum(1).tolist() == [5, 4, 2]


def test_opening_chats_leaves_their_tokens_out_of_memory():
    with mock.patch("sat.data_utils.storage.arrays._map", side_effect=arrays._map) as mapping:
        rows = [{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}] * 8
        assert len(language_samples(rows, seq_length=6, vocab_size=9, packing=True)) == 4
    mapped = {call.args[0].name for call in mapping.call_args_list}
    assert mapped and not mapped & {"tokens", "marks"}


@pytest.mark.slow
def test_the_memory_of_packing_does_not_grow_with_the_data():
    def peak(count):
        np.save(f"{count}.npy", np.ones((count, 4), np.uint8))
        tracemalloc.start()
        rows = language_samples(f"{count}.npy", seq_length=16, vocab_size=9, isolate_documents=True)
        assert len(rows) == count // 4
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(560_000) < 1.2 * peak(140_000)
