"""`/v1/chat/completions`: from a request's fields to a job, and from the job's tokens to messages."""

import json
import re
import secrets
from collections.abc import Iterator
from typing import Any

from sat.generation.grammars import MarkupGrammar
from sat.generation.results import Delta, TokenLogprob
from sat.serving import limits
from sat.serving.answers import LEAST_LOGPROB, Json, TextAnswer, blaming, check_logprob_count
from sat.serving.fields import Fields
from sat.serving.jobs import Job, Update
from sat.serving.message_fields import MessageReader
from sat.serving.replies import CallSplitter, ReasoningSplitter
from sat.serving.sampling_fields import MOST_TOKENS, Sampling, read_sampling, read_schema
from sat.serving.scheduler import Scheduler
from sat.serving.served_model import ServedModel
from sat.serving.tool_fields import ToolUse, read_tools
from sat.serving.tool_grammar import UNMARKED_SYNTAX, read_calls, read_json_calls, reply_grammar
from sat.tokenization.chat_format import THINK_END
from sat.tokenization.tool_calls import ToolCall, split_tool_calls

_WITHOUT_EFFECT = (
    "metadata",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
)
#: OpenAI's fields that this server cannot honour, each with the values at which it does nothing.
_NOT_HONOURED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "modalities": (["text"],),
    "moderation": (),
    "prediction": (),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh")
#: The variables that sat gives a template itself. With `chat_template`, a client could run a template of its own.
_RESERVED_VARIABLES = re.compile(
    r"messages|tools|documents|add_generation_prompt|tokenize|chat_template|\w*_tokens?"
    r"|self|raise_exception|strftime_now|namespace|range|dict|cycler|joiner"
)
#: A variable's text is not a message, so it must have no room for markup.
_PLAIN_WORDS = re.compile(r"[\w .,-]{0,64}")


def prepare_chat(fields: Fields, model: ServedModel, scheduler: Scheduler) -> "ChatAnswer":
    """Check a chat request and make its job. This tokenizes, so it runs in a worker thread."""
    model.check_generates()
    if not model.template:
        fault = f"is {model.name}, which has no chat template. Use /v1/completions, or serve its instruct version."
        raise fields.error("model", fault, "unsupported_value")
    max_tokens = _max_tokens(fields)
    sampling = read_sampling(fields, model, max_tokens, scheduler.settings.max_rows)
    reader = MessageReader(model)
    messages = reader.read(fields)
    tools = read_tools(fields, model, reader.called.values())
    schema = read_schema(fields)
    if tools.is_forced:
        sampling.constrain("tools", json_schema=tools.call_schema())
    elif schema is not None:
        sampling.constrain("response_format", json_schema=schema)
    if tools.is_optional and sampling.grammar_field:
        _check_calls_stand_out(fields, model, sampling.grammar_field)
    elif tools.is_optional and tools.has_strict:
        sampling.constrain("tools")  # its grammar depends on the prompt
    sampling.options |= _logprobs(fields) | {"escape_special_tokens": True}
    if tools.shown:
        sampling.options["tools"] = tools.shown
    if variables := _reasoning_variables(fields, model) | _template_variables(fields, model):
        sampling.options["template_args"] = variables
    fields.ignore(*_WITHOUT_EFFECT)
    for name, neutral in _NOT_HONOURED.items():
        fields.refuse(name, *neutral)
    fields.finish()

    model.check_characters([reader.characters + tools.characters], "messages")
    check_logprob_count(max_tokens or model.context, sampling)
    with blaming("messages", sampling.grammar_field):
        job = scheduler.generation(model.name, messages, sampling.options, stream=sampling.stream)
    if tools.is_optional and sampling.grammar_field:
        # Only the prompt shows whether the reply starts inside its reasoning, so the job is made a second time.
        with blaming("messages", "tools"):
            options = sampling.options | {"json_schema": _answer_or_calls(model, job, tools, schema)}
            job = scheduler.generation(model.name, messages, options, stream=sampling.stream)
    return ChatAnswer(model, job, sampling, tools)


def _check_calls_stand_out(fields: Fields, model: ServedModel, grammar_field: str) -> None:
    """Refuse a constraint on the answer under which its start could not be told from that of a call."""
    fix = "Set tool_choice to 'none' or 'required', or leave out tools."
    if grammar_field == "regex":
        raise fields.error("regex", f"leaves no way to call a tool. {fix}", "unsupported_value")
    if model.call_syntax == UNMARKED_SYNTAX:
        fault = f"cannot go with tools for {model.name}, whose calls are plain JSON like the answer. {fix}"
        raise fields.error(grammar_field, fault, "unsupported_value")


def _answer_or_calls(model: ServedModel, job: Job, tools: ToolUse, schema: Json | None) -> MarkupGrammar:
    return reply_grammar(
        tools.call_schema(),
        schema,
        syntax=model.call_syntax,
        tags=model.reasoning_tags,
        is_reasoning_open=model.opens_reasoning(job.prompt_ids),
    )


def _max_tokens(fields: Fields) -> int | None:
    old, new = (fields.number(name, int, 1, MOST_TOKENS) for name in ("max_tokens", "max_completion_tokens"))
    if old and new and old != new:
        raise fields.error("max_tokens", "differs from max_completion_tokens. Give only one of them.")
    return old or new


def _logprobs(fields: Fields) -> dict[str, int]:
    top = fields.number("top_logprobs", int, 0, limits.MAX_TOP_LOGPROBS, 0)
    if fields.get("logprobs", bool):
        return {"logprobs": top}
    if top:
        raise fields.error("top_logprobs", "needs logprobs to be true.")
    return {}


def _reads(model: ServedModel, variable: str) -> bool:
    return variable.isidentifier() and re.search(rf"\b{variable}\b", model.template) is not None


def _reasoning_variables(fields: Fields, model: ServedModel) -> dict[str, Any]:
    if fields.get("reasoning_effort", str) is None:
        return {}
    effort = fields.choice("reasoning_effort", _EFFORTS)
    if effort == "none" and _reads(model, "enable_thinking"):
        return {"enable_thinking": False}
    if effort != "none" and _reads(model, "reasoning_effort"):
        return {"reasoning_effort": effort}
    if effort == "none" and model.reasoning_tags is None:
        return {}
    raise fields.error("reasoning_effort", f"cannot be {effort!r} with this model's template.", "unsupported_value")


def _template_variables(fields: Fields, model: ServedModel) -> dict[str, Any]:
    """Read `chat_template_kwargs`: switches, numbers and plain words, for variables that the template mentions."""
    given, variables = Fields(fields.get("chat_template_kwargs", dict) or {}, "chat_template_kwargs"), {}
    for name, value in given.values.items():
        name = name[:60]
        if _RESERVED_VARIABLES.fullmatch(name):
            raise given.error(name, "is set by the server, and cannot be changed.", "unsupported_parameter")
        if value is None or (value is False and not _reads(model, name)):
            continue
        if not _reads(model, name):
            raise given.error(name, "is not a variable of this model's chat template.", "unknown_parameter")
        variables[name] = given.get(name, bool, float, str)
        if isinstance(value, str) and not _PLAIN_WORDS.fullmatch(value):
            raise given.error(name, "must be up to 64 letters, digits, spaces, dots, commas or dashes.")
    return variables


class ChatAnswer(TextAnswer):
    id_prefix, whole_kind, event_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: ServedModel, job: Job, sampling: Sampling, tools: ToolUse) -> None:
        super().__init__(model, [job], sampling)
        self._replies = [_Reply(model, job, tools, sampling.grammar_field) for _ in range(sampling.n)]
        self._has_begun = False

    def pieces(self, number: int, update: Update) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            for row in range(self.sampling.n):
                yield _choice(row, {"role": "assistant", "content": ""})
        for delta in update.deltas:
            reply = self._replies[delta.row]
            piece = _choice(delta.row, reply.push(delta.text, delta.finish_reason is not None))
            if delta.logprob is not None:
                piece["logprobs"] = {"content": self._logprob_entries(delta, delta.logprob), "refusal": None}
            if piece["delta"] or piece["logprobs"]:
                yield piece
            if delta.finish_reason is not None:
                has_called = delta.finish_reason == "stop" and "tool_calls" in piece["delta"]
                yield _choice(delta.row, {}) | {"finish_reason": "tool_calls" if has_called else delta.finish_reason}

    def whole_choice(self, total: Json) -> Json:
        message = total.pop("delta") | {"refusal": None}
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return total | {"message": message}

    def _logprob_entries(self, delta: Delta, scored: TokenLogprob) -> list[Json]:
        if delta.finish_reason == "stop" and delta.token in self.model.end_tokens:  # it is no part of the message
            return []
        top = [self._token_entry(token, logprob) for token, logprob in scored.top]
        return [self._token_entry(scored.token, scored.logprob) | {"top_logprobs": top}]

    def _token_entry(self, token: int, logprob: float) -> Json:
        text, data = self.model.token_text(token), list(self.model.token_bytes(token))
        return {"token": text, "logprob": max(logprob, LEAST_LOGPROB), "bytes": data}


def _choice(row: int, delta: Json) -> Json:
    return {"index": row, "delta": delta, "logprobs": None, "finish_reason": None}


class _Reply:
    """Turns the text of one choice into the fields of a message. `grammar_field` is what constrains it, if any."""

    def __init__(self, model: ServedModel, job: Job, tools: ToolUse, grammar_field: str | None) -> None:
        self._tools, self._syntax, self._has_grammar = tools, model.call_syntax, grammar_field is not None
        self._forced_call: list[str] = []
        self._reasoning: ReasoningSplitter | None = None
        self._calls: CallSplitter | None = None
        if self._has_grammar and not tools.is_optional:  # the text is one answer or one call, with no markup
            return
        if model.reasoning_tags is not None:
            self._reasoning = ReasoningSplitter(model.reasoning_tags, model.opens_reasoning(job.prompt_ids))
        if tools.shown:
            self._calls = CallSplitter(self._syntax, only_at_start=grammar_field == "response_format")

    def push(self, text: str, is_last: bool) -> Json:
        """Take the next piece of text, and return what it adds to the message. Calls come whole, with the last."""
        added: Json = {}
        if self._tools.is_forced:
            self._forced_call.append(text)
            return self._call_fields(read_json_calls("".join(self._forced_call))[0]) if is_last else {}
        if self._reasoning is not None:
            reasoning, text = self._reasoning.push(text, is_last)
            if reasoning:
                added["reasoning_content"] = reasoning
        if self._calls is not None:
            text = self._calls.push(text, is_last)
            if self._calls.calls:
                added |= self._call_fields(self._read_calls(self._calls.calls))
        if text:
            added["content"] = text
        return added

    def _read_calls(self, text: str) -> list[ToolCall]:
        if self._has_grammar:
            return read_calls(text, self._syntax)
        # The reasoning is already gone. An empty one in front keeps a tag inside an argument from being taken for it.
        return split_tool_calls(THINK_END + text, self._syntax, self._tools.allowed)[1]

    def _call_fields(self, calls: list[ToolCall]) -> Json:
        """Return the calls that the client can run, and the reason for each that it cannot."""
        names = {tool["function"]["name"] for tool in self._tools.allowed}
        calls = [_checked_numbers(call) for call in calls]
        usable = [call for call in calls if call.name in names]
        errors = [call.error or f"{call.name!r:.80} may not be called" for call in calls if call.name not in names]
        if not self._tools.is_parallel:
            usable = usable[:1]
        fields = {"tool_calls": [_call_json(*numbered) for numbered in enumerate(usable)], "tool_call_errors": errors}
        return {name: items for name, items in fields.items() if items}


def _checked_numbers(call: ToolCall) -> ToolCall:
    """Make an error of a call with a number such as NaN or 1e999, which Python reads but cannot write as JSON."""
    try:
        json.dumps(call.arguments, allow_nan=False)
    except ValueError:
        return ToolCall("", {}, "the call has a number that is not finite")
    return call


def _call_json(index: int, call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    call_id = secrets.token_hex(5)[:9]  # Mistral's templates want nine letters or digits
    return {"index": index, "id": call_id, "type": "function", "function": function}
