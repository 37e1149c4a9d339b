"""The forward pass that many generation calls share, and the decoder through which each call takes its logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sat.errors import listing
from sat.generation.decoder import Decoder
from sat.generation.language_model import LanguageModel, Prediction
from sat.generation.rollback import pass_lock
from sat.generation.verification import MismatchError, describe_fault
from sat.ops.kv_cache import KVCache
from sat.ops.open_cache import OpenCache
from sat.transfers import send_values, with_bounds

#: The name of the batch among a decoder's shortcuts.
_BATCH = "the batch"


class BatchedDecoder(Decoder):
    """A `Decoder` that runs no pass while it `is_batched`: each step's prediction is given to it beforehand.

    All its rows have the same prompt. Once it leaves the batch it is an ordinary decoder, which first reads the text so
    far into a cache of its own. A hook that might treat a padded row differently is verified, as an undeclared one is.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.is_batched = self.is_cached
        # A request may be allowed the whole context and use little of it, so a cache of its own starts small.
        self._capacity = min(self._capacity, 2 * self.length + 64)
        if self._cache is not None:
            self._cache.capacity = self._capacity
        #: If a fault has made it leave the batch, a sentence that says which.
        self.reason_to_leave: str | None = None
        #: The rows that have not finished.
        self.running_rows = list(range(len(self.tokens)))
        self._given: Prediction | None = None
        #: Whether the model's code is known to give a row the same results in any batch.
        self.is_trusted = False

    @property
    def needs_verifying(self) -> bool:
        return super().needs_verifying or (self.is_batched and not self.is_trusted)

    @property
    def prompt_keywords(self) -> dict[str, Any]:
        """The keywords for the hooks while one row's prompt is read, such as the features of its images."""
        return self._keywords_of(send_values([0], self.tokens)) if self._keywords else {}

    def give(self, prediction: Prediction) -> None:
        """Supply the next step's prediction for the `running_rows`. One row stands for all of them."""
        rows = len(self.tokens)
        if len(prediction[0]) in (1, rows):
            logits, outputs = (x.expand(rows, -1, -1).contiguous() for x in prediction)
            self._given = logits, outputs
        else:
            self._given = self._for_all_rows(prediction, send_values(self.running_rows, self.tokens))

    def leave(self, reason: str | None = None) -> None:
        """Leave the batch, and run the passes alone from now on."""
        self.is_batched, self._given, self._unfinished = False, None, None
        self.reason_to_leave = self.reason_to_leave or reason

    def mark_finished(self, done: Sequence[bool]) -> None:
        self.running_rows = [row for row, is_done in enumerate(done) if not is_done]
        if not self.is_batched:
            super().mark_finished(done)
        elif any(done):
            self._unfinished = ~send_values(done, self.tokens, torch.bool)

    def fall_back(self, error: Exception) -> str:
        fault = describe_fault(error)
        if self.is_batched or _BATCH in self._shortcuts:
            under = f" under {listing(self.model.undeclared)}" if self.model.undeclared else ""
            self.leave(f"In a batch, a step {fault}{under}.")
            self._shortcuts, self._cache, self._active_rows = {}, KVCache(self._capacity), None
            warning = f"Decoding a request alone, which is slower. In a batch, a step {fault}{under}."
        else:
            warning = super().fall_back(error)
        if isinstance(error, MismatchError):
            return warning
        return warning.replace(fault, f"fails with {type(error).__name__}")  # a hook's message may quote the prompt

    def _is_stale(self, cache: KVCache, length: int) -> bool:
        # Steps in the batch are not in its own cache, but they too must be verified before the text passes a limit.
        ends_log = any(step.length <= limit < length for step in self._log[-1:] for limit in self._refill_lengths)
        return ends_log or super()._is_stale(cache, length)

    def _next_logits(self) -> Tensor:
        if not self.is_batched:
            return super()._next_logits()
        assert self._given is not None
        (logits, outputs), self._given = self._given, None
        if self.is_verifying:
            self._shortcuts[_BATCH] = ""
            self._log_step(self.length, outputs[:, 0], self._unfinished)
        return logits[:, 0]


class Batch:
    """The running rows of some `BatchedDecoder`s, in one cache."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self._lock = model, pass_lock(model.hook_owners)
        self.cache = OpenCache()
        #: For each row of the cache, its decoder and its number there.
        self._rows: list[tuple[BatchedDecoder, int]] = []

    @property
    def decoders(self) -> list[BatchedDecoder]:
        return list(dict.fromkeys(decoder for decoder, _ in self._rows))

    def add(self, decoder: BatchedDecoder, prompt: KVCache) -> None:
        """Take in a decoder that has chosen its first tokens. `prompt` is the cache of one row's prompt."""
        self.cache.add(prompt, len(decoder.running_rows))
        self._rows += [(decoder, row) for row in decoder.running_rows]

    def drop_idle_rows(self) -> None:
        """Drop the rows that have finished or left, and any padding that only they made necessary."""
        is_kept = [decoder.is_batched and row in decoder.running_rows for decoder, row in self._rows]
        if not any(is_kept):
            self.cache, self._rows = OpenCache(), []
        elif not all(is_kept):
            self._rows = [self._rows[row] for row in self.cache.drop_rows(is_kept)]
            self.cache.drop_padding(min(self._paddings()))

    def run(self) -> None:
        """Run the last token of every row, and give each decoder its prediction."""
        ids = torch.stack([decoder.tokens[row, -1:] for decoder, row in self._rows])
        if self._model.vocab_size is not None:
            with_bounds(ids, 0, self._model.vocab_size - 1)
        real, paddings = None, self._paddings()
        if any(paddings):
            real = torch.arange(self.cache.length + 1, device=ids.device) >= send_values(paddings, ids)[:, None]
        self.cache.make_room()
        with torch.no_grad(), self._lock.shared():
            logits, outputs = self._model.predict(ids, real, self.cache, {}, 1)
        places = {row: place for place, row in enumerate(self._rows)}
        for decoder in self.decoders:
            own = [places[decoder, row] for row in decoder.running_rows]
            index = slice(own[0], own[0] + 1) if len(own) == 1 else send_values(own, ids)
            decoder.give((logits[index], outputs[index]))

    def _paddings(self) -> list[int]:
        """Return the padding before each row. The cache holds all of a row's tokens but the last."""
        return [self.cache.length - (decoder.length - 1) for decoder, _ in self._rows]
