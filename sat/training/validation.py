"""Runs a task's evaluation over its validation or test data, on all ranks at once."""

import dataclasses
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any

import torch

from sat.mpu.eval_mode import switched_to_eval
from sat.training.batches import MicroBatch, read_in_lockstep
from sat.training.engines.base import Engine


def evaluate_part(
    engine: Engine, part: str, limit: int | None, count_unread: Callable[[MicroBatch], int]
) -> tuple[dict[str, float], int]:
    """Return the task's metrics on at most `limit` samples of a part, and how many this rank could not read."""
    task, layout, world = engine.module.task, engine.layout, engine.layout.world
    # A rank that fails inside a collective pass cannot tell the others, which are still waiting in it.
    are_passes_local = layout.replica.size == 1 and not engine.shards_parameters
    results, unread = [], 0
    with switched_to_eval(engine.module), torch.no_grad():
        own_batches = task.evaluation_batches(part, limit, layout)
        for batches in read_in_lockstep(own_batches, layout, pad=engine.shards_parameters):
            evaluate = partial(_evaluate_batches, engine, batches)
            results += world.together(evaluate) if are_passes_local else evaluate()
            unread += sum(count_unread(batch) for batch in batches if batch.count)

    in_order: list[dict[str, Any]] = []
    for of_each_rank in zip_longest(*world.gather_objects(results)):  # the ranks took the batches in turn
        in_order += [result for result in of_each_rank if result is not None]
    return world.together(lambda: task.summarise(in_order)), unread


def _evaluate_batches(engine: Engine, batches: list[MicroBatch]) -> list[dict[str, Any]]:
    """Evaluate the batches and return their results, without padding batches. Each is returned by one rank only."""
    prepared = [dataclasses.replace(batch, data=engine.module.task.prepare_batch(batch.data)) for batch in batches]
    results = []
    for batch in prepared:
        result = engine.evaluate(batch)
        if result is not None and batch.count and engine.layout.reports_metrics:
            results.append(result)
    return results
