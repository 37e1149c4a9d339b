"""Images to a model's input and back."""

import json
import math
import os
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch

from sat.errors import CheckpointError, ConfigError, InputError
from sat.files import read_json, read_text, user_path, write_json, write_text
from sat.images.loading import MAX_PIXELS, as_rgb, load_image
from sat.images.recipe import Recipe, class_for_model, is_length, named_class, parse_recipe

if TYPE_CHECKING:
    from PIL.Image import Image

_FILE = "preprocessor_config.json"
# transformers 5 saves the settings of a model with several inputs together, and reads these first.
_COMBINED_FILE, _SECTION = "processor_config.json", "image_processor"
_Source: TypeAlias = "str | os.PathLike[str] | Image"
_Size: TypeAlias = tuple[int, int]
# ImageNet's mean and standard deviation, by the number of channels. Grey takes the average of the colours.
_STATISTICS = {3: ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), 1: ([0.449], [0.226])}


class ImageProcessor:
    """A checkpoint's own preprocessing: resize, crop, rescale and normalise."""

    def __init__(self, settings: dict[str, Any]) -> None:
        """`settings` are those of `preprocessor_config.json`. They are checked on use, so that any model loads."""
        self._settings = dict(settings)
        self._class = named_class(settings)
        self._place = "The image processor's settings"
        self._text: str | None = None
        self._combined: dict[str, Any] | None = None  # the `processor_config.json` that held the settings

    @classmethod
    def from_folder(cls, folder: str | os.PathLike[str]) -> "ImageProcessor | None":
        """From `processor_config.json` if it has them, else `preprocessor_config.json`. None if neither does."""
        folder = user_path(folder)
        if combined := _read_combined(folder):
            processor = cls(combined[_SECTION])
            processor._place, processor._combined = f"{folder / _COMBINED_FILE}, {_SECTION}", combined
        elif (folder / _FILE).is_file():
            processor = cls(read_json(folder / _FILE))
            processor._place, processor._text = str(folder / _FILE), read_text(folder / _FILE)
        else:
            return None
        processor._class = processor._class or class_for_model(folder)
        return processor

    @classmethod
    def for_size(cls, size: int | _Size, channels: int = 3) -> "ImageProcessor":
        """For a new model: a bicubic resize to (height, width), and ImageNet's mean and standard deviation."""
        if channels not in _STATISTICS:
            raise ConfigError(f"Images cannot be read with {channels!r} channels. Use 3 for colour, or 1 for grey.")
        mean, std = _STATISTICS[channels]
        steps = {"do_resize": True, "size": _sides(_final_size(size)), "resample": 3, "do_rescale": True}
        levels = {"rescale_factor": 1 / 255, "do_normalize": True, "image_mean": mean, "image_std": std}
        return cls({"image_processor_type": "ViTImageProcessor"} | steps | levels)

    def resized(self, size: int | _Size) -> "ImageProcessor":
        """The same recipe, ending at (height, width). A resize before a crop grows with the crop."""
        recipe, final = self.recipe(), _final_size(size)
        changes: dict[str, Any] = {"do_resize": True, "size": _sides(final)}
        if recipe.crop:
            changes = {"crop_size": _sides(final)}
            # A file holds one shorter edge for images of all shapes. That of a square covers the crop in each.
            if resize := _steps((1, 1), recipe, final)[0]:
                changes["size"] = {"shortest_edge": resize[0]} if isinstance(recipe.resize, int) else _sides(resize)
        processor = ImageProcessor(self._settings | changes)
        processor._class, processor._combined = self._class, self._combined
        return processor

    @property
    def channels(self) -> int:
        """3 for colour, 1 for grey."""
        return len(self.recipe().mean)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write `preprocessor_config.json` into `folder`, replacing any that is there.

        A `processor_config.json` would win over it, so one that is there or that the settings came from gets them too.
        """
        folder = user_path(folder)
        combined = _read_combined(folder) or self._combined
        # The class that the model's config implied is written down, since the next folder may have no such config.
        added = {"image_processor_type": self._class} if not named_class(self._settings) and self._is_usable() else {}
        text = self._text if self._text and not added else json.dumps(self._settings | added, indent=2) + "\n"
        write_text(folder / _FILE, text)
        if combined:
            if (folder / _COMBINED_FILE).is_file():
                combined = read_json(folder / _COMBINED_FILE)
            content = combined | {_SECTION: self._settings | added}
            write_json(content, folder / _COMBINED_FILE)

    def __call__(
        self,
        images: "_Source | Sequence[_Source]",
        *,
        size: int | _Size | None = None,
        device: torch.device | str | None = None,
    ) -> dict[str, torch.Tensor]:
        """`image`, float32 [batch, channels, height, width]. `size` is another final side, or (height, width)."""
        recipe, final = self.recipe(), None if size is None else _final_size(size)
        sources = images if isinstance(images, list | tuple) else [images]
        if not sources:
            raise InputError("The list of images is empty.")
        rows: list[np.ndarray] = []
        for index, source in enumerate(sources):
            image, name = _open(source, index)
            rows.append(_pixels(image, name, recipe, final))
            if rows[-1].shape != rows[0].shape:
                raise InputError(
                    f"{name} comes out with the height and width {rows[-1].shape[1:]}, but the first image with "
                    f"{rows[0].shape[1:]}. Pass size=, or one image at a time."
                )
        return {"image": self.normalize(torch.from_numpy(np.stack(rows))).to(device)}

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        """From uint8 [batch, channels, height, width] to the model's float32 input, on the same device."""
        recipe = self.recipe()
        is_tensor = isinstance(pixels, torch.Tensor)
        if not is_tensor or (pixels.dtype, pixels.dim()) != (torch.uint8, 4) or pixels.size(1) != len(recipe.mean):
            found = f"{pixels.dtype} {list(pixels.shape)}" if is_tensor else type(pixels).__name__
            raise InputError(f"normalize takes uint8 [batch, {len(recipe.mean)}, height, width], but got {found}.")
        # Rescaled in float64 and then rounded, as the published models' inputs were.
        levels = torch.from_numpy((np.arange(256) * float(recipe.scale)).astype(np.float32)).to(pixels.device)
        batch = levels.index_select(0, pixels.flatten().int()).view(pixels.shape)
        return batch.sub_(_column(recipe.mean).to(pixels.device)).div_(_column(recipe.std).to(pixels.device))

    def to_images(self, tensor: torch.Tensor) -> "list[Image]":
        """Undo the normalisation of [batch, channels, height, width], or of one image. Values out of range clip."""
        from PIL import Image

        recipe = self.recipe()
        if not isinstance(tensor, torch.Tensor) or tensor.dim() not in (3, 4) or tensor.size(-3) != len(recipe.mean):
            found = list(tensor.shape) if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise InputError(f"to_images takes a tensor [batch, {len(recipe.mean)}, height, width], but got {found}.")
        if tensor.isnan().any():
            raise InputError("The tensor holds NaN, which is no colour. Check what computed it.")
        batch = tensor.detach().cpu().float().reshape(-1, *tensor.shape[-3:])
        levels = ((batch * _column(recipe.std) + _column(recipe.mean)) / recipe.scale).round().clamp(0, 255).byte()
        return [Image.fromarray(row.permute(1, 2, 0).squeeze(2).numpy()) for row in levels]

    def recipe(self) -> Recipe:
        return parse_recipe(self._settings, self._class, self._place)

    def _is_usable(self) -> bool:
        try:
            self.recipe()
        except ConfigError:
            return False
        return True


def _read_combined(folder: Path) -> dict[str, Any] | None:
    """The folder's `processor_config.json`, if that holds an image processor's settings."""
    path = folder / _COMBINED_FILE
    content = read_json(path) if path.is_file() else {}
    if content.get(_SECTION) is None:
        return None
    if not isinstance(content[_SECTION], dict):
        raise CheckpointError(f"{path}: {_SECTION} should be an object of settings, {{...}}. Correct or remove it.")
    return content


def _column(values: tuple[float, ...]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")[:, None, None]


def _sides(size: _Size) -> dict[str, int]:
    return {"height": size[0], "width": size[1]}


def _final_size(size: Any) -> _Size:
    sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
    if len(sides) != 2 or not all(map(is_length, sides)):
        raise InputError(f"size is {size!r}. Use a whole number above 0, or (height, width).")
    return sides[0], sides[1]


def _open(source: Any, index: int) -> "tuple[Image, str]":
    from PIL import Image

    if isinstance(source, str | os.PathLike):
        return load_image(source), os.fspath(source)
    if not isinstance(source, Image.Image):
        raise InputError(
            f"Image {index} is of type {type(source).__name__}. Pass a path, a PIL image or a list of them."
        )
    name = str(getattr(source, "filename", "") or f"Image {index}")
    return as_rgb(source, name), name


def _pixels(image: "Image", name: str, recipe: Recipe, final: _Size | None) -> np.ndarray:
    """uint8 [channels, height, width]."""
    resize, crop = _steps((image.height, image.width), recipe, final)
    for height, width in filter(None, (resize, crop)):
        if height * width > MAX_PIXELS:  # a thin strip grows without bound when its shorter edge is set
            raise InputError(
                f"{name} is {image.width} x {image.height} and would become {width} x {height}, over the limit of "
                f"{MAX_PIXELS:,} pixels. Crop it first, or use a smaller size."
            )
    if len(recipe.mean) == 1:
        image = image.convert("L")
    if resize:
        image = image.resize((resize[1], resize[0]), recipe.resample)
    if crop:
        top, left = (image.height - crop[0]) // 2, (image.width - crop[1]) // 2
        image = image.crop((left, top, left + crop[1], top + crop[0]))  # black where it reaches outside
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _steps(shape: _Size, recipe: Recipe, final: _Size | None) -> tuple[_Size | None, _Size | None]:
    """The size to resize to, and the size to crop to."""
    resize, crop = recipe.resize, recipe.crop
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
