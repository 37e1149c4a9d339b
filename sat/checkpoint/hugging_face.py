"""A model family's Hugging Face format, as data: a table of config fields and a name map."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sat.checkpoint.name_map import NameMap
from sat.config import TransformerConfig
from sat.errors import CheckpointError

#: Their activation names and ours. Export takes the first of theirs that fits.
ACTIVATION_NAMES = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
    "sigmoid": "sigmoid",
}
#: Options of any family that change what the weights mean.
_NEVER_SUPPORTED = ("quantization_config", "pruned_heads", "auto_map")
#: Our fields that do not change what a trained model computes.
_IRRELEVANT = ("model_parallel_size", "init_method_std", "row_parallel_linear_final_bias", "drop_path")


@dataclass(frozen=True)
class Field:
    """Our config field `ours` is their `theirs`, which is `default` when their file leaves it out."""

    ours: str
    theirs: str
    default: Any = None
    #: Their values and ours, where those differ.
    values: Mapping[str, str] | None = None
    #: Our field to export when `ours` is None.
    fallback: str | None = None
    #: Another name that transformers takes for it, and prefers.
    alias: str | None = None


@dataclass(frozen=True)
class HuggingFaceFormat:
    model_type: str
    architecture: str
    fields: Sequence[Field]
    names: NameMap
    #: Their options that we implement for one value only.
    fixed: Mapping[str, Any] = field(default_factory=dict)

    def read_config(self, theirs: Mapping[str, Any], place: str) -> dict[str, Any]:
        refused = [key for key in _NEVER_SUPPORTED if theirs.get(key)]
        refused += [key for key, value in self.fixed.items() if theirs.get(key, value) != value]
        ours = {}
        for entry in self.fields:
            value = theirs.get(entry.alias or entry.theirs, theirs.get(entry.theirs, entry.default))
            if entry.values is not None and not (isinstance(value, str) and value in entry.values):
                refused.append(entry.theirs)
            else:
                ours[entry.ours] = entry.values[value] if entry.values else value
        if refused:
            settings = ", ".join(f"{key}={theirs.get(key)!r}" for key in refused)
            raise CheckpointError(f"{place} sets {settings}, which sat does not implement for {self.model_type}.")
        return ours

    def write_config(self, config: TransformerConfig, plain: TransformerConfig) -> dict[str, Any]:
        """`plain` is the family's default config. A field with no counterpart must be as it is there."""
        theirs: dict[str, Any] = {"architectures": [self.architecture], "model_type": self.model_type}
        refused = []
        for entry in self.fields:
            value = getattr(config, entry.ours)
            if value is None and entry.fallback:
                value = getattr(config, entry.fallback)
            if entry.values is not None:
                value = next((name for name, ours in entry.values.items() if ours == value), None)
                refused += [entry.ours] if value is None else []
            theirs[entry.theirs] = value
        covered = {entry.ours for entry in self.fields}.union(_IRRELEVANT, _restated(config))
        for own in dataclasses.fields(config):
            is_architecture = own.name not in covered and own.metadata.get("saved", "always") == "always"
            if is_architecture and getattr(config, own.name) != getattr(plain, own.name):
                refused.append(own.name)
        if refused:
            settings = ", ".join(f"{name}={getattr(config, name)!r}" for name in refused)
            raise CheckpointError(f"transformers' {self.architecture} has nothing like {settings}. Use another format.")
        return theirs


def _restated(config: TransformerConfig) -> list[str]:
    """The fields that only spell out what their default would give."""
    same = {
        "hidden_size_per_attention_head": config.head_size * config.num_attention_heads == config.hidden_size,
        "num_multi_query_heads": config.num_multi_query_heads == config.num_attention_heads,
        "use_qkv_bias": config.use_bias,
    }
    return [name for name, is_same in same.items() if is_same]
