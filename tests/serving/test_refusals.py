"""What a real server refuses, how it says so, and that it goes on serving."""

import copy
import json
import random
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
from openai.types import ErrorObject

from serving.servers import CONTEXT, KEY, RAISES, SECRET, events

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
CHAT, COMPLETE, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
USER = {"role": "user", "content": SECRET}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {"a": {}}}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
VALID = {
    CHAT: {"model": "org/base", "messages": [USER], "max_tokens": 1},
    COMPLETE: {"model": "org/base", "prompt": SECRET, "max_tokens": 1},
    EMBED: {"model": "org/base", "input": SECRET},
}
JSON = {"content-type": "application/json"}


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return ErrorObject.model_validate(response.json()["error"], strict=True)


def post(server, route, changes):
    """Unlike httpx2, json.dumps writes NaN and half a surrogate pair."""
    return server.http.post(route, content=json.dumps(VALID[route] | changes), headers=JSON)


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def tool(**function):
    return {"tools": [{"type": "function", "function": {"name": "f"} | function}]}


def calling(arguments):
    call = CALL | {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [USER, {"role": "assistant", "tool_calls": [call]}]}


WRONG = [
    *((CHAT, {name: value}, name) for name, value in {"model": None, "messages": [], "temprature": 1}.items()),
    *((CHAT, {"temperature": value}, "temperature") for value in (-1, 2.5, "1", True, float("nan"), float("inf"))),
    *((CHAT, {"max_tokens": value}, "max_tokens") for value in (0, 1.5, 10**30, 1e300)),
    *((CHAT, {name: value}, name) for name, value in {"n": 33, "seed": 2**63, "store": True, "audio": {}}.items()),
    *((CHAT, {name: value}, name) for name, value in {"top_logprobs": 2, "min_tokens": 2, "regex": "("}.items()),
    *((CHAT, {"logit_bias": {key: 1}}, "logit_bias") for key in ("-1", "999", "a")),
    (CHAT, {"logit_bias": {"1": 101}}, "logit_bias.1"),
    (CHAT, {"max_completion_tokens": 2}, "max_tokens"),
    (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
    (CHAT, {"stop": ["a"] * 17}, "stop"),
    (CHAT, {"stop": ["a", 1]}, "stop[1]"),
    (CHAT, {"stop": "a" * 257}, "stop[0]"),
    (CHAT, {"stream_options": {"include_obfuscation": True}}, "stream_options.include_obfuscation"),
    (CHAT, {"regex": "a", "ignore_eos": True}, "ignore_eos"),
    (CHAT, {"max_tokens": None, "n": 32, "logprobs": True, "top_logprobs": 20}, "logprobs"),
    (CHAT, {"messages": [USER] * 2049}, "messages"),
    (CHAT, {"messages": [USER, {"role": "robot", "content": "a"}]}, "messages[1].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [USER | {"content": "\ud800"}]}, "messages[0].content"),
    (CHAT, {"messages": [USER | {"\udc00": 1}]}, "messages[0]"),
    (CHAT, {"messages": [USER | {"content": [{"type": "input_audio"}]}]}, "messages[0].content[0].type"),
    (CHAT, {"messages": [USER | {"content": [{"type": "image_url"}]}]}, "messages[0].content[0].image_url"),
    (CHAT, {"messages": [USER, {"role": "tool", "content": "a", "tool_call_id": "1"}]}, "messages[1].tool_call_id"),
    *((CHAT, calling(text), "messages[1].tool_calls[0].function.arguments") for text in ("{", "[]", "[" * 9999)),
    (CHAT, calling('{"a": "\\ud800"}'), "messages[1].tool_calls[0].function.arguments.a"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
    (CHAT, schema_format({"type": "thing"}), "response_format"),
    (CHAT, schema_format({"const": "a" * 100_000}), "response_format.json_schema.schema"),
    (CHAT, schema_format({"type": "thing"}) | tool(strict=True), "response_format"),
    (CHAT, {"regex": "a"} | tool(), "regex"),
    (CHAT, {"min_tokens": 1} | tool(strict=True), "min_tokens"),
    (CHAT, {"tools": [TOOL] * 2}, "tools"),
    (CHAT, {"tools": [TOOL] * 129}, "tools"),
    (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type"),
    (CHAT, tool(name="a b"), "tools[0].function.name"),
    (CHAT, tool(description="a" * 256_000), "tools"),
    (CHAT, schema_format({}) | tool(strict=True, parameters={"not": {"const": {}}}), "tools"),
    (CHAT, tool(parameters={"properties": {"a": 1}}), "tools[0].function.parameters.properties.a"),
    (CHAT, tool(parameters={"not": {"const": {}}}) | {"tool_choice": "required"}, "tools"),
    (CHAT, tool() | {"tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice.function.name"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    *(
        (CHAT, {"chat_template_kwargs": {name: value}}, f"chat_template_kwargs.{name}")
        for name, value in {"chat_template": "{{ 1 }}", "messages": 1, "enable_thinking": "<|end|>", "b": 1}.items()
    ),
    *((COMPLETE, {"prompt": value}, "prompt") for value in (None, [], [999], [-1], [2**63], ["a"] * 257)),
    (COMPLETE, {"prompt": [[1, True]]}, "prompt[0][1]"),
    (COMPLETE, {"prompt": ["a"] * 9, "n": 32}, "prompt"),
    *((COMPLETE, {name: value}, name) for name, value in {"best_of": 2, "suffix": "a", "logprobs": 21}.items()),
    *((EMBED, {"input": value}, "input") for value in ("", [], [1, 2], ["a"] * 2049, ["a" * 10_000] * 201)),
    *((EMBED, {name: value}, name) for name, value in {"dimensions": 8, "encoding_format": "int8"}.items()),
]


def test_a_field_that_cannot_be_honoured_is_a_400_that_names_it(server):
    for route, changes, param in WRONG:
        error = error_of(post(server, route, changes), 400)
        assert (error.param, error.type) == (param, "invalid_request_error"), error


def test_null_neutral_values_and_fields_without_effect_are_accepted(server):
    changes = {"audio": None, "unknown": None, "store": False, "modalities": ["text"], "user": "me", "metadata": {}}
    changes |= {"tools": [], "tool_choice": "auto", "stop": [""], "n": 1.0, "seed": -1, "top_logprobs": 0}
    changes |= {"response_format": {"type": "text"}, "chat_template_kwargs": {"thinking": False}}
    assert post(server, CHAT, changes).status_code == 200
    for choice in ("auto", "required"):
        nulls = tool(parameters={"type": "object", "properties": None, "required": None})
        assert post(server, CHAT, nulls | {"tool_choice": choice}).status_code == 200
    assert post(server, CHAT, tool(parameters={"properties": {"anything": True}})).status_code == 200
    assert post(server, COMPLETE, {"best_of": 1, "suffix": None}).status_code == 200
    assert post(server, EMBED, {"dimensions": 32}).status_code == 200


def test_a_text_that_does_not_fit_the_context_has_openais_code(server):
    cases = [(COMPLETE, {"max_tokens": CONTEXT}, "prompt"), (EMBED, {"input": "a" * (CONTEXT + 1)}, "input")]
    cases += [(CHAT, {"messages": [USER | {"content": "a" * size}]}, "messages") for size in (CONTEXT, 33 * CONTEXT)]
    for route, changes, param in cases:
        error = error_of(post(server, route, changes), 400)
        assert (error.param, error.code) == (param, "context_length_exceeded") and "max_new_tokens" not in error.message
    assert "characters" in error.message  # the last was not tokenized


def test_a_body_that_is_no_json_object_is_a_400(server):
    nested = b'{"metadata": ' + b"[" * 70 + b"]" * 70 + b"}"
    for body in (b"", b"{", b"[]", b"null", b'{"a": "\xff"}', b"[" * 100_000, nested, b'{"n": 1' + b"0" * 5000 + b"}"):
        error_of(server.http.post(CHAT, content=body, headers=JSON), 400)


def test_no_change_to_a_valid_request_is_a_500(server):
    history = [USER | {"content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "tool_calls": [CALL]}]
    history += [{"role": "tool", "tool_call_id": "1", "content": "b"}]
    shared = {"temperature": 1, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "n": 2, "stop": ["a"], "logit_bias": {"1": 1}}
    shared |= {"seed": 1, "repetition_penalty": 2, "stream": True, "stream_options": {"include_usage": True}}
    chat = shared | {"messages": history, "tools": [TOOL], "tool_choice": "required", "logprobs": True}
    complete = shared | {"prompt": [[1, 2], "a"], "echo": True, "logprobs": 2} | schema_format({"type": "array"})
    values = [None, True, -1, 0, 2, 1e-30, 2**63, 1e300, "", "a", "#", [], [[]], [None], {}, {"a": None}, {"$ref": "#"}]
    draw, statuses = random.Random(0), set()
    for _ in range(300):
        route, fields = draw.choice([(CHAT, chat), (CHAT, chat), (COMPLETE, complete)])
        fields = copy.deepcopy(fields)
        holder, key = draw.choice(list(places_in(fields)))
        holder[key] = draw.choice(values)
        response = post(server, route, fields)
        assert response.status_code in (200, 400) and "server_error" not in response.text, fields
        statuses.add(response.status_code)
    assert statuses == {200, 400}


def places_in(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places_in(item)


def test_the_client_raises_its_own_class_for_each_error(server):
    with pytest.raises(openai.BadRequestError, match="no shouting") as refused:
        server.chat("HI")
    assert str(server.log.parent) not in refused.value.message and refused.value.param == "messages"
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key=KEY[:-1]).models.list()
    with pytest.raises(openai.PermissionDeniedError):
        server.chat(extra_headers={"origin": "https://site.example"})
    with pytest.raises(openai.NotFoundError, match="org/base, lora, steer") as missing:
        server.chat(model="gpt-4o")
    assert (missing.value.code, missing.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve("org/other")


def test_other_routes_and_methods_get_openais_error_body(server):
    for path in ("/", "/docs", "/redoc", "/openapi.json", "/v1/responses", "/health/"):
        assert error_of(server.http.get(path), 404).code == "unknown_url"
    for response in (server.http.get(CHAT), server.http.options(CHAT)):
        assert error_of(response, 405) and response.headers["allow"] == "POST"


def test_every_route_but_health_needs_the_key(server):
    with httpx2.Client(base_url=server.root) as stranger:
        assert stranger.get("/health").json() == {"status": "ok"}
        for path in ("/metrics", "/v1/models", "/other", f"/v1/models?api_key={KEY}"):
            assert error_of(stranger.get(path), 401).code == "invalid_api_key"
        for header in (KEY, f"Basic {KEY}", f"Bearer {KEY}0", "Bearer", b"Bearer \xe9"):
            error_of(stranger.post(CHAT, json=VALID[CHAT], headers={"authorization": header}), 401)


def test_a_web_page_cannot_call_the_server(server):
    for host in ("localhost", "LOCALHOST:80", "127.0.0.1:1", "[::1]:8000", "llm.example:443"):
        assert server.http.get("/health", headers={"host": host}).status_code == 200
    for host in ("site.example", "localhost.site.example", "192.0.2.1", "localhost@site.example", "localhost:a", ""):
        assert error_of(server.http.get("/health", headers={"host": host}), 403).code == "host_not_allowed"
    for origin in ("null", "http://site.example", "http://127.0.0.1:1"):
        for method in ("POST", "OPTIONS"):
            response = server.http.request(method, CHAT, json=VALID[CHAT], headers={"origin": origin})
            assert error_of(response, 403) and "access-control-allow-origin" not in response.headers
    assert server.http.get("/health", headers={"origin": server.root}).status_code == 200
    for headers in ({}, {"content-type": "text/plain"}, {"content-type": "text/plain; application/json"}):
        error_of(server.http.post(CHAT, content=json.dumps(VALID[CHAT]), headers=headers), 415)


def test_a_large_body_is_a_413_also_in_chunks_and_before_it_is_sent(server):
    error_of(post(server, CHAT, {"user": "a" * (3 << 20)}), 413)
    error_of(server.http.post(CHAT, content=iter([b" " * (1 << 20)] * 4), headers=JSON), 413)
    error_of(server.http.post(CHAT, content=b"[" + b"0," * 1_000_000 + b"0]", headers=JSON), 413)
    with server.connect() as connection:
        connection.sendall(server.head(CHAT, 10**12))
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_rows(server, stream):
    body = json.dumps({"model": "slow", "prompt": ["a", "b"], "max_tokens": 4000, "ignore_eos": True, "stream": stream})
    before = server.metric("sat_requests_total", status="499")
    with server.connect() as connection:
        connection.sendall(server.head(COMPLETE, len(body)) + body.encode())
        server.wait_for("sat_running_rows", 2)
    server.wait_for("sat_running_rows", 0)
    assert server.metric("sat_requests_total", status="499") == before + 1


def test_a_hook_that_raises_fails_only_its_request_and_its_message_goes_nowhere(server, models):
    def ask(prompt):
        return post(server, COMPLETE, {"model": "faulty", "prompt": prompt, "max_tokens": 9, "temperature": 0})

    with ThreadPoolExecutor(3) as pool:
        first, failed, last = pool.map(ask, ["one", RAISES, "two"])
    assert [r.json()["choices"][0]["text"] for r in (first, last)] == models["org/base"].generate(
        ["one", "two"], max_new_tokens=9
    )
    assert error_of(failed, 500).type == "server_error" and SECRET not in failed.text
    with pytest.raises(openai.InternalServerError):
        server.complete(RAISES, "faulty", stream=True)
    log = server.log.read_text()
    assert "ValueError" in log and "UserWarning" in log and "served_mixins.py" in log and SECRET not in log


def test_an_error_in_mid_stream_is_an_event(server, models):
    fields = {"logit_bias": {str(models["faulty"].tokenizer.convert_tokens_to_ids(RAISES)): 100}}
    first, last = events(post(server, COMPLETE, fields | {"model": "faulty", "max_tokens": 5, "stream": True}))
    assert first["choices"][0]["text"] == RAISES and last["error"]["type"] == "server_error"
    with pytest.raises(openai.APIError, match="failed on this request"):
        server.chat(model="faulty", stream=True, **fields)


def test_metrics_count_tokens_and_neither_they_nor_the_log_hold_a_clients_text(server):
    names = ("sat_prompt_tokens_total", "sat_completion_tokens_total", "sat_first_token_seconds_count")
    before = [server.metric(name, model="lora") for name in names]
    usage = server.chat(SECRET, "lora").usage
    gained = [server.metric(name, model="lora") - count for name, count in zip(names, before, strict=True)]
    assert gained == [usage.prompt_tokens, usage.completion_tokens, 1]

    server.http.get(f"/{SECRET}?key={KEY}")
    server.http.get(f"/v1/models/{SECRET}")
    post(server, CHAT, {"model": SECRET})
    with server.connect() as connection:
        connection.sendall(f"{SECRET} {KEY}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 400")
    for text in (server.http.get("/metrics").text, server.log.read_text()):
        assert SECRET not in text and KEY not in text
