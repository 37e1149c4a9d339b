"""SwissArmyTransformer's path for these two."""

from sat.model.mixins.cached import CachedAutoregressiveMixin, CachedAutoregressiveModel

__all__ = ["CachedAutoregressiveMixin", "CachedAutoregressiveModel"]
