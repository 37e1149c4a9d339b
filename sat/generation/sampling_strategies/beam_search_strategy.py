"""SwissArmyTransformer's path for this."""

from sat.compat.beam_strategy import BeamSearchStrategy

__all__ = ["BeamSearchStrategy"]
