"""What the tasks on images share."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch

from sat.config import setting
from sat.data_utils import image_samples
from sat.errors import ConfigError
from sat.images import ImageProcessor
from sat.model import parts
from sat.model.base_model import BaseModel
from sat.model.official.blocks.patches import sequence_of
from sat.training.config import TrainConfig
from sat.training.tasks.task import Task

Batch = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ImageConfig(TrainConfig):
    augment: bool = setting(True, "train on random resized crops")
    crop_area: tuple[float, ...] = setting((0.2, 1.0), "the least and the most of an image that a crop covers")
    flip: bool = setting(True, "mirror half of the crops")
    bad_images: Literal["skip", "error"] = setting("skip", "a broken or oversized image is named, and then this")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.crop_area) != 2 or not 0 < self.crop_area[0] <= self.crop_area[1] <= 1:
            raise ConfigError(f"crop_area is {list(self.crop_area)}. Give two rising shares up to 1, such as [0.2, 1].")


class ImageTask(Task):
    config_class: ClassVar[type[TrainConfig]] = ImageConfig

    size: Any

    def _label_names(self) -> Sequence[str] | None:
        return None

    def _prepare_processor(self, model: Any) -> None:
        """The model's own preprocessing, or for a new one ImageNet's. It is saved with the model."""
        self.size = sequence_of(parts.runners(model)[0]).image_size
        channels = model.config.in_channels
        if channels not in (1, 3):
            raise ConfigError(f"Images are read with 1 channel or 3, but the model's in_channels is {channels}.")
        if model.image_processor is None:
            model.image_processor = ImageProcessor.for_size(self.size, channels)
        if model.image_processor.channels != channels:
            raise ConfigError(
                f"The model's in_channels is {channels}, but its preprocessor_config.json describes "
                f"{model.image_processor.channels}. Give image_mean and image_std a value for each."
            )
        self.processor = model.image_processor = model.image_processor.resized(self.size)

    def _datasets(self, part: str, sources: Sequence[str], share: tuple[float, float], model: BaseModel) -> list[Any]:
        config = self.config
        options = {"augment": config.augment and part == "train", "crop_area": config.crop_area, "flip": config.flip}
        options |= {"processor": self.processor, "size": self.size, "seed": config.seed, "on_bad": config.bad_images}
        return [image_samples(source, share=share, label_names=self._label_names(), **options) for source in sources]

    def collate(self, samples: list[Any], count: int) -> Batch:
        """The pixels stay bytes until they are on the device."""
        return {
            "pixels": torch.stack([sample["pixels"] for sample in samples]),
            "real": torch.tensor([i < count and not sample["problem"] for i, sample in enumerate(samples)]),
            "problems": [sample["problem"] for sample in samples[:count] if sample["problem"]],
        }

    def weight(self, batch: Batch) -> float:
        return int(batch["real"].sum())

    def left_out(self, batch: Batch) -> list[str]:
        return list(batch["problems"])

    def _at_size(self, changes: dict[str, Any], load: Callable[[dict[str, Any]], BaseModel]) -> BaseModel:
        """A checkpoint is loaded at its own `image_size`. For another, its positions are then interpolated."""
        model = load({key: value for key, value in changes.items() if key != "image_size"})
        for runner in parts.runners(model) if "image_size" in changes else ():
            sequence = dataclasses.replace(sequence_of(runner), image_size=changes["image_size"])
            runner.get_mixin("pos_embedding").reinit(property=sequence)
        return model
