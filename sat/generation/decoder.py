"""The growing batch of tokens, and the model's logits for its next step, cached where that is right."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from sat.errors import CacheError, InputError, warn
from sat.generation.protocol import LanguageModel
from sat.ops.kv_cache import KVCache
from sat.ops.precision import at_least_fp32, is_tf32_enabled

#: A compiled step's cache has a multiple of this many positions, so that similar requests share a graph.
_CAPACITY_STEP = 128
#: Dropping rows copies the cache, so it waits until at most this share is left.
_WORTH_COPYING = 0.75


class Decoder:
    """`tokens` [batch, length] are padded on the left, where `real` is false."""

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
    ) -> None:
        self.model, self.keywords = model, keywords
        self.length = self.prompt_length = tokens.size(1)
        self._tokens = torch.nn.functional.pad(tokens, (0, new_tokens))
        self._real = None if bool(real.all()) else torch.nn.functional.pad(real, (0, new_tokens), value=True)
        step = _CAPACITY_STEP if compiles else 1
        self._cache = KVCache(-(-(self.length + new_tokens) // step) * step) if use_cache else None
        self._compiles, self._is_cleared, self._is_compile_trusted = compiles, False, model.is_architecture_only
        #: The rows that the cache holds, if it has dropped any.
        self._live: torch.Tensor | None = None
        self._doubt: str | None = None
        #: The length at the latest cached step that a doubt hangs over, and its logits.
        self._unconfirmed: tuple[int, torch.Tensor] | None = None
        self._per_row = [key for key, value in keywords.items() if _has_rows(value, len(tokens))]
        if use_cache and model.cache_refusal:
            self._drop_cache(model.cache_refusal)

    @property
    def tokens(self) -> torch.Tensor:
        return self._tokens[:, : self.length]

    @property
    def real(self) -> torch.Tensor | None:
        return None if self._real is None else self._real[:, : self.length]

    def append(self, tokens: torch.Tensor) -> None:
        self._tokens[:, self.length] = tokens
        self.length += 1

    def reorder(self, rows: torch.Tensor) -> None:
        """Make row i a copy of row `rows[i]`. Keyword tensors with a row for each sample follow."""
        self._tokens = self._tokens[rows]
        self._real = None if self._real is None else self._real[rows]
        self._select(rows)

    def retire(self, done: Sequence[bool]) -> None:
        """Nothing more is wanted of these rows, so their logits may be zeros from now on."""
        is_ours = not self.keywords or (self.model.start_token is not None and not self.model.takes_keywords)
        if self._cache is None or self._compiles or not (any(done) and self.model.is_unwatched and is_ours):
            return
        live = range(len(done)) if self._live is None else self._live.tolist()
        kept = [at for at, row in enumerate(live) if not done[row]]
        if 0 < len(kept) <= len(live) * _WORTH_COPYING:
            self._live = self._tokens.new_tensor([live[at] for at in kept])
            self._select(self._tokens.new_tensor(kept))

    def logits(self) -> torch.Tensor:
        """Logits [batch, vocabulary] for the next token, in at least fp32."""
        with torch.no_grad():
            logits = self._uncached() if self._cache is None else self._cached(self._cache)
        if not bool(logits.amax(-1).isfinite().all()):
            raise InputError(
                f"The logits for new token {self.length - self.prompt_length + 1} are not finite. "
                "Check the weights and the mixins; in fp16, try bf16 or fp32."
            )
        return at_least_fp32(logits)

    def confirm(self) -> bool:
        """Whether doubtful hooks were still right at the last step. A window, say, fails only once it is full."""
        if self._unconfirmed is None:
            return True
        with torch.no_grad():
            return self._agrees(self._unconfirmed[1], self._uncached(self._unconfirmed[0]))

    def _select(self, rows: torch.Tensor) -> None:
        if self._cache is not None:
            self._cache.reorder(rows)
        self.keywords = self.keywords | {key: _rows_of(self.keywords[key], rows) for key in self._per_row}
        self._is_cleared = False

    def _pass(self, cache: KVCache | None, end: int, count: int = 1) -> torch.Tensor:
        """Logits [batch, count, vocabulary], from the tokens up to `end` that `cache` lacks."""
        rows = slice(None) if self._live is None else self._live
        ids, real = self._tokens[rows, 0 if cache is None else cache.length : end].contiguous(), self._real
        logits = self.model.last_logits(ids, None if real is None else real[rows, :end], cache, self.keywords, count)
        if self._live is None:
            return logits
        return logits.new_zeros(len(self._tokens), *logits.shape[1:]).index_copy_(0, self._live, logits)

    def _uncached(self, length: int | None = None) -> torch.Tensor:
        return self._pass(None, length or self.length)[:, 0]

    def _cached(self, cache: KVCache) -> torch.Tensor:
        is_first = cache.length == self.prompt_length
        try:
            if is_first:
                self._doubt = self.model.cache_doubt(cache)
            logits = self._step(cache) if cache.length else self._prefill(cache)
        except CacheError as error:
            self._drop_cache(str(error))
            return self._uncached()
        except (RuntimeError, InputError) as error:
            if not (is_first and self._doubt) or isinstance(error, torch.OutOfMemoryError):
                raise
            self._drop_cache(self._advice())
            return self._uncached()
        if self._doubt and is_first:
            # Such a hook can be right on the prompt and wrong on one query against many keys. A plain pass tells.
            expected = self._uncached()
            return logits if self._agrees(logits, expected) else expected
        self._unconfirmed = (self.length, logits) if self._doubt else None
        return logits

    def _prefill(self, cache: KVCache) -> torch.Tensor:
        """A prompt that several rows have is read once."""
        ids, real = self.tokens, self.real
        if len(ids) > 1 and self.model.is_unwatched and not self.keywords:
            distinct, rows = (ids if real is None else ids.masked_fill(~real, -1)).unique(dim=0, return_inverse=True)
            if len(distinct) < len(ids):
                real = None if real is None else distinct >= 0
                logits = self.model.last_logits(distinct.clamp(min=0), real, cache, {}, 1)
                cache.reorder(rows)
                return logits[rows, 0]
        return self._pass(cache, self.length)[:, 0]

    def _step(self, cache: KVCache) -> torch.Tensor:
        is_first = (
            cache.length == self.prompt_length and not self.model.is_architecture_only
        )  # it checks the cache itself
        if is_first or not (self._compiles and self.length == cache.length + 1):
            return self._pass(cache, self.length)[:, 0]
        if not self._is_cleared:
            cache._clear_rest()
        self._is_cleared, ids = True, self._tokens[:, self.length - 1].clone()[:, None]
        compiled = partial(self.model.compiled_logits, ids, self.real, cache, self.keywords)
        if self._is_compile_trusted:
            return compiled()[:, 0]
        advice = "Let it obey the mask, and take positions from position_ids and key_positions."
        self._is_compile_trusted = self._compiles = self._is_right(compiled, cache, "compile", advice)
        return self._pass(cache, self.length)[:, 0]

    def _is_right(self, fast: Callable[[], torch.Tensor], cache: KVCache, option: str, advice: str) -> bool:
        """Whether a fast pass gives the logits of single steps, under the user's hooks. The cache is left as it was."""
        start, fault = cache.length, "gives another result"
        try:
            logits = fast()
        except (RuntimeError, IndexError, InputError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            logits, fault = None, f"fails ({str(error).strip().splitlines()[0]})"
        cache.truncate(start)
        steps = [self._pass(cache, self.length + ahead) for ahead in range(0 if logits is None else logits.size(1))]
        cache.truncate(start)
        if logits is not None and self._same_on_all_ranks(logits, torch.cat(steps, 1)):
            return True
        warn(f"Generating without {option}, since the pass {fault} under your hooks. {advice}")
        return False

    def _same_on_all_ranks(self, logits: torch.Tensor, expected: torch.Tensor) -> bool:
        return all(self.model.group.gather_objects(logits_agree(logits, expected, self.model.is_rounded)))

    def _agrees(self, logits: torch.Tensor, expected: torch.Tensor) -> bool:
        if self._same_on_all_ranks(logits, expected):
            return True
        self._drop_cache(self._advice())
        return False

    def _advice(self) -> str:
        return (
            f"The result changes with the cache under {self._doubt}. Mark a wrapper that works on new positions with "
            "@pre_cache; otherwise allow for fewer queries than keys, and obey the mask."
        )

    def _drop_cache(self, reason: str) -> None:
        warn(f"Generating without the KV cache, which is slower. {reason}")
        self._cache = self._unconfirmed = None


def _has_rows(value: Any, prompts: int) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dim() > (prompts == 1) and len(value) == prompts
    return type(value) in (list, tuple) and bool(value) and all(_has_rows(item, prompts) for item in value)


def _rows_of(value: Any, rows: torch.Tensor) -> Any:
    if isinstance(value, torch.Tensor):
        return value[rows.to(value.device)]
    return type(value)(_rows_of(item, rows) for item in value)


def logits_agree(logits: torch.Tensor, expected: torch.Tensor, is_rounded: bool = False) -> bool:
    exact = not is_rounded and logits.dtype.itemsize >= 4 and (logits.is_cpu or not is_tf32_enabled())
    rounding = 5e-5 if exact else 2 * max(torch.finfo(logits.dtype).eps, 1e-3)
    logits, expected = (x.float().nan_to_num(neginf=0) for x in (logits, expected))
    # GPT-2's logits sit near -100, which says nothing of how far apart they are.
    spread = 0 if exact else 3e-2 * (expected - expected.mean(-1, keepdim=True)).abs().max()
    return bool((logits - expected).abs().max() <= rounding * expected.abs().max() + spread)
