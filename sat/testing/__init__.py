"""Checks that a mixin composes."""

from sat.testing.runner import MixinCheckError, check_mixin

__all__ = ["MixinCheckError", "check_mixin"]
