"""Keeps SwissArmyTransformer's import path for `LoraMixin`."""

from sat.model.mixins import LoraMixin

__all__ = ["LoraMixin"]
