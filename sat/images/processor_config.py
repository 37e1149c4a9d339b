"""Parses the settings of a `preprocessor_config.json` into the steps to apply, with transformers' defaults."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sat.errors import ConfigError, did_you_mean, listing
from sat.files import read_optional_json
from sat.images.tiles import Tiling

# The defaults of transformers' image processor classes, which a config file need not repeat.
_VIT: dict[str, Any] = {
    "do_resize": True,
    "size": 224,
    "default_to_square": True,
    "resample": 2,
    "do_center_crop": False,
    "crop_size": None,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_CROPPING = _VIT | {"resample": 3, "do_center_crop": True, "crop_size": 224}
_CLIP = _CROPPING | {
    "default_to_square": False,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_TILING = _VIT | {"resample": 1, "size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}}
# Tiles all have one size, so `do_pad` changes none. The last two settings are for other callers, and for videos.
_TILING |= {"do_image_splitting": True, "do_pad": True, "return_row_col_info": False, "video_sampling": None}
_DEFAULTS = {
    "ViTImageProcessor": _VIT,
    "DeiTImageProcessor": _CROPPING | {"size": 256},
    "CLIPImageProcessor": _CLIP,
    "BitImageProcessor": _CLIP,
    "SiglipImageProcessor": _VIT | {"resample": 3, "default_to_square": False, "size": [224, 224]},
    "LlavaImageProcessor": _CLIP | {"do_pad": False},
    "Idefics3ImageProcessor": _TILING,
    "SmolVLMImageProcessor": _TILING,
}
_FAMILIES = {"vit": "ViT", "vitmae": "ViT", "mae": "ViT", "deit": "DeiT", "clip": "CLIP", "clipvision": "CLIP"}
_FAMILIES |= {"siglip": "Siglip", "llava": "Llava", "idefics3": "Idefics3", "smolvlm": "SmolVLM", "dinov2": "Bit"}
_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
# These settings have no effect in sat, which always converts to RGB and always returns a batch of tensors.
_IGNORED_KEYS = {*_CLASS_KEYS, "processor_class", "do_convert_rgb", "return_tensors", "disable_grouping", "device"}
_IGNORED_KEYS |= {"transformers_version", "input_data_format"}


@dataclass(frozen=True)
class ProcessingSteps:
    """The preprocessing of an image, in order: resize, centre crop, rescale, normalise. Sizes are (height, width)."""

    resize: tuple[int, int] | int | None  # one number is the length of the shorter edge
    resample: int
    crop: tuple[int, int] | None
    scale: float
    mean: tuple[float, ...]  # one value for each channel
    std: tuple[float, ...]
    #: Whether the image is first made square, with borders of the mean colour.
    pads_to_square: bool = False
    #: If set, the image is cut into tiles, in place of the resize and the crop.
    tiling: Tiling | None = None


def named_class(settings: dict[str, Any]) -> str | None:
    """Return the processor class that the settings name, under its current name in transformers, or None."""
    name = next((settings[key] for key in _CLASS_KEYS if settings.get(key)), None)
    return name and re.sub("(Fast|Pil)$", "", str(name)).replace("FeatureExtractor", "ImageProcessor")


def class_for_model(folder: Path) -> str | None:
    """Return the processor class for the model family in `folder`, for a config file that names no class."""
    for file, key in (("config.json", "model_type"), ("model_config.json", "model_class")):
        name = read_optional_json(folder / file).get(key)
        if isinstance(name, str):
            family = _FAMILIES.get(re.sub("(model|for.*)$", "", name.lower().replace("_", "")))
            return family and f"{family}ImageProcessor"
    return None


def is_length(value: object) -> bool:
    """Return whether a value can be the side of an image: an int above 0."""
    return type(value) is int and value > 0


def parse_steps(settings: dict[str, Any], name: str | None, place: str) -> ProcessingSteps:
    """Validate the settings of the processor class `name`, and return its steps. `place` names their file in errors."""
    if name not in _DEFAULTS:
        cause = f"the class {name} is not implemented" if name else "neither it nor the model's config names a class"
        raise ConfigError(
            f"{place}: {cause}. Prepare the images yourself, or set image_processor_type: {listing(_DEFAULTS)}."
        )
    values = dict(_DEFAULTS[name])
    for key, value in settings.items():
        if key in values:
            if value is not None:
                values[key] = value
            continue
        # An unknown step is harmless if it is switched off, unless it is a misspelling of a known one.
        is_off = value is None or (value is False and not did_you_mean(key, values))
        if not is_off and not _is_ignored(key, value):
            raise ConfigError(
                f"{place}: the option {key}={value!r} is not implemented.{did_you_mean(key, values)} "
                "Remove it, or prepare the images yourself."
            )
    return _StepParser(values, place).parse()


def _is_ignored(key: str, value: Any) -> bool:
    return key in _IGNORED_KEYS or key.startswith("_") or (key, value) == ("data_format", "channels_first")


@dataclass(frozen=True)
class _StepParser:
    """Validates a processor's settings. Those of a step that is off are not read, since files keep stale values."""

    values: dict[str, Any]
    place: str

    def parse(self) -> ProcessingSteps:
        tiling = self._tiling() if "max_image_size" in self.values else None
        resize = crop = None
        if tiling is None:
            resize = self._size("size", self._flag("default_to_square")) if self._flag("do_resize") else None
            crop = self._size("crop_size", True) if self._flag("do_center_crop") else None
        if isinstance(crop, int):
            raise self._invalid("crop_size", "a height and a width")
        if type(self.values["resample"]) is not int or not 0 <= self.values["resample"] <= 5:
            raise self._invalid("resample", "one of Pillow's filters, 0 to 5 (2 is bilinear, 3 bicubic)")
        scale = self.values["rescale_factor"] if self._flag("do_rescale") else 1
        if not _is_number(scale) or scale <= 0:
            raise self._invalid("rescale_factor", "a number above 0")
        mean, std = self._statistics() if self._flag("do_normalize") else ((0.0,) * 3, (1.0,) * 3)
        pads = tiling is None and "do_pad" in self.values and self._flag("do_pad")
        return ProcessingSteps(resize, self.values["resample"], crop, scale, mean, std, pads, tiling)

    def _tiling(self) -> Tiling:
        side, longest = _longest_edge(self.values["max_image_size"]), _longest_edge(self.values["size"])
        if side is None:
            raise self._invalid("max_image_size", '{"longest_edge": ...}, with a whole number above 0')
        size: tuple[int, int] | int | None = None
        if self._flag("do_resize"):
            size = longest or self._size("size", True)
            if isinstance(size, tuple):
                size = size[1], size[0]
            elif longest is None:
                raise self._invalid("size", '{"longest_edge": ...} or {"height": ..., "width": ...}')
        return Tiling(size, side, self._flag("do_image_splitting"))

    def _flag(self, key: str) -> bool:
        if not isinstance(self.values[key], bool):
            raise self._invalid(key, "true or false")
        return bool(self.values[key])

    def _size(self, key: str, square: bool) -> tuple[int, int] | int:
        """Return a size as (height, width), or as one number, the shorter edge, unless `square` is set."""
        value = self.values[key]
        if isinstance(value, dict):
            given = {name: length for name, length in value.items() if length is not None}
            if given.keys() == {"shortest_edge"}:
                value, square = given["shortest_edge"], False
            elif given.keys() == {"height", "width"}:
                value = given["height"], given["width"]
        if is_length(value):
            return (value, value) if square else value
        if isinstance(value, list | tuple) and len(value) == 2 and all(map(is_length, value)):
            return value[0], value[1]
        raise self._invalid(key, 'a whole number above 0, {"height": ..., "width": ...} or {"shortest_edge": ...}')

    def _statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the mean and the standard deviation for each channel."""
        listed = [self.values[key] for key in ("image_mean", "image_std") if isinstance(self.values[key], list | tuple)]
        channels = 1 if listed and all(len(values) == 1 for values in listed) else 3
        mean, std = self._per_channel("image_mean", channels), self._per_channel("image_std", channels)
        if min(std) <= 0:
            raise self._invalid("image_std", "above 0")
        return mean, std

    def _per_channel(self, key: str, channels: int) -> tuple[float, ...]:
        value = self.values[key]
        numbers = tuple(value) if isinstance(value, list | tuple) else (value,) * channels
        if len(numbers) != channels or not all(map(_is_number, numbers)):
            raise self._invalid(key, "a number, or one for each channel (3 for colour, 1 for grey)")
        return numbers

    def _invalid(self, key: str, expected: str) -> ConfigError:
        return ConfigError(f"{self.place}: {key} is {self.values[key]!r}, but should be {expected}.")


def _longest_edge(size: Any) -> int | None:
    """Return the length in a size such as {"longest_edge": 512}, or None if the size has another form."""
    if not isinstance(size, dict) or [name for name in size if size[name] is not None] != ["longest_edge"]:
        return None
    return size["longest_edge"] if is_length(size["longest_edge"]) else None


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
