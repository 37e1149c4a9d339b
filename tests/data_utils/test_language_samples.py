"""Packing, cutting and sharing, against plain lists; and text, prompts and the cache."""

import gzip
import itertools
import json
import os
import pickle
import random
import shutil
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sat.data_utils import language_samples, tokenizing
from sat.data_utils.storage import cache
from sat.errors import ConfigError, DataError
from support import byte_tokenizer

END = 256
TOKENIZER = byte_tokenizer()


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("SAT_HOME", str(tmp_path / ".home"))
    monkeypatch.chdir(tmp_path)


def jsonl(name, records):
    with open(name, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(r if isinstance(r, dict) else {"input_ids": r}) + "\n" for r in records)
    return name


def samples(source, **options):
    return language_samples(source, **{"seq_length": 200, "vocab_size": 9000, "tokenizer": TOKENIZER} | options)


def rows(dataset, name="input_ids"):
    return [sample[name].tolist() for sample in dataset]


def flat(lists):
    return list(itertools.chain.from_iterable(lists))


def texts(dataset, name="input_ids"):
    return [TOKENIZER.decode(token for token in row if token != -100) for row in rows(dataset, name)]


def windows(ids, length, stride):
    if len(ids) <= length:
        return [ids] if len(ids) > 1 else []
    return [ids[:length], *(windows(ids[stride:], length, stride) or [ids[-2:]])]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.quick_cases(4)
def test_windows_are_those_of_a_plain_list(seed):
    rng = random.Random(seed)
    documents = [rng.choices([1, 2, 3, 4, END], k=rng.choice([0, 1, 2, 5, 9, 17])) for _ in range(12)] + [[7, 8]]
    for number in range(3):
        jsonl(f"part{number}.jsonl", documents[5 * number : 5 * number + 5])
    length = rng.randint(2, 8)
    joined = flat(ids + [END] * (ids[-1] != END) for ids in documents if ids)[:-1]
    for stride in (length, rng.randint(1, length)):
        packed = samples("part*", seq_length=length, stride=stride)
        assert rows(packed) == rows(packed, "labels") == windows(joined, length, stride)
        apart = samples("part*", seq_length=length, stride=stride, packing=False)
        assert rows(apart) == flat(windows(ids, length, stride) for ids in documents)
    assert packed[-1]["input_ids"].dtype == packed[0]["labels"].dtype == np.int64
    assert rows(pickle.loads(pickle.dumps(apart))) == rows(apart)


def test_documents_too_short_to_learn_from_are_counted():
    assert "left out 2 documents" in samples(jsonl("a", [[1, 2], [3], [], [4, 5]]), packing=False).describe()
    with pytest.raises(DataError, match="1 token and gives no sample"):
        samples(jsonl("a", [[1]]))


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize(("count", "cut", "kept"), [(20, 0.8, 1600), (1, 0.9, 90), (3, 0.5, 150), (20, 0.99, 1980)])
def test_shares_meet_with_no_gap_or_overlap(count, cut, kept, packing):
    documents = [[*range(1000 + 100 * i, 1099 + 100 * i), END] for i in range(count)]
    jsonl("a", documents)
    first, second = (flat(rows(samples("a", share=share, packing=packing))) for share in ((0, cut), (cut, 1)))
    assert first + second == flat(documents) and len(first) == kept


def test_a_share_of_many_documents_parts_none():
    jsonl("a", documents := [[i] * (2 + i * i) for i in range(12)])
    assert rows(samples("a", share=(0.25, 0.5), packing=False)) == documents[3:6]


@pytest.mark.parametrize("wrong", [9000, -1])
def test_an_id_outside_the_vocabulary_names_its_file_and_record(wrong):
    jsonl("a.jsonl", [[1, 8999]]), jsonl("b.jsonl", [[1, 2], [], [wrong, 4]])
    with pytest.raises(DataError, match=rf"b\.jsonl, line 3: the id {wrong}, at position 0, .* 9000"):
        samples("*.jsonl")
    np.save("c.npy", [[1, 2], [3, wrong]])
    with pytest.raises(DataError, match=rf"c\.npy, document 1 .*the id {wrong}, at position 1"):
        samples("c.npy")


def test_sources(tmp_path):
    os.makedirs("set/inner")
    jsonl("set/b[1].jsonl", [[3, 4]]), jsonl("set/b1.jsonl", [[1, 2]]), jsonl("set/inner/c.jsonl", [[5, 6]])
    (tmp_path / "set/README.md").write_text("About the data")
    (tmp_path / "set/.DS_Store").write_bytes(b"\0")
    assert rows(samples("set/b[1].jsonl")) == [[3, 4]]
    assert rows(samples("set")) == rows(samples("set/**/*.jsonl")) == [[1, 2, END, 3, 4, END, 5, 6]]
    (tmp_path / "set/notes.txt").write_text("Not ids")
    for source, message in [("set/*.bin", "matches no"), ("set/b2.jsonl", "mean 'b1.jsonl'"), ("set", "mixes kinds")]:
        with pytest.raises(DataError, match=message):
            samples(source)


def test_more_shards_than_file_descriptors():
    psutil = pytest.importorskip("psutil")
    for number in range(400):
        np.save(f"{number:03}.npy", [number, END])
    before = psutil.Process().num_fds()
    dataset = samples("*.npy")
    assert flat(rows(dataset))[::2] == list(range(400)) and psutil.Process().num_fds() < before + 200


@pytest.mark.parametrize(
    "options",
    [{"seq_length": 1}, {"stride": 0}, {"stride": 201}, {"share": (0.5, 0.5)}, {"packing": "no"}, {"vocab_size": 9}],
    ids=str,
)
def test_settings_that_cannot_be_right(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        samples(jsonl("a", [[1, 2], [3, 4]]), **options)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: text.encode("utf-32"),
    ],
)
def test_text_as_editors_save_it(tmp_path, save):
    (tmp_path / "a").write_bytes(save("{Café}\n\nau lait\n"))
    (tmp_path / "b").write_bytes(save('\n{"Text": "Café"}\n \n{"text": ""}\n{"text": "au\\nlait"}'))
    assert texts(samples("a")) == ["{Café}\n\nau lait\n"]
    assert texts(samples("b")) == ["Café<|endoftext|>au\nlait<|endoftext|>"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one\ntwo\ncafé au".encode("latin1"), "line 3: this is not UTF-8"),
        ("some words here".encode("utf-16-le"), "UTF-16"),
        (b"a line of some length\nand a \0", "line 2: there is a NUL"),
        (b'{"text": "a"}\n{"text": "b",}', "line 2, column"),
        (b'{"text": "a"}\n{"text": null}', "line 2: 'text' is null"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'[\n {"text": "a"},]', "line 2, column 16.*no comma after the last"),
        (b"{'text': 'a'}", "double quotes"),
        (b'{"body": "a", "url": "b"}', "body, url"),
        (b'{"text": "' + b"a" * 2000, "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_names_the_place_and_the_cause(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr("sat.data_utils.formats.text.MAX_RECORD", 1000)
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(DataError, match=message):
        samples("a")


def test_text_needs_a_tokenizer_and_may_be_under_another_key():
    jsonl("a", [{"body": "one", "title": "two"}])
    assert [texts(samples("a", key=key))[0][:3] for key in ("body", "title")] == ["one", "two"]
    with pytest.raises(DataError, match="no tokenizer"):
        samples("a", key="body", tokenizer=None)


def test_only_responses_and_their_end_tokens_are_learnt():
    jsonl("a", [{"prompt": "1+1=", "response": "2"}, {"prompt": "Say: ", "completion": "hi<|endoftext|>"}])
    assert texts(samples("a")) == ["1+1=2<|endoftext|>", "Say: hi<|endoftext|>"]
    assert rows(samples("a"), "labels")[0] == [-100] * 4 + TOKENIZER.encode("2") + [END]
    assert texts(samples("a", packing=True), "labels") == ["2<|endoftext|>hi<|endoftext|>"]
    assert texts(samples("a", share=(0.9, 1))) == ["Say: hi<|endoftext|>"]
    cut = samples("a", seq_length=4)
    assert texts(cut) == ["1=2<|endoftext|>", " hi<|endoftext|>"] and "prompt of 2 answers" in cut.describe()


def test_labels_in_a_file_of_ids_are_kept():
    jsonl("a", [[1, 2], {"input_ids": [3, 4, 0], "labels": [-100, 4, 0], "attention_mask": [1, 1, 0]}, [5, 6]])
    assert rows(samples("a"), "labels") == [[1, 2], [-100, 4], [5, 6]]
    with pytest.raises(DataError, match="not shifted"):
        samples(jsonl("a", [{"input_ids": [3, 4], "labels": [4, 5]}]))


def test_conversations_go_through_the_chat_template():
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    jsonl("a", [{"messages": turns}])
    tokenizer = byte_tokenizer()
    with pytest.raises(DataError, match=r"line 1: .*template"):
        samples("a", tokenizer=tokenizer)
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}END{{ '\\n' }}{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    tokenizer.chat_template = template.replace("END", "<|endoftext|>")
    assert rows(samples("a", tokenizer=tokenizer)) == [tokenizer.apply_chat_template(turns, tokenize=True)]
    assert texts(samples("a", tokenizer=tokenizer), "labels") == ["b<|endoftext|>d<|endoftext|>"]
    tokenizer.chat_template = template.replace("END", "")
    assert texts(samples("a", tokenizer=tokenizer), "labels") == ["b<|endoftext|>", "d<|endoftext|>"]
    typed = [
        turn | {"role": role} for turn, role in zip(turns, ["USER", "Assistant ", "user", "assistant"], strict=True)
    ]
    assert rows(samples(jsonl("c", [{"messages": typed}]), tokenizer=tokenizer)) == rows(
        samples("a", tokenizer=tokenizer)
    )
    with pytest.raises(DataError, match=r"line 1: 'messages' has the role 'user\.'"):
        samples(jsonl("c", [{"messages": [turns[0] | {"role": "user."}, turns[1]]}]), tokenizer=tokenizer)
    with pytest.raises(DataError, match="nothing to learn"):
        samples(jsonl("b", [{"messages": turns[:1]}]), tokenizer=tokenizer)
    tokenizer.chat_template = "{{ messages | length }}" + template
    rewritten = ["1user:a\nassistant:b<|endoftext|>", "3user:a\nassistant:b\nuser:c\nassistant:d<|endoftext|>"]
    tokenizer.chat_template = tokenizer.chat_template.replace("END", "")
    assert texts(samples("a", tokenizer=tokenizer)) == rewritten


def test_generated_tokens_are_repeatable_and_predictable():
    whole = rows(samples("generated:50", vocab_size=97))
    assert rows(samples("generated:50", vocab_size=97, share=(0.8, 1))) == whole[40:]
    assert len({tuple(row) for row in whole}) == 50 and 0 <= np.min(whole) <= np.max(whole) < 97
    pairs = flat(map(itertools.pairwise, whole))
    following = {a: np.bincount([y for x, y in pairs if x == a]).argmax() for a in set(flat(whole))}
    assert 0.85 < np.mean([following[a] == b for a, b in pairs]) < 0.95
    with pytest.raises(ConfigError, match="generated:N"):
        samples("generated:lots")


def test_the_fingerprint_follows_the_data_and_its_cutting_only():
    jsonl("a", [[1, 2, 3], [4, 5]]), jsonl("b", [[1, 2, 3], [4, 6]]), jsonl("c", [[1, 2], [3, 4, 5]])
    changes = [{}, {"seq_length": 4}, {"stride": 3}, {"packing": False}, {"share": (0, 0.5)}, {"eos_token_id": 0}]
    prints = [samples("a", **change).fingerprint for change in changes] + [samples(n).fingerprint for n in "bc"]
    assert len(set(prints)) == len(prints)
    shutil.move("a", "moved"), os.utime("moved", (1, 1))
    assert samples("moved", cache_dir="elsewhere").fingerprint == prints[0]


@pytest.mark.parametrize("remember_from", [0, 1 << 30])
def test_text_is_tokenised_once_until_something_changes(tmp_path, monkeypatch, remember_from):
    calls, pieces = [], tokenizing.TextEncoder.encode_documents
    monkeypatch.setattr(cache, "_REMEMBER_FROM", remember_from)
    monkeypatch.setattr(
        tokenizing.TextEncoder, "encode_documents", lambda *a: calls.append(time.sleep(0.05)) or pieces(*a)
    )
    (tmp_path / "a").write_text("one")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: texts(samples("a")), range(4))) == [["one"]] * 4 and len(calls) == 1
    (tmp_path / "a").write_text("two")
    assert texts(samples("a")) == ["two"]
    other = byte_tokenizer()
    other.backend.add_tokens(["tw"])
    assert rows(samples("a", tokenizer=other))[0][0] == 257
    for path in (tmp_path / ".home").rglob("tokens"):
        path.write_bytes(b"")
    assert texts(samples("a")) == ["two"] and len(calls) == 4


def test_a_cache_that_cannot_be_written():
    with pytest.raises(DataError, match="SAT_HOME"):
        samples(jsonl("a", [[1, 2]]), cache_dir="a")


@pytest.mark.parametrize("packing", [True, False])
def test_memory_and_pickles_do_not_grow_with_the_corpus(packing):
    def cost(count):
        np.save(f"{count}.npy", np.ones((count, 4), np.uint8))
        tracemalloc.start()
        dataset = samples(f"{count}.npy", packing=packing)
        assert dataset[-1]["input_ids"][-1] == 1
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([peak, len(pickle.dumps(dataset))])

    assert (cost(1_400_000) < 1.2 * cost(140_000)).all()
