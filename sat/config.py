"""Model settings as frozen dataclasses. Flags, JSON keys and validation all come from the fields."""

import argparse
import dataclasses
import functools
import math
import numbers
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from sat.errors import ConfigError, closest, did_you_mean, warn

__all__ = ["Config", "TransformerConfig", "setting"]

_C = TypeVar("_C", bound="Config")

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
    saved: Literal["always", "if set", "never"] = "always",
) -> Any:
    """Declare a field of a `Config`.

    `low` and `high` are inclusive bounds. A checkpoint beats the caller's args, so a field about how to run,
    not what to compute, is saved only "if set".
    """
    notes = {"help": help, "flag": flag, "flag_default": flag_default, "low": low, "high": high, "saved": saved}
    return dataclasses.field(default=default, metadata=notes)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Checks its fields' types and bounds, and converts to and from flags and JSON."""

    def __post_init__(self) -> None:
        hints = _type_hints(type(self))
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, hints[field.name], getattr(self, field.name)))

    def force_fields(self, **values: Any) -> None:
        """For `__post_init__`: set fields that follow from others, or that the architecture fixes."""
        vars(self).update(values)

    @classmethod
    def field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def flag_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.metadata.get("flag", True)]

    @classmethod
    def from_dict(cls: type[_C], values: Mapping[str, Any]) -> _C:
        """Build from `values`, refusing unknown keys."""
        known = cls.field_names()
        for key in values:
            if key not in known:
                raise ConfigError(f"{cls.__name__} has no setting {key!r}.{did_you_mean(key, known)}")
        return cls(**values)

    @classmethod
    def from_args(cls: type[_C], args: object, **overrides: Any) -> _C:
        """Take the fields that `args` has. Its other attributes belong to the caller."""
        values = {name: getattr(args, name) for name in cls.field_names() if hasattr(args, name)}
        return cls.from_dict(values | overrides)

    def to_dict(self) -> dict[str, Any]:
        """The fields that a checkpoint keeps."""
        values = {}
        for field in dataclasses.fields(self):
            value, saved = getattr(self, field.name), field.metadata.get("saved", "always")
            if saved == "always" or (saved == "if set" and value != field.default):
                values[field.name] = value
        return values

    @classmethod
    def flag_defaults(cls) -> dict[str, Any]:
        """What each field is when it comes from a parser and its flag is not given."""
        fields = [field for field in dataclasses.fields(cls) if field.default is not dataclasses.MISSING]
        return {field.name: field.metadata.get("flag_default") or field.default for field in fields}

    @classmethod
    def add_flags(
        cls, parser: argparse.ArgumentParser, skip: Iterable[str] = (), title: str | None = None
    ) -> argparse.ArgumentParser:
        """Add `--field-name` for each field that has a flag."""
        group, defaults, hints = parser.add_argument_group(title or cls.__name__), cls.flag_defaults(), _type_hints(cls)
        for field in dataclasses.fields(cls):
            if field.name in skip or not field.metadata.get("flag", True):
                continue
            options = _flag_options(hints[field.name], defaults.get(field.name))
            group.add_argument("--" + field.name.replace("_", "-"), help=field.metadata.get("help"), **options)
        return parser


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(Config):
    """The settings of `BaseTransformer`, under SwissArmyTransformer's names."""

    num_layers: int = setting(6, "number of layers", low=1)
    hidden_size: int = setting(1024, "width of the hidden states", low=1)
    num_attention_heads: int = setting(16, "number of query heads", low=1)
    vocab_size: int = setting(100, "rows of the word embedding table", low=0)
    max_sequence_length: int = setting(512, "context length (0: any), and rows of the position table", low=0)
    layernorm_order: Literal["pre", "post", "sandwich"] = setting("pre", "where the norms stand")
    layernorm_epsilon: float = setting(1e-5, "epsilon of every norm", low=0)
    layernorm_type: str | None = setting(None, "the norm, by name (default: by model)", flag=False)
    use_final_layernorm: bool = setting(True, "apply a norm after the last layer", flag=False)

    hidden_size_per_attention_head: int | None = setting(None, "head size (default: width / heads)", low=1)
    num_multi_query_heads: int = setting(0, "number of key/value heads (0: one per query head)", low=0)
    is_causal: bool | None = setting(None, "attend causally if no mask is given (default: by model)", flag=False)
    use_position_table: bool | None = setting(None, "learnt positions, if not rotary (default: by model)", flag=False)
    is_rotary_emb: bool = setting(False, "rotary positions in place of a table")
    rotary_base: float = setting(10000.0, "base of the rotary frequencies", flag=False, low=1)
    rotary_dim: int | None = setting(None, "elements of each head that turn (default: all)", flag=False, low=2)
    rotary_interleaved: bool = setting(False, "pair neighbours, not the two halves", flag=False)
    rotary_scaling: dict[str, Any] | None = setting(None, "how the context is stretched", flag=False)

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
    init_method_std: float = setting(0.02, "deviation of new weights", flag=False, low=0)

    bos_token_id: int | None = setting(None, "first token of a text", flag=False)
    eos_token_id: int | tuple[int, ...] | None = setting(None, "tokens that end generation", flag=False)
    pad_token_id: int | None = setting(None, "token that fills finished rows", flag=False)

    model_parallel_size: int = setting(1, "number of tensor-parallel ranks", low=1)
    parallel_output: bool = setting(False, "leave the logits split by rank", saved="if set")
    checkpoint_activations: bool = setting(False, "recompute layers in the backward pass", saved="if set")
    checkpoint_num_layers: int = setting(1, "layers recomputed as one block", low=1, saved="if set")
    checkpoint_skip_layers: int = setting(0, "last layers that are not recomputed", low=0, saved="if set")
    skip_init: bool = setting(False, "leave new weights unset", saved="never")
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
        return self.hidden_size_per_attention_head or self.hidden_size // self.num_attention_heads

    @property
    def mlp_size(self) -> int:
        return self.inner_hidden_size or 4 * self.hidden_size

    @property
    def key_heads(self) -> int:
        return self.num_multi_query_heads or self.num_attention_heads

    @property
    def rotary_size(self) -> int:
        return self.rotary_dim or self.head_size

    def has_bias(self, layer: str) -> bool:
        """Whether the linear layers of this name, such as "dense", have a bias."""
        if self.biased_layers is not None:
            return layer in self.biased_layers
        return (self.use_bias and layer != "dense_h_to_4h_gate") or (self.use_qkv_bias and layer == "query_key_value")

    def spelt_out(self) -> dict[str, Any]:
        """The fields whose default stands for some value, with that value."""
        return {
            "hidden_size_per_attention_head": self.head_size,
            "inner_hidden_size": self.mlp_size,
            "num_multi_query_heads": self.key_heads,
            "rotary_dim": self.rotary_size,
            "embedding_dropout_prob": self.hidden_dropout
            if self.embedding_dropout_prob is None
            else self.embedding_dropout_prob,
            "layernorm_type": self.layernorm_type or "layer",
            "use_position_table": self.use_position_table is not False,
            "is_causal": bool(self.is_causal),
        }


def misspellings(keys: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Map each unknown key that is a slip of the hand away from a known one to that one.

    Args also hold the user's own settings, such as `dec_num_layers`, so a merely similar name is no evidence.
    """
    known, found = list(known), {}
    for key in keys:
        match = None if key in known else closest(key, known, cutoff=0.86)
        if match and abs(len(match) - len(key)) <= 2 and not key.endswith("_" + match):
            found[key] = match
    return found


def warn_of_misspellings(keys: Iterable[str], known: Iterable[str]) -> None:
    """Warn about near misses of settings that are not themselves among `keys`."""
    keys = list(keys)
    for key, match in misspellings(keys, known).items():
        if match not in keys:
            warn(f"{key!r} is not a setting of this model and has no effect. Did you mean {match!r}?")


_type_hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _checked(field: dataclasses.Field[Any], hint: Any, value: Any) -> Any:
    try:
        value = _convert(hint, value)
    except TypeError:
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        wanted = f"one of {choices}" if choices else hint.__name__ if isinstance(hint, type) else str(hint)
        hint_text = did_you_mean(str(value), map(str, choices))
        raise ConfigError(f"{field.name} must be {wanted}, but it is {value!r}.{hint_text}") from None
    if isinstance(value, float) and not math.isfinite(value):
        raise ConfigError(f"{field.name} must be a finite number, but it is {value!r}.")
    low, high = field.metadata.get("low"), field.metadata.get("high")
    if isinstance(value, int | float) and not (-math.inf if low is None else low) <= value <= (high or math.inf):
        bounds = f"at least {low}" if high is None else f"between {low} and {high}"
        raise ConfigError(f"{field.name} must be {bounds}, but it is {value!r}.")
    return value


def _convert(hint: Any, value: Any) -> Any:
    """`value` as the type `hint` (JSON has no tuples, NumPy has its own numbers), or TypeError."""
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
            kinds = parts[:1] * len(value) if parts[-1] is Ellipsis else parts
            if len(kinds) == len(value):
                return tuple(map(_convert, kinds, value))
    elif hint is bool:
        if isinstance(value, numbers.Integral) and value in (0, 1):
            return bool(value)
    elif hint in (int, float):
        if isinstance(value, numbers.Integral if hint is int else numbers.Real) and not isinstance(value, bool):
            return hint(value)
        if hint is int and isinstance(value, float) and value.is_integer() and value >= 1000:  # as in 1e5 steps
            return int(value)
    elif hint is Any or isinstance(value, origin or hint):
        return value
    raise TypeError


def _flag_options(hint: Any, default: Any) -> dict[str, Any]:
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
