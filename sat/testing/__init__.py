"""Provides `check_mixin`, which tests that a user's mixin works with caching, saving, compiling and parallelism."""

from sat.testing.runner import MixinCheckError, check_mixin

__all__ = ["MixinCheckError", "check_mixin"]
