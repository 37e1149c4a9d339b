"""Loads images, and preprocesses them as a checkpoint expects. Pillow is imported only when the first one is read."""

from sat.images.image_input import ImageInput
from sat.images.loading import MAX_PIXELS, load_image
from sat.images.processor import ImageProcessor

__all__ = ["MAX_PIXELS", "ImageInput", "ImageProcessor", "load_image"]
