"""Reads, reshards and writes checkpoint files. Nothing here needs a model or a process group.

To load, save or convert a model, use `from_pretrained`, `save_pretrained` or `sat.model.convert_checkpoint`. The names
exported here are for describing a new architecture's Hugging Face format.
"""

from sat.checkpoint.hf_config import ACTIVATION_NAMES, Derived, Field, HuggingFaceFormat, Options, prediction_layers
from sat.checkpoint.hf_names import ByHead, Concat, Either, NameMap, Rows, Split, Transpose, under
from sat.checkpoint.multimodal import Multimodal

__all__ = [
    "ACTIVATION_NAMES",
    "ByHead",
    "Concat",
    "Derived",
    "Either",
    "Field",
    "HuggingFaceFormat",
    "Multimodal",
    "NameMap",
    "Options",
    "Rows",
    "Split",
    "Transpose",
    "prediction_layers",
    "under",
]
