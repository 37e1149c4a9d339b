"""The arithmetic of a mixture of experts: sorting tokens by expert, and a linear layer that holds all the experts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from sat.kernels.grouped import grouped_linear
from sat.mpu.collectives import copy_to_model_parallel_region
from sat.mpu.layers import Device, InitMethod, ParallelLinear, initializer
from sat.sharding import ShardSpec

__all__ = ["ExpertsLinear", "Routes", "clamped_swiglu"]


def clamped_swiglu(gate: Tensor, up: Tensor, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    """gpt-oss's activation: `gate * sigmoid(alpha * gate) * (up + 1)`, after capping `gate` and `|up|` at `limit`."""
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


@dataclass(frozen=True)
class Routes:
    """A router's choices, sorted by expert. Each choice of each token is one row of the experts' input."""

    #: [rows] The expert of each row, in rising order.
    experts: Tensor
    #: [rows] The place of each row among the router's flattened choices.
    order: Tensor
    #: [experts] Where each expert's rows end, as int32.
    ends: Tensor
    #: [tokens, choices] The router's weights.
    weights: Tensor

    @classmethod
    def of(cls, weights: Tensor, chosen: Tensor, count: int) -> Self:
        """Sort a router's result, each [tokens, choices], for `count` experts. No value is read on the host.

        A choice that is no expert's index, such as -1, adds nothing to its token.
        """
        valid = chosen.clamp(0, count - 1)
        experts, order = valid.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(count, device=chosen.device), right=True, out_int32=True)
        return cls(experts, order, ends, weights * (valid == chosen))

    def dispatch(self, tokens: Tensor) -> Tensor:
        """Copy `tokens` [tokens, hidden] to the rows [rows, hidden] that the experts take."""
        return tokens.index_select(0, self.order // self.weights.size(1))

    def combine(self, outputs: Tensor) -> Tensor:
        """Sum the experts' `outputs` [rows, hidden] by the router's weights, to [tokens, hidden].

        Each token gathers its own rows, since adding rows into tokens would round differently from run to run on a GPU.
        """
        by_token = outputs.index_select(0, self.order.argsort()).unflatten(0, self.weights.shape)
        return (by_token * self.weights[..., None]).sum(1)

    def run_each(self, tokens: Tensor, run: Callable[[int, Tensor], Tensor], idle_too: bool) -> Tensor:
        """Mix the experts by calling `run(expert, its rows)` for each. This reads their sizes on the host, once.

        An expert that got no token is skipped, unless `idle_too` is set.
        """
        sizes = self.ends.diff(prepend=self.ends.new_zeros(1)).tolist()
        idle_too = idle_too or torch.compiler.is_compiling() or not len(tokens)
        parts = self.dispatch(tokens).split(sizes)
        return self.combine(torch.cat([run(e, rows) for e, rows in enumerate(parts) if idle_too or len(rows)]))


class ExpertsLinear(ParallelLinear):
    """One linear layer for each of `count` experts. Their matrices are stacked in `weight` [count * outputs, inputs].

    Under tensor parallelism every rank has a shard of every expert: of its outputs, or of its inputs with
    `shard_inputs`. The layer itself sends nothing between the ranks. Its caller sums the input's gradient or the
    partial outputs, once for all the experts.
    """

    cacheable = supports_packing = True

    def __init__(
        self,
        count: int,
        input_size: int,
        output_size: int,
        *,
        shard_inputs: bool = False,
        bias: bool = False,
        init_method: InitMethod | None = None,
        params_dtype: torch.dtype = torch.float,
        module: nn.Module | None = None,
        name: str | None = None,
        skip_init: bool = False,
        device: Device = None,
    ) -> None:
        """The sizes are those of one expert. The other arguments are those of `ColumnParallelLinear`."""
        super().__init__(input_size, output_size)
        self.count, self.shard_inputs = count, shard_inputs
        spec = ShardSpec(1, (input_size,)) if shard_inputs else ShardSpec(0, (output_size,) * count)
        init = initializer(init_method, skip_init, module=module, name=name)
        fill = None if init is None else partial(_fill_each, init, output_size)
        self._add_weight((count * output_size, input_size), spec, fill, dtype=params_dtype, device=device)
        if bias:
            self.register_sharded("bias", self.weight.new_zeros(count * output_size), None if shard_inputs else spec)
        else:
            self.register_parameter("bias", None)
        self._report_weight_ready(init)

    def forward(self, x: Tensor, routes: Routes) -> Tensor:
        """Map the sorted rows `x` [rows, inputs] to [rows, outputs], each by its own expert."""
        y = grouped_linear(x, self.by_expert(self.weight), routes.ends)
        bias = self.local_bias()
        return y if bias is None else y + self.by_expert(bias)[routes.experts].to(y.dtype)

    def by_expert(self, stacked: Tensor) -> Tensor:
        """View a tensor [count * rows, ...], such as the weight, as [count, rows, ...]."""
        return stacked.unflatten(0, (self.count, -1))

    def local_bias(self) -> Tensor | None:
        """Return what this rank adds of the bias. Where the ranks' outputs are summed, each adds an equal share."""
        group = self.parallel_group
        if self.bias is None or not self.shard_inputs or group.size == 1:
            return self.bias
        return copy_to_model_parallel_region(self.bias, group) / group.size

    def extra_repr(self) -> str:
        return f"{self.count} experts, {super().extra_repr()}"


def _fill_each(init: Callable[[Tensor], Any], rows: int, weight: Tensor) -> None:
    for matrix in weight.split(rows):
        init(matrix)
