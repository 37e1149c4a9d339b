"""Beam search as a strategy for `filling_sequence`."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from sat.compat.strategies import ConstrainedStrategy, Mems, check_number, ruled_out, top_k_logits
from sat.errors import InputError, warn
from sat.ops.precision import at_least_fp32


class _Candidate(NamedTuple):
    score: float
    parent: int
    token: int


class BeamSearchStrategy(ConstrainedStrategy):
    """Deterministic. Beams rank by summed log-probability over length ** `length_penalty`; lengths count new tokens.

    The length counts only up to `prefer_max_length`, and a beam n times shorter than `prefer_min_length` has its
    (negative) score multiplied by n. `top_k` and `top_p` limit each beam's candidates.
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
        """The beams that go on, best first, and their rows of `mems`. There are at most `num_beams`."""
        if not self._filled:
            if len(logits) not in (1, self.num_beams):
                raise InputError(
                    f"batch_size is {len(logits)}, but num_beams is {self.num_beams}. Pass batch_size={self.num_beams}."
                )
            logits, tokens = logits[:1], tokens[:1]  # equal rows would fill the beams with copies
        candidates = self._candidates(logits, tokens)
        self._filled.append(tokens.size(1))
        going = self._set_ended_aside(candidates, tokens)
        self._is_done = not going or self._is_settled(going[0].score)
        beams = going or candidates[: self.num_beams]
        self._scores = [beam.score for beam in beams]
        parents, chosen = (tokens.new_tensor(column) for column in list(zip(*beams, strict=True))[1:])
        if mems is not None and mems.size(1) > 1:
            mems = mems[:, parents]
        elif mems is not None:
            mems = mems.expand(-1, len(beams), -1, -1)
        return torch.cat([tokens[parents], chosen[:, None]], 1), mems

    def finalize(self, tokens: torch.Tensor, mems: Mems) -> tuple[list[torch.Tensor], None]:
        """At most `num_beams` sequences [length], prompt included, best first."""
        if not self._is_done:
            for score, row in zip(self._scores, tokens, strict=False):
                self._keep(score, row)
        best = [row for _, row in self._finished]
        self.start_anew()
        return best, None

    def start_anew(self) -> None:
        super().start_anew()
        self._scores = [0.0]
        self._finished: list[tuple[float, torch.Tensor]] = []
        self._changed_at = 0

    def _candidates(self, logits: torch.Tensor, tokens: torch.Tensor) -> list[_Candidate]:
        """Best first, and enough that `num_beams` go on even if every beam's best choices all end it."""
        scores = self._constrained((at_least_fp32(logits) / self.temperature).log_softmax(-1), tokens)
        if len(self._filled) < self.min_tgt_length:
            scores = ruled_out(scores, self.end_tokens)
        scores = top_k_logits(_without_repeats(scores, tokens, self.no_repeat_ngram_size), self.top_k, self.top_p)
        totals = (scores + scores.new_tensor(self._scores)[:, None]).flatten()
        values, places = totals.topk(min(len(totals), self.num_beams * (1 + len(self.end_tokens))))
        candidates = [
            _Candidate(value, *divmod(place, scores.size(1)))
            for value, place in zip(values.tolist(), places.tolist(), strict=True)
            if value > -math.inf
        ]
        if not candidates:
            raise InputError(
                "No token is left for any beam. Relax invalid_slices, no_repeat_ngram_size or min_tgt_length."
            )
        return candidates

    def _set_ended_aside(self, candidates: list[_Candidate], tokens: torch.Tensor) -> list[_Candidate]:
        going = []
        for place, candidate in enumerate(candidates):
            if not (self.consider_end and candidate.token in self.end_tokens):
                going.append(candidate)
            elif place < self.num_beams:
                self._keep(candidate.score, torch.cat([tokens[candidate.parent], tokens.new_tensor([candidate.token])]))
        return going[: self.num_beams]

    def _keep(self, score: float, row: torch.Tensor) -> None:
        ranked = sorted([*self._finished, (self._normalised(score), row)], key=lambda pair: -pair[0])
        self._finished = ranked[: self.num_beams]
        if any(kept is row for _, kept in self._finished):
            self._changed_at = len(self._filled)

    def _is_settled(self, best_going: float) -> bool:
        if len(self._finished) < self.num_beams:
            return False
        stale = len(self._filled) - self._changed_at >= self.stop_n_iter_unchanged
        return stale or self._normalised(best_going) <= self._finished[-1][0]

    def _normalised(self, score: float) -> float:
        length = max(1, len(self._filled))
        shortfall = max(1, self.prefer_min_length / length)
        return float(score * shortfall / min(length, self.prefer_max_length) ** self.length_penalty)


def _without_repeats(scores: torch.Tensor, tokens: torch.Tensor, size: int) -> torch.Tensor:
    """Rule out each token that would complete an n-gram which its row already holds."""
    if not 0 < size <= tokens.size(1):
        return scores
    grams = tokens.unfold(1, size, 1)
    repeats = (grams[..., :-1] == tokens[:, None, tokens.size(1) - size + 1 :]).all(-1)
    repeats &= grams[..., -1] < scores.size(1)
    counts = torch.zeros_like(scores).scatter_add_(1, grams[..., -1] * repeats, repeats.to(scores.dtype))
    return scores.masked_fill(counts > 0, -torch.inf)
