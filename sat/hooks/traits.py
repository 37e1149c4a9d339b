"""What a mixin, a model or a module declares about its own code, so that sat need not check it.

A trait is a class attribute. sat's own classes declare theirs as anyone would, and get nothing for being sat's.
"""

import inspect
from dataclasses import dataclass, fields

from sat.hooks.points import HOOK_POINTS


def promises(holder: object, trait: str) -> bool:
    """Whether `holder` declares this trait for all the code that it runs.

    A promise is about the methods that its author saw: those of the declaring class and of its bases. So it does not
    hold for a subclass that adds any but `__init__`, that has another base with methods, or that assigns itself a hook.
    """
    if trait in vars(holder):
        return vars(holder)[trait] is True
    if getattr(holder, trait, None) is not True:
        return False
    if trait == "cacheable" and not HOOK_POINTS.keys().isdisjoint(vars(holder)):
        return False
    classes = type(holder).__mro__
    seen = {base for cls in classes if vars(cls).get(trait) is True for base in cls.__mro__}
    methods = (value for cls in classes if cls not in seen for name, value in vars(cls).items() if name[:2] != "__")
    return not any(map(inspect.isfunction, methods))


@dataclass(frozen=True)
class Traits:
    """The promises of a hook's owner. `BaseMixin` explains each."""

    cacheable: bool = False
    observes: bool = False
    supports_parallelism: bool = False
    is_backbone: bool = False


def traits_of(holder: object) -> Traits:
    declared = {field.name: promises(holder, field.name) for field in fields(Traits)}
    # This one asks for care and does not waive it, so every subclass inherits it.
    return Traits(**declared | {"observes": getattr(holder, "observes", False) is True})
