"""The entries that several families' Hugging Face formats have in common: sizes, tokens, biases, windows and rotary.

Each `Field` or `Derived` translates between sat's settings and a `config.json`, in both directions.
"""

import math
from collections.abc import Callable, Mapping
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
#: The usual entries of the option `layer_types`.
FULL, SLIDING = "full_attention", "sliding_attention"
#: A config that claims more layers than this is refused elsewhere, and must not fill memory first.
_MOST_LAYERS = 1 << 16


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


def read_layer_types(
    options: Options, layers: int, usual: Callable[[int], str], kinds: tuple[str, ...] = (FULL, SLIDING)
) -> list[str]:
    """Return the type of each layer, from the option `layer_types`. A type that is not among `kinds` is refused.

    `layers` is the family's default number of layers. If the file has no such list, layer i has the type `usual(i)`.
    """
    count, given = options.get("num_hidden_layers", layers), options.get("layer_types")
    if given is None:
        return [usual(i) for i in range(min(count, _MOST_LAYERS))]
    if len(given) != count or not set(given) <= set(kinds):
        options.refuse("layer_types")
    return list(given)


def window_fields(window: int | None, layers: int, slides: Callable[[Options, int], bool]) -> Derived:
    """Return the field for `sliding_window` and `layer_types`, which give a `WindowConfig` its two settings.

    `window` and `layers` are the family's defaults for the window and the number of layers. If the file has no
    `layer_types`, `slides(options, i)` says whether layer i has the window.
    """

    def read(options: Options) -> dict[str, Any]:
        size = options.get("sliding_window", window)
        kinds = read_layer_types(options, layers, lambda i: SLIDING if slides(options, i) else FULL)
        if size is None and SLIDING in kinds:
            options.refuse("sliding_window")
        return {"sliding_window": size, "sliding_layers": [i for i, kind in enumerate(kinds) if kind == SLIDING]}

    def write(config: Any) -> dict[str, Any]:
        kinds = [SLIDING if windowed else FULL for windowed in config.windowed]
        return {"sliding_window": config.sliding_window or window, "layer_types": kinds}

    return Derived(read, write, {"layer_types": "sliding_layers"})


def rotary_fields(
    base: float,
    share: float | None = None,
    *,
    head_size: int | None = 128,
    base_key: str = "rope_theta",
    share_key: str = "partial_rotary_factor",
    renamed_types: Mapping[str, str] | None = None,
    unused_keys: tuple[str, ...] = (),
) -> Derived:
    """Return the field for the rotary base and scaling, which reads the spellings of transformers 4 and 5.

    Args:
        base: The family's default `rope_theta`.
        share: Its default `partial_rotary_factor`, or None if the family always rotates whole heads.
        head_size: Its default `head_dim`, of which that share rotates. None stands for the width over the heads.
        base_key, share_key: The family's names for those two options in transformers 4.
        renamed_types: The family's older names of scalings, each with the current one.
        unused_keys: Entries of `rope_parameters` that change nothing for text, such as those for an image's axes.
    """

    def read(options: Options) -> dict[str, Any]:
        name = "rope_scaling" if options.get("rope_scaling") else "rope_parameters"
        options.get("rope_parameters")  # an option that is never read would be refused
        scaling = {key: value for key, value in _given(options.get(name)).items() if key not in unused_keys}
        if any(isinstance(value, dict) for value in scaling.values()):  # settings by layer type
            options.refuse(name)
        settings = {"rotary_base": scaling.pop("rope_theta", options.get(base_key, base))}
        factor = scaling.pop("partial_rotary_factor", options.get(share_key, share) or 1)
        if share is not None:
            size = options.get("head_dim", head_size) or options.get("hidden_size") // options.get(
                "num_attention_heads"
            )
            settings["rotary_dim"] = int(factor * size)
        elif factor != 1:
            options.refuse(share_key if options.get(share_key) else name)
        kind = scaling.get("rope_type", scaling.get("type", "default"))
        if renamed_types and kind in renamed_types:
            scaling["rope_type"] = renamed_types[kind]
        settings["rotary_scaling"] = _read_scaling(scaling, options, name)
        return settings

    def write(config: TransformerConfig) -> dict[str, Any]:
        options = {base_key: config.rotary_base, "rope_scaling": _written_scaling(config.rotary_scaling)}
        if share is not None:
            factor = config.rotary_size / config.head_size
            if int(factor * config.head_size) < config.rotary_size:  # the quotient was rounded down
                factor = math.nextafter(factor, 1)
            options[share_key] = factor
        return options

    renames = {base_key: "rotary_base", "rope_scaling": "rotary_scaling", "rope_parameters": "rotary_scaling"}
    return Derived(read, write, renames)


def sliding_rotary_fields(
    full: Mapping[str, Any],
    sliding: Mapping[str, Any],
    *,
    base_keys: tuple[str, str] | None = ("rope_theta", "rope_local_base_freq"),
    scales_both: bool = False,
) -> Derived:
    """Return the field for rotary settings by layer type, which a `SlidingRotaryConfig` holds.

    transformers 5 nests them in `rope_parameters`. transformers 4 has a key for each base, and one `rope_scaling`.

    Args:
        full, sliding: The family's default `rope_parameters` for each type of layer, such as `{"rope_theta": 1e6}`.
        base_keys: The keys of the two bases in transformers 4, or None if the family is newer than that.
        scales_both: Whether `rope_scaling` applies to the sliding layers too, and not only to the full ones.
    """
    defaults, prefixes = {FULL: full, SLIDING: sliding}, {FULL: "", SLIDING: "sliding_"}
    older_keys = dict(zip(defaults, base_keys or (), strict=False))

    def read(options: Options) -> dict[str, Any]:
        nested, settings = options.get("rope_parameters") or {}, {}
        if not set(nested) <= set(defaults):
            options.refuse("rope_parameters")
        for kind, default in defaults.items():
            name, base = f"rope_parameters.{kind}", default["rope_theta"]
            scaling = _given(nested.get(kind) or {**default, "rope_theta": None})
            if base_keys:
                base = options.get(older_keys[kind], base)
                if options.get("rope_scaling") and (kind == FULL or scales_both):
                    name, older = "rope_scaling", _given(options.get("rope_scaling"))
                    scaling |= {"rope_type": older.get("type", "default")} | older
            if scaling.get("rope_type") != "proportional" and scaling.pop("partial_rotary_factor", 1) != 1:
                options.refuse(name)
            settings[prefixes[kind] + "rotary_base"] = scaling.pop("rope_theta", base)
            settings[prefixes[kind] + "rotary_scaling"] = _read_scaling(scaling, options, name)
        return settings

    def write(config: Any) -> dict[str, Any]:
        bases = {kind: getattr(config, prefix + "rotary_base") for kind, prefix in prefixes.items()}
        scalings = {kind: _written_scaling(getattr(config, key + "rotary_scaling")) for kind, key in prefixes.items()}
        nested = {kind: {"rope_type": "default", "rope_theta": bases[kind], **(scalings[kind] or {})} for kind in bases}
        options: dict[str, Any] = {"rope_parameters": nested}
        if base_keys:  # for transformers 4
            options |= {older_keys[kind]: bases[kind] for kind in (SLIDING, FULL)}
            if not scales_both or scalings[FULL] == scalings[SLIDING]:
                options["rope_scaling"] = scalings[FULL]
        return options

    renames = {key: prefixes[kind] + "rotary_base" for kind, key in reversed(older_keys.items())}
    return Derived(read, write, renames | {"rope_scaling": "rotary_scaling", "rope_parameters": "rotary_scaling"})


def implied_frequencies(config: TransformerConfig) -> dict[str, LazyTensor]:
    """Return the rotary `inv_freq` buffer by name, computed from the config, since Hugging Face files lack it."""
    name = "transformer.position_embeddings" if config.is_rotary_emb else "mixins.rotary.rotary_emb"

    def fetch(box: Any) -> torch.Tensor:
        return frequencies(config.rotary_size, config.rotary_base, config.rotary_scaling, "cpu")[box]

    return {f"{name}.inv_freq": LazyTensor((config.rotary_size // 2,), torch.float32, fetch)}


def _given(parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a copy of a dict of rotary options, without the null ones."""
    return {key: value for key, value in (parameters or {}).items() if value is not None}


def _written_scaling(scaling: dict[str, Any] | None) -> dict[str, Any] | None:
    """Turn sat's `rotary_scaling` into transformers' `rope_scaling`."""
    if scaling and scaling["rope_type"] in ("linear", "dynamic"):
        return {key: value for key, value in scaling.items() if key != _TRAINED_LENGTH}
    return scaling


def _read_scaling(scaling: dict[str, Any], options: Options, name: str) -> dict[str, Any] | None:
    """Turn the Hugging Face option `name` into sat's `rotary_scaling`, filling in what transformers would assume."""
    older = scaling.pop("type", "default")
    kind, context = scaling.setdefault("rope_type", older), options.get("max_position_embeddings")
    if kind == "default":
        return None
    if kind == "dynamic":
        scaling[_TRAINED_LENGTH] = context
    elif kind in ("yarn", "llama3", "longrope"):
        scaling[_TRAINED_LENGTH] = options.get(_TRAINED_LENGTH) or scaling.get(_TRAINED_LENGTH, context)
    if kind in ("yarn", "longrope"):
        scaling.setdefault("factor", context and context / scaling[_TRAINED_LENGTH])
    if kind == "yarn":
        scaling.pop("finetuned", None)  # a note on how the weights were made
        weights = [scaling.pop(key, None) for key in ("mscale", "mscale_all_dim")]
        if all(weights):
            top, bottom = (1 + 0.1 * weight * math.log(max(1, scaling["factor"])) for weight in weights)
            scaling.setdefault("attention_factor", top / bottom)
    check_scaling(scaling, name)
    return scaling
