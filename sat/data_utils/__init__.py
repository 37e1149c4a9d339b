"""Token files, text and labelled tables as datasets, and the order and batches in which a model sees them."""

from sat.data_utils.batches import collate
from sat.data_utils.documents import Documents
from sat.data_utils.labelled import labelled_samples, read_label_names
from sat.data_utils.language import language_samples
from sat.data_utils.opening import open_tokens
from sat.data_utils.samples import Samples
from sat.data_utils.stream import Stream

__all__ = [
    "Documents",
    "Samples",
    "Stream",
    "collate",
    "labelled_samples",
    "language_samples",
    "open_tokens",
    "read_label_names",
]
