"""Brings chat messages and tool definitions, as the various data sets and APIs spell them, into one form.

That form is OpenAI's, as transformers' chat templates read it. A message has a `role` and its `content` as one string.
An assistant's may also have `reasoning_content`, and `tool_calls` whose `arguments` are dicts. No value is None, so
a message that only calls tools may have no `content`.
A message with images lists them under `images`, and its content has `IMAGE_PLACE` where each one goes.
Training data and the prompts of `generate` both come through here, so that a model is asked as it was trained.
"""

import difflib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sat.errors import InputError, listing

#: A chat message, such as {"role": "user", "content": "Hi"}.
Message = dict[str, Any]
#: A function that the model may call: {"type": "function", "function": {"name": ..., "parameters": ...}}.
Tool = dict[str, Any]

#: The names under which a message may hold its reasoning. The first is the one that a normalised message uses.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
#: The field in which a message lists its images, and the character that marks the place of each in its content.
#: Unicode keeps that code point for a program's internal use.
IMAGES, IMAGE_PLACE = "images", "\ufdd0"
#: The fields in which a message or a record may hold its images.
IMAGE_FIELDS = ("image", "images", "image_url")
_ROLE = re.compile("[a-z0-9_-]+")
_MAIN_ROLES = ("system", "user", "assistant")
_ROLE_SYNONYMS = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot", "ai", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
#: The speakers in ShareGPT's form whose text is the JSON of a tool call.
_CALLING_ROLES = ("function_call", "tool_call")
_TOOL_ROLES = ("tool", "ipython")
_SPEAKERS = (*_MAIN_ROLES, *_ROLE_SYNONYMS, *_TOOL_ROLES, "developer")
#: The start of messages as Python prints them, which is how pandas and `datasets` write them into a CSV file.
_PYTHON_MESSAGES = re.compile(r"\s*\[?\{'(role|content|from|value)': ['\"N]")
_PYTHON_SPEAKER = re.compile(rf"'(role|from)': '({'|'.join(_SPEAKERS)})'")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_MEDIA_FIELDS = (*IMAGE_FIELDS, "audio", "audios", "video", "videos")
_EXAMPLE = '{"role": "user", "content": "..."}'


def holds_messages(value: object) -> bool:
    """Return whether a field's value is one message or a list of them, possibly as JSON in a table's cell.

    An answer may itself be JSON with a "role" or a "from", so text counts only if it names a known speaker. Messages in
    Python's syntax count too, so that they are refused as bad JSON and not learnt as text.
    """
    is_text = isinstance(value, str)
    if isinstance(value, str):
        if _PYTHON_MESSAGES.match(value) and _PYTHON_SPEAKER.search(value):
            return True
        if not value.lstrip().startswith(("[", "{")) or not ('"role"' in value or '"from"' in value):
            return False
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return False
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, Mapping):
        return False
    fields = {key.lower(): item for key, item in first.items()}
    if not is_text:
        return "role" in fields or {"from", "value"} <= fields.keys()
    has_body = any(key in fields for key in ("content" if "role" in fields else "value", "tool_calls"))
    return has_body and str(fields.get("role", fields.get("from"))).strip().lower() in _SPEAKERS


def normalize_messages(messages: object, name: str = "messages", *, images: bool = False) -> list[Message]:
    """Return a list of messages in the one form, or raise an `InputError` that calls the list `name`.

    It takes OpenAI's form and ShareGPT's (`from` and `value`). Fields that it does not know are kept for the template.
    Images are refused without `images`. They are not opened, and one whose part only marks its place is None.
    """
    if not isinstance(messages, list | tuple) or not all(isinstance(message, Mapping) for message in messages):
        raise InputError(f"{name!r} should hold messages, each like {_EXAMPLE}.")
    # Arrow gives each object of a column the fields of all the others, as nulls, and does so at every depth. Null
    # fields in the messages are the sign of that. Without it, a null among a call's arguments is meant.
    is_padded = any(value is None and key != "content" for message in messages for key, value in message.items())
    return [_normalize_message(message, name, index, is_padded, images) for index, message in enumerate(messages)]


def normalize_tools(tools: object, name: str = "tools") -> list[Tool] | None:
    """Return tool definitions as a list in OpenAI's form, or None if there are none. The list or each may be JSON."""
    if isinstance(tools, str):
        tools = parse_json(tools, repr(name)) if tools.strip() else None
    if not tools:
        return None
    normalized = []
    for tool in tools if isinstance(tools, list | tuple) else [tools]:
        if isinstance(tool, str):
            tool = parse_json(tool, repr(name))
        if not isinstance(tool, Mapping):
            raise InputError(f"{name!r} should be a list of dicts. Describe a function by its JSON schema.")
        tool = _present(tool)
        if "name" in tool and tool.get("type", "function") == "function":
            tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        if isinstance(tool.get("function"), Mapping):
            function = tool["function"] = _present(tool["function"])
            if isinstance(function.get("parameters"), str):
                function["parameters"] = parse_json(function["parameters"], f"'parameters' in {name!r}")
        normalized.append(tool)
    return normalized


def without_nulls(value: Any) -> Any:
    """Return a copy of a JSON value without the fields that are null, at every depth."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [without_nulls(item) for item in value]
    return value


def parse_json(text: str, what: str) -> Any:
    """Parse the JSON in a string, or raise an `InputError` that calls the string `what`."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is text, but not valid JSON ({error}): {text!r:.60}. Correct it.") from None


def refuse_media(fields: Mapping[str, Any], what: str, *, images: bool = False) -> None:
    """Raise if a message or a record, called `what`, has audio or video, or images that would go unread."""
    for key in _MEDIA_FIELDS:
        if _is_given(fields.get(key)) and not (images and key in IMAGE_FIELDS):
            raise _unread(what, repr(key), is_image=key in IMAGE_FIELDS)


def images_in(fields: Mapping[str, Any]) -> list[Any]:
    """Return the images in the `IMAGE_FIELDS` of a message or a record. Each holds one or a list, perhaps as JSON."""
    found = []
    for key in IMAGE_FIELDS:
        value = fields.get(key)
        if isinstance(value, str) and re.match(r'\s*\[\s*["\]]', value):
            value = parse_json(value, repr(key))
        found += [_image_source(item) for item in (value if isinstance(value, list | tuple) else [value])]
    return [image for image in found if _is_given(image)]


def images_of(messages: Sequence[Message]) -> list[Any]:
    """Return the images of normalised messages, in order."""
    return [image for message in messages for image in message.get(IMAGES, ())]


def _is_given(value: object) -> bool:
    """Return whether a field holds something. An array has no truth value, so it cannot be asked."""
    return bool(value) if isinstance(value, str | bytes | list | tuple | Mapping | int | None) else True


def _image_source(value: object) -> Any:
    """Return an image without the dict that OpenAI or the `datasets` library puts around it, or None for none."""
    if not isinstance(value, Mapping):
        return value
    keys = ("image", "image_url", "bytes", "url", "path")
    source = next((_image_source(value[key]) for key in keys if _is_given(value.get(key))), None)
    if source is None and isinstance(value.get("base64"), str):
        return value["base64"] if value["base64"].startswith("data:") else f"data:;base64,{value['base64']}"
    return source


def _unread(what: str, thing: str, is_image: bool) -> InputError:
    if is_image:
        return InputError(
            f"{what} has {thing}, but this model or task reads only text. Remove it, or use a vision-language model "
            "such as SmolVLM, which reads images in generate, in sat chat and in task: lm."
        )
    return InputError(f"{what} has {thing}, but a conversation can hold only text and images. Remove it.")


def _present(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _normalize_message(given: Mapping[str, Any], name: str, index: int, is_padded: bool, takes_images: bool) -> Message:
    what = f"{name}[{index}]"
    message: Message = without_nulls(given) if is_padded else _present(given)
    if "role" not in message:
        renamed = {"from": "role", "value": "content"}
        message = {renamed.get(key.lower(), key.lower()): value for key, value in message.items()}
    if not isinstance(message.get("role"), str):
        raise InputError(f"{what} has no role. {name!r} should hold messages, each like {_EXAMPLE}.")
    speaker = message["role"].strip().lower()
    if not _ROLE.fullmatch(speaker):
        raise InputError(f"{name!r} has the role {speaker!r}. Use one such as system, user or assistant.")
    if speaker.replace("-", "_") in _ROLE_SYNONYMS:
        speaker = speaker.replace("-", "_")
    if speaker not in _MAIN_ROLES and (meant := difflib.get_close_matches(speaker, _MAIN_ROLES, 1, 0.85)):
        raise InputError(f"{what} has the role {speaker!r}. Did you mean {meant[0]!r}?")
    message["role"] = _ROLE_SYNONYMS.get(speaker, speaker)
    refuse_media(message, what, images=takes_images)
    attached = images_in(message)
    message = {key: value for key, value in message.items() if key not in IMAGE_FIELDS}

    calls = [message.pop(key) for key in ("tool_calls", "function_call") if key in message]
    if speaker in _CALLING_ROLES and not any(calls):
        calls = [message.pop("content", None)]
    tool_calls = [call for value in calls if value for call in _tool_calls(value, what)]
    thoughts = [message.pop(key) for key in REASONING_FIELDS if key in message]
    if "content" not in message and not (tool_calls or any(thoughts) or attached):
        raise InputError(f"{what} has no content; its keys are {listing(given)}. Use {_EXAMPLE}.")

    content = message.get("content", "")
    if message["role"] in _TOOL_ROLES and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)  # a tool's result may be any JSON value
    if isinstance(content, list | tuple) or (attached and isinstance(content, str)):
        parts = [{"type": "image", "image": image} for image in attached]
        parts += [content] if isinstance(content, str) else content  # type: ignore[list-item]
        content, reasoning, images = _join_parts(parts, what, takes_images)
        thoughts.append(reasoning)
        if images and message["role"] == "assistant":
            raise InputError(f"{what} is the assistant's and has an image, but a model writes only text. Move it.")
        if images:
            message[IMAGES] = images
    if not isinstance(content, str):
        raise InputError(f"The content of {what} is of type {type(content).__name__}, but should be text.")
    if "content" in message or not tool_calls:
        message["content"] = content

    reasoning = _one_reasoning(thoughts, what)
    if (reasoning or tool_calls) and message["role"] != "assistant":
        raise InputError(f"{what} has reasoning or tool calls, but its role is {speaker!r}. Only the assistant's may.")
    is_also_inline = "</think>" in content and reasoning.strip() in content
    if reasoning and not is_also_inline:
        message[REASONING_FIELDS[0]] = reasoning
    if tool_calls:
        message["tool_calls"] = tool_calls
    return message


def _are_parts(content: object) -> bool:
    """Return whether a tool's result is a list of content parts, and not JSON that happens to be a list."""
    if not isinstance(content, list | tuple) or not content:
        return False
    return all(isinstance(part, Mapping) and part.get("type") in (*_TEXT_PARTS, *_MEDIA_FIELDS) for part in content)


def _join_parts(parts: list[Any], what: str, takes_images: bool) -> tuple[str, str, list[Any]]:
    """Return the text, the reasoning and the images of a list of parts, such as {"type": "text", "text": "Hi"}."""
    texts, reasoning, images = [""], "", []
    for part in parts:
        part = _present(part) if isinstance(part, Mapping) else {"text": part}
        kind = part.pop("type", "image" if list(part) == ["image"] else "text")
        if kind in _IMAGE_PARTS and takes_images:
            images.append(_image_source(part))
            texts.append("")
            continue
        if kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
            raise _unread(what, f"a part of type {kind!r}", is_image=kind in _IMAGE_PARTS)
        if takes_images and images_in(part):
            raise InputError(f'{what} has an image in a part of text. Give it its own: {{"type": "image", ...}}.')
        refuse_media(part, what)
        value = next((part.pop(key) for key in (kind, "text", "content", "value") if key in part), None)
        if not isinstance(value, str):
            raise InputError(f'{what} has a part with no text. Write it as {{"type": "text", "text": "..."}}.')
        if any(key in part for key in ("weight", "train", "label", "loss")):
            raise InputError(f"{what} marks one part of its content for training. Mark the whole message instead.")
        if kind in _TEXT_PARTS:
            texts[-1] += value
        else:
            reasoning += value
    if images:
        texts = [text.replace(IMAGE_PLACE, "\N{REPLACEMENT CHARACTER}") for text in texts]
    return IMAGE_PLACE.join(texts), reasoning, images


def _one_reasoning(thoughts: list[Any], what: str) -> str:
    """Return a message's reasoning, which some APIs repeat under several names, or "" if it has none."""
    if not all(isinstance(thought, str) for thought in thoughts):
        raise InputError(f"The reasoning of {what} should be text.")
    different = {thought for thought in thoughts if thought.strip()}
    if len(different) > 1:
        raise InputError(f"{what} has different reasoning in two of {listing(REASONING_FIELDS)}. Keep one.")
    return str(different.pop()) if different else ""


def _tool_calls(value: object, what: str) -> list[dict[str, Any]]:
    """Return one tool call or a list of them, possibly as JSON, in OpenAI's form with the arguments as a dict."""
    if isinstance(value, str):
        value = parse_json(value, f"The tool call of {what}")
    calls = []
    for given in value if isinstance(value, list | tuple) else [value]:
        call = _present(given) if isinstance(given, Mapping) else {}
        if "function" not in call:
            call["function"] = {key: call.pop(key) for key in ("name", "arguments", "parameters") if key in call}
        function = _present(call["function"]) if isinstance(call["function"], Mapping) else {}
        arguments = function.pop("arguments", None) or function.pop("parameters", None) or {}
        if isinstance(arguments, str):
            arguments = parse_json(arguments, f"'arguments' in {what}")
        if not isinstance(function.get("name"), str) or not isinstance(arguments, Mapping):
            raise InputError(f'A tool call of {what} should be like {{"name": "add", "arguments": {{"a": 1}}}}.')
        function = {"name": function["name"], "arguments": dict(arguments)} | function
        calls.append(call | {"type": call.get("type", "function"), "function": function})
    return calls
