"""Keeps SwissArmyTransformer's import path for the fine-tuning mixins, which live in `sat.model.mixins`."""

from sat.model.mixins import AdapterMixin, LoraMixin, MLPHeadMixin, PrefixTuningMixin, PTuningV2Mixin

__all__ = ["AdapterMixin", "LoraMixin", "MLPHeadMixin", "PTuningV2Mixin", "PrefixTuningMixin"]
