"""A mixin that scales what each layer adds to the residual stream."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sat.hooks import non_conflict
from sat.model.mixin import BaseMixin
from sat.ops.scores import checked_positive


class ResidualScaleMixin(BaseMixin):
    """Multiplies the output of each self attention and each MLP by `scale`, as Granite and muP's depth scaling do."""

    is_backbone = cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = checked_positive("The scale of the branches", scale)

    @non_conflict
    def attention_forward(self, *args: Any, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        return old_impl(*args, **kw_args) * self.scale

    @non_conflict
    def mlp_forward(self, *args: Any, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        return old_impl(*args, **kw_args) * self.scale
