"""Weight matrices quantized to 8 or 4 bits, with the matmul and the embedding lookup that read them."""

import copy
import dataclasses
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sat.kernels.codes import ACCELERATOR_SLICE, CPU_SLICE, dequantize
from sat.kernels.matmul import input_gradient, linear
from sat.kernels.memory import WeightPool, empty_weight
from sat.kernels.quantized import MIN_WEIGHTS, quantized_linear
from sat.mpu.groups import Group
from sat.mpu.sharded import ShardedModule, is_skipping_init
from sat.ops import quantizing
from sat.sharding import ShardSpec


class QuantizedWeight(ShardedModule):
    """A quantized matrix that takes the place of a layer's `weight`, and is sharded over the ranks as that was.

    With 8 bits a weight is `codes * scales`, with one scale for each row. With 4 bits it is `codes * scales + offsets`,
    with a scale and an offset for each `group_size` neighbours in a row. Two codes then share a byte, the first in its
    low half. An embedding table is standardised by column first, with `means` and `spreads`, because models multiply
    its narrowest columns by huge values.
    """

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None
    means: Tensor | None
    spreads: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        bits: int,
        group_size: int,
        spec: ShardSpec | None,
        ranks: Group,
        tokens: int | None,
        read_rows: quantizing.RowReader | None = None,
        pool: WeightPool | None = None,
    ) -> None:
        """Quantize this rank's `weight`. For an embedding table, `tokens` is its number of rows without padding.

        `read_rows` gives the values, if `weight` may not hold them. The codes are allocated from `pool`.
        """
        super().__init__()
        empty = pool.empty if pool else empty_weight
        self.bits, self.shape, self.parallel_group = bits, weight.shape, ranks
        self.full_size = math.prod(spec.full_shape(weight.shape) if spec else weight.shape)
        rows, columns = weight.shape
        by_column = spec is not None and spec.dim == 1
        self.group_size = math.gcd(group_size, spec.size if spec and by_column else columns)
        if bits == 8:
            self.register_buffer("codes", empty((rows, columns), torch.int8, weight.device))
            self.register_buffer("scales", weight.new_empty(rows))
            self.register_buffer("offsets", None)
            weights_per_column = {"codes": 1}
        else:
            self.register_buffer("codes", empty((rows, columns // 2), torch.uint8, weight.device))
            self.register_buffer("scales", weight.new_empty(rows, columns // self.group_size))
            self.register_buffer("offsets", weight.new_empty(rows, columns // self.group_size))
            weights_per_column = {"codes": 2, "scales": self.group_size, "offsets": self.group_size}
        if spec and by_column:
            for name, width in weights_per_column.items():
                self.shard_specs[name] = _packed_spec(spec, width)
                self.shard_specs[name].check(ranks.size, f"the {name} of a quantised layer")
        elif spec:
            for name in ("codes", "scales", "offsets"):
                self.shard_specs[name] = spec
        for name in ("means", "spreads"):
            self.register_buffer(name, None if tokens is None else weight.new_empty(columns))
        if not (is_skipping_init() or weight.is_meta):
            quantizing.fill(self, read_rows or weight.detach().__getitem__, tokens)

    @property
    def dtype(self) -> torch.dtype:
        return self.scales.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def new_zeros(self, *size: Any) -> Tensor:
        return self.scales.new_zeros(*size)

    def dense(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """Return these rows of the matrix, dequantized."""
        values = self._dequantize(rows)
        return values if self.means is None or self.spreads is None else torch.addcmul(self.means, values, self.spreads)

    def row_range(self, rows: slice) -> "QuantizedWeight":
        """Return these rows, such as one expert's, as a quantized matrix that shares this one's memory."""
        part = copy.copy(self)
        own = {"codes": self.codes[rows], "scales": self.scales[rows]}
        own |= {} if self.offsets is None else {"offsets": self.offsets[rows]}
        vars(part).update(_buffers=self._buffers | own, shape=torch.Size((len(own["codes"]), self.shape[1])))
        return part

    def slices(self) -> list[slice]:
        """Cut the rows into slices that are small enough to dequantize at once."""
        step = max(1, (CPU_SLICE if self.codes.is_cpu else ACCELERATOR_SLICE) // self.shape[1])
        return [slice(at, at + step) for at in range(0, len(self), step)]

    def extra_repr(self) -> str:
        return f"{self.shape[0]}, {self.shape[1]}, bits={self.bits}"

    def _dequantize(self, rows: slice | Tensor) -> Tensor:
        """Return these rows as floats, before an embedding table's `means` and `spreads` are applied."""
        return dequantize(self.codes[rows], self.scales[rows], None if self.offsets is None else self.offsets[rows])


def quantized_buffers(model: torch.nn.Module) -> list[Tensor]:
    """Return the codes, scales and other buffers of every quantized weight in `model`."""
    return [buffer for module in model.modules() if isinstance(module, QuantizedWeight) for buffer in module.buffers()]


def rounds_inputs(model: torch.nn.Module) -> bool:
    """Whether `model` may use a quantized kernel, which rounds the inputs of a short pass to 16 bits."""
    return any(isinstance(m, QuantizedWeight) and m.codes.numel() >= MIN_WEIGHTS for m in model.modules())


def quantized_size(model: torch.nn.Module) -> int:
    """Return the number of weights in `model` that are quantized, counting the shards of all ranks."""
    weights = (module for module in model.modules() if isinstance(module, QuantizedWeight))
    return sum(weight.full_size for weight in weights)


def _packed_spec(spec: ShardSpec, width: int) -> ShardSpec:
    """Convert a weight's shard spec to that of a tensor with one column for each `width` of the weight's columns."""
    unit = math.lcm(spec.unit, width) // width
    return dataclasses.replace(spec, segments=tuple(size // width for size in spec.segments), unit=unit)


def product(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` with a quantized weight, without saving the dequantized matrix for the backward pass."""
    if not torch.is_grad_enabled() and (y := _by_kernel(x, weight, bias)) is not None:
        return y
    if not (x.requires_grad and torch.is_grad_enabled()):
        y = _dequantized_matmul(x, weight)
    elif torch.compiler.is_compiling():
        y = checkpoint(lambda x: F.linear(x, weight.dense().to(x.dtype)), x, use_reentrant=False)
    else:
        y = _QuantizedMatmul.apply(x, weight)
    return y if bias is None else y + bias.to(y.dtype)


def lookup(ids: Tensor, weight: QuantizedWeight, padding_idx: int | None = None) -> Tensor:
    """Compute `F.embedding` with a quantized table. `padding_idx` is ignored, since the table gets no gradient."""
    return weight.dense(torch.where(ids < 0, len(weight), ids))  # a negative id must fail, not count from the end


def _by_kernel(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor | None:
    stored: Any = weight._buffers  # attribute lookups on a module are slow, and this runs for every product
    if stored["means"] is None:
        return quantized_linear(x, stored["codes"], stored["scales"], stored["offsets"], bias)
    y = quantized_linear(x * stored["spreads"], stored["codes"], stored["scales"], stored["offsets"], bias)
    return None if y is None else y.add_((x * stored["means"]).sum(-1, True))


def _dequantized_matmul(x: Tensor, weight: QuantizedWeight) -> Tensor:
    parts = [linear(x, weight.dense(rows).to(x.dtype)) for rows in weight.slices()]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class _QuantizedMatmul(torch.autograd.Function):
    """Multiplies by a quantized weight, and dequantizes it again in the backward pass, a slice at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: QuantizedWeight) -> Tensor:
        ctx.weight = weight
        return _dequantized_matmul(x, weight).detach()  # not a view, which a hook could not edit in place

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        weight, flat = ctx.weight, grad_output.reshape(-1, grad_output.size(-1))
        parts = (input_gradient(flat[:, rows], weight.dense(rows).to(flat.dtype)) for rows in weight.slices())
        total = next(parts).to(torch.promote_types(grad_output.dtype, torch.float32))
        for part in parts:
            total += part
        return total.view(*grad_output.shape[:-1], weight.shape[1]), None
