"""Mixins that vary the MLP: a gate whose weights are kept outside the layers, and a mixture-of-experts router."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sat.config import TransformerConfig
from sat.errors import ConfigError
from sat.hooks import hook
from sat.model.mixin import BaseMixin
from sat.model.mixins.heads import apply_in_own_type, new_linear
from sat.mpu.layers import ColumnParallelLinear, normal_init
from sat.ops.precision import at_least_fp32
from sat.transformer_defaults import layer_at, unwrapped_part


class OuterGateMixin(BaseMixin):
    """Makes each layer's MLP a gated one, keeping the extra projections in this mixin under the name `attribute`.

    Some SwissArmyTransformer checkpoints store them like this. The activation applies to the extra projection if
    `activated` is set, and otherwise to the MLP's own `dense_h_to_4h`.
    """

    is_backbone = cacheable = supports_packing = supports_parallelism = True

    def __init__(self, config: TransformerConfig, attribute: str, activated: bool) -> None:
        super().__init__()
        self.attribute, self.activated = attribute, activated
        options: dict[str, Any] = {
            "bias": config.has_bias("dense_h_to_4h_gate"),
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
        return mlp.dense_4h_to_h(mlp.dropped(mlp.activation_func(gate) * value))


class RouterMixin(BaseMixin):
    """Routes each token to its `top_k` most likely experts, with a linear router in each layer.

    Each layer reports its `router_logits` [tokens, experts]. The side head "balancing_loss" equals `top_k` when the
    experts are evenly loaded, and grows as the load gathers on a few. `model.loss` adds it with the weight
    `loss_weight`.
    """

    is_backbone = cacheable = supports_packing = supports_parallelism = True

    def __init__(
        self, num_layers: int, hidden_size: int, num_experts: int, top_k: int = 2, loss_weight: float = 0.0
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= num_experts or num_experts < 2:
            raise ConfigError(
                f"A router cannot choose {top_k} of {num_experts} experts. It needs 2 or more to choose from."
            )
        self.top_k = top_k
        self.loss_weights = {"balancing_loss": loss_weight} if loss_weight else {}
        self.gates = nn.ModuleList(
            new_linear(hidden_size, num_experts, std=0.02, bias=False) for _ in range(num_layers)
        )

    def routing_forward(self, hidden_states: Tensor, **kw_args: Any) -> tuple[Tensor, Tensor]:
        """Return the weights and the indices of each token's chosen experts, both [tokens, top_k]."""
        logits = apply_in_own_type(self.gates[kw_args["layer_id"]], hidden_states.flatten(0, -2))
        kw_args["output_this_layer"]["router_logits"] = logits
        best, experts = at_least_fp32(logits).topk(self.top_k)
        return best.softmax(-1), experts

    @hook
    def head_forward(self, hidden_states: Tensor, **kw_args: Any) -> dict[str, Tensor]:
        """Compute the balancing loss over all layers and real tokens.

        It is the number of experts times the sum, over experts, of their share of the tokens times their mean router
        probability.
        """
        reported = [layer["router_logits"] for layer in kw_args["layer_outputs"] if "router_logits" in layer]
        if not reported:  # a hook has skipped every MLP
            return {"balancing_loss": hidden_states.new_zeros(())}
        probs = at_least_fp32(torch.stack(reported)).softmax(-1)
        experts, real = probs.size(-1), kw_args["real_tokens"]
        chosen = F.one_hot(probs.topk(self.top_k).indices, experts).sum(-2)
        counts = probs.new_ones(probs.size(1)) if real is None else real.expand(hidden_states.shape[:2]).flatten()
        weights = counts[:, None] / (counts.sum().clamp(min=1) * len(probs))
        token_share = (chosen * weights).sum((0, 1))
        mean_prob = (probs * weights).sum((0, 1))
        return {"balancing_loss": experts * (token_share * mean_prob).sum()}
