"""The entries that several families' Hugging Face formats have in common: sizes, token ids, biases and rotary.

Each `Field` or `Derived` translates between sat's settings and a `config.json`, in both directions.
"""

import math
from typing import Any

import torch

from sat.checkpoint import ACTIVATION_NAMES, Derived, Field, Options
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.config import TransformerConfig
from sat.ops.rotary import check_scaling, frequencies

#: sat's name for the word embedding matrix, and the prefix of its names within layer i.
WORDS = "transformer.word_embeddings.weight"
LAYER = "transformer.layers.{i}."
_TRAINED_LENGTH = "original_max_position_embeddings"


def size_fields(
    layers: int, width: int, heads: int, inner: int, activation: str, sat_prefix: str = "", hf_prefix: str = ""
) -> list[Field]:
    """Return the fields for a model's sizes and activation, under transformers' usual names.

    The first five arguments are the family's defaults in transformers. The prefixes select one part of a composite.
    """
    return [
        Field(sat_prefix + "num_layers", hf_prefix + "num_hidden_layers", layers),
        Field(sat_prefix + "hidden_size", hf_prefix + "hidden_size", width),
        Field(sat_prefix + "num_attention_heads", hf_prefix + "num_attention_heads", heads),
        Field(sat_prefix + "inner_hidden_size", hf_prefix + "intermediate_size", inner, explicit=True),
        Field(sat_prefix + "hidden_act", hf_prefix + "hidden_act", activation, ACTIVATION_NAMES),
    ]


def token_fields(
    bos: int | None, eos: int | list[int] | None, pad: int | None = None, hf_prefix: str = ""
) -> list[Field]:
    """Return the fields for the special token ids, with the family's defaults in transformers."""
    defaults = {"bos_token_id": bos, "eos_token_id": eos, "pad_token_id": pad}
    return [Field(name, hf_prefix + name, default) for name, default in defaults.items()]


def lm_ties(config: Any, head: str = "mixins.lm.lm_head.weight") -> dict[str, str]:
    """Return a `NameMap`'s `ties`: if the config ties the output matrix `head`, Hugging Face files leave it out."""
    return {head: WORDS} if config.tie_word_embeddings else {}


def key_heads_field(default: int | None) -> Derived:
    """Return the field for `num_key_value_heads`, the number of key/value heads in grouped-query attention."""
    return Derived(
        lambda options: {"num_multi_query_heads": options.get("num_key_value_heads", default) or 0},
        lambda config: {"num_key_value_heads": config.key_heads},
        {"num_key_value_heads": "num_multi_query_heads"},
    )


def bias_fields(**layers_by_option: tuple[str, ...]) -> Derived:
    """Return the field for options that turn biases on, such as `attention_bias=("query_key_value", "dense")`.

    Each keyword is a Hugging Face option that is off by default. Its value names the linear layers that it affects.
    """

    def read(options: Options) -> dict[str, Any]:
        biased: list[str] = []
        for option, layers in layers_by_option.items():
            if options.get(option):
                biased += layers
        return {"biased_layers": biased or None}

    def write(config: TransformerConfig) -> dict[str, Any]:
        return {option: config.has_bias(layers[0]) for option, layers in layers_by_option.items()}

    return Derived(read, write)


def rotary_fields(base: float, share: float | None = None) -> Derived:
    """Return the field for the rotary base and scaling, which reads the spellings of transformers 4 and 5.

    `base` is the family's default `rope_theta`. `share` is its default `partial_rotary_factor`, or None if the family
    always rotates whole heads.
    """

    def read(options: Options) -> dict[str, Any]:
        name = "rope_scaling" if options.get("rope_scaling") else "rope_parameters"
        options.get("rope_parameters")  # an option that is never read would be refused
        scaling = {key: value for key, value in (options.get(name) or {}).items() if value is not None}
        settings = {"rotary_base": scaling.pop("rope_theta", options.get("rope_theta", base))}
        factor = scaling.pop("partial_rotary_factor", options.get("partial_rotary_factor", share) or 1)
        if share is not None:
            head_size = options.get("head_dim", 128) or options.get("hidden_size") // options.get("num_attention_heads")
            settings["rotary_dim"] = int(factor * head_size)
        elif factor != 1:
            options.refuse("partial_rotary_factor" if options.get("partial_rotary_factor") else name)
        settings["rotary_scaling"] = _read_scaling(scaling, options, name)
        return settings

    def write(config: TransformerConfig) -> dict[str, Any]:
        scaling = config.rotary_scaling
        if scaling and scaling["rope_type"] in ("linear", "dynamic"):
            scaling = {key: value for key, value in scaling.items() if key != _TRAINED_LENGTH}
        options: dict[str, Any] = {"rope_theta": config.rotary_base, "rope_scaling": scaling}
        if share is not None:
            options["partial_rotary_factor"] = config.rotary_size / config.head_size
        return options

    renames = {"rope_theta": "rotary_base", "rope_scaling": "rotary_scaling", "rope_parameters": "rotary_scaling"}
    return Derived(read, write, renames)


def implied_frequencies(config: TransformerConfig) -> dict[str, LazyTensor]:
    """Return the rotary `inv_freq` buffer by name, computed from the config, since Hugging Face files lack it."""
    name = "transformer.position_embeddings" if config.is_rotary_emb else "mixins.rotary.rotary_emb"

    def fetch(box: Any) -> torch.Tensor:
        return frequencies(config.rotary_size, config.rotary_base, config.rotary_scaling, "cpu")[box]

    return {f"{name}.inv_freq": LazyTensor((config.rotary_size // 2,), torch.float32, fetch)}


def _read_scaling(scaling: dict[str, Any], options: Options, name: str) -> dict[str, Any] | None:
    """Turn the Hugging Face option `name` into sat's `rotary_scaling`, filling in what transformers would assume."""
    older = scaling.pop("type", "default")
    kind, context = scaling.setdefault("rope_type", older), options.get("max_position_embeddings")
    if kind == "default":
        return None
    if kind == "dynamic":
        scaling[_TRAINED_LENGTH] = context
    elif kind in ("yarn", "llama3"):
        scaling[_TRAINED_LENGTH] = options.get(_TRAINED_LENGTH) or scaling.get(_TRAINED_LENGTH, context)
    if kind == "yarn":
        scaling.pop("finetuned", None)  # a note on how the weights were made
        scaling.setdefault("factor", context and context / scaling[_TRAINED_LENGTH])
        weights = [scaling.pop(key, None) for key in ("mscale", "mscale_all_dim")]
        if all(weights):
            top, bottom = (1 + 0.1 * weight * math.log(max(1, scaling["factor"])) for weight in weights)
            scaling.setdefault("attention_factor", top / bottom)
    check_scaling(scaling, name)
    return scaling
