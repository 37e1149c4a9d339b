"""SwissArmyTransformer's import path for `BeamSearchStrategy`. See `sat.compat`."""

from sat.compat.strategies import BeamSearchStrategy

__all__ = ["BeamSearchStrategy"]
