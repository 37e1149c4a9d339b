"""SwissArmyTransformer's import path for `load_checkpoint` and `save_checkpoint`."""

from sat.compat.model_io import load_checkpoint, save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
