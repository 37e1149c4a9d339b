"""Renders a chat template safely. A template comes with a checkpoint, so it is a stranger's code.

Jinja's sandbox keeps it away from Python's internals and from changing its inputs, but limits neither time nor memory.
So each render also has a `_Budget`. Every loop iteration, call and operator checks the clock, and every value that is
built is measured. An operation that could build a huge value in one step, such as `"x" * n`, is checked beforehand.
"""

import functools
import json
import re
import string
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from contextlib import contextmanager
from contextvars import ContextVar
from types import GeneratorType, MethodType
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from sat.errors import ConfigError, InputError
from sat.tokenization import clock

MAX_SOURCE_CHARACTERS = 200_000
#: The most that the output, or any one value, may hold.
MAX_CHARACTERS = 10_000_000
#: The most that all the values of one render may hold together.
MAX_TOTAL_CHARACTERS = 200_000_000
#: The CPU time for one render. Some published templates are quadratic in the number of messages.
MAX_SECONDS = 2.0
SECONDS_PER_MESSAGE = 0.01
_MAX_INTEGER_BITS = 1 << 14
#: What each item of a list or dict counts for, in characters, besides its content.
_ITEM_SIZE = 16
_rewrite: ContextVar[Callable[[str], str] | None] = ContextVar("rewrite", default=None)


def render(source: str, place: str, variables: dict[str, Any]) -> str:
    """Render the template `source` with `variables`, which include `messages`. `place` names the template in errors."""
    try:
        template = _compile(source, _rewrite.get())
        token = _budget.set(_Budget(MAX_SECONDS + SECONDS_PER_MESSAGE * len(variables["messages"])))
        try:
            return template.render(variables)
        finally:
            _budget.reset(token)
    except TemplateSyntaxError as error:
        raise ConfigError(
            f"{place}, line {error.lineno}: the chat template has a syntax error ({error.message}). "
            "Correct it, or set tokenizer.chat_template."
        ) from None
    except _RefusalError as error:
        raise InputError(f"The chat template refuses these messages: {error} ({place}{_line(error)})") from None
    except SecurityError as error:
        raise ConfigError(
            f"{place}{_line(error)}: the chat template reaches for {error}. A template may not use Python's "
            "internals or change its inputs. Do not trust this one; set tokenizer.chat_template."
        ) from None
    except (_LimitError, RecursionError) as error:
        cause = error if isinstance(error, _LimitError) else "nests or recurses past Python's recursion limit"
        raise ConfigError(
            f"{place}{_line(error)}: the chat template {cause}. Unless the conversation is that large, do not trust "
            "this template; set tokenizer.chat_template."
        ) from None
    except Exception as error:  # a template's expressions can raise whatever Python's can
        raise InputError(
            f"{place}{_line(error)}: the chat template failed ({type(error).__name__}: {error}). "
            "Check that the messages and variables have the form that it expects."
        ) from None


@contextmanager
def rewriting_strings(rewrite: Callable[[str], str]) -> Iterator[None]:
    """Inside the `with` block, render templates as if each of their own strings had gone through `rewrite`."""
    token = _rewrite.set(rewrite)
    try:
        yield
    finally:
        _rewrite.reset(token)


def strings_in(source: str) -> list[str]:
    """Return a template's string constants and the text between its tags, or none if `render` would refuse it."""
    if len(source) > MAX_SOURCE_CHARACTERS:
        return []
    try:
        return [getattr(node, field) for node, field in _string_fields(_Sandbox().parse(source))]
    except (TemplateSyntaxError, RecursionError):
        return []


def _string_fields(tree: nodes.Template) -> Iterator[tuple[nodes.Node, str]]:
    """Yield each node of a parsed template that holds a string, with the name of the field that it is in."""
    for node in tree.find_all((nodes.Const, nodes.TemplateData)):
        if isinstance(node, nodes.TemplateData):
            yield node, "data"
        elif isinstance(node, nodes.Const) and isinstance(node.value, str):
            yield node, "value"


def _line(error: BaseException) -> str:
    """Return ", line N" for the line of the template at which `error` was raised, or "" if there is none."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<template>"]
    return f", line {lines[-1]}" if lines else ""


@functools.lru_cache(maxsize=16)
def _compile(source: str, rewrite: Callable[[str], str] | None) -> Template:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise _LimitError(f"is longer than the limit of {MAX_SOURCE_CHARACTERS:,} characters")
    sandbox = _Sandbox()
    tree = sandbox.parse(source)
    if rewrite is not None:
        for node, field in _string_fields(tree):
            setattr(node, field, rewrite(getattr(node, field)))
    tree = _InsertChecks().visit(tree)
    tree.set_environment(sandbox)
    return sandbox.from_string(tree)


# What transformers gives a template beyond plain Jinja.


class _RefusalError(Exception):
    """The template called `raise_exception` to reject the conversation."""


def _raise_exception(message: str) -> NoReturn:
    raise _RefusalError(message)


def _strftime_now(pattern: str) -> str:
    _check_size(_squared(pattern))  # a field can ask for padding
    return clock.now().strftime(pattern)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter. Jinja's own sorts the keys and escapes HTML, which is not what the models saw."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if indent is None and separators is None:
        return encoder.encode(value)
    if isinstance(indent, int):
        _check_size(indent)
    return "".join(_bounded(encoder.iterencode(value)))


class _Generation(Extension):
    """The `{% generation %}` tag, which marks the assistant's words for training and leaves no trace in the text."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it on the instance)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


# Measuring time and size.


class _LimitError(Exception):
    """The template passed a limit. The message completes the sentence "the chat template ..."."""


class _Budget:
    """The CPU time and the number of characters that one render may still use."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.wall_deadline = time.monotonic() + seconds
        self.cpu_deadline = time.thread_time() + seconds
        self.characters = MAX_TOTAL_CHARACTERS


#: Unset while a template compiles. Jinja's attempts to evaluate a constant then fail, and it leaves them to the render.
_budget: ContextVar[_Budget] = ContextVar("budget")


def _spend(value: Any = None) -> Any:
    """Check the clock, count the memory of `value` itself (not of its items) against the budget, and return it."""
    budget = _budget.get()
    # The wall clock is cheaper to read, but only CPU time is fair on a busy machine.
    if time.monotonic() > budget.wall_deadline and time.thread_time() > budget.cpu_deadline:
        raise _LimitError(f"runs for longer than the limit of {budget.seconds:.3g} seconds")
    if isinstance(value, (str, list, tuple, dict)):
        budget.characters -= len(value) if isinstance(value, str) else len(value) * 8
        if budget.characters < 0:
            raise _LimitError(f"builds values that total over the limit of {MAX_TOTAL_CHARACTERS:,} characters")
    return value


def _measured(value: Any) -> Any:
    """Return a value that the template has just built, after checking it against every limit."""
    if isinstance(value, GeneratorType):
        return _bounded(value)
    if isinstance(value, int):
        _check_bits(value.bit_length())
    else:
        _check_size(_size(value))
    return _spend(value)


def _bounded(items: Iterable[Any]) -> Iterator[Any]:
    """Yield the items, but raise once they add up to more than one value may hold."""
    total = 0
    for item in items:
        total += _size(item) + 1
        _check_size(total)
        yield item


def _size(value: Any) -> int:
    """Estimate the length of `str(value)`, giving up once it is over the limit.

    A list can hold one string a million times at little cost, so each occurrence of an item counts.
    """
    if isinstance(value, str):
        return len(value)
    total, pending = 0, [value]
    while pending and total <= MAX_CHARACTERS:
        item = pending.pop()
        if isinstance(item, str):
            total += len(item)
        elif isinstance(item, int):
            total += item.bit_length() // 3
        elif isinstance(item, (list, tuple, set, Mapping, MappingView)):
            total += len(item) * _ITEM_SIZE
            pending.extend(item)  # type: ignore[arg-type]
            if isinstance(item, Mapping):
                pending.extend(item.values())
        elif isinstance(item, MethodType):  # a bound method's repr includes its object
            pending.append(item.__self__)
    return total


def _check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise _LimitError(f"builds a value that would pass the limit of {MAX_CHARACTERS:,} characters")


def _check_bits(bits: int) -> None:
    if bits > _MAX_INTEGER_BITS:
        raise _LimitError(f"computes a number over the limit of {_MAX_INTEGER_BITS:,} bits")


# Predicting the cost of the operations that can blow up in one step. Each function takes the operation's arguments.


def _padded(text: Any, width: int = 80, fill: str = " ") -> int:
    """Return the size that `center`, `ljust` and the like may pad a text to."""
    return width


def _indented(text: Any, width: int | str = 4, first: bool = False, blank: bool = False) -> int:
    """Return the number of characters that the `indent` filter adds."""
    return (len(str(text).splitlines()) + 1) * (len(width) if isinstance(width, str) else width)


def _replaced(text: Any, old: Any, new: Any, count: int | None = None) -> int:
    """Return the number of characters that `replace` inserts."""
    return str(text).count(str(old)) * _size(new)


def _searched(text: Any, *args: Any, **kwargs: Any) -> int:
    """Return the cost of a method, such as `strip`, that may compare each character with each one of its argument."""
    return _size(text) * _size([args, kwargs]) // 1000


def _squared(*args: Any, **kwargs: Any) -> int:
    """Return the cost of a filter whose time or output can be quadratic. About 10,000 characters are allowed."""
    return _size([args, kwargs]) ** 2 // 10


def _formatted(specs: list[str], fields: int, arguments: Any) -> int:
    """Bound the size of a formatted string whose `fields` may each repeat the arguments, and pad as `specs` say."""
    if any("*" in spec or "{" in spec for spec in specs):
        raise _LimitError("formats a value to a computed width, which is beyond the limits")
    return fields * _size(arguments) + sum(map(int, re.findall(r"\d+", " ".join(specs))))


def _percent_formatted(text: Any, *args: Any, **kwargs: Any) -> int:
    specs = re.findall(r"[%)][-#+ ]*([\d*.]+)", str(text))
    return _formatted(specs, max(1, str(text).count("%(")), [args, kwargs])  # only named fields can repeat a value


def _brace_formatted(text: str, /, *args: Any, **kwargs: Any) -> int:
    specs = [spec for _, _, spec, _ in string.Formatter().parse(text) if spec is not None]
    return _formatted(specs, len(specs), [args, kwargs])


_FILTER_COSTS: dict[str, Callable[..., int]] = {
    "batch": lambda items, linecount, fill_with=None: linecount * _ITEM_SIZE,
    "center": _padded,
    "format": _percent_formatted,
    "indent": _indented,
    "join": lambda items, d="", attribute=None: len(items) * _size(d),
    "replace": _replaced,
    "round": lambda value, precision=0, method="common": precision**2,
    "slice": lambda items, slices, fill_with=None: slices * _ITEM_SIZE,
    "trim": _searched,
    **dict.fromkeys(("pprint", "striptags", "sum", "urlize", "wordwrap"), _squared),
}
_METHOD_COSTS: dict[str, Callable[..., int]] = {
    "expandtabs": lambda text, tabsize=8: text.count("\t") * tabsize,
    "join": lambda separator, items: len(items) * len(separator),
    "replace": _replaced,
    "translate": lambda text, table: len(text) * _size(table),
    "striptags": _squared,
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _padded),
    **dict.fromkeys(("format", "format_map"), _brace_formatted),
    **dict.fromkeys(("strip", "lstrip", "rstrip", "rfind", "rindex", "rpartition", "rsplit"), _searched),
}


def _checked_arguments(cost: Callable[..., int], args: Iterable[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Raise if an operation would cost too much. Return `args` with each generator read into a list to measure it."""
    listed = [list(arg) if isinstance(arg, Iterator) else arg for arg in args]
    _check_size(cost(*listed, **kwargs))
    return listed


def _limited_filter(function: Callable[..., Any], cost: Callable[..., int] | None) -> Callable[..., Any]:
    """Wrap a filter so that its `cost` is checked before it runs, and its result afterwards."""
    own = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some filters its context or environment first

    @functools.wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        _spend()
        if cost is not None:
            args = (*args[:own], *_checked_arguments(cost, args[own:], kwargs))
        return _measured(function(*args, **kwargs))

    return limited


# Making the template's code go through those checks.


class _Namespace(Namespace):
    """Jinja's `namespace()`, but printed without its content, which can grow after it has been measured."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Sandbox(ImmutableSandboxedEnvironment):
    """The environment that transformers renders templates in, with the limits on operators, calls and filters."""

    intercepted_binops = frozenset({"+", "-", "*", "**", "%"})

    def __init__(self) -> None:
        extensions = [loopcontrols, _Generation]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False, finalize=_text)
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now, "namespace": _Namespace}
        del self.globals["lipsum"]  # it makes any amount of filler text
        for name, function in (self.filters | {"tojson": _to_json}).items():
            self.filters[name] = _limited_filter(function, _FILTER_COSTS.get(name))
        self.filters |= {"_spend": _spend, "_measured": _measured}

    def concat(self, pieces: Iterable[str]) -> str:
        """Join the output of the template, a macro or a block, refusing it as soon as it is too long."""
        return _spend("".join(_bounded(pieces)))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Apply an operator, first refusing a repetition, power or format whose result would be too large."""
        if operator == "*" and isinstance(left, int) != isinstance(right, int):
            _check_size(left * _size(right) if isinstance(left, int) else right * _size(left))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _check_bits((abs(left).bit_length() - 1) * right)
        elif operator == "%" and isinstance(left, str):
            _check_size(_percent_formatted(left, right))
        return _measured(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a macro, function or method, checking its arguments beforehand and its result afterwards."""
        given = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}  # Jinja's
        _measured([args, given])  # a macro can keep them as one value, in `varargs`
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        owner = getattr(method, "__self__", None)
        if isinstance(owner, str) and function.__name__ in _METHOD_COSTS:
            args = tuple(_checked_arguments(_METHOD_COSTS[function.__name__], (owner, *args), given)[1:])
        return _measured(super().call(context, function, *args, **kwargs))

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        return _spend(super().call_test(*args, **kwargs))  # filters such as `select` call this in a loop of their own

    def getitem(self, obj: Any, argument: Any) -> Any:
        _spend()  # filters such as `map` call this in a loop of their own
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Templates have no use for bytes, whose methods would need limits of their own.
        return attr not in ("encode", "to_bytes") and super().is_safe_attribute(obj, attr, value)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        # By default Jinja would print nothing in the attribute's place, and carry on.
        raise SecurityError(f"the attribute {attribute!r} of a {type(obj).__name__}")


def _text(value: Any) -> str:
    """Convert the value of a `{{ ... }}` to text, and count it, since a macro or a block keeps its output in memory."""
    return _spend(value if isinstance(value, str) else str(value))


class _InsertChecks(NodeTransformer):
    """Adds calls of `_spend` and `_measured` to a parsed template, at the places where the sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "_spend", node), lineno=node.lineno))
        elif isinstance(node, nodes.Concat):  # `a ~ b` is `[a, b] | join`
            return _filtered(_filtered(nodes.List(node.nodes), "_measured", node), "join", node)
        elif isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return _filtered(node, "_measured", node)
        elif isinstance(node, nodes.Compare | nodes.Test) or _is_slice(node):
            return _filtered(node, "_spend", node)
        return node


def _is_slice(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)


def _filtered(expression: nodes.Node, name: str, at: nodes.Node) -> nodes.Filter:
    """Return the syntax tree of `expression | name`, on the line of the node `at`."""
    return nodes.Filter(expression, name, [], [], None, None, lineno=at.lineno)
