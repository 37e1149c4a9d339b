"""The default MLP of a layer, and what it shares with every other mixture of experts: routing through hooks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from sat.kernels.matmul import activated_linear, linear
from sat.model.layer_parts import FeedForward
from sat.model.layer_spec import LayerBuilder
from sat.mpu.layers import RowParallelLinear
from sat.mpu.random import per_rank_rng
from sat.ops.activations import is_worth_recomputing
from sat.ops.experts import Routes
from sat.torch_private import callee, has_torch_hooks, must_be_called


class RoutedFeedForward(FeedForward):
    """The base class of an MLP that can have `num_experts` experts. `compute` takes the keyword `expert_id`."""

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build)
        self.num_experts = build.config.num_experts

    def route(self, hidden_states: torch.Tensor, kw_args: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        """Run `routing_forward`, and return the weights and the indices of each token's experts."""
        self._set_layer_id("mlp", kw_args)
        router = self.hooks.get("routing_forward")
        return self.route_at_random(hidden_states) if router is None else router(hidden_states, **kw_args)

    def route_at_random(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Send each token to two random experts, and return their weights and indices, each [tokens, 2].

        This is the default only. A learnt router is a `routing_forward` hook.
        """
        scores = torch.randn(hidden_states.shape[:-1].numel(), self.num_experts, device=hidden_states.device)
        scores, experts = self.parallel_group.broadcast(scores).topk(min(2, self.num_experts))
        return scores.softmax(-1).to(hidden_states.dtype), experts

    def mix_one_by_one(
        self, hidden_states: torch.Tensor, weights: torch.Tensor, chosen: torch.Tensor, kw_args: dict[str, Any]
    ) -> torch.Tensor:
        """Run each expert on its own tokens, through the `mlp_forward` hooks, and sum the results by `weights`."""

        def run(expert: int, rows: torch.Tensor) -> torch.Tensor:
            return self.through_hooks(rows, kw_args | {"expert_id": expert})

        # Under ZeRO all ranks must call the same modules and get the same gradients, whatever their tokens are.
        idle_too = torch.is_grad_enabled() or has_torch_hooks(self)
        mixed = Routes.of(weights, chosen, self.num_experts).run_each(hidden_states.flatten(0, -2), run, idle_too)
        return mixed.to(hidden_states.dtype).view_as(hidden_states)


class MLP(RoutedFeedForward):
    """The default feed-forward block: plain or gated, and with one or several experts.

    Expert 0's projections are `dense_h_to_4h`, `dense_h_to_4h_gate` and `dense_4h_to_h`. Expert e's have `_e` appended.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(self, build: LayerBuilder) -> None:
        super().__init__(build)
        config = build.config
        self.hidden_size, self.inner_hidden_size = config.hidden_size, config.mlp_size
        self.is_gated_mlp = config.is_gated_mlp
        self.activation_func = build.activation
        #: A mixin may set this to run the MLP its own way, such as in slices. It is called as `runner(mlp, x)`.
        self.runner: Callable[..., torch.Tensor] | None = None
        self.activation_dropout = config.activation_dropout
        for expert in range(config.num_experts):
            up, gate, down = _projection_names(expert)
            self.add_module(up, build.column(self, "dense_h_to_4h", config.hidden_size, config.mlp_size))
            self.add_module(down, build.row(self, "dense_4h_to_h", config.mlp_size))
            if config.is_gated_mlp:
                self.add_module(gate, build.column(self, "dense_h_to_4h_gate", config.hidden_size, config.mlp_size))

    def forward(self, hidden_states: torch.Tensor, **kw_args: Any) -> torch.Tensor:
        """Run the MLP, or the mixture of its experts, on [batch, length, hidden], with dropout in training."""
        if self.num_experts == 1:
            output = self.through_hooks(hidden_states, kw_args)
        else:
            output = self.mix_one_by_one(hidden_states, *self.route(hidden_states, kw_args), kw_args)
        return self.dropout(output) if self.training else output

    def compute(self, hidden_states: torch.Tensor, expert_id: int = 0, **kw_args: Any) -> torch.Tensor:
        """Apply one expert's projections and activation to hidden states [..., hidden], without running any hook."""
        # Without experts, a keyword `expert_id` is the caller's own, and is ignored here.
        expert_id = expert_id if self.num_experts > 1 else 0
        if self.runner is None:
            return self._project(expert_id, hidden_states)
        return self.runner(partial(self._project, expert_id), hidden_states)

    def _project(self, expert_id: int, hidden_states: torch.Tensor) -> torch.Tensor:
        up, gate, down = _projection_names(expert_id)
        inner = callee(self, up)(hidden_states)
        if self.is_gated_mlp:
            return self.project_down(torch.mul, self.activation_func(callee(self, gate)(hidden_states)), inner, by=down)
        return self.project_down(self.activation_func, inner, by=down)

    def project_down(
        self, function: Callable[..., torch.Tensor], *inputs: torch.Tensor, by: str = "dense_4h_to_h"
    ) -> torch.Tensor:
        """Apply the projection named `by` to the inner activation `function(*inputs)`, after any dropout.

        If only a bare matmul would see the activation, the backward pass may recompute it, so that it need not be kept.
        """
        if inputs[0].requires_grad and is_worth_recomputing(function) and not self.activation_dropout:
            down = getattr(self, by)
            is_bare = type(down) is RowParallelLinear and down.product is linear and not must_be_called(down)
            if is_bare and down.parallel_group.size == 1:
                return activated_linear(function, inputs, down.weight, down.bias)
        return callee(self, by)(self.dropped(function(*inputs)))

    def dropped(self, inner: torch.Tensor) -> torch.Tensor:
        """Apply `activation_dropout` to this rank's shard of the inner activation."""
        if not (self.activation_dropout and self.training):
            return inner
        with per_rank_rng(inner.device, self.parallel_group):
            return nn.functional.dropout(inner, self.activation_dropout)


def _projection_names(expert: int) -> tuple[str, str, str]:
    suffix = f"_{expert}" if expert > 0 else ""
    return "dense_h_to_4h" + suffix, "dense_h_to_4h_gate" + suffix, "dense_4h_to_h" + suffix
