"""LayerScale, which multiplies the output of each residual branch by a learnt vector."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sat.hooks import non_conflict
from sat.model.mixin import BaseMixin


class LayerScaleMixin(BaseMixin):
    """Multiplies the outputs of each layer's attention and MLP by a learnt weight for each feature, as DINOv2 does.

    The weights start at `initial`. At 1 the model is unchanged, and a small value steadies the training of a deep one.
    """

    is_backbone = cacheable = supports_packing = supports_parallelism = ignores_weights = True
    supports_sequence_parallelism = True

    def __init__(self, num_layers: int, hidden_size: int, initial: float = 1.0) -> None:
        super().__init__()
        self.attention_scales = nn.ParameterList(torch.full((hidden_size,), float(initial)) for _ in range(num_layers))
        self.mlp_scales = nn.ParameterList(torch.full((hidden_size,), float(initial)) for _ in range(num_layers))

    @non_conflict
    def attention_forward(self, *args: Any, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        return old_impl(*args, **kw_args) * self.attention_scales[kw_args["layer_id"]]

    @non_conflict
    def mlp_forward(self, *args: Any, old_impl: Callable[..., Tensor], **kw_args: Any) -> Tensor:
        return old_impl(*args, **kw_args) * self.mlp_scales[kw_args["layer_id"]]
