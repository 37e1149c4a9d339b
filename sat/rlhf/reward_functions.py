"""Rewards that are Python functions: registering one by name, calling it, and recognising it when a run resumes."""

import math
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType
from typing import Any, TypeVar

import xxhash

from sat.errors import TrainingError
from sat.training import without_secrets

#: Text, or a list of chat messages.
Prompt = str | list[dict[str, Any]]
#: From prompts and their responses to a number for each, as a list, an array or a tensor.
RewardFunction = Callable[[list[Any], list[str]], Any]
_F = TypeVar("_F", bound=RewardFunction)

#: The functions that a config can name as its `reward`.
REWARD_FUNCTIONS: dict[str, RewardFunction] = {}


def register_reward(function: _F) -> _F:
    """Decorate `function(prompts, responses)` so that a config can give its name as the `reward`."""
    REWARD_FUNCTIONS[function.__name__] = function
    return function


def call_reward(function: RewardFunction, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[Any]:
    """Call a reward function, and return its result as a list with one item for each response.

    If it raises, or returns anything else, this raises a `TrainingError` that names the function.
    """
    name = _name_of(function)
    try:
        result = function(list(prompts), list(responses))
        if getattr(result, "shape", ())[1:] == (1,):  # a column, as a model's logits are
            result = result[:, 0]
        if hasattr(result, "tolist"):
            result = result.tolist()
        values = list(result) if hasattr(result, "__iter__") and not isinstance(result, str | dict) else None
    except Exception as error:
        assert error.__traceback__ is not None
        trace = error.__traceback__.tb_next or error.__traceback__  # the user's own frame, if there is one
        place = f"{trace.tb_frame.f_code.co_filename}, line {trace.tb_lineno}"
        raise TrainingError(f"The reward function {name} raised {type(error).__name__} in {place}: {error}") from error
    if values is None or len(values) != len(responses):
        found = f"{result!r:.60}" if values is None else f"{len(values)} values"
        raise TrainingError(f"The reward function {name} returned {found}, not a list of {len(responses)} numbers.")
    return values


def finite_scores(values: Sequence[Any], prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
    """Return rewards as floats. One that is not a finite number raises an error that quotes its episode."""
    scores = []
    for value, prompt, response in zip(values, prompts, responses, strict=True):
        if getattr(value, "shape", None) in ((), (1,)):
            value = value.item()
        if not (isinstance(value, numbers.Real) and math.isfinite(value) and abs(float(value)) < 1e18):
            raise TrainingError(
                f"The reward is {value!r:.60} for the prompt {prompt!r:.200} and the response {response!r:.200}. "
                "It must be a finite number."
            )
        scores.append(float(value))
    return scores


def describe_function(function: RewardFunction) -> str:
    """Return the text by which a resumed run recognises a reward function. Checkpoints store it.

    That is its name, so that its code may be edited. A lambda has none, and is known by the names and literals in it.
    """
    if isinstance(function, partial):
        values = [*function.args, *without_secrets(function.keywords).values()]
        literals = [repr(value) for value in values if isinstance(value, str | int | float)]
        return f"{describe_function(function.func)} with the arguments {_hash(literals)}"
    if _name_of(function) == "<lambda>":
        return f"the lambda {_hash(sorted(_names_and_literals(function.__code__)))}"
    return f"the function {_name_of(function)}"


def _name_of(function: RewardFunction) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _hash(words: list[str]) -> str:
    """Hash the words, since a literal may be a secret that must not be stored."""
    return xxhash.xxh32_hexdigest(repr(words).encode())


def _names_and_literals(code: CodeType) -> set[str]:
    words = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            words |= _names_and_literals(constant)
        elif isinstance(constant, str | int | float):
            words.add(repr(constant))
    return words
