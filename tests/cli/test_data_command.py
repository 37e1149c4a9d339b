"""`sat data` shows what `sat train` trains on."""

import ast
import json
import random
import re
from pathlib import Path

import pytest
import tokenizers

import sat
from sat.cli import main
from sat.model.mixins import LoraMixin
from sat.tokenization import Tokenizer
from sat.training import LanguageTask, Passage
from sat.training.passages import format_passage, next_token_passages
from support import byte_tokenizer, tiny

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
LINE = re.compile(r'    (TRAINED|read) +"(.*)"')


def write(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def read_back(lines):
    """The text of a passage's lines, and the part of it that is marked as trained."""
    found = [match.groups() for match in map(LINE.fullmatch, lines) if match]
    pieces = [(mark, ast.literal_eval('"' + text.replace('"', '\\"') + '"')) for mark, text in found]
    return "".join(text for _, text in pieces), "".join(text for mark, text in pieces if mark == "TRAINED")


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = tiny(vocab_size=257, max_sequence_length=128)
    model.tokenizer = byte_tokenizer()
    model.tokenizer.chat_template = TEMPLATE
    model.save_pretrained("ckpt")
    write("chats.jsonl", [chat(f"Question {n}?", f"Answer {n}" + "!" * n) for n in range(1, 11)])

    def run(*words, model="ckpt"):
        assert main(["data", f"model={model}", *words]) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("packing", ["false", "true"])
def test_the_samples_are_those_of_the_first_step(show, monkeypatch, capsys, packing):
    settings = ["train_data=chats.jsonl", "split=8,2", "seed=5", "batch_size=2", f"packing={packing}"]
    shown = show(*settings, "--samples", "2")
    batches, loss = [], LanguageTask.loss
    monkeypatch.setattr(LanguageTask, "loss", lambda self, m, batch: batches.append(batch) or loss(self, m, batch))
    assert main(["train", "model=ckpt", *settings, "train_iters=1", "save=null"]) == 0
    ids, labels, decode = batches[0]["input_ids"], batches[0]["labels"], byte_tokenizer().decode
    read, trained = decode(ids[batches[0]["attention_mask"] == 1]), decode(ids[:, 1:][labels[:, 1:] != -100])
    assert read_back(shown.splitlines()) == (read, trained)
    assert capsys.readouterr().err.count("The first sample") == 1


def test_it_reads_no_weights_writes_nothing_and_counts_right(show):
    assert main(["export", "ckpt", "hf"]) == 0
    Path("hf/model.safetensors").unlink()
    before = sorted(Path().rglob("*"))
    shown = show("train_data=chats.jsonl", "packing=false", "mixins.lora.class=LoraMixin", model="hf")
    assert sorted(Path().rglob("*")) == before
    trained = sum(len(f"Answer {n}") + n + 1 for n in range(1, 11))
    assert re.search(rf"of which {trained} \(\d+\.\d%\) are trained\n  10 sequences of ", shown)


def test_a_borrowed_template_and_an_adapter_count(show):
    other = byte_tokenizer()
    other.chat_template = TEMPLATE.replace(": ", " says ")
    other.save_pretrained("other")
    assert "user says Question" in show("train_data=chats.jsonl", "tokenizer=other")
    model, _ = sat.AutoModel.from_pretrained("ckpt")
    model.add_mixin("lora", LoraMixin(r=2))
    model.save_mixin("lora", "adapter")
    assert show("train_data=chats.jsonl", model="adapter") == show("train_data=chats.jsonl")


def test_pairs_prompts_and_classes(show):
    write("pairs.jsonl", [{"prompt": "Tea?", "chosen": " Yes", "rejected": " No"}])
    dpo = show("task=dpo", "train_data=pairs.jsonl")
    assert read_back(dpo.splitlines())[1] == " Yes<|endoftext|> No<|endoftext|>"
    assert dpo.index("chosen: 9 tokens, 5 trained") < dpo.index("rejected: 8 tokens, 4 trained")
    reward = show("task=reward", "train_data=pairs.jsonl")
    assert read_back(reward.splitlines()) == ("Tea? Yes<|endoftext|>Tea? No<|endoftext|>", "")
    ppo = show("task=ppo", "train_data=pairs.jsonl", "reward=length", "max_new_tokens=4")
    assert read_back(ppo.splitlines()) == ("Tea?", "")
    Path("a.csv").write_text("text,label\nfine,good\n")
    Path("b.csv").write_text("text,label\n\nawful,bad\n")
    classes = show("task=classify", "train_data=*.csv")
    assert 'a.csv, line 2, label good: 4 tokens\n    read    "fine"' in classes
    assert 'b.csv, line 3, label bad: 5 tokens\n    read    "awful"' in classes


def test_dpo_shows_every_sample_of_a_side_and_a_reward_model_the_last(show):
    forgetful = byte_tokenizer()
    forgetful.chat_template = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('/')[-1]")
    forgetful.save_pretrained("forgetful")
    chosen = [*chat("A?", "hm/One")["messages"], *chat("B?", "Two")["messages"]]
    write("pairs.jsonl", [{"chosen": chosen, "rejected": chat("A?", "No")["messages"]}])
    dpo = show("task=dpo", "train_data=pairs.jsonl", "tokenizer=forgetful")
    assert read_back(dpo.splitlines())[1].split("<|endoftext|>") == ["hm/One", "Two", "No", ""]
    assert dpo.count("pairs.jsonl, line 1, chosen") == 2
    assert show("task=reward", "train_data=pairs.jsonl", "tokenizer=forgetful").count("line 1, chosen") == 1


def test_each_sample_of_a_packed_row_has_its_place_and_cuts_are_listed(show):
    shown = show("train_data=chats.jsonl", "packing=true", "--samples", "99")
    found = re.findall(r'chats.jsonl, line (\d+): .*\n +read +"user: Question (\d+)', shown)
    assert sorted(found) == sorted((str(n), str(n)) for n in range(1, 11)) and shown.count("Sample ") < 10
    write("long.jsonl", [chat("Hi", "Yes"), chat("x" * 200, "Yes"), chat("y" * 200, "No")])
    assert re.search(r"  cut .*:\n    long.jsonl, line 2\n    long.jsonl, line 3\n", show("train_data=long.jsonl"))


def test_mistakes_get_one_line(show, capsys):
    for word, message in [("--part=valid", "no valid data"), ("--samples=-1", "0 or more"), ("sed=1", "'seed'")]:
        assert main(["data", "model=ckpt", "train_data=chats.jsonl", word]) == 1
        assert message in capsys.readouterr().err


def test_any_text_and_its_marks_can_be_read_back():
    rng, tokenizer = random.Random(0), byte_tokenizer()
    parts = ["\x1b[2J", "\r", "\n", "\\n", '"', " ", "é北", "\u202e", "\u2028", '"\n    TRAINED "', "<|endoftext|>"]
    for _ in range(100):
        texts = ["".join(rng.choices(parts, k=rng.randint(1, 5))) for _ in range(4)]
        rows = [tokenizer.encode(text) for text in texts]
        labels = [token if n % 2 else -100 for n, row in enumerate(rows) for token in row]
        lines = format_passage(Passage([token for row in rows for token in row], labels), tokenizer)
        assert all(line.isprintable() for line in lines)
        assert read_back(lines) == ("".join(texts), texts[1] + texts[3])


def test_a_space_that_the_decoder_would_strip_is_shown():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁Tea": 0, "▁yes": 1}))
    backend.decoder = tokenizers.decoders.Metaspace()
    lines = format_passage(Passage([0, 1], [-100, 1]), Tokenizer(backend), each_token=True)
    assert lines == ["  2 tokens, 1 trained", '    read          0 "Tea"', '    TRAINED       1 " yes"']


def test_a_packed_row_comes_apart_and_a_long_passage_is_shortened():
    row = {"input_ids": [5, 6, 7, 8, 9], "labels": [5, 6, 7, -100, 9], "position_ids": [0, 1, 0, 1, 2]}
    assert next_token_passages(row) == [Passage([5, 6], [-100, 6]), Passage([7, 8, 9], [-100, -100, 9])]
    tokenizer = byte_tokenizer()
    lines = format_passage(Passage(tokenizer.encode(("x" * 500 + "\n") * 40)), tokenizer, shorten=True)
    assert len(lines) == 12 and max(map(len, lines)) < 130 and "(30 more lines)" in lines[6]
