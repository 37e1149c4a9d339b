"""Cuts a stream of samples into each rank's micro-batches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import torch
from torch.utils import _pytree
from torch.utils.data import DataLoader, Dataset

from sat.errors import DataError
from sat.training.config import TrainConfig
from sat.training.interrupts import shield_worker
from sat.training.layout import Layout
from sat.training.seeding import derive_seed, seed_all

#: From samples, and how many of them are real, to a batch. The others only fill it, and must count for nothing.
Collate = Callable[[list[Any], int], Any]


@dataclass(frozen=True)
class MicroBatch:
    data: Any
    #: The real samples in it. Near the end of the data there may be none, but every rank must still run.
    count: int
    seed: int
    #: Given the model and the data, it runs in place of the task's `loss` or `evaluate`.
    call: Callable[[Any, Any], Any] | None = None

    def pin_memory(self) -> Self:
        """The loader calls this, in a thread of its own."""
        return replace(self, data=_pytree.tree_map_only(torch.Tensor, torch.Tensor.pin_memory, self.data))

    def data_on(self, device: torch.device) -> Any:
        def moved(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.to(device, non_blocking=device.type == "cuda" and value.is_pinned())
            # Containers that pytree cannot open may have `to` as well, such as a tokenizer's output.
            return value.to(device) if callable(getattr(value, "to", None)) else value

        return _pytree.tree_map(moved, self.data)


def micro_batches(
    stream: Any, positions: range, size: int, rounds_of: int, collate: Collate, config: TrainConfig, layout: Layout
) -> Iterator[MicroBatch]:
    """This rank's share of `positions`, in a multiple of `rounds_of` micro-batches of `size`."""
    stride = size * layout.data.size
    rounds = -(-len(positions) // (stride * rounds_of)) * rounds_of
    first = positions.start + size * layout.data.rank
    batches = _Batches(stream, positions.stop, size, collate, config.seed, fills=layout.pipe.size > 1)
    options: dict[str, Any] = {"num_workers": config.num_workers, "collate_fn": _same}
    if config.num_workers:  # without them, pinning would only be one more copy that the step waits for
        options |= {"prefetch_factor": config.prefetch_factor, "worker_init_fn": shield_worker}
        options["pin_memory"] = layout.device.type == "cuda"
    starts = range(first, first + rounds * stride, stride)
    for batch in DataLoader(batches, None, sampler=starts, **options):
        if isinstance(batch, DataError):
            raise batch
        yield batch


def in_step(batches: Iterable[MicroBatch], layout: Layout, fills: bool = False) -> Iterator[list[MicroBatch]]:
    """The batches, a few at a time, while any rank has more. If one rank cannot read its own, all raise.

    With `fills`, a rank that has run out gets batches that count for nothing, and so makes as many passes as the rest.
    """
    remaining, world, spare = iter(batches), layout.world, list[MicroBatch]()
    size = 1 if layout.pipe.size == 1 else 4 * layout.pipe.size  # a pipeline runs empty each time that its ranks meet
    while True:
        own = world.together(lambda: list(islice(remaining, size)))
        counts = world.gather_objects(len(own))
        if not any(counts):
            return
        if fills and not spare and min(counts) < max(counts):
            spare = [replace(next(some[0] for some in world.gather_objects(own[:1]) if some), count=0)]
        yield own + spare * (max(counts) - len(own))


@dataclass
class _Batches(Dataset[MicroBatch | DataError]):
    stream: Any
    stop: int
    size: int
    collate: Collate
    seed: int
    fills: bool

    def __getitem__(self, start: int) -> MicroBatch | DataError:
        seed_all(derive_seed(self.seed, "data", start))  # a dataset may draw random numbers
        try:
            samples = [self.stream[position] for position in range(start, min(start + self.size, self.stop))]
            count = len(samples)
            lacking = (self.size if self.fills else 1) - count
            samples += [self.stream[0]] * lacking if lacking > 0 else []
        except DataError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return error
        return MicroBatch(self.collate(samples, count), count, derive_seed(self.seed, "step", start))


def _same(batch: Any) -> Any:
    return batch
