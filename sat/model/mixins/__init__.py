"""The built-in mixins that users add to a model: adapters, heads, memory savers and activation probes.

The mixins that architectures are made of are in `sat.model.official.blocks`.
"""

from sat.model.mixin import BaseMixin
from sat.model.mixins.activations import ActivationMixin
from sat.model.mixins.adapter import AdapterMixin
from sat.model.mixins.cached import CachedAutoregressiveMixin
from sat.model.mixins.heads import MLPHeadMixin, RewardHeadMixin, ScoreHeadMixin, ValueHeadMixin
from sat.model.mixins.lora import LoraMixin
from sat.model.mixins.memory import RecomputeMixin, SerializedEmbeddingMixin, SerializedLinearMixin
from sat.model.mixins.prefix import PrefixTuningMixin, PTuningV2Mixin
from sat.model.mixins.quantize import QuantizeMixin

__all__ = [
    "ActivationMixin",
    "AdapterMixin",
    "BaseMixin",
    "CachedAutoregressiveMixin",
    "LoraMixin",
    "MLPHeadMixin",
    "PTuningV2Mixin",
    "PrefixTuningMixin",
    "QuantizeMixin",
    "RecomputeMixin",
    "RewardHeadMixin",
    "ScoreHeadMixin",
    "SerializedEmbeddingMixin",
    "SerializedLinearMixin",
    "ValueHeadMixin",
]
