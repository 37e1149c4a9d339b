"""The Muon optimizer: momentum whose matrices are orthogonalised, with AdamW for all other parameters.

Orthogonalising needs a whole matrix. So each one is gathered on one of the ranks that hold it or a shard of it, which
computes its update and sends it back. The update is then the same in every layout, and no rank repeats another's work.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sat.mpu.groups import SINGLE_RANK, Group
from sat.training.config import TrainConfig
from sat.training.muon_matrices import Matrix

#: a, b and c of the Newton-Schulz step, which maps each singular value s to a s + b s^3 + c s^5. They are Keller
#: Jordan's, as in `torch.optim.Muon`: small values rise quickly, and all end near 1 without converging to it.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
#: The least norm that a matrix is divided by, so that one of zeros stays so.
_LEAST_NORM = 1e-7
#: The typical root mean square of AdamW's updates. Muon's are scaled to it, so that one learning rate serves both.
_ADAMW_RMS = 0.2
#: Parts of one shape are orthogonalised in batches of up to this many values, which bounds the scratch memory.
_BATCH_VALUES = 1 << 26


def orthogonalize(matrices: Tensor, steps: int) -> Tensor:
    """Return `matrices` [batch, rows, columns] with their singular values moved near 1, by Newton-Schulz steps."""
    if matrices.size(1) > matrices.size(2):  # so that the Gram matrix is the smaller one
        return orthogonalize(matrices.mT, steps).mT
    a, b, c = _COEFFICIENTS
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=_LEAST_NORM)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _orthogonalize_parts(whole: Tensor, matrix: Matrix, steps: int) -> None:
    """Replace each part of `whole` by its orthogonalised form, with about the root mean square of AdamW's updates."""
    rows, start = whole.movedim(matrix.dim, 0), 0
    for size, equal_parts in itertools.groupby(matrix.parts):
        count, width = len(list(equal_parts)), rows.size(1)
        stack = rows[start : start + count * size].unflatten(0, (count, size))
        for batch in stack.split(max(1, _BATCH_VALUES // (size * width))):
            # An orthogonal matrix has a root mean square of 1 / sqrt(its longer side).
            batch.copy_(orthogonalize(batch, steps) * (_ADAMW_RMS * math.sqrt(max(size, width))))
        start += count * size


def store_moment(stored: Tensor, moment: Tensor) -> None:
    """Copy `moment` into `stored`, whose dtype may have less range, without making any value infinite."""
    largest = torch.finfo(stored.dtype).max
    stored.copy_(moment.clamp(-largest, largest))


class _Job(NamedTuple):
    """The update of one parameter, and the rank that computes it, by its places in the optimizer's two groups."""

    parameter: Tensor
    group: dict[str, Any]
    copy: int
    shard: int


class Muon(torch.optim.Optimizer):
    """Trains the parameters in `groups` with Muon, and all others with `adamw`, whose groups and state it shares.

    Args:
        matrices: The description of each parameter in `groups`.
        copies: The ranks that hold the same weights, or FSDP's shards of them as DTensors.
        tensor_group: The tensor-parallel ranks.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        matrices: Mapping[Tensor, Matrix],
        adamw: torch.optim.Optimizer,
        config: TrainConfig,
        copies: Group = SINGLE_RANK,
        tensor_group: Group = SINGLE_RANK,
    ) -> None:
        super().__init__([*groups, *adamw.param_groups], adamw.defaults)
        self.state = adamw.state
        self.matrices = matrices
        self.first_moment_dtype = getattr(torch, config.first_moment_dtype)
        self._adamw, self._config, self._copies, self._tensor_group = adamw, config, copies, tensor_group
        #: The dtype in which updates are sent and orthogonalised. fp16 has too little range for the Gram matrix.
        self._dtype = torch.bfloat16 if config.bf16 else torch.float32

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._adamw.step()
        for jobs in self._rounds():
            gathered = [self._gather(self._advance_momentum(job.parameter), job) for job in jobs]
            for job, whole in zip(jobs, gathered, strict=True):
                if whole is not None:
                    _orthogonalize_parts(whole, self.matrices[job.parameter], self._config.muon_steps)
            for job, whole in zip(jobs, gathered, strict=True):
                lr = job.group["lr"]
                job.parameter.mul_(1 - lr * job.group["weight_decay"]).add_(self._send_back(whole, job), alpha=-lr)

    def _rounds(self) -> list[list[_Job]]:
        """Deal the matrices that have a gradient out to the ranks, one each in a round, with similar sizes together."""
        pending = [
            (parameter, group)
            for group in self.param_groups
            for parameter in group["params"]
            if parameter in self.matrices and parameter.grad is not None
        ]
        pending.sort(key=lambda pair: math.prod(self.matrices[pair[0]].shape))
        ranks = list(itertools.product(range(self._copies.size), range(self._tensor_group.size)))
        jobs = [_Job(*pair, *rank) for pair, rank in zip(pending, itertools.cycle(ranks))]
        return [jobs[start : start + len(ranks)] for start in range(0, len(jobs), len(ranks))]

    def _advance_momentum(self, parameter: Tensor) -> Tensor:
        """Move the momentum towards the gradient, and return Nesterov's blend of the two, as a new tensor."""
        grad, state, beta = parameter.grad, self.state[parameter], self._config.muon_momentum
        assert grad is not None
        if not state:
            state["exp_avg"] = torch.zeros_like(parameter, dtype=self.first_moment_dtype)
        momentum = state["exp_avg"].to(grad.dtype).lerp_(grad, 1 - beta)
        if momentum.dtype != self.first_moment_dtype:
            store_moment(state["exp_avg"], momentum)
        return grad.lerp(momentum, beta).to(self._dtype)

    def _gather(self, update: Any, job: _Job) -> Tensor | None:
        """Return the whole of `update` on the job's rank, and None on the others."""
        if _is_dtensor(update):
            update = update.full_tensor()
        if self._copies.rank != job.copy:
            return None
        spec = self.matrices[job.parameter].spec
        if spec is not None:
            update = spec.join(self._tensor_group.all_gather(update))
        return update if self._tensor_group.rank == job.shard else None

    def _send_back(self, whole: Tensor | None, job: _Job) -> Tensor:
        """Undo `_gather`: return the piece of the job's result that this rank's parameter covers."""
        parameter: Any = job.parameter
        matrix, ranks, shard = self.matrices[parameter], self._tensor_group, None
        if self._copies.rank == job.copy:
            shard = ranks.send_to_all(whole, job.shard, matrix.shape, self._dtype, parameter.device)
            if matrix.spec is not None:
                shard = matrix.spec.split(shard, ranks.rank, ranks.size)
        shard = self._copies.send_to_all(shard, job.copy, parameter.shape, self._dtype, parameter.device)
        if not _is_dtensor(parameter):
            return shard
        from torch.distributed.tensor import distribute_tensor  # not at the top, since only FSDP needs it

        return distribute_tensor(shard, parameter.device_mesh, parameter.placements, src_data_rank=None)


def _is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")
