"""SwissArmyTransformer's path for these mixins."""

from sat.model.mixins import LoraMixin

__all__ = ["LoraMixin"]
