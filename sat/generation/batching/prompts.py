"""Reads prompts into caches a chunk at a time, each from where an earlier prompt has left off."""

from typing import Any

import numpy as np
import torch

from sat.generation.batching.prefixes import Prefix, PrefixCache, best_prefix, common_length
from sat.generation.language_model import LanguageModel, Prediction
from sat.generation.results import TokenLogprob, score_tokens, token_logprobs
from sat.generation.rollback import pass_lock
from sat.generation.verification import check_maxima
from sat.ops.kv_cache import KVCache
from sat.ops.precision import at_least_fp32
from sat.transfers import send, to_lists

#: A shared beginning of fewer tokens is not worth a wait or a pass of its own.
_MIN_SHARED_TOKENS = 16
#: Log-probabilities are computed for this many positions at a time.
_SCORED_AT_ONCE = 128


class Prompt:
    """One prompt on its way through the model. `keywords` go to the hooks.

    With `top`, it also gets the log-probability of each token but the first, and of that many likeliest ones.
    """

    def __init__(self, ids: list[int], keywords: dict[str, Any], top: int | None = None) -> None:
        self.tokens, self.keywords, self.top = np.array(ids, dtype=np.int64), keywords, top
        #: None until its first chunk is read.
        self.cache: KVCache | None = None
        #: The number of tokens that were taken from another prompt's cache.
        self.reused_length = 0
        self.logprobs: list[TokenLogprob] = []
        #: Once all is read, the prediction after the last token.
        self.prediction: Prediction | None = None

    @property
    def position(self) -> int:
        return 0 if self.cache is None else self.cache.length

    @property
    def reusable_tokens(self) -> np.ndarray:
        """The tokens for which another prompt's cache would do. The logits of the others are needed."""
        if self.keywords or self.top is not None:
            return self.tokens[:0]
        return self.tokens[:-1]

    def run(self, model: LanguageModel, end: int) -> None:
        """Run the tokens up to `end`. Without a cache, those are all from the first on."""
        start = self.position
        tokens = send(torch.from_numpy(self.tokens[start : end + 1].copy()), model.device)
        count = 1 if self.top is None else end - start
        with torch.no_grad(), pass_lock(model.hook_owners).shared():
            logits, outputs = model.predict(tokens[None, : end - start], None, self.cache, self.keywords, count)
        # A NaN spreads to the earlier positions of its pass, so no other prompt may take over this cache.
        check_maxima(logits.amax(-1)[0].tolist(), end)
        if self.top is not None:
            for first in range(0, len(tokens) - 1, _SCORED_AT_ONCE):
                targets = tokens[1:][first : first + _SCORED_AT_ONCE]
                scores = score_tokens(at_least_fp32(logits[0, first : first + len(targets)]), targets, self.top)
                on_host, *values = to_lists(targets, *scores)
                self.logprobs += token_logprobs(on_host, values)
        if end == len(self.tokens):
            self.prediction = logits[:, -1:].clone(), outputs[:, -1:].clone()


class PromptReader:
    """Decides which of a model's `prompts` to read next, and from where."""

    def __init__(self, model: LanguageModel, prefixes: PrefixCache) -> None:
        self._model, self._prefixes = model, prefixes
        #: Those that are not read to their end, the oldest first.
        self.prompts: list[Prompt] = []
        self._favours_oldest = False

    def choose(self) -> Prompt:
        """Return by turns the prompt with the least left to read and the oldest, so that neither kind waits long."""
        ready = [prompt for prompt in self.prompts if not self._should_wait(prompt)]
        self._favours_oldest = not self._favours_oldest
        if self._favours_oldest:
            return ready[0]
        return min(ready, key=lambda prompt: len(prompt.tokens) - prompt.position)

    def read(self, prompt: Prompt, most: int) -> int:
        """Read up to `most` further tokens of a prompt, and return how many that were."""
        if prompt.cache is None:
            prompt.cache = self._first_cache(prompt)
        start, branch = prompt.position, self._next_branch(prompt)
        end = min(start + most, branch)
        prompt.run(self._model, end)
        if self._is_shared(prompt):
            if end == len(prompt.tokens):
                self._prefixes.add(Prefix(self._model, prompt.tokens, prompt.cache))
            elif end == branch:
                self._prefixes.add(Prefix(self._model, prompt.tokens, prompt.cache.copy(end, end)))
        return end - start

    def _is_shared(self, prompt: Prompt) -> bool:
        """Whether other prompts may use this one's cache. With keywords it depends on more than the tokens."""
        return self._prefixes.max_bytes > 0 and not prompt.keywords

    def _sources(self) -> list[Prefix]:
        """Return the stored prefixes, and the prompts that are under way as far as they have come."""
        sources = self._prefixes.of(self._model)
        for prompt in self.prompts:
            if prompt.cache is not None and self._is_shared(prompt):
                sources.append(Prefix(self._model, prompt.tokens, prompt.cache))
        return sources

    def _first_cache(self, prompt: Prompt) -> KVCache:
        prefix, prompt.reused_length = best_prefix(self._sources(), prompt.reusable_tokens)
        if prefix is None:
            return KVCache(len(prompt.tokens))
        self._prefixes.touch(prefix)
        return prefix.cache.copy(prompt.reused_length, len(prompt.tokens))

    def _should_wait(self, prompt: Prompt) -> bool:
        """Whether a prompt that is under way has yet to read a beginning that this one shares."""
        if prompt.cache is not None:
            return False
        for other in self.prompts:
            if other.cache is not None and self._is_shared(other):
                shared = common_length(other.tokens, prompt.reusable_tokens)
                if shared > other.position and shared >= other.reused_length + _MIN_SHARED_TOKENS:
                    return True
        return False

    def _next_branch(self, prompt: Prompt) -> int:
        """Return the next position at which another prompt parts from this one, or else its length.

        A copy of the cache is kept there, since one with `layer_state` could not be wound back to it later.
        """
        if not self._is_shared(prompt) or prompt.top is not None:
            return len(prompt.tokens)
        others = [other.reusable_tokens for other in self.prompts if other.cache is None]
        others += [prefix.tokens[:-1] for prefix in self._prefixes.of(self._model)]
        lowest = max(prompt.position + 1, prompt.reused_length + _MIN_SHARED_TOKENS)
        lengths = [common_length(prompt.tokens, other) for other in others]
        return min((length for length in lengths if length >= lowest), default=len(prompt.tokens))
