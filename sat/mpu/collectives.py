"""Communication between tensor-parallel ranks: differentiable collectives, cross entropy and batch broadcasts.

A model-parallel region is a stretch of the computation in which each rank works on its own shard. The four
`*_model_parallel_region` functions enter and leave one, with the matching collective in the backward pass.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from sat.errors import InputError
from sat.mpu.groups import Group, current_accelerator, current_group
from sat.sharding import ShardSpec


def copy_to_model_parallel_region(x: torch.Tensor, group: Group | None = None) -> torch.Tensor:
    """Return a replicated tensor unchanged, for each rank's own use. The backward pass sums its gradient."""
    group = group or current_group()
    return x if group.size == 1 else _Copy.apply(x, group)


def reduce_from_model_parallel_region(x: torch.Tensor, group: Group | None = None) -> torch.Tensor:
    """Sum the ranks' partial results. The backward pass hands each rank the gradient unchanged."""
    group = group or current_group()
    return x if group.size == 1 else _Reduce.apply(x, group)


def gather_from_model_parallel_region(
    x: torch.Tensor, group: Group | None = None, spec: ShardSpec | None = None
) -> torch.Tensor:
    """Concatenate the ranks' tensors along the last dimension. With a `spec`, undo the sharding that it describes."""
    group = group or current_group()
    return x if group.size == 1 else _Gather.apply(x, group, _along_last(x, spec, x.size(-1) * group.size))


def scatter_to_model_parallel_region(x: torch.Tensor, group: Group | None = None) -> torch.Tensor:
    """Return this rank's equal slice of the last dimension of a replicated tensor."""
    group = group or current_group()
    return x if group.size == 1 else _Scatter.apply(x, group, _along_last(x, None, x.size(-1)))


def sum_gradient_if_partial(x: torch.Tensor, group: Group) -> torch.Tensor:
    """Pass hidden states to a user-defined head, and sum their gradient over the ranks only if it differs by rank.

    Heads written for SwissArmyTransformer multiply by the sharded embedding and leave that sum to the caller. Other
    heads are replicated or sum for themselves, and a second sum would multiply their gradient by the number of ranks.
    """
    return x if group.size == 1 else _SumIfPartial.apply(x, group)


def vocab_parallel_cross_entropy(vocab_parallel_logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Return the cross entropy [...] of each `target` [...], without gathering the logits from the ranks.

    `vocab_parallel_logits` is this rank's shard, [..., vocabulary / ranks]. A target of -100 gives 0.
    """
    group, logits = current_group(), vocab_parallel_logits.float()
    width, skipped = logits.size(-1), target == -100
    if not torch.compiler.is_compiling() and bool((~skipped & ((target < 0) | (target >= width * group.size))).any()):
        raise InputError(f"A target is outside the vocabulary of {width * group.size}. Use -100 to skip a position.")
    logits = logits - group.all_reduce(logits.detach().amax(-1, keepdim=True), dist.ReduceOp.MAX)
    local = target - group.rank * width
    own = (local >= 0) & (local < width)
    chosen = logits.gather(-1, local.clamp(0, width - 1)[..., None]).squeeze(-1).masked_fill(~own, 0)
    total, chosen = reduce_from_model_parallel_region(torch.stack([logits.exp().sum(-1), chosen]), group)
    return (total.log() - chosen).masked_fill(skipped, 0)


def broadcast_data(
    keys: Sequence[str], data: Mapping[str, torch.Tensor] | None, datatype: torch.dtype
) -> dict[str, torch.Tensor]:
    """Send the tensors `data[key]` from the first model-parallel rank to the others, so that all get the same batch.

    The result is on this rank's device. Ranks other than the first may pass None as `data`.
    """
    group = current_group()

    def own_tensors() -> list[torch.Tensor]:
        if group.rank:
            return []
        for key in keys:
            if data is None or key not in data or data[key].dtype != datatype:
                raise InputError(f"broadcast_data needs data[{key!r}], a tensor of {datatype}, on the first rank.")
        return [data[key] for key in keys] if data else []

    tensors = group.together(own_tensors)
    shapes = group.gather_objects([tuple(tensor.shape) for tensor in tensors])[0]
    tensors = tensors or [torch.empty(shape, dtype=datatype) for shape in shapes]
    return {key: group.broadcast(tensor).to(current_accelerator()) for key, tensor in zip(keys, tensors, strict=True)}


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
