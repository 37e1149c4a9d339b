"""The growing batch of tokens, and the model's logits for its next step, cached where that is right."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from sat.errors import CacheError, InputError, listing, warn
from sat.generation.attributes import SavedAttributes, SavedRandomState
from sat.generation.protocol import LanguageModel, Prediction
from sat.generation.turns import turns_of
from sat.generation.verification import StepLog, are_rounding_errors, cache_advice, fault_of, relative_errors
from sat.ops.kv_cache import KVCache
from sat.ops.precision import at_least_fp32

_T = TypeVar("_T")

#: A compiled step's cache has a multiple of this many positions, so that similar requests share a graph.
_CAPACITY_STEP = 128
#: Dropping rows copies the cache, so it waits until at most this share is left.
_WORTH_COPYING = 0.75

_WITHOUT_CACHE = "Generating without the KV cache, which is slower."
_COMPILE_ADVICE = "Let each hook obey the mask, and take positions from position_ids and key_positions."


class _MismatchError(Exception):
    """Ends a run of steps early, because a check has found that they must be taken back."""


class Decoder:
    """`tokens` [batch, length] are padded on the left, where `real` is false.

    Declared hooks are trusted. Under undeclared ones, only what is decoded inside `verified` is known to be right.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokens: torch.Tensor,
        real: torch.Tensor,
        new_tokens: int,
        use_cache: bool,
        keywords: dict[str, Any],
        *,
        compiles: bool = False,
        skips_rows: bool = True,
    ) -> None:
        self.model, self.keywords, self._turns = model, keywords, turns_of(model.hook_owners)
        self.length = self.prompt_length = tokens.size(1)
        self._tokens = torch.nn.functional.pad(tokens, (0, new_tokens))
        self._real = None if bool(real.all()) else torch.nn.functional.pad(real, (0, new_tokens), value=True)
        self._per_row = [key for key, value in keywords.items() if _has_rows(value, len(tokens))]
        step = _CAPACITY_STEP if compiles else 1
        self._capacity = -(-(self.length + new_tokens) // step) * step
        self._cache = KVCache(self._capacity) if use_cache else None
        self._compiles, self._is_compile_checked = compiles, model.is_architecture_only
        self._skips_rows = skips_rows and not model.needs_all_rows
        #: The rows that the cache holds, if it has dropped any, and their keywords.
        self._live: torch.Tensor | None = None
        self._live_keywords: dict[str, Any] = {}
        #: False for the rows whose logits a shortcut has spoilt, since nothing more is wanted of them.
        self._wanted: torch.Tensor | None = None
        #: The shortcuts beyond the cache that have been taken, each with what it asks of hooks.
        self._shortcuts: dict[str, str] = {}
        # Inside `verified`: the steps to check, and the hooks' attributes before them.
        self._log: StepLog | None = None
        self._attributes: SavedAttributes | None = None
        if use_cache and model.cache_refusal:
            self._drop_cache(model.cache_refusal)

    @property
    def tokens(self) -> torch.Tensor:
        return self._tokens[:, : self.length]

    @property
    def real(self) -> torch.Tensor | None:
        return None if self._real is None else self._real[:, : self.length]

    @property
    def needs_verifying(self) -> bool:
        return self._cache is not None and bool(self.model.undeclared)

    def logits(self) -> torch.Tensor:
        """Logits [batch, vocabulary] for the next token, in at least fp32."""
        with torch.no_grad(), self._turns.together():
            logits = self._pass(None, self.length)[0][:, 0] if self._cache is None else self._cached(self._cache)
        if not bool(logits.amax(-1).isfinite().all()):
            raise InputError(
                f"The logits for new token {self.length - self.prompt_length + 1} are not finite. "
                "Check the weights and the mixins; in fp16, try bf16 or fp32."
            )
        return at_least_fp32(logits)

    def append(self, tokens: torch.Tensor) -> None:
        self._tokens[:, self.length] = tokens
        self.length += 1

    def reorder(self, rows: torch.Tensor) -> None:
        """Make row i a copy of row `rows[i]`. Keyword tensors with a row for each sample follow."""
        if self._log:
            self._verify_dropped_rows(self._log, rows)
        self._tokens = self._tokens[rows]
        self._real = None if self._real is None else self._real[rows]
        self.keywords = self._keywords_of(rows)
        if self._cache is not None:
            self._cache.reorder(rows)
        if self._log is not None:
            self._log.reorder(rows)

    def retire(self, done: Sequence[bool]) -> None:
        """Nothing more is wanted of these rows, so their logits may be zeros from now on."""
        if self._cache is None or self._compiles or not (self._skips_rows and any(done)):
            return
        live = range(len(done)) if self._live is None else self._live.tolist()
        kept = [at for at, row in enumerate(live) if not done[row]]
        if 0 < len(kept) <= len(live) * _WORTH_COPYING and not self._hooks_keep_records():
            self._note_skipped_rows()
            self._live = self._tokens.new_tensor([live[at] for at in kept])
            self._live_keywords = self._keywords_of(self._live)
            self._wanted = ~self._tokens.new_tensor(done, dtype=torch.bool)
            self._cache.reorder(self._tokens.new_tensor(kept))

    # Verification

    def verified(self, decode: Callable[[], _T]) -> _T:
        """What `decode`, which takes steps with this decoder, returns when every step is an uncached one.

        It first runs on the fast paths, and one uncached pass checks its steps. On a mismatch they are taken back and
        it runs again, first without the shortcuts beyond the cache and then without the cache. So each run of `decode`
        must start from the same state.
        """
        start, warning = (self.length, self._tokens, self._real, self.keywords), None
        while self.needs_verifying:
            with self._turns.alone():
                attributes, random_state = SavedAttributes(self.model.hook_owners), SavedRandomState(self.model.device)
                self._log, self._attributes = StepLog(self.model.epsilon), attributes
                try:
                    result = decode()
                    self._verify(self._log)
                    break
                except _MismatchError:
                    warning = self._slow_down("gives another result than an uncached pass")
                except Exception as error:  # if the cache is not to blame, the uncached run raises it again
                    if not self.model.can_retry:
                        error.add_note("If a hook fails only with the KV cache, set cacheable = False on its mixin.")
                        raise
                    warning = self._slow_down(fault_of(error), str(error) if isinstance(error, CacheError) else None)
                finally:
                    self._log = self._attributes = None
                self.length, self._tokens, self._real, self.keywords = start
                attributes.restore()
                random_state.restore()
        else:
            result = decode()
        if warning is not None:
            warn(warning)
        return result

    def _verify(self, log: StepLog, rows: torch.Tensor | None = None) -> None:
        """Raise unless an uncached pass gives the steps that led to these rows, or to all."""
        if not log:
            return
        attributes = SavedAttributes(self.model.hook_owners)
        keywords = (self.keywords if rows is None else self._keywords_of(rows)) | {"verifying": True}
        if rows is None:
            rows = torch.arange(len(self._tokens), device=self._tokens.device)
        real = None if self._real is None else self._real[rows, : log.length]
        try:
            with torch.no_grad():
                expected = self.model.outputs(self._tokens[rows, : log.length], real, keywords, len(log))
        except torch.OutOfMemoryError as error:
            error.add_note(f"This pass verifies {listing(self.model.undeclared)}. cacheable = True spares it.")
            raise
        attributes.restore()
        if not self.model.on_all_ranks(log.agrees_with(expected, rows)):
            raise _MismatchError

    def _verify_dropped_rows(self, log: StepLog, kept: torch.Tensor) -> None:
        """A beam that ends or is pruned has steered the search too, and no later pass will show its last steps."""
        dropped = sorted(set(range(len(self._tokens))) - set(kept.tolist()))
        if dropped and self._skips_rows:
            self._note_skipped_rows()
            self._verify(log, kept.new_tensor(dropped))
        elif dropped:
            self._verify(log)

    def _slow_down(self, fault: str, cause: str | None = None) -> str:
        """Give up the shortcuts, or the cache if none was taken. Returns the warning that says so."""
        shortcuts, undeclared = self._shortcuts, self.model.undeclared
        self._give_up_shortcuts()
        if shortcuts:
            self._cache = KVCache(self._capacity)
            advice = " ".join(shortcuts.values())
            return f"Generating without {' or '.join(shortcuts)}: a step {fault} under {listing(undeclared)}. {advice}"
        self._cache = None
        return f"{_WITHOUT_CACHE} {cause or cache_advice(fault, undeclared)}"

    def _give_up_shortcuts(self) -> None:
        self._compiles = self._skips_rows = False
        self._live, self._wanted, self._shortcuts = None, None, {}

    def _hooks_keep_records(self) -> bool:
        """An undeclared hook that writes to its mixin may be recording every row, which no check would notice."""
        if self._attributes is not None and not self.model.on_all_ranks(not self._attributes.have_changed()):
            self._skips_rows = False
        return not self._skips_rows

    def _note_skipped_rows(self) -> None:
        self._shortcuts["skipping repeated or finished rows"] = (
            "To give a hook a value for each row, pass it to generate as a keyword."
        )

    # Passes

    def _pass(self, cache: KVCache | None, end: int, count: int = 1, **more: Any) -> Prediction:
        """For the last `count` positions, from the tokens up to `end` that `cache` lacks."""
        live = self._live
        rows, keywords = (slice(None), self.keywords) if live is None else (live, self._live_keywords)
        ids = self._tokens[rows, 0 if cache is None else cache.length : end].contiguous()
        real = None if self._real is None else self._real[rows, :end]
        prediction = self.model.predict(ids, real, cache, keywords | more, count)
        if live is None:
            return prediction
        logits, outputs = (x.new_zeros(len(self._tokens), *x.shape[1:]).index_copy_(0, live, x) for x in prediction)
        return logits, outputs

    def _cached(self, cache: KVCache) -> torch.Tensor:
        is_prefill = cache.length == 0
        cache.checks_layers = self._log is None
        try:
            logits, outputs = self._prefill(cache) if is_prefill else self._step(cache)
        except CacheError as error:
            if self._log is not None or not self.model.can_retry:
                raise
            self._drop_cache(str(error))
            return self._pass(None, self.length)[0][:, 0]
        # A plain prefill is an uncached pass itself.
        if self._log is not None and (len(self._log) or self._shortcuts or not is_prefill):
            self._log.add(self.length, outputs[:, 0], self._wanted)
        return logits[:, 0]

    def _prefill(self, cache: KVCache) -> Prediction:
        """A prompt that several rows have is read once."""
        ids, real = self.tokens, self.real
        if len(ids) > 1 and self._skips_rows and not self.keywords:
            distinct, rows = (ids if real is None else ids.masked_fill(~real, -1)).unique(dim=0, return_inverse=True)
            if len(distinct) < len(ids):
                self._note_skipped_rows()
                real = None if real is None else distinct >= 0
                logits, outputs = self.model.predict(distinct.clamp(min=0), real, cache, {}, 1)
                if self._attributes is None or not self._hooks_keep_records():
                    cache.reorder(rows)
                    return logits[rows], outputs[rows]
                self._attributes.restore()
                self._shortcuts.clear()
                cache.truncate(0)
        return self._pass(cache, self.length)

    def _step(self, cache: KVCache) -> Prediction:
        if not (self._compiles and self.length == cache.length + 1):
            return self._pass(cache, self.length)
        if self._log is not None:
            self._shortcuts["compile"] = _COMPILE_ADVICE
        elif not self._is_compile_checked:
            with self._turns.alone():
                return self._first_compiled_step(cache)
        return self._compiled_step(cache)

    def _compiled_step(self, cache: KVCache) -> Prediction:
        ids = self._tokens[:, self.length - 1].clone()[:, None]
        return self.model.predict_compiled(ids, self.real, cache, self.keywords)

    def _first_compiled_step(self, cache: KVCache) -> Prediction:
        """It shows hooks the unused room as padding, which `cacheable` says nothing of. So a plain step checks it."""
        self._is_compile_checked = True
        start, attributes = cache.snapshot(), SavedAttributes(self.model.hook_owners)
        random_state = SavedRandomState(self.model.device)
        expected = self._pass(cache, self.length, verifying=True)[1]
        cache.restore(start)
        attributes.restore()
        random_state.restore()
        try:
            logits, outputs = self._compiled_step(cache)
            errors = relative_errors(outputs[:, 0], expected[:, 0], self.model.epsilon)
            if self.model.on_all_ranks(are_rounding_errors(errors, self.model.epsilon)):
                return logits, outputs
            fault = "gives another result than a plain one"
        except Exception as error:
            fault = fault_of(error)
        warn(f"Generating without compile: a step {fault}. {_COMPILE_ADVICE}")
        self._compiles = False
        cache.restore(start)
        attributes.restore()
        random_state.restore()
        return self._pass(cache, self.length)

    def _keywords_of(self, rows: torch.Tensor) -> dict[str, Any]:
        return self.keywords | {key: _rows_of(self.keywords[key], rows) for key in self._per_row}

    def _drop_cache(self, reason: str) -> None:
        warn(f"{_WITHOUT_CACHE} {reason}")
        self._cache = None


def _has_rows(value: Any, prompts: int) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dim() > (prompts == 1) and len(value) == prompts
    return type(value) in (list, tuple) and bool(value) and all(_has_rows(item, prompts) for item in value)


def _rows_of(value: Any, rows: torch.Tensor) -> Any:
    if isinstance(value, torch.Tensor):
        return value[rows.to(value.device)]
    return type(value)(_rows_of(item, rows) for item in value)
