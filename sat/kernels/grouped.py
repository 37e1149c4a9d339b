"""A grouped matmul: consecutive groups of rows, each multiplied by a matrix of its own, as experts need.

On CUDA it is torch's `grouped_mm`. On a CPU that is only a loop over `mm`, so the loop here takes its place: it skips
empty groups, and uses the kernels of `sat.kernels.matmul`. A few rows for each group take one call of sat's C kernel
instead. All this is registered as an operator, so `torch.compile` sees one call whose shapes do not depend on the
routing.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.kernels import cpu, matmul, native
from sat.kernels.memory import empty_result
from sat.torch_private import is_transformed

#: `grouped_mm` needs each row to start at a multiple of this many bytes.
_ALIGNMENT = 16
#: A matrix with fewer elements is small: the cost of each call counts, and no special kernel pays.
_SMALL = 1 << 18
#: With fewer elements, copying rows costs less than setting up an embedding bag.
_MIN_BAG = 1 << 16
#: The operators read the groups' sizes on the host, which a CUDA graph cannot record.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply each group of the rows `x` [rows, inputs] by its matrix in `weights` [groups, outputs, inputs].

    `ends` [groups], of int32, says where each group ends, and the last one ends at `len(x)`. Returns [rows, outputs].
    """
    device = x.device.type
    if not x.is_meta and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        if weights.dtype != dtype and x.size(0) < weights.size(0):  # as in decoding: cast only the matrices in use
            groups = torch.searchsorted(ends, torch.arange(x.size(0), device=x.device), right=True)
            return torch.bmm(weights[groups], x[..., None]).squeeze(-1)
        with torch.autocast(device, enabled=False):
            return grouped_linear(x.to(dtype), weights.to(dtype), ends)
    if not torch.compiler.is_compiling() and is_transformed():  # the operators below have no rules for that
        starts = [int(end) for end in ends[:-1]]  # torch 2.8 has no `tolist` here
        return torch.cat(list(map(F.linear, x.tensor_split(starts), weights.unbind())))
    if _suits_grouped_mm(x, weights):
        return F.grouped_mm(x.contiguous(), weights.mT, offs=ends)
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad)
    if needs_gradient or torch.compiler.is_compiling() or x.is_meta:
        return _output_operator(x, weights, ends)
    return _output(x, weights, ends)


def weighted_sum(rows: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    """Sum `rows` [tokens * k, width] by `weights` [tokens, k] to [tokens, width]. Row i has the weight `order[i]`.

    Each token gathers its own rows, since adding rows into tokens would round differently from run to run on a GPU.
    """
    is_fp32 = rows.dtype is torch.float32 and weights.dtype is torch.float32
    is_plain = not torch.compiler.is_compiling() and cpu.RULES.enabled and cpu.are_ordinary_tensors(rows)
    if is_fp32 and is_plain and rows.is_contiguous() and rows.numel() >= _MIN_BAG:
        return _WeightedSum.apply(rows, order, weights)
    return (rows.index_select(0, order.argsort()).unflatten(0, weights.shape) * weights[..., None]).sum(1)


def group_spans(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Yield the index and the rows of each group that is not empty. This reads `ends` on the host, once."""
    start = 0
    for group, end in enumerate(ends.tolist()):
        if end > start:
            yield group, slice(start, end)
        start = end


def _suits_grouped_mm(x: Tensor, weights: Tensor) -> bool:
    """Whether torch has one kernel for all the groups, which it has for bf16 on CUDA, from torch 2.10 on."""
    if not (x.is_cuda and x.dtype == weights.dtype == torch.bfloat16 and hasattr(F, "grouped_mm") and len(x)):
        return False
    return all(size * x.element_size() % _ALIGNMENT == 0 for size in weights.shape[1:])


def _output(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    if x.is_cpu and weights.is_contiguous() and native.is_usable():
        groups = torch.searchsorted(ends[:-1], torch.arange(x.size(0), device="cpu"), right=True)
        if (result := native.indexed_linear(x, weights.flatten(0, 1), len(weights), groups)) is not None:
            return result
    if not _is_small(weights):
        return _multiply_groups(x, weights, ends, matmul.linear)
    return _multiply_small_groups(x, weights.mT, ends)


def _input_gradient(grad_output: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    if _is_small(weights):
        return _multiply_small_groups(grad_output, weights, ends)
    return _multiply_groups(grad_output, weights, ends, matmul.input_gradient)


def _weight_gradient(grad_output: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    result, sizes = empty_result(x, len(ends), grad_output.size(1), x.size(1)), _sizes(ends)
    is_plain = _is_small(result) or not (matmul.is_emulated(x) or cpu.RULES.onednn_gradients)
    for size, grad, rows, gradient in zip(sizes, grad_output.T.split(sizes, 1), x.split(sizes), result, strict=True):
        if not size:
            gradient.zero_()
        elif is_plain:
            torch.mm(grad, rows, out=gradient)
        else:
            gradient.copy_(matmul.weight_gradient(grad.T, rows))
    return result


def _sizes(ends: Tensor) -> list[int]:
    return [end - start for start, end in itertools.pairwise([0, *ends.tolist()])]


def _multiply_groups(x: Tensor, weights: Tensor, ends: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    parts = [multiply(x[rows], weights[group]) for group, rows in group_spans(ends)]
    return torch.cat(parts) if parts else multiply(x, weights[0])


def _multiply_small_groups(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply by `matrices` [groups, inputs, outputs] straight into the result, with the fewest calls for a group."""
    result, spans = empty_result(x, x.size(0), matrices.size(2)), dict(group_spans(ends))
    sizes = [rows.stop - rows.start for rows in spans.values()]
    for group, rows, output in zip(spans, x.split_with_sizes(sizes), result.split_with_sizes(sizes), strict=True):
        torch.mm(rows, matrices[group], out=output)
    return result


def _is_small(weights: Tensor) -> bool:
    return weights.size(1) * weights.size(2) < _SMALL


class _WeightedSum(torch.autograd.Function):
    """`weighted_sum` as an embedding bag, which makes no copy of the rows. Unlike torch's, it has all derivatives."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows if weights.requires_grad else None, order, weights)
        return F.embedding_bag(order.argsort().view_as(weights), rows, mode="sum", per_sample_weights=weights).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, order, weights = ctx.saved_tensors
        tokens, own_weights = order // weights.size(1), weights.flatten()[order, None]
        grad_rows = grad.index_select(0, tokens)
        products = None if rows is None else torch.linalg.vecdot(grad_rows, rows)
        grad_rows = grad_rows * own_weights if torch.is_grad_enabled() else grad_rows.mul_(own_weights)
        return grad_rows, None, None if products is None else products[order.argsort()].view_as(weights)


# The derivatives of each of the three operators are the other two, so gradients of any order work.

_output_operator = torch.library.custom_op("sat::grouped_linear", _output, mutates_args=(), tags=_TAGS)
_input_operator = torch.library.custom_op("sat::grouped_input_grad", _input_gradient, mutates_args=(), tags=_TAGS)
_weight_operator = torch.library.custom_op("sat::grouped_weight_grad", _weight_gradient, mutates_args=(), tags=_TAGS)

_output_operator.register_fake(lambda x, weights, ends: x.new_empty(x.size(0), weights.size(1)))
_input_operator.register_fake(lambda grad, weights, ends: grad.new_empty(grad.size(0), weights.size(2)))
_weight_operator.register_fake(lambda grad, x, ends: x.new_empty(ends.size(0), grad.size(1), x.size(1)))


def _save_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    """Save each factor only if the other needs a gradient, so that frozen experts keep no activations."""
    first, second, ends = inputs
    ctx.save_for_backward(first if second.requires_grad else None, second if first.requires_grad else None, ends)


def _output_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weights, ends = ctx.saved_tensors
    grad_x = None if weights is None else _input_operator(grad, weights, ends)
    return grad_x, None if x is None else _weight_operator(grad, x, ends), None


def _input_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_output, weights, ends = ctx.saved_tensors
    first = None if weights is None else _output_operator(grad, weights, ends)
    return first, None if grad_output is None else _weight_operator(grad_output, grad, ends), None


def _weight_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_output, x, ends = ctx.saved_tensors
    first = None if x is None else _output_operator(x, grad, ends)
    return first, None if grad_output is None else _input_operator(grad_output, grad, ends), None


_output_operator.register_autograd(_output_backward, setup_context=_save_inputs)
_input_operator.register_autograd(_input_backward, setup_context=_save_inputs)
_weight_operator.register_autograd(_weight_backward, setup_context=_save_inputs)
