"""Tiny chat models with adapters, and `sat serve` processes on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import openai
import torch
from prometheus_client.parser import text_string_to_metric_families

import sat
from sat.model.mixins import LoraMixin
from sat.model.official import LLaMAModel
from sat.tokenization import Tokenizer
from serving.served_mixins import Faulty, Recurrence, Script, Slow, Steer
from support import ROOT, byte_tokenizer, randomize, tiny

#: Neither may ever show in a server's log.
KEY, SECRET = "key-of-the-tests-0123", "my-private-text"
CONTEXT, END = 4096, "<|end|>"
TEMPLATE = """{% for m in messages %}{{ raise_exception('no shouting') if m.content == 'HI' }}<|{{ m.role }}|>
{{- '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content }}{{ m.content }}<|end|>{% endfor %}
{{- '<|assistant|>' if add_generation_prompt }}{{ '<think></think>' if enable_thinking is false }}
{{- '<think>' if opens_thought }}"""
#: What the adapter "caller" writes, token by token. The markup is cut in odd places.
SCRIPT = ["<think>", " Hm, a die.\n", "</th", "ink>\n\nI will", " roll: 1 <", " 2.\n<tool", '_call>{"name": "roll", ']
SCRIPT += ['"arguments": {"sides": 6}}</tool_call>', '\n<tool_call>{"name": "roll", "arguments": {"sides": "é"}}', END]
RAISES, EXITS = "<|raise|>", "<|exit|>"
ADAPTERS = ("lora", "steer", "stateful", "caller", "slow", "faulty")


def write_models(folder):
    """Save a base model and each adapter in `folder`, and return the models that they were saved from."""
    torch.manual_seed(0)
    tokenizer = Tokenizer(byte_tokenizer().backend, {"eos_token": "<|endoftext|>"})
    tokenizer = tokenizer.with_tokens([END, "<|user|>", "<|assistant|>", RAISES, EXITS], special=True)
    tokenizer = tokenizer.with_tokens(SCRIPT)
    tokenizer.chat_template = TEMPLATE
    base = tiny(LLaMAModel, vocab_size=len(tokenizer), max_sequence_length=CONTEXT, eos_token_id=256)
    base.tokenizer = tokenizer
    base.save_pretrained(folder / "base")
    ids = tokenizer.convert_tokens_to_ids
    mixins = [LoraMixin(r=4), Steer(32), Recurrence(), Script(ids(SCRIPT)), Slow()]
    mixins += [Faulty(ids(RAISES), ids(EXITS), SECRET)]
    models = {"org/base": sat.AutoModel.from_pretrained(folder / "base")[0]}
    for name, mixin in zip(ADAPTERS, mixins, strict=True):
        model = models[name] = sat.AutoModel.from_pretrained(folder / "base")[0]
        model.add_mixin(name, mixin)
        if name == "lora":
            randomize(model.train_only(name), trainable_only=True)
        model.save_mixin(name, folder / name)
    return models


def serve_arguments(folder, *adapters):
    flags = [f"--adapter={name}={folder / name}" for name in adapters]
    return [folder / "base", "--name", "org/base", "--import", Path(__file__).with_name("served_mixins.py"), *flags]


class Client:
    """OpenAI's client and a plain one, for the server at `url`."""

    def __init__(self, url):
        self.url, self.root = url, url.removesuffix("/v1")
        self.openai = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120)
        self.http = httpx2.Client(base_url=self.root, headers={"authorization": f"Bearer {KEY}"}, timeout=120)

    def chat(self, content="Hello", model="org/base", **fields):
        """Return a completion, or a list of chunks, after checking them strictly against the client's own types."""
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        fields = {"max_tokens": 8, "temperature": 0} | fields
        result = self.openai.chat.completions.create(model=model, messages=messages, **fields)
        return [strictly(chunk) for chunk in result] if fields.get("stream") else strictly(result)

    def complete(self, prompt="Hello", model="org/base", **fields):
        result = self.openai.completions.create(model=model, prompt=prompt, **{"temperature": 0} | fields)
        return list(result) if fields.get("stream") else result

    def connect(self):
        return socket.create_connection(("127.0.0.1", httpx2.URL(self.url).port), timeout=60)

    def head(self, path, length):
        """Return the headers of a POST. Without a length, its body comes in chunks."""
        lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {KEY}"]
        lines += ["Content-Type: application/json"]
        lines += ["Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"]
        return "\r\n".join([*lines, "", ""]).encode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_for(self, name, value):
        wait_until(lambda: self.metric(name) == value)


def strictly(result):
    type(result).model_validate(result.to_dict(), strict=True)
    return result


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def events(response):
    """Return the data of a stream's events, each parsed unless it is the last word."""
    data = [event.removeprefix("data: ") for event in response.text.removesuffix("\n\n").split("\n\n")]
    return [text if text == "[DONE]" else json.loads(text) for text in data]


@contextmanager
def running(log, *arguments, launcher=()):
    """Start `sat serve` on a free port. Yield a `Client` that also has the `process`, and the `log` of its output."""
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    environment = os.environ | {"PYTHONPATH": paths, "SAT_API_KEY": KEY, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launcher, "-m", "sat", "serve", *arguments, "--port", "0"]
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment)
    try:
        wait_until(lambda: "/v1\n" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        client = Client(re.search(r"http://127\.0\.0\.1:\d+/v1", log.read_text())[0])
        client.process, client.log = process, log
        yield client
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()
    assert SECRET not in log.read_text() and KEY not in log.read_text()
