"""Turns the tools that a chat model may call into the JSON schemas that its template shows it.

A model was trained on a certain wording of these, so a Python function gets the very schema that transformers gives it,
with the keys in the same order.
"""

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from sat.errors import InputError

Schema = dict[str, Any]

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_CONTAINERS = {list: "array", tuple: "array", dict: "object"}
_HEADING = re.compile("(Args|Returns|Raises):")
_ARGUMENT = re.compile(r"(\w+)\s*(?:\([^()]*\))?:(.*)")
_CHOICES = re.compile(r"\(choices:(.*)\)$", re.IGNORECASE)


def tool_schemas(tools: Any) -> list[Mapping[str, Any]] | None:
    """Return `tools` as a list of JSON schemas. The list, or each tool, may be JSON text, and a tool a function."""
    tools = _parsed(tools, "tools")
    if tools is None:
        return None
    if not isinstance(tools, list | tuple):
        raise InputError(f"tools should be a list of JSON schemas or functions, but got {type(tools).__name__}.")
    schemas = []
    for index, given in enumerate(tools):
        tool = _parsed(given, f"tools[{index}]")
        if inspect.isfunction(tool) or inspect.ismethod(tool):
            tool = _function_schema(tool)
        if not isinstance(tool, Mapping):
            raise InputError(
                f"tools[{index}] is of type {type(tool).__name__}. Give a JSON schema, or a Python function that has "
                "type hints and a docstring."
            )
        schemas.append(tool)
    return schemas


def _parsed(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is text, but not valid JSON: {error}.") from None


def _function_schema(function: Callable[..., Any]) -> Schema:
    """Describe a function by its type hints and its docstring, which is in Google's style."""
    name, docstring = function.__name__, inspect.getdoc(function)
    if not docstring:
        raise InputError(f"The tool {name} has no docstring. Write one that tells the model what it does.")
    summary, *rest = _HEADING.split(docstring)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    descriptions, hints = _argument_descriptions(sections.get("Args", "")), typing.get_type_hints(function)

    properties, required = {}, []
    for index, (key, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if index == 0 and key in ("self", "cls") and key not in hints:
            continue
        if key not in hints or key not in descriptions:
            raise InputError(f"The tool {name} needs a type hint for {key!r}, and a line for it under `Args:`.")
        try:
            properties[key] = _argument_schema(hints[key], descriptions[key])
        except ValueError as error:
            raise InputError(f"The tool {name}, argument {key!r}: {error}. Or give the tool's JSON schema.") from None
        if parameter.default is parameter.empty:
            required.append(key)

    parameters: Schema = {"type": "object", "properties": properties}
    if required:
        parameters["required"] = required
    schema = {"name": name, "description": summary.strip(), "parameters": parameters}
    try:
        schema["return"] = result = _type_schema(hints["return"])
        if "Returns" in sections:
            result["description"] = sections["Returns"].strip()
    except (KeyError, ValueError):
        pass  # the model never writes the result, so it may go undescribed
    return {"type": "function", "function": schema}


def _argument_descriptions(section: str) -> dict[str, str]:
    """Return what the `Args:` section says of each argument. Lines that are indented further continue the last one."""
    descriptions: dict[str, str] = {}
    name, name_indent = None, 0
    for line in section.splitlines():
        indent, match = len(line) - len(line.lstrip()), _ARGUMENT.match(line.strip())
        if match and (name is None or indent <= name_indent):
            name, name_indent = match[1], indent
            descriptions[name] = match[2].strip()
        elif name is not None:
            descriptions[name] = f"{descriptions[name]} {line.strip()}".strip()
    return descriptions


def _argument_schema(hint: Any, description: str) -> Schema:
    """Return an argument's schema. A description that ends in `(choices: ["a", "b"])` lists its values."""
    schema = _type_schema(hint)
    if match := _CHOICES.search(description):
        schema["enum"] = [value.strip() if isinstance(value, str) else value for value in json.loads(match[1])]
        description = description[: match.start()].strip()
    return schema | {"description": description}


def _type_schema(hint: Any) -> Schema:
    """Return the JSON schema of a type hint, or raise a `ValueError` if JSON has no such type."""
    kind, members = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is Any:
        return {}
    if kind in _SCALARS:
        return {"type": _SCALARS[kind]}
    if kind in _CONTAINERS and not members:
        return {"type": _CONTAINERS[kind]}
    if kind is list:
        return {"type": "array", "items": _type_schema(members[0])}
    if kind is tuple and ... not in members:
        return {"type": "array", "prefixItems": [_type_schema(member) for member in members]}
    if kind is dict:
        return {"type": "object", "additionalProperties": _type_schema(members[-1])}
    if kind in (typing.Union, types.UnionType):
        return _union_schema(members)

    values = [member.value for member in kind] if isinstance(kind, enum.EnumMeta) else list(members)  # type: ignore[var-annotated]
    is_choice = kind is typing.Literal or isinstance(kind, enum.EnumMeta)
    if is_choice and values and all(type(value) in _SCALARS for value in values):
        names = list(dict.fromkeys(_SCALARS[type(value)] for value in values))
        return {"type": _one_or_all(names), "enum": values}
    raise ValueError(f"JSON has no type for {hint!r}. Use str, int, float, bool, list, dict, a Literal or an Enum")


def _union_schema(members: tuple[Any, ...]) -> Schema:
    options = [_type_schema(member) for member in members if member is not type(None)]
    if len(options) == 1:
        [schema] = options
    elif all(list(option) == ["type"] for option in options):
        schema = {"type": _one_or_all(sorted({option["type"] for option in options}))}
    else:
        schema = {"anyOf": options}
    if type(None) in members:
        schema["nullable"] = True
    return schema


def _one_or_all(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names
