"""How a file's format is chosen, and that tables and JSONL read alike in every task."""

import csv
import gzip
import json
from pathlib import Path

import pytest

import sat
from sat.data_utils import language_samples, preference_samples, prompt_samples
from sat.errors import ConfigError, DataError, SatWarning
from support import byte_tokenizer, tiny

TOKENIZER = byte_tokenizer()
END = "<|endoftext|>"
EXCHANGES = [("1+1=", "2"), ('Say "a, b"; go:', " a, b\n| c")]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("SAT_HOME", str(tmp_path / ".home"))
    monkeypatch.chdir(tmp_path)


def samples(source, **options):
    return language_samples(source, seq_length=200, vocab_size=257, tokenizer=TOKENIZER, **options)


def texts(dataset, name="input_ids"):
    return [TOKENIZER.decode([token for token in sample[name].tolist() if token != -100]) for sample in dataset]


def write_table(name, rows, separator=",", encoding="utf-8"):
    with open(name, "w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    return name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", '{"status": "ok"} is the reply.\n'),
        ("a.TXT", '{"status": "ok"}\nis the reply.\n'),
        ("a.md", "[{'a': 1}] is a list.\n"),
        ("a.txt", "%PDF-1.7 starts a PDF.\n"),
        ("a.txt", "cnumpy.ndarray starts a pickle.\n"),
        ("no-suffix", '{"status": "ok"} is the reply.\n'),
        ("a.log", '{"text": "ok"}, it said.\n'),
    ],
)
def test_text_may_start_like_another_format(name, text):
    Path(name).write_text(text)
    Path(f"{name}.gz").write_bytes(gzip.compress(text.encode()))
    assert texts(samples(name)) == texts(samples(f"{name}.gz")) == [text]
    assert prompt_samples(name, tokenizer=TOKENIZER, max_length=99)[0]["prompt"] == text.splitlines()[0]


def test_a_prefix_overrides_the_suffix_and_each_reading_has_its_own_cache_entry():
    line = '{"text": "one"}\n'
    for name in ("a.txt", "a.jsonl"):
        Path(name).write_text(line)
        assert texts(samples(f"text:{name}")) == [line]
        assert texts(samples(f"jsonl:{name}")) == ["one" + END]
    with pytest.warns(SatWarning, match="Give it as jsonl:a.txt"):
        assert texts(samples("a.txt")) == [line]
    assert texts(samples("a.txt", key="text")) == texts(samples("jsonl:*.txt")) == ["one" + END]


@pytest.mark.parametrize(
    ("name", "separator", "encoding"),
    [("a.tsv", "\t", "utf-8"), ("a.CSV", ",", "utf-8-sig"), ("a.csv", ";", "utf-16"), ("no-suffix", "\t", "utf-8")],
)
def test_a_table_of_prompts_and_responses_trains_on_the_responses(name, separator, encoding):
    title = [["My prompts"], []] if "." in name else []
    dataset = samples(write_table(name, [*title, ["Prompt", "Response"], *EXCHANGES], separator, encoding))
    assert texts(dataset) == [prompt + response + END for prompt, response in EXCHANGES]
    assert texts(dataset, "labels") == [response + END for _, response in EXCHANGES]
    prompts = prompt_samples(name, tokenizer=TOKENIZER, max_length=99)
    assert [sample["prompt"] for sample in prompts] == [prompt for prompt, _ in EXCHANGES]


def test_a_table_of_texts_has_a_document_in_each_row():
    write_table("one.csv", [["text"], ["a; b"], ["text"]])
    write_table("two.csv", [["id", "Body"], [1, "a; b"], [2, "text"]])
    assert texts(samples("one.csv")) == texts(samples("two.csv", key="Body")) == [f"a; b{END}text{END}"]
    write_table("semicolons.csv", [["text"], ["a, b"], ["c; d"]], ";")
    assert texts(samples("semicolons.csv")) == [f"a, b{END}c; d{END}"]
    with pytest.raises(DataError, match=r"line 1 has the columns: id, body.*text:two\.csv"):
        samples("two.csv")
    Path("short.tsv").write_text("prompt\tresponse\na\tb\nc\n")
    with pytest.raises(DataError, match="line 3 has 1 cell"):
        samples("short.tsv")


def test_preference_pairs_read_alike_from_a_table_and_from_jsonl():
    pairs = [{"prompt": prompt, "chosen": response, "rejected": "no"} for prompt, response in EXCHANGES]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    write_table("a.csv", [list(pairs[0]), *(pair.values() for pair in pairs)])
    table, jsonl = (preference_samples(name, tokenizer=TOKENIZER, seq_length=99) for name in ("a.csv", "a.jsonl"))
    assert texts([sample["chosen"] for sample in table], "labels") == [response + END for _, response in EXCHANGES]
    assert table.fingerprint == jsonl.fingerprint


def test_an_entry_that_an_earlier_reader_wrote_is_not_served(monkeypatch):
    Path("a.txt").write_text("new")
    with monkeypatch.context() as patch:
        patch.setattr("sat.data_utils.storage.cache._READER_VERSION", 1)
        patch.setattr("sat.data_utils.documents.read_blocks", lambda path: ["old"])
        assert texts(samples("a.txt")) == ["old"]
    assert texts(samples("a.txt")) == ["new"]


def test_a_run_that_read_a_table_as_plain_text_resumes_only_with_that_reading():
    write_table("a.tsv", [["prompt", "response"], *EXCHANGES], "\t")
    model = tiny(vocab_size=257)
    model.tokenizer = TOKENIZER
    model.save_pretrained("base")
    run = {"model": "base", "seq_length": 16, "save": "run", "tensorboard": False}
    sat.train(run | {"train_data": "text:a.tsv", "train_iters": 1})
    with pytest.raises(ConfigError, match="data"):
        sat.train(run | {"train_data": "a.tsv", "train_iters": 2})
    sat.train(run | {"train_data": "text:a.tsv", "train_iters": 2})
    assert Path("run/latest").read_text().strip() == "2"
