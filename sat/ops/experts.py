"""The arithmetic of a mixture of experts: sorting tokens by expert, and a linear layer that holds all the experts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sat.kernels import cpu, linear, native
from sat.kernels.grouped import group_spans, grouped_linear, weighted_sum
from sat.kernels.quantized import MIN_WEIGHTS
from sat.mpu.collectives import copy_to_model_parallel_region
from sat.mpu.layers import Device, InitMethod, ParallelLinear, initializer
from sat.ops import quantized
from sat.ops.quantized import QuantizedWeight
from sat.sharding import ShardSpec

__all__ = ["ExpertsLinear", "Routes", "Routing", "SingleExpert", "SingleToken", "clamped_swiglu", "plan_routes"]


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
        return F.embedding(self.order // self.weights.size(1), tokens)  # its backward pass is faster than indexing's

    def combine(self, outputs: Tensor) -> Tensor:
        """Sum the experts' `outputs` [rows, hidden] by the router's weights, to [tokens, hidden]."""
        return weighted_sum(outputs, self.order, self.weights)

    def multiply(self, x: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        """Multiply each row of `x` [rows, inputs] by its expert's matrix in `weight` [experts * outputs, inputs]."""
        count = self.ends.size(0)
        if (result := _by_kernel(x, weight, count, self.experts)) is not None:
            return result
        if isinstance(weight, Tensor):
            # Autograd would save a view of the weight, and so keep what ZeRO-3 has gathered until the backward pass.
            if hasattr(weight, "ds_shape") and torch.is_grad_enabled():
                return checkpoint(self._multiply_grouped, x, weight, use_reentrant=False, preserve_rng_state=False)
            return self._multiply_grouped(x, weight)
        if x.is_cpu and len(x) and not torch.compiler.is_compiling():
            spans = group_spans(self.ends)
            return torch.cat([SingleExpert(expert, count).multiply(x[rows], weight) for expert, rows in spans])
        if x.requires_grad and torch.is_grad_enabled():  # the dequantized weight is not kept for the backward pass
            return checkpoint(self._multiply_dequantized, x, weight, use_reentrant=False)
        return self._multiply_dequantized(x, weight)

    def _multiply_grouped(self, x: Tensor, weight: Tensor) -> Tensor:
        return grouped_linear(x, weight.unflatten(0, (self.ends.size(0), -1)), self.ends)

    def _multiply_dequantized(self, x: Tensor, weight: QuantizedWeight) -> Tensor:
        """Multiply with no host read. With fewer rows than experts, only the rows' own matrices are dequantized."""
        count = self.ends.size(0)
        if x.size(0) >= count:
            return self.multiply(x, weight.dense().to(x.dtype))
        outputs = weight.shape[0] // count
        matrices = weight.dense(self.experts[:, None] * outputs + torch.arange(outputs, device=x.device))
        return torch.bmm(matrices.to(x.dtype), x[..., None]).squeeze(-1)

    def select(self, values: Tensor) -> Tensor:
        """Give each row its expert's part of `values` [experts * outputs], such as a bias, as [rows, outputs]."""
        return values.view(self.ends.size(0), -1).index_select(0, self.experts)

    def run_each(self, tokens: Tensor, run: Callable[[int, Tensor], Tensor], idle_too: bool) -> Tensor:
        """Mix the experts by calling `run(expert, its rows)` for each. This reads their sizes on the host, once.

        An expert that got no token is skipped, unless `idle_too` is set.
        """
        rows = self.dispatch(tokens)
        if torch.compiler.is_compiling():  # a graph cannot hold a list of sizes, or skip an expert
            outputs = torch.zeros_like(rows)
            for expert in range(self.ends.size(0)):
                (own,) = torch.where(self.experts == expert)
                outputs.index_add_(0, own, run(expert, rows[own]).to(outputs.dtype))
            return self.combine(outputs)
        parts = enumerate(rows.split(self.ends.diff(prepend=self.ends.new_zeros(1)).tolist()))
        return self.combine(torch.cat([run(e, part) for e, part in parts if idle_too or len(part) or not len(rows)]))


@dataclass(frozen=True)
class SingleExpert:
    """Stands in for `Routes` where all the rows go to the same one of `count` experts."""

    expert: int
    count: int
    #: Each weight's matrices, by its id. If the experts of a pass share this, a weight is cut only once, and the
    #: backward pass makes one gradient of its full size in place of one for each expert.
    matrices: dict[int, tuple[Tensor, ...]] | None = None

    def multiply(self, x: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        """Multiply `x` [..., inputs] by this expert's matrix in `weight` [experts * outputs, inputs]."""
        outputs = weight.shape[0] // self.count
        rows = slice(self.expert * outputs, (self.expert + 1) * outputs)
        if isinstance(weight, QuantizedWeight):
            return quantized.product(x, weight.row_range(rows))
        trains = isinstance(weight, nn.Parameter) and weight.requires_grad and torch.is_grad_enabled()
        if self.matrices is None or not trains:
            return linear(x, weight[rows])
        if id(weight) not in self.matrices:
            self.matrices[id(weight)] = weight.chunk(self.count)
        return linear(x, self.matrices[id(weight)][self.expert])

    def select(self, values: Tensor) -> Tensor:
        """Return this expert's part [outputs] of `values` [experts * outputs]."""
        return values.view(self.count, -1)[self.expert]


@dataclass(frozen=True)
class SingleToken:
    """Stands in for `Routes` when a CPU decodes one token. Its rows go to different experts, so need no sorting."""

    #: [rows] The expert of each row.
    experts: Tensor
    count: int
    #: [1, rows] The router's weights.
    weights: Tensor

    def dispatch(self, tokens: Tensor) -> Tensor:
        return tokens.expand(self.experts.size(0), -1).contiguous()

    def combine(self, outputs: Tensor) -> Tensor:
        if outputs.dtype is self.weights.dtype and not torch.is_autocast_enabled("cpu"):
            return torch.mm(self.weights, outputs)
        return (outputs * self.weights.T).sum(0, keepdim=True)

    def multiply(self, x: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        if (result := _by_kernel(x, weight, self.count, self.experts)) is not None:
            return result
        rows = zip(self.experts.tolist(), x.split(1), strict=True)
        return torch.cat([SingleExpert(expert, self.count).multiply(row, weight) for expert, row in rows])

    def select(self, values: Tensor) -> Tensor:
        return values.view(self.count, -1).index_select(0, self.experts)


def _by_kernel(x: Tensor, weight: Tensor | QuantizedWeight, count: int, experts: Tensor) -> Tensor | None:
    """Multiply each row by its expert's matrix in one call of sat's C kernel, or return None if that does not suit."""
    if isinstance(weight, Tensor):
        return native.indexed_linear(x, weight, count, experts)
    if weight.codes.numel() < MIN_WEIGHTS:
        return None
    return native.indexed_linear(x, weight.codes, count, experts, weight.scales, weight.offsets)


#: Says which expert each row of an `ExpertsLinear`'s input goes to.
Routing = Routes | SingleExpert | SingleToken


def plan_routes(weights: Tensor, chosen: Tensor, count: int) -> Routes | SingleToken:
    """Prepare a router's result, each [tokens, choices], for `count` experts, in the cheaper of the two ways."""
    is_decoding = not (torch.compiler.is_compiling() or torch.is_grad_enabled()) and chosen.size(0) == 1
    if is_decoding and cpu.are_ordinary_tensors(chosen) and all(0 <= e < count for e in chosen.tolist()[0]):
        return SingleToken(chosen[0], count, weights)
    return Routes.of(weights, chosen, count)


class ExpertsLinear(ParallelLinear):
    """One linear layer for each of `count` experts. Their matrices are stacked in `weight` [count * outputs, inputs].

    Under tensor parallelism every rank has a shard of every expert: of its outputs, or of its inputs with
    `shard_inputs`. The layer itself sends nothing between the ranks. Its caller sums the input's gradient or the
    partial outputs, once for all the experts. The routes choose the matmul, so `product` has no effect.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True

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

    def forward(self, x: Tensor, routes: Routing) -> Tensor:
        """Map the rows `x` [rows, inputs] to [rows, outputs], each by its own expert."""
        y, bias = routes.multiply(x, self.weight), self.local_bias()
        return y if bias is None else y + routes.select(bias).to(y.dtype)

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
