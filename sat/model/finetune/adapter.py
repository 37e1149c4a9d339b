"""Keeps SwissArmyTransformer's import path for `AdapterMixin`."""

from sat.model.mixins import AdapterMixin

__all__ = ["AdapterMixin"]
