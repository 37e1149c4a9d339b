"""Shows a run's data as the model will read it: the report of `sat data`, and the sample that a run prints first."""

import statistics
from collections.abc import Iterator
from typing import Any

from sat.data_utils import Stream
from sat.data_utils.samples import Samples, counted
from sat.errors import ConfigError, printable
from sat.tokenization import Tokenizer
from sat.training import model_setup
from sat.training.config import TrainConfig
from sat.training.passages import Passage, format_passage
from sat.training.task import Task

#: The totals of a larger dataset are estimated from this many of its samples.
_MEASURED_SAMPLES = 5000


def open_data(config: TrainConfig) -> tuple[Task, Tokenizer | None]:
    """Return the config's task with its data opened as training opens it, and the tokenizer that was used."""
    model_setup.check_config(config, has_model=False)
    task, model = model_setup.build_structure(config)
    task.open_data(model)
    return task, model.tokenizer


def report(task: Task, tokenizer: Tokenizer | None, part: str, count: int, **style: bool) -> Iterator[str]:
    """Yield the lines of `sat data`: the first `count` samples of a part, and then each source's totals and cuts.

    `style` goes to `format_passage`.
    """
    if part not in task.streams:
        raise ConfigError(f"The config has no {part} data. Set {part}_data, or give it a share in split.")
    stream = task.streams[part]
    for position in range(min(count, stream.epoch_size)):
        if lines := _sample_lines(task, tokenizer, stream, position, **style):
            yield from (f"Sample {position + 1} of {part}", *lines, "")
    for name, datasets in task.datasets.items():
        for dataset in datasets:
            summary = dataset.describe() if hasattr(dataset, "describe") else counted(len(dataset), "sample")
            yield printable(f"{name}: {summary}")
            yield from _totals(task, dataset)
            for omission in dataset.omissions() if isinstance(dataset, Samples) else ():
                yield f"  {omission.what}:"
                yield from (printable(f"    {place}") for place in omission.places)
                if omission.times > len(omission.places):
                    yield "    ..."


def first_sample(task: Task, tokenizer: object) -> list[str]:
    """Return the lines with which a run shows its first sample, shortened, or none if its data is not text."""
    stream = task.streams.get("train")
    if not isinstance(tokenizer, Tokenizer) or not isinstance(stream, Stream):
        return []
    if not all(isinstance(source, Samples) for source in stream.sources):
        return []  # a user's own dataset is not read ahead of time, since reading it may have side effects
    lines = _sample_lines(task, tokenizer, stream, 0, most=2, shorten=True)
    return ["The first sample (`sat data` shows more):", *lines] if lines else []


def _sample_lines(
    task: Task, tokenizer: Tokenizer | None, stream: Stream, position: int, most: int | None = None, **style: bool
) -> list[str]:
    """Format the first `most` passages of the sample at `position`, each under its place in its file."""
    source, index, _ = stream.locate(position)
    dataset, passages = stream.sources[source], task.passages(stream[position])
    places = dataset.places(index) if isinstance(dataset, Samples) else []
    if len(places) != len(passages):  # as for the two sides of a pair, which come from one line
        places = (places[:1] or [""]) * len(passages)
    lines = []
    for passage, place in zip(passages[:most], places, strict=False):
        lines += format_passage(passage, tokenizer, place, **style)
    if most is not None and len(passages) > most:
        lines.append(f"  (and {len(passages) - most} more in this row)")
    return lines


def _totals(task: Task, dataset: Any) -> Iterator[str]:
    """Yield a line with a dataset's number of tokens and the share that is trained, and one with its lengths."""
    stream, count = Stream(dataset, seed=0), min(len(dataset), _MEASURED_SAMPLES)
    lengths, trained, has_labels = [], 0, False
    for position in range(count):
        passages: list[Passage] = task.passages(stream[position])
        if not passages:
            return
        lengths += [len(passage.input_ids) for passage in passages]
        trained += sum(sum(passage.trained) for passage in passages)
        has_labels |= any(passage.labels is not None for passage in passages)
    line = counted(sum(lengths), "token")
    if has_labels:
        line += f", of which {trained:,} ({trained / sum(lengths):.1%}) are trained"
    if count < len(dataset):
        line = f"in {count:,} samples drawn at random: {line}"
    yield f"  {line}"
    median = statistics.median_low(lengths)
    yield f"  {counted(len(lengths), 'sequence')} of {min(lengths):,} to {max(lengths):,} tokens, median {median:,}"
