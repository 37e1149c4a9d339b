"""Control characters from users' files reach the terminal as text, in errors, warnings and the commands' output."""

import io
import sys
from pathlib import Path

import pytest

from sat import errors
from sat.cli import main
from sat.model import BaseModel
from sat.training.logging import Console
from support import byte_tokenizer, edit_json, tiny

#: Sets the window's title, clears the screen in two ways, returns to the line's start and reverses the text.
RAW = "\x1b]0;a\x07\x1b[2J\x9b2J\r\u202eb"
SHOWN = r"\x1b]0;a\x07\x1b[2J\x9b2J\r\u202eb"


def is_harmless(text):
    return not set(text) & set("\x1b\x07\x9b\r\u202e")


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny(vocab_size=257)
    model.tokenizer = byte_tokenizer()
    model.save_pretrained("ckpt")


def test_ordinary_text_is_unchanged():
    text = "café 北京 👨\u200d🔧 C:\\data\n\tعربي"
    assert errors.printable(text) == text


@pytest.mark.parametrize("name", [name for name in errors.__all__ if name.endswith("Error")])
def test_every_error(name):
    assert str(getattr(errors, name)(f"a\n{RAW}")) == f"a\n{SHOWN}"


def test_a_warning():
    with pytest.warns(errors.SatWarning) as caught:
        errors.warn(RAW)
    assert str(caught[0].message) == SHOWN


def test_a_class_name_in_a_config(checkpoint, capsys):
    edit_json(Path("ckpt/model_config.json"), model_class=RAW)
    main(["inspect", "ckpt"])
    assert main(["generate", "ckpt", "Hi"]) == 1
    printed = capsys.readouterr()
    assert is_harmless(printed.out + printed.err) and SHOWN in printed.out + printed.err


def test_a_run_prints_and_logs_its_labels(checkpoint, capsys):
    label = RAW.replace("\r", "")
    Path("a.csv").write_text(f"text,label\nx,a\ny,{label}\n", encoding="utf-8")
    settings = ["task=classify", "model=ckpt", "train_data=a.csv", "seq_length=8", "train_iters=1", "tensorboard=false"]
    assert main(["train", *settings, "save=run"]) == 0
    printed = capsys.readouterr()
    for text in (printed.out + printed.err, Path("run/logs/rank_0.log").read_text(encoding="utf-8")):
        assert is_harmless(text) and SHOWN.replace(r"\r", "") in text


def test_a_message_of_a_task(tmp_path, capsys):
    with Console(tmp_path, rank=0) as console:
        console.say(RAW)
    assert capsys.readouterr().err == SHOWN + "\n"
    assert (tmp_path / "logs/rank_0.log").read_text().endswith(SHOWN + "\n")


@pytest.mark.parametrize(("is_terminal", "expected"), [(True, SHOWN), (False, RAW)])
def test_generated_text_is_escaped_only_for_a_terminal(is_terminal, expected, checkpoint, monkeypatch):
    output = io.StringIO(newline="")
    output.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdout", output)
    monkeypatch.setattr(BaseModel, "stream", lambda *_, **__: iter(RAW))
    assert main(["generate", "ckpt", "Hi", "--device", "cpu"]) == 0
    assert output.getvalue() == expected + "\n"
