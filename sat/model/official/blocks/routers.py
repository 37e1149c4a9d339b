"""Routers for a mixture of experts: mixins that choose each token's experts, and compute the balancing loss."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sat.errors import ConfigError, MixinError
from sat.hooks import hook
from sat.model.edits import Editor
from sat.model.mixin import BaseMixin
from sat.model.mixins.heads import apply_in_own_type, new_linear
from sat.model.official.blocks.experts import MixtureOfExperts
from sat.ops.precision import at_least_fp32
from sat.torch_private import has_torch_hooks
from sat.transformer_defaults import unwrapped_part


class RouterMixin(BaseMixin):
    """Routes each token to its `top_k` most likely experts, with a linear router and a softmax in each layer.

    Each layer reports its `router_logits` [tokens, experts]. The side head "balancing_loss" equals `top_k` when the
    experts are evenly loaded, and grows as the load gathers on a few. `model.loss` adds it with the weight
    `loss_weight`.

    Args:
        normalize: rescale the chosen experts' weights so that they sum to 1.
        bias: give the routers a bias.
        dense_layers: the layers that have no experts, and so no router.
    """

    is_backbone = cacheable = supports_packing = supports_parallelism = ignores_weights = True
    supports_sequence_parallelism = True

    def __init__(
        self,
        num_layers: int,
        hidden_size: int,
        num_experts: int,
        top_k: int = 2,
        loss_weight: float = 0.0,
        *,
        normalize: bool = True,
        bias: bool = False,
        dense_layers: Collection[int] = (),
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= num_experts or num_experts < 2:
            raise ConfigError(
                f"A router cannot choose {top_k} of {num_experts} experts. It needs 2 or more to choose from."
            )
        self.num_experts, self.top_k, self.normalize = num_experts, top_k, normalize
        self.loss_weights = {"balancing_loss": loss_weight} if loss_weight else {}
        self.gates = _by_layer(num_layers, dense_layers, lambda: new_linear(hidden_size, num_experts, 0.02, bias=bias))

    @classmethod
    def for_model(cls, config: Any, **options: Any) -> Self:
        """Create the router that an `ExpertsConfig` describes. `options` are further arguments of the constructor."""
        sizes = (config.num_layers, config.hidden_size, config.num_experts, config.num_experts_per_token)
        loss_weight = config.balancing_loss_weight if config.add_balancing_loss else 0.0
        return cls(*sizes, loss_weight, normalize=config.normalize_routing, dense_layers=config.dense_layers, **options)

    def attach(self, edit: Editor) -> None:
        """Check each `MixtureOfExperts`, since a token that is sent to an expert that it lacks would get nothing."""
        for layer_id, layer in enumerate(self.transformer.layers):
            mlp = unwrapped_part(layer, "mlp")
            if not isinstance(mlp, MixtureOfExperts):
                continue
            if layer_id >= len(self.gates) or isinstance(self.gates[layer_id], nn.Identity):
                raise MixinError(f"Layer {layer_id} has experts but no router. Check num_layers and dense_layers.")
            if mlp.num_experts != self.num_experts:
                raise MixinError(
                    f"The router chooses among {self.num_experts} experts, but layer {layer_id} has {mlp.num_experts}. "
                    "Set num_experts in the model's settings, or in the layer's spec."
                )

    def routing_forward(self, hidden_states: Tensor, **kw_args: Any) -> tuple[Tensor, Tensor]:
        """Return the weights and the indices of each token's chosen experts, both [tokens, top_k]."""
        logits = self.logits(hidden_states.flatten(0, -2), kw_args["layer_id"])
        kw_args["output_this_layer"]["router_logits"] = logits
        return self.choose(at_least_fp32(logits), kw_args["layer_id"])

    def logits(self, tokens: Tensor, layer_id: int) -> Tensor:
        """Map `tokens` [tokens, hidden] to a score for each expert, [tokens, experts]."""
        return apply_in_own_type(self.gates[layer_id], tokens)

    def choose(self, logits: Tensor, layer_id: int) -> tuple[Tensor, Tensor]:
        """Turn `logits` [tokens, experts] into the weights and the indices of the chosen experts."""
        best, experts = logits.topk(self.top_k)
        return best.softmax(-1) if self.normalize else logits.softmax(-1).gather(-1, experts), experts

    def probabilities(self, logits: Tensor) -> Tensor:
        """Turn `logits` [..., experts] into the distribution over experts that the balancing loss evens out."""
        return logits.softmax(-1)

    @hook
    def head_forward(self, hidden_states: Tensor, **kw_args: Any) -> dict[str, Tensor]:
        """Compute the balancing loss over all layers and real tokens.

        It is the number of experts times the sum, over experts, of their share of the tokens times their mean router
        probability.
        """
        reported = [layer["router_logits"] for layer in kw_args["layer_outputs"] if "router_logits" in layer]
        if not reported:  # a hook has skipped every MLP
            return {"balancing_loss": hidden_states.new_zeros(())}
        logits, real, shape = at_least_fp32(torch.stack(reported)), kw_args["real_tokens"], hidden_states.shape[:2]
        counts = logits.new_ones(logits.size(1)) if real is None else real.expand(shape).flatten()
        weights = counts[:, None] / (counts.sum().clamp(min=1) * len(logits))
        share = self.transformer.position_share(shape[1], kw_args)
        if share is not None:  # so that the backward pass keeps the probabilities of only this rank's positions
            logits = share.cut(logits.unflatten(1, shape), 2).flatten(1, 2)
            weights = share.cut(weights.unflatten(0, shape)).flatten(0, 1)
        probs = self.probabilities(logits)
        chosen = torch.zeros_like(probs).scatter_(-1, probs.topk(self.top_k).indices, 1.0)
        token_share = (chosen * weights).sum((0, 1))
        mean_prob = (probs * weights).sum((0, 1))
        if share is not None:
            token_share, mean_prob = share.sum(torch.stack([token_share, mean_prob]))
        return {"balancing_loss": probs.size(-1) * (token_share * mean_prob).sum()}


class SigmoidRouterMixin(RouterMixin):
    """DeepSeek-V3's router, which scores each expert with a sigmoid of its own, in fp32.

    The buffer `corrections[layer].bias` is added to the scores to choose the experts, but not to weigh them. No
    gradient reaches it, so fine-tuning leaves it as it is.

    Args:
        groups, top_groups: the experts form `groups` equal groups, and a token chooses only within the `top_groups`
            whose two best scores have the highest sum.
        scale: multiplies the weights.
    """

    is_backbone = cacheable = supports_packing = supports_parallelism = ignores_weights = True
    supports_sequence_parallelism = True

    def __init__(
        self,
        num_layers: int,
        hidden_size: int,
        num_experts: int,
        top_k: int = 2,
        loss_weight: float = 0.0,
        *,
        normalize: bool = True,
        dense_layers: Collection[int] = (),
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
    ) -> None:
        super().__init__(
            num_layers, hidden_size, num_experts, top_k, loss_weight, normalize=normalize, dense_layers=dense_layers
        )
        if groups < 1 or num_experts % groups or num_experts < 2 * groups:
            raise ConfigError(f"{num_experts} experts do not make {groups} equal groups of 2 or more.")
        if top_groups > groups or top_k > top_groups * num_experts // groups:
            raise ConfigError(
                f"A router cannot choose {top_k} experts from {top_groups} of {groups} groups of "
                f"{num_experts // groups}."
            )
        self.groups, self.top_groups, self.scale = groups, top_groups, scale
        self.corrections = _by_layer(num_layers, dense_layers, lambda: _Correction(num_experts))

    @classmethod
    def for_model(cls, config: Any, **options: Any) -> Self:
        """Create the router that a `SigmoidExpertsConfig` describes."""
        groups = {"groups": config.num_expert_groups, "top_groups": config.num_groups_per_token}
        return super().for_model(config, scale=config.routing_scale, **groups, **options)

    def logits(self, tokens: Tensor, layer_id: int) -> Tensor:
        gate, device = self.gates[layer_id], tokens.device.type
        if type(gate) is not nn.Linear or has_torch_hooks(gate):  # LoRA or ZeRO-3 needs the module to be called
            return super().logits(tokens, layer_id)
        with nullcontext() if tokens.is_meta else torch.autocast(device, enabled=False):
            return F.linear(at_least_fp32(tokens), at_least_fp32(gate.weight))

    def choose(self, logits: Tensor, layer_id: int) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid()
        corrected = scores.detach() + self.corrections[layer_id].get_buffer("bias")
        if self.top_groups < self.groups:
            by_group = corrected.unflatten(-1, (self.groups, -1))
            merit = by_group.topk(2).values.sum(-1)
            left_out = torch.ones_like(merit, dtype=torch.bool).scatter_(-1, merit.topk(self.top_groups).indices, False)
            corrected = by_group.masked_fill(left_out[..., None], -torch.inf).flatten(-2)
        experts = corrected.topk(self.top_k).indices
        weights = scores.gather(-1, experts)
        return (_normalized(weights) if self.normalize else weights) * self.scale, experts

    def probabilities(self, logits: Tensor) -> Tensor:
        return _normalized(logits.sigmoid())


class _Correction(nn.Module):
    """Holds one layer's correction of the scores. It stays in fp32, since bf16 would round its differences away."""

    bias: Tensor

    def __init__(self, num_experts: int) -> None:
        super().__init__()
        self.register_buffer("bias", torch.zeros(num_experts, dtype=torch.float32))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        converted = fn(self.bias)
        self.bias = converted if converted.element_size() >= 4 else self.bias.to(converted.device)
        return self


def _by_layer(num_layers: int, dense_layers: Collection[int], make: Callable[[], nn.Module]) -> nn.ModuleList:
    """Make a module for each layer with experts. A dense layer gets a placeholder, so that indices stay the layers'."""
    return nn.ModuleList(nn.Identity() if layer in dense_layers else make() for layer in range(num_layers))


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)  # sigmoids can all underflow to 0
