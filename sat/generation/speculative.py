"""Speculative decoding: a cheap drafter guesses the next few tokens, and the model checks them all in one pass.

Every token is still chosen from the model's own logits, with the same random numbers. A right guess only means that
the logits after it have been computed already. So a draft changes the speed and never the result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.generation.decoder import Decoder
from sat.generation.language_model import Prediction
from sat.generation.sampling import Sampler
from sat.generation.verification import cache_advice, describe_fault
from sat.ops.kv_cache import KVCache, Snapshot

#: `drafter(decoder, count)` returns guesses [batch, at most count] at what follows the decoder's tokens.
Drafter = Callable[["SpeculativeDecoder", int], Tensor]

#: The sizes of the n-grams that prompt lookup searches for, longest first.
_NGRAM_SIZES = (3, 2)


class SpeculativeDecoder(Decoder):
    """A `Decoder` that runs up to `draft_tokens` guesses of a `drafter` in the same pass as the last token.

    While the tokens that are appended equal the guesses, `logits` answers from that pass without running the model.
    """

    def __init__(self, *args: Any, drafter: Drafter, draft_tokens: int, **options: Any) -> None:
        super().__init__(*args, **options)
        self._drafter = drafter
        self._draft_tokens = draft_tokens
        #: The prediction after the tokens so far, and then the one after each guess.
        self._predictions: list[Prediction] = []
        self._before_guesses: Snapshot | None = None
        #: The width of the model's logits, known after the first step.
        self.vocab_size = 0
        #: [batch]: the rows that have finished, whose guesses need not be right.
        self.done = torch.zeros_like(self._tokens[:, 0], dtype=torch.bool)

    def logits(self) -> Tensor:
        if self._cache is not None and not self._predictions:
            self._run_guesses(self._cache)
        logits = super().logits()
        self.vocab_size = logits.size(-1)
        return logits

    def append(self, tokens: Tensor) -> None:
        was_guessed = len(self._predictions) > 1 and bool(((tokens == self._tokens[:, self.length]) | self.done).all())
        if was_guessed:
            self._predictions = self._predictions[1:]
            self._unfinished = ~self.done  # a finished row's guess may have been wrong
        else:
            self._predictions = []
            if self._cache is not None:
                _rewind(self._cache, self.length, self._before_guesses)
        super().append(tokens)

    def mark_finished(self, done: Sequence[bool]) -> None:
        self.done = self.done.new_tensor(done)
        if not self._predictions:  # dropping rows would invalidate the cache's snapshot
            super().mark_finished(done)

    @torch.no_grad()
    def _run_guesses(self, cache: KVCache) -> None:
        """Ask the drafter for guesses, and compute the predictions before and after each of them."""
        room = min(self._draft_tokens, self._tokens.size(1) - self.length - 1)
        if room < 1 or cache.length <= self.prompt_length or self._is_stale(cache, self.length + room):
            return
        if self.length - cache.length > 2 * self._draft_tokens + 1:
            return  # a cache that keeps going back to its snapshot catches up in an ordinary step
        guesses = self._drafter(self, room)
        count = guesses.size(1)
        if count == 0:
            return
        self._shortcuts["the draft"] = "Let each hook treat every position of a pass alike."
        self._tokens[:, self.length : self.length + count] = guesses
        self._before_guesses = cache.snapshot()
        with self.lock.shared():
            logits, outputs = self._forward(cache, self.length + count, count + 1)
        self._predictions = list(zip(logits.split(1, 1), outputs.split(1, 1), strict=True))

    def _step(self, cache: KVCache) -> Prediction:
        return self._predictions[0] if self._predictions else super()._step(cache)

    def _give_up_shortcuts(self) -> None:
        super()._give_up_shortcuts()
        self._draft_tokens, self._predictions, self._before_guesses = 0, [], None


def _rewind(cache: KVCache, length: int, snapshot: Snapshot | None) -> None:
    """Remove the positions from `length` on. A cache that cannot be truncated goes back further, to `snapshot`."""
    length = min(length, cache.length)
    if cache.can_truncate(length):
        cache.truncate(length)
    elif snapshot is not None and snapshot.length <= length:
        cache.restore(snapshot)
    else:
        cache.truncate(0)


def prompt_lookup(sources: Sequence[list[int]]) -> Drafter:
    """Return a drafter that guesses what followed a row's last tokens when they last appeared in its text.

    Each row's entry in `sources` is searched too. For an encoder-decoder, that is the encoder's input.
    """

    def guess(decoder: SpeculativeDecoder, count: int) -> Tensor:
        guesses = []
        for source, tokens, done in zip(sources, decoder.tokens.tolist(), decoder.done.tolist(), strict=True):
            guesses.append([0] * count if done else continuation(source + tokens, count))
        shortest = min(map(len, guesses))
        return decoder.tokens.new_tensor([row[:shortest] for row in guesses]).clamp_(max=decoder.vocab_size - 1)

    return guess


def continuation(tokens: list[int], count: int) -> list[int]:
    """Return the `count` tokens that followed the latest earlier occurrence of the last n-gram, or [] if it is new."""
    for size in _NGRAM_SIZES:
        ngram = tokens[-size:]
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - 1] == ngram[-1] and tokens[end - size : end] == ngram:
                return (tokens[end : end + count] * count)[:count]  # a text that loops is guessed to go on looping
    return []


class DraftModel(Decoder):
    """A drafter that guesses by decoding with a smaller model.

    It draws the same random numbers as the main model's `sampler` will, so that even sampled tokens mostly agree.
    """

    def __init__(self, *args: Any, sampler: Sampler, **options: Any) -> None:
        super().__init__(*args, **options)
        self._sampler = sampler
        self._before_guesses: Snapshot | None = None

    def __call__(self, main: SpeculativeDecoder, count: int) -> Tensor:
        tokens = main.tokens
        if self.model.vocab_size is not None:
            tokens = tokens.clamp(max=self.model.vocab_size - 1)
        if self.model.config.max_sequence_length:
            count = min(count, self.model.config.max_sequence_length - main.length)
        if count < 1:
            return tokens[:, :0]
        if self._cache is not None:  # keep the cache up to the first of the last guesses that was wrong
            agrees = (self._tokens[:, : main.length - 1] == tokens[:, :-1]) | main.done[:, None]
            _rewind(self._cache, int(agrees.all(0).cumprod(0).sum()), self._before_guesses)
        self._tokens[:, : main.length] = tokens
        self.length = main.length
        sampler = self._sampler.fork()
        for guess in range(count):
            logits = self._draft_logits()
            if guess == 0 and self._cache is not None:
                self._before_guesses = self._cache.snapshot()
            logits = F.pad(logits, (0, main.vocab_size - logits.size(-1)), value=-torch.inf)
            self.append(sampler.choose(logits, self))
        return main.model.group.broadcast(self._tokens[:, main.length : self.length].contiguous())

    def _draft_logits(self) -> Tensor:
        """Return the draft's logits, and go on without its cache if an undeclared hook fails with it.

        The draft's steps are not verified, since a wrong guess only costs time.
        """
        try:
            return self.logits()
        except Exception as error:
            if not self.needs_verifying:
                raise
            self._drop_cache(cache_advice(f"of the draft {describe_fault(error)}", self.model.undeclared))
            return self.logits()
