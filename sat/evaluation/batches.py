"""Runs a model over many inputs, in batches of similar length."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypedDict, TypeVar

import torch
from tqdm import tqdm

from sat.evaluation.checks import check_count
from sat.model.base_model import BaseModel
from sat.mpu import initialize
from sat.mpu.eval_mode import evaluating
from sat.mpu.groups import WHOLE, Group

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")

# Tokens in a batch, unless a batch size is given. An accelerator needs more to stay busy.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 8192


class Running(TypedDict, total=False):
    """How an evaluation runs. None of this changes what is measured."""

    #: Inputs in a batch. By default, as many as make a fixed number of tokens.
    batch_size: int | None
    #: Whether to show a bar where standard error is a terminal.
    progress: bool
    #: Share the batches among the data-parallel ranks. All must make the same call, and all get the whole result.
    data_parallel: bool


def run_batches(
    model: BaseModel,
    items: Sequence[_Item],
    lengths: Sequence[int],
    work: Callable[[list[_Item]], list[_Answer]],
    *,
    batch_size: int | None = None,
    progress: bool = False,
    data_parallel: bool = False,
) -> list[_Answer]:
    """What `work` gives for each item, in the items' order, with dropout and gradients off."""
    check_count("batch_size", batch_size)
    budget = _CPU_TOKENS if device_of(model).type == "cpu" else _ACCELERATOR_TOKENS
    group = _data_group() if data_parallel else WHOLE
    batches = list(_by_length(lengths, batch_size, budget))[group.rank :: group.size]

    def own_share() -> dict[int, _Answer]:
        answers: dict[int, _Answer] = {}
        total = sum(lengths[i] for batch in batches for i in batch)
        hidden = None if progress and initialize.global_rank() == 0 else True
        with (
            evaluating(model),
            torch.no_grad(),
            tqdm(total=total, unit="tok", unit_scale=True, disable=hidden, leave=False) as bar,
        ):
            for batch in batches:
                answers.update(zip(batch, work([items[i] for i in batch]), strict=True))
                bar.update(sum(lengths[i] for i in batch))
        return answers

    answers = {i: answer for share in group.gather_objects(group.together(own_share)) for i, answer in share.items()}
    return [answers[i] for i in range(len(items))]


def device_of(model: BaseModel) -> torch.device:
    return model.first_weight().device


def _by_length(lengths: Sequence[int], batch_size: int | None, budget: int) -> Iterator[list[int]]:
    # Longest first, so that running out of memory happens at the start.
    order, start = sorted(range(len(lengths)), key=lambda i: -lengths[i]), 0
    while start < len(order):
        size = batch_size or max(1, budget // max(1, lengths[order[start]]))
        yield order[start : start + size]
        start += size


def _data_group() -> Group:
    rank, size = initialize.get_data_parallel_rank(), initialize.get_data_parallel_world_size()
    return Group(rank, size, initialize.get_data_parallel_group(), initialize.get_model_parallel_rank())
