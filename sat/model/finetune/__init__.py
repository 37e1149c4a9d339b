"""SwissArmyTransformer's path for these mixins."""

from sat.model.mixins import AdapterMixin, LoraMixin, MLPHeadMixin, PrefixTuningMixin, PTuningV2Mixin

__all__ = ["AdapterMixin", "LoraMixin", "MLPHeadMixin", "PTuningV2Mixin", "PrefixTuningMixin"]
