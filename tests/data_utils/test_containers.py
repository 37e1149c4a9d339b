"""Parquet, Arrow, JSON arrays and data in memory read as the same records in JSONL do, and bad ones are refused."""

import gzip
import json
import pickle
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sat
from containers import CONTAINERS, stored
from runs import figures, write_preferences
from sat.cli.runner import main
from sat.data_utils import labelled_samples, language_samples, preference_samples, prompt_samples, read_label_names
from sat.data_utils.formats import json_records
from sat.data_utils.formats.tables import Columns
from sat.data_utils.records import read_records
from sat.data_utils.sources import as_source, find_files
from sat.errors import ConfigError, DataError, SatWarning
from sat.evaluation import evaluate
from support import byte_tokenizer, python, torchrun

TOKENIZER = byte_tokenizer()
TEXTS = [{"text": f"Note {number}: é\n" + "ab" * (number % 7)} for number in range(70)]
IDS = [{"input_ids": [number + 1, 5, 6, 0], "attention_mask": [1, 1, 1, 0]} for number in range(70)]
LABELLED = [{"Text": f"Review {number}", "label": number % 3} for number in range(70)]
PAIRS = [{"prompt": f"{number}:", "chosen": "a" * (1 + number % 5), "rejected": "b"} for number in range(70)]
RUN = {"model": "policy", "seq_length": 12, "batch_size": 4, "train_iters": 2, "log_interval": 1, "tensorboard": False}


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("SAT_HOME", str(tmp_path / ".home"))
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def read(source, only=None):
    files = find_files(as_source(source))
    return [record.fields for file in files for record in read_records(file, Columns(["text"]), only)]


def samples(source, **options):
    return language_samples(source, seq_length=64, vocab_size=257, tokenizer=TOKENIZER, **options)


def labelled(source, **options):
    return labelled_samples(source, seq_length=64, tokenizer=TOKENIZER, **options)


# The same samples from every container


@pytest.mark.parametrize("container", [name for name in CONTAINERS if name not in ("jsonl", "csv")])
def test_every_reader_gives_the_samples_of_jsonl(container):
    readers = [
        (TEXTS, samples),
        (IDS, samples),
        (LABELLED, labelled),
        (PAIRS, lambda source: preference_samples(source, tokenizer=TOKENIZER, seq_length=64)),
        (PAIRS, lambda source: prompt_samples(source, tokenizer=TOKENIZER, max_length=64)),
    ]
    for number, (rows, reader) in enumerate(readers):
        ours, plain = reader(stored(rows, container, f"a{number}")), reader(stored(rows, "jsonl", f"b{number}"))
        both = (pickle.loads(pickle.dumps(ours)), plain)
        np.testing.assert_equal(*([sample | {"place": None} for sample in each] for each in both))
        assert ours.fingerprint == plain.fingerprint
        assert b"Review" not in pickle.dumps(ours)  # a data loader's workers are not sent the rows


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("container", ["parquet", "feather", "json", "list", "dataset"])
@pytest.mark.parametrize("task", ["lm", "classify", "reward", "dpo", "ppo"])
def test_every_task_trains_as_on_jsonl(task, container, tmp_path):
    write_preferences(tmp_path)
    rows, run = {"lm": TEXTS, "classify": LABELLED}.get(task, PAIRS), RUN | {"task": task}
    if task == "ppo":
        run |= {"reward": "letters", "max_new_tokens": 4, "num_rollouts": 4, "samples": 0, "seq_length": None}
    for save, kind in (("ours", container), ("plain", "jsonl")):
        data = {"train_data": stored(rows[:60], kind, f"{save}-a"), "valid_data": stored(rows[60:], kind, f"{save}-b")}
        sat.train(run | data | {"save": save})
    assert figures(tmp_path / "ours") == figures(tmp_path / "plain")


@pytest.mark.parametrize("container", ["parquet", "stream", "json", "list"])
def test_evaluation_and_tokenize_read_them(container, tmp_path):
    write_preferences(tmp_path)
    model = sat.AutoModel.from_pretrained("policy")[0]
    ours, plain = stored(TEXTS[:5], container, "a"), stored(TEXTS[:5], "jsonl", "b")
    assert evaluate(model, ours).perplexity == evaluate(model, plain).perplexity
    if container != "list":
        for source, out in ((ours, "ours"), (plain, "plain")):
            main(["tokenize", source, "--out", out, "--tokenizer", "policy"])
        assert Path("ours.bin").read_bytes() == Path("plain.bin").read_bytes() != b""


# Parquet and Arrow


def test_nulls_that_columns_add_are_absent_fields_at_every_depth():
    calls = [{"name": "f", "arguments": {"city": "Oslo"}}, {"name": "g", "arguments": {"n": [1, None]}}]
    rows = [{"messages": [{"content": "hi"}, {"tool_calls": calls}]}, {"text": "a"}]
    assert read(stored(rows, "parquet")) == read(stored(rows, "feather")) == rows
    assert read([{"text": "a", "system": None, "weight": float("nan")}]) == [{"text": "a"}]


def test_other_types_of_column():
    columns = {
        "json": pa.array(['{"default": null}'], pa.json_()),
        "map": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
        "Category ": pa.array(["x"]).dictionary_encode(),
        "large": pa.array([["x"]], pa.large_list(pa.large_string())),
    }
    pq.write_table(pa.table(columns), "a.parquet")
    assert read("a.parquet") == [{"json": {"default": None}, "map": {"a": 1}, "category": "x", "large": ["x"]}]
    assert read("a.parquet", only=["category"]) == [{"category": "x"}]


@pytest.mark.parametrize("container", ["parquet", "feather", "stream", "json"])
def test_they_are_known_without_their_suffix(container):
    assert read(Path(stored(TEXTS, container)).rename("data")) == TEXTS


@pytest.mark.parametrize(
    ("container", "unit"), [("parquet", "row"), ("stream", "row"), ("json", "item"), ("list", "row")]
)
def test_errors_name_the_row(container, unit):
    with pytest.raises(DataError, match=rf"{unit} 70 \(counting from 0\).*'text' is null"):
        samples(stored([*TEXTS, {"text": None}], container))
    with pytest.raises(DataError, match=rf"{unit} 70 \(counting from 0\).*999"):
        samples(stored([*IDS, {"input_ids": [1, 999], "attention_mask": [1, 1]}], container))
    with pytest.raises(DataError, match="has no 'body', only: text"):
        samples(stored(TEXTS, container), key="body")


@pytest.mark.parametrize("container", ["parquet", "feather", "stream", "json"])
def test_a_file_that_is_cut_anywhere_is_refused(container):
    path = Path(stored(TEXTS[:40], container))
    whole = path.read_bytes()
    for size in {*range(8, len(whole), 8), len(whole) - 1}:  # Arrow's batches end at multiples of 8
        path.write_bytes(whole[:size])
        with pytest.raises(DataError, match=path.name):
            read(path)
    if container != "parquet" and container != "feather":  # those are read from their ends
        path.write_bytes(whole + whole)
        with pytest.raises(DataError, match="more follows the end"):
            read(path)


@pytest.mark.parametrize("container", ["parquet", "feather", "stream"])
def test_damage_gives_rows_or_a_data_error(container):
    rows = [text | ids | {"messages": [text, text]} for text, ids in zip(TEXTS, IDS, strict=True)]
    path, chance = Path(stored(rows, container)), random.Random(0)
    whole, refused = path.read_bytes(), 0
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        try:
            read(path)
        except DataError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 20


def test_a_damaged_parquet_footer_does_not_end_the_process():
    pq.write_table(pa.table({"text": ["a"]}), "a.parquet", store_schema=False)
    whole = Path("a.parquet").read_bytes()
    optional, required = b"\x25\x02\x18\x04text", b"\x25\x00\x18\x04text"
    assert whole.count(optional) == 1
    Path("a.parquet").write_bytes(whole.replace(optional, required))
    with pytest.raises(DataError, match="histogram size mismatch"):
        read("a.parquet")


def test_parquet_checksums_are_checked():
    pq.write_table(pa.Table.from_pylist(TEXTS), "a.parquet", compression="none", write_page_checksum=True)
    Path("a.parquet").write_bytes(Path("a.parquet").read_bytes().replace(b"Note 33", b"Note 34"))
    with pytest.raises(DataError, match="checksum"):
        read("a.parquet")


def test_a_file_that_expands_too_far_is_refused(monkeypatch):
    monkeypatch.setattr("sat.data_utils.formats.arrow._ALWAYS_ALLOWED", 1 << 20)
    long_text, zeros = pa.table({"text": ["a" * (8 << 20)]}), pa.table({"input_ids": [np.zeros(4 << 20, np.int8)]})
    repeated = pa.table({"text": pa.DictionaryArray.from_arrays([0] * 200, ["a" * 50_000])})
    for table, place in ((long_text, "row group 0"), (zeros, "row group 0"), (repeated, "up to row")):
        pq.write_table(table, "a.parquet", compression="zstd")
        with pytest.raises(DataError, match=f"a.parquet, {place}.*The limit is 1,000 times"):
            read("a.parquet")
    for new_writer in (pa.ipc.new_file, pa.ipc.new_stream):
        for table in (long_text, pa.table({"text": long_text["text"].dictionary_encode()})):
            with new_writer("a.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
                writer.write(table)
            with pytest.raises(DataError, match=r"has a record batch that expands from .* to 8,388,6"):
                read("a.arrow")
    monkeypatch.setattr("sat.data_utils.formats.text.MAX_RECORD", 1000)
    with pytest.raises(DataError, match=r"row 1 .* over the limit of 1,000"):
        read(stored([{"text": "a"}, {"text": "a" * 1001}], "parquet"))


def test_files_that_only_look_like_parquet():
    Path("a.parquet.gz").write_bytes(gzip.compress(Path(stored(TEXTS, "parquet")).read_bytes()))
    Path("b.parquet").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    pq.write_table(pa.table({"text": pa.array([], pa.string())}), "c.parquet")
    for name, message in (("a.parquet.gz", "gunzip"), ("b.parquet", "git lfs pull"), ("c.parquet", "has no rows")):
        with pytest.raises(DataError, match=message):
            samples(name)


@pytest.mark.slow
def test_pyarrow_is_imported_only_for_its_files():
    script = (
        "import sat.training.setup, sys; from sat.training.config import *; TrainConfig(train_data=[{'text': 'a'}])"
    )
    result = python("-c", f"{script}; assert not {{'pyarrow', 'datasets'}} & set(sys.modules)")
    assert result.returncode == 0, result.stderr


# JSON arrays


def test_a_json_array_reads_as_json_loads_does_wherever_its_blocks_end(monkeypatch):
    chance = random.Random(0)
    values = [True, None, -1.5e-7, 10**30, 'a "]}, \\ é\U0001f600', [], {"a": [{}]}, "x" * 99, float("-inf")]
    for _ in range(60):
        rows = [
            {str(key): chance.choice(values) for key in range(chance.randrange(4))} for _ in range(chance.randrange(5))
        ]
        text = json.dumps(rows, indent=chance.choice([None, 2, "\t"]), ensure_ascii=chance.random() < 0.5)
        Path("a.json").write_text(f" {text}\n", chance.choice(["utf-8", "utf-8-sig", "utf-16"]), newline="\r\n")
        monkeypatch.setattr("sat.data_utils.formats.text._BLOCK", chance.randrange(1, 20))
        assert list(json_records.read_array(Path("a.json"))) == rows


def test_a_long_item_is_parsed_a_few_times_and_has_a_limit(monkeypatch):
    calls, decode = [], json_records._DECODER.raw_decode
    monkeypatch.setattr(json_records._DECODER, "raw_decode", lambda *call: calls.append(1) or decode(*call))
    rows = [{"text": "a" * (4 << 20)}]
    assert read(stored(rows, "json")) == rows and len(calls) < 12
    monkeypatch.setattr("sat.data_utils.formats.text.MAX_RECORD", 1 << 20)
    with pytest.raises(DataError, match=r"item 0 .* over the limit"):
        read(stored(rows, "json"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"text": "a"},\n {"text": "b",}, {"text": "more and more"}]', "line 2, column 15: this is not valid JSON"),
        ('[{"text": "a"}\n {"text": "b"}]', "line 2, column 2.*followed by a comma"),
        ('["a", "b"]', "should be an object"),
        ('[{"text": "a", "text": "b"}]', "item 0 .* twice"),
        ('[{"text": ' + "[" * 100_000, "nested too deeply"),
        ("[]", "has no items"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_json_array_names_the_place(text, message, monkeypatch):
    monkeypatch.setattr("sat.data_utils.formats.text._BLOCK", 5)
    Path("a.json").write_text(text)
    with pytest.raises(DataError, match=message):
        samples("a.json")


# Folders


def test_a_saved_dataset_gives_its_own_rows_only(datasets):
    datasets.Dataset.from_list(TEXTS).save_to_disk("saved", num_shards=3)
    datasets.load_from_disk("saved").map(lambda row: {"text": "changed"})  # leaves a cache-*.arrow there
    assert read("saved") == read("saved/*") == TEXTS
    next(Path("saved").glob("data-00001*")).unlink()
    with pytest.raises(DataError, match="lacks 'data-00001"):
        read("saved")


def test_splits_are_never_mixed_silently(datasets):
    parts = {"train": TEXTS[:60], "held_out": TEXTS[60:]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in parts.items()}).save_to_disk("both")
    with pytest.raises(DataError, match=r"splits held_out, train.*both.train"):
        read("both")
    assert read("both/train") == TEXTS[:60]


@pytest.mark.parametrize("container", ["parquet", "jsonl"])
def test_a_cloned_repository_gives_one_split(container):
    Path("clone/data").mkdir(parents=True)
    Path("clone/.gitattributes").write_text("*.parquet filter=lfs diff=lfs merge=lfs -text\n")
    for name in ("README.md", "prepare.py", "dataset_infos.json"):
        Path("clone", name).write_text("{}")
    stored(TEXTS[:60], container, "clone/data/train_sft-00000-of-00001-ab12")
    assert read("clone") == TEXTS[:60]
    stored(TEXTS[60:], container, "clone/data/test_sft-00000-of-00001-cd34")
    for folder in ("clone", "clone/data"):
        with pytest.raises(DataError, match=rf"different splits.*as in 'clone.data.train_sft-\*\.{container}'"):
            read(folder)
    assert read(f"clone/data/train_sft-*.{container}") == TEXTS[:60]
    with pytest.warns(SatWarning, match="different splits"):
        assert len(read("clone/data/*")) == 70


# Class labels


@pytest.mark.parametrize("container", ["memory", "parquet", "saved"])
def test_class_labels_keep_their_names_and_order(container, datasets):
    def source(labels):
        features = datasets.Features(
            text=datasets.Value("string"), Label=datasets.ClassLabel(names=["pos", "neg", "odd"])
        )
        dataset = datasets.Dataset.from_dict({"text": ["a"] * len(labels), "Label": labels}, features)
        dataset.to_parquet("parquet")
        dataset.save_to_disk("saved")
        return dataset if container == "memory" else container

    def numbers(**options):
        return [sample["labels"] for sample in labelled(source([1, 0]), **options)]

    assert read_label_names(source([1, 0])) == ("pos", "neg", "odd") and numbers() == [1, 0]
    assert numbers(label_names=["NEG", "POS"]) == [0, 1]
    assert numbers(label_names=["LABEL_0", "LABEL_1"]) == [1, 0]
    with pytest.raises(DataError, match=r"row 1 .* has no class: its label is -1"):
        labelled(source([1, -1]))


# Data in memory


def test_what_is_pending_on_a_dataset_is_honoured(datasets):
    whole = datasets.Dataset.from_list([text | ids for text, ids in zip(TEXTS, IDS, strict=True)])
    chosen = whole.shuffle(seed=0).filter(lambda row: "ab" in row["text"]).select(range(5, 40))
    assert read(chosen) == read(chosen.with_format("torch")) == list(chosen)
    assert read(whole.with_format("numpy", columns=["text"])) == TEXTS
    upper = whole.with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    assert read(upper) == [{"text": row["text"].upper()} for row in TEXTS]
    assert as_source(chosen) == as_source(datasets.Dataset.from_list(list(chosen))) != as_source(whole)
    for data, message in ((whole.to_iterable_dataset(), "take"), (datasets.DatasetDict(a=whole), r"splits \(a\)")):
        for given in (data, [data]):
            with pytest.raises(DataError, match=message):
                sat.train(RUN | {"train_data": given})


def test_lists_may_hold_arrays_and_may_change():
    rows = [{"input_ids": np.array([1, 2, 3])}, {"input_ids": (np.int64(4), 5)}]
    source = as_source(rows)
    assert samples(source, packing=False)[1]["input_ids"].tolist() == [4, 5]
    rows.reverse()
    assert samples(source, packing=False)[1]["input_ids"].tolist() == [1, 2, 3]
    for data, message in ((["a text"], "should be a dict"), ({"text": ["a"]}, "A dict is not"), ([], "has no rows")):
        with pytest.raises(DataError, match=message):
            samples(data)


def test_a_run_on_lists_records_a_description_and_resumes_only_on_the_same_rows(tmp_path):
    write_preferences(tmp_path)
    many = [{"text": "private words", "tags": list(range(2000))} for _ in range(60)]  # more than a config may hold
    run = RUN | {"train_data": [many, stored(TEXTS, "parquet")], "test_data": TEXTS[:3], "num_workers": 1}
    sat.train(run | {"save": "whole"})
    sat.train(run | {"save": "run", "exit_interval": 1})
    with pytest.raises(ConfigError, match="other training data"):
        sat.train(run | {"save": "run", "train_data": [[{"text": "other words"}, *many[1:]], "data.parquet"]})
    sat.train(run | {"save": "run", "train_data": [[dict(row) for row in many], "data.parquet"]})
    assert figures(tmp_path / "run") == figures(tmp_path / "whole")
    recorded = json.loads(Path("run/run.json").read_text())["config"]["train_data"]
    assert recorded == [as_source(many), "data.parquet"] and recorded[0].startswith("<list of 60 rows, hash ")
    assert not any(b"private words" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    with pytest.raises(DataError, match="Pass that data again"):
        sat.train(RUN | {"train_data": recorded})


@pytest.mark.slow
def test_data_in_memory_under_torchrun(tmp_path, datasets):
    write_preferences(tmp_path)
    data = f"[{TEXTS[:30]}, datasets.Dataset.from_list({TEXTS[30:]}).shuffle(seed=0)]"
    run = RUN | {"batch_size": 2, "num_workers": 1, "save": "two"}
    Path("train.py").write_text(f"import datasets, sat\nsat.train({run} | {{'train_data': {data}}})\n", "utf-8")
    result = torchrun(2, "train.py")
    assert result.returncode == 0, result.stderr
    shuffled = list(datasets.Dataset.from_list(TEXTS[30:]).shuffle(seed=0))
    sat.train(RUN | {"train_data": [stored(TEXTS[:30], "jsonl", "a"), stored(shuffled, "jsonl", "b")], "save": "one"})
    two, one = ([line["loss"] for line in figures(tmp_path / name)] for name in ("two", "one"))
    assert two == pytest.approx(one, rel=1e-5)


@pytest.mark.slow
def test_ranks_that_pass_different_rows_are_refused(tmp_path):
    write_preferences(tmp_path)
    data = f"{TEXTS}[int(os.environ['RANK']) :: 2]"
    Path("train.py").write_text(f"import os, sat\nsat.train({RUN} | {{'train_data': {data}}})\n", "utf-8")
    result = torchrun(2, "train.py")
    assert result.returncode != 0 and "Rank 1 has other train data than rank 0" in result.stderr
