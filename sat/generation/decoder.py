"""The growing batch of tokens, and the model's logits for its next step, cached where that is right."""

from typing import Any

import torch

from sat.errors import CacheError, InputError, warn
from sat.generation.protocol import LanguageModel
from sat.ops.kv_cache import KVCache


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
        batch = len(self._tokens)
        self._tokens = self._tokens[rows]
        self._real = None if self._real is None else self._real[rows]
        if self._cache is not None:
            self._cache.reorder(rows)
        self.keywords = {key: _rows_of(value, rows, batch) for key, value in self.keywords.items()}

    def logits(self) -> torch.Tensor:
        """Logits [batch, vocabulary] for the next token, in at least fp32."""
        with torch.no_grad():
            logits = self._uncached() if self._cache is None else self._cached(self._cache)
        if not bool(logits.amax(-1).isfinite().all()):
            raise InputError(
                f"The logits for new token {self.length - self.prompt_length + 1} are not finite. "
                "Check the weights and the mixins; in fp16, try bf16 or fp32."
            )
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def _uncached(self) -> torch.Tensor:
        return self.model.next_logits(self.tokens.contiguous(), self.real, None, self.keywords)

    def _cached(self, cache: KVCache) -> torch.Tensor:
        doubt = self.model.cache_doubt(cache) if cache.length == self.prompt_length else None
        try:
            logits = self.model.next_logits(
                self.tokens[:, cache.length :].contiguous(), self.real, cache, self.keywords
            )
        except CacheError as error:
            self._drop_cache(str(error))
            return self._uncached()
        except (RuntimeError, InputError) as error:
            if doubt is None or isinstance(error, torch.OutOfMemoryError):
                raise
            logits = None
        if doubt is None:
            assert logits is not None
            return logits
        # Such a hook can be right on the prompt and wrong on one query against many keys. One plain pass tells.
        expected = self._uncached()
        if logits is not None and _close(logits, expected):
            self.model.clear_cache_doubt()
            return logits
        self._drop_cache(
            f"The result changes with the cache under {doubt}. Mark a wrapper that works on new positions with "
            "@pre_cache; otherwise allow for fewer queries than keys, and obey the mask."
        )
        return expected

    def _drop_cache(self, reason: str) -> None:
        warn(f"Generating without the KV cache, which is slower. {reason}")
        self._cache = None


def _rows_of(value: Any, rows: torch.Tensor, batch: int) -> Any:
    if isinstance(value, torch.Tensor) and value.dim() and len(value) == batch:
        return value[rows.to(value.device)]
    if type(value) in (list, tuple) and all(isinstance(item, torch.Tensor | list | tuple) for item in value):
        return type(value)(_rows_of(item, rows, batch) for item in value)
    return value


def _close(logits: torch.Tensor, expected: torch.Tensor) -> bool:
    exact = logits.dtype.itemsize >= 4 and (logits.is_cpu or not torch.backends.cuda.matmul.allow_tf32)
    logits, expected = (x.float().nan_to_num(neginf=0) for x in (logits, expected))
    return bool((logits - expected).abs().max() <= (5e-5 if exact else 5e-2) * expected.abs().max())
