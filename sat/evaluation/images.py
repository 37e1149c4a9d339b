"""The accuracy of an image classifier on class folders."""

from collections.abc import Sequence
from typing import Unpack, cast

import torch

from sat.data_utils import image_samples
from sat.data_utils.formats.sources import Source
from sat.data_utils.images.classes import distinct_names
from sat.errors import DataError, InputError
from sat.evaluation.batches import Running, device_of, run_batches
from sat.evaluation.checks import check_count, check_numbers
from sat.evaluation.classes import class_names, is_classifier
from sat.evaluation.results import AccuracyResult
from sat.model.base_model import BaseModel
from sat.model.live_config import live_config
from sat.model.official.vit_model import PatchConfig


def reads_images(model: BaseModel) -> bool:
    return isinstance(model.config, PatchConfig)


def image_accuracy(
    model: BaseModel, source: Source, label_names: Sequence[str] | None, limit: int | None, **running: Unpack[Running]
) -> AccuracyResult:
    check_count("limit", limit)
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
    names, size = class_names(model, label_names), cast(tuple[int, int], config.image_size)
    names = label_names or distinct_names(names)
    # Bad images are refused below, since the reader's own message offers a setting that only training has.
    samples = image_samples(source, processor=processor, size=size, label_names=names, on_bad="skip")
    count = min(limit or len(samples), len(samples))
    chosen = samples.spread(count)  # the first few would all be of one class

    def are_right(indexes: list[int]) -> list[bool]:
        rows = [samples[i] for i in indexes]
        if problem := next((row["problem"] for row in rows if row["problem"]), None):
            raise DataError(problem)
        pixels = torch.stack([row["pixels"] for row in rows]).to(device_of(model))
        scores = model(image=processor.normalize(pixels))[0]
        check_numbers(model, scores)
        return [best == row["labels"] for best, row in zip(scores.argmax(-1).tolist(), rows, strict=True)]

    correct = sum(run_batches(model, chosen, [config.max_sequence_length] * count, are_right, **running))
    reading = samples.describe().removeprefix(f"{source}: ")
    return AccuracyResult(
        accuracy=correct / count, correct=correct, samples=count, partial=count < len(samples), reading=reading
    )
