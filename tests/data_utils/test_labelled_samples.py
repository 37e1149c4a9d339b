"""Tables for classification."""

import csv
import io
import json
import pickle
import random
from pathlib import Path

import pytest
import tokenizers

from sat.data_utils import labelled_samples, read_label_names
from sat.errors import ConfigError, DataError, SatWarning
from sat.tokenization import Tokenizer
from support import SHARED, byte_tokenizer

TOKENIZER = byte_tokenizer()


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("SAT_HOME", str(tmp_path / ".home"))
    monkeypatch.chdir(tmp_path)


def load(content, **options):
    Path("table").write_bytes(content.encode() if isinstance(content, str) else content)
    return labelled_samples("table", **{"seq_length": 64, "tokenizer": TOKENIZER} | options)


def rows(dataset):
    return [(TOKENIZER.decode(sample["input_ids"]), sample["labels"]) for sample in dataset]


@pytest.mark.parametrize(
    "content",
    [
        "sentence\tlabel\nfine, café\t1\nbad\t0\n",
        "Sentence\tLabel\r\nfine, café\t1\r\n\r\nbad\t0".encode("utf-16"),
        '\ufeffid,TEXT , label\n7, "fine, café", 1.0\n,,\n8,bad,0.0\n',
        "text;label\nfine, café;1.00E+00\nbad;0E+00\n",
        "sep=;\nlabel;text;;\n1;fine, café;;\nlabel;text;;\n0;bad;;\n",
        "Reviews, by class\n\n|review|class\n0|fine, café|1\n1|bad|0\n",
        '{"Text": "fine, café", "label": 1}\n\n{"label": "0", "text": "bad"}',
    ],
)
def test_tables_as_they_are_saved(content):
    dataset = load(content)
    assert rows(pickle.loads(pickle.dumps(dataset))) == [("fine, café", 1), ("bad", 0)]
    assert dataset.label_names == ("0", "1") and type(dataset[0]["labels"]) is int


@pytest.mark.parametrize("separator", ",;\t")
def test_whatever_a_spreadsheet_quotes_comes_back(separator):
    rng = random.Random(separator)
    for _ in range(8):
        expected = [("".join(rng.choices('a",;\t\n ', k=4)).strip() or "b", n) for n in range(3)]
        csv.writer(output := io.StringIO(), delimiter=separator).writerows([("text", "label"), *expected])
        assert rows(load(output.getvalue())) == expected


@pytest.mark.parametrize("word", ["sum", "Total", "Grand total:"])
def test_no_row_is_taken_for_totals(word):
    assert rows(load(f"text,label\nadd,0\nminus,1\n{word},2\n")) == [("add", 0), ("minus", 1), (word, 2)]


def labelled(labels, **options):
    return load("text\tlabel\n" + "".join(f"a\t{label}\n" for label in labels), **options)


def classes_of(dataset):
    return [dataset.label_names[sample["labels"]] for sample in dataset]


def test_leading_zeros_make_another_class():
    labels = ["7", "10", "007", "00", "0", "07"]
    assert labelled(labels).label_names == ("0", "00", "007", "07", "7", "10")
    assert classes_of(labelled(labels)) == labels
    assert classes_of(load('{"text": "a", "label": "007"}\n{"text": "a", "label": 7}')) == ["007", "7"]


@pytest.mark.parametrize("spellings", [["POS", "pos"], ["1.0", "1"], ["+1", "1"]])
def test_two_spellings_are_one_class_and_it_is_said_unless_label_names_has_both(spellings):
    for _ in ("built", "from the cache"):
        with pytest.warns(SatWarning, match="label_names"):
            dataset = labelled(spellings)
        assert classes_of(dataset) == [spellings[1]] * 2
        assert all(repr(spelling) in dataset.describe() for spelling in spellings)
    assert classes_of(labelled(spellings, label_names=spellings[::-1])) == spellings


def test_a_label_that_fits_two_classes_equally_is_refused():
    for label, names in [("Pos", ["POS", "pos"]), ("07", ["007", "7"])]:
        with pytest.raises(DataError, match=f"line 2: the label '{label}'"):
            labelled([label], label_names=names)


def test_a_run_whose_class_names_lost_their_zeros_still_gets_the_same_samples():
    with pytest.warns(SatWarning, match="'007' and '7' as the class '7', '08' as the class '8'"):
        dataset = labelled(["007", "08", "7"], label_names=["7", "8"])
    assert dataset.fingerprint == labelled([7, 8, 7]).fingerprint


def test_a_table_may_have_short_rows_or_be_named_txt():
    Path("sheet.txt").write_text("text\tlabel\tcomment\na\t0\tfine\nb\t1\n", "utf-16")
    assert rows(labelled_samples("sheet.txt", seq_length=8, tokenizer=TOKENIZER)) == [("a", 0), ("b", 1)]


def test_a_quote_in_an_unquoted_tsv_is_a_character():
    expected = [('"It opens', 0), ('and it closes"', 1), ('"whole"', 0)]
    assert rows(load("text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in expected))) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("body,stars\na,1\n", "line 1 has no label column .* 'body', 'stars'"),
        ("body,label\na,1\n", "no text column"),
        ("a fine film\t1\nfirst\tclass\n", "line 1 has no label column"),
        ("text,label,Label\na,1,0\n", "two columns named"),
        ('text,label\n"a\nb",1\nc,\n', "line 4: the label, 'label', is empty"),
        ('{"text": "a", "label": 1}\n{"text": "a", "label": NaN}', "line 2: the label"),
        ('{"text": "a", "label": 1}\n{"text": "a"}', "line 2 has no 'label'"),
        ('{"text": "a", "label": [1]}', "one class"),
        ("text,label\n ,1\n", "line 2: the text"),
        ("text,label\nfine, really,1\n", "line 2 has 3 cells"),
        ("text\tlabel\na\t1\nb 0\n", "line 3 has 1 cell"),
        ('text,label\n"open,1\nb,0\n', "line 2: a quoted cell"),
        ("text,label\na,1\nb,#DIV/0!\n", "line 3: the label is #DIV/0!"),
        ("text,label\n", "no labelled row"),
        (b"PK\x03\x04", "xlsx"),
    ],
)
def test_bad_tables_name_the_line_and_the_cause(content, message):
    with pytest.raises(DataError, match=message):
        load(content)


def test_given_names_take_any_case_or_a_number():
    dataset = load("text,label\na,NEG\nb,0\nc,pos\n", label_names=["Pos", "Neg"])
    assert rows(dataset) == [("a", 1), ("b", 0), ("c", 0)] and dataset.label_names == ("Pos", "Neg")
    for label, names in [("2", ["Pos", "Neg"]), ("-1", ["Pos", "Neg"]), ("0", [1, 2])]:
        with pytest.raises(DataError, match=f"table, line 3: the label '{label}'"):
            load(f"text,label\na,1\nb,{label}\n", label_names=names)
    with pytest.raises(ConfigError, match="label_names"):
        load("text,label\na,1\n", label_names=["a", "a"])


def test_found_names_are_in_order_and_strays_are_pointed_out():
    def names(*columns):
        for number, labels in enumerate(columns):
            Path(str(number)).write_text("body,stars\n" + "".join(f"a,{label}\n" for label in labels))
        return read_label_names([str(number) for number in range(len(columns))], "stars")

    assert names([10, 2], [-1, 2]) == ("-1", "2", "10")
    assert names(["pos", "Neg", "POS"], ["mixed"]) == ("mixed", "Neg", "pos")
    for labels in ([0, 1, "n/a"], ["good", "bad", "good."]):
        with pytest.warns(SatWarning, match="line 4"):
            assert len(names(labels)) == 3


def test_pairs_are_truncated_as_the_tokenizer_would():
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({t: i for i, t in enumerate("?[]ab")}, unk_token="?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.BertProcessing(("]", 2), ("[", 1))
    content = "one,two,label\na a a a a,b b,0\na,b,1\n"
    dataset = load(content, tokenizer=Tokenizer(backend), text_column=["one", "two"], seq_length=8)
    backend.enable_truncation(8)
    expected = backend.encode("a a a a a", "b b")
    assert (dataset[0]["input_ids"].tolist(), dataset[0]["token_type_ids"].tolist()) == (
        expected.ids,
        expected.type_ids,
    )
    assert "1 truncated to 8" in dataset.describe()


def test_a_tokenizer_without_a_separator_parts_a_pair_with_its_end_token():
    tokenizer = byte_tokenizer()
    dataset = load("premise,hypothesis,label\nabcdef,gh,0\n", tokenizer=tokenizer, seq_length=6)
    assert rows(dataset) == [("abc<|endoftext|>gh", 0)] and "token_type_ids" not in dataset[0]


def test_every_share_of_a_sorted_file_holds_every_class():
    content = "text,label\n" + "".join(f"{c}{i},{c}\n" for c, n in {"a": 50, "b": 30, "c": 2}.items() for i in range(n))
    train, valid = load(content, share=(0, 0.9)), load(content, share=(0.9, 1))
    assert sorted(rows(train) + rows(valid)) == sorted(rows(load(content)))
    assert [label for _, label in rows(valid)] == [0] * 5 + [1] * 3 + [2]
    assert train.fingerprint != valid.fingerprint


def test_the_fingerprint_follows_texts_and_labels_not_the_format():
    first = load("text,label\na,0\nb,1\n").fingerprint
    assert load("\n".join(json.dumps({"text": text, "label": n}) for n, text in enumerate("ab"))).fingerprint == first
    assert first not in [load(f"text,label\n{body}").fingerprint for body in ("a,1\nb,0", "a,0\nc,1")]


@pytest.mark.skipif(not (SHARED / "data/sst2").is_dir(), reason=f"needs {SHARED / 'data/sst2'}")
def test_sst2_has_its_published_counts():
    dataset = labelled_samples(SHARED / "data/sst2/dev.tsv", seq_length=512, tokenizer=TOKENIZER)
    assert (len(dataset), sum(sample["labels"] for sample in dataset)) == (872, 444)
