"""The two decoding loops: one token a row, and beam search."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch

from sat.generation.decoder import Decoder
from sat.generation.drafts import Speculation
from sat.generation.options import GenerationOptions
from sat.generation.rows import Row, Stops
from sat.generation.sampling import penalize_repetition, sample


def choose_tokens(
    decoder: Decoder, options: GenerationOptions, stops: Stops, steps: int, generator: torch.Generator | None
) -> Iterator[list[int]]:
    """Yield each step's token for every row, greedy or sampled."""
    model = decoder.model

    def choose(logits: torch.Tensor, after: Decoder, source: torch.Generator | None) -> torch.Tensor:
        logits = _constrained(logits, after, options, stops)
        if options.samples:
            return sample(logits, options.temperature, options.top_k, options.top_p, source)
        return logits.argmax(-1)

    for _ in range(steps):
        if isinstance(decoder, Speculation):
            twin = generator and torch.Generator(model.device).set_state(generator.get_state())
            decoder.look_ahead(partial(choose, source=twin))
        # Ranks that chose differently would compute garbage together.
        tokens = model.group.broadcast(choose(decoder.logits(), decoder, generator))
        decoder.append(tokens)
        yield tokens.tolist()


def search_beams(
    decoder: Decoder, options: GenerationOptions, stops: Stops, steps: int, rows: list[Row]
) -> list[list[int]]:
    """The best new tokens for each prompt, by summed log-probability over length ** `length_penalty`."""
    width = options.num_beams
    searches = [_Search(width, options.length_penalty, [_Beam([], 0.0, row)]) for row in rows]
    for step in range(steps):
        log_probs = _constrained(decoder.logits().log_softmax(-1), decoder, options, stops)
        scores = log_probs.new_tensor([beam.score for search in searches for beam in search.beams])
        totals = (log_probs + scores[:, None]).view(len(searches), -1)
        # Enough candidates that `width` go on even if every beam's best choices all stop.
        best = totals.topk(min(totals.size(1), width * (1 + max(1, len(stops.sequences) + len(stops.strings)))))
        values, indices = (decoder.model.group.broadcast(part).tolist() for part in best)
        parents, tokens, before = [], [], len(searches[0].beams)
        for i, search in enumerate(searches):
            candidates = [
                (value, *divmod(at, log_probs.size(1))) for value, at in zip(values[i], indices[i], strict=True)
            ]
            parents += [i * before + parent for parent in search.advance(candidates, last=step == steps - 1)]
            tokens += [beam.tokens[-1] for beam in search.beams]
        if all(search.done for search in searches):
            break
        decoder.reorder(torch.tensor(parents, device=log_probs.device))
        decoder.append(torch.tensor(tokens, device=log_probs.device))
    return [search.finished[0][1] if search.finished else [] for search in searches]


def _constrained(scores: torch.Tensor, decoder: Decoder, options: GenerationOptions, stops: Stops) -> torch.Tensor:
    scores = penalize_repetition(scores, decoder.tokens, decoder.real, options.repetition_penalty)
    if decoder.length - decoder.prompt_length < options.min_new_tokens:
        banned = [token for token in stops.tokens if 0 <= token < scores.size(-1)]
        scores = scores.index_fill(-1, torch.tensor(banned, dtype=torch.long, device=scores.device), -torch.inf)
    return scores


@dataclass
class _Beam:
    tokens: list[int]
    score: float
    row: Row


@dataclass
class _Search:
    """The beams of one prompt."""

    width: int
    length_penalty: float
    beams: list[_Beam]
    finished: list[tuple[float, list[int]]] = field(default_factory=list)
    done: bool = False

    def advance(self, candidates: list[tuple[float, int, int]], last: bool) -> list[int]:
        """Take (score, beam, token) triples, best first. Returns the parent of each new beam."""
        beams, parents = [], []
        for place, (score, parent, token) in enumerate(candidates):
            old = self.beams[parent]
            beam = _Beam([*old.tokens, token], score, copy.copy(old.row))
            beam.row.push(token)
            if not (beam.row.done or last):
                beams.append(beam)
                parents.append(parent)
            elif place < self.width and not self.done and score > -torch.inf:
                self.finished.append((self._normalised(beam), beam.tokens))
            if len(beams) == self.width:
                break
        self.finished = sorted(self.finished, key=lambda pair: -pair[0])[: self.width]
        outclassed = (
            bool(beams) and len(self.finished) == self.width and self._normalised(beams[0]) <= self.finished[-1][0]
        )
        self.done |= not beams or outclassed
        spare = self.width - len(beams)  # dead beams keep the batch rectangular
        self.beams = beams + [_Beam([0], -torch.inf, self.beams[0].row)] * spare
        return parents + [0] * spare

    def _normalised(self, beam: _Beam) -> float:
        return float(beam.score / len(beam.tokens) ** self.length_penalty)
