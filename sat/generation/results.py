"""What generation returns with `details=True`: each step's deltas, whole completions, and log-probabilities."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from sat.ops.precision import at_least_fp32

__all__ = ["Completion", "Delta", "TokenLogprob"]

#: "stop" at an end token, a `stop` or the end of a grammar, and "length" at `max_new_tokens`.
FinishReason = Literal["stop", "length"]


class TokenLogprob(NamedTuple):
    """A token's log-probability under the model's own logits, before any option changed them."""

    token: int
    logprob: float
    #: The likeliest tokens at its position as (id, log-probability), best first.
    top: tuple[tuple[int, float], ...]


class Delta(NamedTuple):
    """What one step added to one row."""

    row: int
    token: int
    #: The text that became final with this token. A row's last delta also has whatever was held back.
    text: str
    logprob: TokenLogprob | None
    #: None until the row's last delta.
    finish_reason: FinishReason | None


@dataclass
class Completion:
    """All that was generated for one row."""

    text: str
    #: The new tokens. Unlike `text`, they include the end token or the stop that ended the row.
    token_ids: list[int]
    finish_reason: FinishReason
    #: One for each of `token_ids`, or None if the option `logprobs` was not given.
    logprobs: list[TokenLogprob] | None


def score_tokens(logits: Tensor, tokens: Tensor, top: int) -> list[Tensor]:
    """Score `tokens` [n] under `logits` [n, vocabulary], without a host sync.

    Returns their log-probabilities [n], and the ids and the log-probabilities [n, top] of the likeliest tokens.
    """
    log_probs = at_least_fp32(logits).log_softmax(-1)
    best, ids = log_probs.topk(min(top, log_probs.size(-1)))
    return [log_probs.gather(1, tokens[:, None].long())[:, 0], ids, best]


def token_logprobs(tokens: list[int], scores: list[list[Any]]) -> list[TokenLogprob]:
    """Pair `tokens` with their `scores`, which are the `tolist()` of each tensor of `score_tokens`."""
    return [
        TokenLogprob(token, logprob, tuple(zip(ids, best, strict=True)))
        for token, logprob, ids, best in zip(tokens, *scores, strict=True)
    ]


def join_deltas(steps: Iterable[list[Delta]], rows: int, has_logprobs: bool) -> list[Completion]:
    """Gather the deltas of all steps into a completion for each of the `rows`."""
    completions = [Completion("", [], "length", [] if has_logprobs else None) for _ in range(rows)]
    for deltas in steps:
        for delta in deltas:
            completion = completions[delta.row]
            completion.text += delta.text
            completion.token_ids.append(delta.token)
            if completion.logprobs is not None and delta.logprob is not None:
                completion.logprobs.append(delta.logprob)
            if delta.finish_reason is not None:
                completion.finish_reason = delta.finish_reason
    return completions
