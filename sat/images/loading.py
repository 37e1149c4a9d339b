"""Decodes image files, and converts Pillow images of any mode to upright 8-bit RGB."""

import base64
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from sat.errors import InputError
from sat.files import user_path

if TYPE_CHECKING:
    from PIL.Image import Image

#: A file's path, its bytes, a `data:` URL or a Pillow image.
ImageSource: TypeAlias = "str | os.PathLike[str] | bytes | Image"
#: A small file can declare a huge picture. This many pixels take 320 MB in Pillow.
MAX_PIXELS = 80_000_000
_TOO_LARGE = f"over the limit of {MAX_PIXELS:,} pixels. Scale it down first."
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_ORIENTATION_TAG = 0x0112


def load_image(path: ImageSource) -> "Image":
    """Load an image as a viewer would show it: in RGB, rotated by its EXIF tag, with transparency on white.

    Besides a file's path, it takes a file's bytes, a `data:` URL or a Pillow image. It never fetches any other URL.
    """
    with _opened(path) as image:
        return as_rgb(image, image_name(path))


def image_size(source: ImageSource) -> tuple[int, int]:
    """Return the width and height that `load_image` would give. For most formats this reads only the header."""
    with _opened(source) as image:
        _check_size(image, image_name(source))
        with _decoding(image_name(source)):
            lies_on_its_side = image.getexif().get(_ORIENTATION_TAG) in (5, 6, 7, 8)
        if not lies_on_its_side:
            return image.size
        if image.format == "TIFF":  # only some versions of Pillow turn its size before they decode it
            return as_rgb(image, image_name(source)).size
        return image.height, image.width


def image_name(source: object, unnamed: str = "The image") -> str:
    """Return what a message calls an image: its path if it has one, and otherwise `unnamed`."""
    if isinstance(source, str | os.PathLike) and is_path(source):
        return os.fspath(source)
    return str(getattr(source, "filename", "") or unnamed)


def is_path(source: object) -> bool:
    """Return whether an image is given as the name of a file, and not as its content."""
    return isinstance(source, os.PathLike) or (isinstance(source, str) and source[:5].lower() != "data:")


def image_path(source: str | os.PathLike[str]) -> Path:
    """Return the path that an image's name stands for, or raise if it is a URL."""
    if _URL.match(os.fspath(source)):
        raise InputError(
            f"{os.fspath(source):.200} is a URL. Download the image, and pass the path of the file or a data: URL."
        )
    return user_path(source)


def content_of_url(url: str) -> bytes:
    """Return the bytes of a `data:` URL, such as "data:image/png;base64,..."."""
    header, _, data = url.partition(",")
    if header.lower().endswith(";base64"):
        with suppress(ValueError):
            return base64.b64decode("".join(data.split()), validate=True)
    raise InputError(
        f"{url!r:.50}... is not a valid data: URL. Write data:image/png;base64, and then the file's Base64."
    )


@contextmanager
def _opened(source: ImageSource) -> "Iterator[Image]":
    """Open an image by its header, and close it after the block. A Pillow image is the caller's, and stays open."""
    from PIL import Image, UnidentifiedImageError

    if isinstance(source, Image.Image):
        yield source
        return
    file: Path | io.BytesIO
    if isinstance(source, bytes | bytearray | memoryview):
        file = io.BytesIO(source)
    elif not isinstance(source, str | os.PathLike):
        raise InputError(
            f"An image is the path of a file, its bytes, a data: URL or a PIL image, but got {type(source).__name__}."
        )
    else:
        file = image_path(source) if is_path(source) else io.BytesIO(content_of_url(str(source)))
    name = str(file) if isinstance(file, Path) else image_name(source)
    try:
        image = Image.open(file)  # reads only the header, and goes by the content, not the name
    except FileNotFoundError:
        raise InputError(f"{name:.200} does not exist. Check the image's path.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder. Pass a list of the image files in it.") from None
    except UnidentifiedImageError:
        size = file.stat().st_size if isinstance(file, Path) else len(file.getvalue())
        cause = "is not an image that Pillow can read" if size else "is empty"
        raise InputError(f"{name} {cause}. Copy it again, or save it as JPEG or PNG.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"{name} is {_TOO_LARGE}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{name:.200} cannot be read ({error!s:.200}). Check the file, or copy it again.") from None
    with image:
        yield image


def _check_size(image: "Image", name: str) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"{name} is {image.width} x {image.height}, {_TOO_LARGE}")
    if not image.width or not image.height:
        raise InputError(f"{name} is {image.width} x {image.height}, so it has no pixels.")


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    """Turn an error of one of Pillow's decoders, which raise many different types, into an `InputError`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise InputError(f"{name} is damaged or cut short ({error}). Copy or download it again.") from None


def as_rgb(image: "Image", name: str) -> "Image":
    """Return an upright 8-bit RGB copy of a Pillow image of any mode. `name` identifies it in error messages."""
    from PIL import Image, ImageOps

    _check_size(image, name)
    if image.format == "EPS":  # Pillow would run it through Ghostscript
        raise InputError(f"{name} is a PostScript program, not a picture. Save it as JPEG or PNG.")
    is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
    if image.mode in ("I", "F") and not is_16_bit:
        raise InputError(f"{name} has 32-bit pixels (mode {image.mode}) with no fixed white. Scale it to 8 or 16 bits.")
    with _decoding(name):
        image = ImageOps.exif_transpose(image)
        if is_16_bit:
            image = _to_8_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: "Image") -> "Image":
    """Scale a 16-bit greyscale image to 8 bits. Pillow's own conversion clips at 255, turning it nearly all white."""
    from PIL import Image

    values = np.asarray(image)
    grey = ((values.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
