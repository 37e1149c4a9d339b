"""SwissArmyTransformer's path for these mixins."""

from sat.model.mixins import PrefixTuningMixin, PTuningV2Mixin

__all__ = ["PTuningV2Mixin", "PrefixTuningMixin"]
