"""Beam search for `generate`, and the parts of it that SwissArmyTransformer's `BeamSearchStrategy` shares."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from sat.generation.decoder import Decoder
from sat.generation.loop import Strategy
from sat.generation.options import GenerationOptions
from sat.generation.processors import Processors, check_some_token_is_left
from sat.generation.sampling import process_logits
from sat.generation.stopping import Row, StopCriteria
from sat.transfers import send_values, to_lists

_T = TypeVar("_T")


class Candidate(NamedTuple):
    """One way to extend a beam: `token` after the beam numbered `parent`, with the summed log-probability `score`."""

    score: float
    parent: int
    token: int


def best_candidates(
    log_probs: Tensor, beam_scores: list[list[float]], num_beams: int, endings: int, decoder: Decoder | None = None
) -> list[list[Candidate]]:
    """Return the best ways to extend the beams of each prompt, best first.

    `log_probs` is [prompts * beams, vocabulary], and `beam_scores` lists the summed log-probabilities of each prompt's
    beams. A beam can end in `endings` ways, so enough candidates are returned for `num_beams` to go on even if every
    beam's best choices all end it. The ranks of a `decoder`'s model all get the first rank's result.
    """
    totals = (log_probs + send_values(beam_scores, log_probs, log_probs.dtype).view(-1, 1)).reshape(
        len(beam_scores), -1
    )
    scores, indices = totals.topk(min(totals.size(1), num_beams * (1 + endings)))
    if decoder is None:
        best = to_lists(scores, indices)
    else:
        best = decoder.read(decoder.model.group.broadcast(scores), decoder.model.group.broadcast(indices))
    candidates = []
    for prompt_scores, prompt_indices in zip(*best, strict=True):
        pairs = zip(prompt_scores, prompt_indices, strict=True)
        candidates.append([Candidate(score, *divmod(index, log_probs.size(1))) for score, index in pairs])
    return candidates


def split_candidates(
    candidates: Iterable[_T], num_beams: int, has_ended: Callable[[_T], bool]
) -> tuple[list[_T], list[_T]]:
    """Split candidates, given best first, into up to `num_beams` that go on, and those that end here.

    As in transformers, one that ends is kept only if it ranks among the first `num_beams`.
    """
    running, ended = [], []
    for rank, candidate in enumerate(candidates):
        if not has_ended(candidate):
            running.append(candidate)
        elif rank < num_beams:
            ended.append(candidate)
        if len(running) == num_beams:
            break
    return running, ended


@dataclass(frozen=True)
class FinishedBeams(Generic[_T]):
    """The best `num_beams` sequences that have ended, as (length-normalised score, sequence) pairs, best first."""

    num_beams: int
    entries: tuple[tuple[float, _T], ...] = ()

    @property
    def sequences(self) -> list[_T]:
        return [sequence for _, sequence in self.entries]

    @property
    def is_full(self) -> bool:
        return len(self.entries) == self.num_beams

    def outscore(self, score: float) -> bool:
        """Whether there is no place left for a sequence with this normalised score."""
        return self.is_full and score <= self.entries[-1][0]

    def adding(self, score: float, sequence: _T) -> "FinishedBeams[_T]":
        """Return a copy with this sequence in its place, and without the worst if there are then too many."""
        ranked = sorted([*self.entries, (score, sequence)], key=lambda entry: -entry[0])
        return replace(self, entries=tuple(ranked[: self.num_beams]))


class _Beam(NamedTuple):
    tokens: list[int]
    score: float
    #: Tracks whether the tokens have reached a stop.
    row: Row
    #: The index of the beam that this one extends, among its prompt's beams of the step before.
    parent: int = 0


class _Search(NamedTuple):
    """The state of the search for one prompt."""

    beams: list[_Beam]
    finished: FinishedBeams[list[int]]
    is_done: bool = False


class BeamSearch(Strategy[Decoder, None]):
    """Searches for each prompt's best continuation, by summed log-probability over length ** `length_penalty`.

    The steps yield nothing, because the best beam is known only at the end. Then read `best_tokens`.
    """

    def __init__(
        self, options: GenerationOptions, stops: StopCriteria, rows: list[Row], max_steps: int, pad_token: int
    ) -> None:
        self._options = options
        self._processors = Processors(options.logits_processors, pad_token)
        self._may_ban_all = options.may_ban_all
        self._stops = stops
        self._steps_left = max_steps
        self._searches = [_Search([_Beam([], 0.0, row)], FinishedBeams(options.num_beams)) for row in rows]

    @property
    def is_done(self) -> bool:
        return self._steps_left == 0 or all(search.is_done for search in self._searches)

    def best_tokens(self) -> list[list[int]]:
        """Return the new tokens of each prompt's best `num_return_sequences` beams, best first.

        If the options allow fewer sequences than that, the last one is repeated.
        """
        count, best = self._options.num_return_sequences, []
        for search in self._searches:
            sequences = search.finished.sequences or [[]]
            best += (sequences + sequences[-1:] * count)[:count]
        return best

    def step(self, decoder: Decoder) -> None:
        log_probs = process_logits(decoder.logits().log_softmax(-1), decoder, self._options, self._stops)
        if self._may_ban_all:
            rows = [beam.row for search in self._searches for beam in search.beams]
            copies = self._options.num_beams // len(self._searches[0].beams)
            log_probs = self._processors.apply(log_probs, decoder, rows, copies)
        scores = [[beam.score for beam in search.beams] for search in self._searches]
        endings = max(1, len(self._stops.sequences) + len(self._stops.strings))
        candidates = best_candidates(log_probs, scores, self._options.num_beams, endings, decoder)
        self._steps_left -= 1
        self._searches = [self._advance(*pair) for pair in zip(self._searches, candidates, strict=True)]
        if self.is_done:
            return
        parents, tokens = [], []
        for prompt, search in enumerate(self._searches):
            first_row = prompt * len(scores[prompt])
            parents += [first_row + beam.parent for beam in search.beams]
            tokens += [beam.tokens[-1] for beam in search.beams]
        decoder.reorder(parents)
        decoder.append(send_values(tokens, log_probs))

    def snapshot(self) -> tuple[list[_Search], int, Callable[[], None]]:
        return self._searches, self._steps_left, self._processors.snapshot()

    def restore(self, snapshot: tuple[list[_Search], int, Callable[[], None]]) -> None:
        self._searches, self._steps_left, restore_processors = snapshot
        restore_processors()

    def _advance(self, search: _Search, candidates: list[Candidate]) -> _Search:
        """Return the state of one prompt's search after a step. The state before stays as it is."""
        num_beams, is_last_step = self._options.num_beams, self._steps_left == 0
        if self._may_ban_all:
            allowed = [candidate for candidate in candidates if candidate.score != -math.inf]
            if not search.is_done and (allowed or not search.finished.entries):
                check_some_token_is_left([candidates[0].score])
            candidates = allowed  # a grammar cannot follow a token that it has banned
        extended = (_extend(search.beams[candidate.parent], candidate) for candidate in candidates)
        running, ended = split_candidates(extended, num_beams, lambda beam: beam.row.done or is_last_step)
        finished = search.finished
        for beam in ended:
            if not search.is_done and beam.score > -torch.inf:
                finished = finished.adding(self._normalised_score(beam), beam.tokens)
        is_done = search.is_done or not running or self._is_settled(finished, running[0])
        filler = _Beam([0], -torch.inf, search.beams[0].row)  # keeps the batch rectangular
        return _Search(running + [filler] * (num_beams - len(running)), finished, is_done)

    def _is_settled(self, finished: FinishedBeams[list[int]], best: _Beam) -> bool:
        """Whether a prompt's search may end, given the `best` beam that is still running."""
        options = self._options
        if options.early_stopping is True:
            return finished.is_full
        length = len(best.tokens)
        if options.early_stopping == "never" and options.length_penalty > 0:  # it scores best at the greatest length
            length += self._steps_left
        return finished.outscore(best.score / length**options.length_penalty)

    def _normalised_score(self, beam: _Beam) -> float:
        return float(beam.score / len(beam.tokens) ** self._options.length_penalty)


def _extend(beam: _Beam, candidate: Candidate) -> _Beam:
    row = copy.copy(beam.row)
    row.push(candidate.token)
    return _Beam([*beam.tokens, candidate.token], candidate.score, row, candidate.parent)
