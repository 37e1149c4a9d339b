"""Describes a model family's Hugging Face (HF) format as data, and converts its config in both directions.

In the public names here, `ours` is sat's side and `theirs` is HF's.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, field
from typing import Any

from sat.checkpoint.hf_names import NameMap
from sat.checkpoint.multimodal import Multimodal
from sat.config import LINEAR_LAYERS, TransformerConfig
from sat.errors import CheckpointError, ConfigError

#: HF's activation names, mapped to sat's. An export writes the first HF name that fits.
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
#: HF options that change what a model computes. If a family does not read one, it must be unset or have this value.
_MEANINGFUL: dict[str, Any] = {
    **dict.fromkeys(("quantization_config", "pruned_heads", "auto_map", "per_layer_config", "tie_encoder_decoder")),
    **dict.fromkeys(("add_cross_attention", "is_decoder", "attention_bias", "mlp_bias", "layer_types")),
    **dict.fromkeys(("rope_scaling", "rope_parameters", "rope_interleaved", "sliding_window", "attention_chunk_size")),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "dual_chunk_attention_config")),
    "partial_rotary_factor": 1,
    "transformers_weights": "model.safetensors",
    "position_embedding_type": "absolute",
}
#: The suffixes of sat's config fields that do not change what a trained model computes.
_IRRELEVANT = (
    "model_parallel_size",
    "init_method_std",
    "row_parallel_linear_final_bias",
    "label_names",
    "use_bias",
    "use_qkv_bias",
    "drop_path",
    "dropout",
    "dropout_prob",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)
#: What a field's `read` may raise if an option has the wrong type or shape.
_MALFORMED = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError)
#: More than any model has. It keeps a damaged config from taking long.
_MAX_PREDICTION_LAYERS = 64


class Options:
    """The content of an HF `config.json`, as `Field.read` and `Derived.read` receive it.

    It records which keys are read, so that an option which no field handles can be refused and not silently ignored.
    """

    def __init__(self, content: Mapping[str, Any], tensors: Collection[str]) -> None:
        self._content = content
        self._tensors = tensors
        self.keys_read: set[str] = set()
        self.refused: dict[str, Any] = {}

    def get(self, key: str, default: Any = None) -> Any:
        """Return the value of `key`, or `default`. A dotted key such as `text_config.vocab_size` is a nested one."""
        self.keys_read.add(key)
        *outer, name = key.split(".")
        content = self._content
        for part in outer:  # files from transformers 4 may hold a nested config twice, and `*_dict` wins
            content = content.get(f"{part}_dict") or content.get(part) or {}
        return content.get(name, default)

    def refuse(self, key: str) -> None:
        """Mark the value of `key` as one that sat does not implement. Reading the config then raises, and names it."""
        self.refused[key] = self.get(key)

    def stores(self, ending: str, default: bool) -> bool:
        """Return whether the checkpoint has a tensor whose name ends in `ending`, or `default` if it has no weights.

        Use it for what an HF config does not say, such as whether the model has a pooler.
        """
        if not self._tensors:
            return default
        return any(f".{name}".endswith(f".{ending}") for name in self._tensors)


@dataclass(frozen=True)
class Field:
    """Maps the sat config field `ours` to the HF option `theirs`, which is `default` when the file leaves it out."""

    ours: str
    theirs: str
    default: Any = None
    #: HF's values mapped to sat's, if they are spelled differently. Any other value is refused.
    values: Mapping[str, str] | None = None
    #: If sat's field is None, export the value that it resolves to, and not null.
    explicit: bool = False
    #: A second name for the option, which wins over `theirs` as it does in transformers.
    alias: str | None = None

    @property
    def renames(self) -> Mapping[str, str]:
        """The sat field to suggest to a user who passes the HF option's name."""
        return {self.theirs: self.ours}

    def read(self, options: Options) -> dict[str, Any]:
        """Return `{sat field: value}` from an HF config."""
        value = options.get(self.alias or self.theirs, options.get(self.theirs, self.default))
        if self.values is None:
            return {self.ours: value}
        if not (isinstance(value, str) and value in self.values):
            options.refuse(self.theirs)
            return {}
        return {self.ours: self.values[value]}

    def write(self, config: TransformerConfig) -> dict[str, Any]:
        """Return `{HF option: value}` from a sat config."""
        value = getattr(config, self.ours)
        if value is None and (self.explicit or self.values):
            value = config.spelt_out().get(self.ours)
        if self.values is not None:
            value = next((name for name, ours in self.values.items() if ours == value), self.default)
        return {self.theirs: value}


@dataclass(frozen=True)
class Derived:
    """Maps settings that do not correspond one to one, with a function for each direction.

    `read` takes the HF `Options` and returns sat settings. `write` takes the sat config and returns HF options.
    """

    read: Callable[[Options], dict[str, Any]]
    write: Callable[[Any], dict[str, Any]]
    #: HF options mapped to the sat settings to suggest to a user who passes them.
    renames: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class HuggingFaceFormat:
    """Everything needed to load a model family from Hugging Face's files and to export it to them."""

    model_type: str
    #: The transformers class to name in an export, unless a field writes `architectures`.
    architecture: str
    fields: Sequence[Field | Derived]
    #: Returns the map of tensor names for a given sat config.
    names: Callable[[Any], NameMap]
    #: HF options that sat implements for one value only, each with that value.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    #: sat settings that are the same for every checkpoint of this family.
    settings: Mapping[str, Any] = field(default_factory=dict)
    #: sat settings that an export may lose, because the model computes the same either way.
    free: Sequence[str] = ()
    #: The multimodal checkpoints that have this family as their text model.
    inside: Sequence[Multimodal] = ()
    #: Returns the modules that a file with this config may hold although the model does not run them. Loading skips
    #: them, with a warning. `prediction_layers` is such a function.
    left_out: Callable[[Options], Sequence[str]] | None = None

    @property
    def model_types(self) -> list[str]:
        """Every `model_type` that this format reads."""
        return [self.model_type, *(outer.model_type for outer in self.inside)]

    def read_config(self, theirs: Mapping[str, Any], place: str, tensors: Collection[str] = ()) -> dict[str, Any]:
        """Convert the content of an HF `config.json` to sat settings, or raise for an option that sat lacks.

        `place` names the file in errors. `tensors` are the names in the weights files, for `Options.stores`.
        """
        options, ours = Options(theirs, tensors), dict(self.settings)
        for entry in self.fields:
            before = set(options.keys_read)
            try:
                ours |= entry.read(options)
            except ConfigError as error:
                raise CheckpointError(f"{place}: {error}") from None
            except _MALFORMED as error:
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
        """Convert a sat config to the content of an HF `config.json`."""
        theirs: dict[str, Any] = {"architectures": [self.architecture], "model_type": self.model_type}
        for entry in self.fields:
            for key, value in entry.write(config).items():
                outer, _, name = key.rpartition(".")
                if outer:
                    theirs.setdefault(outer, {})[name] = value
                else:
                    theirs[name] = value
        return theirs

    def refuse_losses(self, config: TransformerConfig, returned: TransformerConfig) -> None:
        """Raise if an export would change the model. `returned` is `config` after a round trip through HF's format."""
        before, after = _effective_settings(config), _effective_settings(returned)
        lost = [name for name in before if before[name] != after[name] and name not in self.free]
        if lost:
            names = ["use_bias" if name == "biased_layers" and config.biased_layers is None else name for name in lost]
            settings = ", ".join(f"{name}={getattr(config, name)!r}" for name in names)
            raise CheckpointError(f"transformers' {self.architecture} has nothing like {settings}. Use another format.")


def prediction_layers(options: Options) -> list[str]:
    """Return the modules for multi-token prediction, which only serve to draft tokens, for a format's `left_out`.

    Files keep them under `mtp`, or as further layers after the model's last.
    """
    first, count = options.get("num_hidden_layers"), options.get("num_nextn_predict_layers")
    if not (type(first) is int and type(count) is int):
        return ["mtp"]
    return ["mtp", *(f"model.layers.{first + index}" for index in range(min(count, _MAX_PREDICTION_LAYERS)))]


def copied_options(family: HuggingFaceFormat, content: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
    """Map each sat setting that is copied unchanged from the HF config `content` to its key and value there."""
    sources = {}
    for entry in family.fields:
        options = Options(content, ())
        try:
            settings = entry.read(options)
        except _MALFORMED:  # `read_config` reports it
            continue
        given = {key: options.get(key, MISSING) for key in sorted(options.keys_read)}
        for key, value in list(given.items()):
            if isinstance(value, dict):  # such as `rope_parameters`
                given |= {f"{key}.{inner}": item for inner, item in value.items()}
        for name, setting in settings.items():
            matches = [key for key, value in given.items() if value is setting]
            if matches:
                sources[name] = (matches[0], setting)
    return sources


def _effective_settings(config: TransformerConfig) -> dict[str, Any]:
    """Return the config's fields that affect what a model computes, with each None resolved to its actual value."""
    kept = [own.name for own in dataclasses.fields(config) if own.metadata.get("saved", "always") == "always"]
    layers = [name for name in LINEAR_LAYERS if name not in ("query", "key_value") and config.has_bias(name)]
    values = {name: getattr(config, name) for name in kept} | config.spelt_out() | {"biased_layers": layers}
    return {name: value for name, value in values.items() if not name.endswith(_IRRELEVANT)}
