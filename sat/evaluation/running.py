"""What every metric shares: running a model over inputs in batches, and checking that the model can be evaluated."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypedDict, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from sat.errors import ConfigError, DataError, InputError
from sat.model.base_model import BaseModel
from sat.model.settings import live_config
from sat.mpu import initialize
from sat.mpu.eval_mode import evaluating
from sat.mpu.groups import SINGLE_RANK, Group
from sat.tokenization import Tokenizer

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")

# Tokens in a batch, unless a batch size is given. An accelerator needs more to stay busy.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 8192


class RunOptions(TypedDict, total=False):
    """The keyword options that every metric takes for how it runs. None of them changes the result."""

    #: The number of inputs in a batch. By default, as many as add up to a fixed number of tokens.
    batch_size: int | None
    #: Whether to show a progress bar, if standard error is a terminal.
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
    """Call `work` on batches of items of similar length, and return its answer for each item, in the items' order.

    `work` takes a list of items and returns one answer for each. It runs with dropout and gradients off.
    """
    check_positive("batch_size", batch_size)
    budget = _CPU_TOKENS if device_of(model).type == "cpu" else _ACCELERATOR_TOKENS
    group = _data_group() if data_parallel else SINGLE_RANK
    batches = list(_batches_by_length(lengths, batch_size, budget))[group.rank :: group.size]

    def run_own_batches() -> dict[int, _Answer]:
        answers: dict[int, _Answer] = {}
        total = sum(lengths[i] for batch in batches for i in batch)
        hidden = None if progress and initialize.global_rank() == 0 else True  # None: only on a terminal
        with (
            evaluating(model),
            torch.no_grad(),
            tqdm(total=total, unit="tok", unit_scale=True, disable=hidden, leave=False) as bar,
        ):
            for batch in batches:
                answers.update(zip(batch, work([items[i] for i in batch]), strict=True))
                bar.update(sum(lengths[i] for i in batch))
        return answers

    answers: dict[int, _Answer] = {}
    for of_one_rank in group.gather_objects(group.together(run_own_batches)):
        answers |= of_one_rank
    return [answers[i] for i in range(len(items))]


def device_of(model: BaseModel) -> torch.device:
    return model.first_weight().device


def _batches_by_length(lengths: Sequence[int], batch_size: int | None, budget: int) -> Iterator[list[int]]:
    """Yield lists of item indexes: `batch_size` in each, or by default as many as fit in `budget` tokens."""
    # Longest first, so that running out of memory happens at the start.
    order, start = sorted(range(len(lengths)), key=lambda i: -lengths[i]), 0
    while start < len(order):
        size = batch_size or max(1, budget // max(1, lengths[order[start]]))
        yield order[start : start + size]
        start += size


def _data_group() -> Group:
    rank, size = initialize.get_data_parallel_rank(), initialize.get_data_parallel_world_size()
    return Group(rank, size, initialize.get_data_parallel_group(), initialize.get_model_parallel_rank())


def check_causal(model: BaseModel) -> None:
    """Raise unless the model is a decoder-only language model, which perplexity and LAMBADA need."""
    if not model.predicts_tokens or model.part_names:
        raise InputError(
            f"{type(model).__name__} is not a causal language model, so it gives no probability to a text. "
            "Use a model such as gpt2, or the metric accuracy for a classifier."
        )


def tokenizer_of(model: BaseModel) -> Tokenizer:
    """Return the model's tokenizer, or raise an error that says how to give it one."""
    if model.tokenizer is None:
        raise InputError(
            "This model has no tokenizer, so it cannot read text. Put its tokenizer.json in the model's folder, "
            "or set model.tokenizer."
        )
    return model.tokenizer


def window_for(model: BaseModel, window: int | None) -> int:
    """Return the most tokens to give the model at once: `window` if it is given, or else the context length."""
    check_positive("window", window, low=2)
    context = live_config(model).max_sequence_length
    if any("position_ids_forward" in leaf.hooks for leaf in model.leaf_models()):
        context = model.longest_input()  # in RoBERTa and BART, the first rows of the position table hold no token
    if window is None and not context:
        raise ConfigError("This model has no context length of its own. Give a window, such as 2048.")
    if window is not None and context and window > context:
        raise ConfigError(f"window is {window}, but the model's context length is {context}. Use at most that.")
    return window or context


def check_positive(name: str, value: int | None, low: int = 1) -> None:
    """Raise unless the option `name` is None or an integer of at least `low`."""
    if value is not None and (type(value) is not int or value < low):
        raise ConfigError(f"{name} is {value!r}. Use a whole number of at least {low}.")


def check_vocabulary(ids: np.ndarray, size: int, place: str) -> None:
    """Raise if any of `ids` is outside a vocabulary of `size`. `place` names the document in the error."""
    wrong = ids[(ids < 0) | (ids >= size)]
    if wrong.size:
        raise DataError(
            f"{place}: the id {wrong[0]} is outside the model's vocabulary of {size}. "
            "Tokenize the text with this model's tokenizer."
        )


def check_no_nan(model: BaseModel, output: torch.Tensor) -> None:
    """Raise if a model's output has a NaN, which would otherwise count as a wrong answer or as the first class."""
    if output.isnan().any():
        fix = "Use float32 or bfloat16" if model.dtype == torch.float16 else "Check its weights"
        raise InputError(f"The model's output is NaN. {fix}.")
