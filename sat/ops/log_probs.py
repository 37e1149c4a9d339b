"""Computes the log-probabilities of target tokens from hidden states, without ever storing the full logits.

The output projection and the cross-entropy are fused, and run on a chunk of positions at a time. With a vocabulary
that is sharded over ranks, each rank projects only its own rows.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from sat.kernels import cpu
from sat.kernels.matmul import input_gradient, is_emulated, linear, weight_gradient
from sat.kernels.memory import zeros_like
from sat.mpu.groups import Group
from sat.torch_private import is_batched_gradient, retains_graph

#: The most logits in one chunk. An accelerator needs larger matmuls to stay busy.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 24, 1 << 26
#: On a CPU a chunk is projected on this many ids at a time, so that every temporary tensor stays in the cache.
_CPU_SLICE = 2048


@dataclass(frozen=True)
class Projection:
    """This rank's shard of a language head. Its rows are the ids `start:stop` of `vocab_size`, and then any padding."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    start: int
    stop: int
    vocab_size: int
    group: Group
    #: The number of slices of the vocabulary to project in turn. Above 1, the gradients need a second projection.
    slices: int = 1
    #: Rows [tokens, width] to use in place of those at `row_indices` [tokens], so that they alone can train.
    rows: torch.Tensor | None = None
    row_indices: torch.Tensor | None = None
    #: The logits are multiplied by `scale`, and then become `cap * tanh(logit / cap)` if there is a cap.
    scale: float = 1.0
    cap: float | None = None

    def scaled(self, factor: float) -> "Projection":
        """Return the projection whose final logits, after any cap, are `factor` times this one's."""
        if factor == 1:
            return self
        return replace(self, scale=self.scale * factor, cap=None if self.cap is None else self.cap * factor)


def chunk_spans(length: int, vocab_size: int, device: torch.device, batch: int = 1) -> list[slice]:
    """Cut `length` positions into chunks whose logits, for `batch` rows, are small enough to compute at once."""
    if torch.compiler.is_compiling():  # use a fixed number of chunks, or each new length would recompile
        count = 8 if length >= 32 else 1
        return [slice(i * length // count, (i + 1) * length // count) for i in range(count)]
    budget = (_CPU_CHUNK if device.type == "cpu" else _ACCELERATOR_CHUNK) // max(vocab_size, 1)
    quarter = max(8, math.ceil(length * batch / 4))  # so that a short input saves memory too
    step = max(1, min(budget, quarter) // batch)
    return [slice(at, at + step) for at in range(0, length, step)]


def target_log_probs(
    hidden: torch.Tensor, targets: torch.Tensor, projection: Projection, *, summed: bool = False
) -> torch.Tensor:
    """Return the log-probability [n] of each of `targets` [n], given the hidden states [n, width] that predict them.

    The result is in at least fp32, and is 0 where the target is -100. With `summed` it is their sum, whose gradients
    can be computed in the forward pass. That saves a second projection, and so does a frozen head.
    """
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else projection.weight.dtype
    if is_emulated(hidden, dtype) and projection.weight.dtype is torch.float32:
        dtype = torch.float32  # casting to an emulated dtype would only be slower
    chunked = _ChunkedPass(projection, dtype, targets)
    parameters = (projection.weight, projection.bias, projection.rows)
    is_frozen = not any(x is not None and x.requires_grad for x in parameters)
    function: Any = _PerToken
    if torch.is_grad_enabled() and summed:
        function = _Summed
    elif torch.is_grad_enabled() and is_frozen:
        function = _Frozen
    result = function.apply(hidden, *parameters, chunked)
    return result.sum() if summed else result


@dataclass(frozen=True)
class _ChunkedPass:
    """Projects hidden states in `dtype`, a chunk at a time, and scores them against `targets`."""

    projection: Projection
    dtype: torch.dtype
    targets: torch.Tensor

    def run(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        token_rows: torch.Tensor | None,
        needs_grad: tuple[bool, ...] = (False, False, False, False),
        grad_output: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
        """Return the log-probabilities, and the gradients of their sum, weighted by `grad_output`.

        The gradients are those of `hidden`, `weight`, `bias` and `token_rows`, or None where `needs_grad` is false.
        """
        sum_dtype = torch.promote_types(self.dtype, torch.float32)
        inputs = zip((hidden, weight, bias, token_rows), needs_grad, strict=True)
        grads = [zeros_like(x, sum_dtype) if is_needed and x is not None else None for x, is_needed in inputs]
        weight = weight.to(self.dtype)
        bias = None if bias is None else bias.to(self.dtype)
        token_rows = None if token_rows is None else token_rows.to(self.dtype)
        scale = (self.targets >= 0).to(sum_dtype) * (1 if grad_output is None else grad_output)
        result = hidden.new_empty(len(hidden), dtype=sum_dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in chunk_spans(len(hidden), len(weight), hidden.device):
                x = hidden[rows].to(self.dtype)
                chunk = _Chunk(self.projection, x, weight, bias, token_rows, self.targets[rows], any(needs_grad))
                result[rows] = chunk.log_probs()
                if any(needs_grad):
                    chunk.add_gradients(scale[rows], None if grads[0] is None else grads[0][rows], *grads[1:])
        if grads[0] is not None:
            grads[0] = self.projection.group.all_reduce(grads[0])
        return result, grads


class _Chunk:
    """Computes the log-probabilities, and then the gradients, for the hidden states `x` of one chunk of positions."""

    def __init__(
        self,
        head: Projection,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        rows: torch.Tensor | None,
        targets: torch.Tensor,
        needs_gradients: bool,
    ) -> None:
        self.head, self.x, self.weight, self.bias, self.targets = head, x, weight, bias, targets[:, None]
        self.rows = rows
        self.sum_dtype = torch.promote_types(x.dtype, torch.float32)
        size = -(-len(weight) // head.slices)
        if x.is_cpu and cpu.RULES.enabled and not torch.compiler.is_compiling():
            size = min(size, _CPU_SLICE)
        self.slices = [slice(at, min(at + size, len(weight))) for at in range(0, len(weight), size)]
        #: Whether `log_probs` keeps its results for `add_gradients`, which otherwise projects again.
        self.keeps = needs_gradients and head.slices == 1
        #: For each slice in turn: `exp(logits - peak)`, and the second result of `_logits`.
        self.kept: list[tuple[torch.Tensor, torch.Tensor | None]] = []

    def log_probs(self) -> torch.Tensor:
        """Return each target's logit minus the log-sum-exp over all slices and ranks."""
        peaks, totals, chosen = [], [], []
        for ids in self.slices:
            logits, tanh = self._logits(ids)
            columns, is_here = self._target_columns(ids)
            chosen.append(logits.gather(1, columns).masked_fill(~is_here, 0))
            peaks.append(logits.amax(1, keepdim=True).clamp(min=torch.finfo(self.sum_dtype).min))
            totals.append(logits.sub_(peaks[-1]).exp_().sum(1, keepdim=True))
            if self.keeps:
                self.kept.append((logits, tanh))
            del logits, tanh
        self.peaks, group = torch.stack(peaks), self.head.group
        self.peak = group.all_reduce(self.peaks.amax(0), dist.ReduceOp.MAX)
        total = (torch.stack(totals) * (self.peaks - self.peak).exp()).sum(0)
        picked, self.total = group.all_reduce(torch.stack([torch.stack(chosen).sum(0), total]))
        return (picked - self.peak - self.total.log()).masked_fill(self.targets < 0, 0).squeeze(1)

    def add_gradients(
        self,
        scale: torch.Tensor,
        grad_hidden: torch.Tensor | None,
        grad_weight: torch.Tensor | None,
        grad_bias: torch.Tensor | None,
        grad_rows: torch.Tensor | None,
    ) -> None:
        """Add the gradients of `(scale * log_probs).sum()` to those that are given. Call `log_probs` first."""
        # The scale's magnitude is applied after the half-precision matmuls, in which a small one would underflow.
        size = scale.abs().max().clamp(min=torch.finfo(self.sum_dtype).tiny)
        relative, size = (scale / size)[:, None], size * self.head.scale
        for ids, peak in zip(self.slices, self.peaks, strict=True):
            if self.keeps:
                grad_logits, tanh = self.kept.pop(0)
            else:
                grad_logits, tanh = self._logits(ids)
                grad_logits.sub_(peak).exp_()
            columns, is_here = self._target_columns(ids)
            grad_logits.mul_(-relative * (peak - self.peak).exp() / self.total)  # minus the softmax
            grad_logits.scatter_add_(1, columns, relative * is_here)  # plus one at the target
            if tanh is not None:
                grad_logits.mul_(tanh.square_().neg_().add_(1))
            grad_logits, tanh = grad_logits.to(self.x.dtype), None
            if grad_bias is not None:
                grad_bias[ids] += grad_logits.sum(0, dtype=self.sum_dtype) * size
            if self.rows is not None:  # their columns' gradient goes through them, and not through the weight
                columns, is_here = self._row_columns(ids)
                grad_own = grad_logits[:, columns] * is_here
                grad_logits.index_add_(1, columns, -grad_own)
                if grad_hidden is not None:
                    grad_hidden += (grad_own @ self.rows).to(self.sum_dtype) * size
                if grad_rows is not None:
                    grad_rows += grad_own.T.to(self.sum_dtype) @ self.x.to(self.sum_dtype) * size
            if grad_hidden is not None:
                grad_hidden.addcmul_(input_gradient(grad_logits, self.weight[ids]), size)
            if grad_weight is not None and grad_weight.dtype == grad_logits.dtype:
                weight_gradient(grad_logits, self.x * size, grad_weight[ids])
            elif grad_weight is not None:
                grad_weight[ids].addcmul_(weight_gradient(grad_logits, self.x), size)
            del grad_logits

    def _logits(self, ids: slice) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the logits of a slice of the vocabulary and, under a cap, the `tanh` that gives the cap's slope."""
        logits = linear(self.x, self.weight[ids], None if self.bias is None else self.bias[ids]).to(self.sum_dtype)
        if self.rows is not None:
            columns, is_here = self._row_columns(ids)
            own = torch.nn.functional.linear(self.x, self.rows, None if self.bias is None else self.bias[ids][columns])
            logits.index_add_(1, columns, (own - logits[:, columns]) * is_here)
        tanh = None
        if self.head.cap is not None:
            tanh = logits.mul_(self.head.scale / self.head.cap).tanh_()
            logits = tanh * self.head.cap
        elif self.head.scale != 1:
            logits.mul_(self.head.scale)
        logits[:, max(0, self.head.stop - self.head.start - ids.start) :] = -torch.inf  # padding
        return logits, tanh

    def _row_columns(self, ids: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the column of each of `rows` in this slice of the vocabulary, and whether it lies in the slice."""
        assert self.head.row_indices is not None
        local, width = self.head.row_indices - ids.start, ids.stop - ids.start
        return local.clamp(0, width - 1), (local >= 0) & (local < width)

    def _target_columns(self, ids: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each target's column in this slice of the vocabulary, and whether the target lies in the slice."""
        local, width = self.targets - self.head.start - ids.start, ids.stop - ids.start
        return local.clamp(0, width - 1), (local >= 0) & (local < width) & (self.targets >= 0)


class _PerToken(torch.autograd.Function):
    """Per-token log-probabilities in chunks. The backward pass recomputes the logits instead of saving them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        rows: torch.Tensor | None,
        chunked: _ChunkedPass,
    ) -> torch.Tensor:
        ctx.save_for_backward(hidden, weight, bias, rows)
        ctx.chunked = chunked
        return chunked.run(hidden, weight, bias, rows)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *ctx.chunked.run(*ctx.saved_tensors, ctx.needs_input_grad[:4], grad_output)[1], None


class _Frozen(torch.autograd.Function):
    """Per-token log-probabilities for a frozen head. Forward computes the gradients, and backward scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        rows: torch.Tensor | None,
        chunked: _ChunkedPass,
    ) -> torch.Tensor:
        values, grads = chunked.run(hidden, weight, bias, rows, (hidden.requires_grad, False, False, False))
        ctx.save_for_backward(grads[0])
        return values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad_output[:, None], None, None, None, None


class _Summed(torch.autograd.Function):
    """The sum of all tokens' log-probabilities. Forward computes the gradients, and backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        rows: torch.Tensor | None,
        chunked: _ChunkedPass,
    ) -> torch.Tensor:
        needs_grad = tuple(x is not None and x.requires_grad for x in (hidden, weight, bias, rows))
        values, grads = chunked.run(hidden, weight, bias, rows, needs_grad)
        ctx.save_for_backward(*grads)
        return values.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Scale in place if possible: the head's gradient may be the largest tensor, and memory peaks at this point.
        is_last_use = not (torch.compiler.is_compiling() or retains_graph() or is_batched_gradient(grad_output))
        scaled = torch.Tensor.mul_ if is_last_use else torch.mul
        return *(None if grad is None else scaled(grad, grad_output) for grad in ctx.saved_tensors), None
