"""Holds what reading and writing PEFT's LoRA format share: file names, module names, and conversions of the matrices.

PEFT has one pair of LoRA matrices for each linear layer of transformers. sat may fuse, split or reorder those layers,
as with Q, K and V, so the matrices must be rearranged in the same way as the weights.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from sat.checkpoint.folders import PEFT_CONFIG
from sat.checkpoint.hf_names import Concat, Layout, NameMap, Split, Transpose
from sat.checkpoint.lazy_tensor import LazyTensor
from sat.errors import CheckpointError
from sat.model.core import HookedModel
from sat.model.pretrained.base_weights import DEFAULT_HEAD, WORDS

WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
#: sat's extra file, for what PEFT's config has no place for: class names, and how to recognise the base.
EXTRAS, EXTRAS_FORMAT, EXTRAS_VERSION = "sat_adapter.json", "sat-peft-extras", 1
KEY_PREFIX = "base_model.model."
#: Maps two of PEFT's options to those that give single modules another value.
PATTERNS = {"r": "rank_pattern", "lora_alpha": "alpha_pattern"}
#: A decoder's classification head: the name of sat's mixin, and the key of its weight in sat and in transformers.
SCORE_MIXIN, SAT_SCORE, HF_SCORE = "score", "mixins.score.linear.weight", "score.weight"


def name_map(model: HookedModel) -> NameMap:
    """Return the map between the model's tensor names and transformers', or raise if transformers lacks the model."""
    if model.hugging_face is None:
        raise CheckpointError(f"{type(model).__name__} has no counterpart in transformers, so it has no PEFT format.")
    return model.hugging_face.names(model.config)


def shared_tables(names: NameMap) -> dict[str, str]:
    """Map the Hugging Face names of the weights that T5 or BART ties to its table `shared` to sat's names.

    Their files leave these weights out, but PEFT can give each a copy of its own. `shared` itself is never looked up.
    """
    tables = {
        names.prefix + "encoder.embed_tokens.weight": f"encoder.{WORDS}",
        names.prefix + "decoder.embed_tokens.weight": f"decoder.{WORDS}",
        "lm_head.weight": f"decoder.{DEFAULT_HEAD}",
    }
    return {hf_name: sat_name for hf_name, sat_name in tables.items() if hf_name in names.copies}


def name_in_memory(names: NameMap, hf_name: str) -> str:
    """Return the name that a loaded transformers model has for the tensor that its files call `hf_name`."""
    return names.live_name(hf_name).replace(".block_sparse_moe.gate.", ".mlp.gate.")  # Mixtral's router


def module_of(name: str) -> str:
    """Return the path of the module that holds the tensor `name`."""
    return name.rpartition(".")[0]


def is_inside(name: str, module: str) -> bool:
    """Return whether the path `name` is `module` or lies inside it."""
    return f"{name}.".startswith(f"{module}.")


def alpha_for(scaling: float, rank: int, use_rslora: bool) -> float:
    """Return the `lora_alpha` that gives an update of this rank the factor `scaling`."""
    return scaling * (rank**0.5 if use_rslora else rank)


def option_for(config: dict[str, Any], option: str, module: str, folder: Path) -> Any:
    """Return PEFT's `r` or `lora_alpha` for one module. Its patterns are regular expressions for the end of a name."""
    patterns = config[PATTERNS[option]]
    try:
        for pattern, value in patterns.items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
    except re.error as error:
        raise CheckpointError(
            f"{folder / PEFT_CONFIG}: a pattern for {option} is no regular expression ({error})."
        ) from None
    return config[option]


@dataclass(frozen=True)
class LoraUpdate:
    """Holds the low-rank update `scaling * lora_b @ lora_a` of one linear layer, unsharded."""

    lora_a: torch.Tensor  # [rank, inputs]
    lora_b: torch.Tensor  # [outputs, rank]
    magnitude: torch.Tensor | None  # [outputs], for DoRA
    scaling: float

    @classmethod
    def of(cls, layer: Any) -> "LoraUpdate":
        """Gather the update of a `LoraLinear`. Every rank must call this."""
        lora_a, lora_b, magnitude = layer.unsharded_matrices()
        return cls(lora_a, lora_b, magnitude, layer.scaling)

    @property
    def rank(self) -> int:
        return self.lora_b.size(1)

    def rank_slice(self, start: int, rank: int) -> "LoraUpdate":
        """Keep `rank` of the update's rank dimensions, from `start` on."""
        span = slice(start, start + rank)
        return LoraUpdate(self.lora_a[span], self.lora_b[:, span], self.magnitude, self.scaling)

    def padded_to(self, rank: int, scaling: float) -> "LoraUpdate":
        """Express the same update with another `scaling`, and padded with zeros up to `rank`."""
        lora_b = self.lora_b if scaling == self.scaling else self.lora_b * (self.scaling / scaling)
        extra = rank - self.rank
        return LoraUpdate(F.pad(self.lora_a, (0, 0, 0, extra)), F.pad(lora_b, (0, extra)), self.magnitude, scaling)


def rearranged(update: LoraUpdate, layout: Layout, *, to_sat: bool) -> list[LoraUpdate]:
    """Split or reorder an update as `layout` does its layer's weight, towards sat if `to_sat` and else from it.

    The rows of B and DoRA's magnitudes go where the weight's rows go. Every piece gets the same A.
    """
    if isinstance(layout, (Transpose, Concat if to_sat else Split)):
        return [update]
    convert = layout.to_sat if to_sat else layout.to_hf
    pieces = [piece.read() for piece in convert([LazyTensor.of(update.lora_b)])]
    magnitudes: list[torch.Tensor | None] = [None] * len(pieces)
    if update.magnitude is not None:
        magnitudes = [piece.read() for piece in convert([LazyTensor.of(update.magnitude)])]
    return [
        LoraUpdate(update.lora_a, lora_b, magnitude, update.scaling)
        for lora_b, magnitude in zip(pieces, magnitudes, strict=True)
    ]


def stacked(parts: list[LoraUpdate | None]) -> LoraUpdate:
    """Join the updates of a fused layer's equal parts into one, whose B is block-diagonal. None is a part without."""
    adapted = [part for part in parts if part is not None]
    rows, scaling = len(adapted[0].lora_b), adapted[0].scaling
    empty = adapted[0].lora_b.new_zeros(rows, 0)
    blocks = [empty if part is None else part.padded_to(part.rank, scaling).lora_b for part in parts]
    magnitudes = [part.magnitude for part in adapted if part.magnitude is not None]
    lora_a = torch.cat([part.lora_a for part in adapted])
    return LoraUpdate(lora_a, torch.block_diag(*blocks), torch.cat(magnitudes) if magnitudes else None, scaling)
