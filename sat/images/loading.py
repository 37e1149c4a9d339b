"""Decodes image files, and converts Pillow images of any mode to upright 8-bit RGB."""

import os
from typing import TYPE_CHECKING

import numpy as np

from sat.errors import InputError
from sat.files import user_path

if TYPE_CHECKING:
    from PIL.Image import Image

#: A small file can declare a huge picture. This many pixels take 320 MB in Pillow.
MAX_PIXELS = 80_000_000
_TOO_LARGE = f"over the limit of {MAX_PIXELS:,} pixels. Scale it down first."


def load_image(path: str | os.PathLike[str]) -> "Image":
    """Load an image file as a viewer would show it: in RGB, rotated by its EXIF tag, with transparency on white."""
    from PIL import Image, UnidentifiedImageError

    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load_image takes the path of a file, but got {type(path).__name__}.")
    if os.fspath(path).startswith(("http://", "https://")):
        raise InputError(f"{path} is a URL. Download the image, and pass the path of the file.")
    path = user_path(path)
    try:
        image = Image.open(path)  # reads only the header, and goes by the content, not the name
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the image's path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Pass a list of the image files in it.") from None
    except UnidentifiedImageError:
        cause = "is not an image that Pillow can read" if path.stat().st_size else "is empty"
        raise InputError(f"{path} {cause}. Copy it again, or save it as JPEG or PNG.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"{path} is {_TOO_LARGE}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({error}). Check the file, or copy it again.") from None
    with image:
        return as_rgb(image, os.fspath(path))


def as_rgb(image: "Image", name: str) -> "Image":
    """Return an upright 8-bit RGB copy of a Pillow image of any mode. `name` identifies it in error messages."""
    from PIL import Image, ImageOps

    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"{name} is {image.width} x {image.height}, {_TOO_LARGE}")
    if not image.width or not image.height:
        raise InputError(f"{name} is {image.width} x {image.height}, so it has no pixels.")
    if image.format == "EPS":  # Pillow would run it through Ghostscript
        raise InputError(f"{name} is a PostScript program, not a picture. Save it as JPEG or PNG.")
    is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
    if image.mode in ("I", "F") and not is_16_bit:
        raise InputError(f"{name} has 32-bit pixels (mode {image.mode}) with no fixed white. Scale it to 8 or 16 bits.")
    try:
        image = ImageOps.exif_transpose(image)
        if is_16_bit:
            image = _to_8_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many different types
        raise InputError(f"{name} is damaged or cut short ({error}). Copy or download it again.") from None


def _to_8_bits(image: "Image") -> "Image":
    """Scale a 16-bit greyscale image to 8 bits. Pillow's own conversion clips at 255, turning it nearly all white."""
    from PIL import Image

    values = np.asarray(image)
    grey = ((values.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
