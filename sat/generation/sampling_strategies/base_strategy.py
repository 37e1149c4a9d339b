"""SwissArmyTransformer's import path for `BaseStrategy` and `top_k_logits`. See `sat.compat`."""

from sat.compat.strategies import BaseStrategy, top_k_logits

__all__ = ["BaseStrategy", "top_k_logits"]
