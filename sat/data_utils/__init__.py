"""Token files, text, labelled tables and images as datasets, and the order and batches in which a model sees them."""

from sat.data_utils.batches import collate
from sat.data_utils.formats.opening import open_tokens
from sat.data_utils.images.classes import read_image_classes
from sat.data_utils.images.datasets import image_samples
from sat.data_utils.images.sources import holds_images
from sat.data_utils.labelled import labelled_samples, read_label_names
from sat.data_utils.language import language_samples
from sat.data_utils.preferences import preference_samples
from sat.data_utils.prompts import prompt_samples
from sat.data_utils.samples import Samples
from sat.data_utils.storage.documents import Documents
from sat.data_utils.stream import Stream

__all__ = [
    "Documents",
    "Samples",
    "Stream",
    "collate",
    "holds_images",
    "image_samples",
    "labelled_samples",
    "language_samples",
    "open_tokens",
    "preference_samples",
    "prompt_samples",
    "read_image_classes",
    "read_label_names",
]
