"""The growing batch of tokens, and the model's logits for its next step, cached where that is right."""

from typing import Any

import torch

from sat.errors import CacheError, InputError, warn
from sat.generation.protocol import LanguageModel
from sat.ops.kv_cache import KVCache
from sat.ops.precision import at_least_fp32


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
    ) -> None:
        self.model, self.keywords = model, keywords
        self.length = self.prompt_length = tokens.size(1)
        self._tokens = torch.nn.functional.pad(tokens, (0, new_tokens))
        self._real = None if bool(real.all()) else torch.nn.functional.pad(real, (0, new_tokens), value=True)
        self._cache = KVCache(self.length + new_tokens) if use_cache else None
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
        if self._cache is not None:
            self._cache.reorder(rows)
        self.keywords = self.keywords | {key: _rows_of(self.keywords[key], rows) for key in self._per_row}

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

    def _uncached(self, length: int | None = None) -> torch.Tensor:
        real = None if self.real is None else self.real[:, :length]
        return self.model.next_logits(self.tokens[:, :length].contiguous(), real, None, self.keywords)

    def _cached(self, cache: KVCache) -> torch.Tensor:
        is_first = cache.length == self.prompt_length
        try:
            if is_first:
                self._doubt = self.model.cache_doubt(cache)
            logits = self.model.next_logits(
                self.tokens[:, cache.length :].contiguous(), self.real, cache, self.keywords
            )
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

    def _agrees(self, logits: torch.Tensor, expected: torch.Tensor) -> bool:
        if all(self.model.group.gather_objects(logits_agree(logits, expected))):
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


def logits_agree(logits: torch.Tensor, expected: torch.Tensor) -> bool:
    exact = logits.dtype.itemsize >= 4 and (logits.is_cpu or torch.backends.cuda.matmul.fp32_precision != "tf32")
    rounding = 5e-5 if exact else 2 * max(torch.finfo(logits.dtype).eps, 1e-3)
    logits, expected = (x.float().nan_to_num(neginf=0) for x in (logits, expected))
    # GPT-2's logits sit near -100, which says nothing of how far apart they are.
    spread = 0 if exact else 3e-2 * (expected - expected.mean(-1, keepdim=True)).abs().max()
    return bool((logits - expected).abs().max() <= rounding * expected.abs().max() + spread)
