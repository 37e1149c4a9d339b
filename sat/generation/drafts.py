"""Speculative decoding: guesses at the next tokens, which the model checks in one pass.

Every token is still chosen from the model's own logits, with its own random numbers. A right guess only means that the
logits after it are there already. So a draft changes the speed and never the result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from sat.generation.decoder import Decoder
from sat.generation.protocol import Prediction
from sat.generation.verification import cache_advice, fault_of
from sat.ops.kv_cache import KVCache, Snapshot

#: Picks the token [batch] that follows a decoder's, from these logits.
Choice = Callable[[torch.Tensor, Decoder], torch.Tensor]
#: Up to so many guesses [batch, count] at what follows a decoder's tokens.
Drafter = Callable[["Speculation", int, Choice], torch.Tensor]

#: The runs of tokens that are looked up, longest first.
_RUNS = (3, 2)


class Speculation(Decoder):
    def __init__(self, *args: Any, drafter: Drafter, count: int, **options: Any) -> None:
        super().__init__(*args, **options)
        self._drafter, self._count = drafter, count
        #: The prediction after the tokens so far, then after each guess.
        self._ahead: list[Prediction] = []
        self._before_guesses: Snapshot | None = None
        #: The size of the vocabulary, once a step has shown it.
        self.width = 0
        self.done = torch.zeros_like(self._tokens[:, 0], dtype=torch.bool)

    @torch.no_grad()
    def look_ahead(self, choose: Choice) -> None:
        """Call before `logits`."""
        cache, room = self._cache, min(self._count, self._tokens.size(1) - self.length - 1)
        if cache is None or self._ahead or room < 1 or cache.length <= self.prompt_length:
            return
        if self.length - cache.length > 2 * self._count + 1:
            return  # a cache that keeps going back to its snapshot catches up in a plain step
        guesses = self._drafter(self, room, choose)
        if count := guesses.size(1):
            self._shortcuts["the draft"] = "Let each hook treat every position of a pass alike."
            self._tokens[:, self.length : self.length + count] = guesses
            self._before_guesses = cache.snapshot()
            with self._turns.together():
                logits, outputs = self._pass(cache, self.length + count, count + 1)
            self._ahead = list(zip(logits.split(1, 1), outputs.split(1, 1), strict=True))

    def append(self, tokens: torch.Tensor) -> None:
        is_right = len(self._ahead) > 1 and bool(((tokens == self._tokens[:, self.length]) | self.done).all())
        self._ahead = self._ahead[1:] if is_right else []
        if is_right:  # but maybe not in the finished rows
            self._wanted = ~self.done
        elif self._cache is not None:
            _go_back(self._cache, self.length, self._before_guesses)
        super().append(tokens)

    def retire(self, done: Sequence[bool]) -> None:
        self.done = self.done.new_tensor(done)
        if not self._ahead:  # dropping rows would void the snapshot
            super().retire(done)

    def _step(self, cache: KVCache) -> Prediction:
        prediction = self._ahead[0] if self._ahead else super()._step(cache)
        self.width = prediction[0].size(-1)
        return prediction

    def _give_up_shortcuts(self) -> None:
        super()._give_up_shortcuts()
        self._count, self._ahead, self._before_guesses = 0, [], None


def _go_back(cache: KVCache, length: int, snapshot: Snapshot | None) -> None:
    """Forget the positions from `length` on. A `layer_state` cannot be cut, so it goes back further, to `snapshot`."""
    length = min(length, cache.length)
    if cache.can_truncate(length):
        cache.truncate(length)
    elif snapshot is not None and snapshot.length <= length:
        cache.restore(snapshot)
    else:
        cache.truncate(0)


def from_prompt(sources: Sequence[list[int]]) -> Drafter:
    """Guess what followed the latest tokens when they last came up, in the text so far or in each row's source."""

    def guess(decoder: Speculation, count: int, _: Choice) -> torch.Tensor:
        rows = zip(sources, decoder.tokens.tolist(), decoder.done.tolist(), strict=True)
        found = [[0] * count if done else continuation(source + row, count) for source, row, done in rows]
        guesses = decoder.tokens.new_tensor([row[: min(map(len, found))] for row in found])
        return guesses.clamp_(max=decoder.width - 1)

    return guess


def continuation(tokens: list[int], count: int) -> list[int]:
    for size in _RUNS:
        last = tokens[-size:]
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - 1] == last[-1] and tokens[end - size : end] == last:
                return (tokens[end : end + count] * count)[:count]  # a loop goes on past the end
    return []


class ModelDraft(Decoder):
    """Guesses with a smaller model. It draws the random numbers that the main one will, and so mostly agrees."""

    _before_guesses: Snapshot | None = None

    def __call__(self, main: Speculation, count: int, choose: Choice) -> torch.Tensor:
        model = self.model
        tokens = main.tokens if model.vocab_size is None else main.tokens.clamp(max=model.vocab_size - 1)
        count = min(count, (model.config.max_sequence_length or main.length + count) - main.length)
        if count < 1:
            return tokens[:, :0]
        if self._cache is not None:
            agreed = (self._tokens[:, : main.length - 1] == tokens[:, :-1]) | main.done[:, None]
            _go_back(self._cache, int(agreed.all(0).cumprod(0).sum()), self._before_guesses)
        self._tokens[:, : main.length], self.length = tokens, main.length
        for guess in range(count):
            logits = self._guessing_logits()
            if guess == 0 and self._cache is not None:
                self._before_guesses = self._cache.snapshot()
            self.append(choose(F.pad(logits, (0, main.width - logits.size(-1)), value=-torch.inf), self))
        return main.model.group.broadcast(self._tokens[:, main.length : self.length].contiguous())

    def _guessing_logits(self) -> torch.Tensor:
        """A draft's undeclared hooks are not verified, since a wrong guess only costs time. But they may fail."""
        try:
            return self.logits()
        except Exception as error:
            if not self.needs_verifying:
                raise
            self._drop_cache(cache_advice(f"of the draft {fault_of(error)}", self.model.undeclared))
            return self.logits()
