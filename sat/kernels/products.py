"""The three matrix products of a linear layer. Each reads the weight itself, so there is no packed copy to go stale."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sat.kernels import dots, machine
from sat.kernels.machine import WIDENED_ROWS
from sat.kernels.memory import empty_result

#: Below this many weights, a special kernel's cost per call outweighs its gain.
MIN_WEIGHTS = 1 << 18
#: Weights that are made fp32 at a time.
_SLICE = 1 << 22
#: With these numbers of rows, oneDNN is faster when the weight is its input and the rows are what it packs.
_SWAPPED_ROWS = range(9, 49)
#: With fewer rows, torch's own autograd and its cache of autocast weights win.
_MANY_ROWS = 128
_TYPES = (torch.float32, torch.bfloat16, torch.float16)
#: Not an attribute of the tensor, which would go wherever a hook pickles that.
_RECIPES = WeakIdKeyDictionary()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through the fastest kernel that torch has for this CPU, type and size."""
    if torch.compiler.is_compiling() or not weight.is_cpu or weight.numel() < MIN_WEIGHTS:
        return F.linear(x, weight, bias)
    rules, rows = machine.RULES, x.numel() // weight.size(-1)
    if rows < WIDENED_ROWS and not (rules.takes_dots(weight.dtype, rows) or rules.takes_onednn(weight.dtype, rows)):
        return F.linear(x, weight, bias)
    if not (rules.enabled and machine.are_plain(x, weight, bias) and _is_well_formed(x, weight, bias)):
        return F.linear(x, weight, bias)
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        if rows < _MANY_ROWS or any(t is not None and t.dtype not in _TYPES for t in (x, weight, bias)):
            return F.linear(x, weight, bias)
        with torch.autocast("cpu", enabled=False):
            return linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    if x.dtype not in _TYPES or x.dtype != weight.dtype or (bias is not None and bias.dtype != x.dtype):
        return F.linear(x, weight, bias)
    if not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias))):
        return _output(x, weight, bias, rows)
    function, inputs = _recipe_of(x) if weight.requires_grad and rows >= _MANY_ROWS else (None, ())
    if rows >= _MANY_ROWS or x.dtype in rules.emulated:
        return _Linear.apply(x, weight, bias, function, *inputs)
    return F.linear(x, weight, bias)


def remakable(result: Tensor, function: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """Mark `result` as `function(*inputs)`. A `linear` that reads it computes it again in backward, and keeps none.

    `function` must be pure and cheap, and autograd should be keeping its inputs anyway.
    """
    if torch.compiler.is_compiling() or not machine.RULES.enabled or not machine.are_plain(result):
        return result
    is_large = result.shape[:-1].numel() >= _MANY_ROWS and result.is_contiguous() and result.dtype in _TYPES
    if is_large and not _is_saving_hooked():
        _RECIPES[result] = (function, inputs, _fingerprint(result))
    return result


def is_emulated(x: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether products in `dtype`, by default that of `x`, are slower than in fp32 where `x` is."""
    return not torch.compiler.is_compiling() and x.is_cpu and (dtype or x.dtype) in machine.RULES.emulated


def input_gradient(upstream: Tensor, weight: Tensor) -> Tensor:
    """`upstream @ weight`, from [rows, outputs] and [outputs, inputs]."""
    if _is_widened(upstream, weight):
        parts = (input_gradient(upstream[:, at].float(), weight[at].float()) for at in _slices(weight))
        return sum(parts, next(parts)).to(upstream.dtype)
    if _takes_onednn(upstream, weight):
        return _onednn_input_gradient(upstream, weight)
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not machine.are_plain(upstream, weight):
        return upstream @ weight
    return torch.mm(upstream, weight, out=empty_result(upstream, len(upstream), weight.size(1)))


def weight_gradient(upstream: Tensor, x: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`upstream.T @ x`, from [rows, outputs] and [rows, inputs], or `add_to` with that added in place."""
    if _is_widened(upstream, x):
        result = weight_gradient(upstream.float(), x.float()).to(x.dtype)
        return result if add_to is None else add_to.add_(result)
    if _takes_onednn(upstream, x) and not torch.is_grad_enabled():
        return _onednn_weight_gradient(upstream, x, add_to)
    return upstream.T @ x if add_to is None else add_to.addmm_(upstream.T, x)


def _is_well_formed(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """oneDNN reports a bad shape poorly, and misreads a strided bias."""
    is_bias_fine = bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous())
    return x.dim() >= 2 and x.shape[-1:] == weight.shape[1:] and weight.is_contiguous() and is_bias_fine


def _output(x: Tensor, weight: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    if machine.RULES.takes_dots(x.dtype, rows):
        return dots.linear(x, weight, bias, rows)
    if machine.RULES.takes_onednn(x.dtype, rows):
        onednn = torch.ops.mkldnn._linear_pointwise.default
        if rows not in _SWAPPED_ROWS:
            return onednn(x, weight, bias, "none", [], "")
        turned = onednn(weight, x.reshape(rows, -1).contiguous(), None, "none", [], "").T
        result = x.new_empty(*x.shape[:-1], len(weight))
        flat = result.view(rows, -1)
        flat.copy_(turned) if bias is None else torch.add(turned, bias, out=flat)
        return result
    is_widened = rows >= WIDENED_ROWS and x.dtype in machine.RULES.emulated
    if rows < _MANY_ROWS and not is_widened:
        return F.linear(x, weight, bias)
    result = empty_result(x, *x.shape[:-1], len(weight))
    if not is_widened:
        operands, flat = (x.reshape(rows, -1), weight.T), result.view(rows, -1)
        torch.mm(*operands, out=flat) if bias is None else torch.addmm(bias, *operands, out=flat)
        return result
    wide = x.float()
    for at in _slices(weight):
        result[..., at] = _output(wide, weight[at].float(), None if bias is None else bias[at].float(), rows)
    return result


def _slices(weight: Tensor) -> list[slice]:
    step = max(1, _SLICE // weight.size(1))
    return [slice(at, at + step) for at in range(0, len(weight), step)]


def _is_widened(upstream: Tensor, other: Tensor) -> bool:
    return is_emulated(upstream) and len(upstream) >= WIDENED_ROWS and upstream.size(1) * other.size(1) >= MIN_WEIGHTS


def _takes_onednn(upstream: Tensor, other: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and machine.RULES.onednn_gradients
        and upstream.dtype is torch.float32
        and len(upstream) >= _MANY_ROWS
        and upstream.size(1) * other.size(1) >= MIN_WEIGHTS
        and machine.are_plain(upstream, other)
    )


def _onednn_input_gradient(upstream: Tensor, weight: Tensor) -> Tensor:
    """A 1 x 1 convolution is a linear layer, and the one whose gradient torch gives to oneDNN without a copy."""
    images, x = math.gcd(len(upstream), 16), upstream.new_empty(len(upstream), weight.size(1))
    # On one thread, torch keeps a batch of fewer images from oneDNN.
    upstream, image = (t.contiguous().view(images, 1, -1, t.size(1)).permute(0, 3, 1, 2) for t in (upstream, x))
    geometry = (None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True, False, False])
    result = torch.ops.aten.convolution_backward(upstream, image, weight[:, :, None, None], *geometry)[0]
    return result.permute(0, 2, 3, 1).reshape(x.shape)


def _onednn_weight_gradient(upstream: Tensor, x: Tensor, add_to: Tensor | None) -> Tensor:
    """In slices, because this kernel copies all that it takes and gives."""
    inputs = x.to_mkldnn()

    def part(at: slice) -> Tensor:
        return torch.mkldnn_linear_backward_weights(upstream[:, at].to_mkldnn(), inputs, x, False)[0]

    if add_to is None and upstream.size(1) * x.size(1) <= _SLICE:
        return part(slice(None))
    result = x.new_zeros(upstream.size(1), x.size(1)) if add_to is None else add_to
    for at in _slices(result):
        result[at] += part(at)
    return result


def _recipe_of(x: Tensor) -> tuple[Callable[..., Tensor] | None, tuple[Tensor, ...]]:
    function, inputs, fingerprint = _RECIPES.get(x, (None, (), None))
    holds = function and not _is_saving_hooked() and x.is_contiguous() and fingerprint == _fingerprint(x)
    return (function, inputs) if holds else (None, ())


def _is_saving_hooked() -> bool:
    """As in recompute, where a recipe gains nothing, and both passes must keep the same tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _fingerprint(x: Tensor) -> tuple[int, ...]:
    """An edit through `.data` leaves the version alone, and a sum misses a change of sign, scale or order."""
    return x._version, x.data_ptr(), xxhash.xxh3_64_intdigest(x.detach().view(-1).view(torch.uint8).numpy().data)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        function: Callable[..., Tensor] | None,
        *inputs: Tensor,
    ) -> Tensor:
        ctx.function, ctx.shape = function, x.shape
        kept = (inputs if function else (x,)) if ctx.needs_input_grad[1] else ()
        ctx.save_for_backward(weight if ctx.needs_input_grad[0] else None, *kept)
        # Not a view, which autograd would forbid a hook to edit in place.
        return _output(x, weight, bias, x.shape[:-1].numel()).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *kept), wanted = ctx.saved_tensors, ctx.needs_input_grad
        upstream, grads = upstream.reshape(-1, upstream.size(-1)), list[Tensor | None]([None] * len(wanted))
        with torch.autocast("cpu", enabled=False):
            if wanted[1]:
                x = ctx.function(*kept) if ctx.function else kept[0]
                grads[1] = weight_gradient(upstream, x.reshape(len(upstream), -1))
                del x
            if wanted[0]:
                grads[0] = input_gradient(upstream, weight).view(ctx.shape)
            if wanted[2]:
                grads[2] = upstream.sum(0)
        return tuple(grads)
