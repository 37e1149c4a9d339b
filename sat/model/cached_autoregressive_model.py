"""SwissArmyTransformer's import path for the mixin and the model that cache keys and values in `mems`."""

from sat.model.mixins.cached import CachedAutoregressiveMixin, CachedAutoregressiveModel

__all__ = ["CachedAutoregressiveMixin", "CachedAutoregressiveModel"]
