"""Renders normalised messages with any chat template, by giving each field the name and the type that it reads.

Templates disagree. Reasoning is `reasoning_content` to one, `thinking` to another, and part of the content to a third.
Some want a call's arguments as JSON text, and some want content as a list of parts. A template silently skips what it
does not expect, so `ChatFormat` finds out what it reads by rendering a few tiny conversations.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sat.errors import ConfigError
from sat.tokenization import clock
from sat.tokenization.messages import IMAGE_PLACE, IMAGES, REASONING_FIELDS, Message, Tool

if TYPE_CHECKING:
    from sat.tokenization.control_tokens import ControlTokens

THINK_START, THINK_END = "<think>", "</think>"
#: A word that no template or data holds, by which a piece of a conversation is found in the rendered text.
MARKER = "Qz7Marker"

_REASONING = REASONING_FIELDS[0]
_INLINE_REASONING = re.compile(rf"\s*({THINK_START})?(.*?){THINK_END}\s*", re.DOTALL)
_QUESTION = {"role": "user", "content": "Question"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": _PARAMETERS}}]
#: The fields that a tool may leave out, each with the value that says the same.
_TOOL_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}


class ChatFormat:
    """A tokenizer's chat template, as it is now. Training and generation both render conversations through this.

    For messages with images, it needs the text of the model's `image_token`, and renders that once for each.
    """

    def __init__(self, tokenizer: Any, image_token: str = "") -> None:
        self._tokenizer, self._day, self._image_token = tokenizer, clock.fixed_day(), image_token
        template = getattr(tokenizer, "chat_template", None) or ""
        #: The template's Jinja source, or that of all its templates if it has several.
        self.source: str = "\n".join(template.values()) if isinstance(template, dict) else template
        #: The variables that switch reasoning on, for the templates that have it off by default.
        self.reasoning_switches = {name: True for name in ("enable_thinking", "thinking") if name in self.source}

    @property
    def day(self) -> str | None:
        """The date that the template would write into a text, or None if it never reads the date."""
        return str(self._day or clock.now().date()) if "strftime_now" in self.source else None

    def render(
        self,
        messages: Sequence[Message],
        tools: list[Tool] | None = None,
        template_args: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = False,
        control: "ControlTokens | None" = None,
    ) -> str:
        """Return the text of messages from `normalize_messages`, with tools from `normalize_tools`.

        With `control`, the text is for `control.encode`: the control tokens that the template writes are marked, and
        so are the images' tokens and the tags around an answer's reasoning.
        """
        variables = dict(template_args or {}, add_generation_prompt=add_generation_prompt)
        adapted = [self._adapt(message, str if control is None else control.marked) for message in messages]
        if tools:
            tools = [self._adapt_tool(tool) for tool in tools]
        if control is None:
            return self._apply(adapted, tools, **variables)
        with control.marking():
            return self._apply(adapted, tools, **(control.variables | variables))

    def split_reasoning(self, message: Message) -> tuple[str, str]:
        """Return an assistant message's reasoning as a block in think tags, or "", and the rest of its content."""
        content = message.get("content", "")
        if _REASONING in message:
            return _think_block(message[_REASONING]), content
        match = self._inline_reasoning(message)
        if match is None:
            return "", content
        return match[0], content[match.end() :]

    @cached_property
    def reasoning_field(self) -> str | None:
        """The field in which the template reads a message's reasoning, or None if it has none."""
        names = [name for name in REASONING_FIELDS if name in self.source]
        for answer in ({"content": "Answer"}, _call({"a": "b"})):  # some render reasoning only before a tool call
            for name in names:
                if MARKER in self._try(answer | {name: MARKER}):
                    return name
        return None

    def _adapt(self, message: Message, mark: Callable[[str], str]) -> Message:
        """Return a normalised message as this template wants it. The tags that give it structure go through `mark`."""
        message = dict(message)
        if "content" not in message and self._needs_content:
            message["content"] = ""
        if _REASONING in message:
            if self.reasoning_field is None:
                message["content"] = _think_block(message.pop(_REASONING), mark) + message.get("content", "")
            else:
                message[self.reasoning_field] = message.pop(_REASONING)
        elif (match := self._inline_reasoning(message)) and self._needs_reasoning_apart:
            message["content"] = message["content"][match.end() :]
            if match[2].strip():
                message[str(self.reasoning_field)] = match[2].strip()
        elif match:
            content, end = message["content"], match.end(2)
            opening = mark(content[: match.start(2)])
            message["content"] = opening + match[2] + mark(THINK_END) + content[end + len(THINK_END) :]
        if "tool_calls" in message and self._wants_json_arguments:
            message["tool_calls"] = [_with_json_arguments(call) for call in message["tool_calls"]]
        if message.pop(IMAGES, None):
            if self._takes_image_parts:
                return message | {"content": _with_image_parts(message["content"])}
            message["content"] = message["content"].replace(IMAGE_PLACE, mark(self._image_token))
        if "content" in message and self._wants_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _adapt_tool(self, tool: Tool) -> Tool:
        """Return a normalised tool with the optional fields that this template cannot do without."""
        if not isinstance(tool.get("function"), Mapping):
            return tool
        missing = [name for name in _TOOL_DEFAULTS if name not in tool["function"]]
        defaults = {name: _TOOL_DEFAULTS[name] for name in missing if name in self._needed_tool_fields}
        return tool | {"function": {**tool["function"], **defaults}}

    @cached_property
    def _needed_tool_fields(self) -> set[str]:
        """The optional fields of a tool without which the template fails."""
        if not self._takes_tool(_TOOL_DEFAULTS):
            return set()
        without = {name: {key: _TOOL_DEFAULTS[key] for key in _TOOL_DEFAULTS if key != name} for name in _TOOL_DEFAULTS}
        return {name for name, fields in without.items() if not self._takes_tool(fields)}

    def _takes_tool(self, fields: Mapping[str, Any]) -> bool:
        try:
            self._apply([_QUESTION], [{"type": "function", "function": {"name": "f", **fields}}])
        except Exception:  # with a tokenizer from transformers, a template's own error may be of any type
            return False
        return True

    def _inline_reasoning(self, message: Message) -> re.Match[str] | None:
        """Match the think tags that an answer starts with. Only a template that knows them may supply the first."""
        if message["role"] != "assistant" or THINK_END not in message.get("content", ""):
            return None
        match = _INLINE_REASONING.match(message["content"])
        return match if match and (match[1] or THINK_END in self.source) else None

    @cached_property
    def _needs_reasoning_apart(self) -> bool:
        """Whether the template has a field for reasoning, and does not take think tags to mean the same."""
        if self.reasoning_field is None:
            return False
        apart = self._try({"content": "Answer", self.reasoning_field: MARKER})
        inline = self._try({"content": f"{THINK_START}{MARKER}{THINK_END}Answer"})
        return MARKER in apart and "".join(apart.split()) != "".join(inline.split())

    @cached_property
    def _wants_json_arguments(self) -> bool:
        """Whether the template fails on arguments that are a dict, or prints them in Python's syntax."""
        arguments = {"a": MARKER}
        as_dict = self._try_call(arguments)
        if MARKER in as_dict and repr(arguments) not in as_dict:
            return False
        return json.dumps(arguments) in self._try_call(json.dumps(arguments))

    @cached_property
    def _needs_content(self) -> bool:
        """Whether the template fails on a message that has tool calls and no content."""
        arguments = {"a": MARKER}
        call = _call(json.dumps(arguments) if self._wants_json_arguments else arguments)
        return MARKER not in self._try({"tool_calls": call["tool_calls"]})

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether the template reads content only as a list of parts, as those of some image models do."""
        if "text" not in self.source:
            return False
        parts = [{"type": "text", "text": MARKER}]
        return MARKER not in self._try({"content": MARKER}) and MARKER in self._try({"content": parts})

    @cached_property
    def _takes_image_parts(self) -> bool:
        """Whether the template writes the image token for a part of type "image". One for text alone does not."""
        question = {"content": _with_image_parts(IMAGE_PLACE + MARKER)}
        text = self._try({"content": [{"type": "text", "text": "Answer"}]}, question)
        return MARKER in text and self._image_token in text

    def _try_call(self, arguments: object) -> str:
        """Return the text of a tool call. Some templates render one only in a message that has no content at all."""
        call = _call(arguments)
        text = self._try(call)
        return text if MARKER in text else self._try({"tool_calls": call["tool_calls"]})

    def _try(self, answer: Message, asked: Message | None = None) -> str:
        """Return the text of a question with this answer, or "" if the template does not take it."""
        question: Message = dict(_QUESTION)
        if isinstance(answer.get("content"), list):
            question["content"] = [{"type": "text", "text": question["content"]}]
        question |= asked or {}
        tools = _TOOLS if "tool_calls" in answer else None
        try:
            return self._apply([question, {"role": "assistant"} | answer], tools, **self.reasoning_switches)
        except ConfigError:  # the template itself is broken or unsafe
            raise
        except Exception:  # with a tokenizer from transformers, a template's own error may be of any type
            return ""

    def _apply(self, messages: list[Message], tools: list[Tool] | None, **variables: Any) -> str:
        if tools:
            variables["tools"] = tools
        with clock.on_day(self._day):
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **variables))


def _think_block(reasoning: str, mark: Callable[[str], str] = str) -> str:
    return f"{mark(THINK_START)}\n{reasoning.strip()}\n{mark(THINK_END)}\n\n"


def _call(arguments: object) -> Message:
    """Return the fields of a message that calls the tool in `_TOOLS`. Mistral's templates want an id of this length."""
    call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"content": "", "tool_calls": [call]}


def _with_image_parts(content: str) -> list[dict[str, str]]:
    """Return the content of a normalised message as a list of parts, with one for the place of each image."""
    pieces = filter(None, re.split(f"({IMAGE_PLACE})", content))
    return [{"type": "image"} if piece == IMAGE_PLACE else {"type": "text", "text": piece} for piece in pieces]


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
