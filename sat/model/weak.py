"""References from a part to what owns it. They are weak, so that a deleted model frees its weights at once.

With strong ones a model would be a cycle, and would hold an accelerator's memory until Python's collector ran.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from sat.errors import MixinError

_M = TypeVar("_M", bound=nn.Module)
#: The key under which a deep copy's memo lists the `Weak`s that it has made.
_COPIED = "sat.weak"


class Token:
    """Stands for an object where only its identity matters. A deep copy of both has a new one."""


class Weak:
    """A weak reference that can be pickled and copied. It follows a deep copy only if its target is copied too."""

    def __init__(self, target: object) -> None:
        self.point_at(target)

    def point_at(self, target: object) -> None:
        self._reference = None if target is None else weakref.ref(target)

    def __call__(self) -> Any:
        return None if self._reference is None else self._reference()

    def __getstate__(self) -> tuple[Any]:
        return (self(),)

    def __setstate__(self, state: tuple[Any]) -> None:
        self.point_at(state[0])

    def __deepcopy__(self, memo: dict[Any, Any]) -> "Weak":
        twin = Weak(memo.get(id(self()), self()))
        memo.setdefault(_COPIED, []).append(twin)
        return twin


def copy_with_references(module: _M, memo: dict[Any, Any]) -> _M:
    """The `__deepcopy__` of a module that `Weak`s point at: those that were copied with it then point at the copy."""
    twin = memo[id(module)] = type(module).__new__(type(module))
    twin.__setstate__(copy.deepcopy(module.__getstate__(), memo))
    for reference in memo.get(_COPIED, ()):
        if reference() is module:
            reference.point_at(twin)
    return twin


class WeakMethod:
    """A model's own hook, as its transformer holds it."""

    def __init__(self, model: object, function: Callable[..., Any]) -> None:
        self._model = Weak(model)
        self.__func__ = self.__wrapped__ = function  # where those who inspect a hook look for its code

    @property
    def __self__(self) -> Any:
        return self._model()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model = self._model()
        if model is None:
            raise MixinError(f"{self.__func__.__qualname__} is the hook of a model that was deleted. Keep that model.")
        return self.__func__(model, *args, **kwargs)


class OnTransformer:
    """Gives `transformer` to what lies inside or beside one. It is no child, so it adds no keys to a state dict."""

    @property
    def transformer(self) -> Any:
        reference = self.__dict__.get("_weak_transformer")
        transformer = None if reference is None else reference()
        return self.find_transformer() if transformer is None else transformer

    @transformer.setter
    def transformer(self, transformer: Any) -> None:
        self.set_transformer(transformer)

    def set_transformer(self, transformer: Any) -> None:
        """A module's `=` would register a child instead. None takes the transformer away."""
        self.__dict__["_weak_transformer"] = Weak(transformer)

    def find_transformer(self) -> Any:
        """What `transformer` gives if none was set, or if that one is gone."""
        raise AttributeError("transformer")
