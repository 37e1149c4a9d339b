"""The hook points of a forward pass, the decorators for hooks, and the code that orders hooks into chains."""

from sat.hooks.marks import (
    around_kernel,
    hook,
    non_conflict,
    post_cache,
    pre_cache,
    replacable,
    rescales_logits,
    tokenwise,
)
from sat.hooks.points import HOOK_POINTS

__all__ = [
    "HOOK_POINTS",
    "around_kernel",
    "hook",
    "non_conflict",
    "post_cache",
    "pre_cache",
    "replacable",
    "rescales_logits",
    "tokenwise",
]
