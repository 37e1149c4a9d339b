"""Draws a masked autoencoder's reconstructions of images, for `sat reconstruct` and for the logs of an MAE run."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sat.errors import DestinationExistsError, InputError
from sat.evaluation.running import check_no_nan
from sat.files import atomic_write
from sat.images import ImageProcessor
from sat.model.official.blocks.embeddings import sequence_of
from sat.model.official.mae_model import MAE
from sat.mpu.eval_mode import evaluating

if TYPE_CHECKING:
    from PIL.Image import Image

# A model with normalised targets gets a fourth panel with this title, and this note under the grid.
_STATISTICS_TITLE = "true means alone"
NORMALISED_NOTE = (
    "This model predicts normalised patches. Each one's true mean and variance are put back, though the model never "
    f'saw them. "{_STATISTICS_TITLE.capitalize()}" shows what they give with no model.'
)
_GAP, _LINE_HEIGHT, _MIN_SIDE, _MAX_WIDTH = 4, 18, 128, 1600  # pixels


def reconstruct(model: MAE, images: Any, *, seed: int = 0, batch_size: int = 8) -> "Image":
    """Return a grid that shows each image, its visible patches, and the MAE's reconstruction of the hidden ones.

    `images` are paths or Pillow images. Which patches are hidden depends on `seed` and on an image's position in the
    list.
    """
    if not isinstance(model, MAE):
        raise InputError(
            f"A {type(model).__name__} has no decoder, so it cannot reconstruct. Use an MAE that was saved with its "
            "decoder, such as facebook/vit-mae-base."
        )
    if model.image_processor is None:
        raise InputError(
            "The model has no preprocessor_config.json, so nothing says how it takes images. Add the file, or set "
            "model.image_processor = sat.images.ImageProcessor.for_size(...) for ImageNet's statistics."
        )
    sources = list(images) if isinstance(images, list | tuple) else [images]
    sequence = sequence_of(model.encoder)
    if not sources:
        raise InputError("The list of images is empty.")
    device, parts = model.first_weight().device, []
    noise = mask_noise([(seed, position) for position in range(len(sources))], sequence.num_patches).to(device)
    with evaluating(model), torch.no_grad():
        for start in range(0, len(sources), batch_size):
            image = model.image_processor(sources[start : start + batch_size], size=sequence.image_size, device=device)
            parts.append(panels_of(model, image["image"], noise[start : start + batch_size]))
            check_no_nan(model, parts[-1]["reconstruction"])
    return picture_of({title: torch.cat([part[title] for part in parts]) for title in parts[0]}, model.image_processor)


def mask_noise(seeds: Sequence[Any], patches: int) -> torch.Tensor:
    """Return the `noise` that chooses an MAE's masks, [images, patches]: one random permutation for each seed.

    Unlike random floats, a permutation has no ties, so every device sorts it alike.
    """
    return torch.from_numpy(np.stack([np.random.default_rng(seed).permutation(patches) for seed in seeds]))


def panels_of(model: MAE, image: torch.Tensor, noise: torch.Tensor) -> dict[str, torch.Tensor]:
    """Run the MAE on a normalised batch, and return the panels of the grid by title.

    `image` and each panel are [batch, channels, height, width]. The panels are on the CPU.
    """
    output = model(image, noise=noise)
    prediction, mask = output[0], output.heads["mask"]
    hidden = model.unpatchify(mask[..., None].expand_as(prediction), (image.size(2), image.size(3))).bool()
    fillings = {"original": image, "masked": torch.zeros_like(image), "reconstruction": model.pixels(prediction, image)}
    if model.config.norm_pix_loss:
        fillings[_STATISTICS_TITLE] = model.pixels(torch.zeros_like(prediction), image)
    return {title: torch.where(hidden, filling, image).cpu() for title, filling in fillings.items()}


def picture_of(panels: dict[str, torch.Tensor], processor: ImageProcessor) -> "Image":
    """Lay out the result of `panels_of` as one picture, with each image's panels side by side under their titles."""
    from PIL import Image, ImageDraw, ImageFont

    count, _, height, width = panels["original"].shape
    zoom, font = math.ceil(_MIN_SIDE / width), ImageFont.load_default(12)
    cell_width, cell_height = width * zoom + _GAP, height * zoom + _GAP
    group_width = len(panels) * cell_width + 2 * _GAP
    columns = max(1, min(_MAX_WIDTH // group_width, math.ceil(count / 4)))
    note = _wrapped(NORMALISED_NOTE, font, columns * group_width - 3 * _GAP) if _STATISTICS_TITLE in panels else []
    bottom = _LINE_HEIGHT + math.ceil(count / columns) * cell_height
    picture = Image.new("RGB", (columns * group_width - _GAP, bottom + _LINE_HEIGHT * len(note)), "white")
    pen = ImageDraw.Draw(picture)
    for position, (title, images) in enumerate(panels.items()):
        for index, image in enumerate(processor.to_images(images.nan_to_num())):  # NaN must not stop training
            row, column = divmod(index, columns)
            left = _GAP + column * group_width + position * cell_width
            picture.paste(
                image.resize((width * zoom, height * zoom), Image.Resampling.NEAREST),
                (left, _LINE_HEIGHT + row * cell_height),
            )
            if row == 0:
                pen.text((left, 2), title, "black", font)
    for number, line in enumerate(note):
        pen.text((_GAP, bottom + number * _LINE_HEIGHT), line, "black", font)
    return picture


def _wrapped(text: str, font: Any, width: int) -> list[str]:
    """Break text into lines that are at most `width` pixels wide in `font`."""
    lines = [""]
    for word in text.split():
        if font.getlength(f"{lines[-1]} {word}") > width:
            lines.append("")
        lines[-1] = f"{lines[-1]} {word}".strip()
    return lines


def check_png(path: Path, overwrite: bool) -> None:
    """Raise if `path` is not the name of a PNG file, or if it exists and `overwrite` is off."""
    if path.is_dir() or path.suffix.lower() != ".png":
        raise InputError(f"The picture is one PNG file, which {path} is not. Give a name that ends in .png.")
    if os.path.lexists(path) and not overwrite:
        raise DestinationExistsError(f"{path} exists. Choose another name, or pass --overwrite.")


def write_png(picture: "Image", path: Path, overwrite: bool) -> None:
    """Save a picture as a PNG file, atomically."""
    check_png(path, overwrite)
    with atomic_write(path) as file:
        picture.save(file, "PNG")
