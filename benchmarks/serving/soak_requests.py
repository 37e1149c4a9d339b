"""The requests of the soak test: good ones with the answers of `generate`, and malformed and oversized ones."""

import json
import random
from dataclasses import dataclass
from typing import Any

from benchmarks.serving.client import CHAT, COMPLETIONS
from benchmarks.serving.prompts import passage
from benchmarks.serving.servers import BASE

#: The limit that the server is given, so that an oversized body is cheap to send.
MAX_BODY_MB = 1
_CLOSED = {"type": "object", "additionalProperties": False}
_SCHEMAS = [
    _CLOSED | {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"]},
    _CLOSED | {"properties": {"topic": {"enum": ["river", "bread", "market"]}}, "required": ["topic"]},
    {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "minItems": 1, "maxItems": 2},
]


@dataclass
class Good:
    """A request, and what `generate` alone answers to it."""

    path: str
    body: dict[str, Any]
    text: str
    finish_reason: str


@dataclass
class Bad:
    name: str
    body: dict[str, Any] | bytes
    status: int = 400
    path: str = CHAT
    content_type: str = "application/json"


def good_request(generator: random.Random, models: dict[str, Any]) -> Good:
    """Draw a request with a short answer. Each field of its body goes with the option of `generate` that it means."""
    name, length = generator.choice(list(models)), generator.randint(3, 12)
    body = {"model": name, "max_tokens": length, "temperature": 0}
    options = {"max_new_tokens": length, "temperature": 0.0}
    if generator.random() < 0.5:
        sampling = {"temperature": generator.choice([0.7, 1.0]), "seed": generator.randrange(10**6)}
        sampling |= generator.choice([{}, {"top_p": 0.9}, {"min_p": 0.1}, {"frequency_penalty": 1.0}])
        body, options = body | sampling, options | sampling
    if generator.random() < 0.2:
        body["stop"] = options["stop"] = [" the", ","]
    prompt = passage(generator, generator.choice([3, 8, 20, 60]))
    if generator.random() < 0.4:
        path, body["prompt"] = COMPLETIONS, prompt
    else:
        typed = generator.choice(["", "", "", models[name].tokenizer.eos_token or ""])
        path, prompt = CHAT, [{"role": "user", "content": f"{prompt}{typed} What is this about?"}]
        body["messages"], options["escape_special_tokens"] = prompt, True
        if "stop" not in body and generator.random() < 0.3:
            options["json_schema"] = schema = generator.choice(_SCHEMAS)
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    completion = models[name].generate(prompt, details=True, **options)
    return Good(path, body, completion.text, completion.finish_reason)


def _chat(content: str = "Hello", **fields: Any) -> dict[str, Any]:
    return {"model": BASE, "messages": [{"role": "user", "content": content}], "max_tokens": 4} | fields


def _with_schema(schema: dict[str, Any]) -> dict[str, Any]:
    return _chat(response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}})


def malformed_requests() -> list[Bad]:
    completion = {"model": BASE, "prompt": "Hello", "max_tokens": 4}
    return [
        Bad("unfinished JSON", json.dumps(_chat()).encode()[:-9]),
        Bad("no UTF-8", b'{"model": "\xff\xfe"}'),
        Bad("an empty body", b""),
        Bad("a list for a body", b"[1, 2]"),
        Bad("NaN", json.dumps(_chat(temperature=float("nan"))).encode()),
        Bad("a lone surrogate", _chat("\ud800")),
        Bad("no messages", _chat(messages=[])),
        Bad("text for messages", _chat(messages="Hello")),
        Bad("no role", _chat(messages=[{"content": "Hello"}])),
        Bad("a negative length", _chat(max_tokens=-1)),
        Bad("text for a number", _chat(temperature="hot", stream=True)),
        Bad("an unknown field", _chat(colour="red")),
        Bad("a broken schema", _with_schema({"type": "nothing"})),
        Bad("a broken pattern", completion | {"regex": "(a"}, path=COMPLETIONS),
        Bad("an id beyond the vocabulary", completion | {"prompt": [10**8]}, path=COMPLETIONS),
        Bad("an unknown model", _chat(model="nobody"), 404),
        Bad("an unknown route", completion, 404, "/v1/nothing"),
        Bad("another content type", _chat(), 415, content_type="text/plain"),
    ]


def oversized_requests(context: int) -> list[Bad]:
    """Return requests past the server's limits, for a model that reads `context` tokens."""
    return [
        Bad("a huge body", _chat("a" * (MAX_BODY_MB * 2**20 + 1)), 413),
        Bad("a prompt beyond the context", _chat("a b " * context)),
        Bad("an answer beyond the context", _chat(max_tokens=context + 1)),
        Bad("too many samples", _chat(n=10_000)),
        Bad("too many messages", _chat(messages=_chat()["messages"] * 5000)),
        Bad("too many stops", _chat(stop=[str(number) for number in range(1000)])),
        Bad("a huge schema", _with_schema({"enum": [f"value {number}" for number in range(40_000)]})),
        Bad("deep nesting", b"[" * 100_000 + b"]" * 100_000),
    ]
