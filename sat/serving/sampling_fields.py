"""Translates the fields that chats and completions share into options of `generate`."""

import json
import re
from dataclasses import dataclass
from typing import Any

from sat.generation.grammars import MAX_REGEX_CHARACTERS, MAX_SCHEMA_CHARACTERS
from sat.serving import limits
from sat.serving.api_errors import ApiError
from sat.serving.fields import Fields, check_count, checked_type
from sat.serving.served_model import ServedModel

#: The largest value of a field that counts tokens.
MOST_TOKENS = 2**31 - 1
#: For each field that is an option of the same name: its bounds, and the value at which it does nothing.
_NUMBERS = {
    "min_p": (0, 1, 0),
    "presence_penalty": (-2, 2, 0),
    "frequency_penalty": (-2, 2, 0),
    "repetition_penalty": (0.01, 100, 1),
}
#: Below this, a temperature or a `top_p` leaves only the likeliest token.
_GREEDY_BELOW = 1e-6


@dataclass
class Sampling:
    """How a request wants its answer made and sent."""

    options: dict[str, Any]
    #: The number of choices for each prompt.
    n: int
    stream: bool
    include_usage: bool
    #: The field that constrains the output, if any.
    grammar_field: str | None = None

    def constrain(self, field: str, **option: Any) -> None:
        """Add the option `json_schema` or `regex`, which the request asks for in `field`."""
        clash = self.grammar_field
        if "eos_token_id" in self.options:
            clash = "ignore_eos"
        elif "min_new_tokens" in self.options:
            clash = "min_tokens"
        if clash:
            raise ApiError(f"{clash} cannot be used with {field}. Leave one out.", clash, code="unsupported_value")
        self.options |= option
        self.grammar_field = field


def read_sampling(fields: Fields, model: ServedModel, max_tokens: int | None, max_rows: int) -> Sampling:
    """Read the shared fields, with OpenAI's defaults. `max_tokens` is None for as many as fit."""
    n = fields.number("n", int, 1, min(max_rows, limits.MAX_CHOICES), 1)
    options = _distribution(fields) | _stopping(fields, max_tokens)
    if n > 1:
        options["num_return_sequences"] = n
    if bias := _logit_bias(fields, model):
        options["logit_bias"] = bias
    stream = bool(fields.get("stream", bool))
    sampling = Sampling(options, n, stream, _includes_usage(fields))
    if (pattern := fields.get("regex", str)) is not None:
        check_count(len(pattern), MAX_REGEX_CHARACTERS, "regex", "characters")
        sampling.constrain("regex", regex=pattern)
    fields.ignore("user")
    return sampling


def read_schema(fields: Fields) -> dict[str, Any] | None:
    """Return the JSON schema that `response_format` asks for, or None for free text."""
    if fields.get("response_format", dict) is None:
        return None
    wanted = fields.child("response_format")
    kind, schema = wanted.choice("type", ("text", "json_object", "json_schema")), None
    if kind == "json_object":
        schema = {"type": "object"}
    elif kind == "json_schema":
        described = wanted.child("json_schema")
        schema = described.require("schema", dict)
        size = len(json.dumps(schema, ensure_ascii=False, separators=(",", ":")))
        check_count(size, MAX_SCHEMA_CHARACTERS, described.path("schema"), "characters")
        described.ignore("name", "description", "strict")  # a schema is always followed strictly
        described.finish()
    wanted.finish()
    return schema


def _distribution(fields: Fields) -> dict[str, Any]:
    options = {"temperature": fields.number("temperature", float, 0, 2, 1.0)}
    top_p = fields.number("top_p", float, 0, 1, 1.0)
    if min(options["temperature"], top_p) < _GREEDY_BELOW:
        options["temperature"] = 0.0
    elif top_p < 1:
        options["top_p"] = top_p
    if (top_k := fields.number("top_k", int, -1, MOST_TOKENS, 0)) > 0:
        options["top_k"] = top_k
    for name, (low, high, neutral) in _NUMBERS.items():
        if (value := fields.number(name, float, low, high, neutral)) != neutral:
            options[name] = value
    if (seed := fields.number("seed", int, -(2**63), 2**63 - 1)) is not None:
        options["seed"] = seed % 2**63
    return options


def _stopping(fields: Fields, max_tokens: int | None) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if max_tokens is not None:
        options["max_new_tokens"] = max_tokens
    if min_tokens := fields.number("min_tokens", int, 0, MOST_TOKENS if max_tokens is None else max_tokens):
        options["min_new_tokens"] = min_tokens
    if fields.get("ignore_eos", bool):
        options["eos_token_id"] = []
    stops = fields.get("stop", str, list) or []
    if isinstance(stops, str):
        stops = [stops]
    check_count(len(stops), limits.MAX_STOPS, "stop", "strings")
    for index, stop in enumerate(stops):
        path = f"stop[{index}]"
        check_count(len(checked_type(stop, path, str)), limits.MAX_STOP_CHARACTERS, path, "characters")
    if any(stops):
        options["stop"] = [stop for stop in stops if stop]
    return options


def _logit_bias(fields: Fields, model: ServedModel) -> dict[int, float]:
    given = Fields(fields.get("logit_bias", dict) or {}, "logit_bias")
    check_count(len(given.values), limits.MAX_BIASED_TOKENS, "logit_bias", "tokens")
    bias, size = {}, model.token_count
    for key in given.values:
        if not re.fullmatch("[0-9]{1,10}", key) or int(key) >= size:
            raise fields.error("logit_bias", f"has the key {key!r:.60}. Use token ids from 0 to {size - 1}.")
        bias[int(key)] = given.number(key, float, -100, 100, 0.0)
    return bias


def _includes_usage(fields: Fields) -> bool:
    options = Fields(fields.get("stream_options", dict) or {}, "stream_options")
    includes = bool(options.get("include_usage", bool))
    options.refuse("include_obfuscation", False)
    options.finish()
    return includes
