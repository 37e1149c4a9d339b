"""Saving and loading in training scripts."""

from sat.training.model_io import load_checkpoint, save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
