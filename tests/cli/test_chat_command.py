"""`sat chat`, through pipes and through a real terminal."""

import io
import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import sat
from sat.cli import main
from sat.model.mixins import LoraMixin
from support import byte_tokenizer, tiny

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}{{ 'quiet' if enable_thinking is false }}a:{% endif %}"
)
SHORT = ["--max-new-tokens", "8"]


def user(text):
    return {"role": "user", "content": text}


def replies(model, questions, start=(), seed=None, **options):
    """What `generate` answers to each question in turn, a line each."""
    messages, result = list(start), ""
    for number, question in enumerate(questions):
        messages.append(user(question))
        reply = model.generate(messages, max_new_tokens=8, seed=None if seed is None else seed + number, **options)
        messages.append({"role": "assistant", "content": reply})
        result += reply + "\n"
    return result


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny(vocab_size=257, max_sequence_length=100, eos_token_id=256)
    model.tokenizer = byte_tokenizer()
    model.tokenizer.chat_template = TEMPLATE
    model.save_pretrained("ckpt")
    return model


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(text, *words, name="ckpt", status=0, encoding="utf-8"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(text.encode(encoding)))))
        capsys.readouterr()
        assert main(["chat", name, "--device", "cpu", *words]) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pipe_gets_only_the_replies_and_they_have_history(model, chat, encoding):
    words = ["--system", "Be", "--template-arg", "enable_thinking=False", *SHORT]
    out, err = chat("é\r\n\r\nTwo\\\nlines\n/exit\nunread\n", *words, encoding=encoding)
    system = [{"role": "system", "content": "Be"}]
    assert out == replies(model, ["é", "Two\nlines"], system, template_args={"enable_thinking": False})
    assert "Greedy decoding" in err and "cut after 8 tokens" in err


def test_commands(model, chat):
    out, _ = chat("A\n/clear\nB\nC\n/undo\nD\n/clear\n/system Be\n/etc/hosts is what?", *SHORT)
    last_d = replies(model, "BD").removeprefix(replies(model, "B"))
    last = replies(model, ["/etc/hosts is what?"], [{"role": "system", "content": "Be"}])
    assert out == replies(model, "A") + replies(model, "BC") + last_d + last
    assert "Did you mean '/clear'?" in chat("/claer\n", status=1).err


@pytest.mark.parametrize(
    ("stored", "flags", "options"),
    [
        ({"do_sample": True}, [], {"top_k": 50}),
        ({"do_sample": True, "temperature": 3, "top_k": 9}, ["--top-k", "99"], {"temperature": 3, "top_k": 99}),
        ({"do_sample": True, "repetition_penalty": 2}, ["--temperature", "0"], {"repetition_penalty": 2}),
        ({"do_sample": True, "min_p": 0.5}, [], {"top_k": 50, "min_p": 0.5}),
        ({"temperature": 3, "top_p": 0.9, "min_p": 0.5}, [], {}),
        ({"temperature": 3, "top_p": 0.9}, ["--temperature", "2"], {"temperature": 2, "top_p": 0.9}),
    ],
)
def test_the_checkpoints_settings_count_and_flags_override_them(model, chat, stored, flags, options):
    Path("ckpt/generation_config.json").write_text(json.dumps(stored | {"typical_p": 0.1, "num_beams": 1}))
    out, err = chat("A\nB\n", "--seed", "4", *SHORT, *flags)
    assert out == replies(model, "AB", seed=4, **options)
    assert all(f"{name} {value}" in err for name, value in options.items()) and "not applied: typical_p." in err


def test_a_full_context_drops_the_oldest_turns_but_not_the_system_prompt(model, chat):
    out, err = chat(f"{'x' * 50}\n{'y' * 50}\n", "--system", "Be", *SHORT)
    system = [{"role": "system", "content": "Be"}]
    assert out == replies(model, ["x" * 50], system) + replies(model, ["y" * 50], system)
    assert "oldest 2 messages are dropped" in err
    assert "Shorten it" in chat("z" * 100, status=1).err


def test_an_adapter_and_a_run_open(model, chat):
    plain = chat("A", *SHORT).out
    tuned, _ = sat.AutoModel.from_pretrained("ckpt")
    tuned.add_mixin("lora", LoraMixin(r=2))
    for parameter in tuned.parameters():
        if parameter.dim() == 2 and not parameter.any():
            parameter.data.normal_()
    tuned.save_mixin("lora", "adapter")
    assert chat("A", *SHORT, name="adapter").out == replies(tuned, "A") != plain
    trained = sat.train({"model": "ckpt", "train_data": "generated", "train_iters": 2, "lr": 0.1, "save": "run"})
    assert chat("A", *SHORT, name="run").out == replies(trained, "A") != plain


def test_mistakes(model, chat):
    assert "NAME=VALUE" in chat("A", "--template-arg", "thinking", status=1).err
    assert "not UTF-8" in chat("é\n", status=1, encoding="latin-1").err
    Path("ckpt/generation_config.json").write_text('{"do_sample": true, "top_p": 7}')
    assert "generation_config.json: top_p" in chat("A", status=1).err
    model.tokenizer.chat_template = None
    model.save_pretrained("base")
    assert "base has no chat template" in chat("A", name="base", status=1).err


#: Makes the terminal the process's own, so that Ctrl-C reaches it, and has the model write escape codes without end.
ON_A_TERMINAL = """
import fcntl, signal, sys, termios, torch
from sat.cli import main
from sat.generation.sampling import Sampler
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)
Sampler.choose = lambda self, logits, decoder: torch.tensor([ESCAPE])
sys.exit(main(["chat", "long", "--device", "cpu", "--max-new-tokens", "20000"]))
"""


def test_on_a_terminal(model):
    pty = pytest.importorskip("pty")
    long = tiny(vocab_size=257, max_sequence_length=100_000)
    long.tokenizer = model.tokenizer
    long.save_pretrained("long")
    script = ON_A_TERMINAL.replace("ESCAPE", str(model.tokenizer.encode("\x1b")[0]))
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = os.environ | {"TERM": "dumb"}
    process = subprocess.Popen([sys.executable, "-c", script], start_new_session=True, env=environment, **streams)
    os.close(theirs)

    def type_and_wait(keys, expected):
        os.write(ours, keys)
        screen = b""
        while expected not in screen:
            assert select.select([ours], [], [], 120)[0], screen
            screen += os.read(ours, 4096)
        assert b"\x1b" not in screen

    try:
        type_and_wait(b"", b"leaves.\r\n> ")
        for _ in range(2):  # the model still works after it was interrupted
            type_and_wait(b"Hi\n", rb"\x1b\x1b\x1b")
            type_and_wait(b"\x03", b"(Stopped.)\r\n> ")
        type_and_wait(b"/nonsense\n", b"lists them.)\r\n> ")
        type_and_wait(b"half a li", b"half a li")
        while psutil.Process(process.pid).status() == psutil.STATUS_RUNNING:
            time.sleep(0.01)  # Python's readline sees a signal only while it waits for a key
        type_and_wait(b"\x03", b"leaves.)\r\n> ")
        os.write(ours, b"\x04")
        assert process.wait(120) == 0
    finally:
        process.kill()
        os.close(ours)
