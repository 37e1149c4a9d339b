"""Hook points, the decorators that say how a hook combines, and the resolver that chains them."""

from sat.hooks.marks import hook, non_conflict, post_cache, pre_cache, replacable, tokenwise
from sat.hooks.points import HOOK_POINTS

__all__ = ["HOOK_POINTS", "hook", "non_conflict", "post_cache", "pre_cache", "replacable", "tokenwise"]
