"""SwissArmyTransformer's path for these mixins."""

from sat.model.mixins import AdapterMixin

__all__ = ["AdapterMixin"]
