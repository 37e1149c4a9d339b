"""Chat messages as the readers of prompts and of comparisons take them."""

import re
from collections.abc import Mapping
from typing import Any

from sat.data_utils.formats.fields import check_text
from sat.errors import DataError

_SHAPE = '{"role": "user", "content": "..."}'
_ROLE = re.compile("[a-z0-9_-]+")


def turns_of(value: list[Any], key: str, place: str) -> list[dict[str, Any]]:
    """With each role as templates spell it."""
    if not all(isinstance(turn, Mapping) and isinstance(turn.get("role"), str) for turn in value):
        raise DataError(f"{place}: {key!r} should hold messages, each like {_SHAPE}.")
    turns = [{**turn, "role": turn["role"].strip().lower()} for turn in value]
    for role in (turn["role"] for turn in turns if not _ROLE.fullmatch(turn["role"])):
        raise DataError(f"{place}: {key!r} has the role {role!r}. Use one such as system, user or assistant.")
    return turns


def as_turns(prompt: Any, place: str) -> list[dict[str, Any]]:
    if isinstance(prompt, list):
        return turns_of(prompt, "prompt", place)
    return [{"role": "user", "content": check_text(prompt, "prompt", place)}] if prompt else []


def prompt_of(record: Mapping[str, Any], key: str, place: str) -> Any:
    """The field. On a line with `system`, even an empty one, it is a conversation."""
    prompt = record.get(key)
    if record.get("system") is None:
        return turns_of(prompt, key, place) if isinstance(prompt, list) else prompt
    system = [{"role": "system", "content": text}] if (text := check_text(record["system"], "system", place)) else []
    turns = as_turns(prompt, place)
    return turns if turns[:1] == system else [*system, *turns]


def joined(prompt: Any, answer: Any, place: str) -> list[dict[str, Any]]:
    """The whole conversation. Published sets often repeat the prompt, or its end, inside each answer."""
    if isinstance(answer, list):
        turns = turns_of(answer, "chosen or rejected", place)
    else:
        turns = [{"role": "assistant", "content": answer}]
    if not turns or turns[-1]["role"] != "assistant":
        raise DataError(f"{place}: the last message should be the answer, with the role 'assistant'.")
    asked = as_turns(prompt, place)
    system = [turn for turn in asked[:1] if turn["role"] == "system" and turns[0]["role"] != "system"]
    is_whole = turns[0]["role"] in ("system", "user")
    if is_whole and (isinstance(prompt, str) or all(turn in turns for turn in asked[len(system) :])):
        return [*system, *turns]  # a prompt in plain text is only a label for these
    repeated = max(
        count for count in range(min(len(asked), len(turns) - 1) + 1) if asked[len(asked) - count :] == turns[:count]
    )
    return [*asked, *turns[repeated:]]
