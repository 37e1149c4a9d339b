"""The collectives at the borders of a tensor-parallel region, each with its backward pass."""

from typing import Any

import torch

from sat.mpu.group import Group
from sat.mpu.initialize import current_group
from sat.sharding import ShardSpec


def copy_to_model_parallel_region(x: torch.Tensor, group: Group | None = None) -> torch.Tensor:
    """Hand a tensor that every rank holds to work that differs by rank. Backward sums the gradients."""
    group = group or current_group()
    return x if group.size == 1 else _Copy.apply(x, group)


def reduce_from_model_parallel_region(x: torch.Tensor, group: Group | None = None) -> torch.Tensor:
    """Sum the ranks' partial results."""
    group = group or current_group()
    return x if group.size == 1 else _Reduce.apply(x, group)


def gather_from_model_parallel_region(
    x: torch.Tensor, group: Group | None = None, spec: ShardSpec | None = None
) -> torch.Tensor:
    """Join the ranks' last dimensions: end to end, or undoing the division that `spec` describes."""
    group = group or current_group()
    return x if group.size == 1 else _Gather.apply(x, group, _along_last(x, spec, x.size(-1) * group.size))


def scatter_to_model_parallel_region(x: torch.Tensor, group: Group | None = None) -> torch.Tensor:
    """Keep this rank's slice of the last dimension."""
    group = group or current_group()
    return x if group.size == 1 else _Scatter.apply(x, group, _along_last(x, None, x.size(-1)))


def sum_gradient_if_partial(x: torch.Tensor, group: Group) -> torch.Tensor:
    """Feed a head that may or may not reduce its own gradient.

    Heads written for SwissArmyTransformer multiply by the sharded embedding and leave the sum to the caller. Others
    are whole or reduce for themselves, and a sum would multiply their gradient. Only the first kind differs by rank.
    """
    return x if group.size == 1 else _SumIfPartial.apply(x, group)


def _along_last(x: torch.Tensor, spec: ShardSpec | None, size: int) -> ShardSpec:
    dim = x.dim() - 1
    return ShardSpec(dim, (size,)) if spec is None else ShardSpec(dim, spec.segments, spec.unit, spec.pad)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Group) -> torch.Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.group.all_reduce(grad), None


class _SumIfPartial(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Group) -> torch.Tensor:
        ctx.group = group
        return x.clone()  # a view could not be edited in place by the head

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = ctx.group.all_reduce(grad.float())
        spread = ctx.group.all_reduce((grad.float() * ctx.group.size - total).norm())
        # The margin allows for kernels that are not deterministic. An overflow takes the sum, so all ranks see it.
        return torch.where(spread <= 1e-2 * total.norm(), grad, total.to(grad.dtype)), None


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Group) -> torch.Tensor:
        return group.all_reduce(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Group, spec: ShardSpec) -> torch.Tensor:
        ctx.group, ctx.spec = group, spec
        return spec.join(group.all_gather(x))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.spec.split(grad, ctx.group.rank, ctx.group.size), None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Group, spec: ShardSpec) -> torch.Tensor:
        ctx.group, ctx.spec = group, spec
        return spec.split(x, group.rank, group.size)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.spec.join(ctx.group.all_gather(grad)), None, None
