"""A model family's Hugging Face format, as data: a table of config fields and a name map."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sat.checkpoint.name_map import NameMap
from sat.config import LINEAR_LAYERS, TransformerConfig
from sat.errors import CheckpointError, ConfigError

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
#: Options that change what the weights mean. A family that does not read one refuses it, unless it is off.
_MEANINGFUL: dict[str, Any] = {
    **dict.fromkeys(("quantization_config", "pruned_heads", "auto_map", "per_layer_config", "tie_encoder_decoder")),
    **dict.fromkeys(("add_cross_attention", "is_decoder", "attention_bias", "mlp_bias", "layer_types")),
    **dict.fromkeys(("rope_scaling", "rope_parameters", "rope_interleaved", "sliding_window", "attention_chunk_size")),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "dual_chunk_attention_config")),
    "partial_rotary_factor": 1,
    "transformers_weights": "model.safetensors",
    "position_embedding_type": "absolute",
}
#: Endings of our fields that do not change what a trained model computes.
_IRRELEVANT = (
    *(
        "model_parallel_size",
        "init_method_std",
        "row_parallel_linear_final_bias",
        "label_names",
        "use_bias",
        "use_qkv_bias",
    ),
    *("drop_path", "dropout", "dropout_prob", "bos_token_id", "eos_token_id", "pad_token_id"),
)


class Options:
    """The content of a `config.json`. A dot in a key leads into a nested config."""

    def __init__(self, content: Mapping[str, Any], tensors: Collection[str]) -> None:
        self._content, self.keys_read, self.refused = content, set[str](), dict[str, Any]()
        self._tensors = tensors

    def get(self, key: str, default: Any = None) -> Any:
        self.keys_read.add(key)
        *outer, name = key.split(".")
        content = self._content
        for part in outer:  # files from transformers 4 may hold a nested config twice, and the `_dict` counts
            content = content.get(f"{part}_dict") or content.get(part) or {}
        return content.get(name, default)

    def refuse(self, key: str) -> None:
        """Have the file refused for its value of `key`."""
        self.refused[key] = self.get(key)

    def stores(self, ending: str, default: bool) -> bool:
        """Whether a tensor's name ends so, for what a config does not tell. `default` serves without weights."""
        return any(f".{name}".endswith(f".{ending}") for name in self._tensors) if self._tensors else default


@dataclass(frozen=True)
class Field:
    """Our config field `ours` is their `theirs`, which is `default` when their file leaves it out."""

    ours: str
    theirs: str
    default: Any = None
    #: Their values and ours, where those differ.
    values: Mapping[str, str] | None = None
    #: Whether to export the value that our None stands for.
    explicit: bool = False
    #: Another name that transformers takes for it, and prefers.
    alias: str | None = None

    @property
    def renames(self) -> Mapping[str, str]:
        return {self.theirs: self.ours}

    def read(self, options: Options) -> dict[str, Any]:
        value = options.get(self.alias or self.theirs, options.get(self.theirs, self.default))
        if self.values is None:
            return {self.ours: value}
        if not (isinstance(value, str) and value in self.values):
            options.refuse(self.theirs)
            return {}
        return {self.ours: self.values[value]}

    def write(self, config: Any) -> dict[str, Any]:
        value = getattr(config, self.ours)
        if value is None and (self.explicit or self.values):
            value = config.spelt_out().get(self.ours)
        if self.values is not None:
            value = next((name for name, ours in self.values.items() if ours == value), self.default)
        return {self.theirs: value}


@dataclass(frozen=True)
class Derived:
    """Settings that do not correspond one to one: a function to our settings, and one from our config to theirs."""

    read: Callable[[Options], dict[str, Any]]
    write: Callable[[Any], dict[str, Any]]
    #: The setting to suggest to a user who passes one of their options.
    renames: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class HuggingFaceFormat:
    model_type: str
    #: Their class, unless a field writes `architectures`.
    architecture: str
    fields: Sequence[Field | Derived]
    #: Makes the name map for one of our configs.
    names: Callable[[Any], NameMap]
    #: Their options that we implement for one value only.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    #: Our settings that hold for every file of theirs.
    settings: Mapping[str, Any] = field(default_factory=dict)
    #: Our settings that an export may lose, because the model computes the same either way.
    free: Sequence[str] = ()

    def read_config(self, theirs: Mapping[str, Any], place: str, tensors: Collection[str] = ()) -> dict[str, Any]:
        options, ours = Options(theirs, tensors), dict(self.settings)
        for entry in self.fields:
            before = set(options.keys_read)
            try:
                ours |= entry.read(options)
            except ConfigError as error:
                raise CheckpointError(f"{place}: {error}") from None
            except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
                keys = " or ".join(sorted(options.keys_read - before)) or "an option"
                raise CheckpointError(f"{place}: {keys} is malformed ({error!r}). Correct it.") from None
        for key, value in self.fixed.items():
            if options.get(key, value) != value:
                options.refuse(key)
        for key, off in _MEANINGFUL.items():
            if key not in options.keys_read and theirs.get(key) and theirs[key] != off:
                options.refuse(key)
        if options.refused:
            settings = ", ".join(f"{key}={value!r}" for key, value in options.refused.items())
            raise CheckpointError(f"{place} sets {settings}, which sat does not implement for {self.model_type}.")
        return ours

    def write_config(self, config: TransformerConfig) -> dict[str, Any]:
        theirs: dict[str, Any] = {"architectures": [self.architecture], "model_type": self.model_type}
        for entry in self.fields:
            for key, value in entry.write(config).items():
                outer, _, name = key.rpartition(".")
                (theirs.setdefault(outer, {}) if outer else theirs)[name] = value
        return theirs

    def refuse_losses(self, config: TransformerConfig, returned: TransformerConfig) -> None:
        """Raise unless `returned`, which was read back from the export of `config`, computes the same."""
        ours, theirs = _meaning(config), _meaning(returned)
        lost = [name for name in ours if ours[name] != theirs[name] and name not in self.free]
        if lost:
            names = ["use_bias" if name == "biased_layers" and config.biased_layers is None else name for name in lost]
            settings = ", ".join(f"{name}={getattr(config, name)!r}" for name in names)
            raise CheckpointError(f"transformers' {self.architecture} has nothing like {settings}. Use another format.")


def _meaning(config: TransformerConfig) -> dict[str, Any]:
    """The fields that decide what a model computes, with what their defaults stand for spelt out."""
    kept = [own.name for own in dataclasses.fields(config) if own.metadata.get("saved", "always") == "always"]
    layers = [name for name in LINEAR_LAYERS if name not in ("query", "key_value") and config.has_bias(name)]
    values = {name: getattr(config, name) for name in kept} | config.spelt_out() | {"biased_layers": layers}
    return {name: value for name, value in values.items() if not name.endswith(_IRRELEVANT)}
