"""Speculative decoding: guesses at the next tokens, which the model checks in one pass.

Every token is still chosen from the model's own logits, with its own random numbers. A right guess only means that the
logits after it are there already. So a draft changes the speed and never the result.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from sat.generation.decoder import Decoder
from sat.ops.kv_cache import KVCache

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
        #: The logits after the tokens so far, then after each guess.
        self._ahead: list[torch.Tensor] = []
        self._is_trusted, self.width = self.model.is_architecture_only, 0
        self.done = torch.zeros_like(self._tokens[:, 0], dtype=torch.bool)

    @torch.no_grad()
    def look_ahead(self, choose: Choice) -> None:
        """Call before `logits`. The first cached step is left alone, since it checks the hooks."""
        cache, room = self._cache, min(self._count, self._tokens.size(1) - self.length - 1)
        if cache is None or self._ahead or room < 1 or cache.length <= self.prompt_length:
            return
        guesses = self._drafter(self, room, choose)
        if count := guesses.size(1):
            self._tokens[:, self.length : self.length + count] = guesses
            together = partial(self._pass, cache, self.length + count, count + 1)
            advice = "It must treat every position alike."
            self._is_trusted = self._is_trusted or self._is_right(together, cache, "the draft", advice)
            if self._is_trusted:
                self._ahead = list(together().unbind(1))
            else:
                self._count = 0

    def append(self, tokens: torch.Tensor) -> None:
        is_right = len(self._ahead) > 1 and bool(((tokens == self._tokens[:, self.length]) | self.done).all())
        self._ahead = self._ahead[1:] if is_right else []
        if self._cache is not None and not is_right:
            self._cache.truncate(self.length)
        super().append(tokens)

    def retire(self, done: Sequence[bool]) -> None:
        self.done = self.done.new_tensor(done)
        super().retire(done)

    def _step(self, cache: KVCache) -> torch.Tensor:
        logits = self._ahead[0] if self._ahead else super()._step(cache)
        self.width = logits.size(-1)
        return logits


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

    def __call__(self, main: Speculation, count: int, choose: Choice) -> torch.Tensor:
        model = self.model
        tokens = main.tokens if model.vocab_size is None else main.tokens.clamp(max=model.vocab_size - 1)
        count = min(count, (model.config.max_sequence_length or main.length + count) - main.length)
        if count < 1:
            return tokens[:, :0]
        if self._cache is not None:
            agreed = (self._tokens[:, : main.length - 1] == tokens[:, :-1]) | main.done[:, None]
            self._cache.truncate(min(self._cache.length, int(agreed.all(0).cumprod(0).sum())))
        self._tokens[:, : main.length], self.length = tokens, main.length
        for _ in range(count):
            logits = self.logits()
            self.append(choose(F.pad(logits, (0, main.width - logits.size(-1)), value=-torch.inf), self))
        return main.model.group.broadcast(self._tokens[:, main.length : self.length].contiguous())
