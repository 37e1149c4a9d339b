"""Parses a request's JSON, and reads its fields by type, so that each fault is a 400 that names the field."""

import json
import math
import re
from collections.abc import Collection
from typing import Any

from sat.errors import did_you_mean, listing
from sat.serving import limits
from sat.serving.api_errors import ApiError

_SURROGATE = re.compile("[\ud800-\udfff]")
_TYPE_NAMES = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    list: "a list",
    dict: "an object",
}


def parse_json(text: bytes | str, path: str = "") -> Any:
    """Parse a body, or the JSON text in the field `path`. Refuse the values that later code could not handle."""
    what = path or "The body"
    data = text.encode() if isinstance(text, str) else text
    if sum(map(data.count, (b",", b"[", b"{"))) > limits.MAX_JSON_VALUES:
        message = f"{what} has over {limits.MAX_JSON_VALUES:,} commas and brackets. Split it into several requests."
        raise ApiError(message, path or None, status=413, code="request_too_large")
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except UnicodeDecodeError:
        cause = "it is not UTF-8"
    except ValueError:
        cause = "it has a number of thousands of digits"
    except RecursionError:
        cause = f"it is nested over {limits.MAX_JSON_DEPTH} levels deep"
    else:
        if found := _first_fault(value, 0):
            path = (path + found[0]).removeprefix(".")[:200]
            raise ApiError(f"{path or what} {found[1]}.", path or None, code="invalid_value")
        return value
    raise ApiError(f"{what} cannot be read as JSON: {cause}.", path or None, code="invalid_json")


def _first_fault(value: Any, depth: int) -> tuple[str, str] | None:
    """Return the path to the first value that is not allowed, and what is wrong with it."""
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            return "", "holds half of a surrogate pair, which is not text"
    elif isinstance(value, int):
        if value.bit_length() > 64:
            return "", "is an integer of over 64 bits"
    elif isinstance(value, float):
        if not math.isfinite(value):
            return "", "is not a finite number"
    elif value is not None:
        if depth >= limits.MAX_JSON_DEPTH:
            return "", f"is nested over {limits.MAX_JSON_DEPTH} levels deep"
        if isinstance(value, dict) and (found := _first_fault("".join(value), depth)):
            return found
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if found := _first_fault(item, depth + 1):
                step = f"[{key}]" if isinstance(key, int) else f".{key}"
                return step + found[0], found[1]
    return None


def checked_type(value: Any, path: str, *kinds: type) -> Any:
    """Return `value`, or raise if it has none of these JSON types. True is no number, and 3.0 is an integer."""
    if type(value) in kinds or (type(value) is int and float in kinds):
        return value
    if type(value) is float and int in kinds and value.is_integer():
        return int(value)
    wanted = " or ".join(_TYPE_NAMES[kind] for kind in kinds)
    found = json.dumps(value) if value is None or isinstance(value, bool) else _TYPE_NAMES[type(value)]
    raise ApiError(f"{path or 'The body'} must be {wanted}, but is {found}.", path or None, code="invalid_type")


def check_count(count: int, most: int, path: str, unit: str) -> None:
    """Raise if the field `path` has more than `most` of something."""
    if count > most:
        raise ApiError(f"{path} has {count:,} {unit}, over the limit of {most:,}.", path, code="limit_exceeded")


class Fields:
    """One JSON object of a request, at `path`. Null is the same as absent. `finish` refuses any field left unread."""

    def __init__(self, values: Any, path: str = "") -> None:
        self.values: dict[str, Any] = checked_type(values, path, dict)
        self._prefix = f"{path}." if path else ""
        self._read: set[str] = set()

    def path(self, name: str) -> str:
        return self._prefix + name

    def error(self, name: str, fault: str, code: str = "invalid_value") -> ApiError:
        """Return the error whose message is the field's path followed by `fault`."""
        return ApiError(f"{self.path(name)} {fault}", self.path(name), code=code)

    def get(self, name: str, *kinds: type) -> Any:
        """Return a field that must have one of these types, or None if it is absent."""
        self._read.add(name)
        value = self.values.get(name)
        return None if value is None else checked_type(value, self.path(name), *kinds)

    def require(self, name: str, *kinds: type) -> Any:
        value = self.get(name, *kinds)
        if value is None:
            raise self.error(name, "is required.", "missing_required_parameter")
        return value

    def number(self, name: str, kind: type, low: float, high: float, default: Any = None) -> Any:
        """Return an `int` or a `float` within inclusive bounds."""
        value = self.get(name, kind)
        if value is None:
            return default
        if not low <= value <= high:
            raise self.error(name, f"must be from {low} to {high}, but is {value}.")
        return kind(value)

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        """Return a string that must be one of `choices`. Without a default, it is required."""
        value: str | None = self.require(name, str) if default is None else self.get(name, str)
        if value is not None and value not in choices:
            raise self.error(name, f"is {value!r:.60}, but this server takes: {listing(choices)}.", "unsupported_value")
        return str(value or default)

    def child(self, name: str) -> "Fields":
        """Return the fields of a required object."""
        return Fields(self.require(name, dict), self.path(name))

    def children(self, name: str, most: int) -> list["Fields"]:
        """Return the fields of each object in an optional list of up to `most`."""
        items = self.get(name, list) or []
        check_count(len(items), most, self.path(name), "items")
        return [Fields(item, f"{self.path(name)}[{index}]") for index, item in enumerate(items)]

    def ignore(self, *names: str) -> None:
        """Accept fields that have no effect on the result."""
        self._read.update(names)

    def refuse(self, name: str, *neutral: Any, fix: str = "Leave it out.") -> None:
        """Refuse a field that cannot be honoured, unless it has a value at which it does nothing."""
        self._read.add(name)
        if self.values.get(name) not in (None, *neutral):
            raise self.error(name, f"is not supported by this server. {fix}", "unsupported_parameter")

    def finish(self) -> None:
        for name, value in self.values.items():
            if name not in self._read and value is not None:
                name = name[:60]
                hint = did_you_mean(name, sorted(self._read))
                raise self.error(name, f"is not a field that this server knows.{hint}", "unknown_parameter")
