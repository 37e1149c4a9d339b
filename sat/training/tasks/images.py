"""What the tasks on images share."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch

from sat.config import setting
from sat.data_utils import image_samples
from sat.errors import ConfigError, warn
from sat.images import ImageProcessor
from sat.model.base_model import BaseModel
from sat.model.official.blocks.embeddings import sequence_of
from sat.model.pretrained.reader import StoredCheckpoint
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
        if not self.augment and self.crop_area != ImageConfig.crop_area:
            raise ConfigError("crop_area has no effect without augment. Leave one of them out.")


class ImageTask(Task):
    config_class: ClassVar[type[TrainConfig]] = ImageConfig

    size: Any

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        for key, value in {"seq_length": config.seq_length, "tokenizer": config.tokenizer_type}.items():
            if value is not None:
                raise ConfigError(f"{key} has no meaning for images, which train_data holds. Leave it out.")

    def _label_names(self) -> Sequence[str] | None:
        return None

    def _prepare_processor(self, model: Any) -> None:
        """The model's own preprocessing, or for a new one ImageNet's. It is saved with the model."""
        self.size = sequence_of(model.leaf_models()[0]).image_size
        channels = model.config.in_channels
        if channels not in (1, 3):
            raise ConfigError(f"Images are read with 1 channel or 3, but the model's in_channels is {channels}.")
        if model.image_processor is None:
            if model.provenance.origin is not None:
                warn(
                    f"{model.provenance.origin.place} has no preprocessor_config.json, "
                    "so images get ImageNet's mean and "
                    "standard deviation. If the model was trained with others, add that file."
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
        for runner in model.leaf_models() if "image_size" in changes else ():
            sequence = dataclasses.replace(sequence_of(runner), image_size=changes["image_size"])
            runner.get_mixin("pos_embedding").reinit(property=sequence)
        return model


def check_conversion(stored: StoredCheckpoint, cls: type[BaseModel], changes: dict[str, Any]) -> None:
    """Only the encoder's own weights, and the settings that `cls` has, go from a ViT to an MAE or back."""
    if stored.manifest is not None and stored.manifest.mixins:
        raise ConfigError(
            f"{stored.place} has the mixin {stored.manifest.mixins[0]['name']!r}, which its encoder cannot take "
            "along. Fold it in or drop it first, with `sat export --merge-lora` or `--without`."
        )
    theirs, ours = stored.model_class().config_class.field_names(), cls.config_class.field_names()
    for key in (key for key in changes if key in theirs and key not in ours):
        raise ConfigError(
            f"model: {key} has no effect, since only the encoder of {stored.place} is used. Leave it out."
        )
