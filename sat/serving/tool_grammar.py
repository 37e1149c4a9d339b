"""The grammar of a reply that may call tools or answer, and the reader of the calls that it lets through.

The model decides as it was trained to: it writes an answer, or the marker with which its template starts a call. Only
what follows a marker is restricted. That is JSON, whatever the template's syntax, since a schema describes only JSON.
"""

import json
import re
from typing import Any

from sat.generation.grammars import MarkupGrammar, schema_rule
from sat.serving.replies import ReasoningTags
from sat.tokenization.tool_calls import SYNTAXES, ToolCall

#: The syntax in which a call may have no marker, so that only its shape tells it from an answer.
UNMARKED_SYNTAX = "llama"
_LLAMA_MARKER = r"<\|python_tag\|>"
#: The "+" that makes a quantifier possessive. llguidance does not backtrack, and has no such syntax.
_POSSESSIVE = re.compile(r"(?<=[*+?}])\+")
_DECODER = json.JSONDecoder()


def reply_grammar(
    call_schema: dict[str, Any],
    answer_schema: dict[str, Any] | None,
    *,
    syntax: str,
    tags: ReasoningTags | None,
    is_reasoning_open: bool,
) -> MarkupGrammar:
    """Return the grammar of any reasoning, followed by an answer or by calls that each fit `call_schema`.

    The answer fits `answer_schema`, or else is free text, which calls may follow. It is in llguidance's Lark syntax,
    where a `lazy` rule ends at its first match, and `A & ~B` matches what `A` matches and `B` does not.
    """
    from llguidance import regex_to_lark

    marker = _LLAMA_MARKER if syntax == UNMARKED_SYNTAX else _POSSESSIVE.sub("", SYNTAXES[syntax][0])
    rules = {
        "TEXT": "/(?s:.*)/",
        "SPACE": r"/[\s\x1c-\x1f]*/",  # what Python strips, and so what the reply's reader skips
        "GAP": r"/[ \n]{1,2}/",  # bounded, or a model could write nothing else until its tokens end
        "MARKER": f"/{regex_to_lark(marker, 'w')}/",  # with ASCII's letters only, as Python and Rust differ on others
        "call": schema_rule(call_schema),
        "group": 'GAP? (call | "[" call ("," GAP? call)* "]")',  # some families list their calls after one marker
        "calls": "group (next_marker group)* TEXT",
        "next_marker[lazy]": "TEXT MARKER",
    }

    reply, not_text = "answer", []
    if tags is not None and is_reasoning_open:
        reply = "reasoning answer"
        rules["reasoning[lazy]"] = f"TEXT {_literal(tags.end)}"
    elif tags is not None:
        reply = "reasoning? answer"
        rules["reasoning[lazy]"] = f"GAP? {_literal(tags.start)} TEXT {_literal(tags.end)}"
        not_text.append(tags.start)

    if answer_schema is not None:
        answer_tag = f"{_literal(tags.answer)}?" if tags is not None and tags.answer else ""
        rules["answer"] = f"GAP? ({answer_tag} json_answer | first_marker calls)"
        rules["json_answer"] = schema_rule(answer_schema)
        rules["first_marker[lazy]"] = "MARKER"
    else:
        rules["answer"] = "FIRST_TEXT | first_marker calls"
        if syntax == UNMARKED_SYNTAX:
            rules["answer"] += " | GAP? call"
            not_text.append("{")
        exceptions = "".join(f" & ~(SPACE {_literal(start)} TEXT)" for start in not_text)
        rules["FIRST_TEXT"] = f"TEXT{exceptions}"
        rules["first_marker[lazy]"] = f"(TEXT MARKER){exceptions}"
    return MarkupGrammar("\n".join([reply, *(f"{name}: {body}" for name, body in rules.items())]))


def read_calls(text: str, syntax: str) -> list[ToolCall]:
    """Return the calls in a reply that has followed `reply_grammar`, given its text from the first marker on."""
    marker, calls, position = re.compile(SYNTAXES[syntax][0]), [], 0
    while match := marker.search(text, position):
        found, length = read_json_calls(text[match.end() :])
        calls += found
        position = match.end() + length
    return calls


def read_json_calls(text: str) -> tuple[list[ToolCall], int]:
    """Return the call or the list of calls with which `text` starts, and the number of characters that it takes."""
    try:
        value, end = _DECODER.raw_decode(text, len(text) - len(text.lstrip()))
    except (ValueError, RecursionError) as error:  # a stop or max_tokens has cut it short
        return [ToolCall("", {}, f"the call cannot be read: {error}")], len(text)
    values = value if isinstance(value, list) else [value]
    return [ToolCall(call["name"], call["arguments"]) for call in values], end


def _literal(text: str) -> str:
    return json.dumps(text)
