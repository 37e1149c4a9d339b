"""SwissArmyTransformer's path for these two."""

from sat.compat.model_io import load_checkpoint, save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
