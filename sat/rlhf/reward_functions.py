"""Rewards that are Python functions: registering one, giving it its columns, and recognising it when a run resumes."""

import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any, TypeVar

import xxhash
from torch import nn

from sat.errors import TrainingError
from sat.training import without_secrets

#: Text, or a list of chat messages.
Prompt = str | list[dict[str, Any]]
#: From prompts, their responses and any columns of the data to a number for each, as a list, an array or a tensor.
RewardFunction = Callable[..., Any]
_F = TypeVar("_F", bound=RewardFunction)

#: The functions that a config can name as its `reward`.
REWARD_FUNCTIONS: dict[str, RewardFunction] = {}


def register_reward(function: _F) -> _F:
    """Decorate `function(prompts, responses)` so that a config can give its name as the `reward`."""
    REWARD_FUNCTIONS[function.__name__] = function
    return function


class Response(str):
    """A response as a reward function gets it: the text of the policy's last turn, with two more facts."""

    #: How many tokens the policy sampled, in all its turns.
    num_tokens: int
    #: What followed the prompt, as chat messages: the policy's turns, and any tools' results between them.
    messages: list[dict[str, Any]]

    @classmethod
    def of(cls, text: str, num_tokens: int, messages: list[dict[str, Any]] | None = None) -> "Response":
        response = cls(text)
        response.num_tokens, response.messages = num_tokens, messages or [{"role": "assistant", "content": text}]
        return response


@dataclass(frozen=True)
class WantedColumns:
    """The columns of the data that a reward function names, as its parameters after the first two."""

    required: tuple[str, ...] = ()
    #: Those with a default, which stands if the data has no such column.
    optional: tuple[str, ...] = ()
    #: Whether it has `**keywords`, which get all the others.
    takes_all: bool = False
    #: The parameters that have a value already, so that no column may be passed under their names.
    taken: frozenset[str] = frozenset()


def wanted_columns(function: RewardFunction) -> WantedColumns:
    """Read a reward function's signature. What `functools.partial` has filled in is no column.

    A bare `(*args, **kwargs)` gets none: it is a wrapper, which would pass them to a function that may not take them.
    """
    filled = function.keywords if isinstance(function, partial) else {}
    try:
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:  # a built-in
        return WantedColumns()
    parameters = list(signature.parameters.values())
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    taken = frozenset([*(p.name for p in positional[:2]), *filled])
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name not in taken]
    return WantedColumns(
        tuple(p.name for p in named if p.default is p.empty),
        tuple(p.name for p in named if p.default is not p.empty),
        len(positional) >= 2 and any(p.kind is p.VAR_KEYWORD for p in parameters),
        taken,
    )


def call_reward(
    function: RewardFunction, prompts: Sequence[Prompt], responses: Sequence[str], columns: Mapping[str, list[Any]]
) -> list[Any]:
    """Call a reward function, and return its result as a list with one item for each response.

    If it raises, or returns anything else, this raises a `TrainingError` that names the function. It gets a copy of
    each item, which it may change: the episodes of a group, and all the rewards, share the originals.
    """
    name = name_of(function)
    keywords = {key: list(map(deepcopy, column)) for key, column in columns.items()}
    arguments = list(map(deepcopy, prompts)), list(map(deepcopy, responses))
    try:
        result = function(*arguments, **keywords)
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


def finite_score(value: Any, reward: str, episode: str) -> float:
    """Return a reward as a float, or raise an error that quotes its `episode` if it is not a finite number."""
    if getattr(value, "shape", None) in ((), (1,)):
        value = value.item()
    if not (isinstance(value, numbers.Real) and math.isfinite(value) and abs(float(value)) < 1e18):
        raise TrainingError(f"The {reward} is {value!r:.60} for {episode}. It must be a finite number.")
    return float(value)


def describe_function(function: RewardFunction) -> str:
    """Return the text by which a resumed run recognises a reward function. Checkpoints store it.

    That is its name, so that its code may be edited. A lambda has none, and is known by the names and literals in it.
    """
    if isinstance(function, partial):
        values = [*function.args, *without_secrets(function.keywords).values()]
        literals = [repr(value) for value in values if isinstance(value, str | int | float)]
        return f"{describe_function(function.func)} with the arguments {_hash(literals)}"
    if name_of(function) == "<lambda>":
        return f"the lambda {_hash(sorted(_names_and_literals(function.__code__)))}"
    return f"the function {name_of(function)}"


def name_of(function: RewardFunction) -> str:
    """Return the name of a function, of the one inside a `functools.partial`, or of a callable object's class."""
    if isinstance(function, partial):
        return name_of(function.func)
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
