"""How a chat template writes tool calls and their results, and a plain convention for a template that has no tools."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from sat.errors import ConfigError, InputError
from sat.tokenization.chat_format import MARKER, ChatFormat
from sat.tokenization.messages import Message, Tool
from sat.tokenization.tokenizer import Tokenizer
from sat.tokenization.tool_calls import SYNTAXES, ToolCall, split_tool_calls
from sat.tokenization.turn_end import end_of_turn_ids

#: A prompt of one question, for finding out what a template does.
QUESTION = [{"role": "user", "content": "Zq question qZ"}]
_CALL, _RESULT = ToolCall("look_up", {"count": 3, "word": MARKER}), "Zq result qZ"
_PROPERTIES = {"count": {"type": "integer", "description": "C"}, "word": {"type": "string", "description": "W"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["word"]}
_TOOLS = [{"type": "function", "function": {"name": _CALL.name, "description": "Looks.", "parameters": _PARAMETERS}}]

#: The chat template of a model that has none.
_PLAIN_CHAT = r"""{{- bos_token or '' }}
{%- for message in messages %}
    {{- message.role | capitalize ~ ':\n' ~ message.content ~ (eos_token if message.role == 'assistant') ~ '\n\n' }}
{%- endfor %}
{{- 'Assistant:\n' if add_generation_prompt }}"""

#: Put before a template, this turns tools, calls and results into the text of the user's and the assistant's messages.
#: Its tags are those of Hermes and Qwen, which most servers can read. It does nothing to a chat without tools.
_PLAIN_TOOLS = r"""{%- if tools %}
    {%- set plain = namespace(messages=[], text='', opening='You can call these tools:\n') %}
    {%- for tool in tools %}
        {%- set plain.opening = plain.opening ~ tool.get('function', tool) | tojson ~ '\n' %}
    {%- endfor %}
    {%- set plain.opening = plain.opening ~ 'To call one, write <tool_call>{"name": ..., "arguments": {...}}' %}
    {%- set plain.opening = plain.opening ~ '</tool_call> and end your turn.\n\n' %}
    {%- set plain.has_user = 'user' in messages | map(attribute='role') | list %}
    {%- for message in messages %}
        {%- set content = message.content or '' %}
        {%- set parts = [] if content is string else content %}
        {%- set text = content if content is string else parts | map(attribute='text', default='') | join %}
        {%- if message.role == 'tool' %}
            {%- set text = '<tool_response>' ~ text ~ '</tool_response>' %}
            {%- set plain.text = (plain.text ~ '\n' if loop.previtem.role == 'tool') ~ text %}
        {%- elif message.role == 'user' or not plain.has_user %}
            {%- set plain.text = plain.opening ~ text %}
            {%- set plain.opening = '' %}
        {%- else %}
            {%- set plain.text = text %}
        {%- endif %}
        {%- for call in message.tool_calls or [] %}
            {%- set written = {'name': call.function.name, 'arguments': call.function.arguments} | tojson %}
            {%- set plain.text = plain.text ~ '<tool_call>' ~ written ~ '</tool_call>' %}
        {%- endfor %}
        {%- if message.role != 'tool' or loop.last or loop.nextitem.role != 'tool' %}
            {%- set others = parts | rejectattr('type', 'eq', 'text') | list %}
            {%- set content = plain.text if content is string else others + [{'type': 'text', 'text': plain.text}] %}
            {%- set role = 'user' if message.role == 'tool' else message.role %}
            {%- set plain.messages = plain.messages + [{'role': role, 'content': content}] %}
        {%- endif %}
    {%- endfor %}
    {%- set messages = plain.messages %}
    {%- set tools = none %}
{%- endif %}
"""


def with_tools(tokenizer: Tokenizer) -> Tokenizer:
    """Return the tokenizer if its template shows tools, calls and results, or else a copy whose template does.

    The convention is a part of the template, so a model that has learnt it is asked in the same way wherever it goes.
    """
    template = tokenizer.chat_template
    if template:
        chat_format = ChatFormat(tokenizer)
        lists_tools = _CALL.name in _try(chat_format, QUESTION)
        text = _try(chat_format, [*QUESTION, *tool_messages("", [_CALL], [_RESULT])])
        if lists_tools and MARKER in text and _RESULT in text:
            return tokenizer
    tokenizer = copy.copy(tokenizer)
    if isinstance(template, dict):
        tokenizer.chat_template = {name: _PLAIN_TOOLS + source for name, source in template.items()}
    else:
        tokenizer.chat_template = _PLAIN_TOOLS + (template or _PLAIN_CHAT)
    return tokenizer


def tool_messages(content: str, calls: Sequence[ToolCall], results: Sequence[str], first_id: int = 0) -> list[Message]:
    """Return an assistant's message with its calls, and a message for each result. The calls' ids count up."""
    ids = [f"call{first_id + number:05}" for number in range(len(calls))]  # Mistral's templates want nine characters
    written = [
        {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call_id, call in zip(ids, calls, strict=True)
    ]
    answers = [
        {"role": "tool", "name": call.name, "tool_call_id": call_id, "content": result}
        for call_id, call, result in zip(ids, calls, results, strict=False)
    ]
    return [{"role": "assistant", "content": content, "tool_calls": written}, *answers]


class ToolFormat:
    """The syntax in which a tokenizer's chat template writes tool calls, and the text that it puts after them.

    The syntax is the one that reads the template's own rendering of a call back. If none does, this raises a
    `ConfigError` about the template of `owner`. `end_ids` are the model's end tokens, since some templates, such as
    OLMo's, end a turn with another of them in the middle of a chat.
    """

    def __init__(self, tokenizer: Tokenizer, end_ids: Sequence[int] = (), owner: str = "the model") -> None:
        self._format = ChatFormat(tokenizer)
        ends = {*end_ids, *end_of_turn_ids(tokenizer), tokenizer.eos_token_id}
        added = tokenizer.backend.get_added_tokens_decoder()
        self._end_tokens = [token.content for number, token in added.items() if number in ends]
        fix = "Set chat_template to a model or a .jinja file with another template, or leave out tools."
        turn, rest = self._sample_turn(1)
        if not rest:
            raise ConfigError(
                f"The chat template of {owner} has no end token between a tool call and its result, so the model could "
                f"not stop for a tool. {fix}"
            )
        readers = [name for name in SYNTAXES if split_tool_calls(turn, name, _TOOLS)[1] == [_CALL]]
        if not readers:
            raise ConfigError(
                f"The chat template of {owner} writes a tool call in a way that sat cannot read: "
                f"{turn.replace(MARKER, 'text')!r:.300}. {fix}"
            )
        #: Its name in `SYNTAXES`.
        self.syntax = readers[0]
        #: Whether a turn may have more than one call. Those of Llama 3 and gpt-oss may not.
        self.has_parallel_calls = split_tool_calls(self._sample_turn(2)[0], self.syntax, _TOOLS)[1] == [_CALL] * 2

    def after_calls(
        self, prompt: Sequence[Message], results: Sequence[Message], tools: list[Tool], template_args: Mapping[str, Any]
    ) -> str:
        """Return the text from the token that ends a turn of calls, through their `results`, to the next turn's start.

        The results must not have `MARKER` in them. Stand-ins take the place of the calls, since a template may write
        those differently than the model did.
        """
        function = {"arguments": {"word": MARKER}}
        calls = [
            {"id": result["tool_call_id"], "type": "function", "function": {"name": result["name"]} | function}
            for result in results
        ]
        messages = [*prompt, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
        text = self._format.render(messages, tools, template_args, add_generation_prompt=True)
        return text[self._end_of_calls(text) :]

    def _sample_turn(self, count: int) -> tuple[str, str]:
        """Return the text of a turn with `count` calls, and what follows it up to the first result."""
        asked = QUESTION[0]["content"]
        text = _try(self._format, [*QUESTION, *tool_messages("", [_CALL] * count, [_RESULT] * count)])
        text = text.partition(asked)[2].partition(_RESULT)[0]
        text = text.removeprefix(_try(self._format, QUESTION).partition(asked)[2])
        end = self._end_of_calls(text)
        return text[:end], text[end:]

    def _end_of_calls(self, text: str) -> int:
        """Return the position of the first end token after the last call, or the text's length if there is none."""
        positions = [text.find(token, text.rfind(MARKER)) for token in self._end_tokens]
        return min((position for position in positions if position >= 0), default=len(text))


def _try(chat_format: ChatFormat, messages: list[Message]) -> str:
    """Return the prompt for the next turn of a chat with tools, or "" if the template does not take it."""
    try:
        return chat_format.render(messages, _TOOLS, add_generation_prompt=True)
    except InputError:
        return ""
