"""Biases on the attention scores, for `log_attention_weights`, that a long input never has to hold whole."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sat.errors import MixinError
from sat.ops.lazy import Description, LazyTensor, can_defer, description_of

#: Up to these sizes, writing a mask or a bias out costs less than working by blocks.
SHORT_QUERIES, SHORT_PAIRS = 32, 512 * 512


def is_short(queries: int, keys: int) -> bool:
    return queries <= SHORT_QUERIES or queries * keys <= SHORT_PAIRS


class DescribedBias(Description):
    """A bias as a function of a block of the scores. `keys` does not count the `prefix`, whose bias is 0."""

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
        """[..., queries, keys + prefix]."""
        bias = self.function(queries, keys, *(self.tensors if tensors is None else tensors))
        bias = bias.expand(*bias.shape[:-2], queries.stop - queries.start, keys.stop - keys.start)
        return F.pad(bias, (0, self.prefix)) if self.prefix else bias

    def build(self) -> Tensor:
        with torch.set_grad_enabled(self.needs_grad):  # the first reader may be one that only logs
            return self.block(slice(0, self.queries), slice(0, self.keys)).clone()

    def tensor(self) -> Tensor:
        return _WithGradient.apply(self, *self.tensors) if self.needs_grad else LazyTensor(self)


class _WithGradient(torch.autograd.Function):
    """Joins a lazy bias to the graph. A hook's own autograd Function sends its gradient to the tensor it was given."""

    @staticmethod
    def forward(ctx: Any, bias: DescribedBias, *tensors: Tensor) -> Tensor:
        ctx.bias = bias
        return LazyTensor(bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        bias = ctx.bias
        tensors = tuple(x.detach().requires_grad_(x.requires_grad) for x in bias.tensors)
        with torch.enable_grad():
            bias.block(slice(0, bias.queries), slice(0, bias.keys), tensors).backward(upstream)
        return None, *(x.grad for x in tensors)


def lazy_bias(function: Callable[..., Tensor], queries: int, keys: int, *tensors: Tensor) -> Tensor:
    """A bias [..., queries, keys], which the kernel computes a block at a time if the input is long.

    `function(queries, keys, *tensors)` is given two slices, and returns that block of the bias. Whatever it needs a
    gradient for must be among `tensors`. To any other reader the result is an ordinary tensor.
    """
    if not can_defer() or is_short(queries, keys):
        return function(slice(0, queries), slice(0, keys), *tensors)
    return DescribedBias(function, tensors, queries, keys).tensor()


def alibi_bias(slopes: Tensor, key_positions: Tensor, queries: int) -> Tensor:
    """[batch, heads, queries, keys]: each head's slope times the key's position less the query's.

    `slopes` is [heads], and `key_positions` [batch, keys], of which the queries are the last.
    """
    return lazy_bias(_alibi_block, queries, key_positions.size(1), slopes, key_positions[:, -queries:], key_positions)


def _alibi_block(queries: slice, keys: slice, slopes: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    distances = key_positions[:, None, None, keys].float() - query_positions[:, None, queries, None].float()
    return slopes[:, None, None] * distances


def relative_bias(by_offset: Tensor, queries: int) -> Tensor:
    """[1, heads, queries, keys]: a bias that depends only on how far the key lies after the query.

    `by_offset` is [heads, queries + keys - 1], for the offsets from 1 - keys to queries - 1.
    """

    def block(asking: slice, seen: slice, by_offset: Tensor) -> Tensor:
        diagonals = by_offset[:, queries - asking.stop + seen.start : queries - asking.start + seen.stop - 1]
        return diagonals.unfold(1, seen.stop - seen.start, 1).flip(1)[None]

    return lazy_bias(block, queries, by_offset.size(1) - queries + 1, by_offset)


def with_bias(kw_args: dict[str, Any], bias: Tensor) -> dict[str, Any]:
    """A hook's keywords, with `bias` on the scores besides any that is there already. A lazy bias stays lazy."""
    given = kw_args.get("log_attention_weights")
    return kw_args | {"log_attention_weights": bias if given is None else _sum(bias, given)}


def described_bias(bias: object) -> DescribedBias | None:
    description = description_of(bias)
    return description if isinstance(description, DescribedBias) else None


def cut(x: Tensor, queries: slice, keys: slice) -> Tensor:
    """A block of a mask or a bias, which may have a single row or column that stands for all."""
    x = torch.atleast_2d(x)
    return x[..., queries if x.size(-2) > 1 else slice(None), keys if x.size(-1) > 1 else slice(None)]


def _sum(a: Tensor, b: Tensor) -> Tensor:
    described = [bias for bias in map(described_bias, (a, b)) if bias is not None]
    if not described or any(bias.prefix for bias in described):
        return a + b
    queries, keys = torch.broadcast_shapes(a.shape, b.shape)[-2:]
    (first, first_tensors), (second, second_tensors) = _as_function(a), _as_function(b)

    def block(asking: slice, seen: slice, *tensors: Tensor) -> Tensor:
        count = len(first_tensors)
        return first(asking, seen, *tensors[:count]) + second(asking, seen, *tensors[count:])

    return lazy_bias(block, queries, keys, *first_tensors, *second_tensors)


def _as_function(bias: Tensor) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]]:
    if (described := described_bias(bias)) is not None:
        return described.function, described.tensors
    return lambda queries, keys, bias: cut(bias, queries, keys), (bias,)
