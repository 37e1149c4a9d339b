"""Rotary settings as transformers 4 and 5 write them."""

import math
from typing import Any

import torch

from sat.checkpoint import Derived, Options
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.config import TransformerConfig
from sat.ops.rotary import check_scaling, frequencies

_TRAINED = "original_max_position_embeddings"


def rotary_fields(base: float, share: float | None = None) -> Derived:
    """`share` is the part of each head that turns by default, in a family that lets it be less than all."""

    def read(options: Options) -> dict[str, Any]:
        name = "rope_scaling" if options.get("rope_scaling") else "rope_parameters"
        options.get("rope_parameters")
        scaling = {key: value for key, value in (options.get(name) or {}).items() if value is not None}
        ours = {"rotary_base": scaling.pop("rope_theta", options.get("rope_theta", base))}
        part = scaling.pop("partial_rotary_factor", options.get("partial_rotary_factor", share) or 1)
        if share is not None:
            ours["rotary_dim"] = int(part * (options.get("head_dim", 128) or _width_per_head(options)))
        elif part != 1:
            options.refuse("partial_rotary_factor" if options.get("partial_rotary_factor") else name)
        return ours | {"rotary_scaling": _scaling(scaling, options, name)}

    def write(config: TransformerConfig) -> dict[str, Any]:
        theirs: dict[str, Any] = {"rope_theta": config.rotary_base, "rope_scaling": config.rotary_scaling}
        if config.rotary_scaling and config.rotary_scaling["rope_type"] in ("linear", "dynamic"):
            theirs["rope_scaling"] = {key: value for key, value in config.rotary_scaling.items() if key != _TRAINED}
        return theirs | ({} if share is None else {"partial_rotary_factor": config.rotary_size / config.head_size})

    renames = {"rope_theta": "rotary_base", "rope_scaling": "rotary_scaling", "rope_parameters": "rotary_scaling"}
    return Derived(read, write, renames)


def implied_frequencies(config: TransformerConfig) -> dict[str, LazyTensor]:
    """Our checkpoints hold the frequencies, and theirs do not."""
    name = "transformer.position_embeddings" if config.is_rotary_emb else "mixins.rotary.rotary_emb"

    def fetch(box: Any) -> torch.Tensor:
        return frequencies(config.rotary_size, config.rotary_base, config.rotary_scaling, "cpu")[box]

    return {f"{name}.inv_freq": LazyTensor((config.rotary_size // 2,), torch.float32, fetch)}


def _width_per_head(options: Options) -> int:
    return options.get("hidden_size") // options.get("num_attention_heads")


def _scaling(scaling: dict[str, Any], options: Options, name: str) -> dict[str, Any] | None:
    older = scaling.pop("type", "default")
    kind, context = scaling.setdefault("rope_type", older), options.get("max_position_embeddings")
    if kind == "default":
        return None
    if kind == "dynamic":
        scaling[_TRAINED] = context
    elif kind in ("yarn", "llama3"):
        scaling[_TRAINED] = options.get(_TRAINED) or scaling.get(_TRAINED, context)
    if kind == "yarn":
        scaling.pop("finetuned", None)  # a note on how the weights were made
        scaling.setdefault("factor", context and context / scaling[_TRAINED])
        weights = [scaling.pop(key, None) for key in ("mscale", "mscale_all_dim")]
        if all(weights):
            top, bottom = (1 + 0.1 * weight * math.log(max(1, scaling["factor"])) for weight in weights)
            scaling.setdefault("attention_factor", top / bottom)
    check_scaling(scaling, name)
    return scaling
