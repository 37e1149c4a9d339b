"""The built-in mixins."""

from sat.model.mixin import BaseMixin

__all__ = ["BaseMixin"]
