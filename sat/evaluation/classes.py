"""A classifier's classes, and its accuracy on texts."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from sat.data_utils import Samples, collate
from sat.errors import ConfigError, DataError, InputError
from sat.evaluation.batches import Running, device_of, run_batches
from sat.evaluation.checks import check_count, check_numbers, check_vocabulary
from sat.evaluation.results import AccuracyResult
from sat.model.base_model import BaseModel
from sat.model.live_config import live_config
from sat.model.mixins import ScoreHeadMixin
from sat.model.official.vit_model import ViTConfig


def accuracy(
    model: BaseModel,
    samples: Samples | Sequence[Mapping[str, Any]],
    *,
    limit: int | None = None,
    **running: Unpack[Running],
) -> AccuracyResult:
    """The share of samples whose class scores highest. A sample has `input_ids`, and a class number as `labels`."""
    check_count("limit", limit)
    head, count = _head(model)
    chosen = [samples[i] for i in range(len(samples))[:limit]]
    if not chosen:
        raise DataError("There are no samples. Give at least one.")
    size = live_config(model).vocab_size
    for i, sample in enumerate(chosen):
        check_vocabulary(np.asarray(sample["input_ids"]), size, f"samples[{i}]")
        if not 0 <= sample["labels"] < count:
            raise DataError(f"samples[{i}] has the label {sample['labels']}, but the classes are 0 to {count - 1}.")

    def are_right(rows: list[Mapping[str, Any]]) -> list[bool]:
        batch = {name: x.to(device_of(model)) for name, x in collate(rows, model.config.pad_token_id or 0).items()}
        labels = batch.pop("labels")
        scores = model(**batch)[0] if head is None else model.side_heads(**batch)[head]
        check_numbers(model, scores)
        return list((scores.argmax(-1) == labels).tolist())

    correct = sum(run_batches(model, chosen, [len(sample["input_ids"]) for sample in chosen], are_right, **running))
    return AccuracyResult(
        accuracy=correct / len(chosen), correct=correct, samples=len(chosen), partial=len(chosen) < len(samples)
    )


def is_classifier(model: BaseModel) -> bool:
    return bool(_heads(model))


def class_names(model: BaseModel, given: Sequence[str] | None) -> Sequence[str]:
    """The name of each class, in the order of the model's scores."""
    head, count = _head(model)
    owner = model.config if head is None else model.mixins[head]
    names = given or getattr(owner, "label_names", None) or [str(number) for number in range(count)]
    if len(names) != count:
        raise ConfigError(f"There are {len(names)} label_names, but the model has {count} classes. Name each once.")
    return names


def _heads(model: BaseModel) -> dict[str | None, int]:
    """The number of classes of each head that scores a whole input: a side head by its name, the model's by None."""
    config: Any = model.config
    if isinstance(config, ViTConfig):
        return {} if config.task_head == "none" else {None: config.num_classes}
    if getattr(config, "task_head", None) == "sequence_classification":
        return {None: config.num_labels}
    sizes = {
        name: mixin.linear.out_features for name, mixin in model.mixins.items() if isinstance(mixin, ScoreHeadMixin)
    }
    return {name: size for name, size in sizes.items() if size > 1}  # one score is a reward


def _head(model: BaseModel) -> tuple[str | None, int]:
    if len(heads := _heads(model)) != 1:
        raise InputError(
            f"Accuracy needs one head that classifies a text, but the model has {len(heads) or 'none'}. "
            "Use an encoder with task_head sequence_classification, or a model with one ScoreHeadMixin."
        )
    [(name, count)] = heads.items()
    if count < 2 or getattr(model.config, "problem_type", None) in ("regression", "multi_label_classification"):
        raise InputError("This model gives a value or several labels, not one class of several, so it has no accuracy.")
    return name, count
