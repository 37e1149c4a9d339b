"""Log-probabilities of target tokens, a chunk of positions at a time, so that the full logits never exist."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from sat.kernels import linear
from sat.mpu.group import Group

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


def chunk_rows(rows: int, vocab_size: int, device: torch.device) -> int:
    """How many of `rows` positions to project at once."""
    budget = (_CPU_CHUNK if device.type == "cpu" else _ACCELERATOR_CHUNK) // max(vocab_size, 1)
    return max(1, min(budget, max(8, -(-rows // 4))))


def target_log_probs(
    hidden: torch.Tensor, targets: torch.Tensor, projection: Projection, *, summed: bool = False
) -> torch.Tensor:
    """The log-probability [n], in at least fp32, of each of `targets` [n] after `hidden` [n, width]; 0 for -100.

    With `summed`, their sum. Its gradient is then known in the forward pass, which saves a second projection.
    """
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else projection.weight.dtype
    job = _Job(projection, dtype, targets)
    function = _Summed if summed and torch.is_grad_enabled() else _PerToken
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
        head, precise = self.projection, torch.promote_types(self.dtype, torch.float32)
        inputs = (hidden, weight, bias)
        grads = [
            torch.zeros_like(x, dtype=precise) if on and x is not None else None
            for x, on in zip(inputs, wanted, strict=False)
        ]
        w, b = weight.to(self.dtype), None if bias is None else bias.to(self.dtype)
        result = hidden.new_empty(len(hidden), dtype=precise)
        step = chunk_rows(len(hidden), len(weight), hidden.device)
        with torch.autocast(hidden.device.type, enabled=False):
            for at in range(0, len(hidden), step):
                rows = slice(at, at + step)
                x, targets = hidden[rows].to(self.dtype), self.targets[rows]
                result[rows], slope = self._chunk(linear(x, w, b).to(precise), targets, any(wanted))
                if slope is None:
                    continue
                # Weights stay out of the half-precision slope, where a small one would underflow.
                scale = (targets >= 0).to(precise) if upstream is None else upstream[rows] * (targets >= 0)
                peak = scale.abs().max().clamp(min=torch.finfo(precise).tiny)
                slope = slope.mul_((scale / peak)[:, None]).to(self.dtype)
                _accumulate(grads, slope, peak, x, w, rows)
                del slope
        if grads[0] is not None:
            grads[0] = head.group.all_reduce(grads[0])
        return result, grads

    def _chunk(self, logits: torch.Tensor, targets: torch.Tensor, with_slope: bool) -> tuple[torch.Tensor, Any]:
        """Log-probabilities, and their derivative by the logits, written over the logits."""
        head = self.projection
        own = ((targets >= head.start) & (targets < head.stop))[:, None]
        local = (targets - head.start).clamp(0, logits.size(1) - 1)[:, None]
        logits[:, head.stop - head.start :] = -torch.inf
        logits -= head.group.all_reduce(logits.amax(1, keepdim=True), dist.ReduceOp.MAX)
        chosen = logits.gather(1, local).masked_fill(~own, 0)
        chosen, total = head.group.all_reduce(torch.stack([chosen, logits.exp_().sum(1, keepdim=True)]))
        values = (chosen - total.log()).squeeze(1).masked_fill(targets < 0, 0)
        return values, logits.div_(-total).scatter_add_(1, local, own.to(logits.dtype)) if with_slope else None


def _accumulate(
    grads: list[torch.Tensor | None],
    slope: torch.Tensor,
    peak: torch.Tensor,
    x: torch.Tensor,
    w: torch.Tensor,
    rows: slice,
) -> None:
    hidden, weight, bias = grads
    if hidden is not None:
        hidden[rows] = (slope @ w).to(hidden.dtype) * peak
    if weight is not None and weight.dtype == slope.dtype:
        weight.addmm_(slope.T, x * peak)
    elif weight is not None:
        weight.addcmul_(slope.T @ x, peak)
    if bias is not None:
        bias += slope.sum(0, dtype=bias.dtype) * peak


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
        return *(None if grad is None else grad * upstream for grad in ctx.saved_tensors), None
