"""Tools, the Python functions that a policy may call: registering one, and running a call that the policy wrote."""

import enum
import inspect
import json
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from sat.errors import ConfigError, InputError, did_you_mean, listing
from sat.rlhf.config import NamedTool
from sat.tokenization.messages import Tool
from sat.tokenization.tool_calls import ToolCall
from sat.tokenization.tool_schemas import tool_schemas

_F = TypeVar("_F", bound=Callable[..., Any])

#: The functions that a config can name under `tools`.
TOOL_FUNCTIONS: dict[str, Callable[..., Any]] = {}
#: The statuses with which the trainer exits at once on a second signal, whatever code is running.
_SIGNAL_STATUSES = range(129, 160)
#: The Python types of the values that each type of a JSON schema allows.
_TYPES = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}


def register_tool(function: _F) -> _F:
    """Decorate a function that has type hints and a docstring, so that a config can give its name under `tools`."""
    TOOL_FUNCTIONS[function.__name__] = function
    return function


class ToolResult(NamedTuple):
    """What the policy is shown for one call, and whether that is an error."""

    text: str
    failed: bool = False

    @classmethod
    def error(cls, reason: str) -> "ToolResult":
        return cls(f"Error: {reason}", True)


class Toolbox:
    """The tools that a config lists. No other function can be called through it, registered or not."""

    def __init__(self, names: Sequence[str]) -> None:
        self._functions = {str(name): _function_named(name) for name in names}
        if len(self._functions) < len(names):
            raise ConfigError(f"tools has a name twice: {listing(names)}. The policy tells tools apart by name.")
        try:
            schemas = tool_schemas([_described(function) for function in self._functions.values()])
        except InputError as error:
            raise ConfigError(str(error).removesuffix(" Or give the tool's JSON schema.")) from None
        #: The tools as the chat template gets them.
        self.schemas: list[Tool] = [dict(schema) for schema in schemas or ()]
        self._parameters = {
            name: tool["function"]["parameters"] for name, tool in zip(names, self.schemas, strict=True)
        }

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    def run(self, call: ToolCall) -> ToolResult:
        """Run a call. A result that is not text becomes JSON. Whatever goes wrong becomes an error for the policy."""
        if fault := call.error or self._fault_of(call):
            return ToolResult.error(fault)
        function = self._functions[call.name]
        hints = typing.get_type_hints(_described(function))
        try:
            value = function(**{key: _as_argument(hints[key], given) for key, given in call.arguments.items()})
            return ToolResult(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
        except (Exception, SystemExit) as error:  # a tool that parses or runs the policy's text may be made to exit
            if isinstance(error, SystemExit) and error.code in _SIGNAL_STATUSES:
                raise
            return ToolResult.error(f"{type(error).__name__}: {error}")

    def _fault_of(self, call: ToolCall) -> str:
        """Return why a call does not fit its tool's schema, or "" if it does."""
        if call.name not in self._functions:
            return f"there is no tool {call.name!r:.60}. The tools are: {', '.join(self._functions)}."
        parameters = self._parameters[call.name]
        schemas = parameters["properties"]
        for key, value in call.arguments.items():
            if key not in schemas:
                return f"{call.name} has no argument {key!r:.60}. Its arguments are: {', '.join(schemas) or 'none'}."
            if not _fits(value, schemas[key]):
                wanted = {name: item for name, item in schemas[key].items() if name != "description"}
                return f"the argument {key!r} of {call.name} must be {json.dumps(wanted, ensure_ascii=False)}."
        missing = [key for key in parameters.get("required", ()) if key not in call.arguments]
        return f"{call.name} needs the argument {missing[0]!r}." if missing else ""


def _function_named(name: str) -> Callable[..., Any]:
    function = name.function if isinstance(name, NamedTool) else TOOL_FUNCTIONS.get(name)
    if function is None:
        raise ConfigError(
            f"tools has {name!r}, which is not registered. Decorate it with @sat.rlhf.register_tool, and pass its file "
            f"as --import FILE.py.{did_you_mean(name, TOOL_FUNCTIONS)}"
        )
    described = _described(function)
    if not inspect.isfunction(described) and not inspect.ismethod(described):
        raise ConfigError(f"The tool {name} is no function or method. Call it in one with type hints and a docstring.")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise ConfigError(f"The tool {name} is async or a generator. Call it in a function that returns its result.")
    return function


def _described(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function that has a tool's type hints, which is inside any decorator such as `functools.cache`."""
    return typing.cast(Callable[..., Any], inspect.unwrap(function, stop=inspect.ismethod))


def _fits(value: Any, schema: Mapping[str, Any]) -> bool:
    """Return whether a JSON value fits one of the schemas that `tool_schemas` writes."""
    if value is None and schema.get("nullable"):
        return True
    if "anyOf" in schema:
        return any(_fits(value, option) for option in schema["anyOf"])
    kinds = schema.get("type", list(_TYPES))
    if not any(type(value) in _TYPES[kind] for kind in ([kinds] if isinstance(kinds, str) else kinds)):
        return False
    if "enum" in schema:
        return value in schema["enum"]
    if "prefixItems" in schema:
        return len(value) == len(schema["prefixItems"]) and all(map(_fits, value, schema["prefixItems"]))
    if "items" in schema:
        return all(_fits(item, schema["items"]) for item in value)
    if "additionalProperties" in schema:
        return all(_fits(item, schema["additionalProperties"]) for item in value.values())
    return True


def _as_argument(hint: Any, value: Any) -> Any:
    """Return the member of an `Enum` for its value. Any other argument stays as JSON has it."""
    return hint(value) if isinstance(hint, enum.EnumMeta) else value
