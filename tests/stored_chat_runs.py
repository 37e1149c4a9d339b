"""Writes half-finished runs on chats. `tests/fixtures/v1/chats` is what it wrote under the release of format version 1:

    PYTHONPATH=THAT_RELEASE python tests/stored_chat_runs.py /tmp/chats

The chats are model-written.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch

import sat
from support import byte_tokenizer, tiny

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments }}{% endfor %}"
    "<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
COMMON = {"model": "policy", "seq_length": 32, "batch_size": 2, "train_iters": 3, "lr": 1e-2, "adam_eps": 1e-3}
COMMON |= {"log_interval": 1, "tensorboard": False}
RUNS = {
    "plain": COMMON | {"train_data": "plain.jsonl"},
    "system": COMMON | {"train_data": "system.jsonl"},
    "packed": COMMON | {"train_data": "plain.jsonl", "packing": True},
    "long": COMMON | {"train_data": "plain.jsonl", "seq_length": 8},
    "dpo": COMMON | {"task": "dpo", "train_data": "tools.jsonl"},
    "reward": COMMON | {"task": "reward", "train_data": "pairs.jsonl"},
}


def turns(*contents):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(contents)]


def calling(tool):
    call = {"type": "function", "function": {"name": tool, "arguments": {}}}
    result = {"role": "tool", "content": "1"}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, result, {"role": "assistant", "content": "ok"}]


def write_data():
    chats = [{"messages": turns("hi" * n, "yes", *["no", "so"][: 2 * (n % 2)])} for n in range(1, 5)]
    files = {
        "plain": chats,
        "system": [chat | {"system": "Fr"} for chat in chats],
        "tools": [{"prompt": turns("q" * n), "chosen": calling("f"), "rejected": calling("g")} for n in range(1, 5)],
        "pairs": [
            {"prompt": turns("q" * n), "chosen": turns("", "a")[1:], "rejected": turns("", "b")[1:]} for n in (1, 2)
        ],
    }
    for name, records in files.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def last_logits(model):
    with torch.no_grad():
        return model(torch.tensor([[3, 1, 4]]))[0].flatten()[-4:].tolist()


def main(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    write_data()
    policy = tiny(num_layers=1, hidden_size=4, num_attention_heads=1, vocab_size=257, max_sequence_length=32)
    settings = {"eos_token": "<|endoftext|>", "chat_template": TEMPLATE}
    policy.tokenizer = sat.tokenization.Tokenizer(byte_tokenizer().backend, settings)
    policy.save_pretrained("policy")
    expected = {}
    for name, config in RUNS.items():
        expected[name] = {"stored": last_logits(sat.train(config | {"save": name, "exit_interval": 2}))}
        expected[name]["finished"] = last_logits(sat.train(config))
        shutil.rmtree(Path(name, "logs"))
        for spare in [*Path(name).glob("*.png"), *Path(name).glob(".lock")]:
            spare.unlink()
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
