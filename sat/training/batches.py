"""Cuts a stream of samples into each rank's micro-batches, and gives each micro-batch a seed.

A micro-batch's seed follows from its position in the data. So a checkpoint needs no random state, and the dropout is
the same whichever rank gets the micro-batch.
"""

import hashlib
import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from sat.data_utils import Stream
from sat.errors import DataError
from sat.torch_private import pytree
from sat.training.config import TrainConfig
from sat.training.interrupts import shield_worker, starting_workers
from sat.training.layout import Layout
from sat.transfers import send

#: `Task.collate`: from a list of samples, and the number of them that are real, to a batch.
Collate = Callable[[list[Any], int], Any]


def derive_seed(*parts: object) -> int:
    """Hash numbers and strings into a seed that is the same in every process, as in `derive_seed(seed, "order", 3)`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def seed_all(seed: int) -> None:
    """Seed the global random generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**64)


@dataclass(frozen=True)
class MicroBatch:
    """The input of one forward pass on one rank."""

    #: What `Task.collate` returned.
    data: Any
    #: The number of real samples. Near the end of the data there may be none, but every rank must still run.
    count: int
    #: The random generators are seeded with this before the pass.
    seed: int
    #: If set, `call(model, data)` runs in place of the task's `loss` or `evaluate`.
    call: Callable[[Any, Any], Any] | None = None

    def pin_memory(self) -> Self:
        """Return a copy with its tensors in pinned memory. The data loader calls this, in a thread of its own."""
        return replace(self, data=pytree.tree_map_only(torch.Tensor, torch.Tensor.pin_memory, self.data))

    def data_on(self, device: torch.device, host_keys: Collection[str] = ()) -> Any:
        """Return `data` with its tensors moved to `device`. If it is a dict, those under `host_keys` stay."""

        def move(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                if device.type == "cuda" and value.dtype not in (torch.int64, torch.int32) and value.is_pinned():
                    return value.to(device, non_blocking=True)  # such as images, which `send` would copy once more
                return send(value, device)
            if callable(getattr(value, "to", None)):  # a container that pytree cannot open, such as a tokenizer's
                return value.to(device)
            return value

        if host_keys and type(self.data) is dict:
            return {key: x if key in host_keys else pytree.tree_map(move, x) for key, x in self.data.items()}
        return pytree.tree_map(move, self.data)


def micro_batches(
    stream: Stream, positions: range, size: int, multiple_of: int, collate: Collate, config: TrainConfig, layout: Layout
) -> Iterator[MicroBatch]:
    """Yield this rank's share of the samples at `positions`, in micro-batches of `size`.

    The data-parallel ranks take turns. All get the same number of micro-batches, a multiple of `multiple_of`, so the
    last ones may have no real sample.
    """
    stride = size * layout.data.size
    count = math.ceil(len(positions) / (stride * multiple_of)) * multiple_of
    first = positions.start + size * layout.data.rank
    starts = range(first, first + count * stride, stride)
    dataset = _BatchDataset(stream, positions.stop, size, collate, config.seed, has_fixed_size=layout.pipe.size > 1)
    options: dict[str, Any] = {"num_workers": config.num_workers, "collate_fn": _unchanged}
    if config.num_workers:
        options["prefetch_factor"] = config.prefetch_factor
        options["worker_init_fn"] = shield_worker
        # Without workers, pinning would only be one more copy that the step waits for.
        options["pin_memory"] = layout.device.type == "cuda"
    with starting_workers():
        batches = iter(DataLoader(dataset, None, sampler=starts, **options))
    for batch in batches:
        if isinstance(batch, DataError):
            raise batch
        yield batch


def read_in_lockstep(batches: Iterable[MicroBatch], layout: Layout, pad: bool) -> Iterator[list[MicroBatch]]:
    """Yield the batches a few at a time, for as long as any rank has more. If one rank fails to read, all raise.

    With `pad`, a rank that has run out gets batches with a `count` of 0, so that it makes as many passes as the others.
    """
    remaining, world = iter(batches), layout.world
    # Each sync between ranks empties a pipeline, so it reads several batches at a time.
    size = 1 if layout.pipe.size == 1 else 4 * layout.pipe.size
    padding: list[MicroBatch] = []
    while True:
        own = world.together(lambda: list(islice(remaining, size)))
        counts = world.gather_objects(len(own))
        if not any(counts):
            return
        if pad and not padding and min(counts) < max(counts):
            example = next(found[0] for found in world.gather_objects(own[:1]) if found)
            padding = [replace(example, count=0)]
        yield own + padding * (max(counts) - len(own))


@dataclass
class _BatchDataset(Dataset[MicroBatch | DataError]):
    """A dataset whose item `start` is the whole micro-batch that begins at that position of the stream."""

    stream: Stream
    stop: int
    size: int
    collate: Collate
    seed: int
    #: Whether a short batch is padded to `size`, as a pipeline needs. Otherwise only an empty one is, to one sample.
    has_fixed_size: bool

    def __getitem__(self, start: int) -> MicroBatch | DataError:
        seed_all(derive_seed(self.seed, "data", start))  # a dataset may draw random numbers
        try:
            samples = [self.stream[position] for position in range(start, min(start + self.size, self.stop))]
            count = len(samples)
            missing = (self.size if self.has_fixed_size else 1) - count
            if missing > 0:
                samples += [self.stream[0]] * missing
            batch = self.collate(samples, count)
        except DataError as error:  # if it were raised in a worker, it would arrive wrapped in a traceback
            return error
        return MicroBatch(batch, count, derive_seed(self.seed, "step", start))


def _unchanged(batch: Any) -> Any:
    return batch
