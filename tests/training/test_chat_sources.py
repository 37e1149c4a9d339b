"""The same chats give the same first training step, in every form and in every container."""

import json

import pytest
import torch

import sat
from containers import CONTAINERS, stored
from runs import figures
from sat.tokenization import Tokenizer
from support import byte_tokenizer, tiny

#: It prints every call and schema in full, so a null that a container adds would change the tokens.
TEMPLATE = (
    "{% if tools %}tools:{{ tools | tojson }};{% endif %}"
    "{% for message in messages %}{{ message.role }}:{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|endoftext|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}


def turn(role, content):
    return {"role": role, "content": content}


def chat_with_tool(name, argument, value, kind):
    schema = {"name": name, "parameters": {"properties": {argument: {"type": kind}}}}
    call = {"type": "function", "function": {"name": name, "arguments": {argument: value}}}
    messages = [turn("user", f"Use {name}."), turn("assistant", None) | {"tool_calls": [call]}]
    messages += [turn("tool", "7"), turn("assistant", "It is 7.")]
    return {"messages": messages, "tools": [{"type": "function", "function": schema}]}


PLAIN = [
    {"messages": [turn("user", 'Say "é, à".'), turn("assistant", "é, à\nThere.")]},
    {"messages": [turn("system", "Be brief."), turn("user", "Add.\n\n1+1"), turn("assistant", "2")]},
    {"messages": [turn("user", "Hi"), turn("assistant", "Hello"), turn("user", "Bye"), turn("assistant", "Bye!")]},
]
#: Alpaca has no way to write a tool call.
CHATS = {
    "plain": PLAIN,
    "tools": [*PLAIN, chat_with_tool("f", "city", "Oslo", "string"), chat_with_tool("g", "n", 3, "integer")],
}


def as_messages(chat):
    return chat


def as_messages_with_nulls(chat):
    return {"tools": None} | chat | {"messages": [{"tool_calls": None} | message for message in chat["messages"]]}


def as_completion(chat):
    messages = chat["messages"]
    start = [message["role"] for message in messages].index("assistant")
    return {"prompt": messages[:start], "completion": messages[start:], "tools": chat.get("tools")}


def as_sharegpt(chat):
    turns = []
    for message in chat["messages"]:
        if "tool_calls" in message:
            turns.append({"from": "function_call", "value": json.dumps(message["tool_calls"][0]["function"])})
        else:
            turns.append({"from": SPEAKERS[message["role"]], "value": message["content"]})
    return {"conversations": turns, "tools": json.dumps(chat["tools"]) if "tools" in chat else None}


def as_alpaca(chat):
    texts = [message["content"] for message in chat["messages"]]
    system = texts.pop(0) if chat["messages"][0]["role"] == "system" else None
    instruction, _, extra = texts[-2].partition("\n\n")
    history = [texts[start : start + 2] for start in range(0, len(texts) - 2, 2)]
    return {"system": system, "instruction": instruction, "input": extra, "output": texts[-1], "history": history}


FORMS = [as_messages, as_messages_with_nulls, as_completion, as_sharegpt]
CASES = [("tools", form) for form in FORMS] + [("plain", as_alpaca)]


def first_step(source, count, folder):
    """Return the metrics of one step on all the chats, and the weights after it."""
    model = tiny(vocab_size=257, max_sequence_length=256, eos_token_id=256)
    model.tokenizer = Tokenizer(byte_tokenizer().backend, {"eos_token": "<|endoftext|>", "chat_template": TEMPLATE})
    settings = {"train_data": source, "batch_size": count, "train_iters": 1, "packing": False, "warmup": 0}
    sat.train(settings | {"save": folder, "log_interval": 1, "tensorboard": False}, model)
    return figures(folder), model.state_dict()


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(("name", "form"), CASES)
def test_the_first_step_is_that_of_messages_in_jsonl(name, form, container, tmp_path, monkeypatch):
    monkeypatch.setenv("SAT_HOME", str(tmp_path / ".home"))
    monkeypatch.setattr("sat.training.logging.Metrics.plot", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    chats = CHATS[name]
    expected, expected_weights = first_step(stored(chats, "jsonl", "plain"), len(chats), tmp_path / "expected")
    found, weights = first_step(stored([form(chat) for chat in chats], container), len(chats), tmp_path / "found")
    assert found == expected and found[0]["loss"] > 0
    assert all(torch.equal(weights[key], expected_weights[key]) for key in weights)
