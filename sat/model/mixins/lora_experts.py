"""The wrapper that adds a LoRA or DoRA update to each expert of an `ExpertsLinear`."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F

from sat.model.mixins.lora_layer import LoraLinear
from sat.model.mixins.targets import innermost
from sat.mpu.collectives import copy_to_model_parallel_region
from sat.mpu.random import per_rank_rng
from sat.ops.experts import Routing


class LoraExperts(LoraLinear):
    """Gives each expert a pair of matrices of its own. They are stacked as the experts' weights are.

    So A is [experts * r, inputs], and B is [experts * outputs, r]. Like the layer that it wraps, this returns partial
    results under tensor parallelism. The gradient of a replicated matrix is therefore summed over the ranks.
    """

    cacheable = supports_packing = supports_sequence_parallelism = True

    def forward(self, x: torch.Tensor, routes: Routing) -> torch.Tensor:  # type: ignore[override]
        """Map the rows `x` [rows, inputs] to [rows, outputs], each by its own expert."""
        base, group = innermost(self.original), self.parallel_group
        output, dropped = self.original(x, routes), x
        if self.training and self.lora_dropout.p:
            with per_rank_rng(x.device, group) if base.shard_inputs else nullcontext():
                dropped = self.lora_dropout(x)
        lora_a, lora_b = (matrix.to(x.dtype) for matrix in self.matrices())
        if base.shard_inputs:
            lora_b = copy_to_model_parallel_region(lora_b, group)
        else:
            lora_a = copy_to_model_parallel_region(lora_a, group)
        if x.is_cuda and (extra := -self.r % 8):  # CUDA's grouped matmul needs rows of whole multiples of 16 bytes
            lora_a = F.pad(lora_a.unflatten(0, (-1, self.r)), (0, 0, 0, extra)).flatten(0, 1)
            lora_b = F.pad(lora_b, (0, extra))
        update = routes.multiply(routes.multiply(dropped, lora_a), lora_b)
        if self.magnitude is None:
            return output.add(update, alpha=self.scaling)
        gain = routes.select(copy_to_model_parallel_region(self._gain(), group) if base.shard_inputs else self._gain())
        # DoRA rescales the matmul with the base weight too, but not the bias.
        plain = output if dropped is x else self.original(dropped, routes)
        if base.bias is not None:
            plain = plain - routes.select(base.local_bias())
        return (output + (gain - 1) * plain + gain * self.scaling * update).to(output.dtype)

    def _pairs(self) -> int:
        return int(innermost(self.original).count)

    def _low_rank_product(self, lora_a: torch.Tensor, lora_b: torch.Tensor) -> torch.Tensor:
        by_expert = (self._pairs(), -1)
        return torch.bmm(lora_b.unflatten(0, by_expert), lora_a.unflatten(0, by_expert)).flatten(0, 1)
