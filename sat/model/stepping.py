"""A model as generation sees it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from sat.errors import listing
from sat.model import routes
from sat.model.binding import unmarked_behind_cache
from sat.model.scoring import checked_logits, full_logits
from sat.ops.kv_cache import KVCache
from sat.ops.masks import Padding

if TYPE_CHECKING:
    from sat.model.base_model import BaseModel


class Stepper:
    """Implements `sat.generation.protocol.LanguageModel`."""

    def __init__(self, model: "BaseModel") -> None:
        self._model, self.config, self.tokenizer = model, model.config, model.tokenizer
        self.device, self.group = model._first_weight().device, model.transformer.parallel_group
        self.cache_refusal = routes.cache_refusal(model)
        self.takes_keywords = bool(model.config.is_decoder or routes.own_forward(model)) or any(
            not link.builtin for link in model._binding.plan.links
        )
        self._training = [module for module in model.modules() if module.training]

    def next_logits(
        self, input_ids: torch.Tensor, real: torch.Tensor | None, cache: KVCache | None, keywords: dict[str, Any]
    ) -> torch.Tensor:
        model, transformer, padding = self._model, self._model.transformer, Padding(real, causal=True)
        extra = keywords if cache is None else keywords | {"kv_cache": cache}

        def last_position() -> torch.Tensor:
            hidden = transformer.encode(input_ids, None, padding, extra)[0]
            return checked_logits(model, transformer.head(hidden[:, -1:], extra | {"parallel_output": False}))

        with self._evaluating():
            if routes.needs_all_positions(model):
                return full_logits(model, input_ids, None, padding, extra)[:, -1]
            return transformer._call_as(model._binding, last_position)[:, -1]

    def cache_doubt(self, cache: KVCache) -> str | None:
        binding = self._model._binding
        # A wrapper that passed everything on unchanged only watches, and should see each token once.
        doubtful = [
            link for link in unmarked_behind_cache(binding.plan) if cache.inputs_changed or not link.marks.wrapper
        ]
        if binding.cache_verified or not doubtful:
            return None
        return listing(f"{link.owner!r} ({link.place})" for link in doubtful)

    def clear_cache_doubt(self) -> None:
        self._model._binding.cache_verified = True

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Dropout is off for each step only, so that the caller finds the model as it was between a stream's steps."""
        for module in self._training:
            vars(module)["training"] = False
        try:
            yield
        finally:
            for module in self._training:
                vars(module)["training"] = True
