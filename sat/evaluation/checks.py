"""Whether a model, the options and the data fit each other."""

from typing import Any

import numpy as np
import torch

from sat.errors import ConfigError, DataError, InputError
from sat.model.base_model import BaseModel
from sat.model.live_config import live_config
from sat.model.official.roberta_model import RobertaPositionsMixin


def check_causal(model: BaseModel) -> None:
    if not model.predicts_tokens or model.part_names:
        raise InputError(
            f"{type(model).__name__} is not a causal language model, so it gives no probability to a text. "
            "Use a model such as gpt2, or the metric accuracy for a classifier."
        )


def tokenizer_of(model: BaseModel) -> Any:
    if model.tokenizer is None:
        raise InputError(
            "This model has no tokenizer, so it cannot read text. Put its tokenizer.json in the model's folder, "
            "or set model.tokenizer."
        )
    return model.tokenizer


def window_for(model: BaseModel, window: int | None) -> int:
    """The most tokens to give the model at once: its context length, unless the caller asks for fewer."""
    check_count("window", window, low=2)
    context = live_config(model).max_sequence_length
    # RoBERTa's positions start after the padding id, so the first rows of its table hold no token.
    context -= sum(m.pad_token_id + 1 for m in model.mixins.values() if isinstance(m, RobertaPositionsMixin))
    if window is None and not context:
        raise ConfigError("This model has no context length of its own. Give a window, such as 2048.")
    if window is not None and context and window > context:
        raise ConfigError(f"window is {window}, but the model's context length is {context}. Use at most that.")
    return window or context


def check_count(name: str, value: int | None, low: int = 1) -> None:
    if value is not None and (type(value) is not int or value < low):
        raise ConfigError(f"{name} is {value!r}. Use a whole number of at least {low}.")


def check_vocabulary(ids: np.ndarray, size: int, place: str) -> None:
    if (wrong := ids[(ids < 0) | (ids >= size)]).size:
        raise DataError(
            f"{place}: the id {wrong[0]} is outside the model's vocabulary of {size}. "
            "Tokenize the text with this model's tokenizer."
        )


def check_numbers(model: BaseModel, output: torch.Tensor) -> None:
    """A NaN would otherwise count as a wrong answer, or as a vote for the first class."""
    if output.isnan().any():
        fix = "Use float32 or bfloat16" if model.dtype == torch.float16 else "Check its weights"
        raise InputError(f"The model's output is NaN. {fix}.")
