"""The accuracy of a classifier, on tokenised texts or on class folders of images."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack, cast

import numpy as np
import torch

from sat.data_utils import Samples, collate, image_samples
from sat.data_utils.labels import distinct_names
from sat.data_utils.sources import Source
from sat.errors import ConfigError, DataError, InputError
from sat.evaluation.results import AccuracyResult
from sat.evaluation.running import RunOptions, check_no_nan, check_positive, check_vocabulary, device_of, run_batches
from sat.model.base_model import BaseModel
from sat.model.mixins import ScoreHeadMixin
from sat.model.official.vit_model import PatchConfig, ViTConfig, ViTModel
from sat.model.settings import live_config


def accuracy(
    model: BaseModel,
    samples: Samples | Sequence[Mapping[str, Any]],
    *,
    limit: int | None = None,
    **running: Unpack[RunOptions],
) -> AccuracyResult:
    """Return the fraction of samples for which a classifier gives the labelled class its highest score.

    A sample is a dict with `input_ids`, and a class number as `labels`. `limit` scores only the first samples.
    """
    check_positive("limit", limit)
    head, count = _only_head(model)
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
        check_no_nan(model, scores)
        return list((scores.argmax(-1) == labels).tolist())

    correct = sum(run_batches(model, chosen, [len(sample["input_ids"]) for sample in chosen], are_right, **running))
    return AccuracyResult(
        accuracy=correct / len(chosen), correct=correct, samples=len(chosen), partial=len(chosen) < len(samples)
    )


def is_classifier(model: BaseModel) -> bool:
    """Return whether the model has a head that assigns a class to a whole text or image."""
    return bool(_classifier_heads(model))


def class_names(model: BaseModel, given: Sequence[str] | None) -> Sequence[str]:
    """Return the name of each class in the order of the model's scores: `given`, the model's own, or else numbers."""
    head, count = _only_head(model)
    owner = model.config if head is None else model.mixins[head]
    names = given or getattr(owner, "label_names", None) or [str(number) for number in range(count)]
    if len(names) != count:
        raise ConfigError(f"There are {len(names)} label_names, but the model has {count} classes. Name each once.")
    return names


def _classifier_heads(model: BaseModel) -> dict[str | None, int]:
    """Map each head that classifies a whole input to its number of classes.

    The key is None for the model's own head, and the mixin's name for a `ScoreHeadMixin`.
    """
    config: Any = model.config
    if isinstance(config, ViTConfig):
        return {} if config.task_head == "none" else {None: config.num_classes}
    if getattr(config, "task_head", None) == "sequence_classification":
        return {None: config.num_labels}
    sizes = {
        name: mixin.linear.out_features for name, mixin in model.mixins.items() if isinstance(mixin, ScoreHeadMixin)
    }
    return {name: size for name, size in sizes.items() if size > 1}  # a head with one output is a reward model


def _only_head(model: BaseModel) -> tuple[str | None, int]:
    """Return the key and the number of classes of the model's single-label classifier head. It must have just one."""
    heads = _classifier_heads(model)
    if len(heads) != 1:
        raise InputError(
            f"Accuracy needs one head that classifies a text, but the model has {len(heads) or 'none'}. "
            "Use an encoder with task_head sequence_classification, or a model with one ScoreHeadMixin."
        )
    [(name, count)] = heads.items()
    if count < 2 or getattr(model.config, "problem_type", None) in ("regression", "multi_label_classification"):
        raise InputError("This model gives a value or several labels, not one class of several, so it has no accuracy.")
    return name, count


def reads_images(model: BaseModel) -> bool:
    """Return whether the model's input is an image, as for a ViT or an MAE."""
    return isinstance(model.config, PatchConfig)


def image_accuracy(
    model: BaseModel,
    source: Source,
    label_names: Sequence[str] | None,
    limit: int | None,
    **running: Unpack[RunOptions],
) -> AccuracyResult:
    """Return an image classifier's accuracy on class folders. `limit` scores that many evenly spread images."""
    check_positive("limit", limit)
    config, processor = live_config(model), model.image_processor
    if not isinstance(config, PatchConfig) or not is_classifier(model):
        raise InputError(
            f"This {type(model).__name__} does not classify images, so it has no accuracy on {source}. "
            "Use a ViT or DeiT with a classification head."
        )
    if processor is None:
        raise InputError(
            "This model has no image processor, so it cannot read images. Put its preprocessor_config.json in the "
            "model's folder, or set model.image_processor."
        )
    names = class_names(model, label_names)
    size = model.input_size() if isinstance(model, ViTModel) else cast(tuple[int, int], config.image_size)
    names = label_names or distinct_names(names)
    # Bad images are refused below. With on_bad="error", the message would suggest a setting that only training has.
    samples = image_samples(source, processor=processor, size=size, label_names=names, on_bad="skip")
    count = min(limit or len(samples), len(samples))
    chosen = samples.spread(count)  # sample evenly, because the first images are all of one class

    def are_right(indexes: list[int]) -> list[bool]:
        rows = [samples[i] for i in indexes]
        for row in rows:
            if row["problem"]:
                raise DataError(row["problem"])
        pixels = torch.stack([row["pixels"] for row in rows]).to(device_of(model))
        scores = model(image=processor.normalize(pixels))[0]
        check_no_nan(model, scores)
        return [best == row["labels"] for best, row in zip(scores.argmax(-1).tolist(), rows, strict=True)]

    correct = sum(run_batches(model, chosen, [config.max_sequence_length] * count, are_right, **running))
    reading = samples.describe().removeprefix(f"{source}: ")
    return AccuracyResult(
        accuracy=correct / count, correct=correct, samples=count, partial=count < len(samples), reading=reading
    )
