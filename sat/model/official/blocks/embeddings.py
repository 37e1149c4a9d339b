"""What follows the embedding tables."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sat.hooks import non_conflict, tokenwise
from sat.model.mixin import BaseMixin
from sat.ops.layernorm import LayerNorm


class EmbeddingNormMixin(BaseMixin):
    """A layer norm before the first layer."""

    is_backbone = cacheable = supports_parallelism = True

    def __init__(self, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.layernorm = LayerNorm(hidden_size, eps=eps)

    @non_conflict
    @tokenwise
    def embedding_forward(self, hidden_states: Tensor, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        return self.layernorm(old_impl(hidden_states, **kw_args))
