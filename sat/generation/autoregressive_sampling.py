"""SwissArmyTransformer's import path for `filling_sequence` and the functions beside it. See `sat.compat`."""

from sat.compat.filling import (
    evaluate_perplexity,
    filling_sequence,
    get_masks_and_position_ids_default,
    stream_filling_sequence,
)
from sat.compat.mems import update_mems
from sat.compat.strategies import BaseStrategy

__all__ = [
    "BaseStrategy",
    "evaluate_perplexity",
    "filling_sequence",
    "get_masks_and_position_ids_default",
    "stream_filling_sequence",
    "update_mems",
]
