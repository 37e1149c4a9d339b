"""`sat tokenize`, and tokenising a part at a time."""

import gzip
import json
import os
import random
import struct
from pathlib import Path

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

from sat.cli import main
from sat.data_utils import megatron_export, open_tokens, tokenizing
from sat.tokenization import Tokenizer
from support import SHARED, byte_tokenizer, tree


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    byte_tokenizer().save_pretrained("bytes")


def run(*arguments, tokenizer="bytes"):
    return main(["tokenize", "--out", "out/a", "--tokenizer", str(tokenizer), *arguments])


def written():
    return [byte_tokenizer().decode(ids).replace("<|endoftext|>", "$") for ids in open_tokens("out/a")]


@pytest.mark.skipif(not (SHARED / "data").is_dir(), reason=f"needs {SHARED / 'data'}, with files that Megatron wrote")
def test_the_files_are_those_of_megatrons_builder(gpt2_folder):
    speeches = (SHARED / "data/text/tinyshakespeare.txt").read_text().split("\n\n")[:600]
    Path("a.txt").write_text("\n\n".join(speeches))
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": speech}) for speech in speeches))
    for arguments in (["a.jsonl"], ["a.txt", "--split", "paragraph", "--overwrite"]):
        assert run(*arguments, tokenizer=gpt2_folder) == 0
        for suffix in ("bin", "idx"):
            theirs = SHARED / f"data/megatron/shakespeare_core_uint16.{suffix}"
            assert Path(f"out/a.{suffix}").read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["a.txt", "b.gz", "--no-eos"], ["a\nb\n \n\nc\n", "d"]),
        (["a.txt", "--split", "paragraph"], ["a\nb$", "c$"]),
        (["a.txt", "--split", "line"], ["a$", "b$", "c$"]),
        (["*.gz", "--key", "title"], ["e$"]),
        (["text:b.gz"], ['{"text": "d", "title": "e"}$']),
        (["c.csv"], ["f, g$"]),
        (["c.csv", "--key", "Title"], ["h$"]),
        (["c.csv", "--split", "line"], ["text,title$", '"f, g",h$']),
    ],
)
def test_what_a_document_is(arguments, expected):
    Path("a.txt").write_bytes(b"a\r\nb\r\n \r\n\r\nc\r\n")
    Path("c.csv").write_text('text,title\n"f, g",h\n')
    Path("b.gz").write_bytes(gzip.compress(b'{"text": "d", "title": "e"}'))
    assert run(*arguments) == 0 and written() == expected


def trained(kind, text):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:  # as Llama's: a mark at the start, and merges that may cross words
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=90, special_tokens=["<s>", "</s>"], show_progress=False)
    backend.train_from_iterator(text.splitlines(keepends=True), trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    return Tokenizer(backend, {"eos_token": "</s>"})


@pytest.mark.parametrize("kind", ["bytes", "marks"])
def test_a_text_in_parts_has_the_ids_of_the_whole(monkeypatch, kind):
    words = ["the", "then", "it's", " ", " ", " ", "   ", "\n", "\n\n", ".", "12", "é", "你好", "。", "<s>"]
    text = "".join(random.Random(0).choices(words, k=15_000))
    Path("a.txt").write_text(text, "utf-8")
    (tokenizer := trained(kind, text[:5000])).save_pretrained("trained")
    monkeypatch.setattr("sat.data_utils.formats.text._BLOCK", 100)
    monkeypatch.setattr(tokenizing, "PART_SIZE", 900)
    monkeypatch.setattr(megatron_export, "_LONGEST_SEQUENCE", 1)
    assert run("a.txt", tokenizer="trained") == 0
    assert [ids.tolist() for ids in open_tokens("out/a")] == [tokenizer.encode(text)]
    assert struct.unpack_from("<Q", Path("out/a.idx").read_bytes(), 18)[0] > 30  # a sequence for each part


def test_a_text_with_no_breaks_is_cut_with_a_warning(monkeypatch, capsys, recwarn):
    Path("a.txt").write_text("a" * 40_000)
    monkeypatch.setattr(tokenizing, "_LONGEST_PART", 20_000)
    assert run("a.txt") == 0 and written() == ["a" * 40_000 + "$"]
    assert "no break between words" in capsys.readouterr().err


def test_a_large_vocabulary_takes_int32():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "big": 70_000}, unk_token="?"))
    os.mkdir("large"), backend.save("large/tokenizer.json")
    Path("a.txt").write_text("big")
    assert run("a.txt", "--no-eos", tokenizer="large") == 0
    assert Path("out/a.bin").read_bytes() == struct.pack("<i", 70_000)


def test_nothing_is_replaced_unasked_or_by_a_failed_run(capsys):
    Path("a.txt").write_text("one")
    Path("b.jsonl").write_text('{"text": "two"}\n{"text": 3}')
    assert run("a.txt") == 0
    before = tree(Path("out"))
    assert run("a.txt") == 1 and "--overwrite" in capsys.readouterr().err
    assert run("b.jsonl", "--overwrite") == 1 and "b.jsonl, line 2" in capsys.readouterr().err
    assert tree(Path("out")) == before and sorted(os.listdir("out")) == ["a.bin", "a.idx"]


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ('{"prompt": "a", "response": "b"}', [], "cannot mark"),
        ("prompt\tresponse\na\tb\n", [], "cannot mark"),
        ('{"text": "a"}', ["--split", "line"], "--split is for plain text"),
        ("words", ["--key", "text"], "--key names a field"),
        ("\n\n", ["--split", "line"], "no text"),
        ("words", ["--out", "folder/"], "Add a name"),
        ("words", ["--tokenizer", "."], "has no tokenizer.json"),
    ],
)
def test_mistakes_get_one_message(capsys, content, arguments, message):
    Path("a").write_text(content)
    assert run("a", *arguments) == 1 and message in capsys.readouterr().err
    assert not Path("out/a.bin").exists()


@pytest.mark.parametrize("source", ["out/a", "out/a.bin", "out", "o*/*.idx"])
@pytest.mark.parametrize("renames", [1, 2])
def test_a_swap_that_was_cut_short_is_finished_by_the_next_reader(monkeypatch, source, renames):
    def write(text):
        Path("in.txt").write_text(text)
        megatron_export.MegatronExport(["in.txt"], "out/a", overwrite=True).write(byte_tokenizer(), None)

    write("old")
    replace, allowed = os.replace, iter(range(renames))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(os, "replace", lambda *names: (next(allowed), replace(*names)))
        write("newer")
    assert [len(document) for document in open_tokens(source)] == [5]
    assert sorted(os.listdir("out")) == ["a.bin", "a.idx"]
