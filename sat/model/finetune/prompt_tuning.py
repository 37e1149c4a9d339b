"""Keeps SwissArmyTransformer's import path for `PrefixTuningMixin`, also called `PTuningV2Mixin`."""

from sat.model.mixins import PrefixTuningMixin, PTuningV2Mixin

__all__ = ["PTuningV2Mixin", "PrefixTuningMixin"]
