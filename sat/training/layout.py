"""Arranges a run's processes into data-parallel, sequence-parallel, tensor-parallel and pipeline groups."""

import datetime
from dataclasses import dataclass

import torch
import torch.distributed as dist

from sat.errors import ShardingError
from sat.model import settings
from sat.mpu import groups
from sat.mpu.groups import SINGLE_RANK, Group
from sat.training.config import TrainConfig


@dataclass(frozen=True)
class Layout:
    """This rank's device and process groups. Each group has a `rank` and a `size`, which is 1 if it is not in use.

    Ranks are numbered as a grid [stage, data-parallel rank, sequence-parallel rank, tensor-parallel rank], so that
    the ranks which talk the most are neighbours.
    """

    device: torch.device
    #: All ranks.
    world: Group = SINGLE_RANK
    #: The ranks that hold the shards of the same layers.
    tensor: Group = SINGLE_RANK
    #: The ranks that hold the same weights, and read different samples.
    data: Group = SINGLE_RANK
    #: One rank from each stage of the pipeline.
    pipe: Group = SINGLE_RANK
    #: The first and last ranks of `pipe`, which share tied embeddings.
    ends: Group = SINGLE_RANK
    #: The ranks that read the same samples, and run their passes together: pipe x sequence x tensor.
    replica: Group = SINGLE_RANK
    #: The ranks that hold the same weights, and each run a part of the same sequences.
    sequence: Group = SINGLE_RANK
    #: All ranks with a copy of the same weights: data x sequence. Engines average gradients and shard over these.
    copies: Group = SINGLE_RANK
    #: The ranks that together hold one copy of the model: pipe x tensor.
    parts: Group = SINGLE_RANK

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0, which prints and writes the run's metrics."""
        return self.world.rank == 0

    @property
    def reports_metrics(self) -> bool:
        """Whether this rank reports its batches' metrics. The ranks that share a pass all compute the same ones."""
        return self.tensor.rank == 0 and self.sequence.rank == 0

    def describe(self) -> str:
        """Return the layout in words, such as "2 data x 4 tensor"."""
        named = {"data": self.data, "sequence": self.sequence, "tensor": self.tensor, "pipeline": self.pipe}
        return " x ".join(f"{group.size} {name}" for name, group in named.items() if group.size > 1) or "one process"


def create_layout(config: TrainConfig, tensor_size: int, needs_backend: bool) -> Layout:
    """Start torch.distributed if the run needs it, choose this rank's device, and create the process groups.

    `needs_backend` is the engine's `Engine.needs_backend`.
    """
    size, stages = groups.launch_size(), config.stages
    sequence_size = config.sequence_parallel_size
    replica_size = config.replica_size(tensor_size)
    if size % replica_size:
        also = f", sequence_parallel_size {sequence_size}" if sequence_size > 1 else ""
        raise ShardingError(
            f"model_parallel_size {tensor_size}{also} and pipeline_parallel_size {stages} need a multiple of "
            f"{replica_size} processes, but the launch has {size}. Start the run with "
            f"`torchrun --nproc-per-node {replica_size} -m sat train ...`."
        )
    if settings.as_device(config.device).type != "cpu" and ":" in config.device and size > 1:
        raise ShardingError(
            f"device is {config.device}, which every rank would use. Leave it out, and each takes its own."
        )
    if not dist.is_initialized() and (size > 1 or needs_backend):
        groups.start_distributed(datetime.timedelta(seconds=config.distributed_timeout))
    device = settings.as_device(config.device)  # only now is this rank's accelerator chosen
    if needs_backend and size > 1 and device.type != "cpu" and dist.get_backend() == "gloo":
        raise ShardingError("This layout needs a GPU for each rank. Start fewer ranks, or set device: cpu.")

    groups.initialize_model_parallel(tensor_size)
    if not dist.is_initialized():
        return Layout(device)
    world, tensor = groups.world_group(), groups.current_group()
    if stages == sequence_size == 1:
        data = groups.data_group()
        return Layout(device, world, tensor, data, replica=tensor, copies=data, parts=tensor)

    grid = torch.arange(size).view(stages, -1, sequence_size, tensor_size)
    data, replica = _group_along(grid, 1), _group_along(grid, 0, 2, 3)
    pipe = ends = sequence = SINGLE_RANK
    copies, parts = data, replica
    if stages > 1:
        pipe, ends = _group_along(grid, 0), _group_along(grid[[0, -1]], 0)
    if sequence_size > 1:
        copies, parts = _group_along(grid, 1, 2), _group_along(grid, 0, 3)
        # It may have the same ranks as `copies`, where DDP sends each bucket as soon as it is ready on a rank.
        sequence = _group_along(grid, 2, purpose="sequence")
    return Layout(device, world, tensor, data, pipe, ends, replica, sequence, copies, parts)


def _group_along(grid: torch.Tensor, *dims: int, purpose: str = "") -> Group:
    """Return this rank's group among those whose ranks differ only in these dimensions of the `grid`."""
    last = list(range(-len(dims), 0))
    return groups.own_group(grid.movedim(list(dims), last).flatten(last[0]).flatten(0, -2).tolist(), purpose)
