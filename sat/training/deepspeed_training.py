"""SwissArmyTransformer's import path for `training_main`."""

from sat.compat.training import training_main

__all__ = ["training_main"]
