"""A grouped matmul: consecutive groups of rows, each multiplied by a matrix of its own, as experts need.

On CUDA it is torch's `grouped_mm`. On a CPU that is only a loop over `mm`, so the loop here takes its place: it skips
empty groups, and uses the kernels of `sat.kernels.matmul`. The loop is registered as an operator, so `torch.compile`
sees one call whose shapes do not depend on the routing.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.kernels import matmul
from sat.kernels.memory import empty_result

#: `grouped_mm` needs each row to start at a multiple of this many bytes.
_ALIGNMENT = 16
#: The operators read the groups' sizes on the host, which a CUDA graph cannot record.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply each group of the rows `x` [rows, inputs] by its matrix in `weights` [groups, outputs, inputs].

    `ends` [groups], of int32, says where each group ends, and the last one ends at `len(x)`. Returns [rows, outputs].
    """
    device = x.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        with torch.autocast(device, enabled=False):
            return grouped_linear(x.to(dtype), weights.to(dtype), ends)
    if _suits_grouped_mm(x, weights):
        return F.grouped_mm(x.contiguous(), weights.mT, offs=ends)
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad)
    if needs_gradient or torch.compiler.is_compiling() or x.is_meta:
        return _output_operator(x, weights, ends)
    return _output(x, weights, ends)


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
    parts = [matmul.linear(x[rows], weights[group]) for group, rows in group_spans(ends)]
    return torch.cat(parts) if parts else x.new_empty(0, weights.size(1))


def _input_gradient(grad_output: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    parts = [matmul.input_gradient(grad_output[rows], weights[group]) for group, rows in group_spans(ends)]
    return torch.cat(parts) if parts else grad_output.new_empty(0, weights.size(2))


def _weight_gradient(grad_output: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    result = empty_result(x, len(ends), grad_output.size(1), x.size(1))
    spans = dict(group_spans(ends))
    for group, gradient in enumerate(result):
        if group not in spans:
            gradient.zero_()
        elif matmul.is_emulated(x):
            gradient.copy_(matmul.weight_gradient(grad_output[spans[group]], x[spans[group]]))
        else:
            torch.mm(grad_output[spans[group]].T, x[spans[group]], out=gradient)
    return result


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
