"""Linear layers and embeddings that compute a slice at a time, which lowers the peak memory of a very large layer.

Sizes need not be divisible by the number of slices, and no input is changed in place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

from sat.errors import ConfigError, did_you_mean
from sat.kernels import linear
from sat.kernels.memory import release_freed_memory
from sat.ops.precision import at_least_fp32

__all__ = ["SerializedEmbedding", "SerializedLinear"]

_MODES = ("output", "rows", "reduce")


@dataclass(frozen=True)
class _Sliced:
    """The base of the operations that work in up to `factor` slices."""

    factor: int

    def __post_init__(self) -> None:
        if type(self.factor) is not int or self.factor < 1:
            raise ConfigError(f"factor is the number of slices, 1 or more, but it is {self.factor!r}.")

    def cut(self, x: torch.Tensor, dim: int = 0) -> tuple[torch.Tensor, ...]:
        return x.split(max(1, -(-x.size(dim) // self.factor)), dim)


@dataclass(frozen=True)
class SlicedProduct(_Sliced):
    """Computes `F.linear` in slices of the output channels, of the input's rows, or of the input channels."""

    mode: str = "output"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode not in _MODES:
            raise ConfigError(
                f"mode is {self.mode!r}.{did_you_mean(str(self.mode), _MODES)} Use output, rows or reduce."
            )

    def __call__(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.mode == "rows":
            rows = self.cut(x.reshape(-1, x.size(-1)))
            return torch.cat([linear(part, weight, bias) for part in rows]).view(*x.shape[:-1], len(weight))
        if self.mode == "output":
            weights = self.cut(weight)
            biases = [None] * len(weights) if bias is None else self.cut(bias)
            return torch.cat([linear(x, w, b) for w, b in zip(weights, biases, strict=True)], -1)
        parts, weights = self.cut(x, -1), self.cut(weight, 1)
        first = linear(parts[0], weights[0], bias)
        total = at_least_fp32(first)  # half precision would round at each step
        for part, w in zip(parts[1:], weights[1:], strict=True):
            total = total + linear(part, w)
        return total.to(first.dtype)


@dataclass(frozen=True)
class SlicedLookup(_Sliced):
    """Computes `F.embedding` on one slice of the table at a time."""

    def __call__(self, ids: torch.Tensor, weight: torch.Tensor, padding_idx: int | None = None) -> torch.Tensor:
        # An id that no slice holds stays out of range, and fails as it would on the whole table.
        stand_in = torch.where((ids < 0) | (ids >= len(weight)), -1, 0).to(ids.dtype)
        result, start = weight.new_zeros(()), 0
        for table in self.cut(weight):
            stop = start + len(table)
            here = (ids >= start) & (ids < stop)
            padding = padding_idx - start if padding_idx is not None and start <= padding_idx < stop else None
            rows = F.embedding(torch.where(here, ids - start, stand_in), table, padding)
            result, start = torch.where(here[..., None], rows, result), stop
        return result


@dataclass(frozen=True)
class SlicedRun(_Sliced):
    """Applies a position-wise function, such as an MLP, to a slice of the positions at a time, with checkpointing."""

    def __call__(self, function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        parts = self.cut(x.flatten(0, -2))
        if torch.is_grad_enabled():
            outputs = [torch.utils.checkpoint.checkpoint(function, part, use_reentrant=False) for part in parts]
        else:
            outputs = [function(part) for part in parts]
        release_freed_memory(x)
        return torch.cat(outputs).unflatten(0, x.shape[:-1])


class SerializedLinear(nn.Linear):
    """An `nn.Linear` that computes in `factor` slices.

    `mode` says what is sliced: the "output" channels, the input's "rows", or the input channels ("reduce").
    """

    cacheable = supports_packing = supports_sequence_parallelism = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        factor: int,
        bias: bool = True,
        mode: str = "output",
        **placement: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias, **placement)
        self.product = SlicedProduct(factor, mode)

    @classmethod
    def from_linear(cls, layer: nn.Linear, factor: int, mode: str = "output") -> "SerializedLinear":
        """Return a serialized form of `layer`. It shares the Parameter objects, so ties and optimizers still work."""
        serialized = cls(layer.in_features, layer.out_features, factor, mode=mode, device="meta")
        serialized.weight, serialized.bias = layer.weight, layer.bias
        return serialized.train(layer.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.product(input, self.weight, self.bias)

    def deserialize(self) -> nn.Linear:
        """Return an ordinary `nn.Linear` that uses the same Parameter objects."""
        layer = nn.Linear(self.in_features, self.out_features, device="meta")
        layer.weight, layer.bias = self.weight, self.bias
        return layer.train(self.training)


class SerializedEmbedding(nn.Embedding):
    """An `nn.Embedding` that looks ids up in `factor` slices of the table. It shares the weight of `embedding`."""

    def __init__(self, embedding: nn.Embedding, factor: int) -> None:
        if not isinstance(embedding, nn.Embedding):
            raise ConfigError(
                f"SerializedEmbedding takes an nn.Embedding. For a {type(embedding).__name__} in a model, "
                "add SerializedEmbeddingMixin."
            )
        if embedding.max_norm is not None or embedding.sparse or embedding.scale_grad_by_freq:
            raise ConfigError("SerializedEmbedding does not support max_norm, sparse or scale_grad_by_freq.")
        super().__init__(
            embedding.num_embeddings, embedding.embedding_dim, embedding.padding_idx, _weight=embedding.weight.detach()
        )
        self.weight, self.lookup = embedding.weight, SlicedLookup(factor)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.lookup(input, self.weight, self.padding_idx)

    def deserialize(self) -> nn.Embedding:
        """Return an ordinary `nn.Embedding` that uses the same Parameter object."""
        embedding = nn.Embedding(
            self.num_embeddings, self.embedding_dim, self.padding_idx, _weight=self.weight.detach()
        )
        embedding.weight = self.weight
        return embedding
