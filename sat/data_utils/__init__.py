"""Turns data files into datasets, and datasets into batches.

- `sources` finds the files and their formats, and `formats` parses each format.
- `in_memory` and `hub_datasets` are the sources that are no path.
- `records` reads every format with named fields alike, and `documents` reads any file as text or token ids.
- `conversations` reads chats in every form, and `turns` finds each answer's text under the chat template.
- `tokenizing` and `conversation_encoder` turn text into ids, which `storage` caches on disk.
- `language`, `seq2seq`, `labelled`, `preferences`, `prompts` and `images` build the dataset for each kind of task.
- `stream` shuffles and mixes datasets, and `samples.collate` pads samples into a batch.
"""

from sat.data_utils.documents import open_tokens
from sat.data_utils.image_files import holds_images
from sat.data_utils.images import image_samples, read_image_classes
from sat.data_utils.labelled import labelled_samples, read_label_names
from sat.data_utils.language import language_samples
from sat.data_utils.preferences import preference_samples
from sat.data_utils.prompts import prompt_samples
from sat.data_utils.samples import Samples, collate
from sat.data_utils.storage.token_store import Documents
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
