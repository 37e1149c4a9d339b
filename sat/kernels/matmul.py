"""The matmuls of a linear layer (its output, input gradient and weight gradient), by the fastest kernel for this CPU.

`sat.kernels.cpu` decides which kernels are used. Each reads the weight tensor itself, so there is no packed copy that
an edit could leave stale.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.kernels import cpu, native, operators
from sat.kernels.cpu import MIN_UPCAST_ROWS
from sat.kernels.memory import empty_result
from sat.torch_private import has_saved_tensor_hooks, onednn_linear

#: For a weight with fewer elements, a special kernel's cost per call outweighs its gain.
_MIN_WEIGHTS = 1 << 18
#: How many elements of a half-precision weight are upcast to fp32 at a time.
_SLICE = 1 << 22
#: With fewer rows, torch's own autograd and its cache of autocast weights are faster.
_MANY_ROWS = 128
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, origin: tuple[Any, ...] = ()) -> Tensor:
    """Compute `F.linear(x, weight, bias)` with the fastest kernel for this CPU, dtype and size.

    Only `activated_linear` passes `origin`: the function that has just made `x`, and then its arguments.
    """
    if not weight.is_cpu or weight.numel() < _MIN_WEIGHTS:
        return F.linear(x, weight, bias)
    if torch.compiler.is_compiling():
        result = operators.linear(x, weight, bias)
        return F.linear(x, weight, bias) if result is None else result
    rules, rows = cpu.RULES, x.numel() // weight.size(-1)
    if rows <= native.MAX_ROWS and (result := native.linear(x, weight, bias)) is not None:
        return result
    if rows < MIN_UPCAST_ROWS and not rules.uses_onednn(weight.dtype, rows):
        return F.linear(x, weight, bias)
    if not (rules.enabled and cpu.are_ordinary_tensors(x, weight, bias) and _is_well_formed(x, weight, bias)):
        return F.linear(x, weight, bias)
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        if rows < _MANY_ROWS or any(t is not None and t.dtype not in _DTYPES for t in (x, weight, bias)):
            return F.linear(x, weight, bias)
        with torch.autocast("cpu", enabled=False):
            bias = None if bias is None else bias.to(dtype)
            return linear(x.to(dtype), weight.to(dtype), bias, origin if x.dtype is dtype else ())
    if x.dtype not in _DTYPES or x.dtype != weight.dtype or (bias is not None and bias.dtype != x.dtype):
        return F.linear(x, weight, bias)
    if not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias))):
        return _forward(x, weight, bias, rows)
    if rows < _MANY_ROWS and x.dtype not in rules.emulated:
        return F.linear(x, weight, bias)
    # Activation checkpointing matches the saved tensors of its two passes by their order, and only one of those passes
    # may come with an `origin`, as when a torch hook is removed in between.
    if origin and not has_saved_tensor_hooks():
        return _Linear.apply(x, weight, bias, *origin)
    return _Linear.apply(x, weight, bias, None)


def activated_linear(
    activation: Callable[..., Tensor], inputs: tuple[Tensor, ...], weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Compute `linear(activation(*inputs), weight, bias)`. On a CPU, backward runs the pure `activation` again.

    That saves keeping its result, and costs nothing where autograd keeps the `inputs` anyway. No other code sees the
    result, so nothing can have edited it.
    """
    return linear(activation(*inputs), weight, bias, (activation, *inputs))


def is_emulated(x: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether `x` is on a CPU that has no matmul instructions for `dtype` (by default its own), so fp32 is faster."""
    return not torch.compiler.is_compiling() and x.is_cpu and (dtype or x.dtype) in cpu.RULES.emulated


# The output


def _is_well_formed(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the shapes fit and the memory is contiguous. oneDNN explains a bad shape poorly, and misreads strides."""
    is_bias_fine = bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous())
    return x.dim() >= 2 and x.shape[-1:] == weight.shape[1:] and weight.is_contiguous() and is_bias_fine


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    if cpu.RULES.uses_onednn(x.dtype, rows):
        return onednn_linear(x, weight, bias)
    if rows >= MIN_UPCAST_ROWS and x.dtype in cpu.RULES.emulated:
        result, x_fp32 = empty_result(x, *x.shape[:-1], len(weight)), x.float()
        for part in _row_slices(weight):
            result[..., part] = _forward(
                x_fp32, weight[part].float(), None if bias is None else bias[part].float(), rows
            )
        return result
    if rows < _MANY_ROWS:
        return F.linear(x, weight, bias)
    result = empty_result(x, *x.shape[:-1], len(weight))
    if bias is None:
        torch.mm(x.reshape(rows, -1), weight.T, out=result.view(rows, -1))
    else:
        torch.addmm(bias, x.reshape(rows, -1), weight.T, out=result.view(rows, -1))
    return result


def _row_slices(weight: Tensor) -> list[slice]:
    step = max(1, _SLICE // weight.size(1))
    return [slice(start, start + step) for start in range(0, len(weight), step)]


# The gradients


def input_gradient(grad_output: Tensor, weight: Tensor) -> Tensor:
    """Return a linear layer's gradient for its input: `grad_output` [rows, outputs] @ `weight` [outputs, inputs]."""
    if _should_upcast(grad_output, weight):
        parts = (input_gradient(grad_output[:, part].float(), weight[part].float()) for part in _row_slices(weight))
        return functools.reduce(torch.add, parts).to(grad_output.dtype)
    if _uses_onednn_gradient(grad_output, weight):
        return _onednn_input_gradient(grad_output, weight)
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not cpu.are_ordinary_tensors(grad_output, weight):
        return grad_output @ weight
    return torch.mm(grad_output, weight, out=empty_result(grad_output, len(grad_output), weight.size(1)))


def weight_gradient(grad_output: Tensor, x: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Return a linear layer's gradient for its weight: `grad_output.T` [outputs, rows] @ `x` [rows, inputs].

    With `add_to`, the gradient is added to that tensor in place, and the sum is returned.
    """
    if _should_upcast(grad_output, x):
        result = weight_gradient(grad_output.float(), x.float()).to(x.dtype)
        return result if add_to is None else add_to.add_(result)
    if _uses_onednn_gradient(grad_output, x) and not torch.is_grad_enabled():
        return _onednn_weight_gradient(grad_output, x, add_to)
    return grad_output.T @ x if add_to is None else add_to.addmm_(grad_output.T, x)


def _should_upcast(grad_output: Tensor, other: Tensor) -> bool:
    return (
        is_emulated(grad_output)
        and len(grad_output) >= MIN_UPCAST_ROWS
        and grad_output.size(1) * other.size(1) >= _MIN_WEIGHTS
    )


def _uses_onednn_gradient(grad_output: Tensor, other: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and cpu.RULES.onednn_gradients
        and grad_output.dtype is torch.float32
        and len(grad_output) >= _MANY_ROWS
        and grad_output.size(1) * other.size(1) >= _MIN_WEIGHTS
        and cpu.are_ordinary_tensors(grad_output, other)
    )


def _onednn_input_gradient(grad_output: Tensor, weight: Tensor) -> Tensor:
    """Compute the input gradient as that of a 1 x 1 convolution, which torch hands to oneDNN without a copy."""
    images = math.gcd(len(grad_output), 16)  # on one thread, torch does not use oneDNN for a batch of under 16 images

    def as_images(rows: Tensor) -> Tensor:
        return rows.contiguous().view(images, 1, -1, rows.size(1)).permute(0, 3, 1, 2)

    x = grad_output.new_empty(len(grad_output), weight.size(1))
    # The bias sizes, stride, padding, dilation, transposition, output padding, groups, and the gradients wanted.
    settings = (None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True, False, False])
    grads = torch.ops.aten.convolution_backward(
        as_images(grad_output), as_images(x), weight[:, :, None, None], *settings
    )
    return grads[0].permute(0, 2, 3, 1).reshape(x.shape)


def _onednn_weight_gradient(grad_output: Tensor, x: Tensor, add_to: Tensor | None) -> Tensor:
    """Compute the weight gradient with oneDNN, a slice at a time because this kernel copies its inputs and result."""
    inputs = x.to_mkldnn()

    def gradient_of(outputs: slice) -> Tensor:
        return torch.mkldnn_linear_backward_weights(grad_output[:, outputs].to_mkldnn(), inputs, x, False)[0]

    if add_to is None and grad_output.size(1) * x.size(1) <= _SLICE:
        return gradient_of(slice(None))
    result = x.new_zeros(grad_output.size(1), x.size(1)) if add_to is None else add_to
    for outputs in _row_slices(result):
        result[outputs] += gradient_of(outputs)
    return result


class _Linear(torch.autograd.Function):
    """A linear layer on this module's kernels. Given an `activation`, it saves that one's `inputs` in place of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Any, *inputs: Tensor) -> Tensor:
        ctx.shape, ctx.activation = x.shape, activation
        for_weight_gradient = (inputs or (x,)) if ctx.needs_input_grad[1] else ()
        ctx.save_for_backward(weight if ctx.needs_input_grad[0] else None, *for_weight_gradient)
        # Detached, because autograd would forbid a hook to edit a view in place.
        return _forward(x, weight, bias, x.shape[:-1].numel()).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        needs_grad = ctx.needs_input_grad
        grad_output = grad_output.reshape(-1, grad_output.size(-1))
        grads: list[Tensor | None] = [None] * len(needs_grad)
        with torch.autocast("cpu", enabled=False):
            if needs_grad[1]:
                x = ctx.activation(*saved) if ctx.activation else saved[0]
                grads[1] = weight_gradient(grad_output, x.reshape(len(grad_output), -1))
                del x
            if needs_grad[0]:
                grads[0] = input_gradient(grad_output, weight).view(ctx.shape)
            if needs_grad[2]:
                grads[2] = grad_output.sum(0)
        return tuple(grads)
