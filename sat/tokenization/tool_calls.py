"""Splits the text of an assistant's turn into its content and its tool calls, in the syntax of any current family.

The text is a model's, so it may be anything. Nothing in it is evaluated, the time taken is linear in its length, and a
call that cannot be read is returned with the reason. `ToolFormat` finds out which syntax a chat template uses.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from sat.tokenization.messages import Tool

#: For each tool's name, the JSON schema of each of its arguments.
_Schemas = Mapping[str, Mapping[str, Any]]

_NAME = re.compile(r"\s*+([\w.-]++)")
_NEXT_VALUE = re.compile(r"[\s,;]*+(?=[{\[])")
_DECODER = json.JSONDecoder(strict=False)  # models write line breaks into strings as they are
#: A turn's reasoning, in most templates and in Gemma's. The prompt may have opened it, and the turn may not close it.
_REASONING = re.compile(r".*?(?:</think>|<channel\|>)|\s*+(?:<think>|<\|channel>).*", re.DOTALL)
#: The parts of Python's and Gemma's notation that JSON spells otherwise. An unclosed string takes all the rest.
_NOT_JSON = re.compile(
    r'<\|"\|>(?P<raw>.*?)(?:<\|"\|>|\Z)'
    r"|(?P<quote>['\"])(?P<quoted>(?:\\.|(?!(?P=quote)).)*+)(?P<closed>(?P=quote))?"
    r"|(?P<word>[\w.-]++)(?:\s*+(?P<sign>[:=(]))?|\)",
    re.DOTALL,
)
_RESPELLED = {"True": "true", "False": "false", "None": "null", ")": "}}", "\\'": "'", '"': '\\"'}
#: The types of a JSON schema that each kind of value but a string can have.
_JSON_TYPES = {type(None): ["null"], bool: ["boolean"], int: ["integer", "number"], float: ["number"]}
_JSON_TYPES |= {list: ["array"], dict: ["object"]}


class ToolCall(NamedTuple):
    """One call in a turn. If it cannot be read, it has only an `error`, in words that can be shown to the model."""

    name: str
    arguments: dict[str, Any]
    error: str = ""


def split_tool_calls(text: str, syntax: str, tools: Sequence[Tool] = ()) -> tuple[str, list[ToolCall]]:
    """Return the text before a turn's first tool call, and its calls. A call inside its reasoning does not count.

    `text` must be decoded with its special tokens. `syntax` is one of `SYNTAXES`. Some of those write the text "7" and
    the number 7 alike, and then the schemas in `tools` decide.
    """
    start, read = SYNTAXES[syntax]
    functions = [tool["function"] for tool in tools if "function" in tool]
    schemas = {each["name"]: each.get("parameters", {}).get("properties", {}) for each in functions}
    reasoning = match[0] if (match := _REASONING.match(text)) else ""
    content, *pieces = re.split(start, text[len(reasoning) :])
    calls = []
    for piece in pieces:
        try:
            calls += read(piece, schemas)
        except (ValueError, RecursionError) as error:
            calls.append(ToolCall("", {}, f"the call cannot be read: {error}"))
    return reasoning + content, calls


# Each reader takes the text from after the start of a call to the next one, and ignores what follows the call


def _read_json(piece: str, schemas: _Schemas) -> list[ToolCall]:
    """Read {"name": "add", "arguments": {"a": 1}}, several of those, or a list of them."""
    values, position = [], 0
    while match := _NEXT_VALUE.match(piece, position):
        value, position = _DECODER.raw_decode(piece, match.end())
        values += value if isinstance(value, list) else [value]
    if not values or not all(isinstance(value, dict) for value in values):
        raise ValueError("it needs a name and arguments")
    calls = []
    for value in values:
        keys = [key for key in ("arguments", "parameters", "args") if key in value]
        arguments = value[keys[0]] if keys else {}
        calls.append(_call(value.get("name"), _DECODER.decode(arguments) if isinstance(arguments, str) else arguments))
    return calls


def _read_python(piece: str, schemas: _Schemas) -> list[ToolCall]:
    """Read add(a=1), several of those, or a list of them."""
    return _read_json(_as_json(piece), schemas)


def _read_name_and_json(piece: str, schemas: _Schemas) -> list[ToolCall]:
    """Read add {"a": 1}, whatever markup stands between the two."""
    if "{" not in piece:
        raise ValueError("it has no arguments in braces")
    return [_call(_name(piece), _DECODER.raw_decode(piece, piece.index("{"))[0])]


def _read_gemma(piece: str, schemas: _Schemas) -> list[ToolCall]:
    """Read add{a:1,b:<|"|>text<|"|>}."""
    return _read_name_and_json(_as_json(piece), schemas)


def _read_tags(key_pattern: str, value_pattern: str, piece: str, schemas: _Schemas) -> list[ToolCall]:
    """Read a name, and then each argument in tags. The first pattern finds its key, the second its value after that."""
    head, *parts = re.split(key_pattern, piece)
    name, arguments = _name(head), {}
    for key, rest in zip(parts[::2], parts[1::2], strict=True):
        value = re.match(value_pattern, rest, re.DOTALL)
        if value is None:
            raise ValueError(f"the argument {key!r:.60} is not closed")
        arguments[key] = _typed(value[1], _types_of(schemas.get(name, {}).get(key)))
    return [ToolCall(name, arguments)]


def _types_of(schema: Any) -> set[str]:
    """Return the JSON types that a schema names: its own, or those of its cases, as for `str | None`."""
    if not isinstance(schema, dict):
        return set()
    named = schema.get("type")
    types = {name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)}
    for cases in (schema.get("anyOf"), schema.get("oneOf")):
        if isinstance(cases, list):
            types = types.union(*map(_types_of, cases))
    return types


def _typed(text: str, types: set[str]) -> Any:
    """Return the value that an argument's text spells, or the text if `types` allow that and not the value."""
    if types == {"string"}:
        return text
    value = _literal(text)
    return text if "string" in types and types.isdisjoint(_JSON_TYPES.get(type(value), ())) else value


def _name(piece: str) -> str:
    match = _NAME.match(piece)
    if match is None:
        raise ValueError("it does not start with a tool's name")
    return match[1]


def _call(name: object, arguments: object) -> ToolCall:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("it needs a name, and its arguments by their names")
    return ToolCall(name, arguments)


def _literal(text: str) -> Any:
    """Return the value that a text spells in JSON or in Python, or else the text."""
    try:
        return _DECODER.decode(_as_json(text))
    except ValueError:
        return text


def _as_json(text: str) -> str:
    """Respell Python's literals and calls, and Gemma's strings and bare keys, as JSON."""

    def respell(match: re.Match[str]) -> str:
        if match["raw"] is not None:
            return json.dumps(match["raw"])
        if match["closed"]:
            return '"' + re.sub(r'\\.|"', lambda part: _RESPELLED.get(part[0], part[0]), match["quoted"]) + '"'
        if match["sign"] == "(":
            return f'{{"name": "{match["word"]}", "arguments": {{'
        if match["sign"]:
            return f'"{match["word"]}":'
        return _RESPELLED.get(match[0], match[0])

    return _NOT_JSON.sub(respell, text)


#: For each syntax, the regular expression that starts a call, and the reader of what follows it.
SYNTAXES: dict[str, tuple[str, Callable[[str, _Schemas], list[ToolCall]]]] = {
    "hermes": (r"<tool_call>", _read_json),
    # Llama may write a call with no marker at all, so only an object of the right shape counts.
    "llama": (r'<\|python_tag\|>|\A\s*+(?=\{[^{}]*"name":[^{}]{1,100}"(?:parameters|arguments)":)', _read_json),
    "mistral_json": (r"\[TOOL_CALLS\]", _read_json),
    "inkling": (r"[\w.-]{0,64}+<\|content_invoke_tool_json\|>", _read_json),
    "mistral": (r"\[TOOL_CALLS\]", _read_name_and_json),
    "deepseek": (r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?", _read_name_and_json),  # noqa: RUF001
    "gpt_oss": (r"(?:<\|channel\|>\w++)? ?to=functions\.", _read_name_and_json),
    "gemma": (r"<\|tool_call>(?:call:)?", _read_gemma),
    "python": (r"<\|tool_call_start\|>|<function_calls>", _read_python),
    "qwen_xml": (
        r"<tool_call>\s*+(?:<function=)?|<function=",
        partial(_read_tags, r"<parameter=([^<>]*+)>", r"\n?+(.*?)\n?</parameter>"),
    ),
    "glm": (r"<tool_call>", partial(_read_tags, r"<arg_key>([^<>]*+)</arg_key>\s*+<arg_value>", r"(.*?)</arg_value>")),
    # DeepSeek V4, Muse and MiniCPM. The first two put a prefix of their own into each tag.
    "xml": (
        r'(?: ?to=[\w.-]{1,64}+<\|message\|>)?(?:<[^<>]{0,20}calls>\s*+)?<[^<>]{0,20}(?:invoke|function) name="',
        partial(
            _read_tags,
            r'<[^<>]{0,20}param(?:eter)? name="([^"<>]*+)"[^<>]*+>',
            r"(?:<!\[CDATA\[)?+(.*?)(?:\]\]>)?</[^<>]{0,20}param(?:eter)?>",
        ),
    ),
}
