"""Validates `tools` and `tool_choice`, and makes the JSON schema that forces a call."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sat.serving import limits
from sat.serving.fields import Fields, check_count, checked_type
from sat.serving.message_fields import function_name
from sat.serving.served_model import ServedModel
from sat.tokenization.messages import Tool

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolUse:
    """What a request lets the model do with tools."""

    #: The tools that the prompt shows, and their size as JSON.
    shown: list[Tool]
    characters: int
    #: Those that may be called.
    allowed: list[Tool]
    #: Whether the answer must be a call. It is then constrained to `call_schema`.
    is_forced: bool
    is_parallel: bool

    @property
    def is_optional(self) -> bool:
        """Whether the model chooses between answering and calling."""
        return bool(self.allowed) and not self.is_forced

    @property
    def has_strict(self) -> bool:
        return any(tool["function"].get("strict") for tool in self.allowed)

    def call_schema(self) -> dict[str, Any]:
        """Return the schema of {"name": ..., "arguments": ...} for one call to any allowed tool.

        Unless the call is forced, a tool that is not `strict` takes any arguments, so its schema cannot be refused.
        """
        calls, definitions = [], {}
        for number, tool in enumerate(self.allowed):
            function, place = tool["function"], f"#/$defs/tool{number}"
            parameters = function.get("parameters") or _NO_ARGUMENTS
            if not self.is_forced and not function.get("strict"):
                parameters = {}
            definitions[f"tool{number}"] = {"type": "object"} | _moved(parameters, place)
            properties = {"name": {"const": function["name"]}, "arguments": {"$ref": place}}
            calls.append(_NO_ARGUMENTS | {"properties": properties, "required": ["name", "arguments"]})
        return {"anyOf": calls, "$defs": definitions}


def read_tools(request: Fields, model: ServedModel, called: Collection[str]) -> ToolUse:
    """Read the fields about tools. `called` are the names of the tools that the messages have calls to."""
    tools = [_tool(fields) for fields in request.children("tools", limits.MAX_TOOLS)]
    characters = len(json.dumps(tools, ensure_ascii=False)) if tools else 0
    check_count(characters, limits.MAX_TOOL_CHARACTERS, "tools", "characters")
    names = [tool["function"]["name"] for tool in tools]
    if len(set(names)) < len(names):
        raise request.error("tools", "has two tools of the same name. Rename one.")
    is_parallel = request.get("parallel_tool_calls", bool) is not False
    request.refuse("functions", [], fix="Use tools.")
    request.refuse("function_call", "none", fix="Use tool_choice.")

    if isinstance(request.get("tool_choice", str, dict), dict):
        mode, allowed = "required", [tools[names.index(_named_tool(request.child("tool_choice"), names))]]
    else:
        mode = request.choice("tool_choice", ("none", "auto", "required"), "auto")
        allowed = [] if mode == "none" else tools
    if mode == "required" and not tools:
        raise request.error("tool_choice", "is 'required', but the request has no tools.")

    shown = tools if allowed else []
    if called and not shown:  # some templates write earlier calls only if there are tools
        empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
        shown = tools or [{"type": "function", "function": {"name": name} | empty} for name in dict.fromkeys(called)]
    if shown and model.tool_format is None:
        fault = f"cannot be used with {model.name}: its chat template writes calls in a way that sat cannot read."
        raise request.error("tools", fault, "unsupported_parameter")
    if model.tool_format is not None and not model.tool_format.has_parallel_calls:
        is_parallel = False  # the template would refuse the reply when it comes back with the results
    return ToolUse(shown, characters, allowed, mode == "required", is_parallel)


def _tool(fields: Fields) -> Tool:
    fields.choice("type", ["function"])
    function = fields.child("function")
    function_name(function)
    function.get("description", str)
    function.get("strict", bool)
    parameters = Fields(_without_nulls(function.get("parameters", dict) or {}), function.path("parameters"))
    parameters.choice("type", ["object"], "object")
    path = parameters.path("properties")
    for name, schema in checked_type(parameters.values.get("properties", {}), path, dict).items():
        checked_type(schema, f"{path}.{name:.60}", dict, bool)
    function.finish()
    fields.finish()
    described = _without_nulls(function.values)
    if "parameters" in described:
        described["parameters"] = parameters.values
    return {"type": "function", "function": described}


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _named_tool(choice: Fields, names: list[str]) -> str:
    choice.choice("type", ["function"])
    function = choice.child("function")
    name = function_name(function)
    if name not in names:
        raise function.error("name", f"is {name!r}, which is not among the request's tools.")
    function.finish()
    choice.finish()
    return name


def _moved(schema: Any, place: str) -> Any:
    """Return a schema whose references to its own parts still hold once it lies at `place` in another."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        moved["$ref"] = place + reference[1:]
    if isinstance(schema.get("$id"), str):  # it would change what the references are relative to
        del moved["$id"]
    return moved
