"""SwissArmyTransformer's path for its training entry point."""

from sat.compat.training import training_main

__all__ = ["training_main"]
