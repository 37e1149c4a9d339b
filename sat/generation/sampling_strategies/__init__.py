"""SwissArmyTransformer's import path for the decoding strategies. See `sat.compat`."""

from sat.generation.sampling_strategies.base_strategy import BaseStrategy, top_k_logits
from sat.generation.sampling_strategies.beam_search_strategy import BeamSearchStrategy

__all__ = ["BaseStrategy", "BeamSearchStrategy", "top_k_logits"]
