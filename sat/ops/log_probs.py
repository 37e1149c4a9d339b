"""Log-probabilities of target tokens, a chunk of positions at a time, so that the full logits never exist."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from sat.kernels.memory import zeros_like
from sat.kernels.products import input_gradient, is_emulated, linear, weight_gradient
from sat.mpu.groups import Group

# Logits in one chunk. An accelerator needs larger products to stay busy.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 24, 1 << 26


@dataclass(frozen=True)
class Projection:
    """An output projection: this rank's rows are ids `start:stop` of `vocab_size`, followed by any padding."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    start: int
    stop: int
    vocab_size: int
    group: Group
    #: Above 1, so many slices of the rows are projected in turn, and once more for the gradients.
    slices: int = 1


def chunk_spans(length: int, vocab_size: int, device: torch.device, batch: int = 1) -> list[slice]:
    """The runs of `length` positions, in each of `batch` rows, to project at once."""
    if torch.compiler.is_compiling():  # a count that follows the length would compile again for each
        return [slice(i * length // 8, (i + 1) * length // 8) for i in range(8)] if length >= 32 else [slice(0, length)]
    budget = (_CPU_CHUNK if device.type == "cpu" else _ACCELERATOR_CHUNK) // max(vocab_size, 1)
    step = max(1, min(budget, max(8, -(-length * batch // 4))) // batch)
    return [slice(at, at + step) for at in range(0, length, step)]


def target_log_probs(
    hidden: torch.Tensor, targets: torch.Tensor, projection: Projection, *, summed: bool = False
) -> torch.Tensor:
    """The log-probability [n], in at least fp32, of each of `targets` [n] after `hidden` [n, width]; 0 for -100.

    With `summed`, their sum. Its gradient is then known in the forward pass, which saves a second projection. So is
    each token's, if the projection is frozen.
    """
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else projection.weight.dtype
    if is_emulated(hidden, dtype) and projection.weight.dtype is torch.float32:
        dtype = torch.float32  # rounding would only cost time
    job = _Job(projection, dtype, targets)
    is_frozen = not any(x is not None and x.requires_grad for x in (projection.weight, projection.bias))
    function: Any = (
        _PerToken if not torch.is_grad_enabled() else _Summed if summed else _Frozen if is_frozen else _PerToken
    )
    result = function.apply(hidden, projection.weight, projection.bias, job)
    return result.sum() if summed else result


@dataclass(frozen=True)
class _Job:
    projection: Projection
    dtype: torch.dtype
    targets: torch.Tensor

    def run(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        wanted: tuple[bool, ...] = (False, False, False),
        upstream: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
        """The log-probabilities, and the `wanted` gradients of their sum weighted by `upstream`."""
        precise = torch.promote_types(self.dtype, torch.float32)
        wanted_inputs = zip((hidden, weight, bias), wanted, strict=True)
        grads = [zeros_like(x, precise) if on and x is not None else None for x, on in wanted_inputs]
        w, b = weight.to(self.dtype), None if bias is None else bias.to(self.dtype)
        scale = (self.targets >= 0).to(precise) * (1 if upstream is None else upstream)
        result = hidden.new_empty(len(hidden), dtype=precise)
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in chunk_spans(len(hidden), len(weight), hidden.device):
                chunk = _Chunk(self.projection, hidden[rows].to(self.dtype), w, b, self.targets[rows])
                result[rows] = chunk.log_probs()
                if any(wanted):
                    chunk.add_gradients(scale[rows], None if grads[0] is None else grads[0][rows], grads[1], grads[2])
        if grads[0] is not None:
            grads[0] = self.projection.group.all_reduce(grads[0])
        return result, grads


class _Chunk:
    """Some positions against this rank's rows of the projection."""

    def __init__(
        self, head: Projection, x: torch.Tensor, w: torch.Tensor, b: torch.Tensor | None, targets: torch.Tensor
    ) -> None:
        self.head, self.x, self.w, self.b, self.targets = head, x, w, b, targets[:, None]
        self.precise = torch.promote_types(x.dtype, torch.float32)
        size = -(-len(w) // head.slices)
        self.slices = [slice(at, min(at + size, len(w))) for at in range(0, len(w), size)]
        self.kept: torch.Tensor | None = None

    def log_probs(self) -> torch.Tensor:
        peaks, totals, chosen = [], [], []
        for ids in self.slices:
            logits, (local, own) = self._logits(ids), self._place(ids)
            chosen.append(logits.gather(1, local).masked_fill(~own, 0))
            peaks.append(logits.amax(1, keepdim=True).clamp(min=torch.finfo(self.precise).min))
            totals.append(logits.sub_(peaks[-1]).exp_().sum(1, keepdim=True))
            self.kept = logits if len(self.slices) == 1 else None
            del logits
        self.peaks, group = torch.stack(peaks), self.head.group
        self.peak = group.all_reduce(self.peaks.amax(0), dist.ReduceOp.MAX)
        total = (torch.stack(totals) * (self.peaks - self.peak).exp()).sum(0)
        picked, self.total = group.all_reduce(torch.stack([torch.stack(chosen).sum(0), total]))
        return (picked - self.peak - self.total.log()).masked_fill(self.targets < 0, 0).squeeze(1)

    def add_gradients(
        self, scale: torch.Tensor, hidden: torch.Tensor | None, weight: torch.Tensor | None, bias: torch.Tensor | None
    ) -> None:
        # The scale's size stays out of the half-precision slope, where a small one would underflow.
        size = scale.abs().max().clamp(min=torch.finfo(self.precise).tiny)
        relative = (scale / size)[:, None]
        for ids, peak in zip(self.slices, self.peaks, strict=True):
            slope = self._logits(ids).sub_(peak).exp_() if self.kept is None else self.kept
            local, own = self._place(ids)
            slope.mul_(-relative * (peak - self.peak).exp() / self.total).scatter_add_(1, local, relative * own)
            slope, self.kept = slope.to(self.x.dtype), None
            if hidden is not None:
                hidden += input_gradient(slope, self.w[ids]).to(self.precise) * size
            if weight is not None and weight.dtype == slope.dtype:
                weight_gradient(slope, self.x * size, weight[ids])
            elif weight is not None:
                weight[ids].addcmul_(weight_gradient(slope, self.x), size)
            if bias is not None:
                bias[ids] += slope.sum(0, dtype=self.precise) * size
            del slope

    def _logits(self, ids: slice) -> torch.Tensor:
        logits = linear(self.x, self.w[ids], None if self.b is None else self.b[ids]).to(self.precise)
        logits[:, max(0, self.head.stop - self.head.start - ids.start) :] = -torch.inf  # padding
        return logits

    def _place(self, ids: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """Each target's column in this slice, and whether it is there at all."""
        local, width = self.targets - self.head.start - ids.start, ids.stop - ids.start
        return local.clamp(0, width - 1), (local >= 0) & (local < width) & (self.targets >= 0)


class _PerToken(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, job: _Job
    ) -> torch.Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.job = job
        return job.run(hidden, weight, bias)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *ctx.job.run(*ctx.saved_tensors, ctx.needs_input_grad[:3], upstream)[1], None


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, job: _Job
    ) -> torch.Tensor:
        values, grads = job.run(hidden, weight, bias, (hidden.requires_grad, False, False))
        ctx.save_for_backward(grads[0])
        return values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return ctx.saved_tensors[0] * upstream[:, None], None, None, None


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, job: _Job
    ) -> torch.Tensor:
        wanted = tuple(x is not None and x.requires_grad for x in (hidden, weight, bias))
        values, grads = job.run(hidden, weight, bias, wanted)
        ctx.save_for_backward(*grads)
        return values.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # The head's gradient may be the largest tensor there is, and this is the peak of a step.
        is_last_use = not (
            torch.compiler.is_compiling()
            or torch._C._autograd._get_current_graph_task_keep_graph()
            or torch._C._functorch.is_legacy_batchedtensor(upstream)
        )
        scaled = torch.Tensor.mul_ if is_last_use else torch.mul
        return *(None if grad is None else scaled(grad, upstream) for grad in ctx.saved_tensors), None
