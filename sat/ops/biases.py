"""Attention biases, such as ALiBi's and T5's, that can be computed a block at a time.

A bias is added to the attention scores through the keyword `log_attention_weights`. For a long input the functions
here return a `LazyTensor`, so that the full [queries, keys] matrix is never stored.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.errors import MixinError
from sat.ops.lazy_tensor import Description, LazyTensor, can_defer, description_of

#: Up to these sizes, building a whole mask or bias costs less than working in blocks.
SHORT_QUERIES, SHORT_PAIRS = 32, 512 * 512


def is_short(queries: int, keys: int) -> bool:
    """Whether attention is small enough for its mask and bias to be built whole."""
    return queries <= SHORT_QUERIES or queries * keys <= SHORT_PAIRS


class DescribedBias(Description):
    """Describes a bias [..., queries, keys + prefix] by the function that computes any block of it. See `lazy_bias`.

    The `prefix` keys come after all others, and have the bias 0.
    """

    def __init__(
        self, function: Callable[..., Tensor], tensors: tuple[Tensor, ...], queries: int, keys: int, prefix: int = 0
    ) -> None:
        self.function, self.tensors, self.queries, self.keys, self.prefix = function, tensors, queries, keys, prefix
        self.needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        corner = function(slice(0, 1), slice(0, 1), *(x.detach() for x in tensors))
        if corner.requires_grad:
            raise MixinError(
                "The function given to lazy_bias reads a tensor that needs a gradient, but is not among its "
                "arguments. Pass it too: lazy_bias(function, queries, keys, tensor)."
            )
        super().__init__((*corner.shape[:-2], queries, keys + prefix), corner.dtype, corner.device)

    def block(self, queries: slice, keys: slice, tensors: tuple[Tensor, ...] | None = None) -> Tensor:
        """Return the bias of these queries for these keys and the prefix: [..., queries, keys + prefix]."""
        bias = self.function(queries, keys, *(self.tensors if tensors is None else tensors))
        bias = bias.expand(*bias.shape[:-2], queries.stop - queries.start, keys.stop - keys.start)
        return F.pad(bias, (0, self.prefix)) if self.prefix else bias

    def build(self) -> Tensor:
        # The first use may be under `no_grad`, as for logging, while a later one needs gradients.
        with torch.set_grad_enabled(self.needs_grad):
            return self.block(slice(0, self.queries), slice(0, self.keys)).clone()

    def tensor(self) -> Tensor:
        """Return the lazy tensor for this bias."""
        return _WithGradient.apply(self, *self.tensors) if self.needs_grad else LazyTensor(self)


class _WithGradient(torch.autograd.Function):
    """Gives a lazy bias a place in the autograd graph.

    A hook's own autograd Function sends its gradient to the lazy tensor that it was given, and not to the built one.
    """

    @staticmethod
    def forward(ctx: Any, bias: DescribedBias, *tensors: Tensor) -> Tensor:
        ctx.bias = bias
        return LazyTensor(bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        bias = ctx.bias
        tensors = tuple(x.detach().requires_grad_(x.requires_grad) for x in bias.tensors)
        with torch.enable_grad():
            bias.block(slice(0, bias.queries), slice(0, bias.keys), tensors).backward(grad_output)
        return None, *(x.grad for x in tensors)


def lazy_bias(function: Callable[..., Tensor], queries: int, keys: int, *tensors: Tensor) -> Tensor:
    """Return an attention bias [..., queries, keys] that is computed a block at a time if the input is long.

    `function(queries, keys, *tensors)` is given two slices, and returns that block of the bias. Whatever it needs a
    gradient for must be among `tensors`. To any other reader the result is an ordinary tensor.
    """
    if not can_defer() or is_short(queries, keys):
        return function(slice(0, queries), slice(0, keys), *tensors)
    return DescribedBias(function, tensors, queries, keys).tensor()


def alibi_bias(slopes: Tensor, key_positions: Tensor, queries: int) -> Tensor:
    """Return ALiBi's bias [batch, heads, queries, keys]: each head's slope times (key position - query position).

    `slopes` is [heads], and `key_positions` [batch, keys], of which the queries are the last.
    """
    return lazy_bias(_alibi_block, queries, key_positions.size(1), slopes, key_positions[:, -queries:], key_positions)


def _alibi_block(queries: slice, keys: slice, slopes: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    distances = key_positions[:, None, None, keys].float() - query_positions[:, None, queries, None].float()
    return slopes[:, None, None] * distances


def relative_bias(by_offset: Tensor, queries: int) -> Tensor:
    """Return a bias [1, heads, queries, keys] that depends only on (key position - query position), as T5's does.

    `by_offset` is [heads, queries + keys - 1], for the offsets from 1 - keys to queries - 1.
    """

    def block(query_span: slice, key_span: slice, by_offset: Tensor) -> Tensor:
        diagonals = by_offset[
            :, queries - query_span.stop + key_span.start : queries - query_span.start + key_span.stop - 1
        ]
        return diagonals.unfold(1, key_span.stop - key_span.start, 1).flip(1)[None]

    return lazy_bias(block, queries, by_offset.size(1) - queries + 1, by_offset)


def with_bias(kw_args: dict[str, Any], bias: Tensor) -> dict[str, Any]:
    """Return a copy of a hook's `kw_args` with `bias` added to `log_attention_weights`. A lazy bias stays lazy."""
    given = kw_args.get("log_attention_weights")
    return kw_args | {"log_attention_weights": bias if given is None else _sum(bias, given)}


def described_bias(bias: object) -> DescribedBias | None:
    """Return the description of `bias` if it is a lazy bias that has not been edited, and otherwise None."""
    description = description_of(bias)
    return description if isinstance(description, DescribedBias) else None


def slice_block(x: Tensor, queries: slice, keys: slice) -> Tensor:
    """Return the block of a mask or a bias for these queries and keys. A dimension of size 1 is left to broadcast."""
    x = torch.atleast_2d(x)
    return x[..., queries if x.size(-2) > 1 else slice(None), keys if x.size(-1) > 1 else slice(None)]


def _sum(a: Tensor, b: Tensor) -> Tensor:
    """Add two biases, lazily if either is lazy."""
    described = [bias for bias in map(described_bias, (a, b)) if bias is not None]
    if not described or any(bias.prefix for bias in described):
        return a + b
    queries, keys = torch.broadcast_shapes(a.shape, b.shape)[-2:]
    (first, first_tensors), (second, second_tensors) = _as_function(a), _as_function(b)

    def block(query_span: slice, key_span: slice, *tensors: Tensor) -> Tensor:
        count = len(first_tensors)
        return first(query_span, key_span, *tensors[:count]) + second(query_span, key_span, *tensors[count:])

    return lazy_bias(block, queries, keys, *first_tensors, *second_tensors)


def _as_function(bias: Tensor) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]]:
    described = described_bias(bias)
    if described is not None:
        return described.function, described.tensors
    return lambda queries, keys, bias: slice_block(bias, queries, keys), (bias,)
