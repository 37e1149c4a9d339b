"""The base class of the tasks on images: preprocessing, batches, and loading a checkpoint at another size."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from sat.data_utils import image_samples
from sat.errors import ConfigError, warn
from sat.images import ImageProcessor
from sat.model.base_model import BaseModel
from sat.model.official.blocks.embeddings import sequence_of
from sat.model.official.vit_model import ViTModel
from sat.model.pretrained.reader import StoredCheckpoint
from sat.training.config import ImageConfig, TrainConfig
from sat.training.task import Task

#: `pixels` [batch, channels, height, width] as bytes, `real` [batch], and the `problems` of unreadable images.
Batch = dict[str, Any]


class ImageTask(Task):
    """A task whose samples are images. A subclass calls `set_up_processor` from its `prepare_model`."""

    config_class: ClassVar[type[TrainConfig]] = ImageConfig
    #: The height and width of the images that the model takes.
    size: Any

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        for key, value in {"seq_length": config.seq_length, "tokenizer": config.tokenizer_type}.items():
            if value is not None:
                raise ConfigError(f"{key} has no meaning for images, which train_data holds. Leave it out.")

    def class_folder_names(self) -> Sequence[str] | None:
        """Return the class folders in the order of their labels, or None if the task uses no labels."""
        return None

    def set_up_processor(self, model: Any) -> None:
        """Take the model's image processor, or give it one with ImageNet's statistics. It is saved with the model."""
        encoder = model.leaf_models()[0]
        self.size = encoder.input_size() if isinstance(encoder, ViTModel) else sequence_of(encoder).image_size
        channels = model.config.in_channels
        if channels not in (1, 3):
            raise ConfigError(f"Images are read with 1 channel or 3, but the model's in_channels is {channels}.")
        if model.image_processor is None:
            if model.provenance.origin is not None:
                warn(
                    f"{model.provenance.origin.place} has no preprocessor_config.json, "
                    "so images get ImageNet's mean and standard deviation. "
                    "If the model was trained with others, add that file."
                )
            model.image_processor = ImageProcessor.for_size(self.size, channels)
        if model.image_processor.channels != channels:
            raise ConfigError(
                f"The model's in_channels is {channels}, but its preprocessor_config.json describes "
                f"{model.image_processor.channels}. Give image_mean and image_std a value for each."
            )
        self.processor = model.image_processor = model.image_processor.resized(self.size)

    def model_facts(self) -> dict[str, Any]:
        black_and_white = torch.tensor([0, 255], dtype=torch.uint8).expand(1, self.processor.channels, 1, 2)
        levels = self.processor.normalize(black_and_white).flatten().tolist()
        return {"the normalisation of black and white": [round(level, 4) for level in levels]}

    def open_datasets(
        self, part: str, sources: Sequence[str], share: tuple[float, float], model: BaseModel
    ) -> list[Any]:
        config = self.config
        return [
            image_samples(
                source,
                share=share,
                label_names=self.class_folder_names(),
                processor=self.processor,
                size=self.size,
                augment=config.augment and part == "train",
                crop_area=config.crop_area,
                flip=config.flip,
                seed=config.seed,
                on_bad=config.bad_images,
            )
            for source in sources
        ]

    def collate(self, samples: list[Any], count: int) -> Batch:
        """Stack the images. They stay bytes until they are on the device, where the loss normalises them."""
        return {
            "pixels": torch.stack([sample["pixels"] for sample in samples]),
            "real": torch.tensor([i < count and not sample["problem"] for i, sample in enumerate(samples)]),
            "problems": [sample["problem"] for sample in samples[:count] if sample["problem"]],
        }

    def weight(self, batch: Batch) -> float:
        return int(batch["real"].sum())

    def left_out(self, batch: Batch) -> list[str]:
        return list(batch["problems"])


def load_at_image_size(changes: dict[str, Any], load: Callable[[dict[str, Any]], BaseModel]) -> BaseModel:
    """Call `load` at the checkpoint's own `image_size`, and interpolate the positions if `changes` has another."""
    model = load({key: value for key, value in changes.items() if key != "image_size"})
    if "image_size" in changes:
        for leaf in model.leaf_models():
            sequence = dataclasses.replace(sequence_of(leaf), image_size=changes["image_size"])
            leaf.get_mixin("pos_embedding").reinit(property=sequence)
        if model.image_processor is not None:
            model.image_processor = model.image_processor.resized(sequence.image_size)
    return model


def check_encoder_transfer(stored: StoredCheckpoint, cls: type[BaseModel], changes: dict[str, Any]) -> None:
    """Raise if loading a ViT's checkpoint as an MAE, or the reverse, would lose a mixin or one of the `changes`."""
    if stored.manifest is not None and stored.manifest.mixins:
        raise ConfigError(
            f"{stored.place} has the mixin {stored.manifest.mixins[0]['name']!r}, which its encoder cannot take "
            "along. Fold it in or drop it first, with `sat export --merge-lora` or `--without`."
        )
    stored_fields, fields = stored.model_class().config_class.field_names(), cls.config_class.field_names()
    for key in changes:
        if key in stored_fields and key not in fields:
            raise ConfigError(
                f"model: {key} has no effect, since only the encoder of {stored.place} is used. Leave it out."
            )
