"""Replies that may answer or call: whatever the grammar lets a model write is read back as something that fits."""

import json
import random
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

from data_utils.test_published_templates import tokenizer_pair
from sat.generation.constraints import Grammar, GrammarRow
from sat.generation.options import GenerationOptions
from sat.generation.stopping import StopCriteria
from sat.model.official import LLaMAModel
from sat.serving import Server
from sat.serving.replies import CallSplitter, ReasoningSplitter, reasoning_tags
from sat.serving.tool_fields import ToolUse
from sat.serving.tool_grammar import UNMARKED_SYNTAX, read_calls, reply_grammar
from sat.tokenization.tool_calls import SYNTAXES, ToolCall
from serving.served_mixins import Script
from serving.servers import Client
from support import tiny
from tokenization.test_tool_calls import PUBLISHED, QUICK

#: How a model starts a call in each syntax.
MARKERS = {"hermes": "<tool_call>", "llama": "<|python_tag|>", "mistral_json": "[TOOL_CALLS]", "glm": "<tool_call>"}
MARKERS |= {"inkling": "Roll<|content_invoke_tool_json|>", "mistral": "[TOOL_CALLS]", "gemma": "<|tool_call>"}
MARKERS |= {"deepseek": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>", "gpt_oss": "<|channel|>commentary to=functions."}
MARKERS |= {"python": "<|tool_call_start|>", "qwen_xml": "<tool_call>", "xml": '<x:calls>\n<x:invoke name="'}
MARKED = [syntax for syntax in SYNTAXES if syntax != UNMARKED_SYNTAX]
THINK, HARMONY = reasoning_tags("<think>"), reasoning_tags("<|channel|>analysis<|message|>")
CALL, WRONG = '{"name": "Roll", "arguments": {"sides": 6, "note": "</think>"}}', '{"name": "Roll", "arguments": {}}'
ROLLED = ToolCall("Roll", {"sides": 6, "note": "</think>"})


class Roll(pydantic.BaseModel):
    sides: Literal[4, 6]
    note: str


class Note(pydantic.BaseModel, extra="forbid"):
    note: str


@pytest.fixture(scope="module")
def tokenizer():
    """Its markers are special tokens, and some other tokens span the end of one."""
    tokenizer = tokenizer_pair(" ".join([*MARKERS.values(), *THINK, *HARMONY]))[0]
    return tokenizer.with_tokens(['call>{"', "call>x", "functions.Roll", "nk>\n<tool"])


class Replies:
    """Writes replies under one grammar, and reads them as the server does."""

    def __init__(self, tokenizer, syntax, answer=None, tags=THINK, is_open=False):
        tools = [openai.pydantic_function_tool(Roll)]
        schemas = ToolUse(tools, 0, tools, False, True).call_schema(), answer and answer.model_json_schema()
        rule = reply_grammar(*schemas, syntax=syntax, tags=tags, is_reasoning_open=is_open)
        self.grammar = Grammar(tokenizer, GenerationOptions(json_schema=rule))
        self.tokenizer, self.syntax, self.answer, self.tags, self.is_open = tokenizer, syntax, answer, tags, is_open

    def write(self, wanted, draw=None):
        """Return the reasoning, content and calls of a model that wants to write these pieces, and then to end.

        At a banned token this returns None or, with `draw`, goes on with any token that is allowed.
        """
        end = self.tokenizer.eos_token_id
        row, text = GrammarRow(StopCriteria(((end,),), (), 0), self.grammar), ""
        tokens = [token for piece in wanted for token in self.tokenizer.encode(piece, add_special_tokens=False)]
        for token in [*tokens, end]:
            if row.done:
                break
            allowed = row.allowed_tokens(len(self.tokenizer))
            if not allowed[token] and draw is None:
                return None
            text += row.push(token if allowed[token] else int(draw.choice(np.flatnonzero(allowed))))
        if not row.done:
            return None
        reasoning, text = ReasoningSplitter(self.tags, self.is_open).push(text, True)
        splitter = CallSplitter(self.syntax, only_at_start=self.answer is not None)
        content = "".join(splitter.push(character, False) for character in text) + splitter.push("", True)
        return reasoning, content, read_calls(splitter.calls, self.syntax)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_text_and_reasoning_are_free_and_a_call_must_fit(tokenizer, syntax):
    replies, marker = Replies(tokenizer, syntax), MARKERS[syntax]
    assert replies.write(["A <b> {é} [x] to"]) == ("", "A <b> {é} [x] to", [])
    assert replies.write([]) == ("", "", [])
    assert replies.write([f"<think>Use {marker}?</think>\n\nNo."]) == (f"Use {marker}?", "No.", [])
    assert replies.write(["<think>a</think>So. ", marker, CALL, "</x>\n", marker, CALL]) == ("a", "So.", [ROLLED] * 2)
    assert replies.write([marker, f"[{CALL}, {CALL}]"]) == ("", "", [ROLLED] * 2)
    for wrong in ([marker, WRONG], ["So ", marker], [marker, CALL, marker, WRONG], ["<think>a"]):
        assert replies.write(wrong) is None
    opened = Replies(tokenizer, syntax, is_open=True)
    assert opened.write([marker, "</think>", marker, CALL]) == (marker, "", [ROLLED])


def test_a_token_may_span_the_end_of_a_marker(tokenizer):
    replies = Replies(tokenizer, "hermes")
    assert replies.write(["<tool_", 'call>{"', CALL[2:]]) == ("", "", [ROLLED])
    assert replies.write(["<tool_", "call>x"]) is None and replies.write(["call>x"]) == ("", "call>x", [])


def test_a_reply_of_llamas_that_starts_with_a_brace_is_a_call(tokenizer):
    replies = Replies(tokenizer, UNMARKED_SYNTAX)
    assert replies.write([CALL]) == replies.write(["\n", CALL]) == ("", "", [ROLLED])
    assert replies.write([WRONG]) is None and replies.write(["\n\n\n", WRONG]) is None


@pytest.mark.parametrize("syntax", MARKED)
def test_an_answer_fits_its_schema_and_a_marker_inside_it_is_text(tokenizer, syntax):
    tags = HARMONY if syntax == "gpt_oss" else THINK
    replies, marker = Replies(tokenizer, syntax, Note, tags), MARKERS[syntax]
    answer = json.dumps({"note": marker + CALL}, ensure_ascii=False)
    assert replies.write([answer]) == ("", answer, [])
    assert replies.write([tags.start, "a", tags.end, "\n\n", tags.answer, answer]) == ("a", answer, [])
    assert replies.write([tags.start, "a", tags.end, marker, CALL]) == ("a", "", [ROLLED])
    for wrong in (["No, sorry."], [CALL], [marker, answer], []):
        assert replies.write(wrong) is None


@pytest.mark.parametrize(("syntax", "answer"), [*((s, None) for s in SYNTAXES), *((s, Note) for s in MARKED)])
def test_whatever_a_model_tries_a_finished_reply_fits(tokenizer, syntax, answer):
    replies, draw, calls = Replies(tokenizer, syntax, answer), random.Random(0), []
    marker = MARKERS[syntax]
    pieces = [marker, marker[:-1], marker + CALL, marker + CALL, CALL, WRONG, '{"note": "a"}', *THINK[:2], *" \n\x1ca["]
    for _ in range(100):
        if reply := replies.write(draw.choices(pieces, k=draw.randrange(6)), draw):
            calls += reply[2]
            if answer and not reply[2]:
                answer.model_validate_json(reply[1])
    assert calls and all(call.name == "Roll" and Roll.model_validate(call.arguments) for call in calls)


def scripted(template, script):
    """Return a server whose model writes these pieces, and then ends."""
    tokenizer = tokenizer_pair(template)[0].with_tokens(script)
    model = tiny(LLaMAModel, vocab_size=len(tokenizer), max_sequence_length=8192, eos_token_id=tokenizer.eos_token_id)
    model.tokenizer = tokenizer
    model.add_mixin("script", Script(tokenizer.convert_tokens_to_ids([*script, "</s>"])))
    return Server({"org/base": model}, port=0)


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_number_that_json_cannot_hold_is_an_error_of_the_call(is_strict):
    function = {"name": "f", "strict": is_strict, "parameters": {"properties": {"a": {"type": "number"}}}}
    script = ['<tool_call>{"name": "f", "arguments": {"a": 1e999}}']
    with scripted(PUBLISHED["qwen3"].read_text("utf-8"), script) as server:
        reply = Client(server.url).chat(tools=[{"type": "function", "function": function}]).choices[0].message
    assert reply.tool_calls is None and reply.tool_call_errors == ["the call has a number that is not finite"]


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", QUICK)
def test_a_server_returns_strict_calls_that_a_published_template_takes_back(name):
    template = PUBLISHED[name].read_text("utf-8")
    tags, marker = reasoning_tags(template), MARKERS[QUICK[name]]
    script = [tags.start + "Hm" + tags.end] if tags else []
    script += [marker + CALL, "\n" + marker + CALL]
    messages, fields = [{"role": "user", "content": "Roll."}], {"tools": [openai.pydantic_function_tool(Roll)]}
    with scripted(template, script) as server:
        client = Client(server.url)
        reply = client.chat(messages, **fields).choices[0].message
        assert not reply.content and len(reply.tool_calls) == (1 if name in ("llama3_1", "gptoss") else 2)
        assert all(json.loads(call.function.arguments) == ROLLED.arguments for call in reply.tool_calls)
        messages += [reply, *({"role": "tool", "tool_call_id": call.id, "content": "4"} for call in reply.tool_calls)]
        fields["response_format"] = {"type": "json_object"}
        if QUICK[name] == UNMARKED_SYNTAX:
            with pytest.raises(openai.BadRequestError, match="response_format cannot go with tools"):
                client.chat(messages, **fields)
            del fields["response_format"]
        assert client.chat(messages, **fields).choices[0].finish_reason == "tool_calls"
