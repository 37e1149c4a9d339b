"""Pictures of what an MAE makes of hidden patches."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sat.errors import DestinationExistsError, InputError
from sat.evaluation.checks import check_numbers
from sat.files import atomic_write
from sat.images import ImageProcessor
from sat.model.official.blocks.embeddings import sequence_of
from sat.model.official.mae_model import MAE
from sat.mpu.eval_mode import evaluating

if TYPE_CHECKING:
    from PIL.Image import Image

#: The title of a further panel for a model with normalised targets, and what stands under the grid.
_STATISTICS = "true means alone"
LEAK = (
    "This model predicts normalised patches. Each one's true mean and variance are put back, though the model never "
    f'saw them. "{_STATISTICS.capitalize()}" shows what they give with no model.'
)
_GAP, _LINE, _LEAST_SIDE, _MOST_WIDTH = 4, 18, 128, 1600


def reconstruct(model: MAE, images: Any, *, seed: int = 0, batch_size: int = 8) -> "Image":
    """A grid of each image, what the encoder sees of it, and that with the model's guess at the hidden patches.

    `images` are paths or Pillow images. Which patches are hidden follows from `seed` and the image's place in the list.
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
    sources, sequence = list(images) if isinstance(images, list | tuple) else [images], sequence_of(model.encoder)
    if not sources:
        raise InputError("The list of images is empty.")
    device, parts = model.first_weight().device, []
    noise = mask_noise([(seed, place) for place in range(len(sources))], sequence.num_patches).to(device)
    with evaluating(model), torch.no_grad():
        for start in range(0, len(sources), batch_size):
            image = model.image_processor(sources[start : start + batch_size], size=sequence.image_size, device=device)
            parts.append(panels_of(model, image["image"], noise[start : start + batch_size]))
            check_numbers(model, parts[-1]["reconstruction"])
    return picture_of({title: torch.cat([part[title] for part in parts]) for title in parts[0]}, model.image_processor)


def mask_noise(seeds: Sequence[Any], patches: int) -> torch.Tensor:
    """[images, patches]: each image's patches in an order of its own. Unlike random floats, it has no ties."""
    return torch.from_numpy(np.stack([np.random.default_rng(seed).permutation(patches) for seed in seeds]))


def panels_of(model: MAE, image: torch.Tensor, noise: torch.Tensor) -> dict[str, torch.Tensor]:
    """Images like `image` by their titles, on the CPU."""
    output = model(image, noise=noise)
    prediction, mask = output[0], output.heads["mask"]
    hidden = model.unpatchify(mask[..., None].expand_as(prediction), (image.size(2), image.size(3))).bool()
    fillings = {"original": image, "masked": torch.zeros_like(image), "reconstruction": model.pixels(prediction, image)}
    if model.config.norm_pix_loss:
        fillings[_STATISTICS] = model.pixels(torch.zeros_like(prediction), image)
    return {title: torch.where(hidden, filling, image).cpu() for title, filling in fillings.items()}


def picture_of(panels: dict[str, torch.Tensor], processor: ImageProcessor) -> "Image":
    from PIL import Image, ImageDraw, ImageFont

    count, _, height, width = panels["original"].shape
    zoom, font = -(-_LEAST_SIDE // width), ImageFont.load_default(12)
    across, down = width * zoom + _GAP, height * zoom + _GAP
    group = len(panels) * across + 2 * _GAP
    columns = max(1, min(_MOST_WIDTH // group, -(-count // 4)))
    note = _wrapped(LEAK, font, columns * group - 3 * _GAP) if _STATISTICS in panels else []
    bottom = _LINE + -(-count // columns) * down
    picture = Image.new("RGB", (columns * group - _GAP, bottom + _LINE * len(note)), "white")
    pen = ImageDraw.Draw(picture)
    for place, (title, images) in enumerate(panels.items()):
        for index, image in enumerate(processor.to_images(images.nan_to_num())):  # a picture ends no run
            row, column = divmod(index, columns)
            left = _GAP + column * group + place * across
            picture.paste(
                image.resize((width * zoom, height * zoom), Image.Resampling.NEAREST), (left, _LINE + row * down)
            )
            if row == 0:
                pen.text((left, 2), title, "black", font)
    for number, line in enumerate(note):
        pen.text((_GAP, bottom + number * _LINE), line, "black", font)
    return picture


def _wrapped(text: str, font: Any, width: int) -> list[str]:
    lines = [""]
    for word in text.split():
        if font.getlength(f"{lines[-1]} {word}") > width:
            lines.append("")
        lines[-1] = f"{lines[-1]} {word}".strip()
    return lines


def check_png(path: Path, overwrite: bool) -> None:
    if path.is_dir() or path.suffix.lower() != ".png":
        raise InputError(f"The picture is one PNG file, which {path} is not. Give a name that ends in .png.")
    if os.path.lexists(path) and not overwrite:
        raise DestinationExistsError(f"{path} exists. Choose another name, or pass --overwrite.")


def write_png(picture: "Image", path: Path, overwrite: bool) -> None:
    check_png(path, overwrite)
    with atomic_write(path) as file:
        picture.save(file, "PNG")
