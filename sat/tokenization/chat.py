"""Reads a chat template, and uses it to format a conversation as the text that a chat model was trained on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sat.errors import CheckpointError, InputError, listing
from sat.files import read_text

TEMPLATE_FILE = "chat_template.jinja"
#: One template, or several by name.
ChatTemplate = str | dict[str, str]
_EXAMPLE = '{"role": "user", "content": "Hello"}'
# Options of transformers' `apply_chat_template`. As variables of the template, they would silently do nothing.
_UNSUPPORTED_OPTIONS = {
    "chat_template",
    "continue_final_message",
    "padding",
    "truncation",
    "max_length",
    "return_tensors",
}
_UNSUPPORTED_OPTIONS |= {"return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"}


def is_template(value: Any) -> bool:
    """Return whether `value` is a template's source, or a non-empty dict of sources by name."""
    texts = [*value, *value.values()] if isinstance(value, dict) else [value]
    return bool(texts) and all(isinstance(text, str) for text in texts)


def read_template(path: Path) -> str:
    """Read a `chat_template.jinja`, with its line endings converted to newlines."""
    return read_text(path).replace("\r\n", "\n").replace("\r", "\n")


def template_from_settings(value: Any, place: str) -> ChatTemplate | None:
    """Convert the `chat_template` of a `tokenizer_config.json`: one source, or a list of named ones."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = {str(item.get("name")): item.get("template") for item in value}
    if value is not None and not is_template(value):
        raise CheckpointError(f'{place}: chat_template should be text, or a list of {{"name": ..., "template": ...}}.')
    return value


def render_chat(template: ChatTemplate | None, place: str, messages: Any, variables: dict[str, Any]) -> str:
    """Check the messages, choose the template if there are several, and render it in the sandbox.

    `place` says where the template came from, for errors. `variables` are passed to the template.
    """
    from sat.tokenization.sandbox import render  # imports jinja2

    if template == "":
        raise InputError(f"{place}: the chat template is empty. Download it again, or set tokenizer.chat_template.")
    if template is None:
        raise InputError(
            "This tokenizer has no chat template, so its model was probably not trained to chat. "
            "Pass plain text, or set tokenizer.chat_template."
        )
    if unsupported := [name for name in variables if name in _UNSUPPORTED_OPTIONS]:
        raise InputError(
            f"apply_chat_template has no option {unsupported[0]!r}. It renders tokenizer.chat_template to text, "
            "which you can pass to tokenizer(text, add_special_tokens=False)."
        )
    _check_messages(messages)
    variables = {"tools": None, "documents": None} | variables
    for name in ("tools", "documents"):
        items = variables[name]
        if items is not None and not (isinstance(items, list | tuple) and all(isinstance(x, Mapping) for x in items)):
            raise InputError(f"{name} should be a list of dicts. Describe a function by its JSON schema.")
    if isinstance(template, dict):
        name = "tool_use" if variables["tools"] is not None and "tool_use" in template else "default"
        if name not in template:
            raise InputError(
                f"{place} has the templates {listing(template)}, and none named 'default'. "
                "Choose one: tokenizer.chat_template = tokenizer.chat_template[name]."
            )
        template, place = template[name], f"{place} ({name})"
    return render(template, place, variables | {"messages": messages})


def _check_messages(messages: Any) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        found = "an empty list" if isinstance(messages, list | tuple) else type(messages).__name__
        raise InputError(f"messages should be a list such as [{_EXAMPLE}], but got {found}.")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise InputError(f"messages[{index}] is of type {type(message).__name__}. Use a dict such as {_EXAMPLE}.")
        if not isinstance(message.get("role"), str) or not message["role"]:
            raise InputError(f"messages[{index}] has no role. Use a dict such as {_EXAMPLE}.")
        body = message.get("content")
        if body is None and not message.get("tool_calls"):
            raise InputError(f"messages[{index}] has no content; its keys are {listing(message)}. Use {_EXAMPLE}.")
        parts = isinstance(body, list) and all(isinstance(part, Mapping) for part in body)
        if not (body is None or isinstance(body, str) or parts or message["role"] in ("tool", "ipython")):
            raise InputError(f"The content of messages[{index}] is of type {type(body).__name__}, but should be text.")
