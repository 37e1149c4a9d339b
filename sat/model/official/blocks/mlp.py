"""A mixin that makes the MLP a gated one, and keeps the gates' weights outside the layers."""

from typing import Any

import torch
from torch import Tensor, nn

from sat.config import TransformerConfig
from sat.model.mixin import BaseMixin
from sat.mpu.layers import ColumnParallelLinear, normal_init
from sat.transformer_defaults import layer_at, unwrapped_part


class OuterGateMixin(BaseMixin):
    """Makes each layer's MLP a gated one, keeping the extra projections in this mixin under the name `attribute`.

    Some SwissArmyTransformer checkpoints store them like this. The activation applies to the extra projection if
    `activated` is set, and otherwise to the MLP's own `dense_h_to_4h`. By default it has a `bias` if a gate would.
    """

    is_backbone = cacheable = supports_packing = supports_sequence_parallelism = supports_parallelism = True

    def __init__(self, config: TransformerConfig, attribute: str, activated: bool, bias: bool | None = None) -> None:
        super().__init__()
        self.attribute, self.activated = attribute, activated
        options: dict[str, Any] = {
            "bias": config.has_bias("dense_h_to_4h_gate") if bias is None else bias,
            "gather_output": False,
            "init_method": lambda weight: normal_init(weight, config.init_method_std),
            "skip_init": config.skip_init,
        }
        gates = (ColumnParallelLinear(config.hidden_size, config.mlp_size, **options) for _ in range(config.num_layers))
        self.add_module(attribute, nn.ModuleList(gates))

    def mlp_forward(self, hidden_states: Tensor, **kw_args: Any) -> Tensor:
        mlp = unwrapped_part(layer_at(self.transformer, kw_args["layer_id"]), "mlp")
        extra = getattr(self, self.attribute)[kw_args["layer_id"]](hidden_states)
        inner = mlp.dense_h_to_4h(hidden_states)
        gate, value = (extra, inner) if self.activated else (inner, extra)
        return mlp.project_down(torch.mul, mlp.activation_func(gate), value)
