"""A reply that arrives in pieces, against the same reply read whole."""

import random

import pytest

from data_utils.test_published_templates import tokenizer_pair
from sat.serving.replies import CallSplitter, ReasoningSplitter, reasoning_tags
from sat.tokenization.tool_calls import SYNTAXES, split_tool_calls
from sat.tokenization.tool_format import ToolFormat, with_tools
from tokenization.test_tool_calls import ASKED, CALLS, PUBLISHED, QUICK, TOOLS, written_turn

MARKUP = ["<tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "<|content_invoke_tool_json|>", "<｜tool▁calls▁begin｜>"]
MARKUP += ["<｜tool▁call▁begin｜>", "<|channel|>commentary", " to=functions.", "<|tool_call>", "<function_calls>"]
MARKUP += ["<function=", '<x:invoke name="', " to=f<|message|>", '{"name": "f", "parameters":', "<|tool_call_start|>"]
WORDS = ["a", " ", "\n", "to", " <", "[", "{", "é."]


def pushed(splitter, text, draw):
    cuts = sorted(draw.choices(range(len(text) + 1), k=draw.choice([0, 3, 3 * len(text)])))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    return [splitter.push(piece, number == len(cuts)) for number, piece in enumerate(pieces)]


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_the_content_is_what_comes_before_the_first_call_however_the_text_is_cut(syntax):
    draw, with_calls = random.Random(syntax), 0
    for _ in range(300):
        parts = draw.choices(MARKUP + WORDS * 2, k=draw.randrange(7))
        text = "".join(part[: draw.choice([99, 99, draw.randrange(12)])] for part in parts)
        splitter = CallSplitter(syntax)
        content, calls = split_tool_calls(text, syntax)
        assert "".join(pushed(splitter, text, draw)) == (content.rstrip() if calls else text), text
        assert split_tool_calls(splitter.calls, syntax)[1] == calls
        with_calls += bool(calls)
    assert with_calls


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_plain_text_is_not_held_back(syntax):
    splitter = CallSplitter(syntax)
    assert [splitter.push(piece, False) for piece in ("Hello,", " a [list]", " of things!")] == [
        "Hello,",
        " a [list]",
        " of things!",
    ]


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", [name for name in QUICK if name != "inkling"])
def test_a_published_templates_call_leaves_no_markup_in_the_content(name):
    tokenizer = with_tools(tokenizer_pair(PUBLISHED[name].read_text("utf-8"))[0])
    tool_format, (text, results) = ToolFormat(tokenizer), written_turn(tokenizer, CALLS[1:])
    text = text.removesuffix(tool_format.after_calls(ASKED, results, TOOLS, {}))
    text = text.rpartition("<|im_start|>assistant")[2]  # with a prompt that opens the reasoning, the turn starts early
    if tags := reasoning_tags(PUBLISHED[name].read_text("utf-8")):
        text = ReasoningSplitter(tags, tags.end in text and tags.start not in text).push(text, True)[1]
    splitter = CallSplitter(tool_format.syntax)
    assert "".join(pushed(splitter, text, random.Random(0))) == ""
    assert split_tool_calls(splitter.calls, tool_format.syntax, TOOLS)[1] == CALLS[1:]


@pytest.mark.parametrize(
    ("template", "is_open", "text", "expected"),
    [
        ("qwen3", False, "\n<think>\nOne </b>\n\ntwo\n</think>\n\nSo </think> ", ("One </b>\n\ntwo", "So </think> ")),
        ("qwen3", True, "One\n</think>Two", ("One", "Two")),
        ("qwen3", True, "Cut short </thi", ("Cut short </thi", "")),
        ("qwen3", False, " <thin air> <think>", ("", " <thin air> <think>")),
        ("qwen3", False, " <thin", ("", " <thin")),
        ("gemma4", False, "<|channel>thought\nOne\n<channel|>Two", ("One", "Two")),
        ("gptoss", False, "<|channel|>final<|message|>Two", ("", "Two")),
        (
            "gptoss",
            False,
            "<|channel|>analysis<|message|>One<|end|><|start|>assistant<|channel|>final<|message|>Two",
            ("One", "Two"),
        ),
    ],
)
def test_reasoning_comes_apart_from_the_answer_however_the_text_is_cut(template, is_open, text, expected):
    tags, draw = reasoning_tags(PUBLISHED[template].read_text("utf-8")), random.Random(0)
    for _ in range(30):
        pieces = pushed(ReasoningSplitter(tags, is_open), text, draw)
        assert tuple(map("".join, zip(*pieces, strict=True))) == expected
    assert reasoning_tags(PUBLISHED["llama3_1"].read_text("utf-8")) is None
