"""What `filling_sequence` asks of a strategy, what the built-in ones share, and the one that samples."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, Protocol

import torch

from sat.errors import InputError
from sat.generation.sampling import keep_top_k, keep_top_p, penalize_repetition, sample
from sat.ops.precision import at_least_fp32

#: [layers, batch, cached length, width], or None when nothing is cached.
Mems = torch.Tensor | None


class Strategy(Protocol):
    @property
    def is_done(self) -> bool: ...

    def forward(self, logits: torch.Tensor, tokens: torch.Tensor, mems: Mems, /) -> tuple[torch.Tensor, Mems]:
        """From `logits` [batch, vocabulary], `tokens` [batch, length] with one more column, and `mems` to match."""

    def finalize(self, tokens: torch.Tensor, mems: Mems, /) -> Any:
        """The result. It also resets the strategy."""


def top_k_logits(
    logits: torch.Tensor, top_k: int = 0, top_p: float = 0.0, filter_value: float = -math.inf
) -> torch.Tensor:
    """`logits` [..., vocabulary] with `filter_value` outside the best `top_k`, and then outside `top_p`. 0 is off."""
    _check_filters(top_k, top_p)
    kept = keep_top_p(keep_top_k(logits, top_k), top_p)
    return logits.masked_fill(kept.isneginf(), filter_value)


def ruled_out(scores: torch.Tensor, invalid_slices: Iterable[Any] | None) -> torch.Tensor:
    """`scores` [..., vocabulary] with -inf at each slice, id or list of ids."""
    invalid = torch.zeros(scores.size(-1), dtype=torch.bool, device="cpu")  # a bad index can be caught only here
    for entry in invalid_slices or ():
        try:
            invalid[entry.cpu() if isinstance(entry, torch.Tensor) else entry] = True
        except (IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"invalid_slices holds {entry!r}. Pass slices or ids within the vocabulary of {len(invalid)}."
            ) from error
    return scores.masked_fill(invalid.to(scores.device), -torch.inf) if invalid.any() else scores


def check_number(name: str, value: Any, low: float = 0, high: float = math.inf, *, whole: bool = False) -> None:
    if not isinstance(value, numbers.Integral if whole else numbers.Real) or not low <= float(value) <= high:
        bounds = f" from {low} to {high}" if high < math.inf else f" of at least {low}" if low > -math.inf else ""
        raise InputError(f"{name} is {value!r}. Pass a {'whole ' if whole else ''}number{bounds}.")


class ConstrainedStrategy:
    """The options and the state that sampling and beam search have in common."""

    def __init__(
        self,
        invalid_slices: Iterable[Any] | None,
        temperature: float,
        top_k: int,
        top_p: float,
        repetition_penalty: float,
        end_tokens: Iterable[int] | None,
    ) -> None:
        _check_filters(top_k, top_p)
        check_number("temperature", temperature)
        check_number("repetition_penalty", repetition_penalty, 1e-6)
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self.repetition_penalty = repetition_penalty
        self.invalid_slices = _as_list("invalid_slices", invalid_slices)
        ends = _as_list("end_tokens", end_tokens)
        self.end_tokens: list[Any] = [token.tolist() if isinstance(token, torch.Tensor) else token for token in ends]
        for token in self.end_tokens:
            check_number("An entry of end_tokens", token, whole=True)
        self.start_anew()

    @property
    def is_done(self) -> bool:
        return self._is_done

    def start_anew(self) -> None:
        self._is_done = False
        #: The columns that this strategy filled. Given tokens may lie between them.
        self._filled: list[int] = []

    def _constrained(self, scores: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        for token in self.end_tokens:
            if token >= scores.size(-1):
                raise InputError(
                    f"The end token {token} is outside the vocabulary of {scores.size(-1)}. "
                    "Take it from the model's own tokenizer."
                )
        scores = penalize_repetition(scores, tokens[:, self._filled], None, self.repetition_penalty)
        scores = ruled_out(scores, self.invalid_slices)
        if bool(scores.amax(-1).isneginf().any()):
            raise InputError("invalid_slices rules out every token. Leave at least one.")
        return scores


class BaseStrategy(ConstrainedStrategy):
    """Samples each row. `top_k=1`, or a temperature of at most `eps`, is greedy; 0 turns `top_k` or `top_p` off.

    A row that has drawn one of `end_tokens` repeats it until all rows have.
    """

    def __init__(
        self,
        invalid_slices: Iterable[Any] | None = (),
        temperature: float = 1.0,
        top_k: int = 200,
        eps: float = 1e-4,
        top_p: float = 0.0,
        repetition_penalty: float = 1.0,
        end_tokens: Iterable[int] | None = None,
    ) -> None:
        check_number("eps", eps)
        self.eps = eps
        super().__init__(invalid_slices, temperature, top_k, top_p, repetition_penalty, end_tokens)

    def forward(self, logits: torch.Tensor, tokens: torch.Tensor, mems: Mems) -> tuple[torch.Tensor, Mems]:
        """Append a token to each row of `tokens` [batch or 1, length], from `logits` [batch, vocabulary]."""
        tokens = tokens.expand(len(logits), -1)
        scores = self._constrained(at_least_fp32(logits), tokens)
        if self.top_k == 1 or self.temperature <= self.eps:
            chosen = scores.argmax(-1)
        else:
            chosen = sample(scores, self.temperature, self.top_k, self.top_p, None)
        if self.end_tokens:
            ends = chosen.new_tensor(self.end_tokens)
            if self._filled:
                last = tokens[:, self._filled[-1]]
                chosen = torch.where(torch.isin(last, ends), last, chosen)
            self._is_done = bool(torch.isin(chosen, ends).all())
        self._filled.append(tokens.size(1))
        return torch.cat([tokens, chosen[:, None]], 1), mems

    def finalize(self, tokens: torch.Tensor, mems: Mems) -> tuple[torch.Tensor, Mems]:
        self.start_anew()
        return tokens, mems


def _check_filters(top_k: int | None, top_p: float | None) -> None:
    check_number("top_k", top_k or 0, whole=True)
    check_number("top_p", top_p or 0, high=1)


def _as_list(name: str, values: Iterable[Any] | None) -> list[Any]:
    if values is not None and not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list. Pass [{values!r}].")
    return [] if values is None else list(values)
