"""Cuts a stream of samples into each rank's micro-batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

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


def micro_batches(
    stream: Any, positions: range, size: int, rounds_of: int, collate: Collate, config: TrainConfig, layout: Layout
) -> Iterator[MicroBatch]:
    """This rank's share of `positions`, in a multiple of `rounds_of` micro-batches of `size`."""
    stride = size * layout.data.size
    rounds = -(-len(positions) // (stride * rounds_of)) * rounds_of
    first = positions.start + size * layout.data.rank
    batches = _Batches(stream, positions.stop, size, collate, config.seed, fills=layout.pipe.size > 1)
    options = {"prefetch_factor": config.prefetch_factor, "worker_init_fn": shield_worker} if config.num_workers else {}
    starts = range(first, first + rounds * stride, stride)
    loader: Any = DataLoader(batches, None, sampler=starts, num_workers=config.num_workers, collate_fn=_same, **options)  # type: ignore[arg-type]
    for batch in loader:
        if isinstance(batch, DataError):
            raise batch
        yield batch


class _Batches(Dataset[MicroBatch | DataError]):
    def __init__(self, stream: Any, stop: int, size: int, collate: Collate, seed: int, fills: bool) -> None:
        self.stream, self.stop, self.size, self.collate, self.seed, self.fills = (
            stream,
            stop,
            size,
            collate,
            seed,
            fills,
        )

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
