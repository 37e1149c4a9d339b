"""What a mixin, a model or a module declares about its own code, so that sat need not check it.

A trait is a class attribute. sat's own classes declare theirs as anyone would, and get nothing for being sat's.
"""

import inspect
from dataclasses import dataclass, fields


def promises(holder: object, trait: str) -> bool:
    """Whether `holder` declares this trait for all the code that it runs.

    A promise is about the methods that its author saw. So a subclass inherits it only if it adds none but `__init__`.
    """
    if trait in vars(holder):
        return vars(holder)[trait] is True
    for cls in type(holder).__mro__:
        if trait in vars(cls):
            return getattr(holder, trait) is True
        if any(inspect.isfunction(value) for name, value in vars(cls).items() if not name.startswith("__")):
            return False
    return False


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
