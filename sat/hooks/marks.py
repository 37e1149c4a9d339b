"""What hooks and mixins declare about themselves: marks on methods, and traits on classes.

A mark is set by a decorator such as `@non_conflict`. It is stored on the function, so an override does not inherit it.
A trait is a class attribute such as `cacheable`. sat's own classes declare both just as a user's do.
"""

import dataclasses
import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from sat.errors import MixinError
from sat.hooks.points import HOOK_POINTS

_F = TypeVar("_F", bound=Callable[..., Any])


class Stage(enum.IntEnum):
    """Where an `attention_fn` wrapper runs relative to the KV cache. Higher stages are further out and run first."""

    KERNEL = -1
    POST_CACHE = 0
    CACHE = 1
    PRE_CACHE = 2


@dataclass(frozen=True)
class Marks:
    """Everything that the decorators have declared about one hook method."""

    wrapper: bool = False
    replacable: bool = False
    tokenwise: bool = False
    stage: Stage | None = None
    #: For a `final_forward` that only calls one module of its mixin: the attribute that holds that module.
    projection: str | None = None
    #: For a `final_forward` that ends by rescaling the logits: the attributes that hold its scale and its soft cap.
    logit_scale: str | None = None
    logit_cap: str | None = None


def marks_of(function: object) -> Marks | None:
    """Return the marks that decorators have put on a function, or None if it has none."""
    marks = getattr(function, "_sat_marks", None)
    return marks if isinstance(marks, Marks) else None


def mark(function: _F, **changes: Any) -> _F:
    """Set these fields of `Marks` on a function, keeping its other marks, and return the same function."""
    function.__dict__["_sat_marks"] = dataclasses.replace(marks_of(function) or Marks(), **changes)
    return function


def hook(function: _F) -> _F:
    """Declare a method to be a hook.

    Only `position_ids_forward`, `embedding_forward` and `head_forward` need this. At other points the name is enough.
    """
    return mark(function)


def non_conflict(function: _F) -> _F:
    """Make a hook a wrapper, which gets the rest of the chain as `old_impl`. The wrapper added last runs first."""
    return mark(function, wrapper=True)


def replacable(function: _F) -> _F:
    """Allow a mixin that is added later to replace this hook, where that would otherwise be a conflict."""
    return mark(function, replacable=True)


def pre_cache(function: _F) -> _F:
    """Make an `attention_fn` a wrapper that runs before the KV cache, as rotary positions must.

    It sees only the new keys and values, and its changes to them are cached.
    """
    return mark(function, wrapper=True, stage=Stage.PRE_CACHE)


def post_cache(function: _F) -> _F:
    """Make an `attention_fn` a wrapper that runs after the KV cache, as a tuned prefix must.

    It sees all keys and values, and its changes to them are not cached.
    """
    return mark(function, wrapper=True, stage=Stage.POST_CACHE)


def around_kernel(function: _F) -> _F:
    """Make an `attention_fn` a wrapper that runs inside those of any other kind, just around the provider."""
    return mark(function, wrapper=True, stage=Stage.KERNEL)


def tokenwise(function: _F) -> _F:
    """Declare that a hook treats each position independently, so that it may be run on any subset of the positions."""
    return mark(function, tokenwise=True)


def projects_with(attribute: str) -> Callable[[_F], _F]:
    """Declare that a `final_forward` only calls its mixin's module `attribute`, so that the loss can fuse with it."""
    return lambda function: mark(function, tokenwise=True, projection=attribute)


def rescales_logits(*, scale: str | None = None, cap: str | None = None) -> Callable[[_F], _F]:
    """Declare that a `final_forward` wrapper only multiplies the logits by a scale, and then applies a soft cap.

    `scale` and `cap` name the attributes of the mixin that hold those numbers. The fused loss reads them in place of
    running the hook. If either is a tensor, which may be learnt, the hook runs on chunks, as a `@tokenwise` one does.
    """
    if not (scale or cap) or not all(isinstance(name, str | None) for name in (scale, cap)):
        raise MixinError('rescales_logits takes the names of attributes, as in @rescales_logits(scale="factor").')
    return lambda function: mark(function, tokenwise=True, logit_scale=scale, logit_cap=cap)


def promises(holder: object, trait: str) -> bool:
    """Return whether a mixin, model or module declares a trait, such as "cacheable", for all the code that it runs.

    A declaration covers the methods of the declaring class and of its bases, which its author has seen. It does not
    cover a subclass that adds a method other than `__init__`, has another base with methods, or assigns itself a hook.
    """
    if trait in vars(holder):
        return vars(holder)[trait] is True
    if getattr(holder, trait, None) is not True:
        return False
    covers_hooks = trait in ("cacheable", "supports_packing", "supports_sequence_parallelism")
    if covers_hooks and not HOOK_POINTS.keys().isdisjoint(vars(holder)):
        return False
    classes = type(holder).__mro__
    covered = {base for cls in classes if vars(cls).get(trait) is True for base in cls.__mro__}
    for cls in classes:
        if cls in covered:
            continue
        if any(inspect.isfunction(value) and not name.startswith("__") for name, value in vars(cls).items()):
            return False
    return True


@dataclass(frozen=True)
class Traits:
    """The traits of the mixin or model that owns a hook. `BaseMixin` explains each one."""

    cacheable: bool = False
    observes: bool = False
    supports_parallelism: bool = False
    supports_packing: bool = False
    supports_sequence_parallelism: bool = False
    is_backbone: bool = False


def traits_of(holder: object) -> Traits:
    """Return the traits that a mixin or model declares."""
    declared = {field.name: promises(holder, field.name) for field in fields(Traits)}
    # `observes` turns shortcuts off instead of on, so it is safe for every subclass to inherit it.
    return Traits(**declared | {"observes": getattr(holder, "observes", False) is True})
