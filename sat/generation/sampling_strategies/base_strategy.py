"""SwissArmyTransformer's path for these two."""

from sat.compat.strategies import BaseStrategy, top_k_logits

__all__ = ["BaseStrategy", "top_k_logits"]
