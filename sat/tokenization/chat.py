"""Reads a chat template, and uses it to format a conversation as the text that a chat model was trained on."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sat.errors import CheckpointError, InputError, listing
from sat.files import read_optional_json, read_text
from sat.tokenization.tool_schemas import tool_schemas

TEMPLATE_FILE = "chat_template.jinja"
#: Where transformers 4 kept the template of a model that reads images, whose tokenizer may have one for text alone.
_PROCESSOR_TEMPLATE_FILE = "chat_template.json"
#: The folder that has a NAME.jinja for each template besides the default one.
TEMPLATE_FOLDER = "additional_chat_templates"
#: One template, or several by name.
ChatTemplate = str | dict[str, str]
_EXAMPLE = '{"role": "user", "content": "Hello"}'
#: The fields in which a message may have its reasoning, in order of preference.
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_FILE_NAME = re.compile(r"\w[\w .+-]*")
# Options of transformers' `apply_chat_template`. As variables of the template, they would silently do nothing.
_UNSUPPORTED_OPTIONS = {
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


def template_paths(folder: Path) -> dict[str, Path]:
    """Return the template files in a tokenizer's folder, by the template's name."""
    paths = {"default": folder / TEMPLATE_FILE}
    paths |= {path.stem: path for path in sorted((folder / TEMPLATE_FOLDER).glob("[!.]*.jinja"))}
    return {name: path for name, path in paths.items() if path.is_file()}


def read_templates(folder: Path, setting: Any) -> tuple[ChatTemplate | None, str]:
    """Return a folder's template or templates, and their place for errors.

    `setting` is the `chat_template` of its `tokenizer_config.json`, which counts only without a template's own file.
    """
    files = {name: _read_template(path) for name, path in template_paths(folder).items()}
    if list(files) == ["default"]:
        return files["default"], str(folder / TEMPLATE_FILE)
    if "default" in files:
        return files, str(folder)
    place = str(folder / "tokenizer_config.json")
    if of_processor := read_optional_json(folder / _PROCESSOR_TEMPLATE_FILE).get("chat_template"):
        setting, place = of_processor, str(folder / _PROCESSOR_TEMPLATE_FILE)
    template = template_from_settings(setting, place)
    if not files:
        return template, place
    return ({"default": template} if isinstance(template, str) else template or {}) | files, str(folder)


def template_files(template: ChatTemplate | None) -> dict[str, bytes]:
    """Return the files that store a template or templates, by their paths in the tokenizer's folder."""
    files = {}
    for name, source in ({"default": template} if isinstance(template, str) else template or {}).items():
        if not _FILE_NAME.fullmatch(name):
            raise CheckpointError(f"The chat template's name {name!r} cannot be that of a file. Rename it.")
        files[TEMPLATE_FILE if name == "default" else f"{TEMPLATE_FOLDER}/{name}.jinja"] = source.encode()
    return files


def _read_template(path: Path) -> str:
    """Read a template's file, with its line endings converted to newlines."""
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

    if unsupported := [name for name in variables if name in _UNSUPPORTED_OPTIONS]:
        raise InputError(
            f"apply_chat_template has no option {unsupported[0]!r}. It renders tokenizer.chat_template to text, "
            "which you can pass to tokenizer(text, add_special_tokens=False)."
        )
    variables = {"documents": None} | variables | {"tools": tool_schemas(variables.get("tools"))}
    asked = variables.pop("chat_template", None)
    source, place = _choose_template(template, place, asked, has_tools=variables["tools"] is not None)
    documents = variables["documents"] or []
    if not (isinstance(documents, list | tuple) and all(isinstance(item, Mapping) for item in documents)):
        raise InputError('documents should be a list of dicts, such as {"title": ..., "text": ...}.')
    return render(source, place, variables | {"messages": _template_messages(messages)})


def _choose_template(template: ChatTemplate | None, place: str, asked: Any, has_tools: bool) -> tuple[str, str]:
    """Return the source to render, and its place for errors. `asked` is a template's name or source, or None."""
    named = template if isinstance(template, dict) else {"default": template}
    if asked is not None:
        if isinstance(asked, str) and "{" in asked:
            return asked, "the chat_template that was passed"
        if not isinstance(asked, str) or asked not in named:
            raise InputError(f"There is no chat template named {asked!r}. This tokenizer has: {listing(named)}.")
    name = asked or ("tool_use" if has_tools and "tool_use" in named else "default")
    if name not in named:
        raise InputError(
            f"{place} has the templates {listing(named)}, and none named 'default'. "
            "Choose one: tokenizer.chat_template = tokenizer.chat_template[name]."
        )
    source = named[name]
    if source is None:
        raise InputError(
            "This tokenizer has no chat template, so its model was probably not trained to chat. "
            "Pass plain text, or set tokenizer.chat_template. In a run's config, chat_template: MODEL borrows one."
        )
    if isinstance(template, dict):
        place = f"{place} ({name})"
    if not source:
        raise InputError(f"{place}: the chat template is empty. Download it again, or set tokenizer.chat_template.")
    return source, place


def _template_messages(messages: Any) -> list[dict[str, Any]]:
    """Check the messages, and return them as templates expect them, which is as transformers passes them.

    Null fields are dropped, since a template would print "None". Reasoning is given under each name that one may read.
    """
    if not isinstance(messages, list | tuple) or not messages:
        found = "an empty list" if isinstance(messages, list | tuple) else type(messages).__name__
        raise InputError(f"messages should be a list such as [{_EXAMPLE}], but got {found}.")
    result = []
    for index, given in enumerate(messages):
        _check_message(given, f"messages[{index}]")
        message = {key: value for key, value in given.items() if value is not None}
        if reasoning := [message[key] for key in _REASONING_FIELDS if key in message]:
            message.setdefault("thinking", reasoning[0])
            message["reasoning_content"] = reasoning[0]
        result.append(message)
    return result


def _check_message(message: Any, name: str) -> None:
    if not isinstance(message, Mapping):
        raise InputError(f"{name} is of type {type(message).__name__}. Use a dict such as {_EXAMPLE}.")
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise InputError(f"{name} has no role. Use a dict such as {_EXAMPLE}.")
    if "content" not in message and not any(message.get(key) for key in ("tool_calls", *_REASONING_FIELDS)):
        raise InputError(f"{name} has no content; its keys are {listing(message)}. Use {_EXAMPLE}.")
    body = message.get("content")
    parts = isinstance(body, list) and all(isinstance(part, Mapping) for part in body)
    if not (body is None or isinstance(body, str) or parts or message["role"] in ("tool", "ipython")):
        raise InputError(f"The content of {name} is of type {type(body).__name__}, but should be text.")
