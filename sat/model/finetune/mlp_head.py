"""Keeps SwissArmyTransformer's import path for `MLPHeadMixin`."""

from sat.model.mixins import MLPHeadMixin

__all__ = ["MLPHeadMixin"]
