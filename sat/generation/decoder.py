"""Runs a model step by step over a `KVCache`, with the shortcuts that make decoding faster still."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.errors import CacheError, listing, warn
from sat.generation.language_model import LanguageModel, Prediction
from sat.generation.rollback import Savepoint
from sat.generation.verification import (
    BaseDecoder,
    MismatchError,
    are_rounding_errors,
    cache_advice,
    check_maxima,
    describe_fault,
    relative_errors,
)
from sat.ops.fixed_cache import FixedCache
from sat.ops.kv_cache import KVCache
from sat.transfers import send_values, to_lists, with_bounds

#: A compiled step's cache has a multiple of this many positions, so that similar requests share a graph.
_CAPACITY_STEP = 128
#: Dropping finished rows copies the cache, so it waits until at most this share of the rows is left.
_WORTH_COPYING = 0.75

_WITHOUT_CACHE = "Generating without the KV cache, which is slower."
_COMPILE_ADVICE = "Let each hook obey the mask, and take positions from position_ids and key_positions."

_Snapshot = tuple[int, Tensor, Tensor | None, dict[str, Any]]


class Decoder(BaseDecoder):
    """Holds a batch of growing token sequences, and gives the model's logits for their next tokens.

    The prompts `tokens` [batch, length] are padded on the left, where `real` is false, and may grow by `new_tokens`.
    `keywords` go to the hooks at each step. Beyond the KV cache there are two shortcuts: `compiles` runs each step as
    a compiled graph, and `skips_rows` runs a repeated prompt only once and drops finished rows from the batch.
    `per_row_keywords` names the keywords that have a row for each prompt. By default their shapes decide.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokens: Tensor,
        real: Tensor,
        new_tokens: int,
        use_cache: bool,
        keywords: dict[str, Any],
        *,
        compiles: bool = False,
        skips_rows: bool = True,
        per_row_keywords: list[str] | None = None,
    ) -> None:
        super().__init__(model)
        self.length = self.prompt_length = tokens.size(1)
        self._tokens = F.pad(tokens, (0, new_tokens))
        self._real = None if bool(real.all()) else F.pad(real, (0, new_tokens), value=True)
        self._keywords = keywords
        if per_row_keywords is None:
            per_row_keywords = keywords_with_rows(keywords, len(tokens))
        self._per_row_keywords = per_row_keywords

        self._capacity = self.length + new_tokens
        self._cache = KVCache(self._capacity) if use_cache else None
        self._compiles = compiles and use_cache
        if self._compiles and (refusal := model.compile_refusal()):
            warn(f"Generating without compile: {refusal}")
            self._compiles = False
        if self._compiles:
            self._cache = model.fixed_cache(math.ceil(self._capacity / _CAPACITY_STEP) * _CAPACITY_STEP)
        self._is_compile_checked = model.is_architecture_only
        #: The model's `refill_lengths` that this call may pass, counted with the longest row's padding.
        self._refill_lengths: list[int] = []
        if model.refill_lengths:
            padding = int((~real).sum(1).min())
            self._refill_lengths = [n + padding for n in model.refill_lengths if n + padding < self._tokens.size(1)]
        # Past such a length, every row depends on the longest one being there.
        self._skips_rows = skips_rows and not (model.needs_all_rows or self._refill_lengths)
        #: Once finished rows have been dropped: the rows that the cache still holds, and their keywords.
        self._active_rows: Tensor | None = None
        self._active_list: list[int] = []
        self._active_keywords: dict[str, Any] = {}
        #: [batch]: false for finished rows, whose logits a shortcut has made meaningless. None if there are none.
        self._unfinished: Tensor | None = None
        #: The name of each shortcut that has been taken, with advice for hooks that do not work under it.
        self._shortcuts: dict[str, str] = {}
        #: On an accelerator: the last logits' maxima and their position, which wait for `read` to check them.
        self._unchecked: tuple[Tensor, int] | None = None
        #: On an accelerator: the width of the logits, which bounds the new tokens without a read of them.
        self._logits_width = 0
        if use_cache and model.cache_refusal:
            self._drop_cache(model.cache_refusal)

    @property
    def tokens(self) -> Tensor:
        return self._tokens[:, : self.length]

    @property
    def real(self) -> Tensor | None:
        """[batch, length]: false at padding. None if no row is padded."""
        return None if self._real is None else self._real[:, : self.length]

    @property
    def is_cached(self) -> bool:
        return self._cache is not None

    # What a strategy calls

    def read(self, *tensors: Tensor) -> list[Any]:
        """Return the `tolist()` of what a strategy has chosen from the last logits. This is a step's one host sync."""
        if self._unchecked is None:
            return to_lists(*tensors)
        (maxima, position), self._unchecked = self._unchecked, None
        *values, on_host = to_lists(*tensors, maxima)
        check_maxima(on_host, position)
        return values

    def append(self, tokens: Tensor) -> None:
        """Add one of `tokens` [batch] to the end of each row."""
        self._tokens[:, self.length] = tokens
        self.length += 1

    def reorder(self, rows: list[int]) -> None:
        """Make row i a copy of row `rows[i]`: in the tokens, in the cache, and in keywords that have rows."""
        index = send_values(rows, self._tokens)
        if self._log:
            self._log_reorder(index, rows)
        self._tokens = self._tokens[index]
        if self._real is not None:
            self._real = self._real[index]
        self._keywords = self._keywords_of(index)
        if self._cache is not None:
            self._cache.reorder(index)

    def mark_finished(self, done: Sequence[bool]) -> None:
        """Say which rows have finished. The model may skip them from now on, and their logits are then zeros."""
        if self._cache is None or self._compiles or not (self._skips_rows and any(done)):
            return
        active = range(len(done)) if self._active_rows is None else self._active_list
        kept = [index for index, row in enumerate(active) if not done[row]]
        if 0 < len(kept) <= len(active) * _WORTH_COPYING and self._may_skip_rows():
            self._note_skipped_rows()
            self._active_list = [active[index] for index in kept]
            self._active_rows = send_values(self._active_list, self._tokens)
            self._active_keywords = self._keywords_of(self._active_rows)
            self._unfinished = ~send_values(done, self._tokens, torch.bool)
            self._cache.reorder(send_values(kept, self._tokens))

    # Verification

    def _check_finite(self, logits: Tensor) -> None:
        if logits.is_cpu:
            super()._check_finite(logits)
        else:
            self._unchecked, self._logits_width = (logits.amax(-1), self.length), logits.size(-1)

    def snapshot(self) -> _Snapshot:
        return self.length, self._tokens, self._real, self._keywords

    def restore(self, snapshot: _Snapshot) -> None:
        self.length, self._tokens, self._real, self._keywords = snapshot

    def fall_back(self, error: Exception) -> str:
        """Give up the shortcuts that were taken or, if there were none, the cache. Returns the warning."""
        if not (self.model.can_retry or isinstance(error, MismatchError)):
            error.add_note("If a hook fails only with the KV cache, set cacheable = False on its mixin.")
            raise error
        fault, shortcuts, undeclared = describe_fault(error), self._shortcuts, self.model.undeclared
        self._give_up_shortcuts()
        if shortcuts:
            self._cache = KVCache(self._capacity)
            advice = " ".join(shortcuts.values())
            return f"Generating without {' or '.join(shortcuts)}: a step {fault} under {listing(undeclared)}. {advice}"
        self._cache = None
        if isinstance(error, CacheError):
            return f"{_WITHOUT_CACHE} {error}"
        return f"{_WITHOUT_CACHE} {cache_advice(fault, undeclared)}"

    def _uncached_outputs(self, rows: Tensor | None, length: int, count: int) -> Tensor:
        selected = slice(None) if rows is None else rows
        keywords = self._keywords if rows is None else self._keywords_of(rows)
        ids = self._tokens[selected, :length].clone(memory_format=torch.contiguous_format)
        real = None if self._real is None else self._real[selected, :length]
        return self.model.outputs(ids, real, keywords | {"verifying": True}, count)

    def _verify_dropped(self, rows: list[int]) -> None:
        if self._skips_rows:
            self._note_skipped_rows()
            self._verify(self._tokens.new_tensor(rows))
        else:
            self._verify()

    def _give_up_shortcuts(self) -> None:
        self._compiles = self._skips_rows = False
        self._active_rows = self._unfinished = None
        self._shortcuts = {}

    def _may_skip_rows(self) -> bool:
        """Whether rows may still be skipped, which ends once an undeclared hook writes to its mixin's attributes.

        Such a hook may be recording every row, and verification would not notice rows missing from its record.
        """
        if self._savepoint is not None and not self.model.on_all_ranks(not self._savepoint.has_changes()):
            self._skips_rows = False
        return self._skips_rows

    def _note_skipped_rows(self) -> None:
        self._shortcuts["skipping repeated or finished rows"] = (
            "To give a hook a value for each row, pass it to generate as a keyword."
        )

    # Forward passes

    def _next_logits(self) -> Tensor:
        cache = self._cache
        if cache is None:
            return self._forward(None, self.length)[0][:, 0]
        if self._is_stale(cache, self.length):
            self._verify()  # no longer pass could reproduce the steps so far
            self._log.clear()
            cache.truncate(0)
        is_prefill = cache.length == 0
        cache.checks_layers = not self.is_verifying
        try:
            logits, outputs = self._prefill(cache) if is_prefill else self._step(cache)
        except CacheError as error:
            if self.is_verifying or not self.model.can_retry:
                raise
            self._drop_cache(str(error))
            return self._next_logits()
        # A prefill without shortcuts is an uncached pass itself, and needs no check.
        if self.is_verifying and (self._shortcuts or not is_prefill):
            self._log_step(self.length, outputs[:, 0], self._unfinished)
        return logits[:, 0]

    def _is_stale(self, cache: KVCache, length: int) -> bool:
        """Whether a text of `length` tokens has other keys and values than those that `cache` holds of its start."""
        return any(0 < cache.length <= limit < length for limit in self._refill_lengths)

    def _forward(self, cache: KVCache | None, end: int, count: int = 1, **more_keywords: Any) -> Prediction:
        """Run the tokens up to `end` that `cache` lacks, and return the prediction at the last `count` of them."""
        active = self._active_rows
        rows = slice(None) if active is None else active
        keywords = self._keywords if active is None else self._active_keywords
        start = 0 if cache is None else cache.length
        ids = self._tokens[rows, start:end].contiguous()
        if self._logits_width and start >= self.prompt_length:
            with_bounds(ids, 0, self._logits_width - 1)
        real = None if self._real is None else self._real[rows, :end]
        prediction = self.model.predict(ids, real, cache, keywords | more_keywords, count)
        if active is None:
            return prediction
        return self._for_all_rows(prediction, active)

    def _for_all_rows(self, prediction: Prediction, rows: Tensor) -> Prediction:
        """Spread the prediction of these `rows` over the whole batch, with zeros for the others."""
        logits, outputs = (x.new_zeros(len(self._tokens), *x.shape[1:]).index_copy_(0, rows, x) for x in prediction)
        return logits, outputs

    def _prefill(self, cache: KVCache) -> Prediction:
        """Run the prompts. If several rows have the same prompt, it runs once and its cache entries are copied."""
        ids, real = self.tokens, self.real
        if len(ids) == 1 or not self._skips_rows or self._keywords:
            return self._forward(cache, self.length)
        if real is not None:
            ids = ids.masked_fill(~real, -1)
        distinct, rows = ids.unique(dim=0, return_inverse=True)
        if len(distinct) == len(ids):
            return self._forward(cache, self.length)
        self._note_skipped_rows()
        logits, outputs = self.model.predict(
            distinct.clamp(min=0), None if real is None else distinct >= 0, cache, {}, 1
        )
        # A hook stored state for only the distinct rows, so undo the pass.
        if self._savepoint is not None and not self._may_skip_rows():
            self._savepoint.restore()
            self._shortcuts.clear()
            cache.truncate(0)
            return self._forward(cache, self.length)
        cache.reorder(rows)
        return logits[rows], outputs[rows]

    def _step(self, cache: KVCache) -> Prediction:
        if not (self._compiles and self.length == cache.length + 1):
            return self._forward(cache, self.length)
        if self.is_verifying:
            self._shortcuts["compile"] = _COMPILE_ADVICE
        elif not self._is_compile_checked:
            with self.lock.exclusive():
                return self._first_compiled_step(cache)
        return self._compiled_step(cache)

    def _compiled_step(self, cache: KVCache) -> Prediction:
        assert isinstance(cache, FixedCache)
        ids = self._tokens[:, self.length - 1 : self.length]
        return self.model.predict_compiled(ids, self.real, cache, self._keywords)

    def _first_compiled_step(self, cache: KVCache) -> Prediction:
        """Run a step both compiled and uncompiled, and stop compiling if the two differ.

        A compiled step shows hooks the cache's unused positions as padding, which even a `cacheable` hook has not
        promised to handle.
        """
        self._is_compile_checked = True
        start = cache.snapshot()
        savepoint = Savepoint(self.model.hook_owners, random_device=self.model.device)

        def roll_back() -> None:
            cache.restore(start)
            savepoint.restore()

        expected = self._forward(cache, self.length, verifying=True)[1]
        roll_back()
        try:
            logits, outputs = self._compiled_step(cache)
            errors = relative_errors(outputs[:, 0], expected[:, 0], self.model.epsilon)
            if self.model.on_all_ranks(are_rounding_errors(errors, self.model.epsilon)):
                return logits, outputs
            fault = "gives another result than a plain one"
        except Exception as error:
            fault = describe_fault(error)
        warn(f"Generating without compile: a step {fault}. {_COMPILE_ADVICE}")
        self._compiles = False
        roll_back()
        return self._forward(cache, self.length)

    def _keywords_of(self, rows: Tensor) -> dict[str, Any]:
        return select_rows(self._keywords, self._per_row_keywords, rows)

    def _drop_cache(self, reason: str) -> None:
        warn(f"{_WITHOUT_CACHE} {reason}")
        self._cache = None


def keywords_with_rows(keywords: dict[str, Any], batch: int) -> list[str]:
    """Return the names of the keywords that have a row for each of `batch` prompts."""
    return [key for key, value in keywords.items() if _has_rows(value, batch)]


def select_rows(keywords: dict[str, Any], names: list[str], rows: Tensor) -> dict[str, Any]:
    """Return `keywords` with only these `rows` of the ones in `names`."""
    return keywords | {key: _rows_of(keywords[key], rows) for key in names}


def _has_rows(value: Any, batch: int) -> bool:
    """Whether a keyword's value is a tensor with a row for each prompt, or a list or tuple of such tensors."""
    if isinstance(value, Tensor):
        min_dims = 2 if batch == 1 else 1  # a tensor of shape [1] may simply be a number
        return value.dim() >= min_dims and len(value) == batch
    return type(value) in (list, tuple) and bool(value) and all(_has_rows(item, batch) for item in value)


def _rows_of(value: Any, rows: Tensor) -> Any:
    if isinstance(value, Tensor):
        return value[rows.to(value.device)]
    return type(value)(_rows_of(item, rows) for item in value)
