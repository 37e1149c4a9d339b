"""A matrix kept in 8 or 4 bits, and the product and the lookup that read it."""

import dataclasses
import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sat.kernels import int8
from sat.kernels.products import input_gradient, linear
from sat.mpu.groups import Group
from sat.mpu.sharded import ShardedModule, is_skipping_init
from sat.sharding import ShardSpec

#: Weights that are floats at a time. On a CPU they then stay in its cache.
_CPU_SLICE, _ACCELERATOR_SLICE = 1 << 20, 1 << 26


class QuantizedWeight(ShardedModule):
    """Stands in a layer as its `weight`, divided among the ranks as that was.

    With 8 bits a weight is `codes * scales`, with a scale for each row. With 4 it is `codes * scales + offsets`, with
    both for each group of neighbours in a row, and two codes in a byte, the first in its low half. A table of tokens
    is then multiplied by `spreads` and added to `means`, by column: models put huge values on its narrowest columns.
    """

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None
    means: Tensor | None
    spreads: Tensor | None

    def __init__(
        self, weight: Tensor, bits: int, group_size: int, spec: ShardSpec | None, ranks: Group, tokens: int | None
    ) -> None:
        """`tokens` counts the rows that are no padding, if this is a table."""
        super().__init__()
        self.bits, self.shape, self.parallel_group = bits, weight.shape, ranks
        self.whole_size = math.prod(spec.whole_shape(weight.shape) if spec else weight.shape)
        rows, columns = weight.shape
        by_column = spec is not None and spec.dim == 1
        self.group_size = math.gcd(group_size, spec.size if spec and by_column else columns)
        widths = {"codes": 1} if bits == 8 else {"codes": 2, "scales": self.group_size, "offsets": self.group_size}
        for name in ("codes", "scales", "offsets") if spec else ():
            if spec and by_column and name in widths:
                self.shard_specs[name] = _narrowed(spec, widths[name])
                self.shard_specs[name].check(ranks.size, f"the {name} of a quantised layer")
            elif spec and not by_column:
                self.shard_specs[name] = spec
        kind, scales = (torch.int8, (rows,)) if bits == 8 else (torch.uint8, (rows, columns // self.group_size))
        self.register_buffer("codes", weight.new_empty(rows, columns * bits // 8, dtype=kind))
        self.register_buffer("scales", weight.new_empty(scales))
        self.register_buffer("offsets", None if bits == 8 else weight.new_empty(scales))
        for name in ("means", "spreads"):
            self.register_buffer(name, None if tokens is None else weight.new_empty(columns))
        if not (is_skipping_init() or weight.is_meta):
            self._fill(weight.detach(), by_column, tokens, spec is not None)

    @property
    def dtype(self) -> torch.dtype:
        return self.scales.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def new_zeros(self, *size: Any) -> Tensor:
        return self.scales.new_zeros(*size)

    def dense(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """These rows as floats."""
        values = self._standard(rows)
        return values if self.means is None or self.spreads is None else torch.addcmul(self.means, values, self.spreads)

    def slices(self) -> list[slice]:
        step = max(1, (_CPU_SLICE if self.codes.is_cpu else _ACCELERATOR_SLICE) // self.shape[1])
        return [slice(at, at + step) for at in range(0, len(self), step)]

    def extra_repr(self) -> str:
        return f"{self.shape[0]}, {self.shape[1]}, bits={self.bits}"

    def _standard(self, rows: slice | Tensor) -> Tensor:
        codes, scales = self.codes[rows], self.scales[rows][..., None]
        if self.offsets is None:
            return codes.to(self.dtype).mul_(scales)
        # Each half of a byte gets a byte of its own. Interleaving by index would be several times slower.
        pairs = codes.to(torch.int16)
        groups = (pairs * 16).bitwise_or_(pairs).bitwise_and_(0x0F0F).view(torch.int8).to(self.dtype)
        groups = groups.view(*scales.shape[:-1], self.group_size)
        return groups.mul_(scales).add_(self.offsets[rows][..., None]).flatten(-2)

    def _fill(self, weight: Tensor, by_column: bool, tokens: int | None, is_divided: bool) -> None:
        if self.means is not None and self.spreads is not None:
            real = weight[:tokens].split(self.slices()[0].stop)
            sums = sum(torch.stack([(part.double() ** power).sum(0) for power in range(3)]) for part in real)
            count, total, squares = self.parallel_group.all_reduce(sums) if is_divided else sums  # type: ignore[arg-type, misc]
            spread = (squares / count - (total / count) ** 2).clamp(min=0).sqrt()
            self.means.copy_(total / count)
            self.spreads.copy_(spread.clamp(min=1e-4))
        for rows in self.slices() if not by_column else [slice(None)]:  # the ranks share each row's scale
            values = weight[rows].float()
            if self.means is not None and self.spreads is not None:
                values = (values - self.means) / self.spreads
            if self.offsets is None:
                peaks = values.abs().amax(1)
                self.scales[rows] = (
                    self.parallel_group.all_reduce(peaks, dist.ReduceOp.MAX) if by_column else peaks
                ) / 127
                self.codes[rows] = _steps(values, self.scales[rows]).clamp_(-127, 127)
            else:
                values = values.unflatten(1, (-1, self.group_size))
                self.offsets[rows], self.scales[rows] = values.amin(2), (values.amax(2) - values.amin(2)) / 15
                codes = _steps(values - self.offsets[rows, :, None], self.scales[rows]).clamp_(0, 15).flatten(1)
                self.codes[rows] = codes[:, 0::2] + 16 * codes[:, 1::2]


def quantized_buffers(model: torch.nn.Module) -> list[Tensor]:
    return [buffer for module in model.modules() if isinstance(module, QuantizedWeight) for buffer in module.buffers()]


def rounds_inputs(model: torch.nn.Module) -> bool:
    """Whether a pass over a few tokens rounds as bf16 does, unlike a longer one."""
    return any(isinstance(m, QuantizedWeight) and int8.is_offered(m.codes) for m in model.modules())


def quantized_size(model: torch.nn.Module) -> int:
    """How many weights are quantised, over all ranks."""
    weights = (module for module in model.modules() if isinstance(module, QuantizedWeight))
    return sum(weight.whole_size for weight in weights)


def _steps(values: Tensor, scales: Tensor) -> Tensor:
    return torch.where(scales[..., None] > 0, values / scales[..., None], 0).round_()


def _narrowed(spec: ShardSpec, width: int) -> ShardSpec:
    """For a tensor that has one column for each `width` of the weight's."""
    unit = math.lcm(spec.unit, width) // width
    return dataclasses.replace(spec, segments=tuple(size // width for size in spec.segments), unit=unit)


def product(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. It keeps no floats of the matrix for the backward pass."""
    if int8.fits(x, codes := weight.codes):
        if (means := weight.means) is not None and weight.spreads is not None:
            shift = (x * means).sum(-1, True)
            return int8.linear(x * weight.spreads, codes, weight.scales, bias) + shift
        return int8.linear(x, codes, weight.scales, bias)
    if not (x.requires_grad and torch.is_grad_enabled()):
        y = _multiplied(x, weight)
    elif torch.compiler.is_compiling():
        y = checkpoint(lambda x: F.linear(x, weight.dense().to(x.dtype)), x, use_reentrant=False)
    else:
        y = _Product.apply(x, weight)
    return y if bias is None else y + bias.to(y.dtype)


def lookup(ids: Tensor, weight: QuantizedWeight, padding_idx: int | None = None) -> Tensor:
    return weight.dense(torch.where(ids < 0, len(weight), ids))  # a negative id must fail, not count from the end


def _multiplied(x: Tensor, weight: QuantizedWeight) -> Tensor:
    parts = [linear(x, weight.dense(rows).to(x.dtype)) for rows in weight.slices()]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: QuantizedWeight) -> Tensor:
        ctx.weight = weight
        return _multiplied(x, weight).detach()  # not a view, which a hook could not edit in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        weight, flat = ctx.weight, upstream.reshape(-1, upstream.size(-1))
        parts = (input_gradient(flat[:, rows], weight.dense(rows).to(flat.dtype)) for rows in weight.slices())
        total = next(parts).to(torch.promote_types(upstream.dtype, torch.float32))
        for part in parts:
            total += part
        return total.view(*upstream.shape[:-1], weight.shape[1]), None
