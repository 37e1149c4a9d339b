"""The chat example on the real SmolLM2, at a reduced length: train, `sat chat`, export, and transformers."""

import json
import subprocess
import sys

import pytest

from sat.cli import main
from sat.errors import DownloadError, ModelNotFoundError
from sat.resources import locate
from support import ROOT

QUESTIONS = ["What is the capital of Norway?", "How do I keep bread fresh?", "Why do cats purr?"]


def questions_in(name):
    lines = (ROOT / "examples/data" / name).read_text("utf-8").splitlines()
    return {json.loads(line)["messages"][0]["content"] for line in lines}


def test_the_held_out_chats_are_not_trained_on():
    assert not questions_in("chats.jsonl") & (questions_in("chats-valid.jsonl") | set(QUESTIONS))


@pytest.mark.slow
def test_the_manner_is_learnt_and_transformers_gives_the_same_replies(tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except (DownloadError, ModelNotFoundError) as error:
        pytest.skip(f"needs SmolLM2 from the Hugging Face hub: {error}")
    monkeypatch.chdir(ROOT)
    run, exported = tmp_path / "run", tmp_path / "hf"
    settings = ["epochs=1", "eval_interval=14", "device=cpu", f"save={run}"]
    assert main(["train", "examples/configs/chat-lora.yaml", *settings]) == 0

    command = [sys.executable, "-m", "sat", "chat", str(run), "--device", "cpu", "--max-new-tokens", "60"]
    chat = subprocess.run(command, input="\n/clear\n".join(QUESTIONS), capture_output=True, text=True, check=True)
    print(chat.stdout)
    assert chat.stdout.count("Ahoy, matey!") == chat.stdout.count("Fair winds!\n") == len(QUESTIONS)

    assert main(["export", str(run), str(exported), "--merge-lora"]) == 0
    model, tokenizer = AutoModelForCausalLM.from_pretrained(exported), AutoTokenizer.from_pretrained(exported)
    replies = ""
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=60)[0, inputs["input_ids"].size(1) :]
        replies += tokenizer.decode(new, skip_special_tokens=True) + "\n"
    assert replies == chat.stdout
