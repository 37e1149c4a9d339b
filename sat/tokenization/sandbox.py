"""Runs a chat template, which is a stranger's code, with no way into Python and no way to change its inputs."""

import functools
import json
import traceback
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from sat.errors import ConfigError, InputError


class _RefusalError(Exception):
    """The template itself rejects the conversation."""


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. In the text it leaves no trace."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it on the instance)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        # jinja2 would print nothing in its place, and carry on.
        raise SecurityError(f"the attribute {attribute!r} of a {type(obj).__name__}")


def render(source: str, place: str, variables: dict[str, Any]) -> str:
    try:
        return _compiled(source).render(variables)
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
    except Exception as error:  # a template's expressions can raise whatever Python's can
        raise InputError(
            f"{place}{_line(error)}: the chat template failed ({type(error).__name__}: {error}). "
            "Check that the messages and variables have the form that it expects."
        ) from None


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    sandbox.filters["tojson"] = _to_json
    return sandbox.from_string(source, {"raise_exception": _refuse, "strftime_now": _now})


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """jinja2's own filter sorts the keys and escapes HTML, which is not what the models saw."""
    if unknown := layout.keys() - {"indent", "separators", "sort_keys"}:
        raise TypeError(f"tojson has no option {min(unknown)!r}")
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise _RefusalError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _line(error: BaseException) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<template>"]
    return f", line {lines[-1]}" if lines else ""
