"""Bottleneck adapters: a small residual MLP after each layer's attention and after its MLP."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sat.errors import MixinError
from sat.hooks import non_conflict
from sat.model.edits import Editor
from sat.model.mixin import BaseMixin
from sat.model.mixins.heads import apply_in_own_type


class AdapterMixin(BaseMixin):
    """Replaces the output y of each attention and MLP by `y + up(gelu(down(y)))`, with a width of `adapter_hidden`.

    `ff1` (down) and `ff2` (up) follow attention, and `ff3` and `ff4` follow the MLP. The up projections start at zero,
    so the adapter starts as the identity. It works with any order of the norms.
    """

    cacheable = supports_packing = supports_sequence_parallelism = supports_parallelism = ignores_weights = True
    is_adapter = True

    def __init__(self, num_layers: int, hidden_size: int, adapter_hidden: int) -> None:
        super().__init__()
        self._sizes = (num_layers, hidden_size)
        self.ff1, self.ff3 = (
            nn.ModuleList(nn.Linear(hidden_size, adapter_hidden) for _ in range(num_layers)) for _ in range(2)
        )
        self.ff2, self.ff4 = (
            nn.ModuleList(nn.Linear(adapter_hidden, hidden_size) for _ in range(num_layers)) for _ in range(2)
        )
        for parameter in (*self.ff2.parameters(), *self.ff4.parameters()):
            nn.init.zeros_(parameter)

    def attach(self, edit: Editor) -> None:
        needed = (len(self.transformer.layers), edit.model.config.hidden_size)
        if self._sizes != needed:
            raise MixinError(f"The adapter is for {self._sizes} layers and width, but the model has {needed}.")

    @non_conflict
    def attention_forward(
        self, hidden_states: torch.Tensor, mask: torch.Tensor, old_impl: Callable[..., torch.Tensor], **kw_args: Any
    ) -> torch.Tensor:
        output, i = old_impl(hidden_states, mask, **kw_args), kw_args["layer_id"]
        return output + self.ff2[i](F.gelu(apply_in_own_type(self.ff1[i], output))).to(output.dtype)

    @non_conflict
    def mlp_forward(
        self, hidden_states: torch.Tensor, old_impl: Callable[..., torch.Tensor], **kw_args: Any
    ) -> torch.Tensor:
        output, i = old_impl(hidden_states, **kw_args), kw_args["layer_id"]
        return output + self.ff4[i](F.gelu(apply_in_own_type(self.ff3[i], output))).to(output.dtype)
