"""SwissArmyTransformer's strategies for `filling_sequence`: sampling, beam search, and their shared interface."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, Protocol

import torch

from sat.errors import InputError, warn
from sat.generation.beam_search import Candidate, FinishedBeams, best_candidates, split_candidates
from sat.generation.sampling import keep_top_k, keep_top_p, penalize_repetition, sample
from sat.ops.precision import at_least_fp32

#: [layers, batch, cached length, width], or None when nothing is cached.
Mems = torch.Tensor | None


class FillingStrategy(Protocol):
    """What `filling_sequence` needs of its `strategy`. Any object with these three members will do."""

    @property
    def is_done(self) -> bool:
        """Whether generation should stop before the end of the sequence."""

    def forward(self, logits: torch.Tensor, tokens: torch.Tensor, mems: Mems, /) -> tuple[torch.Tensor, Mems]:
        """Choose from `logits` [batch, vocabulary], and return `tokens` [batch, length] with one more column.

        It also returns `mems`. If it reorders or drops rows, it must do the same to theirs.
        """

    def finalize(self, tokens: torch.Tensor, mems: Mems, /) -> Any:
        """Return the result of `filling_sequence`, and reset the strategy for another call."""


def top_k_logits(
    logits: torch.Tensor, top_k: int = 0, top_p: float = 0.0, filter_value: float = -math.inf
) -> torch.Tensor:
    """Apply top-k and then top-p filtering to `logits` [..., vocabulary]. Tokens that are cut get `filter_value`.

    0 turns a filter off.
    """
    _check_filters(top_k, top_p)
    kept = keep_top_p(keep_top_k(logits, top_k), top_p)
    return logits.masked_fill(kept.isneginf(), filter_value)


def ban_tokens(scores: torch.Tensor, invalid_slices: Iterable[Any] | None) -> torch.Tensor:
    """Return `scores` [..., vocabulary] with -inf at each slice, id or list of ids in `invalid_slices`."""
    # On the CPU, because on a GPU an index out of range cannot be caught.
    invalid = torch.zeros(scores.size(-1), dtype=torch.bool, device="cpu")
    for entry in invalid_slices or ():
        try:
            invalid[entry.cpu() if isinstance(entry, torch.Tensor) else entry] = True
        except (IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"invalid_slices holds {entry!r}. Pass slices or ids within the vocabulary of {len(invalid)}."
            ) from error
    return scores.masked_fill(invalid.to(scores.device), -torch.inf) if invalid.any() else scores


def check_number(name: str, value: Any, low: float = 0, high: float = math.inf, *, whole: bool = False) -> None:
    """Raise unless the argument called `name` is a number from `low` to `high`, and an integer if `whole` is set."""
    if isinstance(value, numbers.Integral if whole else numbers.Real) and low <= float(value) <= high:
        return
    wanted = "a whole number" if whole else "a number"
    if high < math.inf:
        wanted += f" from {low} to {high}"
    elif low > -math.inf:
        wanted += f" of at least {low}"
    raise InputError(f"{name} is {value!r}. Pass {wanted}.")


class BuiltinStrategy:
    """The base of `BaseStrategy` and `BeamSearchStrategy`, with the options and the state that both have."""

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
        """Forget the last sequence, so that the strategy can fill another."""
        self._is_done = False
        #: The positions that this strategy has filled. Given tokens may lie between them.
        self._filled: list[int] = []

    def _apply_constraints(self, scores: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Apply `repetition_penalty` and `invalid_slices` to `scores` [batch, vocabulary]."""
        for token in self.end_tokens:
            if token >= scores.size(-1):
                raise InputError(
                    f"The end token {token} is outside the vocabulary of {scores.size(-1)}. "
                    "Take it from the model's own tokenizer."
                )
        scores = penalize_repetition(scores, tokens[:, self._filled], None, self.repetition_penalty)
        scores = ban_tokens(scores, self.invalid_slices)
        if bool(scores.amax(-1).isneginf().any()):
            raise InputError("invalid_slices rules out every token. Leave at least one.")
        return scores


class BaseStrategy(BuiltinStrategy):
    """The strategy for `filling_sequence` that samples a token for each row.

    `top_k=1`, or a temperature of at most `eps`, makes it greedy. 0 turns `top_k` or `top_p` off. A row that has
    drawn one of `end_tokens` repeats it until all rows have.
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
        scores = self._apply_constraints(at_least_fp32(logits), tokens)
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


class BeamSearchStrategy(BuiltinStrategy):
    """The strategy for `filling_sequence` that runs a deterministic beam search.

    Beams rank by their summed log-probability over length ** `length_penalty`, where the length is the number of new
    tokens, up to `prefer_max_length`. A beam that is n times shorter than `prefer_min_length` has its (negative) score
    multiplied by n. `top_k` and `top_p` limit each beam's candidates.
    """

    def __init__(
        self,
        num_beams: int,
        length_penalty: float = 1.0,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 0.0,
        consider_end: bool = True,
        end_tokens: Iterable[int] | None = (),
        invalid_slices: Iterable[Any] | None = (),
        no_repeat_ngram_size: int = 0,
        min_tgt_length: int = 0,
        repetition_penalty: float = 1.0,
        prefer_min_length: int = 5,
        prefer_max_length: int = 100,
        stop_n_iter_unchanged: int = 10,
    ) -> None:
        check_number("num_beams", num_beams, 1, whole=True)
        check_number("length_penalty", length_penalty, -math.inf)
        check_number("temperature", temperature, 1e-6)
        check_number("no_repeat_ngram_size", no_repeat_ngram_size, whole=True)
        check_number("min_tgt_length", min_tgt_length, whole=True)
        check_number("prefer_min_length", prefer_min_length)
        check_number("prefer_max_length", prefer_max_length, max(1, prefer_min_length))
        check_number("stop_n_iter_unchanged", stop_n_iter_unchanged, 1)
        self.num_beams, self.length_penalty, self.consider_end = num_beams, length_penalty, consider_end
        self.no_repeat_ngram_size, self.min_tgt_length = no_repeat_ngram_size, min_tgt_length
        self.prefer_min_length, self.prefer_max_length = prefer_min_length, prefer_max_length
        self.stop_n_iter_unchanged = stop_n_iter_unchanged
        super().__init__(invalid_slices, temperature, top_k, top_p, repetition_penalty, end_tokens)
        if self.end_tokens and not consider_end:
            warn("With consider_end=False, end_tokens end no beam. Leave out one of the two.")

    def forward(self, logits: torch.Tensor, tokens: torch.Tensor, mems: Mems) -> tuple[torch.Tensor, Mems]:
        """Extend the beams by one token. Returns up to `num_beams` that go on, best first, and their rows of `mems`."""
        if not self._filled:
            if len(logits) not in (1, self.num_beams):
                raise InputError(
                    f"batch_size is {len(logits)}, but num_beams is {self.num_beams}. Pass batch_size={self.num_beams}."
                )
            logits, tokens = logits[:1], tokens[:1]  # equal rows would fill the beams with copies
        candidates = self._candidates(logits, tokens)
        self._filled.append(tokens.size(1))
        running, ended = split_candidates(candidates, self.num_beams, self._has_ended)
        for beam in ended:
            self._add_finished(beam.score, torch.cat([tokens[beam.parent], tokens.new_tensor([beam.token])]))
        self._is_done = not running or self._is_settled(running[0].score)
        beams = running or candidates[: self.num_beams]
        self._scores = [beam.score for beam in beams]
        parents = tokens.new_tensor([beam.parent for beam in beams])
        chosen = tokens.new_tensor([beam.token for beam in beams])
        if mems is not None and mems.size(1) > 1:
            mems = mems[:, parents]
        elif mems is not None:
            mems = mems.expand(-1, len(beams), -1, -1)
        return torch.cat([tokens[parents], chosen[:, None]], 1), mems

    def finalize(self, tokens: torch.Tensor, mems: Mems) -> tuple[list[torch.Tensor], None]:
        """Return up to `num_beams` sequences [length], prompt included and best first, and reset the search."""
        if not self._is_done:
            for score, row in zip(self._scores, tokens, strict=False):
                self._add_finished(score, row)
        best = self._finished.sequences
        self.start_anew()
        return best, None

    def start_anew(self) -> None:
        super().start_anew()
        #: The summed log-probability of each running beam.
        self._scores = [0.0]
        self._finished: FinishedBeams[torch.Tensor] = FinishedBeams(self.num_beams)
        #: The step at which the set of finished beams last changed.
        self._changed_at = 0

    def _candidates(self, logits: torch.Tensor, tokens: torch.Tensor) -> list[Candidate]:
        log_probs = self._apply_constraints((at_least_fp32(logits) / self.temperature).log_softmax(-1), tokens)
        if len(self._filled) < self.min_tgt_length:
            log_probs = ban_tokens(log_probs, self.end_tokens)
        log_probs = _ban_repeated_ngrams(log_probs, tokens, self.no_repeat_ngram_size)
        log_probs = top_k_logits(log_probs, self.top_k, self.top_p)
        [best] = best_candidates(log_probs, [self._scores], self.num_beams, len(self.end_tokens))
        candidates = [candidate for candidate in best if candidate.score > -math.inf]
        if not candidates:
            raise InputError(
                "No token is left for any beam. Relax invalid_slices, no_repeat_ngram_size or min_tgt_length."
            )
        return candidates

    def _has_ended(self, candidate: Candidate) -> bool:
        return self.consider_end and candidate.token in self.end_tokens

    def _add_finished(self, score: float, row: torch.Tensor) -> None:
        self._finished = self._finished.adding(self._normalised(score), row)
        if any(kept is row for kept in self._finished.sequences):
            self._changed_at = len(self._filled)

    def _is_settled(self, best_running_score: float) -> bool:
        """Whether the search can stop: the finished beams have not changed lately, or outscore all running ones."""
        is_stale = len(self._filled) - self._changed_at >= self.stop_n_iter_unchanged
        return (self._finished.is_full and is_stale) or self._finished.outscore(self._normalised(best_running_score))

    def _normalised(self, score: float) -> float:
        """Apply the length penalty and the length preferences to the score of a beam that ends at this step."""
        length = max(1, len(self._filled))
        shortfall = max(1, self.prefer_min_length / length)
        return float(score * shortfall / min(length, self.prefer_max_length) ** self.length_penalty)


def _ban_repeated_ngrams(scores: torch.Tensor, tokens: torch.Tensor, size: int) -> torch.Tensor:
    """Set the score of each token to -inf if it would complete an n-gram of this `size` that its row already has."""
    if not 0 < size <= tokens.size(1):
        return scores
    grams = tokens.unfold(1, size, 1)
    repeats = (grams[..., :-1] == tokens[:, None, tokens.size(1) - size + 1 :]).all(-1)
    repeats &= grams[..., -1] < scores.size(1)
    counts = torch.zeros_like(scores).scatter_add_(1, grams[..., -1] * repeats, repeats.to(scores.dtype))
    return scores.masked_fill(counts > 0, -torch.inf)
