"""Mixins that scale the embeddings, and scale or cap the logits of a model that already has its head.

An architecture gives its logit scale or cap to `LMHeadMixin` instead, so that they go when that head is replaced.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sat.hooks import non_conflict, rescales_logits, tokenwise
from sat.model.mixin import BaseMixin
from sat.ops.scores import checked_positive, rescaled_logits


class EmbeddingScaleMixin(BaseMixin):
    """Multiplies the first layer's input by `scale`, whether it comes from token ids or from `inputs_embeds`."""

    is_backbone = cacheable = supports_packing = True

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = checked_positive("The scale of the embeddings", scale)

    @non_conflict
    @tokenwise
    def embedding_forward(self, hidden_states: Tensor, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        return old_impl(hidden_states, **kw_args) * self.scale


class LogitScaleMixin(BaseMixin):
    """Multiplies the logits by `scale`. The loss stays fused with the head."""

    is_backbone = cacheable = supports_packing = supports_parallelism = True

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = checked_positive("The scale of the logits", scale)

    @non_conflict
    @rescales_logits(scale="scale")
    def final_forward(self, hidden_states: Tensor, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        return old_impl(hidden_states, **kw_args) * self.scale


class LogitCapMixin(BaseMixin):
    """Applies a soft cap to the logits: each becomes `cap * tanh(logit / cap)`. The loss stays fused with the head."""

    is_backbone = cacheable = supports_packing = supports_parallelism = True

    def __init__(self, cap: float) -> None:
        super().__init__()
        self.cap = checked_positive("The cap on the logits", cap)

    @non_conflict
    @rescales_logits(cap="cap")
    def final_forward(self, hidden_states: Tensor, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        return rescaled_logits(old_impl(hidden_states, **kw_args), cap=self.cap)
