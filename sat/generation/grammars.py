"""Checks a JSON schema or a regular expression, and writes it as a grammar for llguidance.

A server's clients choose these, so their size is checked before anything that takes time or recurses.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sat.errors import GrammarError

MAX_REGEX_CHARACTERS = 10_000
MAX_SCHEMA_CHARACTERS = 100_000
#: Levels of objects and arrays in the schema's JSON. A nested object of the result takes two.
MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_VALUES = 10_000
#: Compiling an object takes a time that grows with the square of its optional properties.
MAX_OBJECT_KEYS = 1_000
#: llguidance follows each `$ref` by recursion, and a chain that overflows its stack ends the process.
MAX_REFERENCE_DEPTH = 1_000
#: llguidance compares each two patterns of `patternProperties`, and each with every property.
MAX_KEY_PATTERNS = 16

#: Options of llguidance's JSON compiler. With free white space, a model could write nothing else until its tokens end.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_OPTIONS_KEY = "x-guidance"
#: Matches each escape, and in its group what `regex_to_lark` would silently change: the flag x, or a last backslash.
_MISREAD = re.compile(r"\\.|(\(\?[a-zA-Z]*x|\\\Z)", re.DOTALL)


@dataclass(frozen=True)
class MarkupGrammar:
    """Takes the place of a `json_schema` whose JSON stands inside markup, as a tool call does in the server's replies.

    Markup may be made of special tokens, so this grammar reads each as its text, and they stay in the result.
    """

    #: The Lark expression for the whole text, followed by lines with the rules that it uses.
    rule: str


def regex_rule(regex: str) -> str:
    """Return the Lark expression for the texts that match `regex` as a whole."""
    from llguidance import regex_to_lark

    if len(regex) > MAX_REGEX_CHARACTERS:
        raise GrammarError(f"regex has {len(regex):,} characters. Shorten it to at most {MAX_REGEX_CHARACTERS:,}.")
    misread = set(_MISREAD.findall(regex)) - {""}
    if "\\" in misread:
        raise GrammarError("regex ends in a lone backslash. Double it, or remove it.")
    if misread:
        raise GrammarError("regex has the flag x, which is not supported. Write it without comments and spacing.")
    try:
        return f"/{regex_to_lark(regex, '')}/" if regex else '""'
    except UnicodeError:
        raise GrammarError("regex is not valid Unicode. Check its encoding.") from None


def schema_rule(schema: Any) -> str:
    """Return the Lark expression for the JSON texts that fit `schema`, which is a dict or a pydantic model class."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise GrammarError(
            f'json_schema is a {type(schema).__name__}. Use a dict, such as {{"type": "object"}}, or a pydantic class.'
        )
    if _OPTIONS_KEY in schema:
        raise GrammarError(f"json_schema has the key {_OPTIONS_KEY!r}, which could turn its checks off. Remove it.")
    schema = dict(schema)
    _check_structure(schema)
    try:
        text = json.dumps(schema, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        text.encode()
    except (TypeError, ValueError) as error:
        raise GrammarError(f"json_schema cannot be written as JSON: {error}. Use plain JSON values.") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise GrammarError(
            f"json_schema has {len(text):,} characters. Shorten it to at most {MAX_SCHEMA_CHARACTERS:,}."
        )
    return "%json " + json.dumps(schema | {_OPTIONS_KEY: _JSON_OPTIONS})


def _check_structure(schema: dict[str, Any]) -> None:
    """Raise if the schema is past a limit, or refers to anything outside itself."""
    values = patterns = 0
    #: For each target of a `$ref`, the deepest place that refers to it. No chain is longer than their sum.
    references: dict[tuple[int, str], int] = {}
    for node, depth, root in _containers(schema):
        values += len(node)
        if depth > MAX_SCHEMA_DEPTH:
            raise GrammarError(f"json_schema is nested more than {MAX_SCHEMA_DEPTH} levels deep. Flatten it.")
        if values > MAX_SCHEMA_VALUES:
            raise GrammarError(f"json_schema holds more than {MAX_SCHEMA_VALUES:,} values. Make it smaller.")
        if not isinstance(node, dict):
            continue
        if len(node) > MAX_OBJECT_KEYS:
            raise GrammarError(f"json_schema has an object of {len(node):,} keys. Use at most {MAX_OBJECT_KEYS:,}.")
        if isinstance(node.get("patternProperties"), dict):
            patterns += len(node["patternProperties"])
        if isinstance(node.get("$ref"), str):
            _check_is_local(node["$ref"])
            target = (id(root), node["$ref"])
            references[target] = max(depth, references.get(target, 0))
    if patterns > MAX_KEY_PATTERNS:
        raise GrammarError(f"json_schema has {patterns:,} patternProperties. Use at most {MAX_KEY_PATTERNS}.")
    if sum(references.values()) > MAX_REFERENCE_DEPTH:
        raise GrammarError(
            f"json_schema refers to {len(references):,} definitions, from places whose depths add up to more than "
            f"{MAX_REFERENCE_DEPTH:,}. Use fewer definitions."
        )


def _containers(schema: dict[str, Any]) -> Iterator[tuple[Any, int, Any]]:
    """Yield each dict and list of a schema, with its depth and the schema that "#" means there."""
    waiting: list[tuple[Any, int, Any]] = [(schema, 1, schema)]
    while waiting:
        node, depth, root = waiting.pop()
        if isinstance(node, dict) and any(isinstance(node.get(key), str) for key in ("$id", "id")):
            root = node
        yield node, depth, root
        children = node.values() if isinstance(node, dict) else node
        waiting += [(child, depth + 1, root) for child in children if isinstance(child, dict | list | tuple)]


def _check_is_local(target: str) -> None:
    if not target.startswith("#"):
        raise GrammarError(
            f"json_schema has the $ref {target[:200]!r}, which is outside it, and nothing is fetched. "
            'Copy that schema into "$defs", and refer to "#/$defs/NAME".'
        )
