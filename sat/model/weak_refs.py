"""Weak references from a model's parts back to the model or its transformer, which survive copying and pickling.

With strong references a model would be a reference cycle, and after `del model` it would hold its GPU memory until
Python's garbage collector ran.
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
    """A unique object that identifies a model without referring to it. A deep copy of the model gets a new one."""


class Weak:
    """A weak reference that can be pickled and deep-copied. Call it to get its target, or None if that is gone.

    After a deep copy it points at the copy of its target if that was copied too, and otherwise at the original.
    """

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
    """Deep-copy a module, and point the `Weak` references that were copied along with it at the copy.

    A module that such references point at uses this as its `__deepcopy__`.
    """
    twin = memo[id(module)] = type(module).__new__(type(module))
    twin.__setstate__(copy.deepcopy(module.__getstate__(), memo))
    for reference in memo.get(_COPIED, ()):
        reference.point_at(memo.get(id(reference()), reference()))  # its target may have been copied after it
    return twin


class WeakMethod:
    """A bound method that refers to its model weakly. The transformer holds the model's own hooks in this form."""

    def __init__(self, model: object, function: Callable[..., Any]) -> None:
        self._model = Weak(model)
        self.__func__ = self.__wrapped__ = function  # lets `inspect` find the hook's code

    @property
    def __self__(self) -> Any:
        return self._model()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model = self._model()
        if model is None:
            raise MixinError(f"{self.__func__.__qualname__} is the hook of a model that was deleted. Keep that model.")
        return self.__func__(model, *args, **kwargs)


class OnTransformer:
    """Gives a layer or a mixin a `transformer` attribute that is a weak reference.

    The transformer does not become a submodule, so it adds no keys to the state dict.
    """

    @property
    def transformer(self) -> Any:
        """The transformer that this layer or mixin belongs to."""
        reference = self.__dict__.get("_weak_transformer")
        transformer = None if reference is None else reference()
        if transformer is None:
            return self.find_transformer()
        return transformer

    @transformer.setter
    def transformer(self, transformer: Any) -> None:
        self.set_transformer(transformer)

    def set_transformer(self, transformer: Any) -> None:
        """Set the reference, or clear it with None. On an `nn.Module`, a plain `=` would register a submodule."""
        self.__dict__["_weak_transformer"] = Weak(transformer)

    def find_transformer(self) -> Any:
        """Supply the transformer when none was set or it has been freed. By default there is none, and this raises."""
        raise AttributeError("transformer")
