"""OpenAI's client against a real server: each answer is that of the model alone."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch
from openai.lib.streaming.chat import ChatCompletionStreamState

from sat.errors import SatWarning
from sat.tokenization.tool_format import with_tools
from serving.servers import ADAPTERS, CONTEXT, END, events, strictly
from support import close

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
HELLO = [{"role": "user", "content": "Hello"}]
SIDES = {"type": "object", "properties": {"sides": {"type": "integer"}}}
ROLL = {"type": "function", "function": {"name": "roll", "description": "Rolls a die.", "parameters": SIDES}}


class Colour(pydantic.BaseModel):
    name: Literal["red", "<tool_call>", "</think>"]


class Paint(pydantic.BaseModel):
    colour: Colour
    is_wet: bool


def text_of(chunks, index=0):
    return "".join(c.delta.content or "" for chunk in chunks for c in chunk.choices if c.index == index)


def added_up(chunks):
    """Return the completion that OpenAI's client makes of a stream."""
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def test_32_concurrent_requests_of_mixed_lengths_and_adapters_each_equal_generate_alone(server, models):
    draw, names = random.Random(0), ["org/base", "lora", "steer", "stateful"]
    cases = [
        (names[number % 4], "".join(draw.choices("abc déf", k=draw.choice([1, 9, 60, 300]))), draw.randint(1, 24))
        for number in range(32)
    ]

    def ask(number):
        name, text, steps = cases[number]
        if number % 3 == 0:
            return server.complete(text, name, max_tokens=steps).choices[0].text
        if number % 3 == 1:
            return text_of(server.chat(text, name, max_tokens=steps, stream=True))
        return server.chat(text, name, max_tokens=steps).choices[0].message.content

    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(ask, range(32)))
    for number, (name, text, steps) in enumerate(cases):
        prompt = [{"role": "user", "content": text}] if number % 3 else text
        assert answers[number] == models[name].generate(prompt, max_new_tokens=steps), number
    assert len({models[name].generate("Hello", max_new_tokens=8) for name in names}) == 4


@pytest.mark.parametrize(
    ("fields", "extra", "options"),
    [
        ({"temperature": openai.omit}, {}, {"temperature": 1.0}),
        ({"temperature": 1.5, "top_p": 0.7}, {"top_k": 9}, {"temperature": 1.5, "top_p": 0.7, "top_k": 9}),
        ({"temperature": 1}, {"min_p": 0.4, "top_k": -1}, {"temperature": 1.0, "min_p": 0.4}),
        ({"temperature": 1, "top_p": 0}, {}, {}),
        ({"logit_bias": {"70": 6}, "frequency_penalty": 1.5}, {}, {"logit_bias": {70: 6}, "frequency_penalty": 1.5}),
        ({"logit_bias": {"70": 3}, "presence_penalty": 2}, {}, {"logit_bias": {70: 3}, "presence_penalty": 2}),
        ({"logit_bias": {"70": 6}}, {"repetition_penalty": 50}, {"logit_bias": {70: 6}, "repetition_penalty": 50}),
        ({"logit_bias": {"256": 99}}, {"min_tokens": 3}, {"logit_bias": {256: 99}, "min_new_tokens": 3}),
        ({"logit_bias": {"256": 99}}, {"ignore_eos": True}, {"logit_bias": {256: 99}, "eos_token_id": []}),
        ({"reasoning_effort": "none"}, {}, {"template_args": {"enable_thinking": False}}),
        ({}, {"chat_template_kwargs": {"enable_thinking": False}}, {"template_args": {"enable_thinking": False}}),
    ],
)
def test_each_field_does_what_its_option_of_generate_does(server, models, fields, extra, options):
    answer = server.chat(seed=5, max_tokens=openai.omit, max_completion_tokens=12, extra_body=extra, **fields)
    assert answer.choices[0].message.content == models["org/base"].generate(HELLO, seed=5, max_new_tokens=12, **options)


def test_samples_follow_the_seed_and_a_stream_adds_up_to_them(server, models):
    fields = {"temperature": 1, "n": 3, "logprobs": True, "top_logprobs": 2}
    whole = server.chat(seed=1, **fields)
    chunks = server.chat(seed=1, stream=True, stream_options={"include_usage": True}, **fields)
    expected = models["org/base"].generate(HELLO, temperature=1, num_return_sequences=3, seed=1, max_new_tokens=8)
    assert [choice.message.content for choice in whole.choices] == expected == [text_of(chunks, i) for i in range(3)]
    for choice, streamed in zip(whole.choices, added_up(chunks).choices, strict=True):
        assert choice.finish_reason == streamed.finish_reason and streamed.message.role == "assistant"
        assert [entry.token for entry in choice.logprobs.content] == [e.token for e in streamed.logprobs.content]
    assert chunks[-1].choices == [] and chunks[-1].usage.total_tokens == whole.usage.total_tokens
    assert all(chunk.usage is None for chunk in chunks[:-1]) and len({chunk.id for chunk in chunks}) == 1
    assert len({server.chat(temperature=1).choices[0].message.content for _ in range(3)}) > 1


def test_a_stream_is_server_sent_events_that_end_with_done(server):
    body = {"model": "org/base", "prompt": ["a", "bc"], "max_tokens": 5, "temperature": 0}
    whole, response = (server.http.post("/v1/completions", json=body | {"stream": stream}) for stream in (False, True))
    *chunks, last = events(response)
    assert last == "[DONE]" and response.headers["content-type"].startswith("text/event-stream")
    for choice in whole.json()["choices"]:
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert [piece["finish_reason"] for piece in own] == [None] * (len(own) - 1) + ["length"]


def test_a_stop_cuts_the_text_and_an_end_token_is_no_part_of_it(server):
    for stream in (False, True):
        answer = server.complete(model="caller", stop=["never", "a die.\n</"], stream=stream)
        choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
        assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == ("<think> Hm, ", "stop")
    ended = server.chat(logit_bias={"257": 100}, logprobs=True)
    assert (ended.choices[0].message.content, ended.choices[0].finish_reason) == ("", "stop")
    assert ended.choices[0].logprobs.content == [] and ended.usage.completion_tokens == 1


def test_chat_log_probabilities_are_those_of_a_plain_forward_pass(server, models):
    model = models["lora"]
    (choice,) = server.chat(model="lora", logprobs=True, top_logprobs=3, max_tokens=20).choices
    prompt = torch.tensor([model.tokenizer.apply_chat_template(HELLO, tokenize=True, add_generation_prompt=True)])
    ids = model.generate(prompt, max_new_tokens=20)
    expected = model(ids)[0][0, prompt.size(1) - 1 : -1].log_softmax(-1).topk(3).values
    close(torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content]), expected)
    close(torch.tensor([entry.logprob for entry in choice.logprobs.content]), expected[:, 0])
    data = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert data.decode(errors="replace") == choice.message.content and not data.isascii()


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_prompts_as_an_evaluation_harness_asks(server, models, max_tokens):
    model, texts = models["steer"], ["né à", "a longer prompt", "x"]
    prompts = [model.tokenizer.encode(text) for text in texts]
    fields = {"model": "steer", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "seed": 1234}
    answer = server.complete(prompts, logit_bias={"256": 100}, **fields)  # an end token, too, must have its entry
    for index, (choice, ids) in enumerate(zip(answer.choices, prompts, strict=True)):
        ids, found = torch.tensor(ids + [256] * max_tokens), choice.logprobs
        expected = model(ids[None])[0][0, :-1].log_softmax(-1)
        assert (choice.index, choice.text, choice.finish_reason) == (
            index,
            texts[index],
            ["length", "stop"][max_tokens],
        )
        assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
        close(torch.tensor(found.token_logprobs[1:]), expected.gather(1, ids[1:, None])[:, 0])
        close(torch.tensor([max(top.values()) for top in found.top_logprobs[1:]]), expected.amax(-1))
    first = server.complete(texts[0], **fields).choices[0].logprobs
    assert first.tokens[:4] == ["n", "bytes:\\xc3", "bytes:\\xa9", " "]
    assert first.text_offset == [0, 1, 1, 2, 3, 3, 4][: 6 + max_tokens]
    assert answer.usage.prompt_tokens == sum(map(len, prompts))


def test_each_prompt_gets_its_choices_in_order_with_16_tokens_by_default(server, models):
    model = models["org/base"]
    fields = {"n": 2, "temperature": 1, "seed": 3, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    answer = strictly(server.complete(["one", model.tokenizer.encode("two")], **fields))
    options = {"num_return_sequences": 2, "temperature": 1, "seed": 3, "max_new_tokens": 16, "eos_token_id": []}
    assert [c.text for c in answer.choices] == model.generate("one", **options) + model.generate("two", **options)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (6, 64, 70)
    assert server.complete(model.tokenizer.encode("two")).choices == server.complete("two").choices


def test_usage_counts_the_cached_prefix_and_special_tokens_in_a_message_stay_text(server):
    first, second = (server.chat("Once more. " * 30 + ending).usage for ending in ("a", END))
    assert first.prompt_tokens == 330 + 4 and second.prompt_tokens == first.prompt_tokens + len(END) - 1
    assert 200 < second.prompt_tokens_details.cached_tokens <= 331


def test_a_developer_message_is_the_system_message_and_parts_are_joined(server, models):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    answer = server.chat([{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}])
    expected = models["org/base"].generate([{"role": "system", "content": "Be brief."}, *HELLO], max_new_tokens=8)
    assert answer.choices[0].message.content == expected


def test_output_follows_a_schema_or_a_pattern(server):
    fields = {"model": "steer", "messages": HELLO, "max_tokens": 200, "seed": 0}
    (choice,) = server.openai.chat.completions.parse(response_format=Paint, **fields).choices
    assert isinstance(choice.message.parsed, Paint) and choice.finish_reason == "stop"
    closing = {"92": 100}  # the id of "}"
    anything = server.chat(response_format={"type": "json_object"}, logit_bias=closing)
    assert isinstance(json.loads(anything.choices[0].message.content), dict)
    assert re.fullmatch(r"\d{3}-[ab]", server.complete(extra_body={"regex": r"[0-9]{3}-[ab]"}).choices[0].text)


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_content_and_tool_calls_come_apart(server, stream):
    answer = server.chat(model="caller", tools=[ROLL], max_tokens=20, stream=stream)
    (choice,) = (added_up(answer) if stream else answer).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm, a die.", "I will roll: 1 < 2.")
    assert calls_of(choice.message) == [("roll", {"sides": 6}), ("roll", {"sides": "é"})]
    assert choice.finish_reason == "tool_calls" and len({call.id for call in choice.message.tool_calls}) == 2
    if stream:
        pieces = [chunk.choices[0].delta.content for chunk in answer]
        assert [piece for piece in pieces if piece] == ["I will", " roll: 1", " < 2."]


def test_reasoning_that_the_prompt_has_opened_is_still_reasoning(server):
    answer = server.chat(model="caller", max_tokens=4, extra_body={"chat_template_kwargs": {"opens_thought": True}})
    assert (answer.choices[0].message.reasoning_content, answer.choices[0].message.content) == (
        "Hm, a die.",
        "I will roll: 1 <",
    )


def test_a_call_and_its_result_go_back_for_a_second_turn(server, models):
    asked = server.chat(model="caller", tools=[ROLL], parallel_tool_calls=False, max_tokens=20).choices[0].message
    (call,) = asked.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "4"}
    model = models["org/base"].fork()
    model.tokenizer = with_tools(model.tokenizer)
    expected = model.generate([*HELLO, asked.to_dict(), result], tools=[ROLL], max_new_tokens=8, details=True)
    for tool_choice in ("auto", "none"):
        second = server.chat([*HELLO, asked, result], tools=[ROLL], tool_choice=tool_choice)
        assert second.choices[0].message.content == expected.text
    # Without the tools, the prompt still has the call and its result.
    longer = server.chat([*HELLO, asked, result | {"content": "4444"}]).usage.prompt_tokens
    assert longer == server.chat([*HELLO, asked, result]).usage.prompt_tokens + 3 > 200


def test_a_call_that_is_cut_short_or_not_allowed_is_reported_and_never_content(server):
    other = {"type": "function", "function": {"name": "other"}}
    for fields, reason in (
        ({"tools": [ROLL], "max_tokens": 7}, "length"),
        ({"tools": [other], "max_tokens": 20}, "stop"),
    ):
        (choice,) = server.chat(model="caller", **fields).choices
        assert (choice.message.content, choice.finish_reason) == ("I will roll: 1 < 2.", reason)
        assert choice.message.tool_calls is None and choice.message.tool_call_errors


def test_with_tool_choice_none_the_model_is_not_shown_the_tools(server):
    assert server.chat(tools=[ROLL], tool_choice="none").choices == server.chat().choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_required_or_named_call_follows_its_strict_schema(server, stream):
    tools = [openai.pydantic_function_tool(Paint), {"type": "function", "function": {"name": "wait"}}]
    named, seen = {"type": "function", "function": {"name": "Paint"}}, {}
    for tool_choice in ("required", named):
        fields = {"temperature": 2, "seed": 0, "n": 16, "max_tokens": 200, "stream": stream}
        answer = server.chat(tools=tools, tool_choice=tool_choice, **fields)
        for choice in (added_up(answer) if stream else answer).choices:
            ((name, arguments),) = calls_of(choice.message)
            assert choice.finish_reason == "tool_calls" and not choice.message.content
            assert Paint.model_validate(arguments) if name == "Paint" else arguments == {}
            seen.setdefault(tool_choice is named, set()).add(name)
    assert seen == {False: {"Paint", "wait"}, True: {"Paint"}}


class AnyDie(pydantic.BaseModel):
    sides: int | str


class Cube(pydantic.BaseModel):
    sides: Literal[6]


def parsed_both_ways(server, **fields):
    """Return what the client's `parse` and `stream` helpers make of one request."""
    with server.openai.chat.completions.stream(messages=HELLO, **fields) as stream:
        return server.openai.chat.completions.parse(messages=HELLO, **fields), stream.get_final_completion()


def test_strict_tools_leave_the_choice_to_the_model_and_change_only_a_call_that_does_not_fit(server):
    tools = [openai.pydantic_function_tool(AnyDie, name="roll")]
    for answer in parsed_both_ways(server, model="caller", tools=tools, temperature=0, max_tokens=20):
        (choice,) = answer.choices
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm, a die.", "I will roll: 1 < 2.")
        assert [call.function.parsed_arguments.sides for call in choice.message.tool_calls] == [6, "é"]
        assert choice.finish_reason == "tool_calls"
    bias = {"70": 100}  # a model that would rather answer
    assert server.chat(tools=tools, logit_bias=bias).choices == server.chat(logit_bias=bias).choices

    loose = {"type": "function", "function": {"name": "wait", "parameters": {"not": {"const": {}}}}}
    tools = [openai.pydantic_function_tool(Cube, name="roll"), loose]
    calls = calls_of(server.chat(model="caller", tools=tools, max_tokens=60).choices[0].message)
    assert len(calls) > 1 and all(call == ("roll", {"sides": 6}) for call in calls if call[0] == "roll")


def test_with_tools_and_a_schema_the_reply_is_a_call_or_fits_the_schema(server, models):
    ids = models["org/base"].tokenizer.convert_tokens_to_ids
    bias = {ids("<think>"): -100, ids("o"): 30, ids(END): 100}  # it never thinks, and ends as soon as it may
    fields = {"model": "org/base", "max_tokens": 200, "seed": 0, "n": 16, "logit_bias": bias}
    tools = [openai.pydantic_function_tool(Cube)]
    for answer in parsed_both_ways(server, tools=tools, response_format=Paint, **fields):
        assert {choice.finish_reason for choice in answer.choices} == {"stop", "tool_calls"}
        for choice in answer.choices:
            if choice.finish_reason == "stop":
                assert isinstance(choice.message.parsed, Paint) and not choice.message.tool_calls
            else:
                assert calls_of(choice.message)[0] == ("Cube", {"sides": 6}) and not choice.message.content


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_embeddings_equal_embed(server, models, encoding):
    texts = ["a text", "another, and longer"]
    answer = strictly(server.openai.embeddings.create(model="lora", input=texts, encoding_format=encoding))
    with pytest.warns(SatWarning, match="pool"):
        close(torch.tensor([item.embedding for item in answer.data]), models["lora"].embed(texts))
    assert [item.index for item in answer.data] == [0, 1] and answer.usage.total_tokens == len("".join(texts))


def test_the_models_are_listed_and_each_has_a_note_in_the_log(server):
    names = [strictly(model).id for model in server.openai.models.list()]
    assert names == ["org/base", *ADAPTERS] and all(f"{name}: " in server.log.read_text() for name in names)
    assert strictly(server.openai.models.retrieve("org/base")).max_model_len == CONTEXT
    assert server.http.get("/v1/models/org/base").json()["id"] == "org/base"
