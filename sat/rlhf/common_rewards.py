"""The rewards that sat ships. A config names them, and each is an example of how to write one."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from sat.rlhf.reward_functions import Response, register_reward

#: A whole number, a decimal or a fraction. A minus is its sign only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(
    r"""(?: (?<![\w)]) - [$€£]? )?
    (?: \d+/\d+
      | (?: (?: \d{1,3}(?:,\d{3})+(?!\d) | \d+ ) (?:\.\d+)? | (?<![\w.])\.\d+ ) (?: [eE][-+]?\d\d?(?!\d) )?
    )""",
    re.ASCII | re.VERBOSE,
)
#: The end of the text before a number that is only a part of a value, as in 0,25 or 1 200 or 2^10 or \frac{3}{4}.
_BEFORE_A_PART = re.compile(r"(\d[,.' \xa0\u202f]|[/^]|[}^]\{|sqrt\{)\Z")
#: A negative number as accountants write it.
_ACCOUNTING = re.compile(r"\([$€£\d,.]+\)|[$€£\d,.]+-")
_MAX_DIGITS = 100


@register_reward
def exact_match(prompts: list[Any], responses: list[str], answer: list[Any]) -> list[bool]:
    """Give 1 if the response is the `answer`, or one of a list of them, whatever its case, spacing and full stop."""
    return [
        _normalised(response) in [_normalised(option) for option in _options(expected)]
        for response, expected in zip(responses, answer, strict=True)
    ]


@register_reward
def numeric_match(prompts: list[Any], responses: list[str], answer: list[Any]) -> list[bool]:
    """Give 1 if the response's last number is the `answer`'s last. Only the last counts, so a list of guesses fails."""
    return [
        last_number(response) in [_as_number(option) for option in _options(expected)]
        for response, expected in zip(responses, answer, strict=True)
    ]


@register_reward
def matches_pattern(prompts: list[Any], responses: list[str], pattern: Any) -> list[bool]:
    """Give 1 if the regular expression `pattern` is found in the response. A dot matches a line break too."""
    patterns = _for_each(pattern, responses)
    if not all(patterns):  # an empty one would match every response
        raise ValueError("the pattern is missing")
    return [bool(re.search(own, response, re.DOTALL)) for own, response in zip(patterns, responses, strict=True)]


@register_reward
def length_penalty(prompts: list[Any], responses: list[Response], free_tokens: Any = 0) -> list[float]:
    """Take 0.01 off for each token of the response beyond the first `free_tokens`."""
    limits = [float(free or 0) for free in _for_each(free_tokens, responses)]
    return [-0.01 * max(0, response.num_tokens - free) for free, response in zip(limits, responses, strict=True)]


def last_number(text: str) -> Fraction | None:
    """Return the last number in a text, such as -3, 1,200.50 or 3/4, or None if it has none."""
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    if not found or len(found[-1]) > _MAX_DIGITS or re.search(r"/0+$", found[-1]):
        return None
    return Fraction(re.sub("[,$€£]", "", found[-1]))


def _as_number(answer: Any) -> Fraction:
    """Return an answer's last number. Raise if that may not be its value, since wrong responses would be rewarded."""
    if isinstance(answer, int | float) and not isinstance(answer, bool):
        return Fraction(repr(answer))
    text = str(answer).strip()
    number, starts = last_number(text), [found.start() for found in _NUMBER.finditer(text)]
    if number is None or _BEFORE_A_PART.search(text[: starts[-1]]) or _ACCOUNTING.fullmatch(text):
        raise ValueError(f"the answer {answer!r:.60} ends in no plain number. Write it like -7, 1200.5 or 3/4")
    return number


def _options(answer: Any) -> list[Any]:
    if answer is None or answer == [] or not str(answer).strip():
        raise ValueError("the answer is missing")
    return answer if isinstance(answer, list) else [answer]


def _normalised(text: Any) -> str:
    return " ".join(unicodedata.normalize("NFC", str(text)).casefold().split()).removesuffix(".")


def _for_each(value: Any, responses: Sequence[str]) -> list[Any]:
    """Return a column as it is, and repeat a single value, such as `functools.partial` gives."""
    return value if isinstance(value, list) else [value] * len(responses)
