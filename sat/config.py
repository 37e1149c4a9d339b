"""`Config`, the base class of every group of settings in sat, and `TransformerConfig`, the settings of a model.

A setting is declared once, as a dataclass field. Its validation, its command-line flag, its help text and its key in a
checkpoint all follow from that declaration. This module does not import torch.
"""

import argparse
import dataclasses
import functools
import math
import numbers
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from sat.errors import ConfigError, closest, did_you_mean, warn

__all__ = ["Config", "TransformerConfig", "setting"]

_C = TypeVar("_C", bound="Config")

LayerOrder = Literal["pre", "post", "sandwich", "parallel"]

LINEAR_LAYERS = (
    "query_key_value",
    "query",
    "key_value",
    "dense",
    "dense_h_to_4h",
    "dense_h_to_4h_gate",
    "dense_4h_to_h",
)


def setting(
    default: Any,
    help: str,
    *,
    flag: bool = True,
    flag_default: Any = None,
    low: float | None = None,
    high: float | None = None,
    one_or_more: bool = False,
    saved: Literal["always", "if set", "never"] = "always",
) -> Any:
    """Declare a field of a `Config`, with its default and one line of help.

    Args:
        flag: Whether `Config.add_flags` gives the field a command-line flag.
        flag_default: The flag's default, where SwissArmyTransformer's parser has another than its constructor.
        low, high: Inclusive bounds for a number.
        one_or_more: For a tuple of strings, accept a single string too.
        saved: When a checkpoint records the field. A stored value overrides the caller's args on loading, so a field
            that says how to run the model, and not what it computes, is saved only "if set", or "never".
    """
    metadata = {
        "help": help,
        "flag": flag,
        "flag_default": flag_default,
        "low": low,
        "high": high,
        "one_or_more": one_or_more,
        "saved": saved,
    }
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A frozen dataclass that validates its fields, and converts to and from flags and JSON.

    A value of the wrong type or out of bounds raises a `ConfigError` that names the field. To check fields against
    each other, extend `__post_init__`.
    """

    def __post_init__(self) -> None:
        hints = _type_hints(type(self))
        for field in dataclasses.fields(self):
            value = _validated(field, hints[field.name], getattr(self, field.name), field.name)
            object.__setattr__(self, field.name, value)

    def force_fields(self, **values: Any) -> None:
        """Set fields although the dataclass is frozen, for values that `__post_init__` derives from other fields."""
        vars(self).update(values)

    @classmethod
    def field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def unused_fields(cls, values: Mapping[str, Any], declared: Collection[str]) -> set[str]:
        """Return the fields that a model with these settings leaves to its user's code, and does not take from `args`.

        `declared` are the names of the model class's own flags and constructor parameters.
        """
        return set()

    @classmethod
    def flag_names(cls) -> list[str]:
        """Return the names of the fields that have a command-line flag."""
        return [field.name for field in dataclasses.fields(cls) if field.metadata.get("flag", True)]

    @classmethod
    def from_dict(cls: type[_C], values: Mapping[str, Any]) -> _C:
        """Build a config from a mapping. An unknown key is an error that suggests the closest setting."""
        known = cls.field_names()
        for key in values:
            if key not in known:
                raise ConfigError(f"{cls.__name__} has no setting {key!r}.{did_you_mean(key, known)}")
        return cls(**values)

    @classmethod
    def from_args(cls: type[_C], args: object, **overrides: Any) -> _C:
        """Build a config from the attributes of `args` that are fields, ignoring its other attributes."""
        values = {name: getattr(args, name) for name in cls.field_names() if hasattr(args, name)}
        return cls.from_dict(values | overrides)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that a checkpoint records, by name."""
        values = {}
        for field in dataclasses.fields(self):
            value, saved = getattr(self, field.name), field.metadata.get("saved", "always")
            if saved == "always" or (saved == "if set" and value != field.default):
                values[field.name] = value
        return values

    @classmethod
    def flag_defaults(cls) -> dict[str, Any]:
        """Return the value that a parser gives each field when its flag is left out."""
        fields = [field for field in dataclasses.fields(cls) if field.default is not dataclasses.MISSING]
        return {field.name: field.metadata.get("flag_default") or field.default for field in fields}

    @classmethod
    def add_flags(
        cls, parser: argparse.ArgumentParser, skip: Iterable[str] = (), title: str | None = None
    ) -> argparse.ArgumentParser:
        """Add a `--field-name` flag to `parser` for each field that has one, in a group called `title`."""
        group = parser.add_argument_group(title or cls.__name__)
        defaults, hints = cls.flag_defaults(), _type_hints(cls)
        for field in dataclasses.fields(cls):
            if field.name in skip or not field.metadata.get("flag", True):
                continue
            options = _flag_options(hints[field.name], defaults.get(field.name))
            group.add_argument("--" + field.name.replace("_", "-"), help=field.metadata.get("help"), **options)
        return parser


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(Config):
    """The sizes and options of a `BaseTransformer`. They have SwissArmyTransformer's names where it has one."""

    num_layers: int = setting(6, "number of layers", low=1)
    hidden_size: int = setting(1024, "width of the hidden states", low=1)
    num_attention_heads: int = setting(16, "number of query heads", low=1)
    vocab_size: int = setting(100, "rows of the word embedding table", low=0)
    max_sequence_length: int = setting(512, "context length (0: any), and rows of the position table", low=0)
    layernorm_order: LayerOrder = setting("pre", "where the norms are in a layer")
    layernorm_epsilon: float = setting(1e-5, "epsilon of every norm", low=0)
    layernorm_type: str | None = setting(None, "the norm, by name (default: by model)", flag=False)
    use_final_layernorm: bool = setting(True, "apply a norm after the last layer", flag=False)

    hidden_size_per_attention_head: int | None = setting(None, "head size (default: width / heads)", low=1)
    num_multi_query_heads: int = setting(0, "number of key/value heads (0: one per query head)", low=0)
    is_causal: bool | None = setting(None, "attend causally if no mask is given (default: by model)", flag=False)
    use_position_table: bool | None = setting(None, "learnt positions, if not rotary (default: by model)", flag=False)
    is_rotary_emb: bool = setting(False, "rotary positions in place of a table")
    rotary_base: float = setting(10000.0, "base of the rotary frequencies", flag=False, low=1)
    rotary_dim: int | None = setting(None, "rotated dimensions per head (default: all)", flag=False, low=2)
    rotary_interleaved: bool = setting(False, "rotate adjacent pairs, not the two halves", flag=False)
    rotary_scaling: dict[str, Any] | None = setting(None, "RoPE scaling, for a longer context", flag=False)

    inner_hidden_size: int | None = setting(None, "width of the MLP (default: 4 x width)", low=1)
    hidden_act: str | None = setting(None, "activation of the MLP, by name (default: by model)", flag=False)
    is_gated_mlp: bool = setting(False, "add a gate projection to the MLP")
    num_experts: int = setting(1, "copies of the MLP in each layer", flag=False, low=1)

    untied_head: bool = setting(False, "give the default head a matrix of its own", flag=False)
    use_bias: bool = setting(True, "biases on linear layers", flag=False)
    use_qkv_bias: bool = setting(False, "keep the QKV bias even without use_bias", flag=False)
    biased_layers: tuple[str, ...] | None = setting(None, "the layers with a bias, in place of those two", flag=False)
    row_parallel_linear_final_bias: bool = setting(True, "accepted for old configs; no effect", flag=False)

    is_decoder: bool | tuple[bool, ...] = setting(False, "add cross attention, to all layers or each", flag=False)
    cross_attn_hidden_size: int | None = setting(None, "width of the encoder (default: width)", flag=False, low=1)
    cross_hidden_size_per_attention_head: int | None = setting(None, "cross-attention head size", flag=False, low=1)
    cross_num_multi_query_heads: int = setting(0, "cross-attention key/value heads", flag=False, low=0)

    hidden_dropout: float = setting(0.0, "dropout on embeddings and sublayer outputs", flag_default=0.1, low=0, high=1)
    embedding_dropout_prob: float | None = setting(None, "if not hidden_dropout", flag=False, low=0, high=1)
    attention_dropout: float = setting(0.0, "dropout on attention weights", flag_default=0.1, low=0, high=1)
    activation_dropout: float = setting(0.0, "dropout inside the MLP", flag=False, low=0, high=1)
    drop_path: float = setting(0.0, "chance that a sample skips a sublayer in training", low=0, high=0.999)
    init_method_std: float = setting(0.02, "standard deviation of new weights", flag=False, low=0)

    bos_token_id: int | None = setting(None, "first token of a text", flag=False)
    eos_token_id: int | tuple[int, ...] | None = setting(None, "tokens that end generation", flag=False)
    pad_token_id: int | None = setting(None, "token that pads finished rows", flag=False)

    model_parallel_size: int = setting(1, "number of tensor-parallel ranks", low=1)
    parallel_output: bool = setting(False, "leave the logits sharded over the ranks", saved="if set")
    checkpoint_activations: bool = setting(False, "recompute layers in the backward pass", saved="if set")
    checkpoint_num_layers: int = setting(1, "layers recomputed as one block", low=1, saved="if set")
    checkpoint_skip_layers: int = setting(0, "last layers that are not recomputed", low=0, saved="if set")
    skip_init: bool = setting(False, "leave new weights uninitialised", saved="never")
    use_gpu_initialization: bool = setting(False, "build on the accelerator", saved="never")
    make_vocab_size_divisible_by: int = setting(128, "accepted for old scripts; no effect", saved="never")

    def __post_init__(self) -> None:
        super().__post_init__()
        heads = self.num_attention_heads
        if self.hidden_size_per_attention_head is None and self.hidden_size % heads:
            raise ConfigError(
                f"hidden_size {self.hidden_size} is not divisible by num_attention_heads {heads}. "
                "Change one, or set hidden_size_per_attention_head."
            )
        for name in ("num_multi_query_heads", "cross_num_multi_query_heads"):
            if heads % (getattr(self, name) or heads):
                raise ConfigError(f"{name} {getattr(self, name)} must divide num_attention_heads {heads}.")
        if isinstance(self.is_decoder, tuple) and len(self.is_decoder) != self.num_layers:
            raise ConfigError(f"is_decoder has {len(self.is_decoder)} entries for {self.num_layers} layers.")
        if self.is_rotary_emb:
            self._check_rotary()
        for name in self.biased_layers or ():
            if name not in LINEAR_LAYERS:
                raise ConfigError(f"biased_layers has {name!r}. The layers are {', '.join(LINEAR_LAYERS)}.")

    def _check_rotary(self) -> None:
        if self.rotary_size % 2 or self.rotary_size > self.head_size:
            raise ConfigError(
                f"Rotary positions need an even head size, or an even rotary_dim up to it, but would turn "
                f"{self.rotary_size} of {self.head_size}."
            )

    @property
    def head_size(self) -> int:
        """The width of one attention head."""
        return self.hidden_size_per_attention_head or self.hidden_size // self.num_attention_heads

    @property
    def mlp_size(self) -> int:
        """The inner width of the MLP."""
        return self.inner_hidden_size or 4 * self.hidden_size

    @property
    def key_heads(self) -> int:
        """The number of key/value heads."""
        return self.num_multi_query_heads or self.num_attention_heads

    @property
    def rotary_size(self) -> int:
        """The number of dimensions of each head that rotary positions rotate."""
        return self.rotary_dim or self.head_size

    def has_bias(self, layer: str) -> bool:
        """Return whether the linear layers of this name, such as "dense", have a bias."""
        if self.biased_layers is not None:
            return layer in self.biased_layers
        if layer == "query_key_value":
            return self.use_bias or self.use_qkv_bias
        return self.use_bias and layer != "dense_h_to_4h_gate"

    def spelt_out(self) -> dict[str, Any]:
        """Return the effective value of each field whose default, such as None or 0, means "derive it"."""
        embedding_dropout = self.embedding_dropout_prob
        if embedding_dropout is None:
            embedding_dropout = self.hidden_dropout
        return {
            "hidden_size_per_attention_head": self.head_size,
            "inner_hidden_size": self.mlp_size,
            "num_multi_query_heads": self.key_heads,
            "rotary_dim": self.rotary_size,
            "embedding_dropout_prob": embedding_dropout,
            "layernorm_type": self.layernorm_type or "layer",
            "use_position_table": self.use_position_table is not False,
            "is_causal": bool(self.is_causal),
        }


def misspellings(keys: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Map each key that looks like a typo of a known name to that name.

    The match must be very close, because args also hold the user's own settings, such as `dec_num_layers`.
    """
    known, found = list(known), {}
    for key in keys:
        if key in known:
            continue
        match = closest(key, known, cutoff=0.86)
        if match and abs(len(match) - len(key)) <= 2 and not key.endswith("_" + match):
            found[key] = match
    return found


def warn_of_misspellings(keys: Iterable[str], known: Iterable[str]) -> None:
    """Warn about each key that looks like a typo of a known setting, unless that setting is given too."""
    keys = list(keys)
    for key, match in misspellings(keys, known).items():
        if match not in keys:
            warn(f"{key!r} is not a setting of this model and has no effect. Did you mean {match!r}?")


_type_hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def check_field(cls: type[Config], name: str, value: Any, *, shown_as: str) -> None:
    """Check `value` against the type and bounds of the field `name`, if `cls` has it. Errors call it `shown_as`."""
    for field in dataclasses.fields(cls):
        if field.name == name:
            _validated(field, _type_hints(cls)[name], value, shown_as)


def _validated(field: dataclasses.Field[Any], hint: Any, value: Any, name: str) -> Any:
    """Return `value` converted to the field's type. If its type or size is wrong, raise an error about `name`."""
    if field.metadata.get("one_or_more") and isinstance(value, str):
        value = (value,)
    try:
        value = _convert(hint, value)
    except TypeError:
        wanted, suggestion = str(hint), ""
        if typing.get_origin(hint) is Literal:
            wanted = f"one of {typing.get_args(hint)}"
            suggestion = did_you_mean(str(value), map(str, typing.get_args(hint)))
        elif field.metadata.get("one_or_more"):
            wanted = "text or a list of texts"
        elif isinstance(hint, type):
            wanted = hint.__name__
        raise ConfigError(f"{name} must be {wanted}, but it is {value!r}.{suggestion}") from None

    if isinstance(value, float) and not math.isfinite(value):
        raise ConfigError(f"{name} must be a finite number, but it is {value!r}.")
    if isinstance(value, int | float):
        low, high = field.metadata.get("low"), field.metadata.get("high")
        if (low is not None and value < low) or (high is not None and value > high):
            bounds = f"between {low} and {high}"
            if high is None:
                bounds = f"at least {low}"
            elif low is None:
                bounds = f"at most {high}"
            raise ConfigError(f"{name} must be {bounds}, but it is {value!r}.")
    return value


def _convert(hint: Any, value: Any) -> Any:
    """Return `value` as the annotated type `hint`, or raise `TypeError`.

    Only lossless conversions are made: a JSON list becomes a tuple, a NumPy number a Python one, and 1e5 an int.
    """
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        for part in parts:
            try:
                return _convert(part, value)
            except TypeError:
                continue
    elif origin is Literal:
        if value in parts and type(value) is type(parts[0]):
            return value
    elif origin is tuple:
        if isinstance(value, list | tuple):
            if parts[-1] is Ellipsis:
                parts = parts[:1] * len(value)
            if len(parts) == len(value):
                return tuple(map(_convert, parts, value))
    elif hint is bool:
        if isinstance(value, numbers.Integral) and value in (0, 1):
            return bool(value)
    elif hint is int:
        if isinstance(value, numbers.Integral) and not isinstance(value, bool):
            return int(value)
        if isinstance(value, float) and value.is_integer() and value >= 1000:  # as in 1e5 steps
            return int(value)
    elif hint is float:
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            return float(value)
    elif hint is Any or isinstance(value, origin or hint):
        return value
    raise TypeError


def _flag_options(hint: Any, default: Any) -> dict[str, Any]:
    """Return the keywords of `add_argument` for a field of this type. A union is parsed as its first member."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        hint = typing.get_args(hint)[0]
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction if default else "store_true", "default": default}
    if origin is Literal:
        return {"choices": parts, "type": type(parts[0]), "default": default}
    if origin is tuple:
        return {"nargs": "+", "type": parts[0], "default": default}
    return {"type": hint, "default": default}
