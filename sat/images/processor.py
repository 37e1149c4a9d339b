"""`ImageProcessor`, which turns images into a model's input tensor and back."""

import math
import os
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch

from sat.errors import CheckpointError, ConfigError, InputError
from sat.files import read_json, read_optional_json, read_text, user_path, write_json, write_text
from sat.images.loading import MAX_PIXELS, ImageSource, as_rgb, image_name, load_image
from sat.images.processor_config import ProcessingSteps, class_for_model, is_length, named_class, parse_steps
from sat.transfers import send

if TYPE_CHECKING:
    from PIL.Image import Image

_FILE = "preprocessor_config.json"
# transformers 5 saves the settings of a model with several inputs together, and reads these first.
_COMBINED_FILE, _SECTION = "processor_config.json", "image_processor"
_Size: TypeAlias = tuple[int, int]
# ImageNet's mean and standard deviation, by the number of channels. Grey takes the average of the colours.
_IMAGENET_STATISTICS = {3: ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), 1: ([0.449], [0.226])}


class ImageProcessor:
    """A checkpoint's image preprocessing: resize, centre crop, rescale and normalise, as transformers does them.

    `settings` are those of a `preprocessor_config.json`. They are validated on first use, so that a model still loads
    if its processor is of an unsupported class.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = dict(settings)
        self._class = named_class(settings)
        self._place = "The image processor's settings"
        self._text: str | None = None  # the file as it was read, so that it is saved back unchanged
        self._combined: dict[str, Any] | None = None  # the `processor_config.json` that held the settings
        #: A `processor_config.json` that lay beside the settings. transformers reads an image's token count there.
        self._beside: dict[str, Any] = {}

    @classmethod
    def from_folder(cls, folder: str | os.PathLike[str]) -> "ImageProcessor | None":
        """Load the processor saved in a model's folder, or return None if there is none.

        Settings in `processor_config.json` take precedence over `preprocessor_config.json`.
        """
        folder = user_path(folder)
        combined = _read_combined(folder)
        if combined:
            processor = cls(combined[_SECTION])
            processor._place, processor._combined = f"{folder / _COMBINED_FILE}, {_SECTION}", combined
        elif (folder / _FILE).is_file():
            processor = cls(read_json(folder / _FILE))
            processor._place, processor._text = str(folder / _FILE), read_text(folder / _FILE)
            processor._beside = read_optional_json(folder / _COMBINED_FILE)
        else:
            return None
        processor._class = processor._class or class_for_model(folder)
        return processor

    @classmethod
    def for_size(cls, size: int | _Size, channels: int = 3) -> "ImageProcessor":
        """Return a processor for a new model: a bicubic resize to `size`, and ImageNet's mean and deviation."""
        if channels not in _IMAGENET_STATISTICS:
            raise ConfigError(f"Images cannot be read with {channels!r} channels. Use 3 for colour, or 1 for grey.")
        mean, std = _IMAGENET_STATISTICS[channels]
        steps = {"do_resize": True, "size": _size_dict(_final_size(size)), "resample": 3, "do_rescale": True}
        levels = {"rescale_factor": 1 / 255, "do_normalize": True, "image_mean": mean, "image_std": std}
        return cls({"image_processor_type": "ViTImageProcessor"} | steps | levels)

    def resized(self, size: int | _Size) -> "ImageProcessor":
        """Return a copy whose output has the size `size`. A resize before a crop is scaled along with the crop."""
        steps, final = self.steps(), _final_size(size)
        changes: dict[str, Any] = {"do_resize": True, "size": _size_dict(final)}
        if steps.crop:
            changes = {"crop_size": _size_dict(final)}
            # The config has one shorter edge for all images. The one that a square image needs is enough for any shape.
            resize, _ = _target_sizes((1, 1), steps, final)
            if resize:
                changes["size"] = {"shortest_edge": resize[0]} if isinstance(steps.resize, int) else _size_dict(resize)
        return self.with_settings(**changes)

    def with_settings(self, **changes: Any) -> "ImageProcessor":
        """Return a copy with other values for some of its file's settings, such as `do_image_splitting=False`."""
        processor = ImageProcessor(self._settings | changes)
        processor._class, processor._combined = processor._class or self._class, self._combined
        processor._beside = self._beside
        processor.steps()  # raises if a change is wrong
        return processor

    def grid(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the rows and columns of tiles for an image of this width and height, or (0, 0) if it is not cut.

        The image gives one more tile than their product: the whole of it.
        """
        tiling = self.steps().tiling
        return (0, 0) if tiling is None else tiling.grid(size)

    @property
    def channels(self) -> int:
        """The number of channels in the output: 3 for colour, or 1 for greyscale."""
        return len(self.steps().mean)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write `preprocessor_config.json` into `folder`, replacing any that is there.

        A `processor_config.json` takes precedence on loading. So if the folder has one, or the settings came from one,
        that file is written too.
        """
        folder = user_path(folder)
        combined = _read_combined(folder) or self._combined
        settings = dict(self._settings)
        if not named_class(settings) and self._is_usable():
            # The class was inferred from the model's config, which the new folder may not have.
            settings["image_processor_type"] = self._class
        if self._text and settings == self._settings:
            write_text(folder / _FILE, self._text)
        else:
            write_json(settings, folder / _FILE)
        if combined:
            if (folder / _COMBINED_FILE).is_file():
                combined = read_json(folder / _COMBINED_FILE)
            write_json(combined | {_SECTION: settings}, folder / _COMBINED_FILE)
        elif self._beside and self._text is None and not (folder / _COMBINED_FILE).exists():
            write_json(self._beside, folder / _COMBINED_FILE)  # a model carries it along only with unchanged settings

    def __call__(
        self,
        images: "ImageSource | Sequence[ImageSource]",
        *,
        size: int | _Size | None = None,
        device: torch.device | str | None = None,
    ) -> dict[str, torch.Tensor]:
        """Preprocess paths, bytes or Pillow images into {"image": float32 [batch, channels, height, width]}.

        `size` overrides the output's size, as one side or as (height, width). If the processor cuts images into tiles,
        the batch has the tiles of each image in turn.
        """
        steps = self.steps()
        final = None if size is None else _final_size(size)
        sources = images if isinstance(images, list | tuple) else [images]
        if not sources:
            raise InputError("The list of images is empty.")
        rows: list[np.ndarray] = []
        for index, source in enumerate(sources):
            image, name = _open(source, index)
            for tile in [image] if steps.tiling is None else steps.tiling.cut(image, steps.resample):
                rows.append(resize_and_crop(tile, name, steps, final))
            if rows[-1].shape != rows[0].shape:
                raise InputError(
                    f"{name} comes out with the height and width {rows[-1].shape[1:]}, but the first image with "
                    f"{rows[0].shape[1:]}. Pass size=, or one image at a time."
                )
        return {"image": self.normalize(torch.from_numpy(np.stack(rows))).to(device)}

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        """Rescale and normalise uint8 [batch, channels, height, width] into float32, on the same device."""
        steps = self.steps()
        is_tensor = isinstance(pixels, torch.Tensor)
        if not is_tensor or (pixels.dtype, pixels.dim()) != (torch.uint8, 4) or pixels.size(1) != len(steps.mean):
            found = f"{pixels.dtype} {list(pixels.shape)}" if is_tensor else type(pixels).__name__
            raise InputError(f"normalize takes uint8 [batch, {len(steps.mean)}, height, width], but got {found}.")
        # A lookup table, computed in float64 and then rounded, gives the same values as transformers.
        levels = torch.from_numpy((np.arange(256) * float(steps.scale)).astype(np.float32))
        levels, mean, std = (send(x, pixels.device) for x in (levels, *map(_per_channel, (steps.mean, steps.std))))
        batch = levels.index_select(0, pixels.flatten().int()).view(pixels.shape)
        return batch.sub_(mean).div_(std)

    def to_images(self, tensor: torch.Tensor) -> "list[Image]":
        """Convert a normalised [batch, channels, height, width] tensor, or one image, back to Pillow images."""
        from PIL import Image

        steps = self.steps()
        if not isinstance(tensor, torch.Tensor) or tensor.dim() not in (3, 4) or tensor.size(-3) != len(steps.mean):
            found = list(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise InputError(f"to_images takes a tensor [batch, {len(steps.mean)}, height, width], but got {found}.")
        if tensor.isnan().any():
            raise InputError("The tensor holds NaN, which is no colour. Check what computed it.")
        batch = tensor.detach().cpu().float().reshape(-1, *tensor.shape[-3:])
        levels = (
            ((batch * _per_channel(steps.std) + _per_channel(steps.mean)) / steps.scale).round().clamp(0, 255).byte()
        )
        return [Image.fromarray(row.permute(1, 2, 0).squeeze(2).numpy()) for row in levels]

    def steps(self) -> ProcessingSteps:
        """Return the validated preprocessing steps, or raise a `ConfigError` if the settings are not supported."""
        return parse_steps(self._settings, self._class, self._place)

    def _is_usable(self) -> bool:
        try:
            self.steps()
        except ConfigError:
            return False
        return True


def _read_combined(folder: Path) -> dict[str, Any] | None:
    """Return the content of the folder's `processor_config.json` if it has image processor settings, else None."""
    path = folder / _COMBINED_FILE
    content = read_optional_json(path)
    if content.get(_SECTION) is None:
        return None
    if not isinstance(content[_SECTION], dict):
        raise CheckpointError(f"{path}: {_SECTION} should be an object of settings, {{...}}. Correct or remove it.")
    return content


def _per_channel(values: tuple[float, ...]) -> torch.Tensor:
    """Return one value per channel as a [channels, 1, 1] tensor, which broadcasts over an image."""
    return torch.tensor(values, dtype=torch.float32, device="cpu")[:, None, None]


def _size_dict(size: _Size) -> dict[str, int]:
    return {"height": size[0], "width": size[1]}


def _final_size(size: int | Sequence[int]) -> _Size:
    sides: tuple[Any, ...] = tuple(size) if isinstance(size, list | tuple) else (size, size)
    if len(sides) != 2 or not all(map(is_length, sides)):
        raise InputError(f"size is {size!r}. Use a whole number above 0, or (height, width).")
    return sides[0], sides[1]


def _open(source: Any, index: int) -> "tuple[Image, str]":
    """Return an image of any form in RGB, with a name for it in error messages."""
    from PIL import Image

    if isinstance(source, bytearray | memoryview):
        source = bytes(source)
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        raise InputError(
            f"Image {index} is of type {type(source).__name__}. Pass a path, a PIL image or a list of them."
        )
    name = image_name(source, f"Image {index}")
    return as_rgb(source, name) if isinstance(source, Image.Image) else load_image(source), name


def _padded_to_square(image: "Image", name: str, mean: tuple[float, ...]) -> "Image":
    """Centre an RGB image on a square of the mean colour."""
    from PIL import Image

    side = max(image.size)
    if side**2 > MAX_PIXELS:
        raise InputError(
            f"{name} would become {side} x {side}, over the limit of {MAX_PIXELS:,} pixels. Crop it first."
        )
    square = Image.new("RGB", (side, side), tuple(int(255 * level) for level in (mean * 3)[:3]))
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square


def resize_and_crop(image: "Image", name: str, steps: ProcessingSteps, final: _Size | None) -> np.ndarray:
    """Resize and centre-crop an RGB image into uint8 [channels, height, width]. `final` overrides the size."""
    if steps.pads_to_square:
        image = _padded_to_square(image, name, steps.mean)
    resize, crop = _target_sizes((image.height, image.width), steps, final)
    for height, width in filter(None, (resize, crop)):
        if height * width > MAX_PIXELS:  # a thin strip grows without bound when its shorter edge is set
            raise InputError(
                f"{name} is {image.width} x {image.height} and would become {width} x {height}, over the limit of "
                f"{MAX_PIXELS:,} pixels. Crop it first, or use a smaller size."
            )
    if len(steps.mean) == 1:
        image = image.convert("L")
    if resize:
        image = image.resize((resize[1], resize[0]), steps.resample)
    if crop:
        top, left = (image.height - crop[0]) // 2, (image.width - crop[1]) // 2
        # Pillow fills any part of the crop outside the image with black.
        image = image.crop((left, top, left + crop[1], top + crop[0]))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _target_sizes(shape: _Size, steps: ProcessingSteps, final: _Size | None) -> tuple[_Size | None, _Size | None]:
    """Return the size to resize an image of `shape` to, and the size to crop it to. None skips that step."""
    resize, crop = steps.resize, steps.crop
    if final and not crop:
        return final, None
    if final and crop and final != crop:
        # The resize grows with the crop, so that the model sees the same share of the picture.
        if isinstance(resize, int):
            cover = max(Fraction(final[0], shape[0]), Fraction(final[1], shape[1]))
            resize = math.ceil(cover * min(shape) * resize / min(crop))
        elif resize:
            resize = math.ceil(resize[0] * final[0] / crop[0]), math.ceil(resize[1] * final[1] / crop[1])
        crop = final
    if isinstance(resize, int):
        resize = resize * shape[0] // min(shape), resize * shape[1] // min(shape)
    return resize, crop
