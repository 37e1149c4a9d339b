"""A mixture of many experts, whose weights are stacked so that one grouped matmul runs them all."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.model.layer_spec import LayerBuilder
from sat.model.mixins.heads import apply_in_own_type, new_linear
from sat.model.mlp import RoutedFeedForward
from sat.mpu.collectives import copy_to_model_parallel_region, reduce_from_model_parallel_region
from sat.mpu.random import per_rank_rng
from sat.mpu.sharded import ShardedModule
from sat.ops.experts import Routing, SingleExpert, plan_routes

#: Makes an MLP's inner activation from the results of its two first projections, `gate` and `up`.
Gated = Callable[[Tensor, Tensor], Tensor]


class _GatedMLP(ShardedModule):
    """What routed and shared experts have in common: the step between their projections."""

    def __init__(self, build: LayerBuilder, gated: Gated | None) -> None:
        super().__init__()
        self.activation_func, self.gated = build.activation, gated
        self.activation_dropout = build.config.activation_dropout

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        """Return the inner activation, with `activation_dropout` in training."""
        inner = self.activation_func(gate) * up if self.gated is None else self.gated(gate, up)
        if not (self.training and self.activation_dropout):
            return inner
        with per_rank_rng(inner.device, self.parallel_group):
            return F.dropout(inner, self.activation_dropout)


class Experts(_GatedMLP):
    """`count` gated MLPs of the inner size `width`, with no router. Only those that get tokens run.

    They have the layer's activation and biases. `gated(gate, up)` replaces `activation(gate) * up`, and must treat each
    row alone.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(self, build: LayerBuilder, count: int, width: int, gated: Gated | None = None) -> None:
        super().__init__(build, gated)
        self.count, hidden = count, build.config.hidden_size
        self.dense_h_to_4h = build.expert_columns(self, "dense_h_to_4h", count, hidden, width)
        self.dense_h_to_4h_gate = build.expert_columns(self, "dense_h_to_4h_gate", count, hidden, width)
        self.dense_4h_to_h = build.expert_rows(self, "dense_4h_to_h", count, width)
        #: A mixin may set this to run the experts on some of the tokens at a time, as it may for the default MLP.
        self.runner: Callable[..., Tensor] | None = None

    def forward(self, hidden_states: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Run each token of [..., hidden] through its `chosen` experts, and sum the results by their `weights`.

        Both are [tokens, experts for a token], as `routing_forward` returns them.
        """
        tokens = hidden_states.flatten(0, -2)
        if self.runner is None:
            return self._mix(tokens, weights, chosen).view_as(hidden_states)

        def mix_some(indices: Tensor) -> Tensor:
            return self._mix(*(tensor[indices[:, 0]] for tensor in (tokens, weights, chosen)))

        return self.runner(mix_some, torch.arange(len(tokens), device=tokens.device)[:, None]).view_as(hidden_states)

    def run_one(self, hidden_states: Tensor, expert: SingleExpert) -> Tensor:
        """Run all the tokens of [..., hidden] through one expert."""
        output = self._project(copy_to_model_parallel_region(hidden_states, self.parallel_group), expert)
        return reduce_from_model_parallel_region(output, self.parallel_group)

    def _mix(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        group = self.parallel_group
        routes = plan_routes(copy_to_model_parallel_region(weights, group), chosen, self.count)
        rows = routes.dispatch(copy_to_model_parallel_region(tokens, group))
        return reduce_from_model_parallel_region(routes.combine(self._project(rows, routes)).to(tokens.dtype), group)

    def _project(self, rows: Tensor, routes: Routing) -> Tensor:
        inner = self.activate(self.dense_h_to_4h_gate(rows, routes), self.dense_h_to_4h(rows, routes))
        return self.dense_4h_to_h(inner, routes)


class SharedExpert(_GatedMLP):
    """A gated MLP of the inner size `width`, which every token passes through."""

    cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(self, build: LayerBuilder, width: int, gated: Gated | None = None) -> None:
        super().__init__(build, gated)
        self.dense_h_to_4h = build.column(self, "dense_h_to_4h", build.config.hidden_size, width)
        self.dense_h_to_4h_gate = build.column(self, "dense_h_to_4h_gate", build.config.hidden_size, width)
        self.dense_4h_to_h = build.row(self, "dense_4h_to_h", width)

    def forward(self, hidden_states: Tensor) -> Tensor:
        inner = self.activate(self.dense_h_to_4h_gate(hidden_states), self.dense_h_to_4h(hidden_states))
        return self.dense_4h_to_h(inner)


class MixtureOfExperts(RoutedFeedForward):
    """An MLP of `num_experts` stacked experts, to give to a layer as `spec.replace(mlp=...)`.

    A `routing_forward` hook, such as `RouterMixin`'s, chooses among them.

    Args:
        width: the inner size of each expert. By default, the layer's `inner_hidden_size`.
        shared_width: the inner size of a further expert that every token passes through, or 0 for none.
            `mlp_forward` hooks see it as the expert after the last.
        gate_shared: scale that expert's output by the sigmoid of a learnt projection of the token.
        gated: `gated(gate, up)` replaces `activation(gate) * up`.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(
        self,
        build: LayerBuilder,
        width: int | None = None,
        shared_width: int = 0,
        gate_shared: bool = False,
        gated: Gated | None = None,
    ) -> None:
        super().__init__(build)
        config = build.config
        self.experts = Experts(build, self.num_experts, width or config.mlp_size, gated)
        self.shared_expert = SharedExpert(build, shared_width, gated) if shared_width else None
        self.shared_expert_gate = None
        if shared_width and gate_shared:
            self.shared_expert_gate = new_linear(config.hidden_size, 1, config.init_method_std, bias=False)

    def forward(self, hidden_states: Tensor, **kw_args: Any) -> Tensor:
        """Route [batch, length, hidden], and mix the experts' results, with dropout in training."""
        weights, chosen = self.route(hidden_states, kw_args)
        if self.hooks.get("mlp_forward") is None:
            output = self.experts(hidden_states, weights, chosen)
        else:
            output = self.mix_one_by_one(hidden_states, weights, chosen, kw_args)
        if self.shared_expert is not None:
            tokens = hidden_states.flatten(0, -2)
            shared = self.through_hooks(tokens, kw_args | {"expert_id": self.num_experts})
            if self.shared_expert_gate is not None:
                shared = shared * apply_in_own_type(self.shared_expert_gate, tokens).sigmoid()
            output = output + shared.view_as(output).to(output.dtype)
        return self.dropout(output) if self.training else output

    def mix_one_by_one(self, hidden_states: Tensor, weights: Tensor, chosen: Tensor, kw_args: dict[str, Any]) -> Tensor:
        """Run the experts through the `mlp_forward` hooks. They share the `matrices` of `SingleExpert` by a keyword."""
        matrices: dict[int, Any] | None = None if torch.compiler.is_compiling() else {}
        return super().mix_one_by_one(hidden_states, weights, chosen, kw_args | {"expert_matrices": matrices})

    def compute(self, hidden_states: Tensor, expert_id: int = 0, **kw_args: Any) -> Tensor:
        """Apply one expert to hidden states [..., hidden], without running any hook."""
        if expert_id == self.num_experts and self.shared_expert is not None:
            return self.shared_expert(hidden_states)
        return self.experts.run_one(
            hidden_states, SingleExpert(expert_id, self.num_experts, kw_args.get("expert_matrices"))
        )
