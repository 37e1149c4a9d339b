"""Reads, reshards and writes checkpoint files. Nothing here needs a model or a process group.

The public way in is `from_pretrained`, `save_pretrained` and `sat.model.convert_checkpoint`. The names exported here
describe an architecture's Hugging Face format.
"""

from sat.checkpoint.hugging_face import ACTIVATION_NAMES, Derived, Field, HuggingFaceFormat, Options
from sat.checkpoint.layouts import ByHead, Concat, Either, Rows, Split, Transpose
from sat.checkpoint.name_map import NameMap, under

__all__ = [
    "ACTIVATION_NAMES",
    "ByHead",
    "Concat",
    "Derived",
    "Either",
    "Field",
    "HuggingFaceFormat",
    "NameMap",
    "Options",
    "Rows",
    "Split",
    "Transpose",
    "under",
]
