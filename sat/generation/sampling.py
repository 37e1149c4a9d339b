"""Greedy decoding and sampling: the filters on logits, and the strategies that add one token to each row."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sat.errors import InputError
from sat.generation.decoder import Decoder
from sat.generation.loop import Strategy
from sat.generation.options import GenerationOptions
from sat.generation.processors import Processors, check_some_token_is_left
from sat.generation.results import Delta, score_tokens, token_logprobs
from sat.generation.stopping import Row, StopCriteria, push_tokens
from sat.generation.verification import suits_numpy
from sat.mpu.groups import Group
from sat.transfers import send_values


def penalize_repetition(logits: Tensor, tokens: Tensor, real: Tensor | None, penalty: float) -> Tensor:
    """Lower the `logits` [batch, vocabulary] of the ids in `tokens` [batch, length], except where `real` is false.

    A positive logit is divided by `penalty`, and a negative one is multiplied by it.
    """
    if penalty == 1:
        return logits
    spare = logits.size(-1)  # a further column, which takes the ids that do not count
    logits, ids = F.pad(logits, (0, 1)), tokens.long().clamp(max=spare)
    if real is not None:
        ids = ids.masked_fill(~real, spare)
    seen = logits.gather(1, ids)
    return logits.scatter_(1, ids, torch.where(seen < 0, seen * penalty, seen / penalty))[:, :spare]


def penalize_counts(logits: Tensor, tokens: Tensor, presence: float, frequency: float) -> Tensor:
    """Lower the `logits` [batch, vocabulary] of the ids in `tokens` [batch, length], as OpenAI's penalties do.

    An id loses `presence` once, and `frequency` for each time that it appears.
    """
    if tokens.size(1) == 0:
        return logits
    lowered = logits.scatter(1, tokens, logits.gather(1, tokens) - presence)
    counts = torch.zeros_like(logits).scatter_add_(1, tokens, logits.new_ones(tokens.shape))
    return lowered.sub_(counts, alpha=frequency)


def add_bias(logits: Tensor, bias: Mapping[int, float]) -> Tensor:
    """Add to each row of `logits` [batch, vocabulary] the `bias` of each id."""
    check_bias_ids(bias, logits.size(-1))
    values = send_values(list(bias.values()), logits, logits.dtype)
    return logits.index_add(1, send_values(list(bias), logits), values.expand(len(logits), -1))


def check_bias_ids(bias: Mapping[int, float], vocab_size: int) -> None:
    if max(bias) >= vocab_size:
        raise InputError(f"logit_bias has the id {max(bias)}, but the vocabulary has {vocab_size} tokens.")


def ban_repeated_ngrams(logits: Tensor, tokens: Tensor, real: Tensor | None, size: int) -> Tensor:
    """Set to -inf the `logits` [batch, vocabulary] of the ids that would repeat `size` of `tokens` [batch, length]."""
    length = tokens.size(1)
    if not 0 < size <= length:
        return logits
    ngrams = tokens.unfold(1, size, 1)
    repeats = (ngrams[..., :-1] == tokens[:, None, length - size + 1 :]).all(-1)
    if real is not None:
        repeats &= real.unfold(1, size, 1).all(-1)
    spare = logits.size(-1)
    banned = ngrams[..., -1].clamp(max=spare).masked_fill(~repeats, spare)
    return F.pad(logits, (0, 1)).scatter_(1, banned, -torch.inf)[:, :spare]


def force_tokens(logits: Tensor, tokens: int | tuple[int, ...]) -> Tensor:
    """Return logits like `logits` [batch, vocabulary] that are 0 for `tokens`, and -inf for all others."""
    allowed = [tokens] if isinstance(tokens, int) else list(tokens)
    if not 0 <= min(allowed) <= max(allowed) < logits.size(-1):
        raise InputError(f"Cannot force the token {tokens}, since the vocabulary has {logits.size(-1)} tokens.")
    return torch.full_like(logits, -torch.inf).index_fill_(-1, send_values(allowed, logits), 0)


def keep_top_k(logits: Tensor, k: int | None) -> Tensor:
    """Set all but the `k` highest of `logits` [..., vocabulary] to -inf. None or 0 keeps all."""
    if not k or k >= logits.size(-1):
        return logits
    values, indices = logits.topk(k)
    return torch.full_like(logits, -torch.inf).scatter_(-1, indices, values)


def keep_top_p(logits: Tensor, p: float | None) -> Tensor:
    """Keep the fewest most likely tokens whose probabilities add up to `p`, and set the other logits to -inf.

    Of tokens that tie at the edge, those with the lower ids stay.
    """
    if not p or p >= 1:
        return logits
    if suits_numpy(logits):
        return torch.from_numpy(np.stack([_top_p_of_row(row, p) for row in logits.flatten(0, -2).numpy()])).view_as(
            logits
        )
    ordered, indices = logits.sort(descending=True, stable=True)
    beyond = _is_beyond(ordered, p)
    return logits.masked_fill(beyond.scatter(-1, indices, beyond), -torch.inf)


def keep_min_p(logits: Tensor, p: float | None) -> Tensor:
    """Set to -inf the `logits` [..., vocabulary] of tokens that are less than `p` times as likely as the best."""
    if not p:
        return logits
    return logits.masked_fill(logits < logits.amax(-1, keepdim=True) + math.log(p), -torch.inf)


def _is_beyond(ordered: Tensor, p: float) -> Tensor:
    """For logits in falling order, return whether the probabilities before each one already add up to `p`."""
    probabilities = ordered.softmax(-1)
    return probabilities.cumsum(-1) - probabilities >= p


def _top_p_of_row(row: np.ndarray, p: float) -> np.ndarray:
    """Do `keep_top_p` by sorting only the values, to find the lowest that stays."""
    ordered = -np.sort(-row)
    count = len(row) - np.count_nonzero(_is_beyond(torch.from_numpy(ordered), p).numpy())
    lowest = ordered[count - 1]
    result = np.where(row < lowest, row.dtype.type(-np.inf), row)
    ties_kept = np.count_nonzero(ordered[:count] == lowest)
    result[np.flatnonzero(row == lowest)[ties_kept:]] = -np.inf
    return result


def _argmax(x: Tensor) -> Tensor:
    return torch.from_numpy(x.numpy().argmax(-1)) if suits_numpy(x) else x.argmax(-1)


def sample(
    logits: Tensor,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    generator: torch.Generator | None,
    min_p: float | None = None,
) -> Tensor:
    """Draw a token [batch] from `logits` [batch, vocabulary], after the temperature, top-k, top-p and min-p."""
    scaled = (logits - logits.amax(-1, keepdim=True)).div_(max(temperature or 1.0, 1e-20))
    probabilities = keep_min_p(keep_top_p(keep_top_k(scaled, top_k), top_p), min_p).softmax(-1)
    if probabilities.is_cpu and bool(probabilities[..., 0].isnan().any()):
        raise InputError("No token can be sampled: a logit is not finite, or the options have banned every token.")
    # This draws what torch.multinomial would. Its checks take three more passes, and on a GPU a NaN ends the process.
    return _argmax(probabilities / _exponential_like(probabilities, generator))


def _exponential_like(x: Tensor, generator: torch.Generator | None) -> Tensor:
    """Return what `exponential_` would draw. On a CPU that takes its logarithms one by one, and three times as long."""
    noise = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if not x.is_cpu:
        return noise.exponential_(generator=generator)
    for part in noise.view(-1).split(1 << 16):  # each stays in the processor's cache
        uniform = torch.empty_like(part, dtype=torch.float64).uniform_(generator=generator)
        part.copy_(uniform.neg_().log1p_().neg_())
    return noise


def process_logits(logits: Tensor, decoder: Decoder, options: GenerationOptions, stops: StopCriteria) -> Tensor:
    """Apply the options that penalise, ban or force tokens to a decoder's next `logits` [batch, vocabulary].

    Sampling, beam search and a draft model's guesses all pass their logits through here.
    """
    if options.logit_bias:
        logits = add_bias(logits, options.logit_bias)
    if options.repetition_penalty != 1:
        logits = penalize_repetition(logits, decoder.tokens, decoder.real, options.repetition_penalty)
    if options.presence_penalty or options.frequency_penalty:
        new_tokens = decoder.tokens[:, decoder.prompt_length :]
        logits = penalize_counts(logits, new_tokens, options.presence_penalty, options.frequency_penalty)
    if options.no_repeat_ngram_size:
        logits = ban_repeated_ngrams(logits, decoder.tokens, decoder.real, options.no_repeat_ngram_size)
    written = decoder.length - decoder.prompt_length
    if options.forced_eos_token_id not in (None, ()) and written + 1 == options.max_new_tokens:
        return force_tokens(logits, options.forced_eos_token_id)
    if options.forced_bos_token_id is not None and written == 0:
        return force_tokens(logits, options.forced_bos_token_id)
    if written < options.min_new_tokens:
        banned = [token for token in stops.tokens if 0 <= token < logits.size(-1)]
        logits = logits.index_fill(-1, send_values(banned, logits), -torch.inf)
    return logits


@dataclass(frozen=True)
class Sampler:
    """Picks a token for each row as the options of `generate` say. Without a `generator` it is greedy."""

    options: GenerationOptions
    stops: StopCriteria
    generator: torch.Generator | None

    def choose(self, logits: Tensor, decoder: Decoder) -> Tensor:
        """Return the tokens [batch] that follow those of `decoder`, from their `logits` [batch, vocabulary]."""
        return self.draw(process_logits(logits, decoder, self.options, self.stops))

    def draw(self, logits: Tensor) -> Tensor:
        """Return a token for each row of `logits` [batch, vocabulary] that have been processed already."""
        if self.generator is None:
            return _argmax(logits)
        options = self.options
        return sample(logits, options.temperature, options.top_k, options.top_p, self.generator, options.min_p)

    def fork(self) -> "Sampler":
        """Return a sampler that will draw the same random numbers as this one, without using them up."""
        if self.generator is None:
            return self
        return replace(self, generator=torch.Generator(self.generator.device).set_state(self.generator.get_state()))


class _Progress(NamedTuple):
    rows: list[Row]
    steps_left: int
    random_state: Tensor | None
    restore_processors: Callable[[], None]


class SamplingStrategy(Strategy[Decoder, list[Delta]]):
    """Adds the sampler's token to each row, until all `rows` have stopped or `max_steps` steps are taken."""

    def __init__(self, sampler: Sampler, rows: list[Row], max_steps: int, pad_token: int) -> None:
        self.rows = rows
        self._sampler = sampler
        self._steps_left = max_steps
        self._processors = Processors(sampler.options.logits_processors, pad_token)
        self._may_ban_all = sampler.options.may_ban_all

    @property
    def is_done(self) -> bool:
        return self._steps_left == 0

    def step(self, decoder: Decoder) -> list[Delta]:
        # Ranks that chose differently would compute garbage together.
        tokens, *scores = map(decoder.model.group.broadcast, self._choose(decoder.logits(), decoder))
        on_host, *values = decoder.read(tokens, *scores)
        if self._may_ban_all:
            check_some_token_is_left(values.pop(0))
        decoder.append(tokens)
        self._steps_left -= 1
        logprobs = token_logprobs(on_host, values) if values else None
        deltas = push_tokens(self.rows, on_host, self._steps_left == 0, logprobs)
        if all(delta.finish_reason for delta in deltas):
            self._steps_left = 0
        else:
            decoder.mark_finished([row.done for row in self.rows])
        return deltas

    def _choose(self, logits: Tensor, decoder: Decoder) -> list[Tensor]:
        """Return all that a step reads in its one host sync, from `logits` [rows, vocabulary].

        That is the next tokens [rows], then the highest processed logits [rows] if the options may ban every token,
        and then the tensors of `score_tokens` if they ask for log-probabilities.
        """
        sampler = self._sampler
        if self._may_ban_all:
            processed = process_logits(logits, decoder, sampler.options, sampler.stops)
            processed = self._processors.apply(processed, decoder, self.rows)
            maxima = processed.amax(-1)
            if maxima.is_cpu:
                check_some_token_is_left(maxima.tolist())
            chosen = [sampler.draw(processed), maxima]
        else:
            chosen = [sampler.choose(logits, decoder)]
        if sampler.options.logprobs is not None:
            chosen += score_tokens(logits, chosen[0], sampler.options.logprobs)
        return chosen

    def snapshot(self) -> _Progress:
        generator = self._sampler.generator
        random_state = None if generator is None else generator.get_state()
        rows = [copy.copy(row) for row in self.rows]
        return _Progress(rows, self._steps_left, random_state, self._processors.snapshot())

    def restore(self, snapshot: _Progress) -> None:
        self.rows, self._steps_left = [copy.copy(row) for row in snapshot.rows], snapshot.steps_left
        if self._sampler.generator is not None and snapshot.random_state is not None:
            self._sampler.generator.set_state(snapshot.random_state)
        snapshot.restore_processors()


class CallbackStrategy(Strategy[Decoder, tuple[Tensor, ...]]):
    """Adds the tokens that a function picks, until each row has one of `stop_tokens` or `max_steps` steps are taken.

    `choose(logits, step)` returns the tokens [batch], followed by anything else to keep of that step, such as their
    log-probabilities. Its result must depend only on its arguments, since a step may be taken again. If the ranks of
    a `lockstep` group must all run every pass, as under ZeRO-3, each goes on until the rows of all have stopped.
    """

    def __init__(
        self,
        choose: Callable[[Tensor, int], tuple[Tensor, ...]],
        stop_tokens: Sequence[int],
        max_steps: int,
        lockstep: Group | None = None,
    ) -> None:
        self._choose = choose
        self._stop_tokens = tuple(stop_tokens)
        self._max_steps = max_steps
        self._lockstep = lockstep
        self._step = 0
        self._stopped_rows: frozenset[int] = frozenset()
        self._have_all_stopped = False

    @property
    def is_done(self) -> bool:
        return self._have_all_stopped or self._step == self._max_steps

    def step(self, decoder: Decoder) -> tuple[Tensor, ...]:
        tokens, *kept = self._choose(decoder.logits(), self._step)
        tokens = decoder.model.group.broadcast(tokens)
        decoder.append(tokens)
        self._step += 1
        # Counted on the device, so that the ranks' total is read together with the tokens.
        goes_on = send_values([row not in self._stopped_rows for row in range(len(tokens))], tokens, torch.bool)
        running = (goes_on & (tokens[:, None] != send_values(self._stop_tokens, tokens)).all(1)).sum()
        if self._lockstep is not None:
            running = self._lockstep.all_reduce(running)
        chosen, count = decoder.read(tokens, running)
        self._stopped_rows |= {row for row, token in enumerate(chosen) if token in self._stop_tokens}
        self._have_all_stopped = count == 0
        if not self.is_done:
            decoder.mark_finished([row in self._stopped_rows for row in range(len(tokens))])
        return tokens, *kept

    def snapshot(self) -> tuple[int, frozenset[int], bool]:
        return self._step, self._stopped_rows, self._have_all_stopped

    def restore(self, snapshot: tuple[int, frozenset[int], bool]) -> None:
        self._step, self._stopped_rows, self._have_all_stopped = snapshot
