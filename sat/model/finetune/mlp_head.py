"""SwissArmyTransformer's path for these mixins."""

from sat.model.mixins import MLPHeadMixin

__all__ = ["MLPHeadMixin"]
